"""The maximum likelihood. Group effects and smooths are integrated out, as lme4 does it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import block_diag, null_space

from mmlppl.arrays import LOG_2PI, Array, compute_column_norms
from mmlppl.core.solutions import PointEstimate
from mmlppl.errors import ModelError
from mmlppl.latent.bound import BoundRegression
from mmlppl.latent.correlated_integrand import CorrelatedIntegrand
from mmlppl.latent.estimability import compute_leverages
from mmlppl.latent.integrand import Integrand
from mmlppl.latent.laplace import Expansion, find_effect_mode, find_modes, find_starts
from mmlppl.latent.model import LatentModel, centre_term
from mmlppl.latent.observations import AffinePredictor, Observations
from mmlppl.latent.proposal import HyperparameterProposal
from mmlppl.likelihoods.zeros import ZeroInflated
from mmlppl.priors import HeavyTailed, Jeffreys, Prior
from mmlppl.priors.coefficients import FLAT_SD
from mmlppl.solvers.dense import DenseConditional
from mmlppl.solvers.factor import Factor, Projection
from mmlppl.solvers.normal_equations import NormalEquations
from mmlppl.solvers.sparse import build_grouped_solver
from mmlppl.terms import DenseTerm, FixedTerms, Intercept, LinearPredictor, build_dense_terms
from mmlppl.terms.ancillary import AncillaryEffects
from mmlppl.terms.base import Block

_MAX_LOG_CHANGE = 16.0
"""How far a log scale may move from its start. One that gets so far stands for zero or infinity."""
_MAX_LOG_ODDS = 1000.0
"""The sd of a nearly flat prior on a structural zero's log odds, whose maximum is often at minus infinity."""


def maximize_likelihood(problem: BoundRegression) -> PointEstimate:
    model = problem.model
    if model.is_conjugate and not model.groupings and not model.design.smooths:
        return _solve_least_squares(problem)
    if model.likelihood.discrete and find_separating_columns(problem):
        raise ModelError("Some rows are separated from the others by the terms, so the likelihood has no maximum.")
    latent = _build_flat_model(problem)
    maximize = partial(_maximize_gaussian, problem) if model.has_gaussian_noise else _maximize_laplace
    point, effects, log_likelihood = maximize(problem.build_observations(latent), latent)
    if not np.isfinite(log_likelihood):
        raise ModelError("The likelihood has no maximum on these rows.")
    notes = []
    if any(predictor.groupings or predictor.design.smooths for predictor in model.linear_predictors):
        notes.append("The group effects and smooths are integrated out.")
    if latent.prior.fixed_terms.directions.shape[1] < model.design.term_width:
        notes.append("The design is rank deficient, so this is one maximum of many.")
    params = {
        name: values for name, values in latent.build_draws(point[None], effects[None]).items() if name != "coef_sd"
    }
    log_likelihood += problem.log_scaling if model.is_conjugate else problem.log_jacobian
    return PointEstimate(params, float(log_likelihood), latent.flat_count + len(latent.prior.space.free), tuple(notes))


def _solve_least_squares(problem: BoundRegression) -> PointEstimate:
    projection, noise, design = problem.projection, problem.model.noise_scale, problem.model.design
    weights, notes = projection.least_squares, []
    if projection.rank < design.width:
        norms = compute_column_norms(projection.design)
        null = null_space(projection.design / norms, 0) / norms[:, None]
        weights = weights - null @ np.linalg.lstsq(design.to_coef(null), design.to_coef(weights), rcond=0)[0]
        notes.append(
            f"The design has rank {projection.rank} in {design.width} columns: this is the solution of least norm."
        )
    residual_sd = 0.0 if projection.fits_exactly else np.sqrt(projection.rss / projection.row_count)
    noise_sd = noise if isinstance(noise, float) else residual_sd
    if not noise_sd:
        notes.append("The terms fit every row exactly, so the likelihood has no maximum.")
    params = {"coef": design.to_coef(weights)[None], "_weights": weights[None], "noise_sd": np.array([noise_sd])}
    extras = {
        "fitted": lambda: problem.get_inputs().compute_linear(params)[:, 0],
        "leverages": lambda: compute_leverages(
            inputs := problem.get_inputs(), inputs.loadings.dense @ projection.basis
        ),
        "rank": lambda: projection.rank,
    }
    log_likelihood = compute_gaussian_log_likelihood(problem, projection.rss, noise_sd)
    return PointEstimate(params, log_likelihood, projection.rank + (not isinstance(noise, float)), tuple(notes), extras)


def compute_gaussian_log_likelihood(problem: BoundRegression, rss: float, noise_sd: float) -> float:
    if not noise_sd:
        return np.inf
    normaliser = problem.projection.row_count * (LOG_2PI / 2 + np.log(noise_sd))
    return float(problem.log_scaling - normaliser - rss / (2 * noise_sd**2))


def _build_flat_terms(predictor: LinearPredictor, root: Array) -> FixedTerms:
    """Their directions give orthonormal values, and are as many as the rank. A parameter's intercept is left out."""
    term_width = predictor.design.term_width
    factor = Factor(np.linalg.qr(np.pad(root[:, :term_width], ((0, 0), (0, 1))), mode="r"), len(root))
    basis = Projection.from_factor(factor, term_width).basis[:, bool(predictor.parameter) :]
    sd = _MAX_LOG_ODDS * np.sqrt(len(root)) if predictor.name == "zero_inflation" else FLAT_SD
    blocks = [Block(basis.shape[1], float(sd))] * bool(basis.shape[1])
    return FixedTerms("fixed", predictor.name, np.pad(basis, ((0, root.shape[1] - term_width), (0, 0))), blocks)


def _build_flat_model(problem: BoundRegression, with_smooths: bool = True) -> LatentModel:
    """Return the problem's likelihood with flat fixed terms, whatever its priors."""
    model, design = problem.model, problem.model.design
    changes: dict[str, Prior | None] = {"prior": None, "intercept": None, "term_priors": None}
    changes |= {"smooth_sd": HeavyTailed()} if with_smooths else {"smooth_sd": None, "gp_sd": None}
    changes |= {f"{name}_prior": HeavyTailed() for name in ("noise", "dispersion")}
    if model.groupings and not isinstance(model.group_sd, float):
        changes["group_sd"] = HeavyTailed()
    if not isinstance(model.noise_scale, float):
        changes["typical_noise" if model.noise_formula else "noise"] = Jeffreys()
    model = model.with_design(design, **changes)
    terms: list[DenseTerm] = [Intercept.from_direction(np.zeros(design.width), 1.0)]
    for predictor in model.linear_predictors:
        root = (
            predictor.design.build_matrix(problem.rows)
            if predictor.name
            else problem.summary.factor.triangle[:, : design.width]
        )
        others = (
            term
            for term in build_dense_terms(predictor._replace(prior=None))
            if not isinstance(term, Intercept | FixedTerms)
        )
        for term in others if predictor.hyperparameter_sd else (_build_flat_terms(predictor, root), *others):
            terms.append(centre_term(term, predictor, predictor.design.means) if predictor.parameter else term)
    if ancillary_prior := model.likelihood.ancillary_prior:
        terms.append(AncillaryEffects.from_prior(ancillary_prior, FLAT_SD))
    latent = LatentModel(model, terms, {})
    is_flat = np.array([isinstance(term, FixedTerms | AncillaryEffects) for term in terms])
    latent.flat_indices = np.flatnonzero(is_flat[latent.prior.term_of[latent.prior.layout.block_of]])
    return latent


def find_separating_columns(problem: BoundRegression, only_flat: bool = False) -> list[str]:
    """Return the columns along which the likelihood rises without bound: among all, or those with a flat prior."""
    latent = problem.latent if only_flat else _build_flat_model(problem, with_smooths=False)
    observations = problem.build_observations(latent)
    result = find_effect_mode(observations, latent.prior, *find_starts(observations, latent.prior)[0], tolerance=1e-3)
    if result.converged:
        return []
    labels = []
    for predictor, effect_map, affine in zip(
        latent.predictors, latent.effect_maps, observations.predictors, strict=True
    ):
        # A parameter or a share of structural zeros may be at its bound, where the likelihood has a finite limit.
        moves = np.abs(affine.loadings.multiply(result.last_step[None])).max() > 1e-3
        if moves and not predictor.parameter and predictor.name != "zero_inflation":
            norms = compute_column_norms(predictor.design.build_matrix(problem.rows))
            sizes = np.abs(effect_map.dense @ result.last_step[: effect_map.dense.shape[1]]) * norms
            labels += [predictor.design.labels[index] for index in np.flatnonzero(sizes > 0.01 * sizes.max())]
    return [label for label in dict.fromkeys(labels) if label != "Intercept"] or ["the intercept"] * bool(labels)


def _compute_profile_correction(conditional: DenseConditional, flat_indices: Array) -> Array:
    """Return what turns a log integral over the flat effects into the log value at their maximum."""
    root = np.nan_to_num(conditional.compute_marginal_root(flat_indices))
    return conditional.prior.log_sds[:, flat_indices].sum(axis=1) - np.linalg.slogdet(root)[1]


def _maximize(
    compute_objectives: Callable[[Array], Array], start: Array, axes: Array, tolerance: float, scale_count: int
) -> Array:
    """``compute_objectives`` takes many arguments at once, and ``axes`` roughly whiten it. The scales come first."""
    from scipy.optimize import minimize

    def compute_loss(steps: Array) -> tuple[float, Array]:
        offsets = 1e-3 * np.eye(len(steps))
        arguments = start + (steps + np.vstack([np.zeros(len(steps)), offsets, -offsets])) @ axes.T
        centre, above, below = np.split(np.fmax(compute_objectives(arguments), -1e30), [1, 1 + len(steps)])
        return -centre[0], (below - above) / 2e-3

    if not len(start):
        return start
    limits = np.where(np.arange(len(start)) < scale_count, _MAX_LOG_CHANGE / np.abs(axes).max(axis=0), np.inf)
    bounds = np.column_stack([-limits, limits])
    options = {"ftol": 1e-13, "gtol": tolerance, "maxiter": 300}
    result = minimize(compute_loss, np.zeros(len(start)), jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    if np.abs(result.jac).max() > 0.1:
        raise ModelError("The search for the maximum likelihood did not converge.")
    return start + axes @ result.x


def _estimate_axes(proposal: HyperparameterProposal) -> Array:
    sds = np.ones(len(proposal.reference))
    sds[proposal.global_indices] = np.linalg.norm(proposal.axes, axis=1)
    return np.diag(sds[proposal.integrand.space.free])


def _maximize_gaussian(
    problem: BoundRegression, observations: Observations, latent: LatentModel
) -> tuple[Array, Array, float]:
    prior, space = latent.prior, latent.prior.space
    point, effects = find_starts(observations, prior)[0]
    integrand: Integrand[DenseConditional]
    if latent.noise_structure:
        integrand = CorrelatedIntegrand(prior, problem.build_correlated_rows(observations), effects)
    else:
        equations = NormalEquations.from_rows(prior.layout, *observations.build_gaussian_regression(), effects)
        integrand = Integrand(prior, build_grouped_solver(equations, prior.layout))

    def compute_objectives(free_values: Array) -> Array:
        points = space.complete(free_values)
        parts = (integrand.condition(points[chunk]) for chunk in integrand.split_nodes(len(points)))
        return np.concatenate(
            [part.log_evidence + _compute_profile_correction(part, latent.flat_indices) for part in parts]
        )

    proposal = HyperparameterProposal(integrand, point)
    best = _maximize(
        compute_objectives, proposal.reference[space.free], _estimate_axes(proposal), 2e-6, len(space.free)
    )[None]
    return space.complete(best)[0], integrand.condition(space.complete(best)).mean[0], compute_objectives(best)[0]


def _compute_information_correction(
    observations: Observations, expansion: Expansion, conditional: DenseConditional
) -> float:
    """Laplace's method needs the observed information. Return half the log determinant that it adds to Fisher's."""
    y, linear, arguments = observations.compute_arguments(expansion.point[None], expansion.effects[None])
    above, below = (observations.likelihood.slopes(y, linear + step, **arguments).score for step in (1e-4, -1e-4))
    excess = (below - above)[:, 0] / 2e-4 - observations.split_derivatives(expansion.derivatives).information[0, 0]
    added, removed = (
        NormalEquations.from_rows(
            conditional.prior.layout, observations.mean.loadings.scale_rows(roots), roots, expansion.effects
        )
        for roots in np.sqrt(np.maximum([excess, -excess], 0))
    )
    sums = {
        name: getattr(conditional.equations, name) + getattr(added, name) - getattr(removed, name)
        for name in ("gram", "level_grams", "cross")
    }
    observed = DenseConditional(replace(conditional.equations, **sums), conditional.prior, np.ones(1))
    return float(np.nan_to_num(conditional.log_volume - observed.log_volume)[0])


def _maximize_laplace(observations: Observations, latent: LatentModel) -> tuple[Array, Array, float]:
    prior, space, flat = latent.prior, latent.prior.space, latent.flat_indices
    mode = find_modes(observations, prior)[0]
    effects, start, axes = (
        mode.conditional.mean[0].copy(),
        mode.proposal.reference[space.free],
        _estimate_axes(mode.proposal),
    )
    searches_terms = bool(prior.group_terms)  # the terms' maximum then moves with the curvature in the groups
    if searches_terms:
        root = np.linalg.qr(mode.conditional.outer_root[0, flat].T, mode="r").T
        start, axes = np.append(start, effects[flat]), block_diag(axes, root)

    def fix_terms(predictor: AffinePredictor, values: Array) -> AffinePredictor:
        dense = predictor.loadings.dense.copy()
        offset, dense[:, flat] = predictor.offset + dense[:, flat] @ values, 0
        return AffinePredictor(predictor.loadings._replace(dense=dense), offset)

    def evaluate(arguments: Array) -> tuple[Array, Array, float]:
        free_values, term_values = np.split(arguments, [len(space.free)])
        points, current = space.complete(free_values[None]), observations
        if searches_terms:
            auxiliary = {name: fix_terms(predictor, term_values) for name, predictor in current.auxiliary.items()}
            ancillary = current.ancillary and fix_terms(current.ancillary, term_values)
            current = replace(
                current, mean=fix_terms(current.mean, term_values), auxiliary=auxiliary, ancillary=ancillary
            )
        effects[:] = find_effect_mode(current, prior, points[0], effects, tolerance=1e-6).point  # also the next start
        expansion = Expansion.from_draws(current, points, effects[None])
        equations = expansion.build_equations(current, prior.layout)
        conditional = DenseConditional(equations, prior.build_gaussian(points), np.ones(1))
        log_evidence = current.compute_log_likelihood(points, conditional.mean) + conditional.log_occam_factor
        if searches_terms and isinstance(current.likelihood, ZeroInflated):
            log_evidence -= _compute_information_correction(current, expansion, conditional)
        objective, estimate = log_evidence + _compute_profile_correction(conditional, flat), conditional.mean[0]
        estimate[flat[: len(term_values)]] = term_values
        return points[0], estimate, float(objective[0])

    def compute_objectives(all_arguments: Array) -> Array:
        return np.array([evaluate(arguments)[2] for arguments in all_arguments])

    return evaluate(_maximize(compute_objectives, start, axes, 2e-3 if searches_terms else 2e-5, len(space.free)))
