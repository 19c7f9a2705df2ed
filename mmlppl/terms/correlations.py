"""Structures of correlated Gaussian noise. A row depends on a few *neighbours* in its series, and on no other rows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from mmlppl.arrays import Array, Draws
from mmlppl.errors import ModelError
from mmlppl.formulas.correlation import STEP_TOLERANCE
from mmlppl.priors import Beta
from mmlppl.terms.groups import apply_partial_correlations, read_partial_correlations
from mmlppl.terms.hyperparameters import Hyperparameter

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

NAME = "noise_corr"


class NoiseStructure(ABC):
    """Its methods take ``correlations``, the values of the variable ``noise_corr``, with the draws first."""

    is_stationary: ClassVar[bool]
    """Whether a correlation depends only on the difference between two positions."""
    reach: int
    """The number of rows on one side that make a row independent of the rest."""

    @property
    @abstractmethod
    def hyperparameter(self) -> Hyperparameter: ...

    @property
    def coords(self) -> dict[str, list[str]]:
        return {}

    @abstractmethod
    def build_correlations(self, half_log_odds: Array) -> Array:
        """From the hyperparameter's entries."""

    @abstractmethod
    def correlate(self, correlations: Array, first: Array, second: Array) -> Array:
        """Return the correlation between positions, for each draw."""

    @abstractmethod
    def add_to_pymc(self, standardised: TensorVariable, series: Array, positions: Array) -> TensorVariable:
        """Add the variables to the model in context, and return the log density of the ``standardised`` noise."""

    @abstractmethod
    def read_pymc_values(self, variables: Draws) -> Array:
        """Return the hyperparameter's entries."""


@dataclass(frozen=True)
class Autoregressive(NoiseStructure):
    """The correlation is ρ ** lag, and ρ is uniform. It can be negative only if the lags are whole steps."""

    is_regular: bool
    known: float | None = None

    is_stationary: ClassVar[bool] = True
    reach = 1

    def __post_init__(self) -> None:
        if self.known is not None and self.known <= 0 and not self.is_regular:
            raise ModelError(f"The times are irregular, so noise_corr must be above 0, not {self.known:g}.")

    @property
    def _lower_bound(self) -> float:
        return -1.0 if self.is_regular else 0.0

    def _compute_half_log_odds(self, correlations: Array) -> Array:
        return np.log((correlations - self._lower_bound) / (1 - correlations)) / 2

    @property
    def hyperparameter(self) -> Hyperparameter:
        if self.known is None:
            return Hyperparameter(NAME, (Beta(1, 1),))
        return Hyperparameter(NAME, (float(np.exp(self._compute_half_log_odds(np.array(self.known)))),))

    def build_correlations(self, half_log_odds: Array) -> Array:
        return self._lower_bound + (1 - self._lower_bound) * (1 + np.tanh(half_log_odds[:, 0].clip(-15, 15))) / 2

    def compute_lags(self, first: Array, second: Array) -> Array:
        lags = np.abs(first - second)
        is_whole = self.is_regular & (lags > 0.5) & (np.abs(lags - lags.round()) < 2 * STEP_TOLERANCE)
        return np.where(is_whole, lags.round(), lags)

    def correlate(self, correlations: Array, first: Array, second: Array) -> Array:
        lags = self.compute_lags(first, second)  # later rows may be off the steps of the first ones
        return np.power.outer(np.abs(correlations), lags) * np.cos(np.pi * np.multiply.outer(correlations < 0, lags))

    def add_to_pymc(self, standardised: TensorVariable, series: Array, positions: Array) -> TensorVariable:
        import pymc as pm
        import pytensor.tensor as pt

        rho = pm.Uniform(NAME, self._lower_bound, 1) if self.known is None else pt.constant(np.float64(self.known))
        order = np.lexsort((positions, series))
        lags = self.compute_lags(positions[order[1:]], positions[order[:-1]])
        is_pair = np.diff(series[order]) == 0
        decays = pt.concatenate([pt.zeros(1), is_pair * rho ** np.where(is_pair, lags, 1)])
        innovations = pm.Normal.dist(decays * standardised[np.roll(order, 1)], pt.sqrt(1 - decays**2))
        return pm.logp(innovations, standardised[order]).sum()

    def read_pymc_values(self, variables: Draws) -> Array:
        return self._compute_half_log_odds(np.reshape(variables[NAME] if self.known is None else self.known, (-1, 1)))


@dataclass(frozen=True)
class Unstructured(NoiseStructure):
    """Each pair of visits has its own correlation, and the matrix is uniform: LKJ(1)."""

    levels: tuple[str, ...]

    is_stationary: ClassVar[bool] = False

    @property
    def reach(self) -> int:  # type: ignore[override]
        return len(self.levels) - 1

    @property
    def _pairs(self) -> list[tuple[int, int]]:
        return [(row, column) for row in range(len(self.levels)) for column in range(row)]

    @property
    def hyperparameter(self) -> Hyperparameter:
        shapes = ((len(self.levels) - column) / 2 for _, column in self._pairs)
        return Hyperparameter(NAME, tuple(Beta(shape, shape) for shape in shapes))

    @property
    def coords(self) -> dict[str, list[str]]:
        return {"visit_pair": [f"{self.levels[column]}, {self.levels[row]}" for row, column in self._pairs]}

    def build_correlations(self, half_log_odds: Array) -> Array:
        identities = np.tile(np.eye(len(self.levels)), (len(half_log_odds), 1, 1))
        roots = apply_partial_correlations(identities, self._pairs, half_log_odds.clip(-8, 8))
        return (roots @ roots.mT)[:, *np.transpose(self._pairs)]

    def correlate(self, correlations: Array, first: Array, second: Array) -> Array:
        row, column = np.maximum(first, second).astype(int), np.minimum(first, second).astype(int)
        indices = np.where(row == column, -1, row * (row - 1) // 2 + column)
        return np.pad(correlations, ((0, 0), (0, 1)), constant_values=1)[:, indices]

    def add_to_pymc(self, standardised: TensorVariable, series: Array, positions: Array) -> TensorVariable:
        import pymc as pm
        import pytensor.tensor as pt

        root = pm.LKJCorr(f"{NAME}_root", n=len(self.levels), eta=1)
        matrix, total = root @ root.T, pt.zeros(())
        pm.modelcontext(None).add_coords(self.coords)
        pm.Deterministic(NAME, matrix[*np.transpose(self._pairs)], dims=tuple(self.coords))
        rows = np.full((series.max() + 1, len(self.levels)), -1)
        rows[series, positions.astype(int)] = np.arange(len(series))
        for pattern in np.unique(rows >= 0, axis=0):
            if len(visits := np.flatnonzero(pattern)):
                values = standardised[rows[((rows >= 0) == pattern).all(axis=1)][:, visits]]
                total += pm.logp(pm.MvNormal.dist(np.zeros(len(visits)), matrix[visits][:, visits]), values).sum()
        return total

    def read_pymc_values(self, variables: Draws) -> Array:
        return read_partial_correlations(variables[f"{NAME}_root"].reshape(-1, len(self.levels), len(self.levels)))
