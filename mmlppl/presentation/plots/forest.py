"""The forest plot of a meta-analysis."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes

from mmlppl.inference.intervals import format_percent
from mmlppl.inference.meta_analysis import NEW_STUDY, POOLED, PooledStudies, pool_studies
from mmlppl.presentation.plots.canvas import (
    BLUE,
    GREY,
    INK,
    PANEL_SIZE,
    RED,
    Panel,
    Panels,
    build_panels,
    format_label,
    set_labels,
)

_MAX_LABEL_COUNT = 100
_ROW_HEIGHT = 0.21
"""In inches."""
_CAPTION = (
    "Squares: the observed effects, with areas in proportion to 1 / se². Ticks: their fitted true effects. "
    "Diamond: the pooled effect. Thick line, if any: the prediction interval for a new study's true effect."
)


@build_panels.register
def build_forest_panels(result: PooledStudies, prob: float | None = None) -> Panels:
    result = result if prob is None else pool_studies(result.posterior, prob)
    height = max(PANEL_SIZE[1], 1.7 + _ROW_HEIGHT * min(len(result.studies), _MAX_LABEL_COUNT))
    return {"forest": Panel(partial(_draw_forest, result), _CAPTION, size=(6.4, height))}


def _draw_forest(result: PooledStudies, ax: Axes) -> None:
    studies, count = result.studies, len(result.studies)
    is_labelled = count <= _MAX_LABEL_COUNT
    studies = studies if is_labelled else studies.sort_values("observed")
    positions = np.arange(count) * min(1, _MAX_LABEL_COUNT / count)
    summary_positions = positions[-1] + 1.5 + np.arange(len(result.table))
    areas = np.maximum((60 if is_labelled else 10) * (studies["se"].min() / studies["se"]) ** 2, 5 * is_labelled)
    ax.axvline(0, color=GREY, lw=0.8)
    ax.hlines(positions, studies["lower"], studies["upper"], color=INK, lw=0.9 if is_labelled else 0.3)
    ax.scatter(studies["observed"], positions, areas, INK, marker="s", lw=0, label="observed")
    ax.plot(studies["fitted"], positions, "|", color=RED, markersize=7 if is_labelled else 2, label="fitted")

    lower, median, upper = result.table.loc[POOLED, ["lower", "median", "upper"]]
    ax.fill([lower, median, upper, median], summary_positions[0] + np.array([0, 0.38, 0, -0.38]), color=BLUE, lw=0)
    if NEW_STUDY in result.table.index:
        ax.hlines(summary_positions[1], *result.table.loc[NEW_STUDY, ["lower", "upper"]], color=BLUE, lw=3)

    labelled = studies[: count * is_labelled]
    ticks = [*positions[: len(labelled)], *summary_positions]
    intervals = [
        *labelled[["observed", "lower", "upper"]].to_numpy(),
        *result.table[["median", "lower", "upper"]].to_numpy(),
    ]
    decimals = int(np.clip(1 - np.floor(np.log10(upper - lower or 1)), 0, 8))
    texts = ["{:z.{n}f} [{:z.{n}f}, {:z.{n}f}]".format(*values, n=decimals) for values in intervals]
    ax.set_yticks(ticks, [format_label(name, 28) for name in [*labelled.index, *result.table.index]], fontsize=8)
    for position, text in zip(ticks, texts, strict=True):
        ax.annotate(text, (1.02, position), xycoords=("axes fraction", "data"), fontsize=8, va="center")
    ax.set_ylim(summary_positions[-1] + 0.8, -0.8)
    ax.tick_params("y", length=0)
    ax.spines["left"].set_visible(False)
    set_labels(ax, f"Effects, with {format_percent(result.prob)} intervals", format_label(result.quantity))
    ax.legend(loc="lower left", bbox_to_anchor=(1, 1), borderaxespad=0, handletextpad=0.1)
