"""Detect the separator, header and columns from the first rows of a text file or worksheet."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

from mmlppl.errors import DataError, format_list, warn_user
from mmlppl.tables.columns import MISSING_VALUE_CODES

if TYPE_CHECKING:
    from _csv import Reader

Row = list[str]

HEAD_ROW_COUNT = 200
SKIP_HINT = "If lines precede the header, pass their count as the skip= option."
_NUMBER = re.compile(r"[-+−]?[\d.,]*\d([eE][-+]?\d+)?\s?%?")


class Layout(NamedTuple):
    body_start: int
    """The index of the first row below the header."""
    columns: list[tuple[int, str]]
    """The index in a row, and the name, of each column."""
    width: int
    """The maximum row length, not counting trailing empty cells."""


def create_row_reader(lines: Iterable[str], sep: str) -> Reader:
    """A space as ``sep`` means any run of spaces and tabs."""
    lines = (line.replace("\t", " ") for line in lines) if sep == " " else lines
    return csv.reader(lines, delimiter=sep, skipinitialspace=True)


def split_lines(lines: Sequence[str], sep: str) -> list[Row]:
    return [[cell.strip() for cell in row] for row in create_row_reader(lines, sep)]


def find_separator(lines: Sequence[str], decimal: str | None) -> str:
    """Return the separator that splits a header and most rows into equal counts. A comma may be a decimal mark."""

    def score_separator(sep: str) -> tuple[bool, int]:
        rows = [row for row in split_lines(lines, sep) if any(row)]
        modal_width, count = Counter(map(len, rows[1:] or rows)).most_common(1)[0] if rows else (0, 0)
        has_names = any(len(row) >= max(modal_width - 1, 2) and _could_be_header(row) for row in rows)
        if modal_width < 2 or (sep in (decimal, " ") and not has_names):
            return False, 0
        if sep == " ":  # titles and headers contain spaces under any separator, so they are not counted
            return True, sum(len(row) == modal_width and not _could_be_header(row) for row in rows)
        return has_names, count + (len(rows[0]) == modal_width)

    may_be_space = _is_space_separated(next(filter(str.strip, reversed(lines)), ""))
    best_separator = max("\t;|," + " " * may_be_space, key=score_separator)
    if any(score_separator(best_separator)):
        return best_separator
    return "\t" if decimal == "," else ","


def _is_space_separated(line: str) -> bool:
    """Return whether spaces are separators. Cells such as "plot 7" contain them, so quotes or numbers are required."""
    numbers = [cell for cell in line.split() if _NUMBER.fullmatch(cell)]
    return '" ' in line or (len(line.split()) > 1 and (len(numbers) > 1 or any("." in cell for cell in numbers)))


def _could_be_header(row: Row) -> bool:
    """Return whether ``row`` has no numbers under any candidate separator."""
    words = [word for cell in row for word in re.split(r"[\t;|,]", cell) if word]
    return not any(map(_NUMBER.fullmatch, words))


def _count_nonempty_cells(row: Row) -> int:
    return sum(map(bool, row))


def find_layout(rows: list[Row], lines: Sequence[int], source: str, sep: str | None = None) -> Layout:
    """Detect the header and columns. ``lines`` (line numbers) and ``source`` (file name) are for error messages."""
    if not any(map(any, rows)):
        raise DataError(f"{source} is empty.")
    profile = _BodyProfile.from_rows([row for row in rows if any(row)])
    header_row = _find_header_row(rows, profile)
    body_start = header_row + 1
    while body_start < len(rows) and profile.is_description(rows[body_start], rows[body_start + 1 :]):
        body_start += 1
    if description_lines := lines[header_row + 1 : body_start]:
        warn_user(
            f"Line {lines[header_row]} of {source} is read as the header. The text below it at line "
            f"{format_list(description_lines)} is left out as descriptions or units. {SKIP_HINT}"
        )
    header = [" ".join(cell.split()) for cell in rows[header_row]]
    body = [row for row in rows[body_start:] if any(row)]
    if _has_unnamed_index(header, body, sep):
        header = ["", *header]
    _require_header(header, body, f"Line {lines[header_row]} of {source}")
    # An unnamed first column is the row names that pandas and R write, not a predictor.
    nonempty_indices = {index for row in body for index, cell in enumerate(row) if cell and index}
    columns = [
        (index, name or f"column {index + 1}") for index, name in enumerate(header) if name or index in nonempty_indices
    ]
    return Layout(body_start, columns, len(header))


class _BodyProfile(NamedTuple):
    """The structure of a typical data row."""

    cell_count: int
    width: int
    numeric_indices: list[int]

    @classmethod
    def from_rows(cls, rows: list[Row]) -> _BodyProfile:
        rows = rows[len(rows) // 2 :]
        numbers = Counter(index for row in rows for index, cell in enumerate(row) if _NUMBER.fullmatch(cell))
        numeric_indices = [index for index, count in numbers.items() if count > len(rows) / 2]
        cell_count = Counter(map(_count_nonempty_cells, rows)).most_common(1)[0][0]
        return cls(cell_count, max(map(len, rows)), numeric_indices)

    def get_numeric_cells(self, row: Row) -> Row:
        """Return the cells of ``row`` in the numeric columns. Index 0 may be empty, as it is above row names."""
        return [row[index] if index < len(row) else "" for index in self.numeric_indices if index or row[0]]

    def is_data(self, row: Row) -> bool:
        is_complete = _count_nonempty_cells(row) >= self.cell_count
        is_numeric = _count_nonempty_cells(row) > 1 and all(map(_is_number_or_missing, row))
        return is_numeric or (is_complete and any(map(_NUMBER.fullmatch, self.get_numeric_cells(row))))

    def has_names(self, row: Row) -> bool:
        cells = self.get_numeric_cells(row)
        return all(re.search(r"[^\W\d]", cell) and not _is_number_or_missing(cell) for cell in cells)

    def is_description(self, row: Row, later_rows: list[Row]) -> bool:
        """Unlike a row with missing-value codes, it has different words above the numbers, and no cell that recurs."""
        if not any(row) or len(set(self.get_numeric_cells(row))) < 2 or not self.has_names(row):
            return False
        return not any(cell and cell == other for later in later_rows for cell, other in zip(row, later, strict=False))


def _find_header_row(rows: list[Row], body: _BodyProfile) -> int:
    """Return the index of the row above the data that best names its columns, or else of the first non-title row."""
    indices = [index for index, row in enumerate(rows) if any(row)]

    def score_header(index: int) -> tuple[int, ...]:
        row, blank_row_count = rows[index], index - indices.index(index)
        name_count, is_comment = len(set(row) - {""}), row[0].startswith("#")
        return min(name_count, body.cell_count), not any(row[body.width :]), not is_comment, name_count, blank_row_count

    def is_above_data(index: int) -> bool:
        # A repeated name indicates the header of a second table, so the rows above it are data.
        cells_above = {cell for row in rows[:index] if _count_nonempty_cells(row) > 1 for cell in row}
        return not body.is_data(rows[index]) and cells_above.isdisjoint(filter(None, rows[index]))

    leading_indices = takewhile(is_above_data, indices)
    if body.numeric_indices and (candidates := [index for index in leading_indices if body.has_names(rows[index])]):
        return max(candidates, key=score_header)
    for index in indices[:-1]:
        # A single cell after an empty first cell may be the header of one column next to row names.
        if _count_nonempty_cells(rows[index]) > 1 or not (rows[index][0] or body.cell_count > 2):
            is_header = _count_nonempty_cells(rows[index]) >= body.cell_count - 1 and _has_words_or_years(rows[index])
            return index if is_header else indices[0]
    return indices[0]


def _has_words_or_years(row: Row) -> bool:
    numbers = [cell for cell in row if _NUMBER.fullmatch(cell)]
    are_years = len(numbers) > 1 and all(re.fullmatch(r"(19|20)\d\d", cell) for cell in numbers)
    return (are_years or not numbers) and not all(map(_is_number_or_missing, row))


def _is_number_or_missing(cell: str) -> bool:
    return cell in MISSING_VALUE_CODES or bool(_NUMBER.fullmatch(cell))


def _has_unnamed_index(header: Row, body: list[Row], sep: str | None) -> bool:
    """Detect the format of R's write.table, in which rows start with a row name that has no header cell."""
    if not body or any(len(row) != len(header) + 1 for row in body) or not any(row[-1] for row in body):
        return False
    names = [row[0] for row in body]
    are_names = all(name.isdigit() or not _is_number_or_missing(name) for name in names) and len(set(names)) == len(
        names
    )
    # With sep=",", the extra cell may instead be the fractional part of a number with a decimal comma.
    split_number = sep == "," and any(
        all(re.fullmatch(r"[-+]?\d+,\d+", f"{row[index]},{row[index + 1]}") for row in body)
        for index in range(len(header))
    )
    return are_names and not split_number


def _require_header(header: Row, body: list[Row], location: str) -> None:
    names = [cell for cell in header if cell]
    median_cell_count = sorted(map(_count_nonempty_cells, body))[len(body) // 2] if body else 0
    if len(names) == 1 and median_cell_count > (1 if header[0] else 2):
        raise DataError(
            f"{location} has one cell, {names[0]!r}, and the lines below have more. Add a line that names the columns. "
            'If it is one column with decimal commas, pass decimal=",".'
        )
    if all(map(_NUMBER.fullmatch, names)) and names != [str(index) for index in range(len(names))]:
        raise DataError(f"{location} holds only numbers. Add a first line that names the columns.")
