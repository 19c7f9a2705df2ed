"""Real data sets with externally computed results."""

import numpy as np
import pytest
from pytest import approx

import mmlppl as mp


def test_radiata_pine_normal_gamma(reference, expected):
    data, prior = reference("radiata_pine_friel_wyse.csv"), mp.NormalGamma([3000, 185], [0.06, 6], 3, 180_000)
    answers = expected["radiata_pine"]["recomputed"]["friel_wyse"]["normal_gamma_prior"]
    for column, published, key in (("x", -310.12829, "M1_x"), ("z", -301.70460, "M2_z")):
        fit = mp.fit(mp.Regression(f"y ~ center({column})", prior=prior), data)
        assert fit.evidence().log == approx(published, abs=5e-6)
        assert fit.evidence().log == approx(answers[key]["log_evidence"], abs=1e-9)
        assert fit.loo().elpd == approx(answers[key]["exact_elpd_loo"], abs=1e-8)
        assert fit.summary()["sd"][:2].to_numpy() == approx(answers[key]["posterior_sd"], rel=1e-9)


def test_radiata_pine_independent_prior(reference):
    prior, noise = mp.Gaussian([3000, 185], sd=[1000, 100]), mp.InverseGamma(3, 180_000)
    models = {name: mp.Regression(f"y ~ center({name})", prior=prior, noise=noise) for name in "xz"}
    assert mp.compare(models, reference("radiata_pine_han_carlin.csv")).bayes_factor("z", "x") == approx(
        4862.10, abs=0.005
    )


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("kidiq-kidscore_momiq", mp.Regression("kid_score ~ mom_iq", mp.Flat(), noise=mp.HalfStudentT(1, 2.5))),
        ("sblrc-blr", mp.Regression("y ~ 0 + .", mp.Gaussian(sd=10), noise=mp.HalfNormal(10))),
        (
            "kilpisjarvi_mod-kilpisjarvi",
            mp.Regression("y ~ x", mp.Gaussian(sd=1 / 30), mp.Gaussian(9.31290322580645, sd=100), mp.Flat()),
        ),
    ],
)
def test_posteriordb(reference, expected, name, model):
    entry = expected["posteriordb"]["posteriors"][name]
    exact, sampled = (mp.fit(model, reference(entry["file"]), method=method).summary() for method in ("exact", "mcmc"))
    for column in ("mean", "sd"):
        quadrature = [moments[column] for moments in entry["quadrature"].values()]
        assert exact[column].to_numpy() == approx(quadrature, rel=1e-6)
        published = np.array([moments[column] for moments in entry["reference"].values()])
        assert (np.abs(sampled[column] - published) < 4 * np.hypot(sampled[f"mcse_{column}"], exact["sd"] / 100)).all()


def test_waic_matches_r(reference, expected):
    waic, answers = mp.waic(reference("loglik_400x30.csv")), expected["loo_waic"]["recomputed"]
    assert (waic.elpd, waic.se, waic.p) == approx((-52.87400, 5.61438, 4.11178), abs=1e-5)
    assert waic.elpd_i.values == approx(answers["pointwise_elpd_waic"], abs=1e-10)


@pytest.mark.parametrize("name", ["Norris", "Pontius", "Longley", "Filip", *(f"Wampler{i}" for i in range(1, 6))])
def test_nist_certified_values(reference, expected, name):
    entry = expected["nist_strd"]["sets"][name]
    terms = f"poly(x, {entry['polynomial_degree']}, raw=True)" if entry["polynomial_degree"] else "."
    model = mp.Regression(f"y ~ {terms}", prior=mp.Flat(), noise=entry["certified_residual_sd"] or 1.0)
    summary = mp.fit(model, reference(entry["file"])).summary()
    assert summary["mean"].to_numpy() == approx(
        entry["certified_coef"], rel=10**-5.5 if name == "Wampler5" else 1e-7, abs=0
    )
    if entry["certified_residual_sd"]:
        assert summary["sd"].to_numpy() == approx(entry["certified_coef_sd"], rel=1e-7, abs=0)


@pytest.mark.parametrize(("extra", "key", "published"), [([], "M1", -257.232), (["age"], "M2", -259.858)])
def test_pima(reference, expected, extra, key, published):
    terms = " + ".join(f"scale({name})" for name in ["npreg", "glu", "bmi", "ped", *extra])
    fit = mp.fit(mp.Logistic(f"type ~ {terms}", prior=mp.Gaussian(sd=10)), reference("pima.csv"))
    assert fit.evidence().log == approx(published, abs=0.01) and fit.evidence().reliable
    answers = expected["pima"]["recomputed"]["prior_precision_0.01"][key]
    assert fit.evidence("laplace").log == approx(answers["laplace_log_evidence"], abs=1e-3)


@pytest.mark.parametrize(
    ("key", "scale"), [("lambda_fixed_0.237", 1 / 0.237), ("lambda_gamma_hyperprior", mp.InverseGamma(1, 1.78))]
)
def test_bayesian_lasso(reference, expected, key, scale):
    data = reference("diabetes.csv")
    centred = data.drop(columns="y") - data.drop(columns="y").mean()
    model = mp.Regression("y ~ .", mp.Laplace(scale, times_noise=True), mp.Flat(), mp.Jeffreys())
    fit = mp.fit(model, (centred / np.linalg.norm(centred, axis=0)).assign(y=data.y), draws=4000)
    answers, summary = expected["diabetes_lasso"]["recomputed"][key], fit.summary()
    for name in [*centred, "sigma"]:
        row, gibbs = summary.loc["noise_sd" if name == "sigma" else f"coef[{name}]"], answers[name]
        for column in ("mean", "sd"):
            assert abs(row[column] - gibbs[column]) < 4 * np.hypot(row[f"mcse_{column}"], gibbs["median_mc_se"] + 0.005)
    if "lambda" in answers:
        assert np.median(1 / fit.idata["posterior"]["coef_sd"]) == approx(0.2771, abs=0.005)


@pytest.mark.parametrize(
    ("k", "covariance", "log_evidence"),
    [(2, "tied", -239.760), (2, "full", -232.879), (3, "tied", -226.814), (3, "full", -226.790)],
)
def test_galaxies(reference, k, covariance, log_evidence):
    model = mp.Mixture("velocity", k, covariance, mp.Gaussian(20, sd=10), mp.InverseGamma(3, 20), mp.Dirichlet(1))
    for seed in range(5):
        evidence = mp.fit(model, reference("galaxies.csv") / 1000, seed=seed).evidence()
        assert evidence.reliable and abs(evidence.log - log_evidence) < min(0.05, 3.5 * np.hypot(evidence.se, 0.002))


def test_posteriordb_mixture(reference, expected):
    entry = expected["posteriordb"]["posteriors"]["low_dim_gauss_mix-low_dim_gauss_mix"]
    model = mp.Mixture("y", 2, means=mp.Gaussian(sd=2), scales=mp.HalfNormal(2), weights=mp.Dirichlet(5))
    fit = mp.fit(model, reference(entry["file"]))
    means, covariances, weights = (
        fit.idata["posterior"][n].values.reshape(4000, 2) for n in ("means", "covariances", "weights")
    )
    draws = np.column_stack([means, np.sqrt(covariances), weights[:, 0]])
    for samples, published in zip(draws.T, entry["reference"].values(), strict=True):
        error = published["sd"] * np.sqrt(1 / fit.diagnostics.ess + 1e-4)
        assert abs(samples.mean() - published["mean"]) < 4 * error and abs(samples.std() - published["sd"]) < 5 * error


def test_old_faithful(reference):
    fit = mp.fit(mp.Mixture(["eruptions", "waiting"], 2), reference("faithful.csv"))
    assert fit.summary()["r_hat"].max() <= 1.01
    assert fit.maximize_likelihood().log_likelihood == approx(-1130.264, abs=5e-4)
