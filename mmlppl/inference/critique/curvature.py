"""The check of the mean along each numeric predictor, and the choice of the term that corrects it."""

import re
from typing import NamedTuple

import numpy as np

from mmlppl.arrays import Array
from mmlppl.formulas.smooths.base import DEFAULT_KNOT_COUNT, MAX_KNOT_COUNT
from mmlppl.inference.critique.added_terms import (
    MIN_TERM_SIZE,
    POLYNOMIAL_DEGREE,
    TermTest,
    compute_powers,
    compute_term_size,
    evaluate_columns,
)
from mmlppl.inference.critique.context import CheckContext
from mmlppl.inference.critique.diagnostic import DiagnosticResult, compute_f_test_p_value, select_strongest
from mmlppl.inference.critique.local_shapes import Peak, SortedResiduals
from mmlppl.inference.critique.next_model import NextModel
from mmlppl.inference.critique.smooth_terms import MIN_DISTINCT_FOR_SMOOTH, SmoothTerm, find_smooth, replace_smooth
from mmlppl.tables.columns import quote_column_name

_MIN_PEAK_HEIGHT = 2.0
"""In noise sds. A higher peak is reported however few rows it covers, or the outlier check would claim them."""
_LOCAL_TERM_PARAMETER_COUNT = 6
"""Charged to a step or a peak in the BIC. It exceeds their true count, so that a smooth wins a near tie."""


class _Correction(NamedTuple):
    shape: str
    next_model: NextModel
    explained_squares: float
    parameter_count: int


def check_curvature(context: CheckContext) -> DiagnosticResult | None:
    """Test the residuals for a polynomial, an oscillation and a local shift along each predictor."""
    diagnostic = select_strongest(_check_predictor(context, name) for name in context.numeric_predictors)
    if diagnostic is None or not diagnostic.is_finding:
        return diagnostic
    return _choose_correction(context, diagnostic)


def _check_predictor(context: CheckContext, name: str) -> DiagnosticResult | None:
    residuals = context.residuals
    tests = [evaluate_columns(residuals, compute_powers(context.numeric_predictors[name], POLYNOMIAL_DEGREE))]
    sorted_residuals = SortedResiduals(residuals, context.table.get_numbers(name))
    local_test, is_high = None, False
    if sorted_residuals.distinct_count > POLYNOMIAL_DEGREE + 1:  # the polynomial spans fewer values exactly
        window = sorted_residuals.strongest_window
        local_test = TermTest(window.z_score / np.sqrt(len(residuals.raw)), window.p_value)
        # A smooth absorbs part of a peak. The scan ignores that and loses power, so a near miss is tested exactly.
        if window.p_value < 1 and find_smooth(context, name) and (exact_test := sorted_residuals.evaluate_peak()):
            local_test = min(local_test, exact_test, key=lambda test: test.p_value)
        is_high = window.mean_in_sds > _MIN_PEAK_HEIGHT
        tests += [sorted_residuals.evaluate_bands(), local_test]

    def build_result(test: TermTest) -> DiagnosticResult:
        exceeds_threshold = test.effect_size > MIN_TERM_SIZE or (test is local_test and is_high)
        return DiagnosticResult(name, *test, exceeds_threshold, "", context.next_model)

    return select_strongest(build_result(test) for test in tests if test)


def _choose_correction(context: CheckContext, diagnostic: DiagnosticResult) -> DiagnosticResult:
    """Complete a finding with the factor, smooth, step or peak that has the lowest BIC."""
    residuals, name = context.residuals, diagnostic.subject
    sorted_residuals = SortedResiduals(residuals, context.table.get_numbers(name))
    if sorted_residuals.distinct_count < MIN_DISTINCT_FOR_SMOOTH:
        message = _format_message(f"a curve in {name}", diagnostic.effect_size)
        return diagnostic._replace(message=message, next_model=_suggest_factor(context, name))

    def compute_bic(correction: _Correction) -> float:
        unexplained_fraction = max(1 - correction.explained_squares / residuals.sum_of_squares, 1e-12)
        return residuals.df * np.log(unexplained_fraction) + correction.parameter_count * np.log(residuals.df)

    corrections = _propose_smooths(context, name, sorted_residuals)
    corrections += _propose_local_terms(context, name, sorted_residuals)
    shape, next_model, explained_squares, parameter_count = min(corrections, key=compute_bic)
    effect_size = max(diagnostic.effect_size, compute_term_size(residuals, explained_squares, parameter_count))
    # The fitted shape's p-value ranks the finding against other checks that the same shape triggers.
    p_value = compute_f_test_p_value(explained_squares / residuals.sum_of_squares, parameter_count, residuals.df)
    p_value = min(diagnostic.p_value, len(residuals.raw) * p_value)
    return DiagnosticResult(name, effect_size, p_value, True, _format_message(shape, effect_size), next_model)


def _format_message(shape: str, effect_size: float) -> str:
    return f"The residuals follow {shape}, of {effect_size:.2g} noise sds (root mean square)"


def _propose_local_terms(context: CheckContext, name: str, sorted_residuals: SortedResiduals) -> list[_Correction]:
    predictor, threshold = sorted_residuals.predictor, sorted_residuals.fit_step()

    def build_correction(shape: str, term: str, column: Array) -> _Correction:
        explained_squares = sorted_residuals.compute_explained_squares(column)
        return _Correction(shape, context.next_model.add_term(term), explained_squares, _LOCAL_TERM_PARAMETER_COUNT)

    step_term = f"I({quote_column_name(name)} > {threshold:.15g})"
    corrections = [build_correction(f"a step at {name} = {threshold:.15g}", step_term, predictor > threshold)]
    if (peak := sorted_residuals.fit_peak()) and _is_narrow(peak, predictor):
        shape = f"a narrow peak or dip at {name} = {peak.centre:.15g}"
        peak_term = f"rbf({quote_column_name(name)}, centres=[{peak.centre:.15g}], width={peak.width:.15g})"
        corrections.append(build_correction(shape, peak_term, peak.evaluate(predictor)))
    return corrections


def _is_narrow(peak: Peak, predictor: Array) -> bool:
    """A peak that covers a quarter of the rows or of the range is better described by a smooth."""
    row_fraction = np.mean(np.abs(predictor - peak.centre) < 2 * peak.width)
    return bool(max(row_fraction, 4 * peak.width / np.ptp(predictor)) < 0.25)


def _propose_smooths(context: CheckContext, name: str, sorted_residuals: SortedResiduals) -> list[_Correction]:
    """Return a smooth for the polynomial and for each band of cosines, with two knots for each parameter."""
    powers = compute_powers(context.numeric_predictors[name], POLYNOMIAL_DEGREE)
    squares_by_df = {POLYNOMIAL_DEGREE: sorted_residuals.compute_explained_squares(powers)}
    squares_by_df |= sorted_residuals.compute_spectrum()
    max_knot_count = min(sorted_residuals.distinct_count, MAX_KNOT_COUNT)
    return [
        _Correction(f"a curve in {name}", next_model, explained_squares, df)
        for df, explained_squares in squares_by_df.items()
        if (next_model := _suggest_smooth(context, name, 2 * df, max_knot_count))
    ]


def _suggest_smooth(context: CheckContext, name: str, knot_count: int, max_knot_count: int) -> NextModel | None:
    """Add a smooth, or at least double an existing one's knots. Return ``None`` if it cannot have more."""
    smooth = find_smooth(context, name)
    if smooth is None:
        knot_count = max(min(knot_count, max_knot_count), DEFAULT_KNOT_COUNT)
        return context.next_model.add_term(str(SmoothTerm(quote_column_name(name), knot_count)))
    knot_count = min(max(knot_count, 2 * smooth.knot_count), max_knot_count)
    if knot_count <= smooth.knot_count:
        return None
    return replace_smooth(context.next_model, smooth._replace(knot_count=knot_count))


def _suggest_factor(context: CheckContext, name: str) -> NextModel:
    column, model = quote_column_name(name), context.next_model
    terms = re.sub(rf"(?<![\w(`.]){re.escape(column)}(?![\w)`.(])", lambda _: f"C({column})", model.terms)
    if (column,) in context.formula.terms and terms != model.terms and not re.search(r"[(.]", model.terms):
        return model.replace_terms(terms)
    return model.add_term(f"C({column})")
