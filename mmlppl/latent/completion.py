"""The private draws that prediction and criticism need, for draws that came from a PyMC sampler."""

from zlib import crc32

import numpy as np
from scipy.special import logit

from mmlppl.arrays import Array, Draws
from mmlppl.core.base import TEXTBOOK_PREFIX
from mmlppl.latent.model import LatentModel
from mmlppl.likelihoods.reparameterised import Reparameterised
from mmlppl.terms import DenseTerm, GroupEffects, LinearPredictor
from mmlppl.terms.groups import compute_group_covariances, sample_level_effects
from mmlppl.terms.hyperparameters import DRAW_PREFIX, HyperparameterSpace


def complete_draws(latent: LatentModel, space: HyperparameterSpace, draws: Draws) -> Draws:
    """``space`` holds the tuned scales. Only draws of the textbook form give the hyperparameters and effects."""
    known = latent.build_hyperparameter_draws(np.tile(space.known_point, (len(draws["coef"]), 1)))
    draws = {name: values for name, values in known.items() if not name.startswith(DRAW_PREFIX)} | draws
    if isinstance(latent.likelihood, Reparameterised):
        coefs, ancillary = latent.likelihood.invert_variables(draws)
        draws |= {} if ancillary is None else {"_ancillary": ancillary}
    else:
        coefs = [draws[f"{predictor.prefix}coef"] for predictor in latent.predictors]
    for predictor, coef in zip(latent.predictors, coefs, strict=True):
        coef = np.hstack([coef, draws.get(f"{predictor.prefix}gp_coef", coef[:, :0])])
        draws[f"_{predictor.prefix}weights"] = predictor.design.to_weights(coef.T).T
        if predictor.groupings:
            draws[f"_{predictor.prefix}new_effects"] = _sample_new_effects(predictor, draws)
    if f"{TEXTBOOK_PREFIX}coef" in draws:
        values = space.split(_read_points(latent, space, draws))
        draws |= {DRAW_PREFIX + name: entries for name, entries in values.items()}
        draws["_effects"] = latent.solve_dense_effects(draws)
    return draws


def _sample_new_effects(predictor: LinearPredictor, draws: Draws) -> Array:
    """Draw one new level's effects from each draw's group covariances."""
    seed = crc32(draws[f"{predictor.prefix}group_effect"].tobytes())  # so the sampler's seed determines them
    rng = np.random.default_rng(seed)
    return np.hstack(
        [sample_level_effects(1, matrices, rng) for matrices in compute_group_covariances(predictor, draws)]
    )


def _read_points(latent: LatentModel, space: HyperparameterSpace, draws: Draws) -> Array:
    prior, points = latent.prior, np.tile(space.known_point, (len(draws["coef"]), 1))
    variables = draws | {
        name.removeprefix(TEXTBOOK_PREFIX): draws[name] for name in draws if name.startswith(TEXTBOOK_PREFIX)
    }
    for name in (*latent.parameters, "coef_sd"):
        points[:, space.get_index(name)] = np.log(variables[name]).ravel()
    if "tail_weight" in space.spans:
        points[:, space.get_index("tail_weight")] = logit(draws["tail_weight"]) / 2
    for name in set(prior.pymc_names):
        if len(indices := np.intersect1d(prior.local_indices[prior.pymc_names == name], space.free)):
            points[:, indices] = np.log(variables[f"{name}_sd"]).reshape(len(points), -1)
    if latent.noise_structure:
        points[:, space.spans["noise_corr"]] = latent.noise_structure.read_pymc_values(variables)
    terms: list[DenseTerm | GroupEffects] = [*prior.dense_terms, *prior.group_terms]
    for term in terms:
        for name, entries in term.read_pymc_values(variables).items():
            points[:, space.spans[name]] = entries
    return space.complete(points[:, space.free])
