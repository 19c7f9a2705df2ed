"""One self-contained HTML page about a fit, a check or a comparison."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping
from functools import singledispatch
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure

from mmlppl import __version__
from mmlppl.bridging.bridge import TARGET_SE
from mmlppl.display import format_table
from mmlppl.errors import DataError, ModelError, require_probability
from mmlppl.evaluation.checking import Check
from mmlppl.evaluation.comparison import COLUMN_DESCRIPTIONS, Comparison
from mmlppl.evaluation.subsets import Search
from mmlppl.files import REPORT, PathLike, require_writable_path, write_file
from mmlppl.inference.fit_summary import FitSummary
from mmlppl.inference.fitting import Fit
from mmlppl.inference.intervals import format_percent
from mmlppl.inference.posterior import WeightDiagnostics
from mmlppl.inference.pymc_fit import PyMCFit
from mmlppl.presentation.findings import Finding, collect_findings
from mmlppl.presentation.plots.canvas import Panel, apply_style, build_panels

_LIBRARIES = ("pymc", "nutpie", "arviz-stats", "numpy", "scipy")
_MAX_ROW_COUNT = 300
_DECIDING_ROWS_TITLE = "The rows on which the two best models' LOO differs most"
_MAX_COLUMN_COUNT = 6
"""The columns that fit beside the row labels on a phone screen."""
_COLUMN_GROUPS = {
    "Prediction": ("elpd_loo", "elpd_diff", "p_loo", "stacking"),
    "Evidence": ("log_evidence", "max_log_evidence", "log_bayes_factor", "strength", "probability"),
    "Information criteria": ("elpd_waic", "aic", "bic"),
    "Monte Carlo error": ("ess_", "r_hat", "mcse_"),
}
"""Column name prefixes by subtable title, for splitting a wide table."""
_COLUMN_DESCRIPTIONS = COLUMN_DESCRIPTIONS | {
    "n_terms": "The number of terms in the subset.",
    "log_bayes_factor_null": "The log Bayes factor against the intercept alone.",
    "mean": "The posterior mean.",
    "sd": "The posterior standard deviation.",
    "ess_bulk": "The effective number of draws. For MCMC it should be above 400.",
    "ess_tail": "The same, for the tails.",
    "r_hat": "Whether the chains, or the independent sets of draws, agree. It should be at most 1.01.",
    "mcse_mean": "The Monte Carlo error of the mean.",
    "mcse_sd": "The Monte Carlo error of the sd.",
    "p_positive": "The probability that it is above zero.",
    "statistic": "What is compared.",
    "exact": "Its exact value.",
    "estimate": "Its value from the draws.",
    "mcse": "The Monte Carlo standard error of that estimate.",
    "z": "The gap, in those standard errors.",
    "ess": "The effective number of draws behind the estimate.",
}

type _FittedResult = Fit | PyMCFit | Check | Search


class Page(NamedTuple):
    title: str
    verdict: list[str]
    table: pd.DataFrame
    notes: list[str]
    panels: list[Panel]
    fits: Mapping[str, _FittedResult]
    seed: int | None
    tables: dict[str, pd.DataFrame | None] = {}  # noqa: RUF012
    findings: dict[str, list[Finding]] = {}  # noqa: RUF012


@singledispatch
def build_page(result: object, prob: float) -> Page:
    raise NotImplementedError(type(result))


@build_page.register
def _build_comparison_page(result: Comparison, prob: float) -> Page:
    best_fit = result.fits[result.table.index[0]]
    best_fit_panels = (
        [panel for panel in build_panels(best_fit, prob).values() if panel.main][:2]
        if isinstance(best_fit, Fit)
        else []
    )
    best_fit_panels = [panel._replace(caption=f"{result.table.index[0]}: {panel.caption}") for panel in best_fit_panels]
    verdict = result.verdict or ["There is one model, so there is nothing to rank."]
    panels, fits = (
        [*build_panels(result).values(), *best_fit_panels],
        {name: result.fits[name] for name in result.table.index},
    )
    tables = {_DECIDING_ROWS_TITLE: result.find_largest_differences()}
    return Page(result.build_display().title, verdict, result.table, result.notes, panels, fits, result.seed, tables)


@build_page.register
def _build_check_page(result: Check, prob: float) -> Page:
    table = result.table.sort_values("z", key=abs, ascending=False).set_index("quantity")
    panels = [panel for panel in build_panels(result).values() if panel.main]
    notes = ["The largest gaps come first.", *[f"NUTS: {result.diagnostics}."] * bool(result.diagnostics)]
    return Page(
        result.build_display().title,
        [result.reason],
        table,
        notes,
        panels,
        {result.problem.model.title: result},
        result.seed,
    )


@build_page.register
def _build_fit_page(result: Fit, prob: float) -> Page:
    convergence_problem = result.diagnostics and result.diagnostics.trouble
    verdict = [
        f"Do not trust these numbers: {convergence_problem}." if convergence_problem else _describe_method(result)
    ]
    verdict += [_describe_or_report_error(describe, result) for describe in (_describe_loo, _describe_evidence)]
    panels = [
        panel for name, panel in build_panels(result, prob).items() if panel.main or name.startswith(("ppc", "loo_pit"))
    ]
    summary = FitSummary(result, prob)
    return Page(
        summary.title,
        verdict,
        summary.build_display_table(),
        summary.model_notes,
        panels,
        {result.model.title: result},
        result.posterior.settings.seed,
        findings={} if convergence_problem else collect_findings(result, prob),
    )


def _describe_or_report_error(describe: Callable[[Fit], str], fit: Fit) -> str:
    try:
        return describe(fit)
    except (DataError, ModelError) as error:
        return str(error)


def _describe_loo(fit: Fit) -> str:
    loo = fit.loo()
    return f"Left-out rows have a total log density of {loo.elpd:.1f} ± {loo.se:.1f}."


def _describe_evidence(fit: Fit) -> str:
    printed = " ".join(repr(fit.evidence()).split())
    return printed.replace("log evidence", "The log evidence is").rstrip(".") + "."


@build_page.register
def _build_search_page(result: Search, prob: float) -> Page:
    panels, fits = list(build_panels(result).values()), {result.problem.model.title: result}
    tables = {"Inclusion probabilities": result.inclusion.to_frame(), "Averaged coefficients": result.coef}
    return Page(
        result.build_display().title, result.verdict, result.table[:20], result.notes, panels, fits, None, tables
    )


def write_report(result: object, path: PathLike, prob: float) -> None:
    require_writable_path(path, REPORT)
    page = build_page(result, require_probability("prob", prob))
    descriptions = _COLUMN_DESCRIPTIONS | {
        f"eti{100 * prob:g}_lb": f"The lower end of the central {format_percent(prob)} interval.",
        f"eti{100 * prob:g}_ub": "Its upper end.",
    }
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(
        Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    )
    html = template.render(
        page=page,
        parts={title: format_table(part) for title, part in _split_columns(page.table[:_MAX_ROW_COUNT]).items()},
        hidden=max(len(page.table) - _MAX_ROW_COUNT, 0),
        tables={title: format_table(table) for title, table in page.tables.items() if table is not None},
        meanings={name: descriptions[name] for name in page.table if name in descriptions},
        figures=[(image, panel.caption) for panel in page.panels if (image := _render_svg(panel))],
        methods={name: fit.describe_methods() for name, fit in page.fits.items() if isinstance(fit, Fit)},
        models=[_describe_model(name, fitted) for name, fitted in page.fits.items()],
        versions=", ".join([f"mmlppl {__version__}", *(f"{name} {version(name)}" for name in _LIBRARIES)]),
    )
    write_file(path, html.encode(), REPORT)


def _split_columns(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    if table.shape[1] <= _MAX_COLUMN_COUNT:
        return {"": table}
    titles = [next((title for title in _COLUMN_GROUPS if name.startswith(_COLUMN_GROUPS[title])), "") for name in table]
    return {
        title: table.loc[:, [column_title == title for column_title in titles]]
        for title in ("", *_COLUMN_GROUPS)
        if title in titles
    }


def _describe_method(fitted: _FittedResult) -> str:
    """Describe the inference method and its numerical error."""
    if isinstance(fitted, Search) and fitted.error:
        return f"The posterior is Laplace's approximation, whose error is about {fitted.error:.1g} nats."
    diagnostics = getattr(fitted, "diagnostics", None)
    if isinstance(diagnostics, WeightDiagnostics):
        return f"The posterior is an approximation corrected by importance sampling: {diagnostics}."
    if diagnostics:
        return f"The posterior was sampled by NUTS: {diagnostics}."
    if isinstance(fitted, Fit) and (integral := fitted.posterior.evidence(TARGET_SE)).se:
        return f"The posterior was integrated by {integral.method}, to within {integral.se:.1g} nats."
    return "The posterior is exact, so it has no sampling error."


def _describe_model(name: str, fitted: _FittedResult) -> dict[str, str]:
    if isinstance(fitted, PyMCFit):
        declaration, fingerprint = fitted.source.model.str_repr(), fitted.observed.fingerprint()
    elif isinstance(fitted, Search):
        declaration, fingerprint = f"Zellner's g-prior, with g = {fitted.g:g}", fitted.problem.fingerprint
    else:
        declaration = repr(fitted.problem.model)
        fingerprint = fitted.fingerprint if isinstance(fitted, Fit) else fitted.problem.fingerprint
    return {"name": name, "declaration": declaration, "method": _describe_method(fitted), "fingerprint": fingerprint}


def _render_svg(panel: Panel) -> str | None:
    figure, buffer = Figure(panel.size, layout="constrained"), io.BytesIO()
    with apply_style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # SVG text is rendered with the browser's fonts
        try:
            panel.draw(figure.add_subplot())
        except ModelError:  # such as a response that cannot be simulated
            return None
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return base64.b64encode(buffer.getvalue()).decode()
