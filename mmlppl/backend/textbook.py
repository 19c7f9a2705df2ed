"""Compile a family's textbook PyMC model, once for all models whose graphs have the same structure."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mmlppl.arrays import Array, Draws
from mmlppl.backend.forms import FastForm, Graph, Tensor, Terms
from mmlppl.backend.preconditioning import AffineMap
from mmlppl.backend.pymc_graphs import compute_initial_point, freeze_data, iterate_operations

if TYPE_CHECKING:
    import pymc as pm

_MAX_LOCATION_COUNT = 64

type _Shapes = dict[Tensor, tuple[int, ...]]


@contextmanager
def isolate_pymc() -> Iterator[None]:
    """Hide the caller's ``floatX`` and any PyMC model that is open around the call."""
    import pymc as pm
    from pytensor import config

    with config.change_flags(floatX="float64", cast_policy="custom"), pm.Model(model=None):
        yield


class TextbookDensity:
    """The log density of ``model``. It records the variables in ``names``, and all constrained and derived ones.

    Data and hyperparameters are run-time inputs, so a refit or a simulated table reuses the machine code.
    """

    def __init__(self, model: pm.Model, names: Sequence[str]) -> None:
        import pymc as pm

        if not model.free_RVs:
            with model:
                pm.Normal("unused")  # NUTS needs a coordinate, and this one integrates to 1
        initial_values = dict(zip(model.free_RVs, compute_initial_point(model).values(), strict=True))
        locations = _select_locations(model, initial_values)
        initial_values = {rv: initial_values[rv] for rv in locations} | initial_values
        self.initial_point = np.concatenate([np.ravel(value) for value in initial_values.values()], dtype=float)
        self.location_count = sum(initial_values[rv].size for rv in locations)
        """The number of leading coordinates that belong to unconstrained variables, which a dense map may mix."""

        constrained = [rv for rv in model.free_RVs if model.rvs_to_transforms[rv]]
        derived_names = [variable.name for variable in constrained + model.deterministics]
        self._names = [name for name in dict.fromkeys([*names, *derived_names]) if name in model.named_vars]
        outputs = [model.logp(), *model.replace_rvs_by_values([model[name] for name in self._names])]

        constants, columns = _find_runtime_inputs(model, outputs)
        self._constants = np.concatenate([np.empty(0), *map(np.ravel, constants.values())])
        blocks = [values.reshape(len(values), -1).T for values in columns.values()]
        self._columns = np.vstack(blocks) if blocks else np.empty((0, 0))
        template = _Template(
            outputs,
            self.location_count,
            {model.rvs_to_values[rv]: values.shape for rv, values in initial_values.items()},
            {variable: values.shape for variable, values in constants.items()},
            {variable: values.shape[1:] for variable, values in columns.items()},
        )
        self._graph = Graph(template.build_terms, template.compute_cache_key())

    def create_form(self, coordinates: AffineMap) -> FastForm:
        """Return the density of the points that ``coordinates`` maps to PyMC's unconstrained space."""
        origin = np.zeros_like(coordinates.center)
        matrices = [self._columns, coordinates.center[None], coordinates.root]
        cost = 2000 + 2 * (self._columns.size + coordinates.root.size) + 30 * self._columns.shape[1]
        return FastForm(
            self._graph, self._constants, len(origin), lambda rng: origin, self._split_values, matrices, cost
        )

    def _split_values(self, values: Array) -> Draws:
        """Return each recorded variable's flattened draws, from the output of ``Density.values``."""
        sizes, entries = np.hsplit(values, [len(self._names)])
        return dict(zip(self._names, np.hsplit(entries, np.cumsum(sizes[0, :-1], dtype=int)), strict=True))


def _select_locations(model: pm.Model, initial_values: dict[Tensor, Array]) -> list[Tensor]:
    """Return the unconstrained variables, smallest first, up to ``_MAX_LOCATION_COUNT`` coordinates."""
    candidates = [rv for rv in model.free_RVs if not model.rvs_to_transforms[rv]]
    candidates.sort(key=lambda rv: initial_values[rv].size)
    totals = np.cumsum([initial_values[rv].size for rv in candidates])
    return candidates[: np.searchsorted(totals, _MAX_LOCATION_COUNT, side="right")]


def _find_runtime_inputs(model: pm.Model, outputs: Sequence[Tensor]) -> tuple[dict[Tensor, Array], dict[Tensor, Array]]:
    """Return the values of the constants that may depend on the table, and of the ``pm.Data`` along ``row``.

    Multiples of 1/2, such as exponents and bounds, stay constant: PyTensor's rewrites match on them. So do the
    scalars that ``logp`` adds, such as normalising constants.
    """
    from pytensor.graph import Constant
    from pytensor.graph.traversal import graph_inputs

    declared, constants, columns = set(graph_inputs(model.basic_RVs + model.potentials)), {}, {}
    for variable in graph_inputs(outputs):
        if variable in model.data_vars and model.named_vars_to_dims.get(variable.name, ())[:1] == ("row",):
            if (values := variable.get_value()).size:
                columns[variable] = values
        elif isinstance(variable, Constant) and (variable in declared or np.size(variable.data) > 1):
            values = np.asarray(variable.data)
            if values.dtype == float and np.isfinite(values).all() and (values % 0.5).any():
                constants[variable] = values
    return constants, columns


class _Template(NamedTuple):
    """The log density and recorded variables, and the shapes with which to slice their inputs from flat arrays."""

    outputs: list[Tensor]
    location_count: int
    point_shapes: _Shapes
    constant_shapes: _Shapes
    column_shapes: _Shapes
    """Without the row axis, so that the code serves any row count."""

    def build_terms(self, point: Tensor, constants: Tensor, columns: Tensor, center: Tensor, root: Tensor) -> Terms:
        """``center`` and ``root`` are the fields of an ``AffineMap``."""
        import pytensor.tensor as pt
        from pytensor.graph import clone_replace, rewrite_graph

        locations = point[: self.location_count]
        unconstrained = center[0] + locations.set(root @ locations)
        replacements = _slice_inputs(unconstrained, self.point_shapes) | _slice_inputs(constants, self.constant_shapes)
        replacements |= _slice_inputs(columns, self.column_shapes)
        outputs = freeze_data(clone_replace(self.outputs, replacements, rebuild_strict=False))
        # Stabilise before differentiating, so that the gradient inherits the stable forms.
        log_density, *recorded = rewrite_graph(outputs, include=["canonicalize", "stabilize"])
        sizes = pt.as_tensor([variable.size for variable in recorded], dtype="float64")
        return log_density, pt.zeros(()), pt.concatenate([sizes, *map(pt.flatten, recorded)])

    def compute_cache_key(self) -> str | None:
        """Return a digest of all that ``build_terms`` reads, or None if it has a user's operation."""
        for op in iterate_operations(self.outputs):
            modules = {type(op).__module__, type(getattr(op, "scalar_op", op)).__module__}
            if type(op).__name__ == "FromFunctionOp" or any(not m.startswith(("pytensor.", "pymc.")) for m in modules):
                return None
        sections = (self.point_shapes, self.constant_shapes, self.column_shapes)
        labels = {variable: index for index, variable in enumerate(chain(*sections))}
        layout = [self.location_count, *(list(shapes.values()) for shapes in sections)]
        return hashlib.sha256(repr([layout, _describe_graph(self.outputs, labels)]).encode()).hexdigest()


def _slice_inputs(packed: Tensor, shapes: _Shapes) -> dict[Tensor, Tensor]:
    """Split the first axis of ``packed`` among the variables. Its second axis, if any, becomes their first."""
    import pytensor.tensor as pt

    tensors, start = {}, 0
    for variable, shape in shapes.items():
        tensor = packed[start : start + prod(shape)].T if shape else packed[start]
        if len(shape) > 1:
            tensor = tensor.reshape((*tuple(tensor.shape)[:-1], *shape))
        tensors[variable] = pt.specify_shape(tensor, (None,) * (packed.ndim - 1) + shape).astype(variable.dtype)
        start += prod(shape)
    return tensors


def _describe_graph(outputs: Sequence[Tensor], labels: dict[Tensor, Any]) -> list[Any]:
    """Return the nodes in topological order, with each input as a label, a value or an earlier node's index."""
    from pytensor.graph.traversal import toposort

    def describe_variable(variable: Tensor) -> Any:
        if variable in labels:
            return labels[variable], str(variable.type)
        value = variable.get_value() if hasattr(variable, "get_value") else variable.data
        return value.tolist() if isinstance(value, np.ndarray) else value, str(variable.type)

    labels, nodes = dict(labels), []
    for node in toposort(outputs):
        nodes.append((_describe_operation(node.op), [describe_variable(variable) for variable in node.inputs]))
        labels |= {variable: (len(nodes), index) for index, variable in enumerate(node.outputs)}
    return [nodes, [describe_variable(variable) for variable in outputs]]


def _describe_operation(op: Any) -> Any:
    """PyTensor defines an operation's equality by its type, its ``__props__`` and its inner graph."""
    if not hasattr(op, "make_node"):
        return op
    properties = [_describe_operation(getattr(op, name)) for name in getattr(op, "__props__", None) or ()]
    if hasattr(op, "inner_outputs"):
        labels = {variable: index for index, variable in enumerate(op.inner_inputs)}
        properties.append(_describe_graph(op.inner_outputs, labels))
    return type(op).__qualname__, str(op), properties
