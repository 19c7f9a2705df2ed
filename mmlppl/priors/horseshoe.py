"""The horseshoe of Carvalho, Polson and Scott."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from mmlppl.priors.coefficients import Blocks, CoefficientPrior, Columns, LocalScales, Units, add_term_coords
from mmlppl.priors.scales import HalfStudentT
from mmlppl.priors.shares import Beta

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


@dataclass(frozen=True, repr=False)
class Horseshoe(CoefficientPrior):
    """coef_sd ~ HalfCauchy(scale);  each term's local_sd ~ HalfCauchy(1);  the term ~ N(0, (coef_sd · local_sd)²).

    It suits a few large effects among many columns. Terms are standardised as under ``PerTerm``.

    Parameters
    ----------
    scale : float
        In noise sds, or on the link's scale in a family that has no noise. A smaller one expects fewer effects.

    Examples
    --------
    >>> mp.Regression("y ~ .", prior=mp.Horseshoe(0.1)).prior
    Horseshoe(scale=0.1)
    """

    scale: float = 1.0

    standardises: ClassVar[bool] = True
    tail_weight: ClassVar[Beta | None] = None

    def __post_init__(self) -> None:
        self._set_positive("scale")

    def build_blocks(self, columns: Columns) -> Blocks:
        local = LocalScales("local", np.arange(len(columns.terms)), HalfStudentT(1, 1))
        return Blocks(HalfStudentT(1, self.scale), "unexplained_sd", (local,), self.tail_weight)

    def coefficients_to_pymc(self, columns: Columns, units: Units) -> TensorVariable:
        import pymc as pm

        _, term_dim, column_dim = add_term_coords("local", columns, np.arange(len(columns.terms)))
        local = pm.HalfCauchy("local_sd", 1, dims=term_dim)
        if self.tail_weight:
            local = local ** pm.Beta("tail_weight", self.tail_weight.a, self.tail_weight.b)
        sd = units.unexplained_sd * pm.HalfCauchy("coef_sd", self.scale) * local
        return sd[columns.term_of] * pm.Normal("local_z", dims=column_dim)

    def widened(self, factor: float) -> Self:
        return replace(self, scale=self.scale * factor)
