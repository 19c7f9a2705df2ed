"""Vectorised Metropolis steps between regions that NUTS rarely connects.

Each step leaves the posterior invariant, so it cannot move the draws' distribution away from it. A draw whose
proposals are all rejected stays in its chain, so R-hat still detects poor mixing.
"""

from collections.abc import Callable, Sequence

import numpy as np

from mmlppl.arrays import Array
from mmlppl.backend.density import Chains, Density
from mmlppl.backend.forms import Move
from mmlppl.bridging.proposal import fit_proposal, get_max_component_count

_MOVE_STEPS, _INDEPENDENCE_STEPS, _MAX_COMPONENT_COUNT, _SEGMENT_COUNT = 4, 8, 8, 20
_EM_TOLERANCE = 0.05  # nats; a tighter fit barely raises the acceptance rate
_LEAPFROG_STEPS, _MIN_STEP_SIZE, _MAX_STEP_SIZE = 10, 0.12, 0.6


def estimate_acceptance_rate(density: Density, moves: Sequence[Move], points: Array, rng: np.random.Generator) -> float:
    """Return the fraction of ``points`` changed by one pass of ``moves``."""
    return float((apply_moves(density, moves, points, rng)[0] != points).any(axis=1).mean())


def apply_moves(
    density: Density, moves: Sequence[Move], points: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Apply ``moves`` in sequence. Return the new points and their log densities."""
    points, log_densities = points.copy(), density(points)
    for move in moves:
        candidates, log_factors = move(points, rng)
        candidate_log_densities, is_feasible = np.full(len(points), -np.inf), log_factors > -np.inf
        candidate_log_densities[is_feasible] = density(candidates[is_feasible])
        accepted = _sample_acceptance(candidate_log_densities - log_densities + log_factors, rng)
        points[accepted], log_densities[accepted] = candidates[accepted], candidate_log_densities[accepted]
    return points, log_densities


def apply_jumps(
    density: Density, moves: Sequence[Move], relabel: Callable[[Array], Array], chains: Chains, rng: np.random.Generator
) -> Chains:
    """Apply ``moves``, which reach unvisited modes, then independence proposals fitted to the draws."""
    n_chains, n_draws, _ = chains.points.shape
    points, log_densities = apply_moves(density, [*moves] * _MOVE_STEPS, chains.flat, rng)
    points = relabel(points)
    # A proposal is biased towards its training draws, so odd and even segments are fitted to each other.
    in_odd_segment = np.tile(np.arange(n_draws) * min(_SEGMENT_COUNT, n_draws) // n_draws % 2 == 1, n_chains)
    for mask in (in_odd_segment, ~in_odd_segment):
        component_count = int(np.clip(get_max_component_count(points[~mask]), 1, _MAX_COMPONENT_COUNT))
        proposal = fit_proposal(points[~mask], True, component_count, int(rng.integers(2**31)), _EM_TOLERANCE)
        indices = np.flatnonzero(mask)
        log_weights = log_densities[indices] - proposal.logpdf(points[indices])
        for _ in range(_INDEPENDENCE_STEPS):
            candidates = proposal.sample(len(indices), rng)
            candidate_log_densities = density(candidates)
            candidate_log_weights = candidate_log_densities - proposal.logpdf(candidates)
            accepted = _sample_acceptance(candidate_log_weights - log_weights, rng)
            if accepted.any():
                accepted[accepted] = has_canonical_labels(relabel, candidates[accepted])
            points[indices[accepted]], log_densities[indices[accepted]], log_weights[accepted] = (
                candidates[accepted],
                candidate_log_densities[accepted],
                candidate_log_weights[accepted],
            )
    statistics = chains.statistics | {"logp": log_densities.reshape(n_chains, n_draws)}
    return Chains(points.reshape(chains.points.shape), statistics)


def apply_hmc_step(density: Density, chains: Chains, rng: np.random.Generator) -> Chains:
    """Run a short Hamiltonian trajectory from every draw, to move those at which all jumps are rejected."""
    points = chains.flat.copy()
    log_densities, gradients = density.evaluate_with_gradient(points)
    # For a Gaussian, the median absolute gradient is 0.67 divided by the conditional sd.
    sds = 0.67 / np.median(np.abs(gradients), axis=0)
    step_sizes = sds * np.exp(rng.uniform(np.log(_MIN_STEP_SIZE), np.log(_MAX_STEP_SIZE), (len(points), 1)))
    candidates, momenta = points.copy(), rng.standard_normal(points.shape)
    initial_log_joint = log_densities - (momenta**2).sum(axis=1) / 2
    with np.errstate(over="ignore", invalid="ignore"):  # divergent trajectories are rejected
        for _ in range(_LEAPFROG_STEPS):
            momenta += step_sizes * gradients / 2
            candidates += step_sizes * momenta
            candidate_log_densities, gradients = density.evaluate_with_gradient(candidates)
            momenta += step_sizes * gradients / 2
        accepted = _sample_acceptance(candidate_log_densities - (momenta**2).sum(axis=1) / 2 - initial_log_joint, rng)
    points[accepted], log_densities[accepted] = candidates[accepted], candidate_log_densities[accepted]
    statistics = chains.statistics | {"logp": log_densities.reshape(chains.points.shape[:2])}
    return Chains(points.reshape(chains.points.shape), statistics)


def has_canonical_labels(relabel: Callable[[Array], Array], points: Array) -> Array:
    """Return a mask of the points that ``relabel`` leaves unchanged."""
    return (relabel(points) == points).all(axis=1)


def _sample_acceptance(log_ratios: Array, rng: np.random.Generator) -> Array:
    """Return the Metropolis acceptance mask. A non-finite log ratio, from overflow in the tails, is rejected."""
    return np.isfinite(log_ratios) & (-rng.standard_exponential(len(log_ratios)) < log_ratios)
