"""Shapes along one predictor that a polynomial cannot follow: a narrow peak, a step or a fast oscillation."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.fft import dct
from scipy.optimize import minimize
from scipy.special import stdtr

from mmlppl.arrays import Array
from mmlppl.inference.critique.added_terms import TermTest, build_residual_basis, compute_term_size, evaluate_columns
from mmlppl.inference.critique.diagnostic import compute_f_test_p_value
from mmlppl.inference.critique.residuals import Residuals

_BAND_LIMITS = (8, 16, 32, 64, 128, 256)
"""The upper limit of each octave of cosines, in half-periods over the sorted rows."""
_MIN_WINDOW_LENGTH, _MIN_PEAK_ROW_COUNT = 4, 3
_STEP_CANDIDATE_COUNT = 8


class Window(NamedTuple):
    start: int
    stop: int
    z_score: float
    p_value: float

    @property
    def mean_in_sds(self) -> float:
        return self.z_score / np.sqrt(self.stop - self.start)


class Peak(NamedTuple):
    centre: float
    width: float

    def evaluate(self, predictor: Array) -> Array:
        """Return the column of ``rbf(x, centres=[centre], width=width)``."""
        return np.exp(-0.5 * np.minimum(((predictor - self.centre) / self.width) ** 2, 200))


class SortedResiduals:
    """The residuals in the order of one predictor.

    A misfit of the mean makes neighbours similar, and noise of any variance or tail weight does not.
    """

    def __init__(self, residuals: Residuals, predictor: Array) -> None:
        self.residuals, self.predictor = residuals, predictor
        self._order = residuals.permutation[np.argsort(predictor[residuals.permutation])]
        self._x, self._values = predictor[self._order], residuals.projected[self._order]
        self.distinct_count = 1 + int(np.count_nonzero(np.diff(self._x)))

    @cached_property
    def _cumulative_spectrum(self) -> Array:
        return np.cumsum(dct(self._values, norm="ortho")[: _BAND_LIMITS[-1] + 1] ** 2)

    @cached_property
    def _squared_differences(self) -> Array:
        """Each estimates the noise variance near one row, almost independently of the mean."""
        return np.diff(self._values) ** 2 / 2 * len(self._values) / self.residuals.df

    def compute_spectrum(self) -> dict[int, float]:
        """Return the sum of squares that the cosines explain, up to each band limit that the rows can resolve."""
        max_limit = min(self.residuals.df / 3, 2 * self.distinct_count)
        return {limit: float(self._cumulative_spectrum[limit]) for limit in _BAND_LIMITS if limit <= max_limit}

    def evaluate_bands(self) -> TermTest | None:
        """Test each octave of cosines against all higher frequencies, and return the most significant."""
        # Uneven noise correlates the coefficients. Differences two apart share no row, and measure it.
        variances = self._squared_differences
        df_factor = min(1.0, variances.mean() ** 2 / (np.mean(variances[2:] * variances[:-2]) + 1e-300))
        spectrum, tests = self.compute_spectrum(), []
        for limit, explained_squares in spectrum.items():
            band_squares = explained_squares - self._cumulative_spectrum[limit // 2]
            r_squared = band_squares / (band_squares + self.residuals.sum_of_squares - explained_squares)
            band_df, total_df = limit / 2, self.residuals.df - limit / 2
            p_value = compute_f_test_p_value(r_squared, df_factor * band_df, df_factor * total_df)
            effect_size = compute_term_size(self.residuals, explained_squares, limit)
            tests.append(TermTest(effect_size, min(1.0, len(spectrum) * p_value)))
        return min(tests, key=lambda test: (test.p_value, -test.effect_size), default=None)

    @cached_property
    def strongest_window(self) -> Window:
        """The run of neighbours whose mean is farthest from zero, relative to the noise in that run."""
        row_count, pooled_variance = len(self._values), self._squared_differences.mean()
        sums = np.cumulative_sum(self._values, include_initial=True)
        # A window's variance includes the differences at both its edges, so a few outliers cannot score highly.
        variance_sums = np.cumulative_sum(np.pad(self._squared_differences, 1, mode="edge"), include_initial=True)
        windows, window_count = [], 0
        for length in _generate_window_lengths(row_count):
            stride = max(length // 4, 2)
            starts = slice(0, row_count - length + 1, stride)
            local_variances = (variance_sums[length + 1 :][starts] - variance_sums[starts]) / (length + 1)
            standard_errors = np.sqrt(length * np.maximum(local_variances, pooled_variance))
            z_scores = np.abs(sums[length:][starts] - sums[starts]) / standard_errors
            index = int(z_scores.argmax())
            windows.append((float(z_scores[index]), index * stride, index * stride + length))
            window_count += len(z_scores)
        z_score, start, stop = max(windows)
        p_value = 2 * stdtr(self.residuals.df * 2 / 3, -z_score)  # successive differences have 2/3 of the df
        return Window(start, stop, z_score, min(1.0, window_count * float(p_value)))

    def compute_explained_squares(self, columns: Array) -> float:
        """Return the residual sum of squares that one or more added columns would explain."""
        coefficients = self.residuals.raw @ build_residual_basis(self.residuals, columns.reshape(len(columns), -1))
        return float(coefficients @ coefficients)

    def fit_step(self) -> float:
        """Return the threshold of the best step. The residuals' cumulative sum has a cusp there."""
        boundaries = np.flatnonzero(np.diff(self._x))
        sums = np.abs(np.cumsum(self._values * self.residuals.sqrt_weights[self._order]))[boundaries]
        candidates = boundaries[np.argsort(-sums)[:_STEP_CANDIDATE_COUNT]]
        index = max(candidates, key=lambda index: self.compute_explained_squares(self.predictor > self._x[index]))
        lower, upper = self._x[index : index + 2]
        return _round_to_precision((lower + upper) / 2, (upper - lower) / 2)

    def fit_peak(self) -> Peak | None:
        """Return the best Gaussian basis function near ``strongest_window``, unless it fits only one or two rows."""
        start, stop, *_ = self.strongest_window
        lower, upper = self._x[start], self._x[stop - 1]
        gaps = np.diff(self._x)
        window_centre, half_width = (lower + upper) / 2, max(upper - lower, gaps[gaps > 0].min()) / 2

        def unpack_parameters(parameters: Array) -> Peak:
            return Peak(window_centre + half_width * parameters[0], half_width * np.exp(parameters[1]))

        def compute_loss(parameters: Array) -> float:
            return -self.compute_explained_squares(unpack_parameters(parameters).evaluate(self.predictor))

        # A smooth overshoots on both sides of a peak, so the strongest window may be beside the peak.
        initial = min((np.array([offset, 0.0]) for offset in np.linspace(-4.5, 4.5, 7)), key=compute_loss)
        simplex = initial + np.array([[0, 0], [0.5, 0], [0, -0.5]])
        options = {"initial_simplex": simplex, "xatol": 0.02, "fatol": np.inf, "maxfev": 50}
        optimum = minimize(compute_loss, initial, method="Nelder-Mead", bounds=[(-6, 6), (-2, 2)], options=options)
        centre, width = unpack_parameters(optimum.x)
        peak = Peak(_round_to_precision(centre, width / 50), _round_to_precision(width, width / 50))
        squares = peak.evaluate(self.predictor) ** 2
        effective_row_count = squares.sum() ** 2 / (squares @ squares)
        return peak if effective_row_count >= _MIN_PEAK_ROW_COUNT else None

    def evaluate_peak(self) -> TermTest | None:
        """Test the best peak exactly. The search over centres and widths counts as two tests for each row."""
        peak = self.fit_peak()
        test = evaluate_columns(self.residuals, peak.evaluate(self.predictor)[:, None]) if peak else None
        return test._replace(p_value=min(1.0, 2 * len(self._x) * test.p_value)) if test else None


def _generate_window_lengths(row_count: int) -> Iterator[int]:
    length = _MIN_WINDOW_LENGTH
    while length <= max(row_count / 8, _MIN_WINDOW_LENGTH):
        yield length
        length *= 2


def _round_to_precision(value: float, precision: float) -> float:
    """Round to a number of decimals that changes ``value`` by at most half of ``precision``."""
    return round(float(value), -int(np.floor(np.log10(precision)))) + 0.0  # adding 0.0 normalizes −0.0
