"""Score tests that each predictor has one effect: at every threshold of an ordinal response, or at every time."""

from collections.abc import Callable

import numpy as np
from scipy.special import chdtrc

from mmlppl.arrays import Array, compute_column_norms
from mmlppl.inference.critique.context import CheckContext
from mmlppl.inference.critique.diagnostic import DiagnosticResult, select_strongest
from mmlppl.inference.critique.next_model import format_literal
from mmlppl.likelihoods import Cox, Ordinal, Weibull
from mmlppl.likelihoods.links import LINKS
from mmlppl.tables.columns import quote_column_name

_MIN_VARIATION = 0.15
"""The root mean square change in an effect, on the link's scale."""
_MAX_LEVEL_COUNT, _MAX_COLUMN_COUNT = 12, 200

type ScoreFunction = Callable[[Array], tuple[Array, Array]]
"""From a predictor's columns to the scores and information of the model's coefficients, then of the added ones."""


def _test_predictors(
    context: CheckContext, compute_scores: ScoreFunction, fitted_count: int
) -> dict[str, tuple[float, float]]:
    """Return each predictor's effect size and p-value, allowing for the first ``fitted_count`` coefficients."""
    factors = [name for name in context.factor_names if context.count_levels(name) <= _MAX_LEVEL_COUNT]
    results = {}
    for name in (*context.numeric_predictors, *factors):
        columns = context.build_predictor_columns(name)
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(columns.T)))
        is_varying = variances > 1e-10
        scores, information = compute_scores(
            (columns - columns.mean(axis=0)) @ axes[:, is_varying] / np.sqrt(variances[is_varying])
        )
        fitted, added = slice(fitted_count), slice(fitted_count, None)
        projection = information[added, fitted] @ np.linalg.pinv(information[fitted, fitted], 1e-10, hermitian=True)
        efficient = scores[added] - projection @ scores[fitted]
        remaining = information[added, added] - projection @ information[fitted, added]
        if rank := np.linalg.matrix_rank(remaining, rtol=1e-8, hermitian=True):
            step = np.linalg.pinv(remaining, 1e-8, hermitian=True) @ efficient
            results[name] = float(np.linalg.norm(step)), float(chdtrc(rank, step @ efficient))
    return results


def _build_term_columns(context: CheckContext) -> Array:
    columns = context.model.design.build_matrix(context.table)[:, 1 : context.model.design.term_width]
    columns = columns - columns.mean(axis=0)
    return columns / compute_column_norms(columns)


def check_proportional_odds(context: CheckContext) -> DiagnosticResult | None:
    """Each effect may change linearly and quadratically along the thresholds."""
    residuals, family = context.residuals, context.model.likelihood
    if not isinstance(family, Ordinal) or len(family.levels) < 3 or context.model.design.term_width > _MAX_COLUMN_COUNT:
        return None
    probabilities = np.maximum(family.compute_probabilities(residuals.fitted, **residuals.parameters).T, 1e-12)
    row_count, level_count = probabilities.shape
    cuts = LINKS[family.link].forward(np.clip(probabilities.cumsum(axis=1)[:, :-1], 1e-12, 1 - 1e-12))
    densities = (LINKS[family.link].inverse(cuts + 1e-4) - LINKS[family.link].inverse(cuts - 1e-4)) / 2e-4
    signs = np.eye(level_count, level_count - 1) - np.eye(level_count, level_count - 1, -1)
    # Pearson residuals of each row's levels, and their derivatives in each threshold.
    derivatives = signs * densities[:, None] / np.sqrt(probabilities)[..., None]
    pearson = ((np.eye(level_count)[family.get_codes(residuals.y)] - probabilities) / np.sqrt(probabilities)).ravel()
    trends = np.linalg.qr(np.vander(np.arange(level_count - 1), 3, increasing=True))[0] * np.sqrt(level_count - 1)

    def build_columns(columns: Array, patterns: Array) -> Array:
        return np.einsum("nlp,nc->nlpc", derivatives @ patterns, columns).reshape(row_count * level_count, -1)

    fitted = np.hstack(
        [derivatives.reshape(len(pearson), -1), build_columns(_build_term_columns(context), trends[:, :1])]
    )

    def compute_scores(columns: Array) -> tuple[Array, Array]:
        matrix = np.hstack([fitted, build_columns(columns, trends[:, 1:])])
        return pearson @ matrix, matrix.T @ matrix

    next_model = context.next_model.replace_family("categorical")
    return select_strongest(
        DiagnosticResult(
            name,
            size,
            p_value,
            size > _MIN_VARIATION,
            f"The effect of {name} differs between the thresholds",
            next_model,
        )
        for name, (size, p_value) in _test_predictors(context, compute_scores, fitted.shape[1]).items()
    )


def check_proportional_hazards(context: CheckContext) -> DiagnosticResult | None:
    """Grambsch and Therneau's test: each effect may change linearly in the rank of the event's time."""
    residuals, model = context.residuals, context.model
    has_proportional_hazards = isinstance(model.likelihood, Cox | Weibull) and not (model.dispersion or model.rounded)
    sides = residuals.recording.arguments.get("side", np.zeros(len(residuals.y)))
    if not has_proportional_hazards or model.design.term_width > _MAX_COLUMN_COUNT or (sides < 0).any():
        return None
    times, counts = np.unique(residuals.y[sides == 0], return_counts=True)
    if len(times) < 3:
        return None
    log_hazards = residuals.fitted * -residuals.parameters.get("shape", -1.0)
    hazards, terms = np.exp(log_hazards - log_hazards.max()), _build_term_columns(context)
    ranks = ((np.cumsum(counts) - counts / 2) / counts.sum() - 0.5) * np.sqrt(12)
    # A row is at risk at the times with indices from its start up to its stop.
    entries = residuals.recording.arguments.get("entry", np.zeros(len(hazards)))
    starts, stops = (np.searchsorted(times, values, side="right") for values in (entries, residuals.y))

    def sum_risk_sets(values: Array) -> Array:
        changes = np.bincount(stops, values, len(times) + 1) - np.bincount(starts, values, len(times) + 1)
        return np.cumsum(changes[::-1])[-2::-1]

    def compute_scores(columns: Array) -> tuple[Array, Array]:
        matrix, totals = np.hstack([terms, columns]), sum_risk_sets(hazards)
        means = np.column_stack([sum_risk_sets(hazards * column) / totals for column in matrix.T])
        is_added = (np.arange(matrix.shape[1]) >= terms.shape[1]).astype(int)
        moments = []
        for power in range(3):
            cumulative = np.append(0, np.cumsum((weights := counts * ranks**power) / totals))
            row_weights = hazards * (cumulative[stops] - cumulative[starts])
            moments.append(matrix.T * row_weights @ matrix - means.T * weights @ means)
        indices = stops[sides == 0] - 1
        scores = ((matrix[sides == 0] - means[indices]) * ranks[indices, None] ** is_added).sum(axis=0)
        return scores, np.choose(is_added[:, None] + is_added, moments)

    def build_result(name: str, size: float, p_value: float) -> DiagnosticResult:
        term = f"C({quote_column_name(name)})" if name in context.factor_names else quote_column_name(name)
        next_model = context.next_model.replace_family("weibull").replace_options(
            dispersion=format_literal(f"~ {term}")
        )
        message = f"The hazard ratio for {name} changes with time"
        return DiagnosticResult(name, size, p_value, size > _MIN_VARIATION, message, next_model)

    results = _test_predictors(context, compute_scores, terms.shape[1])
    return select_strongest(build_result(name, *result) for name, result in results.items())
