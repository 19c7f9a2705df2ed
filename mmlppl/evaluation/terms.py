"""``drop_terms``: for each term, the evidence and the gain in prediction from keeping it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from mmlppl.arrays import Array
from mmlppl.backend.sampling import Settings
from mmlppl.core.base import Model, Problem, require_model
from mmlppl.display import Displayable, DisplayContent
from mmlppl.errors import DataError, ModelError, SamplingWarning, format_count, format_list, require_choice, warn_user
from mmlppl.evaluation.bayes_factors import SUBSTANTIAL_LOG_BAYES_FACTOR, get_strength_label
from mmlppl.evaluation.candidates import MAX_MODEL_COUNT, bind_shared_problems, prefix_errors
from mmlppl.evaluation.differences import (
    Difference,
    compute_difference,
    describe_withheld_errors,
    find_unpredictable_rows,
)
from mmlppl.evaluation.marginality import FormulaComponent, build_formula, list_formula_components
from mmlppl.families.regression import Regression
from mmlppl.inference.fitting import METHODS, fit_problem
from mmlppl.inference.formula_update import replace_formula
from mmlppl.parallel import run_jobs
from mmlppl.priors import Prior, Shrinkage
from mmlppl.progress import shows_progress
from mmlppl.tables.reading import Data, coerce_table

_EVIDENCE_SE = 0.01


@dataclass(frozen=True, repr=False)
class Terms(Displayable):
    """The contribution of each term of a model.

    Attributes
    ----------
    table : DataFrame
        Indexed by term. ``log_bayes_factor`` and ``elpd_diff`` are positive where the term helps, and each has its
        standard error. ``strength`` is Jeffreys's word for the Bayes factor.
    formulas : DataFrame
        Each term's two models, ``with`` it and ``without``.
    notes : list of str
        The terms excluded from each comparison, and the reason for each NaN.
    """

    table: pd.DataFrame
    formulas: pd.DataFrame
    notes: list[str]
    title: str

    def build_display(self) -> DisplayContent:
        display_table = self.table.rename_axis(None)
        if not (display_table["log_bayes_factor_se"] >= 0.005).any():
            display_table = display_table.drop(columns="log_bayes_factor_se")
        return DisplayContent(self.title, display_table, ["Positive numbers favour keeping the term.", *self.notes])


class _ModelScore(NamedTuple):
    log_evidence: float
    error: float
    loo: Array
    reasons: list[str]
    """The reasons for any NaN values."""
    unpredictable_rows: Array
    is_converged: bool = True


@shows_progress("Weighing the terms")
def drop_terms(
    model: Model,
    data: Data,
    method: str = "auto",
    *,
    seed: int | None = 0,
    missing: str = "raise",
    draws: int | None = None,
    chains: int = 4,
    n_jobs: int | None = None,
) -> Terms:
    """For each term, smooth and group effect: the Bayes factor and the LOO difference for keeping it.

    A term is tested beside all the others but those that contain it, as in a Type II analysis of variance. So in
    ``y ~ a * b``, the term ``a`` compares ``a + b`` with ``b``. ``s(x)`` is tested against the straight line ``x``,
    and ``(x | g)`` against ``(1 | g)``.

    Parameters
    ----------
    model : Regression
        Its priors apply to every reduced model, so they must not be per-coefficient lists. If its default is
        ``Shrinkage``, so is theirs.
    data : table
        Every model is fitted to the same rows.
    method, seed, missing, draws, chains, n_jobs
        As for ``compare``.

    Returns
    -------
    Terms
        With ``.table``, ``.formulas`` and ``.notes``.

    Examples
    --------
    >>> rows = {"x": [1, 2, 3, 4, 5, 6, 7, 8], "z": [1, 0, 0, 1, 1, 0, 0, 1], "y": [1, 3, 2, 4, 5, 6, 8, 8]}
    >>> (mp.drop_terms(mp.Regression("y ~ x + z"), rows).table["log_bayes_factor"] > 0).to_dict()
    {'x': True, 'z': False}
    """
    require_choice("method", method, METHODS)
    settings, declared = Settings(draws, chains, seed), _require_regression(model)
    table = coerce_table(data)
    table = table.select_complete(declared.list_required_columns(table), missing)
    resolved: Regression = declared.bind(table).model  # type: ignore[assignment]
    components = _list_testable_components(resolved)

    pairs = {component.name: _build_formula_pair(component, components, resolved) for component in components}
    formulas = pd.DataFrame.from_dict(pairs, orient="index", columns=["with", "without"]).rename_axis("term")
    full_prior = (resolved.outputs or [resolved])[0].prior
    template = replace(declared, prior=full_prior) if isinstance(full_prior, Shrinkage) else declared
    models = {formula: replace_formula(template, formula) for pair in pairs.values() for formula in pair}
    problems = bind_shared_problems(models, table, "raise")
    jobs = [
        (name, problem, method, replace(settings, seed=settings.seed + index))
        for index, (name, problem) in enumerate(problems.items())
    ]
    scores = dict(zip(problems, run_jobs(_score_model, jobs, n_jobs, "Fitting the smaller models"), strict=True))

    if unconverged := [formula for formula, score in scores.items() if not score.is_converged]:
        warn_user(f"{format_list(unconverged, 3)}: the chains did not converge. Try more draws.", SamplingWarning)

    gains = {name: _compute_gain(scores[larger], scores[smaller]) for name, (larger, smaller) in pairs.items()}
    records = [
        _build_table_row(scores[larger], scores[smaller], gains[name]) for name, (larger, smaller) in pairs.items()
    ]
    result_table = pd.DataFrame(records, formulas.index)
    notes = [
        *table.notes,
        *_describe_excluded_terms(components),
        *_collect_reasons(scores),
        *describe_withheld_errors(gains),
    ]
    if any(component.group for component in components):
        notes.append("LOO leaves out a row and keeps its group, so it undervalues a term that is constant in a group.")
    for name in declared.auxiliary_formulas:
        notes.append(f"Every model keeps the {name} formula. To test its terms, use compare.")
    return Terms(result_table, formulas, notes, f"The terms of {declared.title}, on {format_count(len(table), 'row')}")


def _require_regression(model: Model) -> Regression:
    declared = require_model(getattr(model, "declared", model))
    if not isinstance(declared, Regression):
        raise ModelError(f"drop_terms takes a Regression or a Logistic, and {type(declared).__name__} has no terms.")
    if declared.prior is not None and _is_per_coefficient(declared.prior):
        raise ModelError(
            f"{declared.prior!r} lists its coefficients one by one, so a reduced model has no prior. "
            "Use scalar parameters in prior=, or pass each model to compare."
        )
    # Reset the fitted bases and per-output models, which are specific to the full formula.
    return replace(declared, learnt=None, outputs=None)


def _is_per_coefficient(prior: Prior) -> bool:
    return any(isinstance(value, tuple) for value in vars(prior).values())


def _list_testable_components(model: Regression) -> list[FormulaComponent]:
    components = list_formula_components(model)
    if not components:
        raise ModelError(f"{model.formula!r} has no term to drop. To test its intercept, compare it with y ~ 0.")
    if len(components) > MAX_MODEL_COUNT // 2:
        raise ModelError(
            f"{model.formula!r} has {len(components):,} terms, and drop_terms takes up to {MAX_MODEL_COUNT // 2}."
        )
    return components


def _build_formula_pair(
    component: FormulaComponent, components: list[FormulaComponent], model: Regression
) -> tuple[str, str]:
    retained = [other for other in components if not component.is_marginal_to(other)]
    return build_formula(model, retained), build_formula(model, [other for other in retained if other is not component])


def _score_model(formula: str, problem: Problem, method: str, settings: Settings) -> _ModelScore:
    with prefix_errors(formula):
        fitted = fit_problem(problem, method, settings)
    score = _ModelScore(np.nan, np.nan, np.full(fitted.n_rows, np.nan), [], np.empty(0, dtype=int))
    if fitted.diagnostics and (trouble := fitted.diagnostics.trouble):
        return score._replace(reasons=[f"No numbers, because {trouble}."], is_converged=False)
    try:
        if (evidence := fitted.evidence(target_se=_EVIDENCE_SE)).reliable:
            score = score._replace(log_evidence=evidence.log, error=evidence.se)
        else:
            score.reasons.append(f"No Bayes factor, because {evidence.reason}.")
    except ModelError as error:
        score.reasons.append(f"No Bayes factor. {error}")
    try:
        if reason := fitted.pointwise.describe_withheld_loo(fitted.describe_rows):
            score.reasons.append(f"No LOO, because {reason}.")
    except (DataError, ModelError) as error:
        return score._replace(reasons=[*score.reasons, f"No LOO. {error}"])
    return score._replace(loo=fitted.pointwise.loo, unpredictable_rows=find_unpredictable_rows(fitted))


def _compute_gain(larger: _ModelScore, smaller: _ModelScore) -> Difference:
    return compute_difference(
        larger.loo - smaller.loo, np.union1d(larger.unpredictable_rows, smaller.unpredictable_rows)
    )


def _build_table_row(larger: _ModelScore, smaller: _ModelScore, gain: Difference) -> dict[str, float | str]:
    log_factor = larger.log_evidence - smaller.log_evidence
    direction = "" if abs(log_factor) < SUBSTANTIAL_LOG_BAYES_FACTOR else ", for" if log_factor > 0 else ", against"
    return {
        "log_bayes_factor": log_factor,
        "log_bayes_factor_se": float(np.hypot(larger.error, smaller.error)),
        "elpd_diff": gain.total,
        "elpd_diff_se": gain.se,
        "strength": "" if np.isnan(log_factor) else get_strength_label(log_factor) + direction,
    }


def _describe_excluded_terms(components: list[FormulaComponent]) -> list[str]:
    names_by_container: dict[str, list[str]] = {}
    for component in components:
        if containing := [other.name for other in components if component.is_marginal_to(other)]:
            names_by_container.setdefault(format_list(containing), []).append(component.name)
    return [f"{format_list(names)}: tested without {containing}." for containing, names in names_by_container.items()]


def _collect_reasons(scores: dict[str, _ModelScore]) -> list[str]:
    """Return each distinct reason once, since most apply to several models."""
    formulas: dict[str, list[str]] = {}
    for formula, score in scores.items():
        for reason in score.reasons:
            formulas.setdefault(reason, []).append(f'"{formula}"')
    return [
        reason if len(affected) == len(scores) else f"{format_list(affected, 3)}: {reason}"
        for reason, affected in formulas.items()
    ]
