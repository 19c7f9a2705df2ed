"""The probability that each level is the best, and the expected loss from choosing it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mmlppl.arrays import Array
from mmlppl.display import Displayable, DisplayContent
from mmlppl.inference.effects.estimands import JointDraws
from mmlppl.integrators.sobol import REPLICATE_COUNT

_COLUMNS = ["probability_best", "probability_best_se", "expected_loss", "expected_loss_se"]


@dataclass(frozen=True, repr=False, eq=False)
class Ranking(Displayable):
    """The result of ``rank_levels``.

    Attributes
    ----------
    table : DataFrame
        The effect's keys, then ``probability_best`` and ``expected_loss``, each with its Monte Carlo error.
    """

    table: pd.DataFrame
    title: str
    notes: list[str]

    def build_display(self) -> DisplayContent:
        return DisplayContent(self.title, self.table.set_index(list(self.table.columns.drop(_COLUMNS))), self.notes)


def compute_ranking(draws: JointDraws, strata: Iterable[Array], sign: int) -> pd.DataFrame:
    """Rank ``sign`` times the values within each of ``strata``, which hold row indices."""
    statistics = np.empty((len(draws.values), len(_COLUMNS)))
    for rows in strata:
        values = sign * draws.values[rows]
        with np.errstate(invalid="ignore"):
            losses = values.max(axis=0) - values
            is_best = losses <= 1e-14 * np.abs(values)
            credits = is_best / is_best.sum(axis=0)  # a model without the predictor ties its levels
            statistics[rows] = np.column_stack([*_average_draws(credits, draws), *_average_draws(losses, draws)])
    return pd.DataFrame(statistics, columns=_COLUMNS)


def _average_draws(values: Array, draws: JointDraws) -> tuple[Array, Array]:
    """Return each row's weighted mean, and its standard error over the replicates."""
    mean = values @ draws.weights
    replicate_weights = draws.weights[:, None] * (draws.replicates[:, None] == np.arange(REPLICATE_COUNT))
    deviations = (values - mean[:, None]) @ replicate_weights
    return mean, np.sqrt((deviations**2).sum(axis=1) * REPLICATE_COUNT / (REPLICATE_COUNT - 1))
