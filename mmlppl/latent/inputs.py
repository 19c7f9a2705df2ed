"""What the likelihood needs of some rows, apart from their response."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mmlppl.arrays import Array, Draws, Rows
from mmlppl.errors import DataError
from mmlppl.formulas.groups import Grouping
from mmlppl.latent.specification import Specification
from mmlppl.likelihoods.base import is_count
from mmlppl.solvers.loadings import Loadings
from mmlppl.tables.table import Table
from mmlppl.terms import LinearPredictor


class Inputs(NamedTuple):
    loadings: Loadings
    """The working matrix, and the groups' columns as written."""
    offset: Array
    weights: Array | None = None
    trials: Array | None = None
    auxiliary: tuple[Inputs, ...] = ()
    """For each of the other linear predictors."""

    @classmethod
    def from_predictor(
        cls, predictor: LinearPredictor, table: Table, rows: Rows = slice(None), unobserved: Collection[str] = ()
    ) -> Inputs:
        """In the groupings named in ``unobserved``, every row has a new level."""
        matrix, groupings = predictor.design.build_matrix(table, rows), predictor.groupings
        loadings = Loadings(matrix, *(_build_group_columns(groupings, table, rows, unobserved) if groupings else ()))
        offset = predictor.offset_factor * predictor.design.compute_offset(table, rows)
        return cls(loadings, np.broadcast_to(offset, len(matrix)))

    @classmethod
    def from_table(cls, model: Specification, table: Table, rows: Rows = slice(None)) -> Inputs:
        """A table to predict may lack its weights or trials. Its rows are then typical, or single trials."""
        mean, *auxiliary = (cls.from_predictor(predictor, table, rows) for predictor in model.linear_predictors)

        def select(argument: str, default: float) -> Array | None:
            if (values := read_row_column(model, table, argument)) is not None:
                return values[rows]
            return None if get_row_column_name(model, argument) is None else np.full(len(mean.offset), default)

        weights, trials = select("weights", model.design.learnt.typical_weight), select("trials", 1.0)
        return cls(mean.loadings, mean.offset, weights, trials, tuple(auxiliary))

    def take(self, rows: Rows) -> Inputs:
        weights, trials = (None if values is None else values[rows] for values in (self.weights, self.trials))
        auxiliary = tuple(inputs.take(rows) for inputs in self.auxiliary)
        return Inputs(self.loadings.take(rows), self.offset[rows], weights, trials, auxiliary)

    def compute_linear(self, draws: Draws, prefix: str = "") -> Array:
        """Return the linear predictor, as rows by draws."""
        dense, groups, new = self.loadings
        total = dense @ draws[f"_{prefix}weights"].T + self.offset.reshape(len(dense), -1 if len(dense) else 1)
        if groups is not None:
            total += groups @ draws[f"{prefix}group_effect"].T
        return total if new is None else total + new @ draws[f"_{prefix}new_effects"].T

    def compute_parameters(self, model: Specification, draws: Draws) -> dict[str, Array]:
        """Return the likelihood's other arguments, each broadcasting to rows by draws."""
        pairs = zip(model.linear_predictors[1:], self.auxiliary, strict=True)
        parameters = build_parameters(
            model, draws, [inputs.compute_linear(draws, predictor.prefix) for predictor, inputs in pairs]
        )
        if self.weights is not None:
            parameters["noise_sd"] = parameters["noise_sd"] / np.sqrt(self.weights)[:, None]
        return parameters if self.trials is None else parameters | {"trials": self.trials[:, None]}


def build_parameters(model: Specification, draws: Draws, auxiliary: Sequence[Array]) -> dict[str, Array]:
    """Return the likelihood's arguments that the table does not give. ``auxiliary`` has those predictors' values."""
    parameters = {
        name: draws[name] for name in [*model.likelihood.parameters, *["noise_sd"] * model.likelihood.has_noise]
    }
    for predictor, linear in zip(model.linear_predictors[1:], auxiliary, strict=False):
        parameters[predictor.argument] = np.exp(linear) if predictor.parameter else linear
    return parameters | ({"ancillary": draws["_ancillary"].T} if "_ancillary" in draws else {})


def _build_group_columns(
    groupings: list[Grouping], table: Table, rows: Rows, unobserved: Collection[str]
) -> tuple[sparse.csr_array, Array | None]:
    known, new = [], []
    for grouping in groupings:
        values = grouping.build_matrix(table, rows)
        codes = (
            np.full((len(values), 1), -1)
            if grouping.name in unobserved
            else grouping.get_level_codes(table)[rows, None]
        )
        indices = np.maximum(codes, 0) * grouping.width + np.arange(grouping.width)
        entries = (values * (codes >= 0)).ravel(), indices.ravel(), np.arange(len(codes) + 1) * grouping.width
        known.append(sparse.csr_array(entries, (len(codes), grouping.size)))
        new.append(values * (codes < 0))
    return sparse.hstack(known, format="csr"), np.hstack(new) if any(values.any() for values in new) else None


def get_row_column_name(model: Specification, argument: str) -> str | None:
    return model.weight_column if argument == "weights" else getattr(model, argument)


def read_row_column(model: Specification, table: Table, argument: str) -> Array | None:
    """Return the checked column of ``"weights"`` or ``"trials"``, if the model has one and the table holds it."""
    name = get_row_column_name(model, argument)
    if name is None or name not in table.names:
        return None
    values = table.get_numbers(name)
    is_valid, rule = (values > 0, "above 0") if argument == "weights" else (is_count(values), "whole numbers from 0")
    if len(invalid := np.flatnonzero(~is_valid)):
        noun = "standard errors" if name == model.se else argument
        raise DataError(
            f"The {noun} in {name!r} must be {rule}, but it has {values[invalid[0]]:g} at "
            f"{table.describe_rows(invalid)}. Correct or remove those rows."
        )
    return values**-2 if name == model.se else values


def get_row_weights(model: Specification, table: Table) -> Array | None:
    """Return the number of observations that each row stands for: its weight or its trials. None stands for 1."""
    return read_row_column(model, table, "trials" if model.trials else "weights")
