"""``simulate_prior``: the tables that the priors alone predict, beside the observed one."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from mmlppl.arrays import Array
from mmlppl.core.base import Model, Problem, require_model
from mmlppl.display import DisplayContent, Plottable
from mmlppl.errors import DataError, ModelError, format_count, require_count, require_probability, resolve_seed
from mmlppl.progress import shows_progress
from mmlppl.tables.reading import Data, coerce_table

MAX_ROW_COUNT = 2000
STATISTICS = ["min", "median", "max", "mean", "sd"]


@dataclass(frozen=True, repr=False)
class PriorSimulation(Plottable):
    """What the priors predict.

    Attributes
    ----------
    table : DataFrame
        For each response and statistic: its ``observed`` value, its ``lower``, ``median`` and ``upper`` quantiles over
        the simulated tables, and the ``fraction_below`` the observed value.
    observed : DataFrame
        The responses. Two labels are given as 0 and 1.
    simulated : array
        Table by row by response.
    """

    table: pd.DataFrame
    observed: pd.DataFrame
    simulated: Array
    title: str
    notes: list[str]

    def build_display(self) -> DisplayContent:
        return DisplayContent(self.title, self.table, self.notes)


@shows_progress("Simulating")
def simulate_prior(
    model: Model, data: Data, *, draws: int = 200, prob: float = 0.89, seed: int | None = 0, missing: str = "raise"
) -> PriorSimulation:
    """Simulate responses from the priors alone, at the predictors in ``data``.

    Parameters
    ----------
    model : Regression, Logistic, Proportion, Mixture or PPCA
        Its priors must be proper.
    data : table
        The defaults are resolved on all its rows. A random 2,000 of them at most are simulated.
    draws : int
        The number of simulated tables.
    prob : float
        The probability between ``lower`` and ``upper``.
    seed, missing
        As for ``fit``.

    Returns
    -------
    PriorSimulation
        With ``.table`` and ``.plot()``.

    Examples
    --------
    >>> model = mp.Regression("height ~ 1", prior=mp.Gaussian(sd=1), noise=1)
    >>> float(mp.simulate_prior(model, {"height": [162, 175, 181]}).table.loc[("height", "mean"), "fraction_below"])
    1.0
    """
    table_count, tail = require_count("draws", draws), (1 - require_probability("prob", prob)) / 2
    rng, problem = (
        np.random.default_rng(resolve_seed(seed)),
        require_model(model).create_problem(coerce_table(data), missing),
    )
    if problem.improper or problem.tuned:
        raise ModelError(
            f'{problem.model!r} has Flat(), Jeffreys() or "evidence" among its priors, which cannot be simulated. '
            "Use a proper prior there."
        )
    notes = [*problem.table.notes]
    if (row_count := len(problem.table)) > MAX_ROW_COUNT:
        problem = problem.drop_rows(rng.choice(row_count, row_count - MAX_ROW_COUNT, replace=False))
        notes.append(f"The statistics are of a random {MAX_ROW_COUNT:,} of the {row_count:,} rows.")
    names, simulated = _simulate_tables(problem, table_count, rng)
    observed = np.reshape(problem.observed.values, simulated.shape[1:])
    if overflow_count := int(np.isinf(simulated).any(axis=(1, 2)).sum()):
        notes.append(
            f"In {format_count(overflow_count, 'table')} some values overflow, so all its statistics count as infinite."
        )

    actual, predicted = _compute_statistics(observed[None]), _compute_statistics(simulated)
    lower, median, upper = np.quantile(predicted, [tail, 0.5, 1 - tail], axis=0, method="inverted_cdf")
    fraction_below = ((predicted < actual) + (predicted == actual) / 2).mean(axis=0)
    columns = {
        "observed": actual[0],
        "lower": lower,
        "median": median,
        "upper": upper,
        "fraction_below": fraction_below,
    }
    table = pd.DataFrame(columns, pd.MultiIndex.from_product([names, STATISTICS], names=["response", "statistic"]))
    notes.append("A fraction_below near 0 or 1 means that the priors hardly allow the observed value.")
    title = f"What the priors of {model.title} predict, in {format_count(table_count, 'table')}"
    return PriorSimulation(table, pd.DataFrame(observed, columns=names), simulated, title, notes)


def _simulate_tables(problem: Problem, count: int, rng: np.random.Generator) -> tuple[list[str], Array]:
    """Return the responses' names, and table by row by response."""
    row_count, names = problem.observed.row_count, [problem.observed.name]
    tables = np.full((count, row_count, problem.observed.values.size // row_count), np.inf)
    for table in tables:
        with suppress(DataError):  # a mean beyond the range of the family's sampler
            columns = problem.simulate_values(problem.sample_prior(rng), rng)
            names, table[:] = list(columns), np.column_stack(list(columns.values()))
    return names, tables


def _compute_statistics(tables: Array) -> Array:
    """Return a row for each table, with each response's ``STATISTICS`` in turn."""
    with np.errstate(invalid="ignore", over="ignore"):
        statistics = [
            function(tables, axis=1)
            for function in (np.min, np.median, np.max, np.mean, partial(np.std, ddof=min(1, tables.shape[1] - 1)))
        ]
    return np.fmin(np.stack(statistics, axis=-1), np.inf).reshape(len(tables), -1)
