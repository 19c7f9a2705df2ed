"""Checks that the rows are independent: of their neighbours, and of the others in their group."""

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import ndtr

from mmlppl.arrays import Array
from mmlppl.formulas.correlation import Correlation
from mmlppl.inference.critique.context import CheckContext
from mmlppl.inference.critique.diagnostic import DiagnosticResult, compute_f_test_p_value, select_strongest
from mmlppl.inference.critique.next_model import NextModel, format_literal, make_unique_name
from mmlppl.latent.neighbours import Locations
from mmlppl.tables.columns import quote_column_name

_MIN_CORRELATION, _MIN_GROUP_SD = 0.1, 0.2
_MIN_GROUP_COUNT = 5
"""With fewer levels, a fixed factor is suggested instead of a group effect."""


def _find_distinct_dates(context: CheckContext) -> str | None:
    """Return a date column of the model in which no date repeats."""
    table, names = context.table, context.model.design.learnt.dates
    return next((name for name in names if len(np.unique(table.get_numbers(name))) == len(table)), None)


def _sort_rows(context: CheckContext) -> tuple[Array, Array]:
    """Return the rows in time order, if the model has a time or a date, and which neighbours are in one series."""
    model, table = context.model, context.table
    if model.correlation:
        locations = Locations.from_table(model, table)
        return locations.order, np.diff(locations.series[locations.order]) == 0
    date = _find_distinct_dates(context)
    times = table.get_numbers(date) if date else np.arange(len(table))
    return np.argsort(times), np.ones(len(table) - 1, dtype=bool)


def check_row_order(context: CheckContext) -> DiagnosticResult | None:
    """Test the lag-one correlation, less the correlation that fitting induces among the residuals."""
    residuals, order, is_pair = context.residuals, *_sort_rows(context)
    if (is_table_order := (np.diff(order) == 1).all()) and _is_sorted_by_response(context):
        return None
    earlier, later = order[:-1][is_pair], order[1:][is_pair]
    centred = residuals.raw - residuals.raw.mean()
    identity, leverage = sparse.eye_array(len(order), format="csr"), residuals.hat.leverage
    pairs = identity[earlier] + identity[later]
    off_diagonal = (residuals.hat.compute_quadratic_forms(pairs) - leverage[earlier] - leverage[later]) / 2
    fraction = max(len(later), 1) / (len(order) - 1)
    correlation = centred[earlier] @ centred[later] / residuals.sum_of_squares / fraction
    induced_correlation = -off_diagonal.sum() / residuals.df / fraction
    # The normal scores of other families retain an unknown fraction of the induced correlation.
    null_range = [induced_correlation] if residuals.is_gaussian else [induced_correlation, 0.0]
    excess = float(correlation - np.clip(correlation, min(null_range), max(null_range)))
    p_value = float(2 * ndtr(-abs(excess) * np.sqrt(residuals.df * fraction)))

    message = (
        f"Each row's residual is correlated with the next {'row' if is_table_order else 'time'}'s, at {excess:.2f}"
    )
    next_model = _suggest_correlation(context, excess)
    return DiagnosticResult("", excess, p_value, abs(excess) > _MIN_CORRELATION, message, next_model)


def _suggest_correlation(context: CheckContext, correlation: float) -> NextModel:
    """AR(1) noise where the family and the noise formula allow it, and otherwise a rough process or a lagged value."""
    model, next_model = context.model, context.next_model
    time, series = _find_time_column(context)
    if time is None:
        time = make_unique_name("time", context.column_names)
        next_model = context.suggest_new_column(time, "range(len(data))")
    has_plain_noise = not any(
        predictor.groupings or predictor.design.smooths for predictor in model.linear_predictors[1:]
    )
    if model.recorded.conjugate and has_plain_noise and not model.correlation:
        columns = " | ".join(quote_column_name(name) for name in (time, series) if name)
        return next_model.replace_options(correlation=format_literal(f"ar1({columns})"))
    if correlation > 0 and series is None:
        return next_model.add_term(
            f"gp({quote_column_name(time)})"
            if model.correlation
            else f'gp({quote_column_name(time)}, kernel="exponential")'
        )
    if correlation > 0:
        return next_model.add_term(f"(0 + {quote_column_name(time)} | {quote_column_name(str(series))})")
    name = make_unique_name("previous", context.column_names)
    lagged_data = f"data.assign({name}=data.eval({context.observed_expression!r}).shift())[1:]"
    return context.next_model.replace_data(lagged_data).add_term(name)


def _find_time_column(context: CheckContext) -> tuple[str | None, str | None]:
    """Return a column that rises from row to row: throughout or, with the second, within each run of one group."""
    table, unused = context.table, context.unused_columns
    if context.model.correlation:
        _, time, by = Correlation.from_text(context.model.correlation)
        if table.is_numeric(time) and len(by) < 2:
            return time, next(iter(by), None)
    if date := _find_distinct_dates(context):
        return date, None
    columns = {name: table.get_numbers(name) for name in context.model.predictors if table.is_numeric(name)}
    columns |= {str(name): values.to_numpy(float) for name, values in unused.items() if values.dtype.kind in "iuf"}
    runs = {
        grouping.name: grouping.get_level_codes(table) for grouping in context.model.groupings if len(grouping.by) == 1
    }
    for series, codes in ((None, np.zeros(len(table))), *runs.items()):
        is_within = np.diff(codes) == 0
        if np.count_nonzero(~is_within) + 1 == len(np.unique(codes)):
            for name, values in columns.items():
                if (np.diff(values)[is_within] > 0).all():
                    return name, series
    return None, None


def _is_sorted_by_response(context: CheckContext) -> bool:
    """Detect sorting throughout, or among rows with equal predictors. Published tables often have either.

    A response that rises with a sorted predictor, as a cumulative total does with time, does not count.
    """
    differences, fitted = np.diff(context.residuals.y), context.residuals.fitted
    if _is_monotone(differences[np.abs(np.diff(fitted)) <= 1e-9 * np.ptp(fitted)]):
        return True
    predictors = context.numeric_predictors.values()
    return _is_monotone(differences) and not any(_is_monotone(np.diff(predictor)) for predictor in predictors)


def _is_monotone(differences: Array) -> bool:
    """Allow a few differences of the other sign, or a single nonzero one, as in a sorted binary response."""
    minority, majority = sorted([np.count_nonzero(differences > 0), np.count_nonzero(differences < 0)])
    is_single_step = majority == 1 and not minority and len(differences) > 20
    return bool(majority >= 6 and minority <= 0.15 * majority) or is_single_step


def check_groups(context: CheckContext) -> DiagnosticResult | None:
    """Run an analysis of variance of the residuals, by each column of labels that the model does not read."""
    return select_strongest(
        _check_labels(context, str(name), column) for name, column in context.unused_columns.items()
    )


def _check_labels(context: CheckContext, name: str, column: pd.Series) -> DiagnosticResult | None:
    residuals, row_count, is_numeric = context.residuals, len(column), column.dtype.kind in "iuf"
    try:
        codes, levels = pd.factorize(column)
    except TypeError:  # unhashable cells, such as lists
        return None
    if not 2 + is_numeric <= len(levels) <= 0.7 * row_count:
        return None

    # One unit vector for each level: the direction of a shift in that level's linear predictor.
    norms = np.sqrt(np.bincount(codes, residuals.sqrt_weights**2))
    directions = sparse.csr_array((residuals.sqrt_weights / norms[codes], (codes, np.arange(row_count))))
    coefficients = directions @ residuals.projected
    between_df = len(levels) - residuals.hat.compute_quadratic_forms(directions).sum()
    between_squares = coefficients @ coefficients
    if between_df < 0.5 or (is_numeric and _has_linear_trend(np.asarray(levels, dtype=float), coefficients, norms)):
        return None

    noise_variance = max(residuals.sum_of_squares - between_squares, 1e-12) / max(residuals.df - between_df, 1)
    group_sd = np.sqrt(max(between_squares / between_df / noise_variance - 1, 0) * len(levels) / row_count)
    p_value = compute_f_test_p_value(between_squares / residuals.sum_of_squares, between_df, residuals.df)
    message = f"Rows with the same {name} are alike: {len(levels):,} levels, with an sd of {group_sd:.2g} noise sds"
    factor = f"C({quote_column_name(name)})" if is_numeric else quote_column_name(name)
    next_model = context.next_model.add_term(
        f"(1 | {quote_column_name(name)})" if len(levels) >= _MIN_GROUP_COUNT else factor
    )
    return DiagnosticResult(name, group_sd, p_value, group_sd > _MIN_GROUP_SD, message, next_model)


def _has_linear_trend(levels: Array, coefficients: Array, norms: Array) -> bool:
    """Integers whose effect is clearly linear are a measurement, perhaps a second outcome, rather than labels."""
    trend = (levels - np.average(levels, weights=norms**2)) * norms
    r_squared = (trend @ coefficients) ** 2 / ((trend @ trend) * (coefficients @ coefficients) or 1)
    # Without a trend, the expected r_squared is 1 / len(levels).
    return bool(r_squared > min(0.5, 10 / len(levels))) and len(levels) >= _MIN_GROUP_COUNT
