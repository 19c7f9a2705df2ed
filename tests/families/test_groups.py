"""Group effects and smooths."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import optimize, stats

import mmlppl as mp

R = mp.Regression


@pytest.fixture(scope="module")
def visits():
    rng = np.random.default_rng(2)
    person, day = np.repeat(np.arange(12), 5), np.tile(np.arange(5.0), 12)
    y = 3 + rng.normal(0, 2, 12)[person] + (1 + rng.normal(0, 0.5, 12)[person]) * day + rng.normal(0, 0.7, 60)
    return pd.DataFrame({"person": 1000 + person, "day": day, "clinic": np.where(person < 6, "a", "b"), "y": y})


@pytest.mark.parametrize(
    ("name", "formula", "log_likelihood", "aic", "sds"),
    [
        ("sleepstudy", "Reaction ~ Days + (1 | Subject)", -897.0393215, 1802.0786, [36.01208]),
        ("sleepstudy", "Reaction ~ Days + (Days | Subject)", -875.9696722, 1763.9393, [23.77976, 5.71680]),
        ("sleepstudy", "Reaction ~ Days + (Days || Subject)", -876.0016276, 1762.0033, [24.17159, 5.79937]),
        ("penicillin", "diameter ~ (1 | plate) + (1 | sample)", -166.0941743, 340.1883, [0.84557, 1.77065]),
    ],
)
def test_maximum_likelihood_matches_lme4(reference, name, formula, log_likelihood, aic, sds):
    estimate = mp.mle(R(formula), reference(f"{name}.csv"))
    assert (estimate.log_likelihood, estimate.aic) == approx((log_likelihood, aic), abs=1e-4)
    assert estimate.params["group_sd"] == approx(sds, rel=1e-3)


def test_maximum_likelihood_matches_dense_gaussian(visits):
    same_person, weights = np.equal.outer(*[visits.person.to_numpy()] * 2), 1 + visits.day.to_numpy()

    def compute_loss(point):
        intercept, slope, group_sd, noise_sd = point
        covariance = group_sd**2 * same_person + np.diag(noise_sd**2 / weights)
        return -stats.multivariate_normal(intercept + slope * visits.day, covariance).logpdf(visits.y)

    estimate = mp.mle(R("y ~ day + (1 | person)", weights="w"), visits.assign(w=weights))
    assert estimate.log_likelihood == approx(-optimize.minimize(compute_loss, [3, 1, 2, 1]).fun, abs=1e-6)
    assert estimate.aic == approx(8 - 2 * estimate.log_likelihood)


def test_meta_analysis_with_known_group_sd_is_weighted_mean():
    effect, se = np.array([0.1, 0.5, -0.2, 0.9]), np.array([0.2, 0.3, 0.1, 0.5])
    model = R("y ~ (1 | study)", mp.Flat(), noise=1, weights="w", group_sd=0.4)
    fit = mp.fit(model, {"y": effect, "w": se**-2, "study": list("abcd")})
    precision = 1 / (se**2 + 0.16)
    pooled = precision @ effect / precision.sum()
    assert fit.summary().loc["coef[Intercept]", ["mean", "sd"]].tolist() == approx([pooled, precision.sum() ** -0.5])
    assert fit.groups()["mean"].to_numpy() == approx(0.16 * precision * (effect - pooled))


def test_prediction_for_known_and_new_levels(visits):
    fit = mp.fit(R("y ~ day + (day | person)"), visits)
    prediction, coef = fit.predict({"day": [2, 2], "person": [1003, 7]}), fit.summary()["mean"][:2].to_numpy()
    group_effects = fit.groups().query("level == '1003'")["mean"].to_numpy()
    assert prediction.mean == approx([(coef + group_effects) @ [1, 2], coef @ [1, 2]], abs=0.01)
    draws = fit.idata["posterior"]
    intercept_sd, slope_sd = np.moveaxis(draws["group_sd"].values, -1, 0)
    group_variance = np.mean(
        intercept_sd**2 + 4 * slope_sd**2 + 4 * intercept_sd * slope_sd * draws["group_corr"].values[..., 0]
    )
    assert prediction.epistemic_sd[1] ** 2 == approx(group_variance + (draws["coef"].values @ [1, 2]).var(), rel=0.05)
    assert prediction.outside.tolist() == [False, True]


def test_nested_syntax_expands_to_interaction(visits):
    nested, expanded = (R(f"y ~ {terms}") for terms in ("(1 | clinic/person)", "(1 | clinic) + (1 | clinic:person)"))
    assert mp.fit(nested, visits).summary().equals(mp.fit(expanded, visits).summary())


def test_grouped_folds_score_below_row_folds(visits):
    model = R("y ~ day + (1 | person)")
    by_row, by_group = (mp.cross_validate(model, visits, 4, groups=groups).table for groups in (None, "person"))
    assert by_group["log_score"].iloc[0] < by_row["log_score"].iloc[0] - 0.3
    assert "keeps its group" in str(mp.compare([model, R("y ~ day")], visits))


@pytest.mark.parametrize("formula", ["y ~ day + (day | person)", "y ~ clinic + s(day, k=4)"])
def test_nuts_passes_the_check(visits, formula):
    assert mp.check(R(formula), visits).verdict == "pass"


def test_smooth_is_insensitive_to_k_and_extrapolates_linearly():
    rng = np.random.default_rng(0)
    x, grid = rng.uniform(0, 6, 150), np.linspace(0.2, 5.8, 30)
    data = {"x": x, "y": np.sin(x) + rng.normal(0, 0.3, 150)}
    coarse, fine = (mp.fit(R(f"y ~ s(x, k={k})"), data) for k in (20, 60))
    assert coarse.evidence().log == approx(fine.evidence().log, abs=0.05)
    assert coarse.predict({"x": grid}).mean == approx(fine.predict({"x": grid}).mean, abs=0.01)
    assert coarse.predict({"x": grid}).mean == approx(np.sin(grid), abs=0.2)
    extrapolation = coarse.predict({"x": [7, 8, 9]})
    assert np.diff(extrapolation.mean, 2) == approx(0, abs=1e-3) and (np.diff(extrapolation.epistemic_sd) > 0).all()


def test_mcycle_smooth_matches_mgcv(reference):
    prediction = mp.fit(R("accel ~ s(times)"), reference("mcycle.csv")).predict({"times": [10, 15, 20, 25, 30, 40]})
    assert prediction.mean == approx([-0.57, -25.04, -112.70, -68.88, 29.37, 3.91], abs=1.5)


@pytest.mark.parametrize(
    ("model", "columns", "message"),
    [
        (R("y ~ (1 | g)"), {"g": "same"}, "one level"),
        (R("y ~ (1 | g)"), {"g": np.arange(60)}, "every row"),
        (R("y ~ (1 | g)"), {"g": [None, *"ab" * 29, "a"]}, "'g'.*row 0"),
        (R("y ~ day", weights="w"), {"w": np.arange(60.0)}, "above 0.*row 0"),
        (R("y ~ day + (1 | g)"), {"g": np.arange(60) // 5, "y": np.arange(60) // 5}, "exact function"),
        (R("y ~ s(x)"), {"x": np.arange(60) % 2}, "distinct values"),
        (R("y ~ offset(log(day))"), {}, "rows 0, 5"),
    ],
)
def test_bad_input_error_names_cause(visits, model, columns, message):
    with pytest.raises(mp.DataError, match=message):
        mp.fit(model, visits.assign(**columns))


def test_constant_slope_gives_no_dominant_node_weight():
    """As the slope's sd tends to zero, the correlation reverts to its prior, which the proposal must cover."""
    rng = np.random.default_rng(20_000)
    x, z, _ = rng.normal(size=(3, 20_000))
    arm, site = rng.integers(4, size=20_000), rng.integers(30, size=20_000)
    y = 0.5 * x + 0.3 * np.sin(2 * z) + 0.2 * arm + rng.normal(0, 0.4, 30)[site] + rng.standard_t(12, 20_000)
    data = {"x": x, "arm": np.array(list("abcd"))[arm], "site": site, "y": y}
    fit = mp.fit(mp.Regression("y ~ x + arm + (x | site)"), data)
    assert fit.method == "exact" and fit.evidence().se < 0.004
