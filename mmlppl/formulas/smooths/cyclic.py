"""``s(x, period=)``: a smooth that repeats, as over the hours of a day."""

import numpy as np

from mmlppl.arrays import Array, select_spaced_indices
from mmlppl.errors import DataError, require_count, require_positive
from mmlppl.formulas.bases import State, evaluate_fourier
from mmlppl.formulas.smooths.base import DEFAULT_KNOT_COUNT, MAX_KNOT_COUNT, MIN_KNOT_COUNT, SmoothKind


def evaluate_cyclic_smooth(x: Array, state: State, training: Array, k: int | None = None, *, period: float) -> Array:
    """Return k / 2 harmonics, the j-th divided by j², so that Σ coef² ∝ ∫ f″² over one period."""
    if not state:
        period = require_positive("period", period)
        phase_count = len(np.unique(np.round(training / period % 1, 9) % 1))
        if phase_count < 3:
            raise DataError(
                f"it needs 3 distinct values within a period, but has {phase_count}. Check that period={period:g} is "
                "in the variable's units, such as 12 for months."
            )
        if k is not None:
            require_count("k", k, MIN_KNOT_COUNT, MAX_KNOT_COUNT)
        harmonic_count = (k or min(DEFAULT_KNOT_COUNT, phase_count)) // 2
        columns = _compute_harmonics(
            np.sort(training)[select_spaced_indices(len(training), 2000)], harmonic_count, period
        )
        state.update(period=period, means=columns.mean(axis=0).tolist(), size=float(np.sqrt(columns.var(axis=0).sum())))
    return (_compute_harmonics(x, len(state["means"]) // 2, state["period"]) - state["means"]) / state["size"]


def _compute_harmonics(x: Array, count: int, period: float) -> Array:
    return evaluate_fourier(x, {}, x, count, period) / np.repeat(np.arange(1, count + 1), 2) ** 2


KIND = SmoothKind("period", evaluate_cyclic_smooth, has_linear_part=False)
