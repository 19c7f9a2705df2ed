"""The regression table, the methods paragraph, and exports to LaTeX, Word and Excel."""

import shutil
import subprocess
from pathlib import Path

import docx
import numpy as np
import openpyxl
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

import mmlppl as mp
from mmlppl.presentation.cli import main

LINE = mp.Regression("y ~ x", mp.Gaussian(sd=2), noise=0.5)
SPECIAL_NAMES = ["=1+1", "[α β Ω µ é ǘ 中] \\textbf{a} $_%&#^~<\x07"]


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def table(data):
    return mp.tabulate_fits(dict.fromkeys(SPECIAL_NAMES, mp.fit(LINE, data)))


def test_numbers_match_the_closed_form_after_loading(data):
    design = np.column_stack([np.ones(23), data.x])
    covariance = np.linalg.inv(design.T @ design / 0.25 + np.eye(2) / 4)
    slope = stats.norm((covariance @ design.T @ np.log(data.y) / 0.25)[1], np.sqrt(covariance[1, 1]))
    marginal = stats.multivariate_normal(cov=4 * design @ design.T + 0.25 * np.eye(23))
    mp.fit(mp.Regression("log(y) ~ x", mp.Gaussian(sd=2), noise=0.5), data).save("fit.nc")
    result = mp.tabulate_fits({"m": mp.load("fit.nc")}, prob=0.95, exponentiate=True)
    numbers, expected = result.numbers["m"], np.exp(slope.ppf([0.5, 0.025, 0.975]))
    assert numbers.loc["x"].tolist()[:3] == approx(expected, rel=1e-5)
    assert result.table.loc["x", "m"] == "{:.2f} [{:.2f}, {:.2f}]".format(*expected)
    assert numbers.loc["Log evidence", "estimate"] == approx(marginal.logpdf(np.log(data.y)) - np.log(data.y).sum())


def test_only_coefficients_are_exponentiated(data):
    data["count"] = data.y.round()
    fits = {"rate": mp.fit(mp.Regression("count ~ x + (1 | g)", family="poisson"), data), "line": mp.fit(LINE, data)}
    plain, ratios = (mp.tabulate_fits(fits, exponentiate=flag) for flag in (False, True))
    expected = plain.numbers.copy()
    expected.iloc[:2, :3] = np.exp(expected.iloc[:2, :3])
    pd.testing.assert_frame_equal(ratios.numbers, expected)
    assert ratios.table.loc["Groups: g"].tolist() == ["3", ""] and "SD: Intercept | g" in ratios.table.index
    assert "rate ratios in rate; not exponentiated in line" in ratios.notes[0]
    assert "cannot all be compared" in ratios.notes[-1]


def test_withheld_score_has_its_reason(data):
    result = mp.tabulate_fits({"flat": mp.fit(mp.Regression("y ~ x", mp.Flat()), data)})
    result.export("table.md")
    assert result.table.loc["Log evidence", "flat"] == "withheld"
    assert "flat: Log evidence is withheld. An improper prior" in Path("table.md").read_text()


def test_invalid_arguments_are_named(data):
    fits = {"line": mp.fit(LINE, data)}
    for arguments, message in [((fits, 95), "prob"), ((fits, 0.9, True), "log or logit"), (([LINE],), "mp.fit")]:
        with pytest.raises(mp.ModelError, match=message):
            mp.tabulate_fits(*arguments)


def test_excel_has_numbers_and_no_formulas(table):
    table.export("table.xlsx")
    sheet = openpyxl.load_workbook("table.xlsx").active
    assert (sheet["A1"].value, sheet["B3"].value, sheet["A5"].value) == (table.title, "=1+1 estimate", "x")
    assert sheet["B5"].value == approx(table.numbers.loc["x", ("=1+1", "estimate")], rel=1e-14)
    assert {cell.data_type for row in sheet for cell in row} == {"s", "n"}
    assert sheet.cell(sheet.max_row, 1).value == table.notes[-1]


def test_word_has_the_title_cells_and_notes(table):
    table.export("table.docx")
    file = docx.Document("table.docx")
    assert [paragraph.text for paragraph in file.paragraphs] == [table.title, *table.notes]
    assert [cell.text for cell in file.tables[0].rows[0].cells][1:] == ["=1+1", SPECIAL_NAMES[1].replace("\x07", " ")]
    assert file.tables[0].cell(2, 1).text == table.table.loc["x", "=1+1"]


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex")
@pytest.mark.parametrize("main_file", ["table", "paper"])
def test_latex_compiles_with_text_as_written(table, main_file):
    table.export("table.tex")
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", f"{main_file}.tex"], check=True, capture_output=True)
    text = subprocess.run(["pdftotext", f"{main_file}.pdf", "-"], check=True, capture_output=True, text=True).stdout
    assert all(part in text for part in ("α", "\\textbf{a}", "[U+4E2D]", "%&#", "89%"))


@pytest.mark.parametrize("suffix", [".tex", ".docx", ".xlsx", ".csv", ".md", ".json"])
def test_export_replaces_only_an_export(table, suffix):
    (path := Path(f"table{suffix}")).write_text("my own file")
    with pytest.raises(mp.DataError, match="overwrite=True"):
        table.export(path)
    assert path.read_text() == "my own file"
    table.export(path, overwrite=True)
    table.export(path)


def test_edited_export_is_not_replaced(table):
    for name in ("table.tex", "table.docx"):
        table.export(name)
    Path("table.tex").write_text(Path("table.tex").read_text().replace("Quantity", "Term"))
    docx.Document("table.docx").save("table.docx")
    for name in ("table.tex", "table.docx"):
        with pytest.raises(mp.DataError, match="not an earlier export"):
            table.export(name)


def test_other_results_export_as_documents(data):
    fit = mp.fit(mp.Regression("y ~ x + g"), data)
    for result in (fit, fit.contrast("g"), fit.critique(), mp.compare([fit]), fit.test_hypothesis("coef[x] > 0")):
        for name in ("table.tex", "table.docx", "table.xlsx"):
            result.export(name)
        assert openpyxl.load_workbook("table.xlsx").active["A1"].value == docx.Document("table.docx").paragraphs[0].text


def test_methods_paragraph_is_in_the_report(data):
    fit = mp.fit(mp.Regression("y ~ 1", mp.Gaussian(sd=20), noise=mp.HalfNormal(3)), data)
    fit.report("fit.html")
    for phrase in (
        "y ~ 1",
        "23 observations",
        "(mean 0, SD 20)",
        "half-normal prior (scale 3)",
        "quadrature",
        mp.__version__,
    ):
        assert phrase in fit.describe_methods() and phrase in Path("fit.html").read_text()


def test_commands_tabulate_fits_and_test_hypotheses(data, capsys):
    data.to_csv("data.csv", index=False)
    arguments = ["fit", "data.csv", "y ~ x", "--save", "line.nc", "--export", "test.csv", "--hypothesis"]
    assert main([*arguments, "x > 0"]) == 2 and "'coef[x]'" in capsys.readouterr().err
    assert main([*arguments, "coef[x] > 0"]) == 0 and pd.read_csv("test.csv")["probability"].item() > 0.99
    assert main(["table", "line.nc", "Again=line.nc", "--prob", "0.95", "--export", "table.docx"]) == 0
    assert [cell.text for cell in docx.Document("table.docx").tables[0].rows[0].cells] == ["Quantity", "line", "Again"]


def test_omitted_terms_become_one_row(data):
    fits = {formula: mp.fit(mp.Regression(formula), data) for formula in ("y ~ x", "y ~ x + g")}
    full, short = mp.tabulate_fits(fits).table, mp.tabulate_fits(fits, omit="g").table
    assert short.loc["Includes g"].tolist() == ["No", "Yes"]
    assert short.drop("Includes g").equals(full.drop(["g[T.b]", "g[T.c]"]))
    with pytest.raises(mp.ModelError, match="omit has 'h'"):
        mp.tabulate_fits(fits, omit=["h"])


def test_a_small_ratio_keeps_two_digits(data):
    fit = mp.fit(mp.Regression("hit ~ x", family="bernoulli"), data, draws=100)
    table = mp.tabulate_fits({"odds": fit}, 0.99, exponentiate=True)
    lower = float(table.table.at["x", "odds"].split("[")[1].split(",")[0])
    assert lower == pytest.approx(table.numbers.at["x", ("odds", "lower")], rel=0.05)
