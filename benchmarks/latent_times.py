"""CPU seconds for mixtures with redundant components.

python benchmarks/latent_times.py spare          500 × 5 with k = 3, on three, two and one true clusters
python benchmarks/latent_times.py FILE K...      a fit, or a comparison, on a file's columns of numbers
"""

import sys
import time

import numpy as np
import pandas as pd

import mmlppl as mp


def simulate_clusters(count, n_rows=500, n_columns=5):
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 3, (count, n_columns))
    return pd.DataFrame(rng.normal(centres[rng.integers(count, size=n_rows)])).add_prefix("x")


def time_call(work, *arguments):
    start_time = time.process_time()
    return work(*arguments), time.process_time() - start_time


def warm_up():
    """Imports and compiling are not timed."""
    data = simulate_clusters(2, 60, 3)
    mp.compare([mp.Mixture(list(data), 2)], data)


def fit_or_compare(data, counts):
    models = {k: mp.Mixture(list(data), k) for k in counts}
    return mp.fit(models[counts[0]], data).diagnostics if len(counts) == 1 else mp.compare(models, data).table


if __name__ == "__main__":
    warm_up()
    match sys.argv[1:]:
        case ["spare"]:
            for count in (3, 2, 1):
                print(count, *time_call(fit_or_compare, simulate_clusters(count), [3]), sep="\t", flush=True)
        case [path, *counts] if counts:
            rows = pd.read_csv(path).select_dtypes("number").dropna()
            print(*time_call(fit_or_compare, rows, list(map(int, counts))), sep="\n")
        case _:
            sys.exit(__doc__)
