"""Every public call on ten times the rows: how its time and memory grow, and its longest Ctrl-C latency.

python benchmarks/calls.py [ROWS] [KIND ...]
"""

import io
import signal
import sys
import tempfile
import time
import tracemalloc
import warnings
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import mmlppl as mp
from mmlppl.presentation.cli import main as run_cli

TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()
OUTPUT_DIRECTORY = Path(TEMPORARY_DIRECTORY.name)
MIN_SECONDS, MIN_MEGABYTES = 0.05, 2
"""Lower bounds on a ratio's denominator, since smaller measurements are noise."""


def simulate_table(n_rows):
    rng = np.random.default_rng(n_rows)
    x, z, u = rng.normal(size=(3, n_rows))
    arm, site = rng.integers(4, size=n_rows), rng.integers(30, size=n_rows)
    signal = 0.5 * x + 0.3 * np.sin(2 * z) + 0.2 * arm + rng.normal(0, 0.4, 30)[site]
    responses = {
        "y": signal + rng.standard_t(12, n_rows),
        "event": rng.logistic(size=n_rows) < signal,
        "count": rng.poisson(np.exp(signal)),
        "length": u + 5 * (arm == 0),
    }
    return pd.DataFrame({"x": x, "z": z, "u": u, "arm": np.array(list("abcd"))[arm], "site": site, **responses})


MODELS = {
    "gaussian": mp.Regression("y ~ x + z + arm"),
    "groups": mp.Regression("y ~ x + arm + (x | site)"),
    "smooth": mp.Regression("y ~ x + arm + s(z)"),
    "logistic": mp.Logistic("event ~ x + z + arm"),
    "counts": mp.Regression("count ~ x + arm + (1 | site)", family="negative_binomial"),
    "student": mp.Regression("y ~ x + z + arm", family="student_t"),
    "laplace": mp.Regression("y ~ x + z + arm", mp.Laplace(1)),
    "proportion": mp.Proportion("event"),
    "mixture": mp.Mixture(["length", "x"], 2),
    "ppca": mp.PPCA(["x", "z", "u", "y"], 1),
}


def generate_model_calls(model, data):
    """Yield the calls in dependency order, so that each is timed without results that earlier ones cached."""
    fit = yield "fit", lambda: mp.fit(model, data)
    yield "summary", fit.summary
    yield "print", lambda: repr(fit)
    yield "loo", fit.loo
    yield "evidence", fit.evidence
    yield "predict", lambda: fit.predict().to_frame()
    yield "simulate", fit.simulate
    yield "idata", lambda: fit.idata
    yield "update", lambda: fit.update(data[:100])
    yield "save", lambda: fit.save(OUTPUT_DIRECTORY / "fit.nc")
    yield "load", lambda: mp.load(OUTPUT_DIRECTORY / "fit.nc")
    yield "report", lambda: fit.report(OUTPUT_DIRECTORY / "fit.html")
    yield "mle", lambda: mp.mle(model, data)
    yield "map_estimate", lambda: mp.map_estimate(model, data)
    if isinstance(model, mp.Regression):
        yield "effect", lambda: fit.effect("x")
        yield "contrast", lambda: fit.contrast("arm")
        yield "slope", lambda: fit.slope("x")
        yield "r2", fit.r2
        yield "loo_pit", fit.loo_pit


def generate_other_calls(data):
    models, path = [mp.Regression("y ~ x"), MODELS["gaussian"], MODELS["groups"]], str(OUTPUT_DIRECTORY / "rows.csv")
    inputs = data[["x", "z", "u"]].to_numpy()
    data.to_csv(path, index=False)
    yield "read", lambda: mp.read(path)
    comparison = yield "compare", lambda: mp.compare(models, data)
    yield "print", lambda: repr(comparison)
    yield "averaged interval", lambda: comparison.predict(data).interval()
    yield "averaged contrast", lambda: comparison.contrast("arm")
    yield "report", lambda: comparison.report(OUTPUT_DIRECTORY / "models.html")
    yield "drop_terms", lambda: mp.drop_terms(MODELS["gaussian"], data)
    yield "cross_validate", lambda: mp.cross_validate(models, data)
    yield "nested_cv", lambda: mp.nested_cv(models[:2], data, 3, 3)
    yield "sensitivity", lambda: mp.sensitivity(models[:2], data)
    yield "occam", lambda: mp.occam(models[:2], data)
    yield "check", lambda: mp.check(MODELS["gaussian"], data)
    yield "calibrate", lambda: mp.calibrate(mp.Regression("y ~ x", mp.Gaussian(sd=1), noise=1), data, 20)
    yield "search", lambda: repr(mp.search("y ~ x + z + u + arm", data))
    yield "minimize_risk", lambda: mp.minimize_risk("y ~ x + z + arm", data, strength=[0.001, 0.01, 0.1])
    yield "BayesianRegressor", lambda: mp.BayesianRegressor().fit(inputs, data.y).predict(inputs, return_std=True)
    yield "BayesianClassifier", lambda: mp.BayesianClassifier().fit(inputs, data.event).predict_proba(inputs)
    for name in ("fit", "compare", "terms", "critique", "search"):
        yield f"mmlppl {name}", lambda name=name: run_cli([name, path, "y ~ x + z + arm"])


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    signal_latency: float


@contextmanager
def record_signal_times():
    """Record the CPU times at which Python handles a periodic signal, as it would handle Ctrl-C."""
    times = [time.thread_time()]
    signal.signal(signal.SIGALRM, lambda *_: times.append(time.thread_time()))
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    try:
        yield times
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        times.append(time.thread_time())


def measure_costs(kind, n_rows):
    data = simulate_table(n_rows)
    calls, costs, result = (
        generate_other_calls(data) if kind == "others" else generate_model_calls(MODELS[kind], data),
        {},
        None,
    )
    while step := _send_result(calls, result):
        name, call = step
        tracemalloc.reset_peak()
        start_time, (baseline_bytes, _) = time.process_time(), tracemalloc.get_traced_memory()
        with record_signal_times() as times, redirect_stdout(io.StringIO()):
            result = call()
        megabytes = (tracemalloc.get_traced_memory()[1] - baseline_bytes) / 1e6
        costs[name] = Cost(time.process_time() - start_time, megabytes, np.diff(times).max())
    return costs


def _send_result(calls, result):
    try:
        return calls.send(result)
    except StopIteration:
        return None


def measure_time_and_memory(kind, n_rows):
    """Memory is traced in a separate run, since tracing slows Python down."""
    timed = measure_costs(kind, n_rows)
    tracemalloc.start()
    traced = measure_costs(kind, n_rows)
    tracemalloc.stop()
    return {name: cost._replace(megabytes=traced[name].megabytes) for name, cost in timed.items()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    n_rows = int(sys.argv[1]) if sys.argv[1:] else 2000
    for kind in sys.argv[2:] or [*MODELS, "others"]:
        measure_costs(kind, 300)  # imports and compiles
        small, large = measure_time_and_memory(kind, n_rows), measure_time_and_memory(kind, 10 * n_rows)
        for name, cost in large.items():
            time_ratio = cost.seconds / max(small[name].seconds, MIN_SECONDS)
            memory_ratio = cost.megabytes / max(small[name].megabytes, MIN_MEGABYTES)
            sizes = f"{cost.seconds:7.2f} s {time_ratio:5.1f}× {cost.megabytes:6.0f} MB {memory_ratio:5.1f}×"
            print(f"{kind:11}{name:19}{sizes}  latency {cost.signal_latency:.1f} s", flush=True)
