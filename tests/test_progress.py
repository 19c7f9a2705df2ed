import io
import re
import sys
import threading
import time

import pytest

import mmlppl as mp
from mmlppl import progress
from mmlppl.display import make_printable


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def replace_stderr(monkeypatch):
    """Return a function to call in the test body, because pytest restores its own stderr after fixture setup."""

    def set_stream(stream):
        monkeypatch.setattr(sys, "stderr", stream)
        return stream

    monkeypatch.setenv("TERM", "xterm")
    return set_stream


def wait_for_text(text, stream):
    deadline = time.monotonic() + 20
    while text not in stream.getvalue() and time.monotonic() < deadline:
        time.sleep(0.01)


def test_nested_bars_are_displayed_and_cleared_on_interrupt(replace_stderr, monkeypatch):
    stream, thread_count = replace_stderr(FakeTerminal()), threading.active_count()
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0.01)

    @progress.shows_progress("Outer")
    def run_until_interrupted():
        for _ in progress.iter_with_progress([1, 2], 2, "Inner"):
            wait_for_text("Inner", stream)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_until_interrupted()
    assert "Outer" in stream.getvalue() and "Inner" in stream.getvalue()
    assert not progress._tasks and threading.active_count() <= thread_count and sys.stderr is stream


def render_terminal_lines(output):
    """Return the lines left visible by ``output``, emulating the cursor-up and erase-line escape codes."""
    lines, row = [""], 0
    for token in re.split(r"(\x1b\[[\d;?]*[a-zA-Z]|\n|\r)", output):
        row += (token == "\n") - (token == "\x1b[1A")
        lines += [""] * (row + 1 - len(lines))
        if token == "\x1b[2K":
            lines[row] = ""
        elif not token.startswith(("\x1b", "\n", "\r")):
            lines[row] += token
    return [line for line in lines if line]


@pytest.mark.parametrize("is_piped", [False, True])
def test_only_printed_output_remains_after_bar_closes(replace_stderr, monkeypatch, is_piped):
    stream, pipe, long_message = replace_stderr(FakeTerminal()), io.StringIO(), "A long warning." * 20
    monkeypatch.setattr(sys, "stdout", pipe if is_piped else stream)
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0.01)
    with progress.track_task("Outer"):
        wait_for_text("Outer", stream)
        print(long_message, file=sys.stderr)
        print("coef[x]")
        print("coef[b]", end="", flush=True)
    assert render_terminal_lines(stream.getvalue()) + pipe.getvalue().split() == [long_message, "coef[x]", "coef[b]"]
    assert bool(pipe.getvalue()) == is_piped


def test_terminal_encoding_is_detected_while_bar_is_active(replace_stderr, monkeypatch):
    stream = replace_stderr(type("Plain", (FakeTerminal,), {"encoding": "ascii"})())
    monkeypatch.setattr(sys, "stdout", stream)
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0.01)
    with progress.track_task("Outer"):
        wait_for_text("Outer", stream)
        assert make_printable("λ") == "lambda"


@pytest.mark.parametrize(
    ("stream", "delay_seconds"), [(FakeTerminal, 600), (io.StringIO, 0)], ids=["quick", "no terminal"]
)
def test_no_bar_for_fast_call_or_non_terminal(replace_stderr, monkeypatch, stream, delay_seconds):
    stream = replace_stderr(stream())
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", delay_seconds)
    repr(mp.fit(mp.Regression("y ~ x"), {"x": [1, 2, 3, 4, 5], "y": [2, 4, 5, 8, 11]}))
    assert stream.getvalue() == ""


def test_warning_is_attributed_to_caller():
    with pytest.warns(mp.SamplingWarning) as caught:
        mp.fit(mp.Proportion("y"), {"y": [0, 1, 1]}, "mcmc", draws=20)
    assert caught[0].filename == __file__
