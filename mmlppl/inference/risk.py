"""Empirical risk minimisation on a formula (MML 8.2, PRML 3.1.3 and 3.1.4)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from mmlppl.arrays import Array
from mmlppl.display import Displayable, DisplayContent
from mmlppl.errors import DataError, ModelError, require_choice, require_not_none
from mmlppl.families.regression.model import Regression
from mmlppl.formulas.design import Design
from mmlppl.formulas.expression import format_node
from mmlppl.formulas.response import Response
from mmlppl.inference import losses
from mmlppl.latent.summary import read_binary_response, read_responses, summarise_rows
from mmlppl.likelihoods import Bernoulli
from mmlppl.priors.coefficients import FLAT_SD
from mmlppl.solvers.factor import Projection
from mmlppl.solvers.loadings import EffectMap
from mmlppl.solvers.penalised import Penalty, minimize_penalised_deviance, minimize_penalised_squares
from mmlppl.tables.binary import decode_outcomes
from mmlppl.tables.observed import Observed
from mmlppl.tables.reading import Data, coerce_table
from mmlppl.tables.table import Table

_POWERS = {"l1": 1.0, "l2": 2.0}


@dataclass(frozen=True)
class Risk:
    """Minimise mean(loss) + strength · Σ|w|^q over the coefficients w. The intercept is not penalised.

    ``cross_validate`` and ``nested_cv`` accept a ``Risk`` as a model.

    Parameters
    ----------
    formula : str
        The response, and the terms that make the columns.
    loss : str
        ``"squared"``, ``"hinge"`` or ``"cross_entropy"``.
    penalty : str or float
        ``"l2"``, ``"l1"`` or a power q from 1 to 20.
    strength : float
        The penalty's weight relative to the mean loss.
    solver : str
        ``"batch"`` or ``"sgd"``.
    functions : mapping
        Custom functions that the formula calls.

    Examples
    --------
    >>> data = {"x": np.arange(12), "y": 0.5 * np.arange(12) + np.sin(np.arange(12))}
    >>> risks = {"light": mp.Risk("y ~ x", strength=0.01), "heavy": mp.Risk("y ~ x", strength=100)}
    >>> mp.cross_validate(risks, data, folds=4).best
    'light'
    """

    formula: str
    loss: str = "squared"
    penalty: str | float = "l2"
    strength: float = 0.0
    solver: str = "batch"
    functions: Mapping[str, Callable[..., Any]] | None = field(default=None, hash=False, repr=False)

    def __post_init__(self) -> None:
        require_choice("loss", self.loss, ("squared", "hinge", "cross_entropy"))
        require_choice("solver", self.solver, ("batch", "sgd"))
        if not (isinstance(self.penalty, str | Real) and 1 <= self.power <= 20):
            raise ModelError(f'penalty must be "l1", "l2" or a power from 1 to 20, not {self.penalty!r}.')
        if not (isinstance(self.strength, Real) and 0 <= float(self.strength) < np.inf):
            raise ModelError(f"strength must be a number of at least 0, not {self.strength!r}.")
        _ = self.terms  # validate the formula eagerly

    @property
    def power(self) -> float:
        return _POWERS.get(self.penalty.lower(), np.nan) if isinstance(self.penalty, str) else self.penalty

    @property
    def title(self) -> str:
        return f"{self.formula}, {self.loss}, {self.strength:g} Σ|w|^{self.power:g}"

    @property
    def is_binary(self) -> bool:
        return self.loss != "squared"

    @cached_property
    def terms(self) -> Regression:
        return Regression(self.formula, functions=self.functions)

    def list_required_columns(self, table: Table) -> list[str]:
        return self.terms.list_required_columns(table)

    def bind(self, table: Table) -> RiskProblem:
        return RiskProblem(self, self.terms.learn_plain_design(table), table)


class RiskProblem:
    def __init__(self, risk: Risk, design: Design, table: Table) -> None:
        self.risk, self.design, self.table = risk, design, table
        if len(design.formula.responses) > 1:
            raise ModelError("Risk minimisation takes one response.")
        if risk.loss == "squared":
            response = Response.from_expression(design.formula.responses[0], design.create_evaluator(table))
            self.observed = Observed(response.name, read_responses(risk.terms, design, table)[0])
            self.targets = response.to_model(self.observed.values)[0]
        else:
            name = format_node(design.formula.responses[0]).strip("`")
            self.observed = Observed(name, read_binary_response(design, table), discrete=True)
            self.targets = 2 * self.observed.values - 1

    def minimise(self, seed: int) -> RiskFit:
        risk, first_penalised = self.risk, int(self.design.has_intercept)
        if risk.is_binary and np.ptp(self.targets) == 0:
            raise DataError(f"{self.observed.name} has only one class in these rows.")
        effect_map = self._build_effect_map()
        if risk.solver == "batch" and risk.loss == "squared":
            if not risk.strength:
                return RiskFit(self, self._build_projection().least_squares)
            penalty = Penalty(FLAT_SD, risk.strength * len(self.targets), risk.power)
            point = minimize_penalised_squares(self._build_projection(), effect_map, penalty)
        elif risk.solver == "batch" and risk.loss == "cross_entropy" and not self._is_ridge:
            point = self._solve_reweighted_least_squares(effect_map)
        else:
            point = self._solve_on_centred_columns(effect_map.dense[:, 1:], seed % 2**31)
        zero_indices = first_penalised + np.flatnonzero(point[1:] == 0) if risk.strength else None
        return RiskFit(self, effect_map.dense @ point, zero_indices)

    @property
    def _is_ridge(self) -> bool:
        return self.risk.power == 2 and self.risk.strength > 0 and self.design.width > self.design.has_intercept

    def _build_effect_map(self) -> EffectMap:
        """Parameterise the weights as (a, b): an unpenalised intercept, and the other coefficients."""
        identity, first_penalised = np.eye(self.design.width), int(self.design.has_intercept)
        root = (self.design.to_weights(identity) if self.risk.strength else identity.copy())[:, first_penalised:]
        root[:first_penalised] = 0
        return EffectMap(np.zeros(len(identity)), np.column_stack([identity[0] * first_penalised, root]))

    def _build_projection(self) -> Projection:
        return Projection.from_factor(
            summarise_rows(self.risk.terms, self.design, self.table).factor, self.design.width
        )

    def _solve_reweighted_least_squares(self, effect_map: EffectMap) -> Array:
        matrix, total_penalty = self.design.build_matrix(self.table), 2 * self.risk.strength * len(self.targets)
        mode = minimize_penalised_deviance(
            matrix,
            lambda linear: Bernoulli().log_density(self.observed.values, linear).sum(),
            lambda linear: Bernoulli().slopes(self.observed.values, linear),
            effect_map,
            Penalty(FLAT_SD, total_penalty or 1e-13, self.risk.power if total_penalty else 2),
        )
        weights = effect_map.dense @ mode.point
        if not total_penalty and (not mode.converged or (self.targets * (matrix @ weights)).min() > 0):
            raise ModelError("The classes are separated, so the loss has no minimum. Use a strength above 0.")
        return mode.point

    def _solve_on_centred_columns(self, root: Array, seed: int) -> Array:
        risk, y, has_intercept = self.risk, self.targets, self.design.has_intercept
        matrix = self.design.build_matrix(self.table)
        is_identity = np.array_equal(root, np.eye(len(root))[:, has_intercept:])
        columns = matrix[:, has_intercept:] if is_identity else matrix @ root
        centre = columns.mean(axis=0) * has_intercept
        columns -= centre
        if risk.solver == "sgd" and columns.size:
            bias, slopes = losses.solve_sgd(columns, y, has_intercept, risk.strength, risk.power, risk.loss, seed)
        elif risk.loss == "cross_entropy" and self._is_ridge:
            bias, slopes = losses.solve_logistic(columns, y, has_intercept, risk.strength)
        elif risk.loss == "hinge" and self._is_ridge:
            bias, slopes = losses.solve_svm(columns, y, has_intercept, risk.strength, seed)
        elif risk.loss == "hinge":
            bias, slopes = losses.solve_smoothed_hinge(columns, y, has_intercept, risk.strength, risk.power)
        else:
            raise ModelError('solver="sgd" needs at least one term. Use solver="batch".')
        return np.append(bias - centre @ slopes, slopes)


class RiskFit(Displayable):
    """``coef`` minimises the risk ``declared``. ``path`` is the cross-validation, if it selected the strength."""

    def __init__(self, problem: RiskProblem, weights: Array, zero_indices: Array | None = None) -> None:
        self.problem, self.declared, self.design, self._weights = problem, problem.risk, problem.design, weights
        coef = self.design.to_coef(weights)
        if zero_indices is not None:
            coef[zero_indices] = 0.0  # remove the rounding error of the conversion
        self.coef = pd.Series(coef, self.design.labels, name="coef")
        self.path: Any = None

    def decision_function(self, new: Data = None) -> Array:
        """The linear output, on the model's scale."""
        table = self.problem.table if new is None else self.design.validate_table(coerce_table(new))
        return self.design.build_matrix(table) @ self._weights

    def predict(self, new: Data = None) -> Array:
        """A value on the observed scale, or a class."""
        outputs = self.decision_function(new)
        if self.problem.observed.discrete:
            return decode_outcomes(outputs > 0, require_not_none(self.design.learnt.outcomes))
        evaluator = self.design.create_evaluator(self.problem.table)
        return Response.from_expression(self.design.formula.responses[0], evaluator).to_observed(outputs)

    def risk(self, loss: str | None = None, data: Data = None) -> float:
        """The mean loss, without the penalty: by default the training loss on the training rows."""
        if loss is not None:
            require_choice("loss", loss if isinstance(loss, str) else type(loss).__name__, list(losses.LOSSES))
        problem = self._bind_data(data)
        return losses.empirical_risk(problem.targets, self.decision_function(problem.table), loss or self.declared.loss)

    def compute_losses(self, data: Data) -> dict[str, Array]:
        """Return each row's losses, keyed by the metric names of ``cross_validate``."""
        problem = self._bind_data(data)
        if problem.observed.discrete:
            outputs = self.decision_function(problem.table)
            return {name: losses.LOSSES[name](problem.targets, outputs) for name in (self.declared.loss, "zero_one")}
        errors = problem.observed.values - self.predict(problem.table)
        return {"squared_error": errors**2, "absolute_error": np.abs(errors)}

    def _bind_data(self, data: Data) -> RiskProblem:
        if data is None:
            return self.problem
        return RiskProblem(self.declared, self.design, coerce_table(data).select_complete(self.design.formula.columns))

    def build_display(self) -> DisplayContent:
        notes = [f"Empirical risk {self.risk():.6g}, without the penalty."]
        notes += ["SGD stops near the minimum, not at it."] * (self.declared.solver == "sgd")
        notes += ["The strength was chosen by cross-validation; see .path."] * (self.path is not None)
        return DisplayContent(f"Minimum risk for {self.declared.title}", self.coef.to_frame(), notes)
