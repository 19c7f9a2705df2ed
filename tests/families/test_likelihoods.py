"""The non-Gaussian families, against SciPy on a grid."""

import numpy as np
import pandas as pd
import pytest
from beta_likelihood import BetaLikelihood
from oracles import half_normal
from pytest import approx
from scipy import stats
from scipy.special import expit, logsumexp

import mmlppl as mp
from mmlppl.likelihoods import Gamma, NegativeBinomial, StudentT

R = mp.Regression
_rng = np.random.default_rng(5)
X, TRIALS, AUXILIARY_PRIOR = _rng.normal(size=25), _rng.integers(3, 9, 25), mp.HalfNormal(5)


class RoundedLog:
    def __init__(self, linear, sd):
        self.distribution = stats.norm(linear, sd)

    def rvs(self, random_state):
        return np.round(np.expm1(self.distribution.rvs(random_state=random_state))).clip(0)

    def logpmf(self, y):
        return np.log(self.distribution.cdf(np.log1p(y + 0.5)) - self.distribution.cdf(np.log1p(y - 0.5)) + 1e-300)


# The declaration, and the distribution given the linear predictor and any auxiliary parameter.
CASES = {
    "bernoulli": ({"family": "bernoulli"}, lambda linear, _: stats.bernoulli(expit(linear))),
    "binomial": ({"family": "binomial", "trials": "n"}, lambda linear, _: stats.binom(TRIALS, expit(linear))),
    "poisson": ({"family": "poisson"}, lambda linear, _: stats.poisson(np.exp(linear))),
    "negative_binomial": (
        {"family": NegativeBinomial(AUXILIARY_PRIOR)},
        lambda linear, k: stats.nbinom(k, k / (k + np.exp(linear))),
    ),
    "gamma": ({"family": Gamma(AUXILIARY_PRIOR)}, lambda linear, k: stats.gamma(k, scale=np.exp(linear) / k)),
    "student_t": ({"family": StudentT(AUXILIARY_PRIOR), "noise": 1}, lambda linear, df: stats.t(df, linear)),
    "beta": (
        {"family": BetaLikelihood(AUXILIARY_PRIOR)},
        lambda linear, k: stats.beta(k * expit(linear), k * expit(-linear)),
    ),
    "rounded": ({"rounded": 1, "noise": AUXILIARY_PRIOR}, lambda linear, sd: RoundedLog(linear, sd)),
}


def build_case(name):
    arguments, distribution = CASES[name]
    y = distribution(1 + 0.5 * X, 0.6 if name == "rounded" else 3).rvs(random_state=1)
    formula = "log1p(y) ~ x" if name == "rounded" else "y ~ x"
    return R(formula, mp.Gaussian(sd=1.5), **arguments), pd.DataFrame({"x": X, "n": TRIALS, "y": y})


@pytest.mark.parametrize("name", CASES)
def test_evidence_moments_and_loo_match_a_grid(name):
    model, data = build_case(name)
    has_auxiliary = name not in ("bernoulli", "binomial", "poisson")
    axes = np.arange(-1.5, 4, 0.09), np.arange(-2, 3.5, 0.09), np.arange(-1.8, 3.4, 0.16) if has_auxiliary else [0.0]
    intercept, slope, log_auxiliary = (grid.reshape(-1, 1) for grid in np.meshgrid(*axes))
    distribution = CASES[name][1](intercept + slope * X, np.exp(log_auxiliary))
    pointwise = getattr(distribution, "logpmf" if model.recorded.discrete else "logpdf")(data.y.to_numpy())
    joint = pointwise.sum(axis=1, keepdims=True) + stats.norm(0, 1.5).logpdf([intercept, slope]).sum(axis=0)
    joint += 2 * np.log(0.09) + has_auxiliary * (half_normal(5)(np.exp(log_auxiliary)) + log_auxiliary + np.log(0.16))
    expected = logsumexp(joint)

    fit = mp.fit(model, data)
    row, evidence = fit.summary().loc["coef[x]"], fit.evidence()
    assert fit.method == "importance" and abs(evidence.log - expected) < min(0.02, 4 * evidence.se + 1e-3)
    assert row["mean"] == approx((np.exp(joint - expected) * slope).sum(), abs=4 * row["mcse_mean"])
    assert fit.loo().elpd_i.values == approx(expected - logsumexp(joint - pointwise, axis=0), abs=0.03)
    misspecified = mp.fit(R(model.formula, mp.Gaussian(sd=2), **CASES[name][0]), data).evidence()
    assert abs(misspecified.log - expected) > 10 * misspecified.se


def test_nuts_matches_importance_sampling_for_custom_family():
    assert mp.check(*build_case("beta")).verdict == "pass"


@pytest.mark.parametrize(
    ("name", "model", "log_likelihood", "tolerance"),
    [
        ("cbpp", R("incidence ~ C(period)", family="binomial", trials="size"), -99.02919949, 1e-5),
        ("cbpp", R("incidence ~ C(period) + (1 | herd)", family="binomial", trials="size"), -92.02656639, 0.01),
        ("quine", R("Days ~ Eth + Sex + Age + Lrn", family="poisson"), -1142.59181514, 1e-5),
        ("quine", R("Days ~ Eth + Sex + Age + Lrn", family="negative_binomial"), -546.57550914, 1e-5),
        (
            "insurance",
            R("Claims ~ C(District) + Group + Age + offset(log(Holders))", family="poisson"),
            -184.370777,
            1e-5,
        ),
    ],
)
def test_maximum_likelihood_matches_r(reference, name, model, log_likelihood, tolerance):
    assert mp.mle(model, reference(f"{name}.csv")).log_likelihood == approx(log_likelihood, abs=tolerance)


def test_noise_formula_matches_grid():
    rng = np.random.default_rng(0)
    x = stats.zscore(rng.normal(size=40))
    y = rng.normal(0, np.exp(0.5 * x))
    log_sd, slope = (grid.reshape(-1, 1) for grid in np.meshgrid(np.arange(-1.5, 1.5, 0.03), np.arange(-1, 2, 0.03)))
    joint = stats.norm.logpdf(y, 0, np.exp(log_sd + slope * x)).sum(axis=1, keepdims=True) + stats.t(7).logpdf(slope)
    expected = logsumexp(joint + half_normal(2)(np.exp(log_sd)) + log_sd) + 2 * np.log(0.03)
    fit = mp.fit(R("y ~ 0", noise="~ x", typical_noise=mp.HalfNormal(2)), {"x": x, "y": y})
    assert fit.evidence().log == approx(expected, abs=0.02)


def test_bimodal_student_t_posterior_matches_grid():
    y = np.concatenate([np.linspace(-5.3, -4.7, 10), np.linspace(4.7, 5.3, 10)])
    intercept = np.arange(-9, 9, 0.005)
    joint = stats.t(1, intercept[:, None], 0.3).logpdf(y).sum(axis=1) + stats.norm(1, 5).logpdf(intercept)
    fit = mp.fit(R("y ~ 1", mp.Gaussian(1, sd=5), noise=0.3, family=StudentT(1)), {"y": y})
    assert fit.evidence().log == approx(logsumexp(joint) + np.log(0.005), abs=0.02)
    assert fit.summary()["mean"].iloc[0] == approx(np.exp(joint - logsumexp(joint)) @ intercept, abs=0.3)


def test_count_predictions_are_integers_and_normalised():
    model, data = build_case("negative_binomial")
    prediction, counts = mp.fit(model, data).predict({"x": [0.5]}), np.arange(2000)[:, None]
    probabilities = np.exp(prediction.logpdf(counts))[:, 0]
    assert probabilities.sum() == approx(1, abs=1e-4) and probabilities @ counts[:, 0] == approx(
        prediction.mean[0], rel=1e-2
    )
    assert np.ravel(prediction.interval(0.8)).tolist() == np.searchsorted(np.cumsum(probabilities), [0.1, 0.9]).tolist()
    assert prediction.logpdf(0.5)[0] == prediction.logpdf(-1)[0] == -np.inf


def test_loo_pit_is_uniform_for_counts():
    rng = np.random.default_rng(0)
    fit = mp.fit(R("y ~ 1", family="poisson"), {"y": rng.poisson(0.7, 400)})
    assert stats.kstest(fit.loo_pit(), "uniform").pvalue > 0.01


def test_comparison_scores_counts_by_probability_mass():
    data = build_case("poisson")[1]
    models = {"poisson": R("y ~ x", family="poisson"), "gaussian": R("y ~ x"), "log": mp.fit(R("log1p(y) ~ x"), data)}
    comparison = mp.compare(models, data)
    assert comparison.table["log_evidence"].notna().all() and (comparison.pointwise < 0).all(axis=None)
    assert comparison.table["log_evidence"]["log"] == approx(mp.fit(R("log1p(y) ~ x", rounded=1), data).evidence().log)
    assert (np.ravel(comparison.predict(data).interval()) % 1 == 0).all()
    assert (mp.cross_validate(models, data, 2).pointwise["log"]["log_score"] < 0).all()


def test_density_spike_at_zero_is_not_preferred():
    rng = np.random.default_rng(0)
    data = {"x": (x := rng.normal(size=150)), "y": rng.poisson(np.exp(0.3 + 0.6 * x))}
    models = {shift: R(f"log(y + {shift}) ~ x") for shift in (0.000001, 1)}
    assert mp.compare(models, data).table["log_evidence"].idxmax() == 1


@pytest.mark.parametrize(
    ("arguments", "y"),
    [
        ({"family": "poisson"}, -1),
        ({"family": "negative_binomial"}, 1.5),
        ({"family": "binomial", "trials": "n"}, 10),
        ({"family": "gamma"}, 0),
        ({"family": BetaLikelihood()}, 2),
    ],
)
def test_out_of_support_response_error_names_row(arguments, y):
    valid_value = 0.5 if isinstance(arguments["family"], BetaLikelihood) else 1
    with pytest.raises(mp.DataError, match="row 7"):
        mp.fit(R("y ~ x", **arguments), {"x": X, "n": TRIALS, "y": np.where(np.arange(25) == 7, y, valid_value)})


@pytest.mark.parametrize(
    "y", [0 * TRIALS, TRIALS * (X > 0), np.round(1e12 * np.exp(X / 1e5))], ids=["zeros", "cut", "huge"]
)
def test_extreme_counts_give_finite_answers(y):
    fit = mp.fit(R("y ~ x", family="poisson"), {"x": X, "y": y})
    assert np.isfinite(fit.summary()[["mean", "sd"]]).all(axis=None) and np.isfinite(fit.evidence().log)


@pytest.mark.parametrize("family", ["bernoulli", "poisson"])
def test_search_matches_evidence_of_each_subset(family):
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.normal(2, 1, (120, 3)), columns=list("abc"))
    linear = 0.6 * data.a - 1
    data["y"] = rng.poisson(np.exp(linear)) if family == "poisson" else 1 * (rng.logistic(size=120) < linear)
    information = data.y.mean() * (1 - data.y.mean() * (family == "bernoulli"))

    def fit_subset(terms):
        covariance = np.linalg.inv(information * np.atleast_2d(data[terms].cov(ddof=0)))
        return mp.fit(
            R(f"y ~ {' + '.join(terms)}", mp.Gaussian(cov=covariance), mp.AtMeans(0, 100), family=family), data
        )

    search = mp.search("y ~ a + b + c", data, family=None if family == "bernoulli" else family)
    log_factors = search.table["log_bayes_factor"]
    difference = (
        log_factors["a + b + c"]
        - log_factors["a"]
        - (fit_subset(list("abc")).evidence().log - fit_subset(["a"]).evidence().log)
    )
    assert abs(difference) < 2 * search.error + 0.01 < 0.3
    assert search.predict(data[:5]).mean == approx(fit_subset(["a"]).predict(data[:5]).mean, rel=0.1)


def test_search_includes_interaction_with_empty_cell():
    data = pd.DataFrame(
        {"g": list("aabbc") * 20, "h": list("pqpqp") * 20, "y": np.random.default_rng(0).normal(size=100)}
    )
    search = mp.search("y ~ g * h", data.assign(y=data.y + 8 * ((data.g == "b") & (data.h == "q"))))
    assert search.inclusion["g:h"] > 0.99 and search.predict(data[3:4]).mean[0] == approx(8, abs=0.6)


@pytest.mark.parametrize("groups", ["", " + (1 | g)"])
@pytest.mark.parametrize("name", ["bernoulli", "binomial", "poisson", "negative_binomial", "gamma", "student_t"])
def test_default_method_is_calibrated(name, groups):
    light_tailed_prior = mp.InverseGamma(6, 100)
    likelihoods = {
        "negative_binomial": NegativeBinomial(light_tailed_prior),
        "gamma": Gamma(light_tailed_prior),
        "student_t": StudentT(light_tailed_prior),
    }
    arguments = CASES[name][0] | ({"family": likelihoods[name]} if name in likelihoods else {})
    model = R(f"y ~ x{groups}", mp.Gaussian(sd=0.7), group_sd=mp.HalfNormal(0.5) if groups else None, **arguments)
    assert mp.calibrate(model, build_case(name)[1].assign(g=np.arange(25) % 5), 60, method="auto").verdict == "pass"


def test_hundreds_of_poisson_groups_match_nested_quadrature():
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.exp(rng.normal(1, 1, (200, 1))), (200, 5))
    rates = np.arange(-5, 6, 0.02)
    by_level = stats.poisson.logpmf(counts[..., None], np.exp(rates)).sum(axis=1)
    intercept, sd = (grid.reshape(-1, 1) for grid in np.meshgrid(np.arange(0.5, 1.5, 0.03), np.arange(0.6, 1.5, 0.03)))
    joint = np.log(stats.norm.pdf(rates, intercept, sd) @ np.exp(by_level).T * 0.02).sum(axis=1, keepdims=True)
    expected = logsumexp(joint + stats.norm.logpdf(intercept, 0, 2) + half_normal(1)(sd)) + 2 * np.log(0.03)
    model = R("y ~ (1 | g)", mp.Gaussian(sd=2), family="poisson", group_sd=mp.HalfNormal(1))
    fit = mp.fit(model, {"y": counts.ravel(), "g": np.arange(1000) // 5})
    assert fit.method == "importance" and fit.evidence().log == approx(expected, abs=0.02)


@pytest.mark.parametrize("family", ["gaussian", "student_t", "negative_binomial"])
def test_quantiles_on_many_rows_match_all_draws(family):
    """Oracle: SciPy's cdf, averaged over the draws. The last row is extreme, so it needs all the draws."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=3000)
    y = (
        rng.negative_binomial(3, 3 / (3 + np.exp(4 + x / 2)))
        if family == "negative_binomial"
        else x + rng.standard_t(5, 3000)
    )
    fit = mp.fit(mp.Regression("y ~ x", mp.Laplace(5), family=family), {"x": x, "y": y})
    new_x = np.append(x[:999], 25 if family == "negative_binomial" else 300)
    upper, rows = fit.predict({"x": new_x}).interval(0.9).upper, [0, 1, 2, 999]

    draws = {name: variable.stack(sample=["chain", "draw"]).values for name, variable in fit.idata["posterior"].items()}
    linear = np.vander(new_x[rows], 2, increasing=True) @ draws["coef"]
    if family == "negative_binomial":
        distribution = stats.nbinom(draws["shape"], draws["shape"] / (draws["shape"] + np.exp(linear)))
    else:
        distribution = stats.t(draws.get("df", np.inf), linear, draws["noise_sd"])
    cdf = distribution.cdf(upper[rows, None]).mean(axis=1)
    assert cdf[:3] == approx(0.95, abs=0.003 if family == "negative_binomial" else 5e-4)
    assert cdf[3] == approx(0.95, abs=0.01)


class Gumbel(mp.Likelihood):
    has_noise = True

    def distribution(self, linear, noise_sd):
        return stats.gumbel_r(linear, noise_sd)

    def to_pymc(self, linear, noise_sd):
        import pymc as pm

        return pm.Gumbel.dist(linear, noise_sd)


def test_rounded_asymmetric_likelihood_has_the_probability_of_each_interval():
    y = np.array([-1.0, 0, 0, 1, 2, 50])
    fit = mp.fit(mp.Regression("y ~ 1", mp.Gaussian(sd=1e-6), noise=1, family=Gumbel(), rounded=1), {"y": y})
    expected = np.log(stats.gumbel_r.sf(y - 0.5) - stats.gumbel_r.sf(y + 0.5)).sum()
    assert fit.evidence().log == approx(expected, abs=0.01)
