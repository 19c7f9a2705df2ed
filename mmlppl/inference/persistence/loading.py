"""``load``: from a file's record back to a fit."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from mmlppl.arrays import Draws
from mmlppl.core.base import Problem
from mmlppl.core.solutions import State
from mmlppl.errors import DataError, ModelError, require_not_none
from mmlppl.files import PathLike
from mmlppl.formulas.expression import Functions
from mmlppl.inference.fitting import Fit
from mmlppl.inference.persistence.codec import decode
from mmlppl.inference.persistence.container import Contents, read_file
from mmlppl.inference.persistence.loaded import LoadedFit, StoredPosterior, StoredProblem
from mmlppl.inference.persistence.migration import migrate, migrate_solution
from mmlppl.inference.persistence.rows import decode_table
from mmlppl.inference.posterior import Posterior, build_solved_posterior
from mmlppl.progress import shows_progress
from mmlppl.tables.observed import Observed, Omitted
from mmlppl.tables.table import Table


@shows_progress("Loading")
def load(path: PathLike, *, functions: Functions | None = None) -> Fit:
    """Read a saved fit. No code in the file is run, and a damaged file is refused.

    Parameters
    ----------
    path : path
        A file that ``Fit.save`` wrote.
    functions : mapping
        Any functions of your own that the formula names.

    Returns
    -------
    Fit
        It summarises and predicts as the saved one did.

    Examples
    --------
    >>> mp.fit(mp.Proportion("hit"), {"hit": [1, 1, 0]}).save("fit.nc")
    >>> mp.load("fit.nc").n_rows
    3
    """
    path = Path(os.path.expanduser(path))
    if not os.path.isfile(path):
        raise DataError(f"There is no file {str(path)!r}.")
    contents = read_file(path)
    try:
        text, arrays = contents.read_record()
        record = decode(migrate(text, contents.version, functions or {}), arrays, functions or {})
        fit = LoadedFit(_restore_posterior(_restore_problem(record, contents), record, contents), record)
    except DataError, ModelError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise DataError(f"{path.name} is damaged: its record cannot be read ({error!r}).") from None
    fit.warn_if_unconverged()
    return fit


def _restore_problem(record: State, contents: Contents) -> Problem:
    model, (name, discrete) = record["model"], record["observed"]
    if record.get("table"):
        table = decode_table(record["table"])
        problem = model.bind(table)
    else:
        if "observed_data" in contents.tree:
            observed = Observed(name, _read_group(contents, "observed_data")["y"], discrete)
        else:
            observed = Observed(name, np.empty(0), discrete, Omitted(*record["omitted"]))
        observed = observed._replace(censoring=record.get("censoring", ""))
        problem = model.restore_problem(observed, record["state"]) or StoredProblem(record, observed)
        problem.table = Table(pd.DataFrame())
    problem.table.dropped = record["dropped"]
    vars(problem).update(record["facts"])
    return problem


def _restore_posterior(problem: Problem, record: State, contents: Contents) -> Posterior:
    posterior: Posterior
    if record["method"] != "mcmc" and "solution" in record:
        exact = require_not_none(problem.restore_solution(migrate_solution(problem, record["solution"])))
        posterior = build_solved_posterior(problem, exact, record["settings"])
    else:
        posterior = StoredPosterior(problem, record, _read_group(contents, "sample_stats"))
    by_chain = _read_group(contents, "posterior")
    public = {name: values.reshape(np.prod(values.shape[:2]), *values.shape[2:]) for name, values in by_chain.items()}
    posterior.draws = public | record["private_draws"]
    if not isinstance(record.get("pointwise", ""), str):
        posterior.pointwise = record["pointwise"]
    return posterior


def _read_group(contents: Contents, group: str) -> Draws:
    variables = contents.tree[group].to_dataset().data_vars if group in contents.tree else {}
    return {str(name): variable.values for name, variable in variables.items()}
