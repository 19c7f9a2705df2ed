"""Every subset of a regression's terms under Zellner's g-prior, in time proportional to their number.

The subsets form a tree that decides one term at a time. A node holds the triangular factor of the undecided
columns and the response, net of the columns taken: taking a column drops its row, and leaving one out costs a few
Givens rotations. Going back up, each node sums the posterior moments beneath it. Whole levels go at once, with the
nodes along the last axis.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmlppl.arrays import Array, compute_column_norms, iter_row_blocks, log_sum_exp

_RANK_TOLERANCE = 1e-9


class SubtreeSums(NamedTuple):
    log_weight: Array
    moments: Array
    """The second moments of (coefficients, -shrinkage), given that the subset is beneath the node."""
    noise_var: Array


class Subsets:
    """``triangle`` is the factor of the centred columns and then the response.

    Term t has ``widths[t]`` columns, and may enter only with the terms in the bit mask ``parents[t]``.
    ``log_prior[k]`` is the prior weight of one subset of k terms.
    """

    def __init__(
        self, triangle: Array, n_rows: int, widths: Sequence[int], parents: Sequence[int], g: float, log_prior: Array
    ) -> None:
        self.n_rows, self.widths, self.parents, self.g, self.log_prior = n_rows, widths, parents, g, log_prior
        self.shrinkage, self.n_dependent = g / (1 + g), 0
        self._leaves: list[tuple[Array, Array]] = []
        units, square = compute_column_norms(triangle), np.zeros((triangle.shape[1],) * 2)
        square[: len(triangle)] = triangle / units
        root = self._explore(square[..., None], np.zeros(1, np.int32), np.zeros(1, np.int32), 0)
        self.masks, self.log_bayes_factors = map(np.concatenate, zip(*self._leaves, strict=True))
        self._leaves.clear()
        self.probabilities = np.exp(
            self.log_bayes_factors + log_prior[np.bitwise_count(self.masks)] - root.log_weight[0]
        )
        scales, moments = units[-1] / units[:-1], root.moments[..., 0]
        self.mean = -moments[:-1, -1] / self.shrinkage * scales
        self.covariance = moments[:-1, :-1] * np.outer(scales, scales) - np.outer(self.mean, self.mean)
        self.noise_var = float(root.noise_var[0] * units[-1] ** 2)

    def _compute_log_posterior(self) -> Array:
        return self.log_bayes_factors + self.log_prior[np.bitwise_count(self.masks)]

    def find_best(self, count: int) -> Array:
        """Return the indices of the most probable subsets, in order."""
        logs = self._compute_log_posterior()
        best = np.argpartition(-logs, min(count, len(logs)) - 1)[:count]
        return best[np.argsort(-logs[best], kind="stable")]

    def rescore(self, log_bayes_factors: Array) -> None:
        """Replace the Bayes factors. The coefficients' moments are not updated."""
        self.log_bayes_factors = log_bayes_factors
        self.probabilities = np.exp((logs := self._compute_log_posterior()) - log_sum_exp(logs))

    @property
    def inclusion(self) -> Array:
        return np.array([self.probabilities[self.masks & (1 << term) > 0].sum() for term in range(len(self.widths))])

    def _explore(self, factors: Array, masks: Array, sizes: Array, term: int) -> SubtreeSums:
        if term == len(self.widths):
            return self._score(factors[0, 0] ** 2, masks, sizes)
        if len(masks) > 1 and len(blocks := list(iter_row_blocks(len(masks), factors[..., 0].size))) > 1:
            parts = [self._explore(factors[..., block], masks[block], sizes[block], term) for block in blocks]
            return SubtreeSums(*(np.concatenate(sums, axis=-1) for sums in zip(*parts, strict=True)))
        width, count = self.widths[term], len(masks)
        is_allowed = masks & self.parents[term] == self.parents[term]
        is_independent = (np.abs(np.einsum("jjn->jn", factors[:width, :width])) > _RANK_TOLERANCE).all(axis=0)
        self.n_dependent += int((is_allowed & ~is_independent).sum())
        included = np.flatnonzero(is_allowed & is_independent)
        children = self._explore(
            np.concatenate([_delete_leading_columns(factors, width), factors[width:, width:, included]], axis=-1),
            np.concatenate([masks, masks[included] | 1 << term]),
            np.concatenate([sizes, sizes[included] + width]),
            term + 1,
        )
        log_weight, noise_var = children.log_weight[:count].copy(), children.noise_var[:count].copy()
        log_weight[included] = np.logaddexp(log_weight[included], children.log_weight[count:])
        fraction = np.exp(children.log_weight[count:] - log_weight[included])
        noise_var[included] += fraction * (children.noise_var[count:] - noise_var[included])
        moments = np.zeros_like(factors)
        moments[width:, width:] = children.moments[..., :count]
        with_term = self._back_substitute(
            factors[:width, :, included], children.moments[..., count:], children.noise_var[count:]
        )
        moments[..., included] += fraction * (with_term - moments[..., included])
        return SubtreeSums(log_weight, moments, noise_var)

    def _back_substitute(self, rows: Array, known: Array, noise_var: Array) -> Array:
        """Back-substitution, on moments: each coefficient is linear in the later ones, plus its own noise."""
        width = len(rows)
        moments = np.empty((rows.shape[1], *rows.shape[1:]))
        moments[width:, width:] = known
        for j in reversed(range(width)):
            slopes = -rows[j, j + 1 :] / rows[j, j]
            moments[j, j + 1 :] = moments[j + 1 :, j] = np.einsum("abn,bn->an", moments[j + 1 :, j + 1 :], slopes)
            moments[j, j] = (moments[j, j + 1 :] * slopes).sum(axis=0) + self.shrinkage * noise_var / rows[j, j] ** 2
        return moments

    def _score(self, unexplained: Array, masks: Array, sizes: Array) -> SubtreeSums:
        """``unexplained`` is 1 - R²."""
        dof = self.n_rows - 1
        log_bayes_factors = ((dof - sizes) * np.log1p(self.g) - dof * np.log1p(self.g * unexplained)) / 2
        self._leaves.append((masks, log_bayes_factors))
        noise_var = (1 + self.g * unexplained) / (1 + self.g) / (dof - 2)
        moments = np.full((1, 1, len(masks)), self.shrinkage**2)
        return SubtreeSums(log_bayes_factors + self.log_prior[np.bitwise_count(masks)], moments, noise_var)


def _delete_leading_columns(factors: Array, count: int) -> Array:
    """The triangular factors with their first columns deleted."""
    for _ in range(count):
        factors = factors[:, 1:].copy()
        for j in range(factors.shape[1]):
            upper, lower = factors[j, j:], factors[j + 1, j:]
            length = np.sqrt(upper[0] ** 2 + lower[0] ** 2)
            cosine, sine = (upper[0] + (length == 0)) / (length + (length == 0)), lower[0] / (length + (length == 0))
            factors[j, j:], factors[j + 1, j:] = cosine * upper + sine * lower, cosine * lower - sine * upper
        factors = factors[:-1]
    return factors
