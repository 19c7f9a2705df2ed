"""Parse a formula into its responses and terms.

formulaic supplies the grammar. Column names and string literals are replaced by aliases first, so that they may hold
any character. The term algebra is implemented here, so that a formula that would silently lose a term raises.
"""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple, cast

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode

from mmlppl.errors import ModelError
from mmlppl.formulas.bases import MAX_COLUMNS
from mmlppl.formulas.expression import (
    SMOOTH_FUNCTIONS,
    Functions,
    format_node,
    get_column_name,
    get_function_name,
    iter_column_nodes,
    list_variable_arguments,
    validate_expression,
)
from mmlppl.formulas.smooths import get_smooth_kind
from mmlppl.tables.columns import quote_column_name
from mmlppl.tables.table import align_column_names

Term = tuple[str, ...]
"""The texts of a term's factors. The intercept has none."""
Terms = dict[frozenset[str], Term]

MAX_FORMULA_LENGTH = 200_000
_BRACKET_OR_BAR = re.compile(r"[()]|\|\|?")
_STRING_ALIAS = re.compile(r"<(\d+)>")
_GROUP_SYNTAX_HINT = "a group effect is added in brackets of its own, as in y ~ x + (1 | g)"
_TOKEN = re.compile(
    r"""`(?P<quoted>[^`]+)`|(?P<string>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
    r"|%in%|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
    r"|(?P<word>[^\W\d][\w.]*)(?P<applied>\s*(?:\(|=(?!=)))?|(?P<caret>\^)|(?P<tilde>~)"
)


class GroupTerm(NamedTuple):
    """``(effects | by)``, or with ``||`` and no correlations."""

    effects: Formula
    by: tuple[str, ...]
    correlated: bool


class Smooth(NamedTuple):
    """The nonlinear component of ``s(x, by=)``, by factor text. Its linear component is an ordinary term."""

    basis: str
    by: str | None


@dataclass(frozen=True)
class Formula:
    responses: tuple[ast.expr, ...]
    terms: tuple[Term, ...]
    factors: dict[str, ast.expr]
    mentioned: tuple[str, ...]
    """Every column that the text names, including those that it subtracts."""
    smooths: tuple[Smooth, ...] = ()
    groups: tuple[GroupTerm, ...] = ()
    offsets: tuple[ast.expr, ...] = ()

    @property
    def predictors(self) -> list[str]:
        group_columns = (name for group in self.groups for name in (*group.effects.predictors, *group.by))
        return list(dict.fromkeys([*list_column_names([*self.factors.values(), *self.offsets]), *group_columns]))

    @property
    def has_process(self) -> bool:
        return any(get_function_name(self.factors[smooth.basis]) == "gp" for smooth in self.smooths)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(list_column_names(self.responses) + self.predictors))


def find_term(formula: Formula, name: str, functions: Functions) -> Term | None:
    """Return the term of ``formula`` that ``name`` spells, whatever its spacing and the order of its factors."""
    parsed = parse_formula(f"~ 0 + {name}", functions, [])
    if len(parsed.terms) != 1 or parsed.smooths or parsed.groups:
        return None
    return next((term for term in formula.terms if term and set(term) == set(parsed.terms[0])), None)


def list_column_names(expressions: Sequence[ast.expr]) -> list[str]:
    return list(
        dict.fromkeys(get_column_name(node) for expression in expressions for node in iter_column_nodes(expression))
    )


def parse_formula(formula: str, functions: Functions, available: Sequence[str] | None = None) -> Formula:
    """Parse ``formula``. A dot expands to ``available``; if that is None, only the syntax is checked.

    A formula for the noise has nothing before its ~, and so no responses.
    """
    if not isinstance(formula, str):
        raise ModelError(f'formula must be text such as "y ~ x", not {formula!r}.')
    if len(formula) > MAX_FORMULA_LENGTH:
        raise ModelError(f"The formula is longer than {MAX_FORMULA_LENGTH:,} characters. Use y ~ . for many columns.")
    if functions:
        return _Parser(formula, functions, available).parse()
    return _parse_cached(formula, None if available is None else tuple(available))


@lru_cache(maxsize=32)
def _parse_cached(formula: str, available: tuple[str, ...] | None) -> Formula:
    """Cached, because every fit, fold and refit parses its formula several times."""
    return _Parser(formula, {}, None if available is None else list(available)).parse()


def _list_postorder(root: Any) -> list[tuple[Any, bool]]:
    """Return the nodes, operands first, each with whether an odd number of minus signs applies to it."""
    # A sum of a thousand columns is a tree too deep for recursion.
    nodes, pending = [], [(root, False)]
    while pending:
        node, is_negated = pending.pop()
        nodes.append((node, is_negated))
        if isinstance(node, ASTNode):
            operands = list(node.args)[: 1 if node.operator.symbol == "**" else None]
            for index, operand in enumerate(operands, 1):
                is_subtracted = node.operator.symbol == "-" and index == len(operands)
                pending.append((operand, is_negated != is_subtracted))
    return nodes[::-1]


class _Parser:
    def __init__(self, formula: str, functions: Functions, available: Sequence[str] | None) -> None:
        self.formula, self.functions, self.available = formula, functions, available
        self.aliases: dict[str, str] = {}
        self.strings: list[str] = []
        self.factors: dict[str, ast.expr] = {}
        self.dot_exclusions: list[str] = []
        self.unexpanded_dot = False
        self.groups: list[GroupTerm] = []
        self.explicit_factors: set[str] = set()
        """The factors that appear explicitly in the formula."""

    def parse(self) -> Formula:
        sides = _TOKEN.sub(self._substitute_alias, self.formula.replace("\0", "")).split("\0")
        if len(sides) != 2 or not sides[1].strip():
            raise self._make_error('it needs a response, one ~ and some terms, as in "y ~ x" or "y ~ 1"')
        self.available = self.available and align_column_names(self.available, list(self.aliases))
        responses = self._parse_responses(sides[0]) if sides[0].strip() else ()
        self.dot_exclusions = list_column_names(responses)
        parsed = replace(
            self._parse_right_side(self._extract_groups(sides[1])), responses=responses, groups=(*self.groups,)
        )
        for response in responses:
            if set(response_columns := list_column_names([response])) <= set(parsed.predictors):
                raise self._make_error(f"{response_columns[0]!r} is on both sides, and cannot predict itself")
        return parsed

    def _parse_responses(self, side: str) -> tuple[ast.expr, ...]:
        terms = self._parse_terms(side, allow_intercept=False)
        if not terms or any(len(term) != 1 or self._is_special(*term) for term in terms.values()):
            raise self._make_error("its left side must be a column or an expression such as log(y) or I(y / 2)")
        return tuple(self.factors[key] for (key,) in terms.values())

    def _parse_right_side(self, side: str) -> Formula:
        """Offsets and smooths are treated as terms in the algebra, and separated afterwards."""
        terms: Terms = {}
        offsets, smooths = [], []
        for key, term in self._parse_terms(side).items():
            if not any(map(self._is_special, term)):
                terms[key] = term
            elif len(term) > 1:
                raise self._make_error(
                    "s(), gp() and offset() cannot be in an interaction. For a smooth by level, write s(x, by=g)"
                )
            elif get_function_name(call := cast(ast.Call, self.factors[term[0]])) == "offset":
                offsets.append(call.args[0])
            else:
                smooth, linear_terms = self._parse_smooth(call)
                smooths.append(smooth)
                terms |= {key: term for key, term in linear_terms.items() if key not in terms}
        smooths.sort(key=lambda smooth: get_function_name(self.factors[smooth.basis]) == "gp")
        offset_columns = list_column_names(offsets)
        retained_terms = [term for term in terms.values() if not self._is_implicit_offset_column(term, offset_columns)]
        factor_keys = [*(key for term in retained_terms for key in term), *(smooth.basis for smooth in smooths)]
        factors = {key: self.factors[key] for key in factor_keys}
        sorted_terms = tuple(sorted(retained_terms, key=len))
        return Formula((), sorted_terms, factors, tuple(self.aliases), smooths=tuple(smooths), offsets=tuple(offsets))

    def _is_implicit_offset_column(self, term: Term, offset_columns: list[str]) -> bool:
        """A dot excludes the columns that an offset uses."""
        return any(key not in self.explicit_factors and key.strip("`") in offset_columns for key in term)

    def _is_special(self, key: str) -> bool:
        return (name := get_function_name(self.factors[key])) in (
            *SMOOTH_FUNCTIONS,
            "offset",
        ) and name not in self.functions

    def _parse_smooth(self, call: ast.Call) -> tuple[Smooth, Terms]:
        """Return the nonlinear component and its accompanying linear terms: x, or x * by."""
        keywords = [keyword for keyword in call.keywords if keyword.arg != "by"]
        ((basis,),) = self._register_factor(ast.Call(call.func, call.args, keywords)).values()
        linear_terms: Terms = {}
        for node in list_variable_arguments(call) if get_smooth_kind(call).has_linear_part else ():
            linear_terms |= self._register_factor(node)
        for keyword in set(call.keywords) - set(keywords):
            by = self._register_factor(keyword.value)
            return Smooth(basis, format_node(keyword.value)), linear_terms | by | self._cross_terms(linear_terms, by)
        return Smooth(basis, None), linear_terms

    def _extract_groups(self, side: str) -> str:
        """Remove each top-level ``(effects | by)`` from ``side``, and append it to ``groups``."""
        remainder, depth, start, bar, consumed_end = "", 0, 0, None, 0
        for token in _BRACKET_OR_BAR.finditer(side):
            if token[0] == "(":
                depth, start = depth + 1, start if depth else token.start()
            elif token[0].startswith("|"):
                if depth != 1 or bar:
                    raise self._make_error(_GROUP_SYNTAX_HINT)
                bar = token
            elif token[0] == ")" and not (depth := depth - 1) and bar:
                before, after = side[:start].rstrip(), side[token.end() :].lstrip()
                if before[-1:] not in ("", "+") or after[:1] not in ("", "+", "-"):
                    raise self._make_error(_GROUP_SYNTAX_HINT)
                self._add_groups(side[start + 1 : bar.start()], side[bar.end() : token.start()], bar[0] == "|")
                remainder, consumed_end, bar = (
                    remainder + side[consumed_end:start].rstrip().removesuffix("+"),
                    token.end(),
                    None,
                )
        return (remainder + side[consumed_end:]).strip().removeprefix("+").strip() or "1"

    def _add_groups(self, effects: str, by: str, correlated: bool) -> None:
        if not effects.strip() or not by.strip():
            raise self._make_error(_GROUP_SYNTAX_HINT)
        effects_formula = self._parse_right_side(effects)
        if not effects_formula.terms or effects_formula.smooths or effects_formula.offsets:
            raise self._make_error("before a | there must be ordinary terms, as in (1 | g) or (x | g)")
        for term in self._parse_terms(by, allow_intercept=False).values():
            nodes = [self.factors[key] for key in term]
            if not nodes or not all(isinstance(node, ast.Name) or get_function_name(node) == "C" for node in nodes):
                raise self._make_error("after a | there must be columns, as in (1 | g), (1 | g:h) or (1 | g/h)")
            self.groups.append(GroupTerm(effects_formula, tuple(list_column_names(nodes)), correlated))
            self.dot_exclusions += self.groups[-1].by

    def _make_error(self, reason: str) -> ModelError:
        excerpt = self.formula if len(self.formula) < 200 else self.formula[:200] + "..."
        return ModelError(f"The formula {excerpt!r} cannot be used: {reason}.")

    def _substitute_alias(self, match: re.Match[str]) -> str:
        if match["string"]:
            try:
                self.strings.append(ast.literal_eval(match["string"]))
            except SyntaxError:
                raise self._make_error(f"{match['string']} is not a valid Python string literal") from None
            return f'"<{len(self.strings) - 1}>"'
        name = match["quoted"] or match["word"]
        if name and not match["applied"] and match["word"] not in ("True", "False"):
            return self.aliases.setdefault(name.strip(), f"_{len(self.aliases)}") + " "
        return "**" if match["caret"] else "\0" if match["tilde"] else match[0]

    def _parse_tree(self, side: str) -> Any:
        try:
            return DefaultFormulaParser(include_intercept=False).get_ast(side)
        except FormulaicError, SyntaxError, RecursionError, MemoryError, IndexError:
            raise self._make_error(
                "check its brackets and operators, put arithmetic inside I(...), "
                "and put back-quotes round names that hold spaces or symbols"
            ) from None

    def _parse_terms(self, side: str, allow_intercept: bool = True) -> Terms:
        """As in R, 0 and 1 take no part in the term algebra: the last one, at any depth, sets the intercept."""
        values: list[Terms] = []
        has_intercept = allow_intercept
        for node, is_negated in _list_postorder(self._parse_tree(side)):
            if not isinstance(node, ASTNode) and str(node) == "1":  # formulaic rewrites 0 as -1
                if not allow_intercept:
                    raise self._make_error("0 and 1 belong after the ~ and before any |. For arithmetic write I(y - 1)")
                has_intercept = not is_negated
                values.append({})
            elif not isinstance(node, ASTNode):
                values.append(self._parse_leaf(node))
            elif node.operator.symbol == "**":
                values.append(self._expand_power(values.pop(), str(list(node.args)[1])))
            else:
                operands = [values.pop() for _ in node.args][::-1]
                values.append(self._apply_operator(node.operator.symbol, *operands))
        return {frozenset(): ()} | values[0] if has_intercept else values[0]

    def _parse_leaf(self, token: object) -> Terms:
        try:
            node = ast.parse(str(token), mode="eval").body
        except SyntaxError:
            raise self._make_error("put back-quotes round names that hold spaces or symbols") from None
        is_offset = (
            isinstance(node, ast.Call) and get_function_name(node) == "offset" and len(node.args + node.keywords) == 1
        )
        validate_expression(node, {"offset": id, **self.functions} if is_offset else self.functions)
        for child in ast.walk(node):
            if isinstance(child, ast.Constant) and isinstance(child.value, str):
                child.value = _STRING_ALIAS.sub(lambda alias: self.strings[int(alias[1])], child.value)
        names = list(iter_column_nodes(node))
        if not names:
            raise self._make_error(f"{format_node(node)} is not a term. Put arithmetic inside I(...), as in I(x / 2)")
        column_names = list(self.aliases)
        for name in names:
            if not re.fullmatch(r"_\d+", name.id):
                raise self._make_error("put back-quotes round names that hold spaces or symbols")
            name.id = quote_column_name(column_names[int(name.id[1:])])
        self.explicit_factors.add(format_node(node))
        return self._register_factor(node)

    def _register_factor(self, node: ast.expr) -> Terms:
        self.factors.setdefault(key := format_node(node), node)
        return {frozenset([key]): (key,)}

    def _apply_operator(self, symbol: str, *operands: Terms) -> Terms:
        match symbol, operands:
            case ".", ():
                self.unexpanded_dot = self.available is None
                dot_columns = (name for name in self.available or () if name not in self.dot_exclusions)
                return {
                    k: v
                    for name in dot_columns
                    for k, v in self._register_factor(ast.Name(quote_column_name(name))).items()
                }
            case "+", (operand,):
                return operand
            case "-", (operand,) if not operand:
                return {}
            case "+", (left, right):
                left.update((key, term) for key, term in right.items() if key not in left)
                return self._require_term_limit(left)
            case "-", (left, right):
                absent = [":".join(term) for key, term in right.items() if key not in left]
                checkable = self.available is None or set(self.aliases) <= set(self.available)
                if absent and len(absent) == len(right) and checkable and not self.unexpanded_dot:
                    raise self._make_error(
                        f"it subtracts {absent[0]}, which is not a term. For a difference write I(a - b)"
                    )
                return {key: term for key, term in left.items() if key not in right}
            case ((":" | "*" | "/"), (left, right)) if not (left and right) and not self.unexpanded_dot:
                raise self._make_error(f"the operator {symbol} needs a term on both sides. For arithmetic write I(...)")
            case ((":" | "*"), (left, right)):
                if len(left) == 1 and left.keys() == right.keys():
                    raise self._make_power_error(left, "2")
                crossed = self._cross_terms(left, right)
                return crossed if symbol == ":" else left | right | crossed
            case "/", (left, right):
                outer = tuple(dict.fromkeys(key for term in left.values() for key in term))
                return left | self._cross_terms({frozenset(outer): outer}, right)
        raise self._make_error(f"the operator {symbol} is not supported there")

    def _expand_power(self, base: Terms, exponent: str) -> Terms:
        if (len(base) == 1 and not self.unexpanded_dot) or not exponent.isdigit() or not int(exponent):
            raise self._make_power_error(base, exponent if exponent[:1].isdigit() else "2")
        expanded = base
        for _ in range(min(int(exponent), len(base)) - 1):
            expanded = expanded | self._cross_terms(expanded, base)
        return expanded

    def _make_power_error(self, base: Terms, exponent: str) -> ModelError:
        name = ":".join(next(iter(base.values()), ("x",)))
        return self._make_error(
            f"here ** ^ * and : cross terms and do not multiply. For a power write I({name}**{exponent})"
        )

    def _cross_terms(self, left: Terms, right: Terms) -> Terms:
        crossed: Terms = {}
        for (left_key, first), (right_key, second) in product(left.items(), right.items()):
            crossed.setdefault(left_key | right_key, tuple(dict.fromkeys(first + second)))
            self._require_term_limit(crossed)
        return crossed

    def _require_term_limit(self, terms: Terms) -> Terms:
        if len(terms) > MAX_COLUMNS:
            raise self._make_error(f"it expands to more than {MAX_COLUMNS:,} terms")
        return terms
