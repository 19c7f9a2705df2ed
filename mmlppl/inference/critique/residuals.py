"""Leave-one-out residuals on one scale for every family: standard normal, if the model is correct.

The scales are held at their posterior medians. A row's leave-one-out prediction then follows from its leverage:
exactly for Gaussian noise, and by one Newton step otherwise. Its residual is Φ⁻¹ of that prediction's CDF at the
observed value, randomized within the CDF's jump for a discrete value (Dunn and Smyth's quantile residual).
"""

from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.special import ndtr, ndtri

from mmlppl.arrays import Array, Draws, Rows, compute_weighted_row_quantiles, get_draw_weights
from mmlppl.errors import require_not_none
from mmlppl.inference.critique.hat import build_hat_matrix
from mmlppl.inference.posterior import Posterior
from mmlppl.inference.sample import SIMULATING
from mmlppl.latent.gaussian_solution import GaussianSolution
from mmlppl.latent.problem import RegressionProblem
from mmlppl.latent.recording import compute_entered_cdf
from mmlppl.latent.rounding import find_recorded_step
from mmlppl.likelihoods.reparameterised import Reparameterised
from mmlppl.solvers.loadings import Loadings

_MAX_CELL_COUNT, _MIN_SAMPLE_ROW_COUNT, _BLOCK_LENGTH = 10_000_000, 50_000, 1000
_NEWTON_STEP_COUNT = 3
_MIN_ROW_DF = 1e-7
_MIN_TAIL_PROBABILITY = 1e-15
"""A smaller upper tail rounds to zero in a CDF."""
_MAX_ROUNDING_GRID_SIZE = 1000
"""A response whose range spans more rounding steps is treated as continuous."""


def select_row_indices(row_count: int, column_count: int) -> Array:
    """Return all the rows or, if the design matrix would be too large, evenly spaced contiguous blocks."""
    max_row_count = max(_MIN_SAMPLE_ROW_COUNT, _MAX_CELL_COUNT // max(column_count, 5))
    if row_count <= max_row_count:
        return np.arange(row_count)
    starts = np.linspace(0, row_count - _BLOCK_LENGTH, max_row_count // _BLOCK_LENGTH).astype(int)
    return (starts[:, None] + np.arange(_BLOCK_LENGTH)).ravel()


class Residuals:
    """Every array has an entry for each row of ``table``."""

    def __init__(self, problem: RegressionProblem, posterior: Posterior) -> None:
        self.problem, self.model, self.likelihood = problem, problem.model, problem.model.likelihood
        self._settings = posterior.settings
        self.row_indices = select_row_indices(len(problem.table), problem.model.design.width)
        if self.model.hurdle:  # the zeros say nothing about the other rows' model
            self.row_indices = self.row_indices[problem.observed.values[self.row_indices] != 0]
        rows = slice(None) if len(self.row_indices) == len(problem.table) else self.row_indices
        self.table = problem.table if isinstance(rows, slice) else problem.table.take_fold(rows)
        self.observed, self.y = problem.observed.values[rows], problem.modelled[rows]
        self.is_gaussian = self.model.recorded.conjugate
        self.recording = problem.recording.take(rows)
        information = self._linearize(rows, *_compute_expansion_point(problem, posterior))
        self.row_df = np.maximum(1 - self.hat.leverage, _MIN_ROW_DF)
        self.df = float(self.row_df.sum())
        """The residual degrees of freedom."""
        self._fitted_variance = self.hat.leverage / information
        self._loo_variance = self._fitted_variance / self.row_df
        self.loo_mean = self.fitted - self._loo_variance * self._compute_derivatives(self.fitted)[0]
        """The mean of the linear predictor, conditional on the other rows."""

        is_predictable = self.row_df > _MIN_ROW_DF  # false for a row that has a coefficient to itself
        lower, upper = (np.where(is_predictable, bound, 0.0) for bound in self._compute_score_bounds())
        self.scores = upper
        if self.has_intervals:
            self.scores = _sample_truncated_normal(lower, upper, self._create_rng())
        self.conservative_scores = np.clip(0.0, lower, upper)
        """The score nearest to zero within each row's bounds, so that randomization creates no outlier."""
        self.raw = self.scores * np.sqrt(self.row_df)
        """On the scale of an ordinary residual, with a variance of 1 − leverage."""
        self.sum_of_squares = float(self.raw @ self.raw)

    @property
    def has_intervals(self) -> bool:
        """Whether some rows have a probability, and so a range of scores."""
        return bool(self.model.recorded.discrete or self.model.is_censored)

    def _create_rng(self) -> np.random.Generator:
        return self._settings.create_rng(SIMULATING, 2)

    def _linearize(self, rows: Rows, point: Array, effects: Array) -> Array:
        """Set ``fitted`` and ``hat`` by the weighted regression at the effects' mode. Return each row's weight."""
        latent, inputs = self.problem.latent, self.problem.get_inputs(rows)
        draws = latent.build_draws(point[None], effects[None])
        parameters = inputs.compute_parameters(self.model, draws)
        self.parameters = {name: np.ravel(values) for name, values in parameters.items()}
        if self.model.hurdle:
            self.parameters["hurdle"] = np.full(1, -np.inf)
        design, constant = latent.effect_maps[0].convert_loadings(inputs.loadings)
        if self.model.correlation:
            design, constant = self._subtract_earlier_rows(rows, draws)
            constant = constant - inputs.offset
        prior = latent.prior.build_gaussian(point[None])

        for _ in range(1 if self.is_gaussian else _NEWTON_STEP_COUNT):
            linear = design.multiply(effects[None])[:, 0]
            gradient, information = self._compute_derivatives(linear + constant + inputs.offset)
            self.sqrt_weights = np.sqrt(information)
            working_response = linear * self.sqrt_weights + gradient / self.sqrt_weights
            weighted_design = design.scale_rows(self.sqrt_weights)
            self.hat = build_hat_matrix(weighted_design, working_response, effects, prior)
            effects = self.hat.effects
        self.fitted = design.multiply(effects[None])[:, 0] + constant + inputs.offset
        return information

    def _subtract_earlier_rows(self, rows: Rows, draws: Draws) -> tuple[Loadings, Array]:
        """Given its series' earlier rows, each row is an independent regression. Return its loadings and offset."""
        problem, (loadings, offset) = self.problem, self.problem.engine.observations.mean
        sds = np.atleast_2d(problem.get_inputs().compute_parameters(self.model, draws)["noise_sd"]).T
        whitener = problem.neighbour_regression.build_whitener(draws["noise_corr"], sds)[0]
        innovation_sds = 1 / whitener.diagonal()
        differences = (sparse.diags_array(innovation_sds) @ whitener).tocsr()[rows]
        self.parameters["noise_sd"] = innovation_sds[rows]
        groups = None if loadings.groups is None else differences @ loadings.groups
        return Loadings(differences @ loadings.dense, groups), self.y - differences @ (problem.modelled - offset)

    def _compute_derivatives(self, linear: Array) -> tuple[Array, Array]:
        """Return the log likelihood's gradient with respect to ``linear``, and the Fisher information."""
        gradient, information = self.model.recorded.slopes(
            self.y, linear, **self.parameters, **self.recording.arguments
        )
        has_plain_mean = not (self.model.recorded.couples_parameters or isinstance(self.likelihood, Reparameterised))
        if has_plain_mean and self.model.rounded is None and not self.is_gaussian:
            mean = self.likelihood.moments(linear, **self.parameters)[0]
            expected_information = self.likelihood.slopes(mean, linear, **self.parameters).information
            information = np.where(np.isfinite(expected_information), expected_information, information)
        return gradient, np.broadcast_to(np.maximum(information, 1e-250), linear.shape)

    def _compute_score_bounds(self) -> tuple[Array, Array]:
        """Return the scores at both ends of the CDF's jump at each value. They are equal for a continuous value."""
        intervals = self.recording.get_intervals(self.model)
        upper = self.compute_scores(intervals.upper)
        if not self.has_intervals:
            return upper, upper
        lower = np.where(intervals.is_open_below, -30, self.compute_scores(intervals.lower))
        return lower, np.where(intervals.is_open_above, 30, upper)

    def compute_scores(self, values: Array | float) -> Array:
        """Return Φ⁻¹ of each row's leave-one-out CDF at ``values``, which are on the model's scale.

        Near the fit a normal score is close to a + b·linear, whose CDF averages over a Gaussian in closed form.
        """
        if self.is_gaussian:
            return (values - self.loo_mean) * self.sqrt_weights * np.sqrt(self.row_df)
        step = np.sqrt(self._fitted_variance)
        row_values = np.broadcast_to(values, step.shape)
        entry = self.recording.arguments.get("entry")
        cdfs = (
            compute_entered_cdf(self.model, row_values, self.fitted + sign * step, self.parameters, entry)
            for sign in (-1, 1)
        )
        below, above = (ndtri(np.clip(cdf, _MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY)) for cdf in cdfs)
        slope = (above - below) / np.where(step > 0, 2 * step, 1)
        score_at_loo_mean = (above + below) / 2 + slope * (self.loo_mean - self.fitted)
        return np.clip(score_at_loo_mean / np.sqrt(1 + slope**2 * self._loo_variance), -30, 30)

    @cached_property
    def projected(self) -> Array:
        """``raw`` with a covariance of at most I − H. Normal scores are not orthogonal to the design."""
        return self.raw if self.is_gaussian else self.hat.residualize(self.raw[:, None])[:, 0]

    @cached_property
    def permutation(self) -> Array:
        """A random order of the rows, to break ties independently of the table's order."""
        return self._create_rng().permutation(len(self.y))

    @cached_property
    def rounding_step(self) -> float | None:
        """The step in which the response was recorded, if the model treats it as continuous. 0/1 is not rounding."""
        if (
            self.has_intervals
            or self.model.hurdle
            or self.model.correlation
            or (self.is_count and self.observed.max() <= 1)
        ):
            return None
        if len(np.unique(self.observed[: 2 * _MAX_ROUNDING_GRID_SIZE])) > _MAX_ROUNDING_GRID_SIZE:
            return None  # faster than searching every row for a step
        step = find_recorded_step(self.observed)
        return step if step and np.ptp(self.observed) < _MAX_ROUNDING_GRID_SIZE * step else None

    @cached_property
    def rounding_bounds(self) -> tuple[Array, Array]:
        """The scores at both ends of each value's rounding interval, in ascending order."""
        if self.rounding_step is None:
            return self.scores, self.scores
        ends = (self.model.response.to_model(self.observed + sign * self.rounding_step / 2)[0] for sign in (-1, 1))
        scores = np.array([self.compute_scores(end) for end in ends])
        lower, upper = np.sort(np.where(np.isfinite(scores), scores, self.scores), axis=0)
        return lower, upper

    @cached_property
    def dequantized_scores(self) -> Array:
        """``scores`` spread uniformly over the rounding intervals, since ties at the mode resemble heavy tails."""
        lower, upper = self.rounding_bounds
        return lower + (upper - lower) * self._create_rng().random(len(lower))

    @property
    def variance(self) -> float:
        """The variance of the scores, which is 1 if the model's dispersion is correct."""
        return self.sum_of_squares / self.df

    @property
    def estimates_noise(self) -> bool:
        return self.likelihood.has_noise and not isinstance(self.model.noise_scale, float)

    @property
    def is_count(self) -> bool:
        return bool(self.observed.min() >= 0 and (self.observed == np.floor(self.observed)).all())


def _sample_truncated_normal(lower: Array, upper: Array, rng: np.random.Generator) -> Array:
    sign = np.where(lower + upper > 0, -1, 1)  # reflect into the lower tail, where the CDF is accurate
    start, end = ndtr(sign * lower), ndtr(sign * upper)
    return np.where(lower == upper, upper, sign * ndtri(start + rng.random(len(start)) * (end - start)))


def _compute_expansion_point(problem: RegressionProblem, posterior: Posterior) -> tuple[Array, Array]:
    """Return the posterior medians of the hyperparameters, and the initial effects for the Newton steps."""
    exact = getattr(posterior, "exact", None)
    if isinstance(exact, GaussianSolution):
        return exact.posterior.compute_median_point(), np.zeros(problem.latent.prior.layout.size)
    draws: Draws = getattr(exact, "nodes", None) or posterior.draws
    weights = get_draw_weights(draws)
    names = [name for name in draws if name == "_effects" or name.endswith("group_effect")]
    means: Draws = {name: (weights @ draws[name])[None] for name in names}
    points = require_not_none(problem.latent.prior.space.extract_points(draws))
    return compute_weighted_row_quantiles(points.T, weights, np.array([0.5]))[:, 0], problem.latent.extract_effects(
        means
    )[0]
