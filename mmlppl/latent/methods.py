"""The choice among the inference methods that need no MCMC."""

from collections.abc import Callable
from typing import NamedTuple

from mmlppl.core.solutions import Exact, Request
from mmlppl.latent.bound import BoundRegression
from mmlppl.latent.importance import solve_by_importance
from mmlppl.latent.quadrature_solution import QuadratureSolution
from mmlppl.latent.sobol_solution import solve_on_sobol_points

_MAX_CROWDED_SCALE_COUNT = 40
"""With more free hyperparameters than this, and under three rows for each, weights are not even tried."""


class InferenceMethod(NamedTuple):
    applies: Callable[[BoundRegression, Request], bool]
    solve: Callable[[BoundRegression, Request], Exact | None]
    """It returns None where its own error is too large."""


def _has_two_scales(problem: BoundRegression, _: Request) -> bool:
    return problem.is_gaussian and problem.latent.prior.single_scale_index is not None


def _can_use_weights(problem: BoundRegression, request: Request) -> bool:
    max_count = max(_MAX_CROWDED_SCALE_COUNT, problem.projection.row_count / 3)
    return len(problem.engine.prior.space.free) <= max_count or request.method == "exact"


def _has_gaussian_effects(problem: BoundRegression, request: Request) -> bool:
    return problem.is_gaussian and _can_use_weights(problem, request)


def _needs_effect_draws(problem: BoundRegression, request: Request) -> bool:
    """Gaussian noise under a Laplace prior is left to NUTS by default, whose fast form needs no rows."""
    return not (problem.model.is_conjugate and request.method == "auto") and _can_use_weights(problem, request)


METHODS = (
    InferenceMethod(_has_two_scales, QuadratureSolution),
    InferenceMethod(_has_gaussian_effects, solve_on_sobol_points),
    InferenceMethod(_needs_effect_draws, solve_by_importance),
)


def solve_without_mcmc(problem: BoundRegression, request: Request) -> Exact | None:
    """Use the first method that applies. None hands the problem to NUTS."""
    method = next((method for method in METHODS if method.applies(problem, request)), None)
    return method.solve(problem, request) if method else None
