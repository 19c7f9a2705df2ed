"""Select a file's reader by its extension."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import pyarrow as pa

from mmlppl.errors import DataError
from mmlppl.tables.dates import DateText, starts_with_date
from mmlppl.tables.options import ReadOptions
from mmlppl.tables.table import Table, align_column_names
from mmlppl.tables.text import COMPRESSIONS, TextFile

_TEXT_EXTENSIONS = (".csv", ".tsv")
_PARQUET_EXTENSIONS = (".parquet", ".pq")
_WORKBOOK_EXTENSIONS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_READSTAT_READERS = {
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".dta": "read_dta",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
_R_EXTENSIONS = (".rds", ".rda", ".rdata")
_UNSUPPORTED_EXTENSIONS = (".numbers", ".json", ".jsonl", ".zip", ".xz", ".7z", ".tar", ".tgz", ".feather")


class Source(Protocol):
    @property
    def names(self) -> list[str]:
        """All column names, available before any row is read."""

    def iter_blocks(self, columns: Sequence[str] | None, block_rows: int | None) -> Iterator[Table]:
        """Yield one or more blocks that include ``columns``. If ``block_rows`` is None, each file is one block."""


class _LoadedSource(NamedTuple):
    """A file whose format can only be read whole."""

    table: Table

    @property
    def names(self) -> list[str]:
        return self.table.names

    def iter_blocks(self, columns: Sequence[str] | None, block_rows: int | None) -> Iterator[Table]:
        yield self.table


def get_format_extension(path: Path) -> str:
    """Return the extension that identifies the format: .csv for rows.csv.gz."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def can_be_streamed(path: Path) -> bool:
    return get_format_extension(path) in _TEXT_EXTENSIONS or path.suffix.lower() in _PARQUET_EXTENSIONS


def can_be_in_directory(path: Path) -> bool:
    return can_be_streamed(path) or path.suffix.lower() in (*_READSTAT_READERS, *_R_EXTENSIONS)


def list_date_columns(table: Table, options: ReadOptions) -> list[str]:
    """Return the columns that may hold unparsed dates, except those that the ``text`` option names."""
    names = table.list_text_columns()
    name_pairs = zip(names, align_column_names(names, options.text), strict=True)
    return [name for name, alias in name_pairs if alias not in options.text and starts_with_date(table.frame[name])]


class FileSource:
    """A file in any format. Read errors are raised as ``DataError`` with the file name."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self.options = path, options
        self._day_orders: dict[str, bool | None] = {}
        with self._translate_errors():
            self.reader = _open_reader(path, options)
        self.names = self.reader.names

    def iter_blocks(self, columns: Sequence[str] | None, block_rows: int | None) -> Iterator[Table]:
        with self._translate_errors():
            for block in self.reader.iter_blocks(columns, block_rows):
                yield block.map_sheets(partial(self._apply_day_order, is_partial=block_rows is not None))

    def _apply_day_order(self, block: Table, is_partial: bool) -> Table:
        if self.options.dayfirst is None and not is_partial:
            return block
        names = list_date_columns(block, self.options)
        return block.with_parsed_dates({name: self._find_day_order(name, block) for name in names})

    def _find_day_order(self, name: str, block: Table) -> bool | None:
        """Return the ``dayfirst`` option or else the order that the file implies, which one block may not show."""
        if self.options.dayfirst is not None or not DateText(block.frame[name]).is_year_last:
            return self.options.dayfirst
        if name not in self._day_orders:
            orders = (DateText(part.frame[name]).infer_dayfirst() for part in self.reader.iter_blocks([name], 100_000))
            self._day_orders[name] = next((order for order in orders if order is not None), None)
        return self._day_orders[name]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise DataError(
                f"{self.path.name} is not {getattr(error, 'encoding', 'UTF-8')} text. "
                "Specify its encoding with the encoding= option, such as cp1252 or utf-16."
            ) from None
        except DataError:
            raise
        except (ValueError, LookupError, OSError, csv.Error, pa.ArrowException) as error:
            raise DataError(f"{self.path.name} cannot be read: {str(error).strip()}") from None


def _open_reader(path: Path, options: ReadOptions) -> Source:
    if not path.is_file():
        raise DataError(f"There is no file {str(path)!r}.")
    extension = get_format_extension(path)
    if extension in _UNSUPPORTED_EXTENSIONS:
        raise DataError(
            f"{path.name} is not a CSV, TSV, Parquet, xlsx, SPSS, Stata, SAS or R file. "
            "Unpack it, or save it as one of those."
        )
    if extension in _PARQUET_EXTENSIONS:
        from mmlppl.tables.parquet import ParquetFile

        return ParquetFile(path, options)
    if extension in _WORKBOOK_EXTENSIONS:
        from mmlppl.tables.sheets import read_workbook

        return _LoadedSource(read_workbook(path, options))
    if extension in _READSTAT_READERS:
        from mmlppl.tables.readstat import read_statistical_file

        return _LoadedSource(read_statistical_file(path, _READSTAT_READERS[extension], options))
    if extension in _R_EXTENSIONS:
        from mmlppl.tables.r_data import read_r_file

        return _LoadedSource(read_r_file(path, options))
    return TextFile(path, options)
