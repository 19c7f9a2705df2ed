"""Gaussian noise."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from scipy.special import log_ndtr, ndtr

from mmlppl.arrays import Array, normal_logpdf
from mmlppl.likelihoods.base import Distribution, Likelihood, Slopes

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


@dataclass(frozen=True, repr=False)
class Normal(Likelihood):
    """y ~ N(linear, noise_sd²)."""

    has_noise: ClassVar[bool] = True
    is_symmetric: ClassVar[bool] = True
    conjugate: ClassVar[bool] = True

    def distribution(self, linear: Array, noise_sd: Array) -> Distribution:
        from scipy.stats import norm

        return norm(linear, noise_sd)

    def to_pymc(self, linear: TensorVariable, noise_sd: TensorVariable) -> TensorVariable:
        import pymc as pm

        return pm.Normal.dist(linear, noise_sd)

    def log_density(self, y: Array, linear: Array, noise_sd: Array) -> Array:
        return normal_logpdf(y - linear, noise_sd**2)

    def cdf(self, y: Array, linear: Array, noise_sd: Array) -> Array:
        return ndtr((y - linear) / noise_sd)

    def log_cdf(self, y: Array, linear: Array, noise_sd: Array) -> Array:
        return log_ndtr((y - linear) / noise_sd)

    def moments(self, linear: Array, noise_sd: Array) -> tuple[Array, Array]:
        return linear, noise_sd**2

    def slopes(self, y: Array, linear: Array, noise_sd: Array) -> Slopes:
        return Slopes((y - linear) / noise_sd**2, noise_sd**-2.0)
