"""An export overwrites only an earlier export, and the exit status reports unreliable output."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from saved_fits import MODELS, TABLE

import mmlppl as mp
from mmlppl.presentation.cli import main

LINE = mp.Regression("y ~ x", mp.Gaussian(sd=2), noise=1)


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("data.csv", index=False)


def generate_results():
    models = [LINE, mp.Regression("y ~ 1", mp.Gaussian(sd=2), noise=1)]
    fit = mp.fit(mp.Regression("y ~ x + g"), TABLE)
    yield from (fit, fit.effect("x", by="g"), fit.contrast("g"), fit.slope("x"), fit.r2(), fit.critique())
    yield from (call(models, TABLE) for call in (mp.compare, mp.sensitivity, mp.occam, mp.cross_validate))
    yield from (call(LINE, TABLE) for call in (mp.check, mp.drop_terms, mp.mle))
    yield from (mp.mle(MODELS[name], TABLE) for name in ("proportion", "mixture", "ppca"))
    yield from (mp.fit(MODELS["logistic"], TABLE), mp.search("y ~ x + z", TABLE), mp.calibrate(LINE, TABLE, 20))
    yield from (mp.nested_cv(models, TABLE, 2, 2), mp.minimize_risk("y ~ x", TABLE))
    yield mp.equivalent_kernel(mp.fit(LINE, TABLE))
    yield mp.bias_variance("y ~ x", lambda rows: np.sin(rows.x), TABLE, 0.3)


def test_every_kind_of_export_can_be_replaced():
    for result in generate_results():
        for path in ("table.csv", "table.md", "table.json"):
            result.export(path, overwrite=True)
            result.export(path)
    assert "expected_loss" in Path("table.csv").read_text()


@pytest.mark.parametrize("name", ["regression", "outputs", "logistic", "mixture", "ppca"])
def test_predictions_can_be_replaced(name):
    mp.fit(MODELS[name], TABLE).save("fit.nc")
    assert [main(["predict", "fit.nc", "data.csv", "--out", "out.csv"]) for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("other.csv", "name,mean,sd\nA,1,2\n"),
        ("other.csv", "name,value\nA,1\n"),
        ("other.csv", "study,mean,median,sd,lower,upper\nSmith,1,1,2,0,3\n"),
        ("other.csv", "name,mean,sd,eti89_lb,eti89_ub,p_positive,comment\na,1,1,1,1,1,checked\n"),
        ("other.csv", "id,x,mean,sd,aleatoric_sd,epistemic_sd,lower,upper,outside\n1,2,1,1,1,1,1,1,False\n"),
        ("other.json", "[\n 1, 2]"),
        ("other.json", '[\n {"x": 1}]'),
        ("README.md", "# Notes\n"),
    ],
)
def test_other_files_need_overwrite(path, content, capsys):
    fit = mp.fit(LINE, TABLE)
    Path(path).write_text(content)
    with pytest.raises(mp.DataError, match="not an earlier export.*overwrite=True"):
        fit.export(path)
    assert main(["fit", "data.csv", "y ~ x", "--export", path]) == 2 and "--overwrite" in capsys.readouterr().err
    assert Path(path).read_text() == content
    assert main(["fit", "data.csv", "y ~ x", "--export", path, "--overwrite"]) == 0
    assert "noise_sd" in Path(path).read_text().replace("\\", "")


def test_effects_replace_only_the_same_columns():
    fit = mp.fit(LINE, TABLE)
    Path("studies.csv").write_text(content := "study,mean,median,sd,lower,upper\nSmith,1,1,2,0,3\n")
    with pytest.raises(mp.DataError, match="same columns.*overwrite=True"):
        fit.effect("x").export("studies.csv")
    assert Path("studies.csv").read_text() == content


def test_overwrite_never_replaces_the_input():
    assert main(["fit", "data.csv", "y ~ x", "--export", "data.csv", "--overwrite"]) == 2
    assert len(pd.read_csv("data.csv")) == len(TABLE)


@pytest.mark.parametrize("flag", ["--save", "--export", "--report"])
def test_empty_output_name_is_bad_input(flag, capsys):
    assert main(["fit", "data.csv", "y ~ x", flag, ""]) == 2 and "give a file's name" in capsys.readouterr().err


def test_names_that_start_with_a_tilde_are_ordinary_files():
    Path("data.csv").rename("~data.csv")
    assert main(["fit", "~data.csv", "y ~ x", "--save", "~fit.nc", "--include-data", "--export", "~table.csv"]) == 0
    assert len(mp.load("~fit.nc").predict()) == len(TABLE) and Path("~table.csv").exists()


@pytest.mark.parametrize(
    "arguments", [["fit", "--save", "fit.nc"], ["compare", "y ~ z"], ["terms"], ["effects", "--slope", "x"]]
)
def test_unconverged_chains_give_exit_status_1(arguments, capsys):
    command, *options = arguments
    assert main([command, "data.csv", "y ~ x", *options, "--method", "mcmc", "--draws", "10"]) == 1
    assert "mmlppl: warning" in capsys.readouterr().err
    if command == "fit":
        assert main(["predict", "fit.nc", "data.csv"]) == 1 and capsys.readouterr().err.count("warning") == 1
