"""Inputs of a mixture's compiled density: the row statistics and the prior constants."""

from math import ceil

import numpy as np
from scipy.special import gammaln

from mmlppl.arrays import LOG_2PI, Array
from mmlppl.backend.forms import Loops
from mmlppl.backend.scales import build_kernel_table
from mmlppl.families.joint import get_mean_and_cholesky
from mmlppl.families.mixture.layout import Layout
from mmlppl.families.mixture.loops import STATISTICS_PER_PASS, Constants, compute_log_density
from mmlppl.families.mixture.structure import LKJ_ETA

LOOPS = Loops(compute_log_density, Constants)
_MAX_BLOCK_LENGTH = 192  # MAX_COMPONENTS to this power must not overflow
_VECTOR_LENGTH = 32  # rows per iteration of a vectorised loop


def build_statistics(layout: Layout, values: Array) -> Array:
    """A column for each row: 1, its standardised values, and their products as they appear in -xᵀΛx / 2.

    The columns are split into zero-padded blocks, which are stacked vertically.
    """
    standardised = ((values - layout.centre) / layout.units).T
    first, second = _get_product_indices(layout)
    products = standardised[first] * standardised[second] * np.where(first == second, -0.5, -1.0)[:, None]
    columns = np.vstack([np.ones(len(values)), standardised, products])

    n_blocks = ceil(len(values) / _MAX_BLOCK_LENGTH)
    block_length = _VECTOR_LENGTH * ceil(len(values) / n_blocks / _VECTOR_LENGTH)
    padded = np.pad(
        columns, [(0, _count_statistics(layout) - len(columns)), (0, n_blocks * block_length - len(values))]
    )
    return np.vstack(np.hsplit(padded, n_blocks))


def build_constants(layout: Layout, n_rows: int, discount: float = 0.0) -> Constants:
    """``discount`` is the fraction of one row's log likelihood to subtract."""
    model, k, width = layout.model, layout.k, layout.width
    prior_mean, prior_cholesky = get_mean_and_cholesky(model.means, width)
    concentration = float(np.max(model.weights.concentration))
    scales = [model.column_scales[column % len(model.column_scales)] for column in range(width)]
    prior_whitener = np.linalg.inv(prior_cholesky) * layout.units

    log_units = np.log(layout.units)
    dirichlet_offset = gammaln(k * concentration) - k * gammaln(concentration)
    means_offset = -k * (np.log(np.diag(prior_cholesky)).sum() + width * LOG_2PI / 2)
    rows_offset = -(n_rows - discount) * (log_units.sum() + width * LOG_2PI / 2)
    return Constants(
        n_sets=layout.n_sets,
        n_scales=layout.n_scales,
        is_correlated=model.structure.correlated,
        n_statistics=_count_statistics(layout),
        contrasts=layout.contrasts.T,
        concentration=concentration,
        prior_mean=(prior_mean - layout.centre) / layout.units,
        prior_precision=prior_whitener.T @ prior_whitener,
        log_units=log_units,
        log_sd_origin=np.log(np.full(width, scales if model.known_scales else layout.scale_units)),
        sd_kernels=build_kernel_table(scales[: layout.n_scales]),
        variance_floor=(layout.floor / layout.units) ** 2,
        density_offset=dirichlet_offset + means_offset + rows_offset,
        jacobian_offset=np.log(k) / 2 + k * log_units.sum() + layout.n_sets * _compute_lkj_offset(layout),
        discount=discount,
    )


def _count_statistics(layout: Layout) -> int:
    """Return the number of statistics, rounded up to a multiple of ``STATISTICS_PER_PASS``."""
    count = 1 + layout.width + len(_get_product_indices(layout)[0])
    return STATISTICS_PER_PASS * ceil(count / STATISTICS_PER_PASS)


def _get_product_indices(layout: Layout) -> tuple[Array, Array]:
    columns = np.arange(layout.width)
    return np.tril_indices(layout.width) if layout.model.structure.correlated else (columns, columns)


def _compute_lkj_offset(layout: Layout) -> float:
    """Each row of a correlation's Cholesky factor, divided by its diagonal entry, is multivariate t."""
    if not layout.model.structure.correlated:
        return 0.0
    power, sizes = (layout.width + 2 * LKJ_ETA - 1) / 2, np.arange(layout.width)
    return (gammaln(power) - gammaln(power - sizes / 2) - sizes / 2 * np.log(np.pi)).sum()
