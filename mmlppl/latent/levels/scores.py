"""Scores for a left-out row or group, with the group effects that it informs integrated out.

Importance ratios of whole draws have heavy tails where a row has a high leverage on its level's effect.
"""

from functools import partial

import numpy as np

from mmlppl.arrays import Array, Draws, get_draw_weights
from mmlppl.core.left_out import Reweighted, get_replicates
from mmlppl.core.weighted import WeightedSolution
from mmlppl.errors import require_not_none
from mmlppl.integrators.lattice import LatticeRule
from mmlppl.integrators.sobol import resample_indices
from mmlppl.latent.bound import BoundRegression
from mmlppl.latent.laplace import Expansion, LaplaceIntegrand
from mmlppl.latent.levels.integrator import LevelIntegrator
from mmlppl.latent.levels.nesting import (
    GroupColumns,
    Nesting,
    build_sums,
    is_nested,
    list_group_columns,
    select_nested_groupings,
)

_MAX_LEVERAGE, _MIN_ESS_FRACTION = 0.4, 0.25
"""Beyond either, a level's nodes do not cover the posterior without a row, so its cluster is integrated again."""
_MAX_COPY_FACTOR = 30
"""The limit on the rows in those copies of clusters, relative to the table's."""
_MAX_LOG_RATIO = 80
"""Within the range of single precision."""
_GROUP_VARIANCE, _ROW_VARIANCE, _SHARED_VARIANCE = 0.02, 0.05, 0.5
"""Of the estimate of a total log likelihood. The first two are twice the bias of the total score."""


class LevelScorer:
    def __init__(self, problem: BoundRegression, draws: Draws, rng: np.random.Generator) -> None:
        self.problem, self.draws, self.rng, engine = problem, draws, rng, problem.engine
        self.groupings = list_group_columns(problem)
        self.weights, self.replicates = get_draw_weights(draws), get_replicates(draws)
        self.points = require_not_none(engine.prior.space.extract_points(draws))
        self.effects, indices = problem.latent.extract_effects(draws), resample_indices(self.weights, 32)
        expansion = Expansion.from_draws(engine.observations, self.points[indices], self.effects[indices])
        self.integrand = LaplaceIntegrand(engine.observations, engine.prior, expansion)

    def _build_nesting(self, groupings: list[GroupColumns]) -> Nesting:
        return Nesting(self.integrand.observations, self.integrand.prior.layout, groupings)

    def _build_integrator(self, nesting: Nesting, variance: float, *initial_rules: LatticeRule) -> LevelIntegrator:
        levels = LevelIntegrator(nesting, self.integrand, self.rng, initial_rules)
        point, effects, _ = self.integrand.expansion
        levels.refine_rules(point, effects[nesting.outer], variance)
        return levels

    def _integrate_clusters(self, nesting: Nesting, variance: float) -> Array:
        """Return each cluster's log likelihood at each draw."""
        levels, outer = self._build_integrator(nesting, variance), self.effects[:, nesting.outer]
        return np.vstack([levels.integrate_tile(tile, self.points, outer).log_values for tile in nesting.tiles])

    def score_groups(self, codes: Array) -> Array | None:
        """Return each group's log likelihood at each draw, or None if no grouping lies within those of ``codes``."""
        nested_groupings = [grouping for grouping in self.groupings if is_nested(grouping.codes, codes)]
        if not nested_groupings:
            return None
        nesting = self._build_nesting(select_nested_groupings(nested_groupings))
        first_rows = np.concatenate([tile.rows[tile.layers[0].first_rows] for tile in nesting.tiles])
        totals = build_sums(codes[first_rows]) @ self._integrate_clusters(nesting, _GROUP_VARIANCE)
        return totals + np.bincount(codes, self.problem.log_slopes)[:, None]

    def score_rows(self) -> Reweighted:
        """Integrate the innermost grouping, and for each row that needs it, further ones."""
        groupings = select_nested_groupings(self.groupings)
        scores, leverages = self._score_on_shared_nodes(self._build_nesting(groupings[-1:]))
        scores.ess_fraction[leverages > _MAX_LEVERAGE] = 0
        if len(rows := np.flatnonzero(~(scores.variance + np.abs(scores.lppd - scores.loo) < _MAX_LOG_RATIO / 8))):
            # These rows' ratios may have been clipped.
            values = self.problem.compute_log_likelihood(self.draws, rows) - self.problem.log_slopes[rows, None]
            unclipped = Reweighted.from_log_likelihood(values, self.weights, self.replicates)
            scores.lppd[rows], scores.variance[rows], scores.ess_fraction[rows] = unclipped.lppd, unclipped.variance, 0
        for depth in reversed(range(len(groupings))):
            rows, codes = np.flatnonzero(scores.ess_fraction < _MIN_ESS_FRACTION), groupings[depth].codes
            if not 0 < np.bincount(codes)[codes[rows]].sum() <= _MAX_COPY_FACTOR * len(codes):
                break
            nesting = self._build_nesting(groupings[depth:])
            with_row, without_row = (
                self._integrate_clusters(nesting.copy_clusters(rows, flag), _ROW_VARIANCE) for flag in (False, True)
            )
            rescored = Reweighted.from_log_likelihood(with_row - without_row, self.weights, self.replicates)
            scores.loo[rows], scores.influences[rows] = rescored.loo, rescored.influences
            scores.ess_fraction[rows] = rescored.ess_fraction
        return scores._replace(loo=scores.loo + self.problem.log_slopes, lppd=scores.lppd + self.problem.log_slopes)

    def _score_on_shared_nodes(self, nesting: Nesting) -> tuple[Reweighted, Array]:
        """Also return each row's leverage on its level."""
        initial_rule = LatticeRule(4, sd=1.5 ** (1 / len(nesting.groupings[0].values)))
        levels = self._build_integrator(nesting, _SHARED_VARIANCE, initial_rule)
        point, effects, _ = self.integrand.expansion
        y, linear, arguments = nesting.observations.compute_arguments(point[None], effects[None])
        centres, parts, leverages = nesting.observations.likelihood.log_density(y, linear, **arguments), [], []
        for tile in nesting.tiles:
            statistic = partial(_compute_moments, centre := centres[tile.rows].astype(np.float32))
            moments = levels.average_statistic(tile, self.points, self.effects, statistic)
            parts.append(Reweighted.from_moments(centre[:, 0], moments, self.weights, self.replicates))
            _, cluster, _ = next(levels.iter_clusters(tile, point[None], effects[None, nesting.outer]))
            leverages.append(cluster.compute_leverages()[:, 0])
        positions = nesting.row_positions
        scores = Reweighted(*(values[positions] for values in Reweighted.concatenate(parts)))
        return scores, np.concatenate(leverages)[positions]


def _compute_moments(centre: Array, log_densities: Array, *_: object) -> Array:
    """As ``Reweighted.from_moments`` takes them."""
    inverse, ratios, deviations, squares = moments = np.empty((4, *log_densities.shape), np.float32)
    np.clip(log_densities - centre, -_MAX_LOG_RATIO, _MAX_LOG_RATIO, out=deviations)
    np.reciprocal(np.exp(deviations, out=ratios), out=inverse)
    np.square(deviations, out=squares)
    return moments


class GroupedSolution(WeightedSolution):
    problem: BoundRegression

    def reweight_rows(self) -> Reweighted:
        return LevelScorer(self.problem, self.nodes, self.request.create_rng(stream=1)).score_rows()
