"""Oracle: scikit-learn's kernels in a dense multivariate normal."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats
from scipy.interpolate import RBFInterpolator
from scipy.special import logsumexp
from sklearn.gaussian_process.kernels import RBF, Matern

import mmlppl as mp

KERNELS = {
    "matern52": lambda scale: Matern(scale, nu=2.5),
    "exponential": lambda scale: Matern(scale, nu=0.5),
    "rbf": RBF,
}
GP_SD, NOISE_SD = 1.3, 0.4


def create_table(row_count=30):
    rng = np.random.default_rng(2)
    table = pd.DataFrame({"x": rng.uniform(2, 9, row_count), "z": rng.uniform(-20, 20, row_count)})
    return table.assign(y=2 + np.sin(1.5 * table.x) + rng.normal(0, NOISE_SD, row_count))


def create_model(term):
    return mp.Regression(f"y ~ {term}", intercept=mp.Gaussian(0, 2), noise=NOISE_SD, gp_sd=GP_SD)


def build_covariance(kernel, points):
    return 4 + GP_SD**2 * kernel(points) + NOISE_SD**2 * np.eye(len(points))


def predict_densely(covariance, y):
    gain = np.linalg.solve(covariance[: len(y), : len(y)], covariance[: len(y), len(y) :]).T
    return gain @ y, np.diag(covariance[len(y) :, len(y) :] - gain @ covariance[: len(y), len(y) :])


@pytest.mark.parametrize("kernel", KERNELS)
def test_known_hyperparameters_match_the_dense_normal(kernel):
    table, new = create_table(), pd.DataFrame({"x": [5.0, 9.5, 40], "z": [0.0, 3, 0]})
    fit = mp.fit(create_model(f'gp(x, z, kernel="{kernel}", length_scale=[1.2, 30])'), table)
    full = build_covariance(KERNELS[kernel]([1.2, 30]), pd.concat([table, new])[["x", "z"]].to_numpy())
    precision = np.linalg.inv(covariance := full[:30, :30])
    loo = stats.norm(0, np.diag(precision) ** -0.5).logpdf(precision @ table.y / np.diag(precision))
    assert fit.evidence().log == approx(stats.multivariate_normal(cov=covariance).logpdf(table.y), abs=1e-8)
    assert fit.loo().elpd_i.values == approx(loo, abs=1e-8)
    mean, variance = predict_densely(full, table.y.to_numpy())
    assert fit.predict(new).mean == approx(mean, abs=1e-7) and fit.predict(new).sd == approx(
        np.sqrt(variance), abs=1e-7
    )


def test_learnt_length_scale_matches_quadrature():
    table, new = create_table(), pd.DataFrame({"x": [5.0, 9.3, 10.5, 60]})
    fit, scales = mp.fit(create_model("gp(x)"), table), np.geomspace(0.02, 30, 200)
    covariances = [
        build_covariance(Matern(scale, nu=2.5), pd.concat([table, new])[["x"]].to_numpy()) for scale in scales
    ]
    log_joint = np.array([stats.multivariate_normal(cov=matrix[:30, :30]).logpdf(table.y) for matrix in covariances])
    log_joint += np.log(2 * stats.t(4, scale=np.ptp(table.x) / 2).pdf(scales) * scales * np.log(scales[1] / scales[0]))
    weights = np.exp(log_joint - logsumexp(log_joint))
    assert fit.evidence().log == approx(logsumexp(log_joint), abs=4 * fit.evidence().se + 1e-4)
    assert fit.summary().loc["length_scale[gp(x)]", "mean"] == approx(weights @ scales, rel=0.01)
    means, variances = np.stack([predict_densely(matrix, table.y.to_numpy()) for matrix in covariances], axis=1)
    sd = np.sqrt(weights @ (variances + means**2) - (weights @ means) ** 2)
    prediction = fit.predict(new)
    assert (np.abs(prediction.mean - weights @ means) < 0.02 * sd).all() and prediction.sd == approx(sd, rel=0.02)
    assert (np.diff(prediction.epistemic_sd) > 0).all()


@pytest.mark.parametrize("kernel", ["rbf", "matern52"])
def test_extrapolation_matches_the_dense_process_at_the_same_hyperparameters(kernel):
    table, new = create_table(), pd.DataFrame({"x": [10.0, 12, 16, 25]})
    fit = mp.fit(create_model(f'gp(x, kernel="{kernel}")'), table)
    points = pd.concat([table, new])[["x"]].to_numpy()
    scales = fit.idata.posterior["length_scale"].to_numpy().ravel()[::20]
    moments = [predict_densely(build_covariance(KERNELS[kernel](scale), points), table.y) for scale in scales]
    means, variances = np.stack(moments, axis=1)
    assert fit.predict(new).sd == approx(np.sqrt(variances.mean(axis=0) + means.var(axis=0)), rel=0.1)


def test_many_rows_use_knots_whose_error_is_small():
    table = create_table(700)
    fit = mp.fit(create_model("gp(x, length_scale=1.2)"), table)
    exact = stats.multivariate_normal(cov=build_covariance(Matern(1.2, nu=2.5), table[["x"]].to_numpy())).logpdf(
        table.y
    )
    assert "is approximated on" in " ".join(fit.notes) and fit.evidence().log == approx(exact, abs=0.5)
    assert mp.fit(create_model("gp(x, length_scale=1.2, k=4)"), table).evidence().log < exact - 10


def test_default_evidence_ignores_each_variables_unit_and_origin():
    table, model = create_table(), mp.Regression("y ~ gp(x, z)")
    first, second = (mp.fit(model, rows).evidence() for rows in (table, table.assign(x=1e4 + 300 * table.x)))
    assert first.log == approx(second.log, abs=4 * np.hypot(first.se, second.se))


def test_a_process_serves_counts_and_is_saved_only_with_its_rows(tmp_path):
    table = create_table(120)
    table["y"] = np.random.default_rng(0).poisson(mean := np.exp(2 + np.sin(1.5 * table.x)))
    fit = mp.fit(mp.Regression("y ~ gp(x)", family="poisson"), table)
    lower, upper = fit.predict().curve_interval(0.99)
    assert fit.method == "importance" and np.mean((lower < mean) & (mean < upper)) > 0.9
    with pytest.raises(mp.ModelError, match="include_data=True"):
        fit.save(tmp_path / "fit.nc")
    fit.save(tmp_path / "fit.nc", include_data=True)
    assert mp.load(tmp_path / "fit.nc").predict(table[:3]).mean == approx(fit.predict(table[:3]).mean)


@pytest.mark.parametrize("options", [{"noise": 0.8}, {"family": "poisson"}], ids=["gaussian", "poisson"])
def test_check_passes_for_a_process(options):
    table = create_table(16)
    assert mp.check(mp.Regression("y ~ z + gp(x)", **options), table.assign(y=table.y.round())).verdict == "pass"


def test_surface_with_a_knot_at_each_point_is_the_thin_plate_interpolant():
    table, new = create_table(), pd.DataFrame({"x": [3.0, 6, 12], "z": [0.0, 8, -5]})
    model = mp.fit(mp.Regression("y ~ s(x, z)"), table).model
    coef = np.linalg.solve(model.design_matrix(table), table.y)
    expected = RBFInterpolator(table[["x", "z"]].to_numpy(), table.y.to_numpy())(new.to_numpy())
    assert model.design_matrix(new).to_numpy() @ coef == approx(expected, abs=1e-6)


def test_surface_finds_the_signal_in_a_variable_with_a_much_smaller_unit():
    table = create_table(150)
    fit = mp.fit(mp.Regression("y ~ s(x, z, k=50)"), table.assign(z=1000 * table.z))
    assert fit.summary().loc["noise_sd", "mean"] == approx(NOISE_SD, rel=0.2)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ('gp(x, kernel="periodic")', "kernel must be one of"),
        ("gp(x, z, length_scale=[1])", "one for each of the 2"),
        ("gp(I(0 * x))", "must vary"),
        ("gp(x):z", "cannot be in an interaction"),
        ("s(x, z, I(x * z))", "one or two variables"),
        ("s(x, I(2 * x))", "not on one line"),
    ],
)
def test_bad_input_names_its_cause(term, message):
    with pytest.raises((mp.DataError, mp.ModelError), match=message):
        mp.fit(mp.Regression(f"y ~ {term}"), create_table())
