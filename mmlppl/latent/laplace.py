"""Any likelihood as a weighted regression near its mode, so that the Gaussian solver can approximate its posterior."""

from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from mmlppl.arrays import Array, compute_column_norms, select_spaced_indices
from mmlppl.latent.integrand import Integrand
from mmlppl.latent.observations import Observations
from mmlppl.latent.prior import LatentPrior
from mmlppl.latent.proposal import HyperparameterProposal
from mmlppl.solvers.base import Layout
from mmlppl.solvers.dense import DenseConditional, DenseSolver
from mmlppl.solvers.newton import NewtonResult, maximize_newton
from mmlppl.solvers.normal_equations import NormalEquations
from mmlppl.solvers.sparse import build_grouped_solver

_MAX_MODE_GAP, _MAX_START_COUNT = 8.0, 4
_COUPLING_STEP, _COUPLING_RANGE = 0.02, 3.0
_CLUSTER_FRACTION = 0.35
"""A fit that passes close to this fraction of the rows may be a mode."""


class Expansion(NamedTuple):
    """The rows' derivatives, as in ``Observations.compute_derivatives``, at a point and effects or around them."""

    point: Array
    effects: Array
    derivatives: Array

    @classmethod
    def from_draws(cls, observations: Observations, points: Array, effects: Array) -> Expansion:
        return cls(points.mean(axis=0), effects.mean(axis=0), observations.average_derivatives(points, effects))

    def build_equations(self, observations: Observations, layout: Layout) -> NormalEquations:
        regression = observations.build_working_regression(self.derivatives, self.effects)
        return NormalEquations.from_rows(layout, *regression, self.effects)


class LaplaceIntegrand(Integrand[DenseConditional]):
    """The hyperparameters' joint density by Laplace's method."""

    def __init__(self, observations: Observations, prior: LatentPrior, expansion: Expansion) -> None:
        self.observations, self.prior, self.space, self.expansion = observations, prior, prior.space, expansion
        self.has_free_parameters = np.isin(list(observations.parameter_indices.values()), prior.space.free).any()

    @cached_property
    def solver(self) -> DenseSolver:  # type: ignore[override]
        return build_grouped_solver(
            self.expansion.build_equations(self.observations, self.prior.layout), self.prior.layout
        )

    @cached_property
    def _couplings(self) -> Array:
        """The derivative of the effects' scaled gradient in each hyperparameter: zero but for a family's parameter."""
        (point, effects, _), observations = self.expansion, self.observations
        couplings = np.zeros((len(point), len(effects)))
        for index in np.intersect1d(list(observations.parameter_indices.values()), self.space.free):
            points = point + np.outer([_COUPLING_STEP, -_COUPLING_STEP], np.arange(len(point)) == index)
            above, below = (
                sd**2 * observations.compute_gradient(observations.average_derivatives(shifted[None], effects[None]))
                for shifted, sd in zip(points, self.compute_noise_sd(points), strict=True)
            )
            couplings[index] = (above - below) / (2 * _COUPLING_STEP)
        return couplings

    def condition(self, points: Array) -> DenseConditional:
        """Where the family's parameters move the effects' mode, the approximation follows it to first order."""
        if not (self.has_free_parameters and self.observations.likelihood.couples_parameters):
            return super().condition(points)
        displacements = _COUPLING_RANGE * np.tanh((points - self.expansion.point) / _COUPLING_RANGE)
        solver = copy(self.solver)
        solver.equations = solver.equations.shift_right_hand_side(displacements @ self._couplings)
        return solver.condition(self.prior.build_gaussian(points), self.compute_noise_sd(points))

    def compute_noise_sd(self, points: Array) -> Array:
        """The likelihood's parameters scale its information, as a noise sd would."""
        if not self.has_free_parameters:
            return np.ones(len(points))
        observations, points = self.observations, np.vstack([self.expansion.point, points])
        row_count = 200 if observations.likelihood.couples_parameters else 40
        with np.errstate(all="ignore"):
            y, linear, arguments = observations.compute_arguments(
                points, self.expansion.effects[None], select_spaced_indices(len(observations.y), row_count)
            )
            information = np.atleast_2d(observations.likelihood.slopes(y, linear, **arguments).information).mean(axis=0)
            return np.nan_to_num(np.sqrt(information[0] / information[1:]), nan=1.0).clip(1e-30, 1e30)

    def compute_log_evidence(self, points: Array) -> Array:
        conditional = self.condition(points)
        return self.observations.compute_log_likelihood(points, conditional.mean) + conditional.log_occam_factor


def find_effect_mode(
    observations: Observations, prior: LatentPrior, point: Array, start: Array, tolerance: float
) -> NewtonResult:
    """Given the hyperparameters, with any Laplace prior taken as Gaussian."""
    points, gaussian = point[None], prior.build_gaussian(point[None])

    def compute_objective(effects: Array) -> float:
        return (
            observations.compute_log_likelihood(points, effects[None]) + gaussian.compute_log_density(effects[None])
        )[0]

    def compute_next_point(effects: Array) -> Array:
        equations = Expansion.from_draws(observations, points, effects[None]).build_equations(
            observations, prior.layout
        )
        return DenseConditional(equations, gaussian, np.ones(1)).mean[0]

    max_step_count = 300 if observations.unrounded.has_noise or observations.auxiliary else 50
    return maximize_newton(
        compute_objective, compute_next_point, start, _build_metric(observations), tolerance, max_step_count
    )


def _build_metric(observations: Observations) -> Callable[[Array, Array], float]:
    """Return the largest change in any linear predictor. Under an identity link the mean's is in the response's sds."""
    unit = (np.std(observations.compute_initial_targets()) or 1.0) if observations.unrounded.link == "identity" else 1.0
    predictors = observations.predictors

    def compute_distance(before: Array, after: Array) -> float:
        mean, *others = (np.abs(predictor.loadings.multiply((after - before)[None])).max() for predictor in predictors)
        return float(max([mean / unit, *others]))

    return compute_distance


class Mode(NamedTuple):
    proposal: HyperparameterProposal
    integrand: LaplaceIntegrand
    conditional: DenseConditional
    """At the proposal's reference."""
    log_joint: float

    def compute_distances(self, effects: Array) -> Array:
        """In the mode's posterior sds."""
        deviations = (effects - self.conditional.mean)[:, self.conditional.outer]
        return np.linalg.norm(np.linalg.solve(self.conditional.outer_root[0], deviations.T), axis=0)


def find_starts(observations: Observations, prior: LatentPrior) -> list[tuple[Array, Array]]:
    """Return rough points and effects: by least squares and, where outliers may create modes, by fits to a few rows."""
    design = observations.mean.loadings.dense
    rows = select_spaced_indices(len(design), max(2000, 4 * design.shape[1]))
    design, targets, norms = (
        design[rows] * ~prior.layout.is_process,
        observations.compute_initial_targets()[rows],
        compute_column_norms(design[rows]),
    )
    root_weights = 1.0 if observations.weights is None else np.sqrt(observations.weights[rows])

    def fit_rows(indices: Array) -> Array:
        return np.linalg.lstsq(design[indices] / norms, targets[indices], rcond=1e-7)[0] / norms

    def estimate_noise_sd(effects: Array, fraction: float = 0.5) -> float:
        residuals = np.abs(targets - design @ effects) * root_weights
        return float(np.quantile(residuals, fraction) / ndtri((1 + fraction) / 2) or np.std(targets) or 1.0)

    estimates, size = [fit_rows(np.arange(len(rows)))], np.count_nonzero(design.any(axis=0)) + 1
    noise_sds = [estimate_noise_sd(estimates[0])]
    if observations.unrounded.heavy_tailed and len(rows) > 2 * size and size < 50:
        rng = np.random.default_rng(0)  # a fixed set of subsets: this is a search, not a sample
        trials = [fit_rows(rng.choice(len(rows), size, replace=False)) for _ in range(200)]
        trial_sds = [estimate_noise_sd(trial, _CLUSTER_FRACTION) for trial in trials]
        for index in np.argsort(trial_sds, kind="stable"):
            distance = min(np.sqrt(np.mean((design @ (trials[index] - effects)) ** 2)) for effects in estimates)
            if len(estimates) < _MAX_START_COUNT and trial_sds[index] < min(noise_sds[0], distance / 2):
                estimates.append(trials[index])
                noise_sds.append(trial_sds[index])
    min_noise_sd = np.std(targets) / 2 * (len(rows) < 2 * size)
    return [
        (
            prior.find_initial_point(effects, max(noise_sd, min_noise_sd)),
            np.pad(effects, (0, prior.layout.size - len(effects))),
        )
        for effects, noise_sd in zip(estimates, noise_sds, strict=True)
    ]


def find_modes(observations: Observations, prior: LatentPrior) -> list[Mode]:
    """Return the distinct modes that matter, best first."""
    candidates = [find_mode(observations, prior, *start) for start in find_starts(observations, prior)]
    best, *others = sorted(candidates, key=lambda mode: -mode.log_joint)
    modes = [best]
    for candidate in others:
        is_distinct = all(mode.compute_distances(candidate.conditional.mean)[0] > 3 for mode in modes)
        if is_distinct and candidate.log_joint > best.log_joint - _MAX_MODE_GAP:
            modes.append(candidate)
    return modes


def find_mode(observations: Observations, prior: LatentPrior, point: Array, effects: Array) -> Mode:
    """Maximise over the effects and the hyperparameters alternately."""
    for _ in range(12):
        effects = find_effect_mode(observations, prior, point, effects, tolerance=0.01).point
        integrand = LaplaceIntegrand(
            observations, prior, Expansion.from_draws(observations, point[None], effects[None])
        )
        proposal = HyperparameterProposal(integrand, point)
        conditional = integrand.condition(proposal.reference[None])
        change, point = np.abs(proposal.reference - point)[proposal.global_indices].max(initial=0), proposal.reference
        if not len(prior.space.free):
            break
        if change < 0.05 and _build_metric(observations)(effects, conditional.mean[0]) < 0.1:
            break
    return Mode(proposal, integrand, conditional, float(integrand.compute_log_joint(point[None])[0]))
