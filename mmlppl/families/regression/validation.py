"""Checks of a regression's arguments, which run when it is declared."""

from collections.abc import Mapping
from numbers import Real

from mmlppl.errors import ModelError, format_list, require_choice, require_not_none, require_positive
from mmlppl.families.regression.response_options import check_response_options, reject_foreign_response
from mmlppl.formulas.correlation import Correlation
from mmlppl.formulas.expression import BUILT_IN_FUNCTIONS
from mmlppl.formulas.formula import Formula, Term, find_term, parse_formula
from mmlppl.latent.specification import Specification
from mmlppl.likelihoods import FAMILIES, Categorical, Likelihood
from mmlppl.likelihoods.reparameterised import Reparameterised
from mmlppl.priors import (
    CoefficientPrior,
    Gaussian,
    HeavyTailed,
    InterceptPrior,
    Laplace,
    UnitInformation,
    validate_scale,
)


def validate_arguments(model: Specification) -> None:
    """Also convert them to their canonical types, in place."""
    _check_functions(model)
    _check_family(model)
    check_response_options(model)
    if model.learnt is not None and _has_new_formulas(model):
        object.__setattr__(model, "learnt", None)
    if model.learnt is None:
        _check_formulas(model)
    _check_priors(model)
    _check_noise(model)
    _check_correlation(model)


def _has_new_formulas(model: Specification) -> bool:
    state = require_not_none(model.learnt)
    learnt_formulas = {
        name: auxiliary.formula for name, auxiliary in state.auxiliary.items() if auxiliary.formula != state.formula
    }
    has_new_correlation = state.states.get("correlation", {}).get("text") != model.correlation
    return has_new_correlation or state.formula != model.formula or learnt_formulas != model.auxiliary_formulas


def _check_functions(model: Specification) -> None:
    if model.functions is None:
        return
    if not isinstance(model.functions, Mapping) or not all(map(callable, model.functions.values())):
        raise ModelError('functions must map names to functions, as in functions={"bump": bump}.')
    if reserved := (BUILT_IN_FUNCTIONS - {"s", "gp"}) & set(model.functions):
        raise ModelError(f"{format_list(sorted(reserved))} is built in. Give your function another name.")
    object.__setattr__(model, "functions", dict(model.functions))


def _check_family(model: Specification) -> None:
    if isinstance(model.family, type) and issubclass(model.family, Likelihood):
        object.__setattr__(model, "family", model.family())
    if not isinstance(model.family, Likelihood):
        require_choice("family", model.family, list(FAMILIES))
    likelihood = model.base_likelihood
    reject_foreign_response(model.formula)
    for name in ("trials", "weights", "se", "event", "entry"):
        if not isinstance(getattr(model, name), str | None):
            raise ModelError(f'{name} must be the name of a column, as in {name}="{name}".')
    if likelihood.has_trials != (model.trials is not None):
        raise ModelError(
            'family="binomial" and trials= go together: trials= names the column of trials, and the response counts '
            "the successes. For a proportion with no trials, use the beta family."
        )
    if (model.weights is not None or model.noise is not None) and not likelihood.has_noise:
        raise ModelError(
            f"The family {model.family!r} has no noise sd, so it takes neither noise= nor weights=. "
            "For a count's exposure, add offset(log(exposure)) to the formula."
        )
    if model.dispersion is not None:
        if not isinstance(model.dispersion, str) or "~" not in model.dispersion:
            raise ModelError(
                f'dispersion must be a formula such as "~ x", not {model.dispersion!r}. For a known value or a prior, '
                "give it to the family, as in family=mp.likelihoods.Gamma(shape=2)."
            )
        if likelihood.dispersion_parameter is None:
            remedy = 'Use noise="~ ..." instead.' if likelihood.has_noise else "Choose a family that has one."
            raise ModelError(
                f"The family {model.family!r} has no shape or precision for dispersion= to model. {remedy}"
            )
    if model.rounded is not None:
        object.__setattr__(model, "rounded", require_positive("rounded", model.rounded))
        if likelihood.discrete:
            raise ModelError(f"The family {model.family!r} is discrete already, so leave rounded= out.")


def _check_formulas(model: Specification) -> None:
    formula = parse_formula(model.formula, model.functions or {})
    if not formula.responses:
        raise ModelError(f'The formula {model.formula!r} needs a response before its ~, as in "y ~ x".')
    if isinstance(model.base_likelihood, Reparameterised) and () not in formula.terms:
        raise ModelError(f"This family's thresholds or baseline need the intercept. Remove 0 + from {model.formula!r}.")
    if model.group_sd is not None and not formula.groups:
        raise ModelError(f"group_sd= is given, but {model.formula!r} has no group effect such as (1 | g).")
    if len(formula.responses) > 1 and (formula.groups or formula.has_process or not model.is_conjugate):
        raise ModelError(
            "Several responses need independent Gaussian noise, and no groups or gp(). Fit each on its own."
        )
    for name, text in model.auxiliary_formulas.items():
        if (auxiliary := parse_formula(text, model.functions or {})).responses or () not in auxiliary.terms:
            raise ModelError(f'A {name} formula is like "~ x + s(z) + (1 | g)": it has an intercept and no response.')


def _check_term_priors(model: Specification) -> None:
    prior: object = model.prior
    if isinstance(prior, Mapping):
        object.__setattr__(model, "term_priors", {**(model.term_priors or {}), **prior})
        object.__setattr__(model, "prior", None)
    if not isinstance(model.term_priors, Mapping | None):
        raise ModelError(f'term_priors must be like {{"x": Gaussian(sd=0.2)}}, not {model.term_priors!r}.')
    object.__setattr__(model, "term_priors", dict(model.term_priors or {}) or None)
    for name, prior in (model.term_priors or {}).items():
        if not isinstance(name, str):
            raise ModelError(f'The keys of prior={{...}} are terms of the formula, such as "x", not {name!r}.')
        if not isinstance(prior, Gaussian | Laplace) or prior.traits.unit != "one" or prior.traits.scale == "evidence":
            raise ModelError(
                f"The prior for the term {name!r} must be a Gaussian or a Laplace whose scale is a number or a scale "
                f"prior, such as Gaussian(sd=0.2), not {prior!r}."
            )
    if model.term_priors and isinstance(model.prior, CoefficientPrior) and not model.prior.standardises:
        raise ModelError(f"{model.prior!r} covers every coefficient already. Leave it out, or leave term_priors out.")


def _check_priors(model: Specification) -> None:
    _check_term_priors(model)
    if not isinstance(model.prior, CoefficientPrior | None):
        raise ModelError(
            "prior must be one of Gaussian, Laplace, NormalGamma, UnitInformation, PerTerm, HeavyTailed, Horseshoe, "
            f"Shrinkage, Flat, such as Gaussian(sd=1.0), or a dict of them by term, not {model.prior!r}."
        )
    if model.intercept is not None and not (
        isinstance(model.intercept, InterceptPrior) and model.intercept.mean_and_sd
    ):
        raise ModelError(
            "intercept must be Flat(), AtMeans(mean, sd) or a Gaussian with one mean and a known sd, "
            f"not {model.intercept!r}. To leave the intercept out, write y ~ 0 + x."
        )
    if not isinstance(model.group_sd, HeavyTailed | None):
        object.__setattr__(model, "group_sd", validate_scale("group_sd", model.group_sd, tunable=False))
    if model.gp_sd is not None:
        object.__setattr__(model, "gp_sd", validate_scale("gp_sd", model.gp_sd, tunable=False))
    _check_auxiliary_prior("zero_prior", model.zero_prior)
    if isinstance(model.base_likelihood, Categorical):
        _check_auxiliary_prior("a categorical response's prior", model.prior)
    for name in ("smooth_sd", "noise_prior", "dispersion_prior"):
        if not isinstance(getattr(model, name), HeavyTailed | None):
            raise ModelError(f"{name} must be like HeavyTailed(scale=1), not {getattr(model, name)!r}.")


def _check_auxiliary_prior(description: str, prior: object) -> None:
    if prior is None or isinstance(prior, UnitInformation | HeavyTailed):
        return
    if not (isinstance(prior, Gaussian | Laplace) and isinstance(prior.traits.scale, float)):
        raise ModelError(
            f"As {description}, use UnitInformation, HeavyTailed, or a Gaussian or Laplace with a known scale, "
            f"not {prior!r}."
        )


def _check_noise(model: Specification) -> None:
    for name in ("typical_noise", "noise") if model.noise_formula is None else ("typical_noise",):
        if getattr(model, name) is not None:
            object.__setattr__(model, name, validate_scale(name, getattr(model, name), improper=True))
    traits = model.prior.traits if model.prior else None
    if model.prior and model.prior.noise and model.noise is not None:
        raise ModelError(f"{type(model.prior).__name__} already gives the noise its prior, so leave noise= out.")
    if traits and traits.unit == "noise_sd" and not model.likelihood.has_noise:
        raise ModelError(f"{model.prior!r} is stated in noise sds, and the family {model.family!r} has none.")
    priors = [model.prior, *(model.term_priors or {}).values()]
    is_gaussian = model.is_conjugate and not any(isinstance(prior, Laplace) for prior in priors)
    if not is_gaussian and "evidence" in (model.noise_scale, traits and traits.scale):
        raise ModelError('A scale set by "evidence" needs a Gaussian prior and noise. Give the scale a prior instead.')


def _check_correlation(model: Specification) -> None:
    kind = None if model.correlation is None else Correlation.from_text(model.correlation).kind
    if model.noise_corr is not None:
        if kind != "ar1" or not isinstance(model.noise_corr, Real) or not abs(model.noise_corr) < 1:
            raise ModelError(
                f'noise_corr is a number between -1 and 1, beside correlation="ar1(...)", not {model.noise_corr!r}.'
            )
        object.__setattr__(model, "noise_corr", float(model.noise_corr))
    if kind is None:
        return
    if not model.recorded.conjugate:
        raise ModelError(
            "correlation= needs Gaussian noise that is neither rounded nor censored. For other responses, add "
            'gp(time, kernel="exponential") or (1 | g) to the formula.'
        )
    if model.noise_formula and (
        (noise := parse_formula(model.noise_formula, model.functions or {})).smooths or noise.groups
    ):
        raise ModelError('Beside correlation=, a noise formula takes ordinary terms alone, as in noise="~ C(visit)".')
    if any(isinstance(prior, Laplace) for prior in (model.prior, *(model.term_priors or {}).values())):
        raise ModelError("correlation= takes no Laplace prior. Use Gaussian, HeavyTailed or Horseshoe.")


def require_named_terms(model: Specification, formula: Formula) -> None:
    """This needs the table, since ``.`` stands for its columns."""
    names_by_term: dict[Term, str] = {}
    for name in model.term_priors or {}:
        if (term := find_term(formula, name, model.functions or {})) is None:
            terms = format_list([":".join(term) for term in formula.terms if term], 12) or "none"
            raise ModelError(
                f"prior= names {name!r}, which is not a term of {model.formula!r}. Its terms are: {terms}. "
                "The intercept, smooths and groups take intercept=, smooth_sd= and group_sd=."
            )
        if names_by_term.setdefault(term, name) != name:
            raise ModelError(f"prior= names one term twice, as {names_by_term[term]!r} and {name!r}. Keep one.")
