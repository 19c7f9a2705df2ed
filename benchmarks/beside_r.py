"""Two benchmarks against R packages, on their bundled data. Requires Rscript with lme4, mgcv and MASS."""

import resource
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import mmlppl as mp

CROSSED = """
suppressMessages(library(lme4)); write.csv(InstEval, "rows.csv", row.names = FALSE)
cat(sum(system.time(lmer(y ~ service + (1 | s) + (1 | d), InstEval, REML = FALSE))[1:2]))
"""
SMOOTH = """
suppressMessages(library(mgcv)); rows <- MASS::mcycle; rows$fold <- seq_len(nrow(rows)) %% 10
write.csv(rows, "rows.csv", row.names = FALSE)
errors <- function(f) with(rows[rows$fold == f, ], accel - predict(
    gam(accel ~ s(times, k = KNOTS), data = rows[rows$fold != f, ], method = "REML"), data.frame(times)))
cat(sqrt(mean(unlist(lapply(0:9, errors))^2)))
"""


def run_r_script(script):
    """The number that the script prints, and the table that it writes."""
    with tempfile.TemporaryDirectory() as directory:
        (Path(directory) / "job.R").write_text(script)
        process = subprocess.run(["Rscript", "job.R"], cwd=directory, capture_output=True, text=True, check=True)
        return float(process.stdout), pd.read_csv(Path(directory) / "rows.csv")


def benchmark_smooth(n_knots):
    mgcv_rmse, rows = run_r_script(SMOOTH.replace("KNOTS", str(n_knots)))
    model, errors = mp.Regression(f"accel ~ s(times, k={n_knots})"), []
    for _, held_out in rows.groupby("fold"):
        errors.extend(held_out.accel - mp.fit(model, rows.drop(held_out.index)).predict(held_out).mean)
    print(f"mcycle, k = {n_knots}: held-out RMSE {np.sqrt(np.mean(np.square(errors))):.2f}; mgcv's is {mgcv_rmse:.2f}")


def benchmark_crossed_effects():
    lmer_seconds, rows = run_r_script(CROSSED)
    start_time = time.process_time()
    fit = mp.fit(mp.Regression("y ~ service + (1 | s) + (1 | d)"), rows)
    fit.summary()
    ratio, memory = (
        (time.process_time() - start_time) / lmer_seconds,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
    )
    print(f"InstEval: {ratio:.1f} times lmer's CPU time, in {memory:.1f} GB; {fit.evidence()}")


if __name__ == "__main__":
    benchmark_smooth(20)
    benchmark_smooth(40)
    benchmark_crossed_effects()
