"""PPCA's fast form. The rows enter only through their scatter matrix, so the cost does not grow with them.

The prior and the likelihood are invariant to a rotation of the latent space. So the loadings, written in the
scatter matrix's eigenbasis, are taken as lower triangular with a positive diagonal, and the volume of the
rotations is in the Jacobian. There the posterior is close to independent in each entry.
"""

from math import exp, log
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.special import gammaln

from mmlppl.arrays import LOG_2PI, Array
from mmlppl.backend.algebra import add_product, add_transposed_product, compute_whitener
from mmlppl.backend.forms import DENSITY, JACOBIAN, Count, Loops, Matrix, Number, Vector
from mmlppl.backend.scales import build_kernel_table, compute_scale_terms
from mmlppl.families.joint import get_mean_and_cholesky

if TYPE_CHECKING:
    from mmlppl.families.ppca.problem import PPCAProblem


class Constants(NamedTuple):
    """In the scatter matrix's eigenbasis.

    A point holds the mean's shift, the loadings' log diagonal, the entries below it, and any unknown log noise sd.
    """

    n_dim: Count
    k: Count
    n_rows: Number
    eigenvalues: Vector
    mean_units: Vector
    loading_units: Vector
    loading_sd: Number
    prior_offset: Vector
    """The sample mean minus the prior mean."""
    prior_whitener: Matrix
    noise_origin: Number
    noise_is_free: Count
    noise_kernel: Matrix
    density_offset: Number
    jacobian_offset: Number


class Parameters(NamedTuple):
    """Draws, in the eigenbasis."""

    log_noise_sd: Array
    shift: Array
    """The mean minus the sample mean."""
    loadings: Array

    @classmethod
    def from_values(cls, values: Array, n_columns: int) -> Parameters:
        """Unpack the rows of ``values`` that the compiled density returns."""
        log_noise_sd, shift, loadings = np.split(values, [1, 1 + n_columns], axis=1)
        return cls(log_noise_sd.ravel(), shift, loadings.reshape(len(values), -1, n_columns).mT)


def build_constants(problem: PPCAProblem) -> Constants:
    model, (n_rows, n_columns), k = problem.model, problem.values.shape, problem.model.k
    prior_mean, prior_cholesky = get_mean_and_cholesky(model.mean, n_columns)
    mean_units, loading_units = np.sqrt(problem.variances / n_rows), np.sqrt(problem.variances)

    rows, _ = np.tril_indices(n_columns, -1, k)
    n_dim = n_columns + k + len(rows) + (not problem.known_noise)

    sphere_dimensions = k - np.arange(k)  # each diagonal entry is a radius in this many dimensions
    log_spheres = np.log(2) + sphere_dimensions / 2 * np.log(np.pi) - gammaln(sphere_dimensions / 2)
    log_prior_scale = np.log(np.diag(prior_cholesky)).sum() + n_columns * k * np.log(model.loadings.sd)
    return Constants(
        n_dim=n_dim,
        k=k,
        n_rows=n_rows,
        eigenvalues=problem.eigenvalues,
        mean_units=mean_units,
        loading_units=loading_units,
        loading_sd=model.loadings.sd,
        prior_offset=(problem.centre - prior_mean) @ problem.axes,
        prior_whitener=np.linalg.solve(prior_cholesky, problem.axes),
        noise_origin=np.log(problem.noise_var) / 2,
        noise_is_free=not problem.known_noise,
        noise_kernel=build_kernel_table([model.noise]),
        density_offset=-log_prior_scale - (1 + k + n_rows) * n_columns * LOG_2PI / 2,
        jacobian_offset=log_spheres.sum() + np.log(mean_units).sum() + np.log(loading_units[rows]).sum(),
    )


def compute_initial_point(problem: PPCAProblem, n_dim: int) -> Array:
    """Return the maximum likelihood point, with each axis's explained variance fraction at least 0.05."""
    n_columns, k = len(problem.centre), problem.model.k
    explained = np.maximum(1 - problem.noise_var / problem.variances[:k], 0.05)
    return np.pad(np.log(explained) / 2, (n_columns, n_dim - n_columns - k))


def compute_log_density(
    point: Array, jacobian_weight: float, constants: Constants, _: object
) -> tuple[Array, Array, Array]:
    """The loadings are held as Wᵀ, and ``d_x`` is the log density's derivative in x."""
    n_columns, k = len(constants.eigenvalues), constants.k
    terms, gradient, values = np.zeros(2), np.zeros(len(point)), np.zeros(1 + n_columns + k * n_columns)
    log_noise_sd = values[0] = constants.noise_origin + constants.noise_is_free * point[-1]
    shift, loadings = values[1 : 1 + n_columns], values[1 + n_columns :].reshape(k, n_columns)
    log_volume = _unpack_point(point, constants, shift, loadings)

    d_shift, d_loadings = np.zeros(n_columns), np.zeros((k, n_columns))
    log_likelihood, d_log_noise = _compute_log_likelihood(log_noise_sd, shift, loadings, constants, d_shift, d_loadings)
    log_prior = _compute_log_prior(shift, loadings, constants, d_shift, d_loadings)
    noise_prior, noise_jacobian, d_prior = compute_scale_terms(log_noise_sd, constants.noise_kernel, 0, jacobian_weight)

    _backpropagate(loadings, d_shift, d_loadings, constants, jacobian_weight, gradient)
    if constants.noise_is_free:
        gradient[-1] = d_log_noise + d_prior
    terms[DENSITY] = log_prior + noise_prior + log_likelihood + constants.density_offset
    terms[JACOBIAN] = jacobian_weight * (log_volume + noise_jacobian + constants.jacobian_offset)
    return terms, gradient, values


LOOPS = Loops(compute_log_density, Constants)


def _unpack_point(point: Array, constants: Constants, shift: Array, loadings: Array) -> float:
    """Fill ``shift`` and ``loadings`` from ``point``. Return the log volume of the loadings' rotation orbit."""
    (k, n_columns), log_volume = loadings.shape, 0.0
    index = n_columns + k
    for axis in range(n_columns):
        shift[axis] = constants.mean_units[axis] * point[axis]
        for factor in range(min(axis, k)):
            loadings[factor, axis] = constants.loading_units[axis] * point[index]
            index += 1
    for factor in range(k):
        log_diagonal = log(constants.loading_units[factor]) + point[n_columns + factor]
        loadings[factor, factor] = exp(log_diagonal)
        log_volume += (k - factor) * log_diagonal
    return log_volume


def _backpropagate(
    loadings: Array, d_shift: Array, d_loadings: Array, constants: Constants, jacobian_weight: float, gradient: Array
) -> None:
    k, n_columns = loadings.shape
    index = n_columns + k
    for axis in range(n_columns):
        gradient[axis] = constants.mean_units[axis] * d_shift[axis]
        for factor in range(min(axis, k)):
            gradient[index] = constants.loading_units[axis] * d_loadings[factor, axis]
            index += 1
    for factor in range(k):
        d_log_diagonal = loadings[factor, factor] * d_loadings[factor, factor]
        gradient[n_columns + factor] = d_log_diagonal + jacobian_weight * (k - factor)


def _compute_log_prior(shift: Array, loadings: Array, constants: Constants, d_shift: Array, d_loadings: Array) -> float:
    (k, n_columns), squares = loadings.shape, 0.0
    residual, whitened = np.zeros(n_columns), np.zeros(n_columns)
    for axis in range(n_columns):
        residual[axis] = -shift[axis] - constants.prior_offset[axis]
    add_product(constants.prior_whitener, residual, whitened)
    add_transposed_product(constants.prior_whitener, whitened, d_shift)
    for axis in range(n_columns):
        squares += whitened[axis] ** 2
        for factor in range(k):
            squares += (loadings[factor, axis] / constants.loading_sd) ** 2
            d_loadings[factor, axis] -= loadings[factor, axis] / constants.loading_sd**2
    return -squares / 2


def _compute_log_likelihood(
    log_noise_sd: float, shift: Array, loadings: Array, constants: Constants, d_shift: Array, d_loadings: Array
) -> tuple[float, float]:
    """-N (log|C| + tr C⁻¹S) / 2 and its derivative in the log noise sd, where S is the scatter about the mean.

    By Woodbury's identity C⁻¹ = (I − VᵀV) / σ², where V is Wᵀ whitened by the smaller WᵀW + σ²I.
    """
    (k, n_columns), noise_var = loadings.shape, exp(2 * log_noise_sd)
    inner, whitened, log_det = np.zeros((k, k)), np.zeros((k, n_columns)), 2 * (n_columns - k) * log_noise_sd
    for factor in range(k):
        add_product(loadings, loadings[factor], inner[factor])
        inner[factor, factor] += noise_var
    whitener = compute_whitener(inner)
    for factor in range(k):
        add_transposed_product(loadings, whitener[factor], whitened[factor])
        log_det -= 2 * log(whitener[factor, factor])

    trace, solved_shift = 0.0, _solve_covariance(shift, whitened, noise_var)
    for axis in range(n_columns):
        diagonal_entry = 1.0
        for factor in range(k):
            diagonal_entry -= whitened[factor, axis] ** 2
        trace += diagonal_entry * constants.eigenvalues[axis] / noise_var + shift[axis] * solved_shift[axis]
        d_shift[axis] = -constants.n_rows * solved_shift[axis]

    # The derivative in W is N (C⁻¹S − I) C⁻¹W. Scaling W and σ jointly gives N (tr C⁻¹S − n_columns).
    # The derivative in log σ is the latter minus the contribution of W.
    d_log_noise = constants.n_rows * (trace - n_columns)
    for factor in range(k):
        solved, scattered, shift_projection = np.zeros(n_columns), np.zeros(n_columns), 0.0
        for row in range(factor, k):
            for axis in range(n_columns):
                solved[axis] += whitener[row, factor] * whitened[row, axis]
        for axis in range(n_columns):
            scattered[axis] = constants.eigenvalues[axis] * solved[axis]
            shift_projection += shift[axis] * solved[axis]
        solved_scatter = _solve_covariance(scattered, whitened, noise_var)
        for axis in range(n_columns):
            d_loadings[factor, axis] = constants.n_rows * (
                solved_scatter[axis] + shift_projection * solved_shift[axis] - solved[axis]
            )
            d_log_noise -= loadings[factor, axis] * d_loadings[factor, axis]
    return -constants.n_rows * (log_det + trace) / 2, d_log_noise


def _solve_covariance(vector: Array, whitened: Array, noise_var: float) -> Array:
    """Return C⁻¹ ``vector``."""
    projection, solution = np.zeros(len(whitened)), np.zeros(len(vector))
    add_product(whitened, vector, projection)
    add_transposed_product(whitened, projection, solution)
    for axis in range(len(vector)):
        solution[axis] = (vector[axis] - solution[axis]) / noise_var
    return solution
