"""The evidence as best fit times Occam factor, beside its two usual approximations (PRML 3.4, MML 8.6)."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mmlppl.backend.sampling import Settings
from mmlppl.core.base import require_model
from mmlppl.display import DisplayContent, Plottable
from mmlppl.errors import ModelError
from mmlppl.evaluation.candidates import Models, assign_model_names, bind_shared_problems, require_same_observations
from mmlppl.inference.estimates import map_estimate
from mmlppl.inference.fitting import fit_problem
from mmlppl.progress import shows_progress
from mmlppl.tables.reading import Data

_COLUMNS = ["n_parameters", "log_fit", "log_occam_factor", "log_evidence", "log_evidence_laplace", "log_evidence_bic"]


@dataclass(frozen=True, repr=False)
class Occam(Plottable):
    """In ``table``, ``log_fit`` + ``log_occam_factor`` = ``log_evidence``. The models keep their input order."""

    table: pd.DataFrame
    notes: list[str]

    def build_display(self) -> DisplayContent:
        note = "log_fit is the log likelihood at the posterior's mode. The Occam factor is the price of flexibility."
        return DisplayContent("The evidence, split", self.table, [note, *self.notes])


@shows_progress("Evidence")
def occam(models: Models, data: Data, *, seed: int | None = 0, missing: str = "raise") -> Occam:
    """Split each model's log evidence into its fit and its Occam factor.

    Parameters
    ----------
    models : list or dict
        Declared models of the same response.
    data : table
        The rows to fit.
    seed : int or None
        The same seed gives the same result.
    missing : str
        ``"raise"``, or ``"drop"`` to drop the rows that have missing values.

    Returns
    -------
    Occam
        ``.table`` has ``log_fit`` and ``log_occam_factor``, which sum to ``log_evidence``, and Laplace's and BIC's
        approximations to that.

    Examples
    --------
    >>> data = {"x": np.arange(12), "y": 0.5 * np.arange(12) + np.sin(np.arange(12))}
    >>> models = [mp.Regression(formula, mp.Gaussian(sd=2), noise=1) for formula in ("y ~ 1", "y ~ x")]
    >>> mp.occam(models, data).table["log_occam_factor"].round(1).tolist()
    [-2.9, -5.2]
    """
    declared = {name: require_model(model) for name, model in assign_model_names(models).items()}
    problems = bind_shared_problems(declared, data, missing)
    require_same_observations({name: problem.observed for name, problem in problems.items()})
    table, notes, settings = pd.DataFrame(np.nan, list(problems), _COLUMNS), [], Settings(seed=seed)
    for name, problem in problems.items():
        fitted = fit_problem(problem, "auto", settings)
        if not (evidence := fitted.evidence()).reliable:
            notes.append(f"{name}: no evidence, because {evidence.reason}.")
            continue
        table.loc[name, "log_evidence"] = evidence.log
        with _record_errors(f"{name}: no log_fit.", notes):
            rows = problem.table if len(problem.table) else data
            table.loc[name, "log_fit"] = map_estimate(problem.model, rows, seed=settings.seed).log_likelihood
        with _record_errors(f"{name}: no log_evidence_laplace.", notes):
            table.loc[name, "log_evidence_laplace"] = fitted.evidence("laplace").log
        with _record_errors(f"{name}: no log_evidence_bic.", notes):
            optimum = problem.maximize_likelihood()
            table.loc[name, "n_parameters"] = optimum.n_parameters
            _, bic = optimum.require_bounded().compute_information_criteria(fitted.n_rows)
            table.loc[name, "log_evidence_bic"] = -bic / 2
    table["log_occam_factor"] = table["log_evidence"] - table["log_fit"]
    return Occam(table, notes)


@contextmanager
def _record_errors(prefix: str, notes: list[str]) -> Iterator[None]:
    """Catch a ModelError, and append its message to ``notes`` after ``prefix``."""
    try:
        yield
    except ModelError as error:
        notes.append(f"{prefix} {error}")
