"""Match rows between passes over a stream whose row order can change, as Dask's does after a shuffle."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from mmlppl.arrays import Array
from mmlppl.errors import DataError
from mmlppl.tables.table import Table

ROWS_CHANGED = (
    "The rows have changed between passes over the data. Fit the model again. If data is a Dask DataFrame whose "
    "values vary between computations, first call data.persist() or write it to Parquet."
)


def hash_rows(block: Table) -> Array:
    """Return a 64-bit hash of each row's values, which ignores the index and the numeric columns' dtypes."""
    columns = {
        name: block.get_numbers(name) if block.is_numeric(name) else block.get_raw_labels(name) for name in block.names
    }
    return pd.util.hash_pandas_object(pd.DataFrame(columns, copy=False), index=False).to_numpy()


class _HashMatcher:
    """Matches rows by hash. Identical rows are interchangeable."""

    def __init__(self, first_pass_hashes: Array) -> None:
        self._row_indices = np.argsort(first_pass_hashes, kind="stable")
        self._sorted_hashes = first_pass_hashes[self._row_indices]
        self._match_counts = np.zeros(len(first_pass_hashes), dtype=int)
        """How many rows with each hash are matched already, stored at the hash's first slot."""

    def match_rows(self, hashes: Array) -> Array:
        """Return the first-pass index of each row of a block. No index is returned twice."""
        order = np.argsort(hashes, kind="stable")
        hashes = hashes[order]
        first_slots = np.searchsorted(self._sorted_hashes, hashes)
        duplicate_ranks = np.arange(len(hashes)) - np.searchsorted(hashes, hashes)
        slots = first_slots + self._match_counts.take(first_slots, mode="clip") + duplicate_ranks
        if (slots >= len(self._sorted_hashes)).any() or (self._sorted_hashes[slots] != hashes).any():
            raise DataError(ROWS_CHANGED)
        np.add.at(self._match_counts, first_slots, 1)
        row_indices = np.empty(len(hashes), dtype=int)
        row_indices[order] = self._row_indices[slots]
        return row_indices


class RowIndexer:
    """Assigns first-pass indices to the rows of a later pass: by hash, or sequentially if there are no hashes."""

    def __init__(self, expected_row_count: int, first_pass_hashes: Array | None) -> None:
        self._row_count, self._expected_row_count = 0, expected_row_count
        self._matcher = None if first_pass_hashes is None else _HashMatcher(first_pass_hashes)

    def assign_indices(self, block_row_count: int, hashes: Array | None) -> Array:
        self._row_count += block_row_count
        if self._row_count > self._expected_row_count:
            raise DataError(ROWS_CHANGED)
        if self._matcher is None or hashes is None:
            return np.arange(self._row_count - block_row_count, self._row_count)
        return self._matcher.match_rows(hashes)

    def require_all_rows(self) -> None:
        if self._row_count != self._expected_row_count:
            raise DataError(ROWS_CHANGED)


class Segment(NamedTuple):
    """A slice of a block's rows, and their first-pass indices."""

    block: Table
    rows: slice
    indices: Array


class RangeReader:
    """Reads one pass in ascending ranges of first-pass indices, and buffers the blocks that arrive early."""

    def __init__(self, indexed_blocks: Iterator[tuple[Table, Array]]) -> None:
        """Each block comes with its rows' first-pass indices, in ascending order."""
        self._indexed_blocks, self.next_row = indexed_blocks, 0
        self._buffer: list[tuple[Table, Array]] = []

    def read_range(self, start: int, stop: int) -> list[Segment]:
        while True:
            self._buffer = [(block, indices) for block, indices in self._buffer if len(block) and indices[-1] >= start]
            segments = []
            for block, indices in self._buffer:
                rows = slice(*np.searchsorted(indices, [start, stop]).tolist())
                if rows.stop > rows.start:
                    segments.append(Segment(block, rows, indices[rows]))
            if sum(len(segment.indices) for segment in segments) == stop - start:
                self.next_row = stop
                return segments
            self._buffer.append(next(self._indexed_blocks))
