"""A many-level factor and one other term, under each prior with per-term scales."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import linalg, stats
from scipy.interpolate import RectBivariateSpline

import mmlppl as mp
from mmlppl.latent import engine

N_LEVELS, NOISE_SD, INTERCEPT_SD, N_DRAWS = 110, 0.7, 3.0, 1_000_000


@cache
def simulate_table():
    rng, level = np.random.default_rng(0), np.repeat(np.arange(N_LEVELS), 2)
    x = rng.normal(size=len(level)) + rng.normal(size=N_LEVELS)[level]
    y = 0.3 * x + rng.normal(0, 0.8, N_LEVELS)[level] + rng.normal(0, NOISE_SD, len(level))
    return pd.DataFrame({"x": x, "g": [f"g{code}" for code in level], "y": y})


@cache
def interpolate_log_likelihood():
    """A spline in the two terms' log scales, in noise sds. Each term is centred, with a mean square of 1."""
    data, grids = simulate_table(), (np.linspace(-6, 6, 37), np.linspace(-1, 1.2, 23))
    x, same_level = stats.zscore(data.x.to_numpy()), np.equal.outer(*[data.g.to_numpy()] * 2)
    x_kernel, g_kernel = np.outer(x, x), (same_level - 1 / N_LEVELS) * N_LEVELS / (N_LEVELS - 1)

    def evaluate(log_x, log_g):
        relative_covariance = np.eye(len(x)) + np.exp(2 * log_x) * x_kernel + np.exp(2 * log_g) * g_kernel
        cholesky = linalg.cholesky(INTERCEPT_SD**2 + NOISE_SD**2 * relative_covariance, lower=True)
        return stats.multivariate_normal(cov=stats.Covariance.from_cholesky(cholesky)).logpdf(data.y)

    return RectBivariateSpline(*grids, [[evaluate(first, second) for second in grids[1]] for first in grids[0]])


def sample_half_cauchy(rng):
    return np.abs(rng.standard_cauchy(N_DRAWS))


def sample_heavy_tailed_scales(rng):
    return 1 / np.abs(rng.normal(size=N_DRAWS)), sample_half_cauchy(rng)


def sample_horseshoe_scales(rng, power=1):
    global_scale = 0.5 * sample_half_cauchy(rng)
    return global_scale * sample_half_cauchy(rng) ** power, global_scale * sample_half_cauchy(rng) ** power


PRIORS = {
    mp.HeavyTailed(): sample_heavy_tailed_scales,
    mp.Horseshoe(0.5): sample_horseshoe_scales,
    mp.Shrinkage(0.5): lambda rng: sample_horseshoe_scales(rng, rng.beta(1, 2, N_DRAWS)),
}


@cache
def fit_with_prior(prior):
    return mp.fit(mp.Regression("y ~ x + g", prior, mp.AtMeans(0, INTERCEPT_SD), NOISE_SD), simulate_table())


@pytest.mark.parametrize("prior", PRIORS, ids=repr)
def test_evidence_matches_prior_average_of_likelihood(prior):
    fit, (log_x, log_g) = fit_with_prior(prior), np.log(PRIORS[prior](np.random.default_rng(1)))
    in_grid = (log_g > -1) & (log_g < 1.2) & (log_x < 6)
    ratios = np.zeros(N_DRAWS)
    ratios[in_grid] = np.exp(
        interpolate_log_likelihood().ev(np.maximum(log_x[in_grid], -6), log_g[in_grid]) - fit.evidence().log
    )
    error = np.hypot(ratios.std() / np.sqrt(N_DRAWS), fit.evidence().se)
    assert abs(np.log(ratios.mean())) < 4 * error < 0.04


def test_priors_have_distinguishable_evidences():
    assert np.diff(np.sort([fit_with_prior(prior).evidence().log for prior in PRIORS])).min() > 0.04


def test_rotation_preserves_results(monkeypatch, tmp_path):
    rotated = fit_with_prior(mp.HeavyTailed())
    rotated.save(tmp_path / "fit.nc")
    mode = mp.map_estimate(rotated.model, simulate_table()).params["coef"]
    monkeypatch.setattr(engine, "_MIN_WIDE_BLOCK_SIZE", 10**6)
    unrotated, loaded = fit_with_prior.__wrapped__(mp.HeavyTailed()), mp.load(tmp_path / "fit.nc")
    assert rotated.problem.engine.wide_block and not unrotated.problem.engine.wide_block

    expected = unrotated.summary()
    assert rotated.summary().to_numpy() == approx(expected.to_numpy(), abs=0.01)
    assert loaded.summary().to_numpy() == approx(rotated.summary().to_numpy(), abs=1e-9)
    assert np.asarray(mode) == approx(
        np.asarray(mp.map_estimate(unrotated.model, simulate_table()).params["coef"]), abs=0.01
    )
    assert rotated.pointwise.loo == approx(unrotated.pointwise.loo, abs=0.02)
    assert rotated.predict().sd == approx(unrotated.predict().sd, rel=0.005)
    z_scores = (rotated.posterior.draws["coef"].mean(axis=0) - expected["mean"]) / (expected["sd"] / np.sqrt(4000))
    assert np.abs(z_scores).max() < 4.5
