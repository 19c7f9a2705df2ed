"""Families that report other variables than each predictor's coefficients."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mmlppl.arrays import Array, Draws
from mmlppl.likelihoods.base import Likelihood
from mmlppl.priors import Scale

type Coords = dict[str, list[str]]


@dataclass(frozen=True, repr=False)
class Reparameterised(Likelihood):
    """Its predictors have intercepts with their own priors. Its fields are what it has learnt from the response."""

    @property
    def parameters(self) -> Mapping[str, Scale]:
        return {}

    @property
    @abstractmethod
    def null_predictors(self) -> Array:
        """Each linear predictor's value in a fit that has no terms."""

    @abstractmethod
    def list_variables(self, terms: list[str]) -> dict[str, Coords]:
        """``terms`` are the design's labels, which start with the intercept's."""

    @abstractmethod
    def build_variables(self, coefs: Sequence[Any], ancillary: Any) -> dict[str, Any]:
        """From each predictor's coefficients: as arrays with the draws first, or as PyMC variables."""

    @abstractmethod
    def invert_variables(self, draws: Draws) -> tuple[list[Array], Array | None]:
        """Return the arguments of ``build_variables``."""


@dataclass(frozen=True, repr=False)
class Labelled(Reparameterised):
    """The response is one of ``levels``, which have the proportions ``shares`` in the training rows."""

    levels: tuple[str, ...] = ()
    shares: tuple[float, ...] = ()
    values: tuple[float, ...] = ()
    """The ascending whole numbers that stand for the levels: the labels themselves if they are such numbers."""

    discrete: ClassVar[bool] = True

    @abstractmethod
    def compute_probabilities(self, linear: Array, *args: Any, **parameters: Any) -> Array:
        """The first axis is of the levels."""

    def get_codes(self, y: Array) -> Array:
        """Return the index of each row's level, as a vector."""
        return np.searchsorted(self.values, np.ravel(y)).clip(max=len(self.values) - 1)

    def distribution(self, linear: Array, **parameters: Any) -> Any:
        raise NotImplementedError("SciPy has no such distribution: see compute_probabilities.")

    def encode_for_pymc(self, y: Array) -> Array:
        return self.get_codes(y)

    def allows(self, y: Array, linear: Array, **parameters: Any) -> Array:
        return np.isin(y, self.values)

    def cdf(self, y: Array, linear: Array, **parameters: Any) -> Array:
        pairs = zip(self.values, self.compute_probabilities(linear, **parameters), strict=True)
        return np.minimum(sum(probability * (value <= y) for value, probability in pairs), 1)

    def moments(self, linear: Array, **parameters: Any) -> tuple[Array, Array]:
        powers = np.array(self.values) ** np.array([[1], [2]])
        mean, mean_square = np.tensordot(powers, self.compute_probabilities(linear, **parameters), 1)
        return mean, np.maximum(mean_square - mean**2, 0)

    def sample(self, linear: Array, rng: np.random.Generator, **parameters: Any) -> Array:
        cumulative = self.compute_probabilities(linear, **parameters)[:-1].cumsum(axis=0)
        return np.array(self.values)[(cumulative < rng.random(linear.shape)).sum(axis=0)]
