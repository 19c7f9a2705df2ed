"""Scores for left-out rows or groups: by reweighting draws, and by refitting where that is unreliable."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mmlppl.arrays import Array, Draws
from mmlppl.core.solutions import Exact, Scores
from mmlppl.errors import DataError, ModelError, format_count
from mmlppl.integrators.sobol import REPLICATE_COUNT, compute_replicate_error
from mmlppl.progress import iter_with_progress

MAX_EXACT_REFIT_COUNT = 300
MIN_ESS_FRACTION = 0.1
"""A refit is needed where leaving something out reduces the effective sample size below this fraction."""

type Refit = Callable[[int], Exact | None]
"""From an index to the solution without it, or None if there is no reliable one."""


class Reweighted(NamedTuple):
    """Each array starts with an axis of rows or groups."""

    loo: Array
    lppd: Array
    variance: Array
    ess_fraction: Array
    influences: Array
    """How much of each replicate's weight moves. Their spread gives the Monte Carlo error."""

    @classmethod
    def from_log_likelihood(cls, values: Array, weights: Array, replicates: Array) -> Reweighted:
        """``values`` has a column for each draw."""
        values = np.maximum(values, -1e100)
        lowest, highest, deviations = values.min(axis=1), values.max(axis=1), values - (values @ weights)[:, None]
        moments = np.exp(lowest[:, None] - values), np.exp(values - highest[:, None]), deviations, deviations**2
        scores = cls.from_moments(lowest, moments, weights, replicates)
        return scores._replace(lppd=np.log(moments[1] @ weights) + highest)

    @classmethod
    def from_moments(
        cls, centre: Array, moments: Array | tuple[Array, ...], weights: Array, replicates: Array
    ) -> Reweighted:
        """With d the log likelihood less ``centre``, ``moments`` are exp(−d), exp(d), d and d², or their means."""
        inverse, ratios, deviations, squares = moments
        replicate_weights = weights[:, None] * (replicates[:, None] == np.arange(REPLICATE_COUNT))
        inverse, weights = np.asarray(inverse, dtype=float), weights.astype(ratios.dtype)
        totals = (by_replicate := inverse @ replicate_weights).sum(axis=1)
        with np.errstate(all="ignore"):
            ess_fraction = np.nan_to_num(totals**2 * (weights @ weights) / (inverse**2 @ weights**2))
            influences = by_replicate / totals[:, None] - replicate_weights.sum(axis=0)
            loo, lppd = centre - np.log(totals), centre + np.log(ratios @ weights)
        return cls(loo, lppd, squares @ weights - (deviations @ weights) ** 2, ess_fraction, influences)

    @classmethod
    def concatenate(cls, parts: list[Reweighted]) -> Reweighted:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def needs_refit(self) -> bool:
        return bool((self.ess_fraction <= MIN_ESS_FRACTION).any())

    def refit_unreliable(self, refit: Refit, evidence: tuple[float, float], max_count: int) -> Scores:
        """A refitted score is ``evidence``, a log evidence with its error, less the refit's."""
        is_reliable = self.ess_fraction > MIN_ESS_FRACTION
        loo, indices = np.where(is_reliable, self.loo, np.nan), np.flatnonzero(~is_reliable).tolist()
        errors, reason = (
            [compute_replicate_error(self.influences[is_reliable].sum(axis=0)), len(indices) * evidence[1]],
            None,
        )
        if len(indices) > max_count:
            reason, indices = describe_refit_limit(len(indices), max_count), []
        for index in iter_with_progress(indices, len(indices), "Refitting without influential rows"):
            try:
                reduced = refit(index)
            except DataError, ModelError:
                continue
            if reduced is None:
                reason = UNEVEN_REFIT
            else:
                loo[index] = evidence[0] - reduced.log_evidence
                errors.append(reduced.error)
        return Scores.from_lppd(loo, self.lppd, self.variance, float(np.linalg.norm(errors)))._replace(reason=reason)


UNEVEN_REFIT = "the refit without {rows} has unreliable importance weights. Use K-fold cross-validation"


def describe_refit_limit(count: int, max_count: int) -> str:
    return (
        f"it needs {format_count(count, 'refit')} ({{rows}}), where the posterior moves too far to reweight, and "
        f"the limit is {max_count}. Use K-fold cross-validation"
    )


def get_replicates(draws: Draws) -> Array:
    return draws.get("_replicate", assign_batches(len(next(iter(draws.values())))))


def assign_batches(draw_count: int) -> Array:
    """Return consecutive batches to serve as replicates, which allows for autocorrelation."""
    return np.arange(draw_count) * REPLICATE_COUNT // draw_count
