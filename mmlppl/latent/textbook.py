"""A regression as an ordinary PyMC model, built from the declared priors and not from the solvers' working form."""

from contextlib import nullcontext
from typing import TYPE_CHECKING

import numpy as np

from mmlppl.errors import require_not_none
from mmlppl.formulas.design import Design
from mmlppl.latent.inputs import read_row_column
from mmlppl.latent.neighbours import Locations
from mmlppl.latent.recording import Recording
from mmlppl.latent.specification import Specification
from mmlppl.likelihoods.reparameterised import Reparameterised
from mmlppl.priors import create_scale_variable
from mmlppl.priors.coefficients import Units
from mmlppl.tables.table import Table
from mmlppl.terms import LinearPredictor, build_dense_terms, build_group_terms
from mmlppl.terms.ancillary import add_ancillary_to_pymc
from mmlppl.terms.coverage import Coverage
from mmlppl.terms.groups import list_group_coords
from mmlppl.terms.processes import list_process_coords

if TYPE_CHECKING:
    import pymc as pm
    from pytensor.tensor import TensorVariable


def build_textbook_model(model: Specification, table: Table, recording: Recording, tuned: dict[str, float]) -> pm.Model:
    import pymc as pm

    likelihood, mean = model.likelihood, model.linear_predictors[0]
    with pm.Model() as textbook:
        matrix = _add_predictor_design(mean, table)
        y = pm.Data("y_data", likelihood.encode_for_pymc(recording.modelled), dims="row")
        coef, noise_sd, group_total = add_mean_priors(model, table, tuned)
        linear = _add_linear(mean, table, matrix @ coef, group_total)
        parameters = _add_parameters(model, table, noise_sd)
        _add_reported_variables(model, parameters.get("ancillary"))
        if structure := model.noise_structure:
            sds = pm.math.ones_like(linear) * parameters["noise_sd"]
            log_density = structure.add_to_pymc((y - linear) / sds, *Locations.from_table(model, table))
            pm.Potential("y", log_density - pm.math.log(sds).sum())
        elif model.recorded.has_pymc_distribution:
            textbook.register_rv(likelihood.to_pymc(linear, **parameters), "y", observed=y, dims=("row",))
        else:
            parameters |= {name: pm.Data(name, values, dims="row") for name, values in recording.arguments.items()}
            pm.Potential("y", model.recorded.log_density_graph(y, linear, **parameters), dims="row")
    return textbook


def _add_reported_variables(model: Specification, ancillary: TensorVariable | None) -> None:
    """Add the posterior's variables that are not a predictor's coefficients as they stand."""
    import pymc as pm

    textbook, coefs = pm.modelcontext(None), []

    def add_variable(name: str, values: TensorVariable, coords: dict[str, list[str]]) -> None:
        textbook.add_coords(coords)
        pm.Deterministic(name, values, dims=tuple(coords))

    for predictor in model.linear_predictors:
        design, prefix, coef = predictor.design, predictor.prefix, textbook[predictor.pymc_coef[0]]
        coefs.append(coef[: design.coef_width])
        if design.processes:
            add_variable(
                f"{prefix}gp_coef", coef[design.coef_width :], list_process_coords(predictor)[f"{prefix}gp_coef"]
            )
        if design.processes and predictor.is_reported:
            add_variable(f"{prefix}coef", coefs[-1], {f"{prefix}term": design.labels[: design.coef_width]})
    if isinstance(likelihood := model.likelihood, Reparameterised):
        variables = likelihood.build_variables(coefs, ancillary)
        for name, coords in likelihood.list_variables(model.design.labels[: model.design.coef_width]).items():
            add_variable(name, variables[name], coords)


def _add_predictor_design(predictor: LinearPredictor, table: Table) -> TensorVariable:
    import pymc as pm

    pm.modelcontext(None).add_coord(predictor.pymc_coef[1], predictor.design.labels)
    return add_design(predictor.design, table, predictor.prefix, predictor.pymc_coef[1])


def add_design(design: Design, table: Table, prefix: str = "", dimension: str = "term") -> TensorVariable:
    """Add the design, as the user wrote it, to the PyMC model in context."""
    import pymc as pm

    pm.modelcontext(None).add_coord("row", length=len(table))
    return pm.Data(f"{prefix}X", design.build_matrix(table, moved=False), dims=("row", dimension))


def add_mean_priors(
    model: Specification, table: Table, tuned: dict[str, float]
) -> tuple[TensorVariable, TensorVariable, TensorVariable | None]:
    """Return the coefficients, the noise sd, and what the groups add to each row."""
    predictor, weight = model.linear_predictors[0], model.design.learnt.typical_weight
    if "coef_sd" in tuned:
        predictor = predictor._replace(prior=require_not_none(model.prior).with_tuned_scale(tuned["coef_sd"]))
    noise_sd = create_scale_variable("noise_sd", tuned.get("noise_sd", require_not_none(model.noise_scale)))
    coef, group_total = _add_priors(predictor, table, noise_sd, noise_sd if weight == 1 else noise_sd / np.sqrt(weight))
    return coef, noise_sd, group_total


def _add_priors(
    predictor: LinearPredictor,
    table: Table,
    noise_sd: TensorVariable,
    typical_sd: TensorVariable,
    level: TensorVariable | None = None,
) -> tuple[TensorVariable, TensorVariable | None]:
    """Return the coefficients, and what the groups add to each row. ``level`` is an auxiliary intercept."""
    import pymc as pm
    import pytensor.tensor as pt

    group_total, variances = _add_groups(predictor, table, typical_sd) if predictor.groupings else (None, [])

    def build_units(terms: list[str]) -> Units:
        masks = (np.isin(terms, grouping.learnt.confounded) for grouping in predictor.groupings)
        confounded = sum(mask * variance for mask, variance in zip(masks, variances, strict=True) if mask.any())
        return Units(noise_sd, pt.sqrt(pt.ones(len(terms)) * typical_sd**2 + confounded))

    with pm.Model(predictor.name) if predictor.name else nullcontext():
        parts = [part for term in build_dense_terms(predictor) if (part := term.add_to_pymc(predictor, build_units))]
        if parts and parts[0][0].columns.name == "coef":
            return parts[0][1], group_total
        if predictor.intercept is not None and predictor.design.constant is not None:
            level = predictor.intercept.intercept_to_pymc()
    name, dimension = predictor.pymc_coef
    return pm.Deterministic(name, _combine_coefficients(predictor, parts, level), dims=dimension), group_total


def _combine_coefficients(
    predictor: LinearPredictor, parts: list[tuple[Coverage, TensorVariable]], level: TensorVariable | None
) -> TensorVariable:
    """Return the coefficients as written, from the values that the priors cover."""
    import pytensor.tensor as pt

    design, has_level = predictor.design, level is not None
    coef = pt.zeros(design.width) if level is None else level * design.constant
    for coverage, values in parts:
        to_coef = design.to_coef(coverage.directions)
        if coverage.columns.name == "slopes":
            to_coef = np.eye(design.width, to_coef.shape[1], -has_level)
        if has_level and (predictor.intercept is None or predictor.intercept.at_means):
            to_coef = to_coef - np.outer(require_not_none(design.constant), design.means @ coverage.directions)
        elif has_level and design.has_intercept:
            to_coef[0] = 0
        coef = coef + pt.constant(to_coef) @ values
    return coef


def _add_groups(
    predictor: LinearPredictor, table: Table, typical_sd: TensorVariable
) -> tuple[TensorVariable, list[TensorVariable]]:
    """Return what the groups add to each row, and the variance that each grouping gives a typical row."""
    import pymc as pm
    import pytensor.tensor as pt

    total, variances, all_effects, all_sds, correlations = 0.0, [], [], [], []
    for term in build_group_terms(predictor):
        with pm.Model(term.pymc_name):
            effects, root, variance = term.add_to_pymc(typical_sd)
            level = pm.Data("level", term.grouping.get_level_codes(table), dims="row")
            columns = pm.Data("Z", term.grouping.build_matrix(table), dims=("row", term.pymc_dims[1]))
        total = total + (columns * effects[level]).sum(axis=1)
        all_sds.append(sds := pt.sqrt((root**2).sum(axis=1)))
        correlations += [
            root[first] @ root[second] / (sds[first] * sds[second]) for first, second in term.grouping.pairs
        ]
        variances.append(variance)
        all_effects.append(effects.ravel())
    values = {"group_sd": pt.concatenate(all_sds), "group_effect": pt.concatenate(all_effects)}
    values |= {"group_corr": pt.stack(correlations)} if correlations else {}
    for name, coords in list_group_coords(predictor).items():
        pm.modelcontext(None).add_coords(coords)
        pm.Deterministic(name, values[name.removeprefix(predictor.prefix)], dims=tuple(coords))
    return total, variances


def _add_linear(
    predictor: LinearPredictor, table: Table, linear: TensorVariable, group_total: TensorVariable | None
) -> TensorVariable:
    import pymc as pm

    linear = linear if group_total is None else linear + group_total
    if predictor.design.formula.offsets:
        offset = predictor.offset_factor * predictor.design.compute_offset(table)
        linear = linear + pm.Data(f"{predictor.prefix}offset", offset, dims="row")
    return linear


def _add_parameters(model: Specification, table: Table, noise_sd: TensorVariable) -> dict[str, TensorVariable]:
    import pymc as pm
    import pytensor.tensor as pt

    parameters = {name: create_scale_variable(name, scale) for name, scale in model.likelihood.parameters.items()}
    parameters |= {"noise_sd": noise_sd} if model.likelihood.has_noise else {}
    for predictor in model.linear_predictors[1:]:
        level = pt.log(parameters[predictor.parameter]) if predictor.parameter else None
        matrix = _add_predictor_design(predictor, table)
        coef, group_total = _add_priors(predictor, table, pt.ones(()), pt.ones(()), level)
        linear = _add_linear(predictor, table, matrix @ coef, group_total)
        parameters[predictor.argument] = pt.exp(linear) if predictor.parameter else linear
    if ancillary_prior := model.likelihood.ancillary_prior:
        parameters["ancillary"] = add_ancillary_to_pymc(ancillary_prior)
    if model.weight_column is not None:
        parameters["noise_sd"] /= pt.sqrt(pm.Data("weights", read_row_column(model, table, "weights"), dims="row"))
    if model.trials is not None:
        parameters["trials"] = pm.Data(
            "trials", require_not_none(read_row_column(model, table, "trials")).astype(int), dims="row"
        )
    return parameters
