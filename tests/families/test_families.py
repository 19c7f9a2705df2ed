"""The Laplace prior, logistic regression and the proportion, against brute force."""

import numpy as np
import pandas as pd
import pytest
from oracles import ones_and, z_scores
from pytest import approx
from scipy import stats
from scipy.special import betaln, expit, log_expit, logsumexp

import mmlppl as mp


def integrate_on_grid(log_prior, log_likelihood, first, second):
    """A dense grid: the points, the pointwise log likelihood, the log weights and the log evidence."""
    points = np.stack(np.meshgrid(first, second), axis=-1).reshape(-1, 2)
    pointwise = log_likelihood(points)
    joint = log_prior(points).sum(axis=1) + pointwise.sum(axis=1)
    return (
        points,
        pointwise,
        joint - logsumexp(joint),
        logsumexp(joint) + np.log(np.diff(first)[0] * np.diff(second)[0]),
    )


@pytest.mark.parametrize(("prior", "density"), [(mp.Gaussian(sd=2), stats.norm(0, 2)), (mp.Laplace(1), stats.laplace)])
def test_logistic_matches_a_grid(data, prior, density):
    design, signs = ones_and(data.x), 2 * data.hit.to_numpy() - 1
    axes = np.linspace(-20, 10, 1201), np.linspace(-3, 9, 601)
    points, pointwise, weights, log_evidence = integrate_on_grid(
        density.logpdf, lambda p: log_expit(signs * (p @ design.T)), *axes
    )
    exact, sampled = (mp.fit(mp.Logistic("hit ~ x", prior), data, method=method) for method in ("exact", "auto"))
    assert exact.evidence().log == approx(log_evidence, abs=3e-4)
    assert exact.summary()["mean"].to_numpy() == approx(np.exp(weights) @ points, abs=5e-4)
    assert exact.loo().elpd_i.values == approx(-logsumexp(weights[:, None] - pointwise, axis=0), abs=5e-4)
    assert abs(sampled.evidence().log - log_evidence) < 4 * sampled.evidence().se
    assert np.abs(z_scores(sampled.summary(), exact.summary())).max() < 4
    probability = expit(points @ [1, 3.5])
    mean = np.exp(weights) @ probability
    for fit, tolerance in ((exact, 1e-3), (sampled, 0.015)):
        prediction = fit.predict({"x": [3.5]})
        assert (prediction.mean[0], prediction.sd[0]) == approx((mean, np.sqrt(mean * (1 - mean))), abs=tolerance)
        assert prediction.epistemic_sd[0] == approx(np.sqrt(np.exp(weights) @ (probability - mean) ** 2), abs=tolerance)
        assert np.exp(prediction.logpdf([False, True])) == approx([1 - mean, mean], abs=tolerance)
        assert np.exp(weights) @ (probability < prediction.interval(0.8).lower[0]) == approx(0.1, abs=3 * tolerance)


def test_laplace_regression_matches_a_grid_and_repairs_loo():
    """Twenty rows, one of them a high-leverage outlier."""
    rng = np.random.default_rng(1)
    x = np.append(rng.normal(size=19), 9)
    y = np.append(0.3 + 0.8 * x[:19] + rng.normal(0, 0.5, 19), -3)
    axes = np.linspace(-2, 2, 801), np.linspace(-1.5, 2.5, 801)
    likelihood = lambda p: stats.norm.logpdf(y, p @ ones_and(x).T, 0.5)
    _, pointwise, weights, log_evidence = integrate_on_grid(stats.laplace(0, 0.7).logpdf, likelihood, *axes)
    loo = -logsumexp(weights[:, None] - pointwise, axis=0)
    model = mp.Regression("y ~ x", mp.Laplace(0.7), noise=0.5)
    exact, sampled = (mp.fit(model, {"x": x, "y": y}, method=method) for method in ("exact", "mcmc"))
    assert exact.evidence().log == approx(log_evidence, abs=2e-4)
    assert exact.loo().elpd_i.values == approx(loo, abs=1e-3)
    assert 19 in sampled.pointwise.repaired and sampled.loo().elpd_i.values == approx(loo, abs=0.12)
    assert any("refitted without row" in note and "19" in note for note in mp.compare([sampled]).notes)


@pytest.mark.parametrize("coding", [(0, 1), ("no", "yes"), (-1, 1), (1.0, 2.0)])
def test_fit_is_invariant_to_outcome_coding(data, coding):
    boolean_fit = mp.fit(mp.Logistic("hit ~ x"), data)
    coded_fit = mp.fit(mp.Logistic("hit ~ x"), data.assign(hit=np.where(data.hit, coding[1], coding[0])))
    assert coded_fit.summary().equals(boolean_fit.summary())
    assert coded_fit.predict(data[:2]).logpdf(list(coding)) == approx(boolean_fit.predict(data[:2]).logpdf([0, 1]))


def test_logistic_maximum_likelihood_matches_scikit_learn(data):
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss

    columns = data[["x", "z"]]
    sklearn_fit = LogisticRegression(alpha=0, tol=1e-12, max_iter=9999).fit(columns, data.hit)
    deviance = 2 * log_loss(data.hit, sklearn_fit.predict_proba(columns), normalize=False)
    row = mp.compare([mp.Logistic("hit ~ x + z")], data).table.iloc[0]
    assert (row["aic"], row["bic"]) == approx((deviance + 6, deviance + 3 * np.log(23)), abs=1e-6)


@pytest.mark.parametrize("prior", [None, mp.Gaussian(sd=10), mp.Laplace(2)])
def test_separated_classes(data, prior):
    data["hit"] = data.x > 2.5
    result = mp.compare({"split": mp.Logistic("hit ~ x", prior), "mean": mp.Logistic("hit ~ 1")}, data)
    assert np.isfinite(result.fits["split"].summary()).all(axis=None) and result.bayes_factor("split", "mean") > 10
    assert result.table.loc["split", ["aic", "bic"]].isna().all() and "separated" in repr(result)
    with pytest.raises(mp.ModelError, match="separated"):
        mp.fit(mp.Logistic("hit ~ x", mp.Flat()), data)


def test_three_outcomes_are_rejected(data):
    with pytest.raises(mp.DataError, match="g must take two values, but takes 3"):
        mp.fit(mp.Logistic("g ~ x"), data)


def test_proportion_is_a_beta():
    flips = pd.DataFrame({"side": list("HTHHHTH")}).astype(pd.CategoricalDtype(["T", "H"]))
    fit, posterior = mp.fit(mp.Proportion("side", mp.Beta(2, 3)), flips), stats.beta(7, 5)
    assert fit.summary().loc["p"].to_numpy() == approx([posterior.mean(), posterior.std(), *posterior.interval(0.89)])
    assert fit.evidence().log == approx(stats.betabinom.logpmf(5, 7, 2, 3) - np.log(21))
    assert fit.loo().elpd_i.values[:2] == approx([betaln(7, 5) - betaln(6, 5), betaln(7, 5) - betaln(7, 4)])
    penalty = posterior.expect(lambda p: np.log(p) ** 2) - posterior.expect(np.log) ** 2
    assert fit.waic().elpd_i.values[0] == approx(np.log(7 / 12) - penalty)
    assert np.exp(fit.predict(flips[:2]).logpdf(["H", "T"])) == approx([7 / 12, 5 / 12])
    assert np.ravel(fit.predict(flips[:1]).interval(0.5)) == approx(posterior.interval(0.5))


@pytest.mark.parametrize("method", ["exact", "mcmc"])
def test_proportion_quantile_validates_probability(method):
    prediction = mp.fit(mp.Proportion("hit"), {"hit": [1, 1, 0]}, method).predict()
    with pytest.raises(mp.ModelError, match="between 0 and 1"):
        prediction.quantile(95)
