"""The cells that each row of a contrast compares."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import NamedTuple

import numpy as np

from mmlppl.arrays import Array
from mmlppl.inference.effects.query_arguments import require_result_row_limit
from mmlppl.latent.inputs import Inputs
from mmlppl.solvers.loadings import Loadings

_TIE_TOLERANCE = 1e-14
"""Relative. Rounding error must not give a null effect a sign."""


class CellPairs(NamedTuple):
    """Cell indices, as terms by results. A result is the sum of its terms' differences, or the product of ratios.

    A contrast of one predictor has one term, and each further predictor doubles their number. The first term has
    the later level of each further predictor, and the last term the earlier one.
    """

    later: Array
    earlier: Array
    kind: str

    @classmethod
    def from_level_counts(cls, counts: Sequence[int], cell_count: int, kind: str) -> CellPairs:
        """``counts`` is for the compared predictors, which vary fastest among the cells, in that order."""
        stratum_count = cell_count // prod(counts)
        require_result_row_limit(stratum_count * prod(count * (count - 1) // 2 for count in counts))
        # The axes are the term, the stratum, and the predictors in reverse order.
        indices = np.arange(cell_count).reshape(1, stratum_count, *reversed(counts))
        earlier_levels, later_levels = np.triu_indices(counts[0], 1)
        later, earlier = indices[..., later_levels], indices[..., earlier_levels]
        for axis, count in enumerate(counts[1:], 2):
            low, high = np.triu_indices(count, 1)
            later, earlier = (
                np.concatenate([later.take(high, -axis), earlier.take(low, -axis)]),
                np.concatenate([earlier.take(high, -axis), later.take(low, -axis)]),
            )
        return cls(later.reshape(len(later), -1), earlier.reshape(len(later), -1), kind)

    @property
    def result_count(self) -> int:
        return self.later.shape[1]

    @property
    def cells(self) -> Array:
        """All the cells of each result, in its column."""
        return np.vstack([self.later, self.earlier])

    def compare_cells(self, values: Array) -> Array:
        """``values`` has a row for each cell."""
        later, earlier = values[self.later], values[self.earlier]
        is_tied = np.abs(later - earlier) < _TIE_TOLERANCE * np.abs(earlier)
        if self.kind == "difference":
            total = np.where(is_tied, 0.0, later - earlier).sum(axis=0)
            return np.where(np.abs(total) < _TIE_TOLERANCE * np.abs(earlier).sum(axis=0), 0.0, total)
        with np.errstate(all="ignore"):
            ratios = later / earlier * ((1 - earlier) / (1 - later) if self.kind == "odds_ratio" else 1)
            total = np.where(is_tied, 1.0, ratios).prod(axis=0)
        return np.where(np.abs(total - 1) < 10 * _TIE_TOLERANCE, 1.0, total)

    def compare_functions(self, functions: Inputs) -> Inputs:
        """Return the differences of ``functions``, which has a linear function for each cell."""
        pairs = zip(self.later, self.earlier, strict=True)
        terms = (combine_inputs(functions.take(later), functions.take(earlier), -1) for later, earlier in pairs)
        return reduce(combine_inputs, terms)


def combine_inputs(first: Inputs, second: Inputs, sign: int = 1) -> Inputs:
    """Return the linear functions ``first + sign * second``."""
    pairs = zip(first.loadings, second.loadings, strict=True)
    parts = [None if left is None or right is None else left + sign * right for left, right in pairs]
    return Inputs(Loadings(*parts), first.offset + sign * second.offset)  # type: ignore[arg-type]
