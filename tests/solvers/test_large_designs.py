"""The optimised paths for many levels, columns and rows match the general ones."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr

import mmlppl as mp
from mmlppl.latent import summary
from mmlppl.solvers.factor import Factor
from mmlppl.solvers.mixtures import Components

LEADING_TERMS = " + ".join(f"z{k}" for k in range(22))


@pytest.mark.parametrize(
    "terms", ["g", "0 + g", "x + g + h", "g + x:h + offset(z0)", f"{LEADING_TERMS} + g", "g + of_g"]
)
@pytest.mark.parametrize("weights", [None, "w"])
def test_many_level_factorisation_matches_dense(terms, weights, monkeypatch):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 230, 700)
    data = pd.DataFrame(rng.normal(size=(700, 22))).add_prefix("z")
    data = data.assign(g=[f"level {code}" for code in codes], h=rng.choice(["a", "b"], 700), of_g=np.sin(codes))
    data = data.assign(x=1e6 + rng.normal(size=700), w=rng.uniform(0.1, 5, 700), y=codes % 3 + rng.normal(size=700))
    model = mp.Regression(f"y ~ {terms}", weights=weights)
    by_level = mp.fit(model, data)
    monkeypatch.setattr(summary, "_MIN_WIDE_LEVEL_COUNT", np.inf)
    dense = mp.fit(model, data)

    actual, expected = (fit.problem.summary.factor.triangle for fit in (by_level, dense))
    assert not np.tril(actual, -1).any() and not np.array_equal(actual, expected)
    norms = np.linalg.norm(expected, axis=0)
    actual, expected = actual / norms, expected / norms
    assert np.abs(actual.T @ actual - expected.T @ expected).max() < 1e-13
    assert by_level.evidence().log == pytest.approx(dense.evidence().log, abs=1e-8)


def test_evidence_of_1000_levels_matches_marginal_density():
    """Oracle: with every level's mean integrated out, its n rows are N(0, σ² I + s² 11ᵀ)."""
    rng = np.random.default_rng(1)
    codes, y = np.append(np.arange(1010), rng.integers(0, 1010, 1500)), rng.normal(size=2510)
    model = mp.Regression("y ~ 0 + C(g)", prior=mp.Gaussian(sd=1.7), noise=0.8)
    counts, sums = np.bincount(codes), np.bincount(codes, y)
    log_det = len(y) * np.log(2 * np.pi * 0.8**2) + np.log1p(counts * 1.7**2 / 0.8**2).sum()
    distance = (y @ y - (sums**2 / (counts + 0.8**2 / 1.7**2)).sum()) / 0.8**2
    assert mp.fit(model, {"g": codes, "y": y}).evidence().log == pytest.approx(-(log_det + distance) / 2, abs=1e-9)


@pytest.mark.parametrize("spread", [0.01, 1, 5])
@pytest.mark.parametrize("probability", [1e-6, 0.025, 0.5, 0.9])
def test_mixture_quantile_is_root_of_cdf(spread, probability):
    rng = np.random.default_rng(3)
    means, log_variances = spread * rng.normal(size=(2, 50, 6))
    sds, weights = np.exp(log_variances / 2), rng.dirichlet(np.ones(6))

    def compute_residual(value, row):
        return ndtr((value - means[row]) / sds[row]) @ weights - probability

    expected = [brentq(compute_residual, -1e6, 1e6, args=(row,), xtol=1e-14) for row in range(50)]
    mixtures = Components(means, sds**2, np.zeros(6), weights)
    for guesses in (None, np.full((50, 1), 1e3)):
        quantiles = mixtures.compute_quantiles(np.array([probability]), guesses)[:, 0]
        assert (np.abs(quantiles - expected) < 1e-9 * (sds @ weights)).all()


@pytest.mark.parametrize("unit", [1, 1e-9])
@pytest.mark.parametrize(("n_rows", "n_columns"), [(200, 5), (20, 40)])
def test_quantiles_from_small_rules_match_the_full_grid(n_rows, n_columns, unit):
    rng = np.random.default_rng(4)
    data = pd.DataFrame(rng.normal(size=(n_rows + 400, n_columns))).add_prefix("x")
    data["y"] = unit * (data.x0 + rng.normal(size=len(data)))
    fit = mp.fit(mp.Regression("y ~ .", mp.PerTerm(mp.HalfStudentT(4, 2.5 * unit))), data[:n_rows])
    quantiles = fit.predict(data[n_rows:]).quantile(0.025)[:5]
    assert fit.predict(data[n_rows : n_rows + 5]).cdf(quantiles) == pytest.approx(0.025, abs=1e-9)


@pytest.mark.parametrize("separation", [1, 1e-7])
def test_blocked_qr_preserves_precision(separation):
    rng = np.random.default_rng(5)
    matrix = rng.normal(size=(20_000, 4)) * [1, separation, 1e8, 1e-8]
    matrix[:, 1] += matrix[:, 0]
    triangle = Factor.from_matrix(matrix).triangle
    assert np.abs(np.diag(triangle) / np.diag(np.linalg.qr(matrix, mode="r"))) == pytest.approx(
        1, abs=1e-14 / separation
    )


def test_evidence_under_many_laplace_priors():
    """Oracle: with orthonormal columns and a known noise, each coefficient's integral has a closed form."""
    rng = np.random.default_rng(6)
    columns, noise_sd, scale = np.linalg.qr(rng.normal(size=(150, 100)))[0], 0.7, 1.3
    y = 12 * columns[:, :3].sum(axis=1) + rng.normal(0, noise_sd, 150)
    projections = y @ columns
    log_half_integrals = [
        sign * projections / scale + log_ndtr(-sign * projections / noise_sd - noise_sd / scale) for sign in (-1, 1)
    ]
    expected = (np.logaddexp(*log_half_integrals) + (noise_sd / scale) ** 2 / 2 - np.log(2 * scale)).sum()
    expected -= 25 * np.log(2 * np.pi * noise_sd**2) + (y @ y - projections @ projections) / (2 * noise_sd**2)

    model = mp.Regression("y ~ 0 + .", mp.Laplace(scale), noise=noise_sd)
    evidence = mp.fit(model, pd.DataFrame(columns).add_prefix("x").assign(y=y), seed=1).evidence()
    assert abs(evidence.log - expected) < 4 * evidence.se < 0.2
