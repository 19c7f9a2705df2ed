"""Times to an event, in the accelerated failure time form."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from mmlppl.arrays import Array
from mmlppl.likelihoods.base import Distribution, Likelihood, Slopes
from mmlppl.priors import InverseGamma, Scale

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

TIME_SUPPORT = "above 0 (for an event at the very start, use a short time, such as half the smallest unit)"


@dataclass(frozen=True, repr=False)
class Weibull(Likelihood):
    """P(y > t) = exp(−(t / exp(linear)) ** shape). A coefficient is the logarithm of a time ratio."""

    shape: Scale | None = None

    link: ClassVar[str] = "log"
    support: ClassVar[str] = TIME_SUPPORT
    statistic: ClassVar[str] = "median"
    ratio_name: ClassVar[str] = "time ratio"
    couples_parameters: ClassVar[bool] = True

    def resolve_defaults(self, y: Array, linear: Array) -> Self:
        """1 / shape is half-normal, and wide enough for the sd of the log times."""
        scale = 2 * (float(np.std(np.log(y) - linear)) or 1.0)
        return replace(self, shape=self.shape or InverseGamma(0.5, 0.5 / scale**2))

    def distribution(self, linear: Array, shape: Array) -> Distribution:
        from scipy.stats import weibull_min

        return weibull_min(shape, scale=np.exp(linear))

    def to_pymc(self, linear: TensorVariable, shape: TensorVariable) -> TensorVariable:
        import pymc as pm

        return pm.Weibull.dist(shape, pm.math.exp(linear))

    def log_density(self, y: Array, linear: Array, shape: Array) -> Array:
        standardised = shape * (np.log(y) - linear)
        return standardised - np.exp(standardised) + np.log(shape) - np.log(y)

    def log_sf(self, y: Array, linear: Array, shape: Array) -> Array:
        with np.errstate(divide="ignore", over="ignore"):
            return -np.exp(shape * (np.log(np.maximum(y, 0)) - linear))

    def log_sf_graph(self, y: TensorVariable, linear: TensorVariable, **parameters: Any) -> TensorVariable:
        import pytensor.tensor as pt

        return -((y * pt.exp(-linear)) ** parameters["shape"])

    def cdf(self, y: Array, linear: Array, shape: Array) -> Array:
        return -np.expm1(self.log_sf(y, linear, shape))

    def moments(self, linear: Array, shape: Array) -> tuple[Array, Array]:
        """The median and a squared scale, which stay moderate at a small shape."""
        median = np.exp(linear) * np.log(2) ** (1 / shape)
        return median, (median / shape) ** 2

    def slopes(self, y: Array, linear: Array, shape: Array) -> Slopes:
        cumulative_hazard = -self.log_sf(y, linear, shape)
        return Slopes(shape * (cumulative_hazard - 1), shape**2 * cumulative_hazard)
