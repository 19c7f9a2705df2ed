"""Results that would be numerically correct but misleading."""

import numpy as np
import pandas as pd
import pytest

import mmlppl as mp

R = mp.Regression
_rng = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": _rng.normal(size=120), "z": _rng.normal(3, 1, 120), "g": np.arange(120) % 8})
TABLE = TABLE.assign(a=list("pq") * 60, b=list("uuvu") * 30, y=_rng.poisson(np.exp(TABLE.x * 1.2)))


def test_new_groups_have_independent_effects():
    fit = mp.fit(R("y ~ x + (x | g)"), TABLE)
    assert fit.slope("x", over=TABLE.assign(g=99)).table["sd"][0] > fit.slope("x").table["sd"][0]
    over_options = ("balanced", TABLE.assign(g=99), TABLE.assign(g=TABLE.g + 100))
    population_variance, one_group_variance, eight_group_variance = (
        fit.slope("x", over=over).table["sd"][0] ** 2 for over in over_options
    )
    assert eight_group_variance - population_variance == pytest.approx(
        (one_group_variance - population_variance) / 8, rel=0.4
    )


def test_no_ratio_is_printed_for_a_term_that_interacts():
    (note,) = (text for text in mp.fit(R("y ~ x * z + a", family="poisson"), TABLE).notes if "ratios" in text)
    assert "a[T.q]" in note and "x" not in note and "z" not in note


def test_empty_cell_is_reported_as_extrapolation():
    fit = mp.fit(R("y ~ a + b + C(h)"), TABLE.assign(h=np.arange(120) % 3))
    assert "lack 1 of these" in str(fit.effect("a", by="b"))
    assert "lack" not in str(fit.effect("b", at={"a": "p"})) + str(fit.effect("a", at={"h": 1, "b": "u"}))


def test_r2_reports_an_offset():
    assert "offset" in str(mp.fit(R("y ~ offset(x)", family="poisson"), TABLE).r2())


def test_negligible_model_does_not_make_moments_nan():
    data = TABLE.assign(y=np.abs(5 + TABLE.x + _rng.normal(size=120)))
    comparison = mp.compare({"plain": R("y ~ x"), "log": R("log(y) ~ x")}, data)
    assert 0 < comparison.table["probability"]["log"] < 1e-3 and comparison.slope("x").table["sd"].notna().all()


def test_suggested_code_drops_missing_rows_and_an_offset_on_another_scale():
    data = TABLE.assign(y=TABLE.y.where(TABLE.index > 0))
    suggested = mp.fit(R("y ~ x + offset(0.1 * z)"), data, missing="drop").critique().next_models
    count_fit = eval(next(code for code in suggested if "negative_binomial" in code), {"mp": mp, "data": data})
    assert count_fit.n_dropped == 1 and not count_fit.model.design.formula.offsets
