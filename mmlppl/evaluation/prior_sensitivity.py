"""``sensitivity``: a Bayes factor as a function of the prior width."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pandas as pd

from mmlppl.backend.sampling import Settings
from mmlppl.bridging.bridge import Evidence
from mmlppl.core.base import require_model
from mmlppl.display import DisplayContent, Plottable
from mmlppl.errors import DataError, ModelError, require_choice, require_positive
from mmlppl.evaluation.bayes_factors import SUBSTANTIAL_LOG_BAYES_FACTOR, format_odds
from mmlppl.evaluation.candidates import (
    Models,
    assign_model_names,
    attach_rows,
    bind_shared_problems,
    require_same_observations,
)
from mmlppl.inference.fitting import METHODS, Fit, fit_problem
from mmlppl.progress import iter_with_progress, shows_progress
from mmlppl.tables.reading import Data

DEFAULT_FACTORS = (0.001, 0.01, 0.03, 0.1, 0.25, 0.5, 1, 2, 4, 10, 100, 1000)
NEARBY_WIDTH_FACTOR, NARROW_FACTORS = 4, (0.001, 0.01, 0.03, 0.1)
"""The width factors that determine ``Sensitivity.survives``. They are always evaluated."""
_EVIDENCE_SE, _MIN_FACTOR = 0.02, 1e-200
_WITHHELD = Evidence(np.nan, np.nan, "withheld")

type _Refit = Callable[[Fit, float, Fit | None], Evidence]


@dataclass(frozen=True, repr=False)
class Sensitivity(Plottable):
    """``table`` has the log Bayes factor for the first model, by the factor on the priors' width.

    ``log_bayes_factor`` widens the whole prior, and ``log_bayes_factor_extra_terms`` only the prior on the
    terms that one model has and the other lacks.
    """

    names: tuple[str, str]
    table: pd.DataFrame

    @property
    def survives(self) -> bool:
        """False if a width within a factor of 4 reverses the verdict, or the extra terms' width strongly does."""
        return self.reversal is None

    @property
    def reversal(self) -> str | None:
        base_log_factor = self.table["log_bayes_factor"].loc[1.0]
        best, runner_up = self.names[:: 1 if base_log_factor >= 0 else -1]
        log_factors_for_best = self.table.filter(like="log_bayes") * (1 if base_log_factor >= 0 else -1)
        nearby = log_factors_for_best["log_bayes_factor"].loc[1 / NEARBY_WIDTH_FACTOR : NEARBY_WIDTH_FACTOR].dropna()
        narrower = log_factors_for_best["log_bayes_factor_extra_terms"].loc[:1.0].dropna()
        for values, threshold, prior in (
            (nearby, 0, "priors"),
            (narrower, -SUBSTANTIAL_LOG_BAYES_FACTOR, "a prior on the extra terms"),
        ):
            if len(values) and values.min() < threshold:
                return (
                    f"The evidence for {best} over {runner_up} does not survive a change of prior: with {prior} "
                    f"{values.idxmin():g} times as wide, {runner_up} leads "
                    f"by a Bayes factor of {format_odds(-values.min())}."
                )
        if len(narrower) and narrower.idxmin() < NARROW_FACTORS[0] and narrower.min() < SUBSTANTIAL_LOG_BAYES_FACTOR:
            return (
                f"The evidence for {best} over {runner_up} is only the price of a vague prior: it is gone with a prior "
                f"on the extra terms {narrower.idxmin():g} times as wide."
            )
        return None

    def build_display(self) -> DisplayContent:
        verdict = (
            self.reversal
            or f"The verdict survives priors from 1/{NEARBY_WIDTH_FACTOR} to {NEARBY_WIDTH_FACTOR} times as wide."
        )
        lindley = "A wide enough prior always favours the simpler model: the Jeffreys-Lindley effect."
        return DisplayContent(
            f"Log Bayes factor for {self.names[0]} over {self.names[1]}", self.table, [verdict, lindley]
        )


@shows_progress("Varying the prior")
def sensitivity(
    models: Models,
    data: Data = None,
    factors: Sequence[float] = DEFAULT_FACTORS,
    *,
    method: str = "auto",
    seed: int | None = 0,
    missing: str = "raise",
) -> Sensitivity:
    """The Bayes factor between two models, or two fits, as their priors' width is multiplied by ``factors``.

    Parameters
    ----------
    models : list or dict
        Two declared models, or two fits.
    data : table
        Not needed for fits.
    factors : sequence of float
        Multipliers of the prior width. Those that determine ``.survives`` are always added.
    method : str
        As for ``fit``.
    seed : int or None
        The same seed gives the same result.
    missing : str
        ``"raise"``, or ``"drop"`` to drop the rows that have missing values.

    Returns
    -------
    Sensitivity
        ``.table`` of the first model's log Bayes factor at each width, and ``.survives``.

    Examples
    --------
    >>> data = {"x": np.arange(12), "y": 0.5 * np.arange(12) + np.sin(np.arange(12))}
    >>> models = [mp.Regression(formula, mp.Gaussian(sd=2), noise=1) for formula in ("y ~ x", "y ~ 1")]
    >>> mp.sensitivity(models, data).table.loc[[1, 1000], "log_bayes_factor"].round(1).tolist()
    [11.4, 3.6]
    """
    require_choice("method", method, METHODS)
    models, settings = attach_rows(assign_model_names(models), data), Settings(seed=seed)
    if len(models) != 2:
        raise ModelError(f"sensitivity takes two models, not {len(models)}.")
    factors = [require_positive("each factor", factor) for factor in np.ravel(factors).tolist()]
    declared = {name: require_model(model) for name, model in models.items() if not isinstance(model, Fit)}
    problems = bind_shared_problems(declared, data, missing)
    require_same_observations({name: problems.get(name, model).observed for name, model in models.items()})
    fits = {
        name: fit_problem(problems[name], method, settings) if name in problems else model
        for name, model in models.items()
    }
    return vary_prior_widths(
        fits, [*factors, 1 / NEARBY_WIDTH_FACTOR, NEARBY_WIDTH_FACTOR], [*factors, *NARROW_FACTORS], method
    )


def vary_prior_widths(
    fits: dict[str, Fit], full_factors: Sequence[float], extra_factors: Sequence[float], method: str = "auto"
) -> Sensitivity:
    """Scale each full prior by ``full_factors``, and the terms that the other model lacks by ``extra_factors``."""
    (first_name, first), (second_name, second) = fits.items()
    for name, fit in fits.items():
        if not (evidence := fit.evidence(target_se=_EVIDENCE_SE)).reliable:
            raise ModelError(f"{name!r} has no Bayes factor: {evidence.reason}.")

    refit = cache(partial(_compute_scaled_evidence, method))  # the search over narrower priors reuses these fits
    factors = sorted({1.0, *map(float, full_factors), *map(float, extra_factors)})
    columns = ["log_bayes_factor", "se", "log_bayes_factor_extra_terms"]
    table = pd.DataFrame(np.nan, pd.Index(factors, name="factor"), columns)
    for factor in iter_with_progress(factors, len(factors), "Varying the priors"):
        if factor == 1 or factor in full_factors:
            first_evidence, second_evidence = refit(first, factor, None), refit(second, factor, None)
            table.loc[factor, ["log_bayes_factor", "se"]] = [
                first_evidence.log - second_evidence.log,
                np.hypot(first_evidence.se, second_evidence.se),
            ]
        if factor == 1 or factor in extra_factors:
            first_evidence, second_evidence = refit(first, factor, second), refit(second, factor, first)
            table.loc[factor, "log_bayes_factor_extra_terms"] = first_evidence.log - second_evidence.log

    sign = 1 if table.loc[1.0, "log_bayes_factor"] >= 0 else -1
    best, runner_up = (first, second) if sign > 0 else (second, first)
    for factor, log_factor in _iterate_narrower_priors(refit, best, runner_up, factors[0]):
        table.loc[factor, "log_bayes_factor_extra_terms"] = sign * log_factor
    return Sensitivity((first_name, second_name), table.sort_index())


def _compute_scaled_evidence(method: str, fitted: Fit, factor: float, baseline: Fit | None) -> Evidence:
    """Return the evidence with the prior width times ``factor``, only on terms not in ``baseline`` if that is set."""
    try:
        model = fitted.model if factor == 1 else fitted.model.widen_prior(factor, baseline.model if baseline else None)
        if model is not fitted.model:
            fitted = fit_problem(fitted.problem.with_model(model), method, fitted.posterior.settings)
        evidence = fitted.evidence(target_se=_EVIDENCE_SE)
    except DataError, ModelError:
        return _WITHHELD
    return evidence if evidence.reliable else _WITHHELD


def _iterate_narrower_priors(refit: _Refit, best: Fit, runner_up: Fit, factor: float) -> Iterator[tuple[float, float]]:
    """Yield decreasing factors on the extra terms of ``runner_up``, each with the log Bayes factor for ``best``.

    While a prior is far wider than its likelihood, each tenfold narrowing gains the model at least log 10.
    """
    wide_log_evidence, narrow_log_evidence = (
        refit(runner_up, width_factor, best).log for width_factor in (10 * factor, factor)
    )
    while narrow_log_evidence - wide_log_evidence > 0.9 * np.log(10) and factor > _MIN_FACTOR:
        factor /= 10
        wide_log_evidence, narrow_log_evidence = narrow_log_evidence, refit(runner_up, factor, best).log
        yield factor, refit(best, 1, None).log - narrow_log_evidence
