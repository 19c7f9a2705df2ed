"""Read workbooks. Cells are converted to text, so that they are parsed by the same rules as CSV cells."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from mmlppl.errors import DataError, format_list, format_suggestion
from mmlppl.tables.columns import FLOAT_INTEGER_LIMIT, NumberFormat
from mmlppl.tables.grid import Grid
from mmlppl.tables.layout import HEAD_ROW_COUNT, find_layout
from mmlppl.tables.options import ReadOptions
from mmlppl.tables.table import Table, align_column_names

SheetRows = Sequence[Sequence[object]]


class Worksheet(Grid):
    def __init__(self, rows: SheetRows, source: str, options: ReadOptions) -> None:
        self.source, self.options = source, options
        rows = rows[options.skip :]
        head = [[_format_cell(cell, ".").strip() for cell in row] for row in rows[:HEAD_ROW_COUNT]]
        self.layout = find_layout(head, range(options.skip + 1, options.skip + len(head) + 1), source)
        body_start = self.layout.body_start
        self.rows, self.first_line = rows[body_start:], options.skip + body_start + 1
        self.number_format = NumberFormat.infer(chain(*head[body_start:]), None, options.decimal, options.thousands)

    def iter_batches(self, single_batch: bool) -> Iterator[pa.Table]:
        texts = ([_format_cell(cell, self.number_format.decimal) for cell in row] for row in self.rows)
        return self.batch_rows(texts, self.first_line)


def _format_cell(cell: object, decimal: str) -> str:
    if isinstance(cell, float):
        return (
            str(int(cell))
            if cell.is_integer() and abs(cell) < FLOAT_INTEGER_LIMIT
            else repr(cell).replace(".", decimal)
        )
    return cell.value if isinstance(cell, CellError) else str(cell)


def read_workbook(path: Path, options: ReadOptions) -> Table:
    try:
        sheets = _read_candidate_sheets(path, options.sheet)
    except CalamineError as error:
        raise DataError(f"{path.name} cannot be read: {error}") from None
    tables = {}
    for title, rows in sheets.items():
        try:
            (tables[title],) = Worksheet(rows, path.name, options).iter_blocks(None, None)
        except DataError as error:
            if len(sheets) == 1:
                raise
            if _has_numbers(rows):  # it may be the intended sheet
                raise DataError(f"In the sheet {title!r}: {error} Or pick another with sheet=.") from None
    if not tables:
        raise DataError(f"{path.name} is empty.")
    return next(iter(tables.values())) if len(tables) == 1 else MultiSheetTable(path.name, tables)


def _has_numbers(rows: SheetRows) -> bool:
    return sum(isinstance(cell, float | int) for row in rows[:HEAD_ROW_COUNT] for cell in row) > 1


def _read_cells(sheet: CalamineSheet, path: Path) -> SheetRows:
    try:
        return sheet.to_python(skip_empty_area=False, preserve_errors=True)
    except BaseException as error:
        # A Rust panic arrives as a BaseException whose class cannot be imported.
        if not isinstance(error, OverflowError) and type(error).__name__ != "PanicException":
            raise
        raise DataError(
            f"The sheet {sheet.name!r} of {path.name} has a date or duration cell that is out of range ({error}). "
            "Correct that cell, or format it as a number."
        ) from None


def _read_candidate_sheets(path: Path, sheet: str | int | None) -> dict[str, SheetRows]:
    """Return the requested ``sheet``, or else the nonempty sheets. Hidden sheets are only a fallback."""
    with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
        worksheets = [worksheet for worksheet in workbook.sheets_metadata if worksheet.typ == SheetTypeEnum.WorkSheet]
        titles = [worksheet.name for worksheet in worksheets]

        def read_nonempty_sheets(selected_titles: Iterable[str]) -> dict[str, SheetRows]:
            sheets_by_title = {
                title: workbook.get_sheet_by_name(title, load_merged_cells=False) for title in selected_titles
            }
            return {
                title: _read_cells(worksheet, path)
                for title, worksheet in sheets_by_title.items()
                if worksheet.start is not None
            }

        if sheet is None:
            visible_titles = [
                worksheet.name for worksheet in worksheets if worksheet.visible == SheetVisibleEnum.Visible
            ]
            return read_nonempty_sheets(visible_titles) or read_nonempty_sheets(titles)
        title = titles[sheet] if isinstance(sheet, int) and 0 <= sheet < len(titles) else sheet
        if not isinstance(title, str) or title not in titles:
            raise DataError(f"{path.name} has no sheet {sheet!r}. {format_suggestion(str(sheet), titles)}")
        return read_nonempty_sheets([title])


class MultiSheetTable(Table):
    """A proxy for the only sheet of a workbook that has the columns a model requests.

    Other attributes are delegated to the only sheet that contains numbers.
    """

    def __init__(self, source: str, sheets: dict[str, Table]) -> None:
        self.source, self.sheets = source, sheets

    def __getattr__(self, attribute: str) -> object:
        if attribute not in vars(Table(pd.DataFrame())):
            raise AttributeError(attribute)
        return getattr(self._require_single_sheet(self._list_numeric_sheets()), attribute)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for title in self._list_numeric_sheets() for name in self.sheets[title].names))

    def require_columns(self, names: Sequence[str]) -> list[str]:
        return self._select_by_columns(names).require_columns(names)

    def select_complete(
        self, names: Iterable[str], missing: str = "raise", can_drop: bool = True, may_be_empty: bool = False
    ) -> Table:
        names = list(names)
        return self._select_by_columns(names).select_complete(names, missing, can_drop, may_be_empty)

    def map_sheets(self, function: Callable[[Table], Table]) -> Table:
        return MultiSheetTable(self.source, {title: function(sheet) for title, sheet in self.sheets.items()})

    def index_by_line(self) -> Table:
        return self.map_sheets(Table.index_by_line)

    def _select_by_columns(self, names: Sequence[str]) -> Table:
        titles = [
            title for title, sheet in self.sheets.items() if set(names) <= set(align_column_names(sheet.names, names))
        ]
        if not titles and len(self._list_numeric_sheets()) > 1:
            raise DataError(
                f"No sheet of {self.source} has all of the columns {format_list(map(repr, names))}. "
                f"Pick one of {format_list(map(repr, self.sheets))} with sheet=."
            )
        nonempty_titles = [title for title in titles if len(self.sheets[title])]
        return self._require_single_sheet(nonempty_titles or titles or self._list_numeric_sheets())

    def _list_numeric_sheets(self) -> list[str]:
        titles = [title for title, sheet in self.sheets.items() if sheet.frame.select_dtypes("number").count().any()]
        return titles or list(self.sheets)

    def _require_single_sheet(self, titles: list[str]) -> Table:
        if len(titles) > 1:
            raise DataError(f"{self.source} has the sheets {format_list(map(repr, titles))}. Pick one with sheet=.")
        return self.sheets[titles[0]]
