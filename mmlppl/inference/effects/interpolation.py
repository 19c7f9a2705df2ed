"""The averages of many cells that only shift the linear predictor, at a cost of rows plus cells and not their product.

At each draw the average over the rows is a smooth function of the shift, so it is evaluated at a few Chebyshev nodes.
"""

from collections.abc import Callable

import numpy as np
from numpy.polynomial.chebyshev import chebpts1, chebval, chebvander
from scipy.special import expit, logit

from mmlppl.arrays import Array
from mmlppl.inference.effects.averages import CellAverages
from mmlppl.inference.effects.predictors import list_interacting_columns

_MIN_CELL_COUNT = 101
_NODE_COUNTS = (4, 12, 32)
_TOLERANCE = 0.002
"""For the last two Chebyshev coefficients, in posterior sds."""


def interpolate_averages(averages: CellAverages, is_exponential: bool) -> Array | None:
    """Return the averages as cells by draws, or None if the method does not apply or does not converge."""
    submodel, draws = averages.submodel, averages.submodel.draws
    if averages.cell_count < _MIN_CELL_COUNT or averages.n_rows == 1 or averages.derivative is not None:
        return None
    if not (
        submodel.mean_is_inverse_link and list_interacting_columns(averages.cells, submodel.model) <= {*averages.cells}
    ):
        return None
    forward, inverse = _choose_scale(submodel.is_proportion, is_exponential)
    linear = averages.average_linear_predictor().compute_linear(draws)
    shifts = linear - linear[0]
    centre, radius = (shifts.max(axis=0) + shifts.min(axis=0)) / 2, np.ptp(shifts, axis=0) / 2
    for nodes in map(chebpts1, _NODE_COUNTS):
        with np.errstate(all="ignore"):
            values = forward(averages.average_shifted(draws, centre + nodes[:, None] * radius))
        if not np.isfinite(values).all():
            return None
        coefficients = np.linalg.solve(chebvander(nodes, len(nodes) - 1), values)
        if np.abs(coefficients[-2:]).max() <= _TOLERANCE * values.std(axis=1).min():
            return inverse(chebval((shifts - centre) / np.where(radius, radius, 1), coefficients, tensor=False))
    return None


def _choose_scale(is_proportion: bool, is_exponential: bool) -> tuple[Callable[[Array], Array], ...]:
    """Return the transform under which the average is nearly linear in the shift, and its inverse."""
    if is_proportion:
        return logit, expit
    return (np.log, np.exp) if is_exponential else (np.positive, np.positive)
