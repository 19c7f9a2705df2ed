"""The solver that works with the rows' covariance, which is small when there are more columns than rows."""

from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from mmlppl.arrays import LOG_2PI, Array
from mmlppl.solvers.base import ConditionalGaussian, GaussianPrior, GaussianSolver, ProjectedRows
from mmlppl.solvers.factor import Projection, RowCoordinates
from mmlppl.solvers.loadings import EffectMap, Loadings
from mmlppl.solvers.mixtures import Residuals


class DualSolver(GaussianSolver["DualConditional"]):
    """It takes no group effects.

    The rows are rotated so that the columns which explain most are triangular, in that order. A scale far above the
    noise then inflates only the top corner of the rows' covariance, which costs no digits.
    """

    def __init__(self, projection: Projection, effect_map: EffectMap) -> None:
        self.projection, self.effect_map, self.row_count = projection, effect_map, projection.row_count
        design = projection.design @ effect_map.dense
        response = projection.response - projection.design @ effect_map.centre
        order = _select_pivots(design, response)
        self.rotation = np.linalg.qr(design[:, order], mode="complete")[0]
        self.design, self.response = self.rotation.T @ design, response @ self.rotation
        self.design[:, order] = np.triu(self.design[:, order])
        self.node_size = design.size

    def condition(self, prior: GaussianPrior, noise_sd: Array) -> DualConditional:
        return DualConditional(self, np.exp(prior.log_sds), noise_sd)

    def project_training(self, loadings: Loadings, targets: Array) -> RowCoordinates:
        rows = self.projection.locate_rows(loadings.dense, targets)
        return rows._replace(coordinates=rows.coordinates @ self.rotation)


def _select_pivots(design: Array, response: Array) -> list[int]:
    """By forward selection. The intercept may be flat, so it goes first."""
    columns, residuals, order = design.copy(), response.copy(), []
    initial_squares = (design**2).sum(axis=0)
    for _ in range(min(len(design), 200)):
        squares = (columns**2).sum(axis=0)
        gains = np.where(squares > 1e-18 * initial_squares, (residuals @ columns) ** 2 / (squares + 1e-300), -1)
        if gains.max() < 0:
            break
        order.append(0 if gains[0] >= 0 else int(gains.argmax()))
        direction = columns[:, order[-1]] / np.sqrt(squares[order[-1]])
        columns -= np.outer(direction, direction @ columns)
        residuals -= direction * (direction @ residuals)
    return order


class DualConditional(ConditionalGaussian):
    def __init__(self, solver: DualSolver, sds: Array, noise_sd: Array) -> None:
        self.solver, self.sds, self.noise_variance = solver, sds, noise_sd**2
        scaled = solver.design * sds[:, None]
        covariances = scaled @ scaled.mT + self.noise_variance[:, None, None] * np.eye(len(solver.design))
        self.whiteners = np.array([lapack.dtrtri(root, lower=True)[0] for root in np.linalg.cholesky(covariances)])

    def _solve(self, vectors: Array) -> Array:
        """Multiply by the rows' precision. ``vectors`` broadcasts to node by draw by row."""
        return vectors @ self.whiteners.mT @ self.whiteners

    @cached_property
    def mean(self) -> Array:  # type: ignore[override]
        return self.sds**2 * (self._solve(self.solver.response[None])[:, 0] @ self.solver.design)

    @cached_property
    def log_evidence(self) -> Array:  # type: ignore[override]
        solver = self.solver
        log_volume = (solver.row_count - len(solver.design)) * np.log(self.noise_variance) / 2
        log_volume -= np.log(np.einsum("nii->ni", self.whiteners)).sum(axis=1)
        distance = ((self.whiteners @ solver.response) ** 2).sum(axis=1) + solver.projection.rss / self.noise_variance
        return -log_volume - (solver.row_count * LOG_2PI + distance) / 2

    @property
    def effective_parameters(self) -> Array:  # type: ignore[override]
        return len(self.solver.design) - self.noise_variance * (self.whiteners**2).sum(axis=(1, 2))

    def compute_moments(self, rows: ProjectedRows) -> tuple[Array, Array]:
        """The variance is a difference from the prior's, so it needs a proper prior."""
        loadings = rows.loadings.dense
        explained = (loadings * self.sds[:, None] ** 2) @ self.solver.design.T @ self.whiteners.mT
        variance = loadings**2 @ self.sds.T**2 - (explained**2).sum(axis=2).T
        return loadings @ self.mean.T + rows.offset[:, None], variance

    def compute_residuals(self, rows: RowCoordinates) -> Residuals:
        residuals = rows.coordinates @ self._solve(self.solver.response[None])[:, 0].T * self.noise_variance
        freedom = ((rows.coordinates @ self.whiteners.mT) ** 2).sum(axis=2).T * self.noise_variance
        return Residuals(residuals + rows.residuals[:, None], freedom + rows.freedom[:, None], self.noise_variance)

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        """Correct draws from the prior (Bhattacharya, Chakraborty and Mallick, 2016)."""
        design, sds = self.solver.design, self.sds[:, None]
        effects = np.where(sds > 1e30, 0, sds) * rng.standard_normal((len(sds), count, design.shape[1]))  # 0 if flat
        noise = np.sqrt(self.noise_variance)[:, None, None] * rng.standard_normal((len(sds), count, len(design)))
        return effects + sds**2 * (self._solve(self.solver.response - effects @ design.T - noise) @ design)
