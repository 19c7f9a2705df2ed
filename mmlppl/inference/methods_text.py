"""A paragraph for a paper's methods section: the model, the priors and the computation."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import fields
from importlib.metadata import version

from mmlppl import __version__
from mmlppl.bridging.bridge import TARGET_SE
from mmlppl.core.base import Model
from mmlppl.errors import format_count
from mmlppl.formulas.groups import LKJ_ETA
from mmlppl.inference.posterior import Posterior, WeightDiagnostics
from mmlppl.inference.pymc_posterior import PyMCModel
from mmlppl.latent.specification import Specification
from mmlppl.likelihoods import Cox, Ordinal
from mmlppl.priors.base import Prior, format_parameter

_PRIOR_TEMPLATES = {
    "AtMeans": "a normal prior (mean {mean}, SD {sd}) at the means of the predictors",
    "Beta": "a beta({a}, {b}) prior",
    "Flat": "an improper flat prior",
    "HalfNormal": "a half-normal prior (scale {scale})",
    "HalfStudentT": "a half-Student-t prior ({df} df, scale {scale})",
    "HeavyTailed": "Student-t priors ({df} df, scale {scale} in standardised units)",
    "Horseshoe": "a horseshoe prior on standardised terms (global scale {scale})",
    "InverseGamma": "an inverse-gamma prior (shape {shape}, scale {scale}) on the squared value",
    "JZS": "Jeffreys-Zellner-Siow priors (scale {scale})",
    "Jeffreys": "the improper Jeffreys prior",
    "Shrinkage": "a global-local prior between ridge and horseshoe on standardised terms (global scale {scale})",
    "UnitInformation": (
        "a zero-mean normal unit-information prior (scale {scale}), widened along the maximum likelihood estimate"
    ),
}
_PRIOR_SUBJECTS = {
    "prior": "the coefficients",
    "intercept": "the intercept",
    "noise": "the residual SD",
    "typical_noise": "the residual SD at the means of its predictors",
    "group_sd": "the group-level SDs",
    "smooth_sd": "the SDs of the smooth terms",
    "gp_sd": "the SDs of the Gaussian processes",
}
_OPTION_SENTENCES = {
    "correlation": "The residuals were correlated, with the structure {}.",
    "se": "Each observation's sampling SD was known, from the variable {}.",
    "event": "Observations were right-censored where {} was 0.",
    "entry": "Observations were left-truncated at {}.",
}
_UNREPORTED_FIELDS = ("formula", "family", "link", "outputs", "output", *_OPTION_SENTENCES)


def describe_methods(posterior: Posterior, declared: Model) -> str:
    problem, model = posterior.problem, posterior.problem.model
    sample = format_count(problem.observed.row_count, "observation")
    if problem.table.dropped:
        sample += f", after excluding {problem.table.dropped:,} with missing values"
    if isinstance(model, Specification):
        sentences = [*_describe_regression(model, sample), *_describe_regression_priors(model, declared)]
    elif isinstance(model, PyMCModel):
        lines = "; ".join(" ".join(line.split()) for line in repr(model).splitlines())
        sentences = [f"We fitted a Bayesian model to {sample}.", f"In PyMC's notation, it was: {lines}."]
    else:
        sentences = [f"We fitted the Bayesian model {declared.title} to {sample}.", *_describe_priors(model)]
    return " ".join([*sentences, *_describe_computation(posterior)])


def _join_phrases(phrases: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))


def _describe_regression(model: Specification, sample: str) -> Iterator[str]:
    likelihood = model.likelihood
    family = "".join(
        f" {letter}" if letter.isupper() else letter for letter in type(model.base_likelihood).__name__
    ).strip()
    formula = " ".join(model.formula.split())
    yield f"We fitted a Bayesian regression, {formula}, with the {family} likelihood and the {likelihood.link} link,"
    yield f"to {sample}."
    if isinstance(likelihood, Cox):
        yield f"The baseline hazard was a quadratic spline with {len(likelihood.knots) - 1} interior knots,"
        yield "whose log coefficients had a random-walk prior."
    if isinstance(likelihood, Ordinal):
        yield "The gaps between the cumulative model's thresholds had log-normal priors."
    if groups := [f"{len(grouping.levels):,} levels of {grouping.name}" for grouping in model.groupings]:
        yield f"Normally distributed group-level effects varied over {_join_phrases(groups)}."
    yield from (text.format(value) for name, text in _OPTION_SENTENCES.items() if (value := getattr(model, name)))
    if model.design.processes:
        yield "Each Gaussian process had the Matérn 5/2 kernel unless the formula names another. Each length scale that"
        yield "it does not give had a half-Student-t prior (4 df, scale half the variable's range)."
    for name, auxiliary in model.auxiliary_formulas.items():
        yield f"The {name.replace('_', ' ')} had its own linear predictor, {auxiliary.strip()}."


def _describe_regression_priors(model: Specification, declared: Model) -> Iterator[str]:
    for output in model.outputs or [model]:
        if model.outputs:
            yield f"The response {output.response.name} had its own parameters."
        yield from _describe_priors(output)
        for name, prior in output.likelihood.parameters.items():
            yield f"For the {name} parameter, we used {_describe_prior(prior)}."
    if model.correlation and model.noise_corr is None:
        yield "The residual correlations had a uniform prior."
    if any(grouping.pairs for grouping in model.groupings):
        yield f"Correlations between group-level effects had an LKJ({LKJ_ETA:g}) prior."
    if model != declared:
        yield "Priors that we did not specify were the software's defaults, which are scaled to the data."


def _describe_priors(model: Model) -> Iterator[str]:
    """Describe each field that holds a prior, and list the other options that are set."""
    options = []
    for field in fields(model)[1:]:
        name, value = field.name, getattr(model, field.name)
        is_formula = isinstance(value, str) and "~" in value
        is_unset = value is None or (value == field.default and not isinstance(value, Prior))
        if is_unset or is_formula or not field.repr or name in _UNREPORTED_FIELDS:
            continue
        if isinstance(value, Mapping):
            yield from (f"For {term}, we used {_describe_prior(prior)}." for term, prior in value.items())
        elif isinstance(value, Prior) or name in _PRIOR_SUBJECTS:
            subjects = _PRIOR_SUBJECTS if isinstance(model, Specification) else {"prior": "the parameter"}
            subject = subjects.get(name, f"the {name.replace('_prior', ' terms').replace('_', ' ')}")
            description = _describe_prior(value)
            if name.endswith("_sd"):  # a prior on terms gives their SD the positive half of its distribution
                description = re.sub("^Student", "half-Student", description)
            yield f"For {subject}, we used {description}."
        else:
            options.append(f"{name} = {format_parameter(value)}")
    if options:
        yield f"We set {_join_phrases(options)}."


def _describe_prior(prior: object) -> str:
    if isinstance(prior, str):
        return "the value that maximised the marginal likelihood"
    if not isinstance(prior, Prior):
        return f"the fixed value {format_parameter(prior)}"
    values = {field.name: getattr(prior, field.name) for field in fields(prior)}
    texts = {name: f"{value:.4g}" if isinstance(value, float) else value for name, value in values.items()}
    if template := _PRIOR_TEMPLATES.get(type(prior).__name__):
        return template.format(**texts)
    settings = [
        f"{name.replace('sd', 'SD')} "
        + (f"with {_describe_prior(value)}" if isinstance(value, Prior) else format_parameter(value))
        for name, value in values.items()
        if value is not None and value is not False
    ]
    return f"a {type(prior).__name__} prior ({', '.join(settings)})"


def _describe_computation(posterior: Posterior) -> Iterator[str]:
    diagnostics, software = posterior.diagnostics, f"mmlppl {__version__}"
    if diagnostics is None:
        integral = posterior.evidence(TARGET_SE)
        if integral.se:
            yield f"The posterior was integrated numerically ({integral.method}), without MCMC;"
            yield f"the standard error of the log marginal likelihood was {integral.se:.1g}."
        else:
            yield f"The posterior was computed exactly ({integral.method}), without MCMC, in {software}."
            return
    elif posterior.method == "importance":
        tail = f", Pareto k {diagnostics.pareto_k:z.2f}" if isinstance(diagnostics, WeightDiagnostics) else ""
        yield f"The posterior was computed by importance sampling ({diagnostics.n_draws:,} draws,"
        yield f"effective sample size {diagnostics.ess:,.0f}{tail})."
    else:
        chain_count = posterior.settings.chains
        software += f", PyMC {version('pymc')} and nutpie {version('nutpie')}"
        yield f"The posterior was sampled with the No-U-Turn sampler, in {format_count(chain_count, 'chain')}"
        yield f"of {diagnostics.n_draws // chain_count:,} draws after warm-up (largest R-hat {diagnostics.r_hat:.3f},"
        yield f"smallest effective sample size {diagnostics.ess:,.0f},"
        yield f"{format_count(diagnostics.divergences, 'divergent transition')})."
        if diagnostics.trouble:
            yield "The chains had not converged, so the estimates are unreliable."
    yield f"We used {software}, with random seed {posterior.settings.seed}."
