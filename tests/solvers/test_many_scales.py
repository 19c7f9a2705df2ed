"""Weighted nodes against grid integration with dense covariance matrices, built from the documented priors."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import half_normal, half_t, inverse_gamma
from pytest import approx
from scipy import stats
from scipy.special import logsumexp

import mmlppl as mp

R = mp.Regression


def integrate_dense_evidence(y, mean, covariance, priors, axes):
    """Integrate N(y; mean, covariance(*scales)) over a grid of log scales."""
    log_scales = np.array(list(product(*axes)))
    log_prior = sum(prior(np.exp(log_scale)) + log_scale for prior, log_scale in zip(priors, log_scales.T, strict=True))
    factors = np.linalg.cholesky(covariance(*np.exp(log_scales.T)[..., None, None]))
    whitened = np.linalg.solve(factors, np.broadcast_to((y - mean)[:, None], (*factors.shape[:2], 1)))[..., 0]
    log_likelihood = stats.norm.logpdf(whitened).sum(axis=1) - np.log(np.einsum("nii->ni", factors)).sum(axis=1)
    return logsumexp(log_prior + log_likelihood) + sum(np.log(axis[1] - axis[0]) for axis in axes)


def build_group_kernel(labels):
    return 1.0 * np.equal.outer(labels, labels)


LOG_NOISE_GRID, LOG_SCALE_GRID = np.arange(-2.2, 1.5, 0.15), np.arange(-9, 8, 0.6)


def integrate_heavy_tailed_evidence(data, formula, slope_scale=1.0):
    y, sd, x, groups = (
        data.y.to_numpy(),
        data.y.std(),
        stats.zscore(data.x.to_numpy()),
        build_group_kernel(data.g.to_numpy()),
    )
    if "|" not in formula:
        levels = pd.get_dummies(data.g).to_numpy(float)
        levels = (levels - levels.mean(axis=0)) / np.sqrt(levels.var(axis=0).sum())
        groups = levels @ levels.T

    def covariance(noise, slope, group):
        return (2.5 * sd) ** 2 + noise**2 * (np.eye(len(y)) + slope**2 * np.outer(x, x) + group**2 * groups)

    priors = half_t(4, sd), inverse_gamma(0.5, slope_scale**2 / 2), half_t(1, 1)
    return integrate_dense_evidence(
        y, y.mean(), covariance, priors, (LOG_NOISE_GRID, LOG_SCALE_GRID[8:], LOG_SCALE_GRID)
    )


@pytest.mark.parametrize("formula", ["y ~ x + g", "y ~ x + (1 | g)"])
def test_heavy_tailed_evidence_matches_grid_with_calibrated_error(data, formula):
    expected = integrate_heavy_tailed_evidence(data, formula)
    evidences = [mp.fit(R(formula, mp.HeavyTailed()), data, seed=seed).evidence() for seed in range(30)]
    errors = np.array([evidence.log - expected for evidence in evidences])
    assert np.abs(errors).max() < 0.02 and np.mean(np.abs(errors) < [2 * evidence.se for evidence in evidences]) >= 0.85
    assert (
        abs(integrate_heavy_tailed_evidence(data, formula, slope_scale=1.2) - evidences[0].log) > 10 * evidences[0].se
    )


def test_weights_and_a_declared_group_sd_match_brute_force(data):
    y, x, w, g = (
        data.y.to_numpy(),
        data.x.to_numpy(),
        np.exp(data.z.to_numpy() + 2),
        build_group_kernel(data.g.to_numpy()),
    )
    model = R(
        "y ~ x + offset(z) + (x || g)",
        mp.Gaussian(sd=3),
        noise=mp.HalfNormal(2),
        group_sd=mp.HalfNormal(1),
        weights="w",
    )

    def covariance(noise, level, slope):
        return 9 + np.outer(x, x) * (9 + slope**2 * g) + level**2 * g + noise**2 * np.diag(1 / w)

    priors, axis = (half_normal(2), half_normal(1), half_normal(1)), np.arange(-9, 2, 0.4)
    expected = integrate_dense_evidence(y, data.z.to_numpy(), covariance, priors, (LOG_NOISE_GRID, axis, axis))
    assert mp.fit(model, data.assign(w=w)).evidence().log == approx(expected, abs=0.01)


def test_correlated_effects_match_brute_force(data):
    y, columns, g = data.y.to_numpy(), np.column_stack([np.ones(23), data.x]), build_group_kernel(data.g.to_numpy())
    correlations = np.linspace(-1, 1, 201)[1:-1]
    covariances = (9 + g * (columns @ np.array([[1, r], [r, 1]]) @ columns.T) + np.eye(23) for r in correlations)
    densities = [stats.multivariate_normal(cov=covariance).logpdf(y) for covariance in covariances]
    expected = logsumexp(densities, b=0.01 * 0.75 * (1 - correlations**2))  # LKJ(2)
    fit = mp.fit(R("y ~ (x | g)", mp.Gaussian(sd=3), noise=1, group_sd=1), data)
    assert fit.evidence().log == approx(expected, abs=0.005)


@pytest.mark.parametrize("formula", ["y ~ x + z + g", "y ~ x + (x | g)", "y ~ s(x) + z"])
def test_loo_matches_refits(data, formula):
    data = data.assign(y=data.y + 4 * (data.index == 5))
    fit = mp.fit(R(formula), data)
    refits = [fit.evidence().log - mp.fit(fit.model, data.drop(i), seed=1).evidence().log for i in data.index]
    assert fit.loo().elpd_i.values == approx(refits, abs=0.02)


@given(st.floats(-1e4, 1e4), st.floats(1e-3, 1e3), st.sampled_from(["y ~ x + (x | g)", "y ~ s(x) + z", "y ~ x * z"]))
def test_evidence_is_invariant_to_affine_rescaling(shift, factor, formula):
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.normal(size=(40, 3)), columns=list("xzy")).assign(g=np.arange(40) % 5)
    rescaled = data.assign(x=(data.x + shift) * factor, y=data.y * factor + shift)
    before, after = (mp.fit(R(formula), table).evidence().log for table in (data, rescaled))
    assert after + 40 * np.log(factor) == approx(before, abs=1e-4)


def test_term_priors_are_independent_of_other_effects():
    rng = np.random.default_rng(0)
    a, b, noise = rng.normal(size=(3, 100))
    bayes_factors = [
        mp.compare([R("y ~ a + b"), R("y ~ a")], {"a": a, "b": b, "y": size * a + 0.5 * b + noise}).bayes_factor(
            "y ~ a + b", "y ~ a"
        )
        for size in (0, 1000)
    ]
    assert bayes_factors[0].log > 2.5 and bayes_factors[1].log == approx(bayes_factors[0].log, abs=0.3)


@pytest.mark.parametrize("seed", [1, 3, 8])
def test_nodes_find_the_mode_at_which_collinear_terms_are_large_together(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=200)
    z = rng.normal(x, spread := 0.01 if seed % 2 else 0.001)
    y = rng.normal(0.3 / spread * (x - z))
    columns, axis = stats.zscore(np.column_stack([x, z])), np.arange(-4, 12, 0.05)
    log_sds = np.array(list(product(axis, axis)))
    precisions = columns.T @ columns + np.exp(-2 * log_sds)[:, None] * np.eye(2)
    means = np.linalg.solve(precisions, y @ columns)
    log_joint = inverse_gamma(0.5, 0.5)(np.exp(log_sds)).sum(axis=1)
    log_joint += (means @ (y @ columns) - np.linalg.slogdet(precisions).logabsdet) / 2
    weights = np.exp(log_joint - logsumexp(log_joint))
    assert weights[log_sds.min(axis=1) > 2.5].sum() > 0.01

    fit, null = (
        mp.fit(R(formula, mp.HeavyTailed(), mp.AtMeans(0, 10), 1.0), {"x": x, "z": z, "y": y})
        for formula in ("y ~ x + z", "y ~ 1")
    )
    expected = logsumexp(log_joint) + 2 * np.log(0.05) + null.evidence().log
    assert fit.evidence().log == approx(expected, abs=4 * fit.evidence().se)
    assert fit.summary().loc["coef[x]", "mean"] == approx(weights @ means[:, 0] / x.std(), rel=0.04)


def test_loo_error_matches_its_spread_over_seeds():
    """Two rows in each group cannot tell the slopes' sd from the noise, so the nodes lie along a ridge."""
    rng = np.random.default_rng(0)
    group, x = np.repeat(np.arange(1500), 2), np.resize([0.0, 1.0], 3000)
    table = {"x": x, "g": group, "y": rng.normal(rng.normal(size=1500)[group] + 0.3 * x)}
    scores = [mp.fit(R("y ~ x + (x || g)"), table, seed=seed).loo() for seed in range(4)]
    assert np.std([score.elpd for score in scores], ddof=1) < 2 * np.mean([score.mcse for score in scores]) < 0.6
    assert "exactly" not in str(scores[0]) and "Monte Carlo error" in str(scores[0])


def test_heavy_tail_falls_back_to_nuts():
    """The terms can fit every row, so the noise has a long tail towards zero."""
    rng = np.random.default_rng(3)
    data = pd.DataFrame(rng.normal(size=(8, 14))).add_prefix("x").assign(y=lambda d: d.x3 + rng.normal(0, 0.3, 8))
    auto, sampled = (mp.fit(R("y ~ ."), data, method).evidence() for method in ("auto", "mcmc"))
    assert auto.log == approx(sampled.log, abs=4 * np.hypot(auto.se, sampled.se))


def test_weak_group_effect_is_solved_by_quadrature():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=40), "g": np.arange(40) % 30, "y": rng.normal(size=40)})
    evidence = mp.fit(R("y ~ x + (1 | g)", mp.HeavyTailed()), data, "exact").evidence()
    assert evidence.log == approx(integrate_heavy_tailed_evidence(data, "|"), abs=0.02)


def test_evidence_is_invariant_to_weight_scale(data):
    fits = [mp.fit(R("y ~ x + (1 | g)", weights="w"), data.assign(w=data.x * factor)) for factor in (1, 1e8)]
    assert fits[0].evidence().log == approx(fits[1].evidence().log, abs=1e-6)


def test_tuned_noise_maximises_evidence(data):
    fit = mp.fit(R("y ~ x + z", noise="evidence"), data)
    nearby = [
        mp.fit(R("y ~ x + z", noise=fit.tuned["noise_sd"] * factor), data).evidence().log for factor in (0.93, 1.07)
    ]
    assert fit.evidence().log > max(nearby)


def test_update_and_stream_match_batch_fit(data, tmp_path):
    data = data.assign(w=np.linspace(1, 3, 23))
    model = R("y ~ x + g + offset(z)", weights="w")
    batch_fit = mp.fit(model, data)
    data.to_csv(tmp_path / "rows.csv", index=False)
    streamed = mp.fit(model, mp.stream(tmp_path / "rows.csv"))
    for fit in (streamed, mp.fit(batch_fit.model, data[::2]).update(data[1::2])):
        assert fit.evidence().log == approx(batch_fit.evidence().log, abs=1e-6)
    assert streamed.loo().elpd == approx(batch_fit.loo().elpd, abs=1e-6)
    with pytest.warns(UserWarning, match="cannot be streamed"):
        mp.fit(R("y ~ (1 | g)"), mp.stream(tmp_path / "rows.csv"))
