"""The log density under Gaussian noise and one prior scale, in the coordinates that ``whitened`` describes.

Along each rotated axis, response = intercept_column · intercept + singular · effect + noise.
"""

from math import exp, log, sqrt
from typing import NamedTuple

import numpy as np

from mmlppl.arrays import LOG_2PI, Array
from mmlppl.backend.forms import DENSITY, JACOBIAN, Count, Indices, Matrix, Number, Vector
from mmlppl.backend.scales import compute_scale_terms

_NOISE, _SCALE, INTERCEPT, _FIRST_EFFECT = range(4)
"""Indices in the values, which begin with the two log scales."""


class Constants(NamedTuple):
    """A point holds the free scales' logs, each less its origin, any intercept, and then the rotated effects."""

    origin: Vector
    """The logs of the noise sd and of the prior's scale."""
    free: Indices
    kernels: Matrix
    is_in_noise_sds: Number
    has_intercept: Count
    intercept_sd: Number
    is_laplace: Count
    singular: Vector
    anchor: Vector
    """The centre of the Gaussian that stands in for the prior."""
    response: Vector
    """Less what the anchor explains."""
    intercept_column: Vector
    last_response: Number
    last_intercept: Number
    """These two are the row that the intercept alone can reach."""
    rotation: Matrix
    row_count: Number
    rss: Number
    log_constant: Number


class _Gaussian(NamedTuple):
    """The Gaussian approximation that whitens the effects, given the scales."""

    noise_var: float
    width_var: float
    precisions: Array
    """Of the responses, with their effects integrated out."""
    intercept_mean: float
    intercept_precision: float


def compute_density(
    point: Array, jacobian_weight: float, constants: Constants, _: object
) -> tuple[Array, Array, Array]:
    n_free, count = len(constants.free), len(constants.singular)
    terms, gradient, values = np.zeros(2), np.zeros(len(point)), np.zeros(_FIRST_EFFECT + count)
    standard, d_standard = point[len(point) - count :], gradient[len(point) - count :]
    values[_NOISE], values[_SCALE], effects = constants.origin[_NOISE], constants.origin[_SCALE], values[_FIRST_EFFECT:]
    for axis in range(n_free):
        values[constants.free[axis]] += point[axis]
    log_width = values[_SCALE] + constants.is_in_noise_sds * values[_NOISE]

    guide = _gaussian(values[_NOISE], log_width, constants)
    departure = point[n_free] / sqrt(guide.intercept_precision) if constants.has_intercept else 0.0
    intercept = values[INTERCEPT] = guide.intercept_mean + departure
    log_jacobian = (
        _unwhiten_effects(standard, intercept, guide, constants, effects) - log(guide.intercept_precision) / 2
    )

    d_effects = np.zeros(count)
    log_prior, d_log_width = _compute_log_prior(effects, log_width, constants.is_laplace, constants.rotation, d_effects)
    log_prior -= ((intercept / constants.intercept_sd) ** 2 + LOG_2PI) / 2 + log(constants.intercept_sd)
    log_likelihood, d_log_noise, d_intercept = _likelihood(effects, intercept, guide.noise_var, constants, d_effects)

    by_noise, by_width, by_intercept = _back_from_effects(
        standard, d_effects, intercept, guide, constants, jacobian_weight, d_standard
    )
    d_log_noise, d_log_width = d_log_noise + by_noise, d_log_width + by_width
    if constants.has_intercept:
        d_intercept += by_intercept - intercept / constants.intercept_sd**2
        gradient[n_free] = d_intercept / sqrt(guide.intercept_precision)
        by_noise, by_width = _back_from_intercept(d_intercept, departure, guide, constants, jacobian_weight)
        d_log_noise, d_log_width = d_log_noise + by_noise, d_log_width + by_width

    for axis in range(n_free):
        index = constants.free[axis]
        declared, jacobian, slope = compute_scale_terms(values[index], constants.kernels, index, 1.0)
        log_prior += declared + jacobian
        gradient[axis] = slope + (
            d_log_noise + constants.is_in_noise_sds * d_log_width if index == _NOISE else d_log_width
        )
    terms[DENSITY], terms[JACOBIAN] = (
        log_prior + log_likelihood + constants.log_constant,
        jacobian_weight * log_jacobian,
    )
    return terms, gradient, values


def _gaussian(log_noise_sd: float, log_width: float, constants: Constants) -> _Gaussian:
    noise_var, width_var = exp(2 * log_noise_sd), exp(2 * log_width) * (1 + constants.is_laplace)
    precisions, column = np.zeros(len(constants.singular)), constants.intercept_column
    intercept_precision = 1 / constants.intercept_sd**2 + constants.last_intercept**2 / noise_var
    pull = constants.last_intercept * constants.last_response / noise_var
    for axis in range(len(precisions)):
        precisions[axis] = 1 / (noise_var + width_var * constants.singular[axis] ** 2)
        intercept_precision += precisions[axis] * column[axis] ** 2
        pull += precisions[axis] * column[axis] * constants.response[axis]
    return _Gaussian(noise_var, width_var, precisions, pull / intercept_precision, intercept_precision)


def _unwhiten_effects(
    standard: Array, intercept: float, guide: _Gaussian, constants: Constants, effects: Array
) -> float:
    """Given the intercept. Returns the log Jacobian."""
    log_jacobian = 0.0
    for axis in range(len(effects)):
        gain = guide.width_var * guide.precisions[axis] * constants.singular[axis]
        gap = constants.response[axis] - intercept * constants.intercept_column[axis]
        sd = sqrt(guide.width_var * (guide.noise_var * guide.precisions[axis]))
        effects[axis] = constants.anchor[axis] + gain * gap + sd * standard[axis]
        log_jacobian += log(sd)
    return log_jacobian


def _compute_log_prior(
    effects: Array, log_width: float, is_laplace: int, rotation: Array, d_effects: Array
) -> tuple[float, float]:
    """The effects' log density, and its derivative in the log width. A Gaussian prior is blind to the rotation."""
    count, inverse_width, size = len(effects), exp(-log_width), 0.0
    if not is_laplace:
        for axis in range(count):
            size += (effects[axis] * inverse_width) ** 2
            d_effects[axis] = -effects[axis] * inverse_width**2
        return -size / 2 - count * (log_width + LOG_2PI / 2), size - count

    for row in range(count):  # one pass over the rotation serves both ways
        coefficient = 0.0
        for axis in range(count):
            coefficient += rotation[row, axis] * effects[axis]
        d_coefficient = -inverse_width if coefficient > 0 else inverse_width
        size -= coefficient * d_coefficient
        for axis in range(count):
            d_effects[axis] += d_coefficient * rotation[row, axis]
    return -size - count * (log_width + log(2.0)), size - count


def _likelihood(
    effects: Array, intercept: float, noise_var: float, constants: Constants, d_effects: Array
) -> tuple[float, float, float]:
    """Its logarithm, and the derivatives in the log noise sd and in the intercept."""
    residual = constants.last_response - intercept * constants.last_intercept
    squares, d_intercept = constants.rss + residual**2, residual * constants.last_intercept / noise_var
    for axis in range(len(effects)):
        fitted = intercept * constants.intercept_column[axis] + constants.singular[axis] * (
            effects[axis] - constants.anchor[axis]
        )
        residual = constants.response[axis] - fitted
        squares += residual**2
        d_effects[axis] += residual * constants.singular[axis] / noise_var
        d_intercept += residual * constants.intercept_column[axis] / noise_var
    misfit = squares / noise_var
    return -(constants.row_count * (LOG_2PI + log(noise_var)) + misfit) / 2, misfit - constants.row_count, d_intercept


def _back_from_effects(
    standard: Array,
    d_effects: Array,
    intercept: float,
    guide: _Gaussian,
    constants: Constants,
    jacobian_weight: float,
    d_standard: Array,
) -> tuple[float, float, float]:
    """What their placing adds to the derivatives in the log noise sd, the log width and the intercept."""
    d_log_noise, d_log_width, d_intercept = 0.0, 0.0, 0.0
    for axis in range(len(standard)):
        gain = guide.width_var * guide.precisions[axis] * constants.singular[axis]
        gap = constants.response[axis] - intercept * constants.intercept_column[axis]
        from_rows, from_prior = gain * constants.singular[axis], guide.noise_var * guide.precisions[axis]
        d_standard[axis] = d_effects[axis] * sqrt(guide.width_var * from_prior)
        d_log_sd, d_log_gain = d_standard[axis] * standard[axis] + jacobian_weight, d_effects[axis] * gain * gap
        d_log_width += (d_log_sd + 2 * d_log_gain) * from_prior
        d_log_noise += d_log_sd * from_rows - 2 * d_log_gain * from_prior
        d_intercept -= d_effects[axis] * gain * constants.intercept_column[axis]
    return d_log_noise, d_log_width, d_intercept


def _back_from_intercept(
    d_intercept: float, departure: float, guide: _Gaussian, constants: Constants, jacobian_weight: float
) -> tuple[float, float]:
    """What its placing adds to the derivatives in the log noise sd and the log width."""
    d_pull = d_intercept / guide.intercept_precision
    d_precision = -(d_intercept * departure + jacobian_weight) / (2 * guide.intercept_precision)
    gap = constants.last_response - guide.intercept_mean * constants.last_intercept
    d_log_noise = (
        -2 * constants.last_intercept * (d_precision * constants.last_intercept + d_pull * gap) / guide.noise_var
    )
    d_log_width = 0.0
    for axis in range(len(guide.precisions)):
        column, precision = constants.intercept_column[axis], guide.precisions[axis]
        gap = constants.response[axis] - guide.intercept_mean * column
        d_log_precision = precision * column * (d_precision * column + d_pull * gap)
        d_log_noise -= 2 * d_log_precision * precision * guide.noise_var
        d_log_width -= 2 * d_log_precision * precision * guide.width_var * constants.singular[axis] ** 2
    return d_log_noise, d_log_width
