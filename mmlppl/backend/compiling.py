"""Compile a density to machine code that the sampler can call, and cache that code by key."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from threading import RLock
from types import ModuleType
from typing import NamedTuple

from mmlppl.arrays import Array
from mmlppl.backend.forms import Graph, Loops
from mmlppl.backend.inputs import MATRIX_COUNT, Evaluator, Inputs
from mmlppl.backend.loops import build_loops_evaluator
from mmlppl.errors import warn_user
from mmlppl.progress import track_task


class Code(NamedTuple):
    evaluate: Evaluator
    address: int | None
    """None if only Python can call it."""
    is_single_threaded: bool
    """An object-mode operation shares its storage between threads, so concurrent calls crash."""
    owners: object = None
    """The objects that must stay alive for ``address`` to be valid."""

    def evaluate_rows(self, points: Array, inputs: Inputs, terms: Array, gradients: Array, values: Array) -> None:
        """Fill each output that has columns. The row of a point that raises is left unchanged."""
        if self.address and (native := import_native()):
            native.load_driver().evaluate_rows(points, inputs.get_buffer(self.address), terms, gradients, values)
            return
        arrays = inputs.get_arrays()
        for row, point in enumerate(points):
            with suppress(Exception):
                for output, vector in zip((terms, gradients, values), self.evaluate(point, *arrays), strict=True):
                    output[row] = vector[: output.shape[1]]


class Compiled:
    """A graph that is compiled on first use."""

    def __init__(self, graph: Graph | Loops) -> None:
        self.graph = graph
        self._code: Code | None = None

    def __getstate__(self) -> dict[str, object]:
        """Machine code is not valid in another process."""
        return vars(self) | {"_code": None}

    @property
    def code(self) -> Code:
        if self._code is None:
            suffix = " (once for each kind of model)" if self.graph.cache_key else ""
            with _compiler_lock, _disable_garbage_collection(), track_task(f"Compiling{suffix}"):
                self._code = self._code or _load_or_compile(self.graph)
        return self._code


_compiler_lock = RLock()  # PyTensor's settings and the warning filters are process-wide
_code_by_key: dict[str, Code] = {}


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """The compilers allocate millions of long-lived objects, which each collection would scan again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _load_or_compile(graph: Graph | Loops) -> Code:
    if (cache_key := graph.cache_key) is None:
        return _compile_code(graph)
    if cache_key not in _code_by_key:
        _code_by_key[cache_key] = _load_code(cache_key) or _compile_code(graph)
    return _code_by_key[cache_key]


def _load_code(cache_key: str) -> Code | None:
    if (native := import_native()) and (machine_code := native.load_code(cache_key)):
        evaluate, address = native.get_entry_points(machine_code)
        return Code(evaluate, address, is_single_threaded=False, owners=machine_code)
    return None


def _compile_code(graph: Graph | Loops) -> Code:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function = build_loops_evaluator(graph) if isinstance(graph, Loops) else _build_graph_evaluator(graph)
    uses_object_mode = any("object mode" in str(warning.message) for warning in caught)

    if native := import_native():
        try:
            machine_code = native.compile_density(function)
            evaluate, address = native.get_entry_points(machine_code)
        except AttributeError as error:
            _warn_of_fallback(error)
        else:
            if graph.cache_key and not uses_object_mode:
                native.save_code(graph.cache_key, machine_code)
            return Code(evaluate, address, uses_object_mode, owners=(function, machine_code))
    return Code(function, None, is_single_threaded=True)


def _build_graph_evaluator(graph: Graph) -> Evaluator:
    """Add the gradient, and translate the graph for numba."""
    import numba
    import pymc as pm
    import pytensor.tensor as pt

    point, constants = pt.dvector("point"), pt.dvector("constants")
    matrices = [pt.dmatrix() for _ in range(MATRIX_COUNT)]
    jacobian_weight, graph_constants = constants[0], constants[1:]
    log_density, log_jacobian, values = graph.build_terms(point, graph_constants, *matrices)
    terms = pt.stack([log_density, log_jacobian * jacobian_weight]).astype("float64")
    outputs = [terms, pt.grad(terms.sum(), point), values.astype("float64")]
    function = pm.compile([point, constants, *matrices], outputs, mode="NUMBA", on_unused_input="ignore").vm.jit_fn
    # Code that numba loads from PyTensor's cache cannot be serialised again, so bypass that cache for this function.
    return numba.jit(function.py_func, **function.targetoptions) if graph.cache_key else function


@cache
def import_native() -> ModuleType | None:
    """Return the ``native`` module, or None if the private numba names that it uses have changed."""
    try:
        from mmlppl.backend import native

        native.load_driver()
    except Exception as error:
        _warn_of_fallback(error)
        return None
    return native


def _warn_of_fallback(error: Exception) -> None:
    warn_user(
        f"This version of numba differs from those that mmlppl was tested with ({type(error).__name__}). "
        "Sampling goes through nutpie's public interface instead, which is as accurate but slower."
    )
