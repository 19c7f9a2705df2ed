"""Splits for scoring forecasts: each trains on the rows up to an origin, and holds out the next few times."""

from collections.abc import Iterator

import numpy as np

from mmlppl.arrays import Array
from mmlppl.errors import DataError, ModelError, require_count

DEFAULT_ORIGIN_COUNT = 24


def require_forecast_arguments(time: object, horizon: object, folds: object, has_labels: bool) -> None:
    if time is None:
        if horizon != 1:
            raise ModelError('horizon= goes with time=, the column that orders the rows, as in time="month".')
        return
    if not isinstance(time, str):
        raise ModelError(f"time must be the name of a column, not {time!r}.")
    if has_labels:
        raise ModelError("time= decides the splits, so leave stratify= and groups= out.")
    require_count("horizon", horizon)
    require_count("folds", DEFAULT_ORIGIN_COUNT if folds is None else folds, 2)


def split_by_origin(times: Array, horizon: int, origin_count: int | None) -> Iterator[tuple[Array, Array]]:
    """The origins are the latest ones that are ``horizon`` times apart, within the later half of the times.

    Consecutive origins cover every season, which evenly spread ones may not.
    """
    distinct, steps = np.unique(times, return_inverse=True)
    starts = np.arange(len(distinct) - horizon, (len(distinct) + 1) // 2 - 1, -horizon)
    if len(starts) < 2:
        raise DataError(
            f"There are {len(distinct)} distinct times, and horizon={horizon} needs {4 * horizon}. Lower horizon."
        )
    for start in starts[: origin_count or DEFAULT_ORIGIN_COUNT][::-1]:
        yield np.flatnonzero(steps < start), np.flatnonzero((start <= steps) & (steps < start + horizon))
