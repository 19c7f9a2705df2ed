"""A nearly unpenalised estimate of the fixed terms, with its covariance."""

from typing import NamedTuple

import numpy as np

from mmlppl.arrays import Array
from mmlppl.errors import require_not_none
from mmlppl.latent.engine import Engine
from mmlppl.latent.identifiability import require_noise_beside_groups
from mmlppl.latent.laplace import Mode, find_effect_mode, find_mode, find_starts
from mmlppl.latent.prior import LatentPrior
from mmlppl.latent.problem import RegressionProblem
from mmlppl.latent.specification import Specification
from mmlppl.latent.summary import Summary
from mmlppl.priors import Scale
from mmlppl.tables.table import Table
from mmlppl.terms import FixedTerms, Intercept
from mmlppl.terms.hyperparameters import Values

_FLAT_WIDTH = 1000.0
"""In sds of the response on the link's scale."""
_MIN_LINK_WIDTH = 2.5


class PilotEstimate(NamedTuple):
    estimate: Array
    root: Array
    """Upper triangular. Its product with its transpose is the estimate's covariance."""
    intercept: tuple[float, float] | None = None
    """Its estimate and standard error."""
    mode: Values = {}  # noqa: RUF012
    """The hyperparameters, where there are group effects, whose search is slow."""


def estimate_least_squares(model: Specification, summary: Summary, orthonormal: Array, unit: float) -> PilotEstimate:
    """On the columns ``unit * orthonormal`` of the rows' factor, which are orthogonal to any constant."""
    design, triangle = model.design, summary.factor.triangle
    response = triangle[:, design.width + (model.output or 0)]
    if design.constant is not None:
        ones = triangle[:, : design.width] @ design.constant
        response = response - ones * (ones @ response) / (ones @ ones)
    estimate, row_count = response @ orthonormal, summary.factor.row_count
    null_sd, residual_df = np.linalg.norm(response) / np.sqrt(row_count), row_count - len(estimate) - 1
    if isinstance(model.noise_scale, float):
        noise_sd = model.noise_scale
    elif residual_df > 1:  # the mode of log sd, as in estimate_at_mode
        noise_sd = max(np.linalg.norm(response - orthonormal @ estimate) / np.sqrt(residual_df - 1), 1e-15 * null_sd)
    else:
        noise_sd = null_sd
    return PilotEstimate(estimate / unit, (noise_sd or 1.0) / unit * np.eye(len(estimate)))


def estimate_at_mode(
    model: Specification, names: list[str], table: Table, summary: Summary, unit: float
) -> dict[str, PilotEstimate]:
    """The predictors ``names`` have a scale of 1 on orthonormal terms. All other effects are integrated out.

    ``unit`` is a typical size of the mean's linear predictor.
    """
    problem = RegressionProblem(model, table, summary)
    engine = problem.engine
    if model.has_gaussian_noise:
        response, projection = engine.reduced_rows[1], problem.projection
        spread = np.sqrt((response @ response + projection.rss) / projection.row_count)
        sd = np.hypot(spread, model.noise_scale if isinstance(model.noise_scale, float) else 0.0)
        width = _FLAT_WIDTH * (sd or 1.0) / np.sqrt(model.design.learnt.typical_weight)
        problem.latent.prior = _set_widths(problem.latent.prior, {"": width})
        require_noise_beside_groups(problem, point := engine.proposal.reference)
        conditional = engine.condition_densely(point)
    else:
        units = {name: 1.0 if name else unit for name in names if name or model.can_separate}
        mode = _find_penalised_mode(engine, names, units)
        point, conditional = mode.proposal.reference, mode.conditional
    space, pilots = engine.prior.space, {}
    values = {
        name: entries for name, entries in space.split(point[None]).items() if space.get_index(name) in space.free
    }
    for predictor in (predictor for predictor in model.linear_predictors if predictor.name in names):
        indices = _find_effect_indices(engine.prior, predictor.name)
        mean, root = conditional.mean[0, indices], conditional.outer_root[0, indices]
        upper_root = np.linalg.qr(np.nan_to_num(root[:0:-1].T), mode="r").T[::-1, ::-1]
        intercept = None
        if predictor.intercept:
            level = require_not_none(predictor.intercept.mean_and_sd)[0] + mean[0]
            intercept = float(level), float(np.linalg.norm(root[0]))
        pilots[predictor.name] = PilotEstimate(
            mean[1:],
            upper_root,
            intercept,
            values if model.groupings or model.design.processes or model.correlation else {},
        )
    return pilots


def compute_link_width(effects: Array, unit: float = 1.0) -> float:
    """Return the widest prior sd that a discrete response needs on orthonormal terms, given their estimate."""
    return float(np.hypot(_MIN_LINK_WIDTH * unit, np.linalg.norm(effects)))


def _find_blocks(prior: LatentPrior, name: str) -> Array:
    """Of a predictor's intercept and its fixed terms."""
    terms = [term.predictor_name == name and isinstance(term, Intercept | FixedTerms) for term in prior.dense_terms]
    return np.flatnonzero(np.array(terms)[prior.term_of])


def _find_effect_indices(prior: LatentPrior, name: str) -> Array:
    return np.flatnonzero(np.isin(prior.layout.block_of, _find_blocks(prior, name)))


def _set_widths(prior: LatentPrior, widths: dict[str, float]) -> LatentPrior:
    """Of each predictor's intercept and fixed terms."""
    scales: dict[int, Scale] = {}
    for name, width in widths.items():
        intercept_index, terms_index = prior.local_indices[_find_blocks(prior, name)]
        scales |= dict.fromkeys(
            [intercept_index, terms_index if name else prior.space.get_index("coef_sd")], float(width)
        )
    return prior.with_space(prior.space.replace_priors(scales))


def _find_penalised_mode(engine: Engine, names: list[str], units: dict[str, float]) -> Mode:
    """``units`` has the predictors in which rows may be separated."""
    observations = engine.observations
    family, targets = observations.unrounded, observations.compute_initial_targets()
    flat_width = _FLAT_WIDTH * (np.sqrt(np.mean(targets**2)) + (family.link != "identity") or 1.0)
    widths = {name: _MIN_LINK_WIDTH if name else flat_width for name in names}
    prior = engine.prior = _set_widths(engine.latent.prior, widths)
    if not units:
        return engine.modes[0]
    # Separated rows have no estimate. The penalty log(1 + |effects|²) / 2 gives one, and barely moves any other.
    point, effects = find_starts(observations, prior)[0]
    for _ in range(30):
        effects = find_effect_mode(observations, prior, point, effects, tolerance=0.05).point
        updated = {name: compute_link_width(effects[_find_effect_indices(prior, name)], units[name]) for name in units}
        change, widths = max(abs(np.log(updated[name] / widths[name])) for name in units), updated
        prior = _set_widths(prior, widths)
        point = prior.space.complete(point[None, prior.space.free])[0]
        if change < 0.05:
            break
    return find_mode(observations, prior, point, effects)
