"""The likelihood with nested group effects integrated out, cluster by cluster, by adaptive lattice rules."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Literal, NamedTuple

import numpy as np

from mmlppl.arrays import Array
from mmlppl.errors import require_not_none
from mmlppl.integrators.lattice import CENTRE_RULE, LatticeRule, sample_shifts
from mmlppl.latent.laplace import LaplaceIntegrand
from mmlppl.latent.levels.clusters import ClusterIntegral, Integral, RowFunction
from mmlppl.latent.levels.nesting import Nesting, Tile

type Mode = Literal["mean", "sample", "smooth"]
type Statistic = Callable[[Array, Array, Array, dict[str, Array]], Array]
"""From the rows' log densities, and the likelihood's ``y``, ``linear`` and other arguments, to values for each row."""

_CHUNK_SIZE, _PERMUTATION_COUNT = 49_152, 64
_MAX_NODE_COUNT = 400
"""For each row, over all layers."""
_CHEAP_NODE_COUNT = 4
"""Beyond this, more draws cost less than more nodes, so the target is relaxed."""
_MAX_SINGLE_PRECISION_ERROR, _MAX_SINGLE_PRECISION_EXPONENT = 0.002, 15


class Marginal(NamedTuple):
    log_likelihood: Array
    effects: Array
    statistics: Array
    """Statistic by row by draw."""


class LevelIntegrator:
    """Its methods take a row of points and of the ``nesting``'s outer effects for each draw."""

    def __init__(
        self, nesting: Nesting, integrand: LaplaceIntegrand, rng: np.random.Generator, rules: Sequence[LatticeRule] = ()
    ) -> None:
        self.nesting, self.integrand, self.rng = nesting, integrand, rng
        self.rules = list(rules) or [LatticeRule()] * len(nesting.groupings)
        observations, (point, effects, derivatives) = integrand.observations, integrand.expansion
        y, linear, arguments = observations.compute_arguments(point[None], effects[None])
        scores, information = observations.split_derivatives(derivatives[..., None])
        scores = scores[: len(observations.predictors)]
        diagonals = np.einsum("kk...->k...", information)[: len(scores)]
        floors = 1e-30 * np.minimum(diagonals.reshape(len(scores), -1).max(axis=1), 1).clip(1e-70)  # in any unit
        self._informations = np.clip(diagonals.T, floors, 1e200).T
        self._targets = scores / self._informations + self._list_predictors(linear, arguments)
        with np.errstate(all="ignore"):  # NumPy's exp and log are several times faster in single precision
            single, double = (
                self._evaluate_rows(*_cast_arguments(dtype, y, linear, arguments), None, [0.0] * len(scores))[0]
                for dtype in (np.float32, np.float64)
            )
            errors = single - double
        is_precise = abs(errors.sum()) + np.linalg.norm(errors) < _MAX_SINGLE_PRECISION_ERROR
        is_in_range = abs(np.log10(self._informations.mean())) < _MAX_SINGLE_PRECISION_EXPONENT
        self._dtype = np.float32 if is_precise and is_in_range else np.float64

    def _list_predictors(self, linear: Array, arguments: dict[str, Array]) -> list[Array]:
        names, parameters = self.integrand.observations.auxiliary, self.integrand.observations.parameter_indices
        return [linear, *(np.log(arguments[name]) if name in parameters else arguments[name] for name in names)]

    def iter_clusters(
        self, tile: Tile, points: Array, outer: Array, statistic: Statistic | None = None, is_double: bool = False
    ) -> Iterator[tuple[slice, ClusterIntegral, RowFunction]]:
        """Yield chunks of draws, each with its Gaussian approximation and its rows' likelihood."""
        step, dtype = max(4, _CHUNK_SIZE // len(tile.rows)), np.float64 if is_double else self._dtype
        (informations, *other_informations), targets = self._informations[:, tile.rows], self._targets[:, tile.rows]
        noise_precisions = self.integrand.compute_noise_sd(points) ** -2
        for start in range(0, len(points), step):
            draws = slice(start, start + step)
            y, linear, arguments = _cast_arguments(
                dtype, *tile.observations.compute_arguments(points[draws], outer[draws])
            )
            predictors = zip(targets.astype(dtype), self._list_predictors(linear, arguments), strict=True)
            precisions = [np.multiply(informations, noise_precisions[draws], dtype=dtype)]
            precisions += [np.broadcast_to(values.astype(dtype), linear.shape) for values in other_informations]
            prior = self.integrand.prior.build_gaussian(points[draws])
            cluster = ClusterIntegral(tile, prior, precisions, [target - values for target, values in predictors])
            yield draws, cluster, partial(self._evaluate_rows, y, linear, arguments, statistic)

    def _evaluate_rows(
        self,
        y: Array,
        linear: Array,
        arguments: dict[str, Array],
        statistic: Statistic | None,
        additions: list[Array | float],
    ) -> tuple[Array, Array | None]:
        observations, linear = self.integrand.observations, linear + additions[0]
        for name, addition in zip(observations.auxiliary, additions[1:], strict=True):
            if name in observations.parameter_indices:
                arguments = arguments | {name: arguments[name] * np.exp(addition, dtype=linear.dtype)}
            else:
                arguments = arguments | {name: arguments[name] + addition}
        log_densities = observations.likelihood.log_density(y, linear, **arguments)
        return log_densities, statistic and statistic(log_densities, y, linear, arguments)

    def integrate_tile(
        self, tile: Tile, points: Array, outer: Array, statistic: Statistic | None = None, mode: Mode = "mean"
    ) -> Integral:
        """``mode`` is ``"sample"`` to draw the effects, or ``"smooth"`` to give every draw the same nodes."""
        parts, seed = [], self.rng.integers(2**63)
        rng = np.random.default_rng(seed)
        with np.errstate(all="ignore"):
            for draws, cluster, function in self.iter_clusters(tile, points, outer, statistic, mode == "smooth"):
                count = 1 if mode == "smooth" else len(points[draws])
                rng = np.random.default_rng(seed) if mode == "smooth" else rng
                shifts, selectors = (partial(sample, rng, count) for sample in (_sample_shifts, _sample_strata))
                parts.append(
                    cluster.integrate_effects(function, self.rules, shifts, selectors if mode == "sample" else None)
                )
        log_values, effects, statistics = zip(*parts, strict=True)
        return Integral(
            np.hstack(log_values),
            [np.concatenate(values, axis=-1) for values in zip(*effects, strict=True)],
            statistic and np.concatenate(statistics, axis=-1),
        )

    def average_statistic(self, tile: Tile, points: Array, effects: Array, statistic: Statistic) -> Array:
        """Over the nodes of the only layer, which pass through the posterior draws ``effects``.

        An average over random nodes is a ratio of two estimates, and is biased. This one is not (Andrieu et al., 2010).
        """
        level_effects, parts = effects.T[tile.layers[0].effect_indices], []
        with np.errstate(all="ignore"):
            for draws, cluster, function in self.iter_clusters(tile, points, effects[:, self.nesting.outer], statistic):
                shifts = self.rules[0].compute_shifts(cluster.standardise_effects(level_effects[..., draws]))
                integral = cluster.integrate_effects(function, self.rules, lambda *_: shifts, None)  # noqa: B023
                parts.append(require_not_none(integral.statistics))
        return np.concatenate(parts, axis=-1)

    def integrate_rows(
        self, points: Array, outer: Array, statistic: Statistic | None = None, mode: Mode = "mean"
    ) -> Marginal:
        """As ``integrate_tile``, for all rows. The effects of a level that has no rows come from its prior."""
        layout, statistics = self.nesting.layout, []
        effects, log_likelihood = np.zeros((len(points), layout.size)), np.zeros(len(points))
        if mode == "sample" and self.nesting.has_empty_levels:
            effects = self.integrand.prior.sample_effects(points, self.rng)
        effects[:, self.nesting.outer] = outer
        for tile in self.nesting.tiles:
            integral = self.integrate_tile(tile, points, outer, statistic, mode)
            log_likelihood += integral.log_values.sum(axis=0)
            for layer, values in zip(tile.layers, integral.effects, strict=True):
                effects.T[layer.effect_indices] = values
            statistics += [require_not_none(integral.statistics)] if statistic else []
        by_row = np.concatenate(statistics, axis=1)[:, self.nesting.row_positions] if statistic else np.empty(0)
        return Marginal(log_likelihood, effects, by_row)

    def _estimate_variance(self, rules: list[LatticeRule], point: Array, outer: Array) -> float:
        """Of the log likelihood's estimate, extrapolated from up to four tiles."""
        self.rules, tiles = rules, self.nesting.tiles[:: len(self.nesting.tiles) // 4 + 1]
        count = int(np.clip(1200 // sum(len(tile.layers[0].first_rows) for tile in tiles), 4, 24))
        points, outer = np.tile(point, (count, 1)), np.tile(outer, (count, 1))
        with np.errstate(all="ignore"):
            total = sum(self.integrate_tile(tile, points, outer).log_values.var(axis=1, ddof=1).sum() for tile in tiles)
        return float(np.fmin(total, 1e100)) * _count_rows(self.nesting.tiles) / _count_rows(tiles)

    def refine_rules(self, point: Array, outer: Array, target: float) -> None:
        """Add nodes to each layer, from the innermost, until the variance is near ``target``."""
        rules = list(self.rules)
        for depth in reversed(range(len(rules))):
            fixed, inner = [CENTRE_RULE] * depth, rules[depth + 1 :]
            dimension = len(self.nesting.groupings[depth].values)
            variance = self._estimate_variance([*fixed, *rules[depth:]], point, outer)
            layer_target = target * 3**depth  # the nodes of each enclosing layer average its error
            while variance > layer_target * max(1, count_nodes(rules[depth:]) / _CHEAP_NODE_COUNT) ** 0.5:
                candidates = rules[depth].list_refinements(dimension)
                if not (candidates := [rule for rule in candidates if count_nodes([rule, *inner]) <= _MAX_NODE_COUNT]):
                    break
                variances = [self._estimate_variance([*fixed, rule, *inner], point, outer) for rule in candidates]
                variance, rules[depth] = min(zip(variances, candidates, strict=True))
        self.rules = rules


def _count_rows(tiles: list[Tile]) -> int:
    return sum(len(tile.rows) for tile in tiles)


def count_nodes(rules: list[LatticeRule]) -> int:
    return prod(rule.node_count for rule in rules)


def _cast_arguments(
    dtype: type, y: Array, linear: Array, arguments: dict[str, Array]
) -> tuple[Array, Array, dict[str, Array]]:
    return y.astype(dtype), linear.astype(dtype), {name: values.astype(dtype) for name, values in arguments.items()}


def _sample_shifts(rng: np.random.Generator, draw_count: int, dimension: int, level_count: int) -> Array:
    return sample_shifts(rng, (dimension, level_count, draw_count))


def _sample_strata(rng: np.random.Generator, draw_count: int, dimension: int, level_count: int) -> Array:
    """Each level's draws cover the unit interval evenly, which makes its posterior mean more accurate."""
    strata = rng.permuted(np.tile(np.arange(draw_count, dtype=np.float32), (_PERMUTATION_COUNT, 1)), axis=1)
    values = strata[rng.integers(_PERMUTATION_COUNT, size=(dimension, level_count))] / draw_count
    values += rng.random((dimension, level_count, 1), np.float32)
    return values - np.floor(values)
