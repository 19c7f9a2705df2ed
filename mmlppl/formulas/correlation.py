"""``correlation=``: its syntax, and each row's series and position in it."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from mmlppl.arrays import Array
from mmlppl.errors import DataError, ModelError, format_list
from mmlppl.formulas.bases import State
from mmlppl.formulas.groups import build_group_labels
from mmlppl.tables.table import Table

MAX_VISIT_COUNT = 12
_NAME = r"\s*(?:`[^`]+`|[^\W\d][\w.]*)\s*"
_SYNTAX = re.compile(rf"\s*(ar1|unstructured)\s*\(({_NAME})(?:\|({_NAME}(?::{_NAME})*))?\)\s*")
STEP_TOLERANCE = 0.1
"""Months are whole steps, although they differ in length."""


class Correlation(NamedTuple):
    kind: str
    time: str
    by: tuple[str, ...]

    @classmethod
    def from_text(cls, text: object) -> Correlation:
        match = _SYNTAX.fullmatch(text) if isinstance(text, str) else None
        if not match or (match[1] == "unstructured" and not match[3]):
            raise ModelError(
                f'correlation must be like "ar1(time)", "ar1(time | g)" or "unstructured(visit | g)", not {text!r}.'
            )
        time, *by = (name.strip().strip("`") for name in re.findall(_NAME, f"{match[2]}:{match[3] or ''}"))
        return cls(match[1], time, tuple(by))

    def read_series(self, table: Table) -> pd.Categorical:
        if self.by:
            return build_group_labels(self.by, table)
        return pd.Categorical.from_codes(np.zeros(len(table), dtype=int), [""])

    def learn_state(self, table: Table) -> State:
        """Return the visits or, for AR(1), the step that its correlation is stated for."""
        if self.kind == "unstructured":
            levels = list(table.get_labels(self.time).categories)
            if not 2 <= len(levels) <= MAX_VISIT_COUNT:
                raise DataError(
                    f"unstructured() takes 2 to {MAX_VISIT_COUNT} visits, but {self.time!r} has {len(levels):,} "
                    f"values. For many times, use ar1({self.time} | {':'.join(self.by)})."
                )
            self._compute_gaps(table, table.get_level_codes(self.time, levels))
            return {"levels": levels}
        self._reject_packed_dates(times := table.get_numbers(self.time))
        gaps = self._compute_gaps(table, times)
        step = float(gaps[gaps < (1 + 2 * STEP_TOLERANCE) * gaps.min()].mean())
        lags = gaps / step
        # Single steps must be common, or a few rows would decide the correlation's sign.
        is_regular = np.abs(lags - lags.round()).max() < STEP_TOLERANCE and np.mean(lags < 1.5) >= 0.25
        return {
            "step": step if is_regular else float(np.median(gaps)),
            "is_regular": bool(is_regular),
            "is_date": table.is_date(self.time),
        }

    def _reject_packed_dates(self, times: Array) -> None:
        """As numbers, 201012 and 201101 would be 89 steps apart."""
        for layout, unit in (("%Y%m", 1e2), ("%Y%m%d", 1e4)):
            is_in_range = (times > 1800 * unit) & (times < 2200 * unit) & (times % 1 == 0)
            if is_in_range.all() and np.ptp(times // 100):
                texts = np.unique(times).astype(int).astype(str)
                if not pd.to_datetime(texts, format=layout, errors="coerce").hasnans:
                    raise DataError(
                        f"{self.time} holds dates written as numbers, such as {texts[0]}. Convert it with "
                        f'pd.to_datetime(data["{self.time}"], format="{layout}").'
                    )

    def _compute_gaps(self, table: Table, positions: Array) -> Array:
        series = self.read_series(table).codes
        order = np.lexsort((positions, series))
        is_pair = np.diff(series[order]) == 0
        if not is_pair.any():
            raise DataError(f"No {':'.join(self.by) or 'series'} has two rows, so there is no correlation to estimate.")
        self.require_distinct_times(table, series, positions, order)
        return np.diff(positions[order])[is_pair]

    def require_distinct_times(self, table: Table, series: Array, positions: Array, order: Array) -> None:
        """``order`` sorts the rows by series and then by position."""
        repeats = np.flatnonzero((np.diff(series[order]) == 0) & (np.diff(positions[order]) == 0))
        if not len(repeats):
            return
        rows = order[repeats[0] : repeats[0] + 2]
        where = "".join(f" for {name} {table.get_labels(name)[rows[0]]}" for name in self.by)
        times = format_list(dict.fromkeys(table.get_labels(self.time)[order[repeats]]))
        remedy = (
            "Keep one row for each" if self.by else f"Drop the repeats, or name their series: ar1({self.time} | series)"
        )
        raise DataError(
            f"correlation= needs one row for each time, but {self.time} repeats the values {times}: first{where} at "
            f"{table.describe_rows(rows)}. {remedy}."
        )

    def read_positions(self, table: Table, state: State) -> Array:
        """Return each row's time in steps, or the index of its visit."""
        if self.kind == "ar1":
            if len(table) and table.is_date(self.time) != state["is_date"]:
                kind = "dates" if state["is_date"] else "numbers"
                raise DataError(f"{self.time} held {kind} in the training rows, so give {kind} here too.")
            return table.get_numbers(self.time) / state["step"]
        codes = table.get_level_codes(self.time, state["levels"])
        if len(rows := np.flatnonzero(codes < 0)):
            raise DataError(
                f"{self.time} is {table.get_labels(self.time)[rows[0]]!r} at {table.describe_rows(rows)}, but the "
                f"model knows only the visits {format_list(state['levels'], MAX_VISIT_COUNT)}."
            )
        return codes.astype(float)
