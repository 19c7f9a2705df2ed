"""Messages name a row by its position or its line, and never by its index label."""

import numpy as np
import pandas as pd
import pytest

import mmlppl as mp


@pytest.fixture
def patients():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 2, 60)
    table = pd.DataFrame({"x": x, "y": 5 + x + rng.normal(0, 0.3, 60)}, [f"PATIENT{row}" for row in range(60)])
    table.iloc[[2, 30], 0] = np.nan
    return table


@pytest.mark.parametrize("source_type", ["frame", "parquet", "stream"])
def test_positions_count_dropped_rows(patients, source_type, tmp_path):
    patients.iloc[47, 1] = -1
    patients.to_parquet(path := tmp_path / "rows.parquet")
    source = {"frame": patients, "parquet": path, "stream": mp.stream(path, block_rows=20)}[source_type]
    with pytest.raises(mp.DataError, match=r"at row 47 \(counting from 0\)"):
        mp.fit(mp.Regression("log(y) ~ x"), source, missing="drop")


def test_a_later_parquet_block_counts_from_the_start_of_its_file(patients, tmp_path):
    patients[3:].to_parquet(tmp_path / "rows.parquet")
    with pytest.raises(mp.DataError, match=r"'x' at row 27 \(counting from 0\)"):
        mp.fit(mp.Regression("y ~ x"), mp.stream(tmp_path / "rows.parquet", block_rows=20))


def test_an_update_continues_the_positions(patients):
    fit = mp.fit(mp.Regression("y ~ x"), patients[:20], missing="drop").update(patients[20:], missing="drop")
    assert fit.describe_rows([57]) == "row 59 (counting from 0)"


def test_comparison_names_positions_and_python_results_keep_the_index(patients):
    patients.iloc[47, 1] = 60
    comparison = mp.compare({"a": mp.Regression("y ~ x"), "b": mp.Regression("y ~ 1")}, patients, missing="drop")
    fit = comparison.fits["a"]
    assert fit.critique().table.loc["outliers", "about"] == "row 47 (counting from 0)"
    assert fit.predict().to_frame().index.equals(patients.dropna().index)
    assert fit.loo_pit().index.equals(patients.dropna().index)
