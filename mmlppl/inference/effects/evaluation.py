"""Evaluate a query on one model by the first applicable method: closed form, polynomial, or direct evaluation."""

import numpy as np

from mmlppl.arrays import Array, Draws, get_draw_weights, select_draws, select_spaced_indices
from mmlppl.errors import ModelError
from mmlppl.inference.effects.averages import CellAverages
from mmlppl.inference.effects.contrasts import CellPairs
from mmlppl.inference.effects.distributions import (
    Distributions,
    LinearDistributions,
    SampledDistributions,
    TransformedDistributions,
)
from mmlppl.inference.effects.expansion import choose_degree
from mmlppl.inference.effects.interpolation import interpolate_averages
from mmlppl.inference.effects.new_groups import TAIL_PROBABILITY
from mmlppl.inference.effects.predictors import may_be_discontinuous
from mmlppl.inference.effects.submodels import Submodel
from mmlppl.inference.sample import SIMULATING
from mmlppl.integrators.sobol import thin_draws
from mmlppl.latent.inputs import Inputs

_ESTIMABILITY_TOLERANCE = 1e-6
_VALIDATION_DRAW_COUNT = 8
_EVALUATION_BUDGET, _MIN_DRAW_COUNT = 10_000_000, 500
"""Of cells times rows times draws, where the quantity needs the whole likelihood."""
_EXPANSION_TOLERANCE = 0.02
"""In posterior sds, at the most extreme draws."""
_MAX_TAIL_CONTRIBUTION = 0.01
"""The largest fraction of a moment that may come from the tail at ``TAIL_PROBABILITY``."""


def compute_distributions(averages: CellAverages, pairs: CellPairs | None) -> Distributions:
    submodel, is_ratio = averages.submodel, pairs is not None and pairs.kind != "difference"
    _require_continuity(averages)
    if submodel.is_linear and not is_ratio:
        return build_linear_distributions(submodel, build_linear_functions(averages, pairs))
    if (mapped := _compute_transformed_distributions(averages, pairs)) is not None:
        return mapped
    values, draws = evaluate_at_draws(averages, pairs)
    # A ratio has no moments if its denominator can be zero.
    can_be_zero = submodel.model.likelihood.link == "identity" and _find_growth_rate(averages) is None
    order = (
        0.0
        if is_ratio and can_be_zero
        else np.minimum(submodel.moment_order, _compute_population_order(averages, pairs))
    )
    return SampledDistributions(
        values, get_draw_weights(draws), order, unbounded=is_ratio or not submodel.is_proportion
    )


def evaluate_at_draws(averages: CellAverages, pairs: CellPairs | None) -> tuple[Array, Draws]:
    """Return the values, as results by draws, and those draws. They are thinned if the evaluation is costly."""
    submodel, draws = averages.submodel, averages.submodel.draws
    if submodel.is_linear:
        if pairs is None or pairs.kind == "difference":
            return build_linear_functions(averages, pairs).compute_linear(draws), draws
        linear = averages.average_linear_predictor().compute_linear(draws)
        return pairs.compare_cells(submodel.apply_inverse_link(linear)), draws
    if (interpolated := interpolate_averages(averages, _find_growth_rate(averages) is not None)) is not None:
        return _apply_contrast(interpolated, pairs), draws
    if (expanded := _approximate_by_expansion(averages, pairs)) is not None:
        return expanded, draws
    if not submodel.mean_is_inverse_link:
        cost = averages.cell_count * averages.n_rows * (20 if averages.reference.is_integrated else 1)
        draws = thin_draws(draws, max(_EVALUATION_BUDGET // cost, _MIN_DRAW_COUNT))
    with np.errstate(invalid="ignore"):
        return _apply_contrast(averages.average_directly(draws), pairs), draws


def _compute_population_order(averages: CellAverages, pairs: CellPairs | None) -> Array | float:
    """Return the order below which a moment is insensitive to the tail of the factor exp(variance of groups / 2)."""
    submodel, likelihood = averages.submodel, averages.submodel.model.likelihood
    if (
        not (
            averages.reference.is_integrated and submodel.scale in ("response", "positive") and likelihood.link == "log"
        )
        or likelihood.statistic == "median"
    ):
        return np.inf
    excess = averages.compute_variance_excess()
    if pairs is not None:
        later, earlier = excess[pairs.later].sum(axis=0), excess[pairs.earlier].sum(axis=0)
        cancels = np.isclose(later, earlier, 1e-9, 0) & (pairs.kind == "ratio")
        excess = np.where(cancels, 0, excess[pairs.cells].max(axis=0))
    with np.errstate(divide="ignore"):
        return np.log(_MAX_TAIL_CONTRIBUTION / TAIL_PROBABILITY) / (np.abs(excess) / 2)


def find_inestimable(averages: CellAverages, pairs: CellPairs | None) -> Array:
    """Return a mask of the results that depend on coefficients which only the prior determines."""
    submodel = averages.submodel
    null_space = submodel.posterior.problem.null_space
    if null_space is None or not null_space.size:
        return np.zeros(averages.cell_count if pairs is None else pairs.result_count, dtype=bool)

    def is_outside_row_space(loadings: Array) -> Array:
        return (np.abs(loadings @ null_space) > _ESTIMABILITY_TOLERANCE * np.abs(loadings) @ np.abs(null_space)).any(-1)

    is_ratio = pairs is not None and pairs.kind != "difference"
    if submodel.is_linear:
        mask = is_outside_row_space(_compare_linear_predictors(averages, None if is_ratio else pairs).loadings.dense)
        if not is_ratio:
            return mask
    else:  # rows that cancel in the average loadings do not cancel in the average response
        mask = np.zeros(averages.cell_count, dtype=bool)
        for cells, loadings in averages.iterate_row_loadings():
            mask[cells] |= is_outside_row_space(loadings).any(axis=1)
    if pairs is None:
        return mask
    mask = mask[pairs.cells].any(axis=0)
    if mask.any() and (pairs.kind == "odds_ratio" or (is_ratio and _find_growth_rate(averages) is not None)):
        return mask & ~_find_invariant_ratios(averages, pairs, null_space)
    return mask


def _find_invariant_ratios(averages: CellAverages, pairs: CellPairs, null_space: Array) -> Array:
    """Return a mask of the ratios that a step in ``null_space`` leaves unchanged, since the levels cancel."""
    submodel, magnitudes = averages.submodel, np.zeros(null_space.shape[1])
    for _, loadings in averages.iterate_row_loadings():
        magnitudes = np.maximum(magnitudes, (np.abs(loadings) @ np.abs(null_space)).max(axis=(0, 1)))
    draws = select_draws(submodel.draws, select_spaced_indices(len(submodel.draws["coef"]), _VALIDATION_DRAW_COUNT))
    steps = submodel.posterior.settings.create_rng(SIMULATING, 4).normal(size=(len(draws["coef"]), len(magnitudes)))
    shifted_weights = draws["_weights"] + steps @ (null_space / np.where(magnitudes, magnitudes, np.inf)).T
    original, shifted = (
        pairs.compare_cells(averages.average_directly(draws | {"_weights": weights}))
        for weights in (draws["_weights"], shifted_weights)
    )
    return np.isclose(original, shifted, 1e-9, 0).all(axis=1)


def _apply_contrast(values: Array, pairs: CellPairs | None) -> Array:
    return values if pairs is None else pairs.compare_cells(values)


def _compare_linear_predictors(averages: CellAverages, pairs: CellPairs | None) -> Inputs:
    cell_functions = averages.average_linear_predictor()
    return cell_functions if pairs is None else pairs.compare_functions(cell_functions)


def build_linear_functions(averages: CellAverages, pairs: CellPairs | None) -> Inputs:
    """Return the results as linear functions of the effects, for a submodel that ``is_linear``."""
    submodel, (loadings, offset, *_) = averages.submodel, _compare_linear_predictors(averages, pairs)
    shift = submodel.apply_inverse_link(np.zeros(1))[0]
    scale = (submodel.apply_inverse_link(np.array([1 + abs(shift)]))[0] - shift) / (1 + abs(shift))
    is_change = pairs is not None or averages.derivative is not None
    return Inputs(loadings.scale_rows(np.full(len(offset), scale)), scale * offset + (0 if is_change else shift))


def build_linear_distributions(submodel: Submodel, functions: Inputs) -> Distributions:
    if submodel.gaussian is not None:
        return LinearDistributions(submodel.gaussian.build_mixture(functions), submodel.moment_order)
    return SampledDistributions(
        functions.compute_linear(submodel.draws),
        get_draw_weights(submodel.draws),
        submodel.moment_order,
        unbounded=False,
    )


def _find_growth_rate(averages: CellAverages) -> float | None:
    """Return k if the expected response is a multiple of exp(k * linear predictor), and otherwise None."""
    with np.errstate(all="ignore"):
        rates = np.diff(np.log(averages.submodel.apply_inverse_link(np.array([-1.0, 0.0, 1.0, 2.0]))))
    return float(rates[0]) if np.isfinite(rates).all() and np.ptp(rates) < 1e-12 * abs(rates[0]) else None


def _compute_transformed_distributions(averages: CellAverages, pairs: CellPairs | None) -> Distributions | None:
    """Return the closed form for a transformed response at one row or a ratio constant over rows, else None."""
    submodel, response = averages.submodel, averages.submodel.model.response
    if submodel.gaussian is None or averages.derivative is not None:
        return None
    if pairs is None:
        if averages.n_rows > 1:
            return None
        linear = LinearDistributions(
            submodel.gaussian.build_mixture(averages.average_linear_predictor()), submodel.moment_order
        )
        return TransformedDistributions(
            linear, response.to_observed, lambda values: response.to_model(values)[0], response.is_increasing
        )
    if pairs.kind != "ratio" or (rate := _find_growth_rate(averages)) is None:
        return None
    functions = _compare_linear_predictors(averages, pairs)
    validation_draws = select_draws(
        submodel.draws, select_spaced_indices(len(submodel.draws["coef"]), _VALIDATION_DRAW_COUNT)
    )
    if not np.allclose(
        pairs.compare_cells(averages.average_directly(validation_draws)),
        np.exp(rate * functions.compute_linear(validation_draws)),
        1e-10,
        0,
    ):
        return None
    linear = LinearDistributions(submodel.gaussian.build_mixture(functions), submodel.moment_order)

    def invert_exponential(values: Array) -> Array:
        return np.log(np.maximum(values, 1e-300)) / rate

    return TransformedDistributions(linear, lambda values: np.exp(rate * values), invert_exponential, rate > 0)


def _approximate_by_expansion(averages: CellAverages, pairs: CellPairs | None) -> Array | None:
    """Approximate by a polynomial in the weights, which suits a narrow posterior. Return None if validation fails."""
    submodel, draws = averages.submodel, averages.submodel.draws
    degree = choose_degree(averages.n_rows, submodel.model.design.width)
    shares = get_draw_weights(draws)
    if (
        degree is None
        or len(shares) < 10 * _VALIDATION_DRAW_COUNT
        or submodel.model.groupings
        or not submodel.mean_is_inverse_link
    ):
        return None
    with np.errstate(all="ignore"):
        values = _apply_contrast(averages.average_by_expansion(draws, degree), pairs)
        deviations = values - (values @ shares)[:, None]
        sds = np.sqrt(deviations**2 @ shares)[:, None]
        distances = np.nan_to_num(np.abs(deviations) / sds).max(axis=0)
    # Draws beyond 3.5 sds have too little probability to move a quantile.
    extreme_indices = np.argpartition(np.where(distances < 3.5, distances, 0), -_VALIDATION_DRAW_COUNT)[
        -_VALIDATION_DRAW_COUNT:
    ]
    validation_indices = np.append(extreme_indices, select_spaced_indices(len(shares), 2 * _VALIDATION_DRAW_COUNT))
    exact = _apply_contrast(averages.average_directly(select_draws(draws, validation_indices)), pairs)
    return values if (np.abs(exact - values[:, validation_indices]) <= _EXPANSION_TOLERANCE * sds).all() else None


def _require_continuity(averages: CellAverages) -> None:
    """Detect a discontinuity, at which the difference quotient grows as the step shrinks."""
    derivative = averages.derivative
    if derivative is None or not may_be_discontinuous(derivative.name, averages.submodel.model):
        return
    half_step = derivative._replace(fraction=derivative.fraction / 2)
    full_step_slopes = averages.average_linear_predictor().loadings.dense
    half_step_slopes = (
        CellAverages(averages.submodel, averages.cells, averages.reference, half_step)
        .average_linear_predictor()
        .loadings.dense
    )
    if (
        np.abs(half_step_slopes - full_step_slopes) * derivative.span
        > 1 + 0.1 * np.abs(full_step_slopes) * derivative.span
    ).any():
        name = derivative.name
        raise ModelError(
            f"The model jumps at some of these values of {name!r}, so it has no slope there. "
            f"Compare two values instead, as in contrast({name!r}, at={{{name!r}: [1, 2]}})."
        )
