"""The dense solver with a sparse factor, for many outer group effects that are nested or nearly so."""

from contextlib import suppress
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.linalg import SuperLU, splu

from mmlppl.arrays import Array
from mmlppl.solvers.base import GaussianPrior, Layout
from mmlppl.solvers.dense import LEVEL_FLOP_COUNT, DenseConditional, DenseSolver
from mmlppl.solvers.loadings import EffectMap, Loadings
from mmlppl.solvers.normal_equations import NormalEquations, multiply_rowwise

_MIN_OUTER_COUNT, _MAX_DENSITY = 150, 0.15
_SPARSE_FLOP_COST = 20
"""In dense operations, which use the processor far better."""


def build_grouped_solver(
    equations: NormalEquations, layout: Layout, effect_map: EffectMap | None = None
) -> DenseSolver:
    """Return the sparse solver if its factor has so little fill that it is faster."""
    size, solvers = len(equations.gram), [DenseSolver(equations, effect_map)]
    products = (
        equations.level_outer_products
        if size >= _MIN_OUTER_COUNT and layout.group_shapes and not layout.process_blocks
        else None
    )
    if (
        isinstance(products, sparse.csr_array)
        and np.count_nonzero(np.bincount(products.indices)) < _MAX_DENSITY * size**2
    ):
        solvers.append(SparseSolver(equations, layout, effect_map))
    return min(solvers, key=lambda solver: solver.estimate_flop_count())


def _factorise(matrix: sparse.csc_array, ordering: str) -> SuperLU:
    """Without pivoting, so that the factors are L and D Lᵀ."""
    return splu(matrix, ordering, diag_pivot_thresh=0, relax=1, panel_size=1, options={"SymmetricMode": True})


def _order_for_sparsity(rows: Array, columns: Array) -> Array:
    dominant = sparse.csc_array((np.where(rows == columns, len(rows), -1.0), (rows, columns)))
    return np.argsort(_factorise(dominant, "MMD_AT_PLUS_A").perm_c)


class SparseSolver(DenseSolver):
    """The outer precision's entries are held in one fixed pattern."""

    def __init__(self, equations: NormalEquations, layout: Layout, effect_map: EffectMap | None = None) -> None:
        super().__init__(equations, effect_map)
        size, products = len(equations.gram), sparse.csr_array(equations.level_outer_products)
        indices = np.arange(size)
        blocks, start = [indices[: len(layout.block_of), None]], len(layout.block_of)
        for index, (level_count, width) in enumerate(layout.group_shapes):
            if index != layout.largest_group:
                blocks.append(indices[start : (start := start + level_count * width)].reshape(-1, width))
        prior_entries = [(block[:, :, None] * size + block[:, None]).ravel() for block in blocks]
        entries = np.flatnonzero(
            np.bincount(np.concatenate([np.flatnonzero(equations.gram), products.indices, *prior_entries]))
        )
        self.order = _order_for_sparsity(*np.divmod(entries, size))
        """The outer effect at each position in the factor."""
        rows, columns = (np.argsort(self.order)[indices] for indices in np.divmod(entries, size))
        positions = np.argsort(entry_order := np.lexsort((rows, columns)))
        self.pattern = (
            rows[entry_order].astype(np.intc),
            np.searchsorted(columns[entry_order], np.arange(size + 1)).astype(np.intc),
        )
        self.prior_positions = [positions[np.searchsorted(entries, block)] for block in prior_entries]
        self.gram_values = equations.gram.ravel()[entries[entry_order]]
        product_positions = positions[np.searchsorted(entries, products.indices)]
        self.products = sparse.csr_array(
            (products.data, product_positions, products.indptr), (products.shape[0], len(entries))
        )
        self.node_size = 20 * len(entries) + 8 * equations.level_grams.size

    def factorise(self, values: Array) -> SuperLU:
        return _factorise(sparse.csc_array((values, *self.pattern), self.equations.gram.shape), "NATURAL")

    def estimate_flop_count(self) -> float:
        rows, starts = self.pattern
        is_diagonal = rows == np.repeat(np.arange(len(self.order)), np.diff(starts))
        column_counts = np.diff(self.factorise(np.where(is_diagonal, len(self.order), -1.0)).L.indptr)
        return _SPARSE_FLOP_COST * (column_counts**2.0).sum() + LEVEL_FLOP_COUNT * self.equations.level_grams.size

    def condition(self, prior: GaussianPrior, noise_sd: Array) -> SparseConditional:
        return SparseConditional(self, prior, noise_sd)


class SparseConditional(DenseConditional):
    def __init__(self, solver: SparseSolver, prior: GaussianPrior, noise_sd: Array) -> None:
        self.solver = solver
        super().__init__(solver.equations, prior, noise_sd)

    @cached_property
    def _sparse_factors(self) -> list[SuperLU | None]:
        """None stands for a node at which the arithmetic fails."""
        solver, variance, largest = self.solver, self.noise_variance[:, None], self.prior.layout.largest_group
        covariances = self._level_covariances.transpose(0, 2, 3, 1).reshape(len(variance), -1)
        values = (solver.gram_values - covariances @ solver.products / variance) / variance
        dense_positions, *group_positions = solver.prior_positions
        values[:, dense_positions] += np.exp(-2 * self.prior.log_sds)
        precisions = (precision for index, precision in enumerate(self.prior.level_precisions) if index != largest)
        for positions, precision in zip(group_positions, precisions, strict=True):
            values[:, positions.reshape(-1, precision[0].size)] += precision.reshape(len(variance), 1, -1)

        def factorise(node_values: Array) -> SuperLU | None:
            try:
                return solver.factorise(np.ascontiguousarray(node_values)) if np.isfinite(node_values).all() else None
            except RuntimeError:
                return None

        return list(map(factorise, values))

    def _solve_at_node(self, node: int, vectors: Array) -> Array:
        """``vectors`` are columns, on the outer effects."""
        solution, order = np.full_like(vectors, np.nan), self.solver.order
        if factor := self._sparse_factors[node]:
            solution[order] = factor.solve(vectors[order])
        return solution

    def _solve_outer(self, vectors: Array) -> Array:
        return np.array(
            [self._solve_at_node(index % len(self.noise_variance), vector) for index, vector in enumerate(vectors)]
        )

    def compute_marginal_root(self, indices: Array) -> Array:
        units = (np.arange(len(self.outer))[:, None] == indices).astype(float)
        roots = np.full((len(self.mean), len(indices), len(indices)), np.nan)
        for node, root in enumerate(roots):
            with suppress(np.linalg.LinAlgError):
                root[:] = np.linalg.cholesky(self._solve_at_node(node, units)[indices])
        return roots

    @cached_property
    def _outer_covariances(self) -> Array:
        """LAPACK inverts the factor several times faster than SuperLU solves for so many columns."""
        covariances = np.full((len(self.mean), len(self.outer), len(self.outer)), np.nan)
        for covariance, factor in zip(covariances, self._sparse_factors, strict=True):
            if factor:
                lower = lapack.dpotri(
                    (factor.L * np.sqrt(factor.U.diagonal())).toarray("F"), lower=True, overwrite_c=True
                )[0]
                positions = factor.perm_r[np.argsort(self.solver.order)]
                covariance[:] = (lower + np.tril(lower, -1).T)[positions][:, positions]
        return covariances

    def _compute_outer_variance(self, loadings: Loadings) -> Array:
        """A row reaches few outer effects, directly or through its level, so few of their covariances are needed."""
        columns = sparse.hstack([sparse.csr_array(loadings.dense), loadings.groups], "csr")
        direct, inner, cross = (
            columns[:, self.outer],
            columns[:, self.inner],
            sparse.csr_array(self.equations.compact_cross),
        )
        variance, indices = (
            np.empty((columns.shape[0], len(self.mean))),
            np.arange(self._level_covariances.shape[1] + 1),
        )
        for node, blocks in enumerate(self._level_covariances):
            gains = sparse.bsr_array((blocks / self.noise_variance[node], indices[:-1], indices)).tocsr()
            total = direct - inner @ gains @ cross
            variance[:, node] = multiply_rowwise(total, total) @ self._outer_covariances[node].ravel()
        return variance

    def _compute_outer_log_volume(self) -> Array:
        return np.array(
            [-np.log(factor.U.diagonal()).sum() / 2 if factor else np.nan for factor in self._sparse_factors]
        )

    def _unwhiten_outer(self, standard: Array) -> Array:
        """The covariance times a root of the precision is a root of the covariance."""
        deviations = np.full_like(standard, np.nan)
        for node, factor in enumerate(self._sparse_factors):
            if factor:
                perturbations = factor.L @ (standard[node] * np.sqrt(factor.U.diagonal())).T
                deviations[node].T[self.solver.order] = factor.solve(perturbations[factor.perm_r])
        return deviations
