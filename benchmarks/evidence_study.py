"""`evidence` beside `pm.sample_smc` on models whose evidence is known: error, coverage and time."""

import logging
import time

import numpy as np
import pymc as pm
import support  # noqa: F401

# isort: split
from known_evidence import MODELS

import mmlppl as mp


def estimate_by_smc(model, seed):
    start = None
    if "means" in model.named_vars:  # SMC ignores the ordering, so it must be given sorted draws to start from
        draws = np.sort(np.random.default_rng(seed).normal(0, 2, (2, 2000, 3)))
        start = [{model.value_vars[0].name: np.column_stack([d[:, 0], np.log(np.diff(d))])} for d in draws]
    idata = pm.sample_smc(model=model, chains=2, start=start, random_seed=seed, progressbar=False)
    chains = idata["sample_stats"]["log_marginal_likelihood"].values
    return np.mean([np.asarray(chain, float)[~np.isnan(np.asarray(chain, float))][-1] for chain in chains])


def time_call(function, *arguments, **options):
    start_time = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start_time


if __name__ == "__main__":
    logging.getLogger("pymc").setLevel(logging.ERROR)
    print("| Model | RMSE | ±2 se covers | SMC's RMSE ÷ ours | SMC's time ÷ ours |\n|---|--:|--:|--:|--:|")
    for build in MODELS:
        model, expected = build()
        evidences, bridge_times = zip(*(time_call(mp.evidence, model, seed=seed) for seed in range(20)), strict=True)
        smc_estimates, smc_times = zip(*(time_call(estimate_by_smc, model, seed) for seed in range(10)), strict=True)
        errors = np.array([evidence.log for evidence in evidences]) - expected
        rmse, covered = (np.sqrt(np.mean(errors**2)), np.mean(np.abs(errors) < 2 * np.array([e.se for e in evidences])))
        rmse_ratio, time_ratio = (
            np.sqrt(np.mean((np.array(smc_estimates) - expected) ** 2)) / rmse,
            np.median(smc_times) / np.median(bridge_times),
        )
        title = build.__name__.removeprefix("build_").replace("_", " ")
        print(f"| {title} | {rmse:.4f} | {covered:.0%} | {rmse_ratio:.0f}× | {time_ratio:.1f}× |", flush=True)
