"""Reduce any number of rows to the small triangular factor of their QR decomposition."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack, qr

from mmlppl.arrays import BLOCK_CELLS, Array, Rows, compute_column_norms
from mmlppl.parallel import limit_blas_threads

RANK_TOLERANCE = 1e-12


@dataclass(frozen=True)
class Factor:
    """R from the QR decomposition of [design, responses]. It has their inner products, in few rows."""

    triangle: Array
    row_count: int

    @classmethod
    def from_blocks(cls, fill: Callable[[slice, Array], None], row_count: int, width: int) -> Factor:
        """``fill(rows, out)`` writes one block of rows."""
        start = min(row_count, max(1000, 3 * width))
        fill(slice(0, start), block := np.empty((start, width), order="F"))
        triangle = _factorise(block)
        while start < row_count:
            # Blocks grow with the rows so far, which keeps the Cholesky update well conditioned.
            rows = slice(start, min(row_count, start + min(8 * start, max(BLOCK_CELLS // width, 8 * width))))
            if len(block) != rows.stop - start:
                block = np.empty((rows.stop - start, width), order="F")
            with limit_blas_threads() if width < 200 else nullcontext():  # threads slow a narrow block down
                fill(rows, block)
                if (updated := _update_by_cholesky(triangle, block)) is None:
                    fill(rows, block)
                    updated = _factorise(np.vstack([triangle, _factorise(block)]))
            triangle, start = updated, rows.stop
        return cls(triangle, row_count)

    @classmethod
    def from_matrix(cls, matrix: Array) -> Factor:
        return cls.from_blocks(lambda rows, out: np.copyto(out, matrix[rows]), *matrix.shape)

    def roll_columns(self, count: int) -> Factor:
        """Move the last ``count`` columns to the front."""
        rolled = np.asfortranarray(np.roll(self.triangle, count, axis=1))
        return Factor(_factorise(rolled), self.row_count) if count else self

    def merge(self, other: Factor) -> Factor:
        stacked = np.asfortranarray(np.vstack([self.triangle, other.triangle]))
        return Factor(_factorise(stacked), self.row_count + other.row_count)

    def remove_row(self, row: Array) -> Factor | None:
        """Return None if the row's leverage is so near 1 that the downdate would lose too many digits."""
        norms = compute_column_norms(self.triangle)
        coordinates = np.linalg.lstsq((self.triangle / norms).T, row / norms, rcond=RANK_TOLERANCE)[0]
        if (freedom := 1 - coordinates @ coordinates) < 1e-5:
            return None
        others = self.triangle - np.outer(coordinates / (1 + np.sqrt(freedom)), coordinates @ self.triangle)
        return Factor(_factorise(np.asfortranarray(others)), self.row_count - 1)


def _update_by_cholesky(triangle: Array, block: Array) -> Array | None:
    """Preconditioned Cholesky QR, which overwrites ``block``. Return None unless it is as accurate as Householder's.

    Solving by ``triangle`` makes a block of similar rows nearly orthonormal, so its inner products lose nothing.
    """
    if not np.diag(triangle).all():
        return None
    if _is_well_conditioned(triangle):
        inverse = lapack.dtrtri(triangle)[0]  # the solve can follow the products, where it costs nothing
        with np.errstate(over="ignore", invalid="ignore"):
            products = inverse.T @ (block.T @ block) @ inverse
    else:
        products = blas.dsyrk(1.0, blas.dtrsm(1.0, triangle, block, side=1, overwrite_b=True), trans=1)
    if not products.trace() < 30 * len(triangle):
        return None
    return blas.dtrmm(1.0, lapack.dpotrf(products + np.eye(len(triangle)))[0], triangle)


def _is_well_conditioned(triangle: Array) -> bool:
    """Whether inner products of such columns lose at most two digits. Above 64 columns the test is too slow."""
    if len(triangle) > 64 or np.abs(np.diag(triangle)).min() < 1e-100 or not np.abs(triangle).max() < 1e100:
        return False
    return bool(np.linalg.cond(triangle / compute_column_norms(triangle)) < 10)


def _factorise(block: Array) -> Array:
    size = min(block.shape)
    if size <= 32:
        packed = lapack.dgeqrf(block, overwrite_a=True)[0]
    else:
        packed = lapack.dgeqrt(32 if size < 1000 else 128, block, overwrite_a=True)[0]
    return packed[:size] * (np.arange(size)[:, None] <= np.arange(block.shape[1]))


class RowCoordinates(NamedTuple):
    """Training rows in an orthonormal basis of the design's column space."""

    coordinates: Array
    freedom: Array
    residuals: Array
    """These two are of least squares: one minus the leverage, and the residual."""

    def take(self, rows: Rows) -> RowCoordinates:
        return RowCoordinates(*(values[rows] for values in self))


@dataclass(frozen=True)
class Projection:
    """A design and a response in orthonormal coordinates for the design's column space."""

    design: Array
    response: Array
    basis: Array
    """The rows of the full design, times this, are their coordinates."""
    rss: float
    row_count: int

    @classmethod
    def from_factor(cls, factor: Factor, width: int, output: int = 0) -> Projection:
        design, response = factor.triangle[:, :width], factor.triangle[:, width + output]
        norms = compute_column_norms(design)
        order, rank, equilibrated = np.arange(width), width, design / norms
        # Pivot only when needed: the columns' own order keeps raw polynomials accurate.
        if len(design) < width or lapack.dtrcon(equilibrated[:width])[0] < 100 * RANK_TOLERANCE:
            rotation, equilibrated, order = qr(equilibrated, pivoting=True)
            response = rotation.T @ response
            rank = int((np.abs(np.diag(equilibrated)) > RANK_TOLERANCE).sum())
            design = equilibrated[:, np.argsort(order)] * norms
        basis = np.zeros((width, rank))
        if rank:
            basis[order[:rank]] = lapack.dtrtri(equilibrated[:rank, :rank])[0] / norms[order[:rank], None]
        return cls(design[:rank], response[:rank], basis, float(response[rank:] @ response[rank:]), factor.row_count)

    @property
    def rank(self) -> int:
        return len(self.response)

    @property
    def least_squares(self) -> Array:
        """Weights that minimise the residual sum of squares: one such set, if the rank is deficient."""
        return self.basis @ self.response

    def locate_rows(self, rows: Array, targets: Array) -> RowCoordinates:
        coordinates = rows @ self.basis
        freedom = 1 - np.einsum("ij,ij->i", coordinates, coordinates)
        freedom[(freedom < 1e-11) | (self.row_count == self.rank)] = 0
        return RowCoordinates(coordinates, freedom, (targets - coordinates @ self.response) * (freedom > 0))

    def compute_rss(self, weights: Array) -> Array:
        """Return the residual sum of squares for each row of ``weights``."""
        return self.rss + ((self.response - weights @ self.design.T) ** 2).sum(axis=1)

    @property
    def fits_exactly(self) -> bool:
        """Whether the residuals are only rounding error."""
        size = np.linalg.norm(self.response) + np.linalg.norm(self.design, axis=0) @ np.abs(self.least_squares)
        return bool(np.sqrt(self.rss) <= 5e-15 * size)
