"""Stateful formula transforms, which are fitted to the training rows (PRML 3.1).

Each takes ``x``, a ``state`` dict, the ``training`` values and the formula's arguments. An empty ``state`` is
populated from ``training`` and a populated one is read-only, so a row's result is independent of the other
rows. States contain only numbers and lists.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

from mmlppl.arrays import Array
from mmlppl.errors import DataError, ModelError, require_count, require_positive

State = dict[str, Any]
MAX_COLUMNS = 5_000
MAX_DEGREE = 30


def evaluate_center(x: Array, state: State, training: Array) -> Array:
    if not state:
        state["mean"] = float(training.mean())
    return x - state["mean"]


def evaluate_scale(x: Array, state: State, training: Array) -> Array:
    if not state:
        _require_range(training)
        state.update(mean=float(training.mean()), sd=float(training.std(ddof=1)))
    return (x - state["mean"]) / state["sd"]


def evaluate_poly(x: Array, state: State, training: Array, degree: int = 1, raw: bool = False) -> Array:
    """Return powers of ``x`` if ``raw``, else polynomials that are orthonormal over the training rows."""
    require_count("degree", degree, most=MAX_DEGREE)
    if raw:
        return x[:, None] ** np.arange(1, degree + 1)
    if not state:
        if len(np.unique(training[:1000])) <= degree and (distinct_count := len(np.unique(training))) <= degree:
            raise DataError(
                f"orthogonal polynomials of degree {degree} need {degree + 1} distinct values, "
                f"not {distinct_count}. Lower the degree or pass raw=True."
            )
        state.update(mean=float(training.mean()), centres=[], norms=[len(training) ** 0.5])
        deque(_iter_orthogonal_polynomials(training, state, degree), maxlen=0)
    return np.array(list(_iter_orthogonal_polynomials(x, state, degree))).T


def _iter_orthogonal_polynomials(x: Array, state: State, degree: int) -> Iterator[Array]:
    """Yield polynomials by the three-term recurrence, storing any missing coefficient in ``state``."""
    x, centres, norms = x - state["mean"], state["centres"], state["norms"]
    previous, current = np.zeros_like(x), np.full_like(x, 1 / norms[0])
    for k in range(degree):
        if len(centres) == k:
            centres.append(float(x @ current**2))
        unnormalized = (x - centres[k]) * current - norms[k] * previous
        if len(norms) == k + 1:
            norms.append(float(np.linalg.norm(unnormalized)))
        previous, current = current, unnormalized / norms[k + 1]
        yield current


def _make_local_basis(kernel: Callable[[Array], Array]) -> Callable[..., Array]:
    def evaluate_basis(
        x: Array,
        state: State,
        training: Array,
        k: int | None = None,
        width: float | None = None,
        centres: ArrayLike | None = None,
    ) -> Array:
        if not state:
            state.update(_resolve_centres_and_width(training, k, width, centres))
        return kernel((x - np.array(state["centres"])[:, None]) / state["width"]).T

    return evaluate_basis


def _resolve_centres_and_width(
    training: Array, k: int | None, width: float | None, requested_centres: ArrayLike | None
) -> State:
    """By default the centres span the training range evenly, and the width is their spacing."""
    if requested_centres is None:
        k = require_count("k (the number of centres)", k, most=MAX_COLUMNS)
        low, high = _require_range(training)
        requested_centres = np.linspace(low, high, k) if k > 1 else [(low + high) / 2]
    centres = _require_number_list("centres", requested_centres)
    if k not in (None, len(centres)):
        raise ModelError(f"k is {k}, but there are {len(centres)} centres.")
    if width is None:
        low, high = _require_range(np.array(centres) if len(set(centres)) > 1 else training)
        width = (high - low) / max(len(centres) - 1, 1)
    return {"centres": centres, "width": require_positive("width", width)}


def evaluate_fourier(x: Array, state: State, training: Array, k: int, period: float | None = None) -> Array:
    """Return sin and cos of the first ``k`` harmonics. ``period`` defaults to 1.5 times the training range."""
    if not state:
        require_count("k", k, most=MAX_COLUMNS // 2)
        if period is None:
            # A period equal to the range would force equal values at both ends of the data.
            low, high = _require_range(training)
            period = 1.5 * (high - low)
        state["period"] = require_positive("period", period)
    angles = 2 * np.pi * np.outer(np.fmod(x, state["period"]) / state["period"], np.arange(1, k + 1))
    return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(len(x), 2 * k)


def evaluate_b_splines(
    x: Array, state: State, training: Array, df: int | None = None, degree: int = 3, knots: ArrayLike | None = None
) -> Array:
    """Return B-splines, omitting the first, which the intercept replaces. Extrapolation is polynomial."""
    from scipy.interpolate import BSpline

    require_count("degree", degree, most=MAX_DEGREE)
    all_knots = _resolve_knots(training, state, df, knots, min_df=degree)
    padded_knots = np.concatenate([[all_knots[0]] * degree, all_knots, [all_knots[-1]] * degree])
    return BSpline(padded_knots, np.eye(len(all_knots) + degree - 1)[:, 1:], degree)(x)


def evaluate_natural_splines(
    x: Array, state: State, training: Array, df: int | None = None, knots: ArrayLike | None = None
) -> Array:
    """Return one natural cubic spline per knot except the first. Extrapolation is linear."""
    all_knots = _resolve_knots(training, state, df, knots, min_df=1)
    return interpolate_natural_splines(x, all_knots, np.eye(len(all_knots))[:, 1:])


def interpolate_natural_splines(x: Array, knots: Array | list[float], knot_values: Array) -> Array:
    from scipy.interpolate import CubicSpline

    spline = CubicSpline(knots, knot_values, bc_type="natural")
    clipped = np.clip(x, knots[0], knots[-1])
    return spline(clipped) + (x - clipped)[:, None] * spline(clipped, 1)


def _resolve_knots(x: Array, state: State, df: int | None, knots: ArrayLike | None, min_df: int) -> list[float]:
    if not state:
        low, high = _require_range(x)
        if (df is None) == (knots is None):
            raise ModelError("pass either df (the number of columns) or knots (a list of inner knots).")
        if knots is None:
            df = require_count("df", df, least=min_df, most=MAX_COLUMNS)
            probabilities = np.linspace(0, 1, df - min_df + 2)
            all_knots = np.quantile(x, probabilities)
            if (np.diff(all_knots) <= 0).any():
                all_knots = np.quantile(np.unique(x), probabilities)
        else:
            all_knots = np.array([low, *sorted(_require_number_list("knots", knots)), high])
            if (np.diff(all_knots) <= 0).any():
                raise ModelError(f"knots must differ and lie inside the data's range, {low:g} to {high:g}.")
        state["knots"] = all_knots.tolist()
    return state["knots"]


def _require_number_list(argument: str, values: Any) -> list[float]:
    if np.ndim(values) != 1 or not len(values) or np.asarray(values).dtype.kind not in "if":
        raise ModelError(f"{argument} must be a list of numbers, such as [0, 0.5, 1].")
    return [float(value) for value in values]


def _require_range(x: Array) -> tuple[float, float]:
    low, high = float(x.min()), float(x.max())
    if low == high:
        raise DataError(
            f"its input is {low:g} in every row, so it has no spread. Add rows, set its arguments, or remove it."
        )
    return low, high


STATEFUL_TRANSFORMS: dict[str, Callable[..., Array]] = {
    "center": evaluate_center,
    "scale": evaluate_scale,
    "poly": evaluate_poly,
    "rbf": _make_local_basis(lambda z: np.exp(-0.5 * z**2)),
    "sigmoid": _make_local_basis(expit),
    "tanh": _make_local_basis(np.tanh),
    "fourier": evaluate_fourier,
    "bs": evaluate_b_splines,
    "cr": evaluate_natural_splines,
}
SPLINES = ("bs", "cr")
