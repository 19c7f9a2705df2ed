"""The Laplace prior, whose mode is the lasso."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from mmlppl.errors import ModelError
from mmlppl.priors.coefficients import Blocks, CoefficientPrior, Columns, Units
from mmlppl.priors.scales import Scale, create_scale_variable, validate_scale, widen_scale

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


@dataclass(frozen=True, repr=False)
class Laplace(CoefficientPrior):
    """Each coefficient has density exp(-|coef| / scale) / (2 scale).

    Parameters
    ----------
    scale : float or scale prior
        With a scale prior it is estimated, as ``coef_sd``.
    times_noise : bool
        Multiply the scale by the noise sd. That is Park and Casella's Bayesian lasso, with λ = 1 / scale.

    Examples
    --------
    >>> lasso = mp.Regression("y ~ 0 + a + b", prior=mp.Laplace(1), noise=1)
    >>> mp.map_estimate(lasso, {"a": [1, 0], "b": [0, 1], "y": [3, 0.5]}).params["coef"].round(2).tolist()
    [2.0, 0.0]
    """

    scale: Scale
    times_noise: bool = False

    def __post_init__(self) -> None:
        self._set("scale", validate_scale("Laplace's scale", self.scale, tunable=False))
        if not isinstance(self.times_noise, bool):
            raise ModelError(f"Laplace's times_noise must be True or False, not {self.times_noise!r}.")

    def build_blocks(self, columns: Columns) -> Blocks:
        return Blocks(scale=self.scale, unit="noise_sd" if self.times_noise else "one", power=1)

    def coefficients_to_pymc(self, columns: Columns, units: Units) -> TensorVariable:
        import pymc as pm

        scale = create_scale_variable("coef_sd", self.scale)
        return pm.Laplace(columns.name, 0, scale * units.noise_sd if self.times_noise else scale, dims=columns.dim)

    def widened(self, factor: float) -> Self:
        return replace(self, scale=widen_scale(self.scale, factor))
