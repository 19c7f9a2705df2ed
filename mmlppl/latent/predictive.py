"""The distribution of a regression's response at some rows, on the model's scale: a mixture over nodes or draws."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Self

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.special import ndtri

from mmlppl.arrays import (
    Array,
    Draws,
    compute_weighted_row_quantiles,
    get_draw_weights,
    iter_row_blocks,
    log_sum_exp,
    select_draws,
)
from mmlppl.core.prediction import Spread, invert_cdf, invert_discrete_cdf
from mmlppl.integrators.sobol import resample_indices, thin_draws
from mmlppl.latent.gaussian_posterior import GaussianPosterior, RowFunction
from mmlppl.latent.inputs import Inputs
from mmlppl.latent.specification import Specification
from mmlppl.likelihoods.links import LINKS
from mmlppl.likelihoods.zeros import ZeroModified
from mmlppl.solvers.mixtures import Components

_MAX_CDF_DRAW_COUNT = 1024
_MIN_CONDENSED_CELL_COUNT = 2_000_000  # rows times draws
_COARSE_DRAW_COUNT, _FINE_DRAW_COUNT, _RESAMPLED_DRAW_COUNT = 16, 64, 4000
_CONDENSED_TOLERANCE = 0.002  # in sds of a prediction


class Mixture(ABC):
    """Where ``noisy`` is false, a method is about the fitted value rather than a new observation."""

    @cached_property
    def spread(self) -> Spread:
        return self._compute_spread()

    @abstractmethod
    def _compute_spread(self) -> Spread: ...

    @abstractmethod
    def compute_log_density(self, values: Array, rows: Array) -> Array: ...

    @abstractmethod
    def compute_cdf(self, values: Array, rows: Array, noisy: bool = True) -> Array: ...

    def sample_rows(self, linear: Array, parameters: dict[str, Array], draws: Draws, rng: np.random.Generator) -> Array:
        """Return new observations, given the arguments of the likelihood at ``draws``."""
        return rng.normal(linear, parameters["noise_sd"])

    def compute_quantiles(self, probabilities: Array, noisy: bool = True) -> Array:
        """A row for each probability."""
        mean, aleatoric_var, epistemic_var = self.spread
        sd = np.sqrt(epistemic_var + noisy * aleatoric_var)
        return np.array(
            [
                invert_cdf(lambda values, rows: self.compute_cdf(values, rows, noisy), probability, mean, sd)
                for probability in probabilities
            ]
        )


class GaussianMixture(Mixture):
    inputs: Inputs

    @abstractmethod
    def map_rows(self, function: RowFunction, rows: Array, noisy: bool, cost: int = 1) -> Array:
        """Apply a function to the components of some rows. Its second argument is their indices in ``rows``."""

    @property
    def _all_rows(self) -> Array:
        return np.arange(len(self.inputs.offset))

    def compute_cdf(self, values: Array, rows: Array, noisy: bool = True) -> Array:
        return self.map_rows(lambda components, indices: components.compute_cdf(values[indices])[:, None], rows, noisy)[
            :, 0
        ]

    def compute_quantiles(self, probabilities: Array, noisy: bool = True) -> Array:
        return self.map_rows(lambda components, _: components.compute_quantiles(probabilities), self._all_rows, noisy).T

    def compute_transformed_spread(self, transform: Callable[[Array], Array]) -> Spread:
        """Of ``transform`` of the response, by Gauss-Hermite quadrature."""
        steps, weights = hermegauss(32)
        weights, centre = weights / weights.sum(), transform(self.spread.mean)

        def compute_moments(components: Components, indices: Array) -> Array:
            outer_steps, outer_weights = (steps, weights) if components.variance.any() else (np.zeros(1), np.ones(1))
            fitted = components.mean[..., None] + np.sqrt(components.variance)[..., None] * outer_steps
            noise = np.sqrt(components.noise_variance)[..., None, None] * steps
            values = transform(fitted[..., None] + noise) - centre[indices, None, None, None]
            conditional_means = values @ weights
            statistics = (
                conditional_means,
                (values - conditional_means[..., None]) ** 2 @ weights,
                conditional_means**2,
            )
            return np.column_stack([values @ outer_weights @ components.weights for values in statistics])

        shift, aleatoric_var, squared = self.map_rows(compute_moments, self._all_rows, True, cost=128).T
        return Spread(centre + shift, aleatoric_var, np.maximum(squared - shift**2, 0))


class NodeMixture(GaussianMixture):
    """The exact distribution. The posterior has one noise sd, so weighted rows are scaled on the way in and out."""

    def __init__(self, posterior: GaussianPosterior, inputs: Inputs) -> None:
        self.posterior, self.inputs = posterior, inputs
        self._roots = np.ones(len(inputs.offset)) if inputs.weights is None else np.sqrt(inputs.weights)
        self._scaled = inputs.loadings.scale_rows(None if inputs.weights is None else self._roots)

    @cached_property
    def fitted_moments(self) -> tuple[Array, Array]:
        mean, variance = self.posterior.compute_moments(self.inputs.loadings, noisy=False)
        return mean + self.inputs.offset, variance

    def _compute_spread(self) -> Spread:
        (mean, variance), roots = self.posterior.compute_moments(self._scaled, noisy=True), self._roots
        return Spread(mean / roots + self.inputs.offset, self.posterior.noise_variance / roots**2, variance / roots**2)

    def map_rows(self, function: RowFunction, rows: Array, noisy: bool, cost: int = 1) -> Array:
        def unscale(mixture: Components, indices: Array) -> Array:
            mean, variance, noise_variance, weights = mixture
            if self.inputs.weights is not None:
                roots = self._roots[rows[indices], None]
                mean, variance, noise_variance = mean / roots, variance / roots**2, noise_variance / roots**2
            mean = mean + self.inputs.offset[rows[indices], None]
            return function(Components(mean, variance, noisy * noise_variance, weights), indices)

        return self.posterior.map_rows(unscale, self._scaled.take(rows), noisy, cost)

    def compute_quantiles(self, probabilities: Array, noisy: bool = True) -> Array:
        return self.posterior.compute_quantiles(self._scaled, probabilities, noisy).T / self._roots + self.inputs.offset

    def compute_log_density(self, values: Array, rows: Array) -> Array:
        targets = (values - self.inputs.offset[rows]) * self._roots[rows]
        return self.posterior.compute_log_predictive(self._scaled.take(rows), targets) + np.log(self._roots[rows])


class DrawMixture(Mixture):
    """Under any likelihood."""

    def __init__(self, model: Specification, inputs: Inputs, draws: Draws) -> None:
        self.model, self.inputs, self.draws, self.likelihood = model, inputs, draws, model.likelihood

    @cached_property
    def cdf_draws(self) -> Draws:
        """A cdf is slow, and smooth enough that a thousand draws give three digits."""
        return self.draws if self.likelihood.conjugate else thin_draws(self.draws, _MAX_CDF_DRAW_COUNT)

    def compute_arguments(self, rows: Array, draws: Draws) -> tuple[Array, dict[str, Array]]:
        inputs = self.inputs.take(rows)
        return inputs.compute_linear(draws), inputs.compute_parameters(self.model, draws)

    def sample_rows(self, linear: Array, parameters: dict[str, Array], draws: Draws, rng: np.random.Generator) -> Array:
        return self.likelihood.sample(linear, rng, **parameters)

    def map_blocks(
        self, function: Callable[..., Array], rows: Array | None = None, draws: Draws | None = None
    ) -> Array:
        """Apply a function to each block of rows: their linear predictor, their slice, and the other parameters."""
        draws = draws or self.draws
        rows, results = np.arange(len(self.inputs.offset)) if rows is None else rows, []
        for block in list(iter_row_blocks(len(rows), len(draws["coef"]))) or [slice(0)]:
            with np.errstate(over="ignore", divide="ignore"):
                linear, parameters = self.compute_arguments(rows[block], draws)
                results.append(function(linear, block, **parameters))
        return np.concatenate(results)

    def _compute_spread(self) -> Spread:
        weights = get_draw_weights(self.draws)

        def compute_block(linear: Array, _: slice, **parameters: Array) -> Array:
            means, variances = np.broadcast_arrays(*self.likelihood.moments(linear, **parameters))
            mean = means @ weights
            return np.column_stack([mean, variances @ weights, (means - mean[:, None]) ** 2 @ weights])

        return Spread(*self.map_blocks(compute_block, None, self.draws).T)

    def compute_log_density(self, values: Array, rows: Array) -> Array:
        def compute_block(linear: Array, block: slice, **parameters: Array) -> Array:
            with np.errstate(invalid="ignore"):
                log_densities = self.likelihood.log_density(values[block, None], linear, **parameters)
            is_allowed = self.likelihood.allows(values[block, None], linear, **parameters)
            return log_sum_exp(np.where(is_allowed, log_densities, -np.inf) + np.log(get_draw_weights(self.draws)))

        return self.map_blocks(compute_block, rows, self.draws)

    @property
    def _is_monotone(self) -> bool:
        """Whether the fitted value is a function of the mean's predictor alone."""
        return self.likelihood.statistic == "mean" and not isinstance(self.likelihood, ZeroModified)

    def _compute_fitted(self, linear: Array, **parameters: Array) -> Array:
        if not self._is_monotone:
            return self.likelihood.moments(linear, **parameters)[0]
        return LINKS[self.likelihood.link].inverse(linear) * parameters.get("trials", 1)

    def compute_cdf(self, values: Array, rows: Array, noisy: bool = True) -> Array:
        draws = self.cdf_draws if noisy else self.draws

        def compute_block(linear: Array, block: slice, **parameters: Array) -> Array:
            if noisy:
                return self.likelihood.cdf(values[block, None], linear, **parameters) @ get_draw_weights(draws)
            return (self._compute_fitted(linear, **parameters) <= values[block, None]) @ get_draw_weights(draws)

        return self.map_blocks(compute_block, rows, draws)

    def compute_quantiles(self, probabilities: Array, noisy: bool = True) -> Array:
        """In a large table most rows' quantiles follow from a few draws that have the moments of all the draws."""
        rows = np.arange(len(self.inputs.offset))
        is_large = len(rows) * len(self.draws["coef"]) > _MIN_CONDENSED_CELL_COUNT
        if not noisy:
            return self._compute_fitted_quantiles(probabilities, is_large)
        if not is_large or isinstance(self.likelihood, ZeroModified):
            return self._invert_cdf(probabilities)
        coarse, fine = self._condense(_COARSE_DRAW_COUNT, _FINE_DRAW_COUNT)
        quantiles = coarse._invert_cdf(probabilities)
        is_resolved = [fine._has_same_cdf(coarse, values, rows) for values in quantiles]
        if len(unresolved := np.flatnonzero(~np.all(is_resolved, axis=0))):
            quantiles[:, unresolved] = type(self)(self.model, self.inputs.take(unresolved), self.draws)._invert_cdf(
                probabilities
            )
        return quantiles

    def _compute_fitted_quantiles(self, probabilities: Array, is_large: bool) -> Array:
        draws = self.draws
        if is_large and "_share" in draws:  # equal weights need no sorting
            draws = select_draws(draws, resample_indices(draws["_share"], _RESAMPLED_DRAW_COUNT))

        def compute_block(linear: Array, _: slice, **parameters: Array) -> Array:
            if not self._is_monotone:
                fitted = self._compute_fitted(linear, **parameters)
                return compute_weighted_row_quantiles(fitted, get_draw_weights(draws), probabilities)
            return self._compute_fitted(
                compute_weighted_row_quantiles(linear, get_draw_weights(draws), probabilities), **parameters
            )

        return self.map_blocks(compute_block, None, draws).T

    def _invert_cdf(self, probabilities: Array) -> Array:
        sd = np.sqrt(self.spread.aleatoric_var + self.spread.epistemic_var)
        if isinstance(self.likelihood, ZeroModified) and not self.likelihood.discrete:
            return np.array(
                [self._invert_above_atom(probability, self.likelihood.zero, sd) for probability in probabilities]
            )
        if not self.likelihood.discrete:
            return super().compute_quantiles(probabilities)
        return np.array(
            [invert_discrete_cdf(self.compute_cdf, probability, self.spread.mean, sd) for probability in probabilities]
        )

    def _invert_above_atom(self, probability: float, atom: float, sd: Array) -> Array:
        quantiles = np.full(len(sd), atom)
        above = np.flatnonzero(self.compute_cdf(quantiles, np.arange(len(sd))) < probability)
        quantiles[above] = invert_cdf(
            lambda values, rows: self.compute_cdf(values, above[rows]), probability, self.spread.mean[above], sd[above]
        )
        return quantiles

    def _has_same_cdf(self, other: DrawMixture, values: Array, rows: Array) -> Array:
        """Whether the two cdfs are the same at these values, and for counts at the one below."""
        points = (values, values - 1) if self.likelihood.discrete else (values,)
        first, second = (
            ndtri(np.clip([mixture.compute_cdf(x, rows) for x in points], 1e-15, 1 - 1e-15))
            for mixture in (self, other)
        )
        return np.abs(first - second).max(axis=0) < _CONDENSED_TOLERANCE

    def _condense(self, *counts: int) -> Iterator[Self]:
        """Yield each count of draws, transformed to keep two moments of the linear predictors and the parameters."""
        weights, offset = get_draw_weights(self.draws), self.inputs.offset
        mean, sd = self.map_blocks(
            lambda linear, _, **__: np.column_stack(_compute_mean_and_sd(linear, weights)), None, self.draws
        ).T
        for count in counts:
            subset, equal = select_draws(self.draws, resample_indices(weights, count)), np.full(count, 1 / count)
            for name in (*self.likelihood.parameters, "noise_sd"):
                logs = np.log(subset[name])
                scale, shift = _match_moments(
                    _compute_mean_and_sd(logs, equal), _compute_mean_and_sd(np.log(self.draws[name]), weights)
                )
                subset[name] = np.exp(scale * logs + shift)
            scale, shift = _match_moments(_compute_mean_and_sd(self.inputs.compute_linear(subset), equal), (mean, sd))
            inputs = self.inputs._replace(
                loadings=self.inputs.loadings.scale_rows(scale), offset=scale * offset + shift
            )
            yield type(self)(self.model, inputs, subset)


def _compute_mean_and_sd(values: Array, weights: Array) -> tuple[Array, Array]:
    """The mean and the sd along the last axis."""
    mean = values @ weights
    deviations = values - np.expand_dims(mean, -1)
    return mean, np.sqrt(np.square(deviations, out=deviations) @ weights)


def _match_moments(actual: tuple[Array, Array], target: tuple[Array, Array]) -> tuple[Array, Array]:
    """Return the scale and shift that map one mean and sd to another."""
    (mean, sd), (target_mean, target_sd) = actual, target
    scale = np.where(sd > 1e-3 * target_sd, target_sd / np.maximum(sd, 1e-300), 1.0)
    return scale, target_mean - scale * mean


class GaussianDrawMixture(DrawMixture, GaussianMixture):
    def map_rows(self, function: RowFunction, rows: Array, noisy: bool, cost: int = 1) -> Array:
        def map_block(linear: Array, block: slice, noise_sd: Array) -> Array:
            noise_var, indices = np.broadcast_to(noisy * noise_sd**2, linear.shape), np.arange(len(rows))[block]
            parts = list(iter_row_blocks(len(indices), cost * linear.shape[1])) or [slice(0)]
            mixtures = (
                Components(linear[part], np.zeros((1, 1)), noise_var[part], get_draw_weights(self.draws))
                for part in parts
            )
            return np.concatenate(
                [function(mixture, indices[part]) for mixture, part in zip(mixtures, parts, strict=True)]
            )

        return self.map_blocks(map_block, rows, self.draws)
