"""With at most two free scales, the noise's and one block's, a grid integrates them to ten digits."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from mmlppl.arrays import Array, iter_row_blocks
from mmlppl.errors import require_not_none
from mmlppl.integrators.quadrature import Grid, Rule, integrate_on_grid, maximize_in_box
from mmlppl.latent.gaussian_posterior import GaussianPosterior, RuleFunction, compute_log_densities
from mmlppl.latent.integrand import Integrand
from mmlppl.latent.prior import LatentPrior
from mmlppl.priors import ScalePrior
from mmlppl.priors.coefficients import FLAT_SD
from mmlppl.solvers.base import ProjectedRows
from mmlppl.solvers.factor import Factor
from mmlppl.solvers.loadings import Loadings
from mmlppl.solvers.spectral import SpectralConditional, SpectralSolver
from mmlppl.terms.hyperparameters import NOISE_INDEX

_SINGLE_NODE = Rule.from_weights(np.empty((1, 0)), np.ones(1))
_RULE_SIZES = ((3, 4), (4, 7), (5, 9), (7, 16), (10, 48), (14, 64))
_RULE_TOLERANCE = 1e-8
_MIN_CELL_COUNT = 300_000  # rows times nodes, below which small rules cost more to build than they save
_MAX_BOUNDARY_WEIGHT, _MAX_IMBALANCE = 1e-9, 1e-3


class _SpectralIntegrand(Integrand[SpectralConditional]):
    """Under a known noise it omits the constant that the residual sum of squares contributes."""

    def compute_log_evidence(self, points: Array) -> Array:
        conditional = self.condition(points)
        is_noise_known = isinstance(self.space.priors[NOISE_INDEX], float)
        return conditional.log_evidence_without_rss if is_noise_known else conditional.log_evidence


class QuadraturePosterior(GaussianPosterior):
    """Its nodes hold the free entries of a point."""

    error = 0.0

    def __init__(self, prior: LatentPrior, solver: SpectralSolver) -> None:
        self.prior, self.space, self.solver = prior, prior.space, solver
        self.integrand = _SpectralIntegrand(prior, solver)
        self.scale_index = require_not_none(prior.single_scale_index)
        self.noise, self.scale = (prior.space.priors[index] for index in (NOISE_INDEX, self.scale_index))
        self.is_in_noise_sds = bool((prior.is_in_noise_sds | prior.is_in_unexplained_sds)[-1])
        self.unit = prior.typical_weight**-0.5 if prior.is_in_unexplained_sds[-1] else 1.0
        """The block's sd when both scales are 1."""
        self.is_intercept_flat = prior.blocks[0].local_scale == FLAT_SD and bool(solver.intercept_column.any())
        self.flat_count = self.is_intercept_flat + len(solver.rotation) * (self.scale == FLAT_SD)
        self._small_rules: dict[tuple[int, int], tuple[Rule, SpectralConditional]] = {}

    def condition(self, nodes: Array) -> SpectralConditional:
        return self.integrand.condition(self.space.complete(nodes))

    def compute_log_joint(self, nodes: Array) -> Array:
        return self.integrand.compute_log_joint(self.space.complete(nodes))

    def tune(self) -> QuadraturePosterior:
        """Replace each ``"evidence"`` by the value that maximises the evidence (PRML 3.5)."""
        if not (indices := self.space.tuned_indices):
            return self

        def fix_values(log_values: Array) -> QuadraturePosterior:
            space = self.space.replace_priors(dict(zip(indices, np.exp(log_values).tolist(), strict=True)))
            return QuadraturePosterior(self.prior.with_space(space), self.solver)

        def integrate_others(nodes: Array) -> Array:
            return np.array([fix_values(node).log_evidence for node in nodes])

        if len(indices) == 2 and (maximum := self._maximize_profile()) is not None:
            return fix_values(maximum)
        low, high = (bound[np.isin(self.space.free, indices)] for bound in self.find_bounds())
        objective = self.compute_log_joint if len(indices) == len(self.space.free) else integrate_others
        return fix_values(maximize_in_box(objective, low, high))

    def _maximize_profile(self) -> Array | None:
        """Return both log scales at the evidence's maximum, if any intercept is flat and orthogonal to the block.

        The noise then has a closed form given the ratio of the scales, which leaves a search in one variable.
        """
        solver, column, rss = self.solver, self.solver.intercept_column, self.solver.projection.rss
        size = solver.rank - column.any()
        if column.any() and not (self.flat_count and np.abs(column[:size]).sum() <= 1e-9 * abs(column[size])):
            return None
        gains, squares, df = (
            solver.singular[:size] ** 2,
            solver.response[:size] ** 2,
            solver.row_count - self.flat_count,
        )
        if not size or not gains[-1] > 1e-24 * gains[0] or not rss > 1e-20 * squares.sum():
            return None
        log_ratios = np.arange(-np.log(gains[0]) - 25, np.log((1 + squares.sum() / rss) * df / gains[-1]) + 3, 0.5)
        shrinkage = 1 / (1 + np.exp(log_ratios)[:, None] * gains)
        best = log_ratio = log_ratios[np.argmax(np.log(shrinkage).sum(axis=1) - df * np.log(rss + shrinkage @ squares))]
        for _ in range(30):  # for the root of the derivative, within the best grid point's neighbourhood
            shrinkage = 1 / (1 + np.exp(log_ratio) * gains)
            slopes, total = shrinkage * (1 - shrinkage), rss + shrinkage @ squares
            fraction = slopes @ squares / total
            gradient = df * fraction + shrinkage.sum() - size
            curvature = slopes.sum() + df * (slopes * (1 - 2 * shrinkage) @ squares / total - fraction**2)
            step = gradient / curvature if curvature > 0 else np.sign(gradient)
            if abs((updated := min(max(log_ratio + step, best - 0.5), best + 0.5)) - log_ratio) < 1e-7:
                break
            log_ratio = updated
        return np.log(total / df) / 2 + np.array([0, log_ratio / 2])

    def find_bounds(self) -> tuple[Array, Array]:
        """Return ranges of the free log scales that contain every mode which the rows alone can produce."""
        solver, rss = self.solver, self.solver.projection.rss
        total = rss + solver.response @ solver.response
        noise_sds = [np.sqrt(squares / solver.row_count) for squares in (total, rss) if squares > 0] or [1.0]
        singular = solver.singular[solver.is_informed] * self.unit
        scales = [min(noise_sds) / singular[0], np.sqrt(total or 1.0) / singular[-1]] if len(singular) else []
        if self.is_in_noise_sds:
            scales = [scale / noise_sd for scale in scales for noise_sd in noise_sds]
        ranges = []
        for index in self.space.free:
            typical = getattr(self.space.priors[index], "typical", None) or 0.0
            ranges.append(
                np.log([*(noise_sds if index == NOISE_INDEX else scales), *[typical] * bool(typical)] or [1.0])
            )
        return np.array([values.min() - 4 for values in ranges]), np.array([values.max() + 4 for values in ranges])

    @property
    def tail_powers(self) -> dict[int, float]:
        """For the noise sd and the block's scale, by index: the order below which its posterior moments exist."""
        counts = self.solver.row_count - self.flat_count, int(self.solver.is_informed.sum())
        return {
            index: prior.powers[1] + count if isinstance(prior, ScalePrior) else np.inf
            for index, prior, count in zip(
                (NOISE_INDEX, self.scale_index), (self.noise, self.scale), counts, strict=True
            )
        }

    @cached_property
    def grid(self) -> Grid:
        tilts = np.clip(np.array([self.tail_powers[index] for index in self.space.free]) - 0.6, 0, 2)
        return integrate_on_grid(self.compute_log_joint, *self.find_bounds(), tilts=tilts)

    @cached_property
    def rule(self) -> Rule:
        return self.grid.rule if len(self.space.free) else _SINGLE_NODE

    @cached_property
    def _conditional(self) -> SpectralConditional:
        return self.condition(self.rule.nodes)

    @property
    def log_evidence(self) -> float:  # type: ignore[override]
        constant = -self.solver.projection.rss / (2 * self.noise**2) if isinstance(self.noise, float) else 0.0
        return self.grid.log_integral + constant

    @property
    def noise_variance(self) -> float:  # type: ignore[override]
        return float(self.rule.weights @ self._conditional.noise_variance)

    @property
    def effective_parameters(self) -> float:  # type: ignore[override]
        return float(self.rule.weights @ self._conditional.effective_parameters)

    @cached_property
    def mean(self) -> Array:
        """In the solver's coordinates."""
        mean = self.rule.weights @ self._conditional.informed_mean
        return np.append(mean, np.zeros(len(self.solver.singular) + 1 - len(mean)))

    @cached_property
    def _covariance_root(self) -> tuple[Array, Array]:
        """The covariance is the first part times its transpose, plus the second's squares on the block's diagonal."""
        conditional, weights = self._conditional, self.rule.weights
        deviations = conditional.informed_mean - self.mean[: conditional.size + 1]
        stacked = np.vstack([deviations, conditional.intercept_direction]) * np.sqrt(np.tile(weights, 2))[:, None]
        variances = np.full(len(self.solver.singular), weights @ conditional.block_variance)
        variances[: conditional.size] = weights @ conditional.variance
        return Factor.from_matrix(stacked).triangle.T, np.sqrt(variances)

    def multiply_covariance_root(self, loadings: Array) -> Array:
        """Return vectors whose inner products are the covariances of ``loadings`` on the solver's coordinates."""
        root, sds = self._covariance_root
        return np.hstack([loadings[:, : len(root)] @ root, loadings[:, 1:] * sds])

    def compute_moments(self, loadings: Loadings, noisy: bool) -> tuple[Array, Array]:
        """One covariance serves every row, which is faster than any rule."""
        rows = self.solver.project(loadings)
        projected, variance = rows.loadings.dense, np.empty(len(rows.offset))
        for block in iter_row_blocks(*projected.shape):
            variance[block] = (self.multiply_covariance_root(projected[block]) ** 2).sum(axis=1)
        return rows.offset + projected @ self.mean, variance

    def compute_median_point(self) -> Array:
        medians = [self.grid.compute_quantile(axis, np.array(0.5)) for axis in range(len(self.space.free))]
        return self.space.complete(np.array([medians]))[0]

    def _generate_rules(self, cell_count: int) -> Iterator[tuple[Rule, SpectralConditional]]:
        """Yield ever larger rules. Each is built only when a row needs it."""
        is_large = len(self.space.free) and cell_count * len(self.rule.weights) >= _MIN_CELL_COUNT
        for size in _RULE_SIZES if is_large else ():
            if size not in self._small_rules:
                rule = self.grid.build_gauss_rule(*size)
                self._small_rules[size] = rule, self.condition(rule.nodes)
            if 2 * len(self._small_rules[size][0].weights) > len(self.rule.weights):
                break
            yield self._small_rules[size]
        yield self.rule, self._conditional

    def _apply_rules(self, function: RuleFunction, rows: Any, noisy: bool, cost: int) -> Array:
        """A row is done when two successive rules agree. With many rows, a dozen nodes serve most of them."""

        def apply(rule: Rule, conditional: SpectralConditional, indices: Array) -> Array:
            min_block_size = 32 if cost == 1 else 8  # fewer rows make the products with a large rule slow
            blocks = list(iter_row_blocks(len(indices), 8 * cost * len(rule.weights), min_block_size)) or [slice(0)]
            return np.concatenate(
                [function(rule, conditional, rows.take(indices[block]), indices[block]) for block in blocks]
            )

        pending = np.arange(len(rows[1]))
        rules = self._generate_rules(len(pending) * cost)
        results = apply(*next(rules), pending)
        tolerance = _RULE_TOLERANCE * np.fmin(np.abs(results).max(initial=0), 1)  # or tiny units would always agree
        for rule, conditional in rules:
            refined = apply(rule, conditional, pending)
            agrees = np.isclose(refined, results[pending], rtol=_RULE_TOLERANCE, atol=tolerance).all(axis=1)
            results[pending] = refined
            if not len(pending := pending[~agrees]):
                break
        return results

    def _flag_unreliable(self, rule: Rule, weights: Array) -> Array:
        is_too_narrow = weights[:, rule.is_boundary].sum(axis=1) > _MAX_BOUNDARY_WEIGHT
        return is_too_narrow | (np.abs(weights @ rule.signs).max(axis=1, initial=0) > _MAX_IMBALANCE)

    def _rescore_outliers(self, rows: ProjectedRows, log_densities: Array, is_unreliable: Array) -> None:
        """Integrate again with the worst row included, and reweight that grid for the other outliers."""
        while len(outliers := np.flatnonzero(is_unreliable)):
            worst_index = outliers[np.argmin(log_densities[outliers])]
            worst = rows.take(np.array([worst_index]))

            def compute_log_joint(nodes: Array, worst: ProjectedRows = worst) -> Array:
                return self.compute_log_joint(nodes) + compute_log_densities(self.condition(nodes), worst)[0]

            grid = integrate_on_grid(compute_log_joint, *self.find_bounds())
            conditional = self.condition(grid.rule.nodes)
            log_ratios = grid.log_integral - self.grid.log_integral - compute_log_densities(conditional, worst)[0]
            for block in iter_row_blocks(len(outliers), len(log_ratios)):
                log_values = compute_log_densities(conditional, rows.take(outliers[block])) + log_ratios
                log_densities[outliers[block]], weights = self._reweight(grid.rule, log_values)
                is_unreliable[outliers[block]] = self._flag_unreliable(grid.rule, weights)
            is_unreliable[worst_index] = False

    def _sample_points(self, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        return self.space.complete(self.grid.sample(count, rng)), np.ones(count, dtype=int)
