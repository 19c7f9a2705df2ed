"""What a distribution supplies to the test of a hypothesis."""

from typing import NamedTuple, Protocol

import numpy as np

from mmlppl.inference.hypotheses.parsing import Hypothesis


class Estimate(NamedTuple):
    """The log odds of a range, or the log density at a point, with its Monte Carlo error."""

    log: float = np.nan
    se: float = np.nan
    reason: str | None = None
    """Why no Bayes factor may be built on it."""
    probability: tuple[float, float] | None = None
    """A range's probability and its error, if they are not to be derived from ``log``."""
    bound: float = np.nan
    """With a ``reason``: the log odds are further from 0 than this, with about 97.5% confidence."""


class Distribution(Protocol):
    def estimate_support(self, hypothesis: Hypothesis) -> Estimate: ...
