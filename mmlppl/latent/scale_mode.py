"""The marginal mode of the scales where the coefficients cannot be integrated out exactly."""

import numpy as np

from mmlppl.arrays import Array, Draws, iter_row_blocks, log_sum_exp
from mmlppl.latent.prior import LatentPrior
from mmlppl.priors import ScalePrior


def estimate_scale_mode(
    prior: LatentPrior, draws: Draws, rss: Array | float = 0.0, row_count: int = 0
) -> tuple[float, float]:
    """Return the noise sd and ``coef_sd``, from the average over draws of their density given the coefficients.

    ``rss`` is each draw's residual sum of squares. A mode at the lowest scales that the draws reach is 0.
    """
    scale_priors = [prior.space.get_prior(name) for name in ("noise_sd", "coef_sd")]
    effects, power = draws["_effects"][:, 1:], prior.fixed_terms.declared.power
    norms = (np.abs(effects) ** power).sum(axis=1) / power
    rss, log_scales = np.broadcast_to(rss, norms.shape), np.log([draws["noise_sd"], draws["coef_sd"]])

    def build_axis(values: Array, low: float, high: float, margin: float, count: int) -> Array:
        bounds = np.quantile(values, [low, high]) + np.array([-margin, margin]) * values.std()
        return np.linspace(bounds[0], bounds[1], count if np.ptp(values) else 1)

    def compute_log_joint(nodes: Array, block: slice, as_declared: bool) -> Array:
        log_width = nodes[1] + prior.is_in_noise_sds[-1] * nodes[0]
        total = -effects.shape[1] * log_width - row_count * nodes[0]
        for values, scale in zip(nodes, scale_priors, strict=True):
            if isinstance(scale, ScalePrior):
                total = total + (scale.compute_log_declared_density if as_declared else scale.log_density)(values)
        return (
            total - np.outer(norms[block], np.exp(-power * log_width)) - np.outer(rss[block], np.exp(-2 * nodes[0]) / 2)
        )

    wide = np.reshape(
        np.meshgrid(build_axis(log_scales[0], 0, 1, 3, 30), build_axis(log_scales[1], 0, 1, 3, 120)), (2, -1)
    )
    axes = build_axis(log_scales[0], 0.1, 0.7, 0, 40), build_axis(log_scales[1], 0.04, 0.7, 0, 120)
    central = np.reshape(np.meshgrid(*axes), (2, -1))
    averages = [
        log_sum_exp(
            compute_log_joint(central, block, True) - log_sum_exp(compute_log_joint(wide, block, False))[:, None], 0
        )
        for block in iter_row_blocks(len(norms), central.shape[1])
    ]
    log_noise_sd, log_scale = central[:, log_sum_exp(np.array(averages), axis=0).argmax()]
    is_at_zero = (
        log_scale < np.quantile(log_scales[1], 0.1) and scale_priors[1].powers[0] == 1 and log_scales[1].std() > 0.7
    )
    return float(np.exp(log_noise_sd)), 0.0 if is_at_zero else float(np.exp(log_scale))
