"""The solver for a design in which one block, such as a factor, has many of the columns.

A block's prior is invariant under rotation. On the eigenvectors of its Gram matrix its effects are coupled only through
the other blocks, as a grouping's levels are. One decomposition then replaces a large Cholesky factor at every node.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh

from mmlppl.arrays import Array, multiply_matrices
from mmlppl.solvers.base import GaussianPrior, Layout
from mmlppl.solvers.dense import DenseConditional, DenseSolver
from mmlppl.solvers.loadings import EffectMap
from mmlppl.solvers.normal_equations import NormalEquations


@dataclass(frozen=True)
class WideBlock:
    """The solver's coordinates are the other blocks' effects, and then this block's on its rotated axes."""

    mask: Array
    rotation: Array
    eigenvalues: Array

    @classmethod
    def from_design(cls, design: Array, mask: Array) -> WideBlock:
        columns = design[:, mask]
        eigenvalues, rotation = eigh((columns.T @ columns).T, overwrite_a=True, check_finite=False, driver="evd")
        return cls(mask, rotation, np.maximum(eigenvalues, 0))

    def rotate(self, values: Array) -> Array:
        """Convert rows of effects, or of loadings on them."""
        return np.hstack([values[:, ~self.mask], multiply_matrices(values[:, self.mask], self.rotation)])

    def build_equations(self, design: Array, response: Array, origin: Array, count: int, rss: float) -> NormalEquations:
        """As ``NormalEquations.from_rows``, in the rotated coordinates."""
        others, residuals = design[:, ~self.mask], response - design @ origin
        gram, cross = np.hsplit(self.rotate(others.T @ design), [others.shape[1]])
        right_hand_side, origin = self.rotate(np.array([residuals @ design, origin]))
        level_grams, rss = self.eigenvalues[None, None], float(residuals @ residuals + rss)
        return NormalEquations(gram, level_grams, cross.T.copy(), right_hand_side, rss, origin, count, None)


class WideBlockSolver(DenseSolver):
    def __init__(self, equations: NormalEquations, effect_map: EffectMap, layout: Layout, block: WideBlock) -> None:
        super().__init__(equations, effect_map._replace(dense=block.rotate(effect_map.dense)))
        self.block, self._block_index = block, layout.block_of[block.mask][0]
        self._layout = Layout(layout.block_of[~block.mask], ((len(block.rotation), 1),))

    def condition(self, prior: GaussianPrior, noise_sd: Array) -> DenseConditional:
        root = np.exp(prior.log_block_sds[:, self._block_index, None, None])
        return super().condition(GaussianPrior(self._layout, prior.log_block_sds, [root]), noise_sd)

    def restore_effects(self, coordinates: Array) -> Array:
        mask, rotation = self.block.mask, self.block.rotation
        effects, (others, rotated) = np.empty_like(coordinates), np.hsplit(coordinates, [-len(rotation)])
        effects[:, ~mask], effects[:, mask] = others, rotated @ rotation.T
        return effects
