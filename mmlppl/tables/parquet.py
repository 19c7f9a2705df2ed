"""Read Parquet files, whose columns are already typed."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from mmlppl.errors import warn_user
from mmlppl.tables.columns import quote_column_name
from mmlppl.tables.frames import apply_cell_options, convert_arrow_to_frame, convert_frame_to_table, get_pandas_types
from mmlppl.tables.options import ReadOptions
from mmlppl.tables.table import Table, align_column_names


def _warn_of_lost_order(schema: pa.Schema) -> None:
    """Warn about ordered numeric categoricals. The file does not store their order, so it cannot be restored."""
    for column in (schema.pandas_metadata or {}).get("columns", []):
        name, is_ordered = column.get("field_name"), (column.get("metadata") or {}).get("ordered")
        if is_ordered and schema.names.count(name) == 1 and not pa.types.is_dictionary(schema.field(name).type):
            warn_user(
                f"Column {name!r} was an ordered Categorical, but Parquet stores the order of text categories only, "
                f"so its levels are sorted by value. For another order write C({quote_column_name(name)}, "
                "levels=[...]), or apply .cat.rename_categories(str) before saving."
            )


class ParquetFile:
    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self.options = path, options
        with parquet.ParquetFile(path) as file:
            schema, self.row_count = file.schema_arrow, file.metadata.num_rows
        _warn_of_lost_order(schema)
        self.pandas_types = get_pandas_types(schema)
        self._index_columns = (schema.pandas_metadata or {}).get("index_columns", [])
        self._fields = [name for name in schema.names if name not in self._index_columns]
        self.names = [name.strip() for name in self._fields]

    def iter_blocks(self, columns: Sequence[str] | None, block_rows: int | None) -> Iterator[Table]:
        name_pairs = zip(self._fields, align_column_names(self.names, columns or ()), strict=True)
        selected_fields = (
            None if columns is None else [field for field, name in name_pairs if name in columns] or self._fields[:1]
        )
        with parquet.ParquetFile(self.path, buffer_size=1 << 18, pre_buffer=False) as file:
            if block_rows is None or not self.row_count:
                yield self._convert_block(file.read(selected_fields, use_pandas_metadata=True), 0)
                return
            start = 0
            for batch in file.iter_batches(block_rows, columns=selected_fields, use_pandas_metadata=True):
                yield self._convert_block(pa.Table.from_batches([batch]), start)
                start += len(batch)

    def _convert_block(self, arrow_table: pa.Table, start: int) -> Table:
        frame = convert_arrow_to_frame(arrow_table)
        if not any(isinstance(index_column, str) for index_column in self._index_columns):
            frame.index = self._restore_range_index()[start : start + len(frame)]
        table = convert_frame_to_table(frame)
        if start:
            table.positions = np.arange(start, start + len(table))
        return apply_cell_options(table, self.options)

    def _restore_range_index(self) -> pd.RangeIndex:
        """Restore a RangeIndex, such as years, which pandas stores as metadata rather than as a column."""
        for metadata in self._index_columns:
            range_index = pd.RangeIndex(metadata["start"], metadata["stop"], metadata["step"], name=metadata["name"])
            if len(range_index) == self.row_count:
                return range_index
        return pd.RangeIndex(self.row_count)
