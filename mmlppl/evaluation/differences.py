"""The paired difference between two models' pointwise scores, and when it has no usable standard error."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mmlppl.arrays import Array
from mmlppl.errors import format_count, format_list
from mmlppl.inference.fitting import Fit
from mmlppl.inference.scores import compute_standard_error

MIN_ROW_COUNT = 10
"""With fewer rows, the sample variance gives an unreliable standard error of the sum."""
_MIN_INFLUENCE = 0.05
"""A row that alone identifies a coefficient loses more nats than this when left out, unless the prior is tight."""


class Difference(NamedTuple):
    total: float
    se: float
    reason: str | None = None
    """The reason that ``se`` is NaN."""


def find_unpredictable_rows(fit: Fit) -> Array:
    """Return the indices of the rows whose leave-one-out score depends only on the prior."""
    return fit.problem.find_unpredictable_rows(np.flatnonzero(np.abs(fit.pointwise.excess) > _MIN_INFLUENCE))


def compute_difference(gains: Array, unpredictable_rows: Array) -> Difference:
    """Sum the per-row ``gains``. Withhold the standard error if ``unpredictable_rows`` decide the difference."""
    total, error = float(gains.sum()), compute_standard_error(gains)
    if np.isnan(total):
        return Difference(total, np.nan)
    if len(gains) < MIN_ROW_COUNT:
        return Difference(
            total, np.nan, f"that needs {MIN_ROW_COUNT} rows or groups to leave out, and there are {len(gains)}"
        )
    if not len(unpredictable_rows):
        return Difference(total, error)
    remaining = np.delete(gains, unpredictable_rows)
    if len(remaining) >= MIN_ROW_COUNT:
        remains_significant = np.sign(total) * remaining.sum() > 2 * compute_standard_error(remaining)
        if remains_significant or abs(total) <= 2 * error:
            return Difference(total, error)
    rows = format_count(len(unpredictable_rows), "row")
    return Difference(total, np.nan, f"it rests on {rows} that only the prior can predict once left out")


def describe_withheld_errors(differences: Mapping[str, Difference]) -> list[str]:
    """Return one note per distinct reason, listing the models that it applies to."""
    names_by_reason: dict[str, list[str]] = {}
    for name, difference in differences.items():
        if difference.reason:
            names_by_reason.setdefault(difference.reason, []).append(name)
    return [
        f"{format_list(names)}: the difference in LOO has no standard error and gives no verdict, because {reason}."
        for reason, names in names_by_reason.items()
    ]
