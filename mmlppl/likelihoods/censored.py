"""A response that is known only to lie beyond a limit in some rows, or that is observed only after late entry."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mmlppl.arrays import Array
from mmlppl.likelihoods.base import Distribution, Likelihood
from mmlppl.likelihoods.rounded import FAR, Rounded
from mmlppl.likelihoods.wrapper import Wrapper, allocate_result, evaluate_rows

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


@dataclass(frozen=True, repr=False)
class Censored(Wrapper):
    """A row's ``side`` is 1 if it is above its ``limit``, -1 if it is at or below it, and 0 if it is observed.

    Each row is conditional on exceeding its ``entry``, unless that is ``-FAR``.
    """

    couples_parameters: ClassVar[bool] = True
    has_pymc_distribution: ClassVar[bool] = False
    min_information: ClassVar[float] = 1e-8

    @property
    def _unrounded(self) -> Likelihood:
        return self.base.base if isinstance(self.base, Rounded) else self.base

    def distribution(self, linear: Array, side: Array, limit: Array, entry: Array, **parameters: Any) -> Distribution:
        return self.base.distribution(linear, **parameters)

    def to_pymc(self, linear: TensorVariable, **parameters: Any) -> TensorVariable:
        raise NotImplementedError("A censored row has no distribution of its own: see log_density_graph.")

    def _iter_log_tails(
        self, linear: Array, side: Array, limit: Array, entry: Array, parameters: dict[str, Any]
    ) -> Iterator[tuple[Array, Array]]:
        """Yield row indices, and what their censoring or late entry adds to their log densities."""
        family, parameters = self._unrounded, _drop_interval_bounds(parameters)
        for mask, function in ((side > 0, family.log_sf), (side < 0, family.log_cdf)):
            if len(rows := np.flatnonzero(mask)):
                yield rows, evaluate_rows(function, rows, limit, linear, parameters)
        if len(rows := np.flatnonzero(entry > -FAR / 2)):
            yield rows, -evaluate_rows(family.log_sf, rows, entry, linear, parameters)

    def log_density(self, y: Array, linear: Array, side: Array, limit: Array, entry: Array, **parameters: Any) -> Array:
        result, rows = allocate_result(linear, parameters), np.flatnonzero(side == 0)
        result[rows] = evaluate_rows(self.base.log_density, rows, y, linear, parameters)
        for rows, log_tails in self._iter_log_tails(linear, side, limit, entry, parameters):
            result[rows] += log_tails
        return result

    def total_log_density(self, y: Array, linear: Array, **parameters: Any) -> Array:
        side, limit, entry = (parameters.pop(name) for name in ("side", "limit", "entry"))
        total = evaluate_rows(self.base.total_log_density, np.flatnonzero(side == 0), y, linear, parameters)
        return total + sum(
            tails.sum(axis=0) for _, tails in self._iter_log_tails(linear, side, limit, entry, parameters)
        )

    def log_density_graph(self, y: TensorVariable, linear: TensorVariable, **parameters: Any) -> TensorVariable:
        """Each case has its own rows, since a branch that is not taken can still spoil a gradient."""
        import pytensor.tensor as pt

        side, limit, entry = (parameters.pop(name) for name in ("side", "limit", "entry"))
        family, unrounded, total = self._unrounded, _drop_interval_bounds(parameters), pt.zeros_like(linear)
        for mask, sign, function, values, arguments in (
            (side.get_value() == 0, 1, self.base.log_density_graph, y, parameters),
            (side.get_value() > 0, 1, family.log_sf_graph, limit, unrounded),
            (side.get_value() < 0, 1, family.log_cdf_graph, limit, unrounded),
            (entry.get_value() > -FAR / 2, -1, family.log_sf_graph, entry, unrounded),
        ):
            if len(rows := np.flatnonzero(mask)):
                selected = {
                    name: value[rows] if value.ndim and name != "ancillary" else value
                    for name, value in arguments.items()
                }
                total = total[rows].inc(sign * function(values[rows], linear[rows], **selected))
        return total


def _drop_interval_bounds(parameters: dict[str, Any]) -> dict[str, Any]:
    return {name: values for name, values in parameters.items() if name not in ("lower", "upper")}
