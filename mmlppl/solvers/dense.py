"""The general solver: the largest grouping is eliminated level by level, which leaves a dense system."""

from contextlib import suppress
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from mmlppl.arrays import LOG_2PI, Array, iter_row_blocks
from mmlppl.errors import require_not_none
from mmlppl.solvers.base import (
    ConditionalGaussian,
    GaussianPrior,
    GaussianSolver,
    ProjectedRows,
    invert_cholesky_factors,
    invert_lower_triangles,
)
from mmlppl.solvers.loadings import EffectMap, Loadings
from mmlppl.solvers.normal_equations import NormalEquations

LEVEL_FLOP_COUNT = 4000
_MAX_BATCHED_SIZE = 30
"""Below this, NumPy's batched routines are faster than one LAPACK call for each node."""


class DenseSolver(GaussianSolver["DenseConditional"]):
    def __init__(self, equations: NormalEquations, effect_map: EffectMap | None = None) -> None:
        """Only ``project`` needs ``effect_map``."""
        self.equations, self._effect_map, self.row_count = equations, effect_map, equations.row_count
        self.node_size = equations.gram.size + 8 * equations.level_grams.size + 20

    @property
    def effect_map(self) -> EffectMap:  # type: ignore[override]
        return require_not_none(self._effect_map)

    def estimate_flop_count(self) -> float:
        """Of one node. An operation on each level costs as much as many in a dense factorisation."""
        return len(self.equations.gram) ** 3 / 2 + LEVEL_FLOP_COUNT * self.equations.level_grams.size + 1e4

    def condition(self, prior: GaussianPrior, noise_sd: Array) -> DenseConditional:
        return DenseConditional(self.equations, prior, noise_sd)


class DenseConditional(ConditionalGaussian):
    """A node at which the arithmetic fails has an evidence of zero."""

    def __init__(self, equations: NormalEquations, prior: GaussianPrior, noise_sd: Array) -> None:
        self.equations, self.prior, self.noise_variance = equations, prior, noise_sd**2
        self.inner, self.outer = prior.layout.inner, prior.layout.outer
        with np.errstate(all="ignore"):
            if len(self.inner):
                self._level_roots, self._level_covariances = self._eliminate_levels()
            gradient = equations.right_hand_side / self.noise_variance[:, None]
            self._step = self.solve(gradient - prior.multiply_precision(equations.origin))
        self.mean = equations.origin + self._step

    def _eliminate_levels(self) -> tuple[Array, Array]:
        """Return each level's inverse Cholesky factor and covariance given the outer effects, node by level."""
        prior = self.prior.level_precisions[self.prior.layout.largest_group].transpose(1, 2, 0)[..., None]
        precision = self.equations.level_grams[:, :, None] / self.noise_variance[:, None] + prior
        inverse = invert_cholesky_factors(precision)
        return inverse, np.einsum("nlka,nlkb->nlab", inverse, inverse)

    @cached_property
    @np.errstate(all="ignore")
    def _factors(self) -> Array:
        """The upper Cholesky factors of the outer effects' precision."""
        if self.equations.triangle is not None:
            rows = self.equations.triangle / np.sqrt(self.noise_variance)[:, None, None]
            prior = np.exp(-self.prior.log_sds)[:, :, None] * np.eye(len(self.outer))
            return np.linalg.qr(np.nan_to_num(np.concatenate([rows, prior], axis=1)), mode="r")
        factors = self._build_outer_precision()
        if len(self.outer) < _MAX_BATCHED_SIZE:
            with suppress(np.linalg.LinAlgError):  # one failure aborts the batch
                return np.linalg.cholesky(factors).mT
        for precision in factors:
            _, failed = lapack.dpotrf(precision.T, lower=True, overwrite_a=True)
            if failed:
                precision[:] = np.nan
        return factors

    def _build_outer_precision(self) -> Array:
        layout = self.prior.layout
        precision = np.divide(self.equations.gram, self.noise_variance[:, None, None], order="C")
        start = len(layout.block_of)
        np.einsum("nii->ni", precision)[:, :start] += np.exp(-2 * self.prior.log_sds)
        for span, whiteners in self.prior.whiteners:
            for matrix, whitener, log_sd in zip(precision, whiteners, self.prior.log_sds[:, span.start], strict=True):
                matrix[span, span] += np.exp(-2 * log_sd) * (whitener.T @ whitener - np.eye(len(whitener)))
        for index, (level_count, width) in enumerate(layout.group_shapes):
            if index == layout.largest_group:
                variance = self.noise_variance[:, None, None, None]
                roots, covariances = self._level_roots / variance, self._level_covariances / variance**2
                precision -= self.equations.compute_schur_correction(roots, covariances)
            else:
                levels = start + np.arange(level_count * width).reshape(-1, width)
                precision[:, levels[:, :, None], levels[:, None]] += self.prior.level_precisions[index][:, None]
                start += levels.size
        return precision

    @cached_property
    def outer_root(self) -> Array:
        """Its product with its transpose is the outer effects' covariance."""
        if len(self._factors) > 3 * len(self.outer) ** 2:  # many small triangles are faster in one batch
            with np.errstate(all="ignore"):
                return invert_lower_triangles(np.asfortranarray(self._factors.mT)).mT.copy()
        return np.array([lapack.dtrtri(factor.T, lower=True)[0].T for factor in self._factors])

    def compute_marginal_root(self, indices: Array) -> Array:
        """Return a triangular root of the covariance of some outer effects, by their positions among those."""
        if len(indices) == len(self.outer):
            return self.outer_root
        return np.linalg.qr(np.nan_to_num(self.outer_root[:, indices].mT), mode="r").mT

    def _solve_outer(self, vectors: Array) -> Array:
        if len(self.outer) < _MAX_BATCHED_SIZE or len(vectors) > len(self._factors):
            return (self.outer_root @ (vectors[:, None] @ self.outer_root).mT)[..., 0]
        pairs = zip(self._factors, vectors, strict=True)  # an inverse would double a large node's cost
        return np.array([lapack.dpotrs(factor.T, vector, lower=True)[0] for factor, vector in pairs])

    def _solve_inner(self, vectors: Array) -> Array:
        by_level = vectors.reshape(len(vectors), *self._level_covariances.shape[1:3])
        return np.einsum("nlab,nlb->nla", self._level_covariances, by_level).reshape(vectors.shape)

    def solve(self, vectors: Array) -> Array:
        """Multiply by the posterior covariance: one vector for each node, or any number for a single node."""
        solution, outer, cross = np.empty_like(vectors), vectors[:, self.outer], self.equations.compact_cross
        variance = self.noise_variance[:, None]
        if len(self.inner):
            outer = outer - self._solve_inner(vectors[:, self.inner]) @ cross / variance
        solution[:, self.outer] = outer = self._solve_outer(outer)
        if len(self.inner):
            solution[:, self.inner] = self._solve_inner(vectors[:, self.inner] - outer @ cross.T / variance)
        return solution

    def compute_rss(self) -> Array:
        """At the mean."""
        equations, outer, inner = self.equations, self._step[:, self.outer], self._step[:, self.inner]
        if equations.gram.ndim > 2:
            quadratic = np.vecdot(np.matvec(equations.gram, outer), outer)
        elif equations.triangle is None:
            quadratic = ((outer @ equations.compact_gram + 2 * inner @ equations.compact_cross) * outer).sum(axis=1)
        else:
            quadratic = ((outer @ equations.triangle.T) ** 2).sum(axis=1)
        by_level = inner.reshape(len(inner), *equations.level_grams.shape[:0:-1])
        for first, second in np.ndindex(equations.level_grams.shape[:2]):
            quadratic += (by_level[..., first] * by_level[..., second]) @ equations.level_grams[first, second]
        return equations.rss - 2 * np.vecdot(self._step, equations.right_hand_side) + quadratic

    def _compute_outer_log_volume(self) -> Array:
        return -np.log(np.abs(np.einsum("nii->ni", self._factors))).sum(axis=1)

    @cached_property
    def log_volume(self) -> Array:
        """Half the log determinant of the posterior covariance."""
        total = self._compute_outer_log_volume()
        if len(self.inner):
            total += np.log(np.einsum("nlii->nli", self._level_roots)).sum(axis=(1, 2))
        return total

    @property
    def log_evidence(self) -> Array:  # type: ignore[override]
        with np.errstate(all="ignore"):
            normaliser = self.equations.row_count * (LOG_2PI + np.log(self.noise_variance))
            return np.fmax(self.log_occam_factor - (normaliser + self.compute_rss() / self.noise_variance) / 2, -np.inf)

    @property
    def log_occam_factor(self) -> Array:
        """The log evidence, less the log likelihood at the mean."""
        distance = (self.mean * self.prior.multiply_precision(self.mean)).sum(axis=1)
        return self.log_volume - self.prior.compute_log_volume() - distance / 2

    @cached_property
    def _extended_root(self) -> Array:
        """``outer_root`` with the inner effects' conditional means too: effect by node by column."""
        extended = np.empty((self.prior.layout.size, *self.outer_root.shape[:2]))
        extended[self.outer] = by_effect = self.outer_root.transpose(1, 0, 2)
        if len(self.inner):
            node_count, level_count, width, _ = self._level_covariances.shape
            coupling = self.equations.compact_cross @ by_effect.reshape(len(self.outer), -1)
            gains = self._level_covariances / -self.noise_variance[:, None, None, None]
            inner = np.einsum("nlab,lbnd->land", gains, coupling.reshape(level_count, width, node_count, -1))
            extended[self.inner] = inner.reshape(len(self.inner), node_count, -1)
        return extended

    def compute_moments(self, rows: ProjectedRows) -> tuple[Array, Array]:
        return rows.loadings.multiply(self.mean) + rows.offset[:, None], self.compute_variance(rows.loadings)

    def _compute_outer_variance(self, loadings: Loadings) -> Array:
        """The part that comes from the outer effects, directly or through the inner effects' means."""
        flat = self._extended_root.reshape(len(self._extended_root), -1)
        variance = np.empty((len(loadings.dense), len(self.mean)))
        for rows in iter_row_blocks(len(variance), flat.shape[1] // 4, least=32):
            whitened = loadings.take(rows).multiply(flat.T).reshape(-1, *self.outer_root.shape[:2])
            variance[rows] = np.einsum("rnd,rnd->rn", whitened, whitened)
        return variance

    def compute_variance(self, loadings: Loadings) -> Array:
        variance = self._compute_outer_variance(loadings)
        if len(self.inner):
            inner, width = self._select_inner_columns(loadings), self._level_covariances.shape[-1]
            columns = [inner[:, index::width] for index in range(width)]
            for first, second in np.ndindex(width, width):
                variance += (columns[first] * columns[second]) @ self._level_covariances[..., first, second].T
        if loadings.new is not None:
            bounds = np.cumsum([width for _, width in self.prior.layout.group_shapes])[:-1]
            for values, root in zip(np.hsplit(loadings.new, bounds), self.prior.level_roots, strict=True):
                variance += ((values @ root) ** 2).sum(axis=2).T
        return variance

    def _select_inner_columns(self, loadings: Loadings) -> sparse.csr_array | Array:
        """A grouping's are sparse, and a rotated block's are the last of the dense ones."""
        if loadings.groups is None:
            return loadings.dense[:, self.inner]
        return loadings.groups[:, self.inner - loadings.dense.shape[1]]

    @property
    def effective_parameters(self) -> Array:  # type: ignore[override]
        """The number of effects, less the trace of the posterior covariance times the prior precision."""
        trace = sum((column * self.prior.multiply_precision(column)).sum(axis=1) for column in self._extended_root.T)
        if len(self.inner):
            precision = self.prior.level_precisions[self.prior.layout.largest_group]
            trace += np.einsum("nlab,nab->n", self._level_covariances, precision)
        return np.subtract(self.prior.layout.size, trace)

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        return self.unwhiten(rng.standard_normal((len(self.mean), count, self.prior.layout.size)))

    def _unwhiten_outer(self, standard: Array) -> Array:
        return standard @ self.outer_root.mT

    def unwhiten(self, standard: Array) -> Array:
        """Map standard normal values, node by draw by effect, to draws of the effects."""
        deviations = np.empty_like(standard)
        deviations[..., self.outer] = outer = self._unwhiten_outer(standard[..., self.outer])
        if len(self.inner):
            shape = (*standard.shape[:2], *self._level_roots.shape[1:3])
            coupling = (outer / self.noise_variance[:, None, None]).reshape(-1, len(self.outer))
            coupling = (coupling @ self.equations.compact_cross.T).reshape(shape)
            inner = np.einsum("nlba,nslb->nsla", self._level_roots, standard[..., self.inner].reshape(shape))
            inner -= np.einsum("nlab,nslb->nsla", self._level_covariances, coupling)
            deviations[..., self.inner] = inner.reshape(*standard.shape[:2], -1)
        return self.mean[:, None] + deviations
