"""Export a result's table as CSV, Markdown, JSON, LaTeX, Word or Excel, with user-supplied text escaped."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from mmlppl.display import Displayable, format_table
from mmlppl.errors import DataError
from mmlppl.evaluation.fit_table import FitTable
from mmlppl.files import FileKind, PathLike, require_writable_path, write_file
from mmlppl.inference.fit_summary import FitSummary
from mmlppl.inference.fitting import Fit
from mmlppl.presentation.documents import Document
from mmlppl.presentation.export_headers import is_export
from mmlppl.presentation.export_latex import format_latex, is_latex_export
from mmlppl.presentation.export_office import format_excel, format_word, is_office_export


def _is_any_export(path: Path) -> bool:
    matchers = {".tex": is_latex_export, ".docx": is_office_export, ".xlsx": is_office_export}
    return matchers.get(path.suffix.lower(), is_export)(path)


EXPORT = FileKind("an earlier export", _is_any_export, "pass overwrite=True to replace it")


def get_full_table(result: Displayable | pd.DataFrame) -> pd.DataFrame:
    if isinstance(result, pd.DataFrame):
        return result
    table = getattr(result, "table", None)
    table = table if isinstance(table, pd.DataFrame) else result.build_display().table
    if table is None:
        raise DataError("This result has no table.")
    return table


def _flatten_index(table: pd.DataFrame) -> pd.DataFrame:
    has_default_index = isinstance(table.index, pd.RangeIndex) and table.index.name is None
    if table.index.names == [None]:
        table = table.rename_axis("name")
    return table.reset_index(drop=has_default_index, allow_duplicates=True)


def _map_text_cells(table: pd.DataFrame, transform: Callable[[str], str]) -> pd.DataFrame:
    def transform_cell(cell: object) -> object:
        return transform(cell) if isinstance(cell, str) else cell

    return table.apply(lambda column: column if column.dtype.kind in "biuf" else column.map(transform_cell)).rename(
        columns=transform_cell
    )


def format_csv(table: pd.DataFrame) -> str:
    """Prefix formula-like cells with an apostrophe, so that a spreadsheet does not evaluate them."""
    escaped_table = _map_text_cells(
        _flatten_index(table), lambda text: "'" * bool(re.match(r"\s*[=+\-@]|[\t\r]", text)) + text
    )
    return escaped_table.to_csv(index=False, lineterminator="\n")


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|$~&]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def format_markdown(table: pd.DataFrame) -> str:
    flat_table = _flatten_index(table)
    escaped_table = _map_text_cells(format_table(flat_table), _escape_markdown)
    alignments = ["--:" if column.dtype.kind in "iuf" else "---" for _, column in flat_table.items()]
    return "".join(
        f"| {' | '.join(map(str, row))} |\n" for row in [escaped_table.columns, alignments, *escaped_table.to_numpy()]
    )


def format_json(table: pd.DataFrame) -> str:
    records = _flatten_index(table).to_dict("records")
    finite_records = [
        {k: None if isinstance(v, float) and not np.isfinite(v) else v for k, v in record.items()} for record in records
    ]
    return json.dumps(finite_records, ensure_ascii=False, indent=1, default=str) + "\n"


def build_document(result: Displayable | pd.DataFrame) -> Document:
    if isinstance(result, FitTable):
        numbers = result.numbers.set_axis([" ".join(key) for key in result.numbers.columns], axis=1)
        is_numeric = [False] + [True] * result.table.shape[1]
        tables = _flatten_index(numbers), _flatten_index(result.table)
        return Document(result.title, result.notes, *tables, 1, is_numeric, result.section_starts)
    notes: Sequence[str]
    if isinstance(result, pd.DataFrame):
        title, notes = "Predictions", []
    elif isinstance(result, FitSummary):  # its display would also run the critique
        title, notes = result.title, result.notes
    else:
        title, _, notes = result.build_display()
    table = get_full_table(result)
    values = _flatten_index(table)
    is_numeric = [dtype.kind in "iuf" for dtype in values.dtypes]
    label_count = max(values.shape[1] - table.shape[1], 1)
    return Document(title, notes, values, format_table(values), label_count, is_numeric)


def _format_text(result: Displayable | pd.DataFrame, suffix: str) -> str:
    if not isinstance(result, FitTable):
        return _TEXT_FORMATTERS[suffix](get_full_table(result))
    if suffix == ".md":
        return format_markdown(result.table) + "".join(f"\n{_escape_markdown(note)}\n" for note in result.notes)
    return _TEXT_FORMATTERS[suffix](build_document(result).values)


_TEXT_FORMATTERS = {".csv": format_csv, ".md": format_markdown, ".json": format_json}
_DOCUMENT_FORMATTERS = {".tex": format_latex, ".docx": format_word, ".xlsx": format_excel}


def require_export_suffix(path: PathLike) -> str:
    if (suffix := Path(path).suffix.lower()) not in _TEXT_FORMATTERS | _DOCUMENT_FORMATTERS:
        raise DataError(f"{Path(path).name} must end in .csv, .md, .json, .tex, .docx or .xlsx.")
    return suffix


def write_table(result: Displayable | pd.DataFrame, path: PathLike, overwrite: bool) -> None:
    if not isinstance(overwrite, bool):
        raise DataError(f"overwrite must be True or False, not {overwrite!r}.")
    require_writable_path(path, None if overwrite else EXPORT)
    result = FitSummary(result) if isinstance(result, Fit) else result
    if (suffix := require_export_suffix(path)) in _DOCUMENT_FORMATTERS:
        write_file(path, _DOCUMENT_FORMATTERS[suffix](build_document(result)), None if overwrite else EXPORT)
        return
    text = _format_text(result, suffix)
    needs_bom = suffix == ".csv" and not text.isascii()  # Excel misdecodes UTF-8 without a BOM
    kind = FileKind(f"{EXPORT.name} with the same columns", partial(is_export, replacement=text), EXPORT.remedy)
    write_file(path, text.encode("utf-8-sig" if needs_bom else "utf-8"), None if overwrite else kind)
