"""A fast form's draws as values of the textbook form's variables, so that ``check`` can compare their densities."""

import numpy as np

from mmlppl.arrays import Array, Draws
from mmlppl.core.base import TextbookValue
from mmlppl.errors import require_not_none
from mmlppl.latent.model import LatentModel
from mmlppl.terms.named import iter_named_terms


def convert_to_textbook(latent: LatentModel, draws: Draws) -> dict[str, TextbookValue]:
    """For the dense terms, under each name that the textbook form may use. Jacobians lead to the effects and points."""
    prior, points = latent.prior, require_not_none(latent.prior.space.extract_points(draws))
    values: dict[str, TextbookValue] = {}
    names, all_log_sds = prior.pymc_names, prior.build_gaussian(points).log_sds
    for name in set(names):
        mask = (names == name)[prior.layout.block_of]
        effects, log_sds = draws["_effects"][:, mask], all_log_sds[:, mask]
        values |= convert_scale(f"{name}_sd", points[:, prior.local_indices[names == name]])
        values[f"{name}_effects"] = values[name] = TextbookValue(effects)
        values[f"{name}_z"] = TextbookValue(effects * np.exp(-log_sds), log_sds.sum(axis=1))
    for name in (*latent.parameters, "coef_sd"):
        values |= convert_scale(name, points[:, prior.space.get_index(name)])
    if (weight := draws.get("tail_weight")) is not None:
        values["tail_weight"] = TextbookValue(weight, -np.log(np.maximum(2 * weight * (1 - weight), 1e-300)))
    for predictor in latent.predictors[1:]:
        if predictor.intercept:
            name = f"{predictor.name}::intercept"
            values[name] = TextbookValue(
                values[name].values[:, 0] + require_not_none(predictor.intercept.mean_and_sd)[0]
            )
    return values | _convert_written_coefficients(latent, draws)


def convert_scale(name: str, log_values: Array) -> dict[str, TextbookValue]:
    total, count = log_values.reshape(len(log_values), -1).sum(axis=1), log_values[0].size
    *scope, local_name = name.split("::")
    return {
        name: TextbookValue(np.exp(log_values), -total),
        f"{name}_squared": TextbookValue(np.exp(2 * log_values), -2 * total - count * np.log(2)),
        "::".join([*scope, f"log_{local_name}"]): TextbookValue(log_values),
    }


def _convert_coefficients(coef: Array, root: Array | None) -> TextbookValue:
    return TextbookValue(coef, 0.0 if root is None else -np.log(np.diag(root)).sum())


def _convert_written_coefficients(latent: LatentModel, draws: Draws) -> dict[str, TextbookValue]:
    design, intercept = latent.predictors[0].design, latent.predictors[0].intercept
    coef = draws["coef"] if latent.predictors[0].is_reported else design.to_coef(draws["_weights"].T).T
    root = latent.prior.fixed_terms.declared.root
    first = int(intercept is not None and design.has_intercept)
    covered = _convert_coefficients(coef[:, first : design.term_width], root)
    values = {"coef": covered, "slopes": covered}
    for scope, prior, columns, indices in iter_named_terms(latent.predictors[0]):
        (index,) = latent.prior.local_indices[latent.prior.pymc_names == f"{scope}::coef"]
        values |= convert_scale(
            f"{scope}::coef_sd", require_not_none(latent.prior.space.extract_points(draws))[:, index]
        )
        values[f"{scope}::coef"] = _convert_coefficients(coef[:, indices], prior.build_blocks(columns).root)
    if intercept is not None:
        level = draws["_effects"][:, 0] + require_not_none(intercept.mean_and_sd)[0]
        values["intercept"] = TextbookValue(coef[:, 0] if first and not intercept.at_means else level)
    return values
