"""Counts that vary more than Poisson's."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from scipy.special import betaln, expit, gammaln

from mmlppl.arrays import Array, softplus
from mmlppl.likelihoods.base import Distribution, Likelihood, Slopes, is_count
from mmlppl.priors import HalfStudentT, Scale

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

_MAX_FAST_SHAPE = 1e4
"""Above it, a difference of log gamma functions loses too many digits."""


@dataclass(frozen=True, repr=False)
class NegativeBinomial(Likelihood):
    """y ~ NegativeBinomial with mean μ = exp(linear) and variance μ + μ² / shape."""

    shape: Scale | None = None

    link: ClassVar[str] = "log"
    discrete: ClassVar[bool] = True
    support: ClassVar[str] = "a whole number of at least 0"

    def resolve_defaults(self, y: Array, linear: Array) -> Self:
        """With large counts, even a variance of twice the mean needs a large shape."""
        mean = np.exp(linear)
        null_shape = np.sum(mean**2) / max(np.sum((y - mean) ** 2 - mean), mean.sum())
        return replace(self, shape=self.shape or HalfStudentT(1, max(2.0, float(null_shape))))

    def distribution(self, linear: Array, shape: Array) -> Distribution:
        from scipy.stats import nbinom

        return nbinom(shape, expit(np.log(shape) - linear))

    def to_pymc(self, linear: TensorVariable, shape: TensorVariable) -> TensorVariable:
        import pymc as pm

        return pm.NegativeBinomial.dist(mu=pm.math.exp(linear), alpha=shape)

    def log_density(self, y: Array, linear: Array, shape: Array) -> Array:
        log_odds = linear - np.log(shape)
        return y * log_odds - (y + shape) * softplus(log_odds) + _compute_log_binomial(y, shape)

    def total_log_density(self, y: Array, linear: Array, **parameters: Any) -> Array:
        shape = parameters["shape"]
        if np.ndim(shape) != 1 or not shape.max() < _MAX_FAST_SHAPE:
            return super().total_log_density(y, linear, shape=shape)
        counts, (distinct, frequencies) = y[:, 0], np.unique(y, return_counts=True)
        log_sums = np.log(np.exp(linear) + shape)
        log_rising = frequencies @ gammaln(distinct[:, None] + shape) - frequencies @ gammaln(distinct + 1)
        shape_terms = len(y) * (shape * np.log(shape) - gammaln(shape)) - shape * log_sums.sum(axis=0)
        return counts @ linear - counts @ log_sums + log_rising + shape_terms

    def compute_log_zero(self, linear: Array, shape: Array) -> Array:
        return -shape * np.log1p(np.exp(linear) / shape)

    def allows(self, y: Array, linear: Array, **parameters: Any) -> Array:
        return is_count(y)

    def moments(self, linear: Array, shape: Array) -> tuple[Array, Array]:
        return (mean := np.exp(linear)), mean + mean**2 / shape

    def slopes(self, y: Array, linear: Array, shape: Array) -> Slopes:
        log_odds = linear - np.log(shape)
        success, failure = expit(log_odds), expit(-log_odds)
        return Slopes(y * failure - shape * success, (y + shape) * success * failure)


def _compute_log_binomial(y: Array, shape: Array) -> Array:
    """The log binomial coefficient. It is slow, so a column of counts is worked out once for each distinct count."""
    if y.ndim == 2 and y.shape[1] == 1 and np.ndim(shape) == 1:
        distinct, indices = np.unique(y[:, 0], return_inverse=True)
        return (-betaln(distinct[:, None] + 1, shape) - np.log(distinct[:, None] + shape))[indices]
    return -betaln(y + 1, shape) - np.log(y + shape)
