"""For each of some rows, a mixture of Gaussians with one component at each node."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from mmlppl.arrays import LOG_2PI, Array, log_sum_exp


class Components(NamedTuple):
    """``mean`` and ``variance`` are those of the fitted value, as rows by nodes."""

    mean: Array
    variance: Array
    noise_variance: Array
    weights: Array

    def compute_moments(self) -> tuple[Array, Array]:
        mean = self.mean @ self.weights
        return mean, (self.variance + (self.mean - mean[:, None]) ** 2) @ self.weights

    def compute_cdf(self, values: Array) -> Array:
        sds = np.sqrt(self.variance + self.noise_variance)
        with np.errstate(divide="ignore", invalid="ignore"):
            return ndtr(np.nan_to_num((values[:, None] - self.mean) / sds)) @ self.weights

    def compute_quantiles(self, probabilities: Array, guesses: Array | None = None) -> Array:
        """Return a column for each probability. Close ``guesses`` save all but one pass over the components."""
        means, sds = np.broadcast_arrays(self.mean, np.sqrt(self.variance + self.noise_variance))
        quantiles = np.empty((len(means), len(probabilities)))
        for column, probit in enumerate(ndtri(probabilities)):
            guess = None if guesses is None else guesses[:, column]
            quantiles[:, column] = _solve_quantile(means, sds, self.weights, probit, guess)
        return quantiles


def _solve_quantile(means: Array, sds: Array, weights: Array, probit: float, guess: Array | None) -> Array:
    """By Halley's method inside a bracket, on the probit scale, where the CDF is nearly linear."""
    component_quantiles = means + probit * sds
    low, high = component_quantiles.min(axis=1), component_quantiles.max(axis=1)
    quantiles = component_quantiles @ weights if guess is None else np.clip(guess, low, high)
    tolerance = 1e-6 * (sds @ weights) + 1e-15 * np.abs(quantiles)
    rows, is_active = np.arange(len(quantiles)), high - low > 1e-6 * tolerance
    for _ in range(100):
        if not is_active.any():
            break
        if not is_active.all():
            rows, means, sds = rows[is_active], means[is_active], sds[is_active]
            low, high, tolerance = low[is_active], high[is_active], tolerance[is_active]
        current = quantiles[rows]
        error, step = _compute_halley_step(current, means, sds, weights, probit)
        low, high = np.where(error < 0, current, low), np.where(error < 0, high, current)
        proposed = current + step
        is_inside = (low <= proposed) & (proposed <= high)
        quantiles[rows] = updated = np.where(is_inside, proposed, (low + high) / 2)
        is_close = is_inside & (np.abs(error) < 1e-4)  # the step then cubes the error
        is_active = np.abs(updated - current) > np.where(is_close, 100 * tolerance, tolerance)
    return quantiles


def _compute_halley_step(values: Array, means: Array, sds: Array, weights: Array, target: float) -> tuple[Array, Array]:
    """Return the probit of each row's CDF less ``target``, and the step towards its root."""
    with np.errstate(all="ignore"):
        standard = values[:, None] - means
        standard /= sds
        terms = ndtr(standard)  # reused below, which keeps the work in the cache
        probit = ndtri(terms @ weights)

        np.square(standard, out=terms)
        terms *= -0.5
        np.exp(terms, out=terms)
        terms /= sds
        density = terms @ weights
        terms *= standard
        terms /= sds
        slope = density * np.exp(probit**2 / 2)
        relative_curvature = probit * slope - terms @ weights / density

        newton = np.where(np.isfinite(slope), (target - probit) / slope, np.nan)
        return probit - target, newton / np.clip(1 + newton * relative_curvature / 2, 0.5, 2)


class Residuals(NamedTuple):
    """Of training rows, as rows by nodes."""

    values: Array
    freedom: Array
    """One minus the leverage."""
    noise_variance: Array

    def compute_left_out_log_densities(self) -> Array:
        """Of each row given the other rows, at each node."""
        freedom, squared = np.clip(self.freedom, 1e-300, 1), self.values**2 / self.noise_variance
        return -0.5 * (LOG_2PI + np.log(self.noise_variance) - np.log(freedom) + squared / freedom)

    def compute_waic_terms(self, log_weights: Array) -> tuple[Array, Array]:
        """Return each row's log posterior predictive density, and the posterior variance of its log likelihood."""
        leverage, squared = 1 - np.clip(self.freedom, 0, 1), self.values**2 / self.noise_variance
        normaliser, weights = LOG_2PI + np.log(self.noise_variance), np.exp(log_weights)
        log_densities = -0.5 * (normaliser + np.log1p(leverage) + squared / (1 + leverage))
        means = -0.5 * (normaliser + squared + leverage)
        means -= (means @ weights)[:, None]
        return log_sum_exp(log_densities + log_weights), (leverage * (0.5 * leverage + squared) + means**2) @ weights
