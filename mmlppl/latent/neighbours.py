"""Each row's standardised noise as a regression on that of a few other rows."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from mmlppl.arrays import Array, Rows
from mmlppl.formulas.correlation import Correlation
from mmlppl.latent.specification import Specification
from mmlppl.tables.table import Table
from mmlppl.terms.correlations import NoiseStructure


class Locations(NamedTuple):
    """Each row's series, as a code, and its position in it."""

    series: Array
    positions: Array

    @classmethod
    def from_table(cls, model: Specification, table: Table) -> Locations:
        correlation = Correlation.from_text(model.correlation)
        positions = correlation.read_positions(table, model.design.learnt.states["correlation"])
        locations = cls(correlation.read_series(table).codes.astype(int), positions)
        correlation.require_distinct_times(table, *locations, locations.order)
        return locations

    @property
    def order(self) -> Array:
        return np.lexsort((self.positions, self.series))

    def find_neighbours(self, is_source: Array, reach: int, direction: int = -1) -> Array:
        """Return the nearest ``reach`` source rows before each row in its series, or after it. -1 stands for none."""
        order = self.order[::-direction]
        sources, counts = np.append(order[is_source[order]], -1), np.cumsum(is_source[order]) - is_source[order]
        neighbours = np.empty((len(order), reach), dtype=int)
        neighbours[order] = sources[np.maximum(counts[:, None] - np.arange(1, reach + 1), -1)]
        return np.where(self.series[neighbours] == self.series[:, None], neighbours, -1)


class NeighbourRegression:
    """Of the rows ``targets``, each on its row of ``neighbours``. Rows with the same pattern share one solve."""

    def __init__(self, structure: NoiseStructure, positions: Array, targets: Array, neighbours: Array) -> None:
        self.structure, self.targets, self.neighbours = structure, targets, neighbours
        patterns = np.column_stack([positions[targets], np.where(neighbours < 0, np.nan, positions[neighbours])])
        if structure.is_stationary:
            patterns = (patterns - patterns[:, :1]).round(9)
        frame = pd.DataFrame(patterns)
        self._codes = frame.groupby(list(frame), sort=False, dropna=False).ngroup().to_numpy()
        self._patterns = patterns[np.unique(self._codes, return_index=True)[1]]

    @classmethod
    def from_earlier_rows(cls, structure: NoiseStructure, locations: Locations) -> NeighbourRegression:
        rows = np.arange(len(locations.series))
        return cls(structure, locations.positions, rows, locations.find_neighbours(rows >= 0, structure.reach))

    def solve(self, correlations: Array, rows: Rows = slice(None)) -> tuple[Array, Array]:
        """Return the coefficients, as draw by row by neighbour, and the remaining sds."""
        codes = self._codes[rows]
        used, codes = (slice(None), codes) if isinstance(rows, slice) else np.unique(codes, return_inverse=True)
        is_present, positions = ~np.isnan(self._patterns[used]), np.nan_to_num(self._patterns[used])
        cross = self.structure.correlate(correlations, positions[:, :1], positions[:, 1:]) * is_present[:, 1:]
        coefficients, size = cross, cross.shape[-1]
        if size > 1:
            matrices = self.structure.correlate(correlations, positions[:, 1:, None], positions[:, None, 1:])
            matrices = np.where(is_present[:, 1:, None] & is_present[:, None, 1:], matrices, np.eye(size))
            coefficients = np.linalg.solve(matrices + 1e-13 * np.eye(size), cross[..., None])[..., 0]
        sds = np.sqrt(np.maximum(1 - (coefficients * cross).sum(axis=-1), 1e-14))
        return coefficients[:, codes], sds[:, codes]

    @cached_property
    def _columns(self) -> Array:
        return np.column_stack([self.targets, np.maximum(self.neighbours, 0)]).astype(np.int32)

    def compress(self, values: Array) -> tuple[Array, Array, Array] | None:
        """Return each pattern's first row, its row count, and a triangle with the same products as its ``values``.

        A triangle's axes are row, then target or neighbour, then column. Return None if they would not be smaller.
        """
        size = self._columns.shape[1] * values.shape[1]
        if 2 * len(self._patterns) * size > len(values):
            return None
        counts, triangles = np.bincount(self._codes), np.zeros((len(self._patterns), size, size))
        members = np.split(np.argsort(self._codes, kind="stable"), np.cumsum(counts)[:-1])
        for triangle, rows in zip(triangles, members, strict=True):
            triangle[: len(rows)] = np.linalg.qr(values[self._columns[rows]].reshape(len(rows), size), mode="r")
        return (
            np.array([rows[0] for rows in members]),
            counts,
            triangles.reshape(len(counts), size, -1, values.shape[1]),
        )

    def build_whitener(self, correlations: Array, scales: Array) -> tuple[sparse.csr_array, Array]:
        """Return a square block for each draw that makes noise with the sds ``scales`` standard and independent.

        Also return each block's log determinant.
        """
        coefficients, sds = self.solve(correlations)
        entries = np.concatenate([np.ones((*sds.shape, 1)), -coefficients], axis=-1)
        entries /= sds[..., None] * scales[:, self._columns] if scales.shape[1] > 1 else (sds * scales)[..., None]
        starts = np.arange(0, entries.size + 1, entries.shape[-1], dtype=np.int32)
        columns = np.tile(self._columns.ravel(), len(sds))
        matrix = sparse.csr_array((entries.ravel(), columns, starts), (sds.size, sds.shape[1]))
        return matrix, np.log(entries[..., 0]).sum(axis=1)
