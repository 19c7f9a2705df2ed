"""A mixture's parameters as one unconstrained vector, and the relabelling of such vectors.

In order: the weights' log ratios in an orthonormal basis, the standardised means, the log sds and the
correlations. A relabelling is then an orthogonal map, so it preserves volume.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.linalg import helmert
from scipy.special import softmax

from mmlppl.arrays import Array, Draws

if TYPE_CHECKING:
    from mmlppl.families.mixture.model import Mixture


def add_inverse_cholesky(draws: Draws) -> Draws:
    return draws | {"_inverse_roots": np.linalg.inv(np.linalg.cholesky(draws["covariances"]))}


def estimate_component_sd(column: Array) -> float:
    """Return a tenth of the sd of ``column``, or less if its values form narrower clusters."""
    distinct = np.unique(column)
    step = max(len(distinct) // 10, 1)
    return float(min(column.std(ddof=1) / 10, np.median(distinct[step:] - distinct[:-step]) / 3))


class ParameterBlocks(NamedTuple):
    """Each field has shape (point, component or distinct covariance, entry)."""

    log_weights: Array
    means: Array
    log_sds: Array
    pairs: Array


class Layout:
    def __init__(self, model: Mixture, values: Array) -> None:
        self.model, self.k, self.width = model, model.k, values.shape[1]
        self.centre, self.units = values.mean(axis=0), values.std(axis=0)
        self.contrasts = helmert(self.k)
        self.n_sets, per_set = model.structure.get_scale_shape(self.k, self.width)
        self.lower = np.tril_indices(self.width if model.structure.correlated else 0, -1)
        self.scale_units = self.units if per_set == self.width else np.sqrt([np.mean(self.units**2)])
        self.n_scales = 0 if model.known_scales else per_set
        sizes = [self.k - 1, self.k * self.width, self.n_sets * self.n_scales, self.n_sets * len(self.lower[0])]
        self.ends, self.n_dim = np.cumsum(sizes), sum(sizes)
        self.floor = np.zeros(self.width) if model.floor is None else np.array(model.floor)

    def split(self, points: Array) -> ParameterBlocks:
        ratios, means, log_sds, pairs = np.split(points, self.ends[:-1], axis=1)
        return ParameterBlocks(
            (ratios @ self.contrasts)[..., None],
            means.reshape(len(points), self.k, self.width),
            log_sds.reshape(len(points), self.n_sets, self.n_scales),
            pairs.reshape(len(points), self.n_sets, len(self.lower[0])),
        )

    def join(self, blocks: Sequence[Array]) -> Array:
        log_weights, *other_blocks = blocks
        flat_blocks = (block.reshape(len(block), block[0].size) for block in other_blocks)
        return np.hstack([log_weights[..., 0] @ self.contrasts.T, *flat_blocks])

    def unpack_draws(self, points: Array) -> Draws:
        log_weights, means, scales, pairs = self.split(points)
        sds = np.exp(scales) * self.scale_units if self.n_scales else np.array(self.model.column_scales)[None, None]
        factors = np.tile(np.eye(self.width), (len(points), self.n_sets, 1, 1))
        factors[..., self.lower[0], self.lower[1]] = np.sinh(pairs)
        factors *= (sds / np.linalg.norm(factors, axis=-1))[..., None]
        covariances = factors @ factors.swapaxes(-1, -2) + np.diag(self.floor**2)
        return add_inverse_cholesky(
            {
                "weights": softmax(log_weights[..., 0], axis=1),
                "means": self.centre + self.units * means,
                "covariances": np.repeat(covariances, self.k // self.n_sets, axis=1),
            }
        )

    def pack_point(self, weights: Array, means: Array, covariances: Array) -> Array:
        """Return the unconstrained point nearest to these parameters."""
        factors = np.linalg.cholesky(covariances[: self.n_sets])
        scales = np.log(np.linalg.norm(factors, axis=-1)[:, : self.n_scales] / self.scale_units[: self.n_scales])
        pairs = np.arcsinh((factors / np.einsum("kii->ki", factors)[..., None])[:, self.lower[0], self.lower[1]])
        blocks = [np.log(weights)[:, None], (means - self.centre) / self.units, scales, pairs]
        return self.join([block[None] for block in blocks])[0]

    def fit_relabelling(self, points: Array) -> Callable[[Array], Array]:
        """Estimate each component's feature means and sds from ``points``, sorted by decreasing density.

        The returned function relabels points to match those estimates, by solving an assignment problem.
        """
        features = self._extract_features(points[:: len(points) // 1500 + 1])
        centres, spreads = features[0], np.ones_like(features[0])
        for _ in range(12):
            matched = np.take_along_axis(features, _assign_labels(features, centres, spreads)[..., None], axis=1)
            previous_centres, centres, spreads = centres, matched.mean(axis=0), matched.std(axis=0) + 1e-9
            if np.allclose(previous_centres, centres):
                break
        order = np.argsort(centres[:, 1])  # the first column determines only the final label order
        centres, spreads = centres[order], spreads[order]

        def relabel(points: Array) -> Array:
            labels, relabelled = _assign_labels(self._extract_features(points), centres, spreads), points.copy()
            if (is_permuted := (labels != np.arange(self.k)).any(axis=1)).any():
                blocks, order = self.split(points[is_permuted]), labels[is_permuted, :, None]
                relabelled[is_permuted] = self.join(
                    [np.take_along_axis(block, order, 1) if block.shape[1] > 1 else block for block in blocks]
                )
            return relabelled

        return relabel

    def _extract_features(self, points: Array) -> Array:
        return np.concatenate([block for block in self.split(points) if block.shape[1] == self.k], axis=2)


def _assign_labels(features: Array, centres: Array, spreads: Array) -> Array:
    """Return, for each point, the index of the component assigned to each label."""
    from scipy.optimize import linear_sum_assignment

    costs = np.stack([(((features - c) / s) ** 2).sum(axis=2) for c, s in zip(centres, spreads, strict=True)], axis=1)
    labels = np.nan_to_num(costs, nan=1e300, posinf=1e300, copy=False).argmin(axis=2)
    for i in np.flatnonzero((np.sort(labels, axis=1) != np.arange(len(centres))).any(axis=1)):
        labels[i] = linear_sum_assignment(costs[i])[1]
    return labels
