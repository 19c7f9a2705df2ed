"""Per-cell weighted averages of the expected response or its derivative, computed in row blocks."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from mmlppl.arrays import BLOCK_CELLS, Array, Draws, get_draw_weights, iter_row_blocks, select_spaced_indices
from mmlppl.errors import DataError
from mmlppl.formulas.groups import Grouping
from mmlppl.inference.effects.contrasts import combine_inputs
from mmlppl.inference.effects.expansion import PolynomialExpansion
from mmlppl.inference.effects.new_groups import add_new_levels, compute_variance_excess, compute_variances
from mmlppl.inference.effects.predictors import list_interacting_columns
from mmlppl.inference.effects.query_arguments import Columns, ReferenceRows
from mmlppl.inference.effects.submodels import Submodel
from mmlppl.latent.inputs import Inputs
from mmlppl.solvers.loadings import Loadings
from mmlppl.tables.table import Table
from mmlppl.terms import LinearPredictor
from mmlppl.terms.groups import compute_group_covariances

_MIN_SEPARATED_CELL_COUNT = 8


class Derivative(NamedTuple):
    """Step sizes for a central-difference derivative in the predictor ``name``."""

    name: str
    span: float
    min_magnitude: float
    """Lower bound on the magnitude that scales a step. Steps shrink near zero, for logarithms and roots."""
    fraction: float = 1e-5

    def compute_endpoints(self, values: Array) -> tuple[Array, Array]:
        magnitudes = np.clip(np.abs(values), self.min_magnitude, self.span)
        steps = np.maximum(self.fraction * magnitudes, 4 * np.spacing(np.abs(values)))
        return values + steps, values - steps


class RowBlock(NamedTuple):
    """A block of rows whose weighted sums contribute to the averages of ``cells``."""

    cells: slice
    weights: Array
    """Shape (cells, rows)."""
    upper: Inputs
    lower: Inputs | None
    """For a derivative, the inputs at the lower point of the central difference."""

    @property
    def summation_matrix(self) -> sparse.csr_array:
        cell_count, row_count = self.weights.shape
        return sparse.csr_array(
            (self.weights.ravel(), np.arange(self.weights.size), np.arange(cell_count + 1) * row_count)
        )


class CellAverages:
    """A cell is one combination of the query's predictor values, which is assigned to every reference row."""

    def __init__(
        self, submodel: Submodel, cells: Columns, reference: ReferenceRows, derivative: Derivative | None
    ) -> None:
        self.submodel, self.cells, self.reference, self.derivative = submodel, cells, reference, derivative
        self.cell_count = max(map(len, cells.values()), default=1)
        self._is_unobserved = self._flag_unobserved(submodel.model.groupings)
        self._has_new_levels = False
        # A fit stores the effects of one new level. Reusing them for several levels would misstate the average.
        for index, predictor in enumerate(submodel.predictors):
            new_levels = [self._find_new_levels(grouping) for grouping in predictor.groupings]
            self._has_new_levels |= any(new_levels)
            if any(len(levels) > 1 for levels in new_levels):
                self.submodel = add_new_levels(self.submodel, index, new_levels)

    def _flag_unobserved(self, groupings: list[Grouping]) -> Array:
        is_unobserved = [grouping.name in self.reference.unobserved for grouping in groupings]
        return np.repeat(np.array(is_unobserved, dtype=bool), [grouping.width for grouping in groupings])

    def _find_new_levels(self, grouping: Grouping) -> list[str]:
        if grouping.name in self.reference.unobserved:
            return []
        cell_count = self.cell_count if set(grouping.by) & set(self.cells) else 1
        rows = np.arange(1 if set(grouping.by) <= set(self.cells) else self.n_rows)
        tables = (self._build_cell_rows(cells, rows) for cells in iter_row_blocks(cell_count, len(rows)))
        return list(dict.fromkeys(level for table in tables for level in grouping.find_new_levels(table)))

    @property
    def n_rows(self) -> int:
        return len(self.reference.shares)

    def average_linear_predictor(self) -> Inputs:
        """Return each cell's average of the linear predictor."""
        if self.derivative is not None or self.cell_count < _MIN_SEPARATED_CELL_COUNT or self._has_new_levels:
            return self._sum_blocks()
        return self._separated_average

    @cached_property
    def _separated_average(self) -> Inputs:
        """Terms that share no column with the cells are the same in each, so only the first cell needs every row."""
        merged = self.reference.merge_rows(list_interacting_columns(self.cells, self.submodel.model))
        if len(merged.shares) > self.n_rows / 2:
            return self._sum_blocks()
        exact = self._first_cell._sum_blocks()
        averages = CellAverages(self.submodel, self.cells, merged, None)._sum_blocks()
        correction = combine_inputs(exact, averages.take(slice(1)), -1)
        corrected = combine_inputs(averages, correction.take(np.zeros(self.cell_count, dtype=int)))
        # Select the dense columns, since rounding error in a zero loading could make a cell look inestimable.
        dense = np.where(np.ptp(averages.loadings.dense, axis=0) > 0, averages.loadings.dense, exact.loadings.dense)
        return corrected._replace(loadings=corrected.loadings._replace(dense=dense))

    @cached_property
    def _first_cell(self) -> CellAverages:
        return CellAverages(
            self.submodel, {name: values[:1] for name, values in self.cells.items()}, self.reference, None
        )

    def _sum_blocks(self) -> Inputs:
        model = self.submodel.model
        dense, offset = np.zeros((self.cell_count, model.design.width)), np.zeros(self.cell_count)
        new_level_loadings = np.zeros((self.cell_count, sum(grouping.width for grouping in model.groupings)))
        groups = sparse.csr_array((self.cell_count, sum(grouping.size for grouping in model.groupings)))
        cell_selector = sparse.eye_array(self.cell_count, format="csc")
        for block in self._iterate_blocks():
            # Subtracting row by row leaves an exact zero in every column that does not change.
            rows, summation_matrix = (
                block.upper if block.lower is None else combine_inputs(block.upper, block.lower, -1),
                block.summation_matrix,
            )
            dense[block.cells] += summation_matrix @ rows.loadings.dense
            offset[block.cells] += summation_matrix @ rows.offset
            if model.groupings:
                groups += cell_selector[:, block.cells] @ summation_matrix @ rows.loadings.groups
            if rows.loadings.new is not None:
                new_level_loadings[block.cells] += summation_matrix @ rows.loadings.new * ~self._is_unobserved
        return Inputs(
            Loadings(
                dense, groups if model.groupings else None, new_level_loadings if new_level_loadings.any() else None
            ),
            offset,
        )

    def average_directly(self, draws: Draws) -> Array:
        """Return the averages, with shape (cells, draws), by evaluating every row at every draw."""
        expected, draw_count = self._build_expectation(draws), len(draws["coef"])
        totals = np.zeros((self.cell_count, draw_count))
        for block in self._iterate_blocks():
            summation_matrix = block.summation_matrix.tocsc()
            for rows in iter_row_blocks(block.weights.size, draw_count):
                values = expected(block.upper.take(rows))
                if block.lower is not None:
                    values -= expected(block.lower.take(rows))
                first, last = np.array([rows.start, rows.stop - 1]) // block.weights.shape[1]
                totals[block.cells][first : last + 1] += summation_matrix[first : last + 1, rows] @ values
        return totals

    def average_shifted(self, draws: Draws, shifts: Array) -> Array:
        """Return the first cell's average with each row of ``shifts`` added to its only linear predictor."""
        compute_linear, totals = self._build_linear_function(self.submodel.predictors[0], draws), np.zeros(shifts.shape)
        for block in self._first_cell._iterate_blocks():
            for rows in iter_row_blocks(block.weights.size, shifts.shape[1]):
                linear, variance = compute_linear(block.upper.take(rows))
                variances = {} if variance is None else {0: variance}
                for total, shift in zip(totals, shifts, strict=True):
                    total += block.weights[0, rows] @ self.submodel.compute_expected([linear + shift], draws, variances)
        return totals

    def _build_expectation(self, draws: Draws) -> Callable[[Inputs], Array]:
        """Return a function from row inputs to their expected responses at each of ``draws``."""
        functions = [self._build_linear_function(predictor, draws) for predictor in self.submodel.predictors]

        def compute_expectation(inputs: Inputs) -> Array:
            pairs = zip(functions, (inputs, *inputs.auxiliary), strict=True)
            linears, variances = zip(*(function(values) for function, values in pairs), strict=True)
            integrated = {index: variance for index, variance in enumerate(variances) if variance is not None}
            return self.submodel.compute_expected(linears, draws, integrated)

        return compute_expectation

    def _build_linear_function(
        self, predictor: LinearPredictor, draws: Draws
    ) -> Callable[[Inputs], tuple[Array, Array | None]]:
        """Return a function from inputs to the predictor's values, and the variance of any integrated groups."""
        is_unobserved = self._flag_unobserved(predictor.groupings)
        is_integrated = self.reference.is_integrated and is_unobserved.any()
        covariances = compute_group_covariances(predictor, draws) if is_integrated else []
        boundaries = np.cumsum([grouping.width for grouping in predictor.groupings])[:-1]

        def compute_linear(inputs: Inputs) -> tuple[Array, Array | None]:
            if (columns := inputs.loadings.new) is None:
                return inputs.compute_linear(draws, predictor.prefix), None
            observed = columns * ~is_unobserved
            inputs = inputs._replace(loadings=inputs.loadings._replace(new=observed if observed.any() else None))
            linear = inputs.compute_linear(draws, predictor.prefix)
            if not covariances:
                return linear, None
            columns = columns[: len(columns) if np.ptp(columns, axis=0).any() else 1] * is_unobserved
            variance = sum(map(compute_variances, np.hsplit(columns, boundaries), covariances, strict=True))
            return linear, np.maximum(variance, 0)

        return compute_linear

    def compute_variance_excess(self) -> Array:
        """Return, for each cell, the excess over its median of the integrated groups' variance in its upper tail."""
        submodel, groupings = self.submodel, self.submodel.model.groupings
        covariances = compute_group_covariances(submodel.model.linear_predictors[0], submodel.draws)
        boundaries = np.cumsum([grouping.width for grouping in groupings])[:-1]
        excess = np.zeros(self.cell_count)
        names = {name for grouping in groupings for design in grouping.designs for name in design.formula.predictors}
        for block in CellAverages(
            submodel, self.cells, self.reference.merge_rows(names), self.derivative
        )._iterate_blocks():
            if (columns := block.upper.loadings.new) is not None:
                parts = np.split((columns * self._is_unobserved).reshape(*block.weights.shape, -1), boundaries, axis=2)
                total = sum(map(partial(compute_variance_excess, submodel), groupings, parts, covariances, strict=True))
                excess[block.cells] = np.maximum(excess[block.cells], total)
        return excess

    def iterate_row_loadings(self) -> Iterator[tuple[slice, Array]]:
        """Yield cells and their rows' loadings, with shape (cells, rows, width). A derivative's come separately."""
        for block in self._iterate_blocks():
            loadings = block.upper.loadings.dense.reshape(*block.weights.shape, -1)
            yield block.cells, loadings
            if block.lower is not None:
                yield block.cells, loadings - block.lower.loadings.dense.reshape(loadings.shape)

    def average_by_expansion(self, draws: Draws, degree: int) -> Array:
        """Approximate ``average_directly`` by a polynomial of ``degree`` in the weights."""
        centre = get_draw_weights(draws) @ draws["_weights"]
        weight_deviations, totals = draws["_weights"] - centre, np.zeros((self.cell_count, len(draws["coef"])))
        sample_rows = next(self._iterate_blocks()).upper.loadings.dense
        typical_deviation = np.sqrt(
            np.mean((sample_rows[select_spaced_indices(len(sample_rows), 100)] @ weight_deviations[:50].T) ** 2)
        )
        expansion = PolynomialExpansion(
            self.submodel.apply_inverse_link, weight_deviations, typical_deviation or 1.0, degree
        )
        for block in self._iterate_blocks():
            for sign, rows in [(1, block.upper)] + ([] if block.lower is None else [(-1, block.lower)]):
                matrices = rows.loadings.dense.reshape(*block.weights.shape, -1)
                linear = matrices @ centre + rows.offset.reshape(block.weights.shape)
                for total, *cell in zip(totals[block.cells], block.weights, matrices, linear, strict=True):
                    total += sign * expansion.evaluate_at_draws(*expansion.sum_rows(*cell))
        return totals

    def _iterate_blocks(self) -> Iterator[RowBlock]:
        is_small = self.cell_count * self.n_rows * self.submodel.model.design.width < 4 * BLOCK_CELLS
        return iter(self._cached_blocks) if is_small else self._build_blocks()

    @cached_property
    def _cached_blocks(self) -> list[RowBlock]:
        return list(self._build_blocks())

    def _build_blocks(self) -> Iterator[RowBlock]:
        """Split every cell's rows at the same indices, so that equal cells get identical sums."""
        width = self.submodel.model.design.width
        for rows in iter_row_blocks(self.n_rows, width, least=256):
            row_indices = np.arange(rows.start, rows.stop)
            for cells in iter_row_blocks(self.cell_count, min(len(row_indices) * width, BLOCK_CELLS)):
                table = self._build_cell_rows(cells, row_indices)
                weights = np.tile(self.reference.shares[rows], (cells.stop - cells.start, 1))
                if self.derivative is None:
                    yield RowBlock(cells, weights, self._build_inputs(table), None)
                else:
                    yield self._build_difference_block(self.derivative, table, cells, weights)

    def _build_cell_rows(self, cells: slice, row_indices: Array) -> Table:
        """Return the reference rows at ``row_indices``, repeated for each of ``cells`` with its values assigned."""
        table = self.reference.table.take(np.tile(row_indices, cells.stop - cells.start))
        columns = {}
        for name, values in self.cells.items():
            cell_values = pd.Categorical(values[cells]) if values.dtype == object else values[cells]
            columns[name] = cell_values.repeat(len(row_indices))
        return table.assign(columns)

    def _build_difference_block(self, derivative: Derivative, table: Table, cells: slice, weights: Array) -> RowBlock:
        name = derivative.name
        if name not in table.names:  # one of several models may lack the predictor
            table = table.assign({name: np.zeros(len(table))})
        upper_values, lower_values = derivative.compute_endpoints(table.get_numbers(name))
        try:
            upper, lower = (self._build_inputs(table.assign({name: values})) for values in (upper_values, lower_values))
        except DataError as error:
            raise DataError(f"There is no slope in {name!r} at every row: choose values with at=. {error}") from None
        return RowBlock(cells, weights / (upper_values - lower_values).reshape(weights.shape), upper, lower)

    def _build_inputs(self, table: Table) -> Inputs:
        mean, *auxiliary = (
            Inputs.from_predictor(predictor, table, unobserved=self.reference.unobserved)
            for predictor in self.submodel.predictors
        )
        return mean._replace(auxiliary=tuple(auxiliary))
