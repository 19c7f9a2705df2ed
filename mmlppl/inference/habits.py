"""Answer a name from R with the corresponding mmlppl call."""

from collections.abc import Callable, Iterable
from functools import wraps
from inspect import signature

from mmlppl.errors import format_suggestion

_CALLS = {
    "fit.summary()": "coef coefficients fixef tidy VarCorr sigma params posterior_summary",
    "fit.summary(prob=0.95)": "confint conf_int posterior_interval",
    "fit.groups()": "ranef",
    "fit.idata.posterior": "vcov as_draws as_draws_df",
    "fit.predict().mean": "fitted fittedvalues",
    "fit.observed.values - fit.predict().mean, or fit.critique() to test them": "residuals resid",
    "fit.predict(table)": "posterior_predict posterior_epred",
    "mp.compare([first, second], data), or mp.drop_terms(model, data)": "anova Anova drop1 loo_compare bayes_factor",
    "mp.compare([fit]).table, which has aic and bic": "AIC BIC glance",
    "mp.mle(model, data).log_likelihood": "logLik deviance",
    "mp.search(formula, data)": "step stepAIC",
    "fit.n_rows": "nobs",
    "fit.model.formula": "formula",
    "fit.model": "prior_summary get_prior",
    "fit.compute_icc()": "icc I2",
    'fit.plot("forest")': "forest",
    'mp.Regression("y ~ (1 | study)", se="se")': "rma metagen",
    "fit.r2()": "bayes_R2 rsquared",
    'fit.test_hypothesis("coef[x] > 0")': "hypothesis linearHypothesis",
    'fit.effect("x"), or fit.contrast("x")': "emmeans conditional_effects marginal_effects",
    'fit.plot("ppc")': "pp_check",
    "mp.tabulate_fits({name: fit})": "stargazer modelsummary tab_model texreg",
    'mp.fit(mp.Regression("y ~ x", family=...), data)': "lm glm lmer glmer brm gam stan_glm",
    "mp.fit(pm_model), with the curve as a PyMC model": "nls drm",
}
_KEYWORDS = {
    "the table as the first argument, as in fit.predict(table)": "newdata",
    "the formula in a model, as in mp.fit(mp.Regression(formula), data)": "formula",
    "it to the model, as in mp.Regression(formula, {name}=...)": "family prior weights link",
    "offset(...) as a term of the formula": "offset",
    "prob=, as in fit.summary(prob=0.95) or fit.predict().interval(0.95)": "level probs conf_level interval ci",
    "draws=": "iter",
    'missing="drop"': "na_action",
    "the selected rows as data": "subset",
    'scale="link" to fit.effect; fit.predict gives the response': "type",
    'over="balanced" to fit.effect, which sets the group effects to zero': "re_form re_formula",
}


def _find_spelling(spellings: dict[str, str], name: str) -> str | None:
    matches = (text for text, names in spellings.items() if name.casefold() in names.casefold().split())
    return next(matches, None)


def describe_missing_name(owner: str, name: str, choices: Iterable[str]) -> str:
    """Return the message of the ``AttributeError`` for ``name``."""
    spelling = _find_spelling(_CALLS, name)
    hint = f"Use {spelling}." if spelling else format_suggestion(name, (c for c in choices if not c.startswith("_")))
    return f"{owner} has no attribute {name!r}. {hint}"


def explains_keywords[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make ``function`` answer a keyword from R with a ``TypeError`` that names the replacement."""

    @wraps(function)
    def call_function(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        for name in options:
            if (spelling := _find_spelling(_KEYWORDS, name)) and name not in signature(function).parameters:
                raise TypeError(f"{function.__name__}() has no argument {name!r}. Pass {spelling.format(name=name)}.")
        return function(*arguments, **options)

    return call_function
