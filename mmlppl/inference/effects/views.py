"""The default view of each predictor, for plots and reports that have no explicit query."""

import ast
from typing import NamedTuple

from mmlppl.arrays import Array, get_draw_weights
from mmlppl.formulas.expression import get_affine_operand
from mmlppl.formulas.formula import list_column_names
from mmlppl.inference.effects.predictors import Predictor
from mmlppl.inference.effects.submodels import Submodel
from mmlppl.latent.inputs import Inputs
from mmlppl.latent.specification import Specification
from mmlppl.tables.table import Table

_MAX_SPLIT_COUNT = 6


class View(NamedTuple):
    predictor: Predictor
    by: Predictor | None
    """A predictor that interacts with ``predictor``."""
    is_linear: bool
    """Whether the linear predictor is linear in ``predictor``."""


def build_views(model: Specification, rows: Table) -> list[View]:
    """Return one view per predictor in the population-level terms."""
    formulas = [predictor.design.formula for predictor in model.linear_predictors if not predictor.parameter]
    columns_by_term = [
        list_column_names([formula.factors[key] for key in term])
        for formula in formulas
        for term in (*formula.terms, *(tuple(filter(None, smooth)) for smooth in formula.smooths))
    ]
    predictors = {name: Predictor.build(name, [model], [rows]) for names in columns_by_term for name in names}
    predictor_views = []
    for name, predictor in predictors.items():
        interacting = [
            predictors[other] for names in columns_by_term if name in names for other in names if other != name
        ]
        predictor_views.append(
            View(predictor, _choose_split_predictor(predictor, interacting), _is_linear_in(model, name))
        )
    return predictor_views


def _choose_split_predictor(predictor: Predictor, interacting: list[Predictor]) -> Predictor | None:
    """Prefer a discrete predictor. A continuous one splits only a continuous ``predictor``.

    An interaction with a factor appears in the continuous predictor's view.
    """
    discrete = [
        candidate
        for candidate in interacting
        if candidate.discrete_values is not None and len(candidate.discrete_values) <= _MAX_SPLIT_COUNT
    ]
    continuous = [candidate for candidate in interacting if candidate.discrete_values is None] * predictor.is_continuous
    return next(iter(discrete + continuous), None)


def _is_linear_in(model: Specification, name: str) -> bool:
    design = model.design
    factor_keys = [key for key, node in design.formula.factors.items() if name in list_column_names([node])]
    for key in factor_keys:
        node = design.formula.factors[key]
        while inner := get_affine_operand(node):
            node = inner
        if not isinstance(node, ast.Name):
            return False
    return True


def compute_partial_residuals(submodel: Submodel, rows: Table, observed: Array, curve: Array) -> Array:
    """Return partial residuals: ``curve`` plus each row's residual from its fitted value."""
    draws, model = submodel.draws, submodel.model
    draw_names = ("_weights", "group_effect") if model.groupings else ("_weights",)
    linear = Inputs.from_predictor(model.linear_predictors[0], rows).compute_linear(
        {name: (get_draw_weights(draws) @ draws[name])[None] for name in draw_names}
    )[:, 0]
    if model.likelihood.link == "log":
        return curve * observed / submodel.apply_inverse_link(linear)
    response = model.response
    return response.to_observed(response.to_model(curve)[0] + response.to_model(observed)[0] - linear)
