"""Estimate the odds of a range, or the density at a point, from weighted draws."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from mmlppl.arrays import Array, compute_weighted_quantiles
from mmlppl.backend.sampling import compute_effective_sizes
from mmlppl.core.left_out import assign_batches
from mmlppl.errors import ModelError
from mmlppl.inference.hypotheses.estimates import Estimate
from mmlppl.inference.hypotheses.parsing import Hypothesis
from mmlppl.integrators.sobol import REPLICATE_COUNT, compute_replicate_error

_MIN_TAIL_COUNT = 10
"""The effective number of draws that each side of a bound or a point needs."""
_NEIGHBOUR_POWER = 0.75
"""The kernel's sd reaches the nearest n ** 0.75 of n draws, which keeps its bias below the Monte Carlo error."""


class NamedDraws(NamedTuple):
    """Joint draws: a vector for each name."""

    values: Mapping[str, Array]
    weights: Array | None = None
    """They sum to 1. None means equal weights."""
    replicates: Array | None = None
    """Each draw's independent replicate. None means consecutive batches, which allows for autocorrelation."""

    def estimate_support(self, hypothesis: Hypothesis) -> Estimate:
        values = hypothesis.quantity.evaluate(self.values)
        if np.isnan(values).any():
            raise ModelError(f"{hypothesis.text!r} is undefined in some draws, as the log of a negative value is.")
        weights = np.full(len(values), 1 / len(values)) if self.weights is None else self.weights
        replicates = assign_batches(len(values)) if self.replicates is None else self.replicates
        if hypothesis.is_point:
            return _estimate_log_density(values - hypothesis.lower, weights, replicates)
        is_true = (hypothesis.lower < values) & (values < hypothesis.upper)
        if np.isinf(hypothesis.upper):
            is_true |= values == np.inf
        return _estimate_log_odds(is_true != hypothesis.is_complement, weights, replicates)


def _compute_effective_size(values: Array, weights: Array) -> float:
    """Allow for unequal weights and for the autocorrelation of ``values``."""
    size = 1 / (weights @ weights)
    if not np.ptp(values) or len(values) < 10:
        return float(size)
    return float(size * min(compute_effective_sizes(values[None, None].astype(float))[0] / len(values), 1))


def _apply_jackknife(statistic: Callable[[Array], float], weights: Array, replicates: Array) -> tuple[float, float]:
    """Return ``statistic`` of the weights, and its error from leaving out each replicate."""
    subsets = (weights * (replicates != replicate) for replicate in range(REPLICATE_COUNT))
    with np.errstate(all="ignore"):
        values = np.array([statistic(subset / subset.sum()) for subset in subsets])
        return float(statistic(weights)), compute_replicate_error(values * (1 - 1 / REPLICATE_COUNT))


def _estimate_log_odds(is_true: Array, weights: Array, replicates: Array) -> Estimate:
    probability, error = _apply_jackknife(lambda weights: float(weights @ is_true), weights, replicates)
    probability, size = min(probability, 1.0), _compute_effective_size(is_true.astype(float), weights)
    rarer = min(probability, 1 - probability)
    if rarer * size >= _MIN_TAIL_COUNT:
        return Estimate(float(logit(probability)), error / (rarer * (1 - rarer)))
    limit = min((np.sqrt(rarer * size + 1) + 1) ** 2 / size, 0.5)  # a Poisson count's upper confidence limit
    is_likely = probability > 0.5
    return Estimate(
        reason=f"it is {'false' if is_likely else 'true'} in fewer than {_MIN_TAIL_COUNT} effective draws",
        probability=(probability, max(error, 1 / size)),
        bound=float(logit(1 - limit if is_likely else limit)),
    )


def _fit_log_density(offsets: Array, bandwidth: float, weights: Array) -> float:
    """Fit a log-quadratic density around 0 (Hjort and Jones, 1996), which has no bias for a Gaussian."""
    scaled = np.clip(offsets / bandwidth, -40, 40)
    kernel = weights * np.exp(-(scaled**2) / 2)
    mass = kernel.sum()
    mean = kernel @ scaled / mass
    variance = kernel @ (scaled - mean) ** 2 / mass
    return float(np.log(mass / bandwidth) - (np.log(2 * np.pi * variance) + mean**2 / variance) / 2)


def _estimate_log_density(offsets: Array, weights: Array, replicates: Array) -> Estimate:
    """``offsets`` are the draws less the point."""
    size = _compute_effective_size((offsets > 0).astype(float), weights)
    if size * min(weights @ (offsets < 0), weights @ (offsets > 0)) < _MIN_TAIL_COUNT:
        return Estimate(reason=f"fewer than {_MIN_TAIL_COUNT} effective draws lie beyond the value")
    neighbour_fraction = np.array([size ** (_NEIGHBOUR_POWER - 1)])
    bandwidth = compute_weighted_quantiles(np.abs(offsets), weights, neighbour_fraction)[0]
    (log_density, error), (narrow_log_density, narrow_error) = (
        _apply_jackknife(partial(_fit_log_density, offsets, width), weights, replicates)
        for width in (bandwidth, bandwidth / 8)
    )
    # The floor is the error of independent draws, which eight replicates can underestimate.
    narrow_floor = np.sqrt(8 / size**_NEIGHBOUR_POWER)
    if not abs(log_density - narrow_log_density) < 4 * np.fmax(narrow_error, narrow_floor) + error:
        return Estimate(reason="the density is not smooth at the value")
    return Estimate(log_density, error)
