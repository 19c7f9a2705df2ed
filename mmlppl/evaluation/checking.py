"""``check``: draws compared with the exact posterior, with every gap in Monte Carlo standard errors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from mmlppl.arrays import Array
from mmlppl.backend.sampling import (
    MIN_ESS,
    Diagnostics,
    Settings,
    compute_effective_sizes,
    compute_r_hats,
    split_by_chain,
)
from mmlppl.core.base import Model, Problem, require_model
from mmlppl.core.solutions import Reference, ReferenceStatistics
from mmlppl.display import DisplayContent, Reportable
from mmlppl.errors import ModelError
from mmlppl.evaluation.gaps import compute_density_gap, compute_evidence_gap, compute_loo_gap, compute_moment_gaps
from mmlppl.evaluation.given_draws import read_draws
from mmlppl.inference.sample import BRIDGING, sample_problem
from mmlppl.progress import shows_progress
from mmlppl.tables.reading import Data, coerce_table

FALSE_ALARM_RATE = 0.001
"""The nominal chance that correct draws fail. Skewed statistics make the true rate a few times larger."""
_LOW_ESS, _LOW_ESS_FACTOR = MIN_ESS / 4, 2.5
"""With so few effective draws the standard errors are themselves imprecise, so a failure needs a wider gap."""
_MIN_TESTABLE_ESS = 10


@dataclass(frozen=True, repr=False)
class Check(Reportable):
    """What ``check`` returns.

    Attributes
    ----------
    verdict : str
        ``"pass"``, ``"fail"`` or ``"inconclusive"``.
    reason : str
        The verdict, in a sentence.
    table : DataFrame
        One row for each test. ``z`` is its gap in Monte Carlo standard errors.

    Examples
    --------
    >>> draws = {"p": np.random.default_rng(0).beta(4, 2, (4, 1000))}
    >>> result = mp.check(mp.Proportion("hit"), {"hit": [1, 1, 1, 0]}, draws)
    >>> result.verdict, result.table["statistic"][0]
    ('pass', 'mean')
    """

    verdict: str
    table: pd.DataFrame
    threshold: float
    """The largest gap allowed, in standard errors, given the number of tests."""
    reason: str
    problem: Problem
    truth: ReferenceStatistics
    exact: Reference
    diagnostics: Diagnostics | None
    seed: int

    def build_display(self) -> DisplayContent:
        worst = self.table.loc[self.table["z"].abs().nlargest(5).index].set_index(["quantity", "statistic"])
        notes = [f"These are the largest of {len(self.table)} gaps; z is a gap in Monte Carlo standard errors."]
        notes += [f"NUTS: {self.diagnostics}."] if self.diagnostics else []
        return DisplayContent(
            f"Check of {self.problem.model.title}: {self.verdict.upper()}", worst, [self.reason, *notes]
        )


@shows_progress("Checking")
def check(model: Model, data: Data, draws: Any = None, *, seed: int | None = 0, missing: str = "raise") -> Check:
    """Test draws against the exact posterior and posterior predictive, and give one verdict.

    Parameters
    ----------
    model : model
        One whose posterior can be found without MCMC.
    data : table
        The rows on which the draws were made.
    draws : DataTree or dict
        From any sampler, by the model's variable names; a dict holds arrays shaped chain by draw. Without it NUTS
        runs, and the bridge's evidence is tested too, as is any fast form's density against the textbook form's.
    seed : int or None
        The same seed gives the same result.
    missing : str
        ``"raise"``, or ``"drop"`` to leave out the rows that have missing values.

    Returns
    -------
    Check
        The verdict, and the gap on each test.

    Examples
    --------
    >>> model, data = mp.Proportion("hit"), {"hit": [1, 1, 1, 0]}  # the posterior is Beta(4, 2)
    >>> rng = np.random.default_rng(0)
    >>> [mp.check(model, data, {"p": rng.beta(a, 2, (4, 1000))}).verdict for a in (4, 3)]
    ['pass', 'fail']
    """
    settings = Settings(seed=seed)
    problem = require_model(model).create_problem(coerce_table(data), missing)
    exact = problem.find_reference(settings.seed)
    if exact is None:
        raise ModelError(f"{model!r} has no exact posterior to check against. Use calibrate(model, data).")
    gaps, diagnostics = [], None
    if draws is None:
        sample = sample_problem(problem, settings)
        values, chain_count, diagnostics = sample.draws, settings.chains, sample.diagnostics
        if sample.has_fast_form:
            gaps.append(compute_density_gap(problem, sample))
        if not problem.improper and not diagnostics.trouble:
            gaps.append(compute_evidence_gap(exact, sample, settings.create_rng(BRIDGING)))
    else:
        values, chain_count = read_draws(problem, draws)
    truth = exact.compute_reference_statistics(values)
    gaps = [
        *compute_moment_gaps(truth, chain_count),
        *compute_loo_gap(problem, exact, values, chain_count, truth.effective_size),
        *gaps,
    ]
    table = pd.DataFrame(gaps)
    with np.errstate(divide="ignore", invalid="ignore"):
        table.insert(5, "z", (table["estimate"] - table["exact"]) / table["mcse"])
    threshold = float(-ndtri(FALSE_ALARM_RATE / 2 / len(table)))
    verdict, reason = _decide_verdict(table, threshold, split_by_chain(truth.values, chain_count))
    return Check(verdict, table, threshold, reason, problem, truth, exact, diagnostics, settings.seed)


def _decide_verdict(table: pd.DataFrame, threshold: float, series: Array) -> tuple[str, str]:
    min_ess = compute_effective_sizes(series).min()
    allowed = threshold * np.where(table["ess"] < _LOW_ESS, _LOW_ESS_FACTOR, 1)
    failed = table[(table["z"].abs() > allowed) & ~(table["ess"] < _MIN_TESTABLE_ESS)]
    if len(failed):
        worst = failed.loc[failed["z"].abs().idxmax()]
        return "fail", (
            f"The draws disagree with the exact answer on {len(failed)} of {len(table)} tests. The worst is the "
            f"{worst['statistic']} of {worst['quantity']}, {abs(worst['z']):.1f} standard errors off, "
            f"where {threshold:.1f} are allowed."
        )
    if min_ess < MIN_ESS or not compute_r_hats(series).max() < 1.05 or (table["z"].abs() > threshold).any():
        return "inconclusive", (
            f"The draws are too few or too poorly mixed to tell: {min_ess:.0f} effective draws, where a pass needs "
            f"{MIN_ESS} and chains that agree. Sample for longer."
        )
    return ("pass", f"The draws agree with the exact answer: every gap is within {threshold:.1f} standard errors.")
