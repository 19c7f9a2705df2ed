"""An outcome with two values."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from scipy.special import expit

from mmlppl.arrays import Array, softplus, sum_softplus
from mmlppl.likelihoods.base import Distribution, Likelihood, Slopes

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


@dataclass(frozen=True, repr=False)
class Bernoulli(Likelihood):
    """y ~ Bernoulli(logistic(linear))."""

    link: ClassVar[str] = "logit"
    discrete: ClassVar[bool] = True
    binary: ClassVar[bool] = True

    def distribution(self, linear: Array) -> Distribution:
        from scipy.stats import bernoulli

        return bernoulli(expit(linear))

    def to_pymc(self, linear: TensorVariable) -> TensorVariable:
        import pymc as pm

        return pm.Bernoulli.dist(logit_p=linear)

    def log_density(self, y: Array, linear: Array) -> Array:
        """Only its absolute error matters, and log is several times faster than log1p."""
        exponents = (1 - 2 * y) * linear
        return -np.log(1 + np.exp(exponents)) if np.max(exponents, initial=0) < 80 else -softplus(exponents)

    def total_log_density(self, y: Array, linear: Array, **parameters: Any) -> Array:
        return y[:, 0] @ linear - sum_softplus(linear)

    def log_density_graph(self, y: TensorVariable, linear: TensorVariable, **parameters: Any) -> TensorVariable:
        import pytensor.tensor as pt

        return -pt.softplus((1 - 2 * y) * linear)

    def moments(self, linear: Array) -> tuple[Array, Array]:
        probability = expit(linear)
        return probability, probability * (1 - probability)

    def slopes(self, y: Array, linear: Array) -> Slopes:
        success, failure = expit(linear), expit(-linear)
        return Slopes(np.where(y > 0, failure, -success), success * failure)
