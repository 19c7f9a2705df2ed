"""Several outputs, sequential learning, the equivalent kernel, bias and variance, and Occam's factor."""

import pickle

import numpy as np
import pandas as pd
import pytest
from oracles import compute_gaussian_posterior, ones_and
from pytest import approx
from scipy import stats

import mmlppl as mp

R = mp.Regression


@pytest.mark.parametrize("options", [{}, {"prior": mp.Gaussian(sd="evidence"), "noise": 0.5}], ids=str)
def test_several_outputs_are_independent_regressions(data, options):
    model = R("log(y) + z ~ x + g", **options)
    joint_fit, separate_fits = (
        mp.fit(model, data),
        [mp.fit(R(f"{name} ~ x + g", **options), data) for name in ("log(y)", "z")],
    )
    assert joint_fit.evidence().log == approx(sum(fit.evidence().log for fit in separate_fits))
    assert joint_fit.loo().elpd_i.values == approx(sum(fit.loo().elpd_i.values for fit in separate_fits))
    assert joint_fit.summary().loc["coef[x, z]"].to_numpy() == approx(
        separate_fits[1].summary().loc["coef[x]"].to_numpy()
    )
    prediction, separate_predictions = joint_fit.predict(data[:3]), [fit.predict(data[:3]) for fit in separate_fits]
    assert (
        approx(np.array([separate.interval().upper for separate in separate_predictions]))
        == prediction.interval().upper.T
    )
    assert prediction.logpdf(data[:3]) == approx(
        separate_predictions[0].logpdf(data.y[:3]) + separate_predictions[1].logpdf(data.z[:3])
    )
    assert mp.fit(joint_fit.model, data).summary().equals(joint_fit.summary()) and "z lower" in prediction.to_frame()
    assert mp.check(model, data).verdict == "pass"
    assert mp.fit(model, data, method="mcmc").predict(data[:3]).mean == approx(prediction.mean, rel=0.02)
    assert mp.mle(model, data).params["coef"][:, 1] == approx(mp.mle(R("z ~ x + g"), data).params["coef"])


def test_several_outputs_compare_and_average(data):
    result = mp.compare([R("y + z ~ x"), R("y + z ~ 1")], data)
    averaged = result.predict(data[:2], "stacking")
    assert averaged.cdf(averaged.quantile(0.3)) == approx(0.3) and 'Evidence: "y + z ~ x" leads' in repr(result)
    assert np.isfinite(mp.cross_validate(R("y + z ~ x"), data, 3).table).all(axis=None)


@pytest.mark.parametrize(
    ("model", "n_initial_rows"),
    [
        (R("y ~ x + z", mp.Gaussian(sd=2), noise=0.5), 1),
        (R("y ~ x", mp.NormalGamma(0, 0.1, 2, 1)), 1),
        (R("log(y) ~ rbf(x, 4) + scale(z)"), 8),
        (R("y + z ~ poly(x, 2)"), 8),
        (mp.Proportion("hit"), 1),
        (mp.Logistic("hit ~ x"), 21),
    ],
    ids=repr,
)
def test_updates_match_batch_fit(data, model, n_initial_rows):
    initial_fit = incremental = mp.fit(model, data[:n_initial_rows])
    initial_summary = initial_fit.summary()
    for row in range(n_initial_rows, 23):
        incremental = incremental.update(data[row : row + 1])
    batch_fit = mp.fit(initial_fit.model, data)
    for updated in (incremental, initial_fit.update(data[n_initial_rows:])):
        assert updated.summary().to_numpy() == approx(batch_fit.summary().to_numpy(), rel=1e-6)
        assert (updated.evidence().log, updated.loo().elpd) == approx((batch_fit.evidence().log, batch_fit.loo().elpd))
        assert not updated.predict(data).outside.any()
    assert initial_fit.summary().equals(initial_summary)


def test_initial_batch_too_small_for_defaults_is_rejected(data):
    with pytest.raises(mp.DataError, match="explicit priors"):
        mp.fit(R("y ~ x"), data[:1])
    with pytest.raises(mp.ModelError, match="explicit priors"):
        mp.fit(R("y ~ x + z"), data[:4].assign(z=1)).update(data[4:])


def test_fits_can_be_pickled(data):
    for method in ("exact", "mcmc"):
        fit = mp.fit(R("log(y) ~ bs(x, df=4) + g"), data, method)
        copy = pickle.loads(pickle.dumps(fit))
        assert copy.evidence() == fit.evidence() and copy.predict(data).logpdf(9) == approx(fit.predict(data).logpdf(9))


def test_equivalent_kernel(data):
    fit, new_data = mp.fit(R("y ~ rbf(x, 6)", mp.Gaussian(sd=3), noise=0.4), data), {"x": [1.5, 2.0, 9.0]}
    kernel, rows = mp.equivalent_kernel(fit), fit.model.design_matrix(new_data).to_numpy()
    mean, cov = compute_gaussian_posterior(
        fit.model.design_matrix(data).to_numpy(), data.y, np.zeros(7), 9 * np.eye(7), 0.4
    )
    assert kernel(new_data) @ data.y == approx(rows @ mean)
    assert 0.16 * kernel(new_data, new_data) == approx(rows @ cov @ rows.T)
    assert kernel(new_data).sum(axis=1) != approx(1, abs=1e-3)
    for noise in (0.4, None):
        flat = mp.equivalent_kernel(mp.fit(R("y ~ rbf(x, 6)", mp.Gaussian(sd=3), mp.Flat(), noise), data))
        assert flat(new_data).sum(axis=1) == approx(1)


@pytest.mark.parametrize("fixed", [True, False])
def test_bias_and_variance_match_a_simulation(fixed):
    rng, test, true_function = (
        np.random.default_rng(0),
        pd.DataFrame({"x": np.linspace(0, 1, 20)}),
        lambda t: np.sin(6 * t.x),
    )
    draw = lambda rng: {"x": np.linspace(0, 1, 15) if fixed else rng.random(15)}
    decomposition = mp.bias_variance(
        "y ~ poly(x, 4, raw=True)", true_function, draw(rng) if fixed else draw, 0.3, [0.01], test=test, datasets=3000
    )
    fits = []
    for _ in range(4000):
        x = draw(rng)["x"]
        design = np.vander(x, 5)
        fits.append(
            np.vander(test.x, 5)
            @ np.linalg.solve(design.T @ design + 0.01 * np.eye(5), design.T @ rng.normal(np.sin(6 * x), 0.3))
        )
    row, losses = (
        decomposition.table.iloc[0],
        ((np.array(fits) - true_function(test).to_numpy()) ** 2).mean(axis=1) + 0.09,
    )
    assert abs(row["expected_loss"] - losses.mean()) < 4 * 1.5 * stats.sem(losses)
    assert row["variance"] == approx(np.var(fits, axis=0).mean(), rel=0.1)
    assert row["bias_squared"] + row["variance"] + row["noise"] == approx(row["expected_loss"])


def test_occam_factor(data):
    row = mp.occam([R("y ~ x", mp.Gaussian(sd=5), noise=0.8)], data).table.iloc[0]
    design = ones_and(data.x)
    mean, cov = compute_gaussian_posterior(design, data.y, np.zeros(2), 25 * np.eye(2), 0.8)
    assert row["log_fit"] == approx(stats.norm.logpdf(data.y, design @ mean, 0.8).sum())
    assert row["log_occam_factor"] == approx(np.log(np.linalg.det(cov / 25)) / 2 - mean @ mean / 50)
    assert row["log_evidence_laplace"] == approx(row["log_evidence"], abs=1e-6)
    max_log_likelihood = stats.norm.logpdf(data.y, design @ np.linalg.lstsq(design, data.y)[0], 0.8).sum()
    assert row["log_evidence_bic"] == approx(max_log_likelihood - np.log(23))
