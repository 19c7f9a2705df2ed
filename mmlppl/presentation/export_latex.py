"""Export a table as LaTeX that needs only booktabs, and compiles under pdflatex by itself or through ``\\input``."""

import hashlib
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from mmlppl.presentation.documents import MAX_COLUMN_WIDTH, Block, Document, clean_text, split_columns

_MAX_ROW_COUNT = 40
_MARKER = "% Exported by mmlppl. It needs \\usepackage{booktabs}. Checksum: "
# After \begin{document}, \documentclass has the meaning of \@notprerr.
_OPENING = r"""\expandafter\ifx\csname @notprerr\endcsname\documentclass \def\mmlpplend{}\else
\documentclass{article}\usepackage{booktabs}\pagestyle{empty}
\addtolength{\textwidth}{4cm}\addtolength{\oddsidemargin}{-2cm}\def\mmlpplend{\end{document}}\begin{document}\fi"""
_MATH_SYMBOLS = (
    {"\\": r"\backslash", "<": "<", ">": ">", "|": "|", "~": r"\sim", "{": r"\{", "}": r"\}", "−": "-", "±": r"\pm"}
    | {"×": r"\times", "·": r"\cdot", "≤": r"\leq", "≥": r"\geq", "≈": r"\approx", "≠": r"\neq", "∞": r"\infty"}
    | {"→": r"\rightarrow", "‖": r"\|", "²": "{}^2", "³": "{}^3", "°": r"{}^\circ", "ς": r"\varsigma"}
)
_LETTER_COMMANDS = {"ß": "ss", "æ": "ae", "Æ": "AE", "ø": "o", "Ø": "O", "ł": "l", "Ł": "L", "œ": "oe", "Œ": "OE"}
_REPLACEMENTS = (
    {character: f"${command}$" for character, command in _MATH_SYMBOLS.items()}
    | {character: f"\\{character}" for character in "&%#_"}
    # Braces stop ligatures, and stop a row's first character from being read as an argument of \\.
    | {character: f"{{{character}}}" for character in "[]*-'"}
    | {"$": r"{\char36}", "^": r"\^{}", "`": r"\`{}", '"': r"\texttt{\char34}", "\xa0": "~", "…": r"\dots{}"}
    | {"–": "--", "—": "---", "‘": "`", "’": "'", "“": "``", "”": "''", "£": r"\pounds{}", "€": r"\texteuro{}"}
    | {letter: f"\\{name}{{}}" for letter, name in _LETTER_COMMANDS.items()}
)
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)
_LATIN_SHAPED_GREEK = dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True))


def escape_latex(text: str) -> str:
    return "".join(map(_escape_character, unicodedata.normalize("NFC", clean_text(text))))


def _escape_character(character: str) -> str:
    """A character that pdflatex's default fonts lack is written as its code point."""
    if character in _REPLACEMENTS or character.isascii():
        return _REPLACEMENTS.get(character, character)
    base, *marks = list(unicodedata.normalize("NFKD", character))
    match unicodedata.name(base, "").replace("LAMDA", "LAMBDA").split():
        case ["GREEK", letter_case, "LETTER", letter] if "Α" <= base <= "ω":
            command = letter.lower() if letter_case == "SMALL" else letter.title()
            return _LATIN_SHAPED_GREEK.get(base, f"$\\{command}$")
    if base.isascii() and base.isalnum() and all(mark in _ACCENTS for mark in marks):
        return "".join(f"\\{_ACCENTS[mark]}{{" for mark in reversed(marks)) + base + "}" * len(marks)
    return f"{{[U+{ord(character):04X}]}}"


def format_latex(document: Document) -> bytes:
    tabulars = [
        "\n".join(_iter_tabular_lines(block, start, document))
        for block in split_columns(document)
        for start in range(0, max(len(document.text), 1), _MAX_ROW_COUNT)
    ]
    lines = [_OPENING]
    for index, tabular in enumerate(tabulars):
        lines += [r"\clearpage"] * (index % 10 == 9)  # LaTeX holds a limited number of floats
        caption = r"\textit{Continued}\par" if index else rf"\caption{{{escape_latex(document.title)}}}"
        lines += [
            r"\begin{table}[!htbp]",
            r"\centering\small\setlength{\tabcolsep}{4pt}",
            caption,
            r"\smallskip",
            tabular,
        ]
        if index == len(tabulars) - 1 and document.notes:
            lines += [r"\par\smallskip\footnotesize\raggedright"]
            lines += [rf"{escape_latex(note.strip())}\par" for note in document.notes]
        lines.append(r"\end{table}")
    body = "\n".join([*lines, r"\mmlpplend", ""]).encode("ascii")
    return _build_first_line(body) + b"\n" + body


def _iter_tabular_lines(block: Block, start: int, document: Document) -> Iterator[str]:
    header, *rows = block.rows
    alignments = [
        "p{5.5cm}" if max(map(len, column)) > MAX_COLUMN_WIDTH else "r" if is_numeric else "l"
        for column, is_numeric in zip(zip(*block.rows, strict=True), block.is_numeric, strict=True)
    ]
    yield from (rf"\begin{{tabular}}{{{''.join(alignments)}}}", r"\toprule", _format_row(header), r"\midrule")
    for index, row in enumerate(rows[start : start + _MAX_ROW_COUNT], start):
        if index in document.section_starts and index > start:
            yield r"\midrule"
        yield _format_row(row)
    yield from (r"\bottomrule", r"\end{tabular}")


def _format_row(cells: list[str]) -> str:
    return " & ".join(map(escape_latex, cells)) + r" \\"


def _build_first_line(body: bytes) -> bytes:
    return (_MARKER + hashlib.sha256(body).hexdigest()[:16]).encode()


def is_latex_export(path: Path) -> bool:
    """Whether ``path`` is an export that has not been edited since."""
    first_line, _, body = path.read_bytes().replace(b"\r\n", b"\n").partition(b"\n")
    return first_line == _build_first_line(body)
