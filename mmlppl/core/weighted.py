"""A posterior represented by weighted draws."""

from collections.abc import Sequence

import numpy as np

from mmlppl.arrays import (
    Array,
    Draws,
    compute_weighted_row_quantiles,
    get_draw_weights,
    iter_row_blocks,
    log_sum_exp,
    select_draws,
    select_spaced_indices,
)
from mmlppl.backend.sampling import import_array_stats
from mmlppl.core.base import Problem, compute_density_expectations
from mmlppl.core.left_out import Reweighted, get_replicates
from mmlppl.core.prediction import Prediction
from mmlppl.core.solutions import (
    TAIL_PROBABILITIES,
    Exact,
    Moments,
    ReferenceStatistics,
    Request,
    Scores,
    State,
    Variable,
    flatten_draws,
)
from mmlppl.integrators.sobol import REPLICATE_COUNT, resample_draws
from mmlppl.parallel import map_in_threads
from mmlppl.tables.table import Table

MAX_REFIT_COUNT = 60


def estimate_pareto_k(log_ratios: Array) -> float:
    """Return the Pareto shape of the weights' tail, or 0 if the largest weight is under 3 times the mean."""
    finite = log_ratios[np.isfinite(log_ratios)]
    if finite.max() - log_sum_exp(log_ratios) + np.log(len(log_ratios)) < np.log(3):
        return 0.0
    with np.errstate(all="ignore"):
        return float(import_array_stats().psislw(-finite)[1])


def compute_weighted_moments(values: Array, weights: Array, probabilities: Array) -> Moments:
    """Return the weighted mean, sd and quantiles of each column of ``values``."""
    mean = weights @ values
    quantiles = compute_weighted_row_quantiles(values.T, weights, probabilities).T
    return Moments(mean, np.sqrt(weights @ (values - mean) ** 2), quantiles)


def compute_weighted_reference(
    problem: Problem, nodes: Draws, draws: Draws, effective_size: float
) -> ReferenceStatistics:
    sampled, reference, weights = (
        problem.compute_checked_quantities(draws),
        problem.compute_checked_quantities(nodes),
        get_draw_weights(nodes),
    )
    labels = [label for label in sampled if np.ptp(reference[label]) > 1e-12 * np.abs(reference[label]).max()]
    values = np.column_stack([reference[label] for label in labels])
    moments = compute_weighted_moments(values, weights, np.array(TAIL_PROBABILITIES))
    standardised = (values - moments.mean) / moments.sd
    is_heavy_tailed = weights @ standardised**4 > 15  # their moments converge too slowly to test
    standardised = standardised[:, :100] * np.sqrt(weights)[:, None]
    rows = select_spaced_indices(len(problem.table), 5)
    predictive = compute_density_expectations(
        problem, draws, rows, np.exp(problem.compute_log_likelihood(nodes, rows)) @ weights
    )

    def cdf(index: int, points: Array) -> Array:
        order = np.argsort(values[:, index])
        return np.interp(points, values[order, index], np.cumsum(weights[order]))

    sampled_values = np.column_stack([sampled[label] for label in labels])
    moments = moments._replace(sd=np.where(is_heavy_tailed, np.nan, moments.sd))
    return ReferenceStatistics(
        labels, sampled_values, moments, standardised.T @ standardised, predictive, cdf, effective_size
    )


class WeightedSolution(Exact):
    def __init__(
        self,
        problem: Problem,
        nodes: Draws,
        log_shares: Array,
        log_evidence: float,
        error: float = 0.0,
        pareto_k: float = 0.0,
        route: str = "exact",
        request: Request = Request(),  # noqa: B008
    ) -> None:
        self.problem, self.request, self.route = problem, request, route
        self.method = "quadrature" if route == "exact" else "importance sampling"
        self._log_evidence, self.error, self.pareto_k = log_evidence, error, pareto_k
        self.log_shares = log_shares - log_sum_exp(log_shares)
        self.shares = np.exp(self.log_shares)
        self.nodes, self.effective_size = nodes | {"_share": self.shares}, float(1 / (self.shares**2).sum())

    @property
    def log_evidence(self) -> float:
        return self._log_evidence

    def compute_moments(self, variables: Sequence[Variable], probabilities: Array) -> Moments:
        return compute_weighted_moments(flatten_draws(variables, self.nodes), self.shares, probabilities)

    def compute_r_hats(self, variables: Sequence[Variable]) -> Array:
        """Return R-hat with replicates as chains: the ratio of the total sd to the within-replicate sd."""
        values = flatten_draws(variables, self.nodes)
        values = values - self.shares @ values
        replicate_weights = self.shares * (self.nodes["_replicate"] == np.arange(REPLICATE_COUNT)[:, None])
        between_variance, total_variance = (
            ((replicate_weights @ values) ** 2).T @ (1 / replicate_weights.sum(axis=1)),
            self.shares @ values**2,
        )
        with np.errstate(all="ignore"):
            return np.sqrt(total_variance / (total_variance - between_variance))

    def sample(self, count: int, rng: np.random.Generator) -> Draws:
        return resample_draws(self.nodes, count, rng)

    def predict(self, table: Table) -> Prediction:
        return self.problem.predict(self.nodes, table)

    def compute_reference_statistics(self, draws: Draws) -> ReferenceStatistics:
        return compute_weighted_reference(self.problem, self.nodes, draws, self.effective_size)

    def compute_scores(self) -> Scores:
        def refit(row: int) -> Exact | None:
            return self.problem.drop_rows(np.array([row])).find_solution(self.request)

        return self.reweight_rows().refit_unreliable(refit, (self.log_evidence, self.error), MAX_REFIT_COUNT)

    def reweight_rows(self) -> Reweighted:
        def reweight(rows: slice) -> Reweighted:
            values = self.problem.compute_log_likelihood(self.nodes, rows)
            return Reweighted.from_log_likelihood(values, self.shares, get_replicates(self.nodes))

        blocks = list(iter_row_blocks(len(self.problem.rows), 4 * len(self.shares)))
        self.problem.compute_log_likelihood(self.nodes, slice(1))  # fills the caches before the threads start
        return Reweighted.concatenate(map_in_threads(reweight, blocks, worth_it=len(blocks) > 8))

    def get_state(self) -> State:
        nodes = select_draws(self.nodes, slice(None))
        metadata = {
            "log_evidence": self.log_evidence,
            "error": self.error,
            "pareto_k": self.pareto_k,
            "route": self.route,
        }
        return {"nodes": nodes, "log_shares": self.log_shares, **metadata}
