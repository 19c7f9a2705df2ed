"""What every likelihood must do under every prior. A new one is tested by adding it to a list."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from beta_likelihood import BetaLikelihood
from pymc.model.transform.conditioning import remove_value_transforms
from pytensor.compile.mode import Mode
from pytest import approx
from scipy import stats
from scipy.special import expit, logsumexp

import mmlppl as mp
from mmlppl.latent.textbook_values import convert_scale
from mmlppl.likelihoods import FAMILIES, BetaProportion, Gamma, NegativeBinomial, StudentT
from mmlppl.priors import CoefficientPrior, Prior

_rng = np.random.default_rng(3)
TABLE = pd.DataFrame({"x": _rng.uniform(1, 4, 30), "f": list("pqr") * 10, "g": np.repeat(list("abcde"), 6)})
TABLE = TABLE.assign(n=_rng.integers(4, 9, 30), w=_rng.uniform(0.5, 2, 30), share=_rng.beta(3, 2, 30))
TABLE = TABLE.assign(real=TABLE.x + _rng.normal(size=30), count=_rng.poisson(1.2, 30).clip(0, 4), hit=TABLE.w > 1.2)
TABLE = TABLE.assign(seen=TABLE.n != 5, start=0.4 * (TABLE.f == "p"), cost=TABLE.w * (TABLE.n > 5))
RESPONSES = {
    "gaussian": ("real", {}),
    "student_t": ("real", {"weights": "w"}),
    "bernoulli": ("hit", {}),
    "binomial": ("count", {"trials": "n"}),
    "poisson": ("count", {}),
    "negative_binomial": ("count", {}),
    "gamma": ("w", {}),
    "beta": ("share", {}),
    "ordinal": ("count", {}),
    "categorical": ("count", {}),
    "weibull": ("w", {"event": "seen"}),
    "cox": ("w", {"event": "seen", "entry": "start"}),
    BetaLikelihood(): ("share", {}),
}
PRIORS = [
    None,
    mp.Gaussian(0.1, sd=mp.HalfNormal(1)),
    mp.Laplace(0.7),
    mp.PerTerm(mp.InverseGamma(3, 1)),
    mp.HeavyTailed(0.5, 4),
    mp.Horseshoe(),
    mp.Shrinkage(0.3),
]


def create_model(family, terms, **arguments):
    response, defaults = RESPONSES[family]
    return mp.Regression(f"{response} ~ {terms}", family=family, **defaults | arguments)


# A covering set: each family once, and each prior twice. A categorical response takes only some priors.
_FAMILIES = [family for family in RESPONSES if family != "categorical"]
MODELS = [
    create_model(family, "x + f", prior=prior) for family, prior in zip(_FAMILIES, (2 * PRIORS)[1:-1], strict=True)
]
MODELS += [create_model("gaussian", "x + f", prior=PRIORS[-1]), create_model("categorical", "x + f")]
MODELS += [create_model("categorical", "x + f", prior=mp.HeavyTailed(0.5, 4))]
MODELS += [
    create_model(family, "x", link=link) for family in ("binomial", "beta", "ordinal") for link in ("probit", "cloglog")
]
MODELS += [create_model(family, "s(x, k=5) + (x | g) + offset(log(n) / 9)") for family in RESPONSES]
MODELS += [create_model(family, "x + (1 | g/f)", noise="~ f + s(x, k=4)") for family in ("gaussian", "student_t")]
MODELS += [create_model(family, "x", dispersion="~ s(x, k=4) + (1 | g)") for family in ("beta", "gamma")]
MODELS += [
    mp.Regression("real ~ (x + w | g) + (1 | f)", group_sd=mp.HalfNormal(1), weights="w"),
    mp.Regression("real ~ f + (0 + x | g) + (1 | g)", mp.NormalGamma(0, 1, 2, 2), group_sd=0.5),
    mp.Regression("real ~ x + (1 | g)", noise="~ w + (x | f)"),
    mp.Regression("real ~ f + s(x, k=4, by=f) + (x || g)"),
    mp.Regression("real ~ s(x, period=2, k=4)"),
    mp.Regression("log1p(count) ~ x", rounded=1),
    create_model("poisson", "x", zero_inflation="~ f + s(x, k=4) + (1 | g) + offset(w)"),
    create_model("negative_binomial", "x", hurdle="~ w + (1 | g)", dispersion="~ f"),
    mp.Regression("cost ~ x", family="gamma", hurdle="~ x"),
    mp.Regression("log(cost) ~ x", hurdle="~ 1"),
    mp.Regression("cost ~ x", censor_at=(0, None), noise="~ f"),
    mp.Regression("log(w) ~ x", family="student_t", event="seen", entry="start"),
    mp.Regression("n ~ x", family="cox", event="seen", rounded=1),
    mp.Regression("real ~ x + (1 | g)", se="w"),
    create_model("poisson", "x", censor_at=(None, 4)),
    mp.Regression("real ~ w + rbf(x, 3)"),
    mp.Regression("real ~ x * f + w", {"x": mp.Gaussian(0.2, sd=0.5), "f": mp.Gaussian(cov=[[2, 1], [1, 3]])}),
    create_model("poisson", "x * w", prior={"x:w": mp.Laplace(mp.HalfNormal(1))}),
]


def test_no_family_is_left_out():
    assert set(FAMILIES) <= set(RESPONSES)


def convert_groups_to_textbook(latent, points, effects):
    """The group variables' values, with the log Jacobians that lead to the solvers' coordinates."""
    values, gaussian, hyperparameters = {}, latent.prior.build_gaussian(points), latent.prior.space.split(points)
    for term, span, root in zip(
        latent.prior.group_terms, gaussian.layout.group_spans, gaussian.level_roots, strict=True
    ):
        values |= convert_scale(f"{term.pymc_name}::sd", hyperparameters[term.sd_name])
        standard = effects[:, span].reshape(len(points), *term.shape) @ np.linalg.inv(root).mT
        values[f"{term.pymc_name}::z"] = standard, term.shape[0] * np.linalg.slogdet(root).logabsdet
        partials = dict(zip(term.grouping.pairs, hyperparameters[term.correlation_name].T, strict=True))
        for columns in term.grouping.correlated:
            log_jacobian = sum(
                (1 + i - j) * np.log(np.cosh(value)) for (i, j), value in partials.items() if i in columns
            )
            unit_root = (root / np.linalg.norm(root, axis=2, keepdims=True))[:, columns][:, :, columns]
            # PyMC keeps part of the transform's name when it removes that transform.
            values[f"{term.pymc_name}::correlation_root_{columns.start}_cholesky"] = unit_root, log_jacobian
    return values


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_latent_model_has_the_density_of_the_textbook_form(model):
    problem, rng = model.create_problem(TABLE), np.random.default_rng(0)
    latent, prior = problem.latent, problem.latent.prior
    points = prior.space.complete(rng.normal(0, 0.5, (2, len(prior.space.free))))
    effects = rng.normal(0, 0.2, (2, prior.layout.size))
    draws = latent.build_draws(points, effects)
    log_joint = prior.space.compute_log_prior(points) + prior.compute_log_density(points, effects)
    log_joint += problem.compute_log_likelihood(draws, slice(None)).sum(axis=0) - problem.log_jacobian
    if not latent.has_intercept:  # the first effect is then unused
        log_joint += (np.log(2 * np.pi) + effects[:, 0] ** 2) / 2

    textbook = remove_value_transforms(problem.build_textbook_model())
    textbook_values = problem.compute_textbook_values(draws) | convert_groups_to_textbook(latent, points, effects)
    values, log_jacobians = zip(*(textbook_values[variable.name] for variable in textbook.value_vars), strict=True)
    log_density = pm.compile(textbook.value_vars, textbook.logp(), mode=Mode("py", "fast_compile"))
    assert log_joint + sum(log_jacobians) == approx([float(log_density(*point)) for point in zip(*values, strict=True)])


@pytest.mark.parametrize("family", RESPONSES, ids=str)
def test_every_call_works(family, tmp_path):
    model = create_model(family, "x + (1 | g)")
    fit = mp.fit(model, TABLE)
    assert fit.method != "mcmc" and mp.fit(fit.model, TABLE).summary().equals(fit.summary())
    table = mp.compare({"groups": fit, "none": create_model(family, "x")}, TABLE).table
    assert np.isfinite(table[["elpd_loo", "elpd_waic", "log_evidence", "aic"]]).all(axis=None)
    error = np.sqrt(fit.pointwise.variance / fit.posterior.exact.effective_size)  # lppd integrates the groups' effects
    assert (np.abs(fit.predict().logpdf(fit.observed.values) - fit.pointwise.lppd) < 2e-3 + 4 * error).all()
    assert fit.loo_pit().between(0, 1).all() and mp.fit(model, TABLE.assign(**fit.simulate())).n_rows == 30

    fit.save(tmp_path / "fit.nc")
    loaded = mp.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.groups(), fit.groups())
    pd.testing.assert_frame_equal(loaded.predict(TABLE).to_frame(), fit.predict().to_frame())
    assert loaded.model == fit.model and loaded.evidence() == fit.evidence()


# The oracle for NUTS: draws from each prior, weighted by the likelihood. It uses NumPy and SciPy alone.
DRAW_COUNT = 300_000
SMALL = TABLE[::3].assign(x=stats.zscore(TABLE.x[::3]), real=stats.zscore(TABLE.real[::3]), g=list("aabbbcccaa"))
LIKELIHOODS = {
    "gaussian": lambda linear, scale: stats.norm(linear, scale),
    "student_t": lambda linear, scale: stats.t(4, linear, scale),
    "bernoulli": lambda linear, scale: stats.bernoulli(expit(linear)),
    "binomial": lambda linear, scale: stats.binom(SMALL.n.to_numpy(), expit(linear)),
    "poisson": lambda linear, scale: stats.poisson(np.exp(linear)),
    "negative_binomial": lambda linear, scale: stats.nbinom(scale, scale / (scale + np.exp(linear))),
    "gamma": lambda linear, scale: stats.gamma(scale, scale=np.exp(linear) / scale),
    "beta": lambda linear, scale: stats.beta(scale * expit(linear), scale * expit(-linear)),
    BetaLikelihood(): lambda linear, scale: stats.beta(scale * expit(linear), scale * expit(-linear)),
}
"""``scale`` is the noise sd, the shape or the precision, whose prior is ``SCALE_PRIOR``."""
SCALE_PRIOR = mp.HalfNormal(2)
SCALE_ARGUMENTS = {
    "gaussian": {"noise": SCALE_PRIOR},
    "student_t": {"family": StudentT(4), "noise": SCALE_PRIOR, "weights": None},
    "negative_binomial": {"family": NegativeBinomial(SCALE_PRIOR)},
    "gamma": {"family": Gamma(SCALE_PRIOR)},
    "beta": {"family": BetaProportion(SCALE_PRIOR)},
    BetaLikelihood(): {"family": BetaLikelihood(SCALE_PRIOR)},
}


def sample_from(distribution, rng, width=1):
    return distribution.rvs((DRAW_COUNT, width), random_state=rng)


def sample_horseshoe(rng, power=1.0):
    shared, local = (sample_from(stats.halfcauchy(), rng) for _ in range(2))
    return rng.normal(0, 0.3 * shared * local**power)


SLOPE_SAMPLERS = {
    mp.Gaussian(0.1, sd=0.8): lambda rng: sample_from(stats.norm(0.1, 0.8), rng),
    mp.Laplace(0.7): lambda rng: sample_from(stats.laplace(0, 0.7), rng),
    mp.PerTerm(mp.InverseGamma(3, 1)): lambda rng: rng.normal(0, np.sqrt(sample_from(stats.invgamma(3), rng))),
    mp.HeavyTailed(0.5, 4): lambda rng: sample_from(stats.t(4, 0, 0.5), rng),
    mp.Horseshoe(0.3): sample_horseshoe,
    mp.Shrinkage(0.3): lambda rng: sample_horseshoe(rng, sample_from(stats.beta(1, 2), rng)),
    mp.JZS(0.5): lambda rng: sample_from(stats.cauchy(0, 0.5 / np.sqrt(2)), rng),
}
GAUSSIAN, LAPLACE, PER_TERM, HEAVY_TAILED, HORSESHOE, SHRINKAGE, JZS = SLOPE_SAMPLERS
IN_NOISE_UNITS = (HEAVY_TAILED, HORSESHOE, SHRINKAGE, JZS)


class Oracle(NamedTuple):
    model: object
    log_likelihoods: np.ndarray
    """Prior draws by rows."""
    parameters: dict
    """Prior draws, by their label in a summary."""


def create_regression_oracle(family, prior, rng, has_groups=False):
    response, arguments = RESPONSES[family]
    arguments = {"family": family} | arguments | SCALE_ARGUMENTS.get(family, {})
    scale, intercept = sample_from(stats.halfnorm(0, 2), rng), sample_from(stats.norm(0, 1), rng)
    slope = SLOPE_SAMPLERS[prior](rng) * (scale if "noise" in arguments and prior in IN_NOISE_UNITS else 1)
    linear, formula = intercept + slope * SMALL.x.to_numpy(), f"{response} ~ x"
    if has_groups:
        effects = sample_from(stats.halfnorm(), rng) * sample_from(stats.norm(), rng, 3)
        linear, formula = linear + effects[:, pd.factorize(SMALL.g)[0]], f"{formula} + (1 | g)"
        arguments["group_sd"] = mp.HalfNormal(1)
    distribution = LIKELIHOODS[family](linear.clip(-30, 30), scale)
    log_density = distribution.logpmf if hasattr(distribution.dist, "pmf") else distribution.logpdf
    model = mp.Regression(formula, prior, mp.Gaussian(0, 1), **arguments)
    return Oracle(model, log_density(SMALL[response].to_numpy(float)), {"coef[Intercept]": intercept, "coef[x]": slope})


def create_unit_information_oracle(rng):
    x, y = SMALL.x.to_numpy(), SMALL.real.to_numpy()
    intercept, slope = (
        sample_from(stats.norm(), rng),
        sample_from(stats.norm(0, np.sqrt(25 / 10 + (x @ y / 10) ** 2)), rng),
    )
    model = mp.Regression("real ~ x", mp.UnitInformation(), mp.Gaussian(0, 1), noise=1)
    return Oracle(model, stats.norm(intercept + slope * x).logpdf(y), {"coef[x]": slope})


def create_normal_gamma_oracle(rng):
    noise_sd = sample_from(stats.gamma(2, scale=1 / 3), rng) ** -0.5
    intercept, slope = (noise_sd * sample_from(stats.norm(), rng) for _ in range(2))
    log_likelihoods = stats.norm(intercept + slope * SMALL.x.to_numpy(), noise_sd).logpdf(SMALL.real)
    model = mp.Regression("real ~ x", mp.NormalGamma(0, 1, 2, 3))
    return Oracle(model, log_likelihoods, {"coef[x]": slope, "noise_sd": noise_sd})


def create_proportion_oracle(rng):
    p = sample_from(stats.beta(2, 3), rng)
    return Oracle(mp.Proportion("hit", mp.Beta(2, 3)), stats.bernoulli(p).logpmf(SMALL.hit), {"p": p})


def create_mixture_oracle(rng):
    weight, means = sample_from(stats.beta(2, 2), rng), sample_from(stats.norm(), rng, 2)
    first, second = (stats.norm(means[:, [index]], 0.8).pdf(SMALL.real) for index in range(2))
    model = mp.Mixture("real", 2, means=mp.Gaussian(0, 1), scales=0.8, weights=mp.Dirichlet(2))
    return Oracle(model, np.log(weight * first + (1 - weight) * second), {})


def create_ppca_oracle(rng):
    loadings, mean = sample_from(stats.norm(), rng, 2), sample_from(stats.norm(0, 0.5), rng, 2)
    covariances = loadings[:, :, None] * loadings[:, None] + 0.7**2 * np.eye(2)
    residuals = SMALL[["x", "real"]].to_numpy() - mean[:, None]
    distances = (residuals @ np.linalg.inv(covariances) * residuals).sum(axis=2)
    log_likelihoods = -(distances + np.linalg.slogdet(2 * np.pi * covariances).logabsdet[:, None]) / 2
    model = mp.PPCA(["x", "real"], 1, loadings=mp.Gaussian(sd=1), mean=mp.Gaussian(0, 0.5), noise=0.7)
    return Oracle(model, log_likelihoods, {})


# Each case outside the Gaussian family is one compilation, so a likelihood meets one prior here, and not all.
PAIRS = [
    ("gaussian", LAPLACE),
    ("gaussian", HEAVY_TAILED),
    ("student_t", JZS),
    ("bernoulli", HEAVY_TAILED),
    ("binomial", HORSESHOE),
    ("poisson", SHRINKAGE),
    ("negative_binomial", LAPLACE),
    ("gamma", PER_TERM),
    ("beta", GAUSSIAN),
    (BetaLikelihood(), GAUSSIAN),
]
ORACLES = {f"{family}, {prior}": partial(create_regression_oracle, family, prior) for family, prior in PAIRS}
ORACLES |= {
    "groups": partial(create_regression_oracle, "poisson", GAUSSIAN, has_groups=True),
    "unit information": create_unit_information_oracle,
    "normal gamma": create_normal_gamma_oracle,
    "proportion": create_proportion_oracle,
    "mixture": create_mixture_oracle,
    "PPCA": create_ppca_oracle,
}


def test_nuts_cases_cover_every_likelihood_and_proper_prior():
    checked_elsewhere = {"ordinal", "categorical", "weibull", "cox"}  # by check, in test_responses.py
    assert {family for family, _ in PAIRS} == set(RESPONSES) - checked_elsewhere
    public = [getattr(mp, name) for name in dir(mp)]
    prior_types = {member for member in public if isinstance(member, type) and issubclass(member, CoefficientPrior)}
    assert prior_types - {type(prior) for _, prior in PAIRS} == {mp.NormalGamma, mp.UnitInformation, mp.Flat}


@pytest.mark.parametrize("name", ORACLES)
def test_nuts_matches_prior_importance_sampling(name):
    model, log_likelihoods, parameters = ORACLES[name](np.random.default_rng(0))
    log_weights = log_likelihoods.sum(axis=1)
    log_total = logsumexp(log_weights)
    weights = np.exp(log_weights - log_total)
    oracle_variance = weights @ weights
    assert oracle_variance < 1 / 1000

    fit = mp.fit(model, SMALL, method="mcmc")
    assert fit.method == "mcmc" and not fit.diagnostics.trouble
    evidence, tolerance = fit.evidence(), 4 * np.sqrt(oracle_variance + 1 / fit.diagnostics.ess)
    assert evidence.log == approx(log_total - np.log(DRAW_COUNT), abs=4 * np.sqrt(oracle_variance + evidence.se**2))
    for label, values in parameters.items():
        mean = weights @ values.ravel()
        sd = np.sqrt(weights @ (values.ravel() - mean) ** 2)
        assert fit.summary().loc[label, ["mean", "sd"]].tolist() == approx([mean, sd], abs=tolerance * sd)

    loo = log_total - logsumexp(log_weights[:, None] - log_likelihoods, axis=0)
    # PSIS's error grows with the root mean square of a row's importance ratios, which smoothing bounds.
    log_mean_squares = logsumexp(log_weights[:, None] + 2 * (loo - log_likelihoods), axis=0) - log_total
    assert (np.abs(fit.loo().elpd_i.values - loo) < tolerance * np.exp(np.minimum(log_mean_squares / 2, 1))).all()
    variances = weights @ (log_likelihoods - weights @ log_likelihoods) ** 2
    waic = np.log(weights @ np.exp(log_likelihoods)) - variances
    assert fit.waic().elpd_i.values == approx(waic, abs=2 * tolerance)


def test_textbook_draws_support_prediction_for_a_new_group_and_criticism():
    model = create_regression_oracle("poisson", GAUSSIAN, np.random.default_rng(0), has_groups=True).model
    sampled, weighted = mp.fit(model, SMALL, method="mcmc"), mp.fit(model, SMALL)
    new_rows = {"x": [0.0, 0.0], "g": ["a", "unseen"]}
    for count in range(3):
        assert sampled.predict(new_rows).logpdf(count) == approx(weighted.predict(new_rows).logpdf(count), abs=0.08)
    assert sampled.critique().verdict == weighted.critique().verdict


def test_an_unknown_prior_is_refused():
    class CustomPrior(Prior):
        pass

    with pytest.raises(mp.ModelError, match="prior must be"):
        mp.Regression("real ~ x", prior=CustomPrior())
