"""Whether a response was recorded in steps so coarse that a transformed model's density would overstate its score."""

import numpy as np

from mmlppl.arrays import Array, select_spaced_indices
from mmlppl.latent.bound import BoundRegression

_MAX_ERROR, _MAX_ERROR_PER_ROW = 1.0, 0.002


def find_recorded_step(values: Array) -> float | None:
    """The smallest gap, if every value is a multiple of it, or else the last decimal place that is used."""
    distinct = np.unique(values[select_spaced_indices(len(values), 20_000)])
    if len(distinct) < 2:
        return None
    for step in (float(f"{np.diff(distinct).min():.9g}"), *10.0 ** -np.arange(7)):
        if all((np.abs(array / step - np.round(array / step)) < 1e-6).all() for array in (distinct, values)):
            return step if np.abs(distinct).max() < 1e9 * step else None
    return None


def find_coarse_step(problem: BoundRegression) -> float | None:
    """The step, if the densities times the step are far from the probabilities of the rows' intervals."""
    model, rows, values = problem.model, problem.projection, problem.observed.values
    if (
        model.recorded.discrete
        or model.hurdle
        or model.response.growth == 1
        or (step := find_recorded_step(values)) is None
    ):
        return None
    low, high = (model.response.to_model(values + sign * step / 2)[0] for sign in (-1, 1))
    with np.errstate(all="ignore"):
        widths, noise_var = (
            np.abs(high - low),
            rows.rss / max(rows.row_count - rows.rank, 1) or np.var(problem.modelled),
        )
        errors = np.abs(np.log(widths / step) - problem.log_slopes) + widths**2 / (24 * noise_var)
    error = errors.sum(where=problem.recording.arguments.get("side", 0) == 0)
    return None if error < max(_MAX_ERROR, _MAX_ERROR_PER_ROW * len(values)) else step
