import numpy as np
import pandas as pd
import pytest
from oracles import ones_and
from pytest import approx
from scipy import integrate, stats

import mmlppl as mp

R = mp.Regression
WIDE_NOISE = mp.InverseGamma(1e-3, 1e-3)
WIDE = {"intercept": mp.AtMeans(0, 1e4), "noise": WIDE_NOISE}


def test_scores_match_the_marginal_distributions(data):
    """Oracle: y ~ N(0, s² ΦΦᵀ + σ² I) gives both the evidence and LOO."""

    def compute_scores(*columns):
        design = ones_and(*columns)
        covariance = 9 * design @ design.T + 0.25 * np.eye(23)
        precision = np.linalg.inv(covariance)
        loo = stats.norm.logpdf(precision @ data.y / np.diag(precision), 0, np.diag(precision) ** -0.5)
        return np.array([stats.multivariate_normal(cov=covariance).logpdf(data.y), loo.sum()])

    x, z = data.x, data.z
    expected = [
        compute_scores(x, z) - compute_scores(z),
        compute_scores(x, z) - compute_scores(x),
        compute_scores(x, z, x * z) - compute_scores(x, z),
    ]
    table = mp.drop_terms(R("y ~ x * z", mp.Gaussian(sd=3), noise=0.5), data).table
    assert table.index.tolist() == ["x", "z", "x:z"]
    assert table[["log_bayes_factor", "elpd_diff"]].to_numpy() == approx(np.array(expected))


@pytest.mark.parametrize(
    ("formula", "term", "larger", "smaller"),
    [
        ("x * g + z", "g", "x + g + z", "x + z"),
        ("x * g + z", "z", "x + g + z + x:g", "x + g + x:g"),
        ("g / x", "g", "g", "1"),
        ("x + I(x**2)", "x", "x", "1"),
        ("s(x) + offset(z)", "s(x)", "x + s(x) + offset(z)", "x + offset(z)"),
        ("s(x) + z", "x", "x + z", "z"),
        ("x + (x | g)", "x", "x + (1 + x | g)", "1 + (1 + x | g)"),
        ("x + (x | g)", "(1 | g)", "x + (1 | g)", "x"),
        ("x + (x || g)", "(x || g)", "x + (1 + x || g)", "x + (1 || g)"),
        ("0 + g + x", "g", "0 + g + x", "1 + x"),
        ("0 + x", "x", "0 + x", "0"),
        (". - hit - g", "z", "x + z", "x"),
    ],
)
def test_a_term_is_tested_without_those_that_contain_it(data, formula, term, larger, smaller):
    formulas = mp.drop_terms(R(f"y ~ {formula}", mp.Gaussian(sd=3), noise=0.5), data).formulas
    assert formulas.loc[term].tolist() == [f"y ~ {larger}", f"y ~ {smaller}"]


def test_bayes_factors_favour_only_true_smooths_and_groups():
    rng = np.random.default_rng(0)
    (x, z), (g, h) = rng.uniform(-2, 2, (2, 150)), rng.integers(0, 10, (2, 150))
    data = {"x": x, "z": z, "g": g, "h": h, "y": np.cos(2 * x) + z + np.sin(3 * g) + rng.normal(0, 0.5, 150)}
    factors = mp.drop_terms(R("y ~ s(x) + s(z) + (1 | g) + (1 | h)"), data).table["log_bayes_factor"]
    assert (factors[["s(x)", "z", "(1 | g)"]] > 10).all() and (factors[["s(z)", "(1 | h)"]] < 0).all()


def test_reduced_models_share_the_shrinkage_default_of_the_full_model():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(6, 5)), columns=list("abcdy"))
    full_fit, reduced_model = mp.fit(R("y ~ ."), data), R("y ~ a + b + c")
    assert isinstance(full_fit.model.prior, mp.Shrinkage)
    assert isinstance(mp.fit(reduced_model, data).model.prior, mp.UnitInformation)
    expected = full_fit.evidence().log - mp.fit(R(reduced_model.formula, full_fit.model.prior), data).evidence().log
    assert mp.drop_terms(R("y ~ ."), data).table.at["d", "log_bayes_factor"] == approx(expected, abs=0.03)
    assert full_fit.evidence().log - mp.fit(reduced_model, data).evidence().log != approx(expected, abs=0.3)


def test_missing_rows_are_dropped_from_every_model(data):
    data.loc[[2, 5], "z"] = np.nan
    dropped = mp.drop_terms(R("y ~ x + z"), data, missing="drop")
    pd.testing.assert_frame_equal(dropped.table, mp.drop_terms(R("y ~ x + z"), data.dropna()).table)
    assert "Dropped 2 rows" in repr(dropped)


def test_an_improper_prior_gives_loo_alone(data):
    terms = mp.drop_terms(R("y ~ x", mp.Flat()), data)
    assert np.isnan(terms.table.at["x", "log_bayes_factor"]) and terms.table.at["x", "elpd_diff"] > 4
    assert "improper" in terms.notes[0]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (R("y ~ 1"), "no term to drop"),
        (mp.Proportion("hit"), "takes a Regression"),
        (R("y ~ x + z", mp.Gaussian(sd=[1, 2, 3])), "one by one"),
        ("y ~ x", "Write Regression"),
    ],
)
def test_invalid_model_raises(data, model, message):
    with pytest.raises(mp.ModelError, match=message):
        mp.drop_terms(model, data)


def test_jzs_gives_the_bayes_factor_of_its_definition():
    """Oracle: with the mean and the noise integrated out, one integral over g is left."""
    a, b = np.repeat(list("pq"), 12), np.tile(list("rst"), 8)
    y = 5 + np.random.default_rng(0).normal(size=24) + 1.2 * ((a == "p") == (b == "r"))
    centred, data = y - y.mean(), pd.DataFrame({"a": a, "b": b, "y": y})
    same_a, same_b = (a[:, None] == a) - 1 / 2, (b[:, None] == b) - 1 / 3

    def compute_integrand(g, kernel):
        covariance = np.eye(24) + g * kernel
        residual_ratio = centred @ np.linalg.solve(covariance, centred) / (centred @ centred)
        return (
            np.linalg.det(covariance) ** -0.5
            * residual_ratio ** (-23 / 2)
            * stats.invgamma.pdf(g, 0.5, scale=0.7**2 / 2)
        )

    for term, kernel in (("a", same_a), ("b", same_b)):
        log_bayes_factor = mp.drop_terms(R(f"y ~ {term}", mp.JZS(0.7), **WIDE), data).table.at[term, "log_bayes_factor"]
        assert log_bayes_factor == approx(
            np.log(integrate.quad(compute_integrand, 0, np.inf, args=(kernel,))[0]), abs=0.005
        )


def test_jzs_reproduces_bayesfactor(reference):
    """BayesFactor 0.9.12's anovaBF and ttestBF, with their default priors."""
    teeth = reference("toothgrowth.csv")
    published = {"supp": 0.1813, "C(dose)": 29.2372, "supp + C(dose)": 33.2917, "supp * C(dose)": 34.2903}
    comparison = mp.compare({terms: R(f"len ~ {terms}", mp.JZS(), **WIDE) for terms in [*published, "1"]}, teeth)
    assert {terms: comparison.bayes_factor(terms, "1").log for terms in published} == approx(published, abs=0.05)
    factors = mp.drop_terms(R("len ~ supp * C(dose)", mp.JZS(), **WIDE), teeth).table["log_bayes_factor"]
    assert factors.tolist() == approx([33.2917 - 29.2372, 33.2917 - 0.1813, 34.2903 - 33.2917], abs=0.05)
    t_test = mp.drop_terms(R("gain ~ 0 + one", mp.JZS(1), noise=WIDE_NOISE), reference("sleep_gain.csv").assign(one=1))
    assert t_test.table.at["one", "log_bayes_factor"] == approx(2.848, abs=0.05)
