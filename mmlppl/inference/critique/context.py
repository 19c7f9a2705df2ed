"""The input of every check: one response's residuals, and the columns to test them against."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from mmlppl.arrays import Array
from mmlppl.errors import DataError
from mmlppl.formulas.expression import format_node
from mmlppl.formulas.formula import list_column_names
from mmlppl.inference.critique.next_model import NextModel, format_literal
from mmlppl.inference.critique.residuals import Residuals
from mmlppl.tables.columns import quote_column_name
from mmlppl.tables.table import Table, align_column_names

_MAX_UNUSED_COLUMN_COUNT = 20


class CheckContext:
    def __init__(self, residuals: Residuals, unused_columns: pd.DataFrame, source_index: pd.Index | None) -> None:
        self.residuals, self.model, self.table = residuals, residuals.model, residuals.table
        self.formula = self.model.design.formula
        self.unused_columns = unused_columns.iloc[residuals.row_indices] if unused_columns.shape[1] else unused_columns
        """Columns of the user's table that the model does not read, and that may label groups."""
        self._source_index = source_index
        """The index of the user's table before rows with missing values were dropped, if it is known."""
        self.next_model = NextModel.from_declaration(self.model)
        if residuals.problem.table.dropped:
            self.next_model = replace(self.next_model, drops_missing=True)
        self.response_name = self.model.response.name

    @cached_property
    def factor_names(self) -> list[str]:
        """The columns that the fixed terms treat as categorical."""
        kinds = self.model.design.learnt.kinds
        return list_column_names([node for key, node in self.formula.factors.items() if "levels" in kinds[key]])

    @cached_property
    def numeric_predictors(self) -> dict[str, Array]:
        """Each numeric predictor that varies, scaled into (−1, 1)."""
        names = list_column_names(list(self.formula.factors.values()))
        numeric_names = [name for name in names if name not in self.factor_names and self.table.is_numeric(name)]
        columns = {name: self.table.get_numbers(name) for name in numeric_names}
        return {name: scale_to_bounded(values) for name, values in columns.items() if np.ptp(values) > 0}

    def count_levels(self, name: str) -> int:
        return len(self.table.get_labels(name).categories)

    def build_predictor_columns(self, name: str) -> Array:
        """Return a numeric predictor as one column, or a factor as indicators of every level but the first."""
        if name in self.numeric_predictors:
            return self.numeric_predictors[name][:, None]
        return (self.table.get_labels(name).codes[:, None] == np.arange(1, self.count_levels(name))).astype(float)

    def format_predictor(self, name: str) -> str:
        """Return the predictor as its main effect is written, such as ``log(x)`` or ``C(dose)``."""
        column, is_factor = quote_column_name(name), name in self.factor_names
        main_effects = [term[0] for term in self.formula.terms if len(term) == 1]
        if column in main_effects and not (is_factor and self.table.is_numeric(name)):
            return column
        for key in main_effects:
            kind = self.model.design.learnt.kinds[key]
            if list_column_names([self.formula.factors[key]]) == [name] and (
                "levels" in kind if is_factor else not kind
            ):
                return key
        return f"C({column})" if is_factor and self.table.is_numeric(name) else column

    @property
    def is_untransformed(self) -> bool:
        return not self.model.response.steps

    @property
    def observed_expression(self) -> str:
        """The response as written in a formula, without any transform."""
        return format_node(self.model.response.observed)

    @property
    def zero_formula(self) -> str:
        """The source code of a formula with the mean's ordinary terms."""
        return format_literal("~ " + (" + ".join(":".join(term) for term in self.formula.terms if term) or "1"))

    @property
    def column_names(self) -> list[str]:
        return [*self.table.names, *self.unused_columns.columns]

    def suggest_new_column(self, name: str, code: str) -> NextModel:
        return self.next_model.replace_data(f"data.assign({name}={code})")

    def suggest_dropping_rows(self, rows: Array) -> NextModel:
        """Select rows by position. The code is printed in reports, and index labels may be confidential."""
        fitted_table, source_index = self.residuals.problem.table, self._source_index
        positions = self.residuals.row_indices[rows]
        frame_code, length_code = "data", "len(data)"
        if source_index is not None and source_index.is_unique:
            positions = source_index.get_indexer(fitted_table.frame.index[positions])
            if source_index.equals(pd.RangeIndex(len(source_index))):
                return self.next_model.replace_data(f"data.drop(index={positions.tolist()})")
        elif fitted_table.dropped:
            frame_code = f"data.dropna(subset=[{', '.join(map(format_literal, fitted_table.names))}])"
            length_code = str(len(fitted_table))
        selection = f"[i for i in range({length_code}) if i not in {positions.tolist()}]"
        return self.next_model.replace_data(f"{frame_code}.iloc[{selection}]")


def scale_to_bounded(values: Array) -> Array:
    """Map into (−1, 1), almost linearly between the outer deciles, so that no extreme row decides a test alone."""
    sample = np.sort(values[:: len(values) // 500 + 1])
    lower, median, upper = sample[[len(sample) // 10, len(sample) // 2, -1 - len(sample) // 10]]
    standardized = (values - median) / (upper - lower or np.ptp(values) or 1.0)
    return standardized / np.sqrt(1 + standardized * standardized)


def select_unused_columns(source_table: Table, fitted_table: Table) -> pd.DataFrame:
    """Return the columns of ``source_table`` that may label groups and that the model omits, on the fitted rows."""
    frame, fitted_index = source_table.frame, fitted_table.frame.index
    if len(frame) != len(fitted_index):
        if not frame.index.is_unique:
            return pd.DataFrame()  # duplicate labels do not identify the dropped rows
        if not fitted_index.isin(frame.index).all():
            raise DataError("data lacks rows that the model was fitted to. Give the table that was fitted.")
        frame = frame.loc[fitted_index]
    frame = frame.set_axis(align_column_names(source_table.names, fitted_table.names), axis=1)
    frame = frame.loc[:, ~frame.columns.duplicated(keep=False)]
    for name in fitted_table.names:
        is_shared = name in frame and fitted_table.is_numeric(name)
        if is_shared and not np.array_equal(Table(frame).get_numbers(name), fitted_table.get_numbers(name)):
            raise DataError(f"data's column {name!r} is not the one that was fitted. Give the table that was fitted.")
    return frame[list(_find_label_columns(frame, fitted_table.names))[:_MAX_UNUSED_COLUMN_COUNT]]


def _find_label_columns(frame: pd.DataFrame, used_names: list[str]) -> Iterator[str]:
    for name, column in frame.items():
        if name in used_names or column.dtype.kind in "mMc" or column.isna().any():
            continue
        if column.dtype.kind != "f" or (column.iloc[:1000] % 1 == 0).all():
            yield str(name)
