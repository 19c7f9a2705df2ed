"""Parse a hypothesis into a quantity and a range. The text is interpreted node by node, and never executed."""

import ast
import re
from collections.abc import Callable, Collection, Mapping
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mmlppl.arrays import Array
from mmlppl.errors import ModelError, format_list, format_suggestion

_MAX_LENGTH = 2000
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"abs": np.abs, "exp": np.exp, "log": np.log, "sqrt": np.sqrt}
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_UNKNOWN_NAME = r"[^\W\d][\w.]*(?:\[(?:[^\[\]]|\[[^\[\]]*\])*\]?)?"
_SYNTAX_HINT = 'write a comparison such as "a > 2 * b", "a == 0", "abs(a) < 0.1" or "0 < a < 1"'


class Expression(NamedTuple):
    """``function`` applied to ``operands``, or else a leaf, whose ``value`` is a name or a number."""

    function: Callable[..., Any] | None = None
    operands: tuple[Expression, ...] = ()
    value: str | float = 0.0

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        if self.function is None:
            return values[self.value] if isinstance(self.value, str) else self.value
        with np.errstate(all="ignore"):
            return self.function(*(operand.evaluate(values) for operand in self.operands))

    @property
    def degree(self) -> int:
        """0 for a constant, 1 for a linear function of the names, and more for any other."""
        degrees = [operand.degree for operand in self.operands]
        if self.function is None:
            return int(isinstance(self.value, str))
        if self.function in (np.add, np.subtract, np.negative, np.positive):
            return max(degrees)
        if self.function is np.multiply or (self.function is np.divide and not degrees[1]):
            return sum(degrees)
        return 2 * max(degrees)


class Hypothesis(NamedTuple):
    """``quantity`` is between ``lower`` and ``upper`` or, with ``is_complement``, outside them."""

    text: str
    names: list[str]
    quantity: Expression
    lower: float
    upper: float
    is_complement: bool = False

    @property
    def is_point(self) -> bool:
        return self.lower == self.upper

    def compute_linear_form(self) -> tuple[Array, float] | None:
        """Return the multiplier of each of ``names`` and the constant, or None if ``quantity`` is not linear."""
        if self.quantity.degree > 1:
            return None
        # An imaginary step keeps the multipliers apart from the constant, whatever their magnitudes.
        values = self.quantity.evaluate(dict(zip(self.names, 1j * np.eye(len(self.names)), strict=True)))
        return values.imag, float(values.real[0])


def parse_hypothesis(text: str, labels: Collection[str]) -> Hypothesis:
    """``labels`` are the names that ``text`` may use. They may contain any character."""
    if not isinstance(text, str) or len(text) > _MAX_LENGTH:
        raise ModelError(f"hypothesis must be text of at most {_MAX_LENGTH:,} characters: {_SYNTAX_HINT}.")
    try:
        source, names = _replace_labels(text, labels)
        hypothesis = Hypothesis(text, names, *_convert_comparison(ast.parse(source.strip(), mode="eval").body, names))
        if not hypothesis.quantity.degree:
            raise ModelError(f"it must name a quantity. {format_suggestion('', labels)}".removesuffix("."))
    except SyntaxError, RecursionError, MemoryError, OverflowError:
        raise ModelError(f"The hypothesis {text!r} cannot be parsed: {_SYNTAX_HINT}.") from None
    except ModelError as error:
        raise ModelError(f"The hypothesis {text!r} cannot be used: {error}{'.' * (str(error)[-1] != '?')}") from None
    return hypothesis


def _replace_labels(text: str, labels: Collection[str]) -> tuple[str, list[str]]:
    """Return ``text`` with each label replaced by an identifier that holds its index, and those labels."""
    candidates = sorted((label for label in labels if label in text), key=len, reverse=True)
    known = "|".join(map(re.escape, candidates)) or "(?!)"
    pattern = rf"(?P<label>{known})(?![\w\[(])|{_NUMBER}|\w+(?=\s*\()|(?P<unknown>{_UNKNOWN_NAME})"
    indices: dict[str, int] = {}

    def replace_token(match: re.Match[str]) -> str:
        if name := match["unknown"]:
            if name in ("and", "or"):
                raise ModelError('pass a list of hypotheses, or chain them as in "a < b < c"')
            spelled = f"coef[{name}]" if f"coef[{name}]" in labels else name
            raise ModelError(f"there is no {name!r}. {format_suggestion(spelled, labels)}".removesuffix("."))
        return f"_{indices.setdefault(match['label'], len(indices))} " if match["label"] else match[0]

    return re.sub(pattern, replace_token, text).replace("^", "**"), list(indices)


def _convert_node(node: ast.expr, names: list[str]) -> Expression:
    match node:
        case ast.Constant(int() | float() as number):
            return Expression(value=float(number))
        case ast.Name(alias) if re.fullmatch(r"_\d+", alias):
            return Expression(value=names[int(alias[1:])])
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            function, operands = _OPERATORS[type(operator)], [left, right]
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            function, operands = _OPERATORS[type(sign)], [operand]
        case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
            function, operands = _FUNCTIONS[name], [argument]
        case _:
            raise ModelError(f"it may hold names, numbers, + - * / ** and the functions {format_list(_FUNCTIONS)}")
    expression = Expression(function, tuple(_convert_node(operand, names) for operand in operands))
    if not expression.degree and not np.isfinite(expression.evaluate({})):
        raise ModelError(f"{ast.unparse(node)} is not a finite number")
    return expression


def _convert_comparison(node: ast.expr, names: list[str]) -> tuple[Expression, float, float, bool]:
    """Return the fields of ``Hypothesis`` from ``quantity`` on."""
    if not isinstance(node, ast.Compare):
        raise ModelError(_SYNTAX_HINT)
    sides = [_convert_node(side, names) for side in (node.left, *node.comparators)]
    operators = {type(operator) for operator in node.ops}
    if operators == {ast.Eq} and len(sides) == 2:
        return Expression(np.subtract, tuple(sides)), 0.0, 0.0, False
    if operators <= {ast.Gt, ast.GtE}:
        sides.reverse()
    elif not operators <= {ast.Lt, ast.LtE}:
        raise ModelError(_SYNTAX_HINT)

    match sides:
        case [Expression(np.abs, (quantity,)), bound] if not bound.degree:
            return quantity, *_require_range(-bound.evaluate({}), bound.evaluate({})), False
        case [bound, Expression(np.abs, (quantity,))] if not bound.degree:
            return quantity, *_require_range(-bound.evaluate({}), bound.evaluate({})), True
        case [lower, quantity, upper] if not (lower.degree or upper.degree):
            return quantity, *_require_range(lower.evaluate({}), upper.evaluate({})), False
    differences = [Expression(np.subtract, (larger, smaller)) for smaller, larger in pairwise(sides)]
    return reduce(lambda *pair: Expression(np.minimum, pair), differences), 0.0, np.inf, False


def _require_range(lower: float, upper: float) -> tuple[float, float]:
    if not lower < upper:
        raise ModelError(f"the range from {lower:zg} to {upper:zg} is empty. For a single value, use ==")
    return lower, upper
