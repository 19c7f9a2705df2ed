"""Ordered categories, such as ratings (McCullagh, 1980)."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from mmlppl.arrays import Array, Draws
from mmlppl.likelihoods.base import AncillaryPrior, Slopes, sum_logs
from mmlppl.likelihoods.links import LATENT_DISTRIBUTIONS, LINKS
from mmlppl.likelihoods.reparameterised import Coords, Labelled

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

_LOG_GAP_SD, _SHARED_LOG_GAP_SD = 0.8, 1.0
"""About the gaps of a fit with no terms. Strong predictors widen all the gaps together."""
_MAX_FAST_PREDICTOR, _MIN_FAST_PROBABILITY = 30, 1e-6


@dataclass(frozen=True, repr=False)
class Ordinal(Labelled):
    """P(y ≤ level j) = F(threshold j − linear), where F is the inverse link.

    The ancillary effects are the logarithms of the gaps between thresholds, and the intercept is minus their mean.
    """

    link: str = field(default="logit", kw_only=True)  # type: ignore[misc]

    def with_link(self, link: str) -> Self:
        return replace(self, link=link)

    @cached_property
    def _null_thresholds(self) -> Array:
        return LINKS[self.link].forward(np.cumsum(self.shares)[:-1])

    @cached_property
    def _gap_sums(self) -> Array:
        """From the gaps to thresholds with a mean of zero."""
        sums = np.triu(np.ones((len(self.levels) - 2, len(self.levels) - 1)), 1)
        return sums - sums.mean(axis=1, keepdims=True)

    @property
    def null_predictors(self) -> Array:
        return -self._null_thresholds.mean(keepdims=True)

    @property
    def ancillary_prior(self) -> AncillaryPrior:
        gaps = np.diff(self._null_thresholds)
        covariance = _LOG_GAP_SD**2 * np.eye(len(gaps)) + _SHARED_LOG_GAP_SD**2
        return AncillaryPrior(np.log(gaps), np.linalg.cholesky(covariance))

    def list_variables(self, terms: list[str]) -> dict[str, Coords]:
        return {"coef": {"term": terms[1:]}, "threshold": {"cut": list(map("|".join, pairwise(self.levels)))}}

    def build_variables(self, coefs: Sequence[Any], ancillary: Any) -> dict[str, Any]:
        return {"coef": coefs[0][..., 1:], "threshold": np.exp(ancillary) @ self._gap_sums - coefs[0][..., :1]}

    def invert_variables(self, draws: Draws) -> tuple[list[Array], Array]:
        thresholds = draws["threshold"]
        return [np.column_stack([-thresholds.mean(axis=1), draws["coef"]])], np.log(np.diff(thresholds))

    def to_pymc(self, linear: TensorVariable, ancillary: TensorVariable) -> TensorVariable:
        import pymc as pm
        import pytensor.tensor as pt

        thresholds = pt.concatenate([pt.zeros(1), pt.cumsum(pt.exp(ancillary))])
        log_cdf, log_sf = LATENT_DISTRIBUTIONS[self.link].build_log_tails(
            thresholds - thresholds.mean() - linear[:, None]
        )
        inner = log_cdf[:, 1:] + pt.log1mexp(log_cdf[:, :-1] - log_cdf[:, 1:])
        return pm.Categorical.dist(logit_p=pt.concatenate([log_cdf[:, :1], inner, log_sf[:, -1:]], axis=1))

    def _compute_cuts(self, ancillary: Array) -> Array:
        """Return the thresholds, between infinite ends, along the first axis."""
        thresholds = np.tensordot(self._gap_sums.T, np.exp(ancillary), 1).astype(ancillary.dtype)
        end = np.full((1, *thresholds.shape[1:]), np.inf, thresholds.dtype)
        return np.concatenate([-end, thresholds, end])

    def compute_probabilities(self, linear: Array, ancillary: Array) -> Array:
        cumulative = LINKS[self.link].inverse(self._compute_cuts(ancillary)[1:-1, None] - linear)
        return np.diff(cumulative, axis=0, prepend=0, append=1)

    def log_density(self, y: Array, linear: Array, ancillary: Array) -> Array:
        cuts, codes = self._compute_cuts(ancillary), self.get_codes(y)
        if (
            self.link != "logit"
            or max(linear.max(), -linear.min(), cuts[-2].max(), -cuts[1].min()) > _MAX_FAST_PREDICTOR
        ):
            return self._compute_log_interval(cuts[codes] - linear, cuts[codes + 1] - linear)
        # The difference of two logistic CDFs factorises, which leaves one exp and one log for each row.
        odds, lower, upper = np.exp(linear), np.exp(cuts[:-1]), np.exp(-cuts[1:])
        return np.log(-np.expm1(cuts[:-1] - cuts[1:])[codes] / ((1 + lower[codes] / odds) * (1 + upper[codes] * odds)))

    def total_log_density(self, y: Array, linear: Array, **parameters: Any) -> Array:
        """Level by level, since its rows share their thresholds."""
        cuts, codes = self._compute_cuts(parameters["ancillary"]), self.get_codes(y)
        total = np.zeros(linear.shape[1])
        for code, (lower, upper) in enumerate(pairwise(cuts)):
            total += self._sum_log_intervals(lower, upper, linear[codes == code])
        return total if np.isfinite(total).all() else super().total_log_density(y, linear, **parameters)

    def _sum_log_intervals(self, lower: Array, upper: Array, linear: Array) -> Array:
        if self.link == "logit":
            # In place, since a new array costs as much as the arithmetic on it.
            denominators = np.exp(lower) / (odds := np.exp(linear))
            odds *= np.exp(-upper)
            denominators += odds
            denominators += 1 + np.exp(lower - upper)
            return len(linear) * np.log(-np.expm1(lower - upper)) - sum_logs(denominators)
        probabilities = LINKS[self.link].inverse(upper - linear) - LINKS[self.link].inverse(lower - linear)
        if probabilities.min(initial=1) > _MIN_FAST_PROBABILITY:
            return sum_logs(probabilities)
        return self._compute_log_interval(lower - linear, upper - linear).sum(axis=0)

    def _compute_log_interval(self, lower: Array, upper: Array) -> Array:
        with np.errstate(all="ignore"):
            low, high = map(LATENT_DISTRIBUTIONS[self.link].compute_log_cdf, (lower, upper))
            return high + np.log(-np.expm1(low - high))

    def slopes(self, y: Array, linear: Array, ancillary: Array) -> Slopes:
        cuts, codes = self._compute_cuts(ancillary), self.get_codes(y)
        ends = np.array([cuts[codes] - linear, cuts[codes + 1] - linear])
        log_pdf, log_pdf_slope = LATENT_DISTRIBUTIONS[self.link].compute_log_pdf(np.clip(ends, -300, 300))
        lower, upper = np.exp(log_pdf - self._compute_log_interval(*ends))
        return Slopes(lower - upper, (lower - upper) ** 2 + lower * log_pdf_slope[0] - upper * log_pdf_slope[1])
