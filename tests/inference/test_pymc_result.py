"""``fit`` of a PyMC model, against a conjugate model's closed forms."""

import numpy as np
import pymc as pm
import pytest
from pytest import approx
from scipy import special, stats

import mmlppl as mp

COUNTS = np.array([3, 1, 4, 1, 5, 2, 6])
PRIOR, POSTERIOR = stats.gamma(2, scale=1 / 0.7), stats.gamma(2 + 22, scale=1 / 7.7)


def build_model():
    with pm.Model(coords={"hours": [0.5, 2.0]}) as model:
        rate = pm.Gamma("rate", 2, 0.7)
        pm.Deterministic("total", rate * np.array([0.5, 2.0]), dims="hours")
        pm.Deterministic("mean wait", 1 / rate)
        pm.Poisson("count", rate, observed=COUNTS)
    return model


@pytest.fixture(scope="module")
def fit():
    return mp.fit(build_model())


def test_summary_has_free_variables_and_deterministics(fit):
    summary = fit.summary()
    assert summary.index.tolist() == ["rate", "mean wait", "total[0.5]", "total[2.0]"]
    expected = [POSTERIOR.mean(), 7.7 / 23, POSTERIOR.mean() / 2, POSTERIOR.mean() * 2]
    assert (abs(summary["mean"] - expected) < 4 * summary["mcse_mean"]).all()
    assert fit.idata["log_likelihood"]["count"].values[0, 0] == approx(
        stats.poisson.logpmf(COUNTS, fit.idata["posterior"]["rate"].values[0, 0])
    )


def test_hypotheses_match_the_gamma_distributions(fit):
    table = fit.test_hypothesis(["mean wait < 0.3", "rate == 2.5"]).table
    log_odds = special.logit(POSTERIOR.sf(1 / 0.3)) - special.logit(PRIOR.sf(1 / 0.3))
    expected = [log_odds, POSTERIOR.logpdf(2.5) - PRIOR.logpdf(2.5)]
    assert (abs(table["log_bayes_factor"] - expected) < 4 * table["log_bayes_factor_se"]).all()


def test_scores_reach_comparisons_and_tables(fit):
    log_evidence = stats.poisson.logpmf(COUNTS, 3).sum() + PRIOR.logpdf(3) - POSTERIOR.logpdf(3)
    loo = stats.nbinom.logpmf(COUNTS, 24 - COUNTS, 6.7 / 7.7).sum()
    fits = {"own": fit, "declared": mp.fit(mp.Regression("count ~ 1", family="poisson"), {"count": COUNTS})}
    compared, tabulated = mp.compare(fits).table.loc["own"], mp.tabulate_fits(fits).numbers["own", "estimate"]
    assert [compared["log_evidence"], tabulated["Log evidence"]] == approx([log_evidence] * 2, abs=0.02)
    assert [compared["elpd_loo"], tabulated["ELPD (LOO)"]] == approx([loo] * 2, abs=0.1)


def test_plot_and_report(fit, tmp_path):
    assert fit.plot("total").axes[0].lines[0].get_ydata() == approx(POSTERIOR.median() * np.array([0.5, 2]), rel=0.03)
    fit.report(tmp_path / "fit.html")
    assert "rate ~ Gamma" in (tmp_path / "fit.html").read_text() and "No-U-Turn" in fit.describe_methods()


def test_regression_calls_are_refused(fit):
    for call in (fit.predict, fit.critique, lambda: fit.effect("x"), lambda: fit.save("fit.nc")):
        with pytest.raises(mp.ModelError, match="this fit is of a PyMC model"):
            call()
    with pytest.raises(mp.ModelError, match="holds its own data"):
        mp.fit(build_model(), {"count": COUNTS})


def test_ordered_prior_gets_no_bayes_factor():
    with pm.Model() as model:
        means = pm.Normal("means", 0, 2, shape=2, transform=pm.distributions.transforms.ordered)
        pm.Normal("y", means, 1, observed=[-1, 1.5])
    result = mp.fit(model).test_hypothesis("means[0] < -1")
    assert np.isnan(result.table["log_bayes_factor"].item()) and "ordered" in result.notes[0]
