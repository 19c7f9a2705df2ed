"""The check for an omitted interaction between two of the model's predictors."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mmlppl.arrays import Array
from mmlppl.formulas.formula import list_column_names
from mmlppl.inference.critique.added_terms import (
    MIN_TERM_SIZE,
    POLYNOMIAL_DEGREE,
    compute_powers,
    compute_whitener,
    evaluate_columns,
)
from mmlppl.inference.critique.context import CheckContext
from mmlppl.inference.critique.diagnostic import DiagnosticResult
from mmlppl.inference.critique.next_model import NextModel
from mmlppl.inference.critique.residuals import Residuals
from mmlppl.inference.critique.smooth_terms import SmoothTerm, find_smooth, replace_smooth

_MAX_PREDICTOR_COUNT, _MAX_LEVEL_COUNT, _MAX_INTERACTION_WIDTH = 50, 30, 60


class _Block(NamedTuple):
    """One operand of an interaction: a numeric column, a factor's contrasts, or the polynomial for a smooth."""

    name: str
    columns: Array
    """Centred and orthonormal."""
    smooth: SmoothTerm | None = None


def check_interactions(context: CheckContext) -> DiagnosticResult | None:
    """Rank every omitted pair by an approximate score test, and test the best exactly."""
    blocks = list(_build_blocks(context))
    factors = context.formula.factors
    term_columns = [set(list_column_names([factors[key] for key in term])) for term in context.formula.terms]
    modelled_pairs = {frozenset(pair) for names in term_columns for pair in combinations(names, 2)}
    pairs = [
        (i, j)
        for i, j in combinations(range(len(blocks)), 2)
        if _is_testable(context, blocks[i], blocks[j], modelled_pairs)
    ]
    if not pairs:
        return None
    scores = _score_pairs(context.residuals, blocks)
    first, second = (blocks[index] for index in max(pairs, key=lambda pair: scores[pair]))
    products = first.columns[:, :, None] * second.columns[:, None, :]
    test = evaluate_columns(context.residuals, products.reshape(len(products), -1))
    if test is None:
        return None
    message = (
        f"The effect of {second.name} depends on {first.name}, by {test.effect_size:.2g} noise sds (root mean square)"
    )
    next_model = _suggest_interaction(context, first, second)
    diagnostic = DiagnosticResult(
        f"{first.name}:{second.name}", *test, test.effect_size > MIN_TERM_SIZE, message, next_model
    )
    return diagnostic.adjust_p_value(len(pairs))


def _build_blocks(context: CheckContext) -> Iterator[_Block]:
    """Yield the predictors in the formula's order, and then their smooths."""
    factor_names = [name for name in context.factor_names if context.count_levels(name) <= _MAX_LEVEL_COUNT]
    names = [name for name in context.formula.predictors if name in context.numeric_predictors or name in factor_names]
    names = names[:_MAX_PREDICTOR_COUNT]
    for name in names:
        yield _Block(name, _orthonormalize(context.build_predictor_columns(name)))
    for name in names:
        if factor_names and name in context.numeric_predictors and (smooth := find_smooth(context, name)):
            powers = compute_powers(context.numeric_predictors[name], POLYNOMIAL_DEGREE)
            yield _Block(name, _orthonormalize(powers), smooth)


def _orthonormalize(columns: Array) -> Array:
    centred = columns - columns.mean(axis=0)
    return centred @ compute_whitener(centred.T @ centred, 1e-9)


def _is_testable(context: CheckContext, first: _Block, second: _Block, modelled_pairs: set[frozenset[str]]) -> bool:
    width = first.columns.shape[1] * second.columns.shape[1]
    if not 0 < width <= min(_MAX_INTERACTION_WIDTH, context.residuals.df / 2):
        return False
    if second.smooth:  # a smooth can vary by one factor, and not with a number
        return first.name in context.factor_names and second.smooth.by is None
    return frozenset([first.name, second.name]) not in modelled_pairs


def _score_pairs(residuals: Residuals, blocks: list[_Block]) -> Array:
    """Return a z-score for each pair of blocks, ignoring the correlation of their products with the design."""
    columns = np.hstack([block.columns for block in blocks])
    gradients = columns.T @ (columns * (residuals.sqrt_weights * residuals.projected)[:, None])
    weighted_squares = columns**2 * residuals.sqrt_weights[:, None]
    variances = residuals.variance * (weighted_squares.T @ weighted_squares)
    widths = np.array([block.columns.shape[1] for block in blocks])
    membership = np.repeat(np.eye(len(blocks)), widths, axis=1)
    chi_squares, df = membership @ (gradients**2 / (variances + 1e-300)) @ membership.T, np.outer(widths, widths)
    return (np.cbrt(chi_squares / df) - 1 + 2 / (9 * df)) * np.sqrt(4.5 * df)  # Wilson and Hilferty's approximation


def _suggest_interaction(context: CheckContext, first: _Block, second: _Block) -> NextModel:
    first_term = context.format_predictor(first.name)
    if second.smooth:
        return replace_smooth(context.next_model, second.smooth._replace(by=first_term))
    return context.next_model.add_term(f"{first_term}:{context.format_predictor(second.name)}")
