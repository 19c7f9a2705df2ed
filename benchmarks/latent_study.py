"""How often the evidence finds the true number of clusters, or of factors, among all numbers up to one more.

python benchmarks/latent_study.py [SEEDS]
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
import support  # noqa: F401
from joblib import Parallel, delayed

# isort: split
from partition_sampler import estimate_log_evidences

import mmlppl as mp


def simulate_clusters(k, rng, n_rows=150, n_columns=1, shares=None, gap=7):
    """The centres lie along the first column, so that any other column is noise."""
    labels = rng.choice(k, n_rows, p=shares) if shares else rng.integers(k, size=n_rows)
    return rng.normal(np.outer(gap * labels, np.eye(n_columns)[0]), rng.uniform(0.7, 1.2))


def simulate_factors(k, rng):
    return rng.normal(rng.normal(size=(150, k)) @ rng.normal(size=(k, 8)), 0.5)


CASES = [
    *(("150 rows", mp.Mixture, k, simulate_clusters) for k in (1, 2, 3, 4)),
    ("40 rows", mp.Mixture, 4, partial(simulate_clusters, n_rows=40)),
    ("70/20/10%", mp.Mixture, 3, partial(simulate_clusters, shares=(0.7, 0.2, 0.1))),
    ("Rounded", mp.Mixture, 3, lambda k, rng: simulate_clusters(k, rng).round()),
    ("Centres 3.5 apart", mp.Mixture, 2, partial(simulate_clusters, gap=3.5)),
    ("Two columns, tied", partial(mp.Mixture, covariance="tied"), 4, partial(simulate_clusters, n_columns=2)),
    *(("PPCA", mp.PPCA, k, simulate_factors) for k in (1, 2, 3, 4)),
]


def run_trial(family, k, simulate, seed):
    """Return whether k is selected, its log Bayes factor over k + 1, and that factor's error and standard error."""
    data = pd.DataFrame(simulate(k, np.random.default_rng(seed))).add_prefix("x")
    fits = {count: mp.fit(family(list(data), count), data, seed=seed) for count in range(1, k + 2)}
    evidences = {count: fit.evidence(target_se=0.02) for count, fit in fits.items()}
    log_evidence_by_count = pd.Series(
        {count: evidence.log if evidence.reliable else np.nan for count, evidence in evidences.items()}
    )
    log_factor, difference, se = log_evidence_by_count[k] - log_evidence_by_count[k + 1], np.nan, np.nan
    if simulate is simulate_clusters:
        (_, expected), (_, expected_se) = estimate_log_evidences(data.x0, fits[k].model, [k + 1, k], seed=seed)
        difference, se = log_factor - expected, np.linalg.norm([expected_se, evidences[k].se, evidences[k + 1].se])
    return log_evidence_by_count.idxmax() == k, log_factor, difference, se


if __name__ == "__main__":
    seeds, differences = range(int(sys.argv[1]) if sys.argv[1:] else 20), []
    print("| Table | True number | Found | Median lead over one more | Lead withheld |\n|---|--:|--:|--:|--:|")
    with Parallel(-1) as parallel:
        for title, family, k, simulate in CASES:
            wins, log_factors, *errors = np.array(
                parallel(delayed(run_trial)(family, k, simulate, seed) for seed in seeds)
            ).T
            differences += [pair for pair in zip(*errors, strict=True) if np.isfinite(pair[0])]
            cells = (
                title,
                k,
                f"{wins.sum():.0f} of {len(seeds)}",
                f"{np.nanmedian(log_factors):.1f}",
                np.isnan(log_factors).sum(),
            )
            print("|", " | ".join(map(str, cells)), "|", flush=True)
    difference, se = np.array(differences).T
    largest = np.abs(difference).max()
    print(f"Gaps to the partition sampler: {len(difference)}, mean {difference.mean():.3f}, largest {largest:.2f}.")
    print(f"Within two standard errors: {np.mean(np.abs(difference) < 2 * se):.0%}.")
