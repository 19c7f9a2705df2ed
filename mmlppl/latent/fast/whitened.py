"""Gaussian noise and one prior scale. The likelihood comes from the QR factor, so its cost does not grow with the rows.

The sampler's coordinates are standard normal under a Gaussian approximation of the posterior *given the
sampled scales*. That is only a change of variables: the density still comes from the prior and the likelihood.
"""

import numpy as np

from mmlppl.arrays import LOG_2PI, Array, Draws
from mmlppl.backend.forms import FastForm, Loops, pack_record
from mmlppl.backend.scales import build_kernel_table
from mmlppl.latent.bound import BoundRegression
from mmlppl.latent.fast.whitened_density import INTERCEPT, Constants, compute_density
from mmlppl.latent.quadrature_posterior import QuadraturePosterior
from mmlppl.terms.hyperparameters import NOISE_INDEX

_MIN_SMOOTH_LAPLACE_COUNT = 100  # among so many Laplace effects, no single kink limits the step size


def build_fast_form(problem: BoundRegression) -> FastForm:
    latent, posterior = problem.latent, problem.engine.quadrature
    solver, space, indices = posterior.solver, posterior.space, [NOISE_INDEX, posterior.scale_index]
    count, is_laplace = len(solver.rotation), not problem.is_gaussian
    dimension, singular = len(space.free) + latent.has_intercept + count, solver.singular[:count] * posterior.unit
    noise_sd, scale = _estimate_scales(posterior)
    has_many_kinks = is_laplace and count >= _MIN_SMOOTH_LAPLACE_COUNT
    anchor = _estimate_large_effects(posterior, noise_sd, scale) if has_many_kinks else np.zeros(count)
    constants = Constants(
        origin=np.log([noise_sd, scale]),
        free=np.flatnonzero(np.isin(indices, space.free)),
        kernels=build_kernel_table([posterior.noise, posterior.scale]),
        is_in_noise_sds=posterior.is_in_noise_sds,
        has_intercept=latent.has_intercept,
        intercept_sd=latent.prior.blocks[0].local_scale,  # type: ignore[arg-type]
        is_laplace=is_laplace,
        singular=singular,
        anchor=anchor,
        response=solver.response[:count] - singular * anchor,
        intercept_column=solver.intercept_column[:count],
        last_response=solver.response[count:].sum(),
        last_intercept=solver.intercept_column[count:].sum(),
        rotation=solver.rotation if is_laplace else np.empty((0, 0)),
        row_count=solver.row_count,
        rss=problem.projection.rss,
        # Without an intercept its coordinate stays at 0, where its density is a constant to cancel.
        log_constant=latent.log_flat_volume + ((not latent.has_intercept) * LOG_2PI + problem.summary.log_weight) / 2,
    )

    def build_draws(values: Array) -> Draws:
        points = np.tile(space.known_point, (len(values), 1))
        points[:, indices], coordinates = np.hsplit(values, [INTERCEPT])
        effects = solver.restore_effects(coordinates * np.append(1, np.full(count, posterior.unit)))
        adjustment = np.full(len(values), -count * np.log(posterior.unit))
        return latent.build_draws(points, effects) | {"_log_adjustment": adjustment}

    def sample_start(rng: np.random.Generator) -> Array:
        return rng.uniform(-1, 1, dimension)

    is_gentle = has_many_kinks if is_laplace else isinstance(posterior.scale, float)
    return FastForm(
        Loops(compute_density, Constants),
        pack_record(constants),
        dimension,
        sample_start,
        build_draws,
        is_gentle=is_gentle,
    )


def _estimate_large_effects(posterior: QuadraturePosterior, noise_sd: float, scale: float) -> Array:
    """Return rough rotated values of the effects that are far from zero. The others count as zero.

    A Laplace prior barely shrinks these, so a Gaussian centred on zero would tie their coordinates to the scale.
    """
    solver, count = posterior.solver, len(posterior.solver.rotation)
    if solver.is_informed.sum() < count:
        return np.zeros(count)
    estimates = solver.rotation @ (solver.response[:count] / solver.singular[:count])
    errors = noise_sd * np.linalg.norm(solver.rotation / solver.singular[:count], axis=1)
    sizes = np.maximum(np.abs(estimates) - errors**2 / (scale * (noise_sd if posterior.is_in_noise_sds else 1)), 0)
    return np.where(sizes > 4 * errors, np.sign(estimates) * sizes, 0) @ solver.rotation


def _estimate_scales(posterior: QuadraturePosterior) -> tuple[float, float]:
    """By the method of moments."""
    solver, noise, scale = posterior.solver, posterior.noise, posterior.scale
    if not isinstance(noise, float):
        df = solver.row_count - solver.rank
        estimate = np.sqrt(solver.projection.rss / df) if df else 0.0
        noise = estimate or noise.typical or np.linalg.norm(solver.response) / np.sqrt(solver.row_count) or 1.0
    if not isinstance(scale, float):
        singular, response = solver.singular[solver.is_informed] * posterior.unit, solver.response[solver.is_informed]
        inverse = singular / (singular**2 + 1e-4 * np.median(singular) ** 2) if len(singular) else singular
        estimate = np.sqrt(np.mean((response**2 + noise**2) * inverse**2)) if len(singular) else 0.0
        scale = estimate / (noise if posterior.is_in_noise_sds else 1) or scale.typical
    return noise, scale
