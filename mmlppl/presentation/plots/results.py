"""The panels of checks, comparisons and the other evaluations."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes

from mmlppl.evaluation.bayes_factors import SUBSTANTIAL_LOG_BAYES_FACTOR
from mmlppl.evaluation.bias import BiasVariance
from mmlppl.evaluation.calibration import Calibration
from mmlppl.evaluation.checking import Check
from mmlppl.evaluation.comparison import Comparison
from mmlppl.evaluation.cross_validation import CrossValidation
from mmlppl.evaluation.occam import Occam
from mmlppl.evaluation.prior_predictive import PriorSimulation
from mmlppl.evaluation.prior_sensitivity import NEARBY_WIDTH_FACTOR, Sensitivity
from mmlppl.evaluation.subsets import Search
from mmlppl.presentation.plots.canvas import (
    BLUE,
    GREY,
    INK,
    RED,
    SKY,
    Panel,
    Panels,
    build_panels,
    draw_dot_plot,
    draw_ecdf_difference,
    format_label,
    set_labels,
)


@build_panels.register
def _build_check_panels(check: Check) -> Panels:
    def draw_z_scores(ax: Axes) -> None:
        z, threshold = check.table["z"].to_numpy(), check.threshold
        ax.axhspan(-threshold, threshold, color=GREY, alpha=0.15, lw=0)
        for mask, colour, marker in ((np.abs(z) <= threshold, BLUE, "o"), (np.abs(z) > threshold, RED, "x")):
            ax.plot(np.flatnonzero(mask), np.clip(z[mask], -40, 40), marker, color=colour, markersize=4)
        set_labels(ax, f"Every gap: {check.verdict}", "test", "Monte Carlo standard errors")

    def draw_overlay(index: int, ax: Axes) -> None:
        draws = check.truth.values[:, index]
        bounds = np.append(np.quantile(draws, [0.001, 0.999]), check.truth.moments.quantiles[:, index])
        edges = np.linspace(bounds.min(), bounds.max(), 41)
        widths, centres = np.diff(edges), (edges[1:] + edges[:-1]) / 2
        ax.stairs(np.histogram(draws, edges)[0] / len(draws) / widths, edges, fill=True, color=SKY, label="draws")
        ax.plot(centres, np.diff(check.truth.cdf(index, edges)) / widths, color=INK, label="exact")
        set_labels(ax, format_label(check.truth.labels[index]), y="density", legend=True)

    worst_quantities = (
        check.table["z"].abs().groupby(check.table["quantity"]).max()[check.truth.labels].nlargest(3).index
    )
    caption = "The draws over the exact posterior density."
    overlays = {
        name: Panel(partial(draw_overlay, i), caption, name in worst_quantities)
        for i, name in enumerate(check.truth.labels)
    }
    return {"gaps": Panel(draw_z_scores, "Each test's gap. The shaded band is what chance allows.")} | overlays


@build_panels.register
def _build_comparison_panels(comparison: Comparison) -> Panels:
    by_loo, by_evidence = (comparison.table.dropna(subset=name) for name in ("elpd_diff", "log_bayes_factor"))

    def draw_loo(ax: Axes) -> None:
        draw_dot_plot(ax, by_loo.index, by_loo["elpd_diff"], 2 * by_loo["elpd_diff_se"])
        ax.axvline(0, color=GREY, lw=0.8)
        set_labels(ax, "Prediction (LOO)", "elpd_diff ± 2 se")

    def draw_evidence(ax: Axes) -> None:
        draw_dot_plot(ax, by_evidence.index, by_evidence["log_bayes_factor"], 2 * by_evidence["log_evidence_se"])
        ax.axvspan(-SUBSTANTIAL_LOG_BAYES_FACTOR, 0, color=GREY, alpha=0.2, lw=0)
        set_labels(ax, "Evidence", "log Bayes factor")

    def draw_complexity(ax: Axes) -> None:
        plotted = by_evidence.dropna(subset="p_loo")
        ax.plot(plotted["p_loo"], plotted["log_evidence"], "o", color=BLUE)
        for name, row in plotted.nlargest(1, "log_evidence").iterrows():
            ax.annotate(
                format_label(name, 24), row[["p_loo", "log_evidence"]], (0, 6), textcoords="offset points", ha="center"
            )
        ax.margins(0.15)
        set_labels(ax, "Evidence against complexity", "effective parameters (p_loo)", "log evidence")

    def draw_pointwise(ax: Axes) -> None:
        first, second = by_loo.index[:2]
        differences = (comparison.pointwise[first] - comparison.pointwise[second]).to_numpy()
        plotted = np.sort(np.argsort(-np.abs(differences))[:1000])
        ax.plot(plotted, differences[plotted], "o", color=BLUE, markersize=3)
        ax.axhline(0, color=GREY, lw=0.8)
        set_labels(ax, "Row by row", "position of the row", "the leader's gain in LOO")

    panels = {"loo": Panel(draw_loo, "How far each model predicts behind the best. A bar that reaches 0 is a tie.")}
    if len(by_evidence):
        panels["evidence"] = Panel(
            draw_evidence, "Each model's log Bayes factor against the best. The shaded band is a tie."
        )
        panels["complexity"] = Panel(
            draw_complexity, "The evidence rises with fit, and then falls with needless flexibility.", False
        )
    if len(by_loo) > 1 and set(by_loo.index[:2]) <= set(comparison.pointwise):
        panels["rows"] = Panel(
            draw_pointwise, f"Above zero, {by_loo.index[0]} predicts the row better than {by_loo.index[1]}.", False
        )
    return panels


@build_panels.register
def _build_calibration_panels(result: Calibration) -> Panels:
    def draw(ax: Axes) -> None:
        draw_ecdf_difference(ax, {name: result.ranks[name] for name in result.table["p_value"].nsmallest(4).index})
        set_labels(
            ax, f"The least uniform ranks: {result.verdict}", "rank of the true value", "excess share", legend=True
        )

    return {"ranks": Panel(draw, "")}


@build_panels.register
def _build_sensitivity_panels(result: Sensitivity) -> Panels:
    def draw(ax: Axes) -> None:
        for column, text, style in (
            ("log_bayes_factor", "whole prior", "o-"),
            ("log_bayes_factor_extra_terms", "extra terms only", "s--"),
        ):
            ax.semilogx(result.table[column].dropna(), style, markersize=3, label=text)
        ax.axhline(0, color=GREY, lw=0.8)
        ax.axvspan(1 / NEARBY_WIDTH_FACTOR, NEARBY_WIDTH_FACTOR, color=GREY, alpha=0.15, lw=0)
        title = " over ".join(format_label(name, 20) for name in result.names)
        set_labels(ax, title, "factor on the prior's width", "log Bayes factor", legend=True)

    return {"sensitivity": Panel(draw, "")}


@build_panels.register
def _build_bias_panels(result: BiasVariance) -> Panels:
    def draw(ax: Axes) -> None:
        for (name, values), style in zip(result.table.items(), ("--", "-.", ":", "-"), strict=True):
            ax.semilogx(values, style, label=name.replace("_", " "))
        set_labels(ax, "Bias and variance", "penalty λ", "squared error", legend=True)

    return {"path": Panel(draw, "")}


@build_panels.register
def _build_occam_panels(result: Occam) -> Panels:
    def draw(ax: Axes) -> None:
        styles = {"log_fit": "^:", "log_evidence": "o-", "log_evidence_laplace": "x--", "log_evidence_bic": "s-."}
        for name, style in styles.items():
            ax.plot(result.table[name].to_numpy(), style, markersize=4, lw=1, label=name.replace("_", " "))
        ax.set_xticks(
            range(len(result.table)), [format_label(name, 16) for name in result.table.index], rotation=35, ha="right"
        )
        set_labels(ax, "Fit and evidence", y="nats", legend=True)

    return {"occam": Panel(draw, "")}


@build_panels.register
def _build_cross_validation_panels(result: CrossValidation) -> Panels:
    def draw(ax: Axes) -> None:
        draw_dot_plot(ax, result.table.index, result.table["diff"], 2 * result.table["diff_se"])
        ax.axvline(0, color=GREY, lw=0.8)
        set_labels(ax, "Cross-validation", f"{result.metric} less the best's, ± 2 se")

    return {"scores": Panel(draw, "")}


@build_panels.register
def _build_search_panels(result: Search) -> Panels:
    def draw(ax: Axes) -> None:
        inclusion = result.inclusion.sort_values(ascending=False)
        draw_dot_plot(ax, inclusion.index, inclusion)
        ax.axvline(0.5, color=GREY, lw=0.8)
        ax.set_xlim(-0.03, 1.03)
        set_labels(ax, "Inclusion", "posterior probability")

    return {"inclusion": Panel(draw, "The probability that each term belongs in the model.")}


@build_panels.register
def _build_prior_panels(result: PriorSimulation) -> Panels:
    def draw_distributions(index: int, ax: Axes) -> None:
        observed, tables = result.observed.iloc[:, index], result.simulated[:40, :, index]
        probabilities = np.linspace(0, 1, 101)
        curves = np.quantile(tables, probabilities, axis=1, method="inverted_cdf")
        ax.axvspan(observed.min(), observed.max(), color=GREY, alpha=0.2, lw=0, label="observed range")
        ax.plot(curves, probabilities, color=SKY, lw=0.7, drawstyle="steps-pre")[0].set_label("simulated tables")
        ax.ecdf(observed, color=INK, lw=1.8, label="observed")
        low, high = np.nanquantile(np.where(np.isfinite(curves), curves, np.nan), [0.03, 0.97])
        low, high = np.fmin(low, observed.min()), np.fmax(high, observed.max())
        if low >= 0 and high > 5 * max(observed.max(), 1):
            ax.set_xscale("symlog", linthresh=observed[observed > 0].min() if observed.max() > 0 else 1)
            ax.set_xlim(0, high)
        elif high > low:
            ax.set_xlim(low - (high - low) / 20, high + (high - low) / 20)
        set_labels(ax, "What the priors predict", format_label(observed.name), "fraction of rows below", legend=True)

    caption = "The distribution of the response in tables that the priors alone produce, and in the data."
    return {name: Panel(partial(draw_distributions, i), caption, i < 4) for i, name in enumerate(result.observed)}
