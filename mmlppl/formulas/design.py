"""A formula and its fitted state, from which design matrices are built.

Powers of a column far from zero lose all precision. Where the formula's column space allows it,
the matrix is built on columns shifted to an origin inside the data. Coefficients on this *working* matrix are
called weights, and exact binomial maps convert them to and from the user's coefficients.
"""

import ast
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from math import comb
from typing import Any

import numpy as np
import pandas as pd

from mmlppl.arrays import Array, Rows
from mmlppl.errors import DataError, ModelError, format_list, require_not_none
from mmlppl.formulas.bases import MAX_COLUMNS, State, evaluate_poly
from mmlppl.formulas.blocks import Block, ColumnRange, Powers, iter_smooth_blocks, iter_term_blocks
from mmlppl.formulas.expression import (
    Evaluator,
    Functions,
    format_node,
    get_column_name,
    get_function_name,
    set_legacy_comparison_states,
)
from mmlppl.formulas.formula import Formula, Term, find_term, list_column_names, parse_formula
from mmlppl.formulas.smooths import get_smooth_kind
from mmlppl.tables.labels import find_level_indices, normalize_label, to_labels
from mmlppl.tables.table import Table

type _Cofactor = tuple[tuple[ColumnRange, ...], Powers]
"""The factors of a block other than the power of one expression."""


@dataclass(frozen=True, repr=False)
class Learnt:
    """The state that a formula fitted to its training rows, as serializable data."""

    formula: str
    available: list[str]
    """The columns that ``.`` can expand to."""
    states: dict[str, State] = field(default_factory=dict)
    """The fitted state of each call, such as ``rbf(x, 9)``."""
    kinds: dict[str, State] = field(default_factory=dict)
    """For each factor of a term: its ``levels``, a basis's ``width``, or nothing for one numeric column."""
    origins: dict[str, float] = field(default_factory=dict)
    """The origin that the working matrix subtracts from each expression before taking powers."""
    ranges: dict[str, list[float]] = field(default_factory=dict)
    means: Array | None = None
    """The working columns' means, if a prior needs them."""
    directions: Array | None = None
    """The weights that a prior on standardised terms treats as independent, one column each."""
    splits_cells: bool = False
    """The ``splits_cells`` argument with which ``directions`` was computed."""
    uninformed: list[str] = field(default_factory=list)
    """The terms with zero residual variance when ``directions`` was computed."""
    widths: dict[str, float] = field(default_factory=dict)
    """Multipliers of the prior scale of some smooths and group effects, by name."""
    outcomes: tuple[str, str] | None = None
    """Failure and success, for a binary response."""
    typical_weight: float = 1.0
    auxiliary: dict[str, Learnt] = field(default_factory=dict)
    """The state of each formula for a family's parameter, by its argument's name."""
    groups: list[LearntGrouping] = field(default_factory=list)
    information_root: Array | None = None
    """A root of the ``UnitInformation`` prior's covariance, on the ``directions`` that it covers."""
    pilot_mode: dict[str, Array] = field(default_factory=dict)
    """The hyperparameters at which ``information_root`` was computed, by name. Later searches start there."""
    intercept: tuple[float, float] | None = None
    """The mean and sd of an auxiliary predictor's intercept at the columns' means, unless that is a hyperparameter."""
    dates: list[str] = field(default_factory=list)
    """The columns that held dates."""


@dataclass(frozen=True, repr=False)
class LearntGrouping:
    levels: list[str]
    terms: list[Learnt]
    """One per group term ``(effects | by)``."""
    standardiser: Array
    """The matrix that right-multiplies the unshifted columns to give the standardised columns."""
    mean_squares: Array
    """The mean square of each unshifted column."""
    confounded: list[str] = field(default_factory=list)
    """The standardised terms with little within-level variance, which are confounded with the group effects."""


class Design:
    """The columns of the terms, followed by those of the smooths' nonlinear components."""

    def __init__(self, learnt: Learnt, functions: Functions, formula: Formula | None = None) -> None:
        self.learnt, self.functions = learnt, functions
        self.formula = formula or parse_formula(learnt.formula, functions, learnt.available)
        if formula is None:
            set_legacy_comparison_states([*self.formula.responses, *self.formula.factors.values()], learnt.states)
        self.atoms: dict[str, ast.expr] = {}
        term_blocks = list(iter_term_blocks(self.formula, learnt.kinds, self.atoms))
        blocks_by_smooth = dict(iter_smooth_blocks(self.formula, learnt.kinds))
        self.block_terms: list[Term] = [term for term, _ in term_blocks]
        self.blocks: list[Block] = [*(block for _, block in term_blocks), *blocks_by_smooth.values()]
        self.labels = [label or "Intercept" for block in self.blocks for label in block.labels]
        if self.width > MAX_COLUMNS:
            raise ModelError(f"With its smooths the design exceeds the limit of {MAX_COLUMNS:,} columns.")
        self.spans = _compute_spans(self.blocks)
        self.smooths = dict(zip(blocks_by_smooth, self.spans[len(term_blocks) :], strict=True))
        sources = {name: block.slabs[0].source for name, block in blocks_by_smooth.items()}
        self.processes = {
            name: key for name, key in sources.items() if get_function_name(self.formula.factors[key]) == "gp"
        }
        """The call behind each smooth that is a Gaussian process. Their columns come last."""
        self.coef_width = min((self.smooths[name].start for name in self.processes), default=self.width)
        self.term_width = sum(len(block.labels) for _, block in term_blocks)

    @classmethod
    def from_table(
        cls,
        source: str,
        formula: Formula,
        functions: Functions,
        table: Table,
        sample: Table | None = None,
        states: Mapping[str, State] = {},
    ) -> Design:
        """Fit a design to ``table``. ``sample`` supplies any columns absent from it, which must need no state."""
        table_columns = set(table.names)
        dates = [name for name in table.names if table.is_date(name)]
        learnt = Learnt(source, table.names, dict(states), dates=dates)

        def create_evaluator(node: ast.expr) -> Evaluator:
            rows = table if sample is None or table_columns.issuperset(list_column_names([node])) else sample
            return Evaluator(rows, learnt.states, functions, slice(None, None, len(rows) // 500 + 1))

        for key, node in formula.factors.items():
            learnt.kinds[key] = _infer_kind(node, create_evaluator(node))
        for node in formula.offsets:
            create_evaluator(node).evaluate_finite(node)
        design = cls(learnt, functions, formula)
        for key in design._power_sequences:
            values = np.sort(create_evaluator(design.atoms[key]).evaluate_finite(design.atoms[key]))
            learnt.origins[key] = float(values[len(values) // 2])  # subtracting an observed value is exact
        for name in list_column_names(list(formula.factors.values())):
            if name in table_columns and table.is_numeric(name):
                learnt.ranges[name] = list(table.get_range(name))
        return design

    def with_state(self, learnt: Learnt) -> Design:
        """Return a copy with the same layout and the state ``learnt``."""
        design = copy(self)
        design.learnt = learnt
        return design

    @property
    def width(self) -> int:
        return len(self.labels)

    @property
    def means(self) -> Array:
        return require_not_none(self.learnt.means)

    @property
    def directions(self) -> Array:
        return require_not_none(self.learnt.directions)

    @property
    def has_intercept(self) -> bool:
        return () in self.formula.terms

    @cached_property
    def constant(self) -> Array | None:
        """The weights that give 1 in every row: the intercept, or all the levels of a factor."""
        for block, span in zip(self.blocks, self.spans, strict=True):
            if block.spans_constant:
                weights = np.zeros(self.width)
                weights[span] = 1
                return weights
        return None

    def find_term_columns(self, name: str) -> Array:
        """Return the indices of the columns of the term that is written as ``name``."""
        term = find_term(self.formula, name, self.functions)
        spans = (span for owner, span in zip(self.block_terms, self.spans, strict=False) if owner == term)
        return np.array([index for span in spans for index in range(span.start, span.stop)], dtype=int)

    def create_evaluator(self, table: Table, rows: Rows = slice(None)) -> Evaluator:
        return Evaluator(table, self.learnt.states, self.functions, rows)

    def build_matrix(
        self, table: Table, rows: Rows = slice(None), moved: bool = True, out: Array | None = None
    ) -> Array:
        """Return the working matrix, or with ``moved=False`` the unshifted columns."""
        evaluator = self.create_evaluator(table, rows)
        if out is None:
            row_count = len(range(len(table))[rows]) if isinstance(rows, slice) else len(rows)
            out = np.empty((row_count, self.width), order="F")
        origins = self.learnt.origins if moved else {}
        atoms = {key: evaluator.evaluate_finite(node) for key, node in self.atoms.items()}
        sources: dict[str, Array] = {}
        for block, span in zip(self.blocks, self.spans, strict=True):
            if not block.slabs and len(block.powers) == 1 and block.powers[0][1] == 1:
                key = block.powers[0][0]  # fast path without temporary arrays
                np.subtract(atoms[key], origins.get(key, 0.0), out=out[:, span.start])
                continue
            values = np.ones((1, len(out)))
            with np.errstate(over="ignore", invalid="ignore"):
                for key, power in block.powers:
                    values = values * (atoms[key] - origins.get(key, 0.0)) ** power
                for column_range in block.slabs:
                    if column_range.source not in sources:
                        sources[column_range.source] = self._evaluate_source(column_range.source, evaluator)
                    columns = sources[column_range.source][column_range.start : column_range.stop]
                    values = (columns[:, None] * values).reshape(len(columns) * len(values), len(out))
            if block.powers and not (np.abs(values) < 1e140).all():
                raise DataError(f"{block.labels[0]} overflows. Rescale its columns.")
            out[:, span] = values.T
        return out

    def find_widest_factor(self) -> int | None:
        """Return the index of the widest block that consists only of one factor's indicators."""
        indices = [
            index
            for index, block in enumerate(self.blocks[: len(self.block_terms)])
            if not block.powers and len(block.slabs) == 1 and "levels" in self.learnt.kinds[block.slabs[0].source]
        ]
        return max(indices, key=lambda index: len(self.blocks[index].labels), default=None)

    def get_level_codes(self, source: str, table: Table) -> Array:
        return self._encode_levels(source, self.create_evaluator(table))

    def build_matrix_without_block(self, block_index: int, table: Table, rows: Rows) -> Array:
        """Return the working matrix without the block at ``block_index``."""
        reduced_design = copy(self)
        reduced_design.blocks = self.blocks[:block_index] + self.blocks[block_index + 1 :]
        reduced_design.labels = [label for block in reduced_design.blocks for label in block.labels]
        reduced_design.spans = _compute_spans(reduced_design.blocks)
        return reduced_design.build_matrix(table, rows)

    def compute_offset(self, table: Table, rows: Rows = slice(None)) -> Array | float:
        total: Array | float = 0.0
        for node in self.formula.offsets:
            if (values := self.create_evaluator(table, rows).evaluate_finite(node)).ndim > 1:
                raise ModelError(f"offset() takes one column, but {format_node(node)} has several.")
            total = total + values
        return total

    def validate_table(self, table: Table) -> Table:
        """Validate new rows: raise on missing values, wrong types and unseen levels."""
        table = table.select_complete(self.formula.predictors, can_drop=False)
        for key, kind in self.learnt.kinds.items():
            if "levels" in kind:
                self._encode_levels(key, self.create_evaluator(table))
        return table

    def flag_extrapolated_rows(self, table: Table) -> Array:
        """Return a mask of the rows with a numeric predictor outside its training range. A cycle has no range."""
        is_outside, factors = np.zeros(len(table), dtype=bool), self.formula.factors
        cycles = {basis for basis, _ in self.formula.smooths if get_smooth_kind(factors[basis]).keyword == "period"}  # type: ignore[arg-type]
        bounded_names = set(list_column_names([node for key, node in factors.items() if key not in cycles]))
        for name, (low, high) in self.learnt.ranges.items():
            if name in bounded_names and table.is_numeric(name):
                is_outside |= (table.get_numbers(name) < low) | (table.get_numbers(name) > high)
        return is_outside

    def to_weights(self, coef: Array) -> Array:
        """Convert the user's coefficients (first axis) to weights on the working matrix."""
        return self._shift_origin(coef, +1)

    def to_coef(self, weights: Array) -> Array:
        return self._shift_origin(weights, -1)

    def _shift_origin(self, values: Array, sign: int) -> Array:
        values = np.array(values, dtype=float)
        for key, sequences in self._power_sequences.items():
            shift = sign * self.learnt.origins[key]
            for spans in sequences:
                for j, span in enumerate(spans[:-1]):
                    for k in range(j + 1, len(spans)):
                        values[span] += comb(k, j) * shift ** (k - j) * values[spans[k]]
        return values

    @cached_property
    def _power_sequences(self) -> dict[str, list[list[slice]]]:
        """For each expression with no power skipped, the sequences of column spans of its powers 0, 1, 2, ..."""
        blocks_by_key = {(frozenset(b.slabs), b.powers): (b, s) for b, s in zip(self.blocks, self.spans, strict=True)}
        if len(blocks_by_key) < len(self.blocks):  # a duplicate column has no unique position in a sequence
            return {}
        max_powers: dict[str, dict[_Cofactor, int]] = {key: {} for key in self.atoms}
        for block in self.blocks:
            for key, power in block.powers:
                cofactor = (block.slabs, tuple(pair for pair in block.powers if pair[0] != key))
                max_powers[key][cofactor] = max(power, max_powers[key].get(cofactor, 0))

        def iter_power_spans(key: str, cofactor: _Cofactor, max_power: int) -> Iterator[slice | None]:
            column_ranges, other_powers = cofactor
            for power in range(max_power + 1):
                powers = tuple(sorted([*other_powers, (key, power)])) if power else other_powers
                block, span = blocks_by_key.get((frozenset(column_ranges), powers), (None, None))
                yield span if block and block.slabs == column_ranges else None

        sequences_by_key: Any = {
            key: [list(iter_power_spans(key, cofactor, max_power)) for cofactor, max_power in max_powers[key].items()]
            for key in max_powers
        }
        return {
            key: sequences
            for key, sequences in sequences_by_key.items()
            if all(None not in sequence for sequence in sequences)
        }

    def _evaluate_source(self, key: str, evaluator: Evaluator) -> Array:
        """Return a basis or a factor's indicators, with shape (columns, rows)."""
        kind = self.learnt.kinds[key]
        if "levels" in kind:
            return np.arange(len(kind["levels"]))[:, None] == self._encode_levels(key, evaluator)
        return evaluator.evaluate_finite(self.formula.factors[key]).T

    def _encode_levels(self, key: str, evaluator: Evaluator) -> Array:
        node, levels = self.formula.factors[key], self.learnt.kinds[key]["levels"]
        labels = evaluate_labels(node, evaluator)
        if isinstance(inner := unwrap_factor(node), ast.Name):
            codes = evaluator.table.get_level_codes(get_column_name(inner), levels)[evaluator.rows]
        else:
            codes = find_level_indices(labels.categories, levels, numeric=True)[labels.codes]
        if len(unseen_rows := np.flatnonzero(codes < 0)):
            rows = np.arange(len(evaluator.table))[evaluator.rows][unseen_rows]
            raise DataError(
                f"Column {key} has the level {labels[unseen_rows[0]]!r} at {evaluator.table.describe_rows(rows[:1])}, "
                f"but the model knows only {format_list(map(repr, levels))}. Correct or remove such rows, or declare "
                f"every level before fitting: C({format_node(unwrap_factor(node))}, levels=[...])."
            )
        return codes


def _compute_spans(blocks: list[Block]) -> list[slice]:
    ends = np.cumsum([len(block.labels) for block in blocks]).tolist()
    return [slice(end - len(block.labels), end) for block, end in zip(blocks, ends, strict=True)]


def unwrap_factor(node: ast.expr) -> ast.expr:
    return node.args[0] if isinstance(node, ast.Call) and get_function_name(node) == "C" else node


def evaluate_labels(node: ast.expr, evaluator: Evaluator) -> pd.Categorical:
    inner = unwrap_factor(node)
    if isinstance(inner, ast.Name):
        return evaluator.table.get_labels(get_column_name(inner))[evaluator.rows]
    if (values := evaluator.evaluate_finite(inner)).ndim > 1:
        raise ModelError(f"{format_node(node)} takes one column, but {format_node(inner)} has several.")
    return to_labels(values)


def _infer_kind(node: ast.expr, evaluator: Evaluator) -> State:
    """Return a factor's levels, a basis's width, or an empty state for a single numeric column."""
    if get_function_name(node) == "C" or (
        isinstance(node, ast.Name) and evaluator.table.is_factor(get_column_name(node))
    ):
        return {"levels": infer_levels(node, evaluator.with_all_rows())}
    if isinstance(node, ast.Call) and get_function_name(node) == "poly":
        options = evaluator.bind_options(node, evaluate_poly, leading_count=3)
        return {"width": evaluator.evaluate_finite(node).shape[1], "raw": bool(options["raw"])}
    values = evaluator.evaluate_finite(node)
    return {"width": values.shape[1]} if values.ndim > 1 else {}


def infer_levels(node: ast.expr, evaluator: Evaluator) -> list[str]:
    if isinstance(inner := unwrap_factor(node), ast.Name):
        evaluator.table.require_consistent_spelling(get_column_name(inner))
    levels = list(evaluate_labels(node, evaluator).categories)
    if not isinstance(node, ast.Call):
        return levels
    options = evaluator.bind_options(node, lambda x, reference=None, levels=None: None, leading_count=1)
    if options["levels"] is not None:
        if not isinstance(options["levels"], list) or not options["levels"]:
            raise ModelError(f'{format_node(node)}: levels must be a list, such as ["a", "b"].')
        levels = list(dict.fromkeys(map(normalize_label, options["levels"])))
    reference = levels[0] if options["reference"] is None else normalize_label(options["reference"])
    (reference_index,) = find_level_indices([reference], levels, numeric=False)
    if reference_index < 0:
        raise ModelError(f"{format_node(node)}: the reference must be one of {format_list(map(repr, levels))}.")
    return [levels[reference_index], *levels[:reference_index], *levels[reference_index + 1 :]]
