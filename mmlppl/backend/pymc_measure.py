"""Whether each observed value of a user's PyMC model has a probability or a density.

The dtype determines it for PyMC's simple distributions. The others can have both kinds, so their ``logp`` is probed.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from mmlppl.arrays import Array
from mmlppl.backend.forms import Tensor
from mmlppl.backend.pymc_graphs import (
    Point,
    cast_like,
    compile_point_function,
    iterate_operations,
    replace_parents_by_values,
)
from mmlppl.errors import ModelError

if TYPE_CHECKING:
    import pymc as pm

WITH_ATOMS = {"CensoredRV", "DimCensoredRV", "_HurdleRV", "DiracDeltaRV"}
"""Distributions that give some values a probability, even when their dtype is a float."""
_COUNT_OPERATIONS = {"GammaLn", "Floor", "Ceil", "RoundHalfToEven", "RoundHalfAwayFromZero"}
_MAX_COUNT = 300

LogDensity = Callable[[Array], Array]


def has_mass(model: pm.Model, rv: Tensor, values: Array, points: Callable[[], Sequence[Point]]) -> Array:
    """A flag for each value. ``points`` gives a few typical values of the parameters."""
    if not rv.dtype.startswith("float") or not values.size:
        return np.ones(values.shape, dtype=bool)
    # A partly imputed variable is continuous, or its missing values would have been refused as latent ones.
    if type(rv.owner.op).__name__ == "PartialObservedRV" or not _may_have_mass(model, rv):
        return np.zeros(values.shape, dtype=bool)
    values, probed = values.astype(rv.dtype), points()
    if type(rv.owner.op).__name__ == "MixtureRV":
        _require_one_measure(model, rv, values, probed)
    return _Probe(model, rv, values, probed).find_masses()


def _may_have_mass(model: pm.Model, rv: Tensor) -> bool:
    others = [other for other in model.basic_RVs if other is not rv]
    bases = {base.__name__ for op in iterate_operations([rv], others) for base in type(op).__mro__}
    return bool(bases & {*WITH_ATOMS, "CustomDistRV", "CustomSymbolicDistRV", "DimSymbolicRandomVariable"})


def _require_one_measure(model: pm.Model, rv: Tensor, values: Array, points: Sequence[Point]) -> None:
    """``pm.Mixture`` adds up its components' ``logp``, even if one is a probability and another a density."""
    _, _, *components = rv.owner.inputs
    if len(components) < 2:
        return
    mass = density = np.zeros(values.shape, dtype=bool)
    for component in components:
        probe = _Probe(model, component, values, points)
        component_mass = probe.find_masses()
        mass, density = mass | component_mass, density | (probe.is_in_support() & ~component_mass)
    if (mixed := values[mass & density]).size:
        raise ModelError(
            f"At {rv.name} = {mixed[0]:g} the mixture adds a probability to a density, so its likelihood depends on "
            "the unit. Use a hurdle or censored distribution, or a CustomDist that switches between the two."
        )


class _Probe:
    """One distribution's ``logp`` at and near the observed values."""

    def __init__(self, model: pm.Model, rv: Tensor, values: Array, points: Sequence[Point]) -> None:
        import pymc as pm
        import pytensor.tensor as pt

        self.values, self._value = values, pt.tensor(dtype=rv.dtype, shape=values.shape)
        self._graph = pm.logp(replace_parents_by_values(model, rv), cast_like(rv, self._value))
        function = compile_point_function(model, self._graph, self._value)
        self._log_densities: list[LogDensity] = [partial(function, point) for point in points]
        self._is_elementwise = self._log_densities[0](values).shape == values.shape

    def is_in_support(self) -> Array:
        is_supported = np.any([np.isfinite(log_density(self.values)) for log_density in self._log_densities], axis=0)
        return is_supported if self._is_elementwise else np.full(self.values.shape, is_supported.any())

    def find_masses(self) -> Array:
        if (self.values == np.round(self.values)).all() and self._is_count_distribution():
            return np.ones(self.values.shape, dtype=bool)
        if not self._is_elementwise:
            return np.zeros(self.values.shape, dtype=bool)
        return np.any([_find_atoms(log_density, self.values) for log_density in self._log_densities], axis=0)

    def _is_count_distribution(self) -> bool:
        """No density takes the factorial of its value or rounds it. Otherwise test its sum."""
        from pytensor.graph.traversal import ancestors

        for variable in ancestors([self._graph]):
            operation = type(getattr(variable.owner and variable.owner.op, "scalar_op", None)).__name__
            if operation in _COUNT_OPERATIONS and self._value in ancestors([variable]):
                return True
        return self._is_elementwise and _sums_to_one(self._log_densities[0], self.values)


def _find_atoms(log_density: LogDensity, values: Array) -> Array:
    """Where ``logp`` jumps. A density is continuous on one side at least, and on the other may only end."""
    step = 8 * np.spacing(np.where(values == 0, np.abs(values).max() or 1, np.abs(values)).astype(values.dtype))
    at_values = log_density(values)
    rounding = 1e-6 + 1000 * np.finfo(values.dtype).eps * np.abs(at_values)
    jumps, ends = [], []
    for side in (-step, step):
        near, further = log_density(values + side), log_density(values + 2 * side)
        with np.errstate(invalid="ignore"):
            # Where values are widely spaced, a steep slope could pass for a jump. At zero they are not.
            slope = np.where(values == 0, 0, np.abs(further - near))
            jumps.append(np.isfinite(near) & (np.abs(near - at_values) > 100 * slope + rounding))
        ends.append(~np.isfinite(near))
    return np.isfinite(at_values) & (np.any(jumps, axis=0) | np.all(ends, axis=0))


def _sums_to_one(log_density: LogDensity, values: Array) -> bool:
    """Over the counts from 0 or 1 up to some limit. A wide density does too, but also between the counts."""

    def reaches_one(first: float) -> bool:
        total, reached = np.zeros(values.shape), np.zeros(values.shape, dtype=bool)
        for count in first + np.arange(_MAX_COUNT):
            with np.errstate(over="ignore"):
                total += np.nan_to_num(np.exp(log_density(np.full_like(values, count))))
            reached |= np.abs(total - 1) < 1e-6
            if (reached | (total > 1)).all():
                break
        return bool(reached.all())

    return (reaches_one(0) or reaches_one(1)) and not reaches_one(0.5)
