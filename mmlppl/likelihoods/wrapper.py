"""A likelihood that modifies another, and evaluation on a subset of the rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mmlppl.arrays import Array
from mmlppl.likelihoods.base import STEP, AncillaryPrior, Likelihood, Slopes
from mmlppl.priors import Scale

_INHERITED_TRAITS = ("link", "discrete", "support", "has_noise", "has_trials", "binary", "heavy_tailed", "statistic")


@dataclass(frozen=True, repr=False)
class Wrapper(Likelihood):
    """It has the parameters of ``base``, and the traits that its own class does not set."""

    base: Likelihood

    min_information: ClassVar[float] = 1e-4
    """Of one row, in noise sds."""

    def __post_init__(self) -> None:
        for name in _INHERITED_TRAITS:
            if name not in vars(type(self)) and name not in vars(self):
                object.__setattr__(self, name, getattr(self.base, name))

    @property
    def parameters(self) -> Mapping[str, Scale]:
        return self.base.parameters

    @property
    def ancillary_prior(self) -> AncillaryPrior | None:
        return self.base.ancillary_prior

    def slopes(self, y: Array, linear: Array, **parameters: Any) -> Slopes:
        """By differences in noise sds, so that the response's unit does not matter."""
        step = 10 * STEP * parameters.get("noise_sd", 1.0)
        below, middle, above = (self.log_density(y, linear + shift, **parameters) for shift in (-step, 0, step))
        min_curvature = (0.3 if self.heavy_tailed else self.min_information) * (10 * STEP) ** 2
        return Slopes((above - below) / (2 * step), np.maximum(2 * middle - above - below, min_curvature) / step**2)


def allocate_result(linear: Array, arguments: Mapping[str, Array]) -> Array:
    """Return zeros with the shape of a log density."""
    shapes = (np.shape(values)[name == "ancillary" :] for name, values in arguments.items())
    return np.zeros(np.broadcast_shapes(linear.shape, *shapes), linear.dtype)


def evaluate_rows(
    function: Callable[..., Array], rows: Array, y: Array, linear: Array, arguments: Mapping[str, Array]
) -> Array:
    """Apply one of a likelihood's methods to the rows with the indices ``rows``."""
    if not len(rows):
        return np.zeros((), linear.dtype)

    def select(name: str, values: Array) -> Array:
        has_rows = name != "ancillary" and np.ndim(values) == y.ndim and len(values) == len(y)
        return values[rows] if has_rows else values

    return function(y[rows], linear[rows], **{name: select(name, values) for name, values in arguments.items()})
