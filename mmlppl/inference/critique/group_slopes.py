"""The check for a predictor whose effect varies between the levels of one of the model's groupings."""

import re
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from mmlppl.arrays import Array
from mmlppl.formulas.groups import MAX_EFFECT_COUNT, Grouping
from mmlppl.inference.critique.added_terms import MIN_TERM_SIZE, TermTest, evaluate_projection
from mmlppl.inference.critique.context import CheckContext
from mmlppl.inference.critique.diagnostic import DiagnosticResult, select_strongest
from mmlppl.inference.critique.next_model import NextModel
from mmlppl.inference.critique.residuals import Residuals
from mmlppl.tables.columns import quote_column_name

_MAX_LEVEL_COUNT = 12
_MAX_CORRELATED_LEVEL_COUNT = 4
"""A factor with more levels gets one variance, ``(1 | g:f)``, instead of a covariance matrix."""


def check_group_slopes(context: CheckContext) -> DiagnosticResult | None:
    """Test a separate slope in each level, for every pair of a grouping and a predictor that the formula omits."""
    return select_strongest(
        diagnostic for grouping in context.model.groupings for diagnostic in _check_grouping(context, grouping)
    )


def _check_grouping(context: CheckContext, grouping: Grouping) -> Iterator[DiagnosticResult]:
    names = [
        name for name in (*context.numeric_predictors, *context.factor_names) if _is_candidate(context, grouping, name)
    ]
    if not names:
        return
    residuals, codes = context.residuals, grouping.get_level_codes(context.table)
    sqrt_weights = residuals.sqrt_weights[:, None]
    existing_columns = np.column_stack([np.ones(len(codes)), grouping.build_matrix(context.table)])
    existing_basis = _orthonormalize_by_level(existing_columns * sqrt_weights, codes, [])
    for name in names:
        basis = _orthonormalize_by_level(context.build_predictor_columns(name) * sqrt_weights, codes, existing_basis)
        if test := _evaluate_slopes(residuals, basis, codes):
            message = (
                f"The effect of {name} differs between the {len(grouping.levels):,} levels of {grouping.name}, "
                f"by {test.effect_size:.2g} noise sds (root mean square)"
            )
            subject, next_model = f"{name} | {grouping.name}", _suggest_slope(context, grouping, name)
            yield DiagnosticResult(subject, *test, test.effect_size > MIN_TERM_SIZE, message, next_model)


def _is_candidate(context: CheckContext, grouping: Grouping, name: str) -> bool:
    if name in grouping.by or any(name in term.effects.predictors for term in grouping.terms):
        return False
    if name in context.numeric_predictors:
        return grouping.width < MAX_EFFECT_COUNT
    is_nested = any(set(other.by) == {*grouping.by, name} for other in context.model.groupings)
    return context.count_levels(name) <= _MAX_LEVEL_COUNT and not is_nested


def _orthonormalize_by_level(columns: Array, codes: Array, existing_basis: list[Array]) -> list[Array]:
    """Run Gram–Schmidt within every level at once. A vector is zero in the levels where it is linearly dependent."""
    basis: list[Array] = []
    for column in columns.T:
        vector = column
        for previous in (*existing_basis, *basis):
            vector = vector - previous * np.bincount(codes, previous * vector)[codes]
        squared_norms = np.bincount(codes, vector**2)
        is_independent = squared_norms > 1e-12 * np.bincount(codes, column**2)
        if is_independent.any():
            basis.append(vector / np.sqrt(np.where(is_independent, squared_norms, np.inf))[codes])
    return basis


def _evaluate_slopes(residuals: Residuals, basis: list[Array], codes: Array) -> TermTest | None:
    """Project the residuals on each level's part of ``basis``. Return ``None`` if the model already spans it."""
    remainder, leverage = residuals.projected.copy(), np.zeros(len(codes))
    explained_squares, term_df = 0.0, 0.0
    for vector in basis:
        directions = sparse.csr_array((vector, (codes, np.arange(len(codes)))))
        coefficients = directions @ residuals.projected
        explained_squares += coefficients @ coefficients
        term_df += vector @ vector - residuals.hat.compute_quadratic_forms(directions).sum()
        remainder -= vector * coefficients[codes]
        leverage += vector**2
    return evaluate_projection(residuals, explained_squares, term_df, remainder, leverage) if term_df > 0.5 else None


def _suggest_slope(context: CheckContext, grouping: Grouping, name: str) -> NextModel:
    """Extend the grouping's first bracket, or add a bracket if it has none of its own, as in ``(1 | g/h)``."""
    model, term, by = context.next_model, context.format_predictor(name), list(map(quote_column_name, grouping.by))
    is_factor = name in context.factor_names
    added_width = context.count_levels(name) - 1 if is_factor else 1
    by_pattern = r"\s*:\s*".join(map(re.escape, by))
    bracket = re.search(rf"(?P<intercept_only>\(\s*1)?\s*(?P<tail>\|\|?\s*{by_pattern}\s*\))", model.terms)
    if bracket and added_width < _MAX_CORRELATED_LEVEL_COUNT and grouping.width + added_width <= MAX_EFFECT_COUNT:
        effects = f"({term}" if bracket["intercept_only"] else f" + {term}"
        prefix, suffix = model.terms[: bracket.start()], model.terms[bracket.end() :]
        return model.replace_terms(f"{prefix}{effects} {bracket['tail']}{suffix}")
    return model.add_term(
        f"(1 | {':'.join(by)}:{quote_column_name(name)})" if is_factor else f"(0 + {term} | {':'.join(by)})"
    )
