"""Gaussian priors on the coefficients and on the intercept."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from mmlppl.arrays import Array
from mmlppl.errors import ModelError
from mmlppl.priors.base import SCALE_BOUNDS, VARIANCE_BOUNDS, NumericValue, Prior
from mmlppl.priors.coefficients import Blocks, CoefficientPrior, Columns, InterceptPrior, Units
from mmlppl.priors.scales import create_scale_variable, validate_scale, widen_scale

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


@dataclass(frozen=True, repr=False)
class Gaussian(CoefficientPrior, InterceptPrior):
    """coef ~ N(mean, sd²), or N(mean, cov).

    Parameters
    ----------
    mean : float or sequence of float
        One for all the coefficients, or one for each.
    sd : float, sequence of float, scale prior or "evidence"
        With a scale prior or ``"evidence"`` it is estimated, as ``coef_sd``.
    cov : matrix
        Replaces a fixed ``sd``. With an estimated ``sd``, it is multiplied by ``coef_sd²``.

    Examples
    --------
    >>> mp.Gaussian(sd=mp.HalfNormal(2))
    Gaussian(mean=0, sd=HalfNormal(scale=2))
    """

    mean: NumericValue = 0.0
    sd: Any = None
    cov: NumericValue = None

    def __post_init__(self) -> None:
        self._set_numbers("mean", (0, 1))
        if self.cov is not None:
            self._set_numbers("cov", (2,), VARIANCE_BOUNDS)
        if isinstance(self.sd, Prior | str):
            self._set("sd", validate_scale("Gaussian's sd", self.sd))
        elif (self.sd is None) == (self.cov is None):
            raise ModelError("Gaussian needs either sd= or cov=, such as Gaussian(sd=1.0).")
        elif self.sd is not None:
            self._set_numbers("sd", (0, 1), SCALE_BOUNDS)

    def build_blocks(self, columns: Columns) -> Blocks:
        mean = columns.broadcast_field(self, "mean")
        if isinstance(self.sd, tuple):
            return Blocks(mean=mean, root=np.diag(columns.broadcast_field(self, "sd")))
        root = None if self.cov is None else np.linalg.cholesky(columns.broadcast_field(self, "cov"))
        return Blocks(scale=self.sd or 1.0, mean=mean, root=root)

    def coefficients_to_pymc(self, columns: Columns, units: Units) -> TensorVariable:
        import pymc as pm

        mean = columns.broadcast_field(self, "mean")
        sd = np.array(self.sd) if isinstance(self.sd, tuple) else create_scale_variable("coef_sd", self.sd or 1.0)
        if self.cov is None:
            return pm.Normal(columns.name, mean, sd, dims=columns.dim)
        return pm.MvNormal(columns.name, mean, sd**2 * np.array(self.cov), dims=columns.dim)

    @property
    def mean_and_sd(self) -> tuple[float, float] | None:
        return (self.mean, self.sd) if isinstance(self.mean, float) and isinstance(self.sd, float) else None

    def intercept_to_pymc(self) -> TensorVariable:
        import pymc as pm

        return pm.Normal("intercept", self.mean, self.sd)

    def with_tuned_scale(self, scale: float) -> Self:
        return (
            replace(self, sd=scale) if self.cov is None else replace(self, sd=None, cov=np.multiply(self.cov, scale**2))
        )

    def widened(self, factor: float) -> Self:
        if self.sd is None:
            return replace(self, cov=np.multiply(self.cov, factor**2))
        return replace(self, sd=widen_scale(self.sd, factor))

    def scale_coefficients(self, factors: Array) -> Self:
        if isinstance(self.sd, float | tuple):
            return replace(self, sd=factors * self.sd)
        return replace(self, cov=np.outer(factors, factors) * (np.eye(len(factors)) if self.cov is None else self.cov))


@dataclass(frozen=True, repr=False)
class AtMeans(InterceptPrior):
    """For ``intercept=``: the fitted value at the training means of the columns is N(mean, sd²).

    Parameters
    ----------
    mean, sd : float
        In the response's units, or on the link's scale.

    Examples
    --------
    >>> mp.Regression("height ~ age", intercept=mp.AtMeans(170, 20)).intercept
    AtMeans(mean=170, sd=20)
    """

    mean: float
    sd: float

    at_means: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._set_numbers("mean", (0,))
        self._set_positive("sd")

    @property
    def mean_and_sd(self) -> tuple[float, float]:
        return self.mean, self.sd

    def intercept_to_pymc(self) -> TensorVariable:
        return Gaussian(self.mean, self.sd).intercept_to_pymc()
