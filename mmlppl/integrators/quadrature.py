"""Integrate a smooth density of up to two variables on a grid that adapts its bounds and spacing.

On a smooth density that has decayed at the edges, the trapezoid rule converges exponentially, so some
hundreds of nodes give ten digits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import eigh_tridiagonal

from mmlppl.arrays import Array, log_sum_exp
from mmlppl.errors import ModelError

LogDensity = Callable[[Array], Array]
"""Maps points, one to a row, to their log densities."""

MAX_DEPTH = 36.0  # nodes this many nats below the mode are dropped, but for a boundary one node wide
_MAX_NODE_COUNT = 4_000_000
_MAX_EXPANSION = 130.0


class NotIntegrable(ModelError):
    def __init__(self) -> None:
        super().__init__(
            "The posterior of a scale does not fall away, so it is improper or nearly so: these rows do not "
            "pin that scale down. Give it a known value or a tighter proper prior."
        )


@dataclass(frozen=True)
class Rule:
    """Nodes, and log weights that sum to one."""

    nodes: Array
    log_weights: Array
    is_boundary: Array
    """The outermost nodes. An integrand with mass on them needs a wider rule."""
    signs: Array
    """Alternating along each axis. An integrand whose signed sums do not cancel needs a finer rule."""

    @classmethod
    def from_weights(cls, nodes: Array, weights: Array) -> Rule:
        """For nodes that lie on no grid."""
        return cls(nodes, np.log(weights), np.zeros(len(weights), dtype=bool), np.zeros((len(weights), 0)))

    @cached_property
    def weights(self) -> Array:
        return np.exp(self.log_weights)


@dataclass(frozen=True)
class Grid:
    log_density: LogDensity
    axes: tuple[Array, ...]
    values: Array
    retained: Array
    is_boundary: Array

    @cached_property
    def log_integral(self) -> float:
        return float(log_sum_exp(self.values.ravel()) + np.log(_get_steps(self.axes)).sum())

    @cached_property
    def rule(self) -> Rule:
        values = self.values[self.retained]
        nodes, signs = _list_points(self.axes)[self.retained.ravel()], 1.0 - 2 * (np.argwhere(self.retained) % 2)
        return Rule(nodes, values - log_sum_exp(values), self.is_boundary[self.retained], signs)

    def compute_log_marginal(self, axis: int) -> Array:
        """The log of the weight on each node of one axis."""
        values = np.moveaxis(self.values, axis, 0)
        summed = log_sum_exp(values.reshape(len(values), -1))
        return summed - log_sum_exp(summed)

    def compute_quantile(self, axis: int, probability: Array) -> Array:
        return np.interp(probability, *self.compute_cdf(axis)[::-1])

    def compute_cdf(self, axis: int) -> tuple[Array, Array]:
        """Fine steps along one axis, and the probability below each."""
        from scipy.interpolate import CubicSpline

        nodes, log_weights = self.axes[axis], self.compute_log_marginal(axis)
        inside = np.flatnonzero(log_weights > -MAX_DEPTH)
        span = slice(max(inside[0] - 1, 0), inside[-1] + 2)
        fine = np.linspace(nodes[span][0], nodes[span][-1], 200 * len(nodes[span]))
        density = np.exp(CubicSpline(nodes[span], log_weights[span])(fine))
        area = np.concatenate([[0], np.cumsum(density[1:] + density[:-1])])
        return fine, area / area[-1]

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        """Exact draws, by rejection under an envelope that is constant on each cell."""
        if not self.axes:
            return np.empty((count, 0))
        ceiling = _compute_neighbourhood_max(self.values)[self.retained] + 0.25
        probabilities = np.exp(ceiling - log_sum_exp(ceiling))
        accepted_points = np.empty((0, len(self.axes)))
        while len(accepted_points) < count:
            cells = rng.choice(len(ceiling), 2 * count + 20, p=probabilities)
            points = self.rule.nodes[cells] + rng.uniform(-0.5, 0.5, (len(cells), len(self.axes))) * _get_steps(
                self.axes
            )
            accepted = -rng.exponential(size=len(cells)) < self.log_density(points) - ceiling[cells]
            accepted_points = np.vstack([accepted_points, points[accepted]])
        return accepted_points[:count]

    def build_gauss_rule(self, inner: int, outer: int) -> Rule:
        """A Gauss rule for this very density, with ``outer`` nodes along the last of two axes.

        It suits an integrand that barely varies.
        """
        last = len(self.axes) - 1
        nodes, weights = compute_gauss_rule(
            self.axes[last], self.compute_log_marginal(last), outer if last else 2 * inner - 2
        )
        nodes = nodes[:, None]
        if last:
            values = self.log_density(_list_points((self.axes[0], nodes[:, 0]))).reshape(-1, len(nodes))
            conditional_rules = [
                compute_gauss_rule(self.axes[0], column - log_sum_exp(column), inner) for column in values.T
            ]
            nodes = np.array([(x, y) for (xs, _), (y,) in zip(conditional_rules, nodes, strict=True) for x in xs])
            weights = np.concatenate([w * ws for (_, ws), w in zip(conditional_rules, weights, strict=True)])
        return Rule.from_weights(nodes, weights)


def integrate_on_grid(log_density: LogDensity, low: Array, high: Array, tilts: Array | None = None) -> Grid:
    """Locate the density's mass, starting from the box ``low`` to ``high``, and resolve it.

    Far out along an axis the grid also covers the density times exp(tilt · x), for the sake of moments.
    """
    dimension = len(low)
    if not dimension:
        return Grid(log_density, (), log_density(np.empty((1, 0))).reshape(()), np.array(True), np.array(False))
    low, high, step = np.array(low, dtype=float), np.array(high, dtype=float), np.full(dimension, 0.75)
    tilts = np.zeros(dimension) if tilts is None else tilts
    floor, ceiling, max_step = low - _MAX_EXPANSION, high + _MAX_EXPANSION, 0.2 if dimension == 1 else 0.3
    for _ in range(200):
        counts = np.ceil((high - low) / step).astype(int) + 1
        if counts.prod() > _MAX_NODE_COUNT or (low < floor).any() or (high > ceiling).any():
            break
        axes = tuple(start + h * np.arange(count) for start, h, count in zip(low, step, counts, strict=True))
        with np.errstate(all="ignore"):
            values = np.fmax(log_density(_list_points(axes)).reshape(counts), -1e300)
        curvatures = [_compute_curvature(values, axis) for axis in range(dimension)]
        depth = values.max() - values
        for axis, mode_index in enumerate(np.unravel_index(values.argmax(), values.shape)):
            rise = tilts[axis] * np.maximum(axes[axis] - axes[axis][mode_index], 0)
            depth = depth - rise.reshape([-1] + [1] * (dimension - 1 - axis))
        # A narrow mode may lie between nodes, but their curvature bounds its excess over them.
        candidates = np.argwhere(depth - sum(curvatures) / 8 < MAX_DEPTH)
        first, last = candidates.min(axis=0), candidates.max(axis=0)
        certain, margin = np.argwhere(depth < MAX_DEPTH), np.minimum((last - first + 8) * step, 30)
        open_below, open_above = certain.min(axis=0) == 0, certain.max(axis=0) == counts - 1
        high = low + np.minimum(last + 1, counts - 1) * step + open_above * margin
        low = low + np.maximum(first - 1, 0) * step - open_below * margin
        weights = np.exp(values - log_sum_exp(values.ravel()))
        curvature = np.array([(weights * local_curvature).sum() for local_curvature in curvatures])
        imbalance = np.array([abs(2 * np.moveaxis(weights, axis, 0)[::2].sum() - 1) for axis in range(dimension)])
        coarse = (step > max_step) | (curvature > 0.45) | (imbalance > 3e-4)
        if open_below.any() or open_above.any():
            continue
        if not coarse.any():
            retained = _compute_neighbourhood_max(depth < MAX_DEPTH)
            return Grid(log_density, axes, values, retained, retained & (depth >= MAX_DEPTH))
        shrink = np.clip(np.sqrt(0.35 / np.maximum(curvature, 1e-9)), 0.125, 0.7)
        step = np.where(coarse, np.minimum(step * shrink, max_step), step)
    raise NotIntegrable


def maximize_in_box(log_density: LogDensity, low: Array, high: Array) -> Array:
    """Return the maximiser, by a scan of the box and then a simplex search from the best node."""
    from scipy.optimize import minimize

    points = _list_points(tuple(np.arange(start, stop, 0.4) for start, stop in zip(low, high, strict=True)))
    start = points[np.nanargmax(log_density(points))]
    simplex = np.vstack([start, start + 0.3 * np.eye(len(start))])
    return minimize(
        lambda point: -log_density(point[None])[0],
        start,
        method="Nelder-Mead",
        bounds=list(zip(low - 12, high + 12, strict=True)),
        options={"initial_simplex": simplex, "xatol": 1e-8, "fatol": np.inf, "maxiter": 2000},
    ).x


def _list_points(axes: tuple[Array, ...]) -> Array:
    if not axes:
        return np.empty((1, 0))
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))


def _get_steps(axes: tuple[Array, ...]) -> Array:
    return np.array([(axis[-1] - axis[0]) / (len(axis) - 1) for axis in axes])


def _compute_neighbourhood_max(values: Array) -> Array:
    for axis in range(values.ndim):
        before, values = np.moveaxis(values, axis, 0), values.copy()
        after = np.moveaxis(values, axis, 0)
        after[1:] = np.maximum(after[1:], before[:-1])
        after[:-1] = np.maximum(after[:-1], before[1:])
    return values


def _compute_curvature(values: Array, axis: int) -> Array:
    """Return the negative second difference at each node, or 0 where it is convex."""
    local_curvature = np.zeros_like(values)
    np.moveaxis(local_curvature, axis, 0)[1:-1] = np.moveaxis(np.maximum(-np.diff(values, 2, axis=axis), 0), axis, 0)
    return np.where(local_curvature < 1e290, local_curvature, 0)


def compute_gauss_rule(nodes: Array, log_weights: Array, size: int) -> tuple[Array, Array]:
    """The Gauss rule of a discrete distribution, by Lanczos, in a variable that makes both tails short."""
    weights = np.exp(log_weights)
    centre = weights @ nodes
    squashed = np.tanh((nodes - centre) / 2)
    vectors, diagonal, off_diagonal = [np.sqrt(weights)], [], []
    for _ in range(min(size, int((log_weights > -25).sum()))):
        next_vector = squashed * vectors[-1]
        diagonal.append(vectors[-1] @ next_vector)
        for _ in range(2):
            next_vector = next_vector - (np.array(vectors) @ next_vector) @ np.array(vectors)
        off_diagonal.append(np.linalg.norm(next_vector))
        vectors.append(next_vector / (off_diagonal[-1] or 1.0))
    eigenvalues, eigenvectors = eigh_tridiagonal(np.array(diagonal), np.array(off_diagonal[:-1]))
    return centre + 2 * np.arctanh(np.clip(eigenvalues, -1 + 1e-15, 1 - 1e-15)), np.maximum(
        eigenvectors[0] ** 2, 1e-300
    )
