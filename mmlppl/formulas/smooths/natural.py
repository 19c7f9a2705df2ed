"""``s(x)``: a natural cubic spline."""

import numpy as np

from mmlppl.arrays import Array, select_spaced_indices
from mmlppl.errors import DataError, require_count
from mmlppl.formulas.bases import State, interpolate_natural_splines
from mmlppl.formulas.smooths.base import DEFAULT_KNOT_COUNT, MAX_KNOT_COUNT, MIN_KNOT_COUNT, SmoothKind


def evaluate_natural_smooth(x: Array, state: State, training: Array, k: int | None = None) -> Array:
    """Return natural cubic splines on ``k`` knots, without the linear component, such that Σ coef² ∝ ∫ f″².

    Standard normal coefficients give a curve of root-mean-square size 1, so a larger k only adds finer detail.
    """
    if not state:
        distinct_values = np.unique(training)
        k = (
            min(DEFAULT_KNOT_COUNT, len(distinct_values))
            if k is None
            else require_count("k", k, MIN_KNOT_COUNT, MAX_KNOT_COUNT)
        )
        if len(distinct_values) < max(k, MIN_KNOT_COUNT):
            remedy = (
                f"Lower k to {len(distinct_values)}"
                if len(distinct_values) >= MIN_KNOT_COUNT
                else "Use a factor, C(x), or a line"
            )
            raise DataError(
                f"it needs {max(k, MIN_KNOT_COUNT)} distinct values, but has {len(distinct_values)}. {remedy}."
            )
        knots = np.quantile(distinct_values, np.linspace(0, 1, k))
        knot_values = _compute_knot_values(knots, np.sort(training)[select_spaced_indices(len(training), 2000)])
        state.update(knots=knots.tolist(), heights=knot_values.tolist())
    return interpolate_natural_splines(x, state["knots"], np.array(state["heights"]))


def _compute_knot_values(knots: Array, x: Array) -> Array:
    """Return the values of the smooth's basis columns at ``knots``, smoothest column first."""
    unit_knots, x = ((values - knots[0]) / np.ptp(knots) for values in (knots, x))
    knot_spacings = np.diff(unit_knots)
    # At the inner knots, ∫ f″² = f″ᵀ B f″, and B f″ is the change in slope (Green and Silverman).
    band = (
        np.diag(knot_spacings[:-1] + knot_spacings[1:]) / 3
        + (np.diag(knot_spacings[1:-1], 1) + np.diag(knot_spacings[1:-1], -1)) / 6
    )
    slopes = np.cumsum(np.pad(np.linalg.cholesky(band), ((1, 0), (0, 0))), axis=0)
    knot_values = np.cumsum(np.pad(knot_spacings[:, None] * slopes, ((1, 0), (0, 0))), axis=0)
    linear_fit = np.linalg.lstsq(np.vander(x, 2), interpolate_natural_splines(x, unit_knots, knot_values))[0]
    knot_values -= np.vander(unit_knots, 2) @ linear_fit
    _, singular_values, right_vectors = np.linalg.svd(
        interpolate_natural_splines(x, unit_knots, knot_values), full_matrices=False
    )
    knot_values = knot_values @ right_vectors.T * np.sqrt(len(x)) / np.linalg.norm(singular_values)
    return knot_values * np.where(knot_values[0] < 0, -1, 1)


KIND = SmoothKind(None, evaluate_natural_smooth, has_linear_part=True)
