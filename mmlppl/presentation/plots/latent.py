"""The panels of mixtures and PPCA."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Ellipse

from mmlppl.arrays import select_spaced_indices
from mmlppl.families.mixture import Mixture
from mmlppl.families.ppca import PPCA
from mmlppl.inference.fitting import Fit
from mmlppl.presentation.plots.canvas import BLUE, COLOURS, GREY, INK, Panel, Panels, format_label, set_labels
from mmlppl.presentation.plots.fits import build_family_panels

_MAX_ROW_COUNT = 1000


def _predict_row_sample(fit: Fit) -> Any:
    return fit.predict(fit.problem.table.take(select_spaced_indices(fit.n_rows, _MAX_ROW_COUNT)))


@build_family_panels.register
def _build_mixture_panels(model: Mixture, fit: Fit, prob: float) -> Panels:
    if len(model.columns) == 1:
        return {"density": Panel(partial(_draw_density, fit), "The data, the predictive density and its components.")}
    caption = "Rows by their likeliest component, with ellipses at one and two sds. The first two columns are shown."
    return {"ellipses": Panel(partial(_draw_ellipses, fit), caption)}


def _draw_density(fit: Fit, ax: Axes) -> None:
    values, name = fit.observed.values, fit.observed.name
    grid = np.linspace(values.min() - np.ptp(values) / 10, values.max() + np.ptp(values) / 10, 300)
    prediction: Any = fit.predict({name: grid})
    density = np.exp(prediction.logpdf())
    ax.hist(values, int(np.clip(3 * np.sqrt(len(values)), 10, 60)), density=True, color=GREY, alpha=0.3)
    for j, membership in prediction.membership.items():
        ax.plot(grid, density * membership, lw=1.2, color=COLOURS[j % len(COLOURS)], label=f"component {j}")
    ax.plot(grid, density, color=INK, lw=1, ls="--", label="mixture")
    set_labels(ax, "Predictive density", format_label(name), "density", legend=True)


def _draw_ellipses(fit: Fit, ax: Axes) -> None:
    prediction, draws = _predict_row_sample(fit), fit.posterior.draws
    assignments = prediction.membership.to_numpy().argmax(axis=1)
    for j, (mean, covariance) in enumerate(zip(draws["means"].mean(0), draws["covariances"].mean(0), strict=True)):
        colour, (variances, axes) = COLOURS[j % len(COLOURS)], np.linalg.eigh(covariance[:2, :2])
        x, y = prediction.values[assignments == j, :2].T
        ax.scatter(x, y, s=9, color=colour, marker="os^Dv"[j % 5], lw=0, label=f"component {j}")
        angle = np.degrees(np.arctan2(axes[1, 0], axes[0, 0]))
        for sds in (1, 2):
            width, height = 2 * sds * np.sqrt(variances)
            ax.add_patch(Ellipse(mean[:2], width, height, angle=angle, fill=False, color=colour, lw=1))
    set_labels(ax, "Components", format_label(prediction.columns[0]), format_label(prediction.columns[1]), legend=True)


@build_family_panels.register
def _build_ppca_panels(model: PPCA, fit: Fit, prob: float) -> Panels:
    return {
        "scores": Panel(partial(_draw_scores, fit), "Each row's latent scores, with one sd either way."),
        "loadings": Panel(partial(_draw_loadings, fit), "The posterior mean of the loadings."),
    }


def _draw_scores(fit: Fit, ax: Axes) -> None:
    prediction = _predict_row_sample(fit)
    scores, sds = prediction.scores.to_numpy(), prediction.scores_sd.to_numpy()
    draw = partial(ax.errorbar, fmt="o", markersize=2.5, color=BLUE, ecolor=(0.5, 0.5, 0.5, 0.3), elinewidth=0.6)
    if scores.shape[1] == 1:
        draw(select_spaced_indices(fit.n_rows, _MAX_ROW_COUNT), scores[:, 0], yerr=sds[:, 0])
        set_labels(ax, "Latent scores", "row", "factor 0")
    else:
        draw(scores[:, 0], scores[:, 1], xerr=sds[:, 0], yerr=sds[:, 1])
        set_labels(ax, "Latent scores", "factor 0", "factor 1")


def _draw_loadings(fit: Fit, ax: Axes) -> None:
    loadings, names = fit.posterior.draws["loadings"].mean(axis=0), getattr(fit.model, "columns", ())
    colour_limit, rows = np.abs(loadings).max(), select_spaced_indices(len(names), 20)
    ax.figure.colorbar(ax.imshow(loadings, cmap="PuOr", vmin=-colour_limit, vmax=colour_limit, aspect="auto"), ax=ax)
    ax.set_yticks(rows, [format_label(names[row], 20) for row in rows], fontsize=8)
    ax.set_xticks(select_spaced_indices(loadings.shape[1], 10))
    set_labels(ax, "Loadings", "factor")
