"""The mass of a prior whose ``logp`` the user wrote, by quadrature over the range that its transform allows.

Such a prior can rarely be sampled, and it may rely on the transform for its support, or be unnormalised.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from mmlppl.arrays import Array, log_sum_exp
from mmlppl.backend.forms import Tensor
from mmlppl.backend.pymc_graphs import Point, cast_like, compile_point_function, is_handwritten, lower_xtensors
from mmlppl.errors import ModelError

if TYPE_CHECKING:
    import pymc as pm

_ELEMENTWISE_TRANSFORMS = {"LogTransform", "LogExpM1", "LogOddsTransform", "Interval", "IntervalTransform", "NoneType"}
_N_NODES, _MAX_REFINEMENTS = 4001, 5
_LOG_DENSITY_RANGE = 30  # nats below the maximum
_TOLERANCE = 0.002


def is_custom_prior(model: pm.Model, rv: Tensor) -> bool:
    op = getattr(rv.owner.op, "core_op", rv.owner.op)
    return is_handwritten(op) and type(model.rvs_to_transforms[rv]).__name__ in _ELEMENTWISE_TRANSFORMS


def integrate_custom_prior(model: pm.Model, rv: Tensor, start: Point, rng: np.random.Generator) -> tuple[float, float]:
    """Return the log mass and its error. A ``logp`` that is not elementwise is assumed to be normalised."""
    log_density = _compile_elementwise_log_density(model, rv, start)
    if log_density is None:
        return 0.0, 0.0
    bound = 1e15 if model.rvs_to_transforms[rv] is None else 700.0  # beyond which exp overflows
    perturbed_point = {name: value + rng.uniform(-0.5, 0.5, value.shape) for name, value in start.items()}
    log_mass, error = _compute_log_integrals(lambda nodes: log_density(start, nodes), bound)
    perturbed_log_mass, perturbed_error = _compute_log_integrals(
        lambda nodes: log_density(perturbed_point, nodes), bound
    )

    if (
        not np.isfinite(log_mass + perturbed_log_mass).all()
        or max(error.max(), perturbed_error.max()) > 10 * _TOLERANCE
    ):
        raise ModelError(
            f"The logp of {rv.name} has no integral that can be measured, so the prior may be improper. "
            "Make it proper, or use one of PyMC's own distributions."
        )
    tolerance = _TOLERANCE + 3 * (error + perturbed_error)
    if (np.abs(log_mass - perturbed_log_mass) > tolerance).any():
        raise ModelError(f"The integral of the logp of {rv.name} changes with its parameters. Normalise it.")
    unnormalised = np.abs(log_mass) > tolerance
    return float(log_mass[unnormalised].sum()), float(error[unnormalised].sum())


def _compile_elementwise_log_density(
    model: pm.Model, rv: Tensor, start: Point
) -> Callable[[Point, Array], Array] | None:
    """Compile the log density with Jacobian, of shape (entry, node), with all entries set to each node."""
    import pytensor.tensor as pt
    from pymc.logprob.utils import local_check_parameter_to_ninf_switch
    from pytensor.graph import clone_replace, rewrite_graph
    from pytensor.graph.replace import vectorize_graph
    from pytensor.graph.rewriting.basic import in2out

    value, node, nodes = model.rvs_to_values[rv], pt.dscalar(), pt.dvector()
    shape = start[value.name].shape
    (term,) = model.logp([rv], sum=False)
    if getattr(rv.owner.op, "ndim_supp", 0) or compile_point_function(model, term)(start).shape != shape:
        return None
    (term,) = lower_xtensors(
        [clone_replace(term, {value: cast_like(value, pt.full(shape, node))}, rebuild_strict=False)]
    )
    term = rewrite_graph(term, include=[], custom_rewrite=in2out(local_check_parameter_to_ninf_switch))
    return compile_point_function(model, vectorize_graph(term.ravel(), {node: nodes}).T, nodes)


def _compute_log_integrals(log_density: Callable[[Array], Array], bound: float) -> tuple[Array, Array]:
    """Integrate by the trapezoid rule in arcsinh x, iteratively narrowing the grid to the effective support."""
    grid = np.linspace(-np.arcsinh(bound), np.arcsinh(bound), _N_NODES)
    for _ in range(_MAX_REFINEMENTS):
        log_terms = log_density(np.sinh(grid)) + np.log(np.cosh(grid) * (grid[1] - grid[0]))
        log_terms[~np.isfinite(log_terms)] = -np.inf
        support_indices = np.flatnonzero(
            (log_terms > log_terms.max(axis=1, keepdims=True) - _LOG_DENSITY_RANGE).any(axis=0)
        )
        if not len(support_indices):
            return np.full(len(log_terms), np.nan), np.zeros(len(log_terms))
        if np.ptp(support_indices) > _N_NODES // 2:
            break
        grid = np.linspace(
            grid[max(support_indices[0] - 1, 0)], grid[min(support_indices[-1] + 1, _N_NODES - 1)], _N_NODES
        )

    with np.errstate(all="ignore"):
        total = log_sum_exp(log_terms)
        discretisation_error = np.abs(log_sum_exp(log_terms[:, ::2]) - log_sum_exp(log_terms[:, 1::2]))
        # The mass outside the grid, if the boundary density extended for another 5% of the range.
        truncation_error = np.exp(log_terms[:, [0, -1]].max(axis=1) - total) * _N_NODES / 20
    return total, discretisation_error + truncation_error
