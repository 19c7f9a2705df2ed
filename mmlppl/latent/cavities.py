"""A proposal for the blocks' local scales: each one's prior times its cavity, as in expectation propagation."""

from collections.abc import Iterator

import numpy as np

from mmlppl.arrays import Array, iter_row_blocks
from mmlppl.integrators.tabulated import add_tails, interpolate_log_density, invert_cdf
from mmlppl.latent.prior import LatentPrior
from mmlppl.solvers.dense import DenseConditional

_GRID_SIZE = 24
_DEFENSIVE_WEIGHT = 0.02
"""The fraction of nodes in which some scale is uniform on its grid, in case the cavities mislead."""


def _compute_cavities(conditional: DenseConditional) -> tuple[Array, Array]:
    """At the first node: along each block's principal axes, the rows act as independent estimates with variances."""
    block_of, root = conditional.prior.layout.block_of, conditional.outer_root[0]
    means, variances = conditional.mean[0, : len(block_of)].copy(), (root[: len(block_of)] ** 2).sum(axis=1)
    for block in np.flatnonzero(np.bincount(block_of) > 1):
        indices = np.flatnonzero(block_of == block)
        axes, sds, _ = np.linalg.svd(root[indices], full_matrices=False)
        means[indices], variances[indices] = means[indices] @ axes, sds**2
    data_fraction = np.maximum(1 - variances * np.exp(-2 * conditional.prior.log_sds[0]), 1e-8)
    return means / data_fraction, variances / data_fraction


class LocalProposal:
    """It covers the free local scales, at ``indices`` in a point, of the blocks that the solver holds as dense."""

    def __init__(self, prior: LatentPrior, reference: Array, conditional: DenseConditional) -> None:
        self.prior, block_of = prior, conditional.prior.layout.block_of
        blocks = np.unique(block_of)
        self.blocks = blocks[np.isin(prior.local_indices[blocks], prior.space.free)]
        self.indices = prior.local_indices[self.blocks]
        if not len(self.blocks):
            return
        (estimates, variances), is_covered = _compute_cavities(conditional), np.isin(block_of, self.blocks)
        self._block_of = np.searchsorted(self.blocks, block_of[is_covered])
        self._starts = np.searchsorted(self._block_of, np.arange(len(self.blocks)))
        unexplained = prior.compute_unexplained_variance(reference[None], conditional.noise_variance)[0, block_of]
        self._squares, self._relative_variances = estimates[is_covered] ** 2, (variances / unexplained)[is_covered]
        with np.errstate(all="ignore"):  # a search may pass through scales at which the arithmetic fails
            self._grid = self._build_grid(reference, conditional)
            self._log_priors = self._compute_log_prior(self._grid)

    def _compute_log_prior(self, grid: Array) -> Array:
        values = np.empty_like(grid)
        for scale_prior, indices in self.prior.space.indices_by_prior.items():
            mask = np.isin(self.indices, indices)
            values[mask] = scale_prior.kernel.log_density(grid[mask])
        return np.maximum(values, -1e6)

    def _compute_log_likelihood(self, grid: Array, points: Array, noise_variance: Array) -> Array:
        """Return node by block by grid point."""
        log_units, exponents = (values[:, self.blocks, None] for values in self.prior.compute_log_units(points))
        unexplained = self.prior.compute_unexplained_variance(points, noise_variance)[:, self.blocks[self._block_of]]
        variances = np.exp(np.clip(2 * (log_units + exponents * grid), -600, 600))[:, self._block_of]
        variances += (self._relative_variances * unexplained)[..., None]
        deviances = np.log(variances) + self._squares[:, None] / variances
        if len(self._block_of) > len(self.blocks):
            deviances = np.add.reduceat(deviances, self._starts, axis=1)
        return -0.5 * deviances

    def _build_grid(self, reference: Array, conditional: DenseConditional) -> Array:
        """Its points are dense where the scale is likely, and still span from its prior to the size of its effects."""
        centres = np.array([self.prior.space.priors[index].kernel.centre for index in self.indices])
        log_units, exponents = (values[0, self.blocks] for values in self.prior.compute_log_units(reference[None]))
        log_size = (
            np.log(
                np.sum(
                    conditional.mean[0, np.flatnonzero(np.isin(conditional.prior.layout.block_of, self.blocks))] ** 2
                )
                + 1e-300
            )
            / 2
        )
        extent = np.clip(np.maximum((log_size - log_units) / exponents, reference[self.indices]) - centres, 0, 60)
        low, high = centres - 9, centres + extent + 7
        grid, probabilities = np.linspace(low, high, 5 * _GRID_SIZE, axis=1), np.linspace(0, 1, _GRID_SIZE)[1:-1, None]
        for _ in range(2):
            values = self._compute_log_likelihood(grid, reference[None], conditional.noise_variance)[0]
            values += self._compute_log_prior(grid)
            tempered = np.logaddexp(0.25 * (values - values.max(axis=1, keepdims=True)), -3.5)
            grid = np.column_stack([low, invert_cdf(grid, tempered, probabilities)[0].T, high])
        return grid

    def _iter_tables(self, points: Array, noise_variance: Array) -> Iterator[tuple[slice, Array, Array]]:
        """Yield some nodes, the grid, and the log densities on it given the nodes' global hyperparameters."""
        if not len(self.blocks):
            return
        floor = np.log(_DEFENSIVE_WEIGHT / len(self.blocks) / np.ptp(self._grid, axis=1, keepdims=True))
        for nodes in iter_row_blocks(len(points), 8 * len(self._block_of) * _GRID_SIZE):
            values = self._log_priors + self._compute_log_likelihood(self._grid, points[nodes], noise_variance[nodes])
            yield nodes, *add_tails(self._grid, np.fmax(values - values.max(axis=2, keepdims=True), floor))

    def fill_points(self, points: Array, noise_variance: Array, uniforms: Array) -> Array:
        """Write the local scales into ``points``, and return their log density."""
        log_density = np.zeros(len(points))
        for nodes, grid, values in self._iter_tables(points, noise_variance):
            points[nodes, self.indices], log_densities = invert_cdf(grid, values, uniforms[nodes])
            log_density[nodes] = log_densities.sum(axis=1)
        return log_density

    def compute_log_density(self, points: Array, noise_variance: Array) -> Array:
        log_density = np.zeros(len(points))
        for nodes, grid, values in self._iter_tables(points, noise_variance):
            log_density[nodes] = interpolate_log_density(grid, values, points[nodes, self.indices]).sum(axis=1)
        return log_density
