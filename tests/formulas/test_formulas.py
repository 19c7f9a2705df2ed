import formulaic
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.special import expit

import mmlppl as mp


def build_design_matrix(formula, data, new_data=None, **options):
    return mp.fit(mp.Regression(formula, **options), data).model.design_matrix(data if new_data is None else new_data)


@pytest.mark.parametrize(
    "terms",
    [
        "x * z",
        "g * x",
        "0 + g + x",
        "x:g",
        "g / x",
        "(x + z + g)**2 - x:z",
        "poly(x, 3)",
        "bs(x, df=5)",
        "0 + g:C(hit)",
    ],
)
def test_designs_match_formulaic(data, terms):
    assert build_design_matrix(f"y ~ {terms}", data).to_numpy() == approx(
        formulaic.model_matrix(terms, data).to_numpy(), abs=1e-12
    )


def test_bases_match_definitions(data):
    x = data.x.to_numpy()[:, None]
    centres = np.linspace(x.min(), x.max(), 4)
    z = (x - centres) / (centres[1] - centres[0])
    for term, values in {
        "rbf(x, 4)": np.exp(-(z**2) / 2),
        "sigmoid(x, 4)": expit(z),
        "tanh(x, 4)": np.tanh(z),
        "tanh(x)": np.tanh(x),
        "rbf(x, centres=[1, 2.5], width=0.4)": np.exp(-(((x - [1, 2.5]) / 0.4) ** 2) / 2),
        "fourier(x, 1, period=3)": np.hstack([np.sin(2 * np.pi * x / 3), np.cos(2 * np.pi * x / 3)]),
        "poly(x, 3, raw=True)": x ** [1, 2, 3],
        "I(x^2 + (x > 2))": x**2 + (x > 2),
        "I(g == 'b')": (data.g == "b").to_numpy()[:, None],
    }.items():
        assert build_design_matrix(f"y ~ 0 + {term}", data).to_numpy() == approx(values * 1.0, abs=1e-12), term


def test_natural_splines_extrapolate_linearly(data):
    extrapolated = build_design_matrix("y ~ cr(x, df=3)", data, {"x": [5, 6, 7, 8]}).to_numpy()
    assert np.diff(extrapolated, 2, axis=0) == approx(0, abs=1e-10)


def test_user_function_must_be_row_independent(data):
    functions = {"hinge": lambda x, at=2: np.column_stack([np.maximum(x - at, 0), x]), "leaky": lambda x: x - x.mean()}
    matrix = build_design_matrix("y ~ hinge(x, at=3)", data, functions=functions)
    assert matrix["hinge(x, at=3)[1]"].to_numpy() == approx(np.maximum(data.x - 3, 0))
    with pytest.raises(mp.ModelError, match="depending on the other rows"):
        build_design_matrix("y ~ leaky(x)", data, functions=functions)


@pytest.mark.parametrize(
    "terms", ["scale(x) + g", "poly(x, 3) * g", "rbf(x, 5) + center(z)", "bs(x, df=4) + cr(z, df=3)"]
)
@given(st.lists(st.integers(0, 29), min_size=1, max_size=5))
def test_prediction_is_independent_of_other_rows(terms, rows):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(30, 3)), columns=list("xzy")).assign(g=list("abc") * 10)
    fit, new = mp.fit(mp.Regression(f"y ~ {terms}"), frame), frame.assign(x=frame.x * 2).drop(columns="y")
    pd.testing.assert_frame_equal(fit.predict(new.iloc[rows]).to_frame(), fit.predict(new).to_frame().iloc[rows])


def test_special_column_names_do_not_collide(data):
    names = {"x": "a b", "z": "a-b", "g": "noise_sd", "hit": "Intercept", "y": "yield"}
    fit = mp.fit(
        mp.Regression("yield ~ center(`a b`) + center(`a-b`) + noise_sd + Intercept"), data.rename(columns=names)
    )
    baseline = mp.fit(mp.Regression("y ~ center(x) + center(z) + g + hit"), data)
    assert fit.summary().to_numpy() == approx(baseline.summary().to_numpy()) and fit.summary().index.is_unique
    dot_fit = mp.fit(mp.Regression("y ~ log(M.F) + . - g"), data.rename(columns={"x": "M.F", "z": "키 (cm)"}))
    assert list(dot_fit.idata["posterior"]["term"].values) == ["Intercept", "log(`M.F`)", "M.F", "키 (cm)", "hit"]


@pytest.mark.parametrize(
    ("formula", "pattern"),
    [
        ("y ~ x**2", r"I\(x\*\*2\)"),
        ("y ~ x + x^3", r"I\(x\*\*3\)"),
        ("y ~ x * x", r"I\(x\*\*2\)"),
        ("y ~ 2 * x", "inside I"),
        ("y ~ x - z", "subtracts z"),
        ("y ~ x + y", "both sides"),
        ("x + z", "one ~"),
        ("y ~ (x", "brackets"),
        ("y ~ x + (1 | g) * z", "formula|group"),
        ("y ~ np.log(x)", "Did you mean 'log'"),
        ("y ~ I(x * 0 + __import__('math').pi)", "formula|function"),
        ("y ~ I([v for v in x])", "formula"),
        ("y ~ I(x - x.mean())", "no function"),
        ("y ~ rbf(x)", "number of centres"),
        ("y ~ rbf(x, 3, centers=[1])", "centres"),
        ("y ~ poly(x, 1000)", "limit"),
        ("y ~ rbf(x, 100):rbf(z, 100)", "limit"),
        ("y ~ I(" + "-" * 300 + "x)", "nested|brackets"),
    ],
)
def test_invalid_formulas_are_rejected(data, formula, pattern):
    with pytest.raises(mp.ModelError, match=pattern):
        mp.fit(mp.Regression(formula), data)


def test_errors_identify_invalid_values(data):
    fit = mp.fit(mp.Regression("y ~ x + g"), data)
    with pytest.raises(mp.DataError, match="Column g has the level 'z' at row 1"):
        fit.predict({"x": [1, 2], "g": ["a", "z"]})
    with pytest.raises(mp.DataError, match="'x' at row 1"):
        fit.predict({"x": [1, None], "g": ["a", "b"]})
    with pytest.raises(mp.DataError, match="'x' must hold numbers"):
        fit.predict({"x": ["a"], "g": ["a"]})
    with pytest.raises(mp.DataError, match="no column 'hits'. Did you mean 'hit'"):
        mp.fit(mp.Regression("y ~ . - hits"), data)
    for missing in ("raise", "drop"):
        with pytest.raises(mp.DataError, match="'x' is infinite .* at row 4"):
            mp.fit(fit.model, data.assign(x=data.x.mask(data.index == 4, np.inf)), missing=missing)
    with pytest.raises(mp.DataError, match=r"log\(z\) is undefined"):
        mp.fit(mp.Regression("y ~ log(z)"), data)


def test_unobserved_declared_level_has_prior_uncertainty(data):
    prediction = mp.fit(mp.Regression("y ~ C(g, levels=['a', 'b', 'c', 'd'])"), data).predict({"g": ["a", "d"]})
    assert prediction.epistemic_sd[1] > 2 * prediction.epistemic_sd[0]


def test_predictions_mark_extrapolation_and_allow_no_rows(data):
    fit = mp.fit(mp.Regression("y ~ rbf(x, 4)"), data)
    assert list(fit.predict({"x": [0, 2, 9]}).outside) == [True, False, True]
    assert len(fit.predict(data[:0]).to_frame()) == 0


def test_mutating_data_after_fit_has_no_effect(data):
    arrays = {name: data[name].to_numpy(copy=True) for name in ("x", "y")}
    expected = mp.fit(mp.Regression("y ~ x"), data).loo().elpd
    fits = [mp.fit(mp.Regression("y ~ x"), source) for source in (data, arrays)]
    data.loc[:, "y"], arrays["x"][:] = 0.0, 0.0
    assert [fit.loo().elpd for fit in fits] == approx([expected] * 2)
