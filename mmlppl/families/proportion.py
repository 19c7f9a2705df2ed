"""The coin: an unknown proportion under a Beta prior."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.special import betainc, betaincinv, betaln, polygamma, xlogy

from mmlppl.arrays import Array, Draws, Rows
from mmlppl.core.base import NO_ROWS, Model, Problem, compute_density_expectations
from mmlppl.core.binary import BinaryPrediction
from mmlppl.core.solutions import (
    TAIL_PROBABILITIES,
    Exact,
    Moments,
    PointEstimate,
    ReferenceStatistics,
    Request,
    Scores,
    State,
    Variable,
)
from mmlppl.errors import DataError, ModelError, require_not_none, require_probability
from mmlppl.priors import Beta
from mmlppl.tables.binary import decode_outcomes, encode_outcomes, infer_outcomes, to_binary_labels
from mmlppl.tables.observed import Observed
from mmlppl.tables.table import Table

if TYPE_CHECKING:
    import pymc as pm


@dataclass(frozen=True, repr=False)
class Proportion(Model):
    """p ~ Beta(a, b);  each row ~ Bernoulli(p).

    Parameters
    ----------
    column : str
        It holds booleans, 0 and 1, or two labels, of which the later in sorted order is the success.
    prior : Beta
        Uniform by default.

    Examples
    --------
    >>> mp.fit(mp.Proportion("hit"), {"hit": [1, 1, 0]}).summary()["mean"].round(2).tolist()
    [0.6]
    """

    column: str
    prior: Beta = Beta(1, 1)  # noqa: RUF009
    outcomes: tuple[str, str] | None = field(default=None, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.column, str):
            raise ModelError(f"column must be a column's name, not {self.column!r}.")
        if not isinstance(self.prior, Beta):
            raise ModelError(f"prior must be a Beta, such as Beta(2, 2), not {self.prior!r}.")

    @property
    def is_binary(self) -> bool:
        return True

    def list_required_columns(self, table: Table) -> list[str]:
        return [self.column]

    def bind(self, table: Table) -> ProportionProblem:
        labels = to_binary_labels(table.get_labels(self.column))
        outcomes = self.outcomes or infer_outcomes(self.column, labels)
        observed = Observed(self.column, encode_outcomes(self.column, labels, outcomes), discrete=True)
        return ProportionProblem(replace(self, outcomes=outcomes), table, observed, observed.values.sum())

    def restore_problem(self, observed: Observed, state: State) -> ProportionProblem:
        success_count = state.get("success_count", observed.values.sum())
        return ProportionProblem(self, Table(pd.DataFrame()), observed, success_count)

    def extend_problem(self, problem: Problem, more: Table) -> ProportionProblem:
        added = self.bind(more)
        observed = problem.observed._replace(values=np.append(problem.observed.values, added.observed.values))
        success_count = problem.get_state()["success_count"] + added.success_count
        return ProportionProblem(self, problem.table.append_rows(more), observed, success_count)

    def widen_prior(self, factor: float, beyond: Model | None = None) -> Proportion:
        return self if beyond else replace(self, prior=self.prior.widened(factor))

    def predict(self, draws: Draws, table: Table) -> BinaryPrediction:
        return _SampledProbability(self, table.frame.index, draws["p"])


class ProportionProblem(Problem):
    model: Proportion

    def __init__(self, model: Proportion, table: Table, observed: Observed, success_count: float) -> None:
        self.model, self.table, self.variables = model, table, [Variable("p")]
        self.observed = observed
        self.success_count, self.failure_count = success_count, observed.row_count - success_count
        if model.outcomes and model.outcomes != ("0", "1"):
            self.notes = (f"p is the probability of {model.outcomes[1]!r}.",)

    def get_state(self) -> State:
        return {"success_count": self.success_count}

    def build_textbook_model(self) -> pm.Model:
        import pymc as pm

        with pm.Model() as model:
            model.add_coord("row", length=len(self.table))
            y = pm.Data("y_data", self.observed.values.astype(int), dims="row")
            p = pm.Beta("p", self.model.prior.a, self.model.prior.b)
            pm.Bernoulli("y", p, observed=y, shape=y.shape[0], dims="row")
        return model

    def find_solution(self, request: Request) -> ProportionSolution:
        return ProportionSolution(self)

    def compute_log_likelihood(self, draws: Draws, rows: Rows) -> Array:
        probabilities = np.where(self.observed.values[rows, None] > 0, draws["p"], 1 - draws["p"])
        return np.log(np.maximum(probabilities, 1e-300))

    def sample_prior(self, rng: np.random.Generator) -> Draws:
        return {"p": rng.beta(self.model.prior.a, self.model.prior.b, 1)}

    def simulate_values(self, draw: Draws, rng: np.random.Generator) -> dict[str, Array]:
        return {self.model.column: (rng.random(len(self.table)) < draw["p"]).astype(float)}

    def simulate(self, draw: Draws, rng: np.random.Generator) -> dict[str, Array]:
        is_success = self.simulate_values(draw, rng)[self.model.column] > 0
        return {self.model.column: decode_outcomes(is_success, require_not_none(self.model.outcomes))}

    def maximize_likelihood(self) -> PointEstimate:
        return self._create_peak(self.success_count / (self.success_count + self.failure_count))

    def find_posterior_mode(self, sample: Callable[[], Draws]) -> PointEstimate:
        above, below = self.model.prior.a + self.success_count - 1, self.model.prior.b + self.failure_count - 1
        if min(above, below) < 0:
            raise ModelError(
                "The posterior density grows without bound at an end, so it has no mode. Use a and b of at least 1."
            )
        return self._create_peak(above / (above + below))

    def _create_peak(self, p: float) -> PointEstimate:
        return PointEstimate(
            {"p": np.array([p])}, float(xlogy(self.success_count, p) + xlogy(self.failure_count, 1 - p)), 1
        )


class ProportionSolution(Exact):
    def __init__(self, problem: ProportionProblem) -> None:
        self.problem, self.prior = problem, problem.model.prior
        self.a, self.b = self.prior.a + problem.success_count, self.prior.b + problem.failure_count

    @property
    def log_evidence(self) -> float:
        return float(betaln(self.a, self.b) - betaln(self.prior.a, self.prior.b))

    def compute_moments(self, variables: Sequence[Variable], probabilities: Array) -> Moments:
        mean = np.array([self.a / (self.a + self.b)])
        sd = np.sqrt(mean * (1 - mean) / (self.a + self.b + 1))
        return Moments(mean, sd, betaincinv(self.a, self.b, probabilities)[:, None])

    def sample(self, count: int, rng: np.random.Generator) -> Draws:
        return {"p": rng.beta(self.a, self.b, count)}

    def predict(self, table: Table) -> BinaryPrediction:
        return _BetaProbability(self, table.frame.index)

    def compute_scores(self) -> Scores:
        if self.problem.observed.omitted.row_count:
            raise DataError(NO_ROWS)
        outcome_counts, total = np.where(self.problem.observed.values > 0, self.a, self.b), self.a + self.b
        return Scores.from_lppd(
            np.log((outcome_counts - 1) / (total - 1)),
            np.log(outcome_counts / total),
            polygamma(1, outcome_counts) - polygamma(1, total),
        )

    def compute_reference_statistics(self, draws: Draws) -> ReferenceStatistics:
        first = np.array([0])
        predictive = compute_density_expectations(self.problem, draws, first, np.exp(self.compute_scores().lppd[first]))
        return ReferenceStatistics(
            ["p"],
            draws["p"][:, None],
            self.compute_moments(self.problem.variables, np.array(TAIL_PROBABILITIES)),
            np.ones((1, 1)),
            predictive,
            lambda _, p: betainc(self.a, self.b, p),
        )


class _SampledProbability(BinaryPrediction):
    """The same probability for every row, known through draws."""

    def __init__(self, model: Proportion, index: pd.Index, draws: Array) -> None:
        super().__init__(model.outcomes or ("0", "1"), index)
        self.draws = np.sort(draws)

    def _compute_probability_moments(self) -> tuple[Array, Array]:
        return np.full(len(self), self.draws.mean()), np.full(len(self), self.draws.var())

    def quantile(self, prob: float) -> Array:
        return np.full(len(self), np.quantile(self.draws, require_probability("prob", prob)))

    def cdf_at(self, values: Array, rows: Array) -> Array:
        return np.searchsorted(self.draws, values, side="right") / len(self.draws)

    def logpdf_at(self, values: Array, rows: Array) -> Array:
        return xlogy(values, self.mean[rows]) + xlogy(1 - values, 1 - self.mean[rows])


class _BetaProbability(_SampledProbability):
    def __init__(self, solution: ProportionSolution, index: pd.Index) -> None:
        super().__init__(solution.problem.model, index, np.empty(0))
        self.solution = solution

    def _compute_probability_moments(self) -> tuple[Array, Array]:
        mean, sd, _ = self.solution.compute_moments(self.solution.problem.variables, np.empty(0))
        return np.repeat(mean, len(self)), np.repeat(sd**2, len(self))

    def quantile(self, prob: float) -> Array:
        return np.full(len(self), betaincinv(self.solution.a, self.solution.b, require_probability("prob", prob)))

    def cdf_at(self, values: Array, rows: Array) -> Array:
        return betainc(self.solution.a, self.solution.b, np.clip(values, 0, 1))
