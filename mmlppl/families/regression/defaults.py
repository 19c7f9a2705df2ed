"""Fill in the priors that the user left out. benchmarks/default_prior.py is the study behind the constants."""

from dataclasses import replace
from typing import Any

import numpy as np

from mmlppl.errors import ModelError
from mmlppl.families.regression.design_learning import standardise_design
from mmlppl.families.regression.information import learn_information
from mmlppl.families.regression.null_fit import NullFit
from mmlppl.families.regression.response_learning import resolve_response
from mmlppl.formulas.design import Design
from mmlppl.latent.inputs import get_row_weights, read_row_column
from mmlppl.latent.specification import ZERO_ARGUMENTS, Specification
from mmlppl.latent.summary import Summary
from mmlppl.likelihoods import Categorical
from mmlppl.likelihoods.links import LINKS
from mmlppl.likelihoods.reparameterised import Reparameterised
from mmlppl.priors import AtMeans, CoefficientPrior, HalfStudentT, HeavyTailed, Shrinkage, UnitInformation
from mmlppl.tables.table import Table
from mmlppl.terms import LinearPredictor
from mmlppl.terms.coverage import assign_roles, flag_named_columns

INTERCEPT_SD = 2.5
NOISE_DF = 4
LINK_DF = 7
"""On a link's scale the tails are lighter, which keeps coefficients moderate when the classes are separated."""
MIN_RESIDUAL_FRACTION = 0.25
MIN_EVENTS_PER_COLUMN = 2
"""Below either minimum, maximum likelihood is unsound."""


def resolve_defaults[Model: Specification](model: Model, design: Design, table: Table, summary: Summary) -> Model:
    model = resolve_response(model, design, table, summary.observed[0])
    null_fit, likelihood = NullFit(model, design, table, summary), model.base_likelihood
    predictor = LinearPredictor(design, [], model.prior or UnitInformation(), None, None, None, model.term_priors or {})
    standardises = model.prior is None or model.prior.standardises
    has_constant = design.constant is not None and not design.constant[flag_named_columns(predictor)].any()
    if model.intercept is not None and not design.has_intercept:
        as_written = not model.intercept.at_means and not getattr(model.intercept, "improper", False)
        if as_written or not has_constant or not standardises:
            raise ModelError(f"intercept= is given, but {model.formula!r} has no intercept.")

    defaults: dict[str, Any] = {}
    if likelihood.has_noise and model.noise_scale is None:
        sd_at_unit_weight = null_fit.sd * np.sqrt(design.learnt.typical_weight)
        defaults["typical_noise" if model.noise_formula else "noise"] = HalfStudentT(NOISE_DF, sd_at_unit_weight)
    if model.intercept is None and has_constant and (standardises or isinstance(likelihood, Reparameterised)):
        defaults["intercept"] = AtMeans(null_fit.intercept, INTERCEPT_SD * null_fit.sd)
    prior = defaults["prior"] = model.prior or _choose_term_prior(predictor, null_fit)
    has_bases = bool(prior and prior.uses_information) and any(role == "basis" for _, role in assign_roles(predictor))
    if model.group_sd is None and design.formula.groups:
        defaults["group_sd"] = _build_scale_prior(null_fit)
    if model.gp_sd is None and design.processes:
        defaults["gp_sd"] = HalfStudentT(NOISE_DF, null_fit.sd * LINKS[model.likelihood.link].term_scale)
    if model.smooth_sd is None and (len(design.smooths) > len(design.processes) or has_bases):
        defaults["smooth_sd"] = _build_scale_prior(null_fit)
    for name in model.auxiliary_formulas:
        if name in ZERO_ARGUMENTS:
            defaults["zero_prior"] = model.zero_prior or _choose_zero_prior(design, name, null_fit)
        else:
            defaults[f"{name}_prior"] = getattr(model, f"{name}_prior") or HeavyTailed(LINKS["log"].term_scale, LINK_DF)
    if None in likelihood.parameters.values():
        observed, linear = null_fit.observed, null_fit.intercept + null_fit.offset
        rows = null_fit.is_uncensored if model.event else slice(None)
        linear = linear if model.link is None else LINKS[likelihood.link].forward(LINKS[model.link].inverse(linear))
        likelihood = likelihood.resolve_defaults(observed[rows], linear[rows])
    if likelihood.parameters:
        defaults["family"] = likelihood

    weights, root = get_row_weights(model, table), summary.factor.triangle[:, : design.width]
    total_weight = summary.factor.row_count if weights is None else float(weights.sum()) or 1.0
    design = _add_auxiliary_intercepts(standardise_design(design, prior, table, root, total_weight), null_fit)
    resolved = model.with_design(design, **defaults)
    states: dict[str, dict[str, Any]] = {}
    changes = {}
    for name, (root, pilot) in learn_information(resolved, null_fit, summary).items():
        states[name] = {"information_root": root} | ({} if name else {"pilot_mode": pilot.mode})
        # A nonlinear link moves the mean linear predictor away from the null fit's, by far if a column is skewed.
        estimate, error = pilot.intercept or (0.0, 0.0)
        if name and name != "zero_inflation":  # structural zeros may be absent, and then have no estimate
            states[name]["intercept"] = (estimate, max(INTERCEPT_SD, 4 * error))
        elif (
            not name
            and "intercept" in defaults
            and pilot.intercept
            and (likelihood.link != "identity" or model.is_censored)
        ):
            changes["intercept"] = AtMeans(estimate, max(INTERCEPT_SD * null_fit.sd, 4 * error))
    return resolved.with_states(states, **changes) if states else resolved


def _add_auxiliary_intercepts(design: Design, null_fit: NullFit) -> Design:
    """A categorical response's further predictors are copies of the first."""
    learnt, auxiliary = design.learnt, dict(design.learnt.auxiliary)
    for name, intercept in null_fit.auxiliary_intercepts.items():
        state = auxiliary.get(name)
        if state is None or (name not in ZERO_ARGUMENTS and state.directions is None):
            groups = [replace(grouping, confounded=[]) for grouping in learnt.groups]
            state = replace(learnt, auxiliary={}, groups=groups, information_root=None, pilot_mode={})
        auxiliary[name] = replace(state, intercept=state.intercept or (intercept, INTERCEPT_SD))
    return design.with_state(replace(learnt, auxiliary=auxiliary)) if auxiliary else design


def _choose_zero_prior(design: Design, name: str, null_fit: NullFit) -> CoefficientPrior:
    column_count = Design(design.learnt.auxiliary[name], design.functions).term_width - 1
    event_count = min(null_fit.zero_count, null_fit.row_count - null_fit.zero_count)
    is_estimable = column_count <= max(2, event_count / MIN_EVENTS_PER_COLUMN)
    return (
        UnitInformation() if is_estimable else HeavyTailed(LINKS["logit"].term_scale / np.sqrt(column_count), LINK_DF)
    )


def _choose_term_prior(predictor: LinearPredictor, null_fit: NullFit) -> CoefficientPrior | None:
    roles = assign_roles(predictor)
    if all(role == "named" for _, role in roles):
        return None
    if not (sizes := [term.size for term, role in roles if role == "fixed"]):
        return _build_scale_prior(null_fit)
    if _is_estimable(sum(sizes), null_fit):
        return UnitInformation()
    # All the terms together are expected to be as large as one would be alone.
    scale = _build_scale_prior(null_fit).scale / np.sqrt(len(roles))
    return HeavyTailed(scale, LINK_DF) if isinstance(null_fit.likelihood, Categorical) else Shrinkage(scale)


def _is_estimable(column_count: int, null_fit: NullFit) -> bool:
    """Whether maximum likelihood is sound with ``column_count`` columns beside the intercept."""
    model, row_count = null_fit.model, len(null_fit.observed)
    residual_df = row_count - column_count - (null_fit.design.constant is not None)
    if (model.likelihood.discrete or model.is_censored) and column_count > max(
        2, null_fit.event_count / MIN_EVENTS_PER_COLUMN
    ):
        return False
    scales = [model.noise_scale, *model.likelihood.parameters.values()]
    has_known_dispersion = all(isinstance(scale, float) for scale in scales)
    return residual_df >= (0 if has_known_dispersion else MIN_RESIDUAL_FRACTION * row_count)


def _build_scale_prior(null_fit: NullFit) -> HeavyTailed:
    if not null_fit.likelihood.has_noise:
        return HeavyTailed(null_fit.sd * LINKS[null_fit.likelihood.link].term_scale, LINK_DF)
    if (weights := read_row_column(null_fit.model, null_fit.table, "weights")) is None:
        return HeavyTailed()
    # HeavyTailed's unit is the noise at the mean weight, which one precise row can dominate.
    return HeavyTailed(float(np.sqrt(weights.mean() / np.exp(np.log(weights).mean()))))
