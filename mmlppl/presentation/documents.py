"""A table with its title and notes, laid out for a page."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd

_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_MAX_BLOCK_WIDTH = 110
"""In characters, on a portrait page."""
MAX_COLUMN_WIDTH = 36
_COLUMN_PADDING = 2


class Document(NamedTuple):
    title: str
    notes: Sequence[str]
    values: pd.DataFrame
    """Unrounded, with any index as leading columns."""
    text: pd.DataFrame
    """The same rows, formatted."""
    label_count: int
    """The number of leading columns that identify a row."""
    is_numeric: Sequence[bool]
    """For each column of ``text``."""
    section_starts: Sequence[int] = ()


class Block(NamedTuple):
    """Columns that fit on a page together."""

    rows: list[list[str]]
    """The header comes first."""
    widths: list[int]
    is_numeric: list[bool]


def clean_text(value: object) -> str:
    """Replace control characters, which neither XML nor TeX accepts, by spaces."""
    return _CONTROL_CHARACTERS.sub(" ", str(value))


def split_columns(document: Document) -> Iterator[Block]:
    """Yield blocks of columns, each of which starts with the row labels."""
    columns = [
        [clean_text(name), *(_format_cell(cell, is_numeric) for cell in cells)]
        for (name, cells), is_numeric in zip(document.text.items(), document.is_numeric, strict=True)
    ]
    widths = [min(max(map(len, column)), MAX_COLUMN_WIDTH) + _COLUMN_PADDING for column in columns]
    labels = list(range(document.label_count))
    blocks = [labels.copy()]
    for index in range(len(labels), len(columns)):
        if blocks[-1] != labels and sum(widths[other] for other in [*blocks[-1], index]) > _MAX_BLOCK_WIDTH:
            blocks.append(labels.copy())
        blocks[-1].append(index)
    for indices in blocks:
        rows = [list(row) for row in zip(*(columns[index] for index in indices), strict=True)]
        yield Block(rows, [widths[index] for index in indices], [document.is_numeric[index] for index in indices])


def _format_cell(cell: object, is_numeric: bool) -> str:
    return re.sub(r"-(?=\d|inf)", "−", clean_text(cell)) if is_numeric else clean_text(cell)
