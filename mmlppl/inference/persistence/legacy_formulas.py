"""Formulas in formats 1 and 2, rewritten so that today's parser gives them the columns that they were fitted with.

In those formats a nested 0 had no effect on the intercept, and a nested 1 was the identity of the term algebra.
"""

import re

from mmlppl.formulas.expression import Functions
from mmlppl.formulas.formula import parse_formula

_LITERAL = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'""")
_CALL = re.compile(r"\w\s*\(")
_EXPONENT = re.compile(r"(?<=[*]{2})\s*\d+|(?<=\^)\s*\d+")
_PARENTHESES = re.compile(r"\([^()]*\)")
_REMOVED_INTERCEPT = re.compile(r"(?<![\w.])0\s*\+|\+\s*0(?![\w.])|(?<=\()\s*-\s*1\s*\+|-\s*1(?![\w.])")
_ONE = re.compile(r"(?<![\w.])1(?![\w.])")
_PLACEHOLDER = "_intercept_"


def migrate_formula(formula: str, functions: Functions) -> str:
    if "~" not in (masked := _mask(formula, _LITERAL)):
        return formula
    start = masked.index("~") + 1
    return formula[:start] + _migrate_sum(formula[start:], functions)


def _mask(text: str, pattern: re.Pattern[str]) -> str:
    """Replace matches by as many underscores, innermost first, so that offsets stay valid."""
    while (masked := pattern.sub(lambda match: "_" * len(match[0]), text)) != text:
        text = masked
    return text


def _mask_calls(text: str) -> str:
    """Hide literals, exponents, and the arguments of function calls."""
    text = _mask(_mask(text, _LITERAL), _EXPONENT)
    while call := _CALL.search(text):
        length = _mask(text[call.end() :], _PARENTHESES).index(")") + 1
        text = text[: call.end() - 1] + "_" * (length + 1) + text[call.end() + length :]
    return text


def _migrate_sum(side: str, functions: Functions) -> str:
    summands = re.finditer(r"[^+-]+", _mask(_mask(side, _LITERAL), _PARENTHESES))
    for summand in reversed(list(summands)):
        side = (
            side[: summand.start()] + _migrate_summand(side[slice(*summand.span())], functions) + side[summand.end() :]
        )
    return side


def _migrate_summand(text: str, functions: Functions) -> str:
    masked = _mask_calls(text)
    if "|" in masked:
        start, stop = masked.index("(") + 1, masked.index("|")
        return text[:start] + _migrate_sum(text[start:stop], functions) + text[stop:]
    text = _replace(text, _REMOVED_INTERCEPT, "")
    if not (_ONE.search(masked := _mask_calls(text)) and re.search(r"[:*/]|%in%", masked)):
        return text
    terms = parse_formula(f"~ 0 + {_replace(text, _ONE, _PLACEHOLDER)}", functions).terms
    products = (":".join(factor for factor in term if factor != _PLACEHOLDER) or "1" for term in terms)
    return f" ({' + '.join(dict.fromkeys(products))}) "


def _replace(text: str, pattern: re.Pattern[str], replacement: str) -> str:
    for match in reversed(list(pattern.finditer(_mask_calls(text)))):
        text = text[: match.start()] + replacement + text[match.end() :]
    return text
