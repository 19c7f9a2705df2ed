"""Importance sampling of an integrand whose mass is far from the posterior's."""

from collections.abc import Callable

import numpy as np
from scipy.special import softmax

from mmlppl.arrays import Array, log_sum_exp
from mmlppl.inference.hypotheses.estimates import Estimate
from mmlppl.integrators.sobol import REPLICATE_COUNT, compute_replicate_error

_PROPOSAL_DF = 5
_STAGE_DRAW_COUNT, _FINAL_DRAW_COUNT = 1000, 4000
_MAX_STAGE_COUNT = 60
_MIN_EFFECTIVE_SIZE = 100


def average_terms(log_terms: Array, weights: Array, replicates: Array | None = None) -> tuple[float, float, float]:
    """Return the log of the weighted mean, its error, and the effective fraction of the nodes.

    Without ``replicates``, the nodes are taken to be independent.
    """
    log_mean = float(log_sum_exp(log_terms + np.log(weights)))
    ratios = np.exp(log_terms - log_mean)
    influences = weights * (ratios - 1)
    if replicates is None:
        error = float(np.linalg.norm(influences))
    else:
        error = compute_replicate_error(np.bincount(replicates, influences, REPLICATE_COUNT))
    return log_mean, error, float(1 / (weights @ ratios**2))


def integrate_adaptively(
    compute_log_integrand: Callable[[Array], Array], start: Array, rng: np.random.Generator
) -> Estimate | None:
    """Move a Student-t proposal from the points ``start`` to the integrand by tempering. None if it fails."""
    from scipy.stats import multivariate_t

    def sample_proposal(points: Array, weights: Array, count: int) -> tuple[Array, Array]:
        mean = weights @ points
        covariance = (points - mean).T * weights @ (points - mean)
        proposal = multivariate_t(mean, covariance, _PROPOSAL_DF, allow_singular=True)
        draws = proposal.rvs(count, rng).reshape(count, -1)
        return draws, compute_log_integrand(draws) - proposal.logpdf(draws)

    points, weights, untempered_count = start, np.full(len(start), 1 / len(start)), 0
    for _ in range(_MAX_STAGE_COUNT):
        points, log_ratios = sample_proposal(points, weights, _STAGE_DRAW_COUNT)
        if not np.isfinite(log_ratios.max()):
            return None
        for power in 0.7 ** np.arange(100):
            weights = softmax(power * log_ratios)
            if weights @ weights < 1 / _MIN_EFFECTIVE_SIZE:
                break
        if (untempered_count := untempered_count + (power == 1)) == 2:
            break
    _, log_ratios = sample_proposal(points, weights, _FINAL_DRAW_COUNT)
    log_mean, error, ess_fraction = average_terms(log_ratios, np.full(_FINAL_DRAW_COUNT, 1 / _FINAL_DRAW_COUNT))
    return Estimate(log_mean, error) if ess_fraction * _FINAL_DRAW_COUNT > _MIN_EFFECTIVE_SIZE else None
