"""Group effects: for each grouping factor, its levels and the columns whose effects vary among them."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from mmlppl.arrays import Array, Rows, compute_column_norms
from mmlppl.errors import DataError, ModelError, require_not_none
from mmlppl.formulas.bases import MAX_COLUMNS
from mmlppl.formulas.design import Design, LearntGrouping
from mmlppl.formulas.expression import Functions
from mmlppl.formulas.formula import Formula, GroupTerm
from mmlppl.formulas.standardise import StandardTerm, build_standard_terms, compute_term_directions
from mmlppl.tables.table import Table

LKJ_ETA = 2.0
MAX_EFFECT_COUNT = 12
"""Per level of one grouping factor."""
MAX_CROSSED_CELL_COUNT = 100_000_000
MAX_DRAWN_EFFECT_COUNT = 300_000


class Grouping:
    """All group terms that share one grouping factor. Effects in different terms are independent."""

    def __init__(self, terms: Sequence[GroupTerm], learnt: LearntGrouping, functions: Functions) -> None:
        self.terms, self.learnt, self.by = terms, learnt, terms[0].by
        self.name, self.levels = ":".join(self.by), learnt.levels
        self.designs = [Design(state, functions, term.effects) for term, state in zip(terms, learnt.terms, strict=True)]
        self.columns = [label for design in self.designs for label in design.labels]
        ends = accumulate(design.width for design in self.designs)
        spans = (range(end - design.width, end) for design, end in zip(self.designs, ends, strict=True))
        self.correlated = [span for span, term in zip(spans, terms, strict=True) if term.correlated and len(span) > 1]
        """The ranges of columns whose effects are correlated."""

    @classmethod
    def from_table(cls, terms: Sequence[GroupTerm], functions: Functions, table: Table) -> Grouping:
        designs = [Design.from_table("", term.effects, functions, table) for term in terms]
        standardisers = (
            _compute_standardiser(design, term.correlated, table) for design, term in zip(designs, terms, strict=True)
        )
        levels = build_group_labels(terms[0].by, table).remove_unused_categories().categories.tolist()
        mean_squares = np.concatenate(
            [(design.build_matrix(table, moved=False) ** 2).mean(axis=0) for design in designs]
        )
        learnt = LearntGrouping(levels, [design.learnt for design in designs], block_diag(*standardisers), mean_squares)
        grouping = cls(terms, learnt, functions)
        if len(set(grouping.columns)) < grouping.width:
            raise ModelError(
                f"The formula gives {grouping.name} the same effect twice. In one bracket, start with 0 +."
            )
        if grouping.width > MAX_EFFECT_COUNT:
            raise ModelError(
                f"Each level of {grouping.name} has {grouping.width} effects; the limit is {MAX_EFFECT_COUNT}."
            )
        if len(levels) < 2:
            raise DataError(
                f"{grouping.name} has one level, {levels[0]!r}, so it has no effects to learn. Leave it out."
            )
        return grouping

    @property
    def width(self) -> int:
        return len(self.columns)

    @property
    def size(self) -> int:
        return self.width * len(self.levels)

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The (row, column) indices of correlated columns, in lower-triangular order."""
        return [(row, column) for span in self.correlated for row in span for column in range(span.start, row)]

    @property
    def sd_labels(self) -> list[str]:
        return [f"{column} | {self.name}" for column in self.columns]

    @property
    def correlation_labels(self) -> list[str]:
        return [f"{self.columns[first]}, {self.columns[second]} | {self.name}" for second, first in self.pairs]

    @property
    def effect_labels(self) -> list[str]:
        return [f"{label}: {level}" for level in self.levels for label in self.sd_labels]

    def build_matrix(self, table: Table, rows: Rows = slice(None)) -> Array:
        """Return the unshifted effect columns."""
        return np.hstack([design.build_matrix(table, rows, moved=False) for design in self.designs])

    def get_level_codes(self, table: Table) -> Array:
        """Return each row's index in ``levels``, or -1 for a new level."""
        if len(self.by) == 1:
            return table.get_level_codes(self.by[0], self.levels)
        if any(map(table.is_date, self.by)):  # earlier saved fits spell dates as their source did
            parts = [pd.Categorical(part) for part in zip(*map(_split_level, self.levels), strict=True)]
            codes = [
                table.get_level_codes(name, list(part.categories)) for name, part in zip(self.by, parts, strict=True)
            ]
            level_index = pd.MultiIndex.from_arrays([part.codes for part in parts])
            return level_index.get_indexer(pd.MultiIndex.from_arrays(codes))
        labels = build_group_labels(self.by, table)
        return pd.Index(self.levels, dtype=object).get_indexer(labels.categories)[labels.codes]

    def extend_levels(self, table: Table) -> LearntGrouping:
        """Return the state with the new levels in ``table`` appended."""
        return replace(self.learnt, levels=[*self.levels, *self.find_new_levels(table)])

    def find_new_levels(self, table: Table) -> list[str]:
        return (
            build_group_labels(self.by, table)[self.get_level_codes(table) < 0]
            .remove_unused_categories()
            .categories.tolist()
        )

    def detect_confounding(self, table: Table, terms: list[StandardTerm], values: Array) -> LearntGrouping:
        """Return the state with ``confounded`` set from ``terms``. ``build_matrix`` contains the terms' columns."""
        columns, codes = self.build_matrix(table) @ self.learnt.standardiser, self.get_level_codes(table)

        def sum_by_level(products: Array) -> Array:
            return np.stack([np.bincount(codes, column, len(self.levels)) for column in products.T], axis=1)

        grams = np.stack([sum_by_level(columns * column[:, None]) for column in columns.T], axis=1)
        cross_products = np.stack([sum_by_level(values * column[:, None]) for column in columns.T], axis=1)
        explained = (cross_products * (np.linalg.pinv(grams, 1e-10, hermitian=True) @ cross_products)).sum(axis=(0, 1))
        term_indices = np.repeat(np.arange(len(terms)), [term.size for term in terms])
        confounded_mask = np.bincount(term_indices, explained - 0.9 * (values**2).sum(axis=0)) > 0
        return replace(
            self.learnt,
            confounded=[term.name for term, is_confounded in zip(terms, confounded_mask, strict=True) if is_confounded],
        )


def require_group_size_limits(groupings: Sequence[Grouping], needs_draws: bool) -> None:
    """The largest grouping is solved per level, so only its draws limit it. The others share one system."""
    if not groupings:
        return
    *others, largest = sorted(groupings, key=lambda grouping: grouping.size)
    if needs_draws and largest.size > MAX_DRAWN_EFFECT_COUNT:
        raise ModelError(
            f"{largest.name} has {largest.size:,} effects, and outside the plain Gaussian family the limit is "
            f"{MAX_DRAWN_EFFECT_COUNT:,}. Fit a random sample of its levels."
        )
    crossed_count = sum(grouping.size for grouping in others)
    if crossed_count > MAX_COLUMNS or crossed_count * largest.size > MAX_CROSSED_CELL_COUNT:
        raise ModelError(
            f"Beside the {largest.size:,} effects of {largest.name} there are {crossed_count:,} other group effects. "
            f"The limit is {MAX_COLUMNS:,}, and {MAX_CROSSED_CELL_COUNT:,} for the product of the two."
        )


def group_terms_by_factor(formula: Formula) -> list[list[GroupTerm]]:
    terms_by_factor: dict[frozenset[str], list[GroupTerm]] = {}
    for term in formula.groups:
        terms_by_factor.setdefault(frozenset(term.by), []).append(term)
    return list(terms_by_factor.values())


def iter_groupings(design: Design) -> Iterator[Grouping]:
    for terms, learnt in zip(group_terms_by_factor(design.formula), design.learnt.groups, strict=True):
        yield Grouping(terms, learnt, design.functions)


def build_group_labels(by: Sequence[str], table: Table) -> pd.Categorical:
    for name in by:
        table.require_consistent_spelling(name)
    factor_labels = [table.get_labels(name) for name in by]
    if len(factor_labels) == 1:
        return factor_labels[0]
    cells, codes = np.unique([labels.codes for labels in factor_labels], axis=1, return_inverse=True)
    texts = (
        [_escape_level(level) for level in labels.categories[cell]]
        for labels, cell in zip(factor_labels, cells, strict=True)
    )
    return pd.Categorical.from_codes(codes.ravel(), pd.Index(map(":".join, zip(*texts, strict=True)), dtype=object))


def _escape_level(level: str) -> str:
    """Quote ``level`` if it has a colon, so that ("a:b", "c") and ("a", "b:c") stay distinct."""
    return repr(level) if ":" in level else level


def _split_level(level: str) -> list[str]:
    parts = re.findall(r"""'[^']*:[^']*'|"[^"]*:[^"]*"|[^:]+""", level)
    return [ast.literal_eval(part) if ":" in part else part for part in parts]


def _compute_standardiser(design: Design, correlated: bool, table: Table) -> Array:
    """Correlated effects are centred and orthogonalised like terms. Independent effects keep their origin."""
    unshifted = design.build_matrix(table, moved=False)
    *_, last_block = design.blocks
    is_factor = not last_block.powers and all(
        "levels" in design.learnt.kinds[column_range.source] for column_range in last_block.slabs
    )
    if correlated and is_factor and design.has_intercept and len(design.blocks) == 2 < design.width:
        is_first = np.arange(design.width) == 0
        return np.eye(design.width) - np.outer(~is_first, is_first)  # one effect per level, with no reference level
    if not correlated or not design.has_intercept:
        transform = np.diag(np.sqrt(len(table)) / compute_column_norms(unshifted))
    else:
        root = np.linalg.qr(design.build_matrix(table), mode="r")
        directions, _ = compute_term_directions(
            design, build_standard_terms(design, splits_cells=True), root, len(table)
        )
        transform = design.to_coef(np.column_stack([require_not_none(design.constant), directions]))
    # A column's sign is arbitrary, so make its first clearly nonzero entry positive.
    standardised = unshifted @ transform
    return transform * np.where(
        standardised[(np.abs(standardised) > 1e-3).argmax(axis=0), np.arange(design.width)] < 0, -1, 1
    )
