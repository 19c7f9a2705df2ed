"""Learn the designs of a regression's formulas from its rows: bases, levels and standardisation."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mmlppl.arrays import Array
from mmlppl.errors import DataError
from mmlppl.families.regression.validation import require_named_terms
from mmlppl.formulas.bases import State
from mmlppl.formulas.correlation import Correlation
from mmlppl.formulas.design import Design, Learnt
from mmlppl.formulas.formula import Formula, parse_formula
from mmlppl.formulas.groups import Grouping, group_terms_by_factor, iter_groupings, require_group_size_limits
from mmlppl.formulas.standardise import build_standard_terms, compute_column_means, compute_term_directions
from mmlppl.latent.inputs import read_row_column
from mmlppl.latent.specification import Specification
from mmlppl.priors import CoefficientPrior
from mmlppl.tables.table import Table


def learn_design(model: Specification, table: Table, states: Mapping[str, Mapping[str, State]] = {}) -> Design:
    """``states`` has what some calls in each predictor's formula have learnt already."""
    if model.learnt is not None:
        return _add_new_levels(model, table)
    functions, formula = model.functions or {}, model.parse_formula(table)
    require_named_terms(model, formula)
    formulas = {name: parse_formula(text, functions, []) for name, text in model.auxiliary_formulas.items()}
    groupings = {name: _learn_groupings(model, value, table) for name, value in {"": formula, **formulas}.items()}
    require_group_size_limits([grouping for value in groupings.values() for grouping in value], not model.is_conjugate)
    for grouping in groupings[""]:
        if (
            model.likelihood.has_noise
            and not isinstance(model.noise_scale, float)
            and len(grouping.levels) == len(table)
        ):
            raise DataError(
                f"{grouping.name} has a level for every row, so its effects cannot be told from the noise. Leave it "
                "out, or give the noise, as a meta-analysis does with se=."
            )
    auxiliary = {}
    for name, text in model.auxiliary_formulas.items():
        design = Design.from_table(text, formulas[name], functions, table, states=states.get(name, {}))
        root = np.linalg.qr(design.build_matrix(table), mode="r")
        groups, means = (
            [grouping.learnt for grouping in groupings[name]],
            compute_column_means(design, root, len(table)),
        )
        auxiliary[name] = replace(_standardise(design, root, len(table), True), groups=groups, means=means)
    design, groups = (
        Design.from_table(model.formula, formula, functions, table, states=states.get("", {})),
        [grouping.learnt for grouping in groupings[""]],
    )
    if model.correlation is not None:
        correlation_state = Correlation.from_text(model.correlation).learn_state(table)
        design.learnt.states["correlation"] = correlation_state | {"text": model.correlation}
    state = replace(design.learnt, available=model.list_dot_columns(table), groups=groups, auxiliary=auxiliary)
    return design.with_state(add_typical_weight(model, state, table))


def _learn_groupings(model: Specification, formula: Formula, table: Table) -> list[Grouping]:
    return [Grouping.from_table(terms, model.functions or {}, table) for terms in group_terms_by_factor(formula)]


def _add_new_levels(model: Specification, table: Table) -> Design:
    """A resolved model keeps its design, but takes in any new levels of its groups."""
    if not any(predictor.groupings for predictor in model.linear_predictors):
        return model.design
    states = {
        predictor.name: replace(
            predictor.design.learnt, groups=[grouping.extend_levels(table) for grouping in predictor.groupings]
        )
        for predictor in model.linear_predictors
    }
    return model.design.with_state(replace(states.pop(""), auxiliary=states))


def add_typical_weight(model: Specification, state: Learnt, table: Table) -> Learnt:
    weights = read_row_column(model, table, "weights")
    return state if weights is None else replace(state, typical_weight=float(weights.mean()))


def _standardise(design: Design, root: Array, total_weight: float, splits_cells: bool) -> Learnt:
    directions, uninformed = compute_term_directions(
        design, build_standard_terms(design, splits_cells), root, total_weight
    )
    return replace(design.learnt, directions=directions, splits_cells=splits_cells, uninformed=uninformed)


def standardise_design(
    design: Design, prior: CoefficientPrior | None, table: Table, root: Array, total_weight: float
) -> Design:
    """Add what ``prior`` needs of the rows, unless it is there already. ``root`` has their inner products."""
    if design.learnt.means is None:
        design = design.with_state(replace(design.learnt, means=compute_column_means(design, root, total_weight)))
    if prior is None or not prior.standardises:
        return design
    if design.learnt.directions is not None and design.learnt.splits_cells == prior.splits_cells:
        return design
    design = design.with_state(_standardise(design, root, total_weight, prior.splits_cells))
    if not design.learnt.groups:
        return design
    terms, values = build_standard_terms(design, prior.splits_cells), design.build_matrix(table) @ design.directions
    groups = [grouping.detect_confounding(table, terms, values) for grouping in iter_groupings(design)]
    return design.with_state(replace(design.learnt, groups=groups))
