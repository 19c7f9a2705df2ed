"""A frame, a file, a stream, a directory and a Dask frame of the same table give the same fit."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pytest import approx

import mmlppl as mp

ROW_COUNT = 36
LARGE_INTEGER = 1234567890123456000
LEVELS = {
    "words": ["north", "None", "far east"],
    "padded": ["01", "1", "001"],
    "versions": ["1.1", "1.10", "1.2"],
    "sizes": ["9", "10", "100"],
    "partly numbers": ["01", "1.0", "A1"],
    "wells": ["1E2", "10E1", "2E1"],
    "long": [LARGE_INTEGER + 1, LARGE_INTEGER + 2, LARGE_INTEGER + 3],
    "longer": [f"{LARGE_INTEGER}001", f"{LARGE_INTEGER}002", f"{LARGE_INTEGER}003"],
    "doses": [0.5, 2.0, 10.0],
    "truths": [True, False],
    "ranked": ["low", "mid", "high"],
}
DTYPES = {"long": "Int64", "truths": "boolean", "ranked": pd.CategoricalDtype(LEVELS["ranked"], ordered=True)}


def make_frame(kind, shuffled=False, missing_rows=(), missing_z_count=0):
    """``z`` is missing in the first ``missing_z_count`` rows. Unless ``shuffled``, most blocks have one level."""
    rng = np.random.default_rng(1)
    codes = np.arange(ROW_COUNT) * len(LEVELS[kind]) // ROW_COUNT
    codes = rng.permutation(codes) if shuffled else codes
    g = pd.Series(
        [None if row in missing_rows else LEVELS[kind][code] for row, code in enumerate(codes)], dtype=DTYPES.get(kind)
    )
    x, z, noise = rng.normal(size=(3, ROW_COUNT)).round(6)
    return pd.DataFrame(
        {"x": x, "g": g, "z": np.where(np.arange(ROW_COUNT) < missing_z_count, np.nan, z), "y": x + 3 * codes + noise}
    )


def iter_typed_sources(frame, directory, block_rows, split_row):
    """Yield the sources that preserve column dtypes."""
    frame.to_parquet(directory / "rows.parquet")
    write_parts(frame, directory / "parquets", split_row, ["parquet", "parquet"])
    yield "dict", dict(frame)
    yield "arrow", pa.table(frame)
    yield "parquet", directory / "rows.parquet"
    yield "parquet stream", mp.stream(directory / "rows.parquet", block_rows=block_rows)
    yield "parquet directory", directory / "parquets"
    yield "parquet directory, read", mp.read(directory / "parquets")
    yield "dask", dd.from_pandas(frame, chunksize=block_rows)


def iter_text_sources(frame, directory, block_rows, split_row):
    frame.to_csv(directory / "rows.csv", index=False)
    frame.assign(g=frame.g.astype("str")).to_excel(directory / "rows.xlsx", index=False)
    write_parts(frame, directory / "texts", split_row, ["csv", "csv.gz"])
    write_parts(frame, directory / "mixed", split_row, ["csv", "parquet"])
    yield "polars", pl.from_pandas(frame)
    yield "csv", directory / "rows.csv"
    yield "xlsx", directory / "rows.xlsx"
    yield "csv stream", mp.stream(directory / "rows.csv", block_rows=block_rows)
    yield "csv directory", directory / "texts"
    yield "csv directory stream", mp.stream(directory / "texts", block_rows=block_rows)
    yield "mixed directory", directory / "mixed"


def write_parts(frame, directory, split_row, extensions):
    """Write two files. The first omits all-missing columns; the second differs in column order and letter case."""
    directory.mkdir()
    parts = frame[:split_row].dropna(axis=1, how="all"), frame[split_row:].iloc[:, ::-1].rename(columns={"x": "X"})
    for name, part, extension in zip("ab", parts, extensions, strict=True):
        getattr(part, f"to_{extension.split('.')[0]}")(directory / f"{name}.{extension}", index=False)


def assert_same_fit(actual, expected, source_name, compare_labels=True):
    assert actual.evidence().log == approx(expected.evidence().log, abs=1e-6), source_name
    assert actual.pointwise.loo == approx(expected.pointwise.loo, abs=1e-6), source_name
    if compare_labels:
        pd.testing.assert_series_equal(actual.summary()["mean"], expected.summary()["mean"], atol=1e-6, obj=source_name)


def assert_sources_agree(directory, kind, shuffled, missing_rows, block_rows, split_row, has_missing_z):
    frame, model = (
        make_frame(kind, shuffled, missing_rows, split_row * has_missing_z),
        mp.Regression("y ~ x + z + C(g)"),
    )
    expected = mp.fit(model, frame, missing="drop")
    assert sum("C(g)" in label for label in expected.summary().index) == len(LEVELS[kind]) - 1
    typed_sources = dict(iter_typed_sources(frame, directory, block_rows, split_row))
    for source_name, data in (typed_sources | dict(iter_text_sources(frame, directory, block_rows, split_row))).items():
        with dask.config.set(scheduler="synchronous"):
            actual = mp.fit(model, data, missing="drop")
            estimate = mp.mle(model, data, missing="drop") if source_name.endswith("directory") else None
        # Text formats do not store the level order, which affects only the reference level.
        assert_same_fit(actual, expected, source_name, compare_labels=source_name in typed_sources or kind != "ranked")
        assert actual.predict(frame.dropna()).mean == approx(expected.predict().mean, abs=1e-6), source_name
        assert estimate is None or estimate.log_likelihood == approx(
            mp.mle(model, frame, missing="drop").log_likelihood
        )


@pytest.mark.parametrize("kind", LEVELS)
def test_sources_agree_for_each_level_type(tmp_path, kind):
    assert_sources_agree(
        tmp_path, kind, shuffled=False, missing_rows={20}, block_rows=5, split_row=7, has_missing_z=True
    )


@given(
    kind=st.sampled_from(list(LEVELS)),
    shuffled=st.booleans(),
    missing_rows=st.sets(st.integers(0, ROW_COUNT - 1), max_size=3),
    block_rows=st.integers(3, ROW_COUNT),
    split_row=st.integers(1, 7),
    has_missing_z=st.booleans(),
)
@example(kind="long", shuffled=True, missing_rows={0, 1, 2}, block_rows=3, split_row=3, has_missing_z=False)
def test_sources_agree_for_any_row_partition(
    tmp_path_factory, kind, shuffled, missing_rows, block_rows, split_row, has_missing_z
):
    assert_sources_agree(
        tmp_path_factory.mktemp("routes"), kind, shuffled, missing_rows, block_rows, split_row, has_missing_z
    )


@pytest.mark.parametrize("kind", ["padded", "versions", "partly numbers", "long", "longer", "truths"])
def test_directory_read_in_memory_keeps_levels_distinct(tmp_path, kind):
    frame, model = make_frame(kind, missing_rows={0, 1, 2, 30}), mp.Regression("y ~ x + C(g)")
    write_parts(frame, tmp_path / "rows", 3, ["parquet", "csv"])
    frame[:12].to_csv(tmp_path / "rows" / "c.csv", index=False)
    expected = mp.fit(model, pd.concat([frame, frame[:12]]), missing="drop")
    assert_same_fit(mp.fit(model, mp.read(tmp_path / "rows"), missing="drop"), expected, kind)


def test_directory_includes_columns_absent_from_first_file(tmp_path):
    write_parts(make_frame("words", missing_z_count=7), tmp_path / "rows", 7, ["csv", "csv"])
    with pytest.raises(mp.DataError, match="missing in 'z' at lines 2, 3.* of a.csv"):
        mp.fit(mp.Regression("y ~ ."), tmp_path / "rows")


def test_factor_with_leading_numeric_levels_does_not_mutate_stream(tmp_path):
    frame = make_frame("words").assign(g=["01"] * 10 + ["a", "b"] * 13)
    frame.to_csv(tmp_path / "rows.csv", index=False)
    source, model = mp.stream(tmp_path / "rows.csv", block_rows=5), mp.Regression("y ~ x + g")
    for _ in range(2):
        assert_same_fit(mp.fit(model, source), mp.fit(model, frame), "stream")
        assert source.options == mp.stream(tmp_path / "rows.csv").options


@pytest.mark.parametrize("levels", [["10", "20", "100"], [10, 20, 100]])
def test_a_categorical_of_numbers_stays_a_factor_in_parquet(tmp_path, levels):
    frame, model = make_frame("words").assign(g=pd.Categorical(np.repeat(levels, 12), levels)), mp.Regression("y ~ g")
    frame.to_parquet(tmp_path / "rows.parquet")
    frame.to_parquet(tmp_path / "parts", partition_cols=["g"])
    for data in (tmp_path / "rows.parquet", mp.stream(tmp_path / "rows.parquet", block_rows=5), tmp_path / "parts"):
        assert_same_fit(mp.fit(model, data), mp.fit(model, frame), str(data))


@pytest.mark.parametrize("index", [["g"], ["year"], ["g", "year"]])
def test_named_index_is_used_only_when_referenced(tmp_path, index):
    frame = make_frame("words").assign(year=range(2000, 2000 + ROW_COUNT))
    indexed = frame.set_index(index)
    indexed.to_parquet(path := tmp_path / "rows.parquet")
    sources = [indexed, path, mp.stream(path, block_rows=5), tmp_path, mp.read(tmp_path)]
    if len(index) == 1:
        sources.append(dd.from_pandas(indexed, 3, sort=False))
    for formula, expected in (("y ~ x + g + year", frame), ("y ~ .", frame.drop(columns=index))):
        for data in sources:
            assert_same_fit(mp.fit(mp.Regression(formula), data), mp.fit(mp.Regression(formula), expected), formula)


def test_levels_match_by_value_when_unambiguous(tmp_path):
    make_frame("doses").to_csv(path := tmp_path / "rows.csv", index=False, float_format="%.2f")
    fit = mp.fit(mp.Regression("y ~ C(g, reference=0.5)"), path)
    assert fit.predict({"g": [10, 0.5]}).mean == approx(fit.predict().mean[[-1, 0]])
    assert fit.update(path).predict(path).mean[0] == approx(fit.predict().mean[0], abs=0.1)
    versions = mp.fit(mp.Regression("y ~ C(g)"), make_frame("versions").query("g != '1.10'"))
    with pytest.raises(mp.DataError, match="level '1.10'"):
        versions.predict({"g": ["1.10"]})
