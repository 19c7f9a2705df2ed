"""Compare a column with one of its levels, as in ``g == "b"`` and ``grade > "low"``."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from mmlppl.arrays import Array, Rows
from mmlppl.errors import DataError, ModelError, format_list, format_suggestion
from mmlppl.formulas.bases import State
from mmlppl.tables.labels import find_level_indices, normalize_label
from mmlppl.tables.table import Table

_ISO_DATE = re.compile(r"(\d{4}-\d\d(-\d\d([ T]\d\d:\d\d(:\d\d(\.\d+)?)?)?)?)(Z|[-+]\d\d:\d\d)?")


class LevelComparison(NamedTuple):
    text: str
    column: str
    level: str
    operator: Callable[..., Array]

    def evaluate(self, table: Table, state: State, rows: Rows) -> Array:
        """Return 1 where the comparison is true, else 0. An empty ``state`` is fitted to all rows of ``table``."""
        if not state:
            state.update(self._fit_state(table))
        if state["as"] == "levels":
            return self._compare_codes(table, state["levels"], state["place"], rows)
        labels = table.get_labels(self.column)[rows]
        if state["as"] == "dates":
            is_true = self.operator(self._parse_dates(list(labels.categories)), self._parse_dates([self.level]))
        else:
            is_true = self.operator(np.asarray(labels.categories, dtype=object), self.level)
        return is_true[labels.codes].astype(float)

    @property
    def _needs_order(self) -> bool:
        return self.operator not in (np.equal, np.not_equal)

    def _fit_state(self, table: Table) -> State:
        levels, is_ordered = table.get_declared_levels(self.column)
        if self._needs_order and not is_ordered:
            if all(map(_ISO_DATE.fullmatch, [self.level, *levels])):
                return {"as": "dates"}
            if table.is_numeric(self.column):
                raise ModelError(f"{self.text}: {self.column!r} holds numbers. Leave out the quotes.")
            raise ModelError(
                f"{self.text}: the levels of {self.column!r} have no order. Make the column a "
                "pandas.Categorical(values, categories=[...], ordered=True), or compare with ==."
            )
        (level_index,) = find_level_indices([normalize_label(self.level)], levels, table.is_numeric(self.column))
        if level_index < 0:
            hint = format_suggestion(self.level, levels)
            raise DataError(f"{self.text}: column {self.column!r} has no level {self.level!r}. {hint}")
        # Equality needs only the level itself and any numerically equal levels.
        if not self._needs_order:
            equal_levels = [
                level for level in levels if level == levels[level_index] or _is_same_number(level, levels[level_index])
            ]
            return {"as": "levels", "levels": equal_levels, "place": equal_levels.index(levels[level_index])}
        return {"as": "levels", "levels": levels, "place": int(level_index)}

    def _compare_codes(self, table: Table, levels: list[str], level_index: int, rows: Rows) -> Array:
        codes = table.get_level_codes(self.column, levels)[rows]
        if self._needs_order and (codes < 0).any():
            row = np.arange(len(table))[rows][codes < 0][:1]
            raise DataError(
                f"{self.text}: column {self.column!r} has the level {table.get_labels(self.column)[row[0]]!r} at "
                f"{table.describe_rows(row)}, which has no rank among {format_list(map(repr, levels))}. Correct or "
                "remove it."
            )
        return self.operator(codes, level_index).astype(float)

    def _parse_dates(self, texts: list[str]) -> Array:
        """Parse ``texts`` as local times, ignoring any time zone."""
        local_times = [match[1] if (match := _ISO_DATE.fullmatch(text)) else None for text in texts]
        dates = pd.to_datetime(pd.Series(local_times, dtype=object), format="ISO8601", errors="coerce")
        if dates.isna().any():
            raise DataError(f"{self.text}: {texts[dates.isna().argmax()]!r} is not a date such as 2024-01-31.")
        return dates.to_numpy()


def _is_same_number(first: str, second: str) -> bool:
    try:
        return float(first) == float(second)
    except ValueError:
        return False
