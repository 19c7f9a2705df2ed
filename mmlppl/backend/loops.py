"""Compile a density that is written as plain loops with numba."""

import secrets
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from mmlppl.arrays import Array
from mmlppl.backend.forms import DESCRIPTOR_SIZE, Count, Indices, Loops, Matrix, Number, Vector, list_fields
from mmlppl.backend.inputs import Evaluator

_OPTIONS = {
    "fastmath": {"reassoc", "contract", "nsz"},  # reordered sums can use vector instructions. NaN keeps its meaning
    "forceinline": True,  # or a fresh compilation would call other copies than a cached one, and round differently
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
}

type _Function = Callable[..., Any]


def build_loops_evaluator(loops: Loops) -> Evaluator:
    # numba optimises a function again inside each caller, so this one is inlined into the outermost.
    density = _jit_recursively(loops.density, {}, inline="always")
    unpack = build_unpacker(loops.record)

    def evaluate(point: Array, constants: Array, first: Array, second: Array, third: Array) -> tuple[Array, ...]:
        return density(point, constants[0], unpack(constants[1:], np.int64(0)), (first, second, third))

    return _jit_recursively(evaluate, {}, no_cpython_wrapper=False)


def _jit_recursively(function: _Function, jitted: dict[object, _Function], **options: object) -> _Function:
    """Return a numba copy of ``function`` that calls numba copies of the global functions that it names."""
    import numba

    if function not in jitted:
        scope = dict(function.__globals__)
        for name in function.__code__.co_names:
            if isinstance(scope.get(name), FunctionType):
                scope[name] = _jit_recursively(scope[name], jitted)
        copy = FunctionType(function.__code__, scope, closure=function.__closure__)
        # numba restarts its symbol counter in each process, so two cached densities could otherwise share a symbol.
        copy.__qualname__ += f"_{secrets.token_hex(8)}"
        jitted[function] = numba.njit(copy, **_OPTIONS | options)
    return jitted[function]


def build_unpacker(record: type[NamedTuple], jitted: dict[object, _Function] | None = None) -> _Function:
    """Invert ``pack_record`` by a numba function of the vector and the offset of the record's first descriptor.

    numba cannot loop over fields of mixed types, so the function is composed from one closure for each field.
    """
    jitted = {} if jitted is None else jitted
    read_fields, offset = _jit_recursively(lambda packed, start: (), jitted, inline="always"), 0
    for annotation in record.__annotations__.values():
        is_record = annotation not in _READERS
        reader = build_unpacker(annotation, jitted) if is_record else _jit_recursively(_READERS[annotation], jitted)
        read_fields = _append_reader(read_fields, reader, offset)
        offset += DESCRIPTOR_SIZE * (len(list_fields(annotation)) if is_record else 1)
    return _jit_recursively(lambda packed, start: record(*read_fields(packed, start)), jitted)


def _append_reader(read_fields: _Function, reader: _Function, offset: int) -> _Function:
    def read_more_fields(packed: Array, start: int) -> tuple[object, ...]:
        return read_fields(packed, start) + (reader(packed, start + offset),)  # noqa: RUF005  (numba has no *tuple here)

    return _jit_recursively(read_more_fields, {}, inline="always")


def _read_number(packed: Array, offset: int) -> float:
    return packed[int(packed[offset])]


def _read_count(packed: Array, offset: int) -> int:
    return int(_read_number(packed, offset))


def _read_vector(packed: Array, offset: int) -> Array:
    return packed[int(packed[offset]) : int(packed[offset + 1])]


def _read_indices(packed: Array, offset: int) -> Array:
    return _read_vector(packed, offset).astype(np.int64)


def _read_matrix(packed: Array, offset: int) -> Array:
    return _read_vector(packed, offset).reshape(int(packed[offset + 2]), int(packed[offset + 3]))


_READERS: dict[object, _Function] = {
    Number: _read_number,
    Count: _read_count,
    Vector: _read_vector,
    Indices: _read_indices,
    Matrix: _read_matrix,
}
