"""s(x, period=)."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats
from scipy.special import logsumexp

import mmlppl as mp


def compute_curve(hour):
    return np.exp(np.sin(2 * np.pi * hour / 24))


_rng = np.random.default_rng(0)
TABLE = pd.DataFrame({"hour": _rng.uniform(0, 72, 120), "g": list("ab") * 60})
TABLE["y"] = compute_curve(TABLE.hour) + _rng.normal(0, 0.2, 120)


def test_prediction_repeats_and_follows_the_curve(tmp_path):
    fit, hours = mp.fit(mp.Regression("y ~ s(hour, period=24)"), TABLE), np.linspace(0, 24, 25)
    prediction = fit.predict({"hour": hours})
    assert np.abs((prediction.mean - compute_curve(hours)) / prediction.epistemic_sd).max() < 3
    assert prediction.epistemic_sd.max() < 0.1
    assert not fit.predict({"hour": [-5, 500]}).outside.any()
    fit.save(tmp_path / "fit.nc")
    assert mp.load(tmp_path / "fit.nc").predict({"hour": hours - 240}).mean == approx(prediction.mean)


def test_evidence_matches_a_gaussian_process():
    """A penalty on f″ over a circle has the covariance -B₄(lag), with B₄ the fourth Bernoulli polynomial."""
    lags = np.abs(np.subtract.outer(*[TABLE.hour.to_numpy()] * 2)) / 24 % 1
    centring = np.eye(120) - 1 / 120
    kernel = centring @ (1 / 30 - lags**2 * (1 - lags) ** 2) @ centring
    kernel /= kernel.diagonal().mean()
    log_scales = np.linspace(-3, 5, 161)
    scales = np.exp(log_scales)
    log_joint = [
        stats.multivariate_normal(cov=4 + 0.04 * (np.eye(120) + s**2 * kernel)).logpdf(TABLE.y) for s in scales
    ]
    log_joint += stats.t(3, scale=2).logpdf(scales) + np.log(2) + log_scales
    arguments = {"intercept": mp.AtMeans(0, 2), "noise": 0.2, "smooth_sd": mp.HeavyTailed(2, 3)}
    fit = mp.fit(mp.Regression("y ~ s(hour, period=24, k=120)", **arguments), TABLE)
    assert fit.evidence().log == approx(logsumexp(log_joint) + np.log(0.05), abs=0.02)


def test_evidence_does_not_depend_on_origin_or_units():
    hours = mp.fit(mp.Regression("y ~ s(hour, period=24)"), TABLE)
    minutes = mp.fit(mp.Regression("y ~ s(t, period=1440)"), TABLE.assign(t=60 * TABLE.hour + 1234))
    assert minutes.evidence().log == approx(hours.evidence().log, abs=1e-6)


def test_trend_and_cycle_are_tested_separately():
    table = mp.drop_terms(mp.Regression("y ~ hour + s(hour, period=24, by=g)"), TABLE).table
    assert table.loc["hour", "log_bayes_factor"] < 0 and table.loc["s(hour, period=24, by=g)", "log_bayes_factor"] > 50


def test_critique_keeps_the_period():
    table = TABLE.assign(y=TABLE.y + np.sin(5 * 2 * np.pi * TABLE.hour / 24))
    critique = mp.fit(mp.Regression("y ~ s(hour, period=24, k=4)"), table).critique()
    assert critique.verdict != "pass" and "s(hour, period=24" in str(critique).split("mp.Regression")[1]


@pytest.mark.parametrize(
    ("period", "message"), [(0, "period must be"), ("'day'", "period must be"), (1, "in the variable's units")]
)
def test_invalid_period_is_refused(period, message):
    with pytest.raises(ValueError, match=message):
        mp.fit(mp.Regression(f"y ~ s(floor(hour), period={period})"), TABLE)
