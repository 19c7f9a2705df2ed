"""The total mass of a PyMC model's prior under its transforms and prior Potentials.

A transform such as ``ordered`` truncates a prior's support without renormalising it, and a Potential reweights it.
The evidence must be divided by the remaining mass.
"""

from collections.abc import Callable
from math import lgamma
from typing import TYPE_CHECKING

import numpy as np

from mmlppl.arrays import Array, log_sum_exp
from mmlppl.backend.forms import Tensor
from mmlppl.backend.pymc_graphs import (
    compile_python_function,
    compute_initial_point,
    drop_dims,
    lower_xtensors,
    transform_forward,
)
from mmlppl.bridging.custom_mass import integrate_custom_prior, is_custom_prior
from mmlppl.errors import ModelError, format_list

if TYPE_CHECKING:
    import pymc as pm

_BATCH_SIZE, _MAX_DRAW_COUNT, _TARGET_SE = 20_000, 3_000_000, 0.0007


def estimate_log_prior_mass(model: pm.Model, potentials: list[Tensor], rng: np.random.Generator) -> tuple[float, float]:
    """The log mass and its standard error."""
    custom_rvs = [rv for rv in model.free_RVs if is_custom_prior(model, rv)]
    truncated_rvs = [rv for rv in model.free_RVs if rv not in custom_rvs and _may_be_truncated(model, rv)]
    estimates = [integrate_custom_prior(model, rv, compute_initial_point(model), rng) for rv in custom_rvs]
    masses, errors = np.transpose([*estimates, _estimate_log_retained_mass(model, truncated_rvs, potentials, rng)])
    return float(masses.sum()), float(np.linalg.norm(errors))


def _estimate_log_retained_mass(
    model: pm.Model, truncated_rvs: list[Tensor], potentials: list[Tensor], rng: np.random.Generator
) -> tuple[float, float]:
    if not truncated_rvs and not potentials:
        return 0.0, 0.0
    try:
        orderings = [_count_log_orderings(model, rv, rng) for rv in truncated_rvs]
        if not potentials and None not in orderings:
            return -float(np.sum(np.array(orderings))), 0.0
        return _simulate_log_mass(model, truncated_rvs, potentials, rng)
    except NotImplementedError:
        names = format_list(variable.name for variable in truncated_rvs + potentials)
        raise ModelError(
            f"{names} changes the prior's total mass, and the prior "
            "cannot be drawn from to measure it. Use a distribution with that support instead, such as pm.Truncated."
        ) from None


def _may_be_truncated(model: pm.Model, rv: Tensor) -> bool:
    from pymc.distributions.transforms import _default_transform

    transform = model.rvs_to_transforms[rv]
    if hasattr(rv.type, "dims"):
        return transform is not None and not _is_default_dims_transform(rv, transform.name)
    default = _default_transform(rv.owner.op, rv)
    if "LKJCholeskyCov" in type(rv.owner.op).__name__:  # its sd_dist may reach below zero
        draw = compile_python_function([], rv.owner.inputs[-1], random_seed=0)
        return any((draw() <= 0).any() for _ in range(2000))
    has_custom_bounds = _get_bounds_code(transform) is not _get_bounds_code(default)
    return transform is not None and (type(transform) is not type(default) or has_custom_bounds)


def _get_bounds_code(transform: object) -> object:
    """An interval transform gets its bounds from a function, whose code distinguishes default from custom."""
    return getattr(getattr(transform, "args_fn", None), "__code__", None)


def _is_default_dims_transform(rv: Tensor, transform_name: str) -> bool:
    """``pymc.dims`` has separate transforms with the standard names. The name "interval" omits the bounds."""
    from pymc.distributions.transforms import _default_transform

    (tensor_rv,) = lower_xtensors([rv])
    while type(tensor_rv.owner.op).__name__ in ("DimShuffle", "SpecifyShape"):
        tensor_rv = tensor_rv.owner.inputs[0]
    default = _default_transform(tensor_rv.owner.op, tensor_rv)
    return transform_name != "interval" and transform_name == getattr(default, "name", None)


def _count_log_orderings(model: pm.Model, rv: Tensor, rng: np.random.Generator) -> float | None:
    """log K! for each ordered vector of exchangeable entries, or None if the mass must be simulated."""
    from pymc.distributions.transforms import Ordered, _default_transform

    transform, op = model.rvs_to_transforms[rv], rv.owner.op
    *first, last = getattr(transform, "transform_list", [transform])
    default = _default_transform(op, rv)
    is_plain_ordering = (
        isinstance(last, Ordered) and not last.positive and [type(t) for t in first] in ([], [type(default)])
    )
    if (
        not is_plain_ordering
        or getattr(op, "ndim_supp", None) != 0
        or not hasattr(op, "dist_params")
        or (default and not first)
    ):
        return None
    value, *parameters = compile_python_function([], [rv, *op.dist_params(rv.owner)], random_seed=rng.integers(2**31))()
    if any(np.ndim(parameter) and np.ptp(parameter, axis=-1).any() for parameter in parameters):
        return None
    return value[..., 0].size * lgamma(value.shape[-1] + 1)


def _simulate_log_mass(
    model: pm.Model, truncated_rvs: list[Tensor], potentials: list[Tensor], rng: np.random.Generator
) -> tuple[float, float]:
    sample_batch = _compile_weight_sampler(model, truncated_rvs, potentials, rng)
    log_weights: Array = np.empty(0)
    se = np.inf
    while len(log_weights) < _MAX_DRAW_COUNT and se > _TARGET_SE:
        log_weights = np.concatenate(
            [log_weights, *(sample_batch() for _ in range(1 + len(log_weights) // _BATCH_SIZE))]
        )
        log_weights[np.isnan(log_weights)] = -np.inf
        log_mass = float(log_sum_exp(log_weights) - np.log(len(log_weights)))
        se = (
            float(np.exp(log_weights - log_mass).std() / np.sqrt(len(log_weights))) if np.isfinite(log_mass) else np.inf
        )
    if not se < 0.1:
        names = format_list(variable.name for variable in truncated_rvs + potentials)
        raise ModelError(
            f"{names} leaves too little of the prior to measure. "
            "Use a distribution that already has that support or shape."
        )
    return log_mass, se


def _compile_weight_sampler(
    model: pm.Model, truncated_rvs: list[Tensor], potentials: list[Tensor], rng: np.random.Generator
) -> Callable[[], Array]:
    """Compile a sampler of a batch of prior log weights: the Potentials, or -inf outside a transform's range."""
    import pymc as pm
    import pytensor
    import pytensor.tensor as pt
    from pymc.pytensorf import collect_default_updates
    from pytensor.graph import clone_replace

    log_weight = sum((drop_dims(potential).sum() for potential in potentials), start=pt.zeros(()))
    for rv in truncated_rvs:
        round_trip = model.rvs_to_transforms[rv].backward(transform_forward(model, rv), *rv.owner.inputs)
        tolerance = max(1e-6, 100 * np.finfo(rv.dtype).eps) * (1 + pt.abs(drop_dims(rv)))
        log_weight = pt.switch(pt.all(pt.abs(drop_dims(round_trip - rv)) <= tolerance), log_weight, -np.inf)
    log_weight = _substitute_observations(model, log_weight)
    updates = collect_default_updates([log_weight])

    def step(*streams: Tensor) -> Tensor:
        return clone_replace([log_weight, *updates.values()], dict(zip(updates, streams, strict=True)))

    batch, *final_streams = pytensor.scan(
        step, outputs_info=[None, *updates], n_steps=_BATCH_SIZE, return_updates=False
    )
    stream_updates = dict(zip(updates, final_streams, strict=True))
    return pm.compile([], batch, updates=stream_updates, mode="NUMBA", random_seed=int(rng.integers(2**31)))


def _substitute_observations(model: pm.Model, graph: Tensor) -> Tensor:
    """Return a copy of ``graph`` with new random streams, and observed variables replaced by their data."""
    import pytensor
    from pytensor.graph import clone_replace
    from pytensor.graph.traversal import graph_inputs
    from pytensor.tensor.random.type import RandomType

    graph = clone_replace(graph, {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}, rebuild_strict=False)
    streams = [variable for variable in graph_inputs([graph]) if isinstance(variable.type, RandomType)]
    new_streams = {stream: stream.type.filter_variable(pytensor.shared(np.random.default_rng(0))) for stream in streams}
    return lower_xtensors([clone_replace(graph, new_streams)])[0]
