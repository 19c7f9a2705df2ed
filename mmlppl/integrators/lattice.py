"""Randomly shifted lattice rules, for many small integrals that are each roughly standard normal.

Every rule is unbiased, so its error appears as variance in the importance weights and is measured with theirs. In one
dimension it is the trapezoid rule, whose error falls almost exponentially with the nodes.
"""

from collections.abc import Iterator
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from mmlppl.arrays import Array

NODE_COUNTS = (1, 2, 4, 6, 8, 13, 21, 34, 55, 89, 144, 233)
_RESOLUTION = 2**16


class LatticeRule(NamedTuple):
    node_count: int = 1
    sd: float = 1.0
    """Of the normal distribution onto which the unit cube is mapped."""
    is_antithetic: bool = False

    def iter_nodes(self, shifts: Array) -> Iterator[tuple[Array, Array]]:
        """Yield nodes and log weights, without the factor √(2π) for each dimension.

        ``shifts`` are from ``sample_shifts``: dimension by integral by draw.
        """
        if self == CENTRE_RULE:
            yield np.zeros(shifts.shape), np.zeros(shifts.shape[1:])
            return
        dimension, point_count = len(shifts), self.node_count // (1 + self.is_antithetic)
        constant = dimension * np.log(self.sd) - np.log(self.node_count)
        for point in _build_lattice(dimension, point_count):
            standard = _tabulate_quantiles().take(shifts + point[:, None, None])  # the sum wraps around
            log_weights = sum_squares(standard) / 2 + constant
            for sign in (1, -1)[: 1 + self.is_antithetic]:
                yield sign * self.sd * standard, log_weights

    def compute_shifts(self, nodes: Array) -> Array:
        """Return the shifts whose first nodes are ``nodes``."""
        return np.minimum(ndtr(np.nan_to_num(nodes) / self.sd) * _RESOLUTION, _RESOLUTION - 1).astype(np.uint16)

    def list_refinements(self, dimension: int) -> list[LatticeRule]:
        """Return the next larger rules: a narrow one for nearly normal integrands, and a wide one for the others."""
        count = next((count for count in NODE_COUNTS if count > self.node_count), None)
        if count is None:
            return []
        if dimension == 1 and 4 <= self.node_count < 8:  # each node then removes most of the error
            return [_build_wide_rule(self.node_count + 1, dimension)]
        narrow = LatticeRule(count + count % 2, 1 + 0.05 * np.log2(count) / dimension, is_antithetic=True)
        return [narrow, _build_wide_rule(count, dimension)] if count > 2**dimension else [narrow]


CENTRE_RULE = LatticeRule(sd=0.0)
"""Its one node is at zero. It is not random, and so is the only biased rule."""


def _build_wide_rule(count: int, dimension: int) -> LatticeRule:
    return LatticeRule(count, min(0.75 * count ** (0.5 / dimension), 4.0))


@cache
def _build_lattice(dimension: int, count: int) -> Array:
    """Return the Korobov lattice with the least worst-case error for smooth periodic integrands."""
    generators = np.array([[pow(base, power, count) for power in range(dimension)] for base in range(1, count + 1)])
    lattices = np.arange(count)[:, None] * generators[:, None] % count / count
    errors = (1 + 2 * np.pi**2 * (lattices**2 - lattices + 1 / 6)).prod(axis=2).mean(axis=1)
    return (lattices[np.argmin(errors.round(9))] * _RESOLUTION).astype(np.uint16)


@cache
def _tabulate_quantiles() -> Array:
    """A lookup is ten times faster than ``ndtri``."""
    return ndtri((np.arange(_RESOLUTION) + 0.5) / _RESOLUTION)


def sum_squares(vectors: Array) -> Array:
    """Along a short first axis, where NumPy's reduction is slow."""
    return reduce(np.add, map(np.square, vectors))


def sample_shifts(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Return uniform values in fixed point."""
    return rng.integers(_RESOLUTION, size=shape, dtype=np.uint16)
