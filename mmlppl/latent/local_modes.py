"""Further modes of the local scales, which cavities miss because they treat one block at a time.

Nearly collinear terms can be large together, with opposite signs, although neither can be large alone.
"""

import numpy as np

from mmlppl.arrays import Array, log_sum_exp
from mmlppl.latent.cavities import LocalProposal
from mmlppl.latent.integrand import Integrand
from mmlppl.solvers.dense import DenseConditional

_MAX_DIRECTION_COUNT, _MIN_Z_SCORE = 3, 2.0
_MAX_LOG_JOINT_GAP, _MIN_LOG_WEIGHT_EXCESS = 10.0, 2.0
"""A candidate is a missed mode if its density is not negligible, and its importance weight would be large."""


class LocalMixture:
    """The proposal at the reference has half of the nodes, and those at any other modes share the rest."""

    def __init__(self, integrand: Integrand[DenseConditional], main: LocalProposal, reference: Array) -> None:
        self.components = [main]
        if len(main.blocks) < 2:
            return
        with np.errstate(all="ignore"):
            conditional = integrand.condition(reference[None])
            points = np.vstack([reference, *_list_candidates(main, reference, conditional)])
            log_joint = integrand.compute_log_joint(points)
            log_weights = log_joint - main.compute_log_density(points, integrand.compute_noise_sd(points) ** 2)
            is_mode = log_joint > log_joint[0] - _MAX_LOG_JOINT_GAP
            is_mode &= log_weights > log_weights[0] + _MIN_LOG_WEIGHT_EXCESS
        for point in points[is_mode]:
            self.components.append(LocalProposal(integrand.prior, point, integrand.condition(point[None])))

    def fill_points(self, points: Array, noise_variance: Array, uniforms: Array, selector_axis: int) -> Array:
        """As ``LocalProposal.fill_points``. One axis of ``uniforms`` also selects the component."""
        if len(self.components) == 1:
            return self.components[0].fill_points(points, noise_variance, uniforms)
        edges, selectors = np.append(0, np.linspace(0.5, 1, len(self.components))), uniforms[:, selector_axis]
        for component, low, high in zip(self.components, edges[:-1], edges[1:], strict=True):
            is_selected = (low <= selectors) & (selectors < high)
            selected_points, selected_uniforms = points[is_selected], uniforms[is_selected]
            selected_uniforms[:, selector_axis] = (selectors[is_selected] - low) / (high - low)
            component.fill_points(selected_points, noise_variance[is_selected], selected_uniforms)
            points[is_selected] = selected_points
        log_densities = [component.compute_log_density(points, noise_variance) for component in self.components]
        return log_sum_exp(np.column_stack(log_densities) + np.log(np.diff(edges)))


def _list_candidates(local: LocalProposal, reference: Array, conditional: DenseConditional) -> list[Array]:
    """Along each weakly informed direction, set the effects to zero or to their least squares estimate."""
    block_of, sds = conditional.prior.layout.block_of, np.exp(conditional.prior.log_sds[0])
    mean, root = conditional.mean[0, : len(sds)], conditional.outer_root[0, : len(sds)]
    if not np.isfinite(root).all():
        return []
    variances, axes = np.linalg.eigh((root / sds[:, None]) @ (root / sds[:, None]).T)
    coordinates, data_fractions = mean / sds @ axes, np.maximum(1 - variances, 1e-12)
    is_significant = coordinates**2 > _MIN_Z_SCORE**2 * variances * data_fractions
    log_units, exponents = (values[0, local.blocks] for values in local.prior.compute_log_units(reference[None]))
    centres = np.array([local.prior.space.priors[index].kernel.centre for index in local.indices])

    def compute_block_sizes(effects: Array) -> Array:
        return np.sqrt(np.bincount(block_of, effects**2)[local.blocks] / np.bincount(block_of)[local.blocks])

    candidates = []
    for index in np.flatnonzero(is_significant)[-_MAX_DIRECTION_COUNT:]:
        component = sds * axes[:, index] * coordinates[index]
        for step in (-component, component * (1 / data_fractions[index] - 1)):
            log_scales = (np.log(compute_block_sizes(mean + step)) - log_units) / exponents
            is_moved = compute_block_sizes(step) > compute_block_sizes(sds) / 2
            candidates.append(candidate := reference.copy())
            candidate[local.indices[is_moved]] = np.logaddexp(2 * centres, 2 * log_scales)[is_moved] / 2
    return candidates
