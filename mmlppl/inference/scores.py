"""Leave-one-out and WAIC, from exact values or from draws."""

from __future__ import annotations  # inspect.signature must not evaluate names that are imported lazily

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from mmlppl.arrays import Array, Rows, iter_row_blocks, log_sum_exp
from mmlppl.backend.sampling import import_array_stats
from mmlppl.core.left_out import assign_batches
from mmlppl.core.solutions import Scores
from mmlppl.errors import DataError
from mmlppl.integrators.sobol import REPLICATE_COUNT, compute_replicate_error
from mmlppl.progress import iter_with_progress

if TYPE_CHECKING:
    from xarray import DataArray, DataTree

    from mmlppl.inference.elpd import LOO, WAIC

MAX_REFIT_COUNT = 20
_LARGE_ROW_COUNT = 1000
"""Above this row count smoothing dominates LOO's time, so weights within a factor of 1.6 are not smoothed."""


@dataclass(frozen=True)
class Pointwise:
    """Per-row ``Scores``, with PSIS diagnostics if they were estimated from draws."""

    loo: Array
    excess: Array
    variance: Array
    pareto_k: Array | None = None
    n_draws: int = 0
    repaired: Array = field(default_factory=lambda: np.empty(0, dtype=int))
    error: float = np.nan
    """The Monte Carlo standard error of the total of ``loo``."""
    reason: str | None = None
    """As in ``Scores``."""

    @classmethod
    def from_scores(cls, scores: Scores, draw_count: int = 0, pareto_k: Array | None = None) -> Pointwise:
        return cls(*scores[:3], pareto_k, draw_count, error=scores.error, reason=scores.reason)

    @property
    def lppd(self) -> Array:
        return Scores(self.loo, self.excess, self.variance).lppd

    @property
    def waic(self) -> Array:
        return self.lppd - self.variance

    @property
    def p_loo(self) -> float:
        return np.nan if np.isnan(self.loo).any() else float(self.excess.sum(dtype=float))

    @property
    def good_k(self) -> float:
        return min(1 - 1 / np.log10(self.n_draws), 0.7) if self.n_draws else 0.7

    @property
    def unreliable_rows(self) -> Array:
        """The indices of the rows whose Pareto k is above ``good_k`` or NaN."""
        return np.flatnonzero([] if self.pareto_k is None else ~(self.pareto_k <= self.good_k))

    def refit_unreliable_rows(
        self, refit: Callable[[int], float], capped: bool = True, also: ArrayLike = ()
    ) -> Pointwise:
        """Replace the LOO of ``unreliable_rows`` and of the rows in ``also`` with ``refit(row)``.

        If ``capped`` and over ``MAX_REFIT_COUNT`` rows are unreliable, set all to NaN and run no refit.
        """
        rows, loo = np.union1d(self.unreliable_rows, also).astype(int), self.loo.copy()
        loo[rows] = np.nan
        refitted = rows[:0] if capped and len(self.unreliable_rows) > MAX_REFIT_COUNT else rows
        for row in iter_with_progress(refitted, len(refitted), "Refitting without influential rows"):
            loo[row] = refit(int(row))
        return replace(self, loo=loo, excess=Scores.from_lppd(loo, self.lppd, self.variance).excess, repaired=refitted)

    def describe_withheld_loo(self, describe_rows: Callable[[Array], str]) -> str | None:
        """Return the reason that some rows have no LOO, or None. ``describe_rows`` formats row indices."""
        withheld = np.flatnonzero(np.isnan(self.loo))
        if not len(withheld):
            return None
        if len(self.unreliable_rows) > len(self.repaired):
            return (
                f"{len(self.unreliable_rows):,} rows have a Pareto k above {self.good_k:.2g}, and the cap on refits is "
                f"{MAX_REFIT_COUNT} ({describe_rows(withheld)}). Use more draws, or K-fold cross-validation"
            )
        return (self.reason or "without {rows} the other rows give no posterior").format(rows=describe_rows(withheld))

    def to_loo(self) -> LOO:
        from mmlppl.inference.elpd import LOO

        extras: dict[str, Any] = {"mcse": self.error}
        if self.pareto_k is not None:  # ArviZ's own convention for refitted rows
            repaired_pareto_k = self.pareto_k.copy()
            repaired_pareto_k[self.repaired] = 0
            extras |= {
                "pareto_k": _wrap_data_array(repaired_pareto_k),
                "influence_pareto_k": _wrap_data_array(self.pareto_k),
            }
        return LOO(**self._build_elpd_fields(self.loo, self.p_loo, warning=bool(np.isnan(self.loo).any())), **extras)

    def to_waic(self) -> WAIC:
        from mmlppl.inference.elpd import WAIC

        return WAIC(
            **self._build_elpd_fields(
                self.waic, float(self.variance.sum(dtype=float)), warning=bool((self.variance > 0.4).any())
            )
        )

    def _build_elpd_fields(self, values: Array, penalty: float, warning: bool) -> dict[str, Any]:
        return {
            "elpd": float(values.sum()),
            "se": compute_standard_error(values),
            "p": penalty,
            "n_samples": self.n_draws,
            "n_data_points": len(values),
            "scale": "log",
            "warning": warning,
            "good_k": self.good_k,
            "elpd_i": _wrap_data_array(values),
        }


def compute_standard_error(values: Array) -> float:
    """Return the standard error of the sum of ``values``, from the sample variance, as in R's loo."""
    mean, count = values.mean(), len(values)
    squares = sum(((values[block] - mean) ** 2).sum() for block in iter_row_blocks(count, 1))
    return float(np.sqrt(count * squares / (count - 1))) if count > 1 else np.nan


def compute_pointwise_from_draws(
    log_likelihood: Callable[[Rows], Array], n_rows: int, n_draws: int, efficiency: float
) -> Pointwise:
    """Compute PSIS-LOO with ArviZ, and WAIC, in row blocks."""
    scores, influences = np.empty((4, n_rows)), np.zeros(REPLICATE_COUNT)
    batches = assign_batches(n_draws)
    blocks = list(iter_row_blocks(n_rows, n_draws))
    for rows in iter_with_progress(blocks, len(blocks), "Leave-one-out"):
        values = log_likelihood(rows)
        scores[1, rows], scores[2, rows] = _compute_waic_terms(values)
        scores[0, rows], scores[3, rows] = compute_psis_loo(
            values, efficiency, 0.5 if n_rows > _LARGE_ROW_COUNT else 0.05
        )
        weights = np.exp(np.minimum(scores[0, rows, None] - values, np.log(n_draws) / 2))  # truncated, as by PSIS
        influences += np.bincount(
            batches, (weights / weights.sum(axis=1, keepdims=True) - 1 / n_draws).sum(axis=0), REPLICATE_COUNT
        )
    error = compute_replicate_error(influences)
    return Pointwise.from_scores(Scores.from_lppd(scores[0], scores[1], scores[2], error), n_draws, scores[3])


def compute_psis_loo(values: Array, efficiency: float, min_range: float = 0.05) -> tuple[Array, Array]:
    """Return PSIS-LOO and Pareto k for ``values`` (rows by draws). Nearly constant weights are not smoothed."""
    loo, pareto_k = np.log(values.shape[1]) - log_sum_exp(-values), np.zeros(len(values))
    for row in np.flatnonzero(np.ptp(values, axis=1) > min_range):
        try:
            with np.errstate(all="ignore"):
                log_weights, pareto_k[row] = import_array_stats().psislw(values[row], r_eff=efficiency)
            loo[row] = log_sum_exp(log_weights + values[row])
        except ValueError:  # too few draws, or a tail that is constant
            pareto_k[row] = np.inf
    return loo, pareto_k


def waic(log_likelihood: ArrayLike | DataTree) -> WAIC:
    """The widely applicable information criterion, on the scale of a log density.

    Parameters
    ----------
    log_likelihood : matrix or DataTree
        Draws by rows, or a tree that has a ``log_likelihood`` group.

    Returns
    -------
    WAIC
        ArviZ's ``ELPDData``, with ``.elpd``, ``.se`` and ``.p``.

    Examples
    --------
    >>> print(f"{mp.waic([[-1.0, -2.0], [-1.2, -2.2], [-0.8, -1.8]]).elpd:.2f}")
    -3.05
    """
    values = _extract_log_likelihood_matrix(log_likelihood)
    if values.ndim != 2 or len(values) < 2 or not np.isfinite(values).all():
        raise DataError("waic needs finite log likelihoods: a matrix of draws by rows, or a DataTree that has them.")
    lppd, variance = _compute_waic_terms(values.T)
    return Pointwise(lppd, 0 * lppd, variance, n_draws=len(values)).to_waic()


def _extract_log_likelihood_matrix(log_likelihood: ArrayLike | DataTree) -> Array:
    groups = getattr(log_likelihood, "children", None)
    if groups is None:
        return np.asarray(log_likelihood, dtype=float)
    if "log_likelihood" not in groups:
        return np.empty(0)
    arrays = [
        variable.transpose("chain", "draw", ...).values for variable in groups["log_likelihood"].data_vars.values()
    ]
    return np.hstack([array.reshape(array.shape[0] * array.shape[1], -1) for array in arrays], dtype=float)


def _compute_waic_terms(values: Array) -> tuple[Array, Array]:
    return log_sum_exp(values) - np.log(values.shape[1]), values.var(axis=1, ddof=1)


def _wrap_data_array(values: Array) -> DataArray:
    import xarray as xr

    view = values.view()
    view.flags.writeable = False
    return xr.DataArray(view, dims="row")
