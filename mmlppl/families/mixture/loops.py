"""A mixture's log density and its gradient, as loops for numba.

Every component's log density is linear in a row's statistics: 1, its values and their products. So one pass over
the rows gives the likelihood and each component's weighted sum of those statistics, which give the gradient.
A point is laid out as ``layout`` describes.
"""

from math import exp, log, sqrt
from typing import NamedTuple

import numpy as np

from mmlppl.arrays import Array
from mmlppl.backend.forms import DENSITY, JACOBIAN, Count, Matrix, Number, Vector
from mmlppl.backend.scales import compute_scale_terms
from mmlppl.families.mixture.structure import LKJ_ETA

STATISTICS_PER_PASS = 3  # fewer would not amortise the overhead of a loop over the rows
_MIN_EXPONENT = -40.0  # 1 + exp(x) rounds to 1 below this


class Constants(NamedTuple):
    """Vectors have an entry for each column. Means and variances are in the columns' standard units."""

    n_sets: Count
    """The number of distinct covariance matrices."""
    n_scales: Count
    """The number of free sds per covariance matrix."""
    is_correlated: Count
    n_statistics: Count
    contrasts: Matrix
    concentration: Number
    prior_mean: Vector
    prior_precision: Matrix
    log_units: Vector
    log_sd_origin: Vector
    sd_kernels: Matrix
    variance_floor: Vector
    density_offset: Number
    jacobian_offset: Number
    discount: Number
    """The fraction to subtract of the log likelihood of the rows in ``matrices[1]``."""


class _Accumulators(NamedTuple):
    """The log density terms and the gradient, which each step updates in place."""

    terms: Array
    gradient: Array
    jacobian_weight: float


def compute_log_density(
    point: Array, jacobian_weight: float, constants: Constants, matrices: tuple[Array, ...]
) -> tuple[Array, Array, Array]:
    k, n_columns = len(constants.contrasts), len(constants.prior_mean)
    accumulators = _Accumulators(np.zeros(2), np.zeros(len(point)), jacobian_weight)
    means = point[k - 1 : k - 1 + k * n_columns].reshape(k, n_columns)
    log_weights, sds = _compute_log_weights(point, constants), _compute_sds(point, constants, accumulators)

    coefficients = np.zeros((k, constants.n_statistics))
    factors = np.zeros((constants.n_sets * n_columns * constants.is_correlated, n_columns))
    if constants.is_correlated:
        _fill_cholesky_factors(point, sds, constants, factors, accumulators)
        _fill_full_coefficients(means, factors, constants, coefficients)
    else:
        _fill_diagonal_coefficients(means, sds, constants, coefficients)
    for component in range(k):
        coefficients[component, 0] += log_weights[component]

    sums = np.zeros((k, constants.n_statistics))
    accumulators.terms[DENSITY] += _sum_over_rows(coefficients, matrices[0], 1.0, sums)
    if constants.discount:
        accumulators.terms[DENSITY] += _sum_over_rows(coefficients, matrices[1], -constants.discount, sums)
    _add_weight_terms(log_weights, sums, constants, accumulators)
    _add_means_prior(means, constants, accumulators)
    if constants.is_correlated:
        _add_cholesky_gradient(
            factors,
            _compute_covariance_gradient(means, coefficients, sums, constants, accumulators),
            constants,
            accumulators,
        )
    else:
        _add_diagonal_gradient(means, sds, sums, constants, accumulators)

    accumulators.terms[DENSITY] += constants.density_offset
    accumulators.terms[JACOBIAN] = (accumulators.terms[JACOBIAN] + constants.jacobian_offset) * jacobian_weight
    return accumulators.terms, accumulators.gradient, point


def _sum_over_rows(coefficients: Array, statistics: Array, power: float, sums: Array) -> float:
    """Return ``power`` times the log likelihood, and add the membership-weighted statistics to ``sums``.

    Each innermost loop iterates over a block of rows, so that it is vectorised.
    """
    (k, n_statistics), block_length = coefficients.shape, statistics.shape[1]
    log_likelihood, terms = 0.0, np.zeros((k, block_length))
    row_maxima, row_sums = np.zeros(block_length), np.zeros(block_length)
    for start in range(0, len(statistics), n_statistics):
        block = statistics[start : start + n_statistics]
        _fill_log_terms(coefficients, block, terms, row_maxima)
        for row in range(block_length):
            row_sums[row] = 0.0
        for component in range(k):
            for row in range(block_length):
                terms[component, row] = _exp_nonpositive(terms[component, row] - row_maxima[row])
                row_sums[row] += terms[component, row]

        # row_sums lie in [1, k], so their product cannot overflow and each block needs one logarithm.
        product, maxima_sum = 1.0, 0.0
        for row in range(block_length):
            product *= row_sums[row] if block[0, row] else 1.0
            maxima_sum += row_maxima[row]
        log_likelihood += log(product) + maxima_sum

        for row in range(block_length):
            row_sums[row] = power / row_sums[row]
        for component in range(k):
            for row in range(block_length):
                terms[component, row] *= row_sums[row]
        _add_weighted_sums(terms, block, sums)
    return power * log_likelihood


def _fill_log_terms(coefficients: Array, block: Array, log_terms: Array, row_maxima: Array) -> None:
    """Fill ``log_terms`` with log(weight × density) by component and row, and ``row_maxima`` with their maxima."""
    for component in range(len(log_terms)):
        component_coefficients = coefficients[component]
        for row in range(len(row_maxima)):
            log_terms[component, row] = 0.0
        for first in range(0, len(block), STATISTICS_PER_PASS):
            a, b, c = (
                component_coefficients[first],
                component_coefficients[first + 1],
                component_coefficients[first + 2],
            )
            for row in range(len(row_maxima)):
                log_terms[component, row] += (
                    a * block[first, row] + b * block[first + 1, row] + c * block[first + 2, row]
                )
        for row in range(len(row_maxima)):
            row_maxima[row] = (
                max(row_maxima[row], log_terms[component, row]) if component else log_terms[component, row]
            )


def _add_weighted_sums(memberships: Array, block: Array, sums: Array) -> None:
    for component in range(len(sums)):
        for first in range(0, len(block), STATISTICS_PER_PASS):
            a = b = c = 0.0
            for row in range(block.shape[1]):
                a += memberships[component, row] * block[first, row]
                b += memberships[component, row] * block[first + 1, row]
                c += memberships[component, row] * block[first + 2, row]
            sums[component, first] += a
            sums[component, first + 1] += b
            sums[component, first + 2] += c


def _exp_nonpositive(x: float) -> float:
    """exp(x / 256)²⁵⁶ by Taylor's series, within 1e-13. Unlike ``math.exp``, it is vectorised."""
    y = x / 256
    square = y * y
    # The terms are grouped for instruction-level parallelism.
    low = (1 + y) + square * (1 / 2 + y * (1 / 6))
    middle = (1 / 24 + y * (1 / 120)) + square * (1 / 720 + y * (1 / 5040))
    high = 1 / 40320 + y * (1 / 362880)
    result = low + square * square * (middle + square * square * high)
    for _ in range(8):
        result *= result
    return 0.0 if x < _MIN_EXPONENT else result


def _compute_log_weights(point: Array, constants: Constants) -> Array:
    k = len(constants.contrasts)
    log_weights, maximum, total = np.zeros(k), 0.0, 0.0
    for component in range(k):
        for index in range(k - 1):
            log_weights[component] += constants.contrasts[component, index] * point[index]
        maximum = max(maximum, log_weights[component])
    for component in range(k):
        total += exp(log_weights[component] - maximum)
    for component in range(k):
        log_weights[component] -= maximum + log(total)
    return log_weights


def _add_weight_terms(log_weights: Array, sums: Array, constants: Constants, accumulators: _Accumulators) -> None:
    """Add the weights' Dirichlet prior, Jacobian and gradient."""
    k, prior_count = len(log_weights), constants.concentration - 1 + accumulators.jacobian_weight
    total_count = 0.0
    for component in range(k):
        accumulators.terms[DENSITY] += (constants.concentration - 1) * log_weights[component]
        accumulators.terms[JACOBIAN] += log_weights[component]
        total_count += sums[component, 0] + prior_count
    for component in range(k):
        d_log_weight = sums[component, 0] + prior_count - total_count * exp(log_weights[component])
        for index in range(k - 1):
            accumulators.gradient[index] += constants.contrasts[component, index] * d_log_weight


def _add_means_prior(means: Array, constants: Constants, accumulators: _Accumulators) -> None:
    k, n_columns = means.shape
    for component in range(k):
        for i in range(n_columns):
            weighted_residual = 0.0
            for j in range(n_columns):
                weighted_residual += constants.prior_precision[i, j] * (means[component, j] - constants.prior_mean[j])
            accumulators.terms[DENSITY] -= weighted_residual * (means[component, i] - constants.prior_mean[i]) / 2
            accumulators.gradient[k - 1 + component * n_columns + i] -= weighted_residual


def _get_sd_index(covariance_index: int, column: int, constants: Constants) -> int:
    """Return the index in a point of one covariance's log sd for ``column``. The correlations follow the sds."""
    k, n_columns = len(constants.contrasts), len(constants.prior_mean)
    return k - 1 + k * n_columns + covariance_index * constants.n_scales + column % max(constants.n_scales, 1)


def _compute_sds(point: Array, constants: Constants, accumulators: _Accumulators) -> Array:
    """Return the sds, with shape (covariance, column), and add their prior terms."""
    sds = np.zeros((constants.n_sets, len(constants.prior_mean)))
    for covariance_index in range(constants.n_sets):
        for column in range(sds.shape[1]):
            index = _get_sd_index(covariance_index, column, constants)
            log_sd = constants.log_sd_origin[column] + (point[index] if constants.n_scales else 0.0)
            sds[covariance_index, column] = exp(log_sd - constants.log_units[column])
            if column < constants.n_scales:
                prior, jacobian, slope = compute_scale_terms(
                    log_sd, constants.sd_kernels, column, accumulators.jacobian_weight
                )
                accumulators.terms[DENSITY] += prior
                accumulators.terms[JACOBIAN] += jacobian
                accumulators.gradient[index] += slope
    return sds


def _fill_diagonal_coefficients(means: Array, sds: Array, constants: Constants, coefficients: Array) -> None:
    k, n_columns = means.shape
    for component in range(k):
        for column in range(n_columns):
            mean, sd = means[component, column], sds[component % constants.n_sets, column]
            precision = 1 / (sd * sd + constants.variance_floor[column])
            coefficients[component, 0] += (log(precision) - precision * mean * mean) / 2
            coefficients[component, 1 + column] = precision * mean
            coefficients[component, 1 + n_columns + column] = precision


def _add_diagonal_gradient(
    means: Array, sds: Array, sums: Array, constants: Constants, accumulators: _Accumulators
) -> None:
    k, n_columns = means.shape
    for component in range(k):
        count, covariance_index = sums[component, 0], component % constants.n_sets
        for column in range(n_columns):
            mean, sd, total = means[component, column], sds[covariance_index, column], sums[component, 1 + column]
            precision = 1 / (sd * sd + constants.variance_floor[column])
            accumulators.gradient[k - 1 + component * n_columns + column] += precision * (total - count * mean)
            if constants.n_scales:
                scatter = -2 * sums[component, 1 + n_columns + column] - 2 * total * mean + count * mean * mean
                accumulators.gradient[_get_sd_index(covariance_index, column, constants)] += (
                    (precision * scatter - count) * precision * sd * sd
                )


def _get_correlation_offset(constants: Constants) -> int:
    k, n_columns = len(constants.contrasts), len(constants.prior_mean)
    return k - 1 + k * n_columns + constants.n_sets * constants.n_scales


def _fill_cholesky_factors(
    point: Array, sds: Array, constants: Constants, factors: Array, accumulators: _Accumulators
) -> None:
    """Fill ``factors`` with the stacked Cholesky factors, without the floor. Add the LKJ prior and its Jacobian.

    Each row is proportional to (sinh of its correlation parameters, 1), and its norm is the column's sd.
    """
    n_columns, index = sds.shape[1], _get_correlation_offset(constants)
    for covariance_index in range(constants.n_sets):
        for i in range(n_columns):
            row, squared_length, cosh_product = covariance_index * n_columns + i, 1.0, 1.0
            factors[row, i] = 1.0
            for j in range(i):
                exponential = exp(point[index])  # one call serves for both sinh and cosh
                factors[row, j] = (exponential - 1 / exponential) / 2
                squared_length += factors[row, j] * factors[row, j]
                cosh_product *= (exponential + 1 / exponential) / 2
                index += 1
            row_scale, log_squared_length = sds[covariance_index, i] / sqrt(squared_length), log(squared_length)
            for j in range(i + 1):
                factors[row, j] *= row_scale
            accumulators.terms[DENSITY] -= (LKJ_ETA - 1) * log_squared_length
            accumulators.terms[JACOBIAN] += log(cosh_product) - (n_columns + 1) / 2 * log_squared_length


def _add_cholesky_gradient(
    factors: Array, d_covariance: Array, constants: Constants, accumulators: _Accumulators
) -> None:
    """Backpropagate ``d_covariance`` through ``_fill_cholesky_factors``."""
    n_columns, index = factors.shape[1], _get_correlation_offset(constants)
    lkj_power = 2 * (LKJ_ETA - 1) + accumulators.jacobian_weight * (n_columns + 1)
    d_factor = np.zeros(n_columns)
    for row in range(len(factors)):
        covariance_index, i = divmod(row, n_columns)
        d_log_sd, variance = 0.0, 0.0
        for j in range(i + 1):
            d_factor[j] = 0.0
            for other in range(j, n_columns):
                d_factor[j] += 2 * d_covariance[row, other] * factors[covariance_index * n_columns + other, j]
            d_log_sd += d_factor[j] * factors[row, j]
            variance += factors[row, j] * factors[row, j]
        if constants.n_scales:
            accumulators.gradient[_get_sd_index(covariance_index, i, constants)] += d_log_sd
        for j in range(i):
            d_sinh = factors[row, i] * (d_factor[j] - (d_log_sd + lkj_power) * factors[row, j] / variance)
            sinh = factors[row, j] / factors[row, i]
            cosh = sqrt(1 + sinh * sinh)
            accumulators.gradient[index] += d_sinh * cosh + accumulators.jacobian_weight * sinh / cosh
            index += 1


def _get_product_index(i: int, j: int, n_columns: int) -> int:
    """Return the index of the product of columns ``i`` and ``j``, whose coefficient is that precision entry."""
    later = max(i, j)
    return 1 + n_columns + later * (later + 1) // 2 + min(i, j)


def _fill_full_coefficients(means: Array, factors: Array, constants: Constants, coefficients: Array) -> None:
    k, n_columns = means.shape
    factor, inverse, log_det = np.zeros((n_columns, n_columns)), np.zeros((n_columns, n_columns)), 0.0
    for component in range(k):
        if component < constants.n_sets:
            root = factors[component * n_columns : (component + 1) * n_columns]
            log_det = _fill_inverse_factor(root, constants.variance_floor, factor, inverse)
        coefficients[component, 0] = -log_det / 2
        for i in range(n_columns):
            for j in range(n_columns):
                precision = 0.0
                for other in range(max(i, j), n_columns):
                    precision += inverse[other, i] * inverse[other, j]
                coefficients[component, _get_product_index(i, j, n_columns)] = precision
                coefficients[component, 1 + i] += precision * means[component, j]
            coefficients[component, 0] -= coefficients[component, 1 + i] * means[component, i] / 2


def _fill_inverse_factor(root: Array, floor: Array, factor: Array, inverse: Array) -> float:
    """The Cholesky factor of root rootᵀ + diag(floor), and that factor's inverse. Returns the log determinant."""
    log_det = 0.0
    for i in range(len(root)):
        for j in range(i + 1):
            remainder = floor[i] if i == j else 0.0
            remainder += root[i, j] * root[j, j]
            for other in range(j):
                remainder += root[i, other] * root[j, other] - factor[i, other] * factor[j, other]
            factor[i, j] = sqrt(remainder) if i == j else remainder / factor[j, j]
        log_det += 2 * log(factor[i, i])
        inverse[i, i] = 1 / factor[i, i]
        for j in range(i):
            total = 0.0
            for other in range(j, i):
                total += factor[i, other] * inverse[other, j]
            inverse[i, j] = -total * inverse[i, i]
    return log_det


def _compute_covariance_gradient(
    means: Array, coefficients: Array, sums: Array, constants: Constants, accumulators: _Accumulators
) -> Array:
    """(Λ S Λ − N Λ) / 2 for a component of N rows with scatter S and precision Λ. Adds the means' gradient."""
    k, n_columns = means.shape
    d_covariance = np.zeros((constants.n_sets * n_columns, n_columns))
    precision, scatter, row_product = (
        np.zeros((n_columns, n_columns)),
        np.zeros((n_columns, n_columns)),
        np.zeros(n_columns),
    )
    for component in range(k):
        count, first_row = sums[component, 0], component % constants.n_sets * n_columns
        for i in range(n_columns):
            for j in range(n_columns):
                index, residual_sum = (
                    _get_product_index(i, j, n_columns),
                    sums[component, 1 + j] - count * means[component, j],
                )
                products = -sums[component, index] * (2 if i == j else 1)
                precision[i, j] = coefficients[component, index]
                scatter[i, j] = (
                    products - sums[component, 1 + i] * means[component, j] - means[component, i] * residual_sum
                )
                accumulators.gradient[k - 1 + component * n_columns + i] += precision[i, j] * residual_sum
        for i in range(n_columns):
            for j in range(n_columns):
                row_product[j] = _dot_row(precision, i, scatter[j])
            for j in range(n_columns):
                d_covariance[first_row + i, j] += (_dot_row(precision, j, row_product) - count * precision[i, j]) / 2
    return d_covariance


def _dot_row(matrix: Array, row: int, vector: Array) -> float:
    total = 0.0
    for column in range(len(vector)):
        total += matrix[row, column] * vector[column]
    return total
