"""One scale that all the standardised terms share."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

from mmlppl.priors.coefficients import Blocks, CoefficientPrior, Columns, Units
from mmlppl.priors.scales import Scale, create_scale_variable, validate_scale, widen_scale

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


@dataclass(frozen=True, repr=False)
class PerTerm(CoefficientPrior):
    """Each term adds a Gaussian function whose root-mean-square size over the training rows is ``sd``.

    Terms are taken net of the intercept and of the lower-order terms inside them, and a factor's levels
    are exchangeable, so units, origins and reference levels do not matter.

    Parameters
    ----------
    sd : float, scale prior or "evidence"
        In the response's units. All the terms share it.

    Examples
    --------
    >>> mp.PerTerm(mp.HalfNormal(5))
    PerTerm(sd=HalfNormal(scale=5))
    """

    sd: Scale

    standardises: ClassVar[bool] = True
    splits_cells: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._set("sd", validate_scale("PerTerm's sd", self.sd))

    def build_blocks(self, columns: Columns) -> Blocks:
        return Blocks(scale=self.sd)

    def coefficients_to_pymc(self, columns: Columns, units: Units) -> TensorVariable:
        import pymc as pm

        pm.modelcontext(None).add_coord(columns.dim, columns.labels)
        return pm.Normal(columns.name, 0, create_scale_variable("coef_sd", self.sd), dims=columns.dim)

    def with_tuned_scale(self, scale: float) -> Self:
        return replace(self, sd=scale)

    def widened(self, factor: float) -> Self:
        return replace(self, sd=widen_scale(self.sd, factor))
