"""Accept a user's draws only if they come from the model and its current data."""

from typing import TYPE_CHECKING

import numpy as np

from mmlppl.arrays import Array, iter_row_blocks
from mmlppl.backend.density import Chains, Density
from mmlppl.backend.pymc_density import PyMCDensity
from mmlppl.backend.sampling import compute_effective_sizes, split_by_chain
from mmlppl.errors import ModelError

if TYPE_CHECKING:
    from xarray import DataTree


def read_verified_chains(source: PyMCDensity, idata: DataTree) -> Chains | None:
    """The draws as points. None if rounding has put some on a bound, so that the model must be resampled."""
    if "posterior" not in getattr(idata, "children", ()):
        raise ModelError("idata must be a DataTree with a posterior group, as pm.sample returns.")
    _require_same_data(source, idata)
    stored = idata["sample_stats"].data_vars if "sample_stats" in idata.children else {}
    statistics = {str(name): variable.values for name, variable in stored.items()}
    points = source.unconstrain_draws(idata.children["posterior"])
    chains = Chains(points, {name: statistics[name] for name in statistics.keys() & {"diverging"}})

    dtypes = [dtype for rv in source.model.free_RVs for dtype in (rv.dtype, idata["posterior"][rv.name].dtype)]
    precision = max(np.finfo(dtype).eps for dtype in dtypes if np.issubdtype(dtype, np.floating))
    if precision > np.finfo(float).eps and np.isinf(points).any():
        return None
    if not _matches_density(
        source.create_density(), chains, statistics.get("logp", statistics.get("lp")), float(precision)
    ):
        raise ModelError(
            "The draws do not follow this model's density: they belong to another model or other data, or "
            "to an approximation. Sample this model with NUTS, or leave idata out."
        )
    return chains


def _require_same_data(source: PyMCDensity, idata: DataTree) -> None:
    if "observed_data" not in idata.children:
        return
    for name, current in source.data.items():
        if name in idata["observed_data"]:
            stored = np.asarray(idata["observed_data"][name])
            if stored.size != current.size or not np.allclose(stored.ravel(), current.ravel(), 1e-6, 0):
                raise ModelError(f"The draws were made with other data for {name!r}. Sample the model again.")


def _matches_density(density: Density, chains: Chains, recorded: Array | None, precision: float) -> bool:
    """By the log densities that the sampler recorded, up to a constant, or without them by Stein's identity."""
    points = chains.flat
    log_densities, gradients = np.zeros(len(points)), np.zeros_like(points)
    for block in iter_row_blocks(*points.shape):
        log_densities[block], gradients[block] = density.evaluate_with_gradient(points[block])
    if not np.isfinite(log_densities).all():
        return False
    if recorded is None or recorded.shape != chains.points.shape[:2]:
        return _satisfies_stein(chains, gradients)

    differences = density.evaluate_terms(points)[:, 0] - recorded.ravel()
    # Draws or densities in float32 are rounded, and the gradient says how far that moves the density.
    rounding = 4 * precision * (np.abs(log_densities) + (np.abs(gradients) * (1 + np.abs(points))).sum(axis=1))
    return bool(np.mean(np.abs(differences - np.median(differences)) < 1e-3 + rounding + np.median(rounding)) >= 0.99)


def _satisfies_stein(chains: Chains, gradients: Array) -> bool:
    """Under the posterior the gradient has mean 0, and its product with the centred point has mean -1."""
    centred = chains.flat - chains.flat.mean(axis=0)
    series = split_by_chain(np.hstack([gradients, centred * gradients + 1]), len(chains.points))
    deviations = np.abs(series.mean(axis=(1, 2))) * np.sqrt(compute_effective_sizes(series))
    return bool((deviations <= 6 * series.std(axis=(1, 2))).all())
