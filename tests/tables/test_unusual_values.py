"""Unusual names, cells and column types are read correctly or rejected with the cause."""

from contextlib import nullcontext

import dask
import dask.dataframe as dd
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from pytest import approx

import mmlppl as mp
from mmlppl.backend import store


@pytest.mark.parametrize("formula", ["y ~ C(flag)", "y ~ flag", 'y ~ I(flag == "True")', "y ~ C(flag) + (1 | site)"])
@pytest.mark.parametrize("source_type", ["dask", "csv", "parquet", "one file"])
@pytest.mark.filterwarnings("ignore:Group effects cannot be streamed")
def test_booleans_among_zeros_and_ones_are_two_levels(formula, source_type, tmp_path):
    flags = np.tile([0, 1], 20)
    frame = pd.DataFrame({"flag": flags, "site": np.repeat(list("abcd"), 10), "y": 3 * flags + np.sin(np.arange(40))})
    parts = [frame[:20].astype({"flag": bool}), frame[20:]]
    source = tmp_path
    if source_type == "dask":
        source = dd.from_delayed(list(map(dask.delayed, parts)), meta=frame[:0], verify_meta=False)
    elif source_type == "one file":
        pd.concat(parts).to_csv(source := tmp_path / "rows.csv", index=False)
    else:
        for index, part in enumerate(parts):
            getattr(part, f"to_{source_type}")(tmp_path / f"{index}.{source_type}", index=False)
    fit = mp.fit(mp.Regression(formula, mp.Flat()), source)
    coefficients = fit.summary()["mean"].filter(like="flag")
    assert coefficients.tolist() == approx([frame.y[1::2].mean() - frame.y[::2].mean()], abs=1e-6)
    assert np.isfinite(fit.loo().elpd)


def test_a_leading_tilde_is_part_of_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~data.csv").write_text("y\n1\n2\n4\n")
    for source in ("~data.csv", mp.stream("~data.csv"), mp.read("~data.csv")):
        assert mp.fit(mp.Regression("y ~ 1"), source).n_rows == 3
    monkeypatch.setenv("MMLPPL_CACHE_DIR", "~cache.d")
    store.write_entry("key", b"content")
    assert store.read_entry("key") == b"content"


@pytest.mark.parametrize("row", [3, 700, 2900])
def test_hexadecimal_is_text_in_any_row(row, tmp_path):
    cells = ["0x1F" if index == row else str(index) for index in range(3000)]
    (tmp_path / "rows.csv").write_text("\n".join(["x", *cells]))
    assert mp.read(tmp_path / "rows.csv")["x"].tolist() == cells


@pytest.mark.parametrize("row", [1, 250])
@pytest.mark.parametrize("length", [140_000, 3_000_000])
def test_a_long_cell_is_read(row, length, tmp_path):
    notes = ["word " * (length // 5) + "end" if index == row else "none" for index in range(300)]
    lines = [f'{index},"{note}"' for index, note in enumerate(notes)]
    (tmp_path / "rows.csv").write_text("\n".join(["x,note", *lines, "300"]))  # a short row selects Python's reader
    assert mp.read(tmp_path / "rows.csv")["note"][:300].tolist() == notes


@pytest.mark.parametrize(("value", "number_format"), [(-1e18, "yyyy-mm-dd"), (1e18, "[h]:mm:ss")])
def test_out_of_range_date_cell_is_rejected(value, number_format, tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["x", "day"], [1, value], [2, 3]):
        workbook.active.append(row)
    workbook.active["B2"].number_format = number_format
    workbook.save(tmp_path / "rows.xlsx")
    with pytest.raises(mp.DataError, match="'Sheet' of rows.xlsx has a date or duration cell that is out of range"):
        mp.read(tmp_path / "rows.xlsx")


@pytest.mark.parametrize("dtype", [pl.Int128, pl.UInt128])
def test_128_bit_integer_error_names_column(dtype):
    frame = pl.DataFrame({"count": pl.Series([1, 2, 3], dtype=dtype), "y": [1.0, 3.0, 2.0]})
    with pytest.raises(mp.DataError, match="128-bit integers in 'count'.*Cast"):
        mp.fit(mp.Regression("y ~ count"), frame)


@pytest.mark.parametrize("source_type", ["file", "directory", "stream"])
@pytest.mark.parametrize("as_text", [False, True])
def test_parquet_keeps_the_order_of_categories_or_warns(source_type, as_text, tmp_path):
    grades = pd.Categorical(np.tile([1, 2, 3], 4), categories=[3, 2, 1], ordered=True)
    frame = pd.DataFrame({"g": grades.rename_categories(str) if as_text else grades, "y": np.sin(np.arange(12))})
    frame.to_parquet(path := tmp_path / "rows.parquet")
    source = {"file": path, "directory": tmp_path, "stream": mp.stream(path, block_rows=2)}[source_type]
    term = "g" if as_text else "C(g, levels=[3, 2, 1])"  # the warning's two remedies
    with nullcontext() if as_text else pytest.warns(UserWarning, match="'g' was an ordered Categorical"):
        summary = mp.fit(mp.Regression(f"y ~ {term}", mp.Flat()), source).summary()
    means = frame.y.to_numpy().reshape(4, 3).mean(axis=0)
    assert summary["mean"].iloc[:3].tolist() == approx([means[2], means[1] - means[2], means[0] - means[2]])
