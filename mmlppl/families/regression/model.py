"""``Regression`` and ``Logistic``."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import pandas as pd

from mmlppl.arrays import Draws
from mmlppl.core.base import Model, Problem
from mmlppl.core.prediction import Prediction
from mmlppl.core.solutions import State
from mmlppl.errors import ModelError, format_list, warn_user
from mmlppl.families.regression.binding import bind_summary
from mmlppl.families.regression.design_learning import learn_design
from mmlppl.families.regression.process_learning import refine_processes
from mmlppl.families.regression.response_learning import resolve_levels
from mmlppl.families.regression.stream_binding import bind_stream
from mmlppl.families.regression.validation import validate_arguments
from mmlppl.families.regression.widening import widen_priors
from mmlppl.formulas.design import Design
from mmlppl.latent.correlated.forecast import predict_series
from mmlppl.latent.multi_output import MultiOutputPrediction, split_draws
from mmlppl.latent.prediction import predict_from_draws
from mmlppl.latent.problem import RegressionProblem
from mmlppl.latent.specification import Specification
from mmlppl.latent.summary import Summary, summarise_rows
from mmlppl.likelihoods import Likelihood
from mmlppl.priors import Gaussian, InverseGamma
from mmlppl.solvers.factor import Factor
from mmlppl.tables.observed import Observed
from mmlppl.tables.stream import Stream
from mmlppl.tables.table import Table

_MAX_PILOT_COUNT = 3


@dataclass(frozen=True, repr=False)
class Regression(Specification):
    """coef ~ prior;  linear = Φ coef + group effects + offset;  y ~ family(linear), by default N(linear, noise_sd²).

    Whatever is left out gets a proper default that follows the data's units; ``fit(model, data).model`` shows it.

    Parameters
    ----------
    formula : str
        Such as ``"y ~ x + s(z) + (1 | g)"``. Several outputs, ``y1 + y2 ~ x``, share the design and the declared
        priors, and each has its own scales.
    prior : a prior on the coefficients, or a dict, optional
        It covers the intercept too, unless it standardises terms or ``intercept`` is given. A dict such as
        ``{"x": Gaussian(sd=0.2)}`` is taken as ``term_priors``, and the other terms keep the default.
    intercept : Gaussian, AtMeans or Flat, optional
    noise : number, scale prior, "evidence" or formula, optional
        The noise sd, or a formula such as ``"~ x"`` for its logarithm.
    family : str or Likelihood
        A name in ``mp.likelihoods.FAMILIES``, such as ``"student_t"`` or ``"poisson"``, or a likelihood of your own.
    link : "logit", "probit" or "cloglog", optional
        For a binary, binomial, beta or ordinal response. The other families have one link each.
    zero_inflation, hurdle : formula, optional
        Such as ``"~ x"``, for the log odds of a structural zero, or of any zero.
    event, entry : str, optional
        Columns: 1 for an observed time and 0 for a right-censored one; the time of late entry.
    censor_at : (lower, upper), optional
        A response at a bound is censored there. Either may be ``None``.
    correlation : str, optional
        Of Gaussian noise: ``"ar1(time)"``, ``"ar1(time | g)"`` or ``"unstructured(visit | g)"``.
    noise_corr : number, optional
        A known AR(1) correlation.
    gp_sd : number or scale prior, optional
        The amplitude of each ``gp()``, on the scale of the linear predictor.
    se : str, optional
        A column of known standard errors, as in a meta-analysis.
    dispersion : formula, optional
        Such as ``"~ x"``, for the logarithm of the family's ``shape`` or ``precision``.
    trials : str, optional
        The column of trials, for the binomial family.
    weights : str, optional
        A column's name. A row's noise variance is divided by its weight.
    rounded : number, optional
        The step in which a continuous response was recorded. Each row then has the probability of its interval.
    term_priors : dict, optional
        A ``Gaussian`` or ``Laplace`` prior for each named term, on its columns as written.
    group_sd : number or scale prior, optional
        For every group effect, on the columns as written.
    smooth_sd, noise_prior, dispersion_prior : HeavyTailed, optional
        For the size of each smooth's curved part, and for the terms of a noise or dispersion formula.
    zero_prior : a prior on the coefficients, optional
        For the terms of ``zero_inflation`` or ``hurdle``.
    typical_noise : number or scale prior, optional
        With a noise formula: the noise sd at the means of its columns.
    functions : dict, optional
        Basis functions of your own, by the names that the formula uses.

    Examples
    --------
    >>> Regression("Reaction ~ Days + (Days | Subject)")
    Regression('Reaction ~ Days + (Days | Subject)')
    """

    def __post_init__(self) -> None:
        validate_arguments(self)

    def learn_plain_design(self, table: Table) -> Design:
        """For work that has no priors, and so takes ordinary terms alone."""
        formula = self.parse_formula(table)
        rows = table.select_complete(formula.predictors, can_drop=False)
        design = Design.from_table(self.formula, formula, self.functions or {}, rows)
        if formula.groups or formula.offsets or design.smooths:
            raise ModelError(
                f"{self.formula!r} has a group effect, a smooth or an offset, and this takes plain terms only."
            )
        return design

    def bind(self, table: Table) -> Problem:
        model = resolve_levels(self, table)
        design, is_final = learn_design(model, table), model.learnt is not None
        for _ in range(_MAX_PILOT_COUNT + 1):
            problem = bind_summary(model, design, table, summarise_rows(model, design, table))
            if is_final or not (isinstance(problem, RegressionProblem) and problem.latent.prior.layout.process_blocks):
                break
            states, mode, is_final = refine_processes(problem)
            design = learn_design(model, table, states)
            design = design.with_state(replace(design.learnt, pilot_mode=mode))
        return problem

    def bind_stream(self, models: Sequence[Model], source: Stream, missing: str) -> list[Problem] | None:
        regressions = [model for model in models if isinstance(model, Regression) and model.is_conjugate]
        if len(regressions) < len(models):
            return None
        if any((formula := model.parse_formula(source.head)).groups or formula.has_process for model in regressions):
            warn_user("Group effects and gp() cannot be streamed, so the rows are read into memory.")
            return None
        return bind_stream(regressions, source, missing)

    def restore_problem(self, observed: Observed, state: State) -> Problem | None:
        if not self.is_conjugate or not state:
            return None
        values = list(observed.values.reshape(len(observed.values), len(self.design.formula.responses)).T)
        factor, log_weight = Factor(state["triangle"], observed.row_count), state.get("log_weight", 0.0)
        log_jacobians = state["log_jacobians"] if observed.omitted.row_count else ()
        summary = Summary(values, factor, log_weight, observed.omitted, log_jacobians)
        return bind_summary(self, self.design, Table(pd.DataFrame()), summary)

    def extend_problem(self, problem: Problem, more: Table) -> Problem:
        """Where the old rows' factor is enough, it is merged with the new rows', and the old rows are not read."""
        learnt = self.design.learnt
        if any(predictor.design.processes for predictor in self.linear_predictors):  # the new rows need knots
            return Model.extend_problem(replace(self, learnt=None), problem, more)
        if learnt.uninformed:
            raise ModelError(
                f"The first rows were too few to set a default prior for {format_list(learnt.uninformed)}, or that "
                "term only repeats others. Start from more rows, leave the term out, "
                "or give explicit priors such as prior=Gaussian(sd=1)."
            )
        bounds = {name: sorted([*extent, *more.get_range(name)]) for name, extent in learnt.ranges.items()}
        design = self.design.with_state(
            replace(learnt, ranges={name: [ends[0], ends[-1]] for name, ends in bounds.items()})
        )
        if self.groupings or not problem.get_state():
            return Model.extend_problem(self.with_design(design), problem, more)
        before = (problem.parts[0] if problem.parts else problem).summary  # type: ignore[attr-defined]
        return bind_summary(
            self, design, problem.table.append_rows(more), before.merge(summarise_rows(self, design, more))
        )

    def widen_prior(self, factor: float, beyond: Model | None = None) -> Self:
        if self.outputs is None:
            return widen_priors(self, factor, beyond)
        return self.with_design(
            self.design, outputs=tuple(output.widen_prior(factor, beyond) for output in self.outputs)
        )

    def drop_priors(self) -> Self:
        noise = self.noise
        if self.likelihood.has_noise and not isinstance(noise, float) and not (self.noise_formula or self.se):
            noise = InverseGamma(1, 1) if self.is_conjugate else None
        model = replace(self, zero_prior=Gaussian(sd=1)) if self.hurdle or self.zero_inflation else self
        return replace(model, prior=Gaussian(sd=1), term_priors=None, intercept=None, noise=noise, outputs=None)

    def drop_row_sums(self) -> Self:
        if self.learnt is None:
            return self
        outputs = self.outputs and tuple(output.drop_row_sums() for output in self.outputs)
        return self.with_states(
            {name: {"information_root": None} for name in ("", *self.learnt.auxiliary)}, outputs=outputs
        )

    @property
    def is_binary(self) -> bool:
        return self.likelihood.binary

    def round_response(self, step: float) -> Self | None:
        if self.outputs or self.recorded.discrete or self.hurdle:
            return None
        return replace(self, rounded=step)

    def predict(self, draws: Draws, table: Table) -> Prediction:
        if self.correlation:
            return predict_series(self, draws, table)
        if not self.outputs:
            return predict_from_draws(self, draws, table)
        pairs = zip(self.outputs, split_draws(draws, len(self.outputs)), strict=True)
        predictions = [output.predict(output_draws, table) for output, output_draws in pairs]
        return MultiOutputPrediction([output.response.name for output in self.outputs], predictions)


@dataclass(frozen=True, repr=False)
class Logistic(Regression):
    """coef ~ prior;  y ~ Bernoulli(logistic(Φ coef)): a ``Regression`` with ``family="bernoulli"``.

    The response holds booleans, 0 and 1, or two labels, of which the later in sorted order is the success.

    Parameters
    ----------
    formula, prior, intercept, group_sd, smooth_sd, functions
        As for ``Regression``.

    Examples
    --------
    >>> Logistic("survived ~ age + (1 | ward)").title
    'survived ~ age + (1 | ward)'
    """

    family: str | Likelihood = field(default="bernoulli", kw_only=True)

    @property
    def outcomes(self) -> tuple[str, str] | None:
        """Failure and success, for a resolved model."""
        return self.design.learnt.outcomes
