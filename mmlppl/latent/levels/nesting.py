"""Nested groupings. Given all other effects, the levels of the outermost one are independent *clusters* of rows."""

from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mmlppl.arrays import Array
from mmlppl.latent.bound import BoundRegression
from mmlppl.latent.observations import Observations
from mmlppl.solvers.base import Layout

_TILE_ROW_COUNT, _MAX_DEPTH = 2048, 3


class GroupColumns(NamedTuple):
    """One grouping's part in the rows."""

    term_index: int
    """Among the layout's groupings."""
    predictor: int
    codes: Array
    values: Array
    """Effect by row."""


class Layer(NamedTuple):
    """One grouping in one tile. Its levels are numbered within the tile."""

    columns: GroupColumns
    effect_indices: Array
    """In the layout: effect by level."""
    first_rows: Array
    row_sums: sparse.csr_array
    child_sums: sparse.csr_array
    """They add up the levels of the next layer, or the rows after the last."""


class Tile(NamedTuple):
    """Whole clusters, few enough for a processor's cache."""

    rows: Array
    observations: Observations
    """As a function of the outer effects."""
    layers: list[Layer]


def list_group_columns(problem: BoundRegression) -> list[GroupColumns]:
    predictor_names, groupings = [predictor.name for predictor in problem.model.linear_predictors], []
    for index, term in enumerate(problem.latent.prior.group_terms):
        values = term.grouping.build_matrix(problem.rows) @ term.standardiser
        codes = term.grouping.get_level_codes(problem.rows)
        groupings.append(GroupColumns(index, predictor_names.index(term.predictor_name), codes, values.T))
    return groupings


def is_nested(inner_codes: Array, outer_codes: Array) -> bool:
    parents = np.empty(inner_codes.max() + 1, dtype=int)
    parents[inner_codes] = outer_codes
    return bool((parents[inner_codes] == outer_codes).all())


def select_nested_groupings(groupings: Sequence[GroupColumns]) -> list[GroupColumns]:
    """Return the grouping with the most effects and those that are nested with it, outermost first."""
    selected: list[GroupColumns] = []
    for grouping in sorted(groupings, key=lambda grouping: -len(grouping.values) * (grouping.codes.max() + 1)):
        candidate = sorted([*selected, grouping], key=lambda grouping: grouping.codes.max())
        if len(selected) < _MAX_DEPTH and all(
            is_nested(inner.codes, outer.codes) for outer, inner in pairwise(candidate)
        ):
            selected = candidate
    return selected


class Nesting:
    """The effects of ``groupings`` are *integrated*, and all others are *outer*."""

    def __init__(self, observations: Observations, layout: Layout, groupings: list[GroupColumns]) -> None:
        self.observations, self.layout, self.groupings = observations, layout, groupings
        spans = [layout.group_spans[grouping.term_index] for grouping in groupings]
        self.outer = np.delete(np.arange(layout.size), np.r_[*spans])

    @cached_property
    def has_empty_levels(self) -> bool:
        """A resolved model keeps the levels of rows that have been left out."""
        counts = (self.layout.group_shapes[grouping.term_index][0] for grouping in self.groupings)
        return any(
            len(np.unique(grouping.codes)) < count for grouping, count in zip(self.groupings, counts, strict=True)
        )

    @cached_property
    def tiles(self) -> list[Tile]:
        order = np.argsort(self.groupings[0].codes, kind="stable")
        return list(self._iter_tiles(order, self.groupings[0].codes[order], np.ones(len(order), dtype=bool)))

    @property
    def row_positions(self) -> Array:
        """Each row's position among the tiles' rows."""
        return np.argsort(np.concatenate([tile.rows for tile in self.tiles]))

    def copy_clusters(self, rows: Array, leave_out: bool) -> Nesting:
        """Return a separate copy of each row's cluster. With ``leave_out``, the row is not observed in its copy."""
        codes, copied = self.groupings[0].codes, copy(self)
        members = build_sums(codes)[codes[rows]]
        copies = np.repeat(np.arange(len(rows)), np.diff(members.indptr))
        is_observed = (members.indices != rows[copies]) | (not leave_out)
        copied.tiles = list(self._iter_tiles(members.indices, copies, is_observed))
        return copied

    def _iter_tiles(self, rows: Array, clusters: Array, is_observed: Array) -> Iterator[Tile]:
        """``clusters`` is ascending."""
        dense_count, starts = (
            len(self.layout.block_of),
            np.unique(np.searchsorted(clusters, clusters[::_TILE_ROW_COUNT])),
        )
        for span in map(slice, starts, [*starts[1:], len(rows)], strict=True):
            observations = self.observations.take(rows[span], self.outer[dense_count:] - dense_count)
            layers = self._build_layers(rows[span], clusters[span], is_observed[span])
            yield Tile(rows[span], observations, layers)

    def _build_layers(self, rows: Array, clusters: Array, is_observed: Array) -> list[Layer]:
        layers: list[Layer] = []
        for grouping in reversed(self.groupings):
            level_count, width = self.layout.group_shapes[grouping.term_index]
            keys = clusters.astype(np.int64) * level_count + grouping.codes[rows]
            _, first_rows, codes = np.unique(keys, return_index=True, return_inverse=True)
            start, row_sums = self.layout.group_spans[grouping.term_index].start, build_sums(codes, is_observed)
            effect_indices = start + width * grouping.codes[rows[first_rows]] + np.arange(width)[:, None]
            child_sums = build_sums(codes[layers[0].first_rows]) if layers else row_sums
            columns = grouping._replace(codes=codes, values=grouping.values[:, rows, None])
            layers.insert(0, Layer(columns, effect_indices, first_rows, row_sums, child_sums))
        return layers


def build_sums(codes: Array, mask: Array | slice = slice(None)) -> sparse.csr_array:
    """Return the matrix that adds up the rows in ``mask`` by their codes."""
    indices = np.arange(len(codes))[mask]
    return sparse.csr_array((np.ones(len(indices)), (codes[mask], indices)), (codes.max() + 1, len(codes)))
