"""Run independent jobs through joblib, on any of its backends, including Dask."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from numbers import Integral
from threading import Lock

from threadpoolctl import ThreadpoolController

from mmlppl.errors import ModelError
from mmlppl.progress import iter_with_progress

_MAX_THREAD_COUNT = 8


def run_jobs[Result](
    function: Callable[..., Result], jobs: Sequence[tuple[object, ...]], n_jobs: int | None, description: str
) -> list[Result]:
    """Return results in job order, independent of ``n_jobs``: each job has its own seed and one BLAS thread."""
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise ModelError(f"n_jobs must be a number of workers, -1 for all cores, or None, not {n_jobs!r}.")
    if n_jobs == 1 or (n_jobs is None and "joblib" not in sys.modules):
        results = (_run_job(function, job) for job in jobs)
    else:
        from joblib import Parallel, delayed

        results = Parallel(n_jobs, return_as="generator")(delayed(_run_job)(function, job) for job in jobs)
    return list(iter_with_progress(results, len(jobs), description))


def _run_job[Result](function: Callable[..., Result], job: tuple[object, ...]) -> Result:
    with limit_blas_threads():
        return function(*job)


def run_row_slices_in_threads(function: Callable[[slice], None], row_count: int, max_threads: int) -> None:
    """Call ``function``, which should release the GIL, on row slices in up to ``max_threads`` threads."""
    from numba import config

    thread_count = min(max_threads, row_count, config.NUMBA_NUM_THREADS)  # usable cores, or a joblib worker's quota
    if thread_count < 2:
        return function(slice(None))
    with ThreadPoolExecutor(thread_count) as pool:
        list(
            pool.map(
                function,
                [
                    slice(i * row_count // thread_count, (i + 1) * row_count // thread_count)
                    for i in range(thread_count)
                ],
            )
        )


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], worth_it: bool
) -> list[Result]:
    """Map a NumPy ``function`` over ``items``. Results and their order are independent of the thread count."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # joblib sets NUMBA_NUM_THREADS in its workers.
    thread_count = min(len(items), _MAX_THREAD_COUNT, int(os.environ.get("NUMBA_NUM_THREADS", core_count)))
    if thread_count < 2 or not worth_it:
        return [function(item) for item in items]
    with limit_blas_threads(), ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(function, items))


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. Threads can enter concurrently and exit in any order."""
    process_wide, per_thread = _get_blas_libraries()
    with _shared_limit.acquire(process_wide), per_thread.limit(limits=1):
        yield


class _SharedLimit:
    """A reference-counted process-wide limit: the first thread to enter sets it, and the last to exit restores it."""

    def __init__(self) -> None:
        self._lock, self._holder_count = Lock(), 0

    @contextmanager
    def acquire(self, libraries: ThreadpoolController) -> Iterator[None]:
        with self._lock:
            if not self._holder_count:
                self._limiter = libraries.limit(limits=1)
                # threadpoolctl blocks changes from other threads until this thread has exited one of its contexts.
                with libraries.select(user_api=[]).limit():
                    pass
            self._holder_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._holder_count -= 1
                if not self._holder_count:
                    with self._limiter:  # exiting restores the limit
                        pass


_shared_limit = _SharedLimit()


@cache
def _get_blas_libraries() -> tuple[ThreadpoolController, ThreadpoolController]:
    """Return the BLAS libraries with a process-wide thread limit, and those with a per-thread limit."""
    import scipy.linalg  # noqa: F401  (its BLAS must be loaded to be found)

    blas = ThreadpoolController().select(user_api="blas")
    paths = {library["filepath"] for library in blas.info()}
    thread_local_paths = {
        library["filepath"] for library in blas.info() if library.get("threading_layer") in ("openmp", "intel", "gnu")
    }
    return blas.select(filepath=list(paths - thread_local_paths)), blas.select(filepath=list(thread_local_paths))
