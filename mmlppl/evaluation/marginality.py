"""The removable components of a formula, and the marginality relation between them."""

import ast
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple, cast

from mmlppl.formulas.design import Design
from mmlppl.formulas.expression import format_node, list_variable_arguments
from mmlppl.formulas.formula import Smooth, Term
from mmlppl.formulas.smooths import get_smooth_kind
from mmlppl.latent.specification import Specification
from mmlppl.tables.columns import quote_column_name


class FormulaComponent(NamedTuple):
    """A term, the nonlinear part of a smooth, or one group-level effect."""

    name: str
    text: str
    """The formula text. For a group effect, the text before the ``|``."""
    degrees: Counter[str]
    group: str = ""
    bracket: int | None = None

    def is_marginal_to(self, other: FormulaComponent) -> bool:
        """A term is not marginal to its group effects: they are its error stratum, and stay in its test."""
        return self.group == other.group and self.degrees < other.degrees


def list_formula_components(model: Specification) -> list[FormulaComponent]:
    """Return the components of the resolved ``model``, except the intercept."""
    design = model.design
    terms = [
        FormulaComponent(":".join(term), ":".join(term), _compute_degrees(design, term))
        for term in design.formula.terms
        if term
    ]
    return [
        *terms,
        *(_build_smooth_component(design, smooth) for smooth in design.formula.smooths),
        *_iterate_group_components(model),
    ]


def _compute_degrees(design: Design, term: Term) -> Counter[str]:
    """Return each variable's highest power in ``term``, including factors that the coding gives no columns."""
    blocks = (
        block.degrees
        for block_term, block in zip(design.block_terms, design.blocks, strict=False)
        if block_term == term
    )
    factors = Counter(key for key in term if "levels" in design.learnt.kinds[key])
    return reduce(or_, blocks, factors)


def _build_smooth_component(design: Design, smooth: Smooth) -> FormulaComponent:
    """A smooth contains its linear part and, with ``by``, the same smooth without ``by``."""
    call = cast(ast.Call, design.formula.factors[smooth.basis])
    input_names = (
        {smooth.by, *map(format_node, list_variable_arguments(call))}
        if get_smooth_kind(call).has_linear_part
        else {smooth.by}
    )
    linear_degrees = (_compute_degrees(design, term) for term in design.formula.terms if set(term) <= input_names)
    name = smooth.basis if smooth.by is None else f"{smooth.basis[:-1]}, by={smooth.by})"
    return FormulaComponent(name, name, reduce(or_, linear_degrees, Counter([smooth.basis])))


def _iterate_group_components(model: Specification) -> Iterator[FormulaComponent]:
    brackets = model.design.formula.groups
    for grouping in model.groupings:
        by = ":".join(map(quote_column_name, grouping.by))
        for bracket, design in zip(grouping.terms, grouping.designs, strict=True):
            bracket_index = next(index for index, candidate in enumerate(brackets) if candidate is bracket)
            for term in bracket.effects.terms:
                effect, prefix = ":".join(term) or "1", "" if design.has_intercept else "0 + "
                name = f"({prefix}{effect} {'|' if bracket.correlated or not term else '||'} {by})"
                yield FormulaComponent(name, effect, _compute_degrees(design, term), by, bracket_index)


def build_formula(model: Specification, components: Sequence[FormulaComponent]) -> str:
    """Return the formula of ``model`` restricted to ``components``, with its intercept and offsets."""
    formula = model.design.formula
    # In y ~ 0 + g the levels span the constant, which must remain when g is dropped.
    terms = [
        "0" if model.design.constant is None else "1",
        *(component.text for component in components if not component.group),
    ]
    if len(terms) > 1 and model.design.has_intercept:
        del terms[0]
    elif any(
        component.text in _find_constant_spanning_terms(model.design) for component in components if not component.group
    ):
        terms[0] = "0"
    terms += [f"offset({format_node(offset)})" for offset in formula.offsets]
    for bracket_index, bracket in enumerate(formula.groups):
        if bracket_components := [component for component in components if component.bracket == bracket_index]:
            effects = [component.text for component in bracket_components]
            prefix = [] if "1" in effects else ["0"]
            terms.append(
                f"({' + '.join(prefix + effects)} {'|' if bracket.correlated else '||'} {bracket_components[0].group})"
            )
    return f"{' + '.join(map(format_node, formula.responses))} ~ {' + '.join(terms)}"


def _find_constant_spanning_terms(design: Design) -> list[str]:
    pairs = zip(design.block_terms, design.blocks, strict=False)
    return [":".join(term) for term, block in pairs if block.spans_constant]
