"""``compare``: a table of candidate models, scored by prediction and by evidence."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mmlppl.arrays import Array, log_sum_exp
from mmlppl.backend.pymc_density import Potentials, PyMCDensity, is_pymc_model
from mmlppl.backend.sampling import Settings
from mmlppl.core.base import Model, Problem, require_model
from mmlppl.errors import DataError, ModelError, format_count, format_list, require_choice, require_positive
from mmlppl.evaluation.bayes_factors import get_strength_label
from mmlppl.evaluation.candidates import (
    AnyFit,
    Models,
    assign_model_names,
    attach_rows,
    bind_shared_problems,
    prefix_errors,
    require_same_observations,
)
from mmlppl.evaluation.comparison import COLUMN_DESCRIPTIONS, Comparison
from mmlppl.evaluation.differences import MIN_ROW_COUNT, Difference, compute_difference, describe_withheld_errors
from mmlppl.evaluation.model_scores import ModelScores
from mmlppl.evaluation.stacking import compute_stacking_weights
from mmlppl.formulas.correlation import Correlation
from mmlppl.inference.fitting import METHODS, Fit, fit_problem
from mmlppl.inference.group_scores import Groups
from mmlppl.inference.pymc_fit import PyMCFit
from mmlppl.inference.pymc_result import PyMCResult
from mmlppl.inference.scores import Pointwise
from mmlppl.latent.specification import Specification
from mmlppl.parallel import run_jobs
from mmlppl.progress import shows_progress
from mmlppl.tables.reading import Data, coerce_table
from mmlppl.tables.stream import coerce_stream
from mmlppl.tables.table import Table

type _Prepared = Fit | Problem | PyMCDensity


@shows_progress("Comparing")
def compare(
    models: Models,
    data: Data = None,
    method: str = "auto",
    *,
    groups: str | None = None,
    seed: int | None = 0,
    missing: str = "raise",
    prior_odds: Mapping[str, float] | None = None,
    potentials: Potentials = None,
    draws: int | None = None,
    chains: int = 4,
    n_jobs: int | None = None,
) -> Comparison:
    """Compare models of the same observations by LOO, WAIC, evidence, AIC and BIC.

    Parameters
    ----------
    models : dict or list
        Each is a declaration, a ``Fit``, a ``pm.Model``, or a ``(pm.Model, idata)`` pair.
    data : table or stream
        Needed for the declarations, and to compare the rows of a fit that was saved without them.
    method, seed, draws, chains
        As for ``fit``.
    groups : str, optional
        A column. LOO and WAIC then score each of its levels as a whole, as if it were new.
    missing : "raise" or "drop"
        The same rows are dropped from every model.
    prior_odds : dict, optional
        Each model's prior weight, by name. By default they are equal.
    potentials : str or dict
        As for ``evidence``.
    n_jobs : int
        The number of processes.

    Returns
    -------
    Comparison

    Examples
    --------
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [2, 4, 5, 8, 11, 12]}
    >>> mp.compare([mp.Regression("y ~ 1"), mp.Regression("y ~ x")], data).table.index[0]
    'y ~ x'
    """
    require_choice("method", method, METHODS)
    models, settings = assign_model_names(models), Settings(draws, chains, seed)
    log_prior = _compute_log_prior(prior_odds, list(models))
    if data is not None and not coerce_stream(data):
        data = coerce_table(data)
    if isinstance(data, Table) and missing == "drop" and groups in data.names:
        labelled = data.select_complete([str(groups)], missing)
        data = data.take_matching(labelled)
        data.dropped = labelled.dropped
    # A PyMC model is compared through its sample, whether or not it has been fitted.
    models = {
        name: model.posterior.sample if isinstance(model, PyMCResult) else model
        for name, model in attach_rows(models, data).items()
    }
    prepared = _prepare_models(models, data, missing, potentials)
    row_groups = None if groups is None else _find_groups(groups, prepared, data)
    all_scores = _fit_models(models, prepared, method, settings, row_groups, n_jobs)
    fits = {name: model_scores.fit for name, model_scores in all_scores.items()}
    for name, fitted in fits.items():
        if isinstance(fitted, Fit):
            fitted.warn_if_unconverged()
        if isinstance(fitted, Fit) and isinstance(models[name], Model) and isinstance(data, Table):
            fitted.source = data  # critique searches the unused columns for groups

    scores = {name: model_scores.pointwise for name, model_scores in all_scores.items() if model_scores.pointwise}
    pointwise_loo = {name: pointwise.loo for name, pointwise in scores.items()}
    table, notes = _build_table(all_scores, scores, log_prior)
    return Comparison(
        table, fits, _collect_notes(all_scores) + notes, pd.DataFrame(pointwise_loo), settings.seed, groups
    )


def _compute_log_prior(prior_odds: Mapping[str, float] | None, names: list[str]) -> pd.Series:
    if prior_odds is not None and (not isinstance(prior_odds, Mapping) or set(prior_odds) != set(names)):
        raise ModelError(f"prior_odds must be a dict with a weight for each of {format_list(map(repr, names))}.")
    odds = [require_positive(f"prior_odds[{name!r}]", prior_odds[name]) if prior_odds else 1.0 for name in names]
    return pd.Series(np.log(odds), names)


def _prepare_models(models: dict[str, Any], data: Data, missing: str, potentials: Potentials) -> dict[str, _Prepared]:
    """Convert each model to a fit, a problem or a density, and validate all of them before any sampling."""
    fits = {name: model for name, model in models.items() if isinstance(model, Fit)}
    prepared: dict[str, _Prepared] = dict(fits)
    declared = {}
    for name, entry in models.items():
        with prefix_errors(name):
            if is_pymc_model(candidate := entry[0] if isinstance(entry, tuple) and len(entry) == 2 else entry):
                prepared[name] = PyMCDensity(candidate, potentials)
            elif isinstance(entry, PyMCFit):
                prepared[name] = entry.source
            elif name not in prepared:
                declared[name] = require_model(entry)
    prepared |= bind_shared_problems(declared, data, missing, fits)
    require_same_observations({name: prepared[name].observed for name in models})
    return prepared


def _find_groups(name: str, prepared: dict[str, _Prepared], data: Data) -> Groups:
    """The models share their rows, so any of them that has the column will do."""
    problems = [entry.problem if isinstance(entry, Fit) else entry for entry in prepared.values()]
    tables = [problem.rows for problem in problems if not isinstance(problem, PyMCDensity)]
    if len(tables) < len(problems):
        raise ModelError("groups= needs declared models or their fits, because a PyMC model has no columns.")
    sources = [data, *(entry.source for entry in prepared.values() if isinstance(entry, Fit))]
    source = next((source for source in sources if isinstance(source, Table)), None)
    return Groups.from_table(name, next((table for table in tables if name in table.names), tables[0]), source)


def _fit_models(
    models: dict[str, Any],
    prepared: dict[str, _Prepared],
    method: str,
    settings: Settings,
    groups: Groups | None,
    n_jobs: int | None,
) -> dict[str, ModelScores]:
    # Use a distinct seed per model, because the table assumes independent Monte Carlo errors.
    jobs = [
        (
            name,
            models[name],
            prepared[name],
            method,
            replace(settings, seed=settings.seed + index),
            settings.seed,
            groups,
        )
        for index, name in enumerate(models)
    ]
    n_jobs = n_jobs if all(map(_is_serialisable, prepared.values())) else 1
    return dict(zip(models, run_jobs(_fit_and_score, jobs, n_jobs, "Fitting the models"), strict=True))


def _is_serialisable(prepared: _Prepared) -> bool:
    """Whether ``prepared`` can be sent to a worker process. PyMC, loaded and streamed models cannot."""
    if isinstance(prepared, PyMCDensity):
        return False
    problem = prepared.problem if isinstance(prepared, Fit) else prepared
    return len(problem.table) > 0


def _fit_and_score(
    name: str, entry: Any, prepared: _Prepared, method: str, settings: Settings, node_seed: int, groups: Groups | None
) -> ModelScores:
    fitted: AnyFit
    with prefix_errors(name):
        if isinstance(entry, PyMCFit):
            fitted = entry
        elif isinstance(prepared, PyMCDensity):
            fitted = PyMCFit(prepared, entry[1] if isinstance(entry, tuple) else None, settings)
        elif isinstance(prepared, Fit):
            fitted = prepared
        else:
            fitted = fit_problem(prepared, method, settings, getattr(entry, "declared", entry), node_seed)
    return ModelScores(fitted, groups)


def _find_time_column(fit: AnyFit) -> str | None:
    """Return the time of an AR(1) noise, or a date that is a predictor."""
    if not (isinstance(fit, Fit) and isinstance(model := fit.model, Specification)):
        return None
    if model.correlation and (correlation := Correlation.from_text(model.correlation)).kind == "ar1":
        return correlation.time
    return next((name for name in model.predictors if name in model.design.learnt.dates), None)


def _collect_notes(all_scores: dict[str, ModelScores]) -> list[str]:
    notes = [f"{name}: {note}" for name, model_scores in all_scores.items() for note in model_scores.notes]
    if times := [time for scores in all_scores.values() if (time := _find_time_column(scores.fit))]:
        notes.append(
            f"LOO predicts each row from those on both sides of it in {times[0]}. To choose a model for forecasts, "
            f'use cross_validate(..., time="{times[0]}", horizon=).'
        )
    if dropped := max(getattr(model_scores.fit, "n_dropped", 0) for model_scores in all_scores.values()):
        notes.insert(0, f"Dropped {format_count(dropped, 'row')} with missing values from every model.")
    return notes


def _build_table(
    all_scores: dict[str, ModelScores], scores: dict[str, Pointwise], log_prior: pd.Series
) -> tuple[pd.DataFrame, list[str]]:
    table = pd.DataFrame(
        [model_scores.cells for model_scores in all_scores.values()],
        list(all_scores),
        list(COLUMN_DESCRIPTIONS),
        dtype=float,
    )
    notes = _add_differences(table, scores, {name: all_scores[name].unpredictable_rows for name in scores})
    if table["elpd_waic"].count() > len(scores):
        _subtract_totals(table)
    _add_probabilities(table, log_prior)
    if table["max_log_evidence"].isna().all():
        table = table.drop(columns="max_log_evidence")
    return table.sort_values("elpd_loo", ascending=False, kind="stable").rename_axis("model"), notes


def _add_differences(table: pd.DataFrame, scores: dict[str, Pointwise], unpredictable: dict[str, Array]) -> list[str]:
    """Add the difference and stacking columns to ``table``. Return notes on withheld standard errors."""
    if len({len(pointwise.loo) for pointwise in scores.values()}) > 1:
        counts = format_list(f"{name!r} has {len(pointwise.loo):,}" for name, pointwise in scores.items())
        raise DataError(f"The models split the observations into different numbers of rows: {counts}.")
    loo = {name: pointwise.loo for name, pointwise in scores.items() if not np.isnan(pointwise.loo).any()}
    waic = {name: pointwise.waic for name, pointwise in scores.items()}
    differences = _subtract_best(loo, unpredictable)
    for column, values in (("elpd_diff", differences), ("elpd_waic_diff", _subtract_best(waic, unpredictable))):
        table[column] = pd.Series({name: difference.total for name, difference in values.items()}, dtype=float)
        table[f"{column}_se"] = pd.Series({name: difference.se for name, difference in values.items()}, dtype=float)
    if notes := describe_withheld_errors(differences):
        excluded = np.unique(np.concatenate(list(unpredictable.values())))
        loo = {name: np.delete(values, excluded) for name, values in loo.items()}
    if len(loo) < 2:
        table["stacking_weight"] = pd.Series(1.0, list(loo))
    elif min(map(len, loo.values())) >= MIN_ROW_COUNT:
        table["stacking_weight"] = compute_stacking_weights(loo)
    return notes


def _subtract_totals(table: pd.DataFrame) -> None:
    """Compute unpaired differences from the best model, for when a loaded fit has only total scores."""
    for total, column in (("elpd_loo", "elpd_diff"), ("elpd_waic", "elpd_waic_diff")):
        table[column] = table[total] - table[total].max()
        table[f"{column}_se"] = table[column].where(table[column] == 0)
    table["stacking_weight"] = 1.0 if len(table) == 1 else np.nan


def _subtract_best(scores: dict[str, Array], unpredictable: dict[str, Array]) -> dict[str, Difference]:
    if not scores:
        return {}
    best = max(scores, key=lambda name: scores[name].sum())
    differences = {
        name: compute_difference(values - scores[best], np.union1d(unpredictable[name], unpredictable[best]))
        for name, values in scores.items()
    }
    return differences | {best: Difference(0.0, 0.0)}


def _add_probabilities(table: pd.DataFrame, log_prior: pd.Series) -> None:
    log_evidences = table["log_evidence"].dropna()
    if len(log_evidences) > 1 or len(log_evidences) == len(table):
        table["log_bayes_factor"] = log_evidences - log_evidences.max()
        log_joint = log_evidences - log_evidences.max() + log_prior[log_evidences.index]
        table["probability"] = np.exp(log_joint - log_sum_exp(log_joint.to_numpy()))
    table["strength"] = [get_strength_label(value) if value else "" for value in table["log_bayes_factor"]]
