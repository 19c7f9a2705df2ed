"""Figures, in matplotlib."""

from inspect import signature
from typing import Any

from matplotlib.axes import Axes

from mmlppl.errors import ModelError, format_suggestion, require_probability
from mmlppl.presentation.plots import effects, fits, forest, graphs, latent, predictions, pymc_fits, results  # noqa: F401  (they register their panels)
from mmlppl.presentation.plots.canvas import Panels, apply_style, build_panels


def _select_panels(result: object, prob: float | None) -> Panels:
    if prob is None:
        return build_panels(result)
    if "prob" not in signature(build_panels.dispatch(type(result))).parameters:
        raise ModelError("prob does not apply to this plot. Omit it, or pass it to the call that made this result.")
    return build_panels(result, require_probability("prob", prob))


def plot_result(result: object, kind: str | None, ax: Axes | None, prob: float | None) -> Any:
    import matplotlib.pyplot as plt

    if kind == "trace" and ax is None and hasattr(result, "idata"):
        from arviz_plots import plot_trace_dist

        return plot_trace_dist(result.idata, backend="matplotlib").viz["figure"].item()
    panels = _select_panels(result, prob)
    if not panels:
        raise ModelError("There is nothing to draw: the model has no continuous predictor.")
    if kind is not None and kind not in panels:
        hint = "It needs a regression with se=, and its rows." if kind == "forest" else format_suggestion(kind, panels)
        raise ModelError(f"This result has no plot {kind!r}. {hint}")
    selected_panels = [panels[kind]] if kind else [panel for panel in panels.values() if panel.main]
    n_columns = min(len(selected_panels), 2)
    n_rows = -(-len(selected_panels) // n_columns)
    # Created outside the style context, whose exit would reset the rcParams of a backend initialised here.
    width, height = map(max, zip(*(panel.size for panel in selected_panels), strict=True))
    size = (width * n_columns, height * n_rows)
    figure = plt.figure(figsize=size, layout="constrained") if ax is None else ax.figure
    with apply_style():
        for subplot_number, panel in enumerate(selected_panels if ax is None else selected_panels[:1], 1):
            panel.draw(figure.add_subplot(n_rows, n_columns, subplot_number) if ax is None else ax)
    return figure
