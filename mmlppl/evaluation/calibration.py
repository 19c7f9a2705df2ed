"""``calibrate``: simulation-based calibration, for models with no exact answer to check against."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mmlppl.arrays import Draws, iter_row_blocks
from mmlppl.backend.sampling import Settings, compute_effective_sizes, import_array_stats, split_by_chain
from mmlppl.core.base import Model, Problem, require_model
from mmlppl.display import DisplayContent, Plottable
from mmlppl.errors import DataError, ModelError, format_count, require_choice, require_count
from mmlppl.evaluation.given_draws import read_draws
from mmlppl.inference.fitting import METHODS, fit_problem
from mmlppl.parallel import run_jobs
from mmlppl.progress import shows_progress
from mmlppl.tables.reading import Data, coerce_table
from mmlppl.tables.table import Table

Sampler = Callable[[Model, pd.DataFrame, int], Any]
FALSE_ALARM_RATE = 0.005
_MIN_REPLICATION_COUNT = 50
_MAX_FAILURE_RATE = 0.02
"""Above this fraction of failed fits, the remaining replications are a biased sample."""
_RANKED_DRAWS = 150


@dataclass(frozen=True, repr=False)
class Calibration(Plottable):
    """``table`` has a uniformity test for each quantity, and ``ranks`` each replication's rank in (0, 1)."""

    verdict: str
    table: pd.DataFrame
    ranks: pd.DataFrame
    reason: str
    model: Model

    def build_display(self) -> DisplayContent:
        note = "Correct ranks are uniform, with mean 0.5 and sd 0.289. These are the least uniform quantities."
        title = f"Calibration of {self.model.title}: {self.verdict.upper()}"
        return DisplayContent(title, self.table.nsmallest(6, "p_value"), [self.reason, note])


@shows_progress("Calibration")
def calibrate(
    model: Model,
    data: Data,
    replications: int = 200,
    *,
    method: str = "mcmc",
    sampler: Sampler | None = None,
    seed: int | None = 0,
    missing: str = "raise",
    n_jobs: int | None = None,
) -> Calibration:
    """Draw parameters from the prior, simulate the observed columns, refit, and test the true values' ranks.

    Parameters
    ----------
    model : model
        Its priors must be proper.
    data : table
        It gives the predictors, and the defaults are resolved on it once.
    replications : int
        The number of simulated tables. A pass needs 50.
    method : str
        The route under test, as for ``fit``.
    sampler : callable
        ``sampler(model, table, seed)`` returns draws of your own to test, in any form that ``check`` takes.
    seed : int or None
        The same seed gives the same result.
    missing : str
        ``"raise"``, or ``"drop"`` to leave out the rows that have missing values.
    n_jobs : int
        The number of processes.

    Returns
    -------
    Calibration
        ``.verdict`` and ``.reason``; ``.table``, with a p-value for each quantity; ``.ranks``.

    Examples
    --------
    >>> model = mp.Regression("y ~ 1", prior=mp.Gaussian(sd=2), noise=1)
    >>> mp.calibrate(model, {"y": [0.3, 1.1, 2.0]}, 50, method="exact", n_jobs=1).verdict
    'pass'
    """
    require_choice("method", method, METHODS)
    settings, count = Settings(seed=seed), require_count("replications", replications, least=10, most=100_000)
    problem = require_model(model).create_problem(coerce_table(data), missing)
    if problem.improper or problem.tuned:
        raise ModelError(
            'Calibration draws from the prior, so it cannot be Flat, Jeffreys or set by "evidence". Use proper priors.'
        )
    jobs = [(problem.model, problem.table, method, sampler, settings.create_rng(index)) for index in range(count)]
    results = run_jobs(_run_replication, jobs, n_jobs, "Calibrating")
    failures = [result for result in results if isinstance(result, str)]
    if len(failures) > count - 10:
        raise ModelError(f"The simulated tables cannot be fitted. {failures[0]}")
    ranks = pd.DataFrame([result for result in results if not isinstance(result, str)]).dropna(axis=1)
    p_values = [float(import_array_stats().uniformity_test(ranks[name].to_numpy())[0]) for name in ranks]
    table = pd.DataFrame({"mean_rank": ranks.mean(), "sd_rank": ranks.std(), "p_value": p_values})
    verdict, reason = _decide_verdict(table["p_value"], len(ranks), failures)
    return Calibration(verdict, table.rename_axis("quantity"), ranks, reason, problem.model)


def _decide_verdict(p_values: pd.Series, ranked_count: int, failures: list[str]) -> tuple[str, str]:
    worst, level = p_values.idxmin(), FALSE_ALARM_RATE / len(p_values)
    if len(failures) > _MAX_FAILURE_RATE * (ranked_count + len(failures)):
        return "inconclusive", f"{format_count(len(failures), 'replication')} could not be fitted. {failures[0]}"
    if p_values[worst] < level:
        return "fail", f"The ranks of {worst} are not uniform: p is below the {level:.2g} allowed."
    if ranked_count < _MIN_REPLICATION_COUNT:
        return "inconclusive", f"A pass needs at least {_MIN_REPLICATION_COUNT} replications."
    return "pass", f"Over {ranked_count} replications the ranks of all {len(p_values)} quantities look uniform."


def _run_replication(
    model: Model, table: Table, method: str, sampler: Sampler | None, rng: np.random.Generator
) -> pd.Series | str:
    """The true values' ranks, or why there are none."""
    original = model.bind(table)
    truth, seed = original.sample_prior(rng), int(rng.integers(2**31))
    simulated, chain_count = table.assign(original.simulate(truth, rng)), 2
    try:
        problem = model.create_problem(simulated)
        if sampler is None:
            draws = fit_problem(problem, method, Settings(draws=300, chains=chain_count, seed=seed)).posterior.draws
    except (DataError, ModelError) as error:
        return str(error)
    if sampler is not None:
        draws, chain_count = read_draws(problem, sampler(model, simulated.frame, seed))
    return _compute_ranks(
        _compute_quantities(problem, truth).iloc[0], _compute_quantities(problem, draws), chain_count, rng
    )


def _compute_ranks(
    true_values: pd.Series, values: pd.DataFrame, chain_count: int, rng: np.random.Generator
) -> pd.Series:
    """Of the quantities that the model does not fix."""
    is_constant = values.max() - values.min() <= 1e-12 * values.abs().max()
    is_fixed = is_constant & np.isclose(values.iloc[0], true_values, atol=0)
    values, true_values = values.loc[:, ~is_fixed], true_values[~is_fixed]
    # Ranks are uniform only among independent draws.
    min_ess = compute_effective_sizes(split_by_chain(values.to_numpy(), chain_count)).min()
    thinned = values.iloc[np.linspace(0, len(values) - 1, int(np.clip(min_ess / 2, 5, _RANKED_DRAWS))).astype(int)]
    return ((thinned < true_values).sum() + rng.random(len(true_values))) / (len(thinned) + 1)


def _compute_quantities(problem: Problem, draws: Draws) -> pd.DataFrame:
    invariants = problem.compute_invariants(draws)
    blocks = iter_row_blocks(len(problem.table), len(next(iter(invariants.values()))))
    return pd.DataFrame(
        invariants | {"log likelihood": sum(problem.compute_log_likelihood(draws, rows).sum(axis=0) for rows in blocks)}
    )
