"""The effects that minimise a penalised sum of squares, from the rows' factor, or a penalised deviance.

The effects are (a, b): an intercept under a Gaussian prior, and a block under the penalty strength · Σ|b|^power.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mmlppl.arrays import Array, compute_column_norms
from mmlppl.solvers.factor import Factor, Projection
from mmlppl.solvers.loadings import EffectMap
from mmlppl.solvers.newton import NewtonResult, maximize_newton
from mmlppl.solvers.spectral import SpectralConditional, SpectralSolver


class Penalty(NamedTuple):
    """(a / intercept_sd)² + strength · Σ|b|^power."""

    intercept_sd: float
    strength: float
    power: float

    def evaluate(self, effects: Array) -> float:
        size = (np.abs(effects[1:]) ** self.power).sum()
        return (effects[0] / self.intercept_sd) ** 2 + (self.strength * size if size else 0)


def minimize_penalised_squares(projection: Projection, effect_map: EffectMap, penalty: Penalty) -> Array:
    intercept_sd, strength, power = penalty
    if power == 2:
        solver = SpectralSolver(projection, effect_map)
        conditional = SpectralConditional(solver, *np.array([[intercept_sd], [strength**-0.5], [1.0]]))
        return solver.restore_effects(conditional.mean)[0]
    # The prior on a is one more row. Then a is solved for, and projected out of the other columns.
    design, response = projection.design @ effect_map.dense, projection.response - projection.design @ effect_map.centre
    intercept_column = np.append(design[:, 0], 1 / intercept_sd)
    system = np.pad(np.column_stack([design[:, 1:], response]), ((0, 1), (0, 0)))
    slopes = intercept_column @ system / (intercept_column @ intercept_column)
    system -= np.outer(intercept_column, slopes)
    effects = np.zeros(design.shape[1] - 1)
    if len(effects) and np.isfinite(strength):
        effects = (_solve_lasso if power == 1 else _solve_bridge)(system[:, :-1], system[:, -1], strength, power)
    return np.append(slopes[-1] - slopes[:-1] @ effects, effects)


def _solve_lasso(design: Array, response: Array, strength: float, _: float) -> Array:
    """scikit-learn finds the support. Active-set steps then meet the optimality conditions exactly."""
    from sklearn.linear_model import Lasso

    with warnings.catch_warnings(action="ignore"):  # it need not converge
        point = Lasso(strength / (2 * len(design)), fit_intercept=False, tol=1e-10).fit(design, response).coef_
    norms, tolerance = compute_column_norms(design), 1e-13 * np.linalg.norm(response)
    signs = np.sign(point)
    for _step in range(20 * len(point) + 20):
        active = np.flatnonzero(signs)
        inverse = np.linalg.pinv(design[:, active] / norms[active], 1e-13) / norms[active, None]
        subgradient = strength / 2 * signs[active]
        step = inverse @ (response - design @ point - inverse.T @ subgradient)
        # With more active columns than rows, the penalty can fall without changing the fit.
        null_step = (design[:, active].T @ (inverse.T @ subgradient) - subgradient) / norms[active] ** 2
        is_unbounded = np.linalg.norm(null_step * norms[active]) > 1e-7 * np.linalg.norm(subgradient / norms[active])
        step = null_step if is_unbounded else step
        is_shrinking = step * signs[active] < 0
        full_length = np.inf if is_unbounded and is_shrinking.any() else 1.0
        lengths = np.append(-point[active][is_shrinking] / step[is_shrinking], full_length)
        point[active] += lengths.min() * step
        if lengths.argmin() < len(lengths) - 1:
            leaving = active[is_shrinking][lengths.argmin()]
            point[leaving] = signs[leaving] = 0
            continue
        correlations = design.T @ (response - design @ point)
        violations = (np.abs(correlations) - strength / 2) / norms * (signs == 0)
        if violations.max() <= tolerance:
            break
        signs[violations.argmax()] = np.sign(correlations[violations.argmax()])
    return point


def _solve_bridge(design: Array, response: Array, strength: float, power: float) -> Array:
    """For any power above 1, where the penalty is differentiable."""
    from scipy.optimize import minimize

    size = np.linalg.norm(response) or 1.0
    units = np.minimum(size / compute_column_norms(design), (size**2 / strength) ** (1 / power))

    def compute_loss(scaled: Array) -> tuple[float, Array]:
        point = scaled * units
        residuals, penalty = response - design @ point, strength * np.abs(point) ** (power - 1)
        gradient = power * penalty * np.sign(point) - 2 * residuals @ design
        return (residuals @ residuals + penalty @ np.abs(point)) / size**2, gradient * units / size**2

    options = {"ftol": 0, "gtol": 1e-13, "maxiter": 20_000, "maxcor": 40}
    return minimize(compute_loss, np.zeros(len(units)), jac=True, method="L-BFGS-B", options=options).x * units


def minimize_penalised_deviance(
    design: Array,
    compute_log_likelihood: Callable[[Array], float],
    compute_derivatives: Callable[[Array], tuple[Array, Array]],
    effect_map: EffectMap,
    penalty: Penalty,
) -> NewtonResult:
    """By reweighted least squares. Both functions take the linear predictor; the second gives score and information."""

    def compute_linear(effects: Array) -> Array:
        return design @ (effect_map.centre + effect_map.dense @ effects)

    def compute_objective(effects: Array) -> float:
        return 2 * compute_log_likelihood(compute_linear(effects)) - penalty.evaluate(effects)

    def compute_next_point(effects: Array) -> Array:
        score, information = compute_derivatives(linear := compute_linear(effects))
        roots = np.sqrt(np.maximum(information, 1e-100) * np.ones(len(linear)))
        factor = Factor.from_matrix(np.column_stack([design * roots[:, None], roots * linear + score / roots]))
        return minimize_penalised_squares(Projection.from_factor(factor, design.shape[1]), effect_map, penalty)

    def compute_distance(before: Array, after: Array) -> float:
        linear = compute_linear(before)
        return float(np.abs(compute_linear(after) - linear).max() / (1 + np.abs(linear).max()))

    start = np.zeros(effect_map.dense.shape[1])
    return maximize_newton(compute_objective, compute_next_point, start, compute_distance, 1e-9)
