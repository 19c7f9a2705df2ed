"""A column of dates is a numeric predictor that counts in days, and a factor with ISO labels."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pytest import approx

import mmlppl as mp
from mmlppl.inference.persistence.rows import decode_table, encode_table
from mmlppl.tables.reading import coerce_table

DATES = pd.Series(pd.date_range("2021-03-01", periods=20))
DAYS = 18687.0 + np.arange(20)
ISO_LABELS = [f"2021-03-{day:02d}" for day in range(1, 21)]
FRAME = pd.DataFrame({"date": DATES, "y": 0.5 * np.arange(20) + np.sin(np.arange(20))})
DAY_FIRST_FRAME = FRAME.assign(date=DATES.dt.strftime("%d/%m/%Y"))
FORMATS = ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%m/%d/%y", "%d-%b-%y", "%d%b%Y", "%B %d, %Y", "%m/%d/%Y %I:%M %p"]
COLUMNS = {
    "nanoseconds": DATES.dt.as_unit("ns"),
    "objects": DATES.dt.date,
    "periods": DATES.dt.to_period("D"),
    "arrow dates": DATES.astype("date32[pyarrow]"),
    **{date_format: DATES.dt.strftime(date_format) for date_format in FORMATS},
}


def assert_dates(table, rows=slice(None)):
    assert table.is_date("date") and table.is_numeric("date")
    assert table.get_numbers("date").tolist() == DAYS[rows].tolist()
    assert table.get_range("date") == (DAYS[rows].min(), DAYS[rows].max())
    assert list(table.get_labels("date")) == ISO_LABELS[rows]


@pytest.mark.parametrize("kind", COLUMNS)
def test_dates_survive_table_operations(kind):
    frame = FRAME.assign(date=COLUMNS[kind])
    table = coerce_table(frame)
    assert_dates(table.take(slice(1, 4)).assign({"z": 1}), slice(1, 4))
    assert_dates(table.take(slice(5)).append_rows(coerce_table(FRAME[5:])))
    assert_dates(coerce_table(FRAME).take(slice(1, 20)).assign({"date": COLUMNS[kind].array[1:]}), slice(1, 20))
    assert_dates(decode_table(encode_table(table)))
    assert_dates(decode_table(encode_table(table.select_complete(["date"]).take(slice(3)))), slice(3))
    assert_dates(table)
    assert frame["date"].equals(COLUMNS[kind])


def test_times_are_fractions_of_a_day_in_utc():
    table = coerce_table(
        {
            "local": ["1970-01-02 06:00", "1969-12-31"],
            "offset": ["1970-01-02T07:00+01:00", "1970-01-02T00:00-12:00"],
            "zone": pd.to_datetime(["1970-01-02 09:00", None]).tz_localize("Asia/Tokyo"),
            "month": ["1970-02", "Mar 1970"],
        }
    )
    numbers = [table.get_numbers(name) for name in table.names]
    np.testing.assert_array_equal(numbers, [[1.25, -1], [1.25, 1.5], [1, np.nan], [31, 59]])
    assert list(table.get_labels("local")) == ["1970-01-02 06:00:00", "1969-12-31"]
    assert table.get_labels("offset")[0] == "1970-01-02T07:00+01:00"


def test_every_source_gives_the_fit_to_days(tmp_path):
    DAY_FIRST_FRAME.to_csv(path := tmp_path / "rows.csv", index=False)
    FRAME.to_excel(tmp_path / "rows.xlsx", index=False)
    FRAME.assign(date=DATES.dt.date).to_parquet(tmp_path / "rows.parquet")
    model = mp.Regression("y ~ date")
    expected = mp.fit(model, FRAME.assign(date=DAYS)).predict({"date": [DAYS[14]]}).mean
    for source in (*tmp_path.iterdir(), mp.stream(path, block_rows=5), pl.from_pandas(FRAME)):
        fit = mp.fit(model, source)
        for date in ("2021-03-15", "3/15/2021", DATES[14]):
            assert fit.predict({"date": [date]}).mean == approx(expected)
    assert mp.read(path)["date"].tolist() == DATES.tolist()
    assert mp.read(path, text="date")["date"][0] == "01/03/2021"


def test_ambiguous_order_requires_dayfirst(tmp_path):
    DAY_FIRST_FRAME[:12].to_csv(path := tmp_path / "rows.csv", index=False)
    for source in (path, mp.stream(path, block_rows=5)):
        with pytest.raises(mp.DataError, match="'01/03/2021' at line 2.*either way round.*dayfirst=True"):
            mp.fit(mp.Regression("y ~ date"), source)
    assert mp.read(path, dayfirst=True)["date"].tolist() == DATES[:12].tolist()
    assert mp.stream(path, dayfirst=False).to_pandas()["date"][1] == pd.Timestamp("2021-02-03")
    DAY_FIRST_FRAME.to_csv(path, index=False)
    with pytest.raises(mp.DataError, match="'13/03/2021' at line 14.*dayfirst=False"):
        mp.read(path, dayfirst=False)


@pytest.mark.parametrize("cell", ["03/25/2021", "31/02/2021", "2021-03-04", "unknown"])
@pytest.mark.parametrize("row", [0, 7])
def test_invalid_date_error_names_cell(cell, row):
    frame = DAY_FIRST_FRAME.assign(date=DAY_FIRST_FRAME["date"].mask(FRAME.index == row, cell))
    with pytest.raises(mp.DataError, match=f"'date' holds dates, but '{cell}' at row {row} "):
        mp.fit(mp.Regression("y ~ date"), frame)


def test_missing_date_is_dropped():
    table = coerce_table(DAY_FIRST_FRAME.assign(date=DAY_FIRST_FRAME["date"].where(FRAME.index > 0)))
    assert_dates(table.select_complete(["date", "y"], "drop"), slice(1, None))


@pytest.mark.parametrize("formula", ["y ~ C(date)", "y ~ (1 | date)"])
def test_date_levels_match_in_any_format(formula):
    fit = mp.fit(mp.Regression(formula), DAY_FIRST_FRAME.iloc[[0, 7, 14] * 4].assign(y=FRAME["y"][:12].array))
    for date in ("15 Mar 2021", DATES[14]):
        assert fit.predict({"date": [date]}).mean == approx(fit.predict().mean[2])
    with pytest.raises(mp.DataError, match="dayfirst="):
        fit.predict({"date": ["08/03/2021"]})


@pytest.mark.parametrize("levels", [["2021-03-02 00:00:00", "2021-03-01 00:00:00"], ["02/03/2021", "01/03/2021"]])
def test_levels_of_earlier_saved_fits_match(levels):
    assert coerce_table(DAY_FIRST_FRAME).get_level_codes("date", levels)[:3].tolist() == [1, 0, -1]


@pytest.mark.parametrize("values", [["May", "June"], ["1.2.10", "1.13.2"], ["2021Q1", "2021Q2"], [20210301, 20210302]])
def test_other_columns_are_not_dates(values):
    assert not coerce_table({"x": values}).is_date("x")


def test_categorical_of_dates_is_a_factor():
    assert coerce_table({"date": pd.Categorical(ISO_LABELS)}).is_factor("date")
