"""Proportional hazards with a smooth baseline, which makes it a full likelihood for the times."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy.linalg import helmert

from mmlppl.arrays import Array, Draws
from mmlppl.likelihoods.base import AncillaryPrior, sum_logs
from mmlppl.likelihoods.reparameterised import Coords, Reparameterised
from mmlppl.likelihoods.weibull import TIME_SUPPORT

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

_DEGREE, _MAX_KNOT_COUNT = 2, 8
_STEP_SD, _TREND_SD = 0.6, 0.5
"""The log coefficients are a random walk with a shared drift."""
_GRID_POINTS_PER_KNOT = 64


@dataclass(frozen=True, repr=False)
class Cox(Reparameterised):
    """The hazard is exp(linear) times a baseline. A coefficient is the logarithm of a hazard ratio.

    In u = (t / unit) ** power, the baseline is a quadratic spline with positive coefficients, and constant beyond the
    last of the ``knots``. Equal coefficients give a Weibull. The intercept is the mean of their logarithms, and the
    ancillary effects are contrasts of those.
    """

    knots: tuple[float, ...] = ()
    power: float = 1.0
    unit: float = 1.0

    link: ClassVar[str] = "log"
    support: ClassVar[str] = TIME_SUPPORT
    statistic: ClassVar[str] = "median"
    ratio_name: ClassVar[str] = "hazard ratio"
    has_pymc_distribution: ClassVar[bool] = False

    def learn_baseline(self, times: Array, is_event: Array, entries: Array) -> Self:
        """Each knot is the mean of several events, so that a saved fit holds no row's time."""
        events, largest = np.sort(times[is_event]), times.max()
        power = float(np.clip(np.pi / np.sqrt(6) / (np.log(events).std() or 1.0), 0.2, 20))
        exposure = np.sum((times / largest) ** power - (entries / largest) ** power)
        unit = float(largest * (exposure / len(events)) ** (1 / power))
        knot_count = int(np.clip(np.cbrt(len(events)) + 0.5, 2, _MAX_KNOT_COUNT))
        blocks = np.array_split((events / unit) ** power, min(2 * knot_count, len(events)))[::-2]
        knots = np.unique([float(f"{block.mean():.9g}") for block in blocks])
        return replace(self, knots=tuple(knots.tolist()), power=power, unit=unit)

    @cached_property
    def _splines(self) -> tuple[Any, Any]:
        """The basis, and its integral from zero."""
        from scipy.interpolate import BSpline

        knots = np.pad([0, *self.knots], _DEGREE, mode="edge")
        basis = BSpline(knots, np.eye(len(self.knots) + _DEGREE), _DEGREE)
        return basis, basis.antiderivative()

    @cached_property
    def _contrasts(self) -> Array:
        return helmert(len(self.knots) + _DEGREE)

    @property
    def null_predictors(self) -> Array:
        return np.zeros(1)

    @property
    def ancillary_prior(self) -> AncillaryPrior:
        size = len(self._contrasts)
        steps = np.linalg.cholesky(_STEP_SD**2 * np.eye(size) + _TREND_SD**2)
        return AncillaryPrior(np.zeros(size), self._contrasts @ np.tri(size + 1, size, -1) @ steps)

    def list_variables(self, terms: list[str]) -> dict[str, Coords]:
        labels = [str(number + 1) for number in range(len(self.knots) + _DEGREE)]
        return {"coef": {"term": terms[1:]}, "baseline": {"spline": labels}}

    def build_variables(self, coefs: Sequence[Any], ancillary: Any) -> dict[str, Any]:
        return {"coef": coefs[0][..., 1:], "baseline": ancillary @ self._contrasts + coefs[0][..., :1]}

    def invert_variables(self, draws: Draws) -> tuple[list[Array], Array]:
        baseline = draws["baseline"]
        return [np.column_stack([baseline.mean(axis=1), draws["coef"]])], baseline @ self._contrasts.T

    def _build_hazard_basis(self, y: Array) -> Array:
        times = np.ravel(y).astype(float)
        scaled = (times / self.unit) ** self.power
        return self._splines[0](np.minimum(scaled, self.knots[-1])) * (self.power * scaled / times)[:, None]

    def _build_cumulative_basis(self, y: Array) -> Array:
        scaled = np.minimum(np.maximum(np.ravel(y) / np.float64(self.unit), 0), 1e12) ** self.power
        basis = self._splines[1](np.minimum(scaled, self.knots[-1]))
        basis[:, -1] += np.maximum(scaled - self.knots[-1], 0)
        return basis

    def _combine_splines(self, basis: Array, ancillary: Array) -> Array:
        return (basis @ np.exp(self._contrasts.T @ ancillary)).astype(ancillary.dtype, copy=False)

    def log_density(self, y: Array, linear: Array, ancillary: Array) -> Array:
        log_baseline = np.log(self._combine_splines(self._build_hazard_basis(y), ancillary))
        return log_baseline + linear + self.log_sf(y, linear, ancillary)

    def total_log_density(self, y: Array, linear: Array, **parameters: Any) -> Array:
        baseline = self._combine_splines(self._build_hazard_basis(y), **parameters)
        return sum_logs(baseline) + linear.sum(axis=0) + self.log_sf(y, linear, **parameters).sum(axis=0)

    def log_sf(self, y: Array, linear: Array, ancillary: Array) -> Array:
        return self._combine_splines(-self._build_cumulative_basis(y), ancillary) * np.exp(linear)

    def cdf(self, y: Array, linear: Array, ancillary: Array) -> Array:
        return -np.expm1(self.log_sf(y, linear, ancillary))

    def allows(self, y: Array, linear: Array, **parameters: Any) -> Array:
        return y > 0

    def invert_baseline(self, cumulative_hazards: Array, ancillary: Array) -> Array:
        """Return the times at which the baseline reaches ``cumulative_hazards``, whose last axis is of the draws."""
        edges = [0, *self.knots]
        grid = np.interp(
            np.linspace(0, len(self.knots), _GRID_POINTS_PER_KNOT * len(self.knots) + 1), range(len(edges)), edges
        )
        weights = np.exp(self._contrasts.T @ ancillary.reshape(len(ancillary), -1)).T
        by_draw = cumulative_hazards.reshape(-1, len(weights)).T
        scaled = [
            np.interp(targets, cumulative, grid) + np.maximum(targets - cumulative[-1], 0) / last_weight
            for targets, cumulative, last_weight in zip(
                by_draw, weights @ self._splines[1](grid).T, weights[:, -1], strict=True
            )
        ]
        return self.unit * np.transpose(scaled).reshape(cumulative_hazards.shape) ** (1 / self.power)

    def distribution(self, linear: Array, ancillary: Array) -> Any:
        return _FrozenCox(self, linear, ancillary)

    def moments(self, linear: Array, ancillary: Array) -> tuple[Array, Array]:
        """The median and a squared scale, since a mean would rest on the hazard beyond the last event."""
        median = self.distribution(linear, ancillary).isf(0.5)
        return median, (median / self.power) ** 2

    def to_pymc(self, linear: TensorVariable, **parameters: Any) -> TensorVariable:
        raise NotImplementedError("The spline baseline is a potential: see log_density_graph.")

    def _build_baseline_graph(self, basis: Array, ancillary: TensorVariable) -> TensorVariable:
        import pytensor.tensor as pt

        return pt.constant(basis) @ pt.exp(ancillary @ self._contrasts)

    def log_sf_graph(self, y: TensorVariable, linear: TensorVariable, **parameters: Any) -> TensorVariable:
        basis = self._build_cumulative_basis(y.eval(mode="FAST_COMPILE"))
        return -linear.exp() * self._build_baseline_graph(basis, parameters["ancillary"])

    def log_cdf_graph(self, y: TensorVariable, linear: TensorVariable, **parameters: Any) -> TensorVariable:
        import pytensor.tensor as pt

        return pt.log1mexp(self.log_sf_graph(y, linear, **parameters) - 1e-300)

    def log_density_graph(self, y: TensorVariable, linear: TensorVariable, **parameters: Any) -> TensorVariable:
        baseline = self._build_baseline_graph(self._build_hazard_basis(y.eval(mode="FAST_COMPILE")), **parameters)
        return baseline.log() + linear + self.log_sf_graph(y, linear, **parameters)


class _FrozenCox(NamedTuple):
    family: Cox
    linear: Array
    ancillary: Array

    def logsf(self, x: Array) -> Array:
        return self.family.log_sf(x, self.linear, self.ancillary)

    def isf(self, q: Array | float) -> Array:
        return self.family.invert_baseline(-np.log(q) * np.exp(-self.linear), self.ancillary)

    def rvs(self, size: tuple[int, ...], random_state: np.random.Generator) -> Array:
        return self.isf(1 - random_state.random(size))
