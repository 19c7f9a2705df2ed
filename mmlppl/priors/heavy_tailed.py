"""An independent scale for each term. It is the default for bases, smooths and group effects."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from mmlppl.priors.base import SHAPE_BOUNDS
from mmlppl.priors.coefficients import Blocks, CoefficientPrior, Columns, LocalScales, Units, add_term_coords
from mmlppl.priors.scales import HalfStudentT, InverseGamma

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


@dataclass(frozen=True, repr=False)
class HeavyTailed(CoefficientPrior):
    """A term of one column ~ StudentT(df, 0, scale);  a term of several ~ N(0, sd²), with sd ~ HalfStudentT(df, scale).

    Terms are standardised as under ``PerTerm``.

    Parameters
    ----------
    scale : float
        In noise sds, or on the link's scale in a family that has no noise.
    df : float
        The degrees of freedom. With 1 the tails are Cauchy.

    Examples
    --------
    >>> mp.HeavyTailed(scale=0.5).widened(4)
    HeavyTailed(scale=2, df=1)
    """

    scale: float = 1.0
    df: float = 1.0

    standardises: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._set_positive("scale")
        self._set_positive("df", bounds=SHAPE_BOUNDS)

    @property
    def sd_prior(self) -> HalfStudentT:
        return HalfStudentT(self.df, self.scale)

    @property
    def _mixing_prior(self) -> InverseGamma:
        """A Gaussian whose sd has this prior is Student-t."""
        return InverseGamma(self.df / 2, self.df * self.scale**2 / 2)

    def build_blocks(self, columns: Columns) -> Blocks:
        is_single_column = np.bincount(columns.term_of) == 1
        local = (
            LocalScales("slope", np.flatnonzero(is_single_column), self._mixing_prior),
            LocalScales("block", np.flatnonzero(~is_single_column), self.sd_prior),
        )
        return Blocks(unit="unexplained_sd", local=tuple(scales for scales in local if len(scales.terms)))

    def coefficients_to_pymc(self, columns: Columns, units: Units) -> TensorVariable:
        import pymc as pm
        import pytensor.tensor as pt

        sizes, effects = np.bincount(columns.term_of), pt.zeros(len(columns.labels))
        if len(terms := np.flatnonzero(sizes == 1)):
            column_indices, term_dim, column_dim = add_term_coords("slope", columns, terms)
            sd = units.unexplained_sd[terms] * self._mixing_prior.to_pymc("slope_sd", dims=term_dim)
            effects = effects[column_indices].set(pm.Normal("slope_effects", 0, sd, dims=column_dim))
        if len(terms := np.flatnonzero(sizes > 1)):
            column_indices, term_dim, column_dim = add_term_coords("block", columns, terms)
            sd = units.unexplained_sd[terms] * self.sd_prior.to_pymc("block_sd", dims=term_dim)
            effects = effects[column_indices].set(pt.repeat(sd, sizes[terms]) * pm.Normal("block_z", dims=column_dim))
        return effects

    def widened(self, factor: float) -> Self:
        return replace(self, scale=self.scale * factor)
