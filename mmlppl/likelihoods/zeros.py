"""A second process for the zeros: a share of structural zeros, or a hurdle that every positive value has passed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from scipy.special import expit

from mmlppl.arrays import Array
from mmlppl.likelihoods.base import Derivatives, Distribution, Slopes, sum_logs
from mmlppl.likelihoods.bernoulli import Bernoulli
from mmlppl.likelihoods.wrapper import Wrapper, allocate_result, evaluate_rows

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

_BERNOULLI, _FAILURE = Bernoulli(), np.zeros((), np.float32)


@dataclass(frozen=True, repr=False)
class ZeroModified(Wrapper):
    """An atom at zero, mixed with the positive part of ``base``. The argument named ``predictor`` has its log odds."""

    zero: float = 0.0
    """The response's zero on the model's scale, which is minus infinity for ``log(y)``."""

    predictor: ClassVar[str]
    couples_parameters: ClassVar[bool] = True
    has_pymc_distribution: ClassVar[bool] = False

    def distribution(self, linear: Array, **parameters: Any) -> Distribution:
        raise NotImplementedError("The mixture has no SciPy distribution: see cdf, moments and sample.")

    def to_pymc(self, linear: TensorVariable, **parameters: Any) -> TensorVariable:
        raise NotImplementedError("The mixture is a potential: see log_density_graph.")

    def split_parameters(self, parameters: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Return the log odds, and the arguments of ``base``."""
        return parameters[self.predictor], {name: value for name, value in parameters.items() if name != self.predictor}

    def compute_base_log_zero(self, linear: Array, **parameters: Any) -> Array:
        """Return the log probability of zero under ``base``."""
        if not self.discrete:
            return np.full((1,) * linear.ndim, -np.inf)
        return np.minimum(self.base.compute_log_zero(linear, **parameters), -np.finfo(linear.dtype).tiny)

    def compute_positive_probability(self, linear: Array, **parameters: Any) -> Array:
        return expit(-parameters[self.predictor])

    def compute_base_weight(self, linear: Array, **parameters: Any) -> Array:
        """Return the ratio of a positive value's probability to its probability under ``base``."""
        base_positive = -np.expm1(self.compute_base_log_zero(linear, **self.split_parameters(parameters)[1]))
        return self.compute_positive_probability(linear, **parameters) / base_positive

    def cdf(self, y: Array, linear: Array, **parameters: Any) -> Array:
        upper_tail = 1 - self.base.cdf(y, linear, **self.split_parameters(parameters)[1])
        return (y >= self.zero) * np.clip(1 - self.compute_base_weight(linear, **parameters) * upper_tail, 0, 1)

    def moments(self, linear: Array, **parameters: Any) -> tuple[Array, Array]:
        """On a log scale they are those of the positive part."""
        mean, variance = self.base.moments(linear, **self.split_parameters(parameters)[1])
        weight = self.compute_base_weight(linear, **parameters) if self.zero == 0 else 1.0
        return weight * mean, weight * (variance + (1 - weight) * mean**2)

    def allows(self, y: Array, linear: Array, **parameters: Any) -> Array:
        parameters.pop(self.predictor, None)
        return (y == self.zero) | self.base.allows(y, linear, **parameters)


@dataclass(frozen=True, repr=False)
class ZeroInflated(ZeroModified):
    """y is 0 with probability logistic(zero_inflation), and otherwise follows ``base`` (Lambert, 1992)."""

    predictor: ClassVar[str] = "zero_inflation"

    def compute_positive_probability(self, linear: Array, **parameters: Any) -> Array:
        log_odds, parameters = self.split_parameters(parameters)
        return -expit(-log_odds) * np.expm1(self.compute_base_log_zero(linear, **parameters))

    def compute_base_weight(self, linear: Array, **parameters: Any) -> Array:
        return expit(-parameters[self.predictor])

    def log_density(self, y: Array, linear: Array, **parameters: Any) -> Array:
        log_odds, parameters = self.split_parameters(parameters)
        result, rows = self.base.log_density(y, linear, **parameters), np.flatnonzero(y == 0)
        result[rows] -= _BERNOULLI.log_density(_FAILURE, log_odds[rows] - result[rows])
        return result + _BERNOULLI.log_density(_FAILURE, log_odds)

    def total_log_density(self, y: Array, linear: Array, **parameters: Any) -> Array:
        (log_odds, arguments), zeros = self.split_parameters(parameters), np.flatnonzero(y == 0)
        total = evaluate_rows(self.base.total_log_density, np.flatnonzero(y), y, linear, arguments)
        log_zero = evaluate_rows(
            lambda _, linear, **selected: self.base.compute_log_zero(linear, **selected), zeros, y, linear, arguments
        )
        odds = np.exp(log_odds)
        total = total + sum_logs(odds[zeros] + np.exp(log_zero)) - sum_logs(1 + odds)
        return total if np.isfinite(total).all() else super().total_log_density(y, linear, **parameters)

    def log_density_graph(self, y: TensorVariable, linear: TensorVariable, **parameters: Any) -> TensorVariable:
        import pytensor.tensor as pt

        log_odds, parameters = self.split_parameters(parameters)
        log_base = self.base.log_density_graph(y, linear, **parameters)
        return pt.where(pt.eq(y, 0), pt.logaddexp(log_odds, log_base), log_base) - pt.softplus(log_odds)

    def sample(self, linear: Array, rng: np.random.Generator, **parameters: Any) -> Array:
        log_odds, parameters = self.split_parameters(parameters)
        return self.base.sample(linear, rng, **parameters) * (rng.random(linear.shape) >= expit(log_odds))

    def _differentiate(self, y: Array, linear: Array, **parameters: Any) -> tuple[Slopes, Slopes, Array]:
        """Return the mean's slopes, the log odds', and their cross term. A zero is not log-concave, so use Fisher's."""
        log_odds, parameters = self.split_parameters(parameters)
        log_zero = self.compute_base_log_zero(linear, **parameters)
        structural, share_at_zero = expit(log_odds), expit(log_odds - log_zero)
        zero_score = self.base.slopes(np.zeros_like(y), linear, **parameters).score
        base_information = self.base.slopes(
            self.base.moments(linear, **parameters)[0], linear, **parameters
        ).information
        base_zeros = (1 - structural) * np.exp(log_zero)
        cross, share = base_zeros * zero_score * share_at_zero, share_at_zero * (y == 0)
        mean = Slopes(
            (1 - share) * self.base.slopes(y, linear, **parameters).score,
            (1 - structural) * base_information - cross * zero_score,
        )
        # Without structural zeros Fisher's information vanishes faster than the score, and a step would have no bound.
        information = structural * (share_at_zero - structural + 0.3 / (1 + 1e4 * structural))
        return mean, Slopes(share - structural, information), cross

    def slopes(self, y: Array, linear: Array, **parameters: Any) -> Slopes:
        return self._differentiate(y, linear, **parameters)[0]

    def compute_derivatives(self, y: Array, linear: Array, names: Sequence[str], **parameters: Any) -> Derivatives:
        derivatives = super().compute_derivatives(y, linear, names[:-1], **parameters)
        _, slopes, cross = self._differentiate(y, linear, **parameters)
        return derivatives.append_predictor(*slopes, cross)


@dataclass(frozen=True, repr=False)
class Hurdle(ZeroModified):
    """y is 0 with probability logistic(hurdle), and otherwise follows ``base`` given y > 0 (Mullahy, 1986)."""

    predictor: ClassVar[str] = "hurdle"

    def _compute_truncated_log_density(self, y: Array, linear: Array, **parameters: Any) -> Array:
        log_density = self.base.log_density(y, linear, **parameters)
        return log_density - np.log(-np.expm1(self.compute_base_log_zero(linear, **parameters)))

    def log_density(self, y: Array, linear: Array, **parameters: Any) -> Array:
        result, (log_odds, parameters) = allocate_result(linear, parameters), self.split_parameters(parameters)
        rows = np.flatnonzero(y != self.zero)
        result[rows] = evaluate_rows(self._compute_truncated_log_density, rows, y, linear, parameters)
        return result + _BERNOULLI.log_density((y == self.zero).astype(linear.dtype), log_odds)

    def _sum_truncated_log_densities(self, y: Array, linear: Array, **parameters: Any) -> Array:
        total = self.base.total_log_density(y, linear, **parameters)
        return total - sum_logs(-np.expm1(self.compute_base_log_zero(linear, **parameters)))

    def total_log_density(self, y: Array, linear: Array, **parameters: Any) -> Array:
        (log_odds, parameters), is_zero = self.split_parameters(parameters), y == self.zero
        total = evaluate_rows(self._sum_truncated_log_densities, np.flatnonzero(~is_zero), y, linear, parameters)
        return total + _BERNOULLI.total_log_density(is_zero.astype(float), log_odds)

    def log_density_graph(self, y: TensorVariable, linear: TensorVariable, **parameters: Any) -> TensorVariable:
        import pytensor.tensor as pt

        (log_odds, parameters), is_zero = self.split_parameters(parameters), pt.eq(y, self.zero)
        positive = self.base.log_density_graph(pt.where(is_zero, 1 if self.discrete else 0.5, y), linear, **parameters)
        if self.discrete:
            positive -= pt.log1mexp(self.base.log_density_graph(pt.zeros_like(y), linear, **parameters))
        return pt.where(is_zero, log_odds, positive) - pt.softplus(log_odds)

    def sample(self, linear: Array, rng: np.random.Generator, **parameters: Any) -> Array:
        log_odds, parameters = self.split_parameters(parameters)
        if self.discrete:
            tail = -np.expm1(self.compute_base_log_zero(linear, **parameters)) * (1 - rng.random(linear.shape))
            values = np.fmax(self.base.distribution(linear, **parameters).isf(np.maximum(tail, 1e-15)), 1)
        else:
            values = self.base.sample(linear, rng, **parameters)
        return np.where(rng.random(linear.shape) < expit(log_odds), self.zero, values)

    def slopes(self, y: Array, linear: Array, **parameters: Any) -> Slopes:
        parameters, is_positive = self.split_parameters(parameters)[1], y != self.zero
        score, information = self.base.slopes(np.where(is_positive, y, 0.5), linear, **parameters)
        if self.discrete:
            zero_odds = 1 / np.expm1(-np.maximum(self.compute_base_log_zero(linear, **parameters), -700))
            zero_score, zero_information = self.base.slopes(np.zeros_like(y), linear, **parameters)
            score = score + zero_odds * zero_score
            truncation = zero_odds * (zero_information - (1 + zero_odds) * zero_score**2)
            information = np.maximum(information + truncation, 0.01 * information)
        return Slopes(score * is_positive, information * is_positive)

    def compute_derivatives(self, y: Array, linear: Array, names: Sequence[str], **parameters: Any) -> Derivatives:
        probability = expit(parameters[self.predictor])
        derivatives = super().compute_derivatives(y, linear, names[:-1], **parameters)
        return derivatives.append_predictor((y == self.zero) - probability, probability * (1 - probability))
