"""The fraction of a response's variance that a regression explains (Gelman, Goodrich, Gabry and Vehtari, 2019)."""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from mmlppl.arrays import Array, Draws, get_draw_weights, iter_row_blocks
from mmlppl.core.left_out import MIN_ESS_FRACTION
from mmlppl.core.weighted import WeightedSolution
from mmlppl.display import Displayable, DisplayContent
from mmlppl.errors import DataError, ModelError
from mmlppl.formulas.expression import format_node
from mmlppl.inference.effects.submodels import Submodel, build_submodels
from mmlppl.inference.posterior import Posterior
from mmlppl.integrators.quadrature import Rule
from mmlppl.integrators.sobol import thin_draws
from mmlppl.latent.gaussian_posterior import MIN_FREEDOM
from mmlppl.latent.inputs import Inputs, get_row_weights
from mmlppl.latent.problem import RegressionProblem
from mmlppl.latent.specification import Specification
from mmlppl.likelihoods.reparameterised import Reparameterised
from mmlppl.solvers.mixtures import Residuals

_ELEMENT_BUDGET = 20_000_000
"""The budget of rows times draws. With many rows R² has little variance, so few draws suffice."""
_MIN_DRAW_COUNT = 500
_MAX_REFIT_COUNT, _REFIT_ESS_FRACTION = 20, 0.4
_MIN_EFFECTIVE_SIZE = 10
"""The minimum effective sample size for a reliable leave-one-out prediction."""


@dataclass(frozen=True, repr=False)
class R2(Displayable):
    """Bayesian R².

    Attributes
    ----------
    mean, sd : float
        Of var(fitted) / (var(fitted) + var(residual)), over the posterior.
    loo : float
        1 - var(left-out residual) / var(response), which overfitting cannot raise. NaN if it cannot be trusted.
    """

    mean: float
    sd: float
    loo: float
    response: str
    has_offset: bool = False

    def build_display(self) -> DisplayContent:
        notes = ["mean and sd describe the training rows. loo is for rows that the model has not seen."]
        notes += ["loo is withheld: some rows are too influential to predict without them."] * bool(np.isnan(self.loo))
        notes += ["What the offset explains counts too."] * self.has_offset
        table = pd.DataFrame({"mean": self.mean, "sd": self.sd, "loo": self.loo}, ["R²"])
        return DisplayContent(f"The share of the variance of {self.response} that is explained", table, notes)


def has_r2(model: Specification) -> bool:
    lacks_numbers = isinstance(model.likelihood, Reparameterised) or model.is_censored
    return not (model.outputs or lacks_numbers or (model.hurdle and model.likelihood.has_noise))


def compute_r2(posterior: Posterior) -> R2:
    submodel, *others = build_submodels(posterior)
    if others:
        raise ModelError("R² needs a regression with one response. Fit each response on its own.")
    if not has_r2(submodel.model):
        raise ModelError("R² needs a number for each row, which categories, censored rows and log(0) lack. Use loo().")
    problem = posterior.problem
    row_count = len(problem.rows)
    assert isinstance(problem, RegressionProblem)
    response, name = _Response.build(problem), format_node(submodel.model.response.modelled).strip("`")
    if not np.ptp(response.values[response.weights > 0]) and not response.within_variance:
        raise ModelError(f"{name} is the same in every row, so it has no variance to explain.")
    draws = thin_draws(submodel.draws, max(_ELEMENT_BUDGET // row_count, _MIN_DRAW_COUNT))
    values, shares = _compute_r2_draws(submodel, problem, response, draws), get_draw_weights(draws)
    mean = float(shares @ values)
    sd = float(np.sqrt(shares @ (values - mean) ** 2))
    loo_predictions = (
        _predict_loo_exactly(submodel, problem)
        if submodel.gaussian
        else _predict_loo_by_importance(submodel, problem, draws)
    )
    loo = 1 - response.compute_residual_variance(loo_predictions) / response.compute_residual_variance(0.0)
    return R2(mean, sd, float(loo), name, has_offset=bool(submodel.model.design.formula.offsets))


class _Response(NamedTuple):
    """Each row's mean observation. A binomial row is weighted by its trial count."""

    values: Array
    weights: Array
    """Row weights that sum to 1."""
    within_variance: float
    """The variance of single trials about their row's proportion."""

    @classmethod
    def build(cls, problem: RegressionProblem) -> _Response:
        values, counts = problem.modelled, get_row_weights(problem.model, problem.rows)
        counts = np.ones(len(values)) if counts is None else counts
        weights = counts / (counts.sum() or 1)
        if problem.model.trials is None:
            return cls(values, weights, 0.0)
        proportions = values / np.maximum(counts, 1)
        return cls(proportions, weights, float(weights @ (proportions * (1 - proportions))))

    def compute_residual_variance(self, predicted: Array | float) -> float:
        residuals = self.values - predicted
        return float(self.weights @ (residuals - self.weights @ residuals) ** 2) + self.within_variance


def _compute_r2_draws(submodel: Submodel, problem: RegressionProblem, response: _Response, draws: Draws) -> Array:
    draw_count, centre = len(draws["coef"]), response.weights @ response.values
    means, squares = np.zeros((2, 2, draw_count))
    for rows in iter_row_blocks(len(response.values), draw_count):
        fitted = _compute_fitted(submodel, problem.get_inputs(rows), draws)
        fitted_and_residuals = np.array([fitted - centre, response.values[rows, None] - fitted])
        means += response.weights[rows] @ fitted_and_residuals
        squares += response.weights[rows] @ fitted_and_residuals**2
    explained, unexplained = np.maximum(squares - means**2, 0)
    return explained / (explained + unexplained + response.within_variance)


def _compute_fitted(submodel: Submodel, inputs: Inputs, draws: Draws) -> Array:
    """Return fitted values on the modelled scale, per trial."""
    pairs = zip(submodel.predictors, (inputs, *inputs.auxiliary), strict=False)
    linears = [values.compute_linear(draws, predictor.prefix) for predictor, values in pairs]
    return linears[0] if submodel.model.response.steps else submodel.compute_expected(linears, draws)


def _predict_loo_by_importance(submodel: Submodel, problem: RegressionProblem, draws: Draws) -> Array:
    """Predict each left-out row by truncated importance sampling (Ionides, 2008). Refit the most influential."""
    shares, (predictions, effective_sizes) = get_draw_weights(draws), np.empty((2, len(problem.modelled)))
    for rows in iter_row_blocks(len(predictions), len(shares)):
        log_likelihood = problem.compute_log_likelihood(draws, rows)
        ratios = np.exp(log_likelihood.min(axis=1, keepdims=True) - log_likelihood)
        weights = np.minimum(ratios, (ratios @ shares)[:, None] * np.sqrt(len(shares))) * shares
        weights /= weights.sum(axis=1, keepdims=True)
        predictions[rows] = (weights * _compute_fitted(submodel, problem.get_inputs(rows), draws)).sum(axis=1)
        effective_sizes[rows] = 1 / (weights**2).sum(axis=1)
    predictions[effective_sizes < _MIN_EFFECTIVE_SIZE] = np.nan
    if isinstance(submodel.exact, WeightedSolution):
        min_fraction = MIN_ESS_FRACTION if problem.model.groupings else _REFIT_ESS_FRACTION  # their refits are costly
        influential_rows = np.argsort(effective_sizes)[:_MAX_REFIT_COUNT]
        for row in influential_rows[effective_sizes[influential_rows] < min_fraction / (shares @ shares)]:
            with suppress(DataError, ModelError):
                refit = problem.drop_rows(np.array([row])).find_solution(submodel.exact.request)
                if isinstance(refit, WeightedSolution):
                    predictions[row] = (
                        _compute_fitted(submodel, problem.get_inputs(np.array([row])), refit.nodes)[0] @ refit.shares
                    )
    return predictions


def _predict_loo_exactly(submodel: Submodel, problem: RegressionProblem) -> Array:
    assert submodel.gaussian is not None
    predictions = problem.modelled.copy()
    for rows in iter_row_blocks(len(predictions), submodel.model.design.width, least=1000):
        inputs = problem.get_inputs(rows)
        roots = np.ones(len(inputs.offset)) if inputs.weights is None else np.sqrt(inputs.weights)
        loadings, targets = inputs.loadings.scale_rows(roots), (predictions[rows] - inputs.offset) * roots
        predictions[rows] -= (
            submodel.gaussian.posterior.map_residuals(_average_loo_residuals, loadings, targets)[:, 0] / roots
        )
    return predictions


def _average_loo_residuals(rule: Rule, residuals: Residuals) -> Array:
    """Conditional on the scales, a leave-one-out residual is residual / (1 - leverage). The nodes are reweighted."""
    with np.errstate(all="ignore"):
        log_weights = rule.log_weights - residuals.compute_left_out_log_densities()
        weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
        mean = (weights * residuals.values / np.maximum(residuals.freedom, 1e-12)).sum(axis=1) / weights.sum(axis=1)
    return np.where(residuals.freedom.max(axis=1) > MIN_FREEDOM, mean, np.nan)[:, None]
