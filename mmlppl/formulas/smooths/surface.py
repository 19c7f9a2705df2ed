"""``s(x, z)``: a thin plate spline, which is isotropic in the variables' own units."""

import numpy as np
from scipy.linalg import null_space
from scipy.special import xlogy

from mmlppl.arrays import Array, select_spaced_indices
from mmlppl.errors import DataError, ModelError, require_count
from mmlppl.formulas.bases import State
from mmlppl.formulas.smooths.base import MAX_KNOT_COUNT, MIN_KNOT_COUNT, SmoothKind

_DEFAULT_KNOT_COUNT, _MAX_SAMPLE_SIZE = 100, 5000
_MAX_SD_RATIO = 20
"""Beyond this the variables cannot share a unit, and an isotropic spline would ignore the smaller."""


def evaluate_surface(x: Array, state: State, training: Array, k: int | None = None) -> Array:
    """Return thin plate splines on ``k`` knots, without the plane, such that Σ coef² ∝ the bending energy."""
    if x.shape[1] != 2:
        raise ModelError("a smooth has one or two variables. For more, use gp(x, z, w).")
    if not state:
        points = np.unique(training, axis=0)
        points = points[select_spaced_indices(len(points), _MAX_SAMPLE_SIZE)]
        k = (
            min(_DEFAULT_KNOT_COUNT, len(points))
            if k is None
            else require_count("k", k, MIN_KNOT_COUNT, MAX_KNOT_COUNT)
        )
        centre, scale = points.mean(axis=0), np.sqrt(points.var(axis=0).sum()) or 1.0
        if len(points) < max(k, MIN_KNOT_COUNT) or np.linalg.matrix_rank(points - centre) < 2:
            raise DataError(
                f"it needs {max(k, MIN_KNOT_COUNT)} distinct points that are not on one line, but has {len(points)} "
                "points. Lower k, or smooth one variable."
            )
        if (sds := points.std(axis=0)).max() > _MAX_SD_RATIO * sds.min():
            scale = np.sqrt(2) * sds
        points = (points - centre) / scale
        knots = _place_knots(points, k)
        state.update(
            centre=centre, scale=np.broadcast_to(scale, 2).copy(), knots=knots, weights=_compute_weights(knots, points)
        )
    return _build_raw_basis((x - state["centre"]) / state["scale"], state["knots"]) @ state["weights"]


def _place_knots(points: Array, count: int) -> Array:
    """Take the farthest point in turn, and then move each knot to the mean of the points nearest to it."""
    from scipy.cluster.vq import kmeans2

    indices, distances = [], (points**2).sum(axis=1)
    for _ in range(count):
        indices.append(int(distances.round(9).argmax()))
        squares = ((points - points[indices[-1]]) ** 2).sum(axis=1)
        distances = squares if len(indices) == 1 else np.minimum(distances, squares)
    return kmeans2(points, points[indices], iter=1, minit="matrix")[0]


def _build_raw_basis(points: Array, knots: Array) -> Array:
    """A radial function at each knot, and then a plane."""
    squares = ((points[:, None] - knots) ** 2).sum(axis=2)
    return np.column_stack([xlogy(squares, squares), np.ones(len(points)), points])


def _compute_weights(knots: Array, points: Array) -> Array:
    """From the raw basis to columns that are orthogonal to a plane at ``points``, with a total variance of 1."""
    radial, plane = np.hsplit(_build_raw_basis(knots, knots), [len(knots)])
    constrained = null_space(plane.T)
    energies, axes = np.linalg.eigh(constrained.T @ radial @ constrained)
    weights = constrained @ axes / np.sqrt(np.maximum(energies, 1e-12 * energies[-1]))
    radial, plane = np.hsplit(_build_raw_basis(points, knots), [len(knots)])
    planar = np.linalg.lstsq(plane, radial @ weights)[0]
    return np.vstack([weights, -planar]) * np.sqrt(len(points)) / np.linalg.norm(radial @ weights - plane @ planar)


KIND = SmoothKind(None, evaluate_surface, has_linear_part=True)
