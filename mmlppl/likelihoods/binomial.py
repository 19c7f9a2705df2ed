"""Successes among a known number of trials."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from scipy.special import expit, gammaln

from mmlppl.arrays import Array, softplus
from mmlppl.likelihoods.base import Distribution, Likelihood, Slopes, is_count

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


@dataclass(frozen=True, repr=False)
class Binomial(Likelihood):
    """y ~ Binomial(trials, logistic(linear))."""

    link: ClassVar[str] = "logit"
    discrete: ClassVar[bool] = True
    has_trials: ClassVar[bool] = True
    support: ClassVar[str] = "a whole number from 0 to the row's trials (for a proportion, write I(share * n) ~ ...)"

    def distribution(self, linear: Array, trials: Array) -> Distribution:
        from scipy.stats import binom

        return binom(trials.astype(int), expit(linear))

    def to_pymc(self, linear: TensorVariable, trials: TensorVariable) -> TensorVariable:
        import pymc as pm

        return pm.Binomial.dist(trials, logit_p=linear)

    def log_density(self, y: Array, linear: Array, trials: Array) -> Array:
        return y * linear - trials * softplus(linear) + (gammaln(trials + 1) - gammaln(y + 1) - gammaln(trials - y + 1))

    def allows(self, y: Array, linear: Array, **parameters: Any) -> Array:
        return is_count(y) & (y <= parameters["trials"])

    def moments(self, linear: Array, trials: Array) -> tuple[Array, Array]:
        return (mean := trials * expit(linear)), mean * expit(-linear)

    def slopes(self, y: Array, linear: Array, trials: Array) -> Slopes:
        success, failure = expit(linear), expit(-linear)
        return Slopes(y * failure - (trials - y) * success, trials * success * failure)
