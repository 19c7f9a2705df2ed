"""The registry of checks, and the order in which to act on their findings."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from mmlppl.inference.critique.context import CheckContext
from mmlppl.inference.critique.curvature import check_curvature
from mmlppl.inference.critique.dependence import check_groups, check_row_order
from mmlppl.inference.critique.diagnostic import DiagnosticResult, select_strongest
from mmlppl.inference.critique.dispersion import check_dispersion, check_excess_zeros
from mmlppl.inference.critique.group_slopes import check_group_slopes
from mmlppl.inference.critique.interactions import check_interactions
from mmlppl.inference.critique.noise import check_uneven_noise
from mmlppl.inference.critique.proportionality import check_proportional_hazards, check_proportional_odds
from mmlppl.inference.critique.tails import check_heavy_tails, check_influential_rows, check_outliers, check_skew
from mmlppl.inference.critique.values import (
    check_censoring,
    check_missing_codes,
    check_range,
    check_ratings,
    check_rounding,
)


class Component(Enum):
    """The part of the model that a check's suggestion changes."""

    MEAN = auto()
    NOISE = auto()
    OTHER = auto()


class Check(NamedTuple):
    run: Callable[[CheckContext], DiagnosticResult | None]
    unit: str
    component: Component
    priority: float = 1.0
    """Multiplies the log p-value. It is above 1 for a cause, and below 1 for a common side effect of other faults."""
    has_p_value: bool = True
    """A rule has none. Its result uses 0 when the rule applies, which ranks it before any test of equal priority."""


_SHAPE_CHECKS = ("uneven noise", "outliers", "skew", "heavy tails")

CHECKS = {
    "missing-value codes": Check(check_missing_codes, "cells", Component.OTHER, 100, has_p_value=False),
    "ratings": Check(check_ratings, "levels", Component.OTHER, 20, has_p_value=False),
    "censoring": Check(check_censoring, "share of rows", Component.OTHER, 20, has_p_value=False),
    "rounding": Check(check_rounding, "residual sds", Component.NOISE, has_p_value=False),
    "range": Check(check_range, "share of predictions", Component.OTHER, 4),
    "excess zeros": Check(check_excess_zeros, "share of rows", Component.OTHER, 10),
    "curvature": Check(check_curvature, "noise sds", Component.MEAN, 1.5),
    "interactions": Check(check_interactions, "noise sds", Component.MEAN),
    "proportional odds": Check(check_proportional_odds, "link's units", Component.NOISE),
    "proportional hazards": Check(check_proportional_hazards, "log hazard", Component.NOISE, 2),
    "groups": Check(check_groups, "noise sds", Component.MEAN),
    "group slopes": Check(check_group_slopes, "noise sds", Component.MEAN),
    "row order": Check(check_row_order, "correlation", Component.NOISE),
    "dispersion": Check(check_dispersion, "ratio of variances", Component.NOISE),
    "uneven noise": Check(check_uneven_noise, "ratio of sds", Component.NOISE),
    "influential rows": Check(check_influential_rows, "sds", Component.OTHER, 1.5),
    "outliers": Check(check_outliers, "sds", Component.NOISE, 0.7),
    "skew": Check(check_skew, "skewness", Component.NOISE, 0.7),
    "heavy tails": Check(check_heavy_tails, "ratio of sds", Component.NOISE, 0.5),
}


def run_checks(contexts: list[CheckContext]) -> dict[str, DiagnosticResult]:
    """Return the result of every check that applies: the findings in the order to act on them, and then the rest."""
    with np.errstate(all="ignore"):
        diagnostics = {
            name: diagnostic for name, check in CHECKS.items() if (diagnostic := _run_check(check, contexts))
        }
    for name in _find_redundant_checks(diagnostics):
        diagnostics[name] = diagnostics[name]._replace(exceeds_threshold=False)
    findings = {name: diagnostic for name, diagnostic in diagnostics.items() if diagnostic.is_finding}
    return {name: findings[name] for name in _rank_findings(findings, contexts)} | diagnostics


def _run_check(check: Check, contexts: list[CheckContext]) -> DiagnosticResult | None:
    """Return the strongest result over the model's responses."""
    diagnostics = []
    for context in contexts:
        diagnostic = check.run(context)
        if diagnostic and np.isfinite(diagnostic.p_value):
            prefix = f"For {context.response_name}: " if len(contexts) > 1 else ""
            diagnostics.append(diagnostic._replace(message=prefix + diagnostic.message))
    return select_strongest(diagnostics)


def _find_redundant_checks(diagnostics: dict[str, DiagnosticResult]) -> list[str]:
    findings = {name: diagnostic for name, diagnostic in diagnostics.items() if diagnostic.is_finding}
    names = []
    if "influential rows" in findings and findings["influential rows"].subject == diagnostics["outliers"].subject:
        names.append("outliers")
    if findings.keys() & {"ratings", "censoring"}:  # the residuals have the shape of the scale or of its bound
        names += [name for name in ("range", "rounding", *_SHAPE_CHECKS) if name in findings]
    elif "range" in findings and "rounding" in findings:  # small counts need a count family, not rounded noise
        names.append("rounding")
    elif "rounding" in findings:  # the residuals have the shape of the grid until the model has rounded=
        names += [name for name in _SHAPE_CHECKS if name in findings]
    return names


def _rank_findings(findings: dict[str, DiagnosticResult], contexts: list[CheckContext]) -> list[str]:
    """Order by weighted log p-value, but correct the mean before the noise.

    A misfit of the mean also fails the noise checks. A more flexible noise model would absorb it, and then pass.
    A suggestion that changes the predictor's scale, such as ``log(y)``, also changes the mean, so is not deferred.
    """
    has_mean_finding = any(CHECKS[name].component is Component.MEAN for name in findings)
    current_scales = {context.next_model.predictor_scale for context in contexts}

    def compute_sort_key(name: str) -> tuple[bool, float]:
        check, finding = CHECKS[name], findings[name]
        changes_only_noise = check.component is Component.NOISE and finding.next_model.predictor_scale in current_scales
        return has_mean_finding and changes_only_noise, check.priority * np.log(max(finding.p_value, 1e-300))

    return sorted(findings, key=compute_sort_key)
