"""Convert files, directories, frames and dicts to a ``Table``."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from mmlppl.errors import DataError, format_list
from mmlppl.progress import shows_progress
from mmlppl.tables.columns import FLOAT_INTEGER_LIMIT, Column
from mmlppl.tables.folders import DirectorySource
from mmlppl.tables.frames import convert_arrow_to_frame, convert_dict_to_frame, convert_frame_to_table
from mmlppl.tables.grid import require_text_columns
from mmlppl.tables.labels import normalize_number_labels
from mmlppl.tables.options import Codes, ReadOptions
from mmlppl.tables.sources import FileSource, Source, list_date_columns
from mmlppl.tables.table import Table

Data = Any
"""A pandas, Polars, Arrow or Dask table, a dict of arrays, a stream, or the path of a file or a directory."""

CODE_CARDINALITY_LIMIT = 50


@shows_progress("Reading")
def read(
    path: str | os.PathLike[str],
    *,
    sep: str | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    encoding: str = "utf-8-sig",
    skip: int = 0,
    sheet: str | int | None = None,
    na: Codes = None,
    text: Codes = None,
    dayfirst: bool | None = None,
    value_labels: bool = True,
) -> pd.DataFrame:
    """Read a text, Parquet, SPSS, Stata, SAS or R file, a workbook or a directory, as ``fit`` does, with options.

    Parameters
    ----------
    path : path
        The file or directory.
    sep, decimal, thousands : str
        The cell, decimal and thousands separators. Each is detected if the file is unambiguous.
    encoding : str
        The encoding of a text file, such as ``"cp1252"``.
    skip : int
        The number of lines above the header. A plain title needs none.
    sheet : str or int
        The name of a workbook's sheet or of an R workspace's data frame, or its position from 0.
    na : str, number or list
        Further codes for a missing value, such as ``"?"`` or ``[".", -999]``.
    text : str or list of str
        Columns to keep as text though they look like numbers or dates, such as postcodes.
    dayfirst : bool
        Whether 03/04/2021 is 3 April rather than 4 March. It is detected if some day is above 12.
    value_labels : bool
        Whether the value labels of an SPSS or Stata file become levels. If False, columns keep their codes.

    Returns
    -------
    DataFrame
        The table, typed as a fit would see it.

    Examples
    --------
    >>> pd.DataFrame({"age": [31, -999, 45], "town": ["a", "b", "a"]}).to_csv("survey.csv", index=False)
    >>> mp.read("survey.csv", na=-999)["age"].tolist()
    [31.0, nan, 45.0]
    """
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"read takes the path of a file or a directory, not {type(path).__name__}.")
    separators = {"sep": sep, "decimal": decimal, "thousands": thousands}
    options = ReadOptions.from_keywords(
        **separators,
        encoding=encoding,
        skip=skip,
        sheet=sheet,
        na=na,
        text=text,
        dayfirst=dayfirst,
        value_labels=value_labels,
    )
    table = read_table(Path(path), options)
    return to_frame(table.with_parsed_dates(dict.fromkeys(list_date_columns(table, options))))


def to_frame(table: Table) -> pd.DataFrame:
    frame = table.frame.copy(deep=False)
    for index, column in enumerate(table.get_columns()):
        if _numbers_would_merge_codes(column):
            frame.isetitem(index, pd.Series(column.get_raw_labels()).astype("str").array)
    return frame


def _numbers_would_merge_codes(column: Column) -> bool:
    """Return whether distinct codes, such as 1.1 and 1.10, would merge in a DataFrame of numbers without their text."""
    values = column.values
    if column.written is None or values.dtype.kind in "bM":
        return False
    is_rounded = values.dtype.kind == "f" and (values.abs() >= FLOAT_INTEGER_LIMIT).any()
    if not is_rounded and (
        values.iloc[:1000].nunique() >= CODE_CARDINALITY_LIMIT or values.nunique() >= CODE_CARDINALITY_LIMIT
    ):
        return False
    label_count = len(normalize_number_labels(column.get_raw_labels()).categories)
    has_repeats = len(values) >= 2 * label_count  # excludes a few measurements written as both 2.5 and 2.50
    return label_count > values.nunique() and bool(is_rounded or has_repeats)


def open_source(path: Path, options: ReadOptions) -> Source:
    source: Source = DirectorySource(path, options) if path.is_dir() else FileSource(path, options)
    require_text_columns(source.names, options)
    return source


def read_table(path: Path, options: ReadOptions) -> Table:
    return Table.concat(list(open_source(Path(os.path.expanduser(path)), options).iter_blocks(None, None)))


def coerce_table(data: Data) -> Table:
    if isinstance(data, Table):
        return data
    if isinstance(data, str | os.PathLike):
        return read_table(Path(data), ReadOptions())
    if isinstance(data, Mapping):
        return convert_frame_to_table(convert_dict_to_frame(data))
    if isinstance(data, pd.DataFrame):
        return convert_frame_to_table(data)
    if isinstance(data, pa.Table):
        return convert_frame_to_table(convert_arrow_to_frame(data))
    # In order: a stream, Dask, Polars, and any other frame.
    for conversion in ("to_table", "compute", "to_arrow", "to_pandas"):
        if hasattr(type(data), conversion):
            try:
                return coerce_table(getattr(data, conversion)())
            except pa.ArrowException as error:
                raise DataError(_describe_conversion_error(data, error)) from None
    raise DataError(
        f"data must be a DataFrame, a dict of arrays or a file's path, not {type(data).__name__}. "
        'Name the columns, as in {"x": x, "y": y}.'
    )


def _describe_conversion_error(data: Data, error: pa.ArrowException) -> str:
    schema = getattr(data, "schema", None)
    dtypes = schema.items() if isinstance(schema, Mapping) else ()  # a Polars schema
    if names := [repr(name) for name, dtype in dtypes if "Int128" in str(dtype)]:
        return (
            f"data has 128-bit integers in {format_list(names)}, which Arrow cannot hold. "
            "Cast them to Int64, Float64 or String, or drop them."
        )
    return f"data cannot be converted to a pandas DataFrame: {error}"
