"""Diagnose text columns that cannot be used as numbers or as factors, and build the error messages."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

from mmlppl.arrays import Array
from mmlppl.errors import DataError, format_count
from mmlppl.tables.columns import quote_column_name
from mmlppl.tables.dates import DATE_PATTERN, MONTH_NAME, DateText
from mmlppl.tables.labels import normalize_label

_NUMBER_LIKE = re.compile(r"[-+−<>(~]?\s?[$€£¥]?\s?[-+]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?\s?[-%$€£)]?")
# Such as <25, 25-29 and 35+.
_INTERVAL_LABEL = re.compile(r"([<>≤≥]=? ?[\d.]+|[\d.]+ ?(-|–|to) ?[\d.]+|[\d.]+ ?\+) ?[^\d\s]*")
_WITH_UNIT = re.compile(r"[-+]?\d*[.,]\d+\s?[^\d\s]{1,6}")
_SHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]")
# Times of day, and dates that cannot be parsed, such as 13/32/2021 and Mar-21.
_DATE_LIKE = re.compile(
    rf"(\d{{1,4}}([-/.])\d\d?\2\d{{1,4}}|\d{{4}}-\d\d|\d\d?:\d\d(:\d\d)?|{MONTH_NAME}[-/ ]\d\d)([ T].*)?", re.IGNORECASE
)


class TextColumn(NamedTuple):
    name: str
    values: pd.Series
    labels: pd.Categorical
    describe_rows: Callable[[Array], str]
    """Formats row indices as a location for error messages."""

    def diagnose_numeric(self) -> str:
        if self.labels.ordered:
            return (
                f"Column {self.name!r} must hold numbers here, but is an ordered factor with levels such as "
                f"{self.labels.categories[0]!r}. For the codes of SPSS or Stata, read the file with "
                "value_labels=False."
            )
        level = next(iter(self._list_non_numeric_levels()), self.labels.categories[0])
        return self.diagnose_factor() or (
            f"Column {self.name!r} must hold numbers here, but has {level!r} at {self._locate_first_row(level)}. "
            f"{_suggest_fix(level)}"
        )

    def diagnose_factor(self) -> str | None:
        """Return an error message if the column holds identifiers, or numbers or dates with an invalid cell."""
        name, levels, row_count = self.name, self.labels.categories, len(self.labels)
        counts = np.bincount(self.labels.codes[self.labels.codes >= 0], minlength=len(levels))

        def compute_match_fraction(pattern: re.Pattern[str]) -> float:
            return counts[[bool(pattern.fullmatch(level)) for level in levels]].sum() / counts.sum()

        if compute_match_fraction(DATE_PATTERN) > 0.5:
            return self._describe_date_failure()
        if types.infer_dtype(self.values).startswith("time") or compute_match_fraction(_DATE_LIKE) > 0.5:
            return (
                f"Column {name!r} holds times or incomplete dates, such as {levels[0]!r}. "
                "Write dates in full, as in 2021-03-04, and convert times of day and durations to numbers."
            )
        # Such as 0, 1, 2 and 3+. A rare interval among numbers is an invalid cell instead.
        interval_count = compute_match_fraction(_INTERVAL_LABEL) * row_count
        are_intervals = all(re.fullmatch(r"\d", level) or _INTERVAL_LABEL.fullmatch(level) for level in levels)
        if are_intervals and interval_count > max(1, row_count / 20) and len(levels) <= row_count / 2:
            return None
        is_mostly_numbers = (
            compute_match_fraction(_NUMBER_LIKE) + compute_match_fraction(_WITH_UNIT) >= 0.5
            or len(self._list_non_numeric_levels()) < len(levels) / 2
        )
        if is_mostly_numbers or compute_match_fraction(_SHEET_ERROR):
            return self._describe_parse_failure()
        if row_count >= 8 and len(levels) > 0.8 * row_count:
            return (
                f"Column {name!r} looks like an identifier: {format_count(len(levels), 'different value')} "
                f"in {row_count:,} rows. Leave it out, as in y ~ . - {quote_column_name(name)}. "
                "If it is a time, convert it to numbers or dates."
            )
        return None

    def diagnose_day_order(self) -> str | None:
        cell = DateText(self.values).find_ambiguous_cell()
        return cell and (
            f"Column {self.name!r} has the date {cell!r} at {self._locate_first_row(cell)}, whose day and month could "
            "be either way round. Read the file with dayfirst=True or dayfirst=False, or write dates as in 2021-03-04."
        )

    def diagnose_conflicting_order(self, dayfirst: bool) -> str | None:
        date_text = DateText(self.values)
        cells = date_text.texts[date_text.parse_cells(dayfirst).isna() & date_text.parse_cells(not dayfirst).notna()]
        if cells.empty:
            return None
        return (
            f"Column {self.name!r} has {cells.iloc[0]!r} at {self._locate_first_row(cells.iloc[0])}, which is not a "
            f"date with dayfirst={dayfirst}. Correct that cell, or pass dayfirst={not dayfirst}."
        )

    def _describe_date_failure(self) -> str | None:
        date_text = DateText(self.values)
        is_invalid = date_text.parse_cells().isna()
        if not is_invalid.any():
            return self.diagnose_day_order()
        cell = date_text.texts[is_invalid].iloc[0]
        return (
            f"Column {self.name!r} holds dates, but {cell!r} at {self._locate_first_row(cell)} is not a date in the "
            f'format of the others. Correct that cell or, if it marks a missing value, read the file with na="{cell}".'
        )

    def _describe_parse_failure(self) -> str:
        """Return the error message for a mostly numeric column that failed to parse."""
        levels = self.labels.categories
        unparsed = levels[np.isnan(pd.to_numeric(levels, errors="coerce").to_numpy(dtype=float))]
        # Under a decimal comma, 1.234 is not a number.
        if not len(unparsed) and levels.str.fullmatch(r"[-+]?\d{1,3}(\.\d{3})*").all():
            unparsed = levels[levels.str.contains(".", regex=False)]
        if not len(unparsed):
            return (
                f"Column {self.name!r} holds numbers stored as text, such as {levels[0]!r}. "
                "Convert it with pandas.to_numeric, or delete any line of units or notes from the file."
            )
        cell = min(unparsed, key=lambda level: bool(_NUMBER_LIKE.fullmatch(level)))
        location = self._locate_first_row(cell)
        return f"Column {self.name!r} looks numeric but has {cell!r} at {location}. {_suggest_fix(cell)}"

    def get_sole_text_cell(self, row: int) -> str | None:
        """Return the cell at ``row`` if it is the only non-numeric level, else None."""
        is_only_text = len(self.labels.categories) > 3 and self._list_non_numeric_levels() == [self.labels[row]]
        return self.labels[row] if is_only_text else None

    def require_consistent_spelling(self) -> None:
        levels_by_key: dict[str, str] = {}
        for level in self.labels.categories:
            first_variant = levels_by_key.setdefault(level.casefold().rstrip("."), level)
            if first_variant != level:
                raise DataError(
                    f"Column {self.name!r} has levels {first_variant!r} ({self._locate_first_row(first_variant)}) "
                    f"and {level!r} ({self._locate_first_row(level)}), which differ only in case or a full stop. "
                    "Spell them alike or, if they really differ, rename one or make the column a pandas Categorical."
                )

    def _list_non_numeric_levels(self) -> list[str]:
        return [level for level in self.labels.categories if not _NUMBER_LIKE.fullmatch(level)]

    def _locate_first_row(self, level: str) -> str:
        return self.describe_rows(np.flatnonzero(self.labels == normalize_label(level))[:1])


def _suggest_fix(cell: str) -> str:
    """Return a hint for fixing a non-numeric ``cell`` in a numeric column."""
    if re.fullmatch(r"[-+]?[\d.,' ]*\d", cell):
        return "Specify the separators with the decimal= or thousands= option."
    if _NUMBER_LIKE.fullmatch(cell) or _WITH_UNIT.fullmatch(cell):
        return "Write it as a plain number, without a unit, a bound or brackets."
    return f'Correct that cell or, if it marks a missing value, read the file with na="{cell}".'
