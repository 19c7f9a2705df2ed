"""Gaussian noise and many scales: NUTS samples the hyperparameters alone, and the effects are then drawn exactly.

With the effects integrated out there is no funnel, even when the terms could fit every row.
"""

from collections.abc import Iterator
from math import exp, log
from typing import NamedTuple
from zlib import crc32

import numpy as np

from mmlppl.arrays import LOG_2PI, Array, Draws, normal_logpdf, select_spaced_indices
from mmlppl.backend.algebra import add_product, compute_whitener
from mmlppl.backend.forms import DENSITY, Count, FastForm, Indices, Loops, Matrix, Number, Vector, pack_record
from mmlppl.backend.scales import build_kernel_table, compute_scale_terms
from mmlppl.latent.bound import BoundRegression
from mmlppl.latent.integrand import Integrand
from mmlppl.solvers.dual import DualConditional
from mmlppl.terms import DenseTerm, FixedTerms
from mmlppl.terms.hyperparameters import NOISE_INDEX

_MAX_FLOP_COUNT = 3e7
_MAX_LOO_DRAW_COUNT = 2000


class Constants(NamedTuple):
    """The sampler's coordinates are the free hyperparameters, each less its ``origin``."""

    origin: Vector
    free: Indices
    kernels: Matrix
    shared_index: Count
    tail_index: Count
    """It is -1 if there is no tail weight."""
    local_indices: Indices
    is_fixed: Vector
    follows_noise: Vector
    log_units: Vector
    """These four have an entry for each effect."""
    design: Matrix
    response: Vector
    row_count: Number
    rss: Number
    log_constant: Number


def is_applicable(problem: BoundRegression) -> bool:
    """Its gradient knows no multiplier but that of the fixed terms, and its cost grows as the square of the rank."""
    prior = problem.engine.prior
    kinds = {type(term).compute_multipliers for term in prior.dense_terms}
    if (
        not problem.is_gaussian
        or prior.group_terms
        or kinds - {DenseTerm.compute_multipliers, FixedTerms.compute_multipliers}
    ):
        return False
    is_affordable = problem.projection.rank**2 * prior.layout.size < _MAX_FLOP_COUNT or not len(problem.table)
    return bool(len(prior.space.free)) and is_affordable


def compute_density(
    coordinates: Array, jacobian_weight: float, constants: Constants, _: object
) -> tuple[Array, Array, Array]:
    """response ~ N(0, design · diag(sds²) · designᵀ + noise_sd² I)."""
    (rank, width), point = constants.design.shape, constants.origin.copy()
    for axis in range(len(constants.free)):
        point[constants.free[axis]] += coordinates[axis]
    log_noise_sd, noise_variance = point[NOISE_INDEX], exp(2 * point[NOISE_INDEX])
    tail_complement = 0.0 if constants.tail_index < 0 else 1 / (1 + exp(2 * point[constants.tail_index]))
    sds, scaled = np.zeros(width), np.zeros((rank, width))
    for column in range(width):
        is_fixed, log_local = constants.is_fixed[column], point[constants.local_indices[column]]
        log_unit = constants.log_units[column] + constants.follows_noise[column] * log_noise_sd
        sds[column] = exp(
            log_unit + is_fixed * point[constants.shared_index] + (1 - is_fixed * tail_complement) * log_local
        )
    for row in range(rank):
        for column in range(width):
            scaled[row, column] = constants.design[row, column] * sds[column]

    covariance = np.dot(scaled, scaled.T)
    for row in range(rank):
        covariance[row, row] += noise_variance
    whitener, response = compute_whitener(covariance), np.zeros(rank)
    add_product(whitener, constants.response, response)
    columns = np.dot(whitener, scaled)

    total = constants.log_constant - (constants.row_count - rank) * log_noise_sd - constants.rss / (2 * noise_variance)
    derivatives, projections, squares = np.zeros(len(point)), np.zeros(width), np.zeros(width)
    # First the derivative when every sd and the noise grow together. The noise's own is what the sds leave of it.
    derivatives[NOISE_INDEX] = constants.rss / noise_variance - constants.row_count
    for row in range(rank):
        total += log(whitener[row, row]) - response[row] ** 2 / 2
        derivatives[NOISE_INDEX] += response[row] ** 2
        for column in range(width):
            projections[column] += response[row] * columns[row, column]
            squares[column] += columns[row, column] ** 2
    for column in range(width):
        d_log_sd, is_fixed = projections[column] ** 2 - squares[column], constants.is_fixed[column]
        log_local = point[constants.local_indices[column]]
        derivatives[NOISE_INDEX] += d_log_sd * (constants.follows_noise[column] - 1)
        derivatives[constants.shared_index] += d_log_sd * is_fixed
        derivatives[constants.local_indices[column]] += d_log_sd * (1 - is_fixed * tail_complement)
        derivatives[constants.tail_index] += (
            d_log_sd * is_fixed * log_local * 2 * tail_complement * (1 - tail_complement)
        )

    terms, gradient = np.zeros(2), np.zeros(len(coordinates))
    for axis in range(len(constants.free)):
        declared, jacobian, slope = compute_scale_terms(point[constants.free[axis]], constants.kernels, axis, 1.0)
        total += declared + jacobian
        gradient[axis] = derivatives[constants.free[axis]] + slope
    terms[DENSITY] = total
    return terms, gradient, point


def _condition_in_chunks(problem: BoundRegression, points: Array) -> Iterator[DualConditional]:
    integrand = Integrand(problem.engine.prior, problem.engine.dual_solver)
    return (integrand.condition(points[chunk]) for chunk in integrand.split_nodes(len(points)))


def build_fast_form(problem: BoundRegression) -> FastForm:
    latent, prior, solver = problem.latent, problem.engine.prior, problem.engine.dual_solver
    space, block_of, rss = prior.space, prior.layout.block_of, problem.projection.rss
    constants = Constants(
        origin=space.complete(problem.engine.initial_point[None, space.free])[0],
        free=space.free,
        kernels=build_kernel_table([space.priors[index] for index in space.free]),
        shared_index=space.get_index("coef_sd"),
        tail_index=space.get_index("tail_weight") if "tail_weight" in space.spans else -1,
        local_indices=prior.local_indices[block_of],
        is_fixed=prior.is_fixed[block_of],
        follows_noise=(prior.is_in_noise_sds | prior.is_in_unexplained_sds)[block_of],
        log_units=-np.log(prior.typical_weight) / 2 * prior.is_in_unexplained_sds[block_of],
        design=solver.design,
        response=solver.response,
        row_count=solver.row_count,
        rss=rss,
        log_constant=latent.log_flat_volume + (problem.summary.log_weight - solver.row_count * LOG_2PI) / 2,
    )

    def build_draws(points: Array) -> Draws:
        rng = np.random.default_rng(crc32(points.tobytes()))  # so the sampler's seed decides these draws too
        parts = [(part.sample(1, rng)[:, 0], part.log_evidence) for part in _condition_in_chunks(problem, points)]
        effects, log_evidence = map(np.concatenate, zip(*parts, strict=True))
        squares, log_noise_sd = (
            rss + ((solver.response - effects @ solver.design.T) ** 2).sum(axis=1),
            points[:, NOISE_INDEX],
        )
        log_likelihood = -solver.row_count * (LOG_2PI / 2 + log_noise_sd) - squares * np.exp(-2 * log_noise_sd) / 2
        log_conditional = log_likelihood + prior.compute_log_density(points, effects) - log_evidence
        if not latent.has_intercept:  # the textbook form lacks the unused first effect
            log_conditional -= normal_logpdf(effects[:, 0], np.ones(1))
        return latent.build_draws(points, effects) | {"_log_adjustment": log_conditional}

    def sample_start(rng: np.random.Generator) -> Array:
        return rng.uniform(-0.5, 0.5, len(space.free))

    loops, cost = Loops(compute_density, Constants), 1000 + len(solver.design) * solver.design.size // 4
    return FastForm(
        loops, pack_record(constants), len(space.free), sample_start, build_draws, cost=cost, is_gentle=True
    )


def compute_left_out_log_densities(problem: BoundRegression, draws: Draws) -> Array | None:
    """Of each row given the other rows and a draw's hyperparameters, where the terms are many for the rows.

    As importance weights these vary far less than the likelihood does.
    """
    projection, points = problem.projection, problem.latent.prior.space.extract_points(draws)
    is_crowded = projection.row_count < 10 * projection.rank
    if (
        points is None
        or problem.model.groupings
        or problem.model.design.processes
        or not (problem.is_gaussian and is_crowded and len(problem.table))
    ):
        return None
    inputs = problem.get_inputs()
    roots = np.ones(projection.row_count) if inputs.weights is None else np.sqrt(inputs.weights)
    targets = (problem.modelled - inputs.offset) * roots
    rows = problem.engine.dual_solver.project_training(inputs.loadings.scale_rows(roots), targets)
    count = int(np.clip(2e10 / (projection.row_count * projection.rank**2 + 1), 400, _MAX_LOO_DRAW_COUNT))
    conditionals = _condition_in_chunks(problem, points[select_spaced_indices(len(points), count)])
    parts = [conditional.compute_residuals(rows).compute_left_out_log_densities() for conditional in conditionals]
    return np.hstack(parts) + (np.log(roots) + problem.log_slopes)[:, None]
