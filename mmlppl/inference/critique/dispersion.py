"""Checks of a family whose variance is fixed by its mean: over- and underdispersion, and excess zeros."""

import numpy as np
from scipy.special import betainc, chdtr, chdtrc, ndtr

from mmlppl.arrays import Array
from mmlppl.inference.critique.context import CheckContext
from mmlppl.inference.critique.diagnostic import DiagnosticResult
from mmlppl.inference.critique.next_model import NextModel, format_literal, make_unique_name
from mmlppl.inference.critique.residuals import Residuals
from mmlppl.likelihoods import Poisson
from mmlppl.likelihoods.reparameterised import Labelled
from mmlppl.likelihoods.zeros import ZeroModified
from mmlppl.tables.columns import quote_column_name

_MIN_VARIANCE_RATIO, _MIN_EXCESS_ZERO_FRACTION = 1.2, 0.01
_MIN_EXPECTED_ZEROS, _NULL_ROW_COUNT = 10, 3000


def _compute_variance_ratio(residuals: Residuals) -> float:
    """Return Pearson's statistic divided by its degrees of freedom."""
    if residuals.likelihood.has_noise:
        return residuals.variance
    mean, variance = residuals.likelihood.moments(residuals.fitted, **residuals.parameters)
    return float(np.sum((residuals.y - mean) ** 2 / np.maximum(variance, 1e-12)) / residuals.df)


def _has_plain_variance(context: CheckContext) -> bool:
    family = context.model.likelihood
    return not (
        family.binary or isinstance(family, Labelled) or family.statistic != "mean" or context.model.is_censored
    )


def check_dispersion(context: CheckContext) -> DiagnosticResult | None:
    """The p-value uses the normal scores, since Pearson's statistic is far from χ² for small counts."""
    residuals = context.residuals
    if residuals.estimates_noise or not _has_plain_variance(context):
        return None
    tails = chdtr(residuals.df, residuals.sum_of_squares), chdtrc(residuals.df, residuals.sum_of_squares)
    ratio, is_overdispersed = _compute_variance_ratio(residuals), residuals.variance > 1
    exceeds_threshold = ratio > _MIN_VARIANCE_RATIO if is_overdispersed else ratio < 1 / _MIN_VARIANCE_RATIO
    prefix = "over" if is_overdispersed else "under"
    message = f"{context.response_name} is {prefix}dispersed: its variance is {ratio:.2g} times what the model allows"
    next_model = _suggest_free_dispersion(context, is_overdispersed)
    return DiagnosticResult("", ratio, float(2 * min(tails)), exceeds_threshold, message, next_model)


def _suggest_free_dispersion(context: CheckContext, is_overdispersed: bool) -> NextModel:
    model, likelihood, response = context.next_model, context.model.likelihood, context.observed_expression
    if likelihood.has_noise:
        return model.replace_options(noise=None)
    if is_overdispersed and isinstance(context.model.base_likelihood, Poisson):
        return model.replace_family("negative_binomial")
    if is_overdispersed:
        name = make_unique_name("row", context.column_names)
        return context.suggest_new_column(name, "range(len(data))").add_term(f"(1 | {name})")
    if trials := context.model.trials:
        proportion = f"I({response} / {quote_column_name(trials)})"
        return model.replace_family("gaussian", proportion).replace_options(weights=format_literal(trials))
    if likelihood.discrete:
        return model.replace_family("gaussian", f"log1p({response})").replace_options(rounded="1")
    return model.replace_family("gaussian", f"log({response})" if likelihood.link == "log" else None)


def _test_zeros_given_parameters(residuals: Residuals, probabilities: Array) -> float:
    """A shape is fitted partly to the zeros, so remove from their count what the model's scores predict of it."""
    family, parameters, row_count = residuals.likelihood, residuals.parameters, len(residuals.y)

    def build_columns(y: Array) -> Array:
        scores = family.compute_derivatives(y, residuals.fitted, list(family.parameters), **parameters).scores
        return np.column_stack([(y == 0) - probabilities, *scores])

    rng = np.random.default_rng(0)  # for a null covariance: the same table must give the same p-value
    replicates = (family.sample(residuals.fitted, rng, **parameters) for _ in range(_NULL_ROW_COUNT // row_count + 1))
    null = np.vstack([build_columns(y.astype(float)) for y in replicates])
    weights = np.append(1, -np.linalg.lstsq(null[:, 1:], null[:, 0])[0])
    return float(ndtr(-(build_columns(residuals.y) @ weights).sum() / np.sqrt(row_count) / (null @ weights).std()))


def check_excess_zeros(context: CheckContext) -> DiagnosticResult | None:
    """Test for more zeros than the model predicts, even allowing for overdispersion."""
    residuals = context.residuals
    if not (residuals.likelihood.discrete and _has_plain_variance(context)) or isinstance(
        residuals.likelihood, ZeroModified
    ):
        return None
    probabilities, zero_count = ndtr(residuals.compute_scores(0.0)), int(np.count_nonzero(residuals.y == 0))
    # A Poisson's log probability of zero shrinks by this factor when gamma mixing multiplies its variance by ratio.
    ratio = max(1.0 if residuals.likelihood.parameters else _compute_variance_ratio(residuals), 1) + 1e-9
    overdispersed = probabilities ** (np.log(ratio) / (ratio - 1))
    # The binomial with this count's mean and variance. Estimating the model makes the test conservative.
    share = float(overdispersed @ overdispersed / max(overdispersed.sum(), 1e-300))
    trial_count = overdispersed.sum() / max(share, 1e-300)
    p_value = float(betainc(zero_count, max(trial_count - zero_count + 1, 1e-9), share)) if zero_count else 1.0
    if residuals.likelihood.parameters and not context.model.groupings and probabilities.sum() >= _MIN_EXPECTED_ZEROS:
        p_value = _test_zeros_given_parameters(residuals, probabilities)
    excess = zero_count / len(probabilities) - probabilities.mean()
    message = (
        f"{context.response_name} is zero in {zero_count:,} rows where the model expects {probabilities.sum():,.0f}, "
        "so the zeros need a model of their own"
    )
    next_model = context.next_model.replace_options(hurdle=context.zero_formula)
    return DiagnosticResult("", excess, p_value, excess > _MIN_EXCESS_ZERO_FRACTION, message, next_model)
