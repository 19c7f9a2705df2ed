"""Which of a design's columns each prior covers. It follows from the declaration, so both forms may use it."""

from typing import Literal, NamedTuple

import numpy as np

from mmlppl.arrays import Array
from mmlppl.errors import require_not_none
from mmlppl.formulas.design import Design
from mmlppl.formulas.standardise import StandardTerm, build_standard_terms
from mmlppl.priors import Columns
from mmlppl.terms.predictor import LinearPredictor

type Role = Literal["fixed", "basis", "uninformed", "named"]


class Coverage(NamedTuple):
    columns: Columns
    directions: Array
    """Working weights, with a column for each covered value."""

    @classmethod
    def from_terms(cls, design: Design, directions: dict[str, Array]) -> Coverage:
        sizes = {name: matrix.shape[1] for name, matrix in directions.items()}
        labels = [f"{name}[{index + 1}]" if size > 1 else name for name, size in sizes.items() for index in range(size)]
        columns = Columns(labels, list(sizes), np.repeat(np.arange(len(sizes)), list(sizes.values())))
        return cls(columns, np.hstack([np.empty((design.width, 0)), *directions.values()]))


def flag_named_columns(predictor: LinearPredictor) -> Array:
    """Return a mask of the columns whose term has its own prior."""
    mask = np.zeros(predictor.design.width, dtype=bool)
    for name in predictor.term_priors:
        mask[predictor.design.find_term_columns(name)] = True
    return mask


def assign_roles(predictor: LinearPredictor) -> list[tuple[StandardTerm, Role]]:
    """Return each standardised term, in the order of the design's ``directions``, with the prior that covers it."""
    state, prior, is_named = predictor.design.learnt, require_not_none(predictor.prior), flag_named_columns(predictor)

    def get_role(term: StandardTerm) -> Role:
        if is_named[term.span.start]:
            return "named"
        if prior.splits_cells and term.name in state.uninformed:
            return "uninformed"
        is_basis = any("width" in state.kinds.get(key, {}) for key in term.degrees)
        return "basis" if is_basis and prior.uses_information else "fixed"

    return [(term, get_role(term)) for term in build_standard_terms(predictor.design, prior.splits_cells)]


def select_directions(predictor: LinearPredictor, role: Role) -> dict[str, Array]:
    """Return the directions of the standardised terms that have ``role``, by name."""
    if predictor.prior is None or not predictor.prior.standardises:
        return {}
    design, selected, start = predictor.design, {}, 0
    directions = design.directions
    if predictor.term_priors:  # a named coefficient must have its own prior and no other
        directions = design.to_weights(design.to_coef(directions) * ~flag_named_columns(predictor)[:, None])
    for term, term_role in assign_roles(predictor):
        if term_role == role:
            selected[term.name] = directions[:, start : start + term.size]
        start += term.size
    return selected


def cover_fixed_terms(predictor: LinearPredictor) -> Coverage:
    design, prior = predictor.design, require_not_none(predictor.prior)
    if prior.standardises:
        coverage = Coverage.from_terms(design, select_directions(predictor, "fixed"))
        if not (prior.uses_information and coverage.columns.labels):
            return coverage
        directions = coverage.directions @ require_not_none(design.learnt.information_root)
        return Coverage.from_terms(design, {"direction": directions})
    first = int(design.has_intercept and (predictor.intercept is not None or predictor.parameter is not None))
    labels = design.labels[first : design.term_width]
    names = ("coef", "term") if not first and design.term_width == design.width else ("slopes", "slope")
    columns = Columns(labels, labels, np.arange(len(labels)), *names)
    return Coverage(columns, design.to_weights(np.eye(design.width, len(labels), -first)))
