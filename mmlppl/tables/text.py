"""Read delimited text files, optionally compressed."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from mmlppl.errors import DataError
from mmlppl.tables.columns import NumberFormat
from mmlppl.tables.grid import Grid, make_positional_names
from mmlppl.tables.layout import HEAD_ROW_COUNT, Row, create_row_reader, find_layout, find_separator, split_lines
from mmlppl.tables.options import ReadOptions

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
MAX_CELL_LENGTH = 10_000_000
"""In characters. Without a limit, an unclosed quote would read the rest of a streamed file into memory."""
_END_SENTINEL = "\uffff"  # a Unicode noncharacter


class TextFile(Grid):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self.source, self.options = path, path.name, options
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_LENGTH))  # the csv module has no limit per reader
        with self._open_text() as file:
            head = list(islice(file, options.skip, options.skip + HEAD_ROW_COUNT))
        if any("\0" in line for line in head[:1]):  # as in UTF-16 that has no byte-order mark
            raise UnicodeError
        directive = re.fullmatch(r'"?sep=(.)"?\s*', head[0]) if head else None  # Excel's separator directive
        head, skipped_count = (head[1:], options.skip + 1) if directive else (head, options.skip)
        self.sep = options.sep or (directive[1] if directive else find_separator(head, options.decimal))

        # A quoted cell may hold line breaks, so a row may end on a later line than it starts on.
        reader = create_row_reader(head, self.sep)
        end_lines = [skipped_count + reader.line_num for _ in reader]
        rows = split_lines(head, self.sep)
        self.layout = find_layout(rows, end_lines, self.source, self.sep)
        self.first_line = end_lines[self.layout.body_start - 1] + 1
        body = rows[self.layout.body_start :]
        self.number_format = NumberFormat.infer(chain(*body), self.sep, options.decimal, options.thousands)
        self._typical_width = max([self.layout.width, *map(len, body[:1])])

    def _open_binary(self) -> pa.NativeFile:
        return pa.input_stream(self.path, compression=COMPRESSIONS.get(self.path.suffix.lower()))

    def _open_text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self._open_binary(), self.options.encoding)

    def iter_batches(self, single_batch: bool) -> Iterator[pa.Table]:
        """Parse with Arrow, and fall back to the slower ``csv`` module from the first irregular batch onwards."""
        if single_batch:  # Arrow parses the file in parallel
            with suppress(pa.ArrowInvalid), self._open_binary() as file:
                yield self._require_regular_rows(arrow_csv.read_csv(file, *self._build_arrow_options()))
                return
        read_row_count = 0
        try:
            with arrow_csv.open_csv(self._open_binary(), *self._build_arrow_options()) as reader:
                for batch in reader:
                    yield self._require_regular_rows(pa.Table.from_batches([batch]))
                    read_row_count += len(batch)
        except pa.ArrowInvalid:
            yield from self.batch_rows(
                islice(self._iter_rows(), read_row_count, None), self.first_line + read_row_count
            )

    def _build_arrow_options(self) -> tuple[arrow_csv.ReadOptions, arrow_csv.ParseOptions, arrow_csv.ConvertOptions]:
        if self.sep == " " or not self.sep.isascii():
            raise pa.ArrowInvalid
        names = make_positional_names(self._typical_width)
        encoding = codecs.lookup(self.options.encoding).name.removesuffix("-sig")  # Arrow skips the BOM itself
        read_options = arrow_csv.ReadOptions(skip_rows=self.first_line - 1, column_names=names, encoding=encoding)
        parse_options = arrow_csv.ParseOptions(delimiter=self.sep, newlines_in_values=True, ignore_empty_lines=False)
        convert_options = arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        return read_options, parse_options, convert_options

    def _require_regular_rows(self, rows: pa.Table) -> pa.Table:
        has_extra_cells = any(pc.any(pc.not_equal(cells, "")).as_py() for cells in rows.columns[self.layout.width :])
        if has_extra_cells or (len(rows) and _is_misquoted(rows)):
            raise pa.ArrowInvalid
        return rows.select(range(self.layout.width))

    def _iter_rows(self) -> Iterator[Row]:
        with self._open_text() as file:
            lines = chain(islice(file, self.first_line - 1, None), [_END_SENTINEL])
            reader = create_row_reader(lines, self.sep)
            line = self.first_line
            try:
                for row in reader:
                    if row == [_END_SENTINEL]:
                        return
                    if row and row[-1].endswith(_END_SENTINEL):
                        break
                    yield row
                    line = self.first_line + reader.line_num
            except csv.Error:
                raise DataError(
                    f"Line {line} of {self.source} starts a cell of more than {MAX_CELL_LENGTH:,} characters. "
                    "Shorten the cell or, if its opening quote is never closed, close it."
                ) from None
        raise DataError(f"Line {line} of {self.source} opens a quote that is never closed. Close it, or remove it.")


def _is_misquoted(rows: pa.Table) -> bool:
    """Detect quotes that Arrow misparses: one after a space, or an unclosed one, which consumes the later rows."""
    last_cell = rows.columns[-1][-1].as_py()
    if "\n" in last_cell or "\r" in last_cell:
        return True
    quoted_chunks = (chunk for cells in rows.columns for chunk in cells.chunks if _contains_quote(chunk))
    return any(pc.any(pc.match_substring_regex(chunk, '^ +"')).as_py() for chunk in quoted_chunks)


def _contains_quote(cells: pa.StringArray) -> bool:
    characters = cells.buffers()[2]  # the concatenated cells, much faster to search than each cell
    return characters is not None and b'"' in characters.to_pybytes()
