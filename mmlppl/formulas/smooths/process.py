"""``gp(x, ...)``: the columns that give a Gaussian process from its values at some knots.

They interpolate as the kernel does at reference length scales, at which their effects are independent. At the knots the
process is exact for any length scales. Further columns restore the variance that the knots leave away from the rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import gammaincinv, ndtri

from mmlppl.arrays import Array, select_spaced_indices
from mmlppl.errors import DataError, ModelError, require_choice, require_count, require_positive
from mmlppl.formulas.bases import State
from mmlppl.formulas.smooths.base import MIN_KNOT_COUNT, SmoothKind

MAX_VARIABLE_COUNT, MAX_KNOT_COUNT = 5, 2000
DEFAULT_MAX_KNOT_COUNT, INITIAL_KNOT_COUNT = 500, 60
REMAINDER_COUNT = 32
"""The number of columns for the variance that the knots leave."""
_MAX_CANDIDATE_COUNT = 5000
_OUTER_KNOT_COUNT, _OUTER_TOLERANCE = 16, 0.01
"""For each variable: knots beyond the rows and in their gaps."""


class Kernel(NamedTuple):
    correlate: Callable[[Array], Array]
    """A function of the distance in length scales."""
    smoothness: float
    """Matérn's ν."""
    pymc_name: str


def _correlate_matern52(distances: Array) -> Array:
    scaled = np.sqrt(5) * distances
    return (1 + scaled * (1 + scaled / 3)) * np.exp(-scaled)


KERNELS = {
    "matern52": Kernel(_correlate_matern52, 2.5, "Matern52"),
    "exponential": Kernel(lambda distances: np.exp(-distances), 0.5, "Matern12"),
    "rbf": Kernel(lambda distances: np.exp(-(distances**2) / 2), 1e6, "ExpQuad"),
}


@dataclass(frozen=True)
class ProcessBasis:
    """Its fields are the state of a call to ``gp``."""

    kernel: str
    extents: Array
    """Each variable's range."""
    length_scales: Array
    is_known: bool
    knot_count: int | None
    """As the user gave it."""
    knots: Array
    omitted: float = 0.0
    """The largest fraction of the process's variance that the knots leave at a training row."""
    error: float = 0.0
    """The mean variance that they leave, relative to a row's noise."""

    @property
    def jitter(self) -> float:
        return 1e-12 if self.is_known else 1e-8

    def correlate(self, first: Array, second: Array, length_scales: Array) -> Array:
        from scipy.spatial.distance import cdist

        distances = cdist((first - second[0]) / length_scales, (second - second[0]) / length_scales)
        return KERNELS[self.kernel].correlate(
            np.minimum(distances, 20 if self.kernel == "rbf" else 100)
        )  # no subnormals

    def factorise(self, length_scales: Array) -> Array:
        """Return the lower Cholesky factor of the knots' correlations."""
        correlations = self.correlate(self.knots, self.knots, length_scales)
        return np.linalg.cholesky(correlations + self.jitter * np.eye(len(correlations)))

    @cached_property
    def reference_root(self) -> Array:
        return self.factorise(self.length_scales)

    def interpolate(self, x: Array) -> tuple[Array, Array]:
        """Return the knots' columns, and the fraction of the variance that they leave in each row."""
        correlations = self.correlate(x, self.knots, self.length_scales)
        columns = solve_triangular(self.reference_root, correlations.T, lower=True, check_finite=False).T
        return columns, np.maximum(1 - np.einsum("ij,ij->i", columns, columns), 0)

    def build_columns(self, x: Array) -> Array:
        """The remainder is a Fourier series less its interpolant (Wilson et al., 2020), with the right variance."""
        columns, unexplained = self.interpolate(x)
        remainder, rows = np.zeros((len(x), REMAINDER_COUNT)), unexplained > self.omitted
        if rows.any():
            at_knots = solve_triangular(self.reference_root, self._build_waves(self.knots), lower=True)
            waves = self._build_waves(x[rows]) - columns[rows] @ at_knots
            remainder[rows] = waves * np.sqrt((unexplained[rows] - self.omitted) / (waves**2).sum(axis=1))[:, None]
        return np.hstack([columns, remainder])

    def _build_waves(self, x: Array) -> Array:
        """Their frequencies are quantiles of the kernel's spectrum, which is a Student-t."""
        uniforms, smoothness = _build_lattice(REMAINDER_COUNT // 2, x.shape[1] + 1), KERNELS[self.kernel].smoothness
        uniforms[:, 0] = (1 + uniforms[:, 0]) / 2  # opposite frequencies give the same waves
        frequencies = ndtri(uniforms[:, :-1]) * np.sqrt(smoothness / gammaincinv(smoothness, uniforms[:, -1:]))
        phases = (x - self.knots[0]) / self.length_scales @ frequencies.T
        return np.hstack([np.cos(phases), np.sin(phases)])


def _build_lattice(count: int, dimension: int) -> Array:
    steps = np.append(1 / count, np.sqrt([2, 3, 5, 7, 11])[: dimension - 1])
    return (np.arange(count)[:, None] + 0.5) * steps % 1


def _select_pivots(
    basis: ProcessBasis, points: Array, scales: Array, max_count: int, tolerance: float, fixed: Array
) -> Array:
    """After ``fixed``, take the least explained point in turn, until the mean unexplained variance is ``tolerance``."""
    points = np.vstack([fixed, points])
    unexplained, columns, pivots = np.ones(len(points)), np.empty((len(fixed) + max_count, len(points))), []
    for count in range(len(columns)):
        if count >= max(len(fixed), MIN_KNOT_COUNT) and unexplained[len(fixed) :].mean() < tolerance:
            break
        pivots.append(pivot := count if count < len(fixed) else int(np.log(unexplained + 1e-300).round(5).argmax()))
        covariances = basis.correlate(points, points[[pivot]], scales)[:, 0] - columns[:count, pivot] @ columns[:count]
        columns[count] = covariances / np.sqrt(unexplained[pivot] + 1e-8)
        unexplained = np.maximum(unexplained - columns[count] ** 2, 0)
    return points[list(dict.fromkeys(pivots))]


def place_knots(basis: ProcessBasis, training: Array, max_count: int, tolerance: float, margin: float = 1.0) -> State:
    """Return the state with knots for length scales ``margin`` times shorter. A ``tolerance`` of 0 uses every row."""
    points = np.unique(training, axis=0)
    knots = candidates = points[select_spaced_indices(len(points), _MAX_CANDIDATE_COUNT)]
    scales, max_count = basis.length_scales, basis.knot_count or max_count
    if len(points) > max_count or (tolerance and not basis.knot_count):
        tolerance = 0 if basis.knot_count else tolerance
        knots = _select_pivots(
            basis, candidates, scales / margin, min(max_count, len(points)), max(tolerance, 1e-7), points[:0]
        )
    if not basis.is_known:
        reach, dimension = np.minimum(4 * scales, 8 * basis.extents), points.shape[1]
        box = points.min(axis=0) - reach + _build_lattice(400, dimension) * (basis.extents + 2 * reach)
        knots = _select_pivots(basis, box, scales, _OUTER_KNOT_COUNT * dimension, _OUTER_TOLERANCE**2, knots)
    state: State = {field.name: getattr(basis, field.name) for field in fields(basis)} | {"knots": knots}
    return state | {"omitted": 1.01 * float(ProcessBasis(**state).interpolate(candidates)[1].max()) + 10 * basis.jitter}


def evaluate_process(
    x: Array,
    state: State,
    training: Array,
    kernel: str = "matern52",
    length_scale: float | list[float] | None = None,
    k: int | None = None,
) -> Array:
    if not state:
        require_choice("kernel", kernel, list(KERNELS))
        training = training.reshape(len(training), -1)
        if training.shape[1] > MAX_VARIABLE_COUNT:
            raise ModelError(f"it has {training.shape[1]} variables, and the limit is {MAX_VARIABLE_COUNT}.")
        extents = np.ptp(training, axis=0)
        if not extents.all() or len(np.unique(training, axis=0)) < MIN_KNOT_COUNT:
            raise DataError(f"each variable must vary, over {MIN_KNOT_COUNT} or more distinct points. Use a factor.")
        scales = extents / 4 if length_scale is None else _validate_length_scales(length_scale, len(extents))
        k = k if k is None else require_count("k", k, MIN_KNOT_COUNT, MAX_KNOT_COUNT)
        basis = ProcessBasis(kernel, extents, scales, length_scale is not None, k, training[:1])
        state.update(place_knots(basis, training, INITIAL_KNOT_COUNT * len(extents), 0.0, margin=4))
    return ProcessBasis(**state).build_columns(x.reshape(len(x), len(state["extents"])))


def _validate_length_scales(value: object, count: int) -> Array:
    values = value if isinstance(value, list) else [value] * count
    if len(values) != count:
        raise ModelError(f"length_scale must be a number, or a list with one for each of the {count} variables.")
    return np.array([require_positive("length_scale", entry) for entry in values])


KIND = SmoothKind(None, evaluate_process, has_linear_part=False)
