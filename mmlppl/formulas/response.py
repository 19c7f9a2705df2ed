"""A response such as ``log(y)``: the observed quantity, and the monotone map to the model's scale."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mmlppl.arrays import Array
from mmlppl.errors import DataError, ModelError
from mmlppl.formulas.expression import Evaluator, format_node, get_affine_operand, get_function_name, is_constant


class _Transform(NamedTuple):
    forward: Callable[[Array], Array]
    inverse: Callable[[Array], Array]
    log_jacobian: Callable[[Array], Array]
    rising: bool = True
    growth: float = 1.0
    """The inverse grows as this power. An exponential is ``inf``, and one with a pole is ``nan``."""


def _make_affine(slope: float, shift: float) -> _Transform:
    return _Transform(
        lambda y: slope * y + shift,
        lambda z: (z - shift) / slope,
        lambda y: np.full(np.shape(y), np.log(abs(slope))),
        slope > 0,
    )


def _make_power(power: float) -> _Transform:
    """Positive powers are extended to negative values as odd functions, so the density stays normalized."""

    def apply_signed_power(values: Array, exponent: float) -> Array:
        if exponent > 0:
            return np.sign(values) * np.abs(values) ** exponent
        return np.maximum(values, 0.0) ** exponent

    return _Transform(
        lambda y: apply_signed_power(y, power),
        lambda z: apply_signed_power(z, 1 / power),
        lambda y: np.log(abs(power)) + (power - 1) * np.log(np.abs(y)),
        power > 0,
        1 / power if power > 0 else np.nan,
    )


_LOG = _Transform(lambda y: np.log(np.maximum(y, 0.0)), np.exp, lambda y: -np.log(y), growth=np.inf)
_TRANSFORMS = {
    "log": [_LOG],
    "log2": [_LOG, _make_affine(1 / np.log(2), 0)],
    "log10": [_LOG, _make_affine(1 / np.log(10), 0)],
    "log1p": [_make_affine(1, 1), _LOG],
    "sqrt": [_make_power(0.5)],
    "exp": [_Transform(np.exp, _LOG.forward, lambda y: y, growth=np.nan)],
}


@dataclass(frozen=True)
class Response:
    modelled: ast.expr
    observed: ast.expr
    steps: tuple[_Transform, ...]

    @classmethod
    def from_expression(cls, modelled: ast.expr, evaluator: Evaluator) -> Response:
        """Unwrap the monotone functions. The remaining expression, often a column, is the observed quantity."""
        node = modelled
        steps: list[_Transform] = []
        while unwrapped := _unwrap_transform(node, evaluator):
            node, inner_steps = unwrapped
            steps = inner_steps + steps
        return cls(modelled, node, tuple(steps))

    @property
    def name(self) -> str:
        return format_node(self.observed).strip("`")

    @property
    def is_increasing(self) -> bool:
        return sum(not step.rising for step in self.steps) % 2 == 0

    @property
    def growth(self) -> float:
        """The growth exponent of the inverse transform, which determines which moments exist."""
        growths = [step.growth for step in self.steps]
        return np.nan if growths.count(np.inf) > 1 else float(np.prod(growths))

    def evaluate_observed(self, evaluator: Evaluator) -> Array:
        """Return the observed values. Raise if any has no density under the transform."""
        observed = evaluator.evaluate_finite(self.observed)
        if observed.ndim > 1:
            raise ModelError(f"The response {format_node(self.modelled)} must be a single column.")
        if not self.steps:
            return observed
        evaluated = evaluator.evaluate_finite(self.modelled)
        modelled, log_jacobian = self.to_model(observed)
        is_consistent = np.abs(modelled - evaluated) <= 1e-6 * (np.abs(evaluated) + np.abs(evaluated).max())
        if len(invalid_rows := np.flatnonzero(~(np.isfinite(log_jacobian) & is_consistent))):
            raise DataError(
                f"{format_node(self.modelled)} has no density on the scale of {self.name} at "
                f"{evaluator.table.describe_rows(invalid_rows)}, where its derivative is zero or infinite, "
                "or it is not one-to-one. "
                f"Shift {self.name} above zero, or store the transformed values as a column of their own."
            )
        return observed

    def to_model(self, observed: Array) -> tuple[Array, Array]:
        """Return ``observed`` on the model's scale, and the log Jacobian of the transform."""
        log_jacobian = np.broadcast_to(0.0, np.shape(observed))
        with np.errstate(all="ignore"):
            for step in self.steps:
                observed, log_jacobian = step.forward(observed), log_jacobian + step.log_jacobian(observed)
        return observed, log_jacobian

    def to_observed(self, modelled: Array) -> Array:
        with np.errstate(all="ignore"):
            for step in reversed(self.steps):
                modelled = step.inverse(modelled)
        return modelled


def _unwrap_transform(node: ast.expr, evaluator: Evaluator) -> tuple[ast.expr, list[_Transform]] | None:
    if inner := get_affine_operand(node):
        if get_function_name(node) in ("center", "scale"):
            if format_node(node) not in evaluator.states:
                evaluator.evaluate_finite(node)
            state = evaluator.states[format_node(node)]
            return inner, [_make_affine(1, -state["mean"]), _make_affine(1 / state.get("sd", 1), 0)]
        if not isinstance(node, ast.BinOp):
            return inner, [_make_affine(-1, 0)] if isinstance(getattr(node, "op", None), ast.USub) else []
        number = _evaluate_number(node.right if inner is node.left else node.left, evaluator)
        if isinstance(node.op, ast.Add | ast.Sub):
            sign = -1 if isinstance(node.op, ast.Sub) else 1
            return inner, [_make_affine(1, sign * number) if inner is node.left else _make_affine(sign, number)]
        if not number:
            raise ModelError(f"The response {format_node(node)} multiplies or divides by zero.")
        return inner, [_make_affine(number if isinstance(node.op, ast.Mult) else 1 / number, 0)]
    match node:
        case ast.Call(args=[inner], keywords=[]) if get_function_name(node) in _TRANSFORMS:
            return inner, _TRANSFORMS[format_node(node.func)]
        case ast.BinOp(op=ast.Pow()) if is_constant(node.right) and _evaluate_number(node.right, evaluator):
            return node.left, [_make_power(_evaluate_number(node.right, evaluator))]
        case ast.BinOp(op=ast.Div()) if is_constant(node.left) and _evaluate_number(node.left, evaluator):
            return node.right, [_make_power(-1), _make_affine(_evaluate_number(node.left, evaluator), 0)]
    return None


def _evaluate_number(node: ast.expr, evaluator: Evaluator) -> float:
    if not isinstance(value := evaluator.evaluate_constant(node), int | float):
        raise ModelError(f"{format_node(node)} must be a number here.")
    return float(value)
