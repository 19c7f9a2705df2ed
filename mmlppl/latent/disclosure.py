"""Whether a regression's sums of squares and products determine a value of any single row.

The sums are over products of two columns, so they are known within each cell of those columns' factors. A cell
discloses a variable if it has no more rows than there are distinct sums that involve the variable.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
import pandas as pd

from mmlppl.arrays import Array, iter_row_blocks
from mmlppl.formulas.design import Design
from mmlppl.formulas.expression import get_column_name
from mmlppl.formulas.formula import list_column_names
from mmlppl.formulas.groups import Grouping
from mmlppl.latent.bound import BoundRegression
from mmlppl.latent.estimability import LEVERAGE_TOLERANCE, compute_leverages
from mmlppl.tables.table import Table

type Factors = frozenset[str]


class _Column(NamedTuple):
    """A product of numeric expressions, which the design has once for each cell of ``factors``."""

    factors: Factors
    monomial: int
    """The sum of each expression's hash times its degree, so that multiplying columns adds their monomials."""
    variables: frozenset[str]
    """The data columns in the monomial."""


def discloses_rows(problem: BoundRegression) -> bool:
    """Return True if the sums isolate a row, or if too little of the rows is available to exclude that."""
    projection, table, design = problem.projection, problem.table, problem.model.design
    groupings, row_count = problem.model.groupings, problem.projection.row_count
    if row_count <= projection.rank + 1:
        return True
    if not (len(table) or problem.streamed):
        cells = _GramCells(
            design, projection.design.T @ projection.design, row_count, bool(problem.model.weight_column)
        )
        # Leverages need the rows, so no stored count may be 1.
        return bool(groupings) or _has_small_cell(design, [], cells, protects_counts=True)

    gram = np.zeros((design.width, design.width))
    for rows in iter_row_blocks(row_count, design.width, least=1000):
        inputs = problem.get_inputs(rows)
        dense = inputs.loadings.dense
        if compute_leverages(inputs, dense @ projection.basis).max() > 1 - LEVERAGE_TOLERANCE:
            return True
        if not len(table):
            gram += dense.T @ dense
    if not len(table):
        return _has_small_cell(design, [], _GramCells(design, gram, row_count, is_weighted=False))
    return _has_small_cell(design, groupings, _TableCells(design, groupings, table)) or any(
        _isolates_row(grouping, table, problem.get_inputs(slice(None)).loadings.dense @ projection.basis)
        for grouping in groupings
    )


def _isolates_row(grouping: Grouping, table: Table, coordinates: Array) -> bool:
    """Whether a row has leverage 1 in the columns of ``grouping`` together with the design's ``coordinates``."""
    columns, codes = grouping.build_matrix(table) @ grouping.learnt.standardiser, grouping.get_level_codes(table)

    def sum_by_level(values: Array) -> Array:
        sums = np.zeros((len(grouping.levels), values.shape[1]))
        np.add.at(sums, codes, values)
        return sums

    grams = np.stack([sum_by_level(columns * column[:, None]) for column in columns.T], axis=1)
    duals = np.einsum("ri,rij->rj", columns, np.linalg.pinv(grams, 1e-12, hermitian=True)[codes])
    residuals = coordinates.copy()
    for column, dual in zip(columns.T, duals.T, strict=True):
        residuals -= dual[:, None] * sum_by_level(coordinates * column[:, None])[codes]
    eigenvalues, eigenvectors = np.linalg.eigh(residuals.T @ residuals)
    is_retained = eigenvalues > 1e-10 * (coordinates**2).sum(axis=0).max(initial=0)
    leverages = (residuals @ eigenvectors[:, is_retained]) ** 2 @ (1 / eigenvalues[is_retained])
    return bool((leverages + (columns * duals).sum(axis=1)).max() > 1 - LEVERAGE_TOLERANCE)


class _TableCells:
    """Cell sizes from the rows. A numeric expression with two values is a factor."""

    def __init__(self, design: Design, groupings: list[Grouping], table: Table) -> None:
        self.row_count = len(table)
        self.factors = {f"| {grouping.name}": grouping.get_level_codes(table) for grouping in groupings}
        for term_design in (design, *(effects for grouping in groupings for effects in grouping.designs)):
            for key, kind in term_design.learnt.kinds.items():
                if "levels" in kind:
                    self.factors[key] = term_design.get_level_codes(key, table)
            for key, node in term_design.atoms.items():
                values = term_design.create_evaluator(table).evaluate_finite(node)
                if ((is_maximum := values == values.max()) | (values == values.min())).all():
                    self.factors[key] = is_maximum

    def compute_min_size(self, factors: Factors) -> int:
        """Return the row count of the smallest nonempty cell."""
        cell_codes = np.zeros(self.row_count, dtype=np.int64)
        for key in factors:
            cell_codes = pd.factorize(cell_codes * (int(self.factors[key].max()) + 1) + self.factors[key])[0]
        return int(np.bincount(cell_codes).min())


class _GramCells:
    """Cell sizes from the design's Gram matrix, which has the counts for pairs of factors with main effects."""

    def __init__(self, design: Design, gram: Array, row_count: int, is_weighted: bool) -> None:
        self.gram, self.row_count, self.is_weighted = gram, row_count, is_weighted
        self.factors: dict[str, Array] = {}
        """For each factor, the weights that give its indicators: one column per level."""
        if (constant := design.constant) is None:
            return
        for block, span in zip(design.blocks, design.spans, strict=True):
            weights = np.eye(design.width, len(block.labels), -span.start)
            if not block.powers and len(block.slabs) == 1 and "levels" in design.learnt.kinds[block.slabs[0].source]:
                self.factors[block.slabs[0].source] = np.column_stack([constant - weights.sum(axis=1), weights])
            elif not block.slabs and len(block.powers) == 1 and block.powers[0][1] == 1:
                node = design.atoms[key := block.powers[0][0]]
                low, high = design.learnt.ranges.get(
                    get_column_name(node) if isinstance(node, ast.Name) else key, (0, 1)
                )
                upper = (weights[:, 0] + (design.learnt.origins.get(key, 0) - low) * constant) / (high - low or 1)
                if abs(upper @ gram @ (constant - upper)) < 1e-9 * (constant @ gram @ constant):
                    self.factors[key] = np.column_stack([constant - upper, upper])

    def compute_min_size(self, factors: Factors) -> int:
        """Return the row count of the smallest nonempty cell, or 0 if the Gram matrix does not determine it."""
        if not factors:
            return self.row_count
        if self.is_weighted or len(factors) > 2 or not factors <= self.factors.keys():
            return 0
        counts = np.rint(self.factors[min(factors)].T @ self.gram @ self.factors[max(factors)])
        return int(counts[counts > 0].min())


def _has_small_cell(
    design: Design, groupings: list[Grouping], cells: _TableCells | _GramCells, protects_counts: bool = False
) -> bool:
    columns = set(_iterate_columns(design, frozenset(cells.factors)))
    for grouping in groupings:
        for effects in grouping.designs:
            columns |= set(_iterate_columns(effects, frozenset(cells.factors), f"| {grouping.name}"))
    sum_counts: dict[Factors, int] = {}
    for factors, count in _count_sums(columns, protects_counts):
        sum_counts[factors] = max(count, sum_counts.get(factors, 0))
    return any(cells.compute_min_size(factors) <= count for factors, count in sum_counts.items())


def _iterate_columns(design: Design, factor_keys: Factors, *grouping_keys: str) -> Iterator[_Column]:
    """A basis's columns count as successive powers."""
    nodes = design.formula.factors | design.atoms
    for block in design.blocks:
        degrees = [(key, range(power, power + 1)) for key, power in block.powers]
        degrees += [(slab.source, range(slab.start + 1, slab.stop + 1)) for slab in block.slabs]
        factors = {key for key, _ in degrees if key in factor_keys or "levels" in design.learnt.kinds.get(key, {})}
        numeric = [(key, powers) for key, powers in degrees if key not in factors]
        variables = frozenset(list_column_names([nodes[key] for key, _ in numeric]))
        for hashes in product(*([hash(key) * power for power in powers] for key, powers in numeric)):
            yield _Column(frozenset({*factors, *grouping_keys}), sum(hashes), variables)


def _count_sums(columns: set[_Column], protects_counts: bool) -> Iterator[tuple[Factors, int]]:
    """For each variable and each crossing of factors, yield the number of sums in a cell that involve the variable."""
    monomials: dict[Factors, set[int]] = defaultdict(set)
    columns_by_variable: dict[str, list[_Column]] = defaultdict(list, {"": [_Column(frozenset(), 0, frozenset())]})
    for column in columns:
        monomials[column.factors].add(column.monomial)
        for variable in column.variables:
            columns_by_variable[variable].append(column)

    for variable_columns in columns_by_variable.values():  # the first is the response
        sums: dict[Factors, set[int]] = defaultdict(set)
        for column, (factors, multipliers) in product(variable_columns, monomials.items()):
            sums[column.factors | factors].update(column.monomial + multiplier for multiplier in multipliers)
        for factors, products in list(sums.items()):  # a cell's sums add up to those of each margin
            for size in range(len(factors)):
                for margin in combinations(factors, size):
                    sums[frozenset(margin)] |= products
        yield from ((factors, len(products)) for factors, products in sums.items())

    # The counts in a crossing give one factor's level for a row that is alone in its cell of the other factors.
    for factors in {first | second for first, second in combinations(monomials, 2)}:
        yield from [(factors, 1)] if protects_counts else ((factors - {key}, 1) for key in factors)
