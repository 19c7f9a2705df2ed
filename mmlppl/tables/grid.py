"""Convert text cells to tables. Shared by the text file and worksheet readers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, compress, zip_longest

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mmlppl.arrays import Array
from mmlppl.errors import DataError, format_suggestion
from mmlppl.tables.columns import MISSING_VALUE_CODES, Cells, Column, NumberFormat, mask_missing_codes, parse_column
from mmlppl.tables.layout import SKIP_HINT, Layout, Row
from mmlppl.tables.options import ReadOptions
from mmlppl.tables.table import Table, align_column_names

_MIN_THREADED_ROW_COUNT = 10_000
_TOTAL = re.compile(r"\s*(grand |sub)?(totals?|sum):?\s*", re.IGNORECASE)


class Grid(ABC):
    """Rows of text under a header."""

    source: str
    options: ReadOptions
    layout: Layout
    number_format: NumberFormat
    first_line: int
    """The number of the line below the header."""

    @abstractmethod
    def iter_batches(self, single_batch: bool) -> Iterator[pa.Table]:
        """Yield every row below the header, including blank rows, as string columns."""

    @property
    def names(self) -> list[str]:
        return [name for _, name in self.layout.columns]

    def iter_blocks(self, columns: Sequence[str] | None, block_rows: int | None) -> Iterator[Table]:
        aligned_names = align_column_names(self.names, columns or ())
        column_mask = [columns is None or name in columns for name in aligned_names]
        line, row_count, totals = self.first_line, 0, _TotalsRowDetector()
        for cells in _rebatch_rows(self.iter_batches(block_rows is None), block_rows, self.layout.width):
            lines = np.arange(line, line + len(cells))
            line += len(cells)
            cells, lines = self._drop_blank_rows(cells, lines)
            block = self._parse_block(cells, column_mask, pd.RangeIndex(row_count, row_count + len(lines)), lines)
            row_count += len(block)
            totals.add(block, cells)
            yield block
        if totals.line:
            raise DataError(f"Line {totals.line} of {self.source} holds the totals of the rows above. Delete it.")

    def _drop_blank_rows(self, cells: pa.Table, lines: Array) -> tuple[pa.Table, Array]:
        # Drop blank rows, but keep rows of explicit missing-value codes.
        blank_rows = np.flatnonzero(_is_blank(cells.column(0)))
        for column in cells.columns[1:]:
            blank_rows = blank_rows[_is_blank(column.take(blank_rows))] if len(blank_rows) else blank_rows
        if not len(blank_rows):
            return cells, lines
        row_mask = np.ones(len(lines), dtype=bool)
        row_mask[blank_rows] = False
        return cells.filter(row_mask), lines[row_mask]

    def _parse_block(self, cells: pa.Table, column_mask: list[bool], index: pd.Index, lines: Array) -> Table:
        options = self.options
        aligned_names = align_column_names(self.names, options.text)
        text_columns = {
            name for name, aligned_name in zip(self.names, aligned_names, strict=True) if aligned_name in options.text
        }

        def parse_named_column(heading: tuple[int, str]) -> tuple[str, Column]:
            column_index, name = heading
            values, source_text = parse_column(
                cells.column(column_index), self.number_format, MISSING_VALUE_CODES + options.na, name in text_columns
            )
            return name, Column(mask_missing_codes(values, options.na, self.number_format.decimal), source_text)

        headings = compress(self.layout.columns, column_mask)
        if len(cells) < _MIN_THREADED_ROW_COUNT:
            return Table.from_columns(list(map(parse_named_column, headings)), index, lines)
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            return Table.from_columns(list(pool.map(parse_named_column, headings)), index, lines)

    def _make_extra_cells_error(self, line: int) -> DataError:
        return DataError(
            f"Line {line} of {self.source} has more cells than the header. "
            f"Name every column, and quote any cell that contains the separator. {SKIP_HINT}"
        )

    def batch_rows(self, rows: Iterable[Row], line: int) -> Iterator[pa.Table]:
        """Batch variable-length ``rows``, the first at ``line``. Short rows are padded with empty cells."""
        width = self.layout.width
        for batch in batched(rows, max(200_000 // width, 1), strict=False):
            for offset, row in enumerate(batch):
                if len(row) > width and "".join(row[width:]).strip():
                    raise self._make_extra_cells_error(line + offset)
            columns = list(zip_longest(*batch, fillvalue=""))[:width]
            columns += [("",) * len(batch)] * (width - len(columns))
            yield pa.table([pa.array(column, pa.string()) for column in columns], make_positional_names(width))
            line += len(batch)


def make_positional_names(width: int) -> list[str]:
    return [str(index) for index in range(width)]


def require_text_columns(names: Sequence[str], options: ReadOptions) -> None:
    if unknown_names := sorted(set(options.text) - set(align_column_names(names, options.text))):
        name = unknown_names[0]
        raise DataError(
            f"The text= option names {name!r}, and there is no such column. {format_suggestion(name, names)}"
        )


def _is_blank(cells: Cells) -> Array:
    return pc.or_(pc.equal(pc.binary_length(cells), 0), pc.utf8_is_space(cells)).to_numpy()


def _rebatch_rows(batches: Iterator[pa.Table], block_rows: int | None, width: int) -> Iterator[pa.Table]:
    """Yield blocks of ``block_rows`` rows, or one block if it is None. At least one block is yielded."""
    pending, pending_row_count, any_yielded = [], 0, False
    for batch in batches:
        pending.append(batch)
        pending_row_count += len(batch)
        while block_rows and pending_row_count >= block_rows:
            rows = pa.concat_tables(pending)
            yield rows[:block_rows]
            pending, pending_row_count, any_yielded = [rows[block_rows:]], pending_row_count - block_rows, True
    if pending_row_count or not any_yielded:
        yield pa.concat_tables(pending or [pa.table([pa.array([], pa.string())] * width, make_positional_names(width))])


class _TotalsRowDetector:
    """Detects a last row that is labelled as a total and equals the column sum, so that it is not fitted as data."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = {}
        self.line: int | None = None

    def add(self, block: Table, cells: pa.Table) -> None:
        if not len(block) or block.lines is None:
            return
        last_values = {}
        for name, values in block.frame.items():
            if values.dtype.kind in "iuf":
                numbers = values.to_numpy(dtype=float)
                with np.errstate(all="ignore"):
                    self.sums[name] = self.sums.get(name, 0.0) + float(numbers.sum(where=~np.isnan(numbers)))
                last_values[name] = float(numbers[-1])
        has_total_label = any(_TOTAL.fullmatch(column[-1].as_py()) for column in cells.columns)
        equals_sum = any(abs(self.sums[name] - 2 * value) < 1e-3 * abs(value) for name, value in last_values.items())
        self.line = int(block.lines[-1]) if has_total_label and equals_sum else None
