"""Export a table as a Word document or an Excel workbook."""

import io
import zipfile
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mmlppl.errors import DataError
from mmlppl.presentation.documents import Block, Document, clean_text, split_columns

_MARKER = b"Exported by mmlppl"
"""The archive's comment. Word and Excel drop it on saving, so a file that was edited no longer counts as an export."""
_MAX_SHEET_SHAPE = (1_048_000, 16_384)
_TEXT_WIDTH_POINTS, _MAX_CHARACTER_WIDTH_POINTS = 468, 6


def is_office_export(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment == _MARKER
    except zipfile.BadZipFile:
        return False


def _save_with_marker(file: Any) -> bytes:
    file.save(buffer := io.BytesIO())
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.comment = _MARKER
    return buffer.getvalue()


def format_word(document: Document) -> bytes:
    import docx
    from docx.shared import Inches, Pt

    file = docx.Document()
    file.core_properties.author = file.core_properties.comments = ""
    file.sections[0].left_margin = file.sections[0].right_margin = Inches(1)
    style = file.styles["Normal"]
    style.font.name, style.font.size = "Times New Roman", Pt(9)
    style.paragraph_format.space_before = style.paragraph_format.space_after = Pt(2)
    for index, block in enumerate(split_columns(document)):
        heading = file.add_paragraph()
        heading.add_run("Continued" if index else clean_text(document.title)).bold = not index
        heading.paragraph_format.keep_with_next, heading.paragraph_format.space_before = True, Pt(10)
        _add_word_table(file, block, [0, 1, *(start + 1 for start in document.section_starts)])
    for note in document.notes:
        file.add_paragraph().add_run(clean_text(note).strip()).font.size = Pt(8)
    return _save_with_marker(file)


def _add_word_table(file: Any, block: Block, ruled_rows: list[int]) -> None:
    """``ruled_rows`` are the indices of the rows that have a rule above them."""
    from docx.enum.text import WD_ALIGN_PARAGRAPH
    from docx.oxml import OxmlElement
    from docx.oxml.ns import qn
    from docx.shared import Pt

    table = file.add_table(0, len(block.widths))
    table.autofit = False
    character_width = min(_TEXT_WIDTH_POINTS / sum(block.widths), _MAX_CHARACTER_WIDTH_POINTS)
    # A short word of wide letters exceeds the average width, so any spare points go to the columns.
    spare_width = min(
        (_TEXT_WIDTH_POINTS - character_width * sum(block.widths)) / len(block.widths), 2 * character_width
    )
    for column, width in zip(table.columns, block.widths, strict=True):
        column.width = Pt(width * character_width + spare_width)
    for index, texts in enumerate(block.rows):
        row, edges = table.add_row(), ["top"] * (index in ruled_rows) + ["bottom"] * (index == len(block.rows) - 1)
        if not index:  # repeats the header on each page
            row._tr.get_or_add_trPr().append(OxmlElement("w:tblHeader"))
        for cell, text, is_numeric in zip(row.cells, texts, block.is_numeric, strict=True):
            cell.text = text
            cell.paragraphs[0].alignment = WD_ALIGN_PARAGRAPH.RIGHT if is_numeric else WD_ALIGN_PARAGRAPH.LEFT
            borders = OxmlElement("w:tcBorders")
            borders.extend(OxmlElement(f"w:{edge}", {qn("w:val"): "single", qn("w:sz"): "6"}) for edge in edges)
            cell._tc.get_or_add_tcPr().append(borders)


def format_excel(document: Document) -> bytes:
    from openpyxl import Workbook
    from openpyxl.styles import Font
    from openpyxl.utils import get_column_letter

    table, workbook = document.values, Workbook()
    if np.greater(table.shape, _MAX_SHEET_SHAPE).any():
        raise DataError(f"A table of {len(table):,} by {table.shape[1]:,} is too large for Excel. Export it as .csv.")
    sheet = workbook.active
    body = [list(map(str, table.columns)), *table.itertuples(index=False, name=None)]
    rows = [[document.title], [], *body, [], *([note.strip()] for note in document.notes)]
    for row_number, values in enumerate(rows, 1):
        for column_number, value in enumerate(values, 1):
            cell = sheet.cell(row_number, column_number, _convert_excel_value(value))
            if isinstance(cell.value, str):  # openpyxl takes text that starts with = for a formula
                cell.data_type, cell.quotePrefix = "s", True
            if row_number <= 3:
                cell.font = Font(bold=True)
    for column_number, column in enumerate(zip(*body[:200], strict=True), 1):
        width = max(len(value) if isinstance(value, str) else 10 for value in column)
        sheet.column_dimensions[get_column_letter(column_number)].width = min(width, 50) + 2
    return _save_with_marker(workbook)


def _convert_excel_value(value: Any) -> bool | float | str | None:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if pd.isna(value) is True:
        return None
    return float(value) if isinstance(value, Real) and np.isfinite(float(value)) else clean_text(value)
