"""The methods of ``Fit`` that query its posterior: groups, effects, hypotheses and shares of the variance."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Concatenate

import pandas as pd

from mmlppl.backend.sampling import Diagnostics
from mmlppl.core.base import Problem
from mmlppl.errors import ModelError, SamplingWarning, warn_user
from mmlppl.inference import effects
from mmlppl.inference.effects import At, By, Effects
from mmlppl.inference.effects.r_squared import R2, compute_r2
from mmlppl.inference.habits import explains_keywords
from mmlppl.inference.hypotheses.parameters import evaluate_parameter_hypotheses
from mmlppl.inference.hypotheses.result import Hypotheses, HypothesisTest
from mmlppl.inference.icc import ICC, compute_icc
from mmlppl.inference.intervals import DEFAULT_PROB, compute_tails
from mmlppl.inference.meta_analysis import PooledStudies, pool_studies
from mmlppl.inference.posterior import Posterior, WeightDiagnostics
from mmlppl.progress import shows_progress
from mmlppl.tables.reading import Data


def warns_if_unconverged[Owner: PosteriorQueries, **Arguments, Result](
    method: Callable[Concatenate[Owner, Arguments], Result],
) -> Callable[Concatenate[Owner, Arguments], Result]:
    @wraps(method)
    def call_method(fit: Owner, /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        fit.warn_if_unconverged()
        return method(fit, *arguments, **options)

    return explains_keywords(call_method)


class PosteriorQueries:
    posterior: Posterior
    problem: Problem

    @property
    def diagnostics(self) -> Diagnostics | WeightDiagnostics | None:
        """The worst R-hat and effective sample size, and the divergences or Pareto k. None for an exact fit."""
        return self.posterior.diagnostics

    def warn_if_unconverged(self) -> None:
        if self.diagnostics and self.diagnostics.trouble:
            warn_user(f"{self.problem.model.title}: {self.diagnostics.trouble}. Try more draws.", SamplingWarning)

    @shows_progress("Summarising")
    @warns_if_unconverged
    def groups(self, prob: float = DEFAULT_PROB) -> pd.DataFrame:
        """Each level's deviation from the population coefficient, with an equal-tailed interval.

        Parameters
        ----------
        prob : float
            The intervals' probability.

        Returns
        -------
        DataFrame
            With the columns ``group``, ``level``, ``term``, ``mean``, ``sd``, ``lower`` and ``upper``.
            A grouping ``g`` in a noise formula is named ``noise: g``.

        Examples
        --------
        >>> rows = {"plot": list("aabbcc"), "y": [1.1, 0.9, 3.1, 2.9, 5.1, 4.9]}
        >>> model = mp.Regression("y ~ (1 | plot)", noise=0.2, group_sd=2)
        >>> mp.fit(model, rows).groups()["mean"].round().tolist()[::2]
        [-2.0, 2.0]
        """
        variables = [variable for variable in self.problem.variables if variable.name.endswith("group_effect")]
        if not variables:
            raise ModelError(f"{self.problem.model.title} has no group effects, such as (1 | g).")
        statistics = self.posterior.compute_summary_columns(variables, compute_tails(prob))
        keys = [
            (f"{predictor.name}: " * bool(predictor.name) + grouping.name, level, term)
            for predictor in getattr(self.problem.model, "linear_predictors", [])
            for grouping in predictor.groupings
            for level in grouping.levels
            for term in grouping.columns
        ]
        table = pd.DataFrame(keys, columns=["group", "level", "term"])
        return table.assign(**{name: statistics[name] for name in ("mean", "sd", "lower", "upper")})

    @shows_progress("Averaging")
    @warns_if_unconverged
    def effect(
        self,
        name: str,
        by: By = None,
        at: At = None,
        over: Data = None,
        scale: str = "response",
        *,
        part: str = "mean",
        prob: float = DEFAULT_PROB,
    ) -> Effects:
        """The expected response at each level, or along the range, of a predictor.

        Parameters
        ----------
        name : str
            A column that the formula reads.
        by : str or list of str, optional
            Predictors to split by: at each level, or at the quartiles if numeric with more than ten values.
        at : dict, optional
            A value, or a list of values, for any predictors.
        over : table, "observed" or "balanced", optional
            What is averaged over: by default, the training rows' other predictors and the population of groups.
            ``"observed"`` gives each training row its own groups' effects. ``"balanced"`` weighs levels equally,
            and holds numeric predictors at their means and group effects at zero.
        scale : "response" or "link"
            A transformed response gives its median, and a binomial one its probability in each trial.
        part : "mean", "zero" or "positive"
            Under ``zero_inflation=`` or ``hurdle=``: the overall mean, the probability of a zero, or the mean of the
            positive values.
        prob : float
            The intervals' probability.

        Returns
        -------
        Effects
            With ``.table``, ``.plot()``, ``.get_draws()``, ``.test_hypothesis()`` and ``.rank_levels()``.

        Examples
        --------
        >>> rows = {"dose": [1, 2, 3, 4, 5, 6], "growth": [2.1, 3.9, 6.2, 7.8, 10.1, 11.9]}
        >>> result = mp.fit(mp.Regression("growth ~ dose"), rows)
        >>> result.effect("dose", at={"dose": [2, 4]}).table["mean"].round().tolist()
        [4.0, 8.0]
        """
        return effects.compute_effect([(self.posterior, 1.0)], name, by, at, over, scale, part, prob)

    @shows_progress("Averaging")
    @warns_if_unconverged
    def contrast(
        self,
        name: str | Sequence[str],
        by: By = None,
        at: At = None,
        over: Data = None,
        kind: str = "difference",
        *,
        part: str = "mean",
        scale: str = "response",
        prob: float = DEFAULT_PROB,
    ) -> Effects:
        """Each pair of a predictor's levels, the later against the earlier.

        Parameters
        ----------
        name : str or list of str
            A predictor. With two, the contrasts of the first are compared between each pair of the second's levels.
        by, at, over, part, scale, prob
            As for ``effect``. For a numeric predictor with more than ten values, ``at`` selects the values.
        kind : "difference", "ratio" or "odds_ratio"
            How two expected responses are compared, once each has been averaged.

        Returns
        -------
        Effects
            Its ``p_positive`` is the probability of a difference above 0, or of a ratio above 1.

        Examples
        --------
        >>> rows = {"diet": list("aaabbb"), "growth": [2.1, 1.9, 2.0, 5.1, 4.9, 5.0]}
        >>> mp.fit(mp.Regression("growth ~ diet"), rows).contrast("diet").table[["diet", "median"]].round()
            diet  median
        0  b - a     3.0
        """
        return effects.compute_contrast([(self.posterior, 1.0)], name, by, at, over, kind, part, scale, prob)

    @shows_progress("Averaging")
    @warns_if_unconverged
    def slope(
        self,
        name: str,
        by: By = None,
        at: At = None,
        over: Data = None,
        *,
        part: str = "mean",
        prob: float = DEFAULT_PROB,
    ) -> Effects:
        """The average change in the expected response for each unit of a numeric predictor, or each day of a date.

        Parameters
        ----------
        name, by, at, over, part, prob
            As for ``effect``. The derivative is taken at each row's own value of ``name``, unless ``at`` sets it.

        Returns
        -------
        Effects
            Its ``p_positive`` is the probability of a positive slope.

        Examples
        --------
        >>> rows = {"dose": [1, 2, 3, 4, 5, 6], "growth": [2.1, 3.9, 6.2, 7.8, 10.1, 11.9]}
        >>> mp.fit(mp.Regression("growth ~ dose"), rows).slope("dose").table["mean"].round().tolist()
        [2.0]
        """
        return effects.compute_slope([(self.posterior, 1.0)], name, by, at, over, part, prob)

    @shows_progress("Testing")
    @warns_if_unconverged
    def test_hypothesis(self, hypothesis: Hypotheses) -> HypothesisTest:
        """The posterior probability of a statement about the parameters, and the Bayes factor against its negation.

        Parameters
        ----------
        hypothesis : str or list of str
            A comparison of the summary's labels, such as ``"coef[a] > 2 * coef[b]"``, ``"coef[a] == 0"`` or
            ``"abs(coef[a]) < 0.1"``.

        Returns
        -------
        HypothesisTest
            ``.table`` has ``probability`` and ``log_bayes_factor``, each with its Monte Carlo error. ``.notes`` gives
            the reason for any that is withheld.

        Examples
        --------
        >>> result = mp.fit(mp.Proportion("hit"), {"hit": [1, 1, 0]})
        >>> result.test_hypothesis("p > 0.5").table["probability"].round(1).tolist()
        [0.7]
        """
        return evaluate_parameter_hypotheses(self.posterior, hypothesis)

    @shows_progress("R²")
    @warns_if_unconverged
    def r2(self) -> R2:
        """The fraction of the response's variance that the model explains, on the modelled scale.

        Returns
        -------
        R2
            ``mean`` and ``sd`` over the posterior, and ``loo`` for rows that are left out.

        Examples
        --------
        >>> rows = {"dose": [1, 2, 3, 4, 5, 6], "growth": [2.1, 3.9, 6.2, 7.8, 10.1, 11.9]}
        >>> mp.fit(mp.Regression("growth ~ dose"), rows).r2().loo > 0.99
        True
        """
        return compute_r2(self.posterior)

    @shows_progress("Summarising")
    @warns_if_unconverged
    def compute_icc(self, prob: float = DEFAULT_PROB) -> ICC:
        """Each grouping's share of the variance that the population-level terms leave. With ``se=``, this is I².

        Parameters
        ----------
        prob : float
            The intervals' probability.

        Returns
        -------
        ICC
            ``.table`` has a row for each grouping. The variances are on the scale of the linear predictor.

        Examples
        --------
        >>> rows = {"plot": list("aabbcc"), "y": [1.1, 0.9, 3.1, 2.9, 5.1, 4.9]}
        >>> model = mp.Regression("y ~ (1 | plot)", noise=1, group_sd=2)
        >>> mp.fit(model, rows).compute_icc().table["median"].round(2).to_dict()
        {'plot': 0.8}
        """
        return compute_icc(self.posterior, prob)

    @shows_progress("Summarising")
    @warns_if_unconverged
    def pool_studies(self, prob: float = DEFAULT_PROB) -> PooledStudies:
        """For a model with ``se=``: the pooled effect, and the prediction interval for a new study's true effect.

        Parameters
        ----------
        prob : float
            The intervals' probability.

        Returns
        -------
        PooledStudies
            With ``.table``, each row's observed and fitted effect in ``.studies``, and a forest ``.plot()``.

        Examples
        --------
        >>> rows = {"study": list("abbc"), "effect": [0.1, 0.4, 0.6, 0.9], "se": [0.2] * 4}
        >>> result = mp.fit(mp.Regression("effect ~ (1 | study)", se="se"), rows)
        >>> result.pool_studies().table["median"].round(1).to_dict()
        {'pooled effect': 0.5, 'new study': 0.5}
        """
        return pool_studies(self.posterior, prob)
