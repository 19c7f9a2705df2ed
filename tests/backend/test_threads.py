import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np  # noqa: F401  (it loads a BLAS)
from threadpoolctl import threadpool_info

from mmlppl.parallel import limit_blas_threads


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_blas_thread_count_is_restored_when_contexts_exit_in_entry_order():
    """In a process of its own, since the suite keeps BLAS at one thread."""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    process = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True, check=True)
    before, during, after = process.stdout.splitlines()
    assert during == "{1}" and after == before


if __name__ == "__main__":
    print(get_blas_thread_counts())
    with ThreadPoolExecutor(1) as executor:
        other_context = limit_blas_threads()
        with limit_blas_threads():
            executor.submit(other_context.__enter__).result()
        print(get_blas_thread_counts())
        executor.submit(other_context.__exit__, None, None, None).result()
    print(get_blas_thread_counts())
