import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import half_normal, log_marginal, ones_and
from pytest import approx
from scipy import optimize, stats
from scipy.special import expit, logsumexp
from sklearn.mixture import GaussianMixture

import mmlppl as mp

R = mp.Regression


def test_estimates_match_hand_computed_values():
    gaussian = mp.mle(R("y ~ 1"), {"y": [2, 4, 6]}).params
    assert (gaussian["coef"][0], gaussian["noise_sd"] ** 2) == approx((4, 8 / 3))
    posterior = mp.fit(R("y ~ 1", mp.Gaussian(sd=1), noise=2**0.5), {"y": [3, 5]}).summary().iloc[0]
    assert (posterior["mean"], posterior["sd"] ** 2) == approx((2, 0.5))
    labels, outputs = [1, 1, -1, -1], [0.8, -0.2, -0.5, 0.1]
    assert mp.empirical_risk(labels, outputs, "zero_one") == 0.5
    assert mp.empirical_risk(labels, outputs, "half_squared") == approx(0.3675)
    coin, heads = mp.Proportion("heads", mp.Beta(2, 2)), {"heads": [1, 1, 1]}
    assert (mp.mle(coin, heads).params, mp.map_estimate(coin, heads).params) == ({"p": 1}, {"p": approx(0.8)})


def test_mle_matches_minimum_norm_least_squares(data):
    estimate = mp.mle(R("y ~ x + z + I(2 * x + 3)"), data)
    design = ones_and(data.x, data.z, 2 * data.x + 3)
    assert estimate.params["coef"] == approx(np.linalg.pinv(design) @ data.y) and "least norm" in repr(estimate)
    hat = design @ np.linalg.pinv(design)
    assert (estimate.rank, estimate.fitted, estimate.leverages) == (3, approx(hat @ data.y), approx(np.diag(hat)))
    assert estimate.log_likelihood == approx(
        stats.norm.logpdf(data.y, estimate.fitted, estimate.params["noise_sd"]).sum()
    )
    assert estimate.aic == approx(8 - 2 * estimate.log_likelihood) and estimate.predict(data).mean == approx(
        estimate.fitted
    )
    wide = mp.mle(R("y ~ x * z * g"), data.iloc[[0, 1, 12, 13, 22]])
    assert (
        wide.params["noise_sd"] == 0
        and np.isnan(wide.aic)
        and wide.predict().mean == approx(data.y[[0, 1, 12, 13, 22]])
    )


@given(st.integers(0, 9999), st.integers(3, 40), st.integers(1, 25), st.sampled_from([0.02, 0.3, 5]))
def test_ridge_and_lasso_meet_their_optimality_conditions(seed, row_count, width, scale):
    rng = np.random.default_rng(seed)
    columns = np.cumsum(rng.normal(size=(row_count, width)), axis=1) * rng.lognormal(size=width) + 3
    y = columns[:, 0] + rng.normal(size=row_count)
    frame, design = pd.DataFrame(columns).add_prefix("x").assign(y=y), ones_and(*columns.T)
    ridge = mp.map_estimate(R("y ~ .", mp.Gaussian(sd=scale), noise=0.7), frame)
    assert ridge.penalty == approx(0.49 / scale**2)
    assert design.T @ (y - design @ ridge.params["coef"]) == approx(ridge.penalty * ridge.params["coef"], abs=1e-8)
    lasso = mp.map_estimate(R("y ~ .", mp.Laplace(scale), mp.Flat(), noise=0.7), frame)
    assert lasso.penalty == approx(2 * 0.49 / scale)
    gradient, signs = 2 * design.T @ (y - design @ lasso.params["coef"]), np.sign(lasso.params["coef"][1:])
    assert gradient[0] == approx(0, abs=1e-8) and (np.abs(gradient) < lasso.penalty + 1e-8).all()
    assert gradient[1:][signs != 0] == approx(lasso.penalty * signs[signs != 0], abs=1e-8)


def test_map_estimate_converges_to_mle():
    x, differences = np.random.default_rng(0).normal(size=(2, 100_000)), []
    for row_count in (100, 100_000):
        model, frame = R("y ~ x", mp.Laplace(0.1)), {"x": x[0, :row_count], "y": (1 + x.sum(axis=0))[:row_count]}
        differences.append(
            np.abs(mp.map_estimate(model, frame).summary() - mp.mle(model, frame).summary()).max(axis=None)
        )
    assert differences[1] < differences[0] / 500


@pytest.mark.parametrize(
    ("model", "log_prior"),
    [
        (R("y ~ x", mp.Gaussian(sd=2), noise=mp.HalfNormal(0.4)), lambda w, s: -w @ w / 8 - s**2 / 0.32),
        (R("y ~ x", mp.NormalGamma(0, 0.5, 2, 3)), lambda w, s: -(w @ w / 4 + 3) / s**2 - 8 * np.log(s)),
        (R("y ~ x", mp.Laplace(2, True), noise=mp.Jeffreys()), lambda w, s: -np.abs(w).sum() / 2 / s - 3 * np.log(s)),
    ],
)
def test_the_joint_mode_has_no_jacobian(data, model, log_prior):
    loss = lambda p: -stats.norm.logpdf(data.y, p[0] + p[1] * data.x, p[2]).sum() - log_prior(p[:2], p[2])
    optimum = optimize.minimize(loss, [7, 1, 1], method="Nelder-Mead", options={"xatol": 1e-9, "fatol": 1e-13})
    assert mp.map_estimate(model, data).summary()["estimate"].to_numpy() == approx(optimum.x, abs=1e-5)


def test_estimated_scales_equal_their_marginal_mode(data):
    design, y = ones_and(data.x, data.z), data.y.to_numpy()
    estimate = mp.map_estimate(R("y ~ x + z", mp.Gaussian(sd=mp.HalfNormal(3)), noise=mp.HalfNormal(2)), data)
    loss = lambda p: -log_marginal(y, 0 * y, 0, design @ design.T, *p) - half_normal(3)(p[0]) - half_normal(2)(p[1])
    optimum = optimize.minimize(loss, [3, 1], method="Nelder-Mead", options={"xatol": 1e-7})
    assert (estimate.params["coef_sd"], estimate.params["noise_sd"]) == approx(optimum.x, abs=1e-5)
    assert estimate.penalty == approx((optimum.x[1] / optimum.x[0]) ** 2, rel=1e-4)
    null_estimate = mp.map_estimate(
        R("y ~ x", mp.PerTerm(mp.HalfNormal(2))), {"x": [1, 2, 3, 4, 5, 6], "y": [1, 3, 2, 2, 3, 1]}
    )
    assert (null_estimate.params["coef_sd"], null_estimate.params["coef"][1], null_estimate.penalty) == (0, 0, np.inf)


def test_a_laplace_scales_marginal_mode_matches_a_grid(data):
    slopes, scales = np.linspace(2, 5, 3001)[:, None], np.linspace(0.5, 5, 451)
    log_likelihood = stats.norm.logpdf(data.y, slopes * data.x.to_numpy(), 2).sum(axis=1, keepdims=True)
    marginal = logsumexp(log_likelihood + stats.laplace.logpdf(slopes, 0, scales), axis=0) + half_normal(2)(scales)
    estimate = mp.map_estimate(R("y ~ 0 + x", mp.Laplace(mp.HalfNormal(2)), noise=2.0), data)
    assert estimate.params["coef_sd"] == approx(scales[marginal.argmax()], rel=0.03)


@pytest.mark.parametrize(
    ("model", "table"),
    [
        (R("y ~ x", mp.Gaussian(sd=1), noise=mp.HalfNormal(1)), {"x": [1, 2], "y": [1, 3]}),
        (mp.Proportion("y", mp.Beta(0.5, 0.5)), {"y": [1, 1]}),
    ],
)
def test_unbounded_posterior_raises(model, table):
    with pytest.raises(mp.ModelError, match="no mode"):
        mp.map_estimate(model, table)


def test_logistic_modes(data):
    design = ones_and(data.x, data.z)
    compute_gradient = lambda coef: design.T @ (data.hit - expit(design @ coef))
    coef = mp.map_estimate(mp.Logistic("hit ~ x + z", mp.Gaussian(sd=2)), data).params["coef"]
    assert compute_gradient(coef) == approx(coef / 4, abs=1e-8)
    coef = mp.map_estimate(mp.Logistic("hit ~ x + z", mp.Laplace(0.4), mp.Flat()), data).params["coef"]
    assert (
        coef[2] == 0
        and compute_gradient(coef)[:2] == approx([0, 2.5], abs=1e-8)
        and abs(compute_gradient(coef)[2]) < 2.5
    )
    assert (
        0
        < mp.map_estimate(mp.Logistic("hit ~ x"), data).params["coef"][1]
        < mp.mle(mp.Logistic("hit ~ x"), data).params["coef"][1]
    )


def test_latent_families_have_estimates():
    y = np.random.default_rng(0).normal(np.repeat([0, 4], [30, 20]), 1)
    sklearn_mixture = GaussianMixture(2, tol=1e-13, reg_covar=0, max_iter=999, random_state=0).fit(y[:, None])
    assert mp.mle(mp.Mixture("y", 2), {"y": y}).params["means"] == approx(
        np.sort(sklearn_mixture.means_, axis=0), abs=1e-3
    )

    def compute_loss(p):
        log_prior = stats.beta(3, 3).logpdf(p[0]) + stats.norm(0, 5).logpdf(p[1:3]).sum()
        likelihood = stats.norm.pdf(y[:, None], p[1:3], np.sqrt(p[3:])) @ [p[0], 1 - p[0]]
        return -np.log(likelihood).sum() - log_prior - stats.invgamma(2, scale=1).logpdf(p[3:]).sum()

    model = mp.Mixture("y", 2, means=mp.Gaussian(sd=5), scales=mp.InverseGamma(2, 1), weights=mp.Dirichlet(3))
    estimates = mp.map_estimate(model, {"y": y}).summary()["estimate"].to_numpy()
    assert np.delete(estimates, 1) == approx(
        optimize.minimize(compute_loss, [0.6, 0, 4, 1, 1], method="Nelder-Mead", tol=1e-9, options={"maxiter": 9999}).x,
        abs=1e-4,
    )

    rows = np.random.default_rng(1).multivariate_normal([0, 1], [[3, 2], [2, 2]], 25)
    model = mp.PPCA(["a", "b"], 1, mp.Gaussian(sd=0.7), mp.Gaussian(sd=2), mp.HalfNormal(1))
    density = lambda p: (
        stats.multivariate_normal(p[2:4], np.outer(p[:2], p[:2]) + p[4] ** 2 * np.eye(2)).logpdf(rows).sum()
    )
    optimum = optimize.minimize(
        lambda p: (p / [0.7, 0.7, 2, 2, 1]) @ (p / [0.7, 0.7, 2, 2, 1]) / 2 - density(p), [1, 1, 0, 1, 0.6]
    )
    assert mp.map_estimate(model, {"a": rows[:, 0], "b": rows[:, 1]}).summary()["estimate"].to_numpy() == approx(
        optimum.x, abs=1e-4
    )


LOSSES = {
    "squared": lambda y, f: (y - f) ** 2,
    "hinge": lambda y, f: np.maximum(0, 1 - y * f),
    "cross_entropy": lambda y, f: np.log1p(np.exp(-y * f)),
}


@pytest.mark.parametrize(("solver", "tolerance"), [("batch", 1e-6), ("sgd", 0.01)])
@pytest.mark.parametrize("power", [1, 1.5, 2, 4])
@pytest.mark.parametrize("loss", LOSSES)
def test_risk_minima(data, loss, power, solver, tolerance):
    response, design = ("y" if loss == "squared" else "hit"), ones_and(data.x, data.z)
    y = data.y if loss == "squared" else 2 * data.hit - 1
    objective = lambda w: LOSSES[loss](y, design @ w).mean() + 0.05 * (np.abs(w[1:]) ** power).sum()
    risk_fit = mp.minimize_risk(f"{response} ~ x + z", data, loss, power, 0.05, solver=solver)
    starts = (np.zeros(3), risk_fit.coef.to_numpy() + 0.05)
    expected_minimum = min(
        optimize.minimize(objective, w, method="Nelder-Mead", options={"xatol": 1e-8, "fatol": 1e-10}).fun
        for w in starts
    )
    assert objective(risk_fit.coef.to_numpy()) < expected_minimum * (1 + tolerance)
    assert risk_fit.risk() == approx(LOSSES[loss](y, design @ risk_fit.coef).mean())
    if loss != "squared":
        assert risk_fit.risk("zero_one") == approx(np.mean(risk_fit.predict(data) != data.hit))


def test_cross_validation_chooses_the_strength_and_nested_cv_assesses_it(data):
    strengths = [1e-9, 0.01, 100]
    risk_fit = mp.minimize_risk("y ~ rbf(x, 15) + z", data, strength=strengths, folds=5)
    assert risk_fit.declared.strength == risk_fit.path.best == 0.01
    nested = mp.nested_cv([mp.Risk("y ~ rbf(x, 15) + z", strength=strength) for strength in strengths], data, 4, 4)
    assert nested.metric == "squared_error" and 0.2 < nested.score < data.y.var()
    classes = mp.cross_validate([mp.Risk("hit ~ x", "hinge", strength=0.01), mp.Logistic("hit ~ x")], data, 3)
    assert classes.metric == "zero_one"


@pytest.mark.parametrize(("response", "loss", "solver"), [("hit", "hinge", "batch"), ("y", "squared", "sgd")])
def test_risk_is_invariant_to_column_scales(data, response, loss, solver):
    rescaled = data.assign(x=data.x * 5e4)
    risk_fit = mp.minimize_risk(f"{response} ~ x + z", rescaled, loss, strength=1e-7, solver=solver)
    assert risk_fit.risk() == approx(mp.minimize_risk(f"{response} ~ x + z", data, loss).risk(), rel=0.01)


def create_large_table(correlation, row_count=12_000):
    rng = np.random.default_rng(0)
    columns = (
        rng.normal(size=(row_count, 1)) * correlation**0.5 + rng.normal(size=(row_count, 3)) * (1 - correlation) ** 0.5
    )
    frame = pd.DataFrame(columns * [1, 1e3, 1] + [0, 0, 50], columns=["a", "b", "c"])
    return frame.assign(
        y=columns @ [1, -2, 3] + rng.normal(7, 1, row_count), hit=rng.logistic(size=row_count) < columns[:, 0]
    )


@pytest.mark.parametrize("intercept", [0, 1])
@pytest.mark.parametrize(("correlation", "strength"), [(0.5, 0.01), (0.5, 1e-12), (1 - 1e-10, 1e-12)])
def test_ridge_on_a_large_table_matches_augmented_least_squares(correlation, strength, intercept):
    """The last case is too ill-conditioned for the normal equations, which would keep only five digits."""
    frame = create_large_table(correlation)
    design = ones_and(frame.a, frame.b, frame.c)[:, 1 - intercept :]
    penalty = np.sqrt(strength * len(frame)) * np.eye(3 + intercept)[intercept:]
    orthogonal, triangle = np.linalg.qr(np.vstack([design, penalty]))
    expected = np.linalg.solve(triangle, orthogonal[: len(frame)].T @ frame.y)
    risk_fit = mp.minimize_risk(f"y ~ {intercept} + a + b + c", frame, strength=strength)
    assert risk_fit.coef.to_numpy() == approx(expected, rel=1e-10 if correlation < 0.9 else 1e-7)


@pytest.mark.parametrize("formula", ["hit ~ a + b + c", "hit ~ 0 + a + b + c", "hit ~ a + rare"])
def test_cross_entropy_gradient_is_zero_at_the_minimum(formula):
    frame = create_large_table(0.5)
    frame["rare"] = 1.0 * (frame.index % 1000 == 1)  # zero in every row of the warm-start subsample
    coef = mp.minimize_risk(formula, frame, "cross_entropy", strength=1e-6).coef
    design = frame.assign(Intercept=1.0)[coef.index]
    gradient = design.T @ (expit(design @ coef) - frame.hit) / len(frame) + 2e-6 * coef * (coef.index != "Intercept")
    assert gradient.to_numpy() == approx(0, abs=1e-8)


@pytest.mark.parametrize("covariance", ["full", "tied", "diag", "spherical"])
def test_em_on_a_large_table_matches_scikit_learn(covariance):
    rng = np.random.default_rng(0)
    rows = rng.normal(np.repeat([[0, 0], [4, 6]], [3000, 2000], axis=0), [1, 2])
    sklearn_mixture = GaussianMixture(
        2, covariance_type=covariance, tol=1e-13, reg_covar=0, max_iter=999, random_state=0
    )
    sklearn_mixture.fit(rows)

    estimate = mp.mle(mp.Mixture(["a", "b"], 2, covariance), pd.DataFrame(rows, columns=["a", "b"]))
    assert estimate.log_likelihood == approx(sklearn_mixture.score(rows) * len(rows), abs=1e-4)
    assert estimate.params["means"] == approx(np.sort(sklearn_mixture.means_, axis=0), abs=1e-3)
