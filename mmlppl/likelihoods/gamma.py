"""Positive amounts whose sd is proportional to their mean."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from scipy.special import gammaln

from mmlppl.arrays import Array
from mmlppl.likelihoods.base import Distribution, Likelihood, Slopes, build_precision_prior
from mmlppl.priors import Scale

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


@dataclass(frozen=True, repr=False)
class Gamma(Likelihood):
    """y ~ Gamma with mean μ = exp(linear) and variance μ² / shape."""

    shape: Scale | None = None

    link: ClassVar[str] = "log"
    support: ClassVar[str] = 'above 0 (if the zeros are real, add hurdle="~ 1")'

    def resolve_defaults(self, y: Array, linear: Array) -> Self:
        log_ratios = np.log(y) - linear
        return replace(self, shape=self.shape or build_precision_prior(2 * np.mean(np.expm1(log_ratios) - log_ratios)))

    def distribution(self, linear: Array, shape: Array) -> Distribution:
        from scipy.stats import gamma

        return gamma(shape, scale=np.exp(linear) / shape)

    def to_pymc(self, linear: TensorVariable, shape: TensorVariable) -> TensorVariable:
        import pymc as pm

        return pm.Gamma.dist(shape, shape * pm.math.exp(-linear))

    def log_density(self, y: Array, linear: Array, shape: Array) -> Array:
        log_ratio = np.log(y) - linear
        return shape * (log_ratio - np.exp(log_ratio)) + (shape * np.log(shape) - gammaln(shape)) - np.log(y)

    def moments(self, linear: Array, shape: Array) -> tuple[Array, Array]:
        return (mean := np.exp(linear)), mean**2 / shape

    def slopes(self, y: Array, linear: Array, shape: Array) -> Slopes:
        ratio = y * np.exp(-linear)
        return Slopes(shape * (ratio - 1), shape * ratio)
