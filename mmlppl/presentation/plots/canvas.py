"""The shared plot style, and the ``Panel`` type that figures and reports are built from."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import cache, singledispatch
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
import pandas as pd
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.font_manager import fontManager
from numpy.typing import ArrayLike

from mmlppl.arrays import Array

# Okabe and Ito's palette, which is safe for colour-blind readers.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9")
GREY, INK = "#8a8a8a", "#222222"
PANEL_SIZE = (4.8, 3.4)
MAX_DOT_COUNT = 25
_CJK_FONTS = ("Noto Sans CJK JP", "Arial Unicode MS", "Malgun Gothic", "Microsoft YaHei")


class Panel(NamedTuple):
    draw: Callable[[Axes], None]
    caption: str
    main: bool = True
    size: tuple[float, float] = PANEL_SIZE
    """In inches."""


Panels = dict[str, Panel]


@singledispatch
def build_panels(result: object, prob: float | None = None) -> Panels:
    """Return the panels available for ``result``, by name. An implementation takes ``prob`` only if it can use it."""
    raise NotImplementedError(type(result))


@cache
def _get_rc_params() -> Any:
    installed = {font.name for font in fontManager.ttflist}
    return {
        "font.family": ["DejaVu Sans", *(name for name in _CJK_FONTS if name in installed)],
        "font.size": 9.5,
        "axes.titlesize": 10.5,
        "axes.titlelocation": "left",
        "axes.prop_cycle": cycler(color=COLOURS),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.fontsize": 8,
        "legend.framealpha": 0.8,
        "legend.edgecolor": "none",
        "svg.fonttype": "none",
        "svg.hashsalt": "mmlppl",
    }


def apply_style() -> AbstractContextManager[None]:
    return mpl.rc_context(_get_rc_params())


def format_label(text: object, width: int = 34) -> str:
    """Truncate ``text`` to ``width`` characters and escape mathtext."""
    text = str(text)
    text = text if len(text) <= width else f"{text[: width - 8]}…{text[-7:]}"
    return text.replace("$", r"\$")


def set_labels(ax: Axes, title: str, x: str = "", y: str = "", legend: bool = False) -> None:
    ax.set(title=title, xlabel=x, ylabel=y)
    if legend:
        ax.legend()


def set_date_axis(ax: Axes) -> None:
    """Label the x axis with dates. Matplotlib also counts days since 1970-01-01."""
    ax.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=7))
    ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))


def draw_dot_plot(
    ax: Axes,
    names: Iterable[object],
    centres: pd.Series,
    errors: ArrayLike | None = None,
    max_count: int = MAX_DOT_COUNT,
) -> None:
    """Draw one labelled row per value of ``centres``, from the top down."""
    positions = np.arange(len(centres))[:max_count]
    errors = None if errors is None else np.nan_to_num(np.asarray(errors))[..., :max_count]
    ax.errorbar(np.asarray(centres)[:max_count], positions, xerr=errors, fmt="o", markersize=4, color=BLUE)
    ax.set_yticks(
        positions,
        [format_label(name, 26) for name in list(names)[:max_count]],
        fontsize=9 if len(positions) < 14 else 6.5,
    )
    ax.set_ylim(len(positions) - 0.4, -0.6)


def draw_ecdf_difference(ax: Axes, series: Mapping[str, Array]) -> None:
    """Draw each series' empirical cdf minus the uniform cdf, with a 95% simultaneous band."""
    grid = np.linspace(0, 1, 201)
    for name, values in series.items():
        ecdf = np.searchsorted(np.sort(values), grid, "right") / len(values)
        ax.plot(grid, ecdf - grid, lw=1.3, label=" " + format_label(name))
    half_width = 1.358 / np.sqrt(len(values))  # Kolmogorov's 95% point
    ax.fill_between(
        grid, np.maximum(-half_width, -grid), np.minimum(half_width, 1 - grid), color=GREY, alpha=0.18, lw=0
    )
