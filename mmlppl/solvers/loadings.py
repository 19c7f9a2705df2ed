"""Linear functions of a regression's weights or effects, and the map between the two."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from mmlppl.arrays import Array, Rows, multiply_matrices
from mmlppl.errors import require_not_none


class Loadings(NamedTuple):
    """One linear function in each row."""

    dense: Array
    groups: sparse.csr_array | None = None
    """On the effects of the known levels."""
    new: Array | None = None
    """On the effects of one new level of each grouping."""

    def take(self, rows: Rows) -> Loadings:
        return Loadings(*(None if part is None else part[rows] for part in self))  # type: ignore[arg-type]

    def scale_rows(self, factors: Array | None) -> Loadings:
        if factors is None:
            return self
        if (groups := self.groups) is not None:
            values = groups.data * np.repeat(factors, np.diff(groups.indptr))
            groups = sparse.csr_array((values, groups.indices, groups.indptr), groups.shape)
        new = None if self.new is None else self.new * factors[:, None]
        return Loadings(self.dense * factors[:, None], groups, new)

    def add(self, other: Loadings) -> Loadings:
        return Loadings(self.dense + other.dense, None if self.groups is None else self.groups + other.groups)

    def multiply(self, effects: Array) -> Array:
        """Return a column for each row of ``effects``, which holds the dense effects and then the groups'."""
        width = self.dense.shape[1]
        values = self.dense @ effects[:, :width].T
        return values if self.groups is None else values + self.groups @ effects[:, width:].T

    def multiply_transposed(self, values: Array) -> Array:
        return np.append(values @ self.dense, [] if self.groups is None else values @ self.groups)


def stack_loadings(parts: list[Loadings]) -> Loadings:
    if len(parts) == 1:
        return parts[0]
    groups = None if parts[0].groups is None else sparse.vstack([part.groups for part in parts], "csr")
    return Loadings(np.vstack([part.dense for part in parts]), groups)


class EffectMap(NamedTuple):
    """One linear predictor's working weights are ``centre + dense @ effects``.

    ``groups`` maps all group effects to this predictor's, on their columns as written. ``new`` does so for a new level.
    """

    centre: Array
    dense: Array
    groups: sparse.csr_array | None = None
    new: Array | None = None

    def convert_loadings(self, loadings: Loadings) -> tuple[Loadings, Array]:
        """Return the same functions as loadings on the effects, and their constants."""
        groups = None if loadings.groups is None else loadings.groups @ self.groups
        if groups is None and self.groups is not None:
            groups = sparse.csr_array((len(loadings.dense), self.groups.shape[1]))
        new = None if loadings.new is None else loadings.new @ require_not_none(self.new)
        return Loadings(multiply_matrices(loadings.dense, self.dense), groups, new), loadings.dense @ self.centre
