"""``fit`` and its result."""

from functools import cached_property, partial
from math import prod
from typing import TYPE_CHECKING, Any

import pandas as pd

from mmlppl.arrays import Array
from mmlppl.backend.pymc_density import Potentials, is_pymc_model
from mmlppl.backend.sampling import DEFAULT_DRAWS, Settings
from mmlppl.bridging.bridge import TARGET_SE, Evidence
from mmlppl.core.base import Model, Problem, require_model, select_draw
from mmlppl.core.prediction import Prediction
from mmlppl.core.solutions import PointEstimate, Request
from mmlppl.display import VERBATIM_PREFIX, DisplayContent, Reportable
from mmlppl.errors import DataError, ModelError, require_choice, require_count, require_probability
from mmlppl.families.regression import Regression
from mmlppl.files import PathLike
from mmlppl.inference.critique import Critique, critique, is_quick
from mmlppl.inference.datasets import build_datasets
from mmlppl.inference.fit_queries import PosteriorQueries, warns_if_unconverged
from mmlppl.inference.fit_summary import FitSummary
from mmlppl.inference.formula_update import is_formula, replace_formula, update_formula
from mmlppl.inference.group_scores import Groups, score_groups
from mmlppl.inference.habits import describe_missing_name, explains_keywords
from mmlppl.inference.intervals import DEFAULT_PROB
from mmlppl.inference.loo_pit import compute_loo_pit
from mmlppl.inference.methods_text import describe_methods
from mmlppl.inference.posterior import Posterior, SampledPosterior, build_solved_posterior
from mmlppl.inference.pymc_posterior import PyMCPosterior
from mmlppl.inference.sample import SIMULATING
from mmlppl.inference.scores import Pointwise
from mmlppl.inference.survival import Survival
from mmlppl.progress import shows_progress
from mmlppl.tables.observed import Observed
from mmlppl.tables.reading import Data, coerce_table
from mmlppl.tables.stream import coerce_stream
from mmlppl.tables.table import Table

if TYPE_CHECKING:
    import pymc as pm
    import xarray as xr

type AnyModel = Model | pm.Model
"""An alias is evaluated lazily, so ``inspect.signature`` does not need PyMC."""

METHODS = ("auto", "exact", "mcmc")


@shows_progress("Fitting")
@explains_keywords
def fit(
    model: AnyModel,
    data: Data = None,
    method: str = "auto",
    *,
    draws: int | None = None,
    chains: int = 4,
    seed: int | None = 0,
    missing: str = "raise",
    potentials: Potentials = None,
) -> Fit:
    """Fit a model: exactly if possible, else by importance sampling if its diagnostics pass, else by NUTS.

    Parameters
    ----------
    model : Regression, Logistic, Proportion, Mixture, PPCA or pm.Model
    data : table, dict of arrays, path or stream
        A PyMC model holds its own data. For one, pass nothing, or the ``DataTree`` of its draws.
    method : "auto", "exact" or "mcmc"
    draws : int, optional
        Draws per chain. The default is 1,000, extended if the chains have not converged.
    chains : int
        The number of chains, or of independent sets of draws.
    seed : int or None
        The same seed gives the same result.
    missing : "raise" or "drop"
        How to handle rows with a missing value in a column that the model uses.
    potentials : str or dict
        For a PyMC model, as for ``evidence``.

    Returns
    -------
    Fit

    Examples
    --------
    >>> import mmlppl as mp
    >>> mp.fit(mp.Regression("y ~ x"), {"x": [1, 2, 3, 4, 5], "y": [2, 4, 5, 8, 11]}).method
    'exact'
    """
    require_choice("method", method, METHODS)
    settings = Settings(draws, chains, seed)
    if is_pymc_model(model):
        return _fit_pymc_model(model, data, method, settings, potentials)
    require_model(model)
    if data is None:
        raise DataError(f"data is needed to fit {model.title}. Pass a DataFrame, a dict of arrays or a file's path.")
    if potentials is not None:
        raise ModelError("potentials applies only to a PyMC model. Omit it.")
    source = coerce_stream(data) or coerce_table(data)
    result = fit_problem(model.create_problem(source, missing), method, settings, declared=model)
    result.source = source if isinstance(source, Table) else None
    result.warn_if_unconverged()
    return result


def _fit_pymc_model(model: pm.Model, idata: Any, method: str, settings: Settings, potentials: Potentials) -> Fit:
    from mmlppl.inference.pymc_result import PyMCResult  # it subclasses Fit

    if method == "exact":
        raise ModelError('A PyMC model has no exact posterior. Use method="auto" or "mcmc".')
    if idata is not None and type(idata).__name__ != "DataTree":
        raise ModelError("A PyMC model holds its own data, as observed=. Omit data, or pass the draws from pm.sample.")
    posterior = PyMCPosterior(model, idata, settings, potentials)
    result = PyMCResult(posterior, posterior.problem.model)
    result.warn_if_unconverged()
    return result


def fit_problem(
    problem: Problem, method: str, settings: Settings, declared: Model | None = None, node_seed: int | None = None
) -> Fit:
    """Fit ``problem``. With a common ``node_seed``, compared models have the evidence of their separate fits."""
    settings.require_memory_limit(sum(prod(variable.shape) for variable in problem.variables))
    draw_count = (settings.draws or DEFAULT_DRAWS) * settings.chains
    request = Request(method, settings.seed if node_seed is None else node_seed, draw_count)
    exact = None if method == "mcmc" else problem.find_solution(request)
    if exact is None and method == "exact":
        raise ModelError(f'{problem.model!r} has no exact posterior here. Use method="auto" or "mcmc".')
    posterior = (
        SampledPosterior(problem, settings) if exact is None else build_solved_posterior(problem, exact, settings)
    )
    return Fit(posterior, declared or problem.model)


class Fit(PosteriorQueries, Reportable):
    """The posterior that ``fit`` and ``load`` return. Derived results are computed lazily.

    Examples
    --------
    >>> rows = {"dose": [1, 2, 3, 4, 5, 6], "growth": [2.1, 3.9, 6.2, 7.8, 10.1, 11.9]}
    >>> result = mp.fit(mp.Regression("growth ~ dose"), rows)
    >>> result.method, result.n_rows
    ('exact', 6)
    """

    def __init__(self, posterior: Posterior, declared: Model) -> None:
        self.posterior, self.problem, self.declared = posterior, posterior.problem, declared
        self._evidences: dict[float, Evidence] = {}
        self.source: Table | None = None
        """The input table. Its unused columns may hold groups that the model ignores."""

    if not TYPE_CHECKING:  # a type checker would take every name to exist

        def __getattr__(self, name: str) -> Any:
            if hasattr(type(self), name):  # a property raised AttributeError, so raise it again
                return object.__getattribute__(self, name)
            raise AttributeError(describe_missing_name("Fit", name, dir(Fit)))

    @property
    def model(self) -> Model:
        """The model with every default resolved. Fitting it to the same rows reproduces this fit."""
        return self.problem.model

    @property
    def method(self) -> str:
        """``"exact"``, ``"importance"`` or ``"mcmc"``."""
        return self.posterior.method

    @property
    def observed(self) -> Observed:
        return self.problem.observed

    @property
    def n_rows(self) -> int:
        return self.observed.row_count

    @property
    def n_dropped(self) -> int:
        return self.problem.table.dropped

    @property
    def tuned(self) -> dict[str, float]:
        """The scales that were set by maximising the evidence."""
        return dict(self.problem.tuned)

    @property
    def effective_parameters(self) -> float:
        """PRML's γ for a Gaussian regression, averaged over any learnt scales. Otherwise LOO's estimate."""
        exact = getattr(self.posterior, "exact", None) or self.problem.find_solution(Request())
        parameter_count = getattr(exact, "effective_parameters", None)
        if parameter_count is None:
            return self.loo().p if self.observed.omitted.row_count else self.pointwise.p_loo
        return parameter_count

    @property
    def pointwise(self) -> Pointwise:
        return self.posterior.pointwise

    @cached_property
    @shows_progress("Gathering the draws")
    def idata(self) -> xr.DataTree:
        """ArviZ's ``DataTree``. It holds the log likelihood too, up to ten million values."""
        import xarray as xr

        self.warn_if_unconverged()
        return xr.DataTree.from_dict(build_datasets(self.posterior, log_likelihood=True))

    @shows_progress("Summarising")
    @warns_if_unconverged
    def summary(self, prob: float = DEFAULT_PROB) -> pd.DataFrame:
        """Means, sds and equal-tailed intervals: exact for an exact fit, and with diagnostics for MCMC.

        A regression's last column, ``p_positive``, is the probability that each is above zero.

        Parameters
        ----------
        prob : float
            The intervals' probability.

        Returns
        -------
        DataFrame
            A row for each parameter.

        Examples
        --------
        >>> mp.fit(mp.Proportion("hit"), {"hit": [1, 1, 0]}).summary()["mean"].round(2).to_dict()
        {'p': 0.6}
        """
        variables = [variable for variable in self.problem.variables if variable.summarised]
        return self.posterior.summary(variables, require_probability("prob", prob))

    def describe_methods(self) -> str:
        """A paragraph for a paper that states the model, the priors and the computation.

        Returns
        -------
        str

        Examples
        --------
        >>> "a beta(1, 1) prior" in mp.fit(mp.Proportion("hit"), {"hit": [1, 1, 0]}).describe_methods()
        True
        """
        return describe_methods(self.posterior, self.declared)

    @shows_progress("Criticising")
    @warns_if_unconverged
    def critique(self) -> Critique:
        """Test the model's fit to the data with each row's leave-one-out residual.

        Returns
        -------
        Critique
            ``verdict`` is ``"pass"``, ``"fail"`` or ``"inconclusive"``, ``table`` has a row for each check, and each
            of ``findings`` is a sentence that ends with the model to try next.

        Examples
        --------
        >>> rows = {"x": range(40), "y": [(x - 20) ** 2 + 30 * (x * x % 7) - 200 for x in range(40)]}
        >>> mp.fit(mp.Regression("y ~ x"), rows).critique().verdict
        'fail'
        """
        return self._critique

    @cached_property
    def _critique(self) -> Critique:
        return critique(self.posterior, self.source)

    @shows_progress("Predicting")
    @warns_if_unconverged
    def predict(self, new: Data = None) -> Prediction:
        """The posterior predictive distribution for each row.

        Parameters
        ----------
        new : table, optional
            The predictors. By default, the training rows.

        Returns
        -------
        Prediction

        Examples
        --------
        >>> rows = {"dose": [1, 2, 3, 4, 5, 6], "growth": [2.1, 3.9, 6.2, 7.8, 10.1, 11.9]}
        >>> result = mp.fit(mp.Regression("growth ~ dose"), rows)
        >>> result.predict({"dose": [7]}).mean.round().tolist()
        [14.0]
        """
        return self.posterior.predict(self.problem.rows if new is None else coerce_table(new))

    @shows_progress("Predicting")
    @warns_if_unconverged
    def predict_survival(self, table: Data = None, times: Any = None, *, prob: float = DEFAULT_PROB) -> Survival:
        """The probability that the event has not happened by each time.

        Parameters
        ----------
        table : table, optional
            A row for each curve. Predictors that it lacks are averaged over the training rows.
        times : numbers, optional
            By default four, up to the longest observed time. The last is the restricted mean's horizon.
        prob : float
            The intervals' probability.

        Returns
        -------
        Survival
            With ``.table``, ``.median``, ``.restricted_mean`` and ``.plot()``.

        Examples
        --------
        >>> rows = {"days": [2, 5, 6, 9, 12, 15, 20, 20], "died": [1, 1, 1, 0, 1, 1, 0, 0]}
        >>> result = mp.fit(mp.Regression("days ~ 1", family="weibull", event="died"), rows)
        >>> result.predict_survival(times=[10]).table["mean"].round(1).tolist()
        [0.6]
        """
        return Survival(self.posterior, table, times, prob)

    @shows_progress("Simulating")
    @warns_if_unconverged
    def simulate(self, *, seed: int | None = 0) -> pd.DataFrame:
        """A replica of the training table, with the observed columns drawn from the posterior predictive.

        Parameters
        ----------
        seed : int or None
            The same seed gives the same result.

        Returns
        -------
        DataFrame

        Examples
        --------
        >>> mp.fit(mp.Proportion("hit"), {"hit": [1, 1, 0]}).simulate().shape
        (3, 1)
        """
        return self.problem.rows.assign(self.simulate_columns(seed)).frame

    def simulate_columns(self, seed: int | None) -> dict[str, Array]:
        rng, draws = Settings(seed=seed).create_rng(SIMULATING), self.posterior.draws
        return self.problem.simulate(select_draw(draws, int(rng.integers(len(next(iter(draws.values())))))), rng)

    @shows_progress("Fitting")
    @explains_keywords
    def update(self, more: Data, *, missing: str = "raise") -> Fit:
        """A new fit, with more rows or with a changed formula.

        Parameters
        ----------
        more : table or formula
            New rows join the old ones, and the bases and default priors stay as they were first resolved.
            A formula such as ``". ~ . - x"`` is fitted to the same rows with the same options, and its defaults are
            resolved again. A dot stands for the same side of the old formula.
        missing : "raise" or "drop"
            How to handle rows with a missing value in a column that the model uses.

        Returns
        -------
        Fit

        Examples
        --------
        >>> mp.fit(mp.Proportion("hit"), {"hit": [1, 1, 0]}).update({"hit": [1, 0]}).n_rows
        5
        """
        method = "mcmc" if self.method == "mcmc" else "auto"
        if is_formula(more):
            return self._refit_formula(str(more), method, missing)
        table = coerce_table(more)
        problem = self.model.extend_problem(
            self.problem, table.select_complete(self.model.list_required_columns(table), missing)
        )
        updated = fit_problem(problem, method, self.posterior.settings, problem.model)
        updated.warn_if_unconverged()
        return updated

    def _refit_formula(self, change: str, method: str, missing: str) -> Fit:
        resolved, settings = self.model, self.posterior.settings
        if not (isinstance(resolved, Regression) and isinstance(self.declared, Regression)):
            raise ModelError(f"{type(resolved).__name__} has no formula to update. Pass a table of new rows.")
        model = replace_formula(
            self.declared, update_formula(resolved.design.formula, change, resolved.functions or {})
        )
        rows = self.problem.rows
        if self.source is not None:  # it has the columns that the old formula did not read
            rows = self.source.take_matching(rows)
            rows.dropped = self.n_dropped
        return fit(
            model, rows, method, draws=settings.draws, chains=settings.chains, seed=settings.seed, missing=missing
        )

    @shows_progress("Leave-one-out")
    @warns_if_unconverged
    def loo(self, groups: str | None = None) -> Any:
        """Leave-one-out: exact, or by reweighting the draws with the influential rows refitted.

        Parameters
        ----------
        groups : str, optional
            A column. The rows of each of its levels are left out together, which scores predictions for a new level.

        Returns
        -------
        ELPDData
            ArviZ's result, with ``elpd``, ``se`` and ``p``. ``mcse`` is the Monte Carlo error of ``elpd``.

        Examples
        --------
        >>> round(float(mp.fit(mp.Proportion("hit"), {"hit": [1, 1, 0]}).loo().elpd), 2)
        -2.77
        """
        scores, reason = self.compute_scores(None if groups is None else self.find_groups(groups))
        if reason:
            raise ModelError(f"LOO is withheld: {reason}.")
        return scores.to_loo()

    def find_groups(self, name: str) -> Groups:
        return Groups.from_table(name, self.problem.rows, self.source)

    def compute_scores(self, groups: Groups | None) -> tuple[Pointwise, str | None]:
        """Return the scores of the rows or of ``groups``, and the reason that any is withheld."""
        if groups is None:
            return self.pointwise, self.pointwise.describe_withheld_loo(self.describe_rows)
        scores = score_groups(self.posterior, groups)
        return scores, scores.describe_withheld_loo(partial(groups.describe, self.problem.table))

    @shows_progress("WAIC")
    @warns_if_unconverged
    def waic(self) -> Any:
        """WAIC on the scale of LOO, where larger is better.

        Returns
        -------
        ELPDData
            ArviZ's result, with ``elpd``, ``se`` and ``p``.

        Examples
        --------
        >>> round(float(mp.fit(mp.Proportion("hit"), {"hit": [1, 1, 0]}).waic().elpd), 2)
        -2.71
        """
        return self.pointwise.to_waic()

    @shows_progress("Evidence")
    @warns_if_unconverged
    def evidence(self, method: str = "auto", *, target_se: float = TARGET_SE) -> Evidence:
        """The log evidence, with its standard error.

        Parameters
        ----------
        method : "auto", "bridge" or "laplace"
            ``"auto"`` uses the fit's integration method, or bridge sampling after NUTS.
        target_se : float
            The standard error at which bridge sampling stops.

        Returns
        -------
        Evidence

        Examples
        --------
        >>> mp.fit(mp.Proportion("hit"), {"hit": [1, 1, 0]}).evidence()
        log evidence -2.4849 (closed form)
        """
        require_choice("method", method, ("auto", "bridge", "laplace"))
        if self.problem.improper:
            raise ModelError(
                "An improper prior (Flat or Jeffreys) has no evidence. Use proper priors, or compare by LOO."
            )
        if method == "auto":
            if target_se not in self._evidences:
                self._evidences[target_se] = self.posterior.evidence(target_se)
            evidence = self._evidences[target_se]
        else:
            sampled = self.posterior
            if not isinstance(sampled, SampledPosterior):
                sampled = SampledPosterior(self.problem, sampled.settings)
            evidence = sampled.evidence(target_se) if method == "bridge" else sampled.sample.approximate_evidence()
        if not self.tuned:
            return evidence.mark_unreliable(self.problem.unbounded)
        reason = f"it is maximised over {' and '.join(self.tuned)}, which flatters the model"
        return Evidence(evidence.log, evidence.se, f"maximised, {evidence.method}", reason)

    def maximize_likelihood(self) -> PointEstimate:
        return self.problem.maximize_likelihood().require_bounded()

    def describe_rows(self, rows: Any) -> str:
        return self.problem.table.describe_rows(rows)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the values that the model was fitted to."""
        return self.problem.fingerprint

    @shows_progress("Leave-one-out")
    @warns_if_unconverged
    def loo_pit(self, most: int = 1000) -> pd.Series:
        """The probability integral transform of each observation under its leave-one-out predictive.

        For a well-calibrated model these are uniform. They are estimated by PSIS.

        Parameters
        ----------
        most : int
            The number of rows to examine, evenly spaced.

        Returns
        -------
        Series
            A probability for each of those rows.

        Examples
        --------
        >>> rows = {"dose": [1, 2, 3, 4, 5, 6], "growth": [2.1, 3.9, 6.2, 7.8, 10.1, 11.9]}
        >>> result = mp.fit(mp.Regression("growth ~ dose"), rows)
        >>> bool(result.loo_pit().between(0, 1).all())
        True
        """
        return compute_loo_pit(self.posterior, require_count("most", most))

    @shows_progress("Saving")
    @warns_if_unconverged
    def save(self, path: PathLike, include_data: bool = False) -> None:
        """Write one netCDF file, which ``load`` and ArviZ both open. By default it holds no rows.

        Parameters
        ----------
        path : path
            A new file, or a saved fit to replace.
        include_data : bool
            Whether to store the columns that the model reads, and each row's scores, so that the loaded fit
            supports every method.

        Examples
        --------
        >>> mp.fit(mp.Proportion("hit"), {"hit": [1, 1, 0]}).save("coin.nc")
        """
        from mmlppl.inference.persistence.saving import save

        save(self, path, include_data)

    @property
    def notes(self) -> list[str]:
        return FitSummary(self).notes

    def build_display(self) -> DisplayContent:
        return FitSummary(self).build_display()

    def list_critique_notes(self) -> list[str]:
        if not self.is_critique_cheap:
            return ["The residuals of so large a fit take a while to test. To do so, call .critique()."]
        return [line for text, code in self.split_critique_findings() for line in (text, VERBATIM_PREFIX + code)]

    @property
    def is_critique_cheap(self) -> bool:
        return is_quick(self.problem)

    def split_critique_findings(self) -> list[tuple[str, str]]:
        """Return each critique finding as a pair of its sentence and its suggested code."""
        pairs = zip(self.critique().findings, self.critique().next_models, strict=True)
        return [(finding.removesuffix(code).rstrip(), code) for finding, code in pairs]
