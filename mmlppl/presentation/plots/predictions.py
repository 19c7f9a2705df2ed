"""Predictions against time or a predictor, after the training rows."""

import numpy as np
from matplotlib.axes import Axes

from mmlppl.arrays import Array, select_spaced_indices
from mmlppl.core.prediction import Prediction
from mmlppl.errors import ModelError, require_not_none
from mmlppl.latent.level_prediction import LevelPrediction
from mmlppl.presentation.plots.canvas import (
    BLUE,
    INK,
    Panel,
    Panels,
    build_panels,
    format_label,
    set_date_axis,
    set_labels,
)
from mmlppl.tables.table import Table

_MAX_POINT_COUNT = 5000


@build_panels.register
def _build_prediction_panels(result: Prediction, prob: float = 0.89) -> Panels:
    if result.table is None or isinstance(result, LevelPrediction):
        raise ModelError("Only predictions of one numeric response have a plot. Use fit.effect(name).plot().")
    caption = f"The prediction, with the central {100 * prob:g}% of {result.band}."
    return {"prediction": Panel(lambda ax: draw_prediction(result, prob, ax), caption, size=(6.4, 3.4))}


def _match_series(training: Table, predicted: Table, time: str) -> tuple[Array, str]:
    """Return the training rows that have the values which all the predicted rows share, and a legend entry."""
    is_match, legend = np.ones(len(training), dtype=bool), "observed"
    for name in (name for name in predicted.names if name in training.names and name != time):
        if len(predicted) > 1 and len(labels := predicted.get_labels(name).unique()) == 1:
            is_same = is_match & np.asarray(training.get_labels(name) == labels[0])
            if 1 < is_same.sum() < is_match.sum():
                is_match, legend = is_same, f"{legend}, {name} = {labels[0]}"
    return np.flatnonzero(is_match), format_label(legend, 50)


def draw_prediction(result: Prediction, prob: float, ax: Axes) -> None:
    table, response = require_not_none(result.table), ""
    time, has_several_series = require_not_none(result.choose_axis)()
    x = table.get_numbers(time) if time else np.arange(len(result))
    if result.history:
        training, observed = result.history
        response = observed.name
        if time and time in training.names:
            rows, legend = _match_series(training, table, time)
            rows = rows[select_spaced_indices(len(rows), _MAX_POINT_COUNT)]
            ax.plot(training.get_numbers(time)[rows], observed.values[rows], ".", ms=3, color=INK, label=legend)
    order = np.argsort(x, kind="stable")[select_spaced_indices(len(x), _MAX_POINT_COUNT)]
    centre, lower, upper = (values[order] for values in (result.mean, *result.interval(prob)))
    if time and len(order) > 1 and np.diff(x[order]).all() and not has_several_series:
        ax.fill_between(x[order], lower, upper, color=BLUE, alpha=0.2, lw=0)
        ax.plot(x[order], centre, color=BLUE, label=result.centre)
    else:  # a line would join rows of different series
        ax.vlines(x[order], lower, upper, color=BLUE, alpha=0.4)
        ax.plot(x[order], centre, "o", ms=3, color=BLUE, label=result.centre)
    if time and table.is_date(time):
        set_date_axis(ax)
    title = f"Prediction, with {100 * prob:g}% intervals"
    set_labels(ax, title, format_label(time or "row"), format_label(response), legend=True)
