"""Base classes for the families without predictors, which model numeric columns jointly."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy.special import ndtr

from mmlppl.arrays import Array, Draws, Rows, iter_row_blocks, log_sum_exp
from mmlppl.backend.forms import Tensor
from mmlppl.core.base import Model, Problem
from mmlppl.core.prediction import Prediction, Spread, invert_cdf
from mmlppl.errors import DataError, ModelError, format_list, require_count, require_probability, resolve_seed
from mmlppl.priors import Gaussian
from mmlppl.tables.observed import Observed
from mmlppl.tables.reading import Data, coerce_table
from mmlppl.tables.table import Table


@dataclass(frozen=True, repr=False)
class JointModel(Model):
    columns: Any
    k: int

    _MAIN_PRIOR: ClassVar[str]
    """The name of the prior field that sensitivity analysis rescales."""

    def __post_init__(self) -> None:
        columns = [self.columns] if isinstance(self.columns, str) else self.columns
        columns = tuple(columns) if hasattr(columns, "__iter__") else ()
        if not columns or not all(isinstance(name, str) for name in columns) or len(set(columns)) < len(columns):
            raise ModelError(f"columns must be a column's name or a list of different names, not {self.columns!r}.")
        object.__setattr__(self, "columns", columns)

    def list_required_columns(self, table: Table) -> list[str]:
        return list(self.columns)

    def extract_matrix(self, table: Table) -> Array:
        table = table.select_complete(self.columns, can_drop=False)
        return np.array([table.get_numbers(name) for name in self.columns]).T

    def extract_training_matrix(self, table: Table) -> Array:
        values = self.extract_matrix(table)
        if constant_columns := [
            name for name, value_range in zip(self.columns, np.ptp(values, axis=0), strict=True) if not value_range
        ]:
            raise DataError(
                f"{format_list(map(repr, constant_columns))} is the same in every row, so it has no density. "
                "Remove it from columns."
            )
        return values

    def build_observed(self, values: Array) -> Observed:
        return Observed(format_list(self.columns), values if len(self.columns) > 1 else values[:, 0])

    def widen_prior(self, factor: float, beyond: Model | None = None) -> Self:
        if beyond is not None:
            raise ModelError(f"{type(self).__name__} has no terms.")
        return replace(self, **{self._MAIN_PRIOR: getattr(self, self._MAIN_PRIOR).widened(factor)})

    def require_location_prior(self, argument: str) -> None:
        prior = getattr(self, argument)
        if prior is None:
            return
        if not isinstance(prior, Gaussian) or not isinstance(prior.sd, float | tuple | None):
            raise ModelError(f"{argument} must be a Gaussian with a known sd or cov, not {prior!r}.")
        if {len(parameter) for parameter in (prior.mean, prior.sd, prior.cov) if isinstance(parameter, tuple)} - {
            len(self.columns)
        }:
            raise ModelError(
                f"{argument} needs one value for all the columns, or one for each of {format_list(self.columns)}."
            )

    @abstractmethod
    def compute_log_densities(self, draws: Draws, values: Array) -> Array:
        """Return the log densities of ``values``, with shape (row, draw)."""

    @abstractmethod
    def get_marginals(self, draws: Draws) -> tuple[Array, Array, Array]:
        """Return each column's marginal mixture: weights, means and variances, with shape (draw, component, column)."""

    @abstractmethod
    def sample_rows(self, draws: Draws, draw_indices: Array, rng: np.random.Generator) -> Array:
        """Sample one row from each draw in ``draw_indices``."""


class JointProblem(Problem):
    model: JointModel

    def __init__(self, model: JointModel, table: Table, values: Array) -> None:
        self.model, self.table, self.values, self.observed = model, table, values, model.build_observed(values)

    def compute_log_likelihood(self, draws: Draws, rows: Rows) -> Array:
        return self.model.compute_log_densities(draws, self.values[rows])

    def simulate(self, draw: Draws, rng: np.random.Generator) -> dict[str, Array]:
        rows = self.model.sample_rows(draw, np.zeros(len(self.values), dtype=int), rng)
        return dict(zip(self.model.columns, rows.T, strict=True))


def get_mean_and_cholesky(prior: Gaussian, column_count: int) -> tuple[Array, Array]:
    """Return the mean of ``prior`` and the Cholesky factor of its covariance."""
    cholesky = np.diag(np.broadcast_to(prior.sd, column_count)) if prior.cov is None else np.linalg.cholesky(prior.cov)
    return np.broadcast_to(prior.mean, column_count).astype(float), cholesky


def create_location_variable(name: str, prior: Gaussian, column_count: int, dims: tuple[str, ...]) -> Tensor:
    import pymc as pm

    mean, cholesky = get_mean_and_cholesky(prior, column_count)
    if prior.cov is None:
        return pm.Normal(name, mean, np.diag(cholesky), dims=dims)
    return pm.MvNormal(name, mean, chol=cholesky, dims=dims)


class JointPrediction(Prediction):
    """The distribution of a new row. ``mean``, ``sd`` and the intervals have one column for each data column."""

    def __init__(self, model: JointModel, draws: Draws, table: Table) -> None:
        super().__init__(table.frame.index)
        self.model, self.draws, self.table, self.width = model, draws, table, len(model.columns)
        self.values, self.columns, self.has_values = model.extract_matrix(table), model.columns, True
        self.weights, self.means, self.variances = model.get_marginals(draws)

    def encode_observations(self, y: Data) -> Array:
        if y is None:
            return self.values
        if not isinstance(y, Mapping) and not hasattr(y, "columns"):
            if self.width > 1 and np.shape(y)[-1:] != (self.width,):
                raise DataError(f"y needs one value for each of {format_list(self.model.columns)}.")
            y = dict(zip(self.model.columns, np.reshape(y, (-1, self.width)).T, strict=True))
        return self.model.extract_matrix(coerce_table(y))

    def _repeat_per_row(self, values: Array) -> Array:
        return np.tile(values, (len(self), 1)) if self.width > 1 else np.repeat(values, len(self))

    def _compute_column_spread(self) -> Spread:
        conditional_means = (self.weights * self.means).sum(axis=1)
        conditional_variances = (self.weights * (self.variances + (self.means - conditional_means[:, None]) ** 2)).sum(
            axis=1
        )
        return Spread(conditional_means.mean(axis=0), conditional_variances.mean(axis=0), conditional_means.var(axis=0))

    def _compute_spread(self) -> Spread:
        return Spread(*map(self._repeat_per_row, self._compute_column_spread()))

    def quantile(self, prob: float) -> Array:
        mean, within, between = self._compute_column_spread()
        return self._repeat_per_row(
            invert_cdf(self.cdf_at, require_probability("prob", prob), mean, np.sqrt(within + between))
        )

    def cdf_at(self, values: Array, rows: Array) -> Array:
        probabilities = np.empty(len(values))
        for block in iter_row_blocks(len(values), self.weights.size):
            column_indices = rows[block] % self.width
            component_cdfs = ndtr(
                (values[block] - self.means[..., column_indices]) / np.sqrt(self.variances[..., column_indices])
            )
            probabilities[block] = (self.weights * component_cdfs).sum(axis=1).mean(axis=0)
        return probabilities

    def logpdf_at(self, values: Array, rows: Array) -> Array:
        log_densities = np.empty(len(values))
        for block in iter_row_blocks(len(values), len(self.weights), least=200):
            log_densities[block] = log_sum_exp(self.model.compute_log_densities(self.draws, values[block]))
        return log_densities - np.log(len(self.weights))

    def sample(self, n_rows: int, *, seed: int | None = 0) -> pd.DataFrame:
        """New rows from the posterior predictive distribution."""
        rng = np.random.default_rng(resolve_seed(seed))
        draw_indices = rng.integers(len(self.weights), size=require_count("n_rows", n_rows))
        return pd.DataFrame(self.model.sample_rows(self.draws, draw_indices, rng), columns=list(self.model.columns))
