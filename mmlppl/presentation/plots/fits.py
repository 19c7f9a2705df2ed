"""The panels that every fit has: the posterior, and predictive checks."""

from functools import partial, singledispatch
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mmlppl.arrays import Array, select_spaced_indices
from mmlppl.errors import DataError
from mmlppl.evaluation.kernel import EquivalentKernel
from mmlppl.inference.fitting import Fit
from mmlppl.inference.intervals import DEFAULT_PROB, compute_tails, format_percent
from mmlppl.latent.problem import RegressionProblem
from mmlppl.latent.specification import Specification
from mmlppl.likelihoods.reparameterised import Labelled
from mmlppl.presentation.plots.canvas import (
    GREY,
    INK,
    MAX_DOT_COUNT,
    SKY,
    Panel,
    Panels,
    build_panels,
    draw_dot_plot,
    draw_ecdf_difference,
    format_label,
    set_labels,
)
from mmlppl.tables.table import Table

MAX_PANEL_COUNT = 6
_MAX_BAR_COUNT = 40
_MAX_REPLICATE_COUNT = 200


@singledispatch
def build_family_panels(model: object, fit: Fit, prob: float) -> Panels:
    return {}


@build_panels.register
def _build_fit_panels(fit: Fit, prob: float = DEFAULT_PROB) -> Panels:
    fit.warn_if_unconverged()
    model_panels = build_family_panels(fit.model, fit, prob) if len(fit.problem.table) else {}
    caption = f"Posterior means, with {format_percent(prob)} intervals."
    panels = model_panels | {
        "posterior": Panel(lambda ax: draw_summary(fit.summary(prob), prob, ax), caption, not model_panels)
    }
    if len(fit.problem.table):
        caption = "The observed values beside 20 tables simulated from the fit. They should look alike."
        for column_index in range(min(fit.observed.values[0].size, MAX_PANEL_COUNT)):
            panels[f"ppc {column_index + 1}" if column_index else "ppc"] = Panel(
                partial(_draw_predictive_check, fit, column_index), caption, False
            )
        if isinstance(fit.problem, RegressionProblem):
            if isinstance(family := fit.problem.model.likelihood, Labelled):
                caption = "Each level's share of the rows, beside its range in tables simulated from the fit."
                panels["ppc"] = Panel(partial(_draw_level_shares, fit, family, prob), caption, False)
            elif family.discrete and not fit.model.is_binary:
                caption = (
                    "The observed counts hang from the expected ones. A bar that ends outside the band is a count "
                    "that is too common (below) or too rare (above) for the model."
                )
                panels["ppc"] = panels["rootogram"] = Panel(partial(_draw_rootogram, fit, prob), caption, False)
            caption = "Left-out rows' places in their predictions. A well-calibrated model stays inside the band."
            panels["loo_pit"] = Panel(partial(_draw_loo_pit, fit), caption, False)
    return panels


def draw_summary(summary: pd.DataFrame, prob: float, ax: Axes) -> None:
    table = summary.replace(np.inf, np.nan)
    draw_dot_plot(ax, table.index, table["mean"], table.filter(regex="^eti").sub(table["mean"], axis=0).abs().T)
    suffix = f" (the first {MAX_DOT_COUNT})" * (len(table) > MAX_DOT_COUNT)
    set_labels(ax, f"Posterior{suffix}", f"mean and {format_percent(prob)} interval")


def _draw_predictive_check(fit: Fit, column_index: int, ax: Axes) -> None:
    columns = [list(fit.simulate_columns(seed).items())[column_index] for seed in range(20)]
    name, observed = columns[0][0], fit.observed.values.reshape(fit.n_rows, -1)[:, column_index]
    if fit.model.is_binary:
        encode = fit.predict(fit.problem.table.take(slice(1))).encode_observations
        ax.hist([encode(values).mean() for _, values in columns], color=SKY, label="simulated")
        ax.axvline(observed.mean(), color=INK, label="observed")
        set_labels(ax, "Posterior predictive check", "share of successes", "tables", legend=True)
        return
    rows = select_spaced_indices(fit.n_rows, 200)
    ecdf = (rows + 0.5) / fit.n_rows
    for i, (_, values) in enumerate(columns):
        ax.plot(np.sort(values)[rows], ecdf, color=SKY, alpha=0.5, lw=0.8, label=None if i else "simulated")
    ax.plot(np.sort(observed)[rows], ecdf, color=INK, label="observed")
    set_labels(ax, "Posterior predictive check", format_label(name), "share of rows below", legend=True)


def _draw_level_shares(fit: Fit, family: Labelled, prob: float, ax: Axes) -> None:
    positions = np.arange(len(family.levels))

    def compute_shares(codes: Array) -> Array:
        return np.bincount(codes, minlength=len(positions)) / len(codes)

    columns = (values for seed in range(100) for values in fit.simulate_columns(seed).values())
    simulated = [
        compute_shares(values.codes if isinstance(values, pd.Categorical) else family.get_codes(values))
        for values in columns
    ]
    ax.bar(positions, compute_shares(family.get_codes(fit.observed.values)), color=SKY, label="observed")
    ax.vlines(
        positions,
        *np.quantile(simulated, compute_tails(prob), axis=0),
        color=INK,
        label=f"{format_percent(prob)} of simulated tables",
    )
    ax.set_xticks(positions, [format_label(level, 12) for level in family.levels], rotation=90 * (len(positions) > 5))
    set_labels(ax, "Posterior predictive check", format_label(fit.observed.name), "share of rows", legend=True)


def _draw_rootogram(fit: Fit, prob: float, ax: Axes) -> None:
    """Draw a hanging rootogram (Kleiber and Zeileis, 2016). The square root stabilises the bars' variance."""
    observed = fit.observed.values
    low, high = observed.min(), np.quantile(observed, 0.99, method="higher")
    low = 0 if low < _MAX_BAR_COUNT / 2 else low
    width = (high - low) // _MAX_BAR_COUNT + 1
    starts = np.arange(low, high + 2 * width, width)

    def compute_root_counts(values: Array) -> Array:
        bin_indices = np.clip((values.astype(float) - low) // width, 0, len(starts) - 1).astype(int)
        return np.sqrt(np.bincount(bin_indices, minlength=len(starts)))

    seeds = range(int(np.clip(4e6 / fit.n_rows, 20, _MAX_REPLICATE_COUNT)))
    simulated = np.array([compute_root_counts(*fit.simulate_columns(seed).values()) for seed in seeds])
    expected, observed_roots, centres = (
        np.sqrt((simulated**2).mean(axis=0)),
        compute_root_counts(observed),
        starts + (width - 1) / 2,
    )
    lower, upper = np.quantile(expected - simulated, compute_tails(prob), axis=0)
    ax.use_sticky_edges = False
    ax.bar(centres, observed_roots, 0.8 * width, expected - observed_roots, color=SKY, label="observed")
    ax.bar(
        centres, upper - lower, width, lower, color=GREY, alpha=0.3, label=f"where {format_percent(prob)} of bars end"
    )
    ax.plot(centres, expected, "o-", color=INK, markersize=3, lw=1, label="expected")
    ax.axhline(0, color=GREY, lw=0.8)
    ax.locator_params("x", integer=True)
    x_label = f"{format_label(fit.observed.name, 20)} (the last bar is {starts[-1]:g} or more)"
    set_labels(ax, "Rootogram", x_label, "square root of the rows' count", legend=True)


def _draw_loo_pit(fit: Fit, ax: Axes) -> None:
    draw_ecdf_difference(ax, {"": fit.loo_pit(500).to_numpy()})
    set_labels(ax, "LOO-PIT", "predicted probability below the observed value", "excess share of rows")


def _get_typical_values(model: Specification, table: Table) -> dict[str, Any]:
    """Return each predictor's median or mode. It is an observed value, since a number may encode a level."""
    return {
        name: np.sort(table.get_numbers(name))[len(table) // 2]
        if table.is_numeric(name)
        else table.frame[name].mode()[0]
        for name in model.predictors
    }


def _is_continuous_predictor(model: Specification, table: Table, name: str) -> bool:
    """Whether a predictor has more than two values, and the formula is defined between them."""
    if not table.is_numeric(name) or len(np.unique(table.get_numbers(name))) <= 2:
        return False
    try:
        model.design_matrix(
            pd.DataFrame(_get_typical_values(model, table) | {name: np.linspace(*table.get_range(name), 100)})
        )
    except DataError:
        return False
    return True


@build_panels.register
def _build_kernel_panels(kernel: EquivalentKernel) -> Panels:
    model, table = kernel.problem.model, kernel.problem.rows

    def draw(name: str, ax: Axes) -> None:
        values = np.linspace(*table.get_range(name), 201)
        grid = pd.DataFrame(_get_typical_values(model, table) | {name: values})
        for index, weights in zip((30, 100, 170), kernel(grid.iloc[[30, 100, 170]], grid), strict=True):
            (line,) = ax.plot(values, weights, label=f"at {values[index]:.3g}")
            ax.axvline(values[index], color=line.get_color(), lw=0.6, ls=":")
        ax.axhline(0, color=GREY, lw=0.6)
        set_labels(ax, "Equivalent kernel", format_label(name), "weight of an observation there", legend=True)

    names = [name for name in model.design.learnt.ranges if _is_continuous_predictor(model, table, name)]
    return {name: Panel(partial(draw, name), "") for name in names}
