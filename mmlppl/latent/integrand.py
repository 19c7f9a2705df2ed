"""The joint density of the rows and the hyperparameters, with the effects integrated out."""

import numpy as np

from mmlppl.arrays import Array, iter_row_blocks
from mmlppl.latent.prior import LatentPrior
from mmlppl.solvers.base import ConditionalGaussian, GaussianSolver
from mmlppl.terms.hyperparameters import NOISE_INDEX


class Integrand[Conditional: ConditionalGaussian]:
    def __init__(self, prior: LatentPrior, solver: GaussianSolver[Conditional]) -> None:
        self.prior, self.space, self.solver = prior, prior.space, solver

    def compute_noise_sd(self, points: Array) -> Array:
        return np.exp(points[:, NOISE_INDEX])

    def condition(self, points: Array) -> Conditional:
        return self.solver.condition(self.prior.build_gaussian(points), self.compute_noise_sd(points))

    def estimate_flop_count(self) -> float:
        """Of one node."""
        return self.solver.estimate_flop_count() + self.prior.estimate_flop_count()  # type: ignore[attr-defined]

    def split_nodes(self, count: int) -> list[slice]:
        """Return chunks of nodes that are small enough to condition on at once."""
        return list(iter_row_blocks(count, self.solver.node_size // 2))

    def compute_log_evidence(self, points: Array) -> Array:
        return self.condition(points).log_evidence

    def compute_log_joint(self, points: Array) -> Array:
        with np.errstate(all="ignore"):
            parts = [self.compute_log_evidence(points[chunk]) for chunk in self.split_nodes(len(points))]
            return np.fmax(np.concatenate(parts) + self.space.compute_log_prior(points), -np.inf)
