import numpy as np
import pandas as pd
import pymc as pm
import pytest
from oracles import z_scores
from pytest import approx
from scipy import stats

import mmlppl as mp
from mmlppl.likelihoods import StudentT

COV = [[9.0, -1.0], [-1.0, 2.0]]
MODELS = [
    mp.Regression("y ~ 1"),
    mp.Regression("log(y) ~ x * g"),
    mp.Regression("y ~ 0 + g + x"),
    mp.Regression("y ~ 0 + x"),
    mp.Regression("y ~ x + z", intercept=mp.Gaussian(5, sd=2)),
    mp.Regression("y ~ x + z", intercept=mp.Flat(), noise=mp.Flat()),
    mp.Regression("y ~ rbf(x, 30)", mp.Gaussian(sd=mp.HalfNormal(3)), noise=mp.InverseGamma(2, 1)),
    mp.Regression("y ~ x", mp.Gaussian([5, 1], cov=COV), noise=0.7),
    mp.Regression("y ~ x", mp.Gaussian(sd=mp.InverseGamma(3, 2), cov=COV), noise=mp.Jeffreys()),
    mp.Regression("y ~ x + z", mp.Gaussian(sd=[1, 2]), mp.AtMeans(10, 3)),
    mp.Regression("y ~ x + z", mp.Gaussian(0.5, sd=1), mp.Flat()),
    mp.Regression("y ~ x", mp.NormalGamma([5, 1], COV, 2, 1)),
    mp.Regression("y ~ x + z", mp.NormalGamma(0, 0.5, 2, 1), mp.Gaussian(sd=9)),
    mp.Regression("y ~ x * z", mp.Flat(), noise=mp.Jeffreys()),
    mp.Regression("y ~ x", mp.Flat(), mp.Gaussian(7, sd=1)),
    mp.Regression("y ~ x + z", mp.Gaussian(sd="evidence"), noise="evidence"),
    mp.Regression("y ~ poly(I(x + 2000), 7, raw=True)"),
    mp.Regression("y ~ x", mp.Laplace(0.2), noise=2.0),
    mp.Regression("y ~ 0 + z", mp.Laplace(mp.HalfNormal(1), times_noise=True)),
    mp.Regression("y ~ z", mp.Laplace(0.05), mp.Flat(), mp.Jeffreys()),
    mp.Logistic("hit ~ x"),
    mp.Logistic("hit ~ x", mp.Gaussian(sd=3)),
    mp.Logistic("hit ~ z", mp.Laplace(0.5), mp.Flat()),
    mp.Logistic("hit ~ x", mp.Flat()),
    mp.Proportion("hit", mp.Beta(0.5, 2)),
]


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_nuts_passes_the_check_under_every_prior(data, model):
    result = mp.check(model, data)
    assert result.verdict == "pass", result
    statistics = set(result.table["statistic"])
    assert {"mean", "sd", "share below q5%", "PSIS"} <= statistics
    assert ("log density" in statistics) != isinstance(model, mp.Logistic | mp.Proportion), (
        "only a fast form has a second density"
    )
    assert ("bridge" in statistics) == ("Flat" not in repr(model) and "Jeffreys" not in repr(model))


def test_a_sampled_fit_agrees_with_the_exact_one_and_repeats(data):
    model = mp.Regression("y ~ x + g")
    exact, sampled = mp.fit(model, data), mp.fit(model, data, method="mcmc", seed=5)
    assert (exact.method, sampled.method) == ("exact", "mcmc")
    assert np.abs(z_scores(sampled.summary(), exact.summary())).max() < 4
    assert sampled.diagnostics.r_hat < 1.01 and sampled.diagnostics.divergences == 0 and "R-hat" in repr(sampled)
    actual, expected = sampled.predict(data[:4]), exact.predict(data[:4])
    assert (np.abs(actual.mean - expected.mean) < 4 * expected.epistemic_sd / np.sqrt(sampled.diagnostics.ess)).all()
    assert actual.to_frame().to_numpy(float) == approx(expected.to_frame().to_numpy(float), abs=0.04)
    assert sampled.summary().equals(mp.fit(model, data, method="mcmc", seed=5).summary())
    assert not sampled.summary().equals(mp.fit(model, data, method="mcmc", seed=6).summary())


def test_idata_is_compatible_with_arviz(data):
    import arviz_stats as az

    fit = mp.fit(mp.Regression("y ~ x"), data, method="mcmc", draws=600, chains=3)
    assert fit.idata["posterior"]["coef"].shape == (3, 600, 2)
    expected = az.summary(fit.idata, round_to="none")
    assert list(expected.index) == list(fit.summary().index)
    actual = fit.summary().drop(columns="p_positive")
    assert expected[actual.columns].to_numpy(float) == approx(actual.to_numpy(), rel=1e-6)
    assert fit.loo().elpd == approx(az.loo(fit.idata).elpd, abs=0.02)
    assert mp.waic(fit.idata).elpd == approx(fit.waic().elpd)


def test_an_exact_fits_draws_pass_the_check(data):
    fit = mp.fit(mp.Regression("y ~ poly(z, 3)"), data, draws=10_000)
    assert mp.check(fit.model, data, fit.idata).verdict == "pass"


def test_too_few_draws_are_reported(data):
    with pytest.warns(mp.SamplingWarning, match="not converged"):
        fit = mp.fit(mp.Regression("y ~ x"), data, method="mcmc", draws=50)
    assert "Do not trust" in repr(fit) and not fit.evidence().reliable


@pytest.mark.parametrize("model", [mp.Regression("y ~ x + g"), mp.Logistic("hit ~ x", mp.Gaussian(sd=3))], ids=repr)
def test_the_textbook_form_is_an_ordinary_pymc_model(data, model):
    with model.to_pymc(data) as textbook:
        idata = pm.sample(chains=4, random_seed=1, progressbar=False, target_accept=0.95)
        pm.compute_log_likelihood(idata, progressbar=False)
        assert idata["log_likelihood"]["y"].shape == (4, 1000, 23)
        assert idata["posterior"]["coef"].dims == ("chain", "draw", "term")
        assert mp.check(model, data, idata).verdict == "pass"
        rows = mp.fit(model, data).model.design_matrix(data[:5])
        pm.set_data({"X": rows.to_numpy()})
        predictive = pm.sample_posterior_predictive(idata, textbook, predictions=True, random_seed=1, progressbar=False)
    exact = mp.fit(model, data, method="exact").predict(data[:5])
    assert (np.abs(predictive["predictions"]["y"].mean(("chain", "draw")) - exact.mean) < 5 * exact.sd / 40).all()


def test_textbook_form_converges_on_raw_polynomials_under_a_flat_prior():
    rng = np.random.default_rng(0)
    years = rng.uniform(1990, 2020, 80)
    table = {"x": years, "y": rng.poisson(np.exp(1 + np.sin((years - 1990) / 10)))}
    assert mp.check(mp.Regression("y ~ poly(x, 3, raw=True)", mp.Flat(), family="poisson"), table).verdict == "pass"


def test_textbook_form_weighs_both_modes_of_a_student_t_posterior():
    y, levels = np.concatenate([np.linspace(-5.3, -4.7, 10), np.linspace(4.7, 5.3, 10)]), np.arange(-9, 9, 0.005)
    joint = np.exp(stats.t(1, levels[:, None], 0.3).logpdf(y).sum(axis=1) + stats.norm(3, 5).logpdf(levels))
    model = mp.Regression("y ~ 1", mp.Gaussian(3, sd=5), noise=0.3, family=StudentT(1))
    fit = mp.fit(model, {"y": y}, method="mcmc")
    assert fit.evidence().log == approx(np.log(joint.sum() * 0.005), abs=0.02)
    assert fit.summary()["mean"].iloc[0] == approx(joint @ levels / joint.sum(), abs=0.3)


def test_correlated_columns_need_few_leapfrog_steps():
    rng = np.random.default_rng(0)
    columns = np.cumsum(rng.normal(size=(2000, 12)), axis=1) + 100
    frame = pd.DataFrame(columns).add_prefix("x").assign(y=columns[:, 3] + rng.normal(size=2000))
    fit = mp.fit(mp.Regression("y ~ ."), frame, method="mcmc")
    assert fit.summary()["ess_bulk"].min() > 2000 and fit.idata["sample_stats"]["n_steps"].mean() < 12
