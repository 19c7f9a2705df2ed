"""The check of a continuous response's noise sd along each predictor, and along the prediction."""

import numpy as np

from mmlppl.arrays import Array
from mmlppl.formulas.formula import parse_formula
from mmlppl.inference.critique.added_terms import compute_powers, compute_whitener
from mmlppl.inference.critique.context import CheckContext, scale_to_bounded
from mmlppl.inference.critique.diagnostic import DiagnosticResult, compute_f_test_p_value, select_strongest
from mmlppl.inference.critique.next_model import NextModel, format_literal
from mmlppl.inference.critique.smooth_terms import MIN_DISTINCT_FOR_SMOOTH
from mmlppl.tables.columns import quote_column_name

_MIN_SD_RATIO = 1.3
_MIN_ROWS_PER_LEVEL = 5
_PREDICTION = "the prediction"


def check_uneven_noise(context: CheckContext) -> DiagnosticResult | None:
    """Regress the residuals' magnitudes on each predictor, and on the prediction."""
    residuals = context.residuals
    if residuals.likelihood.discrete:
        return None
    scores = residuals.dequantized_scores
    magnitudes = np.minimum(np.abs(scores) / np.sqrt(residuals.variance), 3)  # capped, to ignore an outlier
    magnitudes *= np.sqrt(magnitudes)  # nearly as efficient as the square, and far less skewed
    covariates = dict(context.numeric_predictors)
    if len(context.formula.predictors) > 1:
        covariates[_PREDICTION] = scale_to_bounded(residuals.loo_mean)
    diagnostics = [_check_covariate(context, name, values, magnitudes) for name, values in covariates.items()]
    diagnostics += [_check_factor(context, name, magnitudes) for name in context.factor_names]
    return select_strongest(diagnostics)


def _check_covariate(context: CheckContext, name: str, values: Array, magnitudes: Array) -> DiagnosticResult | None:
    powers, centred = compute_powers(values, 2), magnitudes - magnitudes.mean()
    powers -= powers.mean(axis=0)
    gram, cross_products = powers.T @ powers, centred @ powers
    whitener = compute_whitener(gram, 1e-9 * len(values))
    if not whitener.size:
        return None
    coefficients = cross_products @ whitener
    explained_squares = float(coefficients @ coefficients)
    r_squared = explained_squares / float(centred @ centred)
    p_value = compute_f_test_p_value(r_squared, len(coefficients), context.residuals.df)

    stride = len(values) // 5000 + 1
    order = np.argsort(powers[::stride] @ (whitener @ coefficients), kind="stable")
    sorted_magnitudes, quintile_size = magnitudes[::stride][order], max(len(order) // 5, 2)
    ratio = _compute_sd_ratio(sorted_magnitudes[-quintile_size:].mean(), sorted_magnitudes[:quintile_size].mean())
    message = f"The noise changes with {name}: its sd is {ratio:.2g} times as large at the widest as at the narrowest"
    is_monotone = cross_products[0] ** 2 / gram[0, 0] > 0.7 * explained_squares
    if name == _PREDICTION:
        family_change = _suggest_mean_dependent_family(context) if is_monotone and cross_products[0] > 0 else None
        terms = [
            *map(quote_column_name, context.numeric_predictors),
            *(f"C({quote_column_name(factor)})" for factor in context.factor_names),
        ]
        next_model = family_change or _suggest_noise_terms(context, " + ".join(terms) or "1")
    else:
        is_curved = not is_monotone or name in _get_noise_predictors(context)
        is_smooth = is_curved and len(np.unique(values[::stride])) >= MIN_DISTINCT_FOR_SMOOTH
        next_model = _suggest_noise_terms(
            context, f"s({quote_column_name(name)})" if is_smooth else quote_column_name(name)
        )
    return DiagnosticResult(name, ratio, p_value, ratio > _MIN_SD_RATIO, message, next_model)


def _check_factor(context: CheckContext, name: str, magnitudes: Array) -> DiagnosticResult | None:
    labels = context.table.get_labels(name)
    counts = np.bincount(labels.codes)
    levels = np.flatnonzero(counts >= _MIN_ROWS_PER_LEVEL)
    if len(levels) < 2:
        return None
    means = np.bincount(labels.codes, magnitudes)[levels] / counts[levels]
    tested_magnitudes = magnitudes[np.isin(labels.codes, levels)]
    row_count = len(tested_magnitudes)
    r_squared = counts[levels] @ (means - tested_magnitudes.mean()) ** 2 / (row_count * tested_magnitudes.var())
    total_df = context.residuals.df * row_count / len(magnitudes)
    p_value = compute_f_test_p_value(float(r_squared), len(levels) - 1, total_df)
    ratio = _compute_sd_ratio(means.max(), means.min())
    max_level, min_level = labels.categories[levels[[means.argmax(), means.argmin()]]]
    message = f"The noise differs by {name}: its sd is {ratio:.2g} times as large for {max_level} as for {min_level}"
    term = f"C({quote_column_name(name)})" if context.table.is_numeric(name) else quote_column_name(name)
    return DiagnosticResult(name, ratio, p_value, ratio > _MIN_SD_RATIO, message, _suggest_noise_terms(context, term))


def _compute_sd_ratio(larger_magnitude: float, smaller_magnitude: float) -> float:
    return float((larger_magnitude / max(smaller_magnitude, 1e-9)) ** (2 / 3))


def _get_noise_predictors(context: CheckContext) -> list[str]:
    formula = next(iter(context.model.auxiliary_formulas.values()), None)
    return parse_formula(formula, context.model.functions or {}, context.table.names).predictors if formula else []


def _suggest_noise_terms(context: CheckContext, terms: str) -> NextModel:
    model, likelihood = context.next_model, context.model.likelihood
    argument = "dispersion" if likelihood.dispersion_parameter and not likelihood.has_noise else "noise"
    if argument == "noise" and not likelihood.has_noise:
        response = f"log({context.observed_expression})" if likelihood.link == "log" else None
        model = model.replace_family("gaussian", response)
    current_formula = context.model.auxiliary_formulas.get(argument)
    formula = f"{current_formula} + {terms}" if current_formula else f"~ {terms}"
    return model.replace_options(**{argument: format_literal(formula)})


def _suggest_mean_dependent_family(context: CheckContext) -> NextModel | None:
    """Return a family whose variance grows with its mean, if one supports the response's values."""
    if not (context.is_untransformed and context.model.likelihood.has_noise):
        return None
    if context.residuals.is_count:
        return context.next_model.replace_family("negative_binomial")
    return context.next_model.replace_family("gamma") if context.residuals.observed.min() > 0 else None
