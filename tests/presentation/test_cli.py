import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mmlppl as mp
from mmlppl.latent.problem import RegressionProblem
from mmlppl.presentation.cli import main


@pytest.fixture
def run_cli(data, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data.to_csv("data.csv", index=False)
    return lambda *arguments: (main(arguments), *capsys.readouterr())


def test_command_output_matches_library(run_cli):
    model = mp.Regression("y ~ x", mp.Gaussian(sd=mp.HalfNormal(2)), noise=0.5)
    options = ["--prior", "Gaussian(sd=HalfNormal(2))", "--noise", "0.5"]
    assert run_cli("fit", "data.csv", "y ~ x", *options)[:2] == (0, f"{mp.fit(model, 'data.csv')}\n\n")
    assert run_cli("check", "data.csv", "y ~ x", *options)[:2] == (0, f"{mp.check(model, 'data.csv')}\n\n")
    expected = mp.compare([mp.Logistic("hit ~ x"), mp.Logistic("hit ~ 1")], "data.csv", seed=3)
    assert run_cli("compare", "data.csv", "--logistic", "hit ~ x", "hit ~ 1", "--seed", "3")[:2] == (
        0,
        f"{expected}\n\n",
    )


@pytest.mark.parametrize(
    ("flags", "model"),
    [
        (["--family", "binomial", "--trials", "n"], mp.Regression("k ~ x", family="binomial", trials="n")),
        (["--weights", "n"], mp.Regression("k ~ x", weights="n")),
        (["--noise", "~ x"], mp.Regression("k ~ x", noise="~ x")),
        (["--prior", "JZS(0.7)"], mp.Regression("k ~ x", mp.JZS(0.7))),
    ],
)
def test_flags_declare_the_model(run_cli, data, flags, model):
    data.assign(k=np.round(data.y - 7), n=10 + data.index % 3).to_csv("data.csv", index=False)
    assert run_cli("fit", "data.csv", "k ~ x", *flags)[:2] == (0, f"{mp.fit(model, 'data.csv')}\n\n")
    assert run_cli("terms", "data.csv", "k ~ x", *flags)[:2] == (0, f"{mp.drop_terms(model, 'data.csv')}\n\n")


def test_unknown_family_lists_the_choices(run_cli):
    status, _, stderr = run_cli("fit", "data.csv", "y ~ x", "--family", "weibul")
    assert status == 2 and all(name in stderr for name in mp.likelihoods.FAMILIES)


def test_critique_findings_give_exit_status_1(run_cli, data):
    expected = mp.fit(mp.Regression("y ~ x + z + g"), "data.csv").critique()
    assert run_cli("critique", "data.csv", "y ~ x + z + g")[:2] == (0, f"{expected}\n\n")
    data.assign(y=data.y + 5 * (data.g == "b")).to_csv("data.csv", index=False)
    status, stdout, _ = run_cli("critique", "data.csv", "y ~ x + z", "--export", "checks.csv")
    assert status == 1 and '"y ~ x + z + g"' in stdout and pd.read_csv("checks.csv")["check"][0] == "groups"


def test_effects_command_matches_fit_and_comparison(run_cli, data):
    models, command = [mp.Regression("y ~ x * g"), mp.Regression("y ~ x")], ["effects", "data.csv", "y ~ x * g"]
    fitted, comparison = mp.fit(models[0], "data.csv"), mp.compare(models, "data.csv")
    data[:4].to_csv("few.csv", index=False)
    for flags, expected in (
        (["--effect", "x", "--at", "x=2,3.5", "--at", "g=b"], fitted.effect("x", at={"x": [2, 3.5], "g": "b"})),
        (
            ["--contrast", "g", "--kind", "ratio", "--over", "few.csv"],
            fitted.contrast("g", over=data[:4], kind="ratio"),
        ),
        (["--slope", "x", "--by", "g", "--over", "balanced"], fitted.slope("x", by="g", over="balanced")),
        (["y ~ x", "--contrast", "g", "--average", "stacking"], comparison.contrast("g", weights="stacking")),
    ):
        assert run_cli(*command, *flags)[:2] == (0, f"{expected}\n\n")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--effect", "x", "--at", "x"], "--at must be like"),
        (["--effect", "x", "--at", "x=low"], "holds numbers"),
        (["--effect", "x", "--at", "xx=1"], "Did you mean 'x'"),
        (["--slope", "x", "--kind", "ratio"], "--kind goes with --contrast"),
        (["--slope", "x", "--family", "binomial"], "--family binomial and --trials go together"),
        (["--slope", "x", "--over", "data.csv", "--export", "data.csv"], "would overwrite"),
    ],
)
def test_invalid_effect_query_prints_one_error_line(run_cli, flags, message):
    status, stdout, stderr = run_cli("effects", "data.csv", "y ~ x", *flags)
    assert (status, stdout, stderr.count("\n")) == (2, "", 1) and message in stderr


def test_unparsable_cell_error_names_na_flag(run_cli, data):
    data.astype(object).assign(x=["?", -999, *data.x[2:]]).to_csv("data.csv", index=False)
    assert "--na='?'" in run_cli("fit", "data.csv", "y ~ x")[2]
    assert "Dropped 2 rows" in run_cli("fit", "data.csv", "y ~ x", "--na=?", "--na", "-999", "--missing", "drop")[1]


def test_predictions_are_labelled_by_line_or_file_index(run_cli, data):
    run_cli("fit", "data.csv", "y ~ x", "--save", "fit.nc")
    with pd.ExcelWriter("new.xlsx") as workbook:
        data[["z"]].to_excel(workbook, sheet_name="other", index=False)
        data[:2].to_excel(workbook, sheet_name="new", index=False, startrow=3)
    data[:2].set_index(["g", "x"]).to_parquet("new.parquet")
    for name, labels in {"new.xlsx": ["line", "5", "6"], "new.parquet": ["g", "a", "a"]}.items():
        assert [line.split(",")[0] for line in run_cli("predict", "fit.nc", name)[1].splitlines()] == labels


def test_demo(run_cli):
    status, stdout, _ = run_cli("demo")
    assert status == 0 and "PASS" in stdout and "log_bayes_factor" in stdout


def test_failed_check_gives_exit_status_1(run_cli, monkeypatch):
    original = RegressionProblem.build_fast_form

    def build_form_with_scaled_column(self):
        return original(self.model.bind(self.table.assign({"x": 1.2 * self.table.get_numbers("x")})))

    monkeypatch.setattr(RegressionProblem, "build_fast_form", build_form_with_scaled_column)
    status, stdout, _ = run_cli("check", "data.csv", "y ~ x")
    assert status == 1 and "FAIL" in stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere.csv", "y ~ x"], "no file"),
        (["data.csv", "y ~ xx"], "Did you mean 'x'"),
        (["data.csv"], "at least one formula"),
        (["data.csv", "y ~ x", "--prior", "open('made', 'w')"], "--prior"),
        (["data.csv", "y ~ x", "--noise", "-1"], "positive"),
        (["data.csv", "y ~ x", "--draws", "0"], "draws"),
    ],
)
def test_bad_input_prints_one_error_line(run_cli, arguments, message):
    status, stdout, stderr = run_cli("fit", *arguments)
    assert (status, stdout, stderr.count("\n")) == (2, "", 1) and message in stderr


def test_help_imports_no_numerical_library():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "mmlppl", "--help"], capture_output=True, text=True
    )
    assert process.returncode == 0 and "compare" in process.stdout and "numpy" not in process.stderr


@pytest.mark.parametrize("output", [["--export", "new.csv"], ["--report", "data.csv"], ["--save", "./data.csv"]])
def test_output_path_among_inputs_is_rejected(run_cli, tmp_path, output):
    original_bytes = (tmp_path / "data.csv").read_bytes()
    assert run_cli("fit", ".", "y ~ x", *output)[0] == 2 and (tmp_path / "data.csv").read_bytes() == original_bytes


def test_search_uses_seed(run_cli):
    run_cli("search", "data.csv", "hit ~ x + z", "--seed", "5", "--report", "command.html")
    mp.search("hit ~ x + z", "data.csv", seed=5).report("library.html")
    assert Path("command.html").read_text() == Path("library.html").read_text()


def test_approximate_search_is_not_reported_as_exact(run_cli):
    for response, is_exact in (("y", True), ("hit", False)):
        run_cli("search", "data.csv", f"{response} ~ x + z", "--report", "search.html")
        assert ("The posterior is exact" in Path("search.html").read_text()) == is_exact


def test_compare_takes_groups_and_priors_by_term(data, tmp_path, capsys):
    data.to_csv(path := tmp_path / "data.csv", index=False)
    arguments = ["compare", str(path), "y ~ x", "y ~ x + z", "--groups", "g", "--prior", '{"x": Gaussian(sd=2)}']
    assert main(arguments) == 0
    assert "on 23 rows" in (output := capsys.readouterr().out) and "whole g" in output
