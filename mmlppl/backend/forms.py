"""A family's optional input to the sampler: a density that is compiled once, and its constants."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np

from mmlppl.arrays import Array, Draws

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

type Tensor = TensorVariable
type Terms = tuple[Tensor, Tensor, Tensor]
"""The log density, the log Jacobian, and a vector of values."""

# The fields of a record that ``pack_record`` takes.
Number = Annotated[float, 0, "float64"]
Count = Annotated[int, 0, "int64"]
Vector = Annotated[Array, 1, "float64"]
Indices = Annotated[Array, 1, "int64"]
Matrix = Annotated[Array, 2, "float64"]
DESCRIPTOR_SIZE = 4  # a packed field's start, stop, row count and column count

Move = Callable[[Array, np.random.Generator], tuple[Array, Array]]
"""A Metropolis proposal for each of some points, and the log of the factor that its acceptance ratio needs."""


DENSITY, JACOBIAN = 0, 1
"""Indices into the first vector that ``Loops`` return."""


class Graph(NamedTuple):
    """A density that PyTensor differentiates. ``build_terms`` takes the point, the constants and the matrices."""

    build_terms: Callable[..., Terms]
    cache_key: str | None = None
    """Densities with the same key share their machine code, on disk too."""


class Loops(NamedTuple):
    """A density and its gradient as plain functions, which numba compiles several times faster than a graph.

    ``density(point, jacobian_weight, record, matrices)`` returns three vectors: the log density and the weighted
    log Jacobian, the gradient of their sum, and the values.
    """

    density: Callable[..., Any]
    record: type[NamedTuple]
    """The type of the record that ``pack_record`` turned into the constants."""

    @property
    def cache_key(self) -> str | None:
        """None for code outside the package, which the digest of the package's source does not cover."""
        names = [f"{member.__module__}.{member.__qualname__}" for member in self]
        return " ".join(names) if all(name.startswith("mmlppl.") and "<" not in name for name in names) else None


@dataclass(frozen=True)
class FastForm:
    """A model's density in coordinates that are well conditioned for NUTS.

    ``graph`` gives the log density of the prior and likelihood in the textbook's variables, the log Jacobian from the
    point to those variables, and a vector that ``draws`` turns into named values. It is compiled once, whatever the
    data and their sizes.
    """

    graph: Graph | Loops
    constants: Array
    n_dim: int
    start: Callable[[np.random.Generator], Array]
    draws: Callable[[Array], Draws]
    matrices: Sequence[Array] = ()
    cost: int = 0
    """Roughly the multiplications in one evaluation, if that is far more than the matrices' size."""
    candidates: Callable[[np.random.Generator], Array] | None = None
    """Points near the modes, for a density that may have several."""
    labelling: Callable[[Array], Callable[[Array], Array]] | None = None
    """Learns from some points a map that relabels any point to its one representative."""
    log_labellings: float = 0.0
    moves: Sequence[Move] = ()
    """Metropolis proposals between modes."""
    is_gentle: bool = False
    """Whether it has no kink or funnel, so that NUTS can start with long steps and a short warm-up."""


def pack_record(record: NamedTuple) -> Array:
    """Return ``record`` as one vector: a descriptor for each field, and then the fields' entries."""
    arrays = []
    for path, ndim in list_fields(type(record)):
        value = attrgetter(path)(record)
        if np.ndim(value) > ndim:
            raise TypeError(f"{type(record).__name__}.{path} has {np.ndim(value)} dimensions, not {ndim}.")
        arrays.append(np.atleast_2d(value))
    offsets = DESCRIPTOR_SIZE * len(arrays) + np.cumsum([0, *(array.size for array in arrays)])
    descriptors = [(offsets[index], offsets[index + 1], *array.shape) for index, array in enumerate(arrays)]
    return np.concatenate([np.ravel(descriptors), *(array.ravel() for array in arrays)], dtype=float)


def list_fields(record: type[NamedTuple]) -> list[tuple[str, int]]:
    """Return each field's path and number of dimensions. The fields of a nested record have dotted paths."""
    fields = []
    for name, annotation in record.__annotations__.items():
        if isinstance(annotation, type):
            fields += [(f"{name}.{path}", ndim) for path, ndim in list_fields(annotation)]
        else:
            fields.append((name, annotation.__metadata__[0]))
    return fields
