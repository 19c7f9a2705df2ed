"""A continuous response that was recorded in steps."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mmlppl.arrays import Array
from mmlppl.likelihoods.base import Distribution
from mmlppl.likelihoods.wrapper import Wrapper

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

FAR = 1e30
"""Stands for an interval's infinite end, which would spoil a gradient."""
_MIN_UPPER_TAIL = 1e-4


@dataclass(frozen=True, repr=False)
class Rounded(Wrapper):
    """Each row has the probability that ``base`` gives to its interval, from ``lower`` to ``upper``."""

    discrete: ClassVar[bool] = True
    has_pymc_distribution: ClassVar[bool] = False

    def distribution(self, linear: Array, lower: Array, upper: Array, **parameters: Any) -> Distribution:
        return self.base.distribution(linear, **parameters)

    def to_pymc(self, linear: TensorVariable, **parameters: Any) -> TensorVariable:
        raise NotImplementedError("An interval has no distribution of its own: see log_density_graph.")

    def log_density(self, y: Array, linear: Array, lower: Array, upper: Array, **parameters: Any) -> Array:
        lower, upper = self._reflect_to_lower_tail(linear, lower, upper, np.where)
        high, low = (self.base.log_cdf(end, linear, **parameters) for end in (upper, lower))
        with np.errstate(divide="ignore", invalid="ignore"):
            if (is_far := low > -_MIN_UPPER_TAIL).any():  # the CDF has lost its digits, and its complement has not
                beyond_lower, beyond_upper = (self.base.log_sf(end, linear, **parameters) for end in (lower, upper))
                high, low = np.where(is_far, beyond_lower, high), np.where(is_far, beyond_upper, low)
            return np.fmax(high + np.log(-np.expm1(low - high)), -np.inf)

    def log_density_graph(self, y: TensorVariable, linear: TensorVariable, **parameters: Any) -> TensorVariable:
        import pytensor.tensor as pt

        lower, upper = self._reflect_to_lower_tail(linear, parameters.pop("lower"), parameters.pop("upper"), pt.where)
        is_open = lower < -FAR / 2
        high, low = (
            self.base.log_cdf_graph(end, linear, **parameters) for end in (upper, pt.where(is_open, upper, lower))
        )
        return high + pt.log1mexp(pt.where(is_open, -1000.0, low - high))

    def _reflect_to_lower_tail(self, linear: Any, lower: Any, upper: Any, where: Any) -> tuple[Any, Any]:
        """Under symmetric noise an interval can be mirrored to where its probability keeps its digits."""
        if not self.base.is_symmetric:
            return lower, upper
        above = lower + upper > 2 * linear
        return where(above, 2 * linear - upper, lower), where(above, 2 * linear - lower, upper)
