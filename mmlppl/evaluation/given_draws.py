"""Read the draws of an external sampler, for ``check`` and ``calibrate`` to test."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmlppl.arrays import Array, Draws
from mmlppl.core.base import Problem
from mmlppl.core.solutions import Variable
from mmlppl.errors import DataError, format_list

_MIN_DRAW_COUNT = 8


def read_draws(problem: Problem, source: Any) -> tuple[Draws, int]:
    """The draws and their number of chains: from a DataTree, a Dataset, a ``Fit``, or a dict of arrays."""
    source = getattr(source, "idata", source)
    source = source["posterior"] if "posterior" in getattr(source, "children", ()) else source
    if not isinstance(source, Mapping):
        raise DataError("draws must be a DataTree with a posterior group, such as pm.sample returns.")
    required = [variable for variable in problem.variables if variable.name not in problem.tuned and variable.labels]
    if missing_names := [variable.name for variable in required if variable.name not in source]:
        raise DataError(
            f"The draws lack {format_list(missing_names)}. Their variables are {format_list(source)}; rename them."
        )

    arrays = [_order_axes(source[variable.name], variable) for variable in required]
    leading = arrays[0].shape[:2] if arrays else (0, 0)
    draws = {
        variable.name: _validate_draws(array, variable, leading)
        for variable, array in zip(required, arrays, strict=True)
    }
    chain_count, draw_count = leading
    if draw_count < _MIN_DRAW_COUNT:
        raise DataError(f"Each chain needs at least {_MIN_DRAW_COUNT} draws, and a pass needs hundreds.")
    return problem.complete_draws(draws), chain_count


def _order_axes(array: Any, variable: Variable) -> Array:
    """A labelled array is put in the model's order. A plain one is taken as it is."""
    if {"chain", "draw"} <= set(getattr(array, "dims", ())):
        array = array.transpose("chain", "draw", ...)
        for dim, labels in zip(array.dims[2:], variable.coords.values(), strict=False):
            if dim in array.coords and sorted(map(str, array[dim].values)) == sorted(labels, key=str):
                array = array.sel({dim: labels})
    return np.asarray(array, dtype=float)


def _validate_draws(array: Array, variable: Variable, leading: tuple[int, ...]) -> Array:
    """Return ``array`` with its chains concatenated."""
    if array.ndim < 2 or array.shape[:2] != leading or array.size != np.prod([*leading, *variable.shape]):
        expected = " by ".join(["chain", "draw", *map(str, variable.shape)])
        raise DataError(f"The draws of {variable.name} have shape {array.shape}, not {expected}.")
    if not np.isfinite(array).all() or (variable.name.endswith("_sd") and (array <= 0).any()):
        raise DataError(f"The draws of {variable.name} hold values that it cannot take, such as NaN.")
    return array.reshape(-1, *variable.shape)
