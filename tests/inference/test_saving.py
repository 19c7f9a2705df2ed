import json
import subprocess
import sys
from pathlib import Path

import arviz_base
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from pytest import approx
from saved_fits import FORMAT_3, MODELS, SINCE_FORMAT_2, TABLE, answers

import mmlppl as mp
from mmlppl.inference.persistence.legacy_formulas import migrate_formula

SAVED = Path(__file__).parents[1] / "saved"
CASES = [
    *((model, "auto") for model in MODELS.values()),
    (MODELS["outputs"], "mcmc"),
    (mp.Logistic("hit ~ 1"), "exact"),
]


@pytest.mark.parametrize(("model", "method"), CASES, ids=repr)
def test_a_loaded_fit_is_the_same_fit(model, method, tmp_path):
    fit = mp.fit(model, TABLE, method)
    fit.save(path := tmp_path / "fit.nc")
    mp.load(path).save(path)
    loaded = mp.load(path)
    assert loaded.model == fit.model and loaded.evidence() == fit.evidence()
    assert repr(fit).startswith(repr(loaded))  # the critique, which follows, needs the rows
    pd.testing.assert_frame_equal(loaded.predict(TABLE).to_frame(), fit.predict(TABLE).to_frame(), rtol=1e-12)
    for data in (None, TABLE):
        pd.testing.assert_frame_equal(mp.compare({"m": loaded}, data).table, mp.compare({"m": fit}).table, atol=0.02)
    assert arviz_base.convert_to_datatree(str(path))["posterior"].dataset.equals(fit.idata["posterior"].dataset)
    loaded.report(tmp_path / "fit.html")
    assert fit.fingerprint in (tmp_path / "fit.html").read_text()


@pytest.mark.parametrize("name", MODELS)
def test_files_of_format_1_still_open(name):
    expected, actual = json.loads((SAVED / "format-1.json").read_text())[name], answers(mp.load(SAVED / f"{name}-1.nc"))
    assert actual["predicted"] == approx(expected["predicted"], rel=1e-6) and actual["loo"] == approx(expected["loo"])


@pytest.mark.parametrize("name", ["regression", "outputs", "logistic", *SINCE_FORMAT_2])
def test_files_of_format_2_still_open(name):
    expected, actual = json.loads((SAVED / "format-2.json").read_text())[name], answers(mp.load(SAVED / f"{name}-2.nc"))
    assert actual["predicted"] == approx(expected["predicted"], rel=1e-6) and actual["loo"] == approx(expected["loo"])


@pytest.mark.parametrize("name", FORMAT_3)
def test_files_of_format_3_still_open(name):
    expected = json.loads((SAVED / "format-3.json").read_text())[name]
    actual = answers(mp.load(SAVED / f"{name}-3.nc"))
    assert actual["predicted"] == approx(expected["predicted"], rel=1e-6) and actual["loo"] == approx(expected["loo"])


def test_file_of_format_2_keeps_the_columns_of_its_formula():
    """Saved from y ~ (1 + x):z, which then meant z + x:z."""
    expected = json.loads((SAVED / "nested-intercept-2.json").read_text())
    assert answers(mp.load(SAVED / "nested-intercept-2.nc"))["predicted"] == approx(expected["predicted"], rel=1e-6)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("y ~ (0 + x) * z", "y ~ (x) * z"),
        ("y ~ (x - 1) + I(z - 1)", "y ~ (x) + I(z - 1)"),
        ("y ~ x * 1", "y ~ (x + 1)"),
        ("y ~ 0 + (1 + poly(x, 2)):g", "y ~ 0 + (g + poly(x, 2):g)"),
        ("y ~ x + ((0 + z) | g)", "y ~ x + ((z) | g)"),
        ("y ~ (x + z)**2 - 1 + (0 + x | g) + (1 | g:h) + C(`a (1*`, '(0 + 1')", None),
    ],
)
def test_legacy_formulas_are_rewritten(formula, expected):
    assert migrate_formula(formula, {}).replace(" ", "") == (expected or formula).replace(" ", "")


def test_a_new_process_predicts_without_the_table(tmp_path):
    fit = mp.fit(MODELS["regression"], TABLE)
    fit.save(tmp_path / "fit.nc")
    TABLE.drop(columns="y")[:4].to_csv(tmp_path / "new.csv", index=False)
    command = [sys.executable, "-m", "mmlppl", "predict", "fit.nc", "new.csv", "--out"]
    subprocess.run([*command, "out.csv"], cwd=tmp_path, check=True)
    actual = pd.read_csv(tmp_path / "out.csv", index_col="line")
    assert actual.to_numpy(float) == approx(fit.predict(TABLE[:4]).to_frame().to_numpy(float))
    before = (tmp_path / "new.csv").read_bytes()
    assert subprocess.run([*command, "./new.csv"], cwd=tmp_path).returncode == 2
    assert (tmp_path / "new.csv").read_bytes() == before


def test_the_file_holds_no_predictor_column_and_can_be_updated(tmp_path):
    fit = mp.fit(mp.Regression("y ~ x + g"), TABLE[:18])
    fit.save(tmp_path / "fit.nc")
    assert TABLE.x.to_numpy()[:3].tobytes() not in (tmp_path / "fit.nc").read_bytes()
    updated = mp.load(tmp_path / "fit.nc").update(TABLE[18:])
    assert updated.evidence().log == approx(mp.fit(fit.model, TABLE).evidence().log)
    for call in (updated.loo, updated.predict):
        with pytest.raises(mp.DataError, match="training rows"):
            call()


def test_own_functions_are_passed_again(tmp_path):
    functions = {"bump": np.cos}
    (fit := mp.fit(mp.Regression("y ~ bump(x)", functions=functions), TABLE)).save(tmp_path / "fit.nc")
    with pytest.raises(mp.ModelError, match="your function bump"):
        mp.load(tmp_path / "fit.nc")
    assert mp.load(tmp_path / "fit.nc", functions=functions).predict(TABLE).mean == approx(fit.predict().mean)


def test_bad_files_are_refused(tmp_path):
    good = SAVED / "regression-1.nc"
    (tmp_path / "cut.nc").write_bytes(good.read_bytes()[:-2000])
    (tmp_path / "text.nc").write_text("x,y\n")
    xr.Dataset({"a": 1}).to_netcdf(tmp_path / "foreign.nc", engine="h5netcdf")
    tree = xr.load_datatree(good)
    tree.attrs["mmlppl_format"] = 99
    tree.to_netcdf(tmp_path / "newer.nc")
    tree.attrs["mmlppl_format"] = 2
    record = tree["mmlppl"]["record"].values.tobytes().replace(b"bs(x, df=4)", b"eval('1+1')")
    tree["mmlppl"]["record"].values[:] = np.frombuffer(record, np.uint8)
    tree.to_netcdf(tmp_path / "code.nc")
    for name, words in {
        "cut": "cut short",
        "text": "not a saved fit",
        "foreign": "did not write",
        "newer": "Upgrade",
        "code": "eval",
    }.items():
        with pytest.raises(ValueError, match=words):
            mp.load(tmp_path / f"{name}.nc")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    mp.fit(MODELS["proportion"], TABLE[:5]).save(path := tmp_path / "fit.nc")
    old = path.read_bytes()
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(mp.DataError, match="No space"):
        mp.fit(MODELS["proportion"], TABLE).save(path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [old]
