"""K-fold and nested cross-validation (MML 8.2.4, 8.6.1). Bases and defaults are learnt inside each fold."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import starmap
from typing import NamedTuple, Protocol, cast

import numpy as np
import pandas as pd

from mmlppl.arrays import Array
from mmlppl.backend.sampling import Settings
from mmlppl.core.base import Model, Problem, require_model
from mmlppl.display import Displayable, DisplayContent, Plottable
from mmlppl.errors import DataError, ModelError, format_count, require_choice, require_count
from mmlppl.evaluation.candidates import (
    Models,
    assign_model_names,
    require_same_observations,
    select_shared_rows,
    unify_measures,
)
from mmlppl.evaluation.rolling_origin import require_forecast_arguments, split_by_origin
from mmlppl.inference.fitting import METHODS, fit_problem
from mmlppl.inference.risk import Risk
from mmlppl.parallel import run_jobs
from mmlppl.progress import shows_progress
from mmlppl.tables.observed import Observed
from mmlppl.tables.reading import Data
from mmlppl.tables.table import Table


class Splitter(Protocol):
    """The splitter interface of scikit-learn."""

    def split(self, rows: Array, strata: Array, groups: Array | None, /) -> Iterable[tuple[Array, Array]]: ...


type Folds = int | Splitter


class Split(NamedTuple):
    training: Array
    held_out: Array


@dataclass(frozen=True, repr=False)
class CrossValidation(Plottable):
    """``table`` has each model's mean scores per held-out row, with standard errors, best first."""

    table: pd.DataFrame
    pointwise: dict[str, pd.DataFrame]
    metric: str
    n_folds: int
    horizon: int | None = None
    """For forecasts from a rolling origin, the number of times ahead."""

    @property
    def best(self) -> str:
        return self.table.index[0]

    def build_display(self) -> DisplayContent:
        note = (
            f"Means per held-out row: a larger log_score and smaller errors are better. {self.best} is best by "
            f"{self.metric}; diff is each model's gap to it, paired by row."
        )
        title = f"{self.n_folds}-fold cross-validation"
        if self.horizon:
            title = f"Forecasts up to {format_count(self.horizon, 'step')} ahead, from {self.n_folds} origins"
        return DisplayContent(title, self.table, [note])


@dataclass(frozen=True, repr=False)
class NestedCrossValidation(Displayable):
    """``score`` estimates how well choosing a model by cross-validation does on new rows."""

    table: pd.DataFrame
    metric: str
    score: float
    se: float
    inner_score: float
    """The selected model's score in the inner folds, which is optimistically biased."""

    def build_display(self) -> DisplayContent:
        note = (
            f"On rows that played no part in the choice, {self.metric} is {self.score:.4g} ± {self.se:.2g}. "
            f"The inner folds, which chose the model, suggested {self.inner_score:.4g}."
        )
        return DisplayContent("Nested cross-validation", self.table, [note])


@dataclass(frozen=True)
class _CrossValidator:
    """The models, their tables, and the strata and groups that constrain the splits."""

    models: dict[str, Model | Risk]
    tables: dict[str, Table]
    observed: Observed
    strata: Array | None
    groups: Array | None
    method: str
    settings: Settings
    n_jobs: int | None
    times: Array | None = None

    def build_splits(self, folds: Folds, rows: Array, stream: int = 0) -> list[Split]:
        strata, groups = (None if labels is None else labels[rows] for labels in (self.strata, self.groups))
        splitter = (
            cast(Splitter, folds) if hasattr(folds, "get_n_splits") else self._build_k_fold(folds, groups, stream)
        )
        try:
            index_pairs = list(splitter.split(rows, self.observed.values[rows] if strata is None else strata, groups))
        except ValueError as error:
            raise DataError(f"{format_count(len(rows), 'row')} cannot be split this way: {error}") from None
        return [Split(rows[training], rows[held_out]) for training, held_out in index_pairs]

    def _build_k_fold(self, folds: object, groups: Array | None, stream: int) -> Splitter:
        from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

        fold_count, seed = require_count("folds", folds, 2), int(self.settings.create_rng(stream).integers(2**31))
        if groups is None:
            splitter_type = KFold if self.strata is None else StratifiedKFold
        else:
            splitter_type = GroupKFold if self.strata is None else StratifiedGroupKFold
            fold_count = min(fold_count, max(len(np.unique(groups)), 2))
        return splitter_type(fold_count, shuffle=True, random_state=seed)

    def score_models(self, names: list[str], splits: list[Split]) -> dict[str, pd.DataFrame]:
        """Return each model's scores, with one row per held-out row, indexed by position."""
        jobs = [
            (
                name,
                self.models[name],
                self.tables[name],
                self.observed,
                split,
                self.method,
                self._derive_fold_settings(fold),
            )
            for name in names
            for fold, split in enumerate(splits)
        ]
        fold_scores = run_jobs(_score_fold, jobs, self.n_jobs, "Cross-validating")
        return {
            name: pd.concat(fold_scores[index * len(splits) : (index + 1) * len(splits)])
            for index, name in enumerate(names)
        }

    def _derive_fold_settings(self, fold: int) -> Settings:
        return replace(self.settings, seed=self.settings.seed + fold)

    def compute_standard_error(self, values: pd.Series) -> float:
        """Return the standard error of the mean of ``values``, clustered by group, time or repeated row."""
        labels = self.groups if self.times is None else self.times
        clusters = values.index if labels is None else labels[values.index]
        with np.errstate(invalid="ignore"):
            sums = (values - values.mean()).groupby(clusters).sum()
        return float(np.sqrt(len(sums) * sums.var()) / len(values))

    def summarise_scores(self, scores: pd.DataFrame) -> dict[str, float]:
        """Return the mean and standard error of each column of ``scores``."""
        statistics: dict[str, float] = {}
        for column, values in scores.items():
            statistics |= {column: values.mean(), f"{column}_se": self.compute_standard_error(values)}
        return statistics


@shows_progress("Cross-validation")
def cross_validate(
    models: Model | Risk | Models,
    data: Data,
    folds: Folds | None = None,
    *,
    stratify: str | bool | None = None,
    groups: str | None = None,
    time: str | None = None,
    horizon: int = 1,
    metric: str | None = None,
    method: str = "auto",
    seed: int | None = 0,
    missing: str = "raise",
    n_jobs: int | None = None,
) -> CrossValidation:
    """Score one model, or several on the same folds.

    Parameters
    ----------
    models : model, list or dict
        Declared models or ``Risk`` objects. A dict gives their names.
    data : table
        Bases and default priors are learnt again in each training fold.
    folds : int or splitter
        A number of folds, 10 by default, or a scikit-learn splitter. With ``time``, the number of origins.
    time : str
        A column of numbers or dates. Each fold then forecasts from an origin, and trains on the earlier rows alone.
    horizon : int
        How many distinct times after each origin are scored.
    stratify : str or bool
        A column whose levels are spread evenly over the folds, as a binary response is by default.
    groups : str
        A column whose levels stay together, so that the scores are for new groups.
    metric : str
        The ranking metric: ``"log_score"``, ``"squared_error"``, ``"absolute_error"`` or ``"zero_one"``.
    method : str
        As for ``fit``.
    seed : int or None
        The same seed gives the same result.
    missing : str
        ``"raise"``, or ``"drop"`` to drop the rows that have missing values.
    n_jobs : int
        The number of processes.

    Returns
    -------
    CrossValidation
        ``.table`` of means per held-out row, with standard errors; ``.best``; ``.pointwise``.

    Examples
    --------
    >>> data = {"x": np.arange(12), "y": 0.5 * np.arange(12) + np.sin(np.arange(12))}
    >>> mp.cross_validate({"flat": mp.Regression("y ~ 1"), "line": mp.Regression("y ~ x")}, data, 4).best
    'line'
    """
    require_forecast_arguments(time, horizon, folds, stratify is not None or groups is not None)
    validator = _build_validator(models, data, stratify, groups, method, seed, missing, n_jobs, time)
    if validator.times is None:
        splits = validator.build_splits(10 if folds is None else folds, np.arange(len(validator.observed.values)))
    else:
        splits = list(starmap(Split, split_by_origin(validator.times, horizon, cast(int | None, folds))))
    scores = validator.score_models(list(validator.models), splits)
    metric, order = _rank_models(scores, metric)
    best = scores[order[0]][metric]
    rows = {name: validator.summarise_scores(scores[name].assign(diff=scores[name][metric] - best)) for name in order}

    labels = next(iter(validator.tables.values())).frame.index
    sorted_scores = {name: model_scores.sort_index() for name, model_scores in scores.items()}
    pointwise = {
        name: model_scores.set_axis(labels[model_scores.index]) for name, model_scores in sorted_scores.items()
    }
    return CrossValidation(
        pd.DataFrame.from_dict(rows, orient="index"), pointwise, metric, len(splits), horizon if time else None
    )


@shows_progress("Cross-validation")
def nested_cv(
    models: Models,
    data: Data,
    outer: Folds = 5,
    inner: Folds = 5,
    *,
    stratify: str | bool | None = None,
    groups: str | None = None,
    metric: str | None = None,
    method: str = "auto",
    seed: int | None = 0,
    missing: str = "raise",
    n_jobs: int | None = None,
) -> NestedCrossValidation:
    """Choose a model by the inner folds of each outer training set, and score it on the outer held-out rows.

    Parameters
    ----------
    models : list or dict
        The candidates.
    data : table
        The rows to split.
    outer, inner : int or splitter
        The outer folds, which score the selection, and the inner folds, which make it.
    stratify, groups, metric, method, seed, missing, n_jobs
        As for ``cross_validate``.

    Returns
    -------
    NestedCrossValidation
        ``.score`` and ``.se``; the optimistic ``.inner_score``; ``.table``, with each outer fold's choice.

    Examples
    --------
    >>> data = {"x": np.arange(12), "y": 0.5 * np.arange(12) + np.sin(np.arange(12))}
    >>> models = {"flat": mp.Regression("y ~ 1"), "line": mp.Regression("y ~ x")}
    >>> mp.nested_cv(models, data, outer=3, inner=4).table["chosen"].tolist()
    ['line', 'line', 'line']
    """
    validator = _build_validator(models, data, stratify, groups, method, seed, missing, n_jobs)
    records, held_out = [], []
    for fold, split in enumerate(validator.build_splits(outer, np.arange(len(validator.observed.values)))):
        scores = validator.score_models(list(validator.models), validator.build_splits(inner, split.training, fold + 1))
        metric, (selected_name, *_) = _rank_models(scores, metric)
        held_out.append(validator.score_models([selected_name], [split])[selected_name][metric])
        records.append(
            {"chosen": selected_name, "inner": scores[selected_name][metric].mean(), "outer": held_out[-1].mean()}
        )
    table, values = pd.DataFrame(records).rename_axis("fold"), pd.concat(held_out)
    return NestedCrossValidation(
        table, str(metric), values.mean(), validator.compute_standard_error(values), table["inner"].mean()
    )


def _build_validator(
    models: Model | Risk | Models,
    data: Data,
    stratify: str | bool | None,
    groups: str | None,
    method: str,
    seed: int | None,
    missing: str,
    n_jobs: int | None,
    time: str | None = None,
) -> _CrossValidator:
    require_choice("method", method, METHODS)
    settings = Settings(seed=seed)
    named_models = assign_model_names(models if isinstance(models, Mapping | list | tuple) else [models])
    declared = {name: getattr(entry, "declared", entry) for name, entry in named_models.items()}
    declared = {name: model if isinstance(model, Risk) else require_model(model) for name, model in declared.items()}
    if not isinstance(stratify, str | bool | None) or not isinstance(groups, str | None):
        raise ModelError("stratify and groups must each be the name of a column.")
    label_columns = [column for column in (stratify, groups, time) if isinstance(column, str)]
    shared_table, tables = select_shared_rows(declared, data, missing, extra_columns=label_columns)

    problems = {name: declared[name].bind(table) for name, table in tables.items()}
    rounded = unify_measures(
        declared, {name: problem for name, problem in problems.items() if isinstance(problem, Problem)}
    )
    problems |= {name: model.bind(tables[name]) for name, model in rounded.items()}
    declared, observed = declared | rounded, {name: problem.observed for name, problem in problems.items()}
    require_same_observations(observed)

    first_observed = next(iter(observed.values()))
    strata, clusters = (
        shared_table.get_labels(column).codes if isinstance(column, str) else None for column in (stratify, groups)
    )
    if stratify is True or (stratify is None and any(model.is_binary for model in declared.values())):
        strata = first_observed.values
    times = None if time is None else shared_table.get_numbers(time)
    return _CrossValidator(declared, tables, first_observed, strata, clusters, method, settings, n_jobs, times)


def _score_fold(
    name: str, model: Model | Risk, table: Table, observed: Observed, split: Split, method: str, settings: Settings
) -> pd.DataFrame:
    training, held_out = split
    values = observed.values[held_out]
    try:
        if isinstance(model, Risk):
            risk_fit = model.bind(table.take_fold(training)).minimise(settings.seed)
            return pd.DataFrame(risk_fit.compute_losses(table.take_fold(held_out)), held_out)
        fitted = fit_problem(model.bind(table.take_fold(training)), method, settings)
        if fitted.diagnostics and fitted.diagnostics.trouble:
            raise ModelError(f"{fitted.diagnostics.trouble}.")
        prediction = fitted.predict(table.take_fold(held_out))
    except (DataError, ModelError) as error:
        raise type(error)(
            f"Model {name!r}, in the fold that leaves out {table.describe_rows(held_out)}: {error}"
        ) from None
    scores = {"log_score": prediction.logpdf(values)} | prediction.compute_losses(values)
    return pd.DataFrame(scores, index=held_out)


def _rank_models(scores: dict[str, pd.DataFrame], metric: str | None) -> tuple[str, list[str]]:
    common_metrics = [
        name for name in next(iter(scores.values())) if all(name in model_scores for model_scores in scores.values())
    ]
    require_choice("metric", metric := metric or common_metrics[0], common_metrics)
    sign = -1 if metric == "log_score" else 1
    return metric, sorted(scores, key=lambda name: sign * scores[name][metric].mean())
