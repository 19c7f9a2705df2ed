"""Exact fits, estimators, wrapped solvers and the search, beside scikit-learn and R."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from harness import Job
from sampling_jobs import FORMULAS, compare_with_pymc, simulate_correlated, simulate_sine


def simulate_arrays(n_rows, n_columns, binary=False):
    (frame,) = simulate_correlated(n_rows, n_columns, binary)
    return frame, frame.drop(columns="y").to_numpy().copy(), frame.y.to_numpy(float, copy=True)


def make_package_work(call):
    def work(*data):
        import mmlppl as mp

        call(mp, *data)

    return work


def make_sklearn_peer(path, **options):
    def work(_, x, y):
        from importlib import import_module

        module, name = path.rsplit(".", 1)
        getattr(import_module(f"sklearn.{module}"), name)(**options).fit(x, y)

    return {path.split(".")[1]: work}


def time_bms(frame, *_):
    """Return the time measured inside R, which excludes its startup."""
    with tempfile.TemporaryDirectory() as directory:
        frame[["y", *frame.columns.drop("y")]].to_csv(path := Path(directory) / "rows.csv", index=False)
        call = "bms(rows, g='UIP', mprior='uniform', mcmc='enumerate', user.int=FALSE)"
        script = f"library(BMS); rows <- read.csv('{path}'); cat(system.time({call})[['elapsed']])"
        return float(subprocess.run(["Rscript", "-e", script], capture_output=True, text=True, check=True).stdout)


def run_report_command(data):
    with tempfile.TemporaryDirectory() as directory:
        data.to_csv(Path(directory) / "rows.csv", index=False)
        command = [sys.executable, "-m", "mmlppl", "compare", "rows.csv", *FORMULAS, "--report", "models.html"]
        subprocess.run(command, cwd=directory, capture_output=True, check=True)


def build_job(title, shape, call, peers, repeats=30):
    return Job(title, partial(simulate_arrays, *shape), make_package_work(call), peers, repeats, fresh=False)


def make_risk_call(loss, penalty, solver="batch"):
    return lambda mp, frame, *_: mp.minimize_risk("y ~ .", frame, loss, penalty, 1e-3, solver=solver)


_ridge, _regression_shape, _classification_shape = (
    make_sklearn_peer("linear_model.BayesianRidge"),
    (100_000, 20),
    (100_000, 20, True),
)
_regressor = lambda mp, _, x, y: mp.BayesianRegressor().fit(x, y)
_sgd = {"alpha": 1e-3, "max_iter": 10, "tol": None}
JOBS = {
    "report": Job(
        "Ten regressions, CSV to report by the command",
        simulate_sine,
        run_report_command,
        {"PyMC and ArviZ, LOO alone": compare_with_pymc},
        1,
    ),
    "million": build_job(
        "Exact fit with evidence, 1,000,000 × 50",
        (1_000_000, 50),
        lambda mp, frame, *_: mp.fit(mp.Regression("y ~ ."), frame).evidence(),
        _ridge,
        2,
    ),
    "regressor-small": build_job("`BayesianRegressor`, 1,000 × 10", (1000, 10), _regressor, _ridge, 200),
    "regressor-wide": build_job("`BayesianRegressor`, 20,000 × 500", (20_000, 500), _regressor, _ridge, 2),
    "search": build_job(
        "`search`, 47 rows, 2¹⁵ subsets",
        (47, 15),
        lambda mp, frame, *_: repr(mp.search("y ~ .", frame)),
        {"R's BMS": time_bms},
        2,
    ),
    "ridge": build_job(
        "Ridge, 100,000 × 20",
        _regression_shape,
        make_risk_call("squared", "l2"),
        make_sklearn_peer("linear_model.Ridge", alpha=100),
    ),
    "lasso": build_job(
        "Lasso, 100,000 × 20",
        _regression_shape,
        make_risk_call("squared", "l1"),
        make_sklearn_peer("linear_model.Lasso", alpha=5e-4),
    ),
    "sgd": build_job(
        "SGD, 100,000 × 20",
        _regression_shape,
        make_risk_call("squared", "l2", "sgd"),
        make_sklearn_peer("linear_model.SGDRegressor", **_sgd),
    ),
    "cross-entropy": build_job(
        "Cross-entropy, 100,000 × 20",
        _classification_shape,
        make_risk_call("cross_entropy", "l2"),
        make_sklearn_peer("linear_model.LogisticRegression", alpha=200, solver="newton-cholesky", tol=1e-10),
    ),
    "hinge": build_job(
        "Hinge, 100,000 × 20",
        _classification_shape,
        make_risk_call("hinge", "l2"),
        make_sklearn_peer("svm.LinearSVC", loss="hinge", C=0.005, max_iter=100_000),
        1,
    ),
    "em": Job(
        "Mixture by EM, 100,000 × 2",
        lambda: (
            pd.DataFrame(x := np.random.default_rng(0).normal([[0, 0], [4, 2]] * 50_000), columns=["a", "b"]),
            x,
            None,
        ),
        make_package_work(lambda mp, frame, *_: mp.mle(mp.Mixture(["a", "b"], 2), frame)),
        make_sklearn_peer("mixture.GaussianMixture", n_components=2, tol=1e-9, random_state=0),
        repeats=15,
        fresh=False,
    ),
}
