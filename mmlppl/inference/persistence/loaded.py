"""A loaded fit: it answers from what was stored where it lacks the rows."""

from copy import copy
from functools import cached_property
from typing import Any, NoReturn

import pandas as pd

from mmlppl.arrays import Array, Draws
from mmlppl.backend.sampling import Diagnostics
from mmlppl.bridging.bridge import Evidence
from mmlppl.core.base import NO_ROWS, Problem
from mmlppl.core.solutions import Exact, PointEstimate, State, Variable
from mmlppl.core.weighted import WeightedSolution
from mmlppl.errors import DataError, ModelError
from mmlppl.inference.fitting import Fit, fit_problem
from mmlppl.inference.posterior import Posterior, SampledPosterior
from mmlppl.inference.scores import Pointwise
from mmlppl.tables.observed import Observed
from mmlppl.tables.table import Table

_DRAWS_ONLY = (
    "This exact fit was saved as draws, because its sums of squares could disclose a row. Its predictions and effects "
    "therefore have Monte Carlo error. To keep it exact, save it with include_data=True."
)


class LoadedFit(Fit):
    def __init__(self, posterior: Posterior, record: State) -> None:
        super().__init__(posterior, record["declared"])
        self._record, self.fingerprint = record, record["fingerprint"]

    @property
    def lacks_scores(self) -> bool:
        """Whether only the totals of LOO and WAIC were stored."""
        return bool(self.observed.omitted.row_count)

    @property
    def effective_parameters(self) -> float:
        if "effective_parameters" in self._record:
            return _get_stored(self._record["effective_parameters"])
        return super().effective_parameters

    def summary(self, prob: float = 0.89) -> pd.DataFrame:
        table, exact_columns = super().summary(prob), self._record.get("summary", {})
        return table.assign(**{name: values for name, values in exact_columns.items() if name in table})

    def loo(self, groups: str | None = None) -> Any:
        from mmlppl.inference.elpd import LOO

        return self._build_totals(LOO, "loo") if self.lacks_scores and groups is None else super().loo(groups)

    def waic(self) -> Any:
        from mmlppl.inference.elpd import WAIC

        return self._build_totals(WAIC, "waic") if self.lacks_scores else super().waic()

    def _build_totals(self, result_type: type, name: str) -> Any:
        self.warn_if_unconverged()
        return result_type(**_get_stored(self._record[name]))

    def maximize_likelihood(self) -> PointEstimate:
        return (
            super().maximize_likelihood()
            if len(self.problem.table)
            else PointEstimate({}, *_get_stored(self._record["peak"]))
        )

    def attach_rows(self, table: Table) -> Fit:
        """The same fit, able to score each row again. ``table`` must hold the rows that it was fitted to."""
        problem = self.model.bind(table.select_complete(self.model.list_required_columns(table), "drop"))
        covers_response_only = self.fingerprint == problem.observed.fingerprint()
        if self.fingerprint != problem.fingerprint and not (
            covers_response_only and self.problem.has_same_state(problem)
        ):
            raise DataError(
                f"data does not hold the {self.n_rows:,} rows that this saved fit was fitted to: their fingerprints "
                "differ. Pass the original table, or pass the fit's .declared model to fit it to this one."
            )
        if self.method != "mcmc":
            return fit_problem(
                problem, "exact" if self.method == "exact" else "auto", self.posterior.settings, self.declared
            )
        posterior = copy(self.posterior)
        posterior.problem = problem
        return LoadedFit(posterior, self._record)


def _get_stored[Result](value: Result | str) -> Result:
    """A result that could not be computed was saved as the reason."""
    if isinstance(value, str):
        raise ModelError(value)
    return value


class StoredPosterior(SampledPosterior):
    """Its draws come from the file. Given the rows, it runs NUTS again only if LOO needs a refit."""

    def __init__(self, problem: Problem, record: State, statistics: Draws) -> None:
        self.problem, self.settings, self.statistics = problem, record["settings"], statistics
        self.method, self.notes, self._evidence = record["method"], record["sampling_notes"], record["evidence"]
        self.diagnostics = record["diagnostics"] and Diagnostics(*record["diagnostics"])
        if self.method == "exact":
            self.notes = (_DRAWS_ONLY,)

    @cached_property
    def pointwise(self) -> Pointwise:  # type: ignore[override]
        if not len(self.problem.table):
            raise DataError(NO_ROWS)
        return super().pointwise

    def compute_summary_columns(self, variables: list[Variable], tails: Array) -> dict[str, Array]:
        columns = super().compute_summary_columns(variables, tails)
        return columns if self.diagnostics else {name: columns[name] for name in ("mean", "sd", "lower", "upper")}

    def evidence(self, target_se: float) -> Evidence:
        return _get_stored(self._evidence)


class StoredProblem(Problem):
    """What is left of a problem that cannot be rebuilt without its rows."""

    def __init__(self, record: State, observed: Observed) -> None:
        self.model, self.observed = record["model"], observed
        self.variables = [Variable(*fields) for fields in record["variables"]]

    def restore_solution(self, state: State) -> Exact:
        return WeightedSolution(self, **state)

    def _require_rows(self, *arguments: object) -> NoReturn:
        raise DataError(NO_ROWS)

    build_textbook_model = build_fast_form = compute_log_likelihood = _require_rows  # type: ignore[assignment]
    sample_prior = simulate = maximize_likelihood = _require_rows  # type: ignore[assignment]
