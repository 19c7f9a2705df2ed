"""The mixture's compiled density, whose gradient is written by hand."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import mmlppl as mp
from mmlppl.backend.density import Density
from mmlppl.families.mixture.loops import _exp_nonpositive

COLUMNS = ["a", "b", "c"]
MODELS = [
    mp.Mixture(COLUMNS, 3, floor=[0.1, 0, 0.4]),
    mp.Mixture(COLUMNS, 2, "tied", scales=mp.HalfStudentT(3, 2)),
    mp.Mixture(COLUMNS, 3, "diagonal", scales=mp.HalfNormal(1.5), floor=[0.1, 0, 0.4]),
    mp.Mixture(COLUMNS, 4, "spherical", weights=mp.Dirichlet(0.7)),
    mp.Mixture(COLUMNS[:2], 2, "full", mp.Gaussian([1, 2], cov=[[2, 1], [1, 3]]), [0.7, 1.2]),
    mp.Mixture("a", 2, scales=0.7),
    mp.Mixture("a", 1),
]


def build_form_and_points(model, n_rows):
    rng = np.random.default_rng(0)
    problem = model.create_problem(pd.DataFrame(rng.normal([1, -2, 5], [1, 2, 0.5], (n_rows, 3)), columns=COLUMNS))
    form = problem.build_fast_form()
    return problem, form, rng.normal(0, 0.6, (3, form.n_dim))


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_gradient_matches_finite_differences(model):
    _, form, points = build_form_and_points(model, 211)
    perturbations = 1e-5 * np.eye(form.n_dim)
    for density in (Density.from_form(form), Density.from_form(form).drop_jacobian()):
        finite_differences = (
            np.array([density(point + perturbations) - density(point - perturbations) for point in points]) / 2e-5
        )
        assert density.evaluate_with_gradient(points)[1] == approx(finite_differences, rel=1e-6, abs=1e-4)


@pytest.mark.parametrize("n_rows", [9, 192, 193, 1000])
@pytest.mark.parametrize("model", MODELS[:4], ids=repr)
def test_duplicating_rows_adds_their_log_likelihood(model, n_rows):
    """``n_rows`` spans a block boundary. Duplicating the rows leaves the standardisation unchanged."""
    problem, form, points = build_form_and_points(model, n_rows)
    doubled = problem.model.create_problem(
        pd.DataFrame(np.tile(problem.values, (2, 1)), columns=COLUMNS)
    ).build_fast_form()
    difference = Density.from_form(doubled)(points) - Density.from_form(form)(points)
    assert difference == approx(problem.compute_log_likelihood(form.draws(points), slice(None)).sum(axis=0), rel=1e-10)


def test_exp_approximation_has_small_absolute_error():
    values = np.r_[np.linspace(-45, 0, 2000), -1e3, -1e20]
    assert list(map(_exp_nonpositive, values.tolist())) == approx(np.exp(values), rel=0, abs=1e-13)
    assert np.isnan(_exp_nonpositive(np.nan))


@pytest.mark.parametrize("power", [0.0, 0.3])
@pytest.mark.parametrize("model", MODELS[:4], ids=repr)
def test_tempered_row_is_weighted_by_power(model, power):
    problem, form, points = build_form_and_points(model, 211)
    density, perturbations = Density.from_form(problem.build_tempered_form(200, power)), 1e-5 * np.eye(form.n_dim)
    row_log_likelihood = problem.compute_log_likelihood(form.draws(points), np.array([200]))[0]
    assert Density.from_form(form)(points) - density(points) == approx((1 - power) * row_log_likelihood)
    finite_differences = (
        np.array([density(point + perturbations) - density(point - perturbations) for point in points]) / 2e-5
    )
    assert density.evaluate_with_gradient(points)[1] == approx(finite_differences, rel=1e-6, abs=1e-4)
