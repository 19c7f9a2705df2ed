"""Estimate the masses of the modes that the chains visit, by bridge sampling in each."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from mmlppl.arrays import Array, log_sum_exp
from mmlppl.backend.density import Chains, Density
from mmlppl.bridging.bridge import solve_bridge
from mmlppl.bridging.proposal import select_proposal
from mmlppl.errors import ModelError
from mmlppl.progress import iter_with_progress

_MAX_REGION_COUNT = 8
_MAX_ERROR, _NEGLIGIBLE_ERROR = 0.05, 0.002
_OPERATION_BUDGET = 200_000_000  # multiplications to spend on a mode whose error matters
_INITIAL_PROPOSAL_COUNT, _MAX_PROPOSAL_COUNT = 2000, 20_000
_MIN_REGION_DRAW_COUNT = 20
_TARGET_VARIANCE = 1.0  # a variance of the log ratio of density to proposal
_DEFAULT_SEGMENT_COUNT, _MAX_SEGMENT_COUNT = 4, 6

RegionAssigner = Callable[[Array], Array]
"""Maps points to the indices of their modes' regions."""


class ModeMasses(NamedTuple):
    masses: Array
    assign_regions: RegionAssigner
    error: float
    """The standard error that the estimated masses add to the log evidence."""


def estimate_mode_masses(density: Density, labelled: Density, chains: Chains, rng: np.random.Generator) -> ModeMasses:
    """Raise ``ModelError`` if the draws have one mode, or if the masses' error reaches ``_MAX_ERROR``.

    ``labelled`` is ``density`` restricted to the labelling of the draws.

    Chains are split into segments, since they can switch modes. In high dimensions short segments may not suffice
    to fit a proposal, and longer ones are then tried.
    """
    _, n_draws, n_dim = chains.points.shape
    n_segments = int(np.clip(n_draws // (20 * n_dim), 1, _MAX_SEGMENT_COUNT))
    if n_segments < _DEFAULT_SEGMENT_COUNT:
        with suppress(ModelError):
            return _estimate_from_segments(density, labelled, chains, _DEFAULT_SEGMENT_COUNT, rng)
    return _estimate_from_segments(density, labelled, chains, n_segments, rng)


def group_chains_by_mode(points: Array) -> list[list[int]]:
    """Chains whose means are within each other's spread share a mode."""
    means, sds = points.mean(axis=1), points.std(axis=1)
    is_near = (np.abs(means[:, None] - means) < 0.7 * np.hypot(sds[:, None], sds)).all(axis=2)
    groups: dict[int, list[int]] = {}
    for chain in range(len(points)):
        groups.setdefault(next((first for first in groups if is_near[chain, first]), chain), []).append(chain)
    return list(groups.values())


def _estimate_from_segments(
    density: Density, labelled: Density, chains: Chains, n_segments: int, rng: np.random.Generator
) -> ModeMasses:
    """Partition the space into one region per group of similar chain segments, and estimate the regions' masses."""
    _, n_draws, n_dim = chains.points.shape
    length = n_draws // n_segments
    segments, half = chains.points[:, : n_segments * length].reshape(-1, length, n_dim), length // 2
    groups = sorted(group_chains_by_mode(segments), key=len, reverse=True)[:_MAX_REGION_COUNT]
    if half < 2 * n_dim or len(groups) < 2:
        raise ModelError("There are too few draws, or they show one mode.")
    fitted = (
        select_proposal(segments[group, :half].reshape(-1, n_dim), density, rng, _TARGET_VARIANCE) for group in groups
    )
    proposals = list(iter_with_progress(fitted, len(groups), "Describing the modes"))

    def assign_regions(points: Array) -> Array:
        return np.argmax([proposal.logpdf(points) for proposal in proposals], axis=0)

    held_out = segments[:, half:].reshape(-1, n_dim)
    regions = assign_regions(held_out)

    def estimate_log_mass(region: int, n_candidates: int) -> tuple[float, float]:
        proposal, region_draws = proposals[region], held_out[regions == region]
        if len(region_draws) < _MIN_REGION_DRAW_COUNT:
            return -np.inf, 0.0
        candidates = proposal.sample(n_candidates, rng)
        log_ratios = np.where(
            assign_regions(candidates) == region, labelled(candidates) - proposal.logpdf(candidates), -np.inf
        )
        log_ratios[~np.isfinite(log_ratios)] = -np.inf
        return solve_bridge((density(region_draws) - proposal.logpdf(region_draws))[None], log_ratios)

    estimates = np.array([estimate_log_mass(region, _INITIAL_PROPOSAL_COUNT) for region in range(len(proposals))])
    n_candidates = max(4 * n_draws, min(_MAX_PROPOSAL_COUNT, _OPERATION_BUDGET // int(density.cost)))
    uncertain_regions = np.flatnonzero(_normalise_masses(*estimates.T)[1] > _NEGLIGIBLE_ERROR)
    for region in iter_with_progress(uncertain_regions.tolist(), len(uncertain_regions), "Weighing the modes"):
        estimates[region] = estimate_log_mass(region, n_candidates)

    masses, errors = _normalise_masses(*estimates.T)
    if not (error := float(np.linalg.norm(errors))) < _MAX_ERROR:
        raise ModelError("The modes' masses are too uncertain.")
    return ModeMasses(masses / masses.sum(), assign_regions, error)


def _normalise_masses(log_masses: Array, ses: Array) -> tuple[Array, Array]:
    masses = np.exp(log_masses - log_sum_exp(log_masses))
    return masses, np.minimum(masses, 1 - masses) * np.expm1(np.minimum(ses, 5))
