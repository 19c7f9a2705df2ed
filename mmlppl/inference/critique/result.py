"""``critique``: compute a fit's residuals, run every check, and collect the results."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from mmlppl.core.base import Problem
from mmlppl.core.solutions import Request
from mmlppl.display import VERBATIM_PREFIX, Displayable, DisplayContent
from mmlppl.inference.critique.checks import CHECKS, run_checks
from mmlppl.inference.critique.context import CheckContext, select_unused_columns
from mmlppl.inference.critique.diagnostic import DiagnosticResult
from mmlppl.inference.critique.residuals import Residuals, select_row_indices
from mmlppl.inference.posterior import Posterior, build_solved_posterior
from mmlppl.latent.problem import RegressionProblem
from mmlppl.tables.reading import Data, coerce_table

_MIN_RESIDUAL_DF = 6
_MAX_QUICK_MULTIPLICATION_COUNT = 2e10
_COLUMNS = ["about", "size", "measured_as", "p_value", "found"]


@dataclass(frozen=True, repr=False)
class Critique(Displayable):
    """Where a model fails its data.

    Attributes
    ----------
    verdict : "pass", "fail" or "inconclusive"
    table : DataFrame
        A row for each check that applies, the findings first. A check has ``found`` a fault if its ``p_value`` is
        under 0.004 and its ``size`` is large enough to matter.
    findings : list of str
        One sentence for each fault, the likeliest cause first. Each ends with its entry of ``next_models``.
    next_models : list of str
        Code that fits the model to try next, given ``import mmlppl as mp`` and the DataFrame ``data``.
    notes : list of str
        Why the verdict is inconclusive, or what was not examined.
    """

    verdict: str
    table: pd.DataFrame
    findings: list[str]
    next_models: list[str]
    notes: list[str]

    def build_display(self) -> DisplayContent:
        display_table = self.table.assign(found=np.where(self.table["found"], "yes", "")).rename_axis(None)
        lines = []
        for finding, code in zip(self.findings, self.next_models, strict=True):
            lines += [finding.removesuffix(f" {code}"), VERBATIM_PREFIX + code]  # on a line of its own, to be copied
        title = f"Critique: {self.verdict.upper()}"
        return DisplayContent(title, display_table if len(display_table) else None, [*lines, *self.notes])


class _InconclusiveError(Exception):
    """No check can run. The message is the reason, which becomes the critique's note."""


def critique(posterior: Posterior, data: Data = None) -> Critique:
    """Test a fitted regression against its own rows, by their leave-one-out residuals.

    Parameters
    ----------
    posterior : Posterior
        A fit's ``posterior``. Its seed randomizes the residuals of discrete and rounded values.
    data : table, optional
        The table that was fitted. A posterior holds only the columns that its model reads, so groups that the model
        ignores can be found only in this.

    Returns
    -------
    Critique
        It is inconclusive if the model is no regression, if the fit holds no rows, or if too few are left to test.

    Examples
    --------
    >>> import mmlppl as mp
    >>> data = {"x": range(40), "y": [(x - 20) ** 2 + 30 * (x * x % 7) - 200 for x in range(40)]}
    >>> critique(mp.fit(mp.Regression("y ~ x"), data).posterior).next_models[0]
    'mp.fit(mp.Regression("y ~ x + s(x)"), data)'
    """
    try:
        contexts = _build_contexts(posterior, data)
    except _InconclusiveError as error:
        return Critique("inconclusive", pd.DataFrame(columns=_COLUMNS).rename_axis("check"), [], [], [str(error)])
    diagnostics = run_checks(contexts)
    rows = [_build_table_row(name, diagnostic) for name, diagnostic in diagnostics.items()]
    table = pd.DataFrame(rows, pd.Index(list(diagnostics), name="check"), _COLUMNS)
    findings = [diagnostic for diagnostic in diagnostics.values() if diagnostic.is_finding]
    messages = [f"{finding.message}; try {finding.next_model}" for finding in findings]
    next_models = [str(finding.next_model) for finding in findings]

    examined_count, row_count = len(contexts[0].table), len(posterior.problem.table)
    notes = [f"The residuals are those of {examined_count:,} of the {row_count:,} rows."] * (examined_count < row_count)
    return Critique("fail" if findings else "pass", table, messages, next_models, notes)


def is_quick(problem: Problem) -> bool:
    """Return whether a critique is fast enough for printing a fit to run it."""
    regressions = _get_regressions(problem)
    column_count = max((regression.model.design.width for regression in regressions), default=0)
    row_count = len(select_row_indices(len(problem.table), column_count))
    return len(regressions) * row_count * column_count * min(row_count, column_count) < _MAX_QUICK_MULTIPLICATION_COUNT


def _get_regressions(problem: Problem) -> list[RegressionProblem]:
    return [part for part in problem.parts or [problem] if isinstance(part, RegressionProblem)]


def _build_table_row(name: str, diagnostic: DiagnosticResult) -> tuple[str, float, str, float, bool]:
    check = CHECKS[name]
    p_value = float(diagnostic.p_value) if check.has_p_value else np.nan
    return diagnostic.subject, float(diagnostic.effect_size), check.unit, p_value, diagnostic.is_finding


def _build_contexts(posterior: Posterior, data: Data) -> list[CheckContext]:
    """Return a context for each response."""
    problem = posterior.problem
    regressions = _get_regressions(problem)
    if not regressions:
        raise _InconclusiveError("Only a regression has residuals to examine.")
    if not len(problem.table):
        raise _InconclusiveError("A loaded or streamed fit holds no rows. Fit the model to a table in memory.")
    if posterior.diagnostics and posterior.diagnostics.trouble:
        raise _InconclusiveError(f"The fit itself cannot be trusted: {posterior.diagnostics.trouble}.")
    unused_columns, source_index = pd.DataFrame(), None
    if data is not None:
        source_table = coerce_table(data)
        unused_columns, source_index = select_unused_columns(source_table, problem.table), source_table.frame.index
    return [
        CheckContext(_compute_residuals(regression, posterior), unused_columns, source_index)
        for regression in regressions
    ]


def _compute_residuals(problem: RegressionProblem, posterior: Posterior) -> Residuals:
    if problem is not posterior.problem:
        exact = problem.find_solution(Request(seed=posterior.settings.seed))
        if exact is None:
            raise _InconclusiveError("These responses have no exact posterior. Fit each on its own.")
        posterior = build_solved_posterior(problem, exact, posterior.settings)
    with np.errstate(all="ignore"):
        residuals = Residuals(problem, posterior)
    if not np.isfinite(residuals.sum_of_squares):
        raise _InconclusiveError("The leave-one-out residuals could not be computed.")
    if residuals.df < _MIN_RESIDUAL_DF or len(residuals.y) <= _MIN_RESIDUAL_DF:
        raise _InconclusiveError(f"The fit leaves about {residuals.df:.0f} rows' worth of residuals, too few to test.")
    if residuals.is_gaussian and np.abs(residuals.y - residuals.fitted).max() <= 1e-11 * np.abs(residuals.y).max():
        raise _InconclusiveError("The model fits every row to within rounding, so there are no residuals to examine.")
    return residuals
