"""What a kind of smooth supplies: a basis whose coefficients are independent with one sd."""

from collections.abc import Callable
from typing import NamedTuple

from mmlppl.arrays import Array

DEFAULT_KNOT_COUNT, MIN_KNOT_COUNT, MAX_KNOT_COUNT = 20, 4, 500


class SmoothKind(NamedTuple):
    keyword: str | None
    """The argument of ``s()`` that selects this kind."""
    evaluate: Callable[..., Array]
    """A stateful transform, as in ``bases``. Standard normal coefficients give a curve of root-mean-square size 1."""
    has_linear_part: bool
    """Whether the penalty leaves a line free, which is then added to the formula as an ordinary term."""
