"""The panels of effects, contrasts and slopes, and of a regression's predictors and groups."""

import textwrap
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes

from mmlppl.arrays import Array
from mmlppl.errors import DataError, require_not_none
from mmlppl.families.regression import Regression
from mmlppl.inference.effects import Effects
from mmlppl.inference.effects.predictors import Predictor
from mmlppl.inference.effects.query_arguments import TrainingSample
from mmlppl.inference.effects.result import format_value
from mmlppl.inference.effects.submodels import Submodel, build_submodels
from mmlppl.inference.effects.views import View, build_views, compute_partial_residuals
from mmlppl.inference.fitting import Fit
from mmlppl.inference.intervals import format_percent
from mmlppl.inference.meta_analysis import pool_studies
from mmlppl.inference.survival import Survival
from mmlppl.presentation.plots.canvas import (
    BLUE,
    COLOURS,
    GREY,
    INK,
    MAX_DOT_COUNT,
    SKY,
    Panel,
    Panels,
    build_panels,
    draw_dot_plot,
    format_label,
    set_date_axis,
    set_labels,
)
from mmlppl.presentation.plots.fits import MAX_PANEL_COUNT, build_family_panels
from mmlppl.presentation.plots.forest import build_forest_panels
from mmlppl.presentation.plots.survival import draw_survival
from mmlppl.tables.dates import convert_dates_to_days
from mmlppl.tables.table import Table

_MAX_ROW_COUNT = 1500
_MAX_LABEL_COUNT = 30
_BIN_COUNT = 8


class _Series(NamedTuple):
    """The rows of an effect's table that differ only in the predictor on the axis."""

    name: str
    table: pd.DataFrame
    colour: str
    shift: float


@build_panels.register
def _build_effects_panels(result: Effects, prob: float | None = None) -> Panels:
    result = result if prob is None else result.with_prob(prob)

    def draw(ax: Axes) -> None:
        if result.kind == "effect" and result.has_categories:
            _draw_stacked(ax, result)
            _set_title_and_subtitle(ax, result.title, f"Posterior means, {result.averaging}".rstrip(", "), legend=False)
            return
        if result.kind == "effect" or (result.is_continuous and result.table[result.keys[0]].nunique() > 2):
            _draw_series(ax, result, _split_series(result, result.table))
        else:
            _draw_estimates(ax, result)
        _set_title_and_subtitle(
            ax, result.title, f"{format_percent(result.prob)} intervals, {result.averaging}".rstrip(", ")
        )

    return {result.kind: Panel(draw, result.title)}


def _draw_stacked(ax: Axes, result: Effects) -> None:
    groups = list(result.table.groupby("category", sort=False))
    keys = groups[0][1][[key for key in result.keys if key != "category"]]
    keys = keys.loc[:, (keys.nunique() > 1) | (keys.columns == result.keys[0])]
    shares, colours = (
        np.array([rows["mean"] for _, rows in groups]),
        colormaps["viridis"](np.linspace(0.05, 0.9, len(groups))),
    )
    labels = [" " + format_label(name, 16) for name, _ in groups]
    if result.is_continuous and keys.shape[1] == 1:
        order = np.argsort(keys.iloc[:, 0].to_numpy())
        ax.stackplot(_get_coordinates(keys.iloc[order, 0]), shares[:, order], colors=colours, labels=labels)
        ax.margins(x=0)
        _format_axis(ax, keys.iloc[:, 0])
    else:
        for values, top, colour, label in zip(shares, shares.cumsum(axis=0), colours, labels, strict=True):
            ax.bar(range(len(keys)), values, bottom=top - values, color=colour, label=label)
        _set_level_ticks(ax, [", ".join(map(format_value, row)) for row in keys.itertuples(index=False)], 20)
    ax.set(ylim=(0, 1), xlabel=format_label(", ".join(keys)), ylabel=format_label(result.quantity, 36))
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), reverse=True, ncols=len(groups) // 14 + 1)


def _get_coordinates(values: pd.Series) -> Array:
    """Return a column of an effect's table as the model holds it, with dates as days."""
    return convert_dates_to_days(values) if values.dtype.kind == "M" else values.to_numpy()


def _format_axis(ax: Axes, values: pd.Series) -> None:
    if values.dtype.kind == "M":
        set_date_axis(ax)


def _set_level_ticks(ax: Axes, labels: list[str], width: int) -> None:
    names = [format_label(label, width) for label in labels]
    step, is_crowded = len(names) // _MAX_LABEL_COUNT + 1, sum(map(len, names)) + 2 * len(names) > 52
    ax.set_xticks(range(0, len(names), step), names[::step], rotation=90 * is_crowded)
    ax.set_xlim(-0.6, len(names) - 0.4)


def _split_series(result: Effects, table: pd.DataFrame) -> list[_Series]:
    split_keys = [key for key in result.keys[1:] if table[key].nunique() > 1]
    groups = list(table.groupby(split_keys, sort=False)) if split_keys else [((), table)]
    shifts = (np.arange(len(groups)) - (len(groups) - 1) / 2) * min(0.25, 0.7 / len(groups))
    names = (
        ", ".join(f"{key} {format_value(value)}" for key, value in zip(split_keys, key_values, strict=True))
        for key_values, _ in groups
    )
    return list(map(_Series, names, (rows for _, rows in groups), cycle(COLOURS), shifts))


def _get_centres(table: pd.DataFrame) -> Array:
    """Return the means, or the medians if any mean is missing or outside its interval."""
    is_central = (table["mean"].between(table["lower"], table["upper"]) | table["median"].isna()).all()
    return table["mean" if is_central else "median"].to_numpy()


def _draw_series(ax: Axes, result: Effects, all_series: list[_Series]) -> None:
    key = result.keys[0]
    for (name, table, colour, shift), style in zip(all_series, cycle(["-"] * len(COLOURS) + ["--"] * len(COLOURS))):
        legend_label = " " + format_label(name, 28) if name else None  # matplotlib hides a label that starts with _
        if result.is_continuous:
            table = table.sort_values(key)
            positions = _get_coordinates(table[key])
            _format_axis(ax, table[key])
            ax.fill_between(positions, table["lower"], table["upper"], color=colour, alpha=0.28, lw=0)
            ax.plot(
                positions, _get_centres(table), style, color=colour, label=legend_label, marker="o" * (len(table) < 6)
            )
        else:
            positions = np.arange(len(table)) + shift
            ax.vlines(positions, table["lower"], table["upper"], color=colour, lw=2.2, zorder=4)
            ax.plot(
                positions, _get_centres(table), "o", color=colour, label=legend_label, markeredgecolor="white", zorder=5
            )
    if not result.is_continuous:
        _set_level_ticks(ax, list(map(format_value, all_series[0].table[key])), 16)
    if result.null_value is not None:
        ax.axhline(result.null_value, color=GREY, lw=0.8)
    ax.set(
        xlabel=format_label(result.name),
        ylabel=format_label(result.quantity, 36) if result.kind == "effect" else f"change per {result.unit}",
    )


def _draw_estimates(ax: Axes, result: Effects) -> None:
    table, contrast_keys = result.table, [] if result.kind == "slope" else result.keys[: len(result.names)]
    label_keys = [
        key for key in result.keys if key not in contrast_keys and (table[key].nunique() > 1 or not contrast_keys)
    ]
    names = [
        ", ".join([*(row[key] for key in contrast_keys), *(f"{key} {format_value(row[key])}" for key in label_keys)])
        or result.name
        for row in table.to_dict("records")
    ]
    draw_dot_plot(ax, names, table["median"], table[["lower", "upper"]].sub(table["median"], axis=0).abs().T)
    ax.axvline(require_not_none(result.null_value), color=GREY, lw=0.8)
    if result.null_value == 1 and table["lower"].min() > 0 and table["upper"].max() > 20 * table["lower"].min():
        ax.set_xscale("log")
    truncation_note = f" (the first {MAX_DOT_COUNT} of {len(table)})" * (len(table) > MAX_DOT_COUNT)
    ax.set_xlabel(f"median {result.kind.replace('_', ' ')}{truncation_note}")


def _set_title_and_subtitle(ax: Axes, title: str, explanation: str, legend: bool = True) -> None:
    """Draw ``explanation`` under the title, so that a saved figure includes it."""
    lines = textwrap.wrap(explanation, 62, max_lines=4, placeholder=" …")
    heading = textwrap.wrap(title, 44, max_lines=2, placeholder=" …")
    ax.set_title("\n".join(format_label(line, 50) for line in heading), pad=7 + 9.2 * len(lines))
    text = "\n".join(format_label(line, 70) for line in lines)
    ax.annotate(text, (0, 1), (0, 4), "axes fraction", "offset points", fontsize=7.5, color="#555555", va="bottom")
    if legend and 0 < len(ax.get_legend_handles_labels()[1]) <= 12:
        ax.legend()


@build_family_panels.register
def _build_regression_panels(model: Regression, fit: Fit, prob: float) -> Panels:
    panels = build_forest_panels(pool_studies(fit.posterior, prob)) if model.se and not model.outputs else {}
    if model.event or model.likelihood.statistic == "median":
        caption = "The fitted survival, averaged over the rows, beside Kaplan and Meier's."
        panels["survival"] = Panel(lambda ax: draw_survival(Survival(fit.posterior, None, None, prob), ax), caption)
    for member in (member for member in build_submodels(fit.posterior) if not member.level):
        for view in build_views(model, fit.problem.table):
            name = view.predictor.name
            key = f"{member.model.response.name} ~ {name}" if model.outputs else name
            split_clause = f", at each of some values of {view.by.name}" if view.by else ""
            caption = f"The {member.quantity} against {name}{split_clause}."
            panels[key] = Panel(
                partial(_draw_predictor, fit, member, view, prob), caption, len(panels) < MAX_PANEL_COUNT
            )
    for index, (key, panel) in enumerate(_build_group_panels(model, fit, prob)):
        panels[key] = panel._replace(main=index < MAX_PANEL_COUNT and not model.se)
    return panels


def _draw_predictor(fit: Fit, member: Submodel, view: View, prob: float, ax: Axes) -> None:
    predictor, by, table = view.predictor, view.by, fit.problem.table
    row_indices = np.sort(np.random.default_rng(0).permutation(len(table))[:_MAX_ROW_COUNT])
    plotted_predictors = [predictor.name] + ([by.name] if by else [])
    shows_all_predictors = set(member.model.predictors) <= set(plotted_predictors)
    # A linear effect is cheap to average. For a nonlinear one, a row sample is visually equivalent.
    is_sampled = len(table) > _MAX_ROW_COUNT and not (member.is_linear and len(table) < 1e5)
    over = TrainingSample(table.take(row_indices)) if is_sampled else None
    result = _compute_effect(
        fit, view, over, shows_all_predictors, 100 if member.is_linear or shows_all_predictors else 30, prob
    )
    if member.level is not None:
        build_panels(result)["effect"].draw(ax)
        return
    effect_table = result.table
    effect_table = (
        effect_table[effect_table["output"] == member.model.response.name]
        if member.model.output is not None
        else effect_table
    )
    all_series, grid = _split_series(result, effect_table), _get_coordinates(effect_table.iloc[:, 0])

    percent = format_percent(prob)
    sentences = [
        f"{'Band' if result.is_continuous else 'Bars'}: {percent} interval, {result.averaging}".rstrip(", ") + "."
    ]
    if (
        shows_all_predictors
        and by is None
        and result.is_continuous
        and not member.is_probability
        and not member.model.row_columns
    ):
        _draw_predictive_band(ax, fit, member, effect_table.iloc[:, 0], predictor.name, prob)
        sentences.append(f"Pale band: {percent} of new rows.")
    _draw_series(ax, result, all_series)
    if result.is_inestimable.any():
        sentences.append("Gaps: not estimable.")
    has_comparable_rows = not member.model.is_censored and (member.mean_is_inverse_link or shows_all_predictors)
    if has_comparable_rows and (by is None or by.discrete_values is not None):
        sentences.append(_draw_observations(ax, fit, member, view, all_series, row_indices, shows_all_predictors))
    if result.is_continuous and predictor.extent and grid[0] < predictor.extent[0]:
        for bounds in zip(grid[[0, -1]], predictor.extent, strict=True):
            ax.axvspan(*bounds, color=GREY, alpha=0.15, lw=0)
        ax.margins(x=0)
        sentences.append("Grey: beyond the data.")
    ax.set_ylabel(format_label(member.quantity, 36))
    _set_title_and_subtitle(ax, f"{member.model.response.name} against {predictor.name}", " ".join(sentences))


def _compute_effect(
    fit: Fit, view: View, over: TrainingSample | None, extrapolate: bool, point_count: int, prob: float
) -> Effects:
    """Compute the effect over the widest range on which the formula is defined."""
    predictor, name = view.predictor, view.predictor.name
    compute_effect = partial(fit.effect, name, view.by.name if view.by else None, over=over, prob=prob)
    if not predictor.is_continuous or predictor.has_trend or predictor.extent is None:
        return compute_effect()
    low, high = predictor.extent
    for margin in [0.08 * (high - low)] * extrapolate + [0]:
        try:
            return compute_effect(at={name: predictor.to_column(np.linspace(low - margin, high + margin, point_count))})
        except DataError:
            continue
    return compute_effect(at={name: predictor.to_column(predictor.compute_quantiles(np.linspace(0, 1, point_count)))})


def _draw_predictive_band(ax: Axes, fit: Fit, member: Submodel, values: pd.Series, name: str, prob: float) -> None:
    prediction: Any = fit.predict({name: values})
    prediction = prediction.outputs[member.model.response.name] if member.model.output is not None else prediction
    ax.fill_between(_get_coordinates(values), *prediction.interval(prob), color=SKY, alpha=0.2, lw=0)


def _get_value_indices(predictor: Predictor, values: Array, rows: Table) -> Array:
    """Return the index in ``values`` of each row's value of ``predictor``."""
    if values.dtype == object:
        return rows.get_level_codes(predictor.name, list(values))
    return pd.Index(values.astype(float)).get_indexer(rows.get_numbers(predictor.name))


def _draw_observations(
    ax: Axes,
    fit: Fit,
    member: Submodel,
    view: View,
    all_series: list[_Series],
    row_indices: Array,
    shows_all_predictors: bool,
) -> str:
    """Draw the observations and return their caption."""
    predictor, model = view.predictor, member.model
    row_indices = np.arange(fit.n_rows) if member.is_probability else row_indices
    rows = fit.problem.table.take(row_indices)
    observed = fit.observed.values.reshape(fit.n_rows, -1)[row_indices, model.output or 0]
    series_indices = (
        np.zeros(len(rows)) if view.by is None else _get_value_indices(view.by, view.by.get_split_values(), rows)
    )
    for index, series in enumerate(all_series):
        if not (in_series := series_indices == index).any():
            continue
        series_rows, values, grid = rows.take(in_series), observed[in_series], _get_coordinates(series.table.iloc[:, 0])
        positions = (
            series_rows.get_numbers(predictor.name)
            if predictor.is_continuous
            else _get_value_indices(predictor, grid, series_rows)
        )
        colour = series.colour if view.by else INK
        if member.is_probability:
            trials = series_rows.get_numbers(model.trials) if model.trials else np.ones(len(series_rows))
            positions, proportions = _compute_binned_proportions(positions, values, trials, predictor.is_continuous)
            ax.plot(
                positions + (0 if predictor.is_continuous else series.shift + 0.08),
                proportions,
                "x",
                color=colour,
                ms=5,
            )
            continue
        if not shows_all_predictors:
            centres = _get_centres(series.table)
            curve = np.interp(positions, grid, centres) if predictor.is_continuous else centres[positions]
            values = compute_partial_residuals(member, series_rows, values, curve)
        if not predictor.is_continuous:
            positions = positions + series.shift + np.random.default_rng(0).uniform(-0.07, 0.07, len(positions))
        ax.scatter(positions, values, s=np.clip(900 / len(rows), 3, 12), color=colour, alpha=0.45, lw=0, zorder=3)
    if member.is_probability:
        adjustment = ", not adjusted" * (not shows_all_predictors)
        return f"Crosses: observed shares{' in bins' * predictor.is_continuous}{adjustment}."
    rows_text = "the rows" if len(rows) == fit.n_rows else f"{len(rows):,} of the rows"
    return f"Points: {rows_text}{', adjusted for the other predictors' * (not shows_all_predictors)}."


def _compute_binned_proportions(
    positions: Array, successes: Array, trials: Array, in_bins: bool
) -> tuple[Array, Array]:
    edges = np.quantile(positions, np.linspace(0, 1, _BIN_COUNT + 1)[1:-1])
    bins = np.searchsorted(edges, positions) if in_bins else positions
    totals = np.bincount(bins, trials)
    bin_centres, proportions = (
        np.bincount(bins, weights)[totals > 0] / totals[totals > 0] for weights in (positions * trials, successes)
    )
    return bin_centres, proportions


def _build_group_panels(model: Regression, fit: Fit, prob: float) -> Iterator[tuple[str, Panel]]:
    percent = format_percent(prob)
    for grouping in model.groupings:
        for term, key in zip(grouping.columns, grouping.sd_labels, strict=True):
            caption = f"How far each {grouping.name} departs from the population's {term}, with {percent} intervals."
            yield key, Panel(partial(_draw_group_effects, fit, grouping.name, term, prob), caption)


def _draw_group_effects(fit: Fit, group: str, term: str, prob: float, ax: Axes) -> None:
    table = fit.groups(prob)
    table = table[(table["group"] == group) & (table["term"] == term)].sort_values("mean", ascending=False)
    if len(table) <= _MAX_LABEL_COUNT:
        errors = table[["lower", "upper"]].sub(table["mean"], axis=0).abs().T
        draw_dot_plot(ax, table["level"], table["mean"], errors, max_count=_MAX_LABEL_COUNT)
    else:
        ranks = np.arange(1, len(table) + 1)
        ax.hlines(ranks, table["lower"], table["upper"], color=SKY, lw=0.7, rasterized=len(table) > 1000)
        ax.plot(table["mean"], ranks, color=BLUE)
        ax.set(ylim=(len(table) + 1, 0), ylabel="rank")
    ax.axvline(0, color=GREY, lw=0.8)
    scale = build_submodels(fit.posterior, "link")[0].quantity
    set_labels(
        ax,
        format_label(f"{term} by {group}, with {format_percent(prob)} intervals", 50),
        f"departure in {format_label(scale, 36)}",
    )
