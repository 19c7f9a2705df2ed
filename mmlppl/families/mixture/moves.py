"""Metropolis moves that transfer a redundant component between clusters, which NUTS rarely does."""

import numpy as np

from mmlppl.arrays import Array
from mmlppl.families.joint import get_mean_and_cholesky
from mmlppl.families.mixture.layout import Layout


def redraw_smallest_component(layout: Layout, points: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Propose the lowest-weight component's mean from its prior, which is its posterior if it has no rows.

    A displacement under one column sd is rejected, since it would not indicate that the component is redundant.
    """
    log_weights, means, *other_blocks = layout.split(points.copy())
    mean, cholesky = get_mean_and_cholesky(layout.model.means, layout.width)
    smallest_index = np.arange(len(points)), log_weights[..., 0].argmin(axis=1)
    previous_means, new_whitened = means[smallest_index], rng.standard_normal((len(points), layout.width))
    old_whitened = np.linalg.solve(cholesky, (layout.centre + layout.units * previous_means - mean).T).T
    means[smallest_index] = (mean + new_whitened @ cholesky.T - layout.centre) / layout.units
    is_distant = np.abs(means[smallest_index] - previous_means).max(axis=1) > 1
    return layout.join([log_weights, means, *other_blocks]), np.where(
        is_distant, (new_whitened**2 - old_whitened**2).sum(axis=1) / 2, -np.inf
    )


def merge_and_split(layout: Layout, points: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Merge a component with its nearest neighbour, and split a third one with that pair's offsets.

    The move is an involution, so the acceptance ratio needs only the Jacobian.
    """
    blocks, rows = layout.split(points.copy()), np.arange(len(points))
    log_weights, means, log_sds, pairs = blocks
    source = rng.integers(layout.k, size=len(points))
    neighbour, priorities = _find_nearest_component(means, source), rng.random((len(points), layout.k))
    priorities[rows, source] = priorities[rows, neighbour] = -1
    target, pair = priorities.argmax(axis=1), (rows[:, None], np.column_stack([source, neighbour]))

    def transfer_split(block: Array, merged: Array, scale: Array | float = 1.0) -> None:
        block[rows, source], block[rows, target] = block[rows, target] + scale * (block[pair].swapaxes(0, 1) - merged)
        block[rows, neighbour] = merged

    log_pair_weight = np.logaddexp(log_weights[rows, source], log_weights[rows, neighbour])
    pair_weights = np.exp(log_weights[pair] - log_pair_weight[:, None])
    centre, log_scale = (pair_weights * means[pair]).sum(axis=1), np.zeros((len(points), layout.width))
    if layout.n_sets > 1 and layout.n_scales:
        offsets = ((means[pair] - centre[:, None]) * layout.units / layout.scale_units) ** 2
        offsets = offsets if layout.n_scales == layout.width else offsets.mean(axis=2, keepdims=True)
        log_sd = np.log((pair_weights * (np.exp(2 * log_sds[pair]) + offsets)).sum(axis=1)) / 2
        log_scale += log_sds[rows, target] - log_sd
        transfer_split(log_sds, log_sd)
    if layout.n_sets > 1:
        transfer_split(pairs, (pair_weights * pairs[pair]).sum(axis=1))
    transfer_split(log_weights, log_pair_weight)
    transfer_split(means, centre, np.exp(log_scale))
    return layout.join(blocks), np.where(
        _find_nearest_component(means, source) == target, log_scale.sum(axis=1), -np.inf
    )


def _find_nearest_component(means: Array, components: Array) -> Array:
    rows = np.arange(len(means))
    distances = ((means - means[rows, components][:, None]) ** 2).sum(axis=2)
    distances[rows, components] = np.inf
    return distances.argmin(axis=1)
