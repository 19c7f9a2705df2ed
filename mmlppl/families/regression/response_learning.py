"""What a family learns from the response before any prior is set: its levels, or its baseline hazard."""

from dataclasses import replace

import numpy as np

from mmlppl.arrays import Array
from mmlppl.errors import DataError, ModelError
from mmlppl.formulas.design import Design
from mmlppl.formulas.expression import Evaluator
from mmlppl.latent.labelled_response import learn_levels
from mmlppl.latent.recording import read_entries, read_sides
from mmlppl.latent.specification import Specification
from mmlppl.likelihoods import Categorical, Cox
from mmlppl.likelihoods.reparameterised import Labelled
from mmlppl.tables.table import Table


def resolve_levels[Model: Specification](model: Model, table: Table) -> Model:
    family = model.base_likelihood
    if not isinstance(family, Labelled) or (model.learnt is not None and family.levels):
        return model
    (node,) = model.parse_formula(table).responses
    family = learn_levels(family, node, Evaluator(table, {}, model.functions or {}))
    if isinstance(family, Categorical):  # a prior on the coefficients as written is against the reference
        family = replace(family, is_sequential=not model.term_priors and (not model.prior or model.prior.standardises))
    return replace(model, family=family)


def resolve_response[Model: Specification](model: Model, design: Design, table: Table, observed: Array) -> Model:
    """A resolved model also takes rows that could not set its defaults, such as those with no event."""
    family, name = model.base_likelihood, model.build_response(design, table).name
    if model.is_censored and not model.build_response(design, table).is_increasing:
        raise ModelError(f"A censored response needs an increasing transform, such as log({name}).")
    lower, upper = model.censor_at or (None, None)
    for bound, sign in ((lower, -1), (upper, 1)):
        if bound is not None and len(rows := np.flatnonzero(sign * (observed - bound) > 1e-12 * abs(bound))):
            raise DataError(
                f"{name} is {observed[rows[0]]:g} at {table.describe_rows(rows)}, beyond the bound {bound:g} of "
                "censor_at=. Correct the bound or, if those rows are censored, set them to it."
            )
    if model.learnt is not None or not (model.is_censored or isinstance(family, Cox) or model.auxiliary_formulas):
        return model
    is_uncensored, entries = read_sides(model, observed, table) == 0, read_entries(model, observed, table)
    if (model.hurdle or model.zero_inflation) and not observed.any():
        raise DataError(f"{name} is 0 in every row, so its positive part cannot be estimated.")
    if not is_uncensored.any():
        reason = f"The event column {model.event!r} has no events" if model.event else f"{name} is always at a bound"
        raise DataError(f"{reason}, so every row is censored and the model cannot be estimated. Check its coding.")
    if isinstance(family, Cox):
        return replace(model, family=family.learn_baseline(observed, is_uncensored, entries))
    return model
