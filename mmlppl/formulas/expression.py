"""Evaluate the expressions in a formula by walking their syntax trees. No text is ever run as Python.

In these trees a ``Name`` is a column, quoted as in a formula, so an expression's text identifies it.
"""

import ast
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Any, cast

import numpy as np
from scipy.special import expit

from mmlppl.arrays import Array, Rows
from mmlppl.errors import DataError, ModelError, format_suggestion
from mmlppl.formulas.bases import STATEFUL_TRANSFORMS, State
from mmlppl.formulas.levels import LevelComparison
from mmlppl.formulas.smooths import get_smooth_kind
from mmlppl.tables.table import Table

Functions = Mapping[str, Callable[..., Any]]
MAX_NESTING = 100

_ELEMENTWISE: dict[str, Callable[[Any], Any]] = {
    "I": lambda x: x,
    "sigmoid": expit,
    **{n: getattr(np, n) for n in "log log2 log10 log1p exp sqrt abs sin cos tan tanh floor sign".split()},  # noqa: SIM905
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.Mod: np.mod,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
_REFLECTED_OPERATORS: dict[type, type] = {ast.Lt: ast.Gt, ast.LtE: ast.GtE, ast.Gt: ast.Lt, ast.GtE: ast.LtE}
SMOOTH_FUNCTIONS = ("s", "gp")
STATEFUL_FUNCTIONS = {*STATEFUL_TRANSFORMS, *SMOOTH_FUNCTIONS}
BUILT_IN_FUNCTIONS = {*_ELEMENTWISE, *STATEFUL_FUNCTIONS, "C"}
_STRUCTURAL_NODES = (
    ast.BinOp,
    ast.UnaryOp,
    ast.Compare,
    ast.Call,
    ast.keyword,
    ast.Name,
    ast.Load,
    ast.List,
    ast.Tuple,
)


def format_node(node: ast.expr) -> str:
    return node.id if isinstance(node, ast.Name) else ast.unparse(node)


def get_column_name(node: ast.Name) -> str:
    return node.id[1:-1] if node.id.startswith("`") else node.id


def require_column_name(node: ast.expr) -> str:
    if not isinstance(node, ast.Name):
        raise ModelError(f"{format_node(node)} cannot be simulated, since it is not a column. Store it as one.")
    return get_column_name(node)


def get_function_name(node: ast.expr) -> str | None:
    return format_node(node.func) if isinstance(node, ast.Call) else None


def iter_column_nodes(node: ast.AST) -> Iterator[ast.Name]:
    if isinstance(node, ast.Name):
        yield node
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, ast.Call) and child is node.func):
            yield from iter_column_nodes(child)


def is_constant(node: ast.expr) -> bool:
    return next(iter_column_nodes(node), None) is None


def list_variable_arguments(call: ast.expr) -> list[ast.expr]:
    """Return the first argument and, for a smooth or a process, the further ones that read columns."""
    first, *others = cast(ast.Call, call).args
    return [
        first,
        *takewhile(lambda node: not is_constant(node), others if get_function_name(call) in SMOOTH_FUNCTIONS else ()),
    ]


def match_level_comparison(node: ast.AST) -> LevelComparison | None:
    """Return ``node`` as a comparison of a column with a string literal, in either order, or None."""
    match node:
        case ast.Compare(ast.Name() as column, [operator], [ast.Constant(value=str() as level)]):
            return LevelComparison(format_node(node), get_column_name(column), level, _OPERATORS[type(operator)])
        case ast.Compare(ast.Constant(value=str() as level), [operator], [ast.Name() as column]):
            mirrored = _REFLECTED_OPERATORS.get(type(operator), type(operator))
            return LevelComparison(format_node(node), get_column_name(column), level, _OPERATORS[mirrored])
    return None


def set_legacy_comparison_states(nodes: Iterable[ast.expr], states: dict[str, State]) -> None:
    """Fits saved by release 0.1 have no state for a comparison. Set one, so that it is not fitted to new rows."""
    for subnode in (subnode for node in nodes for subnode in ast.walk(node)):
        if comparison := match_level_comparison(subnode):
            states.setdefault(comparison.text, {"as": "text"})


def validate_expression(root: ast.expr, functions: Functions) -> None:
    """Raise unless ``root`` contains only columns, constants, arithmetic and known functions."""
    known_functions = sorted({*BUILT_IN_FUNCTIONS, *functions})
    pending: list[tuple[ast.AST, int]] = [(root, 0)]
    while pending:
        node, depth = pending.pop()
        if depth > MAX_NESTING:
            raise ModelError(f"An expression in the formula is nested more than {MAX_NESTING} deep.")
        if isinstance(node, ast.Constant):
            is_allowed = isinstance(node.value, int | float | str)
        else:
            is_allowed = isinstance(node, _STRUCTURAL_NODES) or type(node) in _OPERATORS
        if not is_allowed or (isinstance(node, ast.Compare) and len(node.ops) > 1):
            raise ModelError("A formula holds only columns, numbers, arithmetic and the documented functions.")
        if isinstance(node, ast.Call):
            if (name := format_node(node.func)) not in known_functions:
                raise ModelError(
                    f"Formulas have no function {name!r}. {format_suggestion(name.split('.')[-1], known_functions)} "
                    "Pass a function of your own with functions={...}."
                )
            if not node.args or any(keyword.arg is None for keyword in node.keywords):
                raise ModelError(f"{name}() needs a column as its first argument.")
        pending.extend((child, depth + 1) for child in ast.iter_child_nodes(node))


class Evaluator:
    """Evaluates expressions on ``rows`` of ``table``. Missing states are fitted to all its rows."""

    def __init__(self, table: Table, states: dict[str, State], functions: Functions, rows: Rows = slice(None)) -> None:
        self.table, self.states, self.functions, self.rows = table, states, functions, rows

    def evaluate_finite(self, node: ast.expr) -> Array:
        """Return the finite values of ``node``: a vector, or a matrix with one row per table row."""
        if isinstance(node, ast.Name):
            return self.table.get_numbers(get_column_name(node))[self.rows]
        with np.errstate(all="ignore"):
            values = np.asarray(self._evaluate(node))
        if is_constant(node) or values.dtype.kind not in "biuf":
            raise ModelError(f"{format_node(node)} must give a number for each row, computed from a column.")
        if not (is_finite := np.abs(values) < 1e140).all():
            invalid_rows = np.arange(len(self.table))[self.rows][~is_finite.reshape(len(values), -1).all(axis=1)]
            zero_hint = ' If a response has real zeros, add hurdle="~ 1".' * bool(np.isneginf(values).any())
            raise DataError(
                f"{format_node(node)} is undefined or overflows at {self.table.describe_rows(invalid_rows)}. "
                f"Correct or remove those rows, or change the expression.{zero_hint}"
            )
        return values.astype(float, copy=False)

    def evaluate_variables(self, call: ast.expr) -> Array:
        """Return the one variable of a stateful call as a vector, or its several variables as columns."""
        columns = []
        for node in list_variable_arguments(call):
            columns.append(self.evaluate_finite(node))
            if columns[-1].ndim > 1:
                raise ModelError(f"{format_node(call)} takes one column, but {format_node(node)} has several.")
        return np.column_stack(columns) if columns[1:] else columns[0]

    def with_all_rows(self) -> Evaluator:
        return Evaluator(self.table, self.states, self.functions)

    def evaluate_constant(self, node: ast.expr) -> Any:
        """Evaluate a constant argument, such as a degree, a width or a list of knots."""
        if not is_constant(node):
            raise ModelError(f'{format_node(node)} must be a constant here, such as 3, True, "a" or [0, 1].')
        if isinstance(node, ast.List | ast.Tuple):
            return [self.evaluate_constant(element) for element in node.elts]
        if isinstance(node, ast.Constant):
            return node.value
        with np.errstate(all="ignore"):
            value = float(self._evaluate(node))
        return int(value) if value.is_integer() and abs(value) < 1e15 else value

    def bind_options(self, call: ast.Call, function: Callable[..., Any], leading_count: int) -> dict[str, Any]:
        """Return the arguments of ``call`` after the first, by name, with the defaults of ``function`` applied."""
        signature, constants = inspect.signature(function), call.args[len(list_variable_arguments(call)) :]
        keywords = {str(keyword.arg): self.evaluate_constant(keyword.value) for keyword in call.keywords}
        try:
            bound = signature.bind(*[None] * leading_count, *map(self.evaluate_constant, constants), **keywords)
        except TypeError as error:
            parameter_names = ", ".join(["x", *list(signature.parameters)[leading_count:]])
            raise ModelError(
                f"{format_node(call)}: {error}. The form is {get_function_name(call)}({parameter_names})."
            ) from None
        bound.apply_defaults()
        return dict(list(bound.arguments.items())[leading_count:])

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Name():
                return self.evaluate_finite(node)
            case ast.Constant(value=int() | float() as number) if abs(number) < 1e300:
                return float(number)
            case ast.UnaryOp():
                return _OPERATORS[type(node.op)](self._evaluate(node.operand))
            case ast.BinOp():
                return self._apply_operator(node, node.op, node.left, node.right)
            case ast.Compare() if comparison := match_level_comparison(node):
                return comparison.evaluate(self.table, self.states.setdefault(format_node(node), {}), self.rows)
            case ast.Compare():
                return self._apply_operator(node, node.ops[0], node.left, node.comparators[0])
            case ast.Call():
                return self._evaluate_call(node)
        raise ModelError(f"{format_node(node)} must be a number or a column here.")

    def _apply_operator(self, node: ast.expr, operator: ast.AST, *operands: ast.expr) -> Any:
        left, right = map(self._evaluate, operands)
        if np.ndim(left) and np.ndim(right) and np.shape(left) != np.shape(right):
            raise ModelError(f"{format_node(node)} mixes a basis with a column. To multiply them, write a:b.")
        undefined = np.isnan(left) | np.isnan(right)  # a comparison would discard NaN
        return np.where(undefined, np.nan, _OPERATORS[type(operator)](left, right))

    def _evaluate_call(self, call: ast.Call) -> Any:
        name = format_node(call.func)
        if name in self.functions:
            return self._call_user_function(call, self.functions[name])
        if name in _ELEMENTWISE and len(call.args) == 1 and not call.keywords:
            return _ELEMENTWISE[name](self._evaluate(call.args[0]))
        if name not in STATEFUL_FUNCTIONS:
            rule = "be a term of its own" if name == "C" else "have exactly one argument"
            raise ModelError(f"{format_node(call)} must {rule}.")
        x = self.evaluate_variables(call)
        transform = get_smooth_kind(call).evaluate if name in SMOOTH_FUNCTIONS else STATEFUL_TRANSFORMS[name]
        options = self.bind_options(call, transform, leading_count=3)
        training = x if format_node(call) in self.states else self.with_all_rows().evaluate_variables(call)
        try:
            return transform(x, self.states.setdefault(format_node(call), {}), training, **options)
        except (DataError, ModelError) as error:
            raise type(error)(f"{format_node(call)}: {error}") from None

    def _call_user_function(self, call: ast.Call, function: Callable[..., Any]) -> Array:
        inputs = [self.evaluate_constant(arg) if is_constant(arg) else self.evaluate_finite(arg) for arg in call.args]
        keywords = {str(keyword.arg): self.evaluate_constant(keyword.value) for keyword in call.keywords}
        row_count = max((len(argument) for argument in inputs if isinstance(argument, np.ndarray)), default=0)

        def evaluate_rows(rows: slice) -> Array:
            copies = (argument[rows].copy() if isinstance(argument, np.ndarray) else argument for argument in inputs)
            return np.asarray(function(*copies, **keywords), dtype=float)

        values = evaluate_rows(slice(None))
        if values.ndim not in (1, 2) or len(values) != row_count:
            raise ModelError(f"{format_node(call)} must return {row_count} rows, but returned shape {values.shape}.")
        if format_node(call) not in self.states:
            for rows in (slice(0, 2), slice(row_count // 2, None)):
                subset_values, tolerance = evaluate_rows(rows), 1e-9 * np.nanmax(np.abs(values), initial=0)
                if (
                    subset_values.shape != values[rows].shape
                    or (np.abs(subset_values - values[rows]) > tolerance).any()
                ):
                    raise ModelError(
                        f"{format_node(call)} gives a row different values depending on the other rows, so its "
                        "predictions would too. Fix its centres and scales beforehand."
                    )
            self.states[format_node(call)] = {}
        return values


def get_affine_operand(node: ast.expr) -> ast.expr | None:
    """Return the operand if ``node`` is an affine function of it, else None."""
    match node:
        case ast.Call(args=[inner], keywords=[]) if get_function_name(node) in ("I", "center", "scale"):
            return inner
        case ast.UnaryOp():
            return node.operand
        case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult() | ast.Div()) if is_constant(node.right):
            return node.left
        case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult()) if is_constant(node.left):
            return node.right
    return None
