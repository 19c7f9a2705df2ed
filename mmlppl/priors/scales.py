"""Priors on a positive scale."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from math import inf, lgamma, log, pi, sqrt
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from mmlppl.arrays import Array
from mmlppl.errors import ModelError
from mmlppl.priors.base import SCALE_BOUNDS, SHAPE_BOUNDS, VARIANCE_BOUNDS, Prior

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


class Kernel(NamedTuple):
    """The coefficients of a log scale's log density, so that one compiled graph supports every prior.

    With r = log scale − centre it is  constant + slope r − knee log(1 + e²ʳ) − upper e²ʳ − lower e⁻²ʳ.
    """

    constant: float = 0.0
    centre: float = 0.0
    slope: float = 0.0
    knee: float = 0.0
    upper: float = 0.0
    lower: float = 0.0
    power: float = 1.0
    """The prior is declared on this power of the scale. 0 means the logarithm."""

    def log_density(self, log_scale: Array) -> Array:
        relative = log_scale - self.centre
        total = self.constant + self.slope * relative
        if self.knee:
            total = total - self.knee * np.logaddexp(0, 2 * relative)
        if self.upper:
            total = total - self.upper * np.exp(2 * relative)
        if self.lower:
            total = total - self.lower * np.exp(-2 * relative)
        return total


class ScalePrior(Prior, ABC):
    improper: ClassVar[bool] = False

    @property
    @abstractmethod
    def kernel(self) -> Kernel: ...

    @abstractmethod
    def to_pymc(self, name: str, **options: Any) -> TensorVariable:
        """Add the scale to the PyMC model in context."""

    def sample(self, rng: np.random.Generator, size: int | None = None) -> Array | float:
        raise ModelError(f"{self!r} is improper, so nothing can be drawn from it. Use a proper prior.")

    @property
    def typical(self) -> float | None:
        """A representative scale, or None if the prior is improper."""
        return None

    def log_density(self, log_scale: Array) -> Array:
        """The log density of the scale's logarithm."""
        return self.kernel.log_density(log_scale)

    def compute_log_declared_density(self, log_scale: Array) -> Array:
        """The log density of the scale, or of its square if it is declared on that, up to a constant."""
        return self.log_density(log_scale) - (self.kernel.power or 1) * log_scale

    @property
    def powers(self) -> tuple[float, float]:
        """(a, b) such that the density of the logarithm behaves as scale**a near 0 and as scale**-b near infinity."""
        kernel = self.kernel
        return inf if kernel.lower else kernel.slope, inf if kernel.upper else 2 * kernel.knee - kernel.slope


class _HalfDistribution(ScalePrior):
    scale: float

    def widened(self, factor: float) -> Self:
        return replace(self, scale=self.scale * factor)  # type: ignore[call-arg]

    @property
    def typical(self) -> float:
        return self.scale


@dataclass(frozen=True, repr=False)
class HalfNormal(_HalfDistribution):
    """The scale is |N(0, scale²)|.

    Parameters
    ----------
    scale : float
        In the units of the sd that it describes.

    Examples
    --------
    >>> mp.Regression("y ~ x", noise=mp.HalfNormal(2)).noise
    HalfNormal(scale=2)
    """

    scale: float

    def __post_init__(self) -> None:
        self._set_positive("scale")

    @property
    def kernel(self) -> Kernel:
        return Kernel(constant=log(2 / pi) / 2, centre=log(self.scale), slope=1, upper=0.5)

    def to_pymc(self, name: str, **options: Any) -> TensorVariable:
        import pymc as pm

        return pm.HalfNormal(name, self.scale, **options)

    def sample(self, rng: np.random.Generator, size: int | None = None) -> Array | float:
        return np.abs(rng.normal(0, self.scale, size))


@dataclass(frozen=True, repr=False)
class HalfStudentT(_HalfDistribution):
    """The scale is |Student-t(df, 0, scale)|. With ``df=1`` this is the half-Cauchy.

    Parameters
    ----------
    df : float
        The degrees of freedom. Fewer give a heavier tail.
    scale : float
        In the units of the sd that it describes.

    Examples
    --------
    >>> mp.Regression("y ~ (1 | g)", group_sd=mp.HalfStudentT(3, 10)).group_sd
    HalfStudentT(df=3, scale=10)
    """

    df: float
    scale: float

    def __post_init__(self) -> None:
        self._set_positive("df", bounds=SHAPE_BOUNDS)
        self._set_positive("scale")

    @property
    def kernel(self) -> Kernel:
        constant = log(2) + lgamma((self.df + 1) / 2) - lgamma(self.df / 2) - log(pi) / 2
        return Kernel(constant=constant, centre=log(self.scale * sqrt(self.df)), slope=1, knee=(self.df + 1) / 2)

    def to_pymc(self, name: str, **options: Any) -> TensorVariable:
        import pymc as pm

        return pm.HalfStudentT(name, nu=self.df, sigma=self.scale, **options)

    def sample(self, rng: np.random.Generator, size: int | None = None) -> Array | float:
        return np.abs(self.scale * rng.standard_t(self.df, size))


@dataclass(frozen=True, repr=False)
class InverseGamma(ScalePrior):
    """The *square* of the scale is InverseGamma(shape, scale).

    Parameters
    ----------
    shape, scale : float
        The variance v has a density proportional to v^(−shape − 1) exp(−scale / v).

    Examples
    --------
    >>> mp.Regression("y ~ x", noise=mp.InverseGamma(3, 2)).noise
    InverseGamma(shape=3, scale=2)
    """

    shape: float
    scale: float

    def __post_init__(self) -> None:
        self._set_positive("shape", bounds=SHAPE_BOUNDS)
        self._set_positive("scale", bounds=VARIANCE_BOUNDS)

    @property
    def kernel(self) -> Kernel:
        constant, centre = log(2) - lgamma(self.shape), log(self.scale) / 2
        return Kernel(constant=constant, centre=centre, slope=-2 * self.shape, lower=1, power=2)

    def to_pymc(self, name: str, **options: Any) -> TensorVariable:
        import pymc as pm

        variance = pm.InverseGamma(f"{name}_squared", alpha=self.shape, beta=self.scale, **options)
        return pm.Deterministic(name, pm.math.sqrt(variance), dims=options.get("dims"))

    def sample(self, rng: np.random.Generator, size: int | None = None) -> Array | float:
        return np.sqrt(self.scale / rng.gamma(self.shape, size=size))

    def widened(self, factor: float) -> Self:
        return replace(self, scale=self.scale * factor**2)

    @property
    def typical(self) -> float:
        return sqrt(self.scale / self.shape)


@dataclass(frozen=True, repr=False)
class Jeffreys(ScalePrior):
    """Improper: the noise sd has density 1/sd. It gives no evidence.

    Examples
    --------
    >>> classical = mp.Regression("y ~ 1", prior=mp.Flat(), noise=mp.Jeffreys())
    >>> mp.fit(classical, {"y": [1.2, 2.9, 2.1, 3.8, 2.5]}).predict().mean[:1].round(2)
    array([2.5])
    """

    improper: ClassVar[bool] = True

    @property
    def kernel(self) -> Kernel:
        return Kernel(power=0)

    def to_pymc(self, name: str, **options: Any) -> TensorVariable:
        import pymc as pm

        return pm.Deterministic(name, pm.math.exp(pm.Flat(f"log_{name}", **options)))


Scale = float | ScalePrior | Literal["evidence"]
"""Fixed, estimated under a prior, or set by maximising the evidence."""


def validate_scale(argument: str, value: object, improper: bool = False, tunable: bool = True) -> Scale:
    """Validate ``value`` as a scale. ``argument`` is its name in error messages."""
    if isinstance(value, ScalePrior):
        if value.improper and not improper:
            raise ModelError(f"{argument} cannot be {value!r}: use a proper prior, such as HalfNormal(1).")
        return value
    if tunable and isinstance(value, str) and value == "evidence":
        return "evidence"
    if isinstance(value, Prior | str):
        evidence_option = ', "evidence"' if tunable else ""
        raise ModelError(
            f"{argument} must be a positive number{evidence_option} or a scale prior "
            f"(HalfNormal, HalfStudentT, InverseGamma), not {value!r}."
        )
    return SCALE_BOUNDS.require_value(argument, value)


def sample_scale(scale: Scale, rng: np.random.Generator) -> float:
    return float(scale.sample(rng) if isinstance(scale, ScalePrior) else scale)


def create_scale_variable(name: str, scale: Scale, **options: Any) -> TensorVariable:
    """Add ``scale`` to the PyMC model in context. A fixed scale is returned as a number."""
    return scale.to_pymc(name, **options) if isinstance(scale, ScalePrior) else np.float64(scale)


def widen_scale(scale: Any, factor: float) -> Any:
    """Multiply a scale prior, a fixed scale or a list of fixed scales by ``factor``."""
    if isinstance(scale, str):
        raise ModelError('A scale set by "evidence" has no width to vary.')
    return scale.widened(factor) if isinstance(scale, Prior) else np.multiply(scale, factor).tolist()
