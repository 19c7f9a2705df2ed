"""A predictor's levels, range and observed values, and the default values at which to evaluate it."""

import ast
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mmlppl.arrays import Array
from mmlppl.errors import DataError, ModelError, format_list, format_suggestion
from mmlppl.formulas.design import Design
from mmlppl.formulas.expression import get_column_name, get_function_name
from mmlppl.formulas.formula import list_column_names
from mmlppl.latent.inputs import get_row_weights
from mmlppl.latent.specification import Specification
from mmlppl.tables.dates import convert_labels_to_days
from mmlppl.tables.labels import find_level_indices, normalize_label
from mmlppl.tables.table import Table

MAX_DISCRETE_VALUE_COUNT = 10
_GRID_POINT_COUNT = 25
_MILLISECONDS_PER_DAY = 86_400_000


class Predictor(NamedTuple):
    name: str
    levels: Array | None
    """A factor's levels in model order: strings, or numbers if the column is numeric."""
    extent: tuple[float, float] | None
    observed_values: Array | None
    """A numeric column's values, or None if no table has it."""
    counts: Array | None
    """The observation count of each value, if the rows have trials or weights."""
    is_date: bool = False
    """Whether the numbers above are days since 1970-01-01."""
    has_trend: bool = False
    """Whether it is a numeric term as well as a grouping, as in ``year + (1 | year)``."""

    @classmethod
    def build(cls, name: str, models: Sequence[Specification], tables: Sequence[Table]) -> Predictor:
        """``tables`` are in order of preference. A column is a factor if any of the models takes it as one."""
        table = next((candidate for candidate in tables if len(candidate) and name in candidate.names), None)
        extent = next(
            (design.learnt.ranges[name] for design in _iterate_designs(models) if name in design.learnt.ranges), None
        )
        observed_values = table.get_numbers(name) if table is not None and table.is_numeric(name) else None
        if extent is None and observed_values is not None:
            extent = [observed_values.min(), observed_values.max()]
        labels = next(_iterate_level_lists(name, models), None)
        if labels is None and table is not None:
            if pd.api.types.is_bool_dtype(table.frame[name]):
                labels = ["False", "True"]
            elif extent is None:
                labels = list(table.get_labels(name).categories)
        is_numeric = extent is not None and not _is_padded_code(name, labels or [], models)
        is_date = any(name in design.learnt.dates for design in _iterate_designs(models))
        is_date |= table is not None and table.is_date(name)
        levels = None if labels is None else _parse_labels(labels, is_numeric, is_date)
        has_trend = levels is not None and levels.dtype == float and _is_numeric_term(name, models)
        counts = None if table is None else get_row_weights(models[0], table)
        bounds = None if extent is None else (extent[0], extent[1])
        return cls(name, levels, bounds, observed_values, counts, is_date, has_trend)

    def to_column(self, values: Array) -> Array:
        """Return ``values`` as a table holds them, with days converted to dates."""
        if not self.is_date or values.dtype == object:
            return values
        return np.round(values * _MILLISECONDS_PER_DAY).astype("int64").view("datetime64[ms]")

    @property
    def unit(self) -> str:
        return "day" if self.is_date else "unit"

    @property
    def discrete_values(self) -> Array | None:
        """The levels, or a numeric column's distinct values if there are at most ``MAX_DISCRETE_VALUE_COUNT``."""
        if self.levels is not None or self.observed_values is None:
            return self.levels
        distinct = pd.unique(self.observed_values)
        return np.sort(distinct) if len(distinct) <= MAX_DISCRETE_VALUE_COUNT else None

    @property
    def is_continuous(self) -> bool:
        is_numeric = self.levels is None or self.has_trend
        return is_numeric and (self.discrete_values is None or len(self.discrete_values) > 2)

    def build_grid(self) -> Array:
        if (self.has_trend or not self.is_continuous) and self.discrete_values is not None:
            return self.discrete_values
        if self.extent is None:
            raise self._build_missing_values_error()
        grid = np.linspace(*self.extent, _GRID_POINT_COUNT)
        if not self.is_date:
            return grid
        steps_per_day = 86_400 if np.any(np.mod(self.extent, 1)) else 1  # whole days, unless the data have times
        return np.unique(np.clip(np.round(grid * steps_per_day) / steps_per_day, *self.extent))

    def get_split_values(self) -> Array:
        if self.discrete_values is not None:
            return self.discrete_values
        return self.compute_quantiles(np.array([0.25, 0.5, 0.75]))

    def compute_quantiles(self, probabilities: Array) -> Array:
        """Return the distinct observed values at ``probabilities``."""
        if self.observed_values is None:
            raise self._build_missing_values_error()
        if self.counts is None or not self.counts.any():
            return np.unique(np.quantile(self.observed_values, probabilities, method="nearest"))
        # Use the ranks of the expanded table, in which the row of smallest weight occurs at least once.
        order = np.argsort(self.observed_values)
        cumulative = np.cumsum(self.counts[order]) / self.counts[self.counts > 0].min(initial=1)
        ranks = np.round(probabilities * (cumulative[-1] - 1))
        return np.unique(
            self.observed_values[order][np.searchsorted(cumulative, ranks, side="right").clip(max=len(order) - 1)]
        )

    def get_contrast_values(self) -> Array:
        if self.discrete_values is None:
            example = '["2021-03-04", "2022-03-04"]' if self.is_date else "[1, 2]"
            raise ModelError(
                f"{self.name!r} is numeric, so pass the values to compare, as in at={{{self.name!r}: {example}}}, "
                f"or use slope({self.name!r})."
            )
        return self.discrete_values

    def get_balanced_values(self) -> Array:
        if self.levels is not None:
            return self.levels
        if self.observed_values is None:
            raise self._build_missing_values_error()
        return np.array([np.average(self.observed_values, weights=self.counts)])

    def validate_values(self, values: Any) -> Array:
        """Validate and deduplicate this predictor's ``values`` in ``at``."""
        argument = f"at[{self.name!r}]"
        values = list(values) if pd.api.types.is_list_like(values) else [values]
        if not values or any(map(pd.api.types.is_list_like, values)):
            raise ModelError(f"{argument} must be a value or a list of values.")
        if self.is_date and (self.levels is None or self.levels.dtype != object):
            return self._validate_dates(argument, values)
        if self.levels is not None:
            if self.levels.dtype == bool:
                values = [bool(value) if value in (0, 1) else value for value in values]
            level_labels, requested_labels = (
                [normalize_label(level) for level in self.levels],
                [normalize_label(value) for value in values],
            )
            indices = find_level_indices(requested_labels, level_labels, numeric=self.extent is not None)
            if (indices < 0).any():
                unknown = requested_labels[indices.argmin()]
                raise DataError(
                    f"{argument} has {unknown!r}, which is not a level. {format_suggestion(unknown, level_labels)}"
                )
            return self.levels[pd.unique(indices)]
        if self.extent is None and all(isinstance(value, str) for value in values):
            return pd.unique(np.array(values, dtype=object))
        if not all(isinstance(value, int | float | np.number | np.bool_) and np.isfinite(value) for value in values):
            raise DataError(f"{argument} must hold finite numbers, not {format_list(map(repr, values))}.")
        return pd.unique(np.array(values, dtype=float))

    def _validate_dates(self, argument: str, values: list[Any]) -> Array:
        labels = [str(pd.Timestamp(value) if isinstance(value, np.datetime64) else value) for value in values]
        days = convert_labels_to_days(labels)
        if days is None or np.isnan(days).any():
            raise DataError(f'{argument} must hold dates, such as "2021-03-04", not {format_list(map(repr, labels))}.')
        if self.levels is not None and not self.has_trend and not (is_level := np.isin(days, self.levels)).all():
            level_labels = map(normalize_label, pd.DatetimeIndex(self.to_column(self.levels)))
            unknown = labels[is_level.argmin()]
            raise DataError(
                f"{argument} has {unknown!r}, which is not a level. The levels are {format_list(level_labels)}."
            )
        return pd.unique(days)

    def _build_missing_values_error(self) -> DataError:
        return DataError(
            f"A loaded or streamed fit does not hold the values of {self.name!r}. "
            f"Pass them with at={{{self.name!r}: ...}}, or pass a table as over=."
        )


def _iterate_designs(models: Sequence[Specification]) -> Iterator[Design]:
    for model in models:
        yield from model.designs


def _iterate_level_lists(name: str, models: Sequence[Specification]) -> Iterator[list[str]]:
    for design in _iterate_designs(models):
        for key, node in design.formula.factors.items():
            inner = node.args[0] if isinstance(node, ast.Call) and get_function_name(node) == "C" else node
            if isinstance(inner, ast.Name) and get_column_name(inner) == name and "levels" in design.learnt.kinds[key]:
                yield design.learnt.kinds[key]["levels"]
    predictors = (predictor for model in models for predictor in model.linear_predictors)
    yield from (
        grouping.levels for predictor in predictors for grouping in predictor.groupings if grouping.by == (name,)
    )


def has_levels(name: str, model: Specification) -> bool:
    """Whether ``model`` uses the column ``name`` as a factor or a grouping."""
    return any(_iterate_level_lists(name, [model])) or any(name in grouping.by for grouping in model.groupings)


def _is_padded_code(name: str, labels: list[str], models: Sequence[Specification]) -> bool:
    """Whether ``labels`` are zero-padded codes, such as 007, that no formula uses as numbers."""
    nodes = (
        node
        for design in _iterate_designs(models)
        for node in (*design.formula.factors.values(), *design.formula.offsets)
    )
    is_padded = any(re.match(r"0\d", label) for label in labels)
    return is_padded and all(get_function_name(node) == "C" for node in nodes if name in list_column_names([node]))


def _is_numeric_term(name: str, models: Sequence[Specification]) -> bool:
    """Whether the population-level terms use the column ``name``, and never as a factor."""
    kinds = [
        model.design.learnt.kinds[key]
        for model in models
        for key, node in model.design.formula.factors.items()
        if name in list_column_names([node])
    ]
    return bool(kinds) and not any("levels" in kind for kind in kinds)


def list_interacting_columns(names: Collection[str], model: Specification) -> set[str]:
    """Return the columns that share a term, an offset or a grouping of the mean with any of ``names``."""
    formula = model.design.formula
    terms = (*formula.terms, *(tuple(filter(None, smooth)) for smooth in formula.smooths))
    column_sets = [set(list_column_names([formula.factors[key] for key in term])) for term in terms]
    column_sets += [set(list_column_names([node])) for node in formula.offsets]
    for grouping in model.groupings:
        nodes = [node for design in grouping.designs for node in design.formula.factors.values()]
        column_sets.append({*grouping.by, *list_column_names(nodes)})
    return set().union(*(columns for columns in column_sets if not columns.isdisjoint(names)))


def _parse_labels(labels: list[str], is_numeric: bool, is_date: bool) -> Array:
    strings = np.array(labels, dtype=object)
    if is_date and (days := convert_labels_to_days(labels)) is not None:
        return days
    if not is_numeric:
        return strings
    if set(labels) <= {"False", "True"}:
        return strings == "True"
    numbers = np.asarray(pd.to_numeric(strings, errors="coerce"), dtype=float)
    # Codes such as 1.1 and 1.10 are one number but two levels, and a long identifier loses digits as a float.
    is_lossless = (np.abs(numbers) < 2**53).all() and len(set(numbers)) == len(numbers)
    return numbers if is_lossless else strings


def has_constant_slope(name: str, model: Specification) -> bool:
    """Whether the column ``name`` occurs only untransformed and outside interactions."""
    for formula in (design.formula for design in _iterate_designs([model])):
        keys = {key for key, node in formula.factors.items() if name in list_column_names([node])}
        is_transformed = any(not isinstance(formula.factors[key], ast.Name) for key in keys)
        is_interacting = any(len(term) > 1 and keys & set(term) for term in formula.terms)
        if is_transformed or is_interacting or name in list_column_names(list(formula.offsets)):
            return False
    return True


def may_be_discontinuous(name: str, model: Specification) -> bool:
    """Whether the formula applies a comparison or a rounding to the column ``name``."""
    return bool(_find_operations(name, model) & {"Compare", "Mod", "floor", "sign", "C"})


def may_have_pole(name: str, model: Specification) -> bool:
    """Whether the formula's derivative may be unbounded as the column ``name`` approaches zero."""
    return bool(
        _find_operations(name, model) & {"Div", "Pow", "log", "log2", "log10", "sqrt", *(model.functions or {})}
    )


def _find_operations(name: str, model: Specification) -> set[str]:
    """Return the functions and operators that the formula applies to the column ``name``."""
    formulas = [design.formula for design in _iterate_designs([model])]
    nodes = (node for formula in formulas for node in (*formula.factors.values(), *formula.offsets))
    expressions = (expression for node in nodes for expression in ast.walk(node) if isinstance(expression, ast.expr))
    return {
        get_function_name(expression) or type(getattr(expression, "op", expression)).__name__
        for expression in expressions
        if name in list_column_names([expression])
    }
