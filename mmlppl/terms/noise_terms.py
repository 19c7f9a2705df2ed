"""The terms of a noise formula under ``correlation=``. As hyperparameters they leave the other effects Gaussian."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mmlppl.arrays import LOG_2PI, Array, Draws
from mmlppl.terms.base import DenseTerm, UnitsBuilder
from mmlppl.terms.coverage import Coverage
from mmlppl.terms.hyperparameters import Hyperparameter, Values
from mmlppl.terms.predictor import LinearPredictor

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


class _LogNormal(NamedTuple):
    """A hyperparameter's entry is N(0, sd²)."""

    sd: float

    @property
    def kernel(self) -> _LogNormal:
        return self

    def log_density(self, entries: Array) -> Array:
        return -((entries / self.sd) ** 2 + LOG_2PI) / 2 - np.log(self.sd)

    def sample(self, rng: np.random.Generator, size: int) -> Array:
        return rng.lognormal(0, self.sd, size)


@dataclass(frozen=True)
class NoiseTerms(DenseTerm):
    """It has no effects. ``loadings`` lead from its hyperparameters to the predictor's working weights."""

    loadings: Array = field(default_factory=lambda: np.empty((0, 0)))
    sd: float = 1.0

    @classmethod
    def from_predictor(cls, predictor: LinearPredictor) -> NoiseTerms | None:
        if predictor.hyperparameter_sd is None or not (loadings := predictor.design.directions).size:
            return None
        return cls("terms", predictor.name, loadings[:, :0], [], loadings=loadings, sd=predictor.hyperparameter_sd)

    @property
    def key(self) -> str:
        return f"{self.predictor_name}::terms"

    @property
    def hyperparameters(self) -> list[Hyperparameter]:
        return [Hyperparameter(self.key, (_LogNormal(self.sd),) * self.loadings.shape[1]), *super().hyperparameters]

    def compute_weights(self, values: Values) -> Array:
        return values[self.key] @ self.loadings.T

    def read_pymc_values(self, variables: Draws) -> Values:
        return {self.key: variables[self.key]}

    def add_to_pymc(self, predictor: LinearPredictor, build_units: UnitsBuilder) -> tuple[Coverage, TensorVariable]:
        import pymc as pm

        coverage = Coverage.from_terms(predictor.design, {"term": self.loadings})
        return coverage, pm.Deterministic("terms", self.sd * pm.Normal("standard", shape=self.loadings.shape[1]))
