"""Checks of the options that describe a response: its link, its zeros, its censoring and its standard errors."""

import re
from math import isfinite
from numbers import Real

from mmlppl.errors import ModelError, require_choice
from mmlppl.latent.specification import ZERO_ARGUMENTS, Specification
from mmlppl.likelihoods import Categorical, Cox
from mmlppl.likelihoods.links import LATENT_DISTRIBUTIONS, LINKS
from mmlppl.likelihoods.reparameterised import Labelled

_FOREIGN_RESPONSES = {
    r"\bSurv\s*\(": '"time ~ ...", family="cox" or "weibull", event="status", and entry="start" for late entry',
    r"\bcbind\s*\(|\|\s*trials\s*\(": '"successes ~ ...", family="binomial", trials="n", with n = successes + failures',
    r"\bcens\s*\(": '"y ~ ...", event="observed" (1 where y is not censored), or censor_at=(lower, upper)',
    r"\|\s*se\s*\(": '"y ~ ...", se="standard_error"',
    r"\|\s*weights\s*\(": '"y ~ ...", weights="w"',
    r"\b(ordered|as\.ordered)\s*\(": '"y ~ ...", family="ordinal"',
}


def reject_foreign_response(formula: object) -> None:
    """Name this package's spelling of a response that is written as in R."""
    response, _, terms = re.sub(r"`[^`]*`", "", formula if isinstance(formula, str) else "").partition("~")
    if re.search(r"\bstrata\s*\(", terms):
        raise ModelError('There is no strata(). Use family="weibull", dispersion="~ stratum", or fit each stratum.')
    for pattern, spelling in _FOREIGN_RESPONSES.items():
        if re.search(pattern, response):
            raise ModelError(f"{response.strip()} is R's spelling. Write Regression({spelling}).")


def check_response_options(model: Specification) -> None:
    _check_link(model)
    _check_zeros(model)
    _check_censoring(model)
    if model.se is not None:
        if not model.base_likelihood.has_noise:
            raise ModelError(f"se= needs a Gaussian or Student-t response, not the family {model.family!r}.")
        if (
            model.weights is not None
            or model.noise is not None
            or (model.prior and getattr(model.prior, "noise", None))
        ):
            raise ModelError(
                "se= gives each row's noise sd, so leave noise= and weights= out. For more, add (1 | study)."
            )


def _check_link(model: Specification) -> None:
    family = model.base_likelihood
    if model.link is None:
        return
    require_choice("link", model.link, list(LINKS))
    has_choice = family.link in LATENT_DISTRIBUTIONS and not isinstance(family, Categorical)
    if model.link not in (allowed := list(LATENT_DISTRIBUTIONS) if has_choice else [family.link]):
        remedy = ' For a log scale write log(y) ~ ..., or use family="gamma".' * family.has_noise
        raise ModelError(
            f"The family {model.family!r} takes link={' or '.join(map(repr, allowed))}, not {model.link!r}.{remedy}"
        )


def _check_zeros(model: Specification) -> None:
    family, names = model.base_likelihood, [name for name in ZERO_ARGUMENTS if getattr(model, name) is not None]
    if not names:
        if model.zero_prior is not None:
            raise ModelError("zero_prior= is given, but neither zero_inflation= nor hurdle= is.")
        return
    name, formula = names[0], getattr(model, names[0])
    if len(names) > 1:
        raise ModelError("zero_inflation= and hurdle= are two models of the same zeros. Keep one, or compare two fits.")
    if not isinstance(formula, str) or "~" not in formula:
        raise ModelError(f'{name} must be a formula such as "~ 1" or "~ x", not {formula!r}.')
    if family.binary or family.heavy_tailed or isinstance(family, Labelled | Cox):
        raise ModelError(f"The family {model.family!r} takes no {name}=. It is for counts and positive amounts.")
    if name == "zero_inflation" and not family.discrete:
        raise ModelError(f"The family {model.family!r} gives no zeros of its own, so write hurdle={formula!r}.")
    if model.is_censored or model.rounded is not None:
        raise ModelError(f"{name}= cannot be combined with rounded=, event=, entry= or censor_at=. Leave one out.")


def _check_censoring(model: Specification) -> None:
    family, bounds = model.base_likelihood, model.censor_at
    if bounds is not None:
        is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
        numbers = [bound for bound in bounds if bound is not None] if is_pair else []
        if not numbers or not all(isinstance(bound, Real) and isfinite(bound) for bound in numbers):
            raise ModelError(f"censor_at must be (lower, upper), such as (0, None) or (None, 100), not {bounds!r}.")
        if len(numbers) == 2 and numbers[0] >= numbers[1]:
            raise ModelError(f"censor_at must have its lower bound first, and below the upper one, not {bounds!r}.")
        object.__setattr__(model, "censor_at", tuple(None if bound is None else float(bound) for bound in bounds))
        if model.entry is not None and bounds[0] is not None:
            raise ModelError("entry= cannot be combined with a lower bound in censor_at=. Leave one out.")
    if model.is_censored and (family.binary or isinstance(family, Labelled)):
        raise ModelError(
            f'The family {model.family!r} cannot be censored. For a time to an event, use family="cox" or "weibull".'
        )
    if family.discrete and (model.event or model.entry):
        raise ModelError('event= and entry= need a continuous time, such as family="weibull". Counts take censor_at=.')
