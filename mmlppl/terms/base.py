"""What a kind of term supplies: a working form for the solvers, and variables for PyMC.

The two are written separately, each from the declared priors, so that ``check`` can detect a mistake in either.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

from mmlppl.arrays import Array, Draws
from mmlppl.priors import Scale
from mmlppl.priors.coefficients import Units
from mmlppl.terms.coverage import Coverage
from mmlppl.terms.hyperparameters import Hyperparameter, Values
from mmlppl.terms.predictor import LinearPredictor

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

type UnitsBuilder = Callable[[list[str]], Units]
"""From the names of some terms to the PyMC variables in which their priors are stated."""


class Block(NamedTuple):
    """Effects that are independent with one sd: unit × multiplier × local scale ** exponent."""

    size: int
    local_scale: Scale = 1.0
    label: str = ""
    pymc_name: str = ""
    is_laplace: bool = False


@dataclass(frozen=True)
class DenseTerm(ABC):
    """Blocks of effects that add ``directions @ effects`` to a predictor's working weights."""

    name: str
    predictor_name: str
    directions: Array
    blocks: list[Block]
    unit: str = "one"
    """Or ``"noise_sd"`` or ``"unexplained_sd"``, as in ``Units``."""
    centre: Array | float = 0.0
    """The working weights at the prior's mean."""

    @classmethod
    @abstractmethod
    def from_predictor(cls, predictor: LinearPredictor) -> Self | None:
        """Return None if the formula has no such term."""

    @abstractmethod
    def add_to_pymc(
        self, predictor: LinearPredictor, build_units: UnitsBuilder
    ) -> tuple[Coverage, TensorVariable] | None:
        """Add the term's variables to the PyMC model in context. Return the values that its prior covers."""

    @property
    def local_name(self) -> str:
        return f"{self.predictor_name}::{self.name}_scales"

    @property
    def hyperparameters(self) -> list[Hyperparameter]:
        return [Hyperparameter(self.local_name, tuple(block.local_scale for block in self.blocks))]

    def compute_multipliers(self, values: Values) -> tuple[Array, Array | float] | None:
        """Return the log multiplier and the exponent, which broadcast to nodes by blocks. None stands for 0 and 1."""
        return None

    def build_whiteners(self, values: Values) -> Iterable[tuple[int, Array]]:
        """For each block whose first effects are correlated: its index, and the inverse of their root at each node."""
        return ()

    def compute_weights(self, values: Values) -> Array | float:
        """Return what the hyperparameters themselves add to the working weights, as nodes by columns."""
        return 0.0

    def read_pymc_values(self, variables: Draws) -> Values:
        """Return the hyperparameters other than the local scales, from flattened draws of the PyMC variables."""
        return {}

    def build_draws(self, values: Values) -> Draws:
        """Return the posterior variables that are functions of the term's hyperparameters."""
        return {}
