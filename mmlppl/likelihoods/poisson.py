"""Counts whose variance is their mean."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from scipy.special import gammaln

from mmlppl.arrays import Array
from mmlppl.likelihoods.base import Distribution, Likelihood, Slopes, is_count

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


@dataclass(frozen=True, repr=False)
class Poisson(Likelihood):
    """y ~ Poisson(exp(linear))."""

    link: ClassVar[str] = "log"
    discrete: ClassVar[bool] = True
    support: ClassVar[str] = "a whole number of at least 0"

    def distribution(self, linear: Array) -> Distribution:
        from scipy.stats import poisson

        return poisson(np.exp(linear))

    def to_pymc(self, linear: TensorVariable) -> TensorVariable:
        import pymc as pm

        return pm.Poisson.dist(pm.math.exp(linear))

    def log_density(self, y: Array, linear: Array) -> Array:
        return y * linear - np.exp(linear) - gammaln(y + 1)

    def total_log_density(self, y: Array, linear: Array, **parameters: Any) -> Array:
        return y[:, 0] @ linear - np.exp(linear).sum(axis=0) - gammaln(y + 1).sum()

    def compute_log_zero(self, linear: Array) -> Array:
        return -np.exp(linear)

    def allows(self, y: Array, linear: Array, **parameters: Any) -> Array:
        return is_count(y)

    def moments(self, linear: Array) -> tuple[Array, Array]:
        return (mean := np.exp(linear)), mean

    def slopes(self, y: Array, linear: Array) -> Slopes:
        mean = np.exp(linear)
        return Slopes(y - mean, mean)
