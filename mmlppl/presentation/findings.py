"""The sentences that summarise a fit at the top of its report."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mmlppl.errors import DataError, ModelError, format_count
from mmlppl.evaluation.bayes_factors import SUBSTANTIAL_LOG_BAYES_FACTOR, format_odds, get_strength_label
from mmlppl.evaluation.marginality import list_formula_components
from mmlppl.evaluation.terms import drop_terms
from mmlppl.families.regression import Regression
from mmlppl.inference.effects import Effects
from mmlppl.inference.effects.r_squared import has_r2
from mmlppl.inference.effects.result import INESTIMABLE_REASON, format_value
from mmlppl.inference.effects.views import View, build_views
from mmlppl.inference.fitting import Fit
from mmlppl.inference.intervals import format_percent
from mmlppl.likelihoods import Ordinal

type _Row = dict[str, Any]
"""A row of ``Effects.table``."""

_MAX_PREDICTOR_COUNT = 8
_MAX_LINE_COUNT = 6
_MAX_TERM_COUNT = 12
_MAX_SAMPLED_ROW_COUNT = 10_000


class Finding(NamedTuple):
    sentence: str
    code: str = ""
    """Source code displayed after ``sentence``."""


def collect_findings(fit: Fit, prob: float) -> dict[str, list[Finding]]:
    """Return the findings by heading. Empty unless ``fit`` is a regression that retains its rows."""
    if not isinstance(fit.model, Regression) or not len(fit.problem.table):
        return {}
    effects = [*_describe_pooling(fit, fit.model, prob), *_describe_effects(fit, fit.model, prob)]
    sections = {
        f"Effects, with {format_percent(prob)} intervals": list(map(Finding, effects)),
        "Which terms matter": list(map(Finding, _describe_terms(fit, fit.model))),
    }
    critique = fit.critique()
    remarks = list(map(Finding, critique.notes))
    if critique.verdict == "fail":  # listed first, since it qualifies the other sections
        sections = {
            "Where the model fails the data": [*map(Finding._make, fit.split_critique_findings()), *remarks]
        } | sections
    else:
        passed = Finding(
            f"None of {format_count(len(critique.table), 'check')} of the left-out residuals found a fault."
        )
        sections["Does the model fit?"] = [passed] * (critique.verdict == "pass") + remarks
    return {heading: sentences for heading, sentences in sections.items() if sentences}


def _describe_pooling(fit: Fit, model: Regression, prob: float) -> list[str]:
    if not model.se or model.outputs:
        return []
    pooled, *new_studies = fit.pool_studies(prob).table.to_dict("records")
    return [
        f"The pooled effect is {_format_estimate(pooled)}.",
        *(f"A new study's true effect is predicted to be {_format_estimate(row)}." for row in new_studies),
    ]


def _describe_effects(fit: Fit, model: Regression, prob: float) -> Iterator[str]:
    predictor_views = build_views(model, fit.problem.table)
    for view in predictor_views[:_MAX_PREDICTOR_COUNT]:
        try:
            lines = _describe_predictor(fit, view, prob)
        except (DataError, ModelError) as error:
            lines = [f"{view.predictor.name}: {error}"]
        yield from lines
    if len(predictor_views) > _MAX_PREDICTOR_COUNT:
        omitted_count = len(predictor_views) - _MAX_PREDICTOR_COUNT
        yield f"The effects of {format_count(omitted_count, 'more predictor')} are left out here."
    if predictor_views and has_r2(model) and np.ptp(fit.observed.values):
        r2 = fit.r2()
        loo_clause = f", and {r2.loo:z.0%} in rows that are left out" * bool(np.isfinite(r2.loo))
        subject = "With its offset, the model" if r2.has_offset else "The model"
        yield f"{subject} explains {r2.mean:.0%} of the variance of {r2.response}{loo_clause}."


def _describe_predictor(fit: Fit, view: View, prob: float) -> list[str]:
    predictor, name = view.predictor, view.predictor.name
    by = view.by.name if view.by else None
    if not predictor.is_continuous:
        values = predictor.get_contrast_values()[: _MAX_LINE_COUNT + 1]
        result = fit.contrast(name, by, at={name: predictor.to_column(values)}, prob=prob)
    elif view.is_linear:
        result = fit.slope(name, by, prob=prob)
    else:  # the average slope of a non-monotonic curve is misleading
        values = predictor.compute_quantiles(np.array([0.05, 0.25, 0.5, 0.75, 0.95]))
        return _describe_curves(fit.effect(name, by, at={name: predictor.to_column(values)}, prob=prob))
    table = result.table
    if isinstance(fit.model, Regression) and isinstance(fit.model.likelihood, Ordinal):  # the ends tell the direction
        table = table[table["category"].isin(table["category"].iloc[[0, -1]])]
    rows = table[:_MAX_LINE_COUNT].to_dict("index")
    lines = [_describe_change(result, row, result.is_inestimable[index]) for index, row in rows.items()]
    return lines + [f"{name} has more comparisons than these."] * (len(table) > _MAX_LINE_COUNT)


def _format_conditions(result: Effects, row: _Row) -> str:
    condition_keys = result.keys if result.kind == "slope" else result.keys[1:]
    conditions = [
        f"{key} {format_value(row[key])}"
        for key in condition_keys
        if key != "output" and not (key == "category" and result.has_categories)
    ]
    return "".join(f", at {condition}" for condition in conditions)


def _get_quantity(result: Effects, row: _Row) -> str:
    if result.has_categories:
        return f"{result.quantity} = {row['category']}"
    return result.quantities[row["output"]] if "output" in row else result.quantity


def _format_estimate(row: _Row, sign: str = "") -> str:
    """Format the median and interval, rounded to two significant digits of the interval's half-width."""
    if np.isnan(row["median"]):
        return "not estimable"
    half_width = (row["upper"] - row["lower"]) / 2
    decimals = int(max(1 - np.floor(np.log10(half_width)), 0)) if 0 < half_width < np.inf else 2
    format_spec = f"{sign}z,.{decimals}f" if decimals < 7 else f"{sign}.3g"
    return f"{row['median']:{format_spec}} ({row['lower']:{format_spec}} to {row['upper']:{format_spec}})"


def _describe_change(result: Effects, row: _Row, is_inestimable: bool) -> str:
    subject = (
        f"Each {result.unit} of {result.name}" if result.kind == "slope" else f"{result.name} ({row[result.keys[0]]})"
    )
    if np.isnan(row["median"]):
        reason = INESTIMABLE_REASON if is_inestimable else "the model allows an infinite response"
        return f"{subject}{_format_conditions(result, row)}: there is no answer, since {reason}."
    probability, direction = max((row["p_positive"], "rise"), (1 - row["p_positive"], "fall"))
    probability_text = "over 99%" if probability > 0.99 else f"{probability:.0%}"
    change = f"the {_get_quantity(result, row)} changes by {_format_estimate(row, '+')}"
    return f"{subject}{_format_conditions(result, row)}: {change}. A {direction} is {probability_text} probable."


def _describe_curves(result: Effects) -> list[str]:
    axis_key, *condition_keys = result.keys
    lines = []
    for _, table in result.table.groupby(condition_keys, sort=False) if condition_keys else [((), result.table)]:
        rows = table.to_dict("records")
        estimates = "; ".join(f"{_format_estimate(row)} at {format_value(row[axis_key])}" for row in rows)
        conditions, quantity = _format_conditions(result, rows[0]), _get_quantity(result, rows[0])
        lines.append(f"Along {result.name}{conditions}: the {quantity} is {estimates}.")
    return lines


def _describe_terms(fit: Fit, model: Regression) -> list[str]:
    if not (n_terms := len(list_formula_components(model))):
        return []
    is_slow = fit.method == "mcmc" or (fit.method == "importance" and fit.n_rows > _MAX_SAMPLED_ROW_COUNT)
    if is_slow or n_terms > _MAX_TERM_COUNT:
        return ["Refitting without each term would be slow, so it is left to drop_terms(model, data)."]
    try:
        terms = drop_terms(fit.declared, fit.problem.table, seed=fit.posterior.settings.seed, n_jobs=1)
    except (DataError, ModelError) as error:
        return [str(error)]
    ranked = terms.table.sort_values(["log_bayes_factor", "elpd_diff"], ascending=False, kind="stable")
    return [*(_describe_term_evidence(str(name), row) for name, row in ranked.iterrows()), *terms.notes]


def _describe_term_evidence(term: str, row: pd.Series) -> str:
    log_factor, clauses = row["log_bayes_factor"], []
    if np.isfinite(log_factor):
        preposition = "for" if log_factor > 0 else "against"
        factor = format_odds(abs(log_factor))
        if abs(log_factor) >= SUBSTANTIAL_LOG_BAYES_FACTOR:
            clauses.append(f"{get_strength_label(log_factor)} evidence {preposition} it, by a Bayes factor of {factor}")
        else:
            clauses.append(f"no clear evidence, with a Bayes factor of {factor} {preposition} it")
    if np.isfinite(row["elpd_diff_se"]):
        clauses.append(f"keeping it changes LOO by {row['elpd_diff']:+z.1f} ± {row['elpd_diff_se']:.1f} nats")
    return f"{term}: {'; '.join(clauses) or 'it could not be tested'}."
