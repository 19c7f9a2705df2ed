"""Text and HTML rendering of results, for terminals and Jupyter."""

import sys
import textwrap
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mmlppl.files import PathLike
from mmlppl.progress import shows_progress, unwrap_stream

VERBATIM_PREFIX = "    "
"""The prefix of a note that is code. Such a note is not wrapped, so that it can be copied."""
_LINE_WIDTH = 110
_MAX_ROW_COUNT = 60
_ASCII_REPLACEMENTS = {
    "±": "+/-",
    "−": "-",
    "×": "x",
    "·": "*",
    "‖": "||",
    "≥": ">=",
    "≤": "<=",
    "²": "^2",
    "ᵀ": "'",
    "Σ": "sum",
}


class DisplayContent(NamedTuple):
    title: str
    table: pd.DataFrame | None = None
    notes: Sequence[str] = ()


class Displayable(ABC):
    @abstractmethod
    def build_display(self) -> DisplayContent:
        """Return the title, table and notes to display."""

    @shows_progress("Exporting")
    def export(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the result's full table. LaTeX, Word and Excel files also have its title and notes.

        Parameters
        ----------
        path : path
            It ends in ``.md``, ``.csv``, ``.json``, ``.tex``, ``.docx`` or ``.xlsx``.
        overwrite : bool
            Whether to replace a file that is not an earlier export.

        Examples
        --------
        >>> mp.fit(mp.Proportion("hit"), {"hit": [1, 1, 0]}).export("coin.csv")
        """
        from mmlppl.presentation.export import write_table

        write_table(self, path, overwrite)

    @shows_progress("Summarising")
    def __repr__(self) -> str:
        title, table, notes = self.build_display()
        parts = [title]
        if table is not None:
            # Transliterate the labels first, so that the columns stay aligned.
            text_table = format_table(table).rename(index=_make_label_printable, columns=_make_label_printable)
            parts.append(text_table.to_string(max_rows=_MAX_ROW_COUNT, line_width=_LINE_WIDTH + 30))
        if notes:
            parts.append("\n".join(map(_wrap_note, notes)))
        return make_printable("\n\n".join(parts))

    @shows_progress("Summarising")
    def _repr_html_(self) -> str:
        title, table, notes = self.build_display()
        body = "" if table is None else format_table(table).to_html(max_rows=_MAX_ROW_COUNT, border=0)
        heading = f"<p><b>{escape(title).replace(chr(10), '<br>')}</b></p>"
        notes_html = "".join(map(_render_note_html, notes))
        # The classes stop Jupyter from reading a column named $a_b$ as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{heading}{body}{notes_html}</div>'


def _wrap_note(note: str) -> str:
    return note if note.startswith(VERBATIM_PREFIX) else textwrap.fill(note, _LINE_WIDTH, subsequent_indent="  ")


def _render_note_html(note: str) -> str:
    return (
        f"<p><code>{escape(note.strip())}</code></p>" if note.startswith(VERBATIM_PREFIX) else f"<p>{escape(note)}</p>"
    )


class Plottable(Displayable):
    """``export``, ``plot_result`` and ``report`` are a result's only dependencies on the presentation layer."""

    @shows_progress("Plotting")
    def plot(self, kind: str | None = None, ax: Any = None, *, prob: float | None = None) -> Any:
        """A matplotlib figure of the result's main panels.

        Parameters
        ----------
        kind : str, optional
            The name of one panel.
        ax : Axes, optional
            Where to draw one panel.
        prob : float, optional
            The intervals' probability. By default it is the result's own, or else 0.89.

        Returns
        -------
        Figure

        Examples
        --------
        >>> len(mp.fit(mp.Proportion("hit"), {"hit": [1, 1, 0]}).plot("posterior").axes)
        1
        """
        from mmlppl.presentation.plots import plot_result

        return plot_result(self, kind, ax, prob)


class Reportable(Plottable):
    @shows_progress("Writing the report")
    def report(self, path: PathLike, *, prob: float = 0.89) -> None:
        """Write one self-contained HTML file.

        Parameters
        ----------
        path : path
            A new file, or a report to replace.
        prob : float
            The intervals' probability.

        Examples
        --------
        >>> mp.fit(mp.Proportion("hit"), {"hit": [1, 1, 0]}).report("coin.html")
        """
        from mmlppl.presentation.report import write_report

        write_report(self, path, prob)


def make_printable(text: str) -> str:
    """Transliterate the characters of ``text`` that stdout cannot encode: λ becomes lambda."""
    encoding = getattr(unwrap_stream(sys.stdout), "encoding", None) or "utf-8"
    unencodable = [character for character in set(text) if not character.encode(encoding, "ignore")]
    return text.translate({ord(character): _transliterate_character(character) for character in unencodable})


def _make_label_printable(label: object) -> object:
    return make_printable(label) if isinstance(label, str) else label


def _transliterate_character(character: str) -> str:
    if character in _ASCII_REPLACEMENTS:
        return _ASCII_REPLACEMENTS[character]
    match unicodedata.name(character, "").replace("LAMDA", "LAMBDA").split():
        case ["GREEK", letter_case, "LETTER", letter]:
            return letter.lower() if letter_case == "SMALL" else letter.title()
    return character.encode("ascii", "backslashreplace").decode()


def format_table(table: pd.DataFrame) -> pd.DataFrame:
    """Format the float columns of ``table`` as strings, with NaN as a dash."""
    text_table = table.astype(object)
    for index, (name, column) in enumerate(table.items()):
        if column.dtype.kind == "f":
            text_table.isetitem(index, [format_number(value, _get_decimal_count(str(name))) for value in column])
    return text_table


def format_number(value: float, decimals: int | None = None) -> str:
    if np.isnan(value):
        return "-"
    if decimals is not None and abs(value) < 1e9:
        return f"{value:z.{decimals}f}"
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:z.4g}"


def _get_decimal_count(column: str) -> int | None:
    if column.startswith("ess"):
        return 0
    if column in (
        "r_hat",
        "probability",
        "probability_best",
        "stacking_weight",
        "inclusion",
        "log_evidence_se",
        "log_bayes_factor_se",
        "p_positive",
    ):
        return 3
    return (
        2 if column.startswith(("elpd", "log_", "max_log", "p_", "aic", "bic", "z")) and column != "p_value" else None
    )
