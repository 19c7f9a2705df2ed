"""The predictive distribution at a set of rows, for any family."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from mmlppl.arrays import Array, Draws
from mmlppl.display import DisplayContent, Plottable
from mmlppl.errors import DataError, ModelError, format_count, require_count, require_probability, resolve_seed
from mmlppl.progress import shows_progress
from mmlppl.tables.observed import Observed
from mmlppl.tables.table import Table

Cdf = Callable[[Array, Array], Array]
"""Maps values and their row numbers to probabilities."""
_MAX_DRAWN_CELL_COUNT = 100_000_000
_MAX_COUNT = 2.0**51  # float64 represents adjacent integers exactly at this size


class Interval(NamedTuple):
    lower: Array
    upper: Array


class PlotAxis(NamedTuple):
    column: str | None
    has_several_series: bool


class Spread(NamedTuple):
    mean: Array
    aleatoric_var: Array
    epistemic_var: Array


class Prediction(Plottable, ABC):
    """One distribution for each row, on the scale of the observed column.

    ``aleatoric_sd`` is the noise that no amount of data removes, ``epistemic_sd`` the uncertainty about the
    parameters, and their squares add up to the square of ``sd``.

    Examples
    --------
    >>> model = mp.Regression("y ~ x", prior=mp.Flat(), noise=1)
    >>> prediction = mp.fit(model, {"x": [0, 1, 2], "y": [4, 5, 6]}).predict({"x": [1]})
    >>> prediction.mean.round(2), prediction.aleatoric_sd.round(2), prediction.epistemic_sd.round(2)
    (array([5.]), array([1.]), array([0.58]))
    """

    centre = "mean"
    """``"median"`` where no mean exists. ``sd`` is then half the width of the central 68% interval."""
    columns: tuple[str, ...] = ()
    """The columns that are predicted together, if any. With several, ``cdf_at`` counts cells rather than rows."""
    has_values = False
    """Whether the predicted rows themselves hold those columns, as they do for a family without predictors."""
    band = "a new observation"
    """The quantity that ``interval``, ``quantile`` and ``cdf`` describe."""
    step: float | None = None
    """Every possible value is a multiple of this, if the response is discrete."""
    remarks: tuple[str, ...] = ()
    table: Table | None = None
    """The predicted rows of a regression."""
    choose_axis: Callable[[], PlotAxis] | None = None
    history: tuple[Table, Observed] | None = None
    sampler: Callable[[Draws, np.random.Generator], Array] | None = None
    """From posterior draws to joint draws of the rows, as row by draw."""
    _sample_posterior: Callable[[int, np.random.Generator], Draws] | None = None

    def __init__(self, index: pd.Index, outside: Array | None = None) -> None:
        self.index = index
        self.outside = np.zeros(len(index), dtype=bool) if outside is None else outside
        """A mask of the rows outside a predictor's training range or in a new group."""

    @abstractmethod
    def _compute_spread(self) -> Spread: ...

    @abstractmethod
    def logpdf_at(self, values: Array, rows: Array) -> Array: ...

    @abstractmethod
    def cdf_at(self, values: Array, rows: Array) -> Array: ...

    def __len__(self) -> int:
        return len(self.index)

    @cached_property
    @shows_progress("Predicting")
    def spread(self) -> Spread:
        return self._compute_spread()

    @property
    def mean(self) -> Array:
        return self.spread.mean

    @property
    def sd(self) -> Array:
        return np.sqrt(self.spread.aleatoric_var + self.spread.epistemic_var)

    @property
    def aleatoric_sd(self) -> Array:
        return np.sqrt(self.spread.aleatoric_var)

    @property
    def epistemic_sd(self) -> Array:
        return np.sqrt(self.spread.epistemic_var)

    @shows_progress("Predicting")
    def quantile(self, prob: float) -> Array:
        """Each row's quantile at probability ``prob``.

        Parameters
        ----------
        prob : float
            Between 0 and 1.

        Returns
        -------
        array

        Examples
        --------
        >>> model = mp.Regression("y ~ x", prior=mp.Flat(), noise=1)
        >>> prediction = mp.fit(model, {"x": [0, 1, 2], "y": [4, 5, 6]}).predict({"x": [1]})
        >>> prediction.quantile(0.975).round(2)
        array([7.26])
        """
        return invert_cdf(self.cdf_at, require_probability("prob", prob), self.mean, self.sd)

    @shows_progress("Predicting")
    def interval(self, prob: float = 0.89) -> Interval:
        """The equal-tailed interval for a new observation.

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
        >>> np.round(prediction.interval(0.95), 2).tolist()
        [[2.74], [7.26]]
        """
        return Interval(*self._compute_quantiles(get_tail_probabilities(prob)))

    def _compute_quantiles(self, probabilities: list[float]) -> Array:
        """Return one row of quantiles per probability. A subclass may compute them jointly."""
        return np.array([self.quantile(probability) for probability in probabilities])

    @shows_progress("Predicting")
    def logpdf(self, y: Any = None) -> Array:
        """The log density of some values, or their log probability if the response is discrete.

        Parameters
        ----------
        y : number or array
            One value for each row, or any array that broadcasts to the rows. For a mixture or PPCA it is any number
            of rows, and by default the predicted rows themselves.

        Returns
        -------
        array

        Examples
        --------
        >>> model = mp.Regression("y ~ x", prior=mp.Flat(), noise=1)
        >>> prediction = mp.fit(model, {"x": [0, 1, 2], "y": [4, 5, 6]}).predict({"x": [1]})
        >>> prediction.logpdf(5).round(2)
        array([-1.06])
        """
        if not self.columns:
            return self._evaluate_broadcast(self.logpdf_at, self.encode_observations(y), (len(self),))
        values = self.encode_observations(y)
        return self.logpdf_at(values, np.arange(len(values)))

    @shows_progress("Predicting")
    def cdf(self, y: Any) -> Array:
        """The probability of a value at or below ``y``.

        Parameters
        ----------
        y : number or array
            One value for each row, or any array that broadcasts to the rows.

        Returns
        -------
        array

        Examples
        --------
        >>> model = mp.Regression("y ~ x", prior=mp.Flat(), noise=1)
        >>> prediction = mp.fit(model, {"x": [0, 1, 2], "y": [4, 5, 6]}).predict({"x": [1]})
        >>> prediction.cdf(5).round(2)
        array([0.5])
        """
        return self._evaluate_broadcast(
            self.cdf_at, y, (len(self), len(self.columns)) if self.columns[1:] else (len(self),)
        )

    def attach_posterior(self, sample: Callable[[int, np.random.Generator], Draws]) -> None:
        self._sample_posterior = sample

    @shows_progress("Predicting")
    def get_draws(self, draws: int = 4000, *, seed: int | None = 0) -> pd.DataFrame:
        """Joint draws of a new observation in every row, so that a total or a difference has the right interval.

        Parameters
        ----------
        draws : int
            Their number.
        seed : int or None
            The same seed gives the same draws.

        Returns
        -------
        DataFrame
            A row for each draw, and a column for each predicted row. Labels are given as their numbers.

        Examples
        --------
        >>> model = mp.Regression("y ~ x", prior=mp.Flat(), noise=1)
        >>> prediction = mp.fit(model, {"x": [0, 1, 2], "y": [4, 5, 6]}).predict({"x": [3, 4]})
        >>> round(prediction.get_draws().sum(axis=1).mean())
        15
        """
        if self.sampler is None or self._sample_posterior is None:
            raise ModelError("get_draws needs a regression with one response. For several, use those of .outputs.")
        count = require_count("draws", draws, most=max(_MAX_DRAWN_CELL_COUNT // max(len(self), 1), 1))
        rng = np.random.default_rng(resolve_seed(seed))
        return pd.DataFrame(self.sampler(self._sample_posterior(count, rng), rng).T, columns=self.index)

    def encode_observations(self, y: Any) -> Any:
        """Convert the observations ``y`` to the numbers that ``logpdf_at`` takes."""
        return y

    def compute_losses(self, values: Array) -> dict[str, Array]:
        """Return each row's errors, by name, for the observed ``values``."""
        errors = (values - self.mean).reshape(len(values), -1)
        return {"squared_error": (errors**2).sum(axis=1), "absolute_error": np.abs(errors).sum(axis=1)}

    def _evaluate_broadcast(self, function: Cdf, y: Any, shape: tuple[int, ...]) -> Array:
        try:
            y = np.asarray(y, dtype=float)
        except TypeError, ValueError:
            raise DataError("y must hold numbers.") from None
        if not np.isfinite(y).all():
            raise DataError(f"y is missing or infinite at position {np.flatnonzero(~np.isfinite(y))[0]}.")
        try:
            values, rows = np.broadcast_arrays(y, np.arange(np.prod(shape)).reshape(shape))
        except ValueError:
            raise DataError(f"y has shape {y.shape}, but there are {format_count(len(self), 'row')}.") from None
        return function(values.ravel(), rows.ravel()).reshape(values.shape)

    @shows_progress("Predicting")
    def to_frame(self, prob: float = 0.89) -> pd.DataFrame:
        """A row for each prediction. Its first column is headed ``mean`` or ``median``, whichever it is.

        Parameters
        ----------
        prob : float
            The probability between ``lower`` and ``upper``.

        Returns
        -------
        DataFrame

        Examples
        --------
        >>> model = mp.Regression("y ~ x", prior=mp.Flat(), noise=1)
        >>> prediction = mp.fit(model, {"x": [0, 1, 2], "y": [4, 5, 6]}).predict({"x": [1]})
        >>> prediction.to_frame().columns.tolist()
        ['mean', 'sd', 'aleatoric_sd', 'epistemic_sd', 'lower', 'upper', 'outside']
        """
        if self.has_values:
            return pd.DataFrame({"log_density": self.logpdf()}, index=self.index)
        spreads = {name: getattr(self, name) for name in ("sd", "aleatoric_sd", "epistemic_sd")}
        frame_columns = {self.centre: self.mean, **spreads}
        frame_columns |= self.interval(prob)._asdict()
        if self.columns:
            frame_columns = {
                f"{name} {self._get_centre_name(name) if heading == self.centre else heading}": values[:, index]
                for index, name in enumerate(self.columns)
                for heading, values in frame_columns.items()
            }
        return pd.DataFrame(frame_columns | {"outside": self.outside}, index=self.index)

    def _get_centre_name(self, column: str) -> str:
        """Return ``"mean"`` or ``"median"`` for ``column``. It can differ between outputs."""
        return getattr(self, "outputs", {}).get(column, self).centre

    @property
    def notes(self) -> list[str]:
        notes = list(self.remarks)
        if self.centre == "median":
            notes.append("No mean exists, so the median is given, and sd is half the width of the central 68%.")
        if self.outside.any():
            count = format_count(int(self.outside.sum()), "row")
            notes.append(f"{count} outside the training range or its groups: an extrapolation.")
        return notes

    def build_display(self) -> DisplayContent:
        bounds = [f"lower and upper bound the central 89% of {self.band}."] * (not self.has_values)
        return DisplayContent(f"Prediction for {format_count(len(self), 'row')}", self.to_frame(), bounds + self.notes)


def get_tail_probabilities(prob: float) -> list[float]:
    """Return the cdf values at the bounds of the central interval of probability ``prob``."""
    tail = (1 - require_probability("prob", prob)) / 2
    return [tail, 1 - tail]


def invert_cdf(cdf: Cdf, probability: float, centre: Array, spread: Array) -> Array:
    """Return each row's quantile by root finding, starting from that of N(``centre``, ``spread``²)."""
    from scipy.optimize.elementwise import bracket_root, find_root

    target = ndtri(probability)

    def compute_residual(z_scores: Array, rows: Array) -> Array:
        rows = rows.astype(int)
        probabilities = cdf((centre[rows] + z_scores * spread[rows]).ravel(), rows.ravel()).reshape(z_scores.shape)
        return ndtri(np.clip(probabilities, 1e-300, 1 - 1e-16)) - target  # nearly linear, so few steps are needed

    rows = np.arange(len(centre))
    if not len(rows):
        return centre
    bracket = bracket_root(compute_residual, target - 0.3, target + 0.3, args=(rows,), maxiter=200).bracket
    return (
        centre
        + spread * find_root(compute_residual, bracket, args=(rows,), tolerances={"xatol": 1e-11, "fatol": 1e-11}).x
    )


def invert_discrete_cdf(cdf: Cdf, probability: float, centre: Array, spread: Array) -> Array:
    """Return each row's smallest count with ``cdf >= probability``, by exponential search and bisection."""
    initial = np.nan_to_num(centre + ndtri(probability) * np.minimum(spread, centre + 1), posinf=_MAX_COUNT)
    candidate = np.round(np.clip(initial, 0, _MAX_COUNT))
    lower, upper = np.full(len(candidate), -1.0), np.full(len(candidate), 2 * _MAX_COUNT)
    stride = np.ceil(np.sqrt(candidate + 1) / 8)
    while len(rows := np.flatnonzero(upper - lower > 1)):
        is_reached = cdf(candidate[rows], rows) >= probability
        upper[rows[is_reached]], lower[rows[~is_reached]] = candidate[rows[is_reached]], candidate[rows[~is_reached]]
        step = np.minimum(stride, np.floor((upper - lower) / 2))[rows]
        candidate[rows] += np.where(is_reached, -step, step)
        stride *= 2
    return upper


def compute_median_spread(quantile: Callable[[float], Array], aleatoric_fraction: Array) -> Spread:
    """Return quantile-based substitutes for the moments of a distribution that has none."""
    variance = ((quantile(ndtr(1.0)) - quantile(ndtr(-1.0))) / 2) ** 2
    return Spread(quantile(0.5), variance * aleatoric_fraction, variance * (1 - aleatoric_fraction))
