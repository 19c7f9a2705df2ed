import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import mmlppl as mp

FORMULAS = [
    "y ~ a + b",
    "y ~ a * b",
    "y ~ a + I(a**2) + I(a**3) + b",
    "y ~ poly(a, 4, raw=True) + g",
    "y ~ g * a + h",
    "y ~ g * poly(a, 2, raw=True)",
    "y ~ g * h + a",
    "y ~ g + g:a",
    "y ~ g:h",
    "y ~ 0 + g + a",
    "y ~ a + I((a - 3)**2)",
    "y ~ rbf(a, 6) + sigmoid(b, 4)",
    "y ~ bs(a, df=5) + cr(b, df=3)",
    "y ~ fourier(a, 2)",
]
UNITS = st.sampled_from([1e-6, 0.3, 1, -2.5, 1e7])
ORIGINS = st.sampled_from([0, 273, -1e4])


def make_frame(seed):
    rng = np.random.default_rng(seed)
    a, b = rng.gamma(3, size=40), rng.normal(size=40)
    g, h = rng.permutation(np.repeat(list("pqr"), [20, 12, 8])), rng.choice(["u", "v"], 40)
    return pd.DataFrame({"a": a, "b": b, "g": g, "h": h, "y": a * b + (g == "q") + rng.normal(size=40)})


def compute_log_bayes_factor(formula, frame):
    return mp.fit(mp.Regression(formula), frame).evidence().log - mp.fit(mp.Regression("y ~ 1"), frame).evidence().log


@pytest.mark.parametrize("formula", FORMULAS)
@given(st.integers(0, 99), UNITS, ORIGINS, UNITS, ORIGINS, st.permutations("pqr"))
def test_bayes_factor_is_invariant_to_units_origins_and_reference_levels(
    formula, seed, unit, origin, y_unit, y_origin, levels
):
    frame = make_frame(seed)
    transformed = frame.assign(
        a=(frame.a + origin) * unit,
        b=(frame.b - origin) / unit,
        y=(frame.y + y_origin) * y_unit,
        g=pd.Categorical(frame.g, levels),
        h=pd.Categorical(frame.h, ["v", "u"]),
    )
    if "a - 3" in formula and abs(unit) < 0.1:
        transformed["a"] = frame.a + origin  # squaring a - 3 would lose the variation of a to rounding
    assert compute_log_bayes_factor(formula, transformed) == approx(compute_log_bayes_factor(formula, frame), abs=1e-5)


@pytest.mark.parametrize(
    "formulas",
    [
        ("y ~ poly(a, 3)", "y ~ poly(a, 3, raw=True)", "y ~ a + I(a**2) + I(a * a * a)"),
        ("y ~ g", "y ~ 0 + g", "y ~ C(g, 'r')"),
        ("y ~ g:h", "y ~ h:g", "y ~ g * h"),
        ("y ~ g + a * b", "y ~ 0 + g + a * b"),
        ("y ~ sigmoid(a, 4, width=1)", "y ~ tanh(a, 4, width=2)"),
        ("y ~ a * b", "y ~ scale(a) * center(b)", "y ~ a + b + I(a * b)"),
    ],
)
def test_equivalent_formulas_have_equal_bayes_factors(formulas):
    assert np.ptp([compute_log_bayes_factor(formula, make_frame(0)) for formula in formulas]) < 1e-6


@pytest.mark.parametrize("basis", ["poly(x, 9, raw=True)", "poly(x, 9)", "bs(x, df=7)", "fourier(x, 4)"])
@pytest.mark.parametrize(("origin", "unit"), [(0, 1), (2000, 1), (1.7e9, 86400), (0, 1e-6)])
def test_sine_fit_is_accurate_for_any_origin_and_unit(basis, origin, unit):
    rng = np.random.default_rng(2)
    t, grid = rng.random(80), np.linspace(0.05, 0.95, 50)
    fit = mp.fit(
        mp.Regression(f"y ~ {basis}"), {"x": origin + unit * t, "y": np.sin(6.283 * t) + rng.normal(0, 0.2, 80)}
    )
    assert np.sqrt(np.mean((fit.predict({"x": origin + unit * grid}).mean - np.sin(6.283 * grid)) ** 2)) < 0.1


def test_rbf_interpolates_across_gap_in_x():
    rng = np.random.default_rng(4)
    x, gap = np.append(rng.uniform(0, 0.3, 30), rng.uniform(0.7, 1, 30)), np.linspace(0.3, 0.7, 30)
    fit = mp.fit(mp.Regression("y ~ rbf(x, 15)"), {"x": x, "y": np.sin(6.283 * x) + rng.normal(0, 0.2, 60)})
    assert np.sqrt(np.mean((fit.predict({"x": gap}).mean - np.sin(6.283 * gap)) ** 2)) < 0.45


@pytest.mark.parametrize("formula", ["y ~ a", "y ~ poly(a, 5)", "y ~ g + b"])
def test_pure_noise_favours_intercept_only_model(formula):
    noise = np.random.default_rng(0).normal(size=(100, 40))
    assert np.mean([compute_log_bayes_factor(formula, make_frame(1).assign(y=y)) < 0 for y in noise]) >= 0.9


def test_large_response_scale_causes_no_shrinkage(data):
    small, large = (
        mp.fit(mp.Regression("y ~ x"), data.assign(y=data.y * unit)).summary().drop(columns="p_positive")
        for unit in (1, 1e7)
    )
    assert large.to_numpy() == approx(1e7 * small.to_numpy(), rel=1e-4)
    assert large.loc["coef[x]", "mean"] == approx(1e7 * np.polyfit(data.x, data.y, 1)[0], rel=0.05)


def test_resolved_model_refits_identically_without_mutating_inputs(data):
    model, original_data = mp.Regression("y ~ rbf(x, 4) + g"), data.copy()
    fit = mp.fit(model, data)
    refit = mp.fit(fit.model, data)
    assert refit.model == fit.model and refit.summary().equals(fit.summary())
    assert model == mp.Regression("y ~ rbf(x, 4) + g") and model.prior is None and data.equals(original_data)
    assert "prior=UnitInformation(scale=1)" in repr(fit.model) and "smooth_sd=HeavyTailed" in repr(fit.model)


def test_constant_and_duplicate_columns_preserve_fit(data):
    baseline = mp.fit(mp.Regression("y ~ x"), data)
    constant = mp.fit(mp.Regression("y ~ x + c"), data.assign(c=0.1))
    assert constant.evidence().log == approx(baseline.evidence().log, abs=3 * constant.evidence().se)
    assert "c: constant or redundant" in repr(constant) and np.isfinite(constant.summary()).all(axis=None)
    duplicated = mp.fit(mp.Regression("y ~ x + w"), data.assign(w=data.x)).summary()["mean"]
    assert duplicated["coef[x]"] == approx(duplicated["coef[w]"], abs=0.01)  # quadrature error
    assert 2 * duplicated["coef[x]"] == approx(baseline.summary()["mean"]["coef[x]"], rel=0.02)


def test_cell_means_are_fitted():
    frame = make_frame(0).assign(y=lambda f: 30 * (f.g == "q") + 20 * (f.h == "v") + f.b)
    fitted = mp.fit(mp.Regression("y ~ 0 + g:h"), frame).predict().mean
    assert fitted == approx(frame.groupby(["g", "h"]).y.transform("mean"), abs=0.2)


def test_tiny_fixed_noise_gives_least_squares(data):
    means = mp.fit(mp.Regression("y ~ x", noise=1e-9), data).summary()["mean"]
    assert means[:2].to_numpy() == approx(np.polyfit(data.x, data.y, 1)[::-1])


def test_labelled_prior_argument_is_rejected():
    with pytest.raises(mp.ModelError, match="order"):
        mp.Gaussian(sd=pd.Series({"x": 1, "Intercept": 2}))
