"""The F test of terms that the model omits, from the residuals alone."""

from typing import NamedTuple

import numpy as np

from mmlppl.arrays import Array
from mmlppl.inference.critique.diagnostic import compute_f_test_p_value
from mmlppl.inference.critique.residuals import Residuals

POLYNOMIAL_DEGREE = 4
MIN_TERM_SIZE = 0.1
"""The root mean square, in noise sds, above which an omitted term is reported."""


class TermTest(NamedTuple):
    effect_size: float
    """The root mean square of the term, in noise sds."""
    p_value: float


def evaluate_columns(residuals: Residuals, columns: Array) -> TermTest | None:
    """Test ``columns`` as additions to the linear predictor. Return ``None`` if the model already spans them."""
    basis = build_residual_basis(residuals, columns)
    if not basis.shape[1]:
        return None
    coefficients = residuals.raw @ basis
    remainder, leverage = residuals.raw - basis @ coefficients, np.einsum("ij,ij->i", basis, basis)
    return evaluate_projection(residuals, coefficients @ coefficients, basis.shape[1], remainder, leverage)


def build_residual_basis(residuals: Residuals, columns: Array) -> Array:
    """Return an orthonormal basis of the part of ``columns`` that the model does not explain."""
    weighted = columns * residuals.sqrt_weights[:, None]
    gram = weighted.T @ weighted
    norms = np.sqrt(np.diag(gram)) + 1e-150
    whitener = compute_whitener(gram / np.outer(norms, norms), 1e-10) / norms[:, None]
    if not whitener.size:
        return columns[:, :0]
    unexplained = residuals.hat.residualize(weighted @ whitener)
    return unexplained @ compute_whitener(unexplained.T @ unexplained, 1e-3)


def evaluate_projection(
    residuals: Residuals, explained_squares: float, term_df: float, remainder: Array, leverage: Array
) -> TermTest:
    """Test a projection of the residuals, which leaves ``remainder`` and has the diagonal ``leverage``.

    The noise variance is the larger of the pooled and the sandwich (HC2) estimates, so that an outlier or uneven
    noise is not reported as a term.
    """
    error_df = max(residuals.df - term_df, 1)
    pooled_variance = max(residuals.sum_of_squares - explained_squares, 1e-12) / error_df
    remainder_df = np.maximum(residuals.row_df - leverage * term_df / leverage.sum(), 0.1)
    sandwich_variance = np.average(remainder**2 / remainder_df, weights=leverage)
    error_squares = max(pooled_variance, sandwich_variance) * error_df
    p_value = compute_f_test_p_value(explained_squares / (explained_squares + error_squares), term_df, residuals.df)
    return TermTest(compute_term_size(residuals, explained_squares, term_df), p_value)


def compute_term_size(residuals: Residuals, explained_squares: float, term_df: float) -> float:
    """Return a term's root mean square in noise sds, less what ``term_df`` directions explain by chance."""
    variance = max(residuals.sum_of_squares - explained_squares, 1e-12) / max(residuals.df - term_df, 1)
    return float(np.sqrt(max(explained_squares / variance - term_df, 0) / len(residuals.raw)))


def compute_whitener(gram: Array, min_eigenvalue: float) -> Array:
    """Return the map from columns with this Gram matrix to orthonormal ones, without the near-null directions."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    is_retained = eigenvalues > min_eigenvalue
    return eigenvectors[:, is_retained] / np.sqrt(eigenvalues[is_retained])


def compute_powers(values: Array, degree: int) -> Array:
    """Return a column for each power from 1 to ``degree``."""
    powers = np.empty((degree, len(values)))
    powers[0] = values
    for index in range(1, degree):
        np.multiply(powers[index - 1], values, out=powers[index])
    return powers.T
