"""What a likelihood supplies. Two methods are needed; the others have defaults, which a family may speed up."""

from __future__ import annotations  # inspect.signature must not evaluate names that are imported lazily

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from mmlppl.arrays import Array
from mmlppl.priors import InverseGamma, Scale, format_parameter, validate_scale

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

STEP = 1e-4
"""For derivatives by central differences."""
_GAUSSIAN_NOISE_INFORMATION = 2.0


class Distribution(Protocol):
    """The part of a frozen ``scipy.stats`` distribution that is used, beside ``logpdf`` or ``logpmf``."""

    def cdf(self, x: Array) -> Array: ...
    def logsf(self, x: Array) -> Array: ...
    def isf(self, q: Array) -> Array: ...
    def mean(self) -> Array: ...
    def var(self) -> Array: ...
    def rvs(self, size: tuple[int, ...], random_state: np.random.Generator) -> Array: ...


class Slopes(NamedTuple):
    """The log density's derivative, and a positive stand-in for minus its second derivative."""

    score: Array
    information: Array


class ParameterDerivatives(NamedTuple):
    score: Array
    information: Array | float
    cross_information: Array | float = 0.0
    """Between the parameter's logarithm and the linear predictor."""


class Derivatives(NamedTuple):
    """In K predictors. The rows follow the first axis of ``scores``, and the first two of ``information``."""

    scores: Array
    information: Array

    def append_predictor(self, score: Array, information: Array | float, cross: Array | float = 0.0) -> Derivatives:
        """``cross`` is the information that it shares with the first predictor."""
        extended = np.pad(self.information, [(0, 1), (0, 1), *[(0, 0)] * (self.scores.ndim - 1)])
        extended[-1, -1], extended[0, -1], extended[-1, 0] = information, cross, cross
        return Derivatives(np.array([*self.scores, np.broadcast_to(score, self.scores.shape[1:])]), extended)


class AncillaryPrior(NamedTuple):
    """A family's vector parameter is ``mean + root @ standard``. Its methods take it with the entries first."""

    mean: Array
    root: Array


@dataclass(frozen=True, repr=False)
class Likelihood(ABC):
    """y ~ distribution(linear predictor, parameters), independently in each row.

    A subclass gives the distribution twice, in SciPy and in PyMC, and ``check`` tests that the two agree. Each
    method takes the positive ``parameters`` by name, as arrays that broadcast with ``linear``.

    Attributes
    ----------
    link : "identity", "log", "logit", "probit" or "cloglog"
        From the response's mean to the linear predictor. The default priors follow it.
    discrete : bool
        Whether the response holds whole numbers, which have probabilities rather than densities.
    parameters : dict
        A scale prior or a known value for each parameter. By default these are the dataclass's fields.
    support : str
        What the response must be, as an error says it.

    Examples
    --------
    >>> from scipy import stats
    >>> class Exponential(mp.Likelihood):
    ...     link = "log"
    ...
    ...     def distribution(self, linear):
    ...         return stats.expon(scale=np.exp(linear))
    ...
    ...     def to_pymc(self, linear):
    ...         import pymc as pm
    ...
    ...         return pm.Exponential.dist(scale=pm.math.exp(linear))
    >>> mp.fit(mp.Regression("wait ~ 1", family=Exponential()), {"wait": [0.4, 2.5, 1.1, 0.2, 3.0]}).n_rows
    5
    """

    link: ClassVar[str] = "identity"
    discrete: ClassVar[bool] = False
    support: ClassVar[str] = "a value that the family can take"
    has_noise: ClassVar[bool] = False
    """Whether the methods also take each row's ``noise_sd``, as in a location-scale family."""
    has_trials: ClassVar[bool] = False
    """Whether they take each row's ``trials``."""
    binary: ClassVar[bool] = False
    """Whether the response is one of two labels, and predictions are of its probability."""
    conjugate: ClassVar[bool] = False
    """Whether the coefficients have a closed form given the scales."""
    is_symmetric: ClassVar[bool] = False
    """Whether the distribution is symmetric about the linear predictor."""
    heavy_tailed: ClassVar[bool] = False
    """Whether a new observation may have no variance, and the posterior several modes."""

    statistic: ClassVar[str] = "mean"
    """What the first of ``moments`` is."""
    ratio_name: ClassVar[str | None] = None
    """What the exponential of a coefficient is called under the family's own link, if not by the link's name."""
    couples_parameters: ClassVar[bool] = False
    """Whether the estimate of the coefficients moves with the parameters, as it does under censoring."""
    has_pymc_distribution: ClassVar[bool] = True
    """Otherwise the textbook form has ``log_density_graph`` as a potential."""

    def __post_init__(self) -> None:
        for name, value in self.parameters.items():
            if value is None and type(self).resolve_defaults is not Likelihood.resolve_defaults:
                continue
            scale = validate_scale(f"{type(self).__name__}'s {name}", value, tunable=False)
            if name in vars(self):
                object.__setattr__(self, name, scale)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={format_parameter(value)}" for name, value in self.parameters.items() if value)
        return f"{type(self).__name__}({arguments})"

    @property
    def parameters(self) -> Mapping[str, Scale]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def dispersion_parameter(self) -> str | None:
        """The name of the parameter whose logarithm ``dispersion=`` models."""
        return next((name for name in ("shape", "precision") if name in self.parameters), None)

    @property
    def ancillary_prior(self) -> AncillaryPrior | None:
        """If there is one, the methods also take ``ancillary``."""
        return None

    def resolve_defaults(self, y: Array, linear: Array) -> Self:
        """Return a copy with a prior for each parameter that is None. ``linear`` is a fit that has no terms."""
        return self

    @abstractmethod
    def distribution(self, linear: Array, *args: Any, **parameters: Any) -> Distribution:
        """A frozen ``scipy.stats`` distribution."""

    @abstractmethod
    def to_pymc(self, linear: TensorVariable, *args: Any, **parameters: Any) -> TensorVariable:
        """The same distribution in PyMC, unnamed, as ``pm.Poisson.dist(...)`` gives it."""

    def log_density(self, y: Array, linear: Array, *args: Any, **parameters: Any) -> Array:
        distribution = self.distribution(linear, **parameters)
        return getattr(distribution, "logpmf" if self.discrete else "logpdf")(y)

    def log_density_graph(self, y: TensorVariable, linear: TensorVariable, **parameters: Any) -> TensorVariable:
        import pymc as pm

        return pm.logp(self.to_pymc(linear, **parameters), y)

    def log_cdf_graph(self, y: TensorVariable, linear: TensorVariable, **parameters: Any) -> TensorVariable:
        import pymc as pm

        return pm.logcdf(self.to_pymc(linear, **parameters), y)

    def log_sf_graph(self, y: TensorVariable, linear: TensorVariable, **parameters: Any) -> TensorVariable:
        import pymc as pm

        return pm.logccdf(self.to_pymc(linear, **parameters), y)

    def encode_for_pymc(self, y: Array) -> Array:
        return y.astype(int) if self.discrete else y

    def total_log_density(self, y: Array, linear: Array, **parameters: Any) -> Array:
        """``log_density`` summed over the rows, which run along the first axis."""
        return self.log_density(y, linear, **parameters).sum(axis=0)

    def compute_log_zero(self, linear: Array, *args: Any, **parameters: Any) -> Array:
        """Return the log probability of a count of zero."""
        return self.log_density(np.zeros((len(linear), 1)[: linear.ndim], linear.dtype), linear, **parameters)

    def cdf(self, y: Array, linear: Array, *args: Any, **parameters: Any) -> Array:
        return self.distribution(linear, **parameters).cdf(y)

    def log_cdf(self, y: Array, linear: Array, *args: Any, **parameters: Any) -> Array:
        with np.errstate(divide="ignore"):
            return np.log(self.cdf(y, linear, **parameters))

    def log_sf(self, y: Array, linear: Array, *args: Any, **parameters: Any) -> Array:
        """The log probability of a value above ``y``."""
        if self.is_symmetric:
            return self.log_cdf(-y, -linear, **parameters)
        return self.distribution(linear, **parameters).logsf(y)

    def moments(self, linear: Array, *args: Any, **parameters: Any) -> tuple[Array, Array]:
        """The mean and the variance."""
        distribution = self.distribution(linear, **parameters)
        return distribution.mean(), distribution.var()

    def sample(self, linear: Array, rng: np.random.Generator, **parameters: Any) -> Array:
        return self.distribution(linear, **parameters).rvs(size=linear.shape, random_state=rng)

    def slopes(self, y: Array, linear: Array, *args: Any, **parameters: Any) -> Slopes:
        """In the linear predictor. They only guide the search for the posterior, so they need not be exact."""
        below, middle, above = (self.log_density(y, linear + step, **parameters) for step in (-STEP, 0, STEP))
        score = (above - below) / (2 * STEP)
        return Slopes(score, np.maximum((2 * middle - above - below) / STEP**2, 1e-6 + 1e-3 * np.abs(score)))

    def compute_parameter_derivatives(
        self, y: Array, linear: Array, name: str, **parameters: Any
    ) -> ParameterDerivatives:
        """With respect to the logarithm of the parameter ``name``. Used only for Newton steps and proposals."""
        below, middle, above = (
            self.log_density(y, linear, **parameters | {name: parameters[name] * np.exp(step)})
            for step in (-10 * STEP, 0, 10 * STEP)
        )
        score = (above - below) / (20 * STEP)
        if name == "noise_sd":
            return ParameterDerivatives(score, _GAUSSIAN_NOISE_INFORMATION)
        # One row's curvature may be negative, so all rows share the mean. The lower bound limits a step to 1.
        curvature = np.mean(2 * middle - above - below, axis=0) / (10 * STEP) ** 2
        return ParameterDerivatives(score, np.fmax(curvature, np.abs(score.mean(axis=0)) + 1e-4))

    def compute_derivatives(self, y: Array, linear: Array, names: Sequence[str], **parameters: Any) -> Derivatives:
        """In ``linear``, and then in the predictor of each of the arguments ``names``."""
        score, information, _ = np.broadcast_arrays(*self.slopes(y, linear, **parameters), linear)
        derivatives = Derivatives(score[None], information[None, None])
        for name in names:
            derivatives = derivatives.append_predictor(
                *self.compute_parameter_derivatives(y, linear, name, **parameters)
            )
        return derivatives

    def allows(self, y: Array, linear: Array, **parameters: Any) -> Array:
        """Which values the response can take."""
        with np.errstate(all="ignore"):
            return np.isfinite(self.log_density(y, linear, **parameters))


def build_precision_prior(null_dispersion: float) -> InverseGamma:
    """For a parameter that divides the variance. The relative sd is then about uniform, up to twice the null fit's."""
    return InverseGamma(0.25, (4 * float(np.clip(null_dispersion, 1e-12, 1e3))) ** -2)


def sum_logs(values: Array) -> Array:
    """Return the column sums of the logarithms. A product of 16 values needs one, unless it leaves float's range."""
    batched_count = len(values) // 16 * 16
    with np.errstate(all="ignore"):
        logs = np.log(values[:batched_count].reshape(16, batched_count // 16, values.shape[1]).prod(axis=0))
        if not np.abs(logs).max(initial=0) < 700:
            return np.log(values).sum(axis=0)
        return logs.sum(axis=0) + np.log(values[batched_count:]).sum(axis=0)


def is_count(y: Array) -> Array:
    return (y >= 0) & (y == np.floor(y))
