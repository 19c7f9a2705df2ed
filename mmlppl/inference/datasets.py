"""Conversion of a posterior to ArviZ groups."""

from typing import TYPE_CHECKING

import numpy as np

from mmlppl.inference.posterior import Posterior

if TYPE_CHECKING:
    import xarray as xr

_MAX_LOG_LIKELIHOOD_COUNT = 10_000_000


def build_datasets(posterior: Posterior, log_likelihood: bool) -> dict[str, xr.Dataset]:
    """Return the groups as copies, so that editing them does not mutate the fit."""
    import xarray as xr

    problem, draws, chain_count = posterior.problem, posterior.draws, posterior.settings.chains
    draw_count, values = len(draws[problem.variables[0].name]) // chain_count, problem.observed.values
    dims, coords = ("chain", "draw"), {"chain": np.arange(chain_count), "draw": np.arange(draw_count)}
    variables = {}
    for variable in problem.variables:
        by_chain = draws[variable.name].reshape(chain_count, draw_count, *variable.shape).copy()
        variables[variable.name] = xr.DataArray(by_chain, coords | variable.coords, (*dims, *variable.coords))

    groups = {"posterior": xr.Dataset(variables)}
    if not problem.observed.omitted.row_count:
        groups["observed_data"] = xr.Dataset({"y": (("row", "column")[: values.ndim], values.copy())})
    if statistics := posterior.statistics:
        groups["sample_stats"] = xr.Dataset(
            {name: (dims, values_by_chain.copy()) for name, values_by_chain in statistics.items()}, coords
        )
    if log_likelihood and len(problem.table) and chain_count * draw_count * len(values) <= _MAX_LOG_LIKELIHOOD_COUNT:
        pointwise = problem.compute_log_likelihood(draws, slice(None)).T.reshape(chain_count, draw_count, -1)
        groups["log_likelihood"] = xr.Dataset({"y": ((*dims, "row"), pointwise)}, coords)
    return groups
