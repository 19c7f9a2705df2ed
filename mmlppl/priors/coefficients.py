"""The interface of coefficient priors: blocks for the solvers, and variables for PyMC.

The two are derived independently from the declaration, so that ``check`` can detect an error in either.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

import numpy as np

from mmlppl.arrays import Array
from mmlppl.errors import ModelError, format_list
from mmlppl.priors.base import Prior
from mmlppl.priors.scales import Scale, ScalePrior
from mmlppl.priors.shares import Beta

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

FLAT_SD = 1e60
"""A flat prior is the limit of a wide Gaussian. At this sd the limit is reached to machine precision."""


class Columns(NamedTuple):
    """The columns that a prior applies to: declared coefficients, or the effects of standardised terms."""

    labels: list[str]
    terms: list[str]
    term_of: Array
    """Each column's index in ``terms``."""
    name: str = "effects"
    dim: str = "effect"
    """The dimension of the variable ``name`` in the PyMC model."""

    def broadcast_field(self, prior: Prior, field: str) -> Array:
        """Return ``field`` of ``prior``, broadcast to one entry or row per column."""
        values, count = np.asarray(getattr(prior, field)), len(self.labels)
        if values.ndim and count and len(values) != count:
            raise ModelError(
                f"{type(prior).__name__}'s {field} is for {len(values)} coefficients, but the prior covers "
                f"{count}: {format_list(self.labels, 12)}."
            )
        return values if values.ndim else np.full(count, values)


class Units(NamedTuple):
    """The sds in a PyMC model that can be a prior's unit."""

    noise_sd: TensorVariable
    unexplained_sd: TensorVariable
    """Per term, the sd of a typical row's noise and of any group effects confounded with the term."""


class LocalScales(NamedTuple):
    """Terms with one scale each. The PyMC variable is ``{name}_sd``."""

    name: str
    terms: Array
    prior: ScalePrior


@dataclass(frozen=True)
class Blocks:
    """The values are mean + root · b, where each b has the scale  unit × scale × local ** tail_weight."""

    scale: Scale = 1.0
    """The global scale. If it is estimated, it is the variable ``coef_sd``."""
    unit: Literal["one", "noise_sd", "unexplained_sd"] = "one"
    local: tuple[LocalScales, ...] = ()
    tail_weight: Beta | None = None
    """None means 1."""
    mean: Array | float = 0.0
    root: Array | None = None
    """Lower triangular. None means the identity."""
    power: Literal[1, 2] = 2
    """Each b is Gaussian, or with a power of 1, Laplace."""


class CoefficientPrior(Prior, ABC):
    standardises: ClassVar[bool] = False
    """Whether the prior applies to standardised terms, in which case the intercept keeps its default prior."""
    splits_cells: ClassVar[bool] = True
    """Whether a term with a column for every level, such as ``g:x``, counts as its average and its contrasts."""
    uses_information: ClassVar[bool] = False
    """Whether it applies to the columns of the design's ``information_root``, and leaves bases to ``smooth_sd``."""

    @abstractmethod
    def build_blocks(self, columns: Columns) -> Blocks: ...

    @abstractmethod
    def coefficients_to_pymc(self, columns: Columns, units: Units) -> TensorVariable:
        """Add the coefficients or effects to the PyMC model in context."""

    @property
    def traits(self) -> Blocks:
        """The global scale, unit and power, which are independent of the columns."""
        return self.build_blocks(Columns([], [], np.empty(0, dtype=int)))

    @property
    def fit_note(self) -> str | None:
        """A note to print with a fit that uses this prior."""
        return None

    @property
    def noise(self) -> ScalePrior | None:
        """The prior on the noise sd, if this one includes it."""
        return None

    def with_tuned_scale(self, scale: float) -> CoefficientPrior:
        """Return a copy with ``scale`` substituted for ``"evidence"``."""
        return self

    def scale_coefficients(self, factors: Array) -> CoefficientPrior:
        """Return a copy with each coefficient's scale multiplied by its entry in ``factors``."""
        raise ModelError(f"{self!r} cannot be widened on some terms only.")


class InterceptPrior(Prior, ABC):
    at_means: ClassVar[bool] = False
    """Whether the intercept is defined at the columns' means rather than at zero."""

    @property
    @abstractmethod
    def mean_and_sd(self) -> tuple[float, float] | None:
        """The mean and sd, or None if the fields are invalid for an intercept."""

    @abstractmethod
    def intercept_to_pymc(self) -> TensorVariable: ...


def add_term_coords(name: str, columns: Columns, terms: Array) -> tuple[Array, str, str]:
    """Add coordinates for ``terms`` to the PyMC model in context. Return their column indices and both dimensions."""
    import pymc as pm

    column_indices = np.flatnonzero(np.isin(columns.term_of, terms))
    model = pm.modelcontext(None)
    term_dim, column_dim = (model.name_for(f"{name}_{kind}") for kind in ("term", "column"))
    model.add_coords(
        {term_dim: [columns.terms[i] for i in terms], column_dim: [columns.labels[j] for j in column_indices]}
    )
    return column_indices, term_dim, column_dim
