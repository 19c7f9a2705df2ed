"""A row's leave-one-out density by sequential Monte Carlo, tempering its likelihood to zero.

The draws already represent every mode with the correct mass. Small steps preserve that, which avoids the mode
search and mass estimation of a refit.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import softmax

from mmlppl.arrays import Array, log_sum_exp, select_spaced_indices
from mmlppl.backend.density import Density
from mmlppl.backend.forms import FastForm
from mmlppl.bridging.modes import MultimodalSampler, find_distinct_modes
from mmlppl.integrators.sobol import resample_indices
from mmlppl.progress import iter_with_progress

_PARTICLE_COUNT, _SEGMENT_COUNT = 4000, 40
_TARGET_ESS_FRACTION = 0.7  # of the effective sample size, retained per step
_MAX_STEP_COUNT, _MAX_SE = 10, 0.1
_MAX_LOG_GAIN = 10.0  # nats that a mode may gain relative to the draws when the row is removed


def estimate_loo_by_tempering(
    build_form: Callable[[float], FastForm], explorer: MultimodalSampler, draws: Array, rng: np.random.Generator
) -> float | None:
    """Return log p(row | other rows), or None if a refit is required.

    ``build_form(power)`` raises the row's likelihood to ``power``. ``draws`` are sampled at power 1.
    """
    full_density, reduced_density = Density.from_form(build_form(1.0)), Density.from_form(build_form(0.0))
    points = draws[select_spaced_indices(len(draws), _PARTICLE_COUNT)]
    ancestor_segments = np.arange(len(points)) * _SEGMENT_COUNT // len(points)
    log_likelihoods, power, estimate = full_density(points) - reduced_density(points), 1.0, 0.0
    for _ in iter_with_progress(range(_MAX_STEP_COUNT), _MAX_STEP_COUNT, "Fading a row out"):
        step = _find_max_step(log_likelihoods, power)
        power, estimate = power - step, estimate - _log_mean_exp(-step * log_likelihoods)
        indices = resample_indices(softmax(-step * log_likelihoods), len(points), rng.random())
        points, ancestor_segments = points[indices], ancestor_segments[indices]
        if not power:
            break
        points = explorer.rejuvenate_particles(Density.from_form(build_form(power)), points, rng)
        log_likelihoods = full_density(points) - reduced_density(points)
    if power or not _estimate_standard_error(ancestor_segments) <= _MAX_SE:
        return None
    modes = np.array(find_distinct_modes(reduced_density, build_form(0.0), rng))
    return None if _has_unsampled_mode(full_density(modes), reduced_density(modes), estimate) else estimate


def _has_unsampled_mode(with_row: Array, without_row: Array, estimate: float) -> bool:
    """Return whether a high-density mode predicts the row far worse than the draws do.

    ``with_row`` and ``without_row`` are the modes' log densities. Neither draws nor tempering reach such a mode.
    """
    gains, deficits = estimate - (with_row - without_row), without_row.max() - without_row
    return not (gains - deficits).max() <= _MAX_LOG_GAIN


def _log_mean_exp(values: Array) -> float:
    return float(log_sum_exp(values) - np.log(len(values)))


def _find_max_step(log_likelihoods: Array, power: float) -> float:
    """Return the largest decrease of ``power`` that retains ``_TARGET_ESS_FRACTION``."""
    from scipy.optimize import brentq

    def compute_ess_margin(step: float) -> float:
        return (
            2 * _log_mean_exp(-step * log_likelihoods)
            - _log_mean_exp(-2 * step * log_likelihoods)
            - np.log(_TARGET_ESS_FRACTION)
        )

    return power if compute_ess_margin(power) >= 0 else brentq(compute_ess_margin, 0, power)


def _estimate_standard_error(ancestor_segments: Array) -> float:
    """Each chain segment gives a separate estimate, proportional to its number of descendants."""
    fractions = np.bincount(ancestor_segments, minlength=_SEGMENT_COUNT) / len(ancestor_segments)
    return float(np.sqrt(_SEGMENT_COUNT * fractions.var(ddof=1)))
