"""Priors on proportions and mixture weights."""

from dataclasses import dataclass, replace
from math import lgamma, log
from typing import Self

import numpy as np

from mmlppl.arrays import Array
from mmlppl.errors import ModelError
from mmlppl.priors.base import SHAPE_BOUNDS, NumericValue, Prior
from mmlppl.priors.scales import Kernel


@dataclass(frozen=True, repr=False)
class Beta(Prior):
    """A proportion is Beta(a, b).

    Parameters
    ----------
    a, b : float
        The pseudo-counts of successes and failures.

    Examples
    --------
    >>> mp.Proportion("cured", mp.Beta(2, 8)).prior
    Beta(a=2, b=8)
    """

    a: float
    b: float

    def __post_init__(self) -> None:
        self._set_positive("a", "b", bounds=SHAPE_BOUNDS)

    def widened(self, factor: float) -> Self:
        return replace(self, a=self.a / factor**2, b=self.b / factor**2)

    @property
    def kernel(self) -> Kernel:
        """The log density of half the log odds."""
        constant = log(2) + lgamma(self.a + self.b) - lgamma(self.a) - lgamma(self.b)
        return Kernel(constant=constant, slope=2 * self.a, knee=self.a + self.b)

    def sample(self, rng: np.random.Generator, size: int | None = None) -> Array | float:
        """Sample the square root of the odds, whose logarithm ``kernel`` describes."""
        return np.sqrt(rng.gamma(self.a, size=size) / rng.gamma(self.b, size=size))


@dataclass(frozen=True, repr=False)
class Dirichlet(Prior):
    """Mixture weights are Dirichlet, with the same concentration for every component.

    Parameters
    ----------
    concentration : float
        A larger one favours components of equal size.

    Examples
    --------
    >>> mp.Mixture("x", 3, weights=mp.Dirichlet(4)).weights
    Dirichlet(concentration=4)
    """

    concentration: NumericValue

    def __post_init__(self) -> None:
        self._set_numbers("concentration", (0, 1), SHAPE_BOUNDS)
        if np.ptp(self.concentration) > 0:
            raise ModelError("Components have no order, so Dirichlet takes one concentration for them all.")
