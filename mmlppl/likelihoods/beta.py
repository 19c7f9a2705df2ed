"""Proportions that are not counts of trials (Ferrari and Cribari-Neto, 2004)."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from scipy.special import betaln, digamma, expit, logit

from mmlppl.arrays import Array
from mmlppl.likelihoods.base import Distribution, Likelihood, ParameterDerivatives, Slopes, build_precision_prior
from mmlppl.priors import Scale

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


@dataclass(frozen=True, repr=False)
class BetaProportion(Likelihood):
    """y ~ Beta with mean μ = logistic(linear) and variance μ(1 − μ) / (1 + precision)."""

    precision: Scale | None = None

    link: ClassVar[str] = "logit"
    support: ClassVar[str] = (
        "above 0 and below 1 (divide percentages by 100; for counts of trials use the binomial; for exact 0s add "
        'hurdle="~ 1"; for 1s too, move them inwards, as in I(0.005 + 0.99 * y) ~ ..., with censor_at=(0.005, 0.995))'
    )

    def resolve_defaults(self, y: Array, linear: Array) -> Self:
        mean = expit(linear)
        dispersion = np.mean((y - mean) ** 2) / np.mean(y * (1 - y))
        return replace(self, precision=self.precision or build_precision_prior(dispersion))

    def distribution(self, linear: Array, precision: Array) -> Distribution:
        from scipy.stats import beta

        return beta(*_compute_shapes(linear, precision))

    def to_pymc(self, linear: TensorVariable, precision: TensorVariable) -> TensorVariable:
        import pymc as pm

        return pm.Beta.dist(precision * pm.math.sigmoid(linear), precision * pm.math.sigmoid(-linear))

    def log_density(self, y: Array, linear: Array, precision: Array) -> Array:
        alpha, beta = _compute_shapes(linear, precision)
        return (alpha - 1) * np.log(y) + (beta - 1) * np.log1p(-y) - betaln(alpha, beta)

    def allows(self, y: Array, linear: Array, **parameters: Any) -> Array:
        return (y > 0) & (y < 1)

    def moments(self, linear: Array, precision: Array) -> tuple[Array, Array]:
        return (mean := expit(linear)), mean * (1 - mean) / (1 + precision)

    def slopes(self, y: Array, linear: Array, precision: Array) -> Slopes:
        """With the expected information, since the observed one can be negative."""
        alpha, beta = _compute_shapes(linear, precision)
        derivative = alpha * beta / precision
        score = derivative * (logit(y) - digamma(alpha) + digamma(beta))
        return Slopes(score, derivative**2 * (_approximate_trigamma(alpha) + _approximate_trigamma(beta)))

    def compute_parameter_derivatives(
        self, y: Array, linear: Array, name: str, **parameters: Any
    ) -> ParameterDerivatives:
        precision = parameters["precision"]
        alpha, beta = _compute_shapes(linear, precision)
        score = alpha * (np.log(y) - digamma(alpha)) + beta * (np.log1p(-y) - digamma(beta))
        first, second, total = (shape * _approximate_trigamma(shape) for shape in (alpha, beta, precision))
        information = alpha * first + beta * second - precision * total
        return ParameterDerivatives(
            score + precision * digamma(precision), information, alpha * beta / precision * (first - second)
        )


def _compute_shapes(linear: Array, precision: Array) -> tuple[Array, Array]:
    return precision * expit(linear), precision * expit(-linear)


def _approximate_trigamma(x: Array) -> Array:
    """Two recurrence steps and the asymptotic series, to 4 digits. SciPy's polygamma is far slower."""
    inverse = 1 / (x + 2)
    return 1 / x**2 + 1 / (x + 1) ** 2 + inverse * (1 + inverse * (1 / 2 + inverse * (1 / 6 - inverse**2 / 30)))
