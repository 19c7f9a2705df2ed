"""The default prior on a regression's terms."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

from mmlppl.priors.coefficients import Blocks, CoefficientPrior, Columns, Units

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


@dataclass(frozen=True, repr=False)
class UnitInformation(CoefficientPrior):
    """coef ~ N(0, scale² (n V + b bᵀ)), where b is the maximum likelihood estimate from n rows and V its covariance.

    n V is Zellner's prior with the information of one row. b bᵀ widens it in the one direction of the estimate, so
    that a large effect neither conflicts with the prior nor widens it for the other terms (Peña and Berger, 2020).
    A basis such as ``rbf(x, 9)`` is not covered: it has a learnt scale, under ``smooth_sd``.

    Parameters
    ----------
    scale : float
        A multiplier of the prior's sd in every direction.

    Examples
    --------
    >>> mp.fit(mp.Regression("y ~ x"), {"x": [1, 2, 3, 4, 5], "y": [2, 4, 5, 8, 11]}).model.prior
    UnitInformation(scale=1)
    """

    scale: float = 1.0

    standardises: ClassVar[bool] = True
    uses_information: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._set_positive("scale")

    def build_blocks(self, columns: Columns) -> Blocks:
        return Blocks(scale=self.scale)

    def coefficients_to_pymc(self, columns: Columns, units: Units) -> TensorVariable:
        import pymc as pm

        pm.modelcontext(None).add_coord(columns.dim, columns.labels)
        return pm.Normal(columns.name, 0, self.scale, dims=columns.dim)

    def widened(self, factor: float) -> Self:
        return replace(self, scale=self.scale * factor)
