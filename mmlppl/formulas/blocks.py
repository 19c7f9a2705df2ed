"""Expand a formula's terms into blocks of design columns, and record the relations between blocks."""

import ast
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, product
from math import prod

import pandas as pd
from formulaic import model_matrix

from mmlppl.errors import ModelError, format_list
from mmlppl.formulas.bases import MAX_COLUMNS, MAX_DEGREE, SPLINES, State
from mmlppl.formulas.expression import format_node, get_affine_operand, get_column_name, get_function_name
from mmlppl.formulas.formula import Formula, Term

Powers = tuple[tuple[str, int], ...]
Coding = list[tuple[str, bool]]
"""Each factor of a term, and whether it is reduced (its first level is dropped)."""


@dataclass(frozen=True)
class ColumnRange:
    """A contiguous range of the columns of a basis, or of a factor's indicators."""

    source: str
    start: int
    stop: int
    sums_to_one: bool = False
    lacks_first: bool = False
    """Whether the first of a set of columns that sum to one was dropped for the intercept."""


@dataclass(frozen=True)
class Block:
    """A product of column ranges and of powers of single columns. The intercept has neither."""

    labels: tuple[str, ...] = ("",)
    slabs: tuple[ColumnRange, ...] = ()
    powers: Powers = ()
    degrees: Counter[str] = field(default_factory=Counter)
    """The degree in each underlying variable. It determines which blocks are of lower order."""

    def __mul__(self, other: Block) -> Block:
        labels = tuple(f"{a}:{b}" if a else b for b in other.labels for a in self.labels)
        powers = Counter(dict(self.powers)) + Counter(dict(other.powers))
        return Block(labels, self.slabs + other.slabs, tuple(sorted(powers.items())), self.degrees + other.degrees)

    @cached_property
    def spans_constant(self) -> bool:
        return not self.powers and all(slab.sums_to_one for slab in self.slabs)


def iter_term_blocks(
    formula: Formula, kinds: dict[str, State], atoms: dict[str, ast.expr]
) -> Iterator[tuple[Term, Block]]:
    """Yield each term and block. The expressions that the blocks' powers refer to are added to ``atoms``."""
    column_count = 0
    for term, coding in _compute_codings(formula, kinds):
        blocks_by_factor = [
            _build_factor_blocks(formula.factors[key], kinds[key], reduced, atoms) for key, reduced in coding
        ]
        column_count += prod(
            sum(len(factor_block.labels) for factor_block in factor_blocks) for factor_blocks in blocks_by_factor
        )
        if column_count > MAX_COLUMNS:
            raise ModelError(f"With {format_list(term)} the design exceeds the limit of {MAX_COLUMNS:,} columns.")
        for factor_blocks in product(*blocks_by_factor):
            block = prod(factor_blocks[1:], start=factor_blocks[0]) if factor_blocks else Block()  # type: ignore[call-overload]
            if block.labels:
                yield term, block


def iter_smooth_blocks(formula: Formula, kinds: dict[str, State]) -> Iterator[tuple[str, Block]]:
    """Yield the name and block of each smooth's nonlinear component, one per level if it has ``by=``."""
    for basis, by in formula.smooths:
        basis_range = ColumnRange(basis, 0, kinds[basis]["width"])
        ranges_by_name: dict[str, tuple[ColumnRange, ...]] = {basis: (basis_range,)}
        if by is not None:
            if "levels" not in kinds[by]:
                raise ModelError(
                    f"In {basis}, by= must be a factor. If the values in {by} are levels, write by=C({by})."
                )
            levels = enumerate(kinds[by]["levels"])
            ranges_by_name = {
                f"{basis}:{by}[{level}]": (basis_range, ColumnRange(by, index, index + 1)) for index, level in levels
            }
        for name, column_ranges in ranges_by_name.items():
            yield name, Block(tuple(f"{name}[{j + 1}]" for j in range(basis_range.stop)), column_ranges)


def _compute_codings(formula: Formula, kinds: dict[str, State]) -> list[tuple[Term, Coding]]:
    """Return each term's coding: the factors whose first level is dropped to give a full-rank design."""
    term_indices = {frozenset(term): index for index, term in enumerate(formula.terms)}
    margins = ((term - {key}, index) for term, index in term_indices.items() for key in term if "levels" in kinds[key])
    # If each margin precedes its term, every factor is reduced. formulaic needs 3ⁿ steps for this case.
    if all(term_indices.get(margin, index) < index for margin, index in margins):
        return [(term, [(key, "levels" in kinds[key]) for key in term]) for term in formula.terms]
    return list(_iter_formulaic_codings(formula, kinds))


def _iter_formulaic_codings(formula: Formula, kinds: dict[str, State]) -> Iterator[tuple[Term, Coding]]:
    """Run formulaic on a two-row table whose columns have the same kinds as the formula's factors."""
    aliases = {key: f"v{i}" for i, key in enumerate(formula.factors)}
    keys = {alias: key for key, alias in aliases.items()}
    prototype_frame = pd.DataFrame(
        {a: pd.Categorical(["a", "b"]) if "levels" in kinds[k] else [0.0, 1.0] for a, k in keys.items()}
    )
    term_strings = [":".join(aliases[key] for key in term) or "1" for term in formula.terms]
    structure = model_matrix(term_strings, prototype_frame, context={}).model_spec.structure
    for term, encoded in zip(formula.terms, structure, strict=True):
        for scoped in encoded.scoped_terms:
            coding = [(keys[factor.factor.expr], factor.reduced) for factor in scoped.factors]
            # formulaic's decomposition of g:h depends on the factor order. That of g * h does not.
            codings = _expand_to_contrasts(coding, kinds) if len(encoded.scoped_terms) > 1 else [coding]
            yield from ((term, contrast_coding) for contrast_coding in codings)


def _expand_to_contrasts(coding: Coding, kinds: dict[str, State]) -> list[Coding]:
    """Return codings with the same column space, in which each full-rank factor is omitted or reduced."""
    choices: list[list[Coding]] = [
        [[], [(key, True)]] if "levels" in kinds[key] and not reduced else [[(key, reduced)]] for key, reduced in coding
    ]
    return [list(chain(*parts)) for parts in product(*choices)]


def _build_factor_blocks(node: ast.expr, kind: State, reduced: bool, atoms: dict[str, ast.expr]) -> list[Block]:
    """Return a factor's blocks: one per degree for a polynomial, otherwise one."""
    key = format_node(node)
    name = get_column_name(node) if isinstance(node, ast.Name) and not {":", "["} & set(key) else key
    name = f"`{name}`" if name == "Intercept" else name
    if "levels" in kind:
        labels = tuple(f"{name}[{'T.' * reduced}{level}]" for level in kind["levels"][reduced:])
        column_range = ColumnRange(key, int(reduced), len(kind["levels"]), sums_to_one=not reduced, lacks_first=reduced)
        return [Block(labels, (column_range,), degrees=Counter([key]))]
    if "width" not in kind:
        return [Block((name,), powers=_collect_powers(node, 1, atoms), degrees=_count_degrees(node))]
    labels = tuple(f"{name}[{j + 1}]" for j in range(kind["width"]))
    if not (isinstance(node, ast.Call) and get_function_name(node) == "poly"):
        column_range = ColumnRange(key, 0, len(labels), lacks_first=get_function_name(node) in SPLINES)
        return [Block(labels, (column_range,), degrees=Counter([key]))]
    inner = node.args[0]
    return [
        Block((label,), powers=_collect_powers(inner, j + 1, atoms), degrees=_count_degrees(inner, j + 1))
        if kind["raw"]
        else Block((label,), (ColumnRange(key, j, j + 1),), degrees=_count_degrees(inner, j + 1))
        for j, label in enumerate(labels)
    ]


def _factorize_monomial(node: ast.expr, power: int, through_shifts: bool) -> Iterator[tuple[ast.expr, int]]:
    """Yield the base expressions and exponents of a product of integer powers."""
    exponents = range(1, MAX_DEGREE // power + 1)
    match node:
        case _ if (through_shifts or get_function_name(node) == "I") and (inner := get_affine_operand(node)):
            yield from _factorize_monomial(inner, power, through_shifts)
        case ast.BinOp(op=ast.Mult()) if get_affine_operand(node) is None:
            yield from _factorize_monomial(node.left, power, through_shifts)
            yield from _factorize_monomial(node.right, power, through_shifts)
        case ast.BinOp(op=ast.Pow(), right=ast.Constant(value=int() | float() as k)) if k in exponents:
            yield from _factorize_monomial(node.left, power * int(k), through_shifts)
        case _:
            yield node, power


def _collect_powers(node: ast.expr, power: int, atoms: dict[str, ast.expr]) -> Powers:
    exponents: Counter[str] = Counter()
    for atom, exponent in _factorize_monomial(node, power, through_shifts=False):
        atoms.setdefault(format_node(atom), atom)
        exponents[format_node(atom)] += exponent
    return tuple(sorted(exponents.items()))


def _count_degrees(node: ast.expr, power: int = 1) -> Counter[str]:
    return Counter(
        format_node(atom) for atom, k in _factorize_monomial(node, power, through_shifts=True) for _ in range(k)
    )
