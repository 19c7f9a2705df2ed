"""A regression's maximum a posteriori estimate, and the penalty that has the same minimum."""

from collections.abc import Callable

import numpy as np

from mmlppl.arrays import Array, Draws, iter_row_blocks
from mmlppl.core.solutions import PointEstimate, Request
from mmlppl.errors import ModelError, require_not_none
from mmlppl.integrators.quadrature import maximize_in_box
from mmlppl.latent.bound import BoundRegression
from mmlppl.latent.laplace import find_effect_mode
from mmlppl.latent.maximum_likelihood import compute_gaussian_log_likelihood
from mmlppl.latent.scale_mode import estimate_scale_mode
from mmlppl.priors.coefficients import FLAT_SD
from mmlppl.solvers.penalised import Penalty, minimize_penalised_deviance, minimize_penalised_squares
from mmlppl.terms.hyperparameters import NOISE_INDEX

_NO_MODE = (
    "The terms can fit every row, so the density grows without bound as the noise goes to zero, and has no mode. "
    "Give the noise a known sd or an InverseGamma prior."
)
_AT_MARGINAL_MODE = "The scales are at their marginal mode, and the coefficients at their mode given those."


def find_posterior_mode(problem: BoundRegression, sample: Callable[[], Draws]) -> PointEstimate:
    model, prior = problem.model, problem.latent.prior
    if prior.single_scale_index is not None and not prior.fixed_terms.declared.local:
        if model.is_conjugate:
            return _find_gaussian_mode(problem, sample)
        if not (model.likelihood.has_noise or model.likelihood.parameters or model.is_censored):
            return _find_generalised_mode(problem, sample)
    return _find_mode_at_median_scales(problem, sample)


def _find_mode_at_median_scales(problem: BoundRegression, sample: Callable[[], Draws]) -> PointEstimate:
    """Many scales have no useful joint mode, since each would be drawn to zero."""
    engine, prior = problem.engine, problem.engine.prior
    if prior.is_laplace.any():
        raise ModelError("The mode under a Laplace prior needs a Gaussian, Bernoulli or count model of plain terms.")
    solution = problem.find_solution(Request())
    draws = sample() if solution is None else solution.sample(4000, Request().create_rng())
    points = np.median(require_not_none(prior.space.extract_points(draws)), axis=0)[None]
    if problem.is_gaussian:
        effects = engine.dense_solver.restore_effects(engine.proposal.integrand.condition(points).mean)
    else:
        start = engine.modes[0].conditional.mean[0]
        effects = find_effect_mode(engine.observations, prior, points[0], start, 1e-9).point[None]
    params = problem.latent.build_draws(points, effects)
    blocks = iter_row_blocks(len(problem.modelled), problem.model.design.width)
    log_likelihood = float(sum(problem.compute_log_likelihood(params, rows).sum() for rows in blocks))
    note = "The scales are at their posterior medians, and the coefficients at their mode given those."
    strengths = np.exp(2 * (points[0, NOISE_INDEX] - prior.build_gaussian(points).log_sds[0, 1:]))
    return PointEstimate(
        params, log_likelihood, 0, (f"{note} .penalty has each effect's λ.",), {"penalty": lambda: strengths}
    )


def _build_penalty(problem: BoundRegression, noise_sd: float, width: float) -> Penalty:
    """Relative to the residual sum of squares or, with ``noise_sd`` 1, the deviance. ``width`` 0 is a constraint."""
    prior = problem.latent.prior
    intercept_sd, power = float(prior.blocks[0].local_scale) / noise_sd, prior.fixed_terms.declared.power  # type: ignore[arg-type]
    return (
        Penalty(intercept_sd, 2 / power * noise_sd**2 / width**power, power)
        if width
        else Penalty(intercept_sd, np.inf, 1)
    )


def _find_gaussian_mode(problem: BoundRegression, sample: Callable[[], Draws]) -> PointEstimate:
    posterior, projection, effect_map = problem.engine.quadrature, problem.projection, problem.latent.effect_maps[0]
    noise, scale = posterior.noise, posterior.scale

    def solve(noise_sd: float, scale: float) -> tuple[Array, Penalty, float]:
        """Return the effects, their penalty and their log likelihood."""
        penalty = _build_penalty(
            problem, noise_sd, scale * posterior.unit * (noise_sd if posterior.is_in_noise_sds else 1)
        )
        effects = minimize_penalised_squares(projection, effect_map, penalty)
        rss = projection.compute_rss((effect_map.centre + effect_map.dense @ effects)[None])[0]
        return effects, penalty, compute_gaussian_log_likelihood(problem, rss, noise_sd)

    def compute_profile(log_noise_sd: float) -> float:
        effects, penalty, log_likelihood = solve(noise_sd := float(np.exp(log_noise_sd)), scale)
        log_prior = (
            -penalty.evaluate(effects) / (2 * noise_sd**2)
            - posterior.is_in_noise_sds * (len(effects) - 1) * log_noise_sd
        )
        return log_likelihood + log_prior + noise.compute_log_declared_density(log_noise_sd)

    notes = [] if isinstance(scale, float) else [_AT_MARGINAL_MODE]
    if not isinstance(scale, float):
        noise, scale = _find_marginal_mode(problem, sample)
    elif not isinstance(noise, float):
        noise = _maximize_over_noise(problem, compute_profile)
    effects, penalty, log_likelihood = solve(noise, scale)
    return _build_estimate(problem, effects, (noise, scale), log_likelihood, penalty.strength, notes)


def _find_generalised_mode(problem: BoundRegression, sample: Callable[[], Draws]) -> PointEstimate:
    prior, inputs, likelihood = problem.latent.prior, problem.get_inputs(), problem.model.likelihood
    scale, effect_map = prior.space.priors[require_not_none(prior.single_scale_index)], problem.latent.effect_maps[0]
    notes = [] if isinstance(scale, float) else [_AT_MARGINAL_MODE]
    if not isinstance(scale, float):
        scale = estimate_scale_mode(prior, sample())[1]
    trials = {} if inputs.trials is None else {"trials": inputs.trials}

    def compute_log_likelihood(linear: Array) -> float:
        with np.errstate(over="ignore"):
            return float(likelihood.log_density(problem.modelled, linear + inputs.offset, **trials).sum())

    def compute_derivatives(linear: Array) -> tuple[Array, Array]:
        return likelihood.slopes(problem.modelled, linear + inputs.offset, **trials)

    design, penalty = inputs.loadings.dense, _build_penalty(problem, 1.0, scale)
    effects = minimize_penalised_deviance(
        design, compute_log_likelihood, compute_derivatives, effect_map, penalty
    ).point
    log_likelihood = compute_log_likelihood(design @ (effect_map.centre + effect_map.dense @ effects))
    return _build_estimate(problem, effects, (1.0, scale), log_likelihood, penalty.strength, notes)


def _build_estimate(
    problem: BoundRegression,
    effects: Array,
    scales: tuple[float, float],
    log_likelihood: float,
    strength: float,
    notes: list[str],
) -> PointEstimate:
    latent = problem.latent
    params = latent.build_draws(latent.prior.space.known_point[None], effects[None])
    if latent.prior.is_laplace.any():  # the lasso's zeros, which the move of the origin would leave as rounding error
        params["coef"][0, problem.model.design.width - len(effects) + 1 + np.flatnonzero(effects[1:] == 0)] = 0.0
    params |= {"noise_sd": np.array(scales[:1]), "coef_sd": np.array(scales[1:])}
    penalty, description = _describe_penalty(problem, strength)
    return PointEstimate(params, log_likelihood, 0, (description, *notes), {"penalty": lambda: penalty})


def _maximize_over_noise(problem: BoundRegression, compute_profile: Callable[[float], float]) -> float:
    from scipy.optimize import minimize_scalar

    posterior = problem.engine.quadrature
    if problem.projection.fits_exactly and np.isfinite(posterior.noise.powers[0]) and not posterior.is_in_noise_sds:
        raise ModelError(_NO_MODE)
    low, high = posterior.find_bounds()
    best = max(np.arange(low[0], high[0], 0.5), key=compute_profile)
    result = minimize_scalar(lambda step: -compute_profile(best + step), bounds=(-0.5, 0.5), options={"xatol": 1e-10})
    return float(np.exp(best + result.x))


def _find_marginal_mode(problem: BoundRegression, sample: Callable[[], Draws]) -> tuple[float, float]:
    posterior, projection = problem.engine.quadrature, problem.projection
    if not problem.is_gaussian:
        draws = sample()
        return estimate_scale_mode(
            posterior.prior, draws, projection.compute_rss(draws["_weights"]), projection.row_count
        )

    def compute_objective(nodes: Array) -> Array:
        priors = (posterior.space.priors[index] for index in posterior.space.free)
        log_prior = sum(
            prior.compute_log_declared_density(values) for prior, values in zip(priors, nodes.T, strict=True)
        )
        return posterior.integrand.compute_log_evidence(posterior.space.complete(nodes)) + log_prior

    best = maximize_in_box(compute_objective, *posterior.find_bounds())
    is_at_zero = compute_objective(best - 20 * np.eye(len(best))) > compute_objective(best[None]) - 1e-9
    if is_at_zero[0] and len(best) == 2:
        raise ModelError(_NO_MODE)
    noise_sd = posterior.noise if len(best) == 1 else float(np.exp(best[0]))
    return noise_sd, 0.0 if is_at_zero[-1] else float(np.exp(best[-1]))


def _describe_penalty(problem: BoundRegression, strength: float) -> tuple[float | Array, str]:
    """Return the penalty on the coefficients as written, given the ``strength`` on the effects, and a sentence."""
    prior, declared = problem.model.prior, problem.latent.prior.fixed_terms.declared
    loss, count = "‖y − Φw‖²" if problem.model.is_conjugate else "the deviance", problem.latent.prior.layout.size - 1
    if declared.scale == FLAT_SD or not count:
        return 0.0, f"This minimises {loss} with no penalty on the terms."
    if prior and prior.uses_information:
        return strength, f"This minimises {loss} plus λ = {strength:.6g} times the squares of the prior's directions."
    if prior and prior.standardises:
        return (
            strength,
            f"This is ridge on the standardised terms: it adds λ = {strength:.6g} times their squares to {loss}.",
        )
    root, deviation = (
        np.eye(count) if declared.root is None else declared.root,
        "w − mean" if np.any(declared.mean) else "w",
    )
    if (root == root[0, 0] * np.eye(count)).all():
        strength /= root[0, 0] ** 2
        name, norm = ("the lasso", "Σ|w|") if declared.power == 1 else ("ridge", f"‖{deviation}‖²")
        return strength, f"This is {name}: it minimises {loss} + λ {norm}, with λ = {strength:.6g}."
    inverse = np.linalg.inv(root)
    return (
        strength * inverse.T @ inverse,
        f"This minimises {loss} + ({deviation})ᵀ Λ ({deviation}), where Λ is .penalty.",
    )
