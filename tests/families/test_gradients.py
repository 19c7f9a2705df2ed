"""The compiled densities, whose gradients are written by hand. ``check`` tests their values."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import mmlppl as mp
from mmlppl.backend.algebra import compute_whitener
from mmlppl.backend.density import Density

LASSO = mp.Laplace(mp.HalfNormal(1), times_noise=True)
MODELS = {
    "one known scale": mp.Regression("y ~ x + z", mp.Gaussian(sd=2)),
    "a separate intercept prior": mp.Regression("y ~ x + z", LASSO, mp.Gaussian(1, 3)),
    "a flat intercept": mp.Regression("y ~ x + z", mp.Gaussian(sd=mp.HalfNormal(1)), mp.Flat(), noise=1.3),
    "an intercept alone": mp.Regression("y ~ 1"),
    "many scales": mp.Regression("y ~ x + z + h", weights="w"),
    "a tail weight": mp.Regression("y ~ x + z + h", mp.Shrinkage(0.3)),
    "PPCA": mp.PPCA(["x", "z", "y", "w"], 2),
    "PPCA with a known noise": mp.PPCA(["x", "z", "y"], 2, noise=0.4),
}


def create_table(row_count=100):
    rng = np.random.default_rng(0)
    x, z, group = rng.normal(size=row_count), rng.normal(3, 1, row_count), rng.integers(10, size=row_count)
    y = x + rng.normal(size=10)[group] + rng.normal(size=row_count)
    others = {"h": rng.choice(list("abcd"), row_count), "w": rng.uniform(0.5, 3, row_count)}
    return pd.DataFrame({"x": x, "z": z, "g": group, "y": y, **others})


@pytest.mark.parametrize("name", MODELS)
def test_gradient_matches_finite_differences(name):
    form = MODELS[name].create_problem(create_table()).build_fast_form()
    assert form.graph.cache_key, "so it is cached on disk"
    points, steps = np.random.default_rng(1).normal(0, 0.5, (3, form.n_dim)), 1e-5 * np.eye(form.n_dim)
    for density in (Density.from_form(form), Density.from_form(form).drop_jacobian()):
        differences = np.array([density(point + steps) - density(point - steps) for point in points]) / 2e-5
        assert density.evaluate_with_gradient(points)[1] == approx(differences, rel=1e-6, abs=1e-5)


def test_the_whitener_inverts_the_cholesky_factor():
    columns = np.random.default_rng(0).normal(size=(6, 9))
    covariance = columns @ columns.T
    assert compute_whitener(covariance) == approx(np.linalg.inv(np.linalg.cholesky(covariance)), abs=1e-12)
