"""Checks of the recorded values: sentinel codes for missing data, coarse rounding, and bounds on the response."""

import numpy as np
from scipy.special import log_ndtr, ndtr

from mmlppl.arrays import Array
from mmlppl.inference.critique.context import CheckContext
from mmlppl.inference.critique.diagnostic import DiagnosticResult, select_strongest
from mmlppl.inference.critique.next_model import NextModel, format_literal
from mmlppl.inference.critique.residuals import Residuals

_POSITIVE_SENTINELS = (99, 99.9, 99.99, 999, 999.9, 999.99, 9999, 9999.9, 99999, 999999, 9999999, 888, 8888, 998, 9998)
_SENTINELS = {-9, *_POSITIVE_SENTINELS, *(-sentinel for sentinel in _POSITIVE_SENTINELS)}
_MIN_DISTINCT_COUNT, _MAX_RATING_COUNT = 5, 11
_MIN_OUT_OF_RANGE_FRACTION = 0.02
_MIN_ROUNDING_STEP = 2.0
"""In residual sds. Rounding then contributes about a third of the residual variance."""


def check_missing_codes(context: CheckContext) -> DiagnosticResult:
    """Find a value such as -999 that is far from the rest of its column. Repeated, it masks the outlier test."""
    table = context.residuals.problem.table
    label_names = {*context.factor_names, *(name for grouping in context.model.groupings for name in grouping.by)}
    names = [name for name in table.names if table.is_numeric(name) and name not in label_names]
    codes = {
        name: bound for name in names for bound in table.get_range(name) if _is_sentinel(bound, table.get_numbers(name))
    }
    if not codes:
        return DiagnosticResult("", 0.0, 1.0, False, "", context.next_model)
    rows = {name: np.flatnonzero(table.get_numbers(name) == code) for name, code in codes.items()}
    locations = " and ".join(
        f"{name} is {code:.10g} at {table.describe_rows(rows[name])}" for name, code in codes.items()
    )
    message = f"{locations}, which looks like a code for a missing value"
    mask = " & ".join(f"(data[{format_literal(name)}] != {code:.10g})" for name, code in codes.items())
    next_model = context.next_model.replace_data(f"data[{mask if len(codes) > 1 else mask[1:-1]}]")
    return DiagnosticResult(", ".join(codes), sum(map(len, rows.values())), 0.0, True, message, next_model)


def _is_sentinel(value: float, column: Array) -> bool:
    if value not in _SENTINELS or len(np.unique(other_values := column[column != value])) < _MIN_DISTINCT_COUNT:
        return False
    gap = np.abs(other_values - value).min()
    return bool(gap > np.ptp(other_values) or (value <= -99 and other_values.min() >= 0))


def check_rounding(context: CheckContext) -> DiagnosticResult | None:
    """Compare the step in which a continuous response was recorded with the residuals' sd."""
    if (step := context.residuals.rounding_step) is None:
        return None
    step_in_sds = _compute_step_in_sds(context.residuals)
    message = (
        f"{context.response_name} is recorded in steps of {step:.12g}, which is {step_in_sds:.2g} residual sds, "
        "but the model treats it as continuous"
    )
    next_model = context.next_model.replace_options(rounded=f"{step:.12g}")
    return DiagnosticResult("", step_in_sds, 0.0, step_in_sds > _MIN_ROUNDING_STEP, message, next_model)


def _compute_step_in_sds(residuals: Residuals) -> float:
    lower, upper = residuals.rounding_bounds
    return float(np.median(upper - lower) / np.sqrt(residuals.variance))


def check_ratings(context: CheckContext) -> DiagnosticResult | None:
    """Find a response on a short scale of whole numbers. One that falls away from 0 is a count."""
    residuals = context.residuals
    if (
        not residuals.likelihood.has_noise
        or residuals.has_intervals
        or context.model.hurdle
        or context.model.weight_column
    ):
        return None
    levels, counts = np.unique(residuals.observed, return_counts=True)
    is_scale = 3 <= len(levels) <= _MAX_RATING_COUNT and np.array_equal(
        levels, np.arange(round(levels[0]), levels[-1] + 1)
    )
    if not is_scale or levels[0] not in (0, 1, -levels[-1]) or (levels[0] == 0 and counts[0] > 4 * counts[-1]):
        return None
    if residuals.observed.std() * _MIN_ROUNDING_STEP < 1:  # nearly one value, which is check_rounding's finding
        return None
    message = (
        f"{context.response_name} takes only the whole numbers from {levels[0]:g} to {levels[-1]:g}, as a rating does, "
        "but the model treats it as continuous and unbounded"
    )
    next_model = context.next_model.replace_family("ordinal", context.observed_expression)
    return DiagnosticResult("", len(levels), 0.0, len(residuals.y) >= 4 * len(levels), message, next_model)


def check_censoring(context: CheckContext) -> DiagnosticResult | None:
    """Find a continuous response with far more rows at its minimum or maximum than at any value near it."""
    residuals = context.residuals
    if not residuals.likelihood.has_noise or residuals.has_intervals or context.model.hurdle:
        return None
    levels, counts = np.unique(residuals.observed, return_counts=True)
    if len(levels) <= _MAX_RATING_COUNT and (levels % 1 == 0).all():
        return None
    ends = [(0, counts[1:6]), (-1, counts[-6:-1])]
    bounds = [
        float(levels[end]) if counts[end] >= max(0.03 * counts.sum(), 6 * near.max(), 10) else None
        for end, near in ends
    ]
    if bounds == [None, None]:
        return None
    values = [bound for bound in bounds if bound is not None]
    fraction, response = float(np.isin(residuals.observed, values).mean()), context.observed_expression
    location = " or ".join(f"{value:g}" for value in values)
    message = f"{context.response_name} is exactly {location} in {fraction:.0%} of the rows"
    next_model, positive = (
        context.next_model.replace_options(censor_at=repr(tuple(bounds))),
        residuals.observed[residuals.observed > 0],
    )
    if bounds == [0, None] and positive.mean() > 1.2 * np.median(positive):  # skewed amounts, such as costs
        family = "negative_binomial" if residuals.is_count else "gamma"
        next_model = context.next_model.replace_family(family, response).replace_options(hurdle=context.zero_formula)
    return DiagnosticResult("", fraction, 0.0, context.model.response.is_increasing, message, next_model)


def check_range(context: CheckContext) -> DiagnosticResult | None:
    """Test whether the model often predicts beyond 0, 1 or 100, where the response never is."""
    residuals = context.residuals
    minimum, maximum = residuals.observed.min(), residuals.observed.max()
    if not (residuals.likelihood.has_noise and context.is_untransformed and minimum >= 0) or context.model.censor_at:
        return None
    upper_bound = next((bound for bound in (1, 100) if maximum <= bound), None)
    step = context.model.rounded
    if residuals.rounding_step and _compute_step_in_sds(residuals) > _MIN_ROUNDING_STEP:
        step = residuals.rounding_step
    margin = (step or 0) / 2  # a prediction within half a step of a bound is recorded as the bound
    diagnostics = [_check_bound(context, "below 0", residuals.compute_scores(-margin), upper_bound)]
    if upper_bound:
        scores = -residuals.compute_scores(upper_bound + margin)
        diagnostics.append(_check_bound(context, f"above {upper_bound}", scores, upper_bound))
    return select_strongest(diagnostics)


def _check_bound(context: CheckContext, side: str, scores: Array, upper_bound: int | None) -> DiagnosticResult:
    """``scores`` is Φ⁻¹ of each row's probability of crossing the bound. The p-value is that of no row crossing."""
    fraction, p_value = float(ndtr(scores).mean()), float(np.exp(log_ndtr(-scores).sum()))
    message = f"{context.response_name} is never {side}, but the model puts {fraction:.0%} of its predictions there"
    next_model = _suggest_bounded_model(context, upper_bound if upper_bound == 1 or side != "below 0" else None)
    return DiagnosticResult(side, fraction, p_value, fraction > _MIN_OUT_OF_RANGE_FRACTION, message, next_model)


def _suggest_bounded_model(context: CheckContext, upper_bound: int | None) -> NextModel:
    model, values, response = context.next_model, context.residuals.observed, context.observed_expression
    if context.residuals.is_count and upper_bound in (None, 1):
        return model.replace_family("bernoulli" if upper_bound else "negative_binomial")
    if upper_bound is None:
        is_positive = values.min() > 0
        return model.replace_family("gamma") if is_positive else model.replace_family("gaussian", f"log1p({response})")
    margin = 0 if values.min() > 0 and values.max() < upper_bound else upper_bound / 200
    numerator = f"({response} + {margin:g})" if margin else response
    log_odds = f"log({numerator} / ({upper_bound + margin:g} - {response}))"
    return model.replace_family("gaussian", log_odds).replace_options(rounded=None)
