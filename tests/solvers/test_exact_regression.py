import subprocess
import sys

import mpmath
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import (
    compute_gaussian_posterior,
    compute_loo_by_deletion,
    half_normal,
    half_t,
    inverse_gamma,
    log_marginal,
    ones_and,
)
from pytest import approx
from scipy import integrate, optimize, stats

import mmlppl as mp
from mmlppl.solvers.factor import Factor

MEAN = np.array([4.0, 1.0, -0.5])
COV = np.array([[9.0, -1.0, 0.4], [-1.0, 2.0, 0.3], [0.4, 0.3, 0.7]])


@pytest.mark.parametrize(
    ("prior", "cov"),
    [
        (mp.Gaussian(MEAN, sd=1.7), 1.7**2 * np.eye(3)),
        (mp.Gaussian(MEAN, sd=[3, 0.4, 2]), np.diag([9, 0.16, 4])),
        (mp.Gaussian(MEAN, cov=COV), COV),
    ],
)
def test_known_scales_match_scipy(data, prior, cov):
    design, y = ones_and(data.x, data.z), data.y.to_numpy()
    fit = mp.fit(mp.Regression("y ~ x + z", prior=prior, noise=0.3), data)
    marginal = stats.multivariate_normal(design @ MEAN, design @ cov @ design.T + 0.09 * np.eye(len(y)))
    assert fit.evidence().log == approx(marginal.logpdf(y), abs=1e-9)
    mean, covariance = compute_gaussian_posterior(design, y, MEAN, cov, 0.3)
    summary, sds = fit.summary(), np.sqrt(np.diag(covariance))
    assert list(summary.index) == ["coef[Intercept]", "coef[x]", "coef[z]"]
    assert (
        approx(np.array([mean, sds, *stats.norm(mean, sds).interval(0.89)]), abs=1e-9)
        == summary.drop(columns="p_positive").to_numpy().T
    )

    new_row, prediction = np.array([1, 5.0, 0.5]), fit.predict({"x": [5.0], "z": [0.5]})
    predictive = stats.norm(new_row @ mean, np.sqrt(new_row @ covariance @ new_row + 0.09))
    assert (prediction.mean[0], prediction.sd[0], prediction.aleatoric_sd[0]) == approx(
        (predictive.mean(), predictive.std(), 0.3)
    )
    assert prediction.epistemic_sd[0] == approx(np.sqrt(new_row @ covariance @ new_row))
    assert prediction.logpdf([9.0, 40.0]) == approx(predictive.logpdf([9.0, 40.0]), abs=1e-8)
    assert np.ravel(prediction.interval(0.95)) == approx(predictive.interval(0.95), abs=1e-9)


@pytest.mark.parametrize("precision", [0.3, [0.1, 2, 0.5], np.linalg.inv(COV)])
def test_normal_gamma_is_student_t(data, precision):
    design, y = ones_and(data.x, data.z), data.y.to_numpy()
    matrix = precision if np.ndim(precision) == 2 else np.eye(3) * precision
    fit = mp.fit(mp.Regression("y ~ x + z", prior=mp.NormalGamma(MEAN, precision, 2.5, 0.8)), data)

    def compute_log_marginal(rows, values):
        shape = 0.8 / 2.5 * (rows @ np.linalg.solve(matrix, rows.T) + np.eye(len(rows)))
        return stats.multivariate_t(rows @ MEAN, shape, df=5).logpdf(values)

    log_evidence = compute_log_marginal(design, y)
    assert fit.evidence().log == approx(log_evidence, abs=1e-9)
    loo = [log_evidence - compute_log_marginal(np.delete(design, i, 0), np.delete(y, i)) for i in range(len(y))]
    assert fit.loo().elpd_i.values == approx(loo, abs=1e-9)
    extreme_values = [8.0, 11.0, 30.0, -500.0, 1e5]  # the last are explained only by a noise sd far off the grid
    predictive = [
        compute_log_marginal(np.vstack([design, [1, 2, -1]]), np.append(y, value)) - log_evidence
        for value in extreme_values
    ]
    assert fit.predict({"x": [2], "z": [-1]}).logpdf(extreme_values) == approx(predictive, abs=1e-8)


def test_flat_and_jeffreys_give_the_classical_intervals(data):
    fit = mp.fit(mp.Regression("y ~ x", prior=mp.Flat(), noise=mp.Jeffreys()), data)
    least_squares, df = stats.linregress(data.x, data.y), len(data) - 2
    slope, noise = fit.summary(0.95).loc["coef[x]"], fit.summary(0.95).loc["noise_sd"]
    assert slope.to_numpy()[2:4] == approx(
        stats.t(df, least_squares.slope, least_squares.stderr).interval(0.95), abs=1e-9
    )
    assert slope["sd"] == approx(stats.t(df, scale=least_squares.stderr).std(), abs=1e-9)
    rss = ((data.y - least_squares.intercept - least_squares.slope * data.x) ** 2).sum()
    assert noise.to_numpy()[2:4] == approx(np.sqrt(rss / stats.chi2(df).ppf([0.975, 0.025])), rel=1e-4)
    with pytest.raises(mp.ModelError, match="improper"):
        fit.evidence()
    reduced_fit = mp.fit(fit.model, data.iloc[1:])
    assert fit.loo().elpd_i.values[0] == approx(reduced_fit.predict(data.iloc[:1]).logpdf(data.y[0])[0], abs=1e-9)


SHARED = mp.PerTerm(mp.HalfStudentT(4, 2.5))
SCALES = {
    "known": (0.9, 0.9),
    "half-normal": (mp.HalfNormal(1.5), half_normal(1.5)),
    "half-t": (mp.HalfStudentT(3, 0.7), half_t(3, 0.7)),
    "inverse gamma": (mp.InverseGamma(2, 0.6), inverse_gamma(2, 0.6)),
}


@pytest.mark.parametrize("has_intercept_prior", [False, True])
@pytest.mark.parametrize(
    ("scale", "noise"),
    [("known", "half-t"), ("half-normal", "known"), ("half-t", "inverse gamma"), ("inverse gamma", "half-normal")],
)
def test_quadrature_and_loo_match_brute_force(data, scale, noise, has_intercept_prior):
    data.loc[3, "y"] += 25  # so influential that its absence moves the noise off the grid
    design, y = ones_and(data.x, data.z), data.y.to_numpy()
    intercept = mp.Gaussian(5, sd=2.5) if has_intercept_prior else None
    model = mp.Regression("y ~ x + z", mp.Gaussian(0.2, sd=SCALES[scale][0]), intercept, SCALES[noise][0])
    scaled_columns = design[:, int(has_intercept_prior) :]
    mean, fixed = (
        0.2 * scaled_columns.sum(axis=1) + 5 * has_intercept_prior,
        np.full((len(y), len(y)), 2.5**2 * has_intercept_prior),
    )
    oracle = (y, mean, fixed, scaled_columns @ scaled_columns.T, SCALES[scale][1], SCALES[noise][1])
    fit = mp.fit(model, data)
    assert fit.evidence().log == approx(log_marginal(*oracle), abs=1e-5)
    assert fit.loo().elpd_i.values[[0, 3, 22]] == approx(compute_loo_by_deletion(*oracle, [0, 3, 22]), abs=1e-5)


def test_shared_scale_matches_documented_prior(data):
    y, sd = data.y.to_numpy(), data.y.std()
    standardised = stats.zscore(data[["x", "z"]].to_numpy())
    levels = pd.get_dummies(data.g).to_numpy(float)
    levels = (levels - levels.mean(axis=0)) / np.sqrt(levels.var(axis=0).sum())
    scaled = standardised @ standardised.T + levels @ levels.T
    oracle = (y, np.full(23, y.mean()), np.full((23, 23), (2.5 * sd) ** 2), scaled, half_t(4, 2.5 * sd), half_t(4, sd))
    fit = mp.fit(mp.Regression("y ~ x + z + g", mp.PerTerm(mp.HalfStudentT(4, 2.5 * sd))), data)
    assert fit.evidence().log == approx(log_marginal(*oracle), abs=1e-5)
    assert fit.loo().elpd_i.values[[1, 20]] == approx(compute_loo_by_deletion(*oracle, [1, 20]), abs=1e-5)


def test_more_columns_than_rows_and_collinear_columns():
    rng = np.random.default_rng(3)
    columns = rng.normal(2, 1, (9, 14))
    columns[:, 1], columns[:, 2] = 2 * columns[:, 0], 7
    y = columns[:, 3] + rng.normal(0, 0.3, 9)
    frame = pd.DataFrame(columns).add_prefix("x").assign(y=y)
    model = mp.Regression("y ~ .", mp.Gaussian(sd=mp.HalfNormal(1)), mp.Gaussian(1, sd=2), mp.InverseGamma(2, 0.2))
    oracle = (y, np.ones(9), np.full((9, 9), 4.0), columns @ columns.T, half_normal(1), inverse_gamma(2, 0.2))
    assert mp.fit(model, frame).evidence().log == approx(log_marginal(*oracle), abs=1e-5)
    assert mp.fit(model, frame).loo().elpd_i.values[:3] == approx(compute_loo_by_deletion(*oracle, range(3)), abs=1e-5)

    known = mp.fit(mp.Regression("y ~ .", prior=mp.Gaussian(sd=0.6), noise=0.3), frame).summary()
    mean, covariance = compute_gaussian_posterior(ones_and(*columns.T), y, np.zeros(15), 0.36 * np.eye(15), 0.3)
    assert approx(np.array([mean, np.sqrt(np.diag(covariance))]), abs=1e-9) == known[["mean", "sd"]].to_numpy().T

    default = mp.fit(mp.Regression("y ~ .", SHARED), frame)  # its noise sd can go all the way to zero
    by_deletion = [default.evidence().log - mp.fit(default.model, frame.drop(i)).evidence().log for i in range(9)]
    assert default.loo().elpd_i.values == approx(by_deletion, abs=1e-5)


def test_ill_conditioned_polynomial_matches_high_precision():
    rng = np.random.default_rng(0)
    x, y = 1000 + 10 * rng.random(12), rng.normal(size=12)
    with mpmath.workdps(90):
        design = mpmath.matrix([[mpmath.mpf(value) ** k for k in range(6)] for value in x])
        cov, values = 2.25 * design * design.T + mpmath.mpf("0.49") * mpmath.eye(12), mpmath.matrix(y)
        solved = mpmath.lu_solve(cov, values)
        expected = -((values.T * solved)[0] + mpmath.log(mpmath.det(cov)) + 12 * mpmath.log(2 * mpmath.pi)) / 2
        fitted = np.array((values - mpmath.mpf("0.49") * solved).tolist(), dtype=float).ravel()
    fit = mp.fit(mp.Regression("y ~ poly(x, 5, raw=True)", prior=mp.Gaussian(sd=1.5), noise=0.7), {"x": x, "y": y})
    assert fit.evidence().log == approx(float(expected), abs=1e-6)
    assert fit.predict({"x": x}).mean == approx(fitted, abs=1e-5)


def test_prior_data_conflict_gives_bimodal_posterior():
    """Either the noise explains y's level or the intercept does, and both modes are narrow."""
    y = np.random.default_rng(1).normal(30.0, 1, 150)
    model = mp.Regression("y ~ 1", prior=mp.Gaussian(sd=0.93), noise=mp.HalfStudentT(1, 1))
    log_sds = np.linspace(-3, 6, 40_001)
    var = np.exp(2 * log_sds)
    log_density = -149 / 2 * np.log(2 * np.pi * var) - 150 * y.var() / (2 * var) - np.log(150) / 2
    log_density += (
        stats.norm.logpdf(y.mean(), 0, np.sqrt(0.93**2 + var / 150)) + half_t(1, 1)(np.exp(log_sds)) + log_sds
    )
    assert ((np.diff(np.sign(np.diff(log_density))) < 0).sum()) == 2
    expected = np.log(integrate.simpson(np.exp(log_density - log_density.max()), x=log_sds)) + log_density.max()
    assert mp.fit(model, {"y": y}).evidence().log == approx(expected, abs=1e-7)


def test_reduced_quadrature_on_many_rows_is_accurate():
    rng = np.random.default_rng(5)
    frame = pd.DataFrame({"x": rng.normal(size=30_000), "z": rng.normal(size=30_000), "y": rng.normal(size=30_000)})
    frame.loc[7, "y"] = 60
    fit = mp.fit(mp.Regression("y ~ x + z", SHARED), frame)
    by_deletion = [fit.evidence().log - mp.fit(fit.model, frame.drop(i)).evidence().log for i in (0, 7, 29_999)]
    assert fit.loo().elpd_i.values[[0, 7, -1]] == approx(by_deletion, abs=1e-5)
    assert fit.predict(frame).interval().upper[:3] == approx(fit.predict(frame[:3]).interval().upper, abs=1e-6)


def test_exact_waic_is_the_limit_of_sampled_waic(data):
    fit = mp.fit(mp.Regression("y ~ x + g"), data, draws=50_000)
    coef, noise_sd = (fit.idata["posterior"][name].values.reshape(200_000, -1) for name in ("coef", "noise_sd"))
    design = ones_and(data.g == "b", data.g == "c", data.x)[:, [0, 3, 1, 2]]
    batches = np.split(stats.norm.logpdf(data.y, coef @ design.T, noise_sd), 20)
    estimates = [(np.log(np.exp(batch).mean(axis=0)) - batch.var(axis=0, ddof=1)).sum() for batch in batches]
    assert abs(fit.waic().elpd - np.mean(estimates)) < 4 * stats.sem(estimates)


def test_evidence_maximisation_reaches_the_fixed_point_of_prml_3_5(data):
    fit = mp.fit(mp.Regression("y ~ rbf(x, 5)", prior=mp.Gaussian(sd="evidence"), noise="evidence"), data)
    design, y = fit.model.design_matrix(data).to_numpy(), data.y.to_numpy()
    alpha, beta = 1.0, 1.0
    for _ in range(2000):
        eigenvalues = beta * np.linalg.eigvalsh(design.T @ design)
        gamma = (eigenvalues / (alpha + eigenvalues)).sum()
        mean = compute_gaussian_posterior(design, y, np.zeros(6), np.eye(6) / alpha, beta**-0.5)[0]
        alpha, beta = gamma / (mean @ mean), (len(y) - gamma) / ((y - design @ mean) ** 2).sum()
    assert fit.tuned == approx({"noise_sd": beta**-0.5, "coef_sd": alpha**-0.5}, rel=1e-6)
    assert fit.effective_parameters == approx(gamma, rel=1e-6)
    assert not fit.evidence().reliable and "maximised" in fit.evidence().method


def test_one_scale_is_tuned_while_the_other_is_integrated(data):
    design, y = ones_and(data.x), data.y.to_numpy()
    fit = mp.fit(mp.Regression("y ~ x", prior=mp.Gaussian(sd="evidence"), noise=mp.HalfNormal(2)), data)
    best = optimize.minimize_scalar(
        lambda sd: -log_marginal(y, 0 * y, 0, design @ design.T, sd, half_normal(2)), bounds=(0.5, 30)
    )
    assert fit.tuned == approx({"coef_sd": best.x}, rel=1e-4)


@pytest.mark.parametrize("response", ["log(y)", "sqrt(y)", "log10(y + 1)", "I(1 / y)", "I(3 - y / 2)", "scale(y)"])
def test_transformed_response_density_is_on_observed_scale(data, response):
    prediction = mp.fit(mp.Regression(f"{response} ~ x"), data).predict({"x": [2.5]})
    grid = np.linspace(*np.ravel(prediction.interval(0.998)), 401)
    assert integrate.simpson(np.exp(prediction.logpdf(grid)), x=grid) == approx(0.998, abs=1e-5)
    assert prediction.centre == ("median" if response[:3] in ("log", "I(1") else "mean")
    if prediction.centre == "median":
        assert prediction.cdf(prediction.mean) == approx(0.5)
    assert prediction.mean == approx(
        integrate.simpson(grid * np.exp(prediction.logpdf(grid)), x=grid) / 0.998, rel=0.01
    )


def test_log_response_with_known_scales_is_lognormal(data):
    fit = mp.fit(mp.Regression("log(y) ~ x", prior=mp.Gaussian(sd=2), noise=0.6), data)
    mean, covariance = compute_gaussian_posterior(ones_and(data.x), np.log(data.y), np.zeros(2), 4 * np.eye(2), 0.6)
    variance = [1, 3] @ covariance @ [1, 3]
    expected, prediction = (
        stats.lognorm(np.sqrt(variance + 0.36), scale=np.exp(mean @ [1, 3])),
        fit.predict({"x": [3]}),
    )
    assert (prediction.mean[0], prediction.sd[0]) == approx((expected.mean(), expected.std()), rel=1e-9)
    assert prediction.epistemic_sd[0] == approx(stats.lognorm(variance**0.5, scale=np.exp(mean @ [1, 3] + 0.18)).std())
    assert prediction.logpdf([9, -1]) == approx(expected.logpdf([9, -1]))
    pretransformed = mp.fit(mp.Regression("w ~ x", prior=mp.Gaussian(sd=2), noise=0.6), data.assign(w=np.log(data.y)))
    assert fit.evidence().log == approx(pretransformed.evidence().log - np.log(data.y).sum())


@given(st.integers(0, 10_000), st.integers(2, 40), st.integers(1, 12))
def test_evidence_obeys_the_chain_rule(seed, n_rows, n_columns):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(n_rows + 1, n_columns + 1))).add_prefix("v")
    previous_fit = mp.fit(mp.Regression("v0 ~ .", SHARED), frame[:-1])
    log_predictive = previous_fit.predict(frame[-1:]).logpdf(frame.v0.iloc[-1])[0]
    assert mp.fit(previous_fit.model, frame).evidence().log == approx(
        previous_fit.evidence().log + log_predictive, abs=1e-5
    )


@pytest.mark.parametrize(
    ("model", "y", "error", "message"),
    [
        (mp.Regression("y ~ x"), [3, 3, 3, 3], mp.DataError, "y is 3 in every row"),
        (mp.Regression("y ~ x"), [2, 4, 6, 8], mp.DataError, "exact function"),
        (mp.Regression("y ~ x + I(2 * x)", prior=mp.Flat()), [1, 3, 2, 5], mp.ModelError, r"I\(2 \* x\) is constant"),
        (mp.Regression("y ~ poly(x, 2)", prior=mp.Flat(), noise=mp.Flat()), [1, 3, 2, 5], mp.ModelError, "too few"),
        (mp.Regression("y ~ x", prior=mp.Gaussian(sd=[1, 2, 3])), [1, 3, 2, 5], mp.ModelError, "Intercept, x"),
        (mp.Regression("log(y) ~ x"), [1, 0, 2, 5], mp.DataError, "row 1"),
        (mp.Regression("I(y**2) ~ x"), [1, -3, 2, 5], mp.DataError, "row 1"),
    ],
)
def test_ill_posed_models_are_rejected(model, y, error, message):
    with pytest.raises(error, match=message):
        mp.fit(model, {"x": [1, 2, 3, 4], "y": y})


def test_exact_method_does_not_import_pymc():
    program = (
        "import sys, mmlppl as mp; data = {'x': [1, 2, 3, 4, 6], 'y': [1, 3, 2, 5, 4]};"
        "print(mp.fit(mp.Regression('y ~ x'), data));"
        "print(mp.compare([mp.Regression('y ~ x'), mp.Regression('y ~ 1')], data));"
        "assert not {'pymc', 'pytensor', 'nutpie'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


@pytest.mark.parametrize("drift", [0, 30])
def test_blocked_qr_matches_householder_qr(drift):
    """The columns are nearly collinear, and with drift the later blocks differ in scale from the earlier ones."""
    rng = np.random.default_rng(0)
    rows = np.vander(rng.random(60_000) * np.exp(drift * np.linspace(0, 0.2, 60_000)), 9)
    triangle = Factor.from_matrix(rows).triangle
    assert np.abs(np.diag(triangle)) == approx(np.abs(np.diag(np.linalg.qr(rows, mode="r"))), rel=1e-9)


def test_curve_interval_excludes_noise(data):
    design, new_rows = np.c_[np.ones(23), data.x], np.array([[1, 0.5], [1, 3.0]])
    covariance = np.linalg.inv(design.T @ design / 0.4**2 + np.eye(2) / 3**2)
    mean, sd = (
        new_rows @ covariance @ design.T @ np.log(data.y) / 0.4**2,
        np.sqrt(np.diag(new_rows @ covariance @ new_rows.T)),
    )
    prediction = mp.fit(mp.Regression("log(y) ~ x", mp.Gaussian(sd=3), noise=0.4), data).predict({"x": new_rows[:, 1]})
    assert np.array(prediction.curve_interval(0.8)) == approx(np.exp(stats.norm.interval(0.8, mean, sd)))
