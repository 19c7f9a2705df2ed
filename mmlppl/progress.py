"""Progress bars for terminals and notebooks, displayed after ``DISPLAY_DELAY_SECONDS``.

The main thread only maintains a task stack. A background thread renders it, so it also updates during a long step.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import wraps
from html import escape
from threading import Event, Thread, current_thread, main_thread
from time import monotonic
from typing import TextIO

DISPLAY_DELAY_SECONDS = 2.0
_REDRAW_SECONDS = 0.2


@dataclass(eq=False)
class _Task:
    description: str
    total: int | None
    completed_count: int = 0
    start_time: float = field(default_factory=monotonic)


_tasks: list[_Task] = []
"""The main thread's task stack, outermost first."""


def is_interactive() -> bool:
    """A script may import ipykernel without running in a kernel."""
    shell_module = sys.modules.get("ipykernel.zmqshell")
    return _is_terminal() or bool(shell_module and shell_module.ZMQInteractiveShell.initialized())


def unwrap_stream(stream: TextIO | None) -> TextIO | None:
    """Return the stream behind the proxy that rich installs while a bar is displayed."""
    return getattr(stream, "rich_proxied_file", stream)


def _is_terminal() -> bool:
    stream = unwrap_stream(sys.stderr)
    return stream is not None and stream.isatty()


def shows_progress[**Arguments, Result](
    description: str,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Return a decorator that displays progress for a potentially slow public function."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @wraps(function)
        def wrapper(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
            with track_task(description):
                return function(*arguments, **options)

        return wrapper

    return decorate


def iter_with_progress[Item](items: Iterable[Item], total: int | None, description: str) -> Iterator[Item]:
    """Yield ``items``, and advance a progress bar after each."""
    with track_task(description, total) as task:
        for item in items:
            yield item
            task.completed_count += 1


@contextmanager
def track_task(description: str, total: int | None = None) -> Iterator[_Task]:
    task = _Task(description, total)
    if current_thread() is not main_thread() or not is_interactive():
        yield task
        return

    is_outermost, stop_event = not _tasks, Event()
    context = copy_context()  # identifies the notebook cell
    render_thread = Thread(target=context.run, args=(_run_render_loop, stop_event), daemon=True)
    _tasks.append(task)
    try:
        if is_outermost:
            render_thread.start()
        yield task
    finally:
        _tasks[:] = [] if is_outermost else [other for other in _tasks if other is not task]
        stop_event.set()
        if render_thread.is_alive():
            render_thread.join()


def _run_render_loop(stop_event: Event) -> None:
    if stop_event.wait(DISPLAY_DELAY_SECONDS):
        return
    with _open_terminal_bars() if _is_terminal() else _open_notebook_bars() as render_tasks:
        while True:
            long_tasks = [task for task in _tasks if monotonic() - task.start_time > DISPLAY_DELAY_SECONDS / 4]
            render_tasks([task for task in long_tasks if task.total or task is long_tasks[0] or task is long_tasks[-1]])
            if stop_event.wait(_REDRAW_SECONDS):
                return


@contextmanager
def _open_terminal_bars() -> Iterator[Callable[[list[_Task]], None]]:
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    def render_tasks(tasks: list[_Task]) -> None:
        rows = Table.grid(padding=(0, 1))
        for task in tasks:
            rows.add_row(
                task.description, ProgressBar(task.total, task.completed_count, width=30), _format_elapsed(task)
            )
        live.update(rows, refresh=True)

    # Concurrent terminal output must pass through rich unmodified to appear above the bars.
    console = Console(stderr=True, soft_wrap=True, markup=False, emoji=False, highlight=False)
    is_stdout_terminal = sys.stdout is not None and sys.stdout.isatty()
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=is_stdout_terminal) as live:
        yield render_tasks


@contextmanager
def _open_notebook_bars() -> Iterator[Callable[[list[_Task]], None]]:
    from IPython.display import HTML, display

    def render_bar(task: _Task) -> str:
        attributes = f"value={task.completed_count} max={task.total}" if task.total else ""
        return f"<div>{escape(task.description)} <progress {attributes}></progress> {_format_elapsed(task)}</div>"

    def render_tasks(tasks: list[_Task]) -> None:
        if handle:
            handle.update(HTML("".join(map(render_bar, tasks))))

    handle = display(HTML(""), display_id=True)
    try:
        yield render_tasks
    finally:
        render_tasks([])


def _format_elapsed(task: _Task) -> str:
    return f"{monotonic() - task.start_time:.0f} s"
