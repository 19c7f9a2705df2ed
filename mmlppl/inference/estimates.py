"""Point estimates: the maximum likelihood, and the maximum a posteriori."""

from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from mmlppl.arrays import Array
from mmlppl.backend.density import Density
from mmlppl.backend.sampling import Settings
from mmlppl.bridging.modes import find_distinct_modes
from mmlppl.core.base import Model, Problem, require_model
from mmlppl.core.prediction import Prediction
from mmlppl.core.solutions import PointEstimate, flatten_draws
from mmlppl.display import Displayable, DisplayContent
from mmlppl.errors import ModelError, require_not_none
from mmlppl.inference.sample import SAMPLING, sample_problem
from mmlppl.progress import shows_progress
from mmlppl.tables.reading import Data, coerce_table


class Estimate(Displayable):
    """``params`` holds the values by variable name. Predictions are plug-in, with no epistemic variance.

    For a regression, ``mle`` also gives ``fitted``, ``leverages`` and ``rank``, and ``map_estimate`` gives
    ``penalty``, the λ of the equivalent penalised least squares.
    """

    kind = "Maximum a posteriori"

    def __init__(self, problem: Problem, optimum: PointEstimate) -> None:
        self.problem, self.optimum, self.log_likelihood = problem, optimum, float(optimum.log_likelihood)
        self.variables = [variable for variable in problem.variables if variable.name in optimum.params]
        values = {variable.name: optimum.params[variable.name][0] for variable in self.variables}
        self.params: dict[str, Any] = {
            name: value.copy() if np.ndim(value) else float(value) for name, value in values.items()
        }

    def __getattr__(self, name: str) -> Any:
        if name != "optimum" and name in self.optimum.extras:
            return self.optimum.extras[name]()
        raise AttributeError(f"This estimate has no {name!r}.")

    @property
    def notes(self) -> list[str]:
        return [*self.optimum.notes, *self.problem.table.notes]

    def summary(self) -> pd.DataFrame:
        variables = [variable for variable in self.variables if not variable.name.endswith("gp_coef")]
        labels = [label for variable in variables for label in variable.labels]
        return pd.DataFrame({"estimate": flatten_draws(variables, self.optimum.params)[0]}, index=labels)

    def predict(self, new: Data = None) -> Prediction:
        return self.problem.predict(self.optimum.params, self.problem.rows if new is None else coerce_table(new))

    def build_display(self) -> DisplayContent:
        title = f"{self.kind} for {self.problem.model.title}\nlog likelihood {self.log_likelihood:.3f}"
        return DisplayContent(title, self.summary(), self.notes)


class MaximumLikelihood(Estimate):
    kind = "Maximum likelihood"

    def __init__(self, problem: Problem, optimum: PointEstimate) -> None:
        super().__init__(problem, optimum)
        self.aic, self.bic = optimum.compute_information_criteria(len(problem.observed.values))


@shows_progress("Estimating")
def mle(model: Model, data: Data, *, missing: str = "raise") -> MaximumLikelihood:
    """The maximum likelihood estimate. Priors are ignored, but a fixed noise sd stays fixed.

    Parameters
    ----------
    model : model
        Group effects and smooths are integrated out.
    data : table
        The rows to fit.
    missing : str
        ``"raise"``, or ``"drop"`` to drop the rows that have missing values.

    Returns
    -------
    MaximumLikelihood
        ``.params``, ``.log_likelihood``, ``.aic``, ``.bic``, ``.summary()`` and ``.predict(new)``.

    Examples
    --------
    >>> mp.mle(mp.Regression("y ~ x"), {"x": [0, 1, 2, 3], "y": [1, 3, 4, 8]}).params["coef"].round(2).tolist()
    [0.7, 2.2]
    """
    problem = require_model(model).drop_priors().create_problem(data, missing)
    return MaximumLikelihood(problem, problem.maximize_likelihood())


@shows_progress("Estimating")
def map_estimate(model: Model, data: Data, *, seed: int | None = 0, missing: str = "raise") -> Estimate:
    """The posterior's mode in the model's own parameters, with no Jacobian.

    With a learnt prior scale the joint density has no bound, so the scales are set at their marginal mode first.

    Parameters
    ----------
    model : model
        The declaration, with its priors.
    data : table
        The rows to fit.
    seed : int or None
        The same seed gives the same result.
    missing : str
        ``"raise"``, or ``"drop"`` to drop the rows that have missing values.

    Returns
    -------
    Estimate
        ``.params``, ``.log_likelihood``, ``.summary()`` and ``.predict(new)``.

    Examples
    --------
    >>> model = mp.Regression("y ~ 1", prior=mp.Gaussian(sd=1), noise=1)
    >>> mp.map_estimate(model, {"y": [1, 2, 3]}).params["coef"].round(2).tolist()
    [1.5]
    """
    problem, settings = require_model(model).create_problem(data, missing), Settings(seed=seed)
    optimum = problem.find_posterior_mode(cache(lambda: sample_problem(problem, settings).draws))
    return Estimate(problem, optimum or _find_mode_numerically(problem, settings.create_rng(SAMPLING)))


def _find_mode_numerically(problem: Problem, rng: np.random.Generator) -> PointEstimate:
    form = require_not_none(problem.build_fast_form())
    density = Density.from_form(form).drop_jacobian()
    point: Array = density.maximize_lbfgs(find_distinct_modes(density, form, rng)[0], 5000, 0.0)[0][None]
    log_density, gradient = density.evaluate_with_gradient(point)
    if not np.abs(gradient).max() < 1e-3 * (1 + abs(log_density[0])) ** 0.5 or np.abs(point).max() > 25:
        raise ModelError(
            "The posterior density grows without bound, as when a component collapses or empties, so it has no "
            "mode. Use InverseGamma priors on the scales and a concentration of at least 1."
        )
    params = form.draws(density.evaluate_values(form.labelling(point)(point) if form.labelling else point))
    return PointEstimate(params, float(problem.compute_log_likelihood(params, slice(None)).sum()))
