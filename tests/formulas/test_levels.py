"""Comparisons of a column with one of its levels."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import mmlppl as mp

GRADES = pd.CategoricalDtype(["none", "low", "mid", "high"], ordered=True)


@pytest.fixture
def graded_data(data):
    return data.assign(grade=data.g.map({"a": "low", "b": "mid", "c": "high"}).astype(GRADES))


def assert_matches_indicator_fit(term, data, flags):
    actual = mp.fit(mp.Regression(f"y ~ I({term})"), data)
    frame = mp.read(data.path) if hasattr(data, "path") else data
    expected = mp.fit(mp.Regression("y ~ flag"), {"y": frame.y, "flag": np.asarray(flags, dtype=float)})
    assert actual.summary()["mean"].to_numpy() == approx(expected.summary()["mean"].to_numpy())
    return actual


@pytest.mark.parametrize("term", ['grade > "low"', 'grade >= "mid"', '"low" < grade', 'grade != "low"'])
def test_ordered_comparison_in_memory_streamed_and_reloaded(graded_data, term, tmp_path):
    graded_data.to_parquet(tmp_path / "rows.parquet")
    assert_matches_indicator_fit(term, mp.stream(tmp_path / "rows.parquet", block_rows=5), graded_data.g != "a")
    fit = assert_matches_indicator_fit(term, graded_data, graded_data.g != "a")
    fit.save(tmp_path / "fit.nc")
    assert mp.load(tmp_path / "fit.nc").predict({"grade": ["high", "low"]}).mean == approx(fit.predict().mean[[-1, 0]])


def test_ordered_comparison_rejects_unseen_level(graded_data):
    with pytest.raises(mp.DataError, match="'top' at row 1"):
        mp.fit(mp.Regression('y ~ I(grade > "low")'), graded_data).predict({"grade": ["none", "top"]})


@pytest.mark.parametrize(
    ("term", "pattern"),
    [
        ('g == "B"', "no level 'B'. Did you mean 'b'"),
        ('g != "d"', "no level 'd'"),
        ('grade > "medium"', "no level 'medium'"),
        ('g > "a"', "no order.*ordered=True"),
        ('x > "2"', "Leave out the quotes"),
    ],
)
def test_undefined_comparisons_are_rejected(graded_data, term, pattern):
    with pytest.raises((mp.DataError, mp.ModelError), match=pattern):
        mp.fit(mp.Regression(f"y ~ z + I({term}):z"), graded_data)
    with pytest.raises((mp.DataError, mp.ModelError), match=pattern):
        mp.fit(mp.Logistic(f"I({term}) ~ z"), graded_data)


def test_rare_level_may_be_absent_from_fold_or_block(data, tmp_path):
    data = data.assign(g=[*data.g[:-1], "rare"])
    data.to_csv(tmp_path / "rows.csv", index=False)
    model = mp.Regression('y ~ I(x * (g == "rare"))', prior=mp.Gaussian(sd=1))
    streamed = mp.fit(model, mp.stream(tmp_path / "rows.csv", block_rows=5))
    assert streamed.evidence().log == approx(mp.fit(model, data).evidence().log)
    assert np.isfinite(mp.cross_validate(model, data, 3).table.select_dtypes("number").iloc[0, 0])


def test_dates_compare_as_dates(data):
    days = pd.date_range("2020-01-25", periods=len(data))
    for column in (days, days.strftime("%Y-%m-%d"), days.tz_localize("Asia/Tokyo")):
        assert_matches_indicator_fit('day > "2020-02-01"', data.assign(day=column), days > "2020-02-01")


def test_legacy_fit_without_comparison_state_predicts(data, tmp_path):
    fit = mp.fit(mp.Regression('y ~ I(g == "b")'), data)
    expected = fit.predict({"g": ["a"]}).mean
    fit.save(tmp_path / "fit.nc")
    loaded = mp.load(tmp_path / "fit.nc")
    loaded.model.learnt.states.clear()
    loaded.save(tmp_path / "old.nc")
    assert mp.load(tmp_path / "old.nc").predict({"g": ["a"]}).mean == approx(expected)
