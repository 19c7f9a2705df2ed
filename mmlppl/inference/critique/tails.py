"""Checks of the residuals' tails: outliers, influential rows, skewness and tail weight."""

import numpy as np
from scipy.special import ndtr, stdtr

from mmlppl.arrays import Array
from mmlppl.inference.critique.context import CheckContext
from mmlppl.inference.critique.diagnostic import SIGNIFICANCE_LEVEL, DiagnosticResult
from mmlppl.inference.critique.next_model import NextModel
from mmlppl.inference.critique.residuals import Residuals

_MAX_REPORTED_ROW_COUNT = 6
_MIN_OUTLIER_DISTANCE, _MIN_OUTLIER_SQUARES_FRACTION = 7.0, 0.01
"""Outliers are reported if either is exceeded: the distance in sds, or their fraction of the sum of squares."""
_MIN_INFLUENCE, _MIN_GEARY_RATIO, _MIN_SKEWNESS = 2.0, 1.035, 0.5
_MIN_DF_FOR_SHAPE = 15


def _studentize(residuals: Residuals, rows: Array) -> tuple[Array, Array]:
    """Return the externally studentized residuals of ``rows``, and their two-sided p-values."""
    scores, loo_df = residuals.conservative_scores[rows], residuals.df - 1
    loo_variances = np.maximum(residuals.sum_of_squares - scores**2, 1e-12 * residuals.sum_of_squares) / loo_df
    if residuals.estimates_noise and residuals.is_gaussian:
        distances = scores / np.sqrt(loo_variances)
        return distances, 2 * stdtr(loo_df, -np.abs(distances))
    distances = scores / np.sqrt(np.maximum(loo_variances, 1))  # overdispersion has its own check
    return distances, 2 * ndtr(-np.abs(distances))


def _find_extreme_rows(residuals: Residuals) -> Array:
    magnitudes = np.abs(residuals.conservative_scores)
    rows = np.argpartition(-magnitudes, _MAX_REPORTED_ROW_COUNT)[:_MAX_REPORTED_ROW_COUNT]
    return rows[np.argsort(-magnitudes[rows], kind="stable")]


def check_outliers(context: CheckContext) -> DiagnosticResult:
    residuals = context.residuals
    extreme_rows = _find_extreme_rows(residuals)
    distances, p_values = _studentize(residuals, extreme_rows)
    p_values = np.minimum(1, len(residuals.scores) * p_values)
    rows = extreme_rows[: max(1, np.count_nonzero(p_values < SIGNIFICANCE_LEVEL))]
    distance, location = abs(distances[0]), context.table.describe_rows(rows)
    squares_fraction = (residuals.raw[rows] ** 2).sum() / residuals.sum_of_squares
    exceeds_threshold = distance > _MIN_OUTLIER_DISTANCE or squares_fraction > _MIN_OUTLIER_SQUARES_FRACTION
    verb = "is" if len(rows) == 1 else "are up to"
    values = ", ".join(f"{value:g}" for value in residuals.observed[rows])
    message = (
        f"At {location}, {context.response_name} ({values}) {verb} {distance:.1f} sds from what the other rows predict"
    )
    next_model = _suggest_student_t(context) if residuals.is_gaussian else context.suggest_dropping_rows(rows)
    return DiagnosticResult(location, distance, p_values[0], exceeds_threshold, message, next_model)


def check_influential_rows(context: CheckContext) -> DiagnosticResult | None:
    """Test the rows of high leverage against the prediction from the other rows."""
    residuals, leverage = context.residuals, context.residuals.hat.leverage
    candidates = np.flatnonzero(leverage > max(0.2, 3 * leverage.mean()))
    if not len(candidates):
        return None
    distances, p_values = _studentize(residuals, candidates)
    index = np.argmin(p_values)
    rows = candidates[[index]]
    influence = float(abs(distances[index]) * np.sqrt(leverage[rows[0]]))
    location = context.table.describe_rows(rows)
    message = (
        f"The fit leans on {location}, whose predictors are unusual: "
        f"it moves the fit there by {influence:.1f} sds of what the other rows predict"
    )
    p_value, next_model = min(1.0, len(candidates) * p_values[index]), context.suggest_dropping_rows(rows)
    return DiagnosticResult(location, influence, p_value, influence > _MIN_INFLUENCE, message, next_model)


def _standardize_scores(residuals: Residuals) -> Array | None:
    """Standardize a continuous response's scores. One outlier is excluded, since it is no evidence of a shape."""
    if residuals.likelihood.discrete or residuals.df < _MIN_DF_FOR_SHAPE:
        return None
    is_included, extreme_row = residuals.row_df > 0.2 * residuals.row_df.mean(), _find_extreme_rows(residuals)[:1]
    is_included[extreme_row] &= len(is_included) * _studentize(residuals, extreme_row)[1] >= SIGNIFICANCE_LEVEL
    scores = residuals.dequantized_scores[is_included]
    return (scores - scores.mean()) / scores.std() if np.ptp(scores) else None


def check_heavy_tails(context: CheckContext) -> DiagnosticResult | None:
    """Geary's test: the sd divided by the mean absolute residual, which is √(π/2) for a Gaussian."""
    if (scores := _standardize_scores(context.residuals)) is None:
        return None
    ratio = np.sqrt(2 / np.pi) / np.abs(scores).mean()
    # The ratio has an sd of √((π − 3) / 2n). Its reciprocal's cube is close to Gaussian even with few rows.
    p_value = float(ndtr((ratio**-3 - 1) / 3 / np.sqrt((np.pi - 3) / 2 / context.residuals.df)))
    message = (
        f"The residuals have heavy tails: their sd is {ratio:.2f} times what their typical size implies, "
        f"and {np.mean(np.abs(scores) > 3 / ratio):.1%} lie beyond 3 typical sds, where 0.3% should"
    )
    return DiagnosticResult("", ratio, p_value, ratio > _MIN_GEARY_RATIO, message, _suggest_student_t(context))


def check_skew(context: CheckContext) -> DiagnosticResult | None:
    if (scores := _standardize_scores(context.residuals)) is None:
        return None
    scores = np.clip(scores, -3, 3)  # so that symmetric heavy tails do not produce a large sample skewness
    scores = (scores - scores.mean()) / scores.std()
    squares = scores * scores
    skewness, influence_function = float(squares @ scores / len(scores)), (squares - 3) * scores
    standard_error = np.sqrt(max(influence_function.var(), 6) / context.residuals.df)
    p_value = float(2 * ndtr(-abs(skewness) / standard_error))
    message = f"The residuals lean to the {'right' if skewness > 0 else 'left'}, with a skewness of {skewness:.2g}"
    next_model = _suggest_transform(context, skewness) or _suggest_student_t(context)
    return DiagnosticResult("", skewness, p_value, abs(skewness) > _MIN_SKEWNESS, message, next_model)


def _suggest_transform(context: CheckContext, skewness: float) -> NextModel | None:
    minimum, observed = context.residuals.observed.min(), context.observed_expression
    if not (context.is_untransformed and context.model.likelihood.has_noise):
        return None
    if minimum > 0:
        response = f"log({observed})" if skewness > 0 else f"I({observed} ** 2)"
    elif minimum == 0 and skewness > 0:
        response = f"log1p({observed})"
    else:
        return None
    return context.next_model.replace_family("gaussian", response).replace_options(noise=None)


def _suggest_student_t(context: CheckContext) -> NextModel:
    if context.model.hurdle:  # it takes no heavy tails, so try the other model of the amounts
        family, response = ("gamma", "{}") if context.model.likelihood.has_noise else ("gaussian", "log({})")
        return context.next_model.replace_family(family, response.format(context.observed_expression))
    has_log_link = context.model.likelihood.link == "log"
    return context.next_model.replace_family(
        "student_t", f"log({context.observed_expression})" if has_log_link else None
    )
