"""Densities of one variable whose logarithms are piecewise linear on a grid."""

import numpy as np

from mmlppl.arrays import Array

_TAIL_LENGTH, _TAIL_RATE = 25.0, 0.7
_FLAT_INCREMENT = 1e-7


def add_tails(grid: Array, log_values: Array) -> tuple[Array, Array]:
    """Add a long cell at each end, in which the density falls more slowly than any prior's."""
    grid = np.concatenate([grid[..., :1] - _TAIL_LENGTH, grid, grid[..., -1:] + _TAIL_LENGTH], axis=-1)
    first, last = (log_values[..., [end]] - _TAIL_RATE * _TAIL_LENGTH for end in (0, -1))
    return grid, np.concatenate([first, log_values, last], axis=-1)


def _integrate_cells(grid: Array, log_values: Array) -> tuple[Array, Array]:
    """Return ``log_values`` relative to their maximum, and each cell's area."""
    log_values = np.maximum(log_values - log_values.max(axis=-1, keepdims=True), -200)
    densities, increments = np.exp(log_values), np.diff(log_values)
    is_flat = np.abs(increments) < _FLAT_INCREMENT
    heights = np.where(is_flat, densities[..., 1:], np.diff(densities) / np.where(is_flat, 1, increments))
    return log_values, np.diff(grid) * heights


def _select_cells(values: Array, cells: Array) -> Array:
    return np.take_along_axis(np.broadcast_to(values, (*cells.shape[:-1], values.shape[-1])), cells, -1)[..., 0]


def invert_cdf(grid: Array, log_values: Array, uniforms: Array) -> tuple[Array, Array]:
    """Return the quantiles, and the normalised log density there.

    The grid runs along the last axis, and the other axes broadcast with those of ``uniforms``.
    """
    log_values, areas = _integrate_cells(grid, log_values)
    cumulative = np.cumsum(areas, axis=-1)
    targets = uniforms * cumulative[..., -1]
    cells = (cumulative[..., :-1] < targets[..., None]).sum(axis=-1, keepdims=True)
    fraction = np.clip(1 - (_select_cells(cumulative, cells) - targets) / _select_cells(areas, cells), 0, 1 - 1e-16)
    increment = _select_cells(np.diff(log_values), cells)
    exponential = np.log1p(fraction * np.expm1(increment)) / np.where(increment == 0, 1, increment)
    position = np.where(np.abs(increment) < _FLAT_INCREMENT, fraction, exponential)
    log_density = _select_cells(log_values, cells) + position * increment - np.log(cumulative[..., -1])
    return _select_cells(grid, cells) + position * _select_cells(np.diff(grid), cells), log_density


def interpolate_log_density(grid: Array, log_values: Array, points: Array) -> Array:
    """Return the normalised log density at ``points``, which broadcast as the uniforms of ``invert_cdf`` do."""
    log_values, areas = _integrate_cells(grid, log_values)
    cells = (grid[..., 1:-1] < points[..., None]).sum(axis=-1, keepdims=True)
    position = (points - _select_cells(grid, cells)) / _select_cells(np.diff(grid), cells)
    log_density = _select_cells(log_values, cells) + position * _select_cells(np.diff(log_values), cells)
    return np.where(np.abs(position - 0.5) <= 0.5 + 1e-9, log_density - np.log(areas.sum(axis=-1)), -np.inf)
