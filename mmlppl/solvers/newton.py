"""Newton's method with step halving, for one problem or a batch of independent ones."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mmlppl.arrays import Array


class NewtonResult(NamedTuple):
    point: Array
    converged: bool
    last_step: Array
    """Where there is no maximum, as under separation, the steps keep one direction and never shrink."""


def maximize_newton(
    compute_objective: Callable[[Array], Array | float],
    compute_next_point: Callable[[Array], Array],
    start: Array,
    compute_distance: Callable[[Array, Array], float],
    tolerance: float,
    max_step_count: int = 50,
) -> NewtonResult:
    """For a batch, ``start`` has a row and the objective a value for each problem."""
    point, objective, distance, step = start, compute_objective(start), np.inf, np.zeros_like(start)
    for _ in range(max_step_count):
        target = compute_next_point(point)
        if not np.isfinite(target).all():
            break
        distance, step = compute_distance(point, target), target - point
        if distance < tolerance:
            return NewtonResult(target, True, step)
        for _ in range(60):
            target_objective = compute_objective(target)
            is_accepted = np.asarray(target_objective >= objective - 1e-12 * np.abs(objective))
            if is_accepted.all():
                break
            target = np.where(is_accepted[..., None], target, (point + target) / 2)
        point, objective, gain = target, target_objective, np.max(target_objective - objective)
        if gain < 1e-7 and distance > 0.1:  # there is no maximum in this direction
            break
    return NewtonResult(point, distance < max(tolerance, 1e-5), step)
