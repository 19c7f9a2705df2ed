"""The result of one check, and the rule that makes it a finding."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import betainc

from mmlppl.inference.critique.next_model import NextModel

SIGNIFICANCE_LEVEL = 0.004
"""For each check. At most twelve tests apply to a model, so together they fail under 5% of correct models."""


class DiagnosticResult(NamedTuple):
    subject: str
    """The columns or the rows that the result concerns."""
    effect_size: float
    p_value: float
    exceeds_threshold: bool
    """Whether ``effect_size`` is large enough to act on. With enough rows, any departure is significant."""
    message: str
    next_model: NextModel

    @property
    def is_finding(self) -> bool:
        return bool(self.exceeds_threshold and self.p_value < SIGNIFICANCE_LEVEL)

    def adjust_p_value(self, test_count: int) -> DiagnosticResult:
        """Apply the Bonferroni correction for ``test_count`` tests."""
        return self._replace(p_value=min(1.0, test_count * self.p_value))


def select_strongest(candidates: Iterable[DiagnosticResult | None]) -> DiagnosticResult | None:
    """Return the result to report, corrected for the number of tests. ``None`` is a test that did not apply."""
    diagnostics = [diagnostic for diagnostic in candidates if diagnostic is not None]
    adjusted = [diagnostic.adjust_p_value(len(diagnostics)) for diagnostic in diagnostics]
    return min(adjusted, key=_get_sort_key, default=None)


def _get_sort_key(diagnostic: DiagnosticResult) -> tuple[bool, float, float]:
    return not diagnostic.is_finding, diagnostic.p_value, -abs(diagnostic.effect_size)


def compute_f_test_p_value(r_squared: float, numerator_df: float, total_df: float) -> float:
    """Return the probability that ``numerator_df`` directions explain at least ``r_squared`` of Gaussian noise."""
    if total_df - numerator_df < 1:
        return 1.0
    return float(betainc((total_df - numerator_df) / 2, numerator_df / 2, np.clip(1 - r_squared, 0, 1)))
