"""The integral over one tile's nested group effects, for a few draws of everything else.

Each level's nodes are placed by a Gaussian approximation of its rows, given the nodes of the levels around it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mmlppl.arrays import Array
from mmlppl.integrators.lattice import LatticeRule, sum_squares
from mmlppl.latent.levels.nesting import Layer, Tile
from mmlppl.solvers.base import GaussianPrior, invert_cholesky_factors, invert_lower_triangles

type RowFunction = Callable[[list[Array | float]], tuple[Array, Array | None]]
"""From what the effects add to each predictor to the rows' log densities, and any statistics to average."""
type UniformSource = Callable[[int, int], Array]
"""From a dimension and a level count to uniforms: dimension by level by draw."""


class Integral(NamedTuple):
    log_values: Array
    """Level by draw."""
    effects: list[Array]
    """For this layer and those inside it: effect by level by draw."""
    statistics: Array | None
    """Statistic by row by draw."""


class _LevelGaussians(NamedTuple):
    """The small axes come first, and the draws last."""

    weighted_columns: list[Array]
    """The layer's columns, times the rows' precision once the inner layers are integrated out."""
    whiteners: Array
    prior_whiteners: Array
    log_volume: Array
    """Relative to the prior's."""

    def solve(self, layer: Layer, values: Array) -> Array:
        """Return the effects' mean, given the residuals ``values``."""
        sums = [layer.row_sums @ (column * values) for column in self.weighted_columns]
        return _multiply_matrices(self.whiteners.swapaxes(0, 1), _multiply_matrices(self.whiteners, sums))

    def compute_log_prior(self, effects: Array) -> Array:
        """Without its normalising constant."""
        return sum_squares(_multiply_matrices(self.prior_whiteners, effects)) * -0.5


def _multiply_matrices(matrices: Array, vectors: Sequence[Array] | Array) -> Array:
    total = matrices[:, 0] * vectors[0]
    for index in range(1, len(vectors)):
        total += matrices[:, index] * vectors[index]
    return total


def _compute_row_values(columns: Sequence[Array] | Array, effects: Array, codes: Array) -> Array:
    effects = effects.astype(columns[0].dtype, copy=False)
    total = columns[0] * effects[0].take(codes, axis=0)
    for index in range(1, len(effects)):
        total += columns[index] * effects[index].take(codes, axis=0)
    return total


class ClusterIntegral:
    def __init__(self, tile: Tile, prior: GaussianPrior, informations: list[Array], residuals: list[Array]) -> None:
        """For each predictor, a row acts as an observation of ``residuals`` with the precision ``informations``.

        All arrays of rows take the floating-point type of ``residuals``.
        """
        self.informations, self.residuals = informations, residuals
        self.layers = [
            layer._replace(columns=layer.columns._replace(values=layer.columns.values.astype(residuals[0].dtype)))
            for layer in tile.layers
        ]
        self.gaussians: list[_LevelGaussians] = []
        for depth in reversed(range(len(self.layers))):
            self.gaussians.insert(0, self._approximate_layer(depth, prior))

    def _approximate_layer(self, depth: int, prior: GaussianPrior) -> _LevelGaussians:
        layer = self.layers[depth]
        index, predictor, _, columns = layer.columns
        weighted = [self.informations[predictor] * column for column in columns]
        for inner, gaussians in zip(self.layers[depth + 1 :], self.gaussians, strict=True):
            for total, column in zip(weighted, columns, strict=True) if inner.columns.predictor == predictor else ():
                total -= _compute_row_values(
                    gaussians.weighted_columns, gaussians.solve(inner, column), inner.columns.codes
                )
        grams = np.array([[layer.row_sums @ (first * second) for second in columns] for first in weighted])
        precisions = grams + prior.level_precisions[index].transpose(1, 2, 0)[:, :, None]
        whiteners = invert_cholesky_factors(precisions).transpose(2, 3, 0, 1)
        prior_whiteners = invert_lower_triangles(prior.level_roots[index]).transpose(1, 2, 0)[:, :, None]
        log_volume = sum(np.log(whiteners[axis, axis] * prior_whiteners[axis, axis]) for axis in range(len(columns)))
        return _LevelGaussians(weighted, whiteners, prior_whiteners, np.asarray(log_volume))

    def compute_leverages(self) -> Array:
        """Return each row's leverage on its level of the innermost layer."""
        _, predictor, codes, columns = self.layers[-1].columns
        whitened = _multiply_matrices(self.gaussians[-1].whiteners[:, :, codes], columns)
        return self.informations[predictor] * (whitened**2).sum(axis=0)

    def standardise_effects(self, effects: Array) -> Array:
        """Return the standard values at which the nodes of the first layer would be ``effects``."""
        layer, gaussians = self.layers[0], self.gaussians[0]
        factors = invert_lower_triangles(gaussians.whiteners.transpose(2, 3, 0, 1)).transpose(3, 2, 0, 1)
        return _multiply_matrices(factors, effects - gaussians.solve(layer, self.residuals[layer.columns.predictor]))

    def integrate_effects(
        self,
        function: RowFunction,
        rules: Sequence[LatticeRule],
        shifts: UniformSource,
        selectors: UniformSource | None,
    ) -> Integral:
        """With ``selectors`` the effects are one node for each level, drawn by its weight. Otherwise they are means."""

        def integrate_layer(depth: int, additions: list[Array | float]) -> Integral:
            if depth == len(self.layers):
                log_densities, statistics = function(additions)
                return Integral(log_densities, [], statistics)
            layer, gaussians = self.layers[depth], self.gaussians[depth]
            _, predictor, codes, columns = layer.columns
            mean = gaussians.solve(layer, self.residuals[predictor] - additions[predictor])
            nodes, node_additions = [], list(additions)
            for standard, log_weights in rules[depth].iter_nodes(shifts(*mean.shape[:2])):
                effects = mean + _multiply_matrices(gaussians.whiteners.swapaxes(0, 1), standard)
                node_additions[predictor] = _compute_row_values(columns, effects, codes)
                node_additions[predictor] += additions[predictor]
                inner = integrate_layer(depth + 1, node_additions)
                log_weights = log_weights + gaussians.compute_log_prior(effects)
                nodes.append(
                    Integral(
                        layer.child_sums @ inner.log_values + log_weights, [effects, *inner.effects], inner.statistics
                    )
                )
            return self._combine_nodes(depth, nodes, selectors)

        return integrate_layer(0, [0.0] * len(self.residuals))

    def _combine_nodes(self, depth: int, nodes: list[Integral], selectors: UniformSource | None) -> Integral:
        log_terms, codes = np.fmax([node.log_values for node in nodes], -1e30), self.layers[depth].columns.codes
        weights = np.exp(log_terms - (largest := log_terms.max(axis=0)), dtype=self.residuals[0].dtype)
        weights /= (totals := weights.sum(axis=0))
        if selectors:
            remainders = selectors(1, len(totals))[0]
            for node_weights in weights:
                was_positive, remainders = remainders >= 0, remainders - node_weights
                node_weights[:] = was_positive & (remainders < 0)
            weights[-1] += remainders >= 0  # rounding left a remainder

        def average_nodes(values: list[Array], indices: Array) -> Array:
            total = weights[0].take(indices, axis=0) * values[0]
            for node_weights, node_values in zip(weights[1:], values[1:], strict=True):
                total += node_weights.take(indices, axis=0) * node_values
            return total

        effects = [
            average_nodes([node.effects[offset] for node in nodes], codes[layer.first_rows])
            for offset, layer in enumerate(self.layers[depth:])
        ]
        statistics = [node.statistics for node in nodes if node.statistics is not None]
        log_values = largest + np.log(totals) + self.gaussians[depth].log_volume
        return Integral(log_values, effects, average_nodes(statistics, codes) if statistics else None)
