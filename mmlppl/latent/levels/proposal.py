"""A proposal for the hyperparameters and the outer effects, on a likelihood whose group effects are integrated out.

Laplace's method supplies its shape cheaply. A few evaluations of the true integral then correct its mode and curvature,
which are far off where groups are small.
"""

import numpy as np

from mmlppl.arrays import Array
from mmlppl.integrators.differences import differentiate
from mmlppl.integrators.sobol import WeightedNodes
from mmlppl.latent.importance_proposals import NestedSampler
from mmlppl.latent.laplace import Expansion, LaplaceIntegrand, Mode
from mmlppl.latent.levels.integrator import LevelIntegrator, Marginal, count_nodes
from mmlppl.latent.levels.nesting import Nesting
from mmlppl.latent.proposal import HyperparameterProposal

_MAX_ROUND_COUNT = 15
_TARGET_VARIANCE = 0.08
"""Of the log likelihood's estimate. It costs about that fraction of the effective sample size."""
_MIN_EFFICIENCY = 0.5
_MIN_STEP, _MAX_STEP, _MIN_RANGE = 0.03, 0.6, 0.7
"""In the hyperparameters' logarithms: of the differences, and of the region in which a correction applies."""


class MarginalIntegrand(LaplaceIntegrand):
    """It adds a quadratic to Laplace's log evidence, and a linear function to the outer effects' mean."""

    def __init__(self, previous: LevelIntegrator, expansion: Expansion, proposal: HyperparameterProposal) -> None:
        super().__init__(previous.integrand.observations, previous.integrand.prior, expansion)
        self.levels = LevelIntegrator(previous.nesting, self, previous.rng, previous.rules)
        self._indices, self._outer = proposal.global_indices, previous.nesting.outer
        steps, size = np.clip(proposal.conditional_sds, _MIN_STEP, _MAX_STEP), len(self._indices)
        self._ranges = np.maximum(3 * steps, _MIN_RANGE)
        points = self._build_points(np.vstack([np.zeros(size), np.diag(steps)]))
        shifts = self._compute_newton_steps(points)
        self._offset = shifts[0]
        self._slopes = (shifts[1:] - shifts[0]) / np.diag(self._compute_displacements(points[1:]))[:, None]
        self._gradient, self._curvature = np.zeros(size), np.zeros((size, size))
        if size:
            self._gradient, self._curvature = differentiate(self._compute_discrepancy, np.zeros(size), steps)

    def _build_points(self, displacements: Array) -> Array:
        points = np.tile(self.expansion.point, (len(displacements), 1))
        points[:, self._indices] += displacements
        return points

    def _compute_displacements(self, points: Array) -> Array:
        """Return the displacements from the expansion's point, which level off beyond the corrections' range."""
        return self._ranges * np.tanh((points - self.expansion.point)[:, self._indices] / self._ranges)

    def _compute_newton_steps(self, points: Array) -> Array:
        conditional = self.condition(points)
        _, effects, derivatives = average_derivatives(self.levels, points, conditional.mean[:, self._outer])
        gradients = np.array([self.observations.compute_gradient(values) for values in np.moveaxis(derivatives, -1, 0)])
        gradients -= conditional.prior.multiply_precision(effects)
        return np.nan_to_num(conditional.solve(gradients)[:, self._outer])

    def _compute_discrepancy(self, displacements: Array) -> Array:
        """Of Laplace's log evidence from one that integrates the group effects."""
        points = self._build_points(displacements)
        outer, log_volume = self.transform_to_outer(points, np.zeros((len(points), 1, len(self._outer))))
        log_evidence = self.levels.integrate_rows(points, outer[:, 0], mode="smooth").log_likelihood + log_volume
        log_evidence += self.compute_outer_log_prior(points, outer[:, 0])
        return log_evidence + self.space.compute_log_prior(points) - self.compute_log_joint(points)

    def compute_log_evidence(self, points: Array) -> Array:
        displacements = self._compute_displacements(points)
        correction = ((self._gradient - displacements @ self._curvature / 2) * displacements).sum(axis=1)
        # An averaged expansion has the right gradient only in its own quadratic, so that stands for the likelihood.
        conditional = self.condition(points)
        gain = (conditional.equations.rss - conditional.compute_rss()) / (2 * conditional.noise_variance)
        if self.has_free_parameters:
            gain += self.observations.compute_log_likelihood(points, np.tile(self.expansion.effects, (len(points), 1)))
        return gain + conditional.log_occam_factor + correction

    def transform_to_outer(self, points: Array, standard: Array) -> tuple[Array, Array]:
        """Map standard values, node by draw by effect, to outer effects. Also return each node's log Jacobian."""
        outer, log_volume = np.empty_like(standard), np.empty(len(points))
        for chunk in self.split_nodes(len(points)):
            conditional = self.condition(points[chunk])
            root = conditional.compute_marginal_root(np.flatnonzero(np.isin(conditional.outer, self._outer)))
            outer[chunk] = conditional.mean[:, None, self._outer] + standard[chunk] @ root.mT
            log_volume[chunk] = np.log(np.abs(np.einsum("nii->ni", root))).sum(axis=1)
        return outer + (self._offset + self._compute_displacements(points) @ self._slopes)[:, None], log_volume

    def compute_outer_log_prior(self, points: Array, outer: Array) -> Array:
        return self.prior.compute_log_density(
            points, outer, [grouping.term_index for grouping in self.levels.nesting.groupings]
        )


def average_derivatives(levels: LevelIntegrator, points: Array, outer: Array) -> Marginal:
    """Return the integrated effects' means, with the rows' derivatives on average over those effects."""

    def compute_derivatives(_: Array, y: Array, linear: Array, arguments: dict[str, Array]) -> Array:
        return np.nan_to_num(levels.integrand.observations.compute_derivatives(y, linear, **arguments), copy=False)

    return levels.integrate_rows(points, outer, compute_derivatives, mode="smooth")


class MarginalSampler(NestedSampler):
    """Hyperparameters from their proposal, outer effects from a Student-t, and group effects from their nodes."""

    integrand: MarginalIntegrand
    min_pilot_efficiency = 0.0

    def _get_shape(self, integrand: MarginalIntegrand) -> tuple[int, int]:
        return len(integrand.levels.nesting.outer), 2 if len(integrand.prior.layout.outer) > 60 else 1

    @property
    def evaluation_count(self) -> int:
        """Of a row's density, for one draw."""
        return len(self.integrand.observations.y) * count_nodes(self.integrand.levels.rules)

    def _transform_to_effects(self, points: Array, standard: Array) -> tuple[Array, Array]:
        return self.integrand.transform_to_outer(points, standard)

    def _compute_weights(self, points: Array, effects: Array, log_density: Array) -> WeightedNodes:
        integrand, outer = self.integrand, np.nan_to_num(effects)
        with np.errstate(all="ignore"):
            log_joint, effects, _ = integrand.levels.integrate_rows(points, outer, mode="sample")
            log_joint += integrand.space.compute_log_prior(points) + integrand.compute_outer_log_prior(points, outer)
            return WeightedNodes(points, np.nan_to_num(effects, copy=False), np.fmax(log_joint - log_density, -np.inf))


def adapt_marginal_sampler(mode: Mode, nesting: Nesting, rng: np.random.Generator) -> MarginalSampler:
    """Expand the likelihood about the effects' posterior means and find the corrected mode, until it converges."""
    levels, proposal = LevelIntegrator(nesting, mode.integrand, rng), mode.proposal
    outer = mode.conditional.mean[:, nesting.outer]
    for round_index in range(_MAX_ROUND_COUNT):
        point = proposal.reference
        with np.errstate(all="ignore"):
            levels.refine_rules(point, outer[0], _TARGET_VARIANCE)
            _, effects, derivatives = average_derivatives(levels, point[None], outer)
            integrand = MarginalIntegrand(levels, Expansion(point, effects[0], derivatives[..., 0]), proposal)
            levels, proposal = integrand.levels, HyperparameterProposal(integrand, point, proposal.axes)
            outer = integrand.transform_to_outer(proposal.reference[None], np.zeros((1, *outer.shape)))[0][0]
        step = np.linalg.solve(proposal.axes, (proposal.reference - point)[proposal.global_indices])
        if round_index and np.linalg.norm(step) < 0.7:
            break
    sampler = MarginalSampler(integrand, proposal, rng)
    if sampler.pilot.efficiency > _MIN_EFFICIENCY or not sampler.pilot.effective_size:
        return sampler
    with np.errstate(all="ignore"):  # the variance estimate can miss rare, large errors
        levels.refine_rules(proposal.reference, outer[0], _TARGET_VARIANCE / 4)
    if sampler.pilot.effective_size > 50:
        proposal.adapt(sampler.pilot.points, sampler.pilot.weights)
    return MarginalSampler(integrand, proposal, rng)
