"""A regression's predictive distribution, on the scale of the observed column."""

from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np
import pandas as pd

from mmlppl.arrays import Array, Draws, get_draw_weights, iter_row_blocks, log_sum_exp
from mmlppl.core.binary import BinaryPrediction
from mmlppl.core.prediction import Interval, PlotAxis, Prediction, Spread, compute_median_spread, get_tail_probabilities
from mmlppl.errors import DataError, require_probability
from mmlppl.formulas.correlation import Correlation
from mmlppl.formulas.response import Response
from mmlppl.integrators.sobol import resample_draws
from mmlppl.latent.inputs import Inputs
from mmlppl.latent.joint_draws import sample_predictive
from mmlppl.latent.level_prediction import LevelPrediction
from mmlppl.latent.predictive import DrawMixture, GaussianDrawMixture, GaussianMixture, Mixture
from mmlppl.latent.recording import Recording
from mmlppl.latent.specification import Specification
from mmlppl.likelihoods.reparameterised import Labelled
from mmlppl.progress import shows_progress
from mmlppl.tables.table import Table, align_column_names
from mmlppl.terms.hyperparameters import has_uncertain_scales


def predict_from_draws(model: Specification, draws: Draws, table: Table) -> Prediction:
    mixture_class = GaussianDrawMixture if model.likelihood.conjugate else DrawMixture
    lacks_mean = model.likelihood.heavy_tailed or model.likelihood.statistic == "median"
    tail_power = 0.0 if lacks_mean else np.inf if has_uncertain_scales(draws) else None
    return build_prediction(model, table, lambda inputs: mixture_class(model, inputs, draws), tail_power)


def build_prediction(
    model: Specification,
    table: Table,
    build_mixture: Callable[[Inputs], Mixture],
    tail_power: float | None,
    is_conditioned: bool = False,
) -> Prediction:
    table = validate_new_rows(model, table)
    mixture, index = build_mixture(Inputs.from_table(model, table)), table.frame.index
    outside = np.zeros(len(table), dtype=bool)
    for predictor in model.linear_predictors:
        outside |= predictor.design.flag_extrapolated_rows(table)
        for grouping in predictor.groupings:
            outside |= grouping.get_level_codes(table) < 0
    prediction: Prediction
    if outcomes := model.design.learnt.outcomes:
        prediction = ProbabilityPrediction(mixture, outcomes, index, outside)
    elif isinstance(model.likelihood, Labelled):
        prediction = LevelPrediction(cast(DrawMixture, mixture), model.likelihood, index, outside)
    else:
        prediction = RegressionPrediction(mixture, model.response, tail_power, index, outside)
        prediction.step = 1.0 if model.likelihood.discrete else None
        if model.rounded is not None:
            prediction = RoundedPrediction(prediction, model.rounded)
        if model.is_censored or model.hurdle:
            prediction = RecordedPrediction(prediction, cast(DrawMixture, mixture), table)
    defaults = {"weights": "a row of average weight", "se": "a row of average precision", "trials": "one trial"}
    prediction.remarks = tuple(
        f"There is no column {getattr(model, name)!r}, so each prediction is for {meaning}."
        for name, meaning in defaults.items()
        if getattr(model, name) not in (None, *table.names)
    )
    prediction.table, prediction.choose_axis = table, partial(_choose_axis, model, table)
    prediction.sampler = lambda draws, rng: sample_predictive(model, table, draws, mixture.sample_rows, rng)
    if isinstance(mixture, DrawMixture):
        prediction.attach_posterior(partial(resample_draws, mixture.draws))
    if model.correlation and not is_conditioned:
        prediction.remarks += (
            "These do not condition on the training rows, which needs the columns of correlation= and a fit that "
            "holds its rows (include_data=True). Without those columns, joint draws are independent too.",
        )
    prediction.remarks += ("These are of the response before any censoring.",) * model.is_censored
    return prediction


def _choose_axis(model: Specification, table: Table) -> PlotAxis:
    """Prefer the time of the noise, then a date, then the numeric column with the most values."""
    names = [name for name in table.names if table.is_numeric(name) and name not in (model.weight_column, model.trials)]
    _, time, by = Correlation.from_text(model.correlation) if model.correlation else ("", None, ())
    counts = {name: len(np.unique(table.get_numbers(name)[:1000])) for name in names}
    column = max(
        names, key=lambda name: (name == time, counts[name] > 1 and table.is_date(name), counts[name]), default=None
    )
    series_columns = {*by, *(name for grouping in model.groupings for name in grouping.by)} & set(table.names)
    return PlotAxis(column, any(table.frame[name].nunique() > 1 for name in series_columns))


def validate_new_rows(model: Specification, table: Table) -> Table:
    """Raise for a missing value, a column of the wrong type or an unseen level."""
    groupings = (grouping for predictor in model.linear_predictors for grouping in predictor.groupings)
    for name in (name for grouping in groupings for name in grouping.by):
        if name not in align_column_names(table.names, [name]):
            raise DataError(
                f"There is no column {name!r}. To predict for a new {name}, give it a label not seen before."
            )
    present = [name for name in model.row_columns if name in align_column_names(table.names, model.row_columns)]
    table = table.select_complete([*model.predictors, *present], can_drop=False)
    for predictor in model.linear_predictors:
        predictor.design.validate_table(table)
    return table


class RegressionPrediction(Prediction):
    """``tail_power`` is the order below which the mixture's moments exist. A single Gaussian has ``None``."""

    def __init__(
        self, mixture: Mixture, response: Response, tail_power: float | None, index: pd.Index, outside: Array
    ) -> None:
        super().__init__(index, outside)
        self.mixture, self.response = mixture, response
        growth = response.growth
        has_variance = not np.isnan(growth) if tail_power is None else 2 * growth < tail_power
        self.centre = "mean" if has_variance and (growth == 1 or isinstance(mixture, GaussianMixture)) else "median"

    @shows_progress("Predicting")
    def _compute_quantiles(self, probabilities: list[float], noisy: bool = True) -> Array:
        model_probabilities = np.array(probabilities) if self.response.is_increasing else 1 - np.array(probabilities)
        return self.response.to_observed(self.mixture.compute_quantiles(model_probabilities, noisy))

    def quantile(self, prob: float) -> Array:
        return self._compute_quantiles([require_probability("prob", prob)])[0]

    def curve_interval(self, prob: float = 0.89) -> Interval:
        """The interval for the fitted curve itself, without the noise.

        Parameters
        ----------
        prob : float
            The interval's probability.

        Returns
        -------
        Interval
            ``lower`` and ``upper``, with a value for each row.

        Examples
        --------
        >>> model = mp.Regression("y ~ x", prior=mp.Flat(), noise=1)
        >>> prediction = mp.fit(model, {"x": [0, 1, 2], "y": [4, 5, 6]}).predict({"x": [1]})
        >>> np.round(prediction.curve_interval(0.95), 2).tolist()
        [[3.87], [6.13]]
        """
        return Interval(*self._compute_quantiles(get_tail_probabilities(prob), noisy=False))

    def logpdf_at(self, values: Array, rows: Array) -> Array:
        modelled, log_slope = self.response.to_model(values)
        result, is_finite = np.full(len(values), -np.inf), np.abs(modelled) < 1e100
        result[is_finite] = (
            self.mixture.compute_log_density(modelled[is_finite], rows[is_finite]) + log_slope[is_finite]
        )
        return result

    def cdf_at(self, values: Array, rows: Array) -> Array:
        cdf = self.mixture.compute_cdf(self.response.to_model(values)[0], rows)
        return cdf if self.response.is_increasing else 1 - cdf

    def _compute_spread(self) -> Spread:
        mean, aleatoric_var, epistemic_var = self.mixture.spread
        if self.centre == "median":
            return compute_median_spread(self.quantile, aleatoric_var / (aleatoric_var + epistemic_var))
        if self.response.growth != 1 and isinstance(self.mixture, GaussianMixture):
            return self.mixture.compute_transformed_spread(self.response.to_observed)
        variance_factor = np.exp(-2 * self.response.to_model(np.ones(1))[1])
        return Spread(self.response.to_observed(mean), aleatoric_var * variance_factor, epistemic_var * variance_factor)


class ProbabilityPrediction(BinaryPrediction):
    def __init__(self, mixture: Mixture, outcomes: tuple[str, str], index: pd.Index, outside: Array) -> None:
        super().__init__(outcomes, index, outside)
        self.mixture = mixture

    def _compute_probability_moments(self) -> tuple[Array, Array]:
        return self.mixture.spread.mean, self.mixture.spread.epistemic_var

    def quantile(self, prob: float) -> Array:
        return self._compute_quantiles([require_probability("prob", prob)])[0]

    @shows_progress("Predicting")
    def _compute_quantiles(self, probabilities: list[float]) -> Array:
        return self.mixture.compute_quantiles(np.array(probabilities), noisy=False)

    def cdf_at(self, values: Array, rows: Array) -> Array:
        return self.mixture.compute_cdf(values, rows, noisy=False)

    def logpdf_at(self, values: Array, rows: Array) -> Array:
        return self.mixture.compute_log_density(values, rows)


class RoundedPrediction(Prediction):
    """Each value has the probability of its interval. The moments are those of the response before it is rounded."""

    step: float

    def __init__(self, exact: RegressionPrediction, step: float) -> None:
        super().__init__(exact.index, exact.outside)
        self.exact, self.step, self.centre = exact, step, exact.centre

    def _compute_spread(self) -> Spread:
        return self.exact.spread

    def quantile(self, prob: float) -> Array:
        return np.round(self.exact.quantile(prob) / self.step) * self.step + 0.0

    def curve_interval(self, prob: float = 0.89) -> Interval:
        return self.exact.curve_interval(prob)

    def cdf_at(self, values: Array, rows: Array) -> Array:
        return self.exact.cdf_at((np.floor(values / self.step + 1e-6) + 0.5) * self.step, rows)

    def logpdf_at(self, values: Array, rows: Array) -> Array:
        probabilities = self.cdf_at(values, rows) - self.cdf_at(values - self.step, rows)
        log_probabilities, is_imprecise = (
            np.log(np.maximum(probabilities, 1e-300)),
            probabilities < 1e-10,
        )  # the difference has no digits left
        log_probabilities[is_imprecise] = self.exact.logpdf_at(values[is_imprecise], rows[is_imprecise]) + np.log(
            self.step
        )
        return np.where(np.abs(values / self.step - np.round(values / self.step)) < 1e-6, log_probabilities, -np.inf)


class RecordedPrediction(Prediction):
    """``logpdf`` scores a value as the fit would: a zero or a censored one has a probability.

    It uses the predicted rows' ``event`` and ``entry`` columns, if they have them.
    """

    def __init__(self, exact: RegressionPrediction | RoundedPrediction, mixture: DrawMixture, table: Table) -> None:
        super().__init__(exact.index, exact.outside)
        self.exact, self.mixture, self._table, self.centre, self.step = exact, mixture, table, exact.centre, exact.step

    def _compute_spread(self) -> Spread:
        return self.exact.spread

    def quantile(self, prob: float) -> Array:
        return self.exact.quantile(prob)

    def curve_interval(self, prob: float = 0.89) -> Interval:
        return self.exact.curve_interval(prob)

    def cdf_at(self, values: Array, rows: Array) -> Array:
        return self.exact.cdf_at(values, rows) * (values >= 0 if self.mixture.model.hurdle else 1)

    def logpdf_at(self, values: Array, rows: Array) -> Array:
        model, draws, result = self.mixture.model, self.mixture.draws, self.exact.logpdf_at(values, rows)
        recording = Recording.from_observed(model, values, self._table.take(rows))
        is_possible = np.isfinite(result) | ((values == 0) & bool(model.hurdle))
        for block in iter_row_blocks(len(rows), len(draws["coef"])):
            with np.errstate(all="ignore"):
                by_draw = recording.take(block).compute_log_likelihood(
                    model, self.mixture.inputs.take(rows[block]), draws
                )
            result[block] = log_sum_exp(by_draw + np.log(get_draw_weights(draws)))
        return np.where(is_possible, result, -np.inf)

    def compute_losses(self, values: Array) -> dict[str, Array]:
        """A censored value has no error."""
        return {} if self.mixture.model.is_censored else super().compute_losses(values)
