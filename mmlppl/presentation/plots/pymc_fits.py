"""The panels of a PyMC model's fit: its parameters, and each vector along its numeric coordinate."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes

from mmlppl.core.solutions import Variable
from mmlppl.inference.intervals import DEFAULT_PROB, compute_tails, format_percent
from mmlppl.inference.pymc_result import PyMCResult
from mmlppl.presentation.plots.canvas import BLUE, Panel, Panels, build_panels, format_label, set_labels
from mmlppl.presentation.plots.fits import draw_summary

_MAX_MAIN_CURVE_COUNT = 3


@build_panels.register
def _build_pymc_panels(fit: PyMCResult, prob: float = DEFAULT_PROB) -> Panels:
    fit.warn_if_unconverged()
    curves = [variable for variable in fit.problem.variables if _is_curve(variable)]
    others = [variable for variable in fit.problem.variables if variable not in curves] or curves
    caption = f"The posterior median, with its {format_percent(prob)} interval."
    panels = {
        variable.name: Panel(partial(_draw_curve, fit, variable, prob), caption, index < _MAX_MAIN_CURVE_COUNT)
        for index, variable in enumerate(curves)
    }
    caption = f"Posterior means, with {format_percent(prob)} intervals."
    return panels | {
        "posterior": Panel(lambda ax: draw_summary(fit.posterior.summary(others, prob), prob, ax), caption)
    }


def _is_curve(variable: Variable) -> bool:
    """Whether it is a vector whose coordinate holds floats. Integers are taken to be labels."""
    return len(variable.shape) == 1 and all(isinstance(x, float) for labels in variable.coords.values() for x in labels)


def _draw_curve(fit: PyMCResult, variable: Variable, prob: float, ax: Axes) -> None:
    ((dimension, coordinates),) = variable.coords.items()
    order = np.argsort(coordinates)
    lower, upper, median = np.quantile(
        fit.posterior.draws[variable.name][:, order], [*compute_tails(prob), 0.5], axis=0
    )
    ax.fill_between(np.sort(coordinates), lower, upper, color=BLUE, alpha=0.2, lw=0)
    ax.plot(np.sort(coordinates), median, color=BLUE)
    set_labels(ax, f"Median and {format_percent(prob)} interval", format_label(dimension), format_label(variable.name))
