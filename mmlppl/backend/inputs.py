"""The inputs of a compiled density, in one contiguous buffer that C code can read."""

from collections.abc import Callable, Sequence

import numpy as np

from mmlppl.arrays import Array

MATRIX_COUNT = 3
HEADER_SIZE = 3 + 2 * MATRIX_COUNT

Evaluator = Callable[..., tuple[Array, Array, Array]]
"""From a point, the constants and the matrices to (log density and log Jacobian, gradient, values)."""


class Inputs:
    """The buffer holds its length, the density's address, the arrays' shapes, and then their entries.

    The first constant multiplies the log Jacobian. The graph receives the others.
    """

    def __init__(self, constants: Array | Sequence[float], matrices: Sequence[Array], jacobian: bool = True) -> None:
        unused = [np.empty((0, 0))] * (MATRIX_COUNT - len(matrices))
        arrays = [np.append(float(jacobian), constants), *map(np.asarray, matrices), *unused]
        self._shapes = [array.shape for array in arrays]
        self.size = HEADER_SIZE + sum(array.size for array in arrays)
        header = np.array([self.size, 0, *(length for shape in self._shapes for length in shape)], np.int64)
        self._buffer = np.concatenate([header.view(float), *(array.ravel() for array in arrays)], dtype=float)

    def get_arrays(self) -> list[Array]:
        """Return views of the constants and of each matrix."""
        ends = np.cumsum([np.prod(shape) for shape in self._shapes])
        segments = np.split(self._buffer[HEADER_SIZE:], ends[:-1])
        return [segment.reshape(shape) for segment, shape in zip(segments, self._shapes, strict=True)]

    def drop_jacobian(self) -> Inputs:
        constants, *matrices = self.get_arrays()
        return Inputs(constants[1:], matrices, jacobian=False)

    def get_buffer(self, address: int) -> Array:
        """``address`` is written on every call, because an unpickled one is invalid."""
        self._buffer = np.require(self._buffer, requirements="W")
        self._buffer[:HEADER_SIZE].view(np.int64)[1] = address
        return self._buffer
