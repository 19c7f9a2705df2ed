"""Bayes factors and their labels on Jeffreys's scale."""

from typing import Self

import numpy as np

SUBSTANTIAL_LOG_BAYES_FACTOR = float(np.log(10) / 2)


def get_strength_label(log_bayes_factor: float) -> str:
    """Return the label on Jeffreys's scale, whose thresholds are 3.2, 10, 32 and 100."""
    labels = ("barely worth mentioning", "substantial", "strong", "very strong", "decisive")
    return (
        "" if np.isnan(log_bayes_factor) else labels[min(int(abs(log_bayes_factor) / SUBSTANTIAL_LOG_BAYES_FACTOR), 4)]
    )


def format_odds(log_odds: float) -> str:
    if abs(log_odds) < 13:
        return f"{np.exp(log_odds):,.0f}" if log_odds > 4.6 else f"{np.exp(log_odds):.3g}"
    return f"10^{log_odds / np.log(10):.1f}"


class BayesFactor(float):
    """A float with its ``log``, the ``se`` of that log, and Jeffreys's ``get_strength_label``.

    Above 10³⁰⁸ the float overflows to infinity, but ``log`` stays valid.
    """

    log: float
    se: float

    def __new__(cls, log: float, se: float) -> Self:
        with np.errstate(over="ignore"):
            factor = super().__new__(cls, np.exp(log))
        factor.log, factor.se = float(log), float(se)
        return factor

    def __reduce__(self) -> tuple[type, tuple[float, float]]:
        return type(self), (self.log, self.se)

    @property
    def strength(self) -> str:
        return get_strength_label(self.log)

    def __repr__(self) -> str:
        error = f" ± {self.se:.2g}" if self.se else ""
        return f"Bayes factor {format_odds(self.log)} (log {self.log:.3f}{error}, {self.strength})"
