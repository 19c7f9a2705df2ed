import os
import tracemalloc

import dask
import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from pytest import approx
from threadpoolctl import threadpool_info

import mmlppl as mp
from mmlppl.parallel import run_jobs
from mmlppl.tables.stream import FileStream

R = mp.Regression
MODELS = {
    "plain": R("y ~ . - w"),
    "learnt": R("log(y) ~ poly(x, 3) * g + bs(z, df=4) + I(center(x) * w)"),
    "flat": R("y ~ rbf(x, 4) + log(w) + C(floor(z))", mp.Flat(), noise=mp.Jeffreys()),
}


@pytest.fixture(scope="module")
def frame():
    """Sorted, so that no block is representative. One level occurs only in the last rows, and one row is an outlier."""
    rng = np.random.default_rng(0)
    x, z = np.sort(rng.normal(50, 2, 3000)), rng.uniform(0, 4, 3000)
    g = np.append(rng.choice(["m", "n"], 2980), ["a"] * 20)
    y = np.exp(0.1 * (x - 50) + 0.2 * (g == "a") + rng.normal(2, 0.1, 3000))
    y[1234] = 90
    return pd.DataFrame({"x": x, "z": z, "g": g, "w": rng.uniform(1, 2, 3000), "y": y})


def assert_same_comparison(actual, expected):
    actual_table, expected_table = actual.table.copy(), expected.table.copy()
    assert actual_table.pop("elpd_loo_mcse").tolist() == approx(expected_table.pop("elpd_loo_mcse").tolist(), rel=0.1)
    pd.testing.assert_frame_equal(actual_table, expected_table, rtol=1e-8, atol=1e-5)
    assert actual.pointwise.to_numpy() == approx(expected.pointwise.to_numpy(), rel=1e-8, abs=1e-8)
    for name, fit in actual.fits.items():
        pd.testing.assert_frame_equal(fit.summary().iloc[:, :2], expected.fits[name].summary().iloc[:, :2], rtol=1e-7)


@pytest.mark.parametrize("kind", ["csv", "parquet", "directory"])
def test_a_stream_gives_the_in_memory_result_in_three_passes(frame, kind, tmp_path, monkeypatch):
    frame = frame.assign(w=frame.w.mask(frame.index // 500 == 1))  # an entire block is dropped
    if kind == "directory":
        for part in range(12):
            frame[part * 250 : (part + 1) * 250].to_csv(tmp_path / f"part-{part}.csv", index=False)
        (tmp_path / "_SUCCESS").touch()
    else:
        getattr(frame, f"to_{kind}")(tmp_path / f"rows.{kind}")
    source = tmp_path if kind == "directory" else mp.stream(tmp_path / f"rows.{kind}", block_rows=400)
    passes, original_method = [], FileStream.iter_blocks
    monkeypatch.setattr(
        FileStream, "iter_blocks", lambda self, columns: passes.append(1) or original_method(self, columns)
    )
    actual = mp.compare(MODELS, source, missing="drop")
    assert "Dropped 500 rows" in repr(actual) and len(passes) == 3
    assert_same_comparison(actual, mp.compare(MODELS, frame, missing="drop"))
    with pytest.raises(mp.DataError, match="'w' at (lines|rows) (2|50)"):
        mp.compare(MODELS, source)


def test_other_functions_accept_stream(frame, tmp_path):
    frame.to_parquet(tmp_path / "rows", partition_cols=["g"])
    source, frame = tmp_path / "rows", frame.sort_values("g", kind="stable")
    for model in (R("y + z ~ x + g"), R("z ~ x + g", mp.Laplace(1), mp.Gaussian(sd=9)), mp.Logistic("I(z > 2) ~ w")):
        actual, expected = (mp.fit(model, data, draws=400) for data in (source, frame))
        assert actual.loo().elpd == approx(expected.loo().elpd, abs=0.5 if actual.method == "mcmc" else 1e-7)
    assert mp.search("z ~ .", source).inclusion.to_dict() == approx(mp.search("z ~ .", frame).inclusion.to_dict())
    mp.fit(R("y ~ x + g"), source).save(tmp_path / "fit.nc")
    assert mp.load(tmp_path / "fit.nc").predict(frame[:2]).mean == approx(
        mp.fit(R("y ~ x + g"), frame).predict(frame[:2]).mean
    )


def test_missing_values_in_later_blocks_preserve_adjacent_cells(tmp_path):
    rows = pd.DataFrame({"x": np.arange(40) / 4, "g": [f"level {i}" for i in range(40)]})
    rows = rows.assign(x=rows.x.mask(rows.index % 3 == 1), g=rows.g.mask(rows.index % 3 == 2))
    rows.to_csv(tmp_path / "rows.csv", index=False)
    blocks = mp.stream(tmp_path / "rows.csv", block_rows=5).iter_blocks(None)
    pd.testing.assert_frame_equal(pd.concat([block.frame for block in blocks]), rows)


def test_errors_in_later_blocks_are_reported(frame, tmp_path):
    path = tmp_path / "rows.csv"
    frame.astype(object).assign(x=lambda f: f.x.mask(f.index == 2900, "#DIV/0!")).to_csv(path, index=False)
    with pytest.raises(mp.DataError, match="'#DIV/0!' at line 2902"):
        mp.fit(R("y ~ x"), mp.stream(path, block_rows=500))
    frame.astype(object).assign(x=lambda f: f.x.mask(f.index % 400 == 7, "?")).to_csv(path, index=False)
    with pytest.raises(mp.DataError, match="at line 9.*na="):  # no block is all numbers
        mp.fit(R("y ~ x"), mp.stream(path, block_rows=500))
    fit = mp.fit(R("y ~ z"), mp.stream(path))
    frame[:100].to_csv(path, index=False)
    with pytest.raises(mp.DataError, match="changed"):
        fit.loo()


def test_peak_memory_per_row_is_bounded(tmp_path):
    peak_bytes = []
    for row_count in (100_000, 300_000):
        pd.DataFrame(np.random.default_rng(0).normal(size=(row_count, 30))).add_prefix("v").to_parquet(
            tmp_path / "a.parquet"
        )
        tracemalloc.start()
        assert len(mp.fit(R("v0 ~ ."), mp.stream(tmp_path / "a.parquet", block_rows=5000)).pointwise.loo) == row_count
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] - peak_bytes[0] < 200_000 * 8 * 5


def test_results_are_independent_of_worker_count(data):
    models = [R("y ~ x"), R("y ~ x + z", mp.Laplace(2), mp.Gaussian(sd=9))]
    for call in (
        mp.compare,
        lambda *a, **k: mp.cross_validate(*a, 3, **k),
        lambda m, d, **k: mp.calibrate(m[0], d, 10, **k),
    ):
        pd.testing.assert_frame_equal(
            call(models, data, n_jobs=2).table, call(models, data, n_jobs=1).table, check_exact=True
        )
    thread_counts = run_jobs(
        lambda: {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"},
        [()] * 2,
        2,
        "",
    )
    assert thread_counts == [{1}, {1}]


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as connection:
        yield connection


def test_dask_partitions_and_joblib_on_a_cluster(client, frame, data):
    with client.as_current(), dask.config.set(scheduler=client):
        assert_same_comparison(mp.compare(MODELS, dd.from_pandas(frame, npartitions=11)), mp.compare(MODELS, frame))
        with joblib.parallel_config("dask", client=client):
            distributed_result = mp.cross_validate(R("y ~ x"), data, 4, n_jobs=-1)
            assert os.getpid() not in run_jobs(os.getpid, [()] * 2, -1, "")
    assert distributed_result.table.equals(mp.cross_validate(R("y ~ x"), data, 4).table)


def test_spline_accepts_unaligned_array(frame):
    """Dask produces unaligned arrays when it deserializes them from an offset in a message."""
    x = np.frombuffer(b"." + frame.x.to_numpy().tobytes(), offset=1)
    unaligned, model = pd.DataFrame({"x": x, "y": frame.y}, copy=False), R("y ~ bs(x, df=5)")
    assert not unaligned.x.to_numpy().flags.aligned
    assert mp.fit(model, unaligned).evidence().log == approx(mp.fit(model, frame).evidence().log)


def test_worker_crash_does_not_change_result(client, frame, tmp_path):
    marker, parent_pid = tmp_path / "lost", os.getpid()

    def crash_worker_once(x):
        if os.getpid() != parent_pid and x.min() > 52 and not marker.exists():
            marker.touch()
            os._exit(1)
        return np.sin(x)

    models = {"m": R("y ~ wave(x) + g", functions={"wave": crash_worker_once})}
    with dask.config.set(scheduler=client):
        actual = mp.compare(models, dd.from_pandas(frame, npartitions=11))
    assert marker.exists()
    assert_same_comparison(actual, mp.compare(models, frame))
