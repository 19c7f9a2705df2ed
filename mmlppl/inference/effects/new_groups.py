"""The fitted population of groups: its covariances, and draws of effects for unseen levels."""

from dataclasses import replace

import numpy as np
from scipy.special import chdtri

from mmlppl.arrays import Array, compute_weighted_row_quantiles, get_draw_weights
from mmlppl.errors import DataError
from mmlppl.formulas.groups import Grouping
from mmlppl.inference.effects.submodels import Submodel
from mmlppl.inference.sample import SIMULATING
from mmlppl.priors import HalfNormal
from mmlppl.terms.groups import compute_group_covariances, sample_level_effects

TAIL_PROBABILITY = 1e-6
"""The posterior probability beyond which a variance's tail is neglected."""
_MAX_ELEMENT_COUNT = 40_000_000
"""The limit on the number of new effects times the number of draws."""


def add_new_levels(submodel: Submodel, predictor_index: int, new_levels: list[list[str]]) -> Submodel:
    """Return ``submodel`` with the ``new_levels`` of one predictor's groupings. It has draws but no exact solution."""
    model, draws, predictor = submodel.model, submodel.draws, submodel.predictors[predictor_index]
    pairs, name = list(zip(predictor.groupings, new_levels, strict=True)), f"{predictor.prefix}group_effect"
    if len(draws["coef"]) * sum(grouping.width * len(levels) for grouping, levels in pairs) > _MAX_ELEMENT_COUNT:
        raise DataError(
            f"Drawing effects for {sum(map(len, new_levels)):,} levels that are new to the fit exceeds the size limit. "
            'Pass fewer. For the population, leave the grouping column out of over=, or use over="balanced".'
        )
    fitted_effects = np.hsplit(draws[name], np.cumsum([grouping.size for grouping in predictor.groupings])[:-1])
    rng, effects = submodel.posterior.settings.create_rng(SIMULATING, 3 + 10 * predictor_index), []
    for grouping_effects, levels, covariances in zip(
        fitted_effects, new_levels, compute_group_covariances(predictor, draws), strict=True
    ):
        effects += [grouping_effects, sample_level_effects(len(levels), covariances, rng)]
    groups = [replace(grouping.learnt, levels=[*grouping.levels, *levels]) for grouping, levels in pairs]
    extended_model = model.with_states({predictor.name: {"groups": groups}})
    extended = Submodel(submodel.posterior, extended_model, None, submodel.scale, submodel.level)
    extended.draws, extended.tail_power = draws | {name: np.hstack(effects)}, submodel.tail_power
    return extended


def compute_variances(columns: Array, covariances: Array) -> Array:
    """Return zᵀΣz for each row z of ``columns`` and each Σ in ``covariances``."""
    outer_products = (columns[:, :, None] * columns[:, None, :]).reshape(len(columns), -1)
    return outer_products @ covariances.reshape(len(covariances), -1).T


def compute_variance_excess(submodel: Submodel, grouping: Grouping, columns: Array, covariances: Array) -> Array:
    """Return, for each cell, how far the posterior's upper tail of zᵀΣz exceeds its median at the cell's widest row.

    ``columns`` has shape (cells, rows, effects). The tail is too remote for the draws, so it is extrapolated from
    their 90% quantile as a scaled inverse chi-squared, with a degree of freedom for each level that informs Σ.
    """
    shares, traces = get_draw_weights(submodel.draws), np.einsum("dii->d", covariances)
    mean_shape = np.tensordot(shares / traces, covariances, 1)
    widest = columns[np.arange(len(columns)), ((columns @ mean_shape) * columns).sum(axis=2).argmax(axis=1)]
    median, upper = compute_weighted_row_quantiles(
        compute_variances(widest, covariances), shares, np.array([0.5, 0.9])
    ).T
    degrees = max(len(grouping.levels) - 1 - len(grouping.learnt.confounded), 1)
    extreme = upper * chdtri(degrees, 0.9) / chdtri(degrees, 1 - TAIL_PROBABILITY)
    if isinstance(prior := submodel.model.group_sd, HalfNormal):  # the prior's own tail may be the lighter
        extreme = np.minimum(extreme, upper + chdtri(1, TAIL_PROBABILITY) * prior.scale**2 * (widest**2).sum(axis=1))
    return (upper if isinstance(prior, float) else extreme) - median
