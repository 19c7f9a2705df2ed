"""Derivatives of a log density that is cheapest to evaluate at many points at once."""

from collections.abc import Callable
from itertools import combinations

import numpy as np

from mmlppl.arrays import Array


def differentiate(function: Callable[[Array], Array], centre: Array, step_sizes: Array) -> tuple[Array, Array]:
    """Return the gradient and the negative Hessian, by central differences."""
    gradient, curvature = differentiate_elementwise(
        lambda shifts: function(centre + shifts * step_sizes), len(centre), 1.0
    )
    return gradient / step_sizes, curvature / np.outer(step_sizes, step_sizes)


def differentiate_elementwise(function: Callable[[Array], Array], size: int, step: float) -> tuple[Array, Array]:
    """As ``differentiate``, at zero, for a function that gives an array for each row of its argument."""
    steps, pairs = step * np.eye(size), list(combinations(range(size), 2))
    offsets = np.vstack([steps, *(steps[first] + steps[second] for first, second in pairs)])
    objectives = function(np.vstack([np.zeros(size), offsets, -offsets]))
    with np.errstate(invalid="ignore"):
        above, below = np.split(np.nan_to_num(objectives[1:] - objectives[0], copy=False, neginf=-1e3, posinf=1e3), 2)
    differences = -(above + below)
    curvature = np.empty((size, size, *objectives.shape[1:]))
    curvature[np.diag_indices(size)] = differences[:size]
    for (first, second), joint in zip(pairs, differences[size:], strict=True):
        curvature[first, second] = curvature[second, first] = (joint - differences[first] - differences[second]) / 2
    return (above[:size] - below[:size]) / (2 * step), curvature / step**2
