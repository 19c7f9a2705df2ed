"""Results of a family's inference methods: exact posteriors, reference statistics and point estimates."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from mmlppl.arrays import Array, Draws
from mmlppl.core.prediction import Prediction
from mmlppl.errors import ModelError
from mmlppl.tables.table import Table

type State = dict[str, Any]
"""Plain data and arrays, as stored in a saved fit."""

TAIL_PROBABILITIES = (0.05, 0.95)


class Variable(NamedTuple):
    """A posterior variable's dimensions, each with its labels."""

    name: str
    coords: dict[str, list[Any]] = {}  # noqa: RUF012
    summarised: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.coords.values()))

    @property
    def labels(self) -> list[str]:
        """ArviZ's names for its entries, such as ``coef[x]``."""
        if not self.coords:
            return [self.name]
        return [f"{self.name}[{', '.join(map(str, entry))}]" for entry in product(*self.coords.values())]


class Request(NamedTuple):
    """Options for an inference method that does not use MCMC."""

    method: str = "auto"
    """``"auto"`` accepts a fast method, ``"exact"`` an exact one, and ``"check"`` requests maximum accuracy."""
    seed: int = 0
    n_draws: int = 4000

    def create_rng(self, stream: int = 0) -> np.random.Generator:
        return np.random.default_rng([self.seed, 7, stream])


class Scores(NamedTuple):
    """Pointwise scores of the training rows, on the observed scale."""

    loo: Array
    """NaN where the estimate is unreliable."""
    excess: Array
    """``lppd - loo``, or ``lppd`` where ``loo`` is NaN. It is small, so it can be stored in single precision."""
    variance: Array
    """The posterior variance of the log likelihood, which is WAIC's penalty."""
    error: float = 0.0
    """The Monte Carlo standard error of the total of ``loo``."""
    reason: str | None = None
    """Why some of ``loo`` is NaN, with ``{rows}`` standing for those rows. None means an improper posterior."""

    @classmethod
    def from_lppd(cls, loo: Array, lppd: Array, variance: Array, error: float = 0.0) -> Scores:
        return cls(loo, lppd - np.nan_to_num(loo), variance, error)

    @property
    def lppd(self) -> Array:
        """The log posterior predictive density."""
        return np.nan_to_num(self.loo) + self.excess


class Moments(NamedTuple):
    mean: Array
    sd: Array
    quantiles: Array
    """One row per probability."""

    @classmethod
    def concatenate(cls, parts: Sequence[Moments]) -> Moments:
        return cls(*(np.concatenate(field_values, axis=-1) for field_values in zip(*parts, strict=True)))


class Expectation(NamedTuple):
    """A function of the draws whose posterior mean is known."""

    quantity: str
    statistic: str
    values: Array
    exact: float


class ReferenceStatistics(NamedTuple):
    """Exact posterior statistics of some quantities, with those quantities' ``values`` in the draws under test."""

    labels: list[str]
    values: Array
    moments: Moments
    """With quantiles at ``TAIL_PROBABILITIES``. A NaN sd means that the tails are too heavy to test moments."""
    correlation: Array
    """The correlation matrix of the leading quantities."""
    predictive: list[Expectation]
    cdf: Callable[[int, Array], Array]
    """The cdf of one quantity, selected by its index in ``labels``."""
    effective_size: float = np.inf
    """The number of independent draws that would give the same accuracy."""


@dataclass(frozen=True)
class PointEstimate:
    """A point estimate."""

    params: Draws
    """As a single draw."""
    log_likelihood: float
    n_parameters: int = 0
    notes: tuple[str, ...] = ()
    extras: dict[str, Callable[[], Any]] = field(default_factory=dict)
    """Further results by name, each computed when called."""

    def require_bounded(self) -> PointEstimate:
        """Return ``self``. Raise ``ModelError`` with the last note if the likelihood is unbounded."""
        if not np.isfinite(self.log_likelihood):
            raise ModelError(self.notes[-1])
        return self

    def compute_information_criteria(self, n_rows: int) -> tuple[float, float]:
        """Return AIC and BIC, which are NaN if the likelihood is unbounded."""
        deviance = -2 * self.log_likelihood if np.isfinite(self.log_likelihood) else np.nan
        return deviance + 2 * self.n_parameters, float(deviance + self.n_parameters * np.log(n_rows))


class Reference(ABC):
    """The exact posterior statistics that a sampler is tested against."""

    error = 0.0
    """The standard error of ``log_evidence``."""

    @property
    @abstractmethod
    def log_evidence(self) -> float: ...

    @abstractmethod
    def compute_scores(self) -> Scores: ...

    @abstractmethod
    def compute_reference_statistics(self, draws: Draws) -> ReferenceStatistics: ...


class Exact(Reference):
    """A complete posterior computed without MCMC."""

    method = "closed form"
    route = "exact"
    effective_size = np.inf

    @abstractmethod
    def compute_moments(self, variables: Sequence[Variable], probabilities: Array) -> Moments:
        """Return the moments and quantiles of every entry of ``variables``."""

    def get_state(self) -> State:
        """Return the state from which the ``Problem`` restores this solution."""
        return {}

    @abstractmethod
    def sample(self, count: int, rng: np.random.Generator) -> Draws: ...

    @abstractmethod
    def predict(self, table: Table) -> Prediction: ...


def flatten_draws(variables: Sequence[Variable], draws: Draws) -> Array:
    """Return a matrix with one row per draw and one column per entry of each variable."""
    return np.column_stack(
        [draws[variable.name].reshape(len(draws[variable.name]), len(variable.labels)) for variable in variables]
    )
