"""Column type inference, shared by text files, worksheets and partition directory names."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api import types

from mmlppl.errors import DataError
from mmlppl.tables.labels import concat_labels, to_labels

type Cells = pa.ChunkedArray
"""A column as text."""

# Unlike in pandas, "None" is not a missing value, because it is a common factor level.
MISSING_VALUE_CODES = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "NULL", "null", "<NA>")
FLOAT_INTEGER_LIMIT = 2**53
_PROBE_CELL_COUNT = 500
_UNAMBIGUOUS_GROUP_SEPARATORS = " \u00a0\u202f\u2009'’"
_ASCII_EQUIVALENTS = dict(zip("−－＋．０１２３４５６７８９", "--+.0123456789", strict=True))


class Column(NamedTuple):
    values: pd.Series
    written: pd.Series | None = None
    """The source text of parsed numbers or dates. As levels, 1.1 and 1.10 differ."""

    def get_raw_labels(self) -> pd.Categorical:
        if _mixes_booleans_and_numbers(self.values):
            return to_labels(self.values.astype("Float64"))
        if self.written is None:
            return to_labels(self.values, keep_unused=True)
        return to_labels(self.written.where(self.values.notna().to_numpy()))


class NumberFormat(NamedTuple):
    """The decimal and thousands separators of a file."""

    decimal: str = "."
    thousands: str | None = None
    has_ambiguous_point: bool = False
    """True if the separator is a semicolon, so that 1.680 may be an integer, and no cell resolves the ambiguity."""

    @classmethod
    def infer(cls, cells: Iterable[str], sep: str | None, decimal: str | None, thousands: str | None) -> NumberFormat:
        """Infer the separators that some cell implies and none contradicts. 1,234 and 1.234 alone are ambiguous."""
        cells = {cell.replace("−", "-").rstrip("% \u00a0\u202f") for cell in cells}
        decimal_marks = {mark for mark in ".," if any(_implies_decimal_mark(cell, mark, sep) for cell in cells)}
        has_ambiguous_point = sep == ";" and not (decimal_marks or decimal or thousands)
        if decimal is None:
            is_decimal_comma = thousands == "." or (decimal_marks == {","} and thousands != ",")
            decimal = "," if is_decimal_comma else "."
        other_mark = "," if decimal == "." else "."
        grouped_decimal_pattern = re.compile(_build_grouped_pattern(other_mark) + re.escape(decimal) + r"\d+")
        if thousands is None and other_mark not in decimal_marks and any(map(grouped_decimal_pattern.fullmatch, cells)):
            thousands = other_mark
        return cls(decimal, thousands, has_ambiguous_point)

    def require_unambiguous_points(self, cells: Cells) -> None:
        """Raise if ``cells`` contains points and every one could be a thousands separator."""
        cells = pc.utf8_trim_whitespace(cells)
        cells_with_point = cells.filter(pc.match_substring(cells, "."))
        if pc.all(pc.match_substring_regex(cells_with_point, f"^{_build_grouped_pattern('.')}$")).as_py():
            raise DataError(
                f"The point in {cells_with_point[0].as_py()} may be a thousands separator, and no other cell decides. "
                "Specify the separators with the decimal= or thousands= option."
            )

    def normalize_cells(self, cells: Cells) -> Cells:
        """Normalize numeric ``cells`` for parsing. Cells that violate this format remain unparsable."""
        if not pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
            for typographic, ascii_character in _ASCII_EQUIVALENTS.items():
                cells = pc.replace_substring(cells, typographic, ascii_character)
        marks, point = _UNAMBIGUOUS_GROUP_SEPARATORS + (self.thousands or ""), re.escape(self.decimal)
        other_mark = "," if self.decimal == "." else "."
        is_grouped = pc.match_substring_regex(
            cells, rf"^({_build_grouped_pattern(marks)}({point}\d*)?|{_build_grouped_pattern(other_mark)}{point}\d+)$"
        )
        if pc.any(is_grouped).as_py():
            cells = pc.if_else(is_grouped, pc.replace_substring_regex(cells, rf"[^-+\d{point}]", ""), cells)
        if pc.any(pc.ends_with(cells, "-")).as_py():  # accounting notation. An integer such as 2- may be a grade
            cells = pc.replace_substring_regex(cells, rf"^(\d*{point}\d+)-$", r"-\1")
        if self.decimal == ".":
            return cells
        return pc.replace_substring(pc.replace_substring(cells, ".", "?"), self.decimal, ".")


def _build_grouped_pattern(marks: str) -> str:
    """Return a regex for an integer with digit groups of three, or of two as in India."""
    mark = "[" + "".join(re.escape(character) if character in "\\]^-" else character for character in marks) + "]"
    return rf"[-+]?[1-9]\d{{0,2}}({mark}\d{{2,3}})*{mark}\d{{3}}"


def _implies_decimal_mark(cell: str, mark: str, sep: str | None) -> bool:
    other_mark, point = "," if mark == "." else ".", re.escape(mark)
    if mark not in cell or re.fullmatch(_build_grouped_pattern(mark), cell):
        return False
    if re.fullmatch(rf"{_build_grouped_pattern(other_mark + _UNAMBIGUOUS_GROUP_SEPARATORS)}{point}\d+", cell):
        return True
    integer_part = r"(-\d+|0)" if mark == sep else r"[-+]?\d*"  # with sep=",", "1,2" may be a list
    return bool(re.fullmatch(rf"{integer_part}{point}\d+([eE][-+]?\d+)?", cell))


def parse_column(cells: Cells, number_format: NumberFormat, missing: Sequence[str], as_text: bool = False) -> Column:
    """Parse ``cells`` as numbers if all are numeric, as booleans if all are boolean, and otherwise as text."""

    def mask_missing(raw_cells: Cells) -> Cells:
        is_missing = pc.is_in(raw_cells, pa.array(missing, pa.string()))
        if not pc.any(is_missing).as_py():
            return raw_cells
        # Use a null array: with a null scalar, pyarrow 23 returns the wrong text for a sliced column.
        return pc.if_else(is_missing, pa.nulls(len(raw_cells), pa.string()), raw_cells)

    def clean_cells(raw_cells: Cells) -> Cells:
        return mask_missing(pc.utf8_trim_whitespace(raw_cells))

    if number_format.has_ambiguous_point and not as_text:
        number_format.require_unambiguous_points(cells)
    # The first two parsers are fast paths for columns that need no normalization.
    parsers: list[Callable[[Cells], Column]] = [
        *(
            [_parse_numbers, lambda raw_cells: _parse_numbers(mask_missing(raw_cells))]
            if number_format.decimal == "."
            else []
        ),
        lambda raw_cells: _parse_numbers(number_format.normalize_cells(clean_cells(raw_cells))),
        lambda raw_cells: _parse_percentages(clean_cells(raw_cells), number_format),
        lambda raw_cells: _parse_booleans(clean_cells(raw_cells)),
    ]
    for parser in [] if as_text else parsers:
        if column := _try_parse(parser, cells):
            return column
    return Column(clean_cells(cells).to_pandas())


def _try_parse(parser: Callable[[Cells], Column], cells: Cells) -> Column | None:
    # Arrow is slow to fail on a long column, so probe a prefix first.
    with suppress(pa.ArrowInvalid):
        if len(cells) > 4 * _PROBE_CELL_COUNT:
            parser(cells[:_PROBE_CELL_COUNT])
        return parser(cells)
    return None


def _parse_numbers(cells: Cells) -> Column:
    floats = cells.cast(pa.float64())  # validates the cells: Arrow's integer cast accepts 0x1F
    for integer_type in (pa.int64(), pa.uint64()):  # preferred, since a float would round a long identifier
        with suppress(pa.ArrowInvalid):
            cells[:_PROBE_CELL_COUNT].cast(integer_type)
            return Column(convert_arrow_column(cells.cast(integer_type)), cells.to_pandas())
    return Column(convert_arrow_column(floats), cells.to_pandas())


def _parse_percentages(cells: Cells, number_format: NumberFormat) -> Column:
    """12% is 12. Every cell needs the sign, since 0.5 among percentages could be 50%."""
    if not pc.all(pc.ends_with(cells, "%")).as_py():
        raise pa.ArrowInvalid
    numbers = number_format.normalize_cells(pc.utf8_rtrim_whitespace(pc.utf8_slice_codeunits(cells, 0, -1)))
    return Column(_parse_numbers(numbers).values, cells.to_pandas())


def _parse_booleans(cells: Cells) -> Column:
    """Arrow also accepts 0 and 1 among boolean literals, consistent with a directory of files."""
    return Column(convert_arrow_column(cells.cast(pa.bool_())), cells.to_pandas())


def convert_arrow_column(values: pa.ChunkedArray) -> pd.Series:
    """Like ``to_pandas``, but nulls neither round large integers nor convert booleans to objects."""
    if values.null_count and pa.types.is_boolean(values.type):
        return values.to_pandas(types_mapper=lambda _: pd.BooleanDtype())
    series = values.to_pandas()
    if values.null_count and pa.types.is_integer(values.type) and _exceeds_float_precision(series):
        nullable_dtype = pd.Int64Dtype() if pa.types.is_signed_integer(values.type) else pd.UInt64Dtype()
        return values.to_pandas(types_mapper=lambda _: nullable_dtype)
    return series


def _exceeds_float_precision(numbers: pd.Series) -> bool:
    return bool((numbers.abs() >= FLOAT_INTEGER_LIMIT).any())


def _make_nullable(values: pd.Series) -> pd.Series:
    kind = values.dtype.kind
    return values.convert_dtypes() if kind == "b" or (kind in "iu" and _exceeds_float_precision(values)) else values


def mask_missing_codes(values: pd.Series, codes: Sequence[str], decimal: str = ".") -> pd.Series:
    """Replace each of ``codes`` with a missing value. Numbers match by value, so -999 matches -999.0."""
    if not codes or values.dtype.kind == "b":
        return values
    numbers = pd.to_numeric(pd.Series([code.replace(decimal, ".") for code in codes]), errors="coerce").dropna()
    if values.dtype.kind == "f":
        numbers = numbers.astype(values.dtype)  # -99.9 differs between float32 and float64
    is_code = values.isin(numbers if values.dtype.kind in "iuf" else [*codes, *numbers])
    return _make_nullable(values).mask(is_code) if is_code.any() else values


def is_numeric_series(values: pd.Series) -> bool:
    if is_categorical(values):
        return False
    if values.dtype.kind in "biufM":
        return True
    is_uniform = types.infer_dtype(values) in ("integer", "floating", "mixed-integer-float", "decimal", "boolean")
    return is_uniform or _mixes_booleans_and_numbers(values)


def _mixes_booleans_and_numbers(values: pd.Series) -> bool:
    """pandas concatenates a bool partition and a numeric one into such an object column."""
    if values.dtype != object or types.infer_dtype(values) not in ("mixed", "mixed-integer"):
        return False
    return all(isinstance(value, Real | np.bool_) for value in values.dropna())


def is_categorical(values: pd.Series) -> bool:
    return isinstance(values.dtype, pd.CategoricalDtype)


def quote_column_name(name: str) -> str:
    """Return ``name`` as written in a formula: in backticks unless it is an identifier."""
    return name if name.isidentifier() else f"`{name}`"


def make_missing_column(row_count: int) -> Column:
    return Column(pd.Series(np.full(row_count, np.nan)))


def concat_columns(parts: Sequence[Column]) -> Column:
    """Concatenate separately parsed ``parts``, with the dtype that parsing them together would give."""
    nonempty_parts = [part for part in parts if part.values.notna().any()] or parts[:1]
    numeric_flags = [is_numeric_series(part.values) for part in nonempty_parts]
    if all(numeric_flags) and len({part.values.dtype.kind == "M" for part in nonempty_parts}) == 1:
        has_text = any(part.written is not None for part in nonempty_parts)
        return Column(_concat_values(parts, nonempty_parts), _concat_text(parts) if has_text else None)
    declared = [is_categorical(part.values) for part in parts]
    if any(declared):
        return Column(pd.Series(concat_labels([part.get_raw_labels() for part in parts], declared)))
    return Column(_concat_text(parts) if any(numeric_flags) else _concat_values(parts, nonempty_parts))


def _concat_values(parts: Sequence[Column], nonempty_parts: Sequence[Column]) -> pd.Series:
    if len(nonempty_parts) == len(parts) and len({part.values.dtype for part in parts}) == 1:
        return pd.concat([part.values for part in parts], ignore_index=True)
    # An all-missing part has no meaningful dtype, and must not affect the result's dtype.
    starts = np.cumsum([0, *(len(part.values) for part in parts)])
    all_boolean = all(types.infer_dtype(part.values) == "boolean" for part in nonempty_parts)
    indexed_parts = []
    for part, start in zip(parts, starts, strict=False):
        if any(part is nonempty for nonempty in nonempty_parts):
            values = part.values.set_axis(pd.RangeIndex(start, start + len(part.values)))
            indexed_parts.append(values.astype(float) if values.dtype.kind == "b" and not all_boolean else values)
    if any(
        series.dtype.kind in "biu" and (all_boolean or _exceeds_float_precision(series)) for series in indexed_parts
    ):
        indexed_parts = [series.convert_dtypes() for series in indexed_parts]
    return pd.concat(indexed_parts).reindex(pd.RangeIndex(starts[-1]))


def _concat_text(parts: Sequence[Column]) -> pd.Series:
    texts = [
        pd.Series(part.get_raw_labels()) if part.written is None else part.written.where(part.values.notna().to_numpy())
        for part in parts
    ]
    return pd.concat([text.astype("str") for text in texts], ignore_index=True)
