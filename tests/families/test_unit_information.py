"""The default prior, against its documented formula and against maximum likelihood."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import half_t, log_marginal, ones_and
from pytest import approx
from scipy import optimize, stats
from scipy.special import expit

import mmlppl as mp

R = mp.Regression


def compute_log_bayes_factor(first, second, table, **options):
    return mp.fit(R(first, **options), table).evidence().log - mp.fit(R(second, **options), table).evidence().log


def fit_least_squares(design, y):
    """Return the estimates and their standard errors."""
    estimates, (rss,), *_ = np.linalg.lstsq(design, y)
    return estimates, np.sqrt(rss / (len(y) - design.shape[1]) * np.diag(np.linalg.inv(design.T @ design)))


def assert_agrees(fit, label, estimate, error, max_shift=0.15):
    mean, sd = fit.summary().loc[f"coef[{label}]", ["mean", "sd"]]
    assert mean == approx(estimate, abs=max_shift * error) and sd == approx(error, rel=0.1)


def test_evidence_is_that_of_the_documented_covariance(data):
    columns = np.column_stack([data.x, data.z, data.g == "b", data.g == "c"])
    columns, y = columns - columns.mean(axis=0), data.y.to_numpy()
    estimate, (rss,), *_ = np.linalg.lstsq(columns, y - y.mean())
    covariance = 25 * rss / (23 - 6) * np.linalg.inv(columns.T @ columns)

    def integrate(prior_covariance):
        signal = (2.5 * data.y.std()) ** 2 + columns @ prior_covariance @ columns.T
        return log_marginal(y, np.full(23, y.mean()), signal, 0 * signal, 1.0, half_t(4, data.y.std()))

    actual = mp.fit(R("y ~ x + z + g"), data).evidence()
    assert actual.se == 0 and actual.log == approx(integrate(covariance + np.outer(estimate, estimate)), abs=1e-5)
    assert abs(actual.log - integrate(covariance)) > 0.5


def test_fixed_factor_removes_confounding_in_a_panel():
    rng = np.random.default_rng(0)
    unit = np.repeat(np.arange(60), 3)
    x, y = rng.normal(rng.normal(size=60)[unit], [[0.4], [1]])
    fit = mp.fit(R("y ~ x + C(unit)"), {"x": x, "unit": unit, "y": y})
    estimates, errors = fit_least_squares(np.column_stack([x, np.eye(60)[unit]]), y)
    assert_agrees(fit, "x", estimates[0], errors[0])


@given(st.integers(0, 999), st.integers(1, 35), st.sampled_from([1, 1e-2, 1e-5]), st.sampled_from([0, 1, 1e4]))
def test_gaussian_fit_agrees_with_least_squares(seed, column_count, spread, size):
    rng = np.random.default_rng(seed)
    columns = rng.normal(rng.normal(size=(60, 1)), spread, (60, column_count))
    y = rng.normal(size * (columns[:, 0] - columns[:, -1]) / spread)
    estimates, errors = fit_least_squares(ones_and(*columns.T), y)
    assert_agrees(mp.fit(R("y ~ ."), pd.DataFrame(columns).add_prefix("x").assign(y=y)), "x0", estimates[1], errors[1])


def test_skewed_predictor_agrees_with_logistic_maximum_likelihood():
    rng = np.random.default_rng(0)
    x, z = rng.lognormal(0, 2.5, 1000), rng.normal(size=1000)
    design = ones_and(x, z)
    y = rng.binomial(1, expit(design @ [-1, 0.5, 0.4]))
    estimates = optimize.root(lambda coef: (y - expit(design @ coef)) @ design, [-1, 0.5, 0.4]).x
    weights = expit(design @ estimates) * expit(-design @ estimates)
    errors = np.sqrt(np.diag(np.linalg.inv(design.T * weights @ design)))
    fit = mp.fit(mp.Logistic("y ~ x + z"), {"x": x, "z": z, "y": y})
    assert_agrees(fit, "x", estimates[1], errors[1], max_shift=0.3)


@pytest.mark.parametrize(
    "coding", [lambda mask: mask, lambda mask: 7.0 - 2 * mask, lambda mask: np.where(mask, "b", "a")]
)
@pytest.mark.parametrize("family", ["bernoulli", "poisson"])
def test_rare_level_without_events_does_not_look_protective(coding, family):
    table = {"x": coding(np.arange(1000) < 8), "y": (np.arange(1000) >= 970).astype(int)}
    assert 0.15 < mp.fit(R("y ~ x", family=family), table).summary()["p_positive"].iloc[1] < 0.85


def test_separated_classes_give_a_moderate_slope():
    x = np.linspace(-1.6, 1.6, 20)
    assert 3 < mp.fit(mp.Logistic("y ~ x"), {"x": x, "y": x > 0}).summary().loc["coef[x]", "mean"] < 30


def test_one_large_study_does_not_set_the_unit_of_a_meta_analysis():
    rng = np.random.default_rng(0)
    errors = np.append(0.001, rng.uniform(0.2, 0.5, 9))
    table = {"study": range(10), "w": errors**-2, "y": rng.normal(0, np.hypot(0.3, errors))}
    prior = mp.fit(R("y ~ (1 | study)", weights="w", noise=1), table).model.group_sd
    assert prior.scale / np.sqrt(np.mean(errors**-2)) == approx(stats.gmean(errors))


def test_third_model_changes_no_evidence():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(12, 11))).add_prefix("v")
    fits = mp.compare({"all": R("v0 ~ ."), "one": R("v0 ~ v1")}, table).fits
    assert fits["all"].model.prior == mp.Shrinkage(1 / np.sqrt(10)) and "shrinks" in repr(fits["all"])
    assert fits["one"].evidence() == mp.fit(R("v0 ~ v1"), table).evidence()


@pytest.mark.parametrize(
    ("family", "simulate"),
    [
        ("gamma", lambda mean, rng: rng.gamma(2500, mean / 2500)),
        ("poisson", lambda mean, rng: rng.poisson(mean)),
        ("negative_binomial", lambda mean, rng: rng.poisson(rng.gamma(500, mean / 500))),
        ("beta", lambda mean, rng: rng.beta(mean, 3000 - mean)),
    ],
)
def test_nearly_gaussian_family_has_the_gaussian_bayes_factor(family, simulate):
    """The two likelihoods then hardly differ, so any gap in the evidence is the priors'."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    table = {"x": x, "y": simulate(1000 * np.exp(0.005 * x), rng)}
    factors = [compute_log_bayes_factor("y ~ x", "y ~ 1", table, family=name) for name in (family, "gaussian")]
    assert factors[0] == approx(factors[1], abs=0.2 + 0.2 * abs(factors[1] + 3))
    if family != "poisson":  # it has one parameter fewer
        own, gaussian = (mp.fit(R("y ~ x", family=name), table).evidence().log for name in (family, "gaussian"))
        assert own == approx(gaussian, abs=1.5)


@pytest.mark.parametrize("family", ["gaussian", "bernoulli", "poisson"])
@given(st.integers(0, 99), st.sampled_from([1, 0.01]))
def test_bayes_factor_is_invariant_to_order_and_to_mixing_columns(family, seed, spread):
    rng = np.random.default_rng(seed)
    x, g = rng.normal(size=120), rng.choice(list("abc"), 120)
    z = rng.normal(x, spread)
    y = {"gaussian": rng.normal, "bernoulli": lambda mean: rng.logistic(mean) > 1, "poisson": rng.poisson}[family](
        np.exp(x / 2)
    )
    table = pd.DataFrame({"x": x, "z": z, "difference": 1e3 * (z - x) + 50, "g": g, "y": y})
    first, second = (
        mp.fit(R(formula, family=family), table).evidence()
        for formula in ("y ~ x + z + g", "y ~ C(g, 'c') + difference + x")
    )
    assert first.log == approx(second.log, abs=1e-6 + 5 * np.hypot(first.se, second.se))


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ C(g)", "y ~ s(x)", "y ~ (1 | g)"])
def test_pure_noise_is_rejected(formula):
    rng = np.random.default_rng(0)
    tables = ({"x": rng.normal(size=50), "g": np.arange(50) % 8, "y": rng.normal(size=50)} for _ in range(60))
    assert np.mean([compute_log_bayes_factor(formula, "y ~ 1", table) > 0 for table in tables]) <= 0.1


def test_within_group_slope_survives_an_opposite_slope_between_groups():
    rng = np.random.default_rng(0)
    group, deviation = np.repeat(np.arange(20), 10), rng.normal(size=200)
    x = rng.normal(0, 10, 20)[group] + deviation
    table = {"x": x, "g": group, "y": rng.normal(deviation, 0.5)}
    default, flat = (mp.fit(R("y ~ x + (1 | g)", prior), table) for prior in (None, mp.Flat()))
    assert_agrees(default, "x", *flat.summary().loc["coef[x]", ["mean", "sd"]])


def test_slope_keeps_its_uncertainty_where_its_estimate_is_exactly_zero():
    table = {
        "x": np.tile([-1, 1], 30),
        "y": np.repeat(np.random.default_rng(0).normal(size=30), 2),
        "g": np.arange(60) // 6,
    }
    default, flat = (mp.fit(R("y ~ x + (1 | g)", prior), table) for prior in (None, mp.Flat()))
    assert_agrees(default, "x", *flat.summary().loc["coef[x]", ["mean", "sd"]])


def test_each_output_has_its_own_prior(data):
    joint = mp.fit(R("y + z ~ x + g"), data)
    expected = sum(mp.fit(R(f"{name} ~ x + g"), data).evidence().log for name in "yz")
    assert joint.evidence().log == approx(expected) == mp.fit(joint.model, data).evidence().log


def test_widening_one_term_leaves_the_prior_of_the_others(data):
    larger, smaller = (mp.fit(R(formula), data).model for formula in ("y ~ x + z", "y ~ x"))

    def compute_prior_covariance(model):
        return (root := model.create_problem(data).latent.effect_maps[0].dense[1:, 1:]) @ root.T

    before, after = map(compute_prior_covariance, (larger, larger.widen_prior(3, smaller)))
    assert after[0] == approx(before[0]) and np.linalg.det(after) == approx(9 * np.linalg.det(before))
