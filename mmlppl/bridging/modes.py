"""Sample a density that has symmetric labellings, and perhaps modes that differ by more than labels.

NUTS stays in the mode where it starts, so chains started in different modes hold them in the wrong proportions.
Each mode's mass is then estimated by bridge sampling, and the draws are resampled in those proportions.
Metropolis jumps then reach the unvisited modes and correct the remaining imbalance.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import cycle, islice

import numpy as np

from mmlppl.arrays import Array, select_spaced_indices
from mmlppl.backend.density import Chains, Density
from mmlppl.backend.forms import FastForm
from mmlppl.backend.sampling import diagnose_chains
from mmlppl.bridging.jumps import (
    apply_hmc_step,
    apply_jumps,
    apply_moves,
    estimate_acceptance_rate,
    has_canonical_labels,
)
from mmlppl.bridging.weighing import RegionAssigner, estimate_mode_masses, group_chains_by_mode
from mmlppl.errors import ModelError, format_list
from mmlppl.progress import iter_with_progress

_MAX_MODE_COUNT = 8
_MAX_LEAPFROG_STEPS = 1023  # the trajectory length at NUTS's maximum tree depth
_MAX_CONDITION_NUMBER = 50
_MIN_ACCEPTANCE_RATE, _MAX_ROUND_COUNT = 0.005, 20
_TRIAL_DRAW_COUNT = 4000  # distinguishes _MIN_ACCEPTANCE_RATE from twice that rate
_SEPARATED_R_HAT = 1.5  # above this, jumps alone are not expected to mix the chains
_REDUNDANT_COMPONENT_NOTE = (
    "A component can move from cluster to cluster, or empty, so the posterior has modes that are not relabellings "
    "of each other. Summaries average over them. Fewer components may do."
)

ChainRunner = Callable[[list[Array]], Chains]
"""Runs one chain from each start point."""


class MultimodalSampler:
    def __init__(self, density: Density, form: FastForm, rng: np.random.Generator) -> None:
        self.density, self.labelling, self.moves = density, form.labelling, form.moves
        self.modes = find_distinct_modes(density, form, rng)
        # With several modes the posterior is far from Gaussian, and a low-rank mass matrix makes NUTS diverge.
        self.adaptation = "low_rank" if len(self.modes) == 1 and _is_ill_conditioned(density, self.modes[0]) else "diag"
        self.labelled = density
        """The density restricted to the labelling of the draws."""
        self.relabel: Callable[[Array], Array] = lambda points: points
        self.notes: tuple[str, ...] = ()
        self._has_run = self.has_jumped = False
        self.share_error = 0.0
        """The standard error that the estimated mode masses add to the log evidence."""

    @property
    def has_several_modes(self) -> bool:
        return len(self.modes) > 1 or self.has_jumped

    def sample(self, draws: int, n_chains: int, rng: np.random.Generator, tune: int, target_accept: float) -> Chains:
        """Run NUTS from every mode. If the chains disagree, reweight the modes, then apply jumps if needed."""
        self.notes, self.share_error, self.has_jumped = (), 0.0, False
        run_chains = partial(self._run_chains, draws=draws, rng=rng, tune=tune, target_accept=target_accept)
        chains = self._relabel_chains(run_chains(self._get_start_points(n_chains)))
        if _has_stuck_chain(chains):
            return _thin_chains(chains, n_chains)  # not reweighted, so that R-hat detects the stuck chain

        has_redundant = self._has_redundant_component(chains, rng)
        diagnostics = diagnose_chains(chains)
        mixed, is_reweighted = diagnostics.mixed, False
        jumps_suffice = has_redundant and not self._has_run and diagnostics.r_hat < _SEPARATED_R_HAT
        if not mixed and not jumps_suffice:
            with suppress(ModelError):
                chains = self._relabel_chains(self._reweight_modes(chains, n_chains, run_chains, rng))
                mixed, is_reweighted = diagnose_chains(chains).mixed, True
        self._has_run = True

        chains = _thin_chains(chains, n_chains)
        if has_redundant or not mixed:
            with suppress(ModelError):
                chains = self._jump_until_mixed(chains, rng)
                self.has_jumped = True

        self._update_notes(chains, has_redundant, is_reweighted)
        return chains

    def rejuvenate_particles(self, density: Density, points: Array, rng: np.random.Generator) -> Array:
        """Return ``points`` after a few Metropolis steps on ``density``, which has the same coordinates."""
        points = self.relabel(apply_moves(density, self.moves, points, rng)[0])
        return apply_hmc_step(density, Chains(points[None], {}), rng).flat

    def _get_start_points(self, n_chains: int) -> list[Array]:
        """Return one start per mode, repeating the highest modes up to ``n_chains``."""
        return list(islice(cycle(self.modes), max(n_chains, len(self.modes))))

    def _run_chains(
        self, points: list[Array], draws: int, rng: np.random.Generator, tune: int, target_accept: float
    ) -> Chains:
        starts = [partial(_jitter_point, point) for point in points]
        return self.density.sample(
            draws, len(starts), rng, tune, starts, adaptation=self.adaptation, target_accept=target_accept
        )

    def _has_redundant_component(self, chains: Chains, rng: np.random.Generator) -> bool:
        """The family's moves are accepted only if a component is redundant."""
        trial_points = chains.flat[select_spaced_indices(len(chains.flat), _TRIAL_DRAW_COUNT)]
        return estimate_acceptance_rate(self.density, self.moves, trial_points, rng) > _MIN_ACCEPTANCE_RATE

    def _update_notes(self, chains: Chains, has_redundant: bool, is_reweighted: bool) -> None:
        if has_redundant:
            self.notes = (_REDUNDANT_COMPONENT_NOTE,)
        elif not is_reweighted and len(group_chains_by_mode(chains.points)) > 1 and not diagnose_chains(chains).mixed:
            self.notes = ("The posterior has modes that are not relabellings, and they could not be weighed.",)
        if self.has_jumped:
            self.notes += ("NUTS was followed by Metropolis jumps.",)

    def _jump_until_mixed(self, chains: Chains, rng: np.random.Generator) -> Chains:
        """Apply jumps until the chains mix, or until a longer NUTS run is projected to be faster."""
        shortfalls = [diagnose_chains(chains).shortfall]
        for round_index in iter_with_progress(range(_MAX_ROUND_COUNT), _MAX_ROUND_COUNT, "Jumping between modes"):
            if round_index and shortfalls[-1] > 1:
                chains = apply_hmc_step(self.density, chains, rng)
            chains = self._relabel_chains(apply_jumps(self.density, self.moves, self.relabel, chains, rng))
            shortfalls.append(diagnose_chains(chains).shortfall)
            # The proposals cover the modes found by the first round's moves only from the second round.
            if round_index and (shortfalls[-1] <= 1 or _extrapolate_shortfall(shortfalls) > 1.5):
                break
        return chains

    def _relabel_chains(self, chains: Chains) -> Chains:
        if self.labelling is not None:
            self.relabel = self.labelling(chains.flat[np.argsort(-chains.statistics["logp"].ravel())])
            self.labelled = self.density.restrict_domain(partial(has_canonical_labels, self.relabel))
        return chains._replace(points=self.relabel(chains.flat).reshape(chains.points.shape))

    def _reweight_modes(
        self, chains: Chains, n_chains: int, run_chains: ChainRunner, rng: np.random.Generator
    ) -> Chains:
        """Resample the draws in proportion to the modes' masses."""
        draws = chains.points.shape[1]
        masses, assign_regions, self.share_error = estimate_mode_masses(self.density, self.labelled, chains, rng)
        target_regions = rng.choice(len(masses), n_chains * draws, p=masses)
        chains = self._add_chains(
            chains, np.bincount(target_regions, minlength=len(masses)), assign_regions, run_chains, rng
        )

        if len(major_masses := np.sort(masses[masses > 0.01])[::-1]) > 1:
            self.notes = (
                f"The posterior has {len(major_masses)} modes that are not relabellings of each other, holding "
                f"{format_list(f'{mass:.0%}' for mass in major_masses)}. Summaries average over them.",
            )
        return _take_draws(
            chains, _select_draws_by_region(target_regions, assign_regions(chains.flat)).reshape(n_chains, draws)
        )

    def _add_chains(
        self,
        chains: Chains,
        target_counts: Array,
        assign_regions: RegionAssigner,
        run_chains: ChainRunner,
        rng: np.random.Generator,
    ) -> Chains:
        """Add chains in each region that has too few draws."""
        regions = assign_regions(chains.flat)
        deficits = 0.9 * target_counts - np.bincount(regions, minlength=len(target_counts))
        extra_chain_counts = np.ceil(deficits / chains.points.shape[1]).astype(int)
        starts: list[Array] = []
        for region in np.flatnonzero(extra_chain_counts > 0):
            starts.extend(rng.choice(chains.flat[regions == region], extra_chain_counts[region]))
        if not starts:
            return chains

        extra_chains = run_chains(starts)
        points = np.vstack([chains.points, self.relabel(extra_chains.flat).reshape(extra_chains.points.shape)])
        statistics = {
            name: np.vstack([values, extra_chains.statistics[name]]) for name, values in chains.statistics.items()
        }
        return Chains(points, statistics)


def find_distinct_modes(density: Density, form: FastForm, rng: np.random.Generator) -> list[Array]:
    """Optimise from each of the form's candidates. Return the distinct significant modes, highest first."""
    candidates = form.candidates(rng) if form.candidates else form.start(rng)[None]
    optimisations = (density.maximize_lbfgs(candidate, 150, 1e-8) for candidate in candidates)
    optima = sorted(
        iter_with_progress(optimisations, len(candidates), "Finding the modes"), key=lambda optimum: -optimum[1]
    )

    def is_same_mode(first: Array, second: Array) -> bool:
        pair = np.array([first, second])
        return bool(np.ptp(form.labelling(pair[:1])(pair) if form.labelling else pair, axis=0).max() < 0.3)

    modes = optima[:1]
    for point, log_density in optima[1:]:
        is_significant = log_density > modes[0][1] - 10 - density.n_dim / 4
        if is_significant and not any(
            mode_log_density - log_density < 0.5 and is_same_mode(mode, point) for mode, mode_log_density in modes
        ):
            modes.append((point, log_density))
    return [point for point, _ in modes[:_MAX_MODE_COUNT]]


def _is_ill_conditioned(density: Density, mode: Array) -> bool:
    """Return whether the scaled Hessian at ``mode`` is too ill-conditioned for a diagonal mass matrix."""
    perturbations = 1e-5 * np.eye(len(mode))
    curvature = (
        density.evaluate_with_gradient(mode - perturbations)[1]
        - density.evaluate_with_gradient(mode + perturbations)[1]
    )
    if not (np.isfinite(curvature).all() and (np.diag(curvature) > 0).all()):
        return False
    units = np.sqrt(np.diag(curvature))
    eigenvalues = np.linalg.eigvalsh(curvature / np.outer(units, units))
    return bool(eigenvalues[-1] > _MAX_CONDITION_NUMBER * eigenvalues[0])


def _extrapolate_shortfall(shortfalls: list[float]) -> float:
    """Return the shortfall after the last round, assuming the recent rate of improvement."""
    recent = shortfalls[-4:]
    gain = min(recent[-1] / recent[0], 1) ** (1 / (len(recent) - 1))
    return recent[-1] * gain ** (_MAX_ROUND_COUNT + 1 - len(shortfalls))


def _jitter_point(point: Array, rng: np.random.Generator) -> Array:
    return point + rng.normal(0, 0.001, len(point))


def _has_stuck_chain(chains: Chains) -> bool:
    return np.median(chains.statistics["n_steps"], axis=1).max() >= _MAX_LEAPFROG_STEPS


def _select_draws_by_region(target_regions: Array, regions: Array) -> Array:
    """Return a draw index per target region, in chain order, so that R-hat and ESS reflect within-mode mixing."""
    indices = np.empty(len(target_regions), dtype=int)
    for region, count in zip(*np.unique(target_regions, return_counts=True), strict=True):
        region_indices = np.flatnonzero(regions == region)
        indices[target_regions == region] = region_indices[np.linspace(0, len(region_indices) - 1, count).astype(int)]
    return indices


def _thin_chains(chains: Chains, count: int) -> Chains:
    """Thin the concatenated chains into ``count`` chains, so that R-hat still detects any disagreement."""
    return _take_draws(
        chains, select_spaced_indices(len(chains.flat), count * chains.points.shape[1]).reshape(count, -1)
    )


def _take_draws(chains: Chains, indices: Array) -> Chains:
    return Chains(chains.flat[indices], {name: values.ravel()[indices] for name, values in chains.statistics.items()})
