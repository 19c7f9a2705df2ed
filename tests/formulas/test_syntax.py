"""The intercept follows R's rule, and quoted text never affects the grammar."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import mmlppl as mp

# From R: attr(terms(formula), "intercept") and attr(terms(formula), "term.labels").
R_TERMS = {
    "(0 + x)": "x",
    "((x - 1))": "x",
    "z + (x - 1)": "z x",
    "(x - 1) + 1": "Intercept x",
    "1 + (0 + x)": "x",
    "0 + (1 + x)": "Intercept x",
    "x + (0)": "x",
    "x - (1)": "x",
    "x - (-1)": "Intercept x",
    "x - 0": "Intercept x",
    "x + z - (z - 1)": "Intercept x",
    "x + z - (z + 1)": "x",
    "(0 + x):z": "x:z",
    "(1 + x):z": "Intercept x:z",
    "z * (x - 1)": "z x z:x",
    "0 + z * (1 + x)": "Intercept z x z:x",
    "(x - 1) / z": "x x:z",
    "(x + z - 1)^2": "x z x:z",
}
SYNTAX_TEXTS = ["(10, 20]", "[0, 5)", "a)", "a | b", "a ~ b", "`", "x^2", "{", "50%", "it's", '"', "'\"", "a\\", "<0>"]


@pytest.mark.parametrize(("side", "expected"), R_TERMS.items())
def test_terms_match_r(data, side, expected):
    fit = mp.fit(mp.Regression(f"y ~ {side}"), data)
    assert fit.idata.posterior.term.values.tolist() == expected.split()


@pytest.mark.parametrize(
    ("side", "fixed_terms", "group_terms"),
    [
        ("x + ((0 + x) | g)", ["Intercept", "x"], ["x"]),
        ("x + ((x - 1) || g)", ["Intercept", "x"], ["x"]),
        ("(1 | g) + (x - 1)", ["x"], ["Intercept"]),
    ],
)
def test_group_terms_match_lme4(data, side, fixed_terms, group_terms):
    fit = mp.fit(mp.Regression(f"y ~ {side}", mp.Gaussian(sd=3), noise=1, group_sd=1), data)
    assert fit.idata.posterior.term.values.tolist() == fixed_terms
    assert fit.groups()["term"].unique().tolist() == group_terms


@pytest.mark.parametrize("formula", ["y ~ x:1", "y ~ 0 * x", "y - 1 ~ x", "y ~ (1 | g - 1)"])
def test_a_constant_cannot_be_an_operand(formula):
    with pytest.raises(mp.ModelError, match="For arithmetic write I"):
        mp.Regression(formula)


@pytest.mark.parametrize("level", SYNTAX_TEXTS)
def test_any_text_is_a_level_or_a_column_name(level):
    name = level.replace("`", "(")
    frame = pd.DataFrame({name: [level, "other"] * 4, "y": np.tile([1.0, 4.0], 4) + np.repeat([-1, 1], 4)})
    for term, expected in ((f"C(`{name}`, reference={level!r})", [1, 3]), (f"I(`{name}` == {level!r})", [4, -3])):
        fit = mp.fit(mp.Regression(f"y ~ {term}", mp.Flat(), noise=1), frame)
        assert fit.summary()["mean"].tolist() == approx(expected)
