"""Effects of a date, against the same model of the number of days."""

import numpy as np
import pandas as pd
import pytest

import mmlppl as mp
from mmlppl.presentation.cli import main
from mmlppl.presentation.findings import collect_findings

START = pd.Timestamp("2021-03-04")


@pytest.fixture(scope="module")
def rows():
    days, rng = np.repeat(np.arange(0, 120, 10), 3), np.random.default_rng(0)
    y = 0.05 * days + np.repeat(rng.normal(0, 0.5, 12), 3) + rng.normal(0, 0.3, 36)
    return pd.DataFrame({"date": (START + pd.to_timedelta(days, "D")).astype(str), "days": days, "y": y})


@pytest.fixture(scope="module")
def trend(rows):
    return mp.fit(mp.Regression("y ~ date", mp.Flat(), noise=0.5), rows)


def test_a_date_is_set_and_shown_as_a_date(rows, trend, tmp_path):
    line = np.polyfit(rows.days, rows.y, 1)
    trend.save(tmp_path / "fit.nc")
    for fit in (trend, mp.load(tmp_path / "fit.nc")):
        effect = fit.effect("date", at={"date": ["2021-03-04", pd.Timestamp("2021-09-04")]})
        assert effect.row_labels == ["2021-03-04", "2021-09-04"] and "2021-03-04 to 2021-06-22" in effect.notes[0]
        assert effect.table["mean"].tolist() == pytest.approx(np.polyval(line, [0, 184]), abs=1e-5)
    slope = trend.slope("date")
    assert slope.table["mean"].item() == pytest.approx(line[0]) and "each day of date" in slope.title
    assert collect_findings(trend, 0.9)["Effects, with 90% intervals"][0].sentence.startswith("Each day of date")
    assert "Apr" in [label.get_text() for label in trend.plot("date").axes[0].get_xticklabels()]
    with pytest.raises(mp.DataError, match="must hold dates"):
        trend.effect("date", at={"date": 2021})


def test_a_date_may_be_a_trend_and_a_grouping(rows):
    """Oracle: generalised least squares, and the best linear unbiased predictions of a balanced design."""
    fit = mp.fit(mp.Regression("y ~ date + (1 | date)", mp.Flat(), noise=0.3, group_sd=0.5), rows)
    means = rows.groupby("days")["y"].mean()
    line = np.polyfit(means.index, means, 1)
    fitted, table = np.polyval(line, means.index), fit.effect("date").table
    assert table["date"].astype(str).tolist() == rows.date.unique().tolist()
    assert table["mean"].to_numpy() == pytest.approx(fitted + 0.25 / (0.25 + 0.09 / 3) * (means - fitted), abs=1e-5)
    assert fit.slope("date").table["mean"].item() == pytest.approx(line[0])
    with pytest.raises(mp.ModelError, match="also a grouping"):
        fit.slope("date", over="observed")


def test_the_command_takes_dates(rows, tmp_path, capsys):
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    query = ["--contrast", "date", "--at", "date=2021-03-04,2021-04-01", "--hypothesis", "value > 0", "--prob", "0.9"]
    assert main(["effects", str(path), "y ~ date", *query]) == 0
    output = capsys.readouterr().out
    assert "2021-04-01 - 2021-03-04" in output and "central 90%" in output and "value > 0" in output
