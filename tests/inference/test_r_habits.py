"""``update`` with a formula, and the errors that name the replacement for a call from R."""

import pickle

import pandas as pd
import pytest

import mmlppl as mp
from mmlppl.formulas.formula import parse_formula
from mmlppl.inference.formula_update import is_formula, update_formula


@pytest.mark.parametrize(
    ("old", "change", "expected"),
    [
        ("y ~ x + z", ". ~ . - x", "y ~ z"),
        ("y ~ x * z", "~ . - x:z", "y ~ x + z"),
        ("y ~ x", "log(.) ~ . + I(x**2)", "log(y) ~ x + I(x ** 2)"),
        ("y ~ x", ".~.-x", "y ~ 1"),
        ("y ~ 0 + x", ". ~ . + z", "y ~ 0 + x + z"),
        ("y ~ 0 + x", ". ~ . * z", "y ~ 0 + x + z + x:z"),
        ("y ~ 0 + x", ". ~ . + 1", "y ~ x"),
        ("y ~ x + z", ". ~ .^2 - 1", "y ~ 0 + x + z + x:z"),
        ("y ~ s(x) + offset(log(t)) + z", ". ~ . - s(x)", "y ~ z + offset(log(t))"),
        ("y ~ x + (x || g) + (1 | h)", ". ~ . - (1|h) + `a . b`", "y ~ x + `a . b` + (x || g)"),
        ("y ~ x + (1 | g)", ". ~ Sepal.Length", "y ~ `Sepal.Length`"),
    ],
)
def test_formula_is_updated_as_in_r(old, change, expected):
    assert update_formula(parse_formula(old, {}, []), change, {}) == expected


def test_update_keeps_the_options_and_rows(data):
    data.loc[3, "x"] = None
    options = {"prior": mp.Gaussian(sd=2), "noise": 0.5}
    updated = mp.fit(mp.Regression("y ~ x", **options), data, missing="drop").update(". ~ . - x + z")
    expected = mp.fit(mp.Regression("y ~ z", **options), data.drop(index=3))
    pd.testing.assert_frame_equal(updated.summary(), expected.summary())
    assert (updated.n_rows, updated.n_dropped, updated.update("~ . + g").n_rows) == (22, 1, 22)


@pytest.mark.parametrize(
    ("change", "message"), [(". ~ . - w", "no term w"), (". ~ . - (1 | g)", "no groups"), (". ~ . +", "incomplete")]
)
def test_invalid_change_is_rejected(data, change, message):
    with pytest.raises(mp.ModelError, match=message):
        mp.fit(mp.Regression("y ~ x"), data).update(change)


def test_paths_are_not_formulas():
    assert [is_formula(text) for text in ("~/rows.csv", "~rows.csv", "~ . - x")] == [False, False, True]


def test_names_from_r_give_the_replacement(data):
    fit = mp.fit(mp.Regression("y ~ x"), data)
    for name, hint in {"coef": "summary", "ranef": "groups", "AIC": "compare", "sumary": "'summary'"}.items():
        with pytest.raises(AttributeError, match=hint):
            getattr(fit, name)
    with pytest.raises(TypeError, match=r"fit.predict\(table\)"):
        fit.predict(newdata=data)
    with pytest.raises(TypeError, match=r"mp.Regression\(formula, family="):
        mp.fit("y ~ x", data, family="poisson")
    with pytest.raises(mp.ModelError, match=r"Write Regression\('y ~ x'\)"):
        mp.fit("y ~ x", data)
    assert pickle.loads(pickle.dumps(fit)).n_rows == 23
