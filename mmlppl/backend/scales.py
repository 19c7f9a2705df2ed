"""Scale priors inside a fast form."""

from collections.abc import Sequence
from math import exp, log, log1p

import numpy as np

from mmlppl.arrays import Array
from mmlppl.priors import Beta, Kernel, Scale, ScalePrior

_CONSTANT, _CENTRE, _SLOPE, _KNEE, _UPPER, _LOWER, _POWER = (
    Kernel._fields.index(name) for name in ("constant", "centre", "slope", "knee", "upper", "lower", "power")
)


def build_kernel_table(scales: Sequence[Scale | Beta]) -> Array:
    """A row for each field of ``Kernel``, and a column for each scale. A known scale adds nothing to the density."""
    kernels = [scale.kernel if isinstance(scale, ScalePrior | Beta) else Kernel(power=0) for scale in scales]
    return np.array(kernels, dtype=float).reshape(-1, len(Kernel._fields)).T


def compute_scale_terms(
    log_scale: float, table: Array, column: int, jacobian_weight: float
) -> tuple[float, float, float]:
    """For the scale in one column of a kernel table: the log density of the variable as it is declared, the log
    Jacobian to that, and the slope of the first plus the weighted second.
    """
    knee, upper, lower = table[_KNEE, column], table[_UPPER, column], table[_LOWER, column]
    relative = log_scale - table[_CENTRE, column]
    ratio = exp(2 * min(max(relative, -300.0), 300.0))
    tails = upper * ratio + lower / ratio
    if knee:
        tails += knee * (2 * relative if relative > 300 else log1p(ratio))
    total = table[_CONSTANT, column] + table[_SLOPE, column] * relative - tails
    slope = table[_SLOPE, column] - 2 * (knee * ratio / (1 + ratio) + upper * ratio - lower / ratio)
    power = table[_POWER, column]
    jacobian = log(max(power, 1.0)) + power * log_scale
    return total - jacobian, jacobian, slope - (1 - jacobian_weight) * power
