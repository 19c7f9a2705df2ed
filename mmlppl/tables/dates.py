"""Parse columns of dates, and convert them to days since 1970-01-01."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
from pandas.api import types

from mmlppl.arrays import Array

# The parser accepts almost any text, so these patterns define what a date is. 1.2.10 is a version number.
_DAY = r"(?:[0-2]?\d|3[01])"
MONTH_NAME = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?"
_ZONE = r"(?:Z| ?UTC| ?[-+]\d\d(?::?\d\d)?)"
_TIME = rf"(?:(?:,? +|T){_CLOCK}{_ZONE}?)?"
_YEAR_LAST_DATE = rf"(?:{_DAY}[-/.]{_DAY}[-/.]\d{{4}}|{_DAY}[-/]{_DAY}[-/]\d\d|{_DAY}\.\d\d\.\d\d){_TIME}"
_UNAMBIGUOUS_DATE = (
    rf"(?:\d{{4}}[-/.](?:0?\d|1[0-2])[-/.]{_DAY}|\d{{4}}-(?:0\d|1[0-2])|{MONTH_NAME}[-/, ]+\d{{4}}"
    rf"|(?:{_DAY}[-/. ]*{MONTH_NAME}[-/, ]*|{MONTH_NAME}[-/ ]+{_DAY}[-/, ]+)(?:\d\d|\d{{4}})){_TIME}"
)
DATE_PATTERN = re.compile(f"{_YEAR_LAST_DATE}|{_UNAMBIGUOUS_DATE}", re.IGNORECASE)


class DateText:
    """The distinct cells of a column of dates, and the order of day and month that they imply."""

    def __init__(self, values: pd.Series) -> None:
        texts = values.astype("str").str.strip()
        self.codes, distinct_texts = pd.factorize(texts.mask(texts == ""))
        self.texts = pd.Series(distinct_texts)
        year_last_texts = self.texts[self.texts.str.fullmatch(_YEAR_LAST_DATE, case=False)]
        self._fields = year_last_texts.str.extract(r"(\d+)\D(\d+)").astype(int)
        """The first two numbers of each date such as 03/04/2021."""
        self.is_year_last = len(self._fields) > len(self.texts) / 2

    def infer_dayfirst(self) -> bool | None:
        """Return the order that most dates with a day above 12 imply, or None if there is no such date."""
        first_count, second_count = (self._fields > 12).sum()
        return bool(first_count >= second_count) if first_count or second_count else None

    def find_ambiguous_cell(self) -> str | None:
        """Return a cell whose day and month could be exchanged, unless another cell determines their order."""
        indices = self._fields.index[self._fields[0] != self._fields[1]]
        return self.texts[indices[0]] if len(indices) and self.infer_dayfirst() is None else None

    def parse_cells(self, dayfirst: bool | None = None) -> pd.Series:
        """Parse the distinct cells. A cell that is not a date in the format of the majority gives NaT."""
        if self.is_year_last:
            dayfirst = bool(self.infer_dayfirst() if dayfirst is None else dayfirst)
            # The parser would silently exchange the day and month of a cell whose month exceeds 12.
            texts = self.texts.where(self._fields[int(dayfirst)].reindex(self.texts.index) <= 12)
            texts = texts.str.replace(r"^(\d+)\D(\d+)\D", r"\2/\1/" if dayfirst else r"\1/\2/", regex=True)
            texts = texts.str.replace(r"^(\d+)/(\d+)/(\d{4})", r"\3-\1-\2", regex=True)  # ISO is parsed much faster
        else:
            texts = self.texts.where(self.texts.str.fullmatch(_UNAMBIGUOUS_DATE, case=False))
        has_zone = bool(texts.str.contains(f"{_CLOCK}{_ZONE}$", case=False).any())
        return pd.to_datetime(texts, format="mixed", utc=has_zone, errors="coerce")


def parse_dates(values: pd.Series, dayfirst: bool | None = None) -> pd.Series | None:
    """Convert text, date objects or periods to datetimes. Return None if any value is invalid or ambiguous."""
    if not starts_with_date(values):
        return None
    if types.infer_dtype(values) == "period":
        return values.infer_objects().dt.to_timestamp()
    date_text = DateText(values)
    if (dayfirst is None and date_text.find_ambiguous_cell()) or (dates := date_text.parse_cells(dayfirst)).hasnans:
        return None
    return pd.Series(dates.array.take(date_text.codes, allow_fill=True), values.index, name=values.name)


def starts_with_date(values: pd.Series) -> bool:
    """Return whether the first value needs conversion to a datetime. A Categorical is a factor in any case."""
    if values.dtype.kind not in "OU" or isinstance(values.dtype, pd.CategoricalDtype):
        return False
    present_values = (value for value in values.array if types.is_scalar(value) and pd.notna(value) and value != "")
    first_value = next(present_values, "")
    return isinstance(first_value, pd.Period) or bool(DATE_PATTERN.fullmatch(str(first_value).strip()))


def convert_dates_to_days(dates: pd.Series) -> Array:
    """Return days since 1970-01-01, in UTC if ``dates`` has a time zone, whatever the resolution of its dtype."""
    return pd.DatetimeIndex(dates).to_numpy(dtype="datetime64[us]").view("timedelta64[us]") / np.timedelta64(1, "D")


def convert_labels_to_days(labels: Iterable[str]) -> Array | None:
    dates = parse_dates(pd.Series(list(labels), dtype="str"))
    return None if dates is None else convert_dates_to_days(dates)
