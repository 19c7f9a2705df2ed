"""Noise with heavy tails, which outliers cannot pull far."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from scipy.special import betaln, stdtr

from mmlppl.arrays import Array
from mmlppl.likelihoods.base import Distribution, Likelihood, Slopes
from mmlppl.priors import InverseGamma, Scale

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


@dataclass(frozen=True, repr=False)
class StudentT(Likelihood):
    """y ~ StudentT(df, linear, noise_sd). By default 1/df is half-normal with scale 1/4, so 0 is the Gaussian."""

    df: Scale = InverseGamma(0.5, 8)  # noqa: RUF009

    has_noise: ClassVar[bool] = True
    is_symmetric: ClassVar[bool] = True
    heavy_tailed: ClassVar[bool] = True

    def distribution(self, linear: Array, noise_sd: Array, df: Array) -> Distribution:
        from scipy.stats import t

        return t(df, linear, noise_sd)

    def to_pymc(self, linear: TensorVariable, noise_sd: TensorVariable, df: TensorVariable) -> TensorVariable:
        import pymc as pm

        return pm.StudentT.dist(df, mu=linear, sigma=noise_sd)

    def log_density(self, y: Array, linear: Array, noise_sd: Array, df: Array) -> Array:
        width = noise_sd * np.sqrt(df)
        return -(df + 1) / 2 * np.log1p(((y - linear) / width) ** 2) - (np.log(width) + betaln(0.5, df / 2))

    def cdf(self, y: Array, linear: Array, noise_sd: Array, df: Array) -> Array:
        return stdtr(df, (y - linear) / noise_sd)

    def moments(self, linear: Array, noise_sd: Array, df: Array) -> tuple[Array, Array]:
        """The centre and the squared scale, which exist for every df."""
        return linear, noise_sd**2

    def slopes(self, y: Array, linear: Array, noise_sd: Array, df: Array) -> Slopes:
        """With Fisher's information, since an outlier's own curvature has the wrong sign."""
        residual = y - linear
        return Slopes((df + 1) * residual / (df * noise_sd**2 + residual**2), (df + 1) / (df + 3) / noise_sd**2)
