"""Call any compiled density through its address, and keep machine code on disk.

nutpie's own compiler wraps each model afresh in every process, which takes seconds. Here all densities have one
signature and free shapes, so a single driver serves them all. Every use of numba's private names is in this file,
and ``compiling`` does without it if they have changed. The functions that numba compiles have no useful annotations.
"""

import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.core import cgutils, serialize
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from mmlppl.arrays import Array
from mmlppl.backend import store
from mmlppl.backend.inputs import HEADER_SIZE, MATRIX_COUNT, Evaluator

_LIBRARIES = ("llvmlite", "numba", "numpy", "pymc", "pytensor", "scipy")
_VECTOR, _MATRIX = types.float64[::1], types.float64[:, ::1]
_INPUTS = (_VECTOR, _VECTOR, *[_MATRIX] * MATRIX_COUNT)
_OUTPUT = types.Tuple([types.float64[:]] * 3)
_POINTER = types.CPointer(types.float64)


class Driver(NamedTuple):
    evaluate_rows: Callable[[Array, Array, Array, Array, Array], None]
    density_callback: int
    copy_callback: int
    """The callbacks are the addresses of C functions, for nutpie."""


@cache
def load_driver() -> Driver:
    def load_or_compile(function: Callable[..., Any], signature: Any, **options: bool) -> CompileResult:
        name = function.__name__
        return load_code(name) or save_code(name, _compile_signature(numba.njit(function, **options), signature))

    def get_callback_address(function: Callable[..., int], *arguments: types.Type) -> int:
        code = load_or_compile(function, types.int64(*arguments), no_cpython_wrapper=True, no_cfunc_wrapper=False)
        return code.library.get_pointer_to_function(code.fndesc.llvm_cfunc_wrapper_name)

    return Driver(
        load_or_compile(_evaluate_rows, (_MATRIX, _VECTOR, _MATRIX, _MATRIX, _MATRIX), nogil=True).entry_point,
        get_callback_address(_evaluate_for_nutpie, types.int64, *[_POINTER] * 4),
        get_callback_address(_copy_for_nutpie, types.int64, types.int64, *[_POINTER] * 3),
    )


def compile_density(function: Evaluator) -> CompileResult:
    """Return the machine code of a numba dispatcher."""
    takes_tuple = inspect.getfullargspec(inspect.unwrap(function)).varargs  # numba passes *args as one tuple
    code = _compile_signature(function, (types.Tuple(_INPUTS),) if takes_tuple else _INPUTS)
    if [(output.dtype, output.ndim) for output in code.signature.return_type] != [(types.float64, 1)] * 3:
        raise TypeError(f"A density must return three vectors, not {code.signature.return_type}.")
    return code


def get_entry_points(code: CompileResult) -> tuple[Evaluator, int]:
    """Return a Python callable, which needs C-ordered float64 arrays, and the address for the driver."""
    address = code.library.get_pointer_to_function(code.fndesc.llvm_func_name)
    if len(code.signature.args) == len(_INPUTS):
        return code.entry_point, address
    return lambda *inputs: code.entry_point(inputs), address


def load_code(name: str) -> CompileResult | None:
    if content := store.read_entry(_compute_store_key(name)):
        with suppress(Exception), global_compiler_lock:  # after any failure the caller recompiles
            cpu_target.target_context.refresh()
            return CompileResult._rebuild(cpu_target.target_context, *pickle.loads(content))
    return None


def save_code(name: str, code: CompileResult) -> CompileResult:
    with suppress(Exception), global_compiler_lock:
        if not code.library.has_dynamic_globals:  # such code holds addresses that are valid only in this process
            store.write_entry(_compute_store_key(name), serialize.dumps(code._reduce()))
    return code


def _compile_signature(dispatcher: Any, signature: Any) -> CompileResult:
    dispatcher.compile(signature)
    return dispatcher.overloads[getattr(signature, "args", signature)]


def _compute_store_key(name: str) -> str:
    return hashlib.sha256((name + _ENVIRONMENT).encode()).hexdigest()[:40]


def _describe_environment() -> str:
    """Return all that determines the machine code besides its name: the package's source, the toolchain and the CPU."""
    source_digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source_digest.update(path.read_bytes())
    processor = cpu_target.target_context.codegen().magic_tuple()
    return repr([source_digest.hexdigest(), sys.version, *map(version, _LIBRARIES), processor])


_ENVIRONMENT = _describe_environment()


@intrinsic
def _call_address(typing_context: Any, address: Any, inputs: Any) -> Any:
    def generate_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        convention = context.call_conv
        function = builder.inttoptr(arguments[0], convention.get_function_type(_OUTPUT, _INPUTS).as_pointer())
        unpacked = cgutils.unpack_tuple(builder, arguments[1])
        status, result = convention.call_function(builder, function, _OUTPUT, _INPUTS, unpacked)
        with builder.if_then(status.is_error, likely=False):
            convention.return_status_propagate(builder, status)
        return result

    return _OUTPUT(types.int64, types.Tuple(_INPUTS)), generate_call


@numba.njit
def _evaluate_point(point: Array, packed: Array) -> tuple[Array, Array, Array]:
    """``packed`` is laid out as ``inputs.Inputs`` describes."""
    _, address, constant_count, rows_1, columns_1, rows_2, columns_2, rows_3, columns_3 = packed[:HEADER_SIZE].view(
        np.int64
    )
    start_1 = HEADER_SIZE + constant_count
    start_2 = start_1 + rows_1 * columns_1
    start_3 = start_2 + rows_2 * columns_2
    first = packed[start_1:start_2].reshape(rows_1, columns_1)
    second = packed[start_2:start_3].reshape(rows_2, columns_2)
    third = packed[start_3:].reshape(rows_3, columns_3)
    return _call_address(address, (point, packed[HEADER_SIZE:start_1], first, second, third))


def _evaluate_rows(points: Array, packed: Array, terms: Array, gradients: Array, values: Array) -> None:
    """Fill ``terms``, and the other two unless they are empty."""
    for i in range(len(points)):
        try:
            row_terms, row_gradient, row_values = _evaluate_point(points[i], packed)
        except Exception:
            continue  # the row stays NaN
        terms[i, 0], terms[i, 1] = row_terms[0], row_terms[1]
        for j in range(gradients.shape[1]):
            gradients[i, j] = row_gradient[j]
        for j in range(values.shape[1]):
            values[i, j] = row_values[j]


def _evaluate_for_nutpie(n_dim: int, point: Any, gradient: Any, log_density: Any, packed: Any) -> int:
    """nutpie reads a positive result as a divergence."""
    try:
        length = numba.carray(packed, 1).view(np.int64)[0]
        terms, derivatives, _ = _evaluate_point(numba.carray(point, n_dim), numba.carray(packed, length))
    except Exception:
        return 1
    total = log_density[0] = terms[0] + terms[1]
    for j in range(n_dim):
        gradient[j] = derivatives[j]
        total += derivatives[j]
    return 0 if np.isfinite(total) else 3


def _copy_for_nutpie(n_dim: int, output_size: int, point: Any, out: Any, packed: Any) -> int:
    for j in range(n_dim):
        out[j] = point[j]
    return 0
