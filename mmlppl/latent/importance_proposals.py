"""Proposals for the hyperparameters and the effects together, each of which adapts to a pilot sample."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from mmlppl.arrays import Array
from mmlppl.integrators.sobol import SobolSampler, WeightedNodes, resample_indices
from mmlppl.integrators.standard import StandardProposal
from mmlppl.latent.laplace import Expansion, LaplaceIntegrand, Mode
from mmlppl.latent.proposal import HyperparameterProposal

PILOT_SIZE = 512
_GOOD_EFFICIENCY, _MAX_JOINT_DIMENSION = 0.6, 10


class ImportanceSampler(ABC):
    standard = StandardProposal()
    min_pilot_efficiency = _GOOD_EFFICIENCY
    """Below this the pilot is used for adaptation, and so not for the result."""

    def __init__(self, integrand: LaplaceIntegrand) -> None:
        self.integrand = integrand
        self._standard_draws: list[Array] = []
        self.pilot = self._draw_nodes(PILOT_SIZE)
        self._unused_pilot = self.pilot if self.pilot.efficiency > self.min_pilot_efficiency else None

    @abstractmethod
    def _draw_nodes(self, count: int) -> WeightedNodes: ...

    def sample(self, count: int) -> WeightedNodes:
        """The pilot is included if it was so efficient that no adaptation depended on it."""
        pilot, self._unused_pilot = self._unused_pilot, None
        if pilot is None:
            return self._draw_nodes(count)
        return pilot if count == PILOT_SIZE else pilot.concatenate(self._draw_nodes(count - PILOT_SIZE))

    def use_heavy_tails(self) -> None:
        self.standard, self._unused_pilot = replace(self.standard, df=3), None

    def adapt(self, nodes: WeightedNodes) -> None:
        """``nodes`` are all the draws since the last adaptation."""
        values, self._standard_draws = np.concatenate(self._standard_draws)[-len(nodes.points) :], []
        self.standard = self.standard.adapt(values, _temper_weights(nodes))

    def _draw_standard(self, uniforms: Array) -> tuple[Array, Array]:
        """Return node by draw by effect, and a log density for each draw as draw by node."""
        standard, log_density = self.standard.transform(uniforms)
        self._standard_draws.append(flatten_by_draw(standard))
        return standard, log_density.T

    def _compute_weights(self, points: Array, effects: Array, log_density: Array) -> WeightedNodes:
        prior, effects = self.integrand.prior, np.nan_to_num(effects)
        with np.errstate(all="ignore"):
            log_joint = prior.space.compute_log_prior(points) + prior.compute_log_density(points, effects)
            log_joint += self.integrand.observations.compute_log_likelihood(points, effects)
            return WeightedNodes(points, effects, np.fmax(log_joint - log_density, -np.inf))


def flatten_by_draw(values: Array) -> Array:
    """All first draws, then all second ones, so that a draw's index still determines its replicate."""
    return values.swapaxes(0, 1).reshape(-1, values.shape[-1])


class NestedSampler(ImportanceSampler):
    """Hyperparameters from their proposal, and then the effects from a Student-t about their Gaussian approximation."""

    def __init__(self, integrand: LaplaceIntegrand, proposal: HyperparameterProposal, rng: np.random.Generator) -> None:
        self.proposal, (self.size, self.draws_per_node) = proposal, self._get_shape(integrand)
        self._uniforms = SobolSampler(proposal.dimension + self.draws_per_node * (self.size + 1), rng)
        super().__init__(integrand)

    def _get_shape(self, integrand: Any) -> tuple[int, int]:
        """Return the number of effects to draw, and of draws at each node, which costs more than a draw."""
        size = integrand.prior.layout.size
        return size, 4 if size > 6 or integrand.observations.likelihood.couples_parameters else 1

    def _draw_nodes(self, count: int) -> WeightedNodes:
        uniforms, dimension = self._uniforms.sample(count // self.draws_per_node), self.proposal.dimension
        points, log_density = self.proposal.transform(uniforms[:, :dimension])
        standard, log_standard = self._draw_standard(
            uniforms[:, dimension:].reshape(len(points), self.draws_per_node, -1)
        )
        with np.errstate(all="ignore"):
            effects, log_volume = self._transform_to_effects(points, standard)
            log_density = (log_standard + log_density - log_volume).ravel()
        return self._compute_weights(np.tile(points, (self.draws_per_node, 1)), flatten_by_draw(effects), log_density)

    def _transform_to_effects(self, points: Array, standard: Array) -> tuple[Array, Array]:
        """Also return each node's log Jacobian."""
        effects, log_volume, varies = np.empty_like(standard), np.empty(len(points)), bool(self.proposal.dimension)
        for chunk in self.integrand.split_nodes(len(points)) if varies else [slice(None)]:
            conditional = self.integrand.condition(points[chunk] if varies else points[:1])
            by_node = standard[chunk].reshape(len(conditional.mean), -1, self.size)
            effects[chunk] = conditional.unwhiten(by_node).reshape(-1, self.draws_per_node, self.size)
            log_volume[chunk] = conditional.log_volume
        return effects, log_volume


class JointSampler(ImportanceSampler):
    """One Student-t with the moments of an earlier pilot, for a small posterior that is far from its approximation."""

    standard = StandardProposal(df=6)

    def __init__(self, previous: ImportanceSampler, rng: np.random.Generator) -> None:
        pilot, weights = previous.pilot, _temper_weights(previous.pilot)
        values = np.hstack([pilot.points[:, previous.integrand.space.free], pilot.effects])
        self.centre = weights @ values
        triangle = np.linalg.qr((values - self.centre) * np.sqrt(weights)[:, None], mode="r")
        self.root = triangle * (1 if pilot.efficiency > 0.1 else 1.5)
        self._uniforms = SobolSampler(len(self.centre) + 1, rng)
        super().__init__(previous.integrand)

    def _draw_nodes(self, count: int) -> WeightedNodes:
        space = self.integrand.space
        standard, (log_density,) = self._draw_standard(self._uniforms.sample(count)[:, None])
        free_values, effects = np.hsplit(self.centre + standard[:, 0] @ self.root, [len(space.free)])
        with np.errstate(divide="ignore"):
            log_volume = np.log(np.abs(np.diag(self.root))).sum()
        return self._compute_weights(space.complete(free_values), effects, log_density - log_volume)


def adapt_sampler(mode: Mode, rng: np.random.Generator) -> ImportanceSampler:
    best: ImportanceSampler = _adapt_derivatives(NestedSampler(mode.integrand, mode.proposal, rng), rng)
    trial, dimension = best, mode.integrand.prior.layout.size + mode.proposal.dimension
    if best.pilot.efficiency > _GOOD_EFFICIENCY or dimension > _MAX_JOINT_DIMENSION:
        return best
    for _ in range(30):
        if not trial.pilot.effective_size:
            break
        previous_efficiency, trial = trial.pilot.efficiency, JointSampler(trial, rng)
        # One Student-t can miss a funnel's neck without showing it, so it must be clearly better.
        best = trial if trial.pilot.efficiency > 1.3 * best.pilot.efficiency else best
        if previous_efficiency > 0.1 and trial.pilot.efficiency < 1.1 * previous_efficiency:
            break
    return best


def _adapt_derivatives(best: NestedSampler, rng: np.random.Generator) -> NestedSampler:
    """Derivatives averaged over a pilot's draws suit a skewed posterior better than those at its mode."""
    for _ in range(3):
        pilot, observations, prior = best.pilot, best.integrand.observations, best.integrand.prior
        if pilot.efficiency > _GOOD_EFFICIENCY or not pilot.effective_size:
            break
        indices = resample_indices(_temper_weights(pilot), 128)
        integrand = LaplaceIntegrand(
            observations, prior, Expansion.from_draws(observations, pilot.points[indices], pilot.effects[indices])
        )
        proposal = HyperparameterProposal(integrand, best.proposal.reference)
        if pilot.effective_size > 50:
            proposal.adapt(pilot.points, pilot.weights)
        trial = NestedSampler(integrand, proposal, rng)
        if trial.pilot.efficiency < 1.1 * pilot.efficiency:
            return trial if trial.pilot.efficiency > pilot.efficiency else best
        best = trial
    return best


def _temper_weights(nodes: WeightedNodes) -> Array:
    """Flatten the weights until enough draws are effective."""
    while nodes.effective_size < min(60, np.isfinite(nodes.log_ratios).sum() / 2):
        nodes = nodes._replace(log_ratios=0.7 * nodes.log_ratios)
    return nodes.weights
