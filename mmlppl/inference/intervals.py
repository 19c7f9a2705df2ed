"""The probability of a central interval: its default, its quantiles and its label."""

import numpy as np

from mmlppl.arrays import Array
from mmlppl.errors import require_probability

DEFAULT_PROB = 0.89


def compute_tails(prob: float) -> Array:
    """Return the cumulative probabilities of the lower and the upper bound."""
    return (1 + require_probability("prob", prob) * np.array([-1, 1])) / 2


def format_percent(prob: float) -> str:
    return f"{100 * prob:g}%"
