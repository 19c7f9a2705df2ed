"""A table whose columns are validated on first access."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mmlppl.arrays import Array, Rows
from mmlppl.errors import DataError, format_count, format_list, format_suggestion, require_choice
from mmlppl.tables.columns import (
    Column,
    concat_columns,
    is_categorical,
    is_numeric_series,
    make_missing_column,
    quote_column_name,
)
from mmlppl.tables.dates import convert_dates_to_days, convert_labels_to_days, parse_dates
from mmlppl.tables.diagnosis import TextColumn
from mmlppl.tables.labels import find_level_indices, normalize_label, normalize_number_labels, to_labels

_MAX_MAGNITUDE = 1e100  # squares and products of larger values overflow


class Table:
    """Named columns, with the source location of each row for error messages."""

    def __init__(
        self, frame: pd.DataFrame, lines: Array | None = None, dropped: int = 0, positions: Array | None = None
    ) -> None:
        self.frame = frame
        self.lines = lines
        self.dropped = dropped
        self.positions = positions
        """Each row's zero-based position in the table that the user passed. None means 0, 1, 2 and so on."""
        self.origin = ""
        """A message suffix that names the rows' file or partition."""
        self.plain_text: set[str] = set()
        """Columns that are held as categoricals only to save memory."""
        self._source_text: dict[str, pd.Series] = {}
        """The source text of parsed numbers and dates. It is rarely needed, so row subsets share their parent's."""
        self._source_text_rows: Array | None = None
        self._dates: dict[str, pd.Series | None] = {}
        """Dates are parsed on first access, so that an unused column costs nothing."""
        self._has_parsed_dates = False
        self._numbers: dict[str, Array] = {}
        self._extents: dict[str, tuple[float, float]] = {}
        self._labels: dict[str, pd.Categorical] = {}
        self._raw_labels: dict[str, pd.Categorical] = {}
        self._factors: set[str] = set()

    @staticmethod
    def from_columns(columns: Sequence[tuple[str, Column]], index: pd.Index, lines: Array | None = None) -> Table:
        values_by_index = {
            column_index: column.values.set_axis(index) for column_index, (_, column) in enumerate(columns)
        }
        table = Table(
            pd.DataFrame(values_by_index, index, copy=False).set_axis([name for name, _ in columns], axis=1), lines
        )
        table._source_text = {name: column.written for name, column in columns if column.written is not None}
        return table

    @staticmethod
    def concat(parts: Sequence[Table]) -> Table:
        """Concatenate ``parts``, with each column typed as if they had been read together."""
        if len(parts) == 1:
            return parts[0]
        columns = [dict(zip(_number_duplicates(part.names), part.get_columns(), strict=True)) for part in parts]
        joined_columns = []
        for key in dict.fromkeys(key for part_columns in columns for key in part_columns):
            column_parts = [
                part_columns.get(key) or make_missing_column(len(part))
                for part_columns, part in zip(columns, parts, strict=True)
            ]
            joined_columns.append((key[0], concat_columns(column_parts)))
        indexes = [part.frame.index for part in parts]
        has_default_index = all(isinstance(index, pd.RangeIndex) and index.name is None for index in indexes)
        table = Table.from_columns(
            joined_columns, pd.RangeIndex(sum(map(len, parts))) if has_default_index else indexes[0].append(indexes[1:])
        )
        table.dropped = sum(part.dropped for part in parts)
        if table.dropped:
            offsets = np.cumsum([0, *(len(part) + part.dropped for part in parts[:-1])])
            table.positions = np.concatenate(
                [offset + part.get_positions() for offset, part in zip(offsets, parts, strict=True)]
            )
        return table

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def names(self) -> list[str]:
        return self.frame.columns.tolist()

    @property
    def notes(self) -> list[str]:
        return [f"Dropped {format_count(self.dropped, 'row')} with missing values."] if self.dropped else []

    def get_positions(self, rows: Rows = slice(None)) -> Array:
        """Return the zero-based positions of ``rows`` in the table that the user passed."""
        if self.positions is not None:
            return self.positions[rows]
        if isinstance(rows, slice):
            return np.arange(*rows.indices(len(self)))
        return np.arange(len(self))[rows]

    def take(self, rows: Rows) -> Table:
        # A subset may not determine the order of day and month.
        table = self if self._has_parsed_dates else self.with_parsed_dates()
        table._has_parsed_dates = True
        lines = None if self.lines is None else self.lines[rows]
        subset = Table(table.frame.iloc[rows], lines, positions=self.get_positions(rows))
        subset.origin, subset._source_text, subset._has_parsed_dates = self.origin, table._source_text, True
        if table._source_text:
            subset._source_text_rows = (
                np.arange(len(self)) if table._source_text_rows is None else table._source_text_rows
            )[rows]
        return subset

    def list_text_columns(self) -> list[str]:
        """Return the unique names of the columns that hold text or other objects."""
        is_unique = ~self.frame.columns.duplicated(keep=False)
        return [name for name, dtype in self.frame.dtypes[is_unique].items() if dtype.kind in "OU"]

    def with_parsed_dates(self, day_orders: Mapping[str, bool | None] | None = None) -> Table:
        """Convert dates to datetimes: in every column, or in those that ``day_orders`` maps to a ``dayfirst``."""
        day_orders = dict.fromkeys(self.list_text_columns()) if day_orders is None else day_orders
        dates = {
            name: values.array
            for name, dayfirst in day_orders.items()
            if (values := self._parse_dates(name, dayfirst)) is not None
        }
        if not dates:
            return self
        table = self.assign(dates)
        table.origin, table.dropped, table.plain_text = self.origin, self.dropped, self.plain_text
        if (rows := table._source_text_rows) is not None:
            table._source_text = {name: text.iloc[rows] for name, text in table._source_text.items()}
            table._source_text_rows = None
        table._source_text |= {name: self.frame[name].astype("str") for name in dates}
        return table

    def _parse_dates(self, name: str, dayfirst: bool | None = None) -> pd.Series | None:
        if dayfirst is not None:
            dates = parse_dates(self.frame[name], dayfirst)
            if dates is None and (error_message := self._get_text_column(name).diagnose_conflicting_order(dayfirst)):
                raise DataError(error_message)
            return dates
        if name not in self._dates:
            self._dates[name] = parse_dates(self.frame[name])
        return self._dates[name]

    def _get_values(self, name: str) -> pd.Series:
        dates = self._parse_dates(name)
        return self.frame[name] if dates is None else dates

    def take_matching(self, subset: Table) -> Table:
        """Return the rows that ``subset``, a selection from this table, has retained."""
        return self.take(np.flatnonzero(np.isin(self.get_positions(), subset.get_positions())))

    def take_fold(self, rows: Rows) -> Table:
        """Return a subset of ``rows`` that retains all the factor levels of the full table."""
        subset = self.take(rows)
        subset._labels = {name: labels[rows] for name, labels in self._labels.items()}
        subset._raw_labels = {name: raw_labels[rows] for name, raw_labels in self._raw_labels.items()}
        subset._factors, subset.plain_text = self._factors, self.plain_text
        return subset

    def append_rows(self, other: Table) -> Table:
        """Return this table followed by ``other``. A table whose rows were discarded stays empty."""
        return Table.concat([self.with_parsed_dates(), other.with_parsed_dates()]) if len(self) else self

    def assign(self, columns: Mapping[str, ArrayLike]) -> Table:
        table = Table(self.frame.copy(deep=False), self.lines, positions=self.positions)
        for name, values in columns.items():
            table.frame[name] = values
        table._source_text = {name: text for name, text in self._source_text.items() if name not in columns}
        table._source_text_rows = self._source_text_rows
        return table

    def map_sheets(self, function: Callable[[Table], Table]) -> Table:
        """Apply ``function`` to this table or, for a workbook whose sheet is not yet selected, to each sheet."""
        return function(self)

    def index_by_line(self) -> Table:
        """Return a copy indexed by source line number, or ``self`` if there are no line numbers."""
        if self.lines is None:
            return self
        table = copy(self)
        table.frame = self.frame.set_axis(self.lines)
        return table

    def with_index_columns(self, names: Sequence[str]) -> Table:
        """Add the index levels listed in ``names`` as columns. ``y ~ .`` does not include index levels."""
        index = self.frame.index
        named_levels = [level_index for level_index, name in enumerate(index.names) if name is not None]
        if not named_levels:
            return self
        absent_names = sorted(set(names) - set(align_column_names(self.names, names)))
        aligned_names = align_column_names(
            [str(index.names[level_index]).strip() for level_index in named_levels], absent_names
        )
        index_columns = {
            name: index.get_level_values(level_index).array
            for level_index, name in zip(named_levels, aligned_names, strict=True)
        }
        if not set(index_columns) & set(absent_names):
            return self
        table = self.assign({name: values for name, values in index_columns.items() if name in absent_names})
        table.origin, table.dropped = self.origin, self.dropped
        return table

    def get_column(self, name: str) -> Column:
        return self._attach_source_text(name, self.frame[name])

    def get_columns(self) -> list[Column]:
        return [self._attach_source_text(str(name), values) for name, values in self.frame.items()]

    def _attach_source_text(self, name: str, values: pd.Series) -> Column:
        source_text = self._source_text.get(name) if is_numeric_series(values) else None
        if source_text is not None and self._source_text_rows is not None:
            source_text = source_text.iloc[self._source_text_rows]
        return Column(values, source_text)

    def describe_rows(self, rows: Iterable[int] | Array) -> str:
        """Name ``rows`` by line in a file, or else by position. Index labels may identify people, so are not used."""
        rows = np.asarray(rows, dtype=int)
        listed_rows, plural = rows[:6], "s" * (len(rows) > 1)
        suffix = (f" and {len(rows) - 6:,} more" if len(rows) > 6 else "") + self.origin
        if self.lines is not None:
            return f"line{plural} {format_list(self.lines[listed_rows])}{suffix}"
        positions = listed_rows if self.positions is None else self.positions[listed_rows]
        return f"row{plural} {format_list(positions)}{suffix} (counting from 0)"

    def select_complete(
        self, names: Iterable[str], missing: str = "raise", can_drop: bool = True, may_be_empty: bool = False
    ) -> Table:
        """Select the columns ``names``. Rows with a missing value raise or are dropped, according to ``missing``."""
        require_choice("missing", missing, ("raise", "drop"))
        names = list(dict.fromkeys(names))
        table = self.with_index_columns(names)._select_columns(names).with_parsed_dates()
        missing_rows = {name: rows for name in names if len(rows := table._find_missing_rows(name))}
        if missing_rows and missing == "raise":
            locations = format_list(
                (f"{name!r} at {self.describe_rows(rows)}" for name, rows in missing_rows.items()), 4
            )
            drop_hint = ', or pass missing="drop" to leave those rows out' if can_drop else ""
            raise DataError(
                f"Values are missing in {locations}. Fill them in{drop_hint}.{table._describe_stray_text(missing_rows)}"
            )
        if missing_rows:
            table = table.take(np.setdiff1d(np.arange(len(self)), np.concatenate(list(missing_rows.values()))))
            table.dropped = self.dropped + len(self) - len(table)
        if can_drop and not may_be_empty and not len(table):
            raise DataError(
                f"Every row has a missing value in {format_list(missing_rows)}."
                if missing_rows
                else "The table has no rows."
            )
        return table

    def _describe_stray_text(self, missing_rows: dict[str, Array]) -> str:
        """Return a hint if the first incomplete row looks like a line of units or a footnote."""
        row = min(rows[0] for rows in missing_rows.values())
        for name in self.names:
            if not self.is_numeric(name) and (text_cell := self._get_text_column(name).get_sole_text_cell(row)):
                return (
                    f" If {self.describe_rows([row])}, with {text_cell!r} among numbers, is units or a note, delete it."
                )
        return ""

    def _select_columns(self, names: list[str]) -> Table:
        """Select the columns ``names``, renamed to match them exactly."""
        aligned_names = self.require_columns(names)
        if len(self.names) == len(names) and aligned_names == self.names:
            return self
        table = copy(self)  # shares the column caches
        requested, frame = (
            set(names),
            self.frame if aligned_names == self.names else self.frame.set_axis(aligned_names, axis=1),
        )
        table.frame = frame.take([index for index, name in enumerate(aligned_names) if name in requested], axis=1)
        renames = {
            source_name: name for source_name, name in zip(self.names, aligned_names, strict=True) if name in names
        }
        table._source_text = {
            renames[source_name]: text for source_name, text in self._source_text.items() if source_name in renames
        }
        return table

    def require_columns(self, names: Sequence[str]) -> list[str]:
        """Raise if any of ``names`` is absent or duplicated. Return the table's column names, aligned to ``names``."""
        aligned_names = align_column_names(self.with_index_columns(names).names, names)
        name_counts = Counter(aligned_names)
        for name in names:
            if name_counts[name] > 1:
                raise DataError(f"More than one column is named {name!r}. Give each its own name.")
            if name not in name_counts:
                location = self.origin.replace(" of", " in", 1)
                raise DataError(f"There is no column {name!r}{location}. {format_suggestion(name, aligned_names)}")
        return aligned_names

    def get_numbers(self, name: str) -> Array:
        """Return column ``name`` as floats. Dates are days since 1970-01-01."""
        if name not in self._numbers:
            column = self._get_values(name)
            if not is_numeric_series(column) and len(column):
                raise DataError(self.diagnose_numeric(name))
            numbers = convert_dates_to_days(column) if self.is_date(name) else column.to_numpy(float, na_value=np.nan)
            # Arrays received over a network may be unaligned, which SciPy's compiled code rejects.
            self._numbers[name] = np.require(numbers, requirements="A")
        return self._numbers[name]

    def get_range(self, name: str) -> tuple[float, float]:
        if name not in self._extents:
            values = self.get_numbers(name)
            self._extents[name] = float(values.min(initial=np.inf)), float(values.max(initial=-np.inf))
        return self._extents[name]

    def get_raw_labels(self, name: str) -> pd.Categorical:
        """Return the source text of column ``name`` as labels, including a categorical's unused levels."""
        if name not in self._raw_labels:
            self._raw_labels[name] = self.get_column(name).get_raw_labels()
        return self._raw_labels[name]

    def get_labels(self, name: str) -> pd.Categorical:
        """Return column ``name`` as text levels, in a categorical's declared order or else sorted."""
        if name not in self._labels:
            labels = self.get_raw_labels(name)
            if self.is_date(name):
                dates = pd.DatetimeIndex(self._get_values(name))
                labels = labels if dates.tz else to_labels(dates.to_numpy())  # a UTC offset keeps its local time
            elif self.is_numeric(name) and name in self._source_text:
                labels = normalize_number_labels(labels)
            self._labels[name] = labels.remove_unused_categories() if is_categorical(self.frame[name]) else labels
        return self._labels[name]

    def get_level_codes(self, name: str, levels: Sequence[str]) -> Array:
        """Return each row's index in ``levels``, or -1 if its level is not among them."""

        def match_labels(labels: pd.Categorical) -> Array:
            return np.append(find_level_indices(labels.categories, levels, self.is_numeric(name)), -1)[labels.codes]

        codes = match_labels(self.get_raw_labels(name))
        if (codes >= 0).all() or convert_labels_to_days(levels) is None:
            return codes
        if not self.is_numeric(name) and (error_message := self._get_text_column(name).diagnose_day_order()):
            raise DataError(error_message)
        return np.where(codes < 0, match_labels(self.get_labels(name)), codes)

    def get_declared_levels(self, name: str) -> tuple[list[str], bool]:
        """Return the levels of column ``name``, including a categorical's unused ones, and whether they are ordered."""
        labels = self.get_raw_labels(name) if self._is_declared_factor(name) else self.get_labels(name)
        return list(labels.categories), bool(labels.ordered)

    def is_numeric(self, name: str) -> bool:
        return name in self._numbers or is_numeric_series(self._get_values(name))

    def is_date(self, name: str) -> bool:
        return self._get_values(name).dtype.kind == "M"

    def is_factor(self, name: str) -> bool:
        """Return whether column ``name`` is a factor. Raise for text that is probably numbers, dates or identifiers."""
        if self.is_numeric(name):
            return False
        if name not in self._factors and not self._is_declared_factor(name):
            error_message = self.diagnose_factor(name)
            if error_message:
                raise DataError(
                    f"{error_message} If its values really are categories, write C({quote_column_name(name)})."
                )
        self._factors.add(name)
        return True

    def require_consistent_spelling(self, name: str) -> None:
        if not self._is_declared_factor(name):
            self._get_text_column(name).require_consistent_spelling()

    def _is_declared_factor(self, name: str) -> bool:
        return is_categorical(self.frame[name]) and name not in self.plain_text

    def _find_missing_rows(self, name: str) -> Array:
        if not self.is_numeric(name):
            return np.flatnonzero(self.get_labels(name).codes < 0)
        low, high = self.get_range(name)
        if low > -_MAX_MAGNITUDE and high < _MAX_MAGNITUDE:
            return np.empty(0, dtype=int)
        values = self.get_numbers(name)
        if len(overflow_rows := np.flatnonzero(np.abs(values) >= _MAX_MAGNITUDE)):
            raise DataError(
                f"Column {name!r} is infinite or beyond ±{_MAX_MAGNITUDE:g} at {self.describe_rows(overflow_rows)}. "
                "Correct or remove those rows."
            )
        return np.flatnonzero(np.isnan(values))

    def diagnose_numeric(self, name: str) -> str:
        return self._get_text_column(name).diagnose_numeric()

    def diagnose_factor(self, name: str) -> str | None:
        return self._get_text_column(name).diagnose_factor()

    def _get_text_column(self, name: str) -> TextColumn:
        labels = self.get_raw_labels(name) if self.is_date(name) else self.get_labels(name)
        return TextColumn(name, self.frame[name], labels, self.describe_rows)


def _number_duplicates(names: Sequence[str]) -> list[tuple[str, int]]:
    """Pair each name with its number of earlier occurrences, since a header may contain duplicates."""
    return [(name, names[:index].count(name)) for index, name in enumerate(names)]


def align_column_names(actual: Sequence[str], requested: Sequence[str]) -> list[str]:
    """Replace each of ``actual`` that unambiguously matches one of ``requested`` up to case and whitespace."""
    exact_names = set(requested)
    absent = exact_names - set(actual)
    if not absent:
        return list(actual)
    folded = {name: normalize_label(name).casefold() for name in [*actual, *absent]}
    counts = Counter(folded[name] for name in [*actual, *absent])
    requested_by_folded = {folded[name]: name for name in absent}
    return [
        name if name in exact_names or counts[folded[name]] != 2 else requested_by_folded.get(folded[name], name)
        for name in actual
    ]
