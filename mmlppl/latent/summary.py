"""A regression's responses, and the QR factor that summarises its rows."""

import ast
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from mmlppl.arrays import Array, Rows, iter_row_blocks
from mmlppl.errors import DataError, ModelError, format_list, require_not_none
from mmlppl.formulas.design import Design
from mmlppl.formulas.expression import format_node, get_column_name
from mmlppl.formulas.response import Response
from mmlppl.latent.inputs import get_row_weights, read_row_column
from mmlppl.latent.labelled_response import MAX_LEVEL_COUNT, read_labelled_response
from mmlppl.latent.specification import Specification
from mmlppl.likelihoods.reparameterised import Labelled
from mmlppl.solvers.factor import Factor
from mmlppl.tables.binary import encode_outcomes, infer_outcomes, to_binary_labels
from mmlppl.tables.observed import Omitted
from mmlppl.tables.table import Table

_MIN_WIDE_LEVEL_COUNT = 200


class Summary(NamedTuple):
    """Each response's observed values, and the factor of the weighted rows: the working matrix, then the responses."""

    observed: list[Array]
    factor: Factor
    log_weight: float = 0.0
    """The sum of the weights' logarithms."""
    omitted: Omitted = Omitted()
    omitted_log_jacobians: tuple[float, ...] = ()
    """For each response, the sum over the rows whose values are omitted."""

    def merge(self, other: Summary) -> Summary:
        observed = [np.append(*pair) for pair in zip(self.observed, other.observed, strict=True)]
        factor, log_weight = self.factor.merge(other.factor), self.log_weight + other.log_weight
        return self._replace(observed=observed, factor=factor, log_weight=log_weight)


def summarise_rows(model: Specification, design: Design, table: Table) -> Summary:
    observed, weights = read_responses(model, design, table), get_row_weights(model, table)
    targets = compute_targets(model, design, table, observed)

    def fill(rows: slice, out: Array) -> None:
        design.build_matrix(table, rows, out=out[:, : design.width])
        for column, values in enumerate(targets, design.width):
            out[:, column] = values[rows]
        if weights is not None:
            out *= np.sqrt(weights[rows, None])

    width, index = design.width + len(targets), design.find_widest_factor()
    if index is not None and len(design.blocks[index].labels) >= _MIN_WIDE_LEVEL_COUNT and len(table) >= 2 * width:
        factor = _factorise_by_level(design, index, table, targets, np.ones(len(table)) if weights is None else weights)
    else:
        factor = Factor.from_blocks(fill, len(table), width)
    return Summary(observed, factor, 0.0 if weights is None or model.trials else float(np.log(weights).sum()))


def _factorise_by_level(design: Design, index: int, table: Table, targets: list[Array], weights: Array) -> Factor:
    """The factor of the rows, without ever writing out the indicators in the block at ``index``.

    A level's rows have the same inner products as their mean and their deviations from it. That leaves one wide
    row for each level, since the indicators do not deviate.
    """
    (slab,), span = design.blocks[index].slabs, design.spans[index]
    codes, level_count = design.get_level_codes(slab.source, table), len(design.learnt.kinds[slab.source]["levels"])
    narrow_width = design.width - (span.stop - span.start) + len(targets)

    def build_narrow_rows(rows: Rows) -> Array:
        """The columns after the indicators, and then those before."""
        before, after = np.hsplit(design.build_matrix_without_block(index, table, rows), [span.start])
        return np.column_stack([after, *(values[rows] for values in targets), before])

    # Measured from a row of its own level, a column that is constant within levels deviates by exactly zero.
    observed_codes, first_rows = np.unique(codes, return_index=True)
    origins, shifts = np.zeros((2, level_count, narrow_width))
    origins[observed_codes] = build_narrow_rows(first_rows)
    totals = np.bincount(codes, weights, level_count)
    for rows in iter_row_blocks(len(table), narrow_width):
        fractions = weights[rows] / np.where(totals, totals, 1)[codes[rows]]
        np.add.at(shifts, codes[rows], fractions[:, None] * (build_narrow_rows(rows) - origins[codes[rows]]))

    def fill_deviations(rows: slice, out: Array) -> None:
        out[:] = (build_narrow_rows(rows) - origins[codes[rows]] - shifts[codes[rows]]) * np.sqrt(weights[rows, None])

    # With the indicators first the means are already a triangle, but for a reference level, which has no column.
    size, coded = span.stop - span.start, slice(slab.start, slab.stop)
    means = (origins + shifts) * np.sqrt(totals)[:, None]
    deviations = Factor.from_blocks(fill_deviations, len(table), narrow_width).triangle
    triangle = np.zeros((size + narrow_width, size + narrow_width), order="F")
    triangle[np.diag_indices(size)] = np.sqrt(totals[coded])
    triangle[:size, size:] = means[coded]
    triangle[size:, size:] = np.linalg.qr(np.vstack([deviations, np.delete(means, coded, axis=0)]), mode="r")
    return Factor(triangle, len(table)).roll_columns(span.start)


def compute_targets(model: Specification, design: Design, table: Table, observed: list[Array]) -> list[Array]:
    """Each response on the model's scale, less the offset."""
    modelled = [model.build_response(design, table, index).to_model(values)[0] for index, values in enumerate(observed)]
    if model.hurdle:
        modelled = [np.nan_to_num(values, neginf=0) for values in modelled]
    return [values - design.compute_offset(table) for values in modelled] if design.formula.offsets else modelled


def read_responses(model: Specification, design: Design, table: Table) -> list[Array]:
    if model.likelihood.binary:
        return [read_binary_response(design, table)]
    if isinstance(model.likelihood, Labelled):
        return [read_labelled_response(model.likelihood, design, table)]
    responses = [model.build_response(design, table, index) for index in range(len(design.formula.responses))]
    if len({response.name for response in responses}) < len(responses):
        raise ModelError("The formula has the same response twice.")
    observed = [_read_numbers(model, response, design, table) for response in responses]
    if model.rounded is not None or not model.likelihood.has_noise:
        _require_support(model, responses[0].name, observed[0], table)
    return observed


def _read_numbers(model: Specification, response: Response, design: Design, table: Table) -> Array:
    if isinstance(response.observed, ast.Name):
        _require_numeric(get_column_name(response.observed), table)
    if not (model.hurdle and model.likelihood.has_noise):
        return response.evaluate_observed(design.create_evaluator(table))
    if response.to_model(np.zeros(1))[0][0] != -np.inf:
        raise ModelError(f"Under hurdle= the other values are positive, so write log({response.name}) ~ ...")
    observed = design.create_evaluator(table).evaluate_finite(response.observed)
    response.evaluate_observed(design.create_evaluator(table, np.flatnonzero(observed)))
    return observed


def _require_numeric(name: str, table: Table) -> None:
    """A few labels are categories, and not numbers with a stray code."""
    if table.is_numeric(name) or not len(table):
        return
    levels, is_ordered = table.get_declared_levels(name)
    if len(levels) <= MAX_LEVEL_COUNT and (is_ordered or pd.isna(pd.to_numeric(levels, errors="coerce")).all()):
        families = '"bernoulli"' if len(levels) == 2 else '"ordinal"' + ' or "categorical"' * (not is_ordered)
        codes_hint = " For a labelled column's codes, read its file with value_labels=False." * is_ordered
        raise DataError(
            f"{name} holds the categories {format_list(map(repr, levels))}. Use family={families}.{codes_hint}"
        )


def _require_support(model: Specification, name: str, values: Array, table: Table) -> None:
    likelihood, rule = model.likelihood, model.likelihood.support
    parameters = {
        key: np.array([getattr(prior, "typical", prior or 1.0)]) for key, prior in likelihood.parameters.items()
    }
    parameters |= {"trials": require_not_none(read_row_column(model, table, "trials"))} if likelihood.has_trials else {}
    if model.rounded is not None:
        steps, rule = values / model.rounded, f"a multiple of {model.rounded:g}"
        is_valid = np.abs(steps - np.round(steps)) < 1e-6
    else:
        is_valid = likelihood.allows(values, np.zeros(len(values)), **parameters)
    if len(invalid := np.flatnonzero(~is_valid)):
        raise DataError(
            f"Under this family {name} must be {rule}, but it is {values[invalid[0]]:g} at "
            f"{table.describe_rows(invalid)}. Correct those rows, or choose another family."
        )


def read_binary_response(design: Design, table: Table) -> Array:
    """The response as 0 and 1. The design learns the two outcomes from the first rows that it sees."""
    (node,) = design.formula.responses
    name = format_node(node).strip("`")
    values = (
        table.get_labels(get_column_name(node))
        if isinstance(node, ast.Name)
        else design.create_evaluator(table).evaluate_finite(node)
    )
    labels = to_binary_labels(values)
    if design.learnt.outcomes is None:
        design.learnt = replace(design.learnt, outcomes=infer_outcomes(name, labels))
    return encode_outcomes(name, labels, require_not_none(design.learnt.outcomes))
