"""Starting points and an initial mass matrix for NUTS, from the log density and its gradient alone."""

from typing import NamedTuple

import numpy as np

from mmlppl.arrays import Array
from mmlppl.backend.density import Density

_MAX_ITERATIONS = 30
_TRIAL_SCALES = 10.0 ** np.arange(-24, 25, 3)
_LINE_SEARCH_STEPS = np.append(0.5 ** np.arange(20), 0)
_SEARCH_RADII = np.geomspace(3, 1000, 24)
"""In posterior sds."""
_MAX_MODE_DEFICIT = 30
"""In nats. It is generous, because the scale parameters are fixed at values that suit one mode."""
_DIFFERENCE_STEP = 0.3
"""In posterior sds. A wide finite difference smooths a Laplace prior's kink and tolerates rounding."""


class AffineMap(NamedTuple):
    """Maps a point to ``center + point``, after multiplying its leading coordinates by ``root``."""

    center: Array
    root: Array


def fit_affine_map(density: Density, start: Array, count: int) -> AffineMap:
    """Centre and whiten the first ``count`` coordinates by Newton's method, with the others fixed at ``start``.

    Each Hessian is taken in the previous iteration's whitened coordinates. That resolves condition numbers, as of
    uncentred or raw polynomial columns, that neither one Hessian nor nutpie's adaptation can.
    """
    center, axes = start, np.eye(count, len(start))
    with np.errstate(all="ignore"):
        axes *= np.array([_estimate_scale(density, start, axis) for axis in axes])[:, None]
        for _ in range(_MAX_ITERATIONS if count else 0):
            precision = _compute_precision(density, center, axes)
            if not np.isfinite(precision).all():
                axes /= 10
                continue
            eigenvalues, eigenvectors = np.linalg.eigh(precision)
            eigenvalues = np.maximum(np.abs(eigenvalues), 1e-4)
            axes = (eigenvectors / np.sqrt(eigenvalues)) @ eigenvectors.T @ axes

            gradient = axes @ density.evaluate_with_gradient(center[None])[1][0]
            trials = center + np.outer(_LINE_SEARCH_STEPS, np.nan_to_num(gradient) @ axes)
            center = trials[np.argmax(np.nan_to_num(density(trials), nan=-np.inf))]
            if np.abs(np.log(eigenvalues)).max() < 1 and np.abs(gradient).max() < 1:
                break
    return AffineMap(center, axes[:, :count].T)


def _estimate_scale(density: Density, center: Array, axis: Array) -> float:
    """Return the largest of ``_TRIAL_SCALES`` that is below one conditional sd along ``axis``."""
    steps = np.outer(_TRIAL_SCALES, axis)
    differences = density.evaluate_with_gradient(center - steps)[1] - density.evaluate_with_gradient(center + steps)[1]
    is_small = np.abs((differences * steps).sum(axis=1)) < 2
    return _TRIAL_SCALES[max(np.cumprod(is_small).sum() - 1, 0)]


def _compute_precision(density: Density, center: Array, axes: Array) -> Array:
    """Return the negative Hessian in the basis whose vectors are the rows of ``axes``."""
    steps = _DIFFERENCE_STEP * axes
    differences = density.evaluate_with_gradient(center - steps)[1] - density.evaluate_with_gradient(center + steps)[1]
    precision = differences @ axes.T / (2 * _DIFFERENCE_STEP)
    return (precision + precision.T) / 2


def sample_start(density: Density, rng: np.random.Generator) -> Array:
    """Return a uniform jitter about the origin, halved until the log density falls by at most 10 per dimension."""
    trials = np.outer(np.append(0.5 ** np.arange(50), 0), rng.uniform(-1, 1, density.n_dim))
    log_densities = density(trials)
    return trials[np.argmax(log_densities >= log_densities[-1] - 10 * density.n_dim)]


def find_conditional_modes(density: Density, draws: Array, count: int, rng: np.random.Generator) -> Array:
    """Return the distinct modes in the first ``count`` coordinates, with the others fixed at the last draw.

    The search starts from the ends of random rays along which the log density is not concave, as under Student-t
    noise. A log-concave density has one mode, so nothing is searched and nothing is returned.
    """
    center, offsets = draws[-1], np.zeros((len(_SEARCH_RADII), draws.shape[1]))
    offsets[:, :count] = _SEARCH_RADII[:, None] * draws[:, :count].std(axis=0) * rng.normal(size=(len(offsets), count))
    at_center, at_middles, at_ends = (density(center + fraction * offsets) for fraction in (0, 0.5, 1))
    with np.errstate(invalid="ignore"):
        starts = center + offsets[(at_middles < (at_center + at_ends) / 2 - 0.1) & np.isfinite(at_middles)]
    if not len(starts):
        return starts

    maxima = np.array([_maximize_leading(density, start, count) for start in [center, *starts]])
    log_densities, modes = np.nan_to_num(density(maxima), nan=-np.inf), list[Array]()
    for index in np.argsort(-log_densities):
        midpoints = (np.reshape(modes, (-1, len(center))) + maxima[index]) / 2
        is_separated = (density(midpoints) < log_densities[index] - 1).all()
        if is_separated and log_densities[index] > log_densities.max() - _MAX_MODE_DEFICIT:
            modes.append(maxima[index])
    return np.array(modes)


def _maximize_leading(density: Density, start: Array, count: int) -> Array:
    """Maximise over the first ``count`` coordinates by L-BFGS."""
    from scipy.optimize import minimize

    def compute_loss(leading: Array) -> tuple[float, Array]:
        (value,), (gradient,) = density.evaluate_with_gradient(np.append(leading, start[count:])[None])
        return (-value, -gradient[:count]) if np.isfinite(value + gradient.sum()) else (1e30, np.zeros(count))

    optimum = minimize(compute_loss, start[:count], jac=True, method="L-BFGS-B", options={"maxiter": 100})
    return np.append(optimum.x, start[count:])
