"""Bind candidate models to the same rows, and validate that they model the same observations."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from mmlppl.core.base import Model, Problem
from mmlppl.errors import DataError, ModelError, format_list
from mmlppl.inference.fitting import Fit
from mmlppl.inference.persistence.loaded import LoadedFit
from mmlppl.inference.pymc_fit import PyMCFit
from mmlppl.inference.risk import Risk
from mmlppl.tables.observed import Observed
from mmlppl.tables.reading import Data, coerce_table
from mmlppl.tables.stream import coerce_stream
from mmlppl.tables.table import Table

Models = Mapping[str, Any] | Iterable[Any]
"""Models by name, or a list of them, which are then named by their formulas."""
type AnyFit = Fit | PyMCFit

MAX_MODEL_COUNT = 1000


def assign_model_names(models: Models) -> dict[str, Any]:
    named_models: dict[Any, Any]
    if isinstance(models, Mapping):
        named_models = {name if isinstance(name, str | Real) else str(name): model for name, model in models.items()}
    elif isinstance(models, list | tuple):
        named_models = {}
        for position, model in enumerate(models, 1):
            title = getattr(getattr(model, "declared", model), "title", None)
            title = title if isinstance(title, str) else f"model {position}"
            named_models[f"{title} ({position})" if title in named_models else title] = model
    else:
        raise ModelError('models must be a dict such as {"line": line, "curve": curve}, or a list.')
    if not 1 <= len(named_models) <= MAX_MODEL_COUNT:
        raise ModelError(f"models must have between 1 and {MAX_MODEL_COUNT:,} entries, not {len(named_models)}.")
    return named_models


class SharedRows(NamedTuple):
    """The rows that are complete for all the models."""

    table: Table
    by_model: dict[str, Table]
    """The columns that each model uses, by model name."""


def select_shared_rows(
    models: Mapping[str, Model | Risk], data: Data, missing: str, extra_columns: Iterable[str] = ()
) -> SharedRows:
    """``extra_columns`` must also be complete, although no model uses them."""
    if data is None:
        raise DataError(f"data is needed to fit {next(iter(models))!r}.")
    table = coerce_table(data)
    columns_by_model = {name: model.list_required_columns(table) for name, model in models.items()}
    table = table.select_complete(
        [*(column for columns in columns_by_model.values() for column in columns), *extra_columns], missing
    )
    return SharedRows(table, {name: table.select_complete(columns) for name, columns in columns_by_model.items()})


@contextmanager
def prefix_errors(name: str) -> Iterator[None]:
    """Prefix the message of any DataError or ModelError with the model's ``name``."""
    try:
        yield
    except (DataError, ModelError) as error:
        raise type(error)(f"Model {name!r}: {error}") from None


def attach_rows(models: Mapping[str, Any], data: Data) -> dict[str, Any]:
    """Return ``models``, with ``data`` attached to each loaded fit that has no pointwise scores."""
    attached = dict(models)
    for name, model in models.items():
        if isinstance(model, LoadedFit) and model.lacks_scores and data is not None:
            data = coerce_table(data)
            with prefix_errors(name):
                attached[name] = model.attach_rows(data)
    return attached


def bind_shared_problems(
    models: Mapping[str, Model], data: Data, missing: str, fits: Mapping[str, Fit] = {}
) -> dict[str, Problem]:
    """Bind ``models`` to the same rows and measure, and rebind any of ``fits`` that needs a refit."""
    source, model_list, problems = coerce_stream(data), list(models.values()), {}
    if source and model_list and (streamed := model_list[0].bind_stream(model_list, source, missing)):
        problems = dict(zip(models, streamed, strict=True))
    elif models:
        for name, table in select_shared_rows(models, data, missing).by_model.items():
            with prefix_errors(name):
                problems[name] = models[name].bind(table)
    all_problems = problems | {name: fit.problem for name, fit in fits.items()}
    declared = {**models, **{name: fit.declared for name, fit in fits.items()}}
    for name, model in unify_measures(declared, all_problems).items():
        with prefix_errors(name):
            problems[name] = model.bind(all_problems[name].rows)
    return problems


def unify_measures(models: Mapping[str, Model], problems: Mapping[str, Problem]) -> dict[str, Model]:
    """Return rounded versions of the models that must give an interval's probability instead of a density.

    This applies when another model is discrete, or when transforms differ and one distorts a coarse rounding step.
    """
    discrete_models = [problem.model for problem in problems.values() if problem.observed.discrete]
    if any(model.is_binary for model in discrete_models):
        return {}
    steps = [getattr(model, "rounded", None) or 1.0 for model in discrete_models]
    if not steps and len({problem.log_jacobian for problem in problems.values()}) > 1:
        steps = [step for problem in problems.values() if (step := problem.coarse_step)]
    if len(set(steps)) > 1:
        raise ModelError(
            f"The models take the response to be rounded in different steps: {format_list(sorted(set(steps)))}."
        )
    return {
        name: rounded_model for name in problems if steps and (rounded_model := models[name].round_response(steps[0]))
    }


def require_same_observations(observed: Mapping[str, Observed]) -> None:
    (first_name, first), *others = observed.items()
    for name, other in others:
        pair = f"{first_name!r} and {name!r}"
        if not (first.omitted.row_count or other.omitted.row_count):
            _require_same_values(pair, first, other)
        elif first.fingerprint() != other.fingerprint():
            raise DataError(f"{pair} explain different values, by their fingerprints. Fit them to the same rows.")
        if np.any(np.not_equal(first.discrete, other.discrete)):
            raise ModelError(f"Of {pair}, one gives probabilities and the other densities, which cannot be compared.")
        if first.censoring != other.censoring:
            raise ModelError(
                f"{pair} score different things: one gives a probability where the other gives a density, or they "
                "differ in late entry. Give both the same event=, entry= and censor_at=."
            )


def _require_same_values(pair: str, first: Observed, second: Observed) -> None:
    first_values, second_values = np.ravel(first.values), np.ravel(second.values)
    if len(first_values) != len(second_values):
        raise DataError(
            f"{pair} explain different numbers of values, {len(first_values):,} and {len(second_values):,}. "
            "Fit them to the same rows, or pass the declared models and data to compare."
        )
    tolerance = 1e-6 * first_values.std() + 1e-12 * np.abs(first_values)
    if len(mismatch_indices := np.flatnonzero(np.abs(first_values - second_values) > tolerance)):
        if (np.abs(np.sort(first_values) - np.sort(second_values)) <= tolerance.max()).all():
            raise DataError(f"{pair} explain the same values in a different order. Sort their rows identically.")
        raise DataError(
            f"{pair} explain different responses ({first.name} and {second.name} differ at position "
            f"{mismatch_indices[0]}), so they cannot be compared. Write any transform in the formula, as in log(y) ~ x."
        )
