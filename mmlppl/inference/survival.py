"""Survival curves, medians and restricted means, from any regression of a positive time."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mmlppl.arrays import Array, compute_weighted_row_quantiles, get_draw_weights, iter_row_blocks
from mmlppl.core.prediction import get_tail_probabilities
from mmlppl.display import DisplayContent, Plottable
from mmlppl.errors import DataError, ModelError, format_list
from mmlppl.inference.effects.predictors import Predictor
from mmlppl.inference.effects.result import format_value
from mmlppl.inference.effects.submodels import build_submodels
from mmlppl.inference.posterior import Posterior
from mmlppl.integrators.sobol import thin_draws
from mmlppl.latent.inputs import Inputs
from mmlppl.latent.prediction import validate_new_rows
from mmlppl.latent.recording import read_entries, read_sides
from mmlppl.tables.reading import Data, coerce_table
from mmlppl.tables.table import Table, align_column_names

_NODE_COUNT = 40
_CELL_BUDGET, _MIN_DRAW_COUNT = 400_000, 400
"""Of rows times draws, at one time."""


class KaplanMeier(NamedTuple):
    times: Array
    survival: Array
    """From each time until the next."""

    @classmethod
    def from_rows(cls, times: Array, is_event: Array, entries: Array) -> KaplanMeier:
        distinct, indices = np.unique(times, return_inverse=True)
        at_risk = np.searchsorted(np.sort(entries), distinct) - np.searchsorted(np.sort(times), distinct)
        return cls(np.append(0, distinct), np.append(1, np.cumprod(1 - np.bincount(indices, is_event) / at_risk)))


class Survival(Plottable):
    """The probability that the event has not happened by each time, for each row of a table.

    Attributes
    ----------
    table : DataFrame
        The predictors, ``time``, and the ``mean``, ``lower`` and ``upper`` of the survival probability.
    median : DataFrame
        For each row, the time by which half have had the event: ``median``, ``lower`` and ``upper``.
    restricted_mean : DataFrame
        For each row, the mean time without the event up to the last of the times: ``mean``, ``lower`` and ``upper``.
    """

    def __init__(self, posterior: Posterior, new: Data, times: Any, prob: float) -> None:
        submodel, *others = build_submodels(posterior)
        self.model, self._problem, self.prob = submodel.model, posterior.problem, prob
        self._tails, training = np.array(get_tail_probabilities(prob)), posterior.problem.table
        if others or self.model.likelihood.discrete or self.model.hurdle or not self.model.response.is_increasing:
            raise ModelError('predict_survival needs a model of one time, such as family="cox" or log(time) ~ x.')
        self._profiles = self._read_profiles(new)
        self.averaged = [name for name in self.model.predictors if name not in self._profiles.names]
        if not len(training) and (self.averaged or times is None):
            raise DataError(
                "A loaded fit does not hold its training rows, so pass times=, and a table with "
                f"{format_list(map(repr, self.model.predictors))}."
            )
        self.times = self._read_times(times)
        row_count = len(self._profiles) * (len(training) if self.averaged else 1)
        self._draws = thin_draws(submodel.draws, max(_CELL_BUDGET // row_count, _MIN_DRAW_COUNT))
        self.table = self.tabulate_curves(self.times)

    def _read_profiles(self, new: Data) -> Table:
        if new is None:
            return Table(pd.DataFrame(index=range(1)))
        table = coerce_table(new).with_index_columns(predictors := self.model.predictors)
        names = [name for name in predictors if name in align_column_names(table.names, predictors)]
        if not len(table) or (predictors and not names):
            raise DataError(f"The table needs rows, and one or more of the predictors {format_list(predictors)}.")
        return table.select_complete(names, can_drop=False)

    def _read_times(self, times: Any) -> Array:
        if times is None:
            return np.linspace(0, self._problem.observed.values.max(), 5)[1:]
        values = np.ravel(times)
        if values.dtype.kind not in "iuf" or not (
            np.isfinite(values).all() and values.min(initial=0) >= 0 and values.any()
        ):
            raise DataError(f"times must be numbers from 0, not all 0, in the response's unit, not {times!r}.")
        return values.astype(float)

    def _build_inputs(self, index: int) -> Inputs:
        """Of the training rows with one profile's values or, if it has every predictor, of the profile itself."""
        table = self._profiles.take(np.full(len(self._problem.table) if self.averaged else 1, index))
        if self.averaged:
            table = self._problem.table.assign({name: table.frame[name].array for name in table.names})
        return Inputs.from_table(self.model, validate_new_rows(self.model, table))

    def _map_profiles(self, function: Callable[[Inputs], Array]) -> Array:
        return np.array([function(self._build_inputs(index)) for index in range(len(self._profiles))])

    def _compute_survival(self, inputs: Inputs, times: Array) -> Array:
        """Return time by draw, on average over the rows."""
        modelled, row_count = self.model.response.to_model(times)[0], len(inputs.offset)
        totals = np.zeros((len(times), len(self._draws["coef"])))
        for rows in iter_row_blocks(row_count, 4 * totals.shape[1]):
            block = inputs.take(rows)
            linear, parameters = block.compute_linear(self._draws), block.compute_parameters(self.model, self._draws)
            for total, time in zip(totals, modelled, strict=True):
                total += np.exp(self.model.likelihood.log_sf(np.full((1, 1), time), linear, **parameters)).sum(axis=0)
        return totals / row_count

    def _compute_medians(self, inputs: Inputs) -> Array:
        linear, parameters = inputs.compute_linear(self._draws), inputs.compute_parameters(self.model, self._draws)
        medians = self.model.response.to_observed(
            self.model.likelihood.distribution(linear, **parameters).isf(np.array(0.5))
        )
        if len(medians) == 1:
            return medians[0]
        # The average curve's median lies among those of its rows.
        grid = np.unique(np.quantile(np.maximum(medians, 1e-100), np.linspace(0, 1, _NODE_COUNT)))
        hazards = -np.log(np.clip(self._compute_survival(inputs, grid), 1e-300, 1 - 1e-16))
        return np.exp([np.interp(np.log(np.log(2)), curve, np.log(grid)) for curve in np.log(hazards).T])

    def _summarise(self, values: Array, centre: str, repeats: int = 1, **keys: Array) -> pd.DataFrame:
        weights = get_draw_weights(self._draws)
        median, lower, upper = compute_weighted_row_quantiles(values, weights, np.append(0.5, self._tails)).T
        statistics = keys | {centre: median if centre == "median" else values @ weights, "lower": lower, "upper": upper}
        table = self._profiles.frame.take(np.repeat(np.arange(len(self._profiles)), repeats)).reset_index(drop=True)
        return table.rename(columns={name: f"`{name}`" for name in statistics}).assign(**statistics)

    def tabulate_curves(self, times: Array) -> pd.DataFrame:
        curves = self._map_profiles(lambda inputs: self._compute_survival(inputs, times))
        return self._summarise(np.vstack(list(curves)), "mean", len(times), time=np.tile(times, len(curves)))

    @cached_property
    def median(self) -> pd.DataFrame:
        return self._summarise(self._map_profiles(self._compute_medians), "median")

    @cached_property
    def restricted_mean(self) -> pd.DataFrame:
        nodes, weights = np.polynomial.legendre.leggauss(_NODE_COUNT)
        roots, horizon = (nodes + 1) / 2, self.times.max()  # squared, since a curve may fall steeply from the start
        curves = self._map_profiles(lambda inputs: self._compute_survival(inputs, horizon * roots**2))
        return self._summarise(horizon * (weights * roots) @ curves, "mean")

    @property
    def labels(self) -> list[str]:
        records = self._profiles.frame.to_dict("records") or [{}]
        return [
            ", ".join(f"{name} {format_value(value)}" for name, value in row.items()) or "all rows" for row in records
        ]

    def estimate_kaplan_meier(self, index: int) -> KaplanMeier | None:
        """Of the training rows that share one profile's discrete values, if there are any."""
        training, times = self._problem.table, self._problem.observed.values
        if not len(training):
            return None
        matches = np.ones(len(training), dtype=bool)
        for name in self._profiles.names:
            if Predictor.build(name, [self.model], [training]).discrete_values is not None:
                matches &= training.get_level_codes(name, [self._profiles.get_labels(name)[index]]) == 0
        is_event, entries = read_sides(self.model, times, training) <= 0, read_entries(self.model, times, training)
        return KaplanMeier.from_rows(times[matches], is_event[matches], entries[matches]) if matches.any() else None

    def build_display(self) -> DisplayContent:
        notes = [f"lower and upper bound the central {100 * self.prob:g}%."]
        notes += [f"Averaged over {format_list(self.averaged)} in the training rows."] * bool(self.averaged)
        summaries = (table.iloc[:, -3:].to_numpy() for table in (self.median, self.restricted_mean))
        for label, median, mean in list(zip(self.labels, *summaries, strict=True))[:8]:
            median, mean = ("{:.4g} ({:.4g} to {:.4g})".format(*values) for values in (median, mean))
            notes.append(f"For {label}: median {median}; mean up to {self.times.max():g}, {mean}.")
        return DisplayContent(f"Survival beyond each {self.model.response.name}", self.table, notes)
