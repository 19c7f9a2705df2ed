"""Each grouping's share of the variance (Nakagawa, Johnson and Schielzeth, 2017), or I² in a meta-analysis."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import polygamma

from mmlppl.arrays import Array, Draws, get_draw_weights, iter_row_blocks, select_spaced_indices
from mmlppl.display import Displayable, DisplayContent
from mmlppl.errors import ModelError, require_not_none
from mmlppl.formulas.groups import Grouping
from mmlppl.inference.effects.distributions import SampledDistributions
from mmlppl.inference.effects.submodels import Submodel, build_submodels
from mmlppl.inference.intervals import compute_tails, format_percent
from mmlppl.inference.posterior import Posterior
from mmlppl.latent.inputs import Inputs, build_parameters, read_row_column
from mmlppl.likelihoods import (
    Bernoulli,
    BetaProportion,
    Binomial,
    Cox,
    Gamma,
    NegativeBinomial,
    Normal,
    Ordinal,
    Poisson,
    StudentT,
    Weibull,
)
from mmlppl.terms.groups import compute_group_covariances

_LATENT_VARIANCES = {"logit": np.pi**2 / 3, "probit": 1.0, "cloglog": np.pi**2 / 6}
_MAX_ROW_COUNT = 2000
"""The rows over which a residual variance that has a formula is averaged."""


@dataclass(frozen=True, repr=False, eq=False)
class ICC(Displayable):
    """The result of ``compute_icc``.

    Attributes
    ----------
    table : DataFrame
        The ``mean``, ``median``, ``sd``, ``lower`` and ``upper`` of each grouping's share. Several groupings
        are followed by their sum, ``all groupings``.
    """

    table: pd.DataFrame
    title: str
    notes: list[str]

    def build_display(self) -> DisplayContent:
        return DisplayContent(self.title, self.table, self.notes)


def compute_icc(posterior: Posterior, prob: float) -> ICC:
    tails, submodel = compute_tails(prob), build_submodels(posterior, "link")[0]
    model = submodel.model
    if model.output is not None or not model.groupings:
        raise ModelError(f"compute_icc needs one response with group effects, such as (1 | g), not {model.title}.")
    if model.hurdle or model.zero_inflation:
        raise ModelError("The ICC is not defined under hurdle= or zero_inflation=. Read each group_sd in summary().")
    draws = submodel.draws
    residual_variance, description = _compute_residual_variance(submodel, draws)
    pairs = zip(model.groupings, compute_group_covariances(model.linear_predictors[0], draws), strict=True)
    variances = {
        grouping.name: np.einsum("ij,dij->d", _compute_second_moments(submodel, grouping), covariances)
        for grouping, covariances in pairs
    }
    total = sum(variances.values())
    variances |= {"all groupings": total} if len(variances) > 1 else {}
    shares = np.array(list(variances.values())) / (total + residual_variance)
    columns = SampledDistributions(shares, get_draw_weights(draws), np.inf, unbounded=False).summarise(tails)
    notes = [f"The residual variance is {description}. What the population-level terms explain is left out."]
    if any(grouping.columns != ["Intercept"] for grouping in model.groupings):
        notes.append("A grouping with slopes counts by its mean variance over the rows.")
    notes.append(f"lower and upper bound the central {format_percent(prob)}.")
    quantity = "the " * (model.likelihood.link != "identity") + submodel.quantity
    title = f"{'I²' if model.se else 'ICC'}: each grouping's share of the variance of {quantity}"
    return ICC(pd.DataFrame(columns, pd.Index(list(variances), name="grouping")), title, notes)


def _compute_second_moments(submodel: Submodel, grouping: Grouping) -> Array:
    """Return the mean of zzᵀ over the rows, so that its product with Σ has the mean variance as its trace."""
    if not grouping.pairs and not (submodel.model.trials and grouping.columns != ["Intercept"]):
        return np.diag(grouping.learnt.mean_squares)
    rows = submodel.posterior.problem.rows
    columns, trials = grouping.build_matrix(rows), read_row_column(submodel.model, rows, "trials")
    weights = np.ones(len(rows)) if trials is None else trials
    return columns.T * (weights / weights.sum()) @ columns


def _compute_residual_variance(submodel: Submodel, draws: Draws) -> tuple[Array | float, str]:
    """Return the variance on the scale of the linear predictor, at each draw, and its description."""
    model = submodel.model
    if model.se:
        return _compute_typical_variance(submodel), "a typical study's sampling variance (Higgins and Thompson)"
    if not model.auxiliary_formulas:
        return _compute_family_variance(submodel, build_parameters(model, draws, []))
    rows = submodel.posterior.problem.rows
    indices = select_spaced_indices(len(rows), _MAX_ROW_COUNT)
    inputs, total = Inputs.from_table(model, rows, indices)._replace(weights=None), 0.0
    for block in iter_row_blocks(len(indices), len(draws["coef"])):
        variance, description = _compute_family_variance(submodel, inputs.take(block).compute_parameters(model, draws))
        total += np.sum(variance, axis=0)
    return total / len(indices), f"{description}, averaged over the rows"


def _compute_family_variance(submodel: Submodel, parameters: dict[str, Array]) -> tuple[Array | float, str]:
    model, link = submodel.model, submodel.model.likelihood.link
    match model.base_likelihood:
        case Normal() | StudentT():
            variance = parameters["noise_sd"] ** 2 / model.design.learnt.typical_weight
            if (df := parameters.get("df")) is not None:
                variance = np.where(df > 2, variance * df / np.where(df > 2, df - 2, 1), np.inf)
            return variance, "that of the noise" + " at the average weight" * bool(model.weights)
        case Bernoulli() | Binomial() | Ordinal():
            return _LATENT_VARIANCES[link], f"that of the {link} link's latent variable, {_LATENT_VARIANCES[link]:.3g}"
        case Poisson():
            return np.log1p(1 / _compute_mean_response(submodel)), "log(1 + 1 / mean count)"
        case NegativeBinomial():
            variance = np.log1p(1 / _compute_mean_response(submodel) + 1 / parameters["shape"])
            return variance, "log(1 + 1 / mean count + 1 / shape)"
        case Gamma():
            return np.log1p(1 / parameters["shape"]), "log(1 + 1 / shape)"
        case BetaProportion() if link == "logit":
            mean, precision = _compute_mean_response(submodel), parameters["precision"]
            variance = polygamma(1, mean * precision) + polygamma(1, (1 - mean) * precision)
            return variance, "that of the response's log odds, at its mean"
        case Weibull():
            return np.pi**2 / 6 / parameters["shape"] ** 2, "that of the log time, π² / (6 shape²)"
        case Cox():
            return np.pi**2 / 6, "that of the log cumulative hazard at the event, π² / 6"
    raise ModelError(f"{model.title} has no single residual variance, so no ICC. Read group_sd in summary().")


def _compute_mean_response(submodel: Submodel) -> float:
    problem = submodel.posterior.problem
    mean = float(problem.observed.values[: len(problem.rows)].mean())
    if not mean:
        raise ModelError(f"{problem.observed.name} is 0 in every row, so it has no variance to share.")
    return mean


def _compute_typical_variance(submodel: Submodel) -> float:
    """Return (k - p) / tr(P), where P projects the precisions away from the moderators."""
    inputs = Inputs.from_table(submodel.model, submodel.posterior.problem.rows)
    precisions = require_not_none(inputs.weights)
    columns = inputs.loadings.scale_rows(np.sqrt(precisions)).dense
    leverages = np.einsum("ij,ji->i", columns, np.linalg.pinv(columns))
    if (freedom := (1 - leverages).sum()) < 0.5:
        raise ModelError("I² needs more studies than coefficients. Remove a moderator.")
    return float(freedom / (precisions @ (1 - leverages)))
