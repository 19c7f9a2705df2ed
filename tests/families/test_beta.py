"""family="beta", and dispersion= in each family that has a shape or precision."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats
from scipy.optimize import minimize
from scipy.special import expit

import mmlppl as mp
from mmlppl.likelihoods import BetaProportion

DISTRIBUTIONS = {
    "beta": lambda linear, scale: stats.beta(scale * expit(linear), scale * expit(-linear)),
    "gamma": lambda linear, scale: stats.gamma(scale, scale=np.exp(linear) / scale),
    "negative_binomial": lambda linear, scale: stats.nbinom(scale, scale / (scale + np.exp(linear))),
}
TRUTH = np.array([1.5, 0.5, 1.2, -0.6])
LABELS = ["coef[Intercept]", "coef[x]", "dispersion_coef[Intercept]", "dispersion_coef[z]"]


def build_distribution(family, table, coef):
    return DISTRIBUTIONS[family](coef[0] + coef[1] * table.x, np.exp(coef[2] + coef[3] * table.z))


def compute_log_densities(family, table, coef):
    distribution = build_distribution(family, table, coef)
    return (distribution.logpmf if family == "negative_binomial" else distribution.logpdf)(table.y)


def simulate_table(family, row_count=1500):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.uniform(-2, 1, row_count), "z": rng.uniform(-2, 1, row_count)})
    return table.assign(y=build_distribution(family, table, TRUTH).rvs(random_state=rng))


@pytest.mark.parametrize("family", DISTRIBUTIONS)
def test_dispersion_formula_matches_maximum_likelihood(family):
    table = simulate_table(family)
    optimum = minimize(lambda coef: -compute_log_densities(family, table, coef).sum(), TRUTH)
    model = mp.Regression("y ~ x", family=family, dispersion="~ z")
    fit = mp.fit(model, table)
    summary = fit.summary().loc[LABELS]
    assert fit.method == "importance"
    assert np.abs((summary["mean"] - optimum.x) / summary["sd"]).max() < 0.25
    assert fit.predict(table).logpdf(table.y).sum() == approx(-optimum.fun, abs=1)

    comparison = mp.compare({"varying": fit, "constant": mp.Regression("y ~ x", family=family)}, table).table
    assert comparison.loc["varying", "aic"] == approx(2 * (optimum.fun + 4), abs=1e-3)
    assert comparison.loc["constant", "log_bayes_factor"] < -10


def test_beta_derivatives_match_simulated_scores():
    family, linear, precision = BetaProportion(), np.array([0.8]), np.array([3.0])
    y = DISTRIBUTIONS["beta"](linear, precision).ppf((np.arange(200_000) + 0.5) / 200_000)
    mean = family.slopes(y, linear, precision)
    dispersion = family.compute_parameter_derivatives(y, linear, "precision", precision=precision)
    steps = np.array([[1e-6], [-1e-6]])
    expected_scores = [
        -np.diff(distribution.logpdf(y), axis=0)[0] / 2e-6
        for distribution in (DISTRIBUTIONS["beta"](linear + steps, 3), DISTRIBUTIONS["beta"](linear, 3 * np.exp(steps)))
    ]
    assert np.allclose([mean.score, dispersion.score], expected_scores, atol=1e-6)
    information = np.ravel([mean.information, dispersion.cross_information, dispersion.information])
    assert information == approx(np.cov(expected_scores)[np.triu_indices(2)], rel=2e-3)


@pytest.mark.parametrize("value", [0, 1, 35])
def test_beta_refuses_a_value_outside_the_open_interval(value):
    with pytest.raises(mp.DataError, match=f"above 0 and below 1.*it is {value} at"):
        mp.fit(mp.Regression("y ~ 1", family="beta"), {"y": [0.2, value, 0.5]})


def test_beta_effects_are_mean_proportions():
    table = simulate_table("beta")
    effect = mp.fit(mp.Regression("y ~ x", family="beta", dispersion="~ z"), table).effect("x", at={"x": 0})
    row = effect.table.iloc[0]
    assert "Mean y" in str(effect) and abs(row["mean"] - expit(TRUTH[0])) < 3 * row["sd"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dispersion": "~ x"}, "Use noise="),
        ({"family": "poisson", "dispersion": "~ x"}, "no shape or precision"),
        ({"family": "beta", "dispersion": 3}, "must be a formula"),
        ({"family": "beta", "dispersion": "~ 0 + x"}, "has an intercept"),
    ],
)
def test_invalid_dispersion_is_refused(arguments, message):
    with pytest.raises(mp.ModelError, match=message):
        mp.Regression("y ~ x", **arguments)


def test_beta_coefficients_are_printed_as_odds_ratios():
    assert "As odds ratios" in str(mp.fit(mp.Regression("y ~ x", family="beta"), simulate_table("beta", 100)))


@pytest.mark.parametrize("family", ["beta", "gamma"])
def test_critique_suggests_a_dispersion_formula(family):
    table = simulate_table(family)
    critique = str(mp.fit(mp.Regression("y ~ x + z", family=family), table).critique())
    assert f'family="{family}", dispersion="~ z")' in critique


def test_groups_of_a_dispersion_formula_are_listed():
    rng, levels = np.random.default_rng(0), np.repeat(np.arange(3), 60)
    log_shapes = np.linspace(0, 3, 3)
    table = {"g": levels, "y": rng.gamma(shapes := np.exp(log_shapes)[levels], 1 / shapes)}
    groups = mp.fit(mp.Regression("y ~ 1", family="gamma", dispersion="~ (1 | g)"), table).groups()
    assert set(groups.group) == {"dispersion: g"}
    assert np.diff(groups["mean"]) == approx(np.diff(log_shapes), abs=0.75)  # 3 standard errors
