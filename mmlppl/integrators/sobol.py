"""Importance sampling on randomised Sobol points, which are added until the integral is accurate enough."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mmlppl.arrays import Array, Draws, get_draw_weights, log_sum_exp, select_draws

REPLICATE_COUNT = 8
"""Independent shifts of the points, whose disagreement measures the error. Node i belongs to replicate i mod 8."""
_STUDENT_FACTOR = 1.25
"""With so few replicates, two plain standard errors would cover too seldom."""
_MAX_SOBOL_DIMENSION, _BIT_COUNT = 250, 30


class WeightedNodes(NamedTuple):
    points: Array
    effects: Array
    """A draw at each node, or the effects' mean there."""
    log_ratios: Array
    """Of the integrand to the proposal."""

    def concatenate(self, *others: WeightedNodes) -> WeightedNodes:
        return WeightedNodes(*map(np.concatenate, zip(self, *others, strict=True)))

    @property
    def log_integral(self) -> float:
        return float(log_sum_exp(self.log_ratios) - np.log(len(self.log_ratios)))

    @property
    def weights(self) -> Array:
        return np.exp(self.log_ratios - log_sum_exp(self.log_ratios))

    @property
    def error(self) -> float:
        """The standard error of ``log_integral``."""
        return compute_replicate_error(self.weights.reshape(-1, REPLICATE_COUNT).sum(axis=0))

    @property
    def effective_size(self) -> float:
        return float(1 / (self.weights**2).sum()) if np.isfinite(self.log_ratios.max()) else 0.0

    @property
    def efficiency(self) -> float:
        return self.effective_size / len(self.points)


def compute_replicate_error(totals: Array) -> float:
    """Return the standard error of the sum of each replicate's total."""
    return float(_STUDENT_FACTOR * totals.std(ddof=1) * np.sqrt(REPLICATE_COUNT))


class StoppingCriteria(NamedTuple):
    initial_count: int
    max_count: int
    effective_size: float
    error: float

    def are_met(self, nodes: WeightedNodes, slack: float = 1.0) -> bool:
        return nodes.effective_size * slack >= self.effective_size and nodes.error <= self.error * slack


class SobolSampler:
    """An unbounded low-discrepancy sequence in the unit cube."""

    def __init__(self, dimension: int, rng: np.random.Generator) -> None:
        self.dimension, self.rng, self._position = dimension, rng, 0
        self._shifts = rng.integers(2**_BIT_COUNT, size=(REPLICATE_COUNT, _MAX_SOBOL_DIMENSION))[:, :dimension]

    def sample(self, count: int) -> Array:
        start, self._position = self._position, self._position + count // REPLICATE_COUNT
        digits = _generate_digits(self._shifts.shape[1], (self._position - 1).bit_length())[start : self._position]
        shifted = ((digits[:, None] ^ self._shifts) + 0.5).reshape(count, -1) / 2**_BIT_COUNT
        return np.hstack([shifted, self.rng.uniform(1e-12, 1, (count, self.dimension - shifted.shape[1]))])


@lru_cache(maxsize=32)
def _generate_digits(dimension: int, log2_count: int) -> Array:
    from scipy.stats.qmc import Sobol

    return (Sobol(dimension, bits=_BIT_COUNT, rng=0).random_base2(log2_count) * 2**_BIT_COUNT).astype(np.int64)


def sample_until_converged(
    nodes: WeightedNodes, sample: Callable[[int], WeightedNodes], criteria: StoppingCriteria
) -> WeightedNodes:
    """Double the nodes until the criteria are met, or are clearly unreachable."""
    while not criteria.are_met(nodes) and len(nodes.points) < criteria.max_count:
        if 3 * nodes.efficiency * criteria.max_count < criteria.effective_size:
            break
        nodes = nodes.concatenate(sample(len(nodes.points)))
    return nodes


def resample_indices(weights: Array, count: int, offset: float = 0.5) -> Array:
    """Return a systematic sample, in ascending order."""
    return np.minimum(np.searchsorted(np.cumsum(weights), (np.arange(count) + offset) / count), len(weights) - 1)


def resample_draws(draws: Draws, count: int, rng: np.random.Generator) -> Draws:
    """Return equally weighted draws, in random order."""
    return select_draws(draws, rng.permutation(resample_indices(get_draw_weights(draws), count, rng.random())))


def thin_draws(draws: Draws, max_count: int) -> Draws:
    weights = get_draw_weights(draws)
    return draws if len(weights) <= max_count else select_draws(draws, resample_indices(weights, max_count))
