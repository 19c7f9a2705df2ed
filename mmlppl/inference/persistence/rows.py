"""The training table inside a saved fit, as an Arrow IPC stream."""

import numpy as np
import pandas as pd
import pyarrow as pa

from mmlppl.core.solutions import State
from mmlppl.tables.columns import Column, is_categorical
from mmlppl.tables.table import Table


def encode_table(table: Table) -> State:
    """Text is stored as categories. Numbers that were read from text keep their spelling, since 1.1 and 1.10 differ."""
    columns = {}
    for index, (name, column) in enumerate(zip(table.names, table.get_columns(), strict=True)):
        columns[f"values {index}"] = column.values.array if table.is_numeric(name) else table.get_raw_labels(name)
        if column.written is not None:
            columns[f"written {index}"] = column.written.array
    labels = table.frame.index
    if labels.dtype == object and labels.nlevels == 1:  # Arrow takes no mixed types
        labels = labels.astype(str)
    arrow_table, sink = pa.Table.from_pandas(pd.DataFrame(columns, labels)), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, arrow_table.schema) as writer:
        writer.write_table(arrow_table)
    return {
        "columns": np.frombuffer(sink.getvalue(), np.uint8),
        "names": table.names,
        "plain_text": [
            name for name in table.names if name in table.plain_text or not is_categorical(table.frame[name])
        ],
        "lines": table.lines,
        "positions": table.positions,
    }


def decode_table(state: State) -> Table:
    frame = pa.ipc.open_stream(pa.py_buffer(state["columns"])).read_all().to_pandas()
    columns = [
        (name, Column(frame[f"values {index}"], frame.get(f"written {index}")))
        for index, name in enumerate(state["names"])
    ]
    table = Table.from_columns(columns, frame.index, state["lines"])
    table.plain_text, table.positions = set(state["plain_text"]), state["positions"]
    return table
