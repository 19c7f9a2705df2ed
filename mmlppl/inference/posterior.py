"""The posterior types of a ``Fit``: exact, importance-weighted, and sampled."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mmlppl.arrays import Array, Draws, get_draw_weights
from mmlppl.backend.sampling import (
    DEFAULT_DRAWS,
    Diagnostics,
    Settings,
    compute_r_hats,
    import_array_stats,
    split_by_chain,
)
from mmlppl.bridging.bridge import Evidence
from mmlppl.core.base import Problem
from mmlppl.core.prediction import Prediction
from mmlppl.core.solutions import Exact, Request, Variable, flatten_draws
from mmlppl.core.weighted import WeightedSolution
from mmlppl.inference.sample import BRIDGING, SAMPLING, ProblemSample, sample_problem, score_draws
from mmlppl.inference.scores import Pointwise
from mmlppl.latent.gaussian_solution import GaussianSolution
from mmlppl.latent.multi_output import MultiOutputSolution
from mmlppl.tables.table import Table


def is_signed(name: str) -> bool:
    """Whether the variable ``name`` can be negative. A regression's other variables are scales."""
    return name.endswith(("coef", "_corr", "threshold"))


class WeightDiagnostics(NamedTuple):
    """Diagnostics of importance weights that passed validation. ``r_hat`` compares independent replicates."""

    r_hat: float
    ess: float
    divergences: int
    n_draws: int
    pareto_k: float
    trouble: None = None

    def __str__(self) -> str:
        return f"ESS {self.ess:,.0f} of {self.n_draws:,} draws, Pareto k {self.pareto_k:z.2f}"


class Posterior(ABC):
    method: str
    problem: Problem
    settings: Settings
    diagnostics: Diagnostics | WeightDiagnostics | None = None
    statistics: dict[str, Array] = {}  # noqa: RUF012
    notes: tuple[str, ...] = ()
    has_p_positive = True
    draws: Draws
    pointwise: Pointwise

    @abstractmethod
    def compute_summary_columns(self, variables: list[Variable], tails: Array) -> dict[str, Array]:
        """Return the summary's columns: ``mean``, ``sd``, ``lower``, ``upper`` and any diagnostics."""

    @abstractmethod
    def evidence(self, target_se: float) -> Evidence: ...

    def predict(self, table: Table) -> Prediction:
        return self.problem.predict(self.draws, table)

    def sample_prior(self, names: list[str], count: int, rng: np.random.Generator) -> Draws:
        """Return joint draws from the prior of the variables ``names``."""
        draws = [self.problem.sample_prior(rng) for _ in range(count)]
        return {name: np.concatenate([draw[name] for draw in draws]) for name in names}

    def summary(self, variables: list[Variable], prob: float) -> pd.DataFrame:
        labels = [label for variable in variables for label in variable.labels]
        table = pd.DataFrame(self.compute_summary_columns(variables, np.array([1 - prob, 1 + prob]) / 2), index=labels)
        if self.has_p_positive and any(variable.name == "coef" for variable in variables):
            probabilities = [
                self.compute_p_positive(variable) if is_signed(variable.name) else np.ones(len(variable.labels))
                for variable in variables
            ]
            table["p_positive"] = np.concatenate(probabilities)
        return table.rename(columns={"lower": f"eti{100 * prob:g}_lb", "upper": f"eti{100 * prob:g}_ub"})

    def compute_p_positive(self, variable: Variable) -> Array:
        return _compute_positive_fraction(variable, self.draws)


def _compute_positive_fraction(variable: Variable, draws: Draws) -> Array:
    return np.minimum(get_draw_weights(draws) @ (flatten_draws([variable], draws) > 0), 1)


class ExactPosterior(Posterior):
    method = "exact"

    def __init__(self, problem: Problem, exact: Exact, settings: Settings) -> None:
        self.problem, self.exact, self.settings = problem, exact, settings
        self._log_evidence = exact.log_evidence  # eager, so that fit() raises if the integration fails

    @cached_property
    def draws(self) -> Draws:  # type: ignore[override]
        count = (self.settings.draws or DEFAULT_DRAWS) * self.settings.chains
        return self.exact.sample(count, self.settings.create_rng(SAMPLING))

    @cached_property
    def pointwise(self) -> Pointwise:  # type: ignore[override]
        return Pointwise.from_scores(self.exact.compute_scores())

    def compute_summary_columns(self, variables: list[Variable], tails: Array) -> dict[str, Array]:
        mean, sd, (lower, upper) = self.exact.compute_moments(variables, tails)
        return {"mean": mean, "sd": sd, "lower": lower, "upper": upper}

    def evidence(self, target_se: float) -> Evidence:
        return Evidence(float(self._log_evidence), self.exact.error, self.exact.method)

    def predict(self, table: Table) -> Prediction:
        return self.exact.predict(table)

    def compute_p_positive(self, variable: Variable) -> Array:
        if isinstance(self.exact, WeightedSolution):
            return _compute_positive_fraction(variable, self.exact.nodes)
        solutions = self.exact.parts if isinstance(self.exact, MultiOutputSolution) else [self.exact]
        coefficients = [
            solution.build_coefficient_mixture() for solution in solutions if isinstance(solution, GaussianSolution)
        ]
        if variable.name != "coef" or len(coefficients) < len(solutions):
            return super().compute_p_positive(variable)
        indices = np.arange(variable.shape[0])
        cdf = np.column_stack(
            [coefficient.compute_cdf(np.zeros(len(indices)), indices, noisy=False) for coefficient in coefficients]
        )
        return np.clip(1 - cdf.ravel(), 0, 1)


class ImportancePosterior(ExactPosterior):
    method = "importance"
    exact: WeightedSolution

    @cached_property
    def diagnostics(self) -> WeightDiagnostics:  # type: ignore[override]
        exact = self.exact
        r_hat = float(np.nanmax(exact.compute_r_hats(self.problem.variables), initial=1))
        return WeightDiagnostics(r_hat, exact.effective_size, 0, len(exact.shares), exact.pareto_k)

    @cached_property
    def pointwise(self) -> Pointwise:  # type: ignore[override]
        return Pointwise.from_scores(self.exact.compute_scores(), len(self.exact.shares))

    @cached_property
    def statistics(self) -> dict[str, Array]:  # type: ignore[override]
        return {"diverging": np.zeros((self.settings.chains, self.settings.draws or DEFAULT_DRAWS), dtype=bool)}

    def compute_summary_columns(self, variables: list[Variable], tails: Array) -> dict[str, Array]:
        statistics = super().compute_summary_columns(variables, tails)
        effective_sizes = np.full(len(statistics["sd"]), self.exact.effective_size)
        errors = {
            "mcse_mean": statistics["sd"] / np.sqrt(effective_sizes),
            "mcse_sd": statistics["sd"] / np.sqrt(2 * effective_sizes),
        }
        return (
            statistics
            | {"ess_bulk": effective_sizes, "ess_tail": effective_sizes, "r_hat": self.exact.compute_r_hats(variables)}
            | errors
        )


def build_solved_posterior(problem: Problem, exact: Exact, settings: Settings) -> ExactPosterior:
    return (ImportancePosterior if exact.route == "importance" else ExactPosterior)(problem, exact, settings)


class EmpiricalPosterior(Posterior):
    """A posterior represented by its draws."""

    method = "mcmc"

    def compute_summary_columns(self, variables: list[Variable], tails: Array) -> dict[str, Array]:
        values = flatten_draws(variables, self.draws)
        lower, upper = np.quantile(values, tails, axis=0)
        is_varying = np.ptp(values, axis=0) > 0
        sd = values.std(axis=0, ddof=1) * is_varying
        # Standardise, because ArviZ treats a quantity with a tiny scale as constant.
        series = split_by_chain((values - values.mean(axis=0))[:, is_varying] / sd[is_varying], self.settings.chains)
        stats, diagnostic_values = import_array_stats(), np.full((5, len(sd)), np.nan)
        diagnostic_values[:, is_varying] = [
            stats.ess(series, method="bulk"),
            stats.ess(series, method="tail", prob=0.055),
            compute_r_hats(
                split_by_chain(values[:, is_varying], self.settings.chains)
            ),  # unscaled, as rounding would break tied ranks
            stats.mcse(series, method="mean") * sd[is_varying],
            stats.mcse(series, method="sd") * sd[is_varying],
        ]
        diagnostics = dict(
            zip(("ess_bulk", "ess_tail", "r_hat", "mcse_mean", "mcse_sd"), diagnostic_values, strict=True)
        )
        return {"mean": values.mean(axis=0), "sd": sd, "lower": lower, "upper": upper} | diagnostics


class SampledPosterior(EmpiricalPosterior):
    diagnostics: Diagnostics

    def __init__(self, problem: Problem, settings: Settings) -> None:
        self.problem, self.settings = problem, settings
        self.draws, self.diagnostics = self.sample.draws, self.sample.diagnostics
        self.statistics, self.notes = self.sample.chains.statistics, self.sample.notes

    @cached_property
    def sample(self) -> ProblemSample:
        return sample_problem(self.problem, self.settings)

    def __getstate__(self) -> dict[str, Any]:
        """Omit ``sample``, whose compiled code cannot be pickled. The seed reproduces it on demand."""
        return {name: value for name, value in self.__dict__.items() if name != "sample"}

    @cached_property
    def pointwise(self) -> Pointwise:  # type: ignore[override]
        scores = score_draws(self.problem, self.draws, self.diagnostics)
        is_exact = len(scores.unreliable_rows) and self._exact_loo is not None
        return scores.refit_unreliable_rows(
            self._compute_held_out_score, capped=not is_exact, also=self.problem.find_singleton_rows(self.draws)
        )

    def _compute_held_out_score(self, row: int) -> float:
        return self.sample.score_held_out_row(row) if self._exact_loo is None else float(self._exact_loo[row])

    @cached_property
    def _exact_loo(self) -> Array | None:
        """The exact LOO values if they exist, which are cheaper and more accurate than refits."""
        exact = self.problem.find_solution(Request(seed=self.settings.seed))
        return None if exact is None else exact.compute_scores().loo

    def evidence(self, target_se: float) -> Evidence:
        return self.sample.estimate_log_integral(self.settings.create_rng(BRIDGING), target_se)
