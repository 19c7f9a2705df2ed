"""``prior={"term": ...}`` and ``simulate_prior``."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import mmlppl as mp

R = mp.Regression


def test_named_priors_apply_to_the_columns_as_written(data):
    priors = {"x": mp.Gaussian(1, sd=0.2), "z : x": mp.Gaussian(sd=0.5), "g": mp.Gaussian([0, 1], sd=[1, 2])}
    fit = mp.fit(R("y ~ x + g + x:z", priors, mp.Gaussian(5, sd=3), noise=0.6), data)
    design = np.column_stack([np.ones(23), data.x, data.x * data.z, data.g == "b", data.g == "c"])
    covariance = design * np.square([3, 0.2, 0.5, 1, 2]) @ design.T + 0.36 * np.eye(23)
    assert fit.evidence().log == approx(stats.multivariate_normal(design @ [5, 1, 0, 0, 1], covariance).logpdf(data.y))


@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ x * z", "y ~ 0 + g + x", "y ~ x + z + (1 | g)"])
def test_default_terms_add_nothing_to_a_named_coefficient(data, formula):
    problem, rng = R(formula, {"x": mp.Gaussian(0.5, sd=0.2)}).create_problem(data), np.random.default_rng(0)
    draws = [problem.sample_prior(rng)["coef"][0, problem.model.design.labels.index("x")] for _ in range(300)]
    assert stats.kstest(draws, stats.norm(0.5, 0.2).cdf).pvalue > 0.01


def test_tight_prior_at_zero_is_the_model_without_the_term(data):
    tight, without = mp.fit(R("y ~ x + z", {"x": mp.Gaussian(sd=1e-9)}), data), mp.fit(R("y ~ z"), data)
    assert tight.evidence().log == approx(without.evidence().log, abs=0.02)
    assert mp.fit(tight.model, data).evidence() == tight.evidence() and "term_priors={'x'" in repr(tight)


def test_named_prior_reaches_drop_terms_sensitivity_and_saved_fits(data, tmp_path):
    model = R("y ~ x + z", {"z": mp.Gaussian(sd=0.2)})
    fit = mp.fit(model, data)
    expected = fit.evidence().log - mp.fit(R("y ~ x"), data).evidence().log
    assert mp.drop_terms(model, data).table.at["z", "log_bayes_factor"] == approx(expected, abs=0.01)
    widened = fit.model.widen_prior(2, mp.fit(R("y ~ x"), data).model)
    assert widened.term_priors == {"z": mp.Gaussian(sd=0.4)} and widened.prior == fit.model.prior
    fit.save(tmp_path / "fit.nc")
    assert mp.load(tmp_path / "fit.nc").model == fit.model


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"w": mp.Gaussian(sd=1)}, "not a term.*x, z, x:z"),
        ({"Intercept": mp.Gaussian(sd=1)}, "intercept="),
        ({"x:z": mp.Gaussian(sd=1), "z:x": mp.Gaussian(sd=2)}, "twice"),
        ({"x": mp.Horseshoe()}, "Gaussian or a Laplace"),
        ({"x": 0.2}, "Gaussian or a Laplace"),
        ({"x": mp.Gaussian(sd=[1, 2])}, "for 2 coefficients"),
    ],
)
def test_invalid_named_prior_is_refused(data, priors, message):
    with pytest.raises(mp.ModelError, match=message):
        mp.fit(R("y ~ x * z", priors), data)


def test_simulated_mean_has_its_prior_predictive_distribution(data):
    result = mp.simulate_prior(R("y ~ x", mp.Gaussian(1, sd=2), noise=3), data, draws=1000, prob=0.5)
    exact = stats.norm(1 + data.x.mean(), np.sqrt(4 + 4 * data.x.mean() ** 2 + 9 / 23))
    row = result.table.loc[("y", "mean")]
    assert exact.cdf(row[["lower", "median", "upper"]].astype(float)) == approx([0.25, 0.5, 0.75], abs=0.05)
    assert row["observed"] == approx(data.y.mean()) and row["fraction_below"] == approx(
        exact.cdf(data.y.mean()), abs=0.05
    )


@pytest.mark.parametrize(
    "model",
    [
        mp.Logistic("hit ~ x + (1 | g)"),
        R("y + z ~ x"),
        R("log(y) ~ s(x, k=5)"),
        R("floor(y) ~ x", mp.Gaussian(sd=30), family="poisson"),
        mp.Proportion("hit"),
        mp.Mixture(["x", "y"], 2),
    ],
    ids=repr,
)
def test_every_kind_of_model_is_simulated_and_drawn(data, model):
    first, second = (mp.simulate_prior(model, data, draws=40) for _ in range(2))
    assert first.table.equals(second.table) and not first.table.isna().any(axis=None)
    assert len(first.plot().axes) == first.observed.shape[1] and "fraction_below" in repr(first)


def test_improper_prior_cannot_be_simulated(data):
    with pytest.raises(mp.ModelError, match="Flat"):
        mp.simulate_prior(R("y ~ x", mp.Flat()), data)
