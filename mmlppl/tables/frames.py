"""Convert in-memory tables: pandas, Arrow and Polars frames, and dicts of arrays."""

from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike

from mmlppl.errors import DataError, format_list
from mmlppl.tables.columns import Column, convert_arrow_column, is_categorical, mask_missing_codes
from mmlppl.tables.options import ReadOptions
from mmlppl.tables.table import Table, align_column_names


def convert_frame_to_table(frame: pd.DataFrame) -> Table:
    return Table(frame.set_axis([str(name).strip() for name in frame.columns], axis=1))


def apply_cell_options(table: Table, options: ReadOptions) -> Table:
    """Apply the ``na`` and ``text`` options to a table whose columns are already typed."""
    if not options.na and not options.text:
        return table
    frame = table.frame.copy(deep=False)
    for index, name in enumerate(align_column_names(table.names, options.text)):
        values = mask_missing_codes(frame.iloc[:, index], options.na)
        if name in options.text and not is_categorical(values):
            values = pd.Series(Column(values).get_raw_labels()).astype("str")
        frame.isetitem(index, values.array)
    return Table(frame, positions=table.positions)


def convert_arrow_to_frame(arrow_table: pa.Table) -> pd.DataFrame:
    frame = arrow_table.to_pandas(split_blocks=True)
    pandas_types = get_pandas_types(arrow_table.schema)
    for index, name in enumerate(map(str, frame.columns)):
        if arrow_table.column_names.count(name) != 1:
            continue
        column = arrow_table.column(name)
        if column.null_count and (pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)):
            frame.isetitem(index, convert_arrow_column(column).array)
        # Parquet stores categories and their order only if they are text. Others are sorted by value.
        if pandas_types.get(name) == "categorical" and not pa.types.is_dictionary(column.type):
            frame.isetitem(index, pd.Categorical(frame.iloc[:, index]))
    return frame


def get_pandas_types(schema: pa.Schema) -> dict[str, str]:
    """Return each column's pandas type from the schema metadata, if there is any."""
    columns = (schema.pandas_metadata or {}).get("columns", [])
    return {str(column["name"]): column["pandas_type"] for column in columns}


def convert_dict_to_frame(columns: Mapping[Hashable, ArrayLike]) -> pd.DataFrame:
    vectors = {name: _to_vector(name, values) for name, values in columns.items()}
    shapes = {name: np.shape(values) for name, values in vectors.items()}
    lengths = {shape for shape in shapes.values() if shape}
    if len(lengths) > 1 or any(len(shape) > 1 for shape in lengths):
        shape_descriptions = format_list(f"{name!r} has shape {shape}" for name, shape in shapes.items())
        raise DataError(f"The columns must be one-dimensional and equally long, but {shape_descriptions}.")
    series = {name: values for name, values in vectors.items() if isinstance(values, pd.Series)}
    has_unlabelled = any(shape and name not in series for name, shape in shapes.items())
    arrays = vectors | {name: values.array for name, values in _align_series(series, has_unlabelled).items()}
    return pd.DataFrame(arrays, index=None if lengths or not arrays else pd.RangeIndex(1))


def _to_vector(name: Hashable, values: ArrayLike) -> ArrayLike:
    try:
        is_one_column = np.shape(values)[1:] == (1,)
    except ValueError:
        raise DataError(f"Column {name!r} holds lists or other objects, not numbers or text.") from None
    if is_one_column and isinstance(values, pd.DataFrame):
        return values.iloc[:, 0]
    return np.asarray(values)[:, 0] if is_one_column and hasattr(values, "ndim") else values


def _align_series(series: dict[Hashable, pd.Series], has_unlabelled: bool) -> dict[Hashable, pd.Series]:
    """Reindex each of ``series`` to the first one's index. Raise if the alignment is ambiguous."""
    aligned: dict[Hashable, pd.Series] = {}
    for name, values in series.items():
        first_name, first = next(iter(series.items()))
        if not values.index.equals(first.index):
            same_rows = values.index.is_unique and first.index.is_unique and values.index.isin(first.index).all()
            if not same_rows or has_unlabelled:
                raise DataError(
                    f"The Series {first_name!r} and {name!r} have different indexes, so their rows cannot be paired. "
                    "Put them in one DataFrame or, to pair them by position, pass each one's .to_numpy()."
                )
            values = values.reindex(first.index)
        aligned[name] = values
    return aligned
