"""Posterior distributions of a vector of quantities: closed-form, weighted draws, or a mixture over models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from mmlppl.arrays import Array, compute_weighted_row_quantiles
from mmlppl.latent.predictive import NodeMixture
from mmlppl.solvers.mixtures import Components

_TAIL_FRACTION = 0.03
_MAX_PARETO_SHAPES = (0.7, 0.5)
"""The largest Pareto shapes at which draws can estimate a mean and a variance."""
_BISECTION_COUNT = 60


class Distributions(ABC):
    @abstractmethod
    def compute_moments(self) -> tuple[Array, Array]:
        """Return each quantity's mean and variance, or NaN where the moment does not exist."""

    @abstractmethod
    def compute_quantiles(self, probabilities: Array) -> Array:
        """Return one row of quantiles per probability."""

    @abstractmethod
    def compute_survival(self, values: Array) -> Array:
        """Return the probability that each quantity exceeds its entry in ``values``."""

    def summarise(self, tails: Array) -> dict[str, Array]:
        mean, variance = self.compute_moments()
        median, lower, upper = self.compute_quantiles(np.append(0.5, tails))
        return {"mean": mean, "median": median, "sd": np.sqrt(variance), "lower": lower, "upper": upper}


def _mask_undefined_moments(mean: Array, variance: Array, order: Array | float) -> tuple[Array, Array]:
    return np.where(order > 1, mean, np.nan), np.where(order > 2, variance, np.nan)


class LinearDistributions(Distributions):
    """Linear functions of a Gaussian regression's effects. Their moments exist below ``order``."""

    def __init__(self, functions: NodeMixture, order: float) -> None:
        self.functions, self.order = functions, order

    def compute_moments(self) -> tuple[Array, Array]:
        return _mask_undefined_moments(*self.functions.fitted_moments, self.order)

    def compute_quantiles(self, probabilities: Array) -> Array:
        return self.functions.compute_quantiles(probabilities, noisy=False)

    def compute_survival(self, values: Array) -> Array:
        mean, variance = self.functions.fitted_moments
        cdf = self.functions.compute_cdf(values, np.arange(len(values)), noisy=False)
        return np.where(variance > 0, np.clip(1 - cdf, 0, 1), mean > values)


class TransformedDistributions(Distributions):
    """A monotone transform of linear functions. Its quantiles are the transformed quantiles."""

    def __init__(
        self,
        linear: LinearDistributions,
        forward: Callable[[Array], Array],
        inverse: Callable[[Array], Array],
        is_increasing: bool,
    ) -> None:
        self.linear, self.forward, self.inverse, self.is_increasing = linear, forward, inverse, is_increasing

    def compute_moments(self) -> tuple[Array, Array]:
        nodes, weights = hermegauss(48)

        def integrate_moments(components: Components, _: Array) -> Array:
            values = self.forward(components.mean[..., None] + np.sqrt(components.variance)[..., None] * nodes)
            mean = values @ weights @ components.weights / weights.sum()
            variance = (values - mean[:, None, None]) ** 2 @ weights @ components.weights / weights.sum()
            return np.column_stack([mean, variance])

        functions, order = self.linear.functions, self.linear.order
        rows = np.arange(len(functions.inputs.offset))
        if order <= 1:
            return np.full(len(rows), np.nan), np.full(len(rows), np.nan)
        mean, variance = functions.map_rows(integrate_moments, rows, noisy=False, cost=len(nodes)).T
        return _mask_undefined_moments(mean, variance, order)

    def compute_quantiles(self, probabilities: Array) -> Array:
        return self.forward(self.linear.compute_quantiles(probabilities if self.is_increasing else 1 - probabilities))

    def compute_survival(self, values: Array) -> Array:
        survival = self.linear.compute_survival(self.inverse(values))
        return survival if self.is_increasing else 1 - survival


class SampledDistributions(Distributions):
    """``values`` has one column per draw. If ``unbounded``, a few draws may dominate the moments."""

    def __init__(self, values: Array, shares: Array, order: Array | float, unbounded: bool) -> None:
        self.values, self.shares, self.order, self.unbounded = values, shares, order, unbounded
        self.undefined = np.isnan(values).any(axis=1)
        """A mask of the quantities with NaN draws, such as a difference of two infinite medians."""

    def compute_moments(self) -> tuple[Array, Array]:
        with np.errstate(all="ignore"):
            mean = self.values @ self.shares
            moments = _mask_undefined_moments(mean, (self.values - mean[:, None]) ** 2 @ self.shares, self.order)
            shapes = self._estimate_tail_shapes() if self.unbounded else np.zeros(len(mean))
        mean, variance = (
            np.where(shapes > max_shape, np.nan, moment)
            for moment, max_shape in zip(moments, _MAX_PARETO_SHAPES, strict=True)
        )
        return mean, variance

    def _estimate_tail_shapes(self) -> Array:
        """Return Hill's estimate of the Pareto shape, from the draws of largest magnitude."""
        magnitudes = np.abs(self.values)
        thresholds = compute_weighted_row_quantiles(magnitudes, self.shares, np.array([1 - _TAIL_FRACTION]))
        return np.log(np.fmax(magnitudes / thresholds, 1)) @ self.shares / _TAIL_FRACTION

    def compute_quantiles(self, probabilities: Array) -> Array:
        with np.errstate(invalid="ignore"):
            quantiles = compute_weighted_row_quantiles(self.values, self.shares, probabilities).T
        return np.where(self.undefined, np.nan, quantiles)

    def compute_survival(self, values: Array) -> Array:
        return np.where(self.undefined, np.nan, np.minimum((self.values > values[:, None]) @ self.shares, 1))


class MixtureDistributions(Distributions):
    def __init__(self, components: Sequence[Distributions], weights: Array) -> None:
        self.components, self.weights = components, weights

    def compute_moments(self) -> tuple[Array, Array]:
        means, variances = np.stack([component.compute_moments() for component in self.components], axis=1)
        mean = self.weights @ means
        return mean, self.weights @ (variances + (means - mean) ** 2)

    def compute_quantiles(self, probabilities: Array) -> Array:
        """Use bisection, because a model without the predictor has a point mass at no effect."""
        component_quantiles = np.array([component.compute_quantiles(probabilities) for component in self.components])
        quantiles = []
        for probability, low, high in zip(
            probabilities, component_quantiles.min(axis=0), component_quantiles.max(axis=0), strict=True
        ):
            for _ in range(_BISECTION_COUNT):
                middle = (low + high) / 2
                is_below_quantile = self.compute_survival(middle) > 1 - probability
                low, high = np.where(is_below_quantile, middle, low), np.where(is_below_quantile, high, middle)
            quantiles.append(high)
        # Bisection only approaches a point mass, so snap to the component quantile that it equals.
        distances = np.abs(component_quantiles - quantiles)
        nearest = np.take_along_axis(component_quantiles, distances.argmin(axis=0)[None], axis=0)[0]
        return np.where(distances.min(axis=0) <= 1e-14 * np.ptp(component_quantiles, axis=0), nearest, quantiles)

    def compute_survival(self, values: Array) -> Array:
        return self.weights @ np.array([component.compute_survival(values) for component in self.components])
