"""Read a directory of files as one table."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa

from mmlppl.errors import DataError, format_list
from mmlppl.tables.columns import Column, NumberFormat, make_missing_column, mask_missing_codes, parse_column
from mmlppl.tables.labels import to_labels
from mmlppl.tables.options import ReadOptions
from mmlppl.tables.sources import FileSource, can_be_in_directory
from mmlppl.tables.table import Table, align_column_names

_FORMAT_NAMES = "CSV, TSV, Parquet, SPSS, Stata, SAS or R"
_NULL_PARTITION_KEY = "__HIVE_DEFAULT_PARTITION__"
_HIDDEN = re.compile(
    r"\..*|~\$.*|__MACOSX|__pycache__|_temporary|_SUCCESS|_(common_)?metadata|_(started|committed)_\d+"
)
_NON_TABLE_FILE = re.compile(
    r"(readme|licen[cs]e).*|thumbs\.db|desktop\.ini"
    r"|.*\.(md|rst|pdf|docx?|html?|png|jpe?g|svg|nc|py|r|rmd|qmd|ipynb|sh|sql|toml|ya?ml|log|crc|md5|sha256)",
    re.IGNORECASE,
)


def list_table_files(path: Path) -> list[Path]:
    """Return the table files under ``path`` in natural sort order. Raise if any other file might contain rows."""
    visible_files = list(_iter_visible_files(path))
    files = [file for file in visible_files if can_be_in_directory(file)]
    unsupported_files = [file for file in set(visible_files) - set(files) if not _NON_TABLE_FILE.fullmatch(file.name)]
    if unsupported_files:
        names = sorted(str(file.relative_to(path)) for file in unsupported_files)
        raise DataError(f"A directory may contain only {_FORMAT_NAMES} files. Convert or move {format_list(names)}.")
    if not files:
        raise DataError(f"The directory {str(path)!r} has no {_FORMAT_NAMES} file.")
    for file in files:
        if not file.is_file():
            raise DataError(f"{str(file)!r} is a broken link or a special file. Repair or move it.")
    return sorted(files, key=lambda file: (re.sub(r"\d+", lambda number: number[0].zfill(20), str(file)), file))


def _iter_visible_files(path: Path) -> Iterator[Path]:
    def raise_read_error(error: OSError) -> NoReturn:
        raise DataError(f"The directory {error.filename!r} cannot be read: {error.strerror}.")

    visited: set[str] = set()
    for directory, subdirectories, names in os.walk(path, onerror=raise_read_error, followlinks=True):
        if os.path.realpath(directory) in visited:
            raise DataError(f"{directory!r} links to a directory that was already read. Remove the link.")
        visited.add(os.path.realpath(directory))
        subdirectories[:] = [name for name in subdirectories if not _HIDDEN.fullmatch(name)]
        yield from (Path(directory, name) for name in names if not _HIDDEN.fullmatch(name))


def _parse_path_keys(subdirectory: Path) -> dict[str, str]:
    pairs = (part.split("=", 1) for part in subdirectory.parts if "=" in part)
    return {unquote(name): unquote(value) for name, value in pairs}


class DirectorySource:
    """The union of the columns of all files. A column that a file lacks is missing in that file's rows."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path
        self.files = [FileSource(file, options) for file in list_table_files(path)]
        self.names: list[str] = []
        for file in self.files:
            aligned_names = align_column_names(file.names, self.names)
            if self.names and not set(aligned_names) & set(self.names):
                raise DataError(
                    f"{self._get_relative_path(file)} has no column in common with "
                    f"{self._get_relative_path(self.files[0])}. "
                    "Give it the same header, or move it."
                )
            self.names += [name for name in aligned_names if name not in self.names]
        self.keys = self._parse_partition_keys(options)
        self.names += [name for name in self.keys if name not in self.names]

    def _get_relative_path(self, file: FileSource) -> str:
        return str(file.path.relative_to(self.path))

    def _parse_partition_keys(self, options: ReadOptions) -> dict[str, Column]:
        """Parse Hive-style key=value subdirectory names into columns with one row per file."""
        keys_by_file = [_parse_path_keys(file.path.relative_to(self.path).parent) for file in self.files]
        pandas_types = getattr(self.files[0].reader, "pandas_types", {})  # the original dtypes, from pandas metadata
        keys = {}
        for name in dict.fromkeys(name for file_keys in keys_by_file for name in file_keys):
            cells = pa.chunked_array(
                [[file_keys.get(name, _NULL_PARTITION_KEY) for file_keys in keys_by_file]], pa.string()
            )
            as_text = name in options.text or pandas_types.get(name) in ("categorical", "unicode", "object")
            values, source_text = parse_column(cells, NumberFormat(), (_NULL_PARTITION_KEY, *options.na), as_text)
            values = mask_missing_codes(values, options.na)
            keys[name] = Column(
                pd.Series(to_labels(values)) if pandas_types.get(name) == "categorical" else values, source_text
            )
        return keys

    def iter_blocks(self, columns: Sequence[str] | None, block_rows: int | None) -> Iterator[Table]:
        name_pairs = zip(self.names, align_column_names(self.names, columns or ()), strict=True)
        selected_names = [source_name for source_name, name in name_pairs if columns is None or name in columns]
        for file_index, file in enumerate(self.files):
            for block in file.iter_blocks(selected_names, block_rows):
                block = self._align_columns(block, selected_names, file_index)
                block.origin = f" of {self._get_relative_path(file)}"
                yield block

    def _align_columns(self, block: Table, selected_names: list[str], file_index: int) -> Table:
        block = block.with_index_columns(selected_names)
        block_columns = list(zip(align_column_names(block.names, self.names), block.get_columns(), strict=True))
        columns = []
        for name in dict.fromkeys(selected_names):
            matches = [(name, column) for aligned_name, column in block_columns if aligned_name == name]
            columns += matches or [(name, self._build_absent_column(name, file_index, len(block)))]
        table = Table.from_columns(columns, block.frame.index, block.lines)
        table.positions = block.positions
        return table

    def _build_absent_column(self, name: str, file_index: int, row_count: int) -> Column:
        if name not in self.keys:
            return make_missing_column(row_count)
        (values, source_text), rows = self.keys[name], np.full(row_count, file_index)
        return Column(values.iloc[rows], None if source_text is None else source_text.iloc[rows])
