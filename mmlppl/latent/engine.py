"""The solvers and proposals for one model on one table. Each is built when a method first needs it."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from mmlppl.arrays import Array, compute_column_norms
from mmlppl.errors import require_not_none
from mmlppl.latent.correlated_integrand import CorrelatedIntegrand, CorrelatedRows
from mmlppl.latent.integrand import Integrand
from mmlppl.latent.laplace import Mode, find_modes
from mmlppl.latent.model import LatentModel
from mmlppl.latent.observations import Observations
from mmlppl.latent.prior import LatentPrior
from mmlppl.latent.proposal import HyperparameterProposal
from mmlppl.latent.quadrature_posterior import QuadraturePosterior
from mmlppl.priors import Jeffreys
from mmlppl.solvers.dense import DenseConditional, DenseSolver
from mmlppl.solvers.dual import DualSolver
from mmlppl.solvers.factor import Projection
from mmlppl.solvers.loadings import Loadings
from mmlppl.solvers.normal_equations import NormalEquations
from mmlppl.solvers.sparse import build_grouped_solver
from mmlppl.solvers.spectral import SpectralSolver
from mmlppl.solvers.wide_block import WideBlock, WideBlockSolver

_MIN_WIDE_BLOCK_SIZE = 100


class Engine:
    def __init__(
        self,
        latent: LatentModel,
        projection: Projection,
        build_observations: Callable[[], Observations],
        build_correlated_rows: Callable[[Observations], CorrelatedRows] | None = None,
    ):
        self.latent, self.projection, self._build_observations = latent, projection, build_observations
        self.layout, self._build_correlated_rows = latent.prior.layout, build_correlated_rows

    @cached_property
    def prior(self) -> LatentPrior:
        """The model's prior, with the scales that are set by the evidence as numbers."""
        prior = self.latent.prior
        if not (indices := prior.space.tuned_indices):
            return prior
        if prior.single_scale_index is not None:
            return QuadraturePosterior(prior, self.spectral_solver).tune().prior
        # The global scales' mode, with the local ones integrated out.
        flat = prior.with_space(prior.space.replace_priors(dict.fromkeys(indices, Jeffreys())))
        mode = HyperparameterProposal(Integrand(flat, self.dense_solver), self.initial_point).reference
        return prior.with_space(prior.space.fix_tuned(mode))

    @cached_property
    def observations(self) -> Observations:
        return self._build_observations()

    @cached_property
    def modes(self) -> list[Mode]:
        """Best first."""
        return find_modes(self.observations, self.prior)

    @cached_property
    def spectral_solver(self) -> SpectralSolver:
        return SpectralSolver(self.projection, self.latent.effect_maps[0])

    @cached_property
    def quadrature(self) -> QuadraturePosterior:
        return QuadraturePosterior(self.prior, self.spectral_solver)

    @cached_property
    def dual_solver(self) -> DualSolver:
        return DualSolver(self.projection, self.latent.effect_maps[0])

    @cached_property
    def reduced_rows(self) -> tuple[Array, Array]:
        """The factor's rows, as a regression on the dense effects."""
        design, effect_map = self.projection.design, self.latent.effect_maps[0]
        return design @ effect_map.dense, self.projection.response - design @ effect_map.centre

    @cached_property
    def wide_block(self) -> WideBlock | None:
        """Under a tail weight the block's scale needs its cavity, which only the plain dense solver gives."""
        sizes = np.bincount(self.layout.block_of)
        if (
            self.layout.group_shapes
            or self.layout.process_blocks
            or self.latent.noise_structure
            or self.latent.prior.fixed_terms.declared.tail_weight
        ):
            return None
        if sizes.max() < max(_MIN_WIDE_BLOCK_SIZE, self.layout.size / 3):
            return None
        return WideBlock.from_design(self.reduced_rows[0], self.layout.block_of == sizes.argmax())

    def build_dense_solver(self, equations: NormalEquations, block: WideBlock | None) -> DenseSolver:
        effect_map = self.latent.effect_maps[0]
        if block:
            return WideBlockSolver(equations, effect_map, self.layout, block)
        return build_grouped_solver(equations, self.layout, effect_map)

    def _build_equations(self, dense_origin: Array, block: WideBlock | None) -> NormalEquations:
        (design, response), sums = self.reduced_rows, (self.projection.row_count, self.projection.rss)
        if block:
            return block.build_equations(design, response, dense_origin, *sums)
        origin = np.pad(dense_origin, (0, self.layout.size - len(dense_origin)))
        if self.layout.group_shapes:
            return NormalEquations.from_rows(self.layout, *self.observations.build_gaussian_regression(), origin)
        return NormalEquations.from_rows(self.layout, Loadings(design), response, origin, *sums)

    @cached_property
    def dense_solver(self) -> DenseSolver:
        return self.build_dense_solver(self._build_equations(self._rough_fit[0], self.wide_block), self.wide_block)

    def condition_densely(self, point: Array) -> DenseConditional:
        """In the coordinates of the effects themselves, even where there is a wide block."""
        if self.latent.noise_structure:
            return self.proposal.integrand.condition(point[None])
        solver = DenseSolver(self._build_equations(self._rough_fit[0], None)) if self.wide_block else self.dense_solver
        return Integrand(self.prior, solver).condition(point[None])

    @cached_property
    def _rough_fit(self) -> tuple[Array, float]:
        """The dense effects under a wide ridge, and a noise sd."""
        prior, projection, (design, response) = self.latent.prior, self.projection, self.reduced_rows
        total_weight, df = projection.row_count * prior.typical_weight, projection.row_count - projection.rank
        size = np.sqrt((projection.rss + response @ response) / total_weight) or 1.0
        noise_sd = float((np.sqrt(projection.rss / df) if df > 4 else 0.0) or size / 2)
        if not self.wide_block:
            units = 10 * size * np.sqrt(total_weight) / compute_column_norms(design) * ~self.layout.is_process
            left, singular, right = np.linalg.svd(design * units, full_matrices=False)
            return units * (singular / (singular**2 + noise_sd**2) * (response @ left) @ right), noise_sd
        effects = np.zeros(design.shape[1])
        equations = self._build_equations(effects, self.wide_block)
        integrand = Integrand(prior, self.build_dense_solver(equations, self.wide_block))
        for _ in range(3):  # each pass widens the scales to cover the last estimate
            mean = integrand.condition(prior.find_initial_point(10 * effects, noise_sd)[None]).mean
            effects = integrand.solver.restore_effects(mean)[0] if np.isfinite(mean).all() else effects
        return effects, noise_sd

    @cached_property
    def initial_point(self) -> Array:
        return self.latent.prior.find_initial_point(*self._rough_fit)

    @cached_property
    def proposal(self) -> HyperparameterProposal:
        """Under Gaussian noise."""
        start = self.prior.space.complete(self.initial_point[None, self.prior.space.free])[0]
        if not self.latent.noise_structure:
            return HyperparameterProposal(Integrand(self.prior, self.dense_solver), start)
        origin = np.pad(self._rough_fit[0], (0, self.layout.size - len(self._rough_fit[0])))
        rows = require_not_none(self._build_correlated_rows)(self.observations)
        return HyperparameterProposal(CorrelatedIntegrand(self.prior, rows, origin), start)
