"""The inner products of a regression's columns, arranged so that group effects stay sparse."""

from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from mmlppl.arrays import Array, compute_column_norms
from mmlppl.solvers.base import Layout
from mmlppl.solvers.loadings import Loadings

_MIN_SPARSE_SIZE, _MAX_DENSE_SIZE = 20_000, 4_000_000


@dataclass(frozen=True)
class NormalEquations:
    """Sums of squares are taken about the effects ``origin``, a rough fit, so that a tiny noise keeps its digits."""

    gram: Array
    """Among the layout's outer columns."""
    level_grams: Array
    """Among one level's inner columns: column by column by level."""
    cross: Array
    """Inner by outer."""
    right_hand_side: Array
    """Every column's product with the residuals at ``origin``."""
    rss: float | Array
    origin: Array
    row_count: int
    triangle: Array | None
    """A root of ``gram``, where the columns are so nearly collinear that squaring them would lose digits."""

    @classmethod
    def from_rows(
        cls, layout: Layout, rows: Loadings, response: Array, origin: Array, row_count: int = 0, rss: float = 0.0
    ) -> NormalEquations:
        """``rows`` may be a reduction of ``row_count`` rows, with ``rss`` the squares that it leaves out."""
        residuals = response - rows.multiply(origin[None])[:, 0]
        sums = (
            rows.multiply_transposed(residuals),
            float(residuals @ residuals + rss),
            origin,
            row_count or len(response),
        )
        gram = rows.dense.T @ rows.dense
        if rows.groups is None:
            is_used = np.diag(gram) > 0
            correlations = (gram / np.outer(*[compute_column_norms(rows.dense)] * 2))[np.ix_(is_used, is_used)]
            is_collinear = not layout.process_blocks and (np.linalg.eigvalsh(correlations) < 1e-7).any()
            triangle = np.linalg.qr(rows.dense, mode="r") if is_collinear else None
            return cls(gram, np.empty((0, 0, 0)), np.empty((0, len(gram))), *sums, triangle)
        (level_count, width), dense_count = layout.group_shapes[layout.largest_group], len(gram)
        inner, others, transposed = layout.inner - dense_count, layout.outer[dense_count:] - dense_count, rows.groups.T
        border, group_gram = transposed @ rows.dense, transposed @ rows.groups
        level_grams, cross = np.empty((width, width, level_count)), border[inner]
        for lag in range(width):
            diagonal = group_gram.diagonal(lag)
            for first in range(width - lag):
                level_grams[first, first + lag] = level_grams[first + lag, first] = diagonal[inner[first::width]]
        if len(others):
            columns = sparse.csr_array(group_gram[:, others])
            gram = np.block([[gram, border[others].T], [border[others], columns[others].toarray()]])
            cross = sparse.hstack([sparse.csr_array(cross), columns[inner]], "csr").toarray()
        return cls(gram, level_grams, cross, *sums, None)

    @classmethod
    def from_products(cls, products: Array, origin: Array, row_count: int) -> NormalEquations:
        """``products`` has, for each node, those of the dense columns and then the residuals at ``origin``."""
        gram, empty = products[:, :-1, :-1], (np.empty((0, 0, 0)), np.empty((0, len(origin))))
        return cls(gram, *empty, products[:, -1, :-1], products[:, -1, -1], origin, row_count, None)

    def shift_right_hand_side(self, shifts: Array) -> NormalEquations:
        """Return equations with a right-hand side for each node. They share the cached products."""
        shifted = copy(self)
        vars(shifted).update(right_hand_side=self.right_hand_side + shifts, compact_cross=self.compact_cross)
        if self.level_grams.size:
            vars(shifted).update(level_outer_products=self.level_outer_products)
        return shifted

    @cached_property
    def compact_cross(self) -> sparse.csr_array | Array:
        return _compact(self.cross)

    @cached_property
    def compact_gram(self) -> sparse.csr_array | Array:
        return _compact(self.gram)

    @cached_property
    def level_outer_products(self) -> sparse.csr_array | Array | None:
        """Of each pair of a level's rows of ``cross``, or None if they would be too large."""
        width = len(self.level_grams)
        if self.level_grams.size * self.gram.size <= _MAX_DENSE_SIZE:
            by_level = self.cross.reshape(-1, width, len(self.gram))
            return np.einsum("lai,lbj->ablij", by_level, by_level).reshape(self.level_grams.size, -1)
        cross = sparse.csr_array(self.compact_cross)
        if width * (np.diff(cross.indptr) ** 2.0).sum() > _MAX_DENSE_SIZE:
            return None
        columns = [cross[index::width] for index in range(width)]
        return sparse.vstack([multiply_rowwise(first, second) for first in columns for second in columns], "csr")

    def compute_schur_correction(self, inverse_roots: Array, covariances: Array) -> Array:
        """Return crossᵀ V cross for each node, where V holds each level's covariance.

        Both arguments are node by level by effect by effect.
        """
        node_count, width = len(covariances), len(self.gram)
        if self.level_outer_products is not None:
            flat = covariances.transpose(0, 2, 3, 1).reshape(node_count, -1)
            return (flat @ self.level_outer_products).reshape(node_count, width, width)
        corrections, indices = np.empty((node_count, width, width)), np.arange(covariances.shape[1] + 1)
        for node, blocks in enumerate(inverse_roots):
            whitened = sparse.bsr_array((blocks, indices[:-1], indices)).tocsr() @ self.compact_cross
            square = whitened.T @ whitened
            corrections[node] = square.toarray() if sparse.issparse(square) else square
        return corrections


def _compact(matrix: Array) -> sparse.csr_array | Array:
    """Return ``matrix`` in the form that is fastest to multiply by."""
    if matrix.size < _MIN_SPARSE_SIZE or len(entries := np.flatnonzero(matrix != 0)) > 0.08 * matrix.size:
        return matrix
    return sparse.csr_array((matrix.flat[entries], np.divmod(entries, matrix.shape[1])), matrix.shape)


def multiply_rowwise(first: sparse.csr_array, second: sparse.csr_array) -> sparse.csr_array:
    """Each row of the result is the Kronecker product of the two rows."""
    counts, width = np.diff(first.indptr), second.shape[1]
    repeated = second[np.repeat(np.arange(len(counts)), counts)]
    sizes = np.diff(repeated.indptr)
    indices = np.repeat(first.indices.astype(np.int64), sizes) * width + repeated.indices
    starts = np.append(0, np.cumsum(counts * np.diff(second.indptr)))
    return sparse.csr_array((np.repeat(first.data, sizes) * repeated.data, indices, starts), (len(counts), width**2))
