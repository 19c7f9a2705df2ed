"""A validated query: the cells at which predictors are set, and the reference rows to average over."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mmlppl.arrays import Array
from mmlppl.errors import DataError, ModelError, format_count, format_list, format_suggestion
from mmlppl.formulas.design import Design
from mmlppl.formulas.formula import list_column_names
from mmlppl.inference.effects.predictors import Predictor, has_levels
from mmlppl.inference.effects.submodels import Submodel
from mmlppl.latent.inputs import get_row_weights
from mmlppl.latent.specification import Specification
from mmlppl.tables.reading import Data, coerce_table
from mmlppl.tables.table import Table, align_column_names

type By = str | Sequence[str] | None
type At = Mapping[str, Any] | None
type Columns = dict[str, Array]

MAX_RESULT_ROW_COUNT = 5_000
_MAX_BALANCED_ROW_COUNT = 1_000_000


class TrainingSample(NamedTuple):
    """A value for ``over``: a subset of the training rows, treated like the full training table."""

    table: Table


class ReferenceRows(NamedTuple):
    """The distinct rows to average over, restricted to the columns that the query does not set."""

    table: Table
    shares: Array
    unobserved: list[str]
    """The groupings in which the rows have no level."""
    is_integrated: bool
    """Whether the effects of those groupings are integrated over their population. Otherwise they are zero."""

    def merge_rows(self, names: set[str]) -> ReferenceRows:
        """Keep the first of the rows that agree in the columns ``names``, with their total share."""
        keys = [self.table.get_raw_labels(name).codes for name in self.table.names if name in names]
        _, first_indices, codes = np.unique(
            [np.zeros(len(self.shares)), *keys], return_index=True, return_inverse=True, axis=1
        )
        return self._replace(table=self.table.take(first_indices), shares=np.bincount(codes.ravel(), self.shares))


class Query:
    def __init__(self, submodels: Sequence[Submodel], names: list[Any], by: By, at: At, over: Data) -> None:
        self.submodels, self.names, self.name = submodels, names, names[0]
        self.predictor_names = list(
            dict.fromkeys(predictor for submodel in submodels for predictor in submodel.model.predictors)
        )
        if not isinstance(at, Mapping | None):
            raise ModelError(f'at must map predictors to values, as in at={{"x": [0, 1]}}, not {at!r}.')
        self.at = dict(at or {})
        self.by: list[Any] = list(by) if isinstance(by, list | tuple) else [] if by is None else [by]
        for argument, predictor_names in (("name", names), ("by", self.by), ("at", self.at)):
            for predictor_name in predictor_names:
                self._require_predictor(argument, predictor_name)
        if len(set(names)) < len(names):
            raise ModelError(f"name must list different predictors, not {names!r}.")
        if name := next((name for name in names if name in self.by), None):
            raise ModelError(f"by cannot be {name!r} itself. To choose its values, write at={{{name!r}: [...]}}.")
        keyword = over if isinstance(over, str) and over in ("balanced", "observed") else None
        self.is_balanced = keyword == "balanced"
        self.sample = over.table if isinstance(over, TrainingSample) else None
        self.over = None if over is None or keyword or self.sample is not None else self._read_over_table(over)
        self.keeps_groups = keyword == "observed" or self.over is not None
        """Whether each row keeps the effects of its observed groups."""
        self.is_constant = False
        """Whether every row gives the same answer, so that a fit without rows needs no ``over``."""

    def _require_predictor(self, argument: str, name: object) -> None:
        if not isinstance(name, str) or name not in self.predictor_names:
            advice = format_suggestion(name, self.predictor_names) if self.predictor_names else "The model has none."
            raise ModelError(f"{argument} must name a predictor, as a column of the data, not {name!r}. {advice}")

    def _read_over_table(self, over: Data) -> Table:
        try:
            table = coerce_table(over)
            names = [
                *self.predictor_names,
                *(name for submodel in self.submodels for name in submodel.model.row_columns),
            ]
            table = table.with_index_columns(names)
            present_names = [name for name in names if name in align_column_names(table.names, names)]
            table = table.select_complete(present_names, can_drop=False)
        except DataError as error:
            raise DataError(f'over must be "balanced", "observed" or a table of the predictors. {error}') from None
        if not len(table):
            raise DataError("over has no rows. Leave it out to average over the training rows.")
        return table

    def build_predictor(self, name: str, submodels: Sequence[Submodel] | None = None) -> Predictor:
        submodels = submodels or self.submodels
        tables = [*(submodel.rows for submodel in submodels), *([] if self.over is None else [self.over])]
        return Predictor.build(name, [submodel.model for submodel in submodels], tables)

    def get_requested_values(self, name: str) -> Array | None:
        return self.build_predictor(name).validate_values(self.at[name]) if name in self.at else None

    def get_contrast_values(self, name: str) -> Array:
        requested_values = self.get_requested_values(name)
        values = self.build_predictor(name).get_contrast_values() if requested_values is None else requested_values
        if len(values) < 2:
            raise ModelError(f"A contrast needs two values of {name!r}, as in at={{{name!r}: [first, second]}}.")
        return values

    def build_cells(self, focal_values: Columns) -> Columns:
        """Return the Cartesian product of the values. The first column of ``focal_values`` varies fastest."""
        values = dict(focal_values)
        for name in dict.fromkeys([*self.by, *self.at]):
            if name not in self.names:
                requested_values = self.get_requested_values(name)
                values[name] = (
                    self.build_predictor(name).get_split_values() if requested_values is None else requested_values
                )
        require_result_row_limit(prod(map(len, values.values())))
        return build_cartesian_product({name: self.build_predictor(name).to_column(values[name]) for name in values})

    def get_rows(self, submodel: Submodel) -> Table:
        return next(table for table in (self.over, self.sample, submodel.rows) if table is not None)

    def build_reference_rows(self, submodel: Submodel, cells: Columns) -> ReferenceRows:
        model, rows = submodel.model, self.get_rows(submodel)
        available = {*cells, *rows.names} if self.keeps_groups and len(rows) else set(cells)
        observed = [grouping for grouping in submodel.groupings if set(grouping.by) <= available]
        unobserved = [grouping.name for grouping in submodel.groupings if grouping not in observed]
        designs = [predictor.design for predictor in submodel.predictors]
        designs += [design for grouping in submodel.groupings for design in grouping.designs]
        used_names = {name for design in designs for name in _list_design_columns(design)}
        used_names |= {name for grouping in observed for name in grouping.by}
        required_names = [name for name in model.predictors if name in used_names and name not in cells]
        for grouping in submodel.groupings:
            if unused_names := [name for name in grouping.by if name in cells and name not in used_names]:
                other_names = [name for name in grouping.by if name not in cells]
                by = other_names[0] if len(other_names) == 1 else other_names
                raise ModelError(f"{unused_names[0]!r} has effects only as part of {grouping.name}. Add by={by!r}.")
        if self.is_balanced:
            return ReferenceRows(*self._build_balanced_grid(submodel, required_names), unobserved, is_integrated=False)
        if not len(rows) and self.is_constant and not self.keeps_groups:
            predictors = [self.build_predictor(name, [submodel]) for name in required_names]
            values = {
                predictor.name: predictor.extent if predictor.levels is None else predictor.levels
                for predictor in predictors
            }
            rows = Table(pd.DataFrame({name: [options[0]] for name, options in values.items() if options is not None}))
        if not len(rows) and (required_names or (self.keeps_groups and unobserved)):
            raise DataError(
                "A loaded or streamed fit does not hold its training rows, so over= is required: pass "
                'a table of the predictors, or over="balanced".'
            )
        if missing_names := [name for name in required_names if name not in rows.names]:
            raise DataError(
                f"over has no column {format_list(map(repr, missing_names))}. Add it, or set its value with at=."
            )
        return ReferenceRows(
            *_find_distinct_rows(model, rows, required_names), unobserved, is_integrated=bool(unobserved)
        )

    def _build_balanced_grid(self, submodel: Submodel, names: list[str]) -> tuple[Table, Array]:
        predictors = (self.build_predictor(name, [submodel]) for name in names)
        values = {predictor.name: predictor.to_column(predictor.get_balanced_values()) for predictor in predictors}
        if (count := prod(map(len, values.values()))) > _MAX_BALANCED_ROW_COUNT:
            raise ModelError(
                f'over="balanced" would cross {count:,} combinations of levels; '
                f"the limit is {_MAX_BALANCED_ROW_COUNT:,}. Set some factors with at=, or average over rows."
            )
        return Table(pd.DataFrame(build_cartesian_product(values), range(count))), np.full(count, 1 / count)

    def describe_averaging(self, references: Sequence[ReferenceRows]) -> str:
        """Return a description of the rows and groups that are averaged over."""
        averaged_names = list(dict.fromkeys(name for reference in references for name in reference.table.names))
        unobserved = list(dict.fromkeys(name for reference in references for name in reference.unobserved))
        clauses = []
        if averaged_names and self.is_balanced:
            factors = [name for name in averaged_names if self.build_predictor(name).levels is not None]
            numeric_names = [name for name in averaged_names if name not in factors]
            clauses += [f"averaged equally over the levels of {format_list(factors)}"] * bool(factors)
            clauses += [f"at the mean of {format_list(numeric_names)}"] * bool(numeric_names)
        elif averaged_names and len(rows := self.get_rows(self.submodels[0])):
            source = "given" if self.over is not None else "training" if self.sample is None else "sampled training"
            clauses.append(
                f"averaged over {format_list(averaged_names)} in the {format_count(len(rows), f'{source} row')}"
            )
            model = self.submodels[0].model
            clauses += [f"weighted by {name}" for name in (model.weight_column, model.trials) if name in rows.names]
        if unobserved and self.is_balanced:
            clauses.append(f"for a typical {format_list(unobserved)}, whose own effects are zero")
        elif unobserved:
            clauses.append(f"for the population of {format_list(unobserved)}")
        return ", ".join(clauses)


def _find_distinct_rows(model: Specification, rows: Table, names: list[str]) -> tuple[Table, Array]:
    """Return the rows that are distinct in the columns ``names``, and each one's fraction of the observations."""
    if not names:
        return Table(pd.DataFrame(index=range(1))), np.ones(1)
    keys = rows.frame[names]
    for name in names:
        if rows.is_numeric(name) and has_levels(name, model):  # 1.1 and 1.10 are one number but two levels
            keys[name] = rows.get_labels(name).codes
    codes = keys.groupby(names, sort=False, observed=True).ngroup().to_numpy()
    first_indices, totals = np.unique(codes, return_index=True)[1], np.bincount(codes, get_row_weights(model, rows))
    if not totals.any():
        raise DataError(f"{model.trials!r} is 0 in every row, so there are no trials to average over.")
    as_levels = {name: rows.get_raw_labels(name) for name in names if not rows.is_numeric(name)}  # cheap to copy
    distinct = rows.assign(as_levels).take(first_indices[totals > 0])
    distinct.frame = distinct.frame[names]
    return distinct, totals[totals > 0] / totals.sum()


def _list_design_columns(design: Design) -> list[str]:
    return list_column_names([*design.formula.factors.values(), *design.formula.offsets])


def build_cartesian_product(values: Columns) -> Columns:
    grids = np.meshgrid(*reversed(values.values()), indexing="ij")
    return {name: grid.ravel() for name, grid in zip(values, reversed(grids), strict=True)}


def require_result_row_limit(count: int) -> None:
    if count > MAX_RESULT_ROW_COUNT:
        raise ModelError(
            f"The query has {count:,} rows; the limit is {MAX_RESULT_ROW_COUNT:,}. Pass fewer values in at=."
        )
