"""The hat matrix H of a weighted regression with its scales held fixed. It is formed only if it is small."""

from functools import cached_property

import numpy as np
from scipy import sparse

from mmlppl.arrays import Array
from mmlppl.solvers.base import GaussianPrior
from mmlppl.solvers.dense import DenseConditional
from mmlppl.solvers.dual import DualSolver
from mmlppl.solvers.factor import Projection
from mmlppl.solvers.loadings import EffectMap, Loadings
from mmlppl.solvers.normal_equations import NormalEquations


class PrimalHatMatrix:
    """``design`` and ``response`` are scaled to a noise sd of 1, so the residuals have covariance I − H."""

    def __init__(self, design: Loadings, response: Array, origin: Array, prior: GaussianPrior) -> None:
        self._design, equations = design, NormalEquations.from_rows(prior.layout, design, response, origin)
        self._conditional = DenseConditional(equations, prior, np.ones(1))
        self.effects = self._conditional.mean[0]

    @cached_property
    def leverage(self) -> Array:
        return np.clip(self._conditional.compute_variance(self._design)[:, 0], 0, 1)

    def compute_quadratic_forms(self, vectors: sparse.csr_array) -> Array:
        """Return vᵀHv for each row v of ``vectors``."""
        dense, groups, _ = self._design
        loadings = Loadings(vectors @ dense, None if groups is None else vectors @ groups)
        return self._conditional.compute_variance(loadings)[:, 0]

    def residualize(self, columns: Array) -> Array:
        """Return (I − H) times ``columns``."""
        dense, groups, _ = self._design
        right_hand_sides = columns.T @ dense if groups is None else np.hstack([columns.T @ dense, columns.T @ groups])
        return columns - self._design.multiply(self._conditional.solve(right_hand_sides))


class DualHatMatrix:
    """The same interface for more columns than rows, where H is the smallest matrix involved."""

    def __init__(self, design: Array, response: Array, prior: GaussianPrior) -> None:
        identity = EffectMap(np.zeros(design.shape[1]), sparse.eye_array(design.shape[1]))
        solver = DualSolver(Projection(design, response, np.empty(0), 0.0, len(response)), identity)
        conditional = solver.condition(prior, np.ones(1))
        self.effects = conditional.mean[0]
        self._residual_root = conditional.whiteners[0] @ solver.rotation.T
        """R such that RᵀR = I − H."""
        self.leverage = np.clip(1 - (self._residual_root**2).sum(axis=0), 0, 1)

    def compute_quadratic_forms(self, vectors: sparse.csr_array) -> Array:
        return (vectors**2).sum(axis=1) - ((vectors @ self._residual_root.T) ** 2).sum(axis=1)

    def residualize(self, columns: Array) -> Array:
        return self._residual_root.T @ (self._residual_root @ columns)


def build_hat_matrix(
    design: Loadings, response: Array, origin: Array, prior: GaussianPrior
) -> PrimalHatMatrix | DualHatMatrix:
    if design.groups is None and not prior.whiteners and len(response) < design.dense.shape[1]:
        return DualHatMatrix(design.dense, response, prior)
    return PrimalHatMatrix(design, response, origin, prior)
