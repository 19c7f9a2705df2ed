"""The result type of ``compare``: the table, its verdict, and model averages."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from mmlppl.core.prediction import Prediction
from mmlppl.display import DisplayContent, Reportable
from mmlppl.errors import ModelError, format_count, format_list, format_suggestion, require_choice
from mmlppl.evaluation.averaging import AveragedPrediction
from mmlppl.evaluation.bayes_factors import SUBSTANTIAL_LOG_BAYES_FACTOR, BayesFactor
from mmlppl.evaluation.candidates import AnyFit
from mmlppl.evaluation.prior_sensitivity import NARROW_FACTORS, NEARBY_WIDTH_FACTOR, vary_prior_widths
from mmlppl.evaluation.verdict import MIN_ELPD_DIFFERENCE, DisplayNames, describe_comparison, describe_critique
from mmlppl.inference import effects
from mmlppl.inference.effects import At, By, Effects
from mmlppl.inference.fitting import Fit
from mmlppl.inference.intervals import DEFAULT_PROB
from mmlppl.progress import shows_progress
from mmlppl.tables.reading import Data, coerce_table

COLUMN_DESCRIPTIONS = {
    "elpd_loo": "Log density of each row when it is left out, summed. Larger predicts better.",
    "elpd_loo_se": "Its standard error over rows.",
    "elpd_loo_mcse": "Its Monte Carlo standard error, which is 0 where it is exact.",
    "elpd_diff": "elpd_loo less that of the best model.",
    "elpd_diff_se": "The standard error of that difference, paired by row.",
    "p_loo": "The effective number of parameters, by LOO.",
    "elpd_waic": "WAIC on the scale of elpd_loo, which it approximates.",
    "elpd_waic_se": "Its standard error over rows.",
    "elpd_waic_diff": "elpd_waic less that of the best model by WAIC.",
    "elpd_waic_diff_se": "The standard error of that difference, paired by row.",
    "log_evidence": "The log probability of all the data under the model and its priors. Larger is better.",
    "log_evidence_se": "Its Monte Carlo standard error, which is 0 where it is exact.",
    "max_log_evidence": "The log evidence at its maximum over the tuned scales. It gives no Bayes factor.",
    "log_bayes_factor": "The log evidence less that of the best model.",
    "strength": "Jeffreys's word for the evidence against the model.",
    "probability": "The posterior probability of the model, among those that have an evidence.",
    "stacking_weight": "The model's share in the blend that predicts left-out rows best.",
    "aic": "Akaike's criterion, from the maximum likelihood. Smaller is better.",
    "bic": "The Bayesian information criterion. Smaller is better.",
}
_DISPLAY_COLUMNS = (
    "elpd_loo elpd_diff elpd_diff_se elpd_waic log_evidence log_evidence_se log_bayes_factor probability "
    "stacking_weight aic bic max_log_evidence"
)
_PRIOR_INSENSITIVE_MARGIN = 30
"""A difference of this many nats in both evidence and prediction skips the prior sensitivity check."""


@dataclass(frozen=True, repr=False)
class Comparison(Reportable):
    """The result of ``compare``.

    Attributes
    ----------
    table : DataFrame
        A row for each model, best by LOO first.
    fits : dict
        Each model's fit, by name.
    notes : list of str
        The reason for each NaN, and any refits.
    pointwise : DataFrame
        Each row's leave-one-out log density under each model. With ``groups``, each level's, in sorted order.
    groups : str or None
        The column whose levels are left out, if any.

    Examples
    --------
    >>> rows = {"dose": [1, 2, 3, 4, 5, 6], "growth": [2.1, 3.9, 6.2, 7.8, 10.1, 11.9]}
    >>> comparison = mp.compare({"line": mp.Regression("growth ~ dose"), "flat": mp.Regression("growth ~ 1")}, rows)
    >>> comparison.table.index.tolist()
    ['line', 'flat']
    """

    table: pd.DataFrame
    fits: dict[str, AnyFit]
    notes: list[str]
    pointwise: pd.DataFrame
    seed: int
    groups: str | None = None

    @cached_property
    @shows_progress("Weighing the verdict")
    def verdict(self) -> list[str]:
        """Which model leads, whether the lead is beyond the error and survives other priors, and whether it fits."""
        display_names = DisplayNames.from_keys(self.table.index)
        summaries = [*describe_comparison(self.table), self._describe_reversal(display_names)]
        if self.groups is not None:
            summaries.append(f"LOO leaves out a whole {self.groups}, so it scores predictions for a new one.")
        elif any(getattr(fit.model, "groupings", None) for fit in self._declared_fits.values()):
            summaries.append("LOO leaves out a row and keeps its group. For new groups, use compare(groups=...).")
        if (
            (best_name := self._best_name) is not None
            and (best_fit := self._declared_fits.get(best_name))
            and best_fit.is_critique_cheap
        ):
            summaries += describe_critique(
                display_names.names[best_name], best_fit.critique(), has_alternatives=len(self.table) > 1
            )
        return [sentence for sentence in [*summaries, display_names.legend] if sentence]

    @property
    def _declared_fits(self) -> dict[str, Fit]:
        """The fits of declared models. Unlike PyMC models, they support prediction, critique and prior changes."""
        return {name: fit for name, fit in self.fits.items() if isinstance(fit, Fit)}

    def _describe_reversal(self, display_names: DisplayNames) -> str | None:
        """Describe how a change of prior width reverses a substantial Bayes factor, or return None."""
        top_names = self.table["log_bayes_factor"].dropna().nlargest(2).index
        if len(top_names) < 2 or not set(top_names) <= set(self._declared_fits):
            return None
        best, runner_up = top_names
        evidence_margin = -self.table.at[runner_up, "log_bayes_factor"]
        predictive_margin = self.table.at[best, "elpd_waic"] - self.table.at[runner_up, "elpd_waic"]
        if (
            evidence_margin < SUBSTANTIAL_LOG_BAYES_FACTOR
            or min(evidence_margin, predictive_margin) >= _PRIOR_INSENSITIVE_MARGIN
        ):
            return None
        # Very narrow priors are the slowest to refit, and rarely reverse a ranking that prediction supports.
        narrow_factors = () if predictive_margin >= MIN_ELPD_DIFFERENCE else NARROW_FACTORS
        fits = {display_names.names[name]: self._declared_fits[name] for name in top_names}
        return vary_prior_widths(fits, (1 / NEARBY_WIDTH_FACTOR, NEARBY_WIDTH_FACTOR), narrow_factors).reversal

    @property
    def _best_name(self) -> str | None:
        """The name of the best model by LOO or, if LOO ranks fewer than two, by evidence."""
        for column, error_column in (("elpd_loo", "elpd_diff_se"), ("log_evidence", "log_evidence_se")):
            if self.table[error_column].count() >= min(2, len(self.table)):
                return self.table[column].idxmax()
        return None

    def bayes_factor(self, a: str, b: str) -> BayesFactor:
        """The Bayes factor for model ``a`` over model ``b``.

        Parameters
        ----------
        a, b : str
            The two models' names.

        Returns
        -------
        BayesFactor
            A float, with its ``log``, the ``se`` of that log, and Jeffreys's ``strength``.

        Examples
        --------
        >>> rows = {"dose": [1, 2, 3, 4, 5, 6], "growth": [2.1, 3.9, 6.2, 7.8, 10.1, 11.9]}
        >>> comparison = mp.compare({"line": mp.Regression("growth ~ dose"), "flat": mp.Regression("growth ~ 1")}, rows)
        >>> comparison.bayes_factor("line", "flat").strength
        'decisive'
        """
        for name in (a, b):
            if name not in self.table.index:
                raise ModelError(f"There is no model {name!r}. {format_suggestion(name, self.table.index)}")
            if np.isnan(self.table.at[name, "log_evidence"]):
                reasons = [note for note in self.notes if note.startswith(f"{name}:")]
                raise ModelError(f"{name!r} has no Bayes factor. {' '.join(reasons)}")
        log_evidences, errors = self.table["log_evidence"], self.table["log_evidence_se"]
        return BayesFactor(log_evidences[a] - log_evidences[b], np.hypot(errors[a], errors[b]) * (a != b))

    def predict(self, new: Data, weights: str = "probability") -> Prediction:
        """The models' predictions, averaged.

        Parameters
        ----------
        new : table
            The predictors.
        weights : "probability" or "stacking"
            The models' weights in the average.

        Returns
        -------
        Prediction
            The mixture of the models' predictions. Variance between models counts as epistemic.

        Examples
        --------
        >>> rows = {"dose": [1, 2, 3, 4, 5, 6], "growth": [2.1, 3.9, 6.2, 7.8, 10.1, 11.9]}
        >>> comparison = mp.compare({"line": mp.Regression("growth ~ dose"), "flat": mp.Regression("growth ~ 1")}, rows)
        >>> comparison.predict({"dose": [7]}).mean.round().tolist()
        [14.0]
        """
        model_weights, table, fits = self._get_model_weights(weights), coerce_table(new), self._declared_fits
        return AveragedPrediction([fits[name].predict(table) for name in model_weights.index], model_weights.to_numpy())

    @shows_progress("Averaging")
    def effect(
        self,
        name: str,
        by: By = None,
        at: At = None,
        over: Data = None,
        scale: str = "response",
        *,
        part: str = "mean",
        weights: str = "probability",
        prob: float = DEFAULT_PROB,
    ) -> Effects:
        """The expected response at each level, or along the range, of a predictor, averaged over the models.

        Parameters
        ----------
        name, by, at, over, scale, part, prob
            As for ``Fit.effect``. A model that lacks the predictor contributes a null effect.
        weights : "probability" or "stacking"
            The models' weights in the average.

        Returns
        -------
        Effects
            The mixture of the models' posteriors, so its intervals include model uncertainty.

        Examples
        --------
        >>> rows = {"dose": [1, 2, 3, 4, 5, 6], "growth": [2.1, 3.9, 6.2, 7.8, 10.1, 11.9]}
        >>> comparison = mp.compare([mp.Regression("growth ~ dose"), mp.Regression("growth ~ 1")], rows)
        >>> comparison.effect("dose", at={"dose": [2, 4]}).table["median"].round().tolist()
        [4.0, 8.0]
        """
        return effects.compute_effect(self._get_weighted_posteriors(weights), name, by, at, over, scale, part, prob)

    @shows_progress("Averaging")
    def contrast(
        self,
        name: str | Sequence[str],
        by: By = None,
        at: At = None,
        over: Data = None,
        kind: str = "difference",
        *,
        scale: str = "response",
        part: str = "mean",
        weights: str = "probability",
        prob: float = DEFAULT_PROB,
    ) -> Effects:
        """Each pair of a predictor's levels, the later against the earlier, averaged over the models.

        Parameters
        ----------
        name, by, at, over, kind, scale, part, prob
            As for ``Fit.contrast``. A model that lacks the predictor puts all its weight on no difference.
        weights : "probability" or "stacking"

        Returns
        -------
        Effects

        Examples
        --------
        >>> rows = {"diet": list("aaabbb"), "growth": [2.1, 1.9, 2.0, 5.1, 4.9, 5.0]}
        >>> comparison = mp.compare([mp.Regression("growth ~ diet"), mp.Regression("growth ~ 1")], rows)
        >>> comparison.contrast("diet").table["median"].round().tolist()
        [3.0]
        """
        posteriors = self._get_weighted_posteriors(weights)
        return effects.compute_contrast(posteriors, name, by, at, over, kind, part, scale, prob)

    @shows_progress("Averaging")
    def slope(
        self,
        name: str,
        by: By = None,
        at: At = None,
        over: Data = None,
        *,
        part: str = "mean",
        weights: str = "probability",
        prob: float = DEFAULT_PROB,
    ) -> Effects:
        """The average change in the expected response for each unit of a predictor, averaged over the models.

        Parameters
        ----------
        name, by, at, over, part, prob
            As for ``Fit.slope``. A model that lacks the predictor puts all its weight on a slope of zero.
        weights : "probability" or "stacking"

        Returns
        -------
        Effects

        Examples
        --------
        >>> rows = {"dose": [1, 2, 3, 4, 5, 6], "growth": [2.1, 3.9, 6.2, 7.8, 10.1, 11.9]}
        >>> comparison = mp.compare([mp.Regression("growth ~ dose"), mp.Regression("growth ~ 1")], rows)
        >>> comparison.slope("dose").table["median"].round().tolist()
        [2.0]
        """
        return effects.compute_slope(self._get_weighted_posteriors(weights), name, by, at, over, part, prob)

    def _get_weighted_posteriors(self, weights: str) -> effects.WeightedPosteriors:
        """Keep models with zero weight, since one may be the only model that has the predictor."""
        model_weights, fits = self._get_model_weights(weights), self._declared_fits
        declared = (name for name in self.table.index if name in fits)
        retained_names = [
            name for name in declared if name in model_weights.index or hasattr(fits[name].model, "formula")
        ]
        return [(fits[name].posterior, float(model_weights.get(name, 0.0))) for name in retained_names]

    def _get_model_weights(self, weights: str) -> pd.Series:
        """Return the non-negligible model weights of the kind ``weights``."""
        require_choice("weights", weights, ("probability", "stacking"))
        model_weights = self.table["stacking_weight" if weights == "stacking" else "probability"]
        if model_weights.isna().any():
            alternative = "stacking" if weights == "probability" else "probability"
            raise ModelError(
                f"{format_list(model_weights.index[model_weights.isna()])} has no {weights} weight (see .notes). "
                f'Use weights="{alternative}", or compare without it.'
            )
        model_weights = model_weights[model_weights > 1e-12]
        if pymc_names := [name for name in model_weights.index if not isinstance(self.fits[name], Fit)]:
            raise ModelError(f"{format_list(pymc_names)} is a PyMC model, which cannot predict from a table.")
        return model_weights

    def find_largest_differences(self, count: int = 8) -> pd.DataFrame | None:
        """Return the ``count`` rows on which the two best models by LOO differ most."""
        ranked = self.table["elpd_loo"].dropna().index.intersection(self.pointwise.columns, sort=False)
        if len(ranked) < 2:
            return None
        scores, fitted = self.pointwise[ranked[:2]], self.fits[ranked[0]]
        differences = scores.iloc[:, 0] - scores.iloc[:, 1]
        rows = differences.abs().nlargest(count).index
        table = scores.loc[rows].add_prefix("elpd of ").assign(elpd_diff=differences[rows])
        if len(values := fitted.observed.values) == len(differences) and values.ndim == 1:
            table.insert(0, "observed", values[rows])
        return table.set_axis([fitted.describe_rows([row]) for row in rows])

    def build_display(self) -> DisplayContent:
        display_columns = [column for column in _DISPLAY_COLUMNS.split() if column in self.table]
        if not (self.table["log_evidence_se"] > 0).any():
            display_columns.remove("log_evidence_se")
        row_count = (self.groups is None and len(self.pointwise)) or next(iter(self.fits.values())).n_rows
        title = f"Comparison of {format_count(len(self.table), 'model')} on {format_count(row_count, 'row')}"
        return DisplayContent(title, self.table[display_columns].rename_axis(None), [*self.verdict, *self.notes])
