"""Predictions that condition on the training rows of the same series: forecasts, and the filling of gaps."""

import numpy as np
import pandas as pd

from mmlppl.arrays import Array, Draws
from mmlppl.core.prediction import Prediction
from mmlppl.errors import format_count, require_not_none
from mmlppl.formulas.correlation import Correlation
from mmlppl.latent.bound import BoundRegression
from mmlppl.latent.inputs import Inputs
from mmlppl.latent.neighbours import Locations, NeighbourRegression
from mmlppl.latent.prediction import build_prediction, predict_from_draws, validate_new_rows
from mmlppl.latent.predictive import GaussianDrawMixture, GaussianMixture
from mmlppl.latent.specification import Specification
from mmlppl.tables.labels import find_level_indices
from mmlppl.tables.table import Table


def standardise_residuals(problem: BoundRegression, draws: Draws, rows: Array) -> tuple[Array, Array]:
    """Return training rows' residuals in noise sds, and those sds. The draws come before the axes of ``rows``."""
    distinct, inverse = np.unique(rows, return_inverse=True)
    inputs = problem.get_inputs(distinct)
    residuals = problem.modelled[distinct, None] - inputs.compute_linear(draws)
    sds = np.broadcast_to(inputs.compute_parameters(problem.model, draws)["noise_sd"], residuals.shape)
    return (residuals / sds).T[:, inverse], sds.T[:, inverse]


def predict_series(
    model: Specification, draws: Draws, table: Table, problem: BoundRegression | None = None
) -> Prediction:
    """Condition on the rows of ``problem``. Without them, the predicted rows are only correlated with each other."""
    correlation = Correlation.from_text(model.correlation)
    table = validate_new_rows(model, table)
    if not {correlation.time, *correlation.by} <= set(table.names):
        return predict_from_draws(model, draws, table)
    training, known, labels = Locations(np.empty(0, dtype=int), np.empty(0)), [], correlation.read_series(table)
    if problem:
        training, known = problem.locations, list(correlation.read_series(problem.rows).categories)
    codes = find_level_indices(labels.categories, known, numeric=True)
    series = np.where(codes < 0, len(known) + np.arange(len(codes)), codes)[labels.codes]
    positions = correlation.read_positions(table, model.design.learnt.states["correlation"])
    # A row at a training row's time is predicted as in a replicate of that series, and not as a copy of the row.
    is_replicate = pd.MultiIndex.from_arrays([series, positions]).isin(pd.MultiIndex.from_arrays(training))
    series = np.where(is_replicate, -1 - series, series)
    locations = Locations(np.append(training.series, series), np.append(training.positions, positions))
    prediction = build_prediction(
        model, table, lambda inputs: ForecastMixture(model, inputs, draws, locations, problem), np.inf, bool(problem)
    )
    if count := int(np.isin(series, training.series).sum()):
        prediction.remarks += (f"{format_count(count, 'row')} conditioned on the training rows of the same series.",)
        if is_replicate.any():
            prediction.remarks += (
                f"{format_count(int(is_replicate.sum()), 'row')} at training times, predicted as in a new series. "
                "For a total, omit them and add their observed values.",
            )
    return prediction


class ForecastMixture(GaussianDrawMixture):
    """``locations`` are those of the training rows, and then of the predicted ones."""

    def __init__(
        self, model: Specification, inputs: Inputs, draws: Draws, locations: Locations, problem: BoundRegression | None
    ) -> None:
        super().__init__(model, inputs, draws)
        self.problem, self.locations = problem, locations
        self.structure = require_not_none(model.noise_structure)
        self._is_training = np.arange(len(locations.series)) < len(locations.series) - len(inputs.offset)
        self._marginal = self._build_regression(self._is_training)

    def _build_regression(self, may_precede: Array) -> NeighbourRegression:
        """Of each predicted row on the earlier rows in ``may_precede``, and on later training rows."""
        reach, targets = self.structure.reach, np.flatnonzero(~self._is_training)
        earlier = self.locations.find_neighbours(may_precede, reach)
        neighbours = np.hstack([earlier, self.locations.find_neighbours(self._is_training, reach, 1)])[targets]
        neighbours = -np.sort(-neighbours, axis=1)[:, : max(1, (neighbours >= 0).sum(axis=1).max(initial=0))]
        return NeighbourRegression(self.structure, self.locations.positions, targets, neighbours)

    def _standardise_training_rows(self, draws: Draws, rows: Array) -> Array:
        """The index -1 stands for no row, and gives 0."""
        values = np.zeros((len(draws["coef"]), *rows.shape))
        if (is_row := rows >= 0).any():
            values[:, is_row] = standardise_residuals(require_not_none(self.problem), draws, rows[is_row])[0]
        return values

    def compute_arguments(self, rows: Array, draws: Draws) -> tuple[Array, dict[str, Array]]:
        linear, parameters = super().compute_arguments(rows, draws)
        coefficients, sds = self._marginal.solve(draws["noise_corr"], rows)
        standardised = self._standardise_training_rows(draws, self._marginal.neighbours[rows])
        noise_sd = parameters["noise_sd"]
        return linear + noise_sd * np.vecdot(coefficients, standardised).T, {"noise_sd": noise_sd * sds.T}

    def compute_quantiles(self, probabilities: Array, noisy: bool = True) -> Array:
        if noisy:
            return GaussianMixture.compute_quantiles(self, probabilities)
        return self._compute_fitted_quantiles(probabilities, is_large=False)

    def sample_rows(self, linear: Array, parameters: dict[str, Array], draws: Draws, rng: np.random.Generator) -> Array:
        """Each row follows the paths of the earlier ones."""
        regression, first = self._build_regression(np.ones_like(self._is_training)), int(self._is_training.sum())
        sources = np.unique(regression.neighbours[regression.neighbours < first])
        paths = dict(zip(sources.tolist(), self._standardise_training_rows(draws, sources).T, strict=True))
        for row in (order := self.locations.order)[order >= first].tolist():
            coefficients, sds = regression.solve(draws["noise_corr"], np.array([row - first]))
            neighbours = np.column_stack([paths[index] for index in regression.neighbours[row - first]])
            paths[row] = np.vecdot(coefficients[:, 0], neighbours) + sds[:, 0] * rng.standard_normal(len(sds))
        return linear + parameters["noise_sd"] * np.array([paths[first + index] for index in range(len(linear))])
