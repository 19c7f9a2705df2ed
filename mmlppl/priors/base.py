"""The base class of priors, which are immutable, printable values."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np

from mmlppl.arrays import Array
from mmlppl.errors import ModelError, require_positive

NumericValue = Any
"""A number, a sequence or a matrix. It is stored as a float or as nested tuples."""


class Bounds(NamedTuple):
    """The range of a positive argument that double precision can compute with."""

    minimum: float
    maximum: float
    remedy: str

    def require_value(self, argument: str, value: object) -> float:
        number = require_positive(argument, value)
        if not self.minimum <= number <= self.maximum:
            raise ModelError(
                f"{argument} must be between {self.minimum:g} and {self.maximum:g}, not {number:g}. {self.remedy}"
            )
        return number


_RESCALE_HINT = "Use a value in that range, or rescale the data."
SCALE_BOUNDS = Bounds(1e-120, 1e120, _RESCALE_HINT)
"""Wider than the data's limit, to contain the default priors, and narrow enough that sums of squares are finite."""
VARIANCE_BOUNDS = Bounds(1e-240, 1e240, _RESCALE_HINT)
SHAPE_BOUNDS = Bounds(1e-100, 1e12, "Use a value in that range.")
"""Above the maximum, differences of log gamma functions are too imprecise for the evidence."""


@dataclass(frozen=True, repr=False)
class Prior:
    """Subclasses are frozen dataclasses, which check their fields in ``__post_init__``."""

    def __repr__(self) -> str:
        field_values = ((field.name, getattr(self, field.name)) for field in fields(self))
        arguments = ", ".join(f"{k}={format_parameter(v)}" for k, v in field_values if v is not None and v is not False)
        return f"{type(self).__name__}({arguments})"

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _set_positive(self, *names: str, bounds: Bounds = SCALE_BOUNDS) -> None:
        for name in names:
            self._set(name, bounds.require_value(f"{type(self).__name__}'s {name}", getattr(self, name)))

    def _set_numbers(self, name: str, dims: tuple[int, ...], bounds: Bounds | None = None) -> None:
        """Without ``bounds`` the numbers are locations, of either sign. For a matrix they apply to its diagonal."""
        argument, value = f"{type(self).__name__}'s {name}", getattr(self, name)
        if any(isinstance(label, str) for label in getattr(value, "keys", tuple)()):
            raise ModelError(f"{argument} is matched by position, not by label. Pass a list in the terms' order.")
        expected = " or ".join(("a number", "a list of numbers", "a square matrix")[d] for d in dims)
        try:
            array = np.asarray(value, dtype=float)
        except TypeError, ValueError:
            raise ModelError(f"{argument} must be {expected}, not {value!r}.") from None
        if array.ndim not in dims or not array.size or not np.isfinite(array).all():
            raise ModelError(f"{argument} must be {expected}, all finite, not {value!r}.")
        if array.ndim == 2:
            _require_positive_definite(argument, array)
        elif bounds and (array <= 0).any():
            raise ModelError(f"{argument} must be positive, not {value!r}.")
        if bounds:
            entries = np.diag(array) if array.ndim == 2 else array
            bounds.require_value(argument, entries.min())
            bounds.require_value(argument, entries.max())
        elif np.abs(array).max() > SCALE_BOUNDS.maximum:
            raise ModelError(f"{argument} must be within ±{SCALE_BOUNDS.maximum:g}, not {value!r}. {_RESCALE_HINT}")
        self._set(name, _to_nested_tuples(array.tolist()))

    def widened(self, factor: float) -> Self:
        """Return a copy with the scale multiplied by ``factor``."""
        raise ModelError(f"{self!r} has no width to vary.")


def format_parameter(value: Any) -> str:
    """Format ``value`` for the repr of a prior or a model."""
    if isinstance(value, float):
        return f"{value:.6g}"
    if not isinstance(value, tuple):
        return repr(value)
    if value and isinstance(value[0], tuple) and len(value) > 3:
        return f"<{len(value)} x {len(value)} matrix>"
    return f"[{', '.join(map(format_parameter, value[:12]))}{', ...' if len(value) > 12 else ''}]"


def _to_nested_tuples(value: Any) -> Any:
    return tuple(map(_to_nested_tuples, value)) if isinstance(value, list) else value


def _require_positive_definite(argument: str, matrix: Array) -> None:
    diagonal_roots = np.sqrt(np.abs(np.diag(matrix)))
    if (
        len(matrix) != len(matrix.T)
        or (np.abs(matrix - matrix.T) > 1e-8 * np.outer(diagonal_roots, diagonal_roots)).any()
    ):
        raise ModelError(f"{argument} must be a square, symmetric matrix.")
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        raise ModelError(f"{argument} must be positive definite.") from None
