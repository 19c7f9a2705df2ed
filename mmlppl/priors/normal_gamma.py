"""The conjugate prior on the coefficients and the noise together."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from scipy.linalg import solve_triangular

from mmlppl.priors.base import SHAPE_BOUNDS, VARIANCE_BOUNDS, NumericValue
from mmlppl.priors.coefficients import Blocks, CoefficientPrior, Columns, Units
from mmlppl.priors.scales import InverseGamma

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


@dataclass(frozen=True, repr=False)
class NormalGamma(CoefficientPrior):
    """τ ~ Gamma(shape, rate), coef ~ N(mean, (τ · precision)⁻¹), and the noise variance is 1/τ.

    Parameters
    ----------
    mean : float or sequence of float
        One for all the coefficients, or one for each.
    precision : float, sequence of float or matrix
        A sequence is the diagonal.
    shape, rate : float
        The parameters of the Gamma prior on the noise precision τ.

    Examples
    --------
    >>> mp.NormalGamma(mean=0, precision=0.1, shape=3, rate=2).noise
    InverseGamma(shape=3, scale=2)
    """

    mean: NumericValue
    precision: NumericValue
    shape: float
    rate: float

    def __post_init__(self) -> None:
        self._set_numbers("mean", (0, 1))
        self._set_numbers("precision", (0, 1, 2), VARIANCE_BOUNDS)
        self._set_positive("shape", bounds=SHAPE_BOUNDS)
        self._set_positive("rate", bounds=VARIANCE_BOUNDS)

    @property
    def noise(self) -> InverseGamma:
        return InverseGamma(self.shape, self.rate)

    def build_blocks(self, columns: Columns) -> Blocks:
        precision = columns.broadcast_field(self, "precision")
        precision = precision if precision.ndim == 2 else np.diag(precision)
        upper = np.linalg.cholesky(precision[::-1, ::-1])[::-1, ::-1]
        root = solve_triangular(upper, np.eye(len(upper))).T
        return Blocks(unit="noise_sd", mean=columns.broadcast_field(self, "mean"), root=root)

    def coefficients_to_pymc(self, columns: Columns, units: Units) -> TensorVariable:
        import pymc as pm

        mean, precision = columns.broadcast_field(self, "mean"), columns.broadcast_field(self, "precision")
        if precision.ndim == 1:
            return pm.Normal(columns.name, mean, units.noise_sd / np.sqrt(precision), dims=columns.dim)
        return pm.MvNormal(columns.name, mean, units.noise_sd**2 * np.linalg.inv(precision), dims=columns.dim)

    def widened(self, factor: float) -> Self:
        return replace(self, precision=np.divide(self.precision, factor**2))
