"""Given the hyperparameters, whitened rows have independent noise, so the dense solver integrates the effects."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from mmlppl.arrays import Array, iter_row_blocks
from mmlppl.errors import require_not_none
from mmlppl.latent.integrand import Integrand
from mmlppl.latent.neighbours import NeighbourRegression
from mmlppl.latent.observations import Observations
from mmlppl.latent.prior import LatentPrior
from mmlppl.solvers.dense import DenseConditional
from mmlppl.solvers.loadings import Loadings
from mmlppl.solvers.mixtures import Residuals
from mmlppl.solvers.normal_equations import NormalEquations
from mmlppl.terms.correlations import NAME
from mmlppl.terms.noise_terms import NoiseTerms


class CorrelatedRows(NamedTuple):
    observations: Observations
    regression: NeighbourRegression
    noise_matrix: Array | None
    """The working matrix of a noise formula."""


class CorrelatedConditional(DenseConditional):
    log_determinant: Array

    @property
    def log_evidence(self) -> Array:  # type: ignore[override]
        return np.fmax(super().log_evidence + self.log_determinant, -np.inf)


class CorrelatedIntegrand(Integrand[DenseConditional]):
    def __init__(self, prior: LatentPrior, rows: CorrelatedRows, origin: Array) -> None:
        """Sums of squares are taken about the effects ``origin``."""
        self.prior, self.space, self.rows, self.origin = prior, prior.space, rows, origin
        mean = rows.observations.mean
        self.loadings = mean.loadings
        self.residuals = rows.observations.y - mean.evaluate(origin[None], slice(None))[:, 0]
        self._columns = np.ascontiguousarray(np.column_stack([mean.loadings.dense, self.residuals]))
        is_plain = self.loadings.groups is None and rows.observations.weights is None and rows.noise_matrix is None
        self._compressed = rows.regression.compress(self._columns) if is_plain else None
        self._cell_count = self._compressed[2].size if self._compressed else self._columns.size

    def estimate_flop_count(self) -> float:
        width, has_groups = self._columns.shape[1], bool(self.prior.layout.group_shapes)
        solver_count = self._cell_count * (width + 100 * (1 + has_groups)) + len(self.prior.layout.outer) ** 3
        return solver_count + 2e7 * has_groups + self.prior.estimate_flop_count()

    def split_nodes(self, count: int) -> list[slice]:
        """Sparse group effects are whitened for one node at a time."""
        if self.prior.layout.group_shapes:
            return [slice(index, index + 1) for index in range(count)]
        return list(iter_row_blocks(count, self._cell_count + self._columns.shape[1] ** 2))

    def _compute_scales(self, points: Array) -> Array:
        """Return each row's noise sd relative to the hyperparameter ``noise_sd``, as node by row."""
        weights = self.rows.observations.weights
        scales = np.ones((len(points), 1)) if weights is None else np.tile(weights**-0.5, (len(points), 1))
        for term in self.prior.dense_terms:
            if isinstance(term, NoiseTerms):
                scales = scales * np.exp(
                    term.compute_weights(self.space.split(points)) @ require_not_none(self.rows.noise_matrix).T
                )
        return scales

    def _build_correlations(self, points: Array) -> Array:
        return self.rows.regression.structure.build_correlations(np.nan_to_num(self.space.split(points)[NAME]))

    def _build_whitener(self, points: Array) -> tuple[sparse.csr_array, Array]:
        return self.rows.regression.build_whitener(self._build_correlations(points), self._compute_scales(points))

    def _whiten_compressed(self, points: Array) -> tuple[Array, Array]:
        first_rows, counts, triangles = require_not_none(self._compressed)
        coefficients, sds = self.rows.regression.solve(self._build_correlations(points), first_rows)
        predicted = np.einsum("npa,prac->nprc", coefficients, triangles[:, :, 1:])
        return (triangles[:, :, 0] - predicted) / sds[..., None, None], -np.log(sds) @ counts

    def condition(self, points: Array) -> CorrelatedConditional:
        row_count, width = self._columns.shape
        with np.errstate(all="ignore"):
            if self._compressed:
                whitened, log_determinant = self._whiten_compressed(points)
            else:
                whitener, log_determinant = self._build_whitener(points)
                whitened = whitener @ self._columns
            whitened = whitened.reshape(len(points), -1, width)
            if self.loadings.groups is None:
                equations = NormalEquations.from_products(whitened.mT @ whitened, self.origin, row_count)
            else:
                rows = Loadings(whitened[0, :, :-1], whitener @ self.loadings.groups)
                response = whitened[0, :, -1] + rows.multiply(self.origin[None])[:, 0]
                equations = NormalEquations.from_rows(self.prior.layout, rows, response, self.origin)
        conditional = CorrelatedConditional(equations, self.prior.build_gaussian(points), self.compute_noise_sd(points))
        conditional.log_determinant = log_determinant
        return conditional

    def compute_residuals(self, point: Array) -> Residuals:
        """Of each row's regression on all the others, whose leave-one-out density is that given those rows."""
        conditional, (whitener, _) = self.condition(point[None]), self._build_whitener(point[None])
        precision = sparse.csr_array(whitener.T @ whitener)
        diagonal, (dense, groups, _) = precision.diagonal()[:, None], self.loadings
        loadings = Loadings(precision @ dense, None if groups is None else precision @ groups)
        values = (precision @ self.residuals)[:, None] - loadings.multiply(conditional.mean - self.origin)
        leverages = conditional.compute_variance(loadings) / diagonal / conditional.noise_variance
        return Residuals(values / diagonal, 1 - leverages, conditional.noise_variance / diagonal)
