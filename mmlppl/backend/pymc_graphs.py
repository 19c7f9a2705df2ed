"""Utilities for the graphs of a user's PyMC model, whether it is written with tensors or with ``pymc.dims``."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mmlppl.arrays import Array
from mmlppl.backend.forms import Tensor

if TYPE_CHECKING:
    import pymc as pm
    from pytensor.graph import Op

Point = dict[str, Array]
"""The free variables on their unconstrained scales, by the names of PyMC's value variables."""


def compile_python_function(inputs: list[Tensor], outputs: Tensor | list[Tensor], **options: Any) -> Callable[..., Any]:
    """A graph run in Python, which for a few calls is quicker than compiling it."""
    import pymc as pm
    from pytensor import config
    from pytensor.compile.mode import Mode

    without_c = config.change_flags(cxx="")  # or an inner graph would start the C compiler
    mode = Mode("py", "fast_compile")
    return without_c(without_c(pm.compile)(inputs, outputs, mode=mode, on_unused_input="ignore", **options).__call__)


def compile_point_function(model: pm.Model, output: Tensor, *inputs: Tensor) -> Callable[..., Array]:
    """A slow function of a ``Point``, and then of the other inputs."""
    variables = model.value_vars
    function = compile_python_function([*variables, *inputs], drop_dims(output), allow_input_downcast=True)

    def evaluate_at(point: Point, *others: Array) -> Array:
        with np.errstate(all="ignore"):
            return function(*(point[variable.name] for variable in variables), *others)

    return evaluate_at


def compute_initial_point(model: pm.Model) -> Point:
    from pymc.initial_point import make_initial_point_expression

    starts = make_initial_point_expression(
        free_rvs=model.free_RVs,
        rvs_to_transforms=model.rvs_to_transforms,
        initval_strategies=model.rvs_to_initial_values,
        return_transformed=True,
    )
    with np.errstate(all="ignore"):
        values = compile_python_function([], lower_xtensors(starts), random_seed=0)()
    # An ordered vector starts with ties, and a CustomDist at zero, which a transform may map to minus infinity.
    return {
        model.rvs_to_values[rv].name: np.where(np.isfinite(value), value, 0.0)
        for rv, value in zip(model.free_RVs, values, strict=True)
    }


def drop_dims(variable: Tensor) -> Tensor:
    """Without the names of its dimensions."""
    import pytensor.tensor as pt

    return pt.as_tensor(variable, allow_xtensor_conversion=True)


def cast_like(variable: Tensor, tensor: Tensor) -> Tensor:
    """A plain tensor with the dtype of ``variable``, and its named dimensions if it has any."""
    tensor = tensor.astype(variable.dtype)
    if not hasattr(variable.type, "dims"):
        return tensor
    from pytensor.xtensor import as_xtensor

    return as_xtensor(tensor, dims=variable.type.dims)


def lower_xtensors(variables: Sequence[Tensor]) -> list[Tensor]:
    """The same graphs in plain tensors throughout, which can be differentiated and vectorised."""
    from pytensor.graph import rewrite_graph
    from pytensor.graph.traversal import ancestors

    outputs = [drop_dims(variable) for variable in variables]
    if not any(hasattr(variable.type, "dims") for variable in ancestors(outputs)):
        return outputs
    return rewrite_graph(outputs, include=["lower_xtensor"], clone=True)


def freeze_data(variables: Sequence[Tensor]) -> list[Tensor]:
    """With the current values of ``pm.Data`` as constants."""
    import pytensor.tensor as pt
    from pytensor.graph import clone_replace
    from pytensor.graph.traversal import graph_inputs

    shared = [
        variable
        for variable in graph_inputs(variables)
        if hasattr(variable, "get_value") and hasattr(variable.type, "ndim")
    ]
    dense = [variable for variable in shared if isinstance(variable.get_value(borrow=True), np.ndarray)]
    constants = {variable: cast_like(variable, pt.constant(variable.get_value())) for variable in dense}
    return clone_replace(list(variables), constants, rebuild_strict=False)


def transform_forward(model: pm.Model, rv: Tensor) -> Tensor:
    """A variable on its unconstrained scale."""
    transform = model.rvs_to_transforms[rv]
    return rv if transform is None else transform.forward(rv, *rv.owner.inputs)


def replace_parents_by_values(model: pm.Model, distribution: Tensor) -> Tensor:
    """The distribution with value variables in place of its parents, which ``pm.logp`` would copy and draw from."""
    from pymc.logprob.utils import replace_rvs_by_values

    values = {rv: value for rv, value in model.rvs_to_values.items() if rv is not distribution}
    return replace_rvs_by_values([distribution], rvs_to_values=values, rvs_to_transforms=model.rvs_to_transforms)[0]


def list_distribution_names(model: pm.Model, rv: Tensor) -> list[str]:
    """The class of each operation that makes up one variable, such as a random walk's initial distribution."""
    others = [other for other in model.basic_RVs if other is not rv]
    return [type(op).__name__ for op in iterate_operations([rv], others)]


def iterate_operations(outputs: Sequence[Tensor], stop_at: Sequence[Tensor] = ()) -> Iterator[Op]:
    """Those inside composite distributions too."""
    from pytensor.graph.traversal import ancestors

    for variable in ancestors(outputs, stop_at):
        if variable.owner and variable not in stop_at:
            op = getattr(variable.owner.op, "core_op", variable.owner.op)
            yield op
            yield from iterate_operations(getattr(op, "inner_outputs", ()))


def is_handwritten(op: Op) -> bool:
    """Whether it is a ``CustomDist`` whose ``logp`` the user wrote, so that PyMC knows nothing of it."""
    bases = {base.__name__ for base in type(op).__mro__[1:]}
    symbolic = bool(bases & {"CustomSymbolicDistRV", "DimSymbolicRandomVariable"})
    return "CustomDistRV" in bases or (symbolic and not op.inline_logprob)
