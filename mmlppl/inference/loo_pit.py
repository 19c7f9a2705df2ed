"""The leave-one-out probability integral transform, by PSIS."""

import numpy as np
import pandas as pd

from mmlppl.arrays import select_spaced_indices
from mmlppl.backend.sampling import import_array_stats
from mmlppl.errors import ModelError
from mmlppl.inference.posterior import Posterior
from mmlppl.inference.sample import SIMULATING

_MIN_DRAW_COUNT = 25
"""PSIS fits its tail to a fifth of the draws, and needs five."""
_REMEDY = "Fit the model again with a larger draws=, or with the default."


def compute_loo_pit(posterior: Posterior, max_row_count: int) -> pd.Series:
    problem, table, draws = posterior.problem, posterior.problem.rows, posterior.draws
    draw_count = len(next(iter(draws.values())))
    if draw_count < _MIN_DRAW_COUNT:
        raise ModelError(f"loo_pit needs {_MIN_DRAW_COUNT} draws over all chains, not {draw_count}. {_REMEDY}")
    rows = select_spaced_indices(len(table), max_row_count)
    cdf = problem.compute_conditional_cdf(draws, rows, posterior.settings.create_rng(SIMULATING, 1))
    log_likelihood = problem.compute_log_likelihood(draws, rows)

    log_weights = np.full(log_likelihood.shape, -np.log(log_likelihood.shape[1]))
    if (is_varying := np.ptp(log_likelihood, axis=1) > 1e-9).any():
        try:
            log_weights[is_varying] = import_array_stats().psislw(log_likelihood[is_varying])[0]
        except ValueError:  # the largest weights are all equal, as when a short chain is stuck
            raise ModelError(f"loo_pit found too few distinct draws among {draw_count:,}. {_REMEDY}") from None
    return pd.Series((np.exp(log_weights) * cdf).sum(axis=1), table.frame.index[rows])
