"""Linear algebra inside a fast form. At these sizes a call to BLAS costs more, to compile and to run, than it saves."""

from math import sqrt

import numpy as np

from mmlppl.arrays import Array


def copy_into(target: Array, start: int, source: Array) -> None:
    for index in range(len(source)):
        target[start + index] = source[index]


def add_product(matrix: Array, vector: Array, total: Array) -> None:
    """total += matrix @ vector."""
    for row in range(matrix.shape[0]):
        row_sum = 0.0
        for column in range(matrix.shape[1]):
            row_sum += matrix[row, column] * vector[column]
        total[row] += row_sum


def add_transposed_product(matrix: Array, vector: Array, total: Array) -> None:
    """total += vector @ matrix."""
    for row in range(matrix.shape[0]):
        weight = vector[row]
        for column in range(matrix.shape[1]):
            total[column] += weight * matrix[row, column]


def compute_whitener(covariance: Array) -> Array:
    """Return the inverse of the lower Cholesky factor, or NaNs if ``covariance`` is not positive definite."""
    size = len(covariance)
    whitener, partial_row = np.zeros((size, size)), np.zeros(size)
    for row in range(size):
        pivot = covariance[row, row]
        for previous in range(row):
            entry = 0.0  # of the factor
            for column in range(previous + 1):
                entry += whitener[previous, column] * covariance[row, column]
            pivot -= entry**2
            for column in range(previous + 1):
                partial_row[column] -= entry * whitener[previous, column]
        partial_row[row], sd = 1.0, sqrt(pivot)
        for column in range(row + 1):
            whitener[row, column], partial_row[column] = partial_row[column] / sd, 0.0
    return whitener
