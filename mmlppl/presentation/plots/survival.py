"""Survival curves over Kaplan and Meier's."""

from itertools import cycle

import numpy as np
from matplotlib.axes import Axes

from mmlppl.inference.survival import Survival
from mmlppl.presentation.plots.canvas import COLOURS, Panel, Panels, build_panels, format_label, set_labels

_POINT_COUNT = 40


@build_panels.register
def _build_survival_panels(result: Survival) -> Panels:
    return {"survival": Panel(lambda ax: draw_survival(result, ax), "The fitted survival, over Kaplan and Meier's.")}


def draw_survival(result: Survival, ax: Axes) -> None:
    horizon, labels = result.times.max(), result.labels
    curves = result.tabulate_curves(horizon * np.linspace(0, 1, _POINT_COUNT) ** 2)
    for index, (label, colour) in enumerate(zip(labels, cycle(COLOURS))):
        curve = curves[index * _POINT_COUNT : (index + 1) * _POINT_COUNT]
        ax.fill_between(curve["time"], curve["lower"], curve["upper"], color=colour, alpha=0.2, lw=0)
        ax.plot(curve["time"], curve["mean"], color=colour, label=" " + format_label(label))
        if estimate := result.estimate_kaplan_meier(index):
            ax.step(*estimate, where="post", color=colour, lw=0.8)
    ax.set(xlim=(0, horizon), ylim=(0, 1.02))
    title = f"Survival, with {100 * result.prob:g}% intervals\nSteps: Kaplan-Meier, not adjusted"
    set_labels(ax, title, format_label(result.model.response.name), "survival probability", 1 < len(labels) <= 12)
