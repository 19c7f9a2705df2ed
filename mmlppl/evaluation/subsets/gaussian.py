"""A search for a response with Gaussian noise, which is exact under Zellner's g-prior."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import gammaln, stdtr

from mmlppl.arrays import Array, iter_row_blocks, log_sum_exp
from mmlppl.core.prediction import Prediction, Spread
from mmlppl.errors import ModelError
from mmlppl.evaluation.subsets.result import Search
from mmlppl.integrators.sobol import resample_indices
from mmlppl.latent.prediction import RegressionPrediction
from mmlppl.latent.predictive import Mixture
from mmlppl.latent.problem import RegressionProblem
from mmlppl.priors import Beta
from mmlppl.tables.reading import Data, coerce_table

_MAX_COMPONENT_COUNT = 2000


class _Subset(NamedTuple):
    weight: float
    columns: Array
    coef: Array
    root: Array
    """A square root of the coefficients' covariance, in units of the noise variance."""
    squared_scale: float


class GaussianSearch(Search):
    def __init__(self, problem: RegressionProblem, g: float | None, model_prior: Beta | None, top: int) -> None:
        super().__init__(problem, g, model_prior)
        self._build_tables(self._score_subsets(self._centred, self.n_rows), top)

    @property
    def coef(self) -> pd.DataFrame:
        rows = self.design.to_coef(np.eye(self.design.width))
        mean, _, variance = self._compute_moments(rows)
        return pd.DataFrame({"mean": mean, "sd": np.sqrt(variance)}, self.design.labels)

    def _compute_moments(self, rows: Array) -> Spread:
        subsets, centred = self._subsets, self._centre_rows(rows)
        intercept_variance = rows[:, 0] ** 2 * subsets.noise_var / self.n_rows
        variance = ((centred @ subsets.covariance) * centred).sum(axis=1) + intercept_variance
        mean = rows[:, 0] * self._response_mean + centred @ subsets.mean
        return Spread(mean, np.full(len(rows), subsets.noise_var), np.maximum(variance, 0))

    @cached_property
    def _mixture_components(self) -> list[_Subset]:
        """The mixture's components. Above ``_MAX_COMPONENT_COUNT``, a systematic sample by probability."""
        subsets, probabilities = self._subsets, self._subsets.probabilities
        indices = np.flatnonzero(probabilities > 1e-12)
        weights = probabilities[indices]
        if len(indices) > _MAX_COMPONENT_COUNT:
            indices, weights = np.unique(resample_indices(probabilities, _MAX_COMPONENT_COUNT), return_counts=True)
        components, total_squares = [], (self._centred[:, -1] ** 2).sum()
        for weight, mask in zip(weights / weights.sum(), subsets.masks[indices], strict=True):
            columns = np.flatnonzero(mask >> self._term_indices & 1)
            basis, triangle = np.linalg.qr(self._centred[:, columns])
            inverse, projection = np.linalg.inv(triangle), self._centred[:, -1] @ basis
            squared_scale = (total_squares - subsets.shrinkage * projection @ projection) / (self.n_rows - 1)
            components.append(
                _Subset(
                    weight,
                    columns,
                    subsets.shrinkage * inverse @ projection,
                    np.sqrt(subsets.shrinkage) * inverse,
                    squared_scale,
                )
            )
        return components

    def predict(self, new: Data) -> Prediction:
        table, response = self.design.validate_table(coerce_table(new)), self.problem.model.response
        mixture = _SubsetMixture(
            self, self.design.build_matrix(table), np.zeros(len(table)) + self.design.compute_offset(table)
        )
        tail_power = self.n_rows * (response.growth == 1)
        return RegressionPrediction(
            mixture, response, tail_power, table.frame.index, self.design.flag_extrapolated_rows(table)
        )


class _SubsetMixture(Mixture):
    """Under each subset the prediction is Student-t."""

    def __init__(self, search: GaussianSearch, rows: Array, offset: Array) -> None:
        self.search, self.rows, self.offset, self.dof = search, rows, offset, search.n_rows - 1

    def _compute_spread(self) -> Spread:
        spread = self.search._compute_moments(self.rows)
        return spread._replace(mean=spread.mean + self.offset)

    def _evaluate_mixture(self, values: Array, rows: Array, function: Callable[[Array, Array, Array], Array]) -> Array:
        search, mixture_values = self.search, np.empty(len(values))
        weights = np.array([subset.weight for subset in search._mixture_components])
        for block in iter_row_blocks(len(values), len(weights), least=500):
            centred = search._centre_rows(self.rows[rows[block]])
            deviations = values[block] - self.offset[rows[block]] - search._response_mean
            t_values, scales = np.empty((2, len(deviations), len(weights)))
            for j, subset in enumerate(search._mixture_components):
                subset_columns = centred[:, subset.columns]
                leverage = 1 / search.n_rows + ((subset_columns @ subset.root) ** 2).sum(axis=1)
                scales[:, j] = np.sqrt(subset.squared_scale * (1 + leverage))
                t_values[:, j] = (deviations - subset_columns @ subset.coef) / scales[:, j]
            mixture_values[block] = function(t_values, scales, weights)
        return mixture_values

    def compute_cdf(self, values: Array, rows: Array, noisy: bool = True) -> Array:
        if not noisy:
            raise ModelError("A search gives the curve's epistemic_sd, but no interval for it.")
        return self._evaluate_mixture(values, rows, lambda t_values, _, weights: stdtr(self.dof, t_values) @ weights)

    def compute_log_density(self, values: Array, rows: Array) -> Array:
        power = (self.dof + 1) / 2
        constant = gammaln(power) - gammaln(self.dof / 2) - np.log(self.dof * np.pi) / 2

        def compute_log_kernel(t_values: Array, scales: Array, weights: Array) -> Array:
            return log_sum_exp(np.log(weights / scales) - power * np.log1p(t_values**2 / self.dof))

        return constant + self._evaluate_mixture(values, rows, compute_log_kernel)
