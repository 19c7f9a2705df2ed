"""Change a regression's formula as R's ``update`` does, where a dot stands for the same side of the old formula."""

import os
import re
from dataclasses import replace

from mmlppl.errors import ModelError
from mmlppl.families.regression import Regression
from mmlppl.formulas.expression import Functions, format_node
from mmlppl.formulas.formula import Formula, GroupTerm, find_term, parse_formula
from mmlppl.tables.columns import quote_column_name

_QUOTED = r"""`[^`]*`|"[^"]*"|'[^']*'"""
_DOT = re.compile(rf"{_QUOTED}|(?P<dot>(?<![\w.])\.(?![\w.]))")
_PATH = re.compile(r"^~\w*[/\\]|\.(csv|tsv|txt|parquet|xlsx?|gz|zip)$", re.IGNORECASE)


def is_formula(value: object) -> bool:
    """Whether ``value`` is a formula rather than a table or a path, which may also contain a tilde."""
    return isinstance(value, str) and "~" in value and not (_PATH.search(value) or os.path.exists(value))


def replace_formula(model: Regression, formula: str) -> Regression:
    """Return ``model`` with ``formula``, and without the priors of terms that ``formula`` lacks."""
    functions = model.functions or {}
    parsed = parse_formula(formula, functions)
    term_priors = {
        name: prior for name, prior in (model.term_priors or {}).items() if find_term(parsed, name, functions)
    }
    group_sd = model.group_sd if parsed.groups else None
    return replace(model, formula=formula, term_priors=term_priors, group_sd=group_sd, learnt=None, outputs=None)


def update_formula(old: Formula, change: str, functions: Functions) -> str:
    """Return the text of the formula that ``change`` makes of ``old``."""
    left, _, right = change.partition("~")
    response = _replace_dots(left.strip() or ".", " + ".join(map(format_node, old.responses)))
    summands: list[str] = []
    groups: list[str] = []
    for sign, summand in _split_summands(right):
        if "|" in re.sub(_QUOTED, "", summand):
            changed = [_format_group(group, functions) for group in parse_formula(f"~ {summand}", functions, []).groups]
            if sign == "-" and not set(changed) <= set(groups):
                raise ModelError(f"The formula has no {summand} to remove. It has {' + '.join(groups) or 'no groups'}.")
            groups = [group for group in groups if group not in changed] + changed * (sign == "+")
            continue
        if any(match["dot"] for match in _DOT.finditer(summand)):
            groups += [_format_group(group, functions) for group in old.groups]
        # A dot that stands alone is not bracketed, so that a 0 in it still removes the intercept.
        terms = _format_terms(old, functions) or "1"
        summands.append(f"{sign} {terms if summand == '.' else _replace_dots(summand, f'({terms})')}")
        if sign == "-" and (before := _simplify(summands[:-1], functions)) == _simplify(summands, functions):
            raise ModelError(f"The formula has no term {summand} to remove. Its terms are {before or 1}.")
    parts = filter(None, [_simplify(summands, functions), *dict.fromkeys(groups)])
    return f"{response} ~ {' + '.join(parts) or 1}"


def _simplify(summands: list[str], functions: Functions) -> str:
    side = " ".join(summands).removeprefix("+") or "1"
    return _format_terms(parse_formula(f"~ {side}", functions, []), functions)


def _replace_dots(text: str, replacement: str) -> str:
    return _DOT.sub(lambda match: replacement if match["dot"] else match[0], text)


def _split_summands(side: str) -> list[tuple[str, str]]:
    """Return the sign and text of each summand outside brackets."""
    summands, depth, sign, start = [], 0, "+", 0
    for token in re.finditer(rf"{_QUOTED}|[-+()]", side):
        depth += (token[0] == "(") - (token[0] == ")")
        if token[0] in ("+", "-") and not depth:
            summands.append((sign, side[start : token.start()].strip()))
            sign, start = token[0], token.end()
    if not (last := side[start:].strip()):
        raise ModelError(f'The formula\'s right side, {side.strip()!r}, is incomplete. Write it as in ". ~ . - x".')
    return [(sign, summand) for sign, summand in [*summands, (sign, last)] if summand]


def _format_terms(formula: Formula, functions: Functions) -> str:
    """Return the terms outside group brackets. It is empty for the intercept alone."""
    smooths = [basis if by is None else f"{basis[:-1]}, by={by})" for basis, by in formula.smooths]
    implied = {frozenset(term) for smooth in smooths for term in parse_formula(f"~ {smooth}", functions, []).terms}
    terms = [":".join(term) for term in formula.terms if term and frozenset(term) not in implied]
    offsets = [f"offset({format_node(offset)})" for offset in formula.offsets]
    return " + ".join(["0"] * (() not in formula.terms) + terms + smooths + offsets)


def _format_group(group: GroupTerm, functions: Functions) -> str:
    effects, by = _format_terms(group.effects, functions) or "1", ":".join(map(quote_column_name, group.by))
    return f"({effects} {'|' if group.correlated else '||'} {by})"
