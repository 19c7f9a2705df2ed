"""The distributions whose log density in PyMC does not integrate to one.

These are all that PyMC 6.5 has. Its transforms can also cut a prior's support, which ``bridging.prior_mass`` measures.
"""

from typing import TYPE_CHECKING

from mmlppl.arrays import LOG_2PI
from mmlppl.backend.forms import Tensor
from mmlppl.backend.pymc_graphs import list_distribution_names

if TYPE_CHECKING:
    import pymc as pm

_IMPROPER = {
    "FlatRV",
    "HalfFlatRV",
    "ICARRV",  # it also leaves out a power of sigma, so no constant would normalise it
}


def is_improper(model: pm.Model, rv: Tensor) -> bool:
    """Whether the density lacks a factor that ``compute_missing_constant`` cannot supply."""
    names = list_distribution_names(model, rv)
    return bool(_IMPROPER.intersection(names)) or ("CARRV" in names and not _is_car(rv))


def compute_missing_constant(model: pm.Model, rv: Tensor) -> Tensor | None:
    """What to add to each of the variable's log densities, if anything.

    CAR is N(μ, [τ(D - αW)]⁻¹), where D holds the numbers of neighbours. PyMC leaves out (log|D| - d log 2π) / 2.
    """
    import pytensor.tensor as pt

    if not _is_car(rv):
        return None
    _, adjacency, *_ = rv.owner.op.dist_params(rv.owner)
    (n_neighbours,) = model.replace_rvs_by_values([adjacency.sum(axis=-2).astype("float64")])
    return (pt.log(n_neighbours) - LOG_2PI).sum() / 2


def _is_car(rv: Tensor) -> bool:
    """False for a CAR nested in another distribution, whose constant cannot be added."""
    return type(rv.owner.op).__name__ == "CARRV"
