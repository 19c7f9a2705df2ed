"""The first pass over a stream, which collects what designs need for fitting in a few numbers per row."""

import ast
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from mmlppl.arrays import Array
from mmlppl.errors import DataError
from mmlppl.formulas.expression import STATEFUL_FUNCTIONS, get_function_name, match_level_comparison
from mmlppl.formulas.formula import Formula, list_column_names
from mmlppl.tables.columns import Column, is_categorical
from mmlppl.tables.labels import concat_labels
from mmlppl.tables.row_order import hash_rows
from mmlppl.tables.stream import Stream
from mmlppl.tables.table import Table


class Sketch(NamedTuple):
    table: Table
    """Every complete row of the responses, the factors, and the inputs of stateful transforms."""
    sample: Table
    """A few complete rows of every column."""
    extents: dict[str, tuple[float, float]]
    text: dict[str, str]
    """For each text column, the error message to use if it also contains numbers."""
    row_hashes: Array | None
    """Identifies each row of ``table``, if the stream's row order can change between passes."""


class _ColumnSummary(NamedTuple):
    """The retained data of one column in one block."""

    row_count: int
    numbers: Array | None = None
    raw_labels: pd.Categorical | None = None
    declared: bool = False
    """Whether the column is a categorical in this block."""
    extent: tuple[float, float] | None = None
    numeric_error: str | None = None
    factor_error: str | None = None


class _BlockSketch(NamedTuple):
    column_summaries: dict[str, _ColumnSummary]
    sample: Table
    row_count: int
    """Including the dropped rows."""
    dropped_rows: Array
    row_hashes: Array | None


class _StreamSketch(NamedTuple):
    column_summaries: dict[str, list[_ColumnSummary]]
    sample: Table
    dropped_rows: Array
    row_hashes: Array | None


def select_complete_rows(block: Table, columns: Sequence[str], missing: str) -> Table:
    return block.select_complete(columns, missing, may_be_empty=True)


def sketch_stream(
    source: Stream, formulas: Sequence[Formula], columns: list[str], missing: str, also: Sequence[str] = ()
) -> Sketch:
    retained_columns, level_columns = _select_retained_columns(formulas)
    retained_columns.update(also)
    column_summaries, sample, dropped_rows, row_hashes = _summarize_stream(
        source, columns, retained_columns, level_columns, missing
    )
    if reread_columns := {name for name, summaries in column_summaries.items() if _needs_raw_labels(summaries)}:
        column_summaries, sample, dropped_rows, row_hashes = _summarize_stream(
            source, columns, retained_columns, level_columns | reread_columns, missing
        )

    row_count = sum(summary.row_count for summary in column_summaries[columns[0]])
    full_columns, extents, text_errors, factor_errors, plain_text = [], {}, {}, {}, set()
    for name in columns:
        summaries = column_summaries.pop(name)  # at most one column is in memory twice
        if reason := next((summary.numeric_error for summary in summaries if summary.numeric_error), None):
            text_errors[name] = reason
            if not any(summary.declared for summary in summaries):
                plain_text.add(name)
            full_columns.append((name, Column(_concat_raw_labels(summaries))))
            factor_errors[name] = next((summary.factor_error for summary in summaries if summary.factor_error), None)
            continue
        lows, highs = zip(*(summary.extent for summary in summaries if summary.extent), strict=True)
        extents[name] = min(lows), max(highs)
        if name in retained_columns:
            numbers = pd.Series(np.concatenate([summary.numbers for summary in summaries]), copy=False)
            full_columns.append(
                (name, Column(numbers, _concat_raw_labels(summaries) if name in level_columns else None))
            )
    table = Table.from_columns(full_columns, pd.RangeIndex(row_count))
    table.dropped, table.plain_text = len(dropped_rows), plain_text
    if table.dropped:
        table.positions = np.delete(np.arange(row_count + table.dropped), dropped_rows)
    _require_factors(table, formulas, factor_errors)
    return Sketch(table, sample, extents, text_errors, row_hashes)


def _require_factors(table: Table, formulas: Sequence[Formula], factor_errors: dict[str, str | None]) -> None:
    """The full column determines whether text is a factor, but only a block's message has the line number."""
    bare_columns = list_column_names(
        [node for formula in formulas for node in formula.factors.values() if isinstance(node, ast.Name)]
    )
    for name in bare_columns:
        if name in table.plain_text and factor_errors[name] and table.diagnose_factor(name):
            raise DataError(factor_errors[name])


def _select_retained_columns(formulas: Sequence[Formula]) -> tuple[set[str], set[str]]:
    """Return the columns needed to fit state, and the subset that is treated as levels even if numeric."""
    retained_columns = set(
        list_column_names([node for formula in formulas for node in (*formula.responses, *formula.offsets)])
    )
    level_columns: set[str] = set()
    for formula in formulas:
        for node in (*formula.responses, *formula.factors.values()):
            for subnode in (child for child in ast.walk(node) if isinstance(child, ast.Call | ast.Compare)):
                if comparison := match_level_comparison(subnode):
                    level_columns.add(comparison.column)
                elif (
                    isinstance(subnode, ast.Call)
                    and get_function_name(subnode) == "C"
                    and isinstance(subnode.args[0], ast.Name)
                ):
                    level_columns.update(list_column_names([subnode.args[0]]))
                if comparison or get_function_name(subnode) in ("C", *STATEFUL_FUNCTIONS):
                    retained_columns.update(list_column_names([node]))
    return retained_columns, level_columns


def _summarize_stream(
    source: Stream, columns: list[str], retained_columns: set[str], level_columns: set[str], missing: str
) -> _StreamSketch:
    column_summaries: dict[str, list[_ColumnSummary]] = {name: [] for name in columns}
    sample, row_count, dropped_rows, row_hashes = None, 0, [], []
    needs_hashes = not source.has_stable_order
    sketch_block = partial(_sketch_block, columns, retained_columns, level_columns, missing, needs_hashes)
    for block in source.map(sketch_block, columns, "Reading the rows"):
        sample = sample or block.sample
        dropped_rows.append(row_count + block.dropped_rows)
        if block.row_hashes is not None:
            row_hashes.append(block.row_hashes)
        row_count += block.row_count
        for name, summary in block.column_summaries.items():
            column_summaries[name].append(summary)
    if not sample:
        raise DataError(
            "Every row has a missing value in a column that the models need." if row_count else "The table has no rows."
        )
    hashes = np.concatenate(row_hashes) if needs_hashes else None
    return _StreamSketch(column_summaries, sample, np.concatenate(dropped_rows), hashes)


def _sketch_block(
    columns: list[str],
    retained_columns: set[str],
    level_columns: set[str],
    missing: str,
    needs_hashes: bool,
    raw_block: Table,
) -> _BlockSketch:
    block = select_complete_rows(raw_block, columns, missing)
    column_summaries = {
        name: _summarize_column(block, name, name in retained_columns, name in level_columns)
        for name in columns
        if len(block)
    }
    sample = Table(block.frame.iloc[:: len(block) // 200 + 1].copy())
    dropped_rows = np.flatnonzero(~np.isin(raw_block.get_positions(), block.get_positions()) if block.dropped else [])
    return _BlockSketch(
        column_summaries, sample, len(raw_block), dropped_rows, hash_rows(block) if needs_hashes else None
    )


def _summarize_column(block: Table, name: str, is_retained: bool, is_level_column: bool) -> _ColumnSummary:
    if not block.is_numeric(name):
        factor_error = block.diagnose_factor(name)
        return _ColumnSummary(
            len(block),
            raw_labels=block.get_raw_labels(name),
            declared=is_categorical(block.frame[name]),
            numeric_error=factor_error or block.diagnose_numeric(name),
            factor_error=factor_error,
        )
    values = block.frame[name].to_numpy("datetime64[us]") if block.is_date(name) else block.get_numbers(name)
    numbers = values.copy() if is_retained else None
    return _ColumnSummary(
        len(block), numbers, block.get_raw_labels(name) if is_level_column else None, extent=block.get_range(name)
    )


def _needs_raw_labels(summaries: list[_ColumnSummary]) -> bool:
    """Return whether a column of levels such as 01, 02 and A1 was parsed as numeric in the blocks without A1."""
    reason = next((summary.numeric_error for summary in summaries if summary.numeric_error), None)
    numeric_row_count = sum(summary.row_count for summary in summaries if summary.raw_labels is None)
    # A mostly numeric column is not a factor: it has an invalid cell.
    if reason and numeric_row_count >= sum(summary.row_count for summary in summaries) / 2:
        raise DataError(reason)
    return bool(reason and numeric_row_count)


def _concat_raw_labels(summaries: list[_ColumnSummary]) -> pd.Series:
    raw_labels = [summary.raw_labels for summary in summaries if summary.raw_labels is not None]
    return pd.Series(concat_labels(raw_labels, [summary.declared for summary in summaries]))
