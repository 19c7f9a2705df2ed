"""CPU seconds for a contrast and a slope on a model that is already fitted, beside ``bambi.interpret``.

python benchmarks/effects.py [a Python that has bambi]

We use our default of at least 4,000 draws. So does Bambi at 500 rows. At 50,000 it gets 1,000, since it holds rows
times draws in memory.
"""

import json
import subprocess
import sys
from time import process_time

import numpy as np
import pandas as pd

FORMULA = "y ~ g * x + z"
CASES = [(family, n_rows) for n_rows in (500, 50_000) for family in ("gaussian", "bernoulli")]


def simulate_table(family, n_rows):
    rng = np.random.default_rng(0)
    x, z, is_b = rng.normal(size=n_rows), rng.normal(size=n_rows), rng.random(n_rows) < 0.5
    linear = 0.3 + 0.5 * x - 0.4 * z + is_b * (0.6 + 0.3 * x)
    y = linear + rng.normal(size=n_rows) if family == "gaussian" else (rng.logistic(size=n_rows) < linear) * 1
    return pd.DataFrame({"y": y, "x": x, "z": z, "g": np.where(is_b, "b", "a")})


def time_query(query):
    """The fastest of three calls, so that neither side pays for compiling, and the estimate."""
    seconds = []
    for _ in range(3):
        start_time = process_time()
        estimate = query()
        seconds.append(process_time() - start_time)
    return min(seconds), float(estimate)


def time_mmlppl(family, n_rows):
    import mmlppl as mp

    rows = simulate_table(family, n_rows)
    fit = mp.fit(mp.Regression(FORMULA, family=family), rows)
    at = {"x": rows["x"].mean()}  # where Bambi takes its slope
    return {
        "contrast": time_query(lambda: fit.contrast("g").table["mean"][0]),
        "slope": time_query(lambda: fit.slope("x", at=at).table["mean"][0]),
    }


def time_bambi(family, n_rows):
    import bambi as bmb

    model = bmb.Model(FORMULA, simulate_table(family, n_rows), family=family)
    idata = model.fit(
        draws=2000 if n_rows < 10_000 else 500, tune=200, chains=2, cores=1, random_seed=0, progressbar=False
    )

    def estimate(function, name):
        return function(model, idata, name, average_by="all", use_hdi=False).summary["estimate"].iloc[0]

    return {
        "contrast": time_query(lambda: estimate(bmb.interpret.comparisons, "g")),
        "slope": time_query(lambda: estimate(bmb.interpret.slopes, "x")),
    }


def main(python):
    print("| Family | Rows | Question | mmlppl, s | Bambi, s | Ratio | Our estimate | Bambi's |\n" + "|---" * 8 + "|")
    for family, n_rows in CASES:
        command = [python, __file__, "--bambi", family, str(n_rows)]
        peer = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
        for query, (seconds, estimate) in time_mmlppl(family, n_rows).items():
            peer_seconds, peer_estimate = peer[query]
            times = f"{seconds:.3f} | {peer_seconds:.2f} | {peer_seconds / seconds:.0f}×"
            print(f"| {family} | {n_rows:,} | {query} | {times} | {estimate:.3f} | {peer_estimate:.3f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--bambi"]:
        print(json.dumps(time_bambi(sys.argv[2], int(sys.argv[3]))))
    else:
        main(sys.argv[1] if sys.argv[1:] else sys.executable)
