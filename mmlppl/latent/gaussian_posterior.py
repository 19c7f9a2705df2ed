"""The posterior under Gaussian noise: a mixture of a solver's conditional Gaussians over an integrator's nodes.

Predictions, leave-one-out and draws are written here once, for every solver and integrator.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from mmlppl.arrays import Array, normal_logpdf
from mmlppl.integrators.quadrature import Rule
from mmlppl.latent.integrand import Integrand
from mmlppl.solvers.base import ProjectedRows, RowModel
from mmlppl.solvers.loadings import Loadings
from mmlppl.solvers.mixtures import Components, Residuals

type RuleFunction = Callable[[Rule, RowModel, Any, Array], Array]
"""From a rule, the model at its nodes, some projected rows and their indices to a row of results for each."""
type RowFunction = Callable[[Components, Array], Array]
"""From some rows' components and their indices to a row of results for each."""

MIN_FREEDOM = 1e-7
"""A row whose leverage is nearer than this to 1 is refitted."""


class GaussianPosterior(ABC):
    """Its methods take loadings on the working weights, and on the group effects as written.

    With ``noisy``, a result is about a new observation, which allows a coarser rule than a fitted value does.
    """

    integrand: Integrand
    log_evidence: float
    error: float
    """The standard error of ``log_evidence``."""
    noise_variance: float
    effective_parameters: float

    @abstractmethod
    def _apply_rules(self, function: RuleFunction, rows: Any, noisy: bool, cost: int) -> Array:
        """Apply ``function`` to each row, on as few nodes as that row needs."""

    @abstractmethod
    def _flag_unreliable(self, rule: Rule, weights: Array) -> Array:
        """Return which rows of ``weights``, each a reweighting of the nodes, the rule is too narrow or coarse for."""

    @abstractmethod
    def _rescore_outliers(self, rows: ProjectedRows, log_densities: Array, is_unreliable: Array) -> None:
        """Correct ``log_densities`` where a target is explained by hyperparameters that the nodes do not reach."""

    @abstractmethod
    def _sample_points(self, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return points, and the number of draws at each in ascending order."""

    @abstractmethod
    def compute_median_point(self) -> Array: ...

    def _estimate_loo_error(self, weight_shifts: Array) -> float:
        """``weight_shifts`` holds, for each node, the total change in its weight when each row is left out."""
        return 0.0

    def _reweight(self, rule: Rule, log_values: Array) -> tuple[Array, Array]:
        """Return the log of each row's average over the nodes, and the nodes' weights in that average."""
        log_weights = log_values + rule.log_weights
        largest = log_weights.max(axis=1, keepdims=True)
        weights = np.exp(log_weights - largest)
        totals = weights.sum(axis=1, keepdims=True)
        weights /= totals
        return (largest + np.log(totals))[:, 0], weights

    def map_rows(self, function: RowFunction, loadings: Loadings, noisy: bool, cost: int = 1) -> Array:
        def apply(rule: Rule, model: RowModel, rows: Any, indices: Array) -> Array:
            return function(Components(*model.compute_moments(rows), model.noise_variance, rule.weights), indices)

        return self._apply_rules(apply, self.integrand.solver.project(loadings), noisy, cost)

    def compute_moments(self, loadings: Loadings, noisy: bool) -> tuple[Array, Array]:
        """Of the fitted values."""
        mean, variance = self.map_rows(lambda mixture, _: np.column_stack(mixture.compute_moments()), loadings, noisy).T
        return mean, variance

    def compute_quantiles(self, loadings: Loadings, probabilities: Array, noisy: bool) -> Array:
        """Return a row for each of the loadings. Each rule starts from the answer of the one before."""
        latest = np.full((len(loadings.dense), len(probabilities)), np.nan)
        rows = self.integrand.solver.project(loadings)

        def solve(rule: Rule, model: RowModel, rows: Any, indices: Array) -> Array:
            mixture = Components(*model.compute_moments(rows), noisy * model.noise_variance, rule.weights)
            guesses = None if np.isnan(latest[indices]).any() else latest[indices]
            latest[indices] = mixture.compute_quantiles(probabilities, guesses)
            return latest[indices]

        # The offset is added afterwards, so that it does not loosen the rules' relative tolerance.
        centred = rows._replace(offset=np.zeros(len(latest)))
        return self._apply_rules(solve, centred, noisy, 1) + rows.offset[:, None]

    def compute_log_predictive(self, loadings: Loadings, targets: Array) -> Array:
        def score(rule: Rule, model: RowModel, rows: Any, _: Array) -> Array:
            log_densities, weights = self._reweight(rule, compute_log_densities(model, rows))
            return np.column_stack([log_densities, self._flag_unreliable(rule, weights)])

        rows = self.integrand.solver.project(loadings, targets)
        log_densities, is_unreliable = self._apply_rules(score, rows, True, 1).T
        self._rescore_outliers(rows, log_densities, is_unreliable > 0)
        return log_densities

    def map_residuals(self, function: Callable[[Rule, Residuals], Array], loadings: Loadings, targets: Array) -> Array:
        """As ``map_rows``, for training rows."""
        rows = self.integrand.solver.project_training(loadings, targets)
        return self._apply_rules(
            lambda rule, model, rows, _: function(rule, model.compute_residuals(rows)), rows, True, 1
        )

    def compute_scores(self, loadings: Loadings, targets: Array) -> tuple[Array, float]:
        """Return three columns for training rows: LOO, the log predictive density, and the log likelihood's variance.

        LOO is NaN for a row whose removal would move the hyperparameters away from the nodes. It needs a refit.
        Also return the Monte Carlo error of LOO's total.
        """
        weight_shifts: dict[int, Array] = {}

        def score(rule: Rule, residuals: Residuals) -> Array:
            negative_loo, weights = self._reweight(rule, -residuals.compute_left_out_log_densities())
            needs_refit = self._flag_unreliable(rule, weights) | (residuals.freedom @ rule.weights < MIN_FREEDOM)
            shifts = ~needs_refit @ np.nan_to_num(weights - rule.weights, copy=False) if self.error else np.zeros(1)
            weight_shifts[len(shifts)] = shifts + weight_shifts.get(len(shifts), 0.0)
            loo = np.where(needs_refit, np.nan, -negative_loo)
            return np.column_stack([loo, *residuals.compute_waic_terms(rule.log_weights)])

        scores = self.map_residuals(score, loadings, targets)
        return scores, sum(map(self._estimate_loo_error, weight_shifts.values()))

    def sample(self, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return the points and the effects of independent draws."""
        (points, repeats), parts = self._sample_points(count, rng), []
        for chunk in self.integrand.split_nodes(len(points)):
            is_used = np.arange(repeats[chunk].max()) < repeats[chunk, None]
            parts.append(self.integrand.condition(points[chunk]).sample(is_used.shape[1], rng)[is_used])
        order = rng.permutation(count)
        return np.repeat(points, repeats, axis=0)[order], self.integrand.solver.restore_effects(np.vstack(parts))[order]


def compute_log_densities(model: RowModel, rows: Any) -> Array:
    """Of the rows' targets as new observations, as rows by nodes."""
    mean, variance = model.compute_moments(rows)
    return normal_logpdf(rows.targets[:, None] - mean, variance + model.noise_variance)
