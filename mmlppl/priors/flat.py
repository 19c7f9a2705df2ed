"""The flat prior."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from mmlppl.priors.coefficients import FLAT_SD, Blocks, CoefficientPrior, Columns, InterceptPrior, Units
from mmlppl.priors.scales import Kernel, ScalePrior

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


@dataclass(frozen=True, repr=False)
class Flat(CoefficientPrior, InterceptPrior, ScalePrior):
    """Improper: constant on the coefficients, the intercept or the noise sd. It gives no evidence.

    Examples
    --------
    >>> model = mp.Regression("y ~ x", prior=mp.Flat(), noise=1)
    >>> mp.fit(model, {"x": [0, 1, 2], "y": [1, 3, 5]}).predict({"x": [3]}).mean.round(2)
    array([7.])
    """

    improper: ClassVar[bool] = True

    def build_blocks(self, columns: Columns) -> Blocks:
        return Blocks(scale=FLAT_SD)

    def coefficients_to_pymc(self, columns: Columns, units: Units) -> TensorVariable:
        import pymc as pm

        return pm.Flat(columns.name, dims=columns.dim)

    @property
    def mean_and_sd(self) -> tuple[float, float]:
        return 0.0, FLAT_SD

    def intercept_to_pymc(self) -> TensorVariable:
        import pymc as pm

        return pm.Flat("intercept")

    @property
    def kernel(self) -> Kernel:
        return Kernel(slope=1)

    def to_pymc(self, name: str, **options: Any) -> TensorVariable:
        import pymc as pm

        return pm.HalfFlat(name, **options)
