"""Coverage, ``calibrate`` and ``check`` for ratings, categories, zeros and times, on simulated tables.

python benchmarks/response_study.py coverage|calibrate|check [MODEL ...]
"""

import sys
from collections import Counter

import numpy as np
from response_jobs import MODELS, SLOPES, TERMS, declare_model, simulate_responses

import mmlppl as mp

ROW_COUNT, TABLE_COUNT, REPLICATION_COUNT = 100, 50, 50


def measure_coverage(name: str) -> str:
    """Of each slope's 89% interval."""
    labels = [f"coef[{'1, ' * (name == 'categorical')}{term}]" for term in TERMS]
    fits = (mp.fit(declare_model(name, mp), simulate_responses(ROW_COUNT, seed)) for seed in range(TABLE_COUNT))
    methods, summaries = zip(*((fit.method, fit.summary().loc[labels]) for fit in fits), strict=True)
    coverage = np.mean([(summary.eti89_lb < SLOPES) & (summary.eti89_ub > SLOPES) for summary in summaries], axis=0)
    return f"{coverage.mean():.3f} on average, and at least {coverage.min():.2f}; {dict(Counter(methods))}"


def run_calibration(name: str) -> str:
    model, table = declare_model(name, mp), simulate_responses(ROW_COUNT)
    result = mp.calibrate(model, table, REPLICATION_COUNT, method="auto", n_jobs=1)
    return f"{result.verdict}: {result.reason}"


def run_check(name: str) -> str:
    result = mp.check(declare_model(name, mp), simulate_responses(ROW_COUNT))
    return f"{result.verdict}: {result.reason}"


if __name__ == "__main__":
    study = {"coverage": measure_coverage, "calibrate": run_calibration, "check": run_check}[sys.argv[1]]
    for name in sys.argv[2:] or MODELS:
        print(name, study(name), flush=True)
