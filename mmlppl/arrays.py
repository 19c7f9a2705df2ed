"""Array types and the few array helpers that every layer uses."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Rows = slice | Array
Draws = dict[str, Array]
"""Values by variable name, draws first. A name that starts with ``_`` is private to its family."""

LOG_2PI = float(np.log(2 * np.pi))
BLOCK_CELLS = 400_000  # a few blocks of this size fit in the CPU cache


def iter_row_blocks(row_count: int, width: int, least: int = 1) -> Iterator[slice]:
    """Yield row slices of about ``BLOCK_CELLS`` cells at ``width`` columns, with a step of at least ``least``."""
    step = max(least, BLOCK_CELLS // max(width, 1))
    return (slice(start, min(start + step, row_count)) for start in range(0, row_count, step))


def select_spaced_indices(row_count: int, max_count: int) -> Array:
    """Return at most ``max_count`` evenly spaced row indices, from the first to the last."""
    return np.unique(np.linspace(0, row_count - 1, min(row_count, max_count)).astype(int))


def log_sum_exp(values: Array, axis: int = -1) -> Array:
    """SciPy's ``logsumexp`` takes five times as long on the small blocks used here."""
    maximum = np.max(values, axis=axis, keepdims=True)
    maximum[~np.isfinite(maximum)] = 0.0
    with np.errstate(divide="ignore"):
        return np.log(np.exp(values - maximum).sum(axis=axis)) + np.squeeze(maximum, axis)


def softplus(values: Array) -> Array:
    """log(1 + eˣ), three times as fast as NumPy's ``logaddexp``."""
    return np.maximum(values, 0) + np.log1p(np.exp(-np.abs(values)))


def sum_softplus(values: Array) -> Array:
    """Return the column sums of softplus. A product of 16 terms needs one logarithm, unless it overflows."""
    batched_count = len(values) // 16 * 16
    with np.errstate(over="ignore"):
        terms = np.exp(values[:batched_count])
        terms += 1
        total = np.log(terms.reshape(16, batched_count // 16, values.shape[1]).prod(axis=0)).sum(axis=0)
    if not np.isfinite(total).all():
        return softplus(values).sum(axis=0)
    return total + softplus(values[batched_count:]).sum(axis=0)


def normal_logpdf(residual: Array, variance: Array) -> Array:
    return -0.5 * (LOG_2PI + np.log(variance) + residual**2 / variance)


def multiply_matrices(left: Array, right: Array) -> Array:
    """Return ``left @ right``, as a sparse product if ``left`` is large and mostly zero, as indicators are."""
    if left.shape[1] >= 500 and min(len(left), right.shape[1]) >= 100 and np.count_nonzero(left) < left.size / 50:
        from scipy.sparse import csr_array

        return csr_array(left) @ np.ascontiguousarray(right)
    return left @ right


def compute_column_norms(matrix: Array) -> Array:
    """Return the Euclidean column norms, with 1 for a zero column so that they are safe divisors."""
    norms = np.linalg.norm(matrix, axis=0)
    return np.where(norms > 0, norms, 1.0)


def get_draw_weights(draws: Draws) -> Array:
    """Return each draw's probability, which is uniform unless the draws are quadrature nodes."""
    draw_count = len(next(iter(draws.values())))
    return draws.get("_share", np.full(draw_count, 1 / draw_count))


def select_draws(draws: Draws, indices: Rows) -> Draws:
    """Return the draws at ``indices``, without the ``_share`` weights."""
    return {name: values[indices] for name, values in draws.items() if name != "_share"}


def compute_weighted_quantiles(values: Array, weights: Array, probabilities: Array) -> Array:
    order = np.argsort(values)
    return np.interp(probabilities, np.cumsum(weights[order]) - weights[order] / 2, values[order])


def compute_weighted_row_quantiles(values: Array, weights: Array, probabilities: Array) -> Array:
    """Return each row's quantiles, one column per probability. ``weights`` has one entry per column of ``values``."""
    if not np.ptp(weights):
        return np.quantile(values, probabilities, axis=1).T
    quantiles = [compute_weighted_quantiles(row, weights, probabilities) for row in values]
    return np.reshape(quantiles, (len(values), len(probabilities)))
