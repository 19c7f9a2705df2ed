import base64
import csv
import io
import json
import os
import re
import shutil
import subprocess
from html import unescape

import matplotlib.pyplot as plt
import nbclient
import nbformat
import numpy as np
import pytest
from conftest import ROOT
from saved_fits import MODELS, TABLE
from scipy import stats

import mmlppl as mp
from mmlppl.presentation.plots import build_panels

SPECIAL_NAMES = ["<b>x</b>", "$a_b$", "=1+1", "키"]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture
def special_name_comparison(data):
    table = data.assign(w=data.x**2).rename(columns=dict(zip(["x", "z", "g", "w"], SPECIAL_NAMES, strict=True)))
    return mp.compare({name: mp.Regression(f"y ~ `{name}`") for name in SPECIAL_NAMES}, table)


def generate_results():
    line, curve = mp.Regression("y ~ x"), mp.Regression("y ~ rbf(x, 5)")
    yield from (mp.fit(model, TABLE) for model in [*MODELS.values(), mp.Mixture(["x", "z"], 2, "diagonal")])
    yield from (
        mp.check(model, TABLE) for model in (line, MODELS["proportion"], MODELS["outputs"], mp.Logistic("hit ~ 1"))
    )
    yield from (call([line, curve], TABLE) for call in (mp.compare, mp.sensitivity, mp.occam, mp.cross_validate))
    yield mp.calibrate(line, TABLE, 20)
    yield mp.equivalent_kernel(mp.fit(curve, TABLE))
    yield mp.bias_variance("y ~ rbf(x, 9)", lambda rows: np.sin(2 * rows.x), TABLE, 0.3)
    yield mp.Graph.of(curve, TABLE)


def generate_family_results():
    counts = TABLE.assign(n=np.round(3 * TABLE.y), trials=12)
    for formula, options in (
        ("y ~ s(x, by=g) + z", {}),
        ("y ~ x * z + (x | g)", {"weights": "x"}),
        ("n ~ x + offset(log(trials))", {"family": "negative_binomial"}),
        ("n ~ x * g", {"family": "binomial", "trials": "trials"}),
        ("y ~ log(x) + g", {"family": "gamma"}),
        ("y ~ x", {"family": "student_t", "noise": "~ z"}),
    ):
        yield (fit := mp.fit(mp.Regression(formula, **options), counts, draws=128))
        yield from (fit.effect("x"), fit.slope("x", at={"x": [1, 2, 3]}), fit.contrast("x", at={"x": [1, 2]}))


@pytest.mark.parametrize("source", [generate_results, generate_family_results])
def test_every_panel_draws_on_supplied_axes(source):
    for result in source():
        for kind in build_panels(result):
            figure, ax = plt.subplots()
            assert result.plot(kind, ax=ax) is figure and (ax.has_data() or ax.texts), (result, kind)
            plt.close(figure)
        result.plot().savefig(io.BytesIO(), dpi=20)
        plt.close("all")


def test_band_matches_prediction_interval(data):
    fit = mp.fit(mp.Regression("y ~ poly(x, 2)"), data)
    ax = fit.plot().axes[0]
    x, y = ax.lines[0].get_data()
    prediction = fit.predict({"x": x})
    assert y == pytest.approx(prediction.mean) and x[0] < data.x.min()
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(prediction.interval().upper.max())
    with pytest.raises(mp.ModelError, match="Did you mean 'ppc'"):
        fit.plot("ppcs")
    assert len(fit.plot("trace").axes) == 2 * len(fit.idata["posterior"].data_vars)


def test_effect_plot_averages_splits_and_captions(data):
    fit = mp.fit(mp.Logistic("hit ~ x * g + z"), data)
    ax = fit.plot("x").axes[0]
    curves = [line for line in ax.lines if line.get_marker() != "x"]
    assert [line.get_label().strip() for line in curves] == ["g a", "g b", "g c"]
    x, y = curves[1].get_data()
    assert y[7] == pytest.approx(fit.predict(data.assign(x=x[7], g="b")).mean.mean())
    explanation = " ".join(ax.texts[0].get_text().split())
    assert "averaged over z in the 23 training rows" in explanation and "observed shares" in explanation
    crosses = [line for line in fit.plot("g").axes[0].lines if line.get_marker() == "x"]
    assert crosses[0].get_ydata() == pytest.approx(data.groupby("g").hit.mean())


def test_points_are_partial_residuals(data):
    fit = mp.fit(mp.Regression("y ~ x + z", mp.Flat(), noise=1), data)
    slope = np.linalg.lstsq(np.column_stack([np.ones(23), data.x, data.z]), data.y)[0][2]
    points = np.asarray(fit.plot("x").axes[0].collections[-1].get_offsets())
    assert points[:, 1] == pytest.approx(data.y - slope * (data.z - data.z.mean()), abs=0.01)


def test_groups_are_sorted_by_mean(data):
    fit = mp.fit(mp.Regression("y ~ x + (1 | g)"), data)
    ax, expected = fit.plot("Intercept | g").axes[0], fit.groups().sort_values("mean", ascending=False)
    assert [label.get_text() for label in ax.get_yticklabels()] == expected["level"].tolist()
    bounds = np.array(ax.collections[0].get_segments())[..., 0]
    assert bounds == pytest.approx(expected[["lower", "upper"]].to_numpy())


def test_rootogram_shows_excess_zeros():
    counts = np.random.default_rng(0).poisson(4, 300) * (np.arange(300) % 4 > 0)
    fit = mp.fit(mp.Regression("n ~ 1", family="poisson"), {"n": counts})
    ax = fit.plot("ppc").axes[0]
    observed, band = ax.containers
    assert [bar.get_height() ** 2 for bar in observed][:5] == pytest.approx(np.bincount(counts)[:5])
    assert ax.lines[0].get_ydata()[:5] ** 2 == pytest.approx(300 * stats.poisson.pmf(range(5), counts.mean()), rel=0.1)
    assert observed[0].get_y() < band[0].get_y() - 1


def test_median_is_exported_under_median_header(data, tmp_path):
    prediction = mp.fit(mp.Regression("log(y) ~ x"), data).predict()
    prediction.export(tmp_path / "rows.csv")
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    assert "mean" not in rows[0] and [float(row["median"]) for row in rows] == pytest.approx(prediction.quantile(0.5))
    assert {"y median", "z mean"} <= set(mp.fit(mp.Regression("log(y) + z ~ x"), data).predict().to_frame())


def test_report_starts_with_findings(tmp_path):
    rng = np.random.default_rng(0)
    rows = {"x": rng.normal(size=200), "idle": rng.normal(size=200), "site": np.tile(list("abcdefghij"), 20)}
    rows["y"] = 3 * rows["x"] + np.tile(rng.normal(0, 2, 10), 20) + rng.normal(size=200)
    fit = mp.fit(mp.Regression("y ~ x + idle"), rows)
    fit.report(tmp_path / "fit.html")
    findings_text = unescape(re.sub("<[^>]+>", "", (tmp_path / "fit.html").read_text("utf-8").split("<table>")[0]))
    slope = re.search(r"Each unit of x: the mean y changes by (\S+)", findings_text)[1]
    assert float(slope) == pytest.approx(fit.summary()["mean"]["coef[x]"], abs=0.01)
    assert "x: decisive evidence for it" in findings_text and re.search("idle: .* against", findings_text)
    finding = fit.critique().findings[0]
    assert "(1 | site)" in finding and finding in findings_text and finding in " ".join(repr(fit).split())
    assert f"    {fit.critique().next_models[0]}" in repr(fit).splitlines()


@pytest.mark.parametrize(
    ("model", "method"),
    [(mp.Logistic("hit ~ x"), "corrected by importance sampling"), (mp.Regression("y ~ (x | g)"), "weighted nodes")],
)
def test_report_names_inference_method(model, method, data, tmp_path):
    mp.fit(model, data).report(tmp_path / "fit.html")
    html = (tmp_path / "fit.html").read_text("utf-8")
    assert re.search(f"The posterior [^<]*{method}", html) and "NUTS" not in html and "no sampling error" not in html


def test_loo_pit_matches_refits(data):
    fit = mp.fit(mp.Regression("y ~ x"), data, draws=5000)
    refitted = [mp.fit(fit.model, data.drop(i)).predict(data.loc[[i]]).cdf(data.y[i])[0] for i in range(23)]
    assert fit.loo_pit().to_numpy() == pytest.approx(refitted, abs=0.01)
    too_narrow = mp.fit(mp.Regression("y ~ x", noise=0.1), data).loo_pit()
    assert stats.kstest(too_narrow, "uniform").pvalue < 0.01


def test_special_characters_are_escaped_in_exports(special_name_comparison, tmp_path):
    for suffix in ("csv", "md", "json"):
        special_name_comparison.export(tmp_path / f"table.{suffix}")
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text("utf-8-sig").splitlines()))
    assert {row["model"] for row in rows} == {"<b>x</b>", "$a_b$", "'=1+1", "키"}
    assert [float(row["elpd_diff"]) for row in rows] == special_name_comparison.table["elpd_diff"].tolist()
    markdown = (tmp_path / "table.md").read_text("utf-8")
    assert r"\<b\>x\</b\>" in markdown and r"\$a_b\$" in markdown
    records = json.loads((tmp_path / "table.json").read_text("utf-8"))
    assert {record["model"]: record["aic"] for record in records} == special_name_comparison.table["aic"].to_dict()


def test_reports_are_escaped_self_contained_and_repeatable(special_name_comparison, tmp_path, data):
    for i, result in enumerate(
        [
            special_name_comparison,
            special_name_comparison.fits["<b>x</b>"],
            mp.check(mp.Regression("y ~ `<b>x</b>`"), data.rename(columns={"x": "<b>x</b>"})),
        ]
    ):
        result.report(tmp_path / f"{i}.html")
        html = (tmp_path / f"{i}.html").read_text("utf-8")
        assert "<b>" not in html and "&lt;b&gt;x" in html and "<script" not in html and "fingerprint: " in html
        assert set(re.findall(r'(?:src|href)="(\w+)', html)) == {"data"}
    html = (tmp_path / "0.html").read_text("utf-8")
    assert unescape(html).index(special_name_comparison.verdict[0]) < unescape(html).index("<table>")
    assert all(f"<dt>{column}</dt>" in html for column in special_name_comparison.table)
    figure = unescape(base64.b64decode(re.search(r"base64,([^\"]+)", html)[1]).decode())
    assert all(f">{name}</text>" in figure for name in SPECIAL_NAMES)
    special_name_comparison.report(tmp_path / "again.html")
    assert (tmp_path / "again.html").read_text("utf-8") == html


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.parametrize("width", [375, 718, 1100])  # a phone, A4 within its margins, and a laptop
def test_report_layout_in_browser(special_name_comparison, tmp_path, width):
    special_name_comparison.report(tmp_path / "report.html")
    probe = """<iframe src="report.html" style="border:0;width:WIDTHpx" onload="const page = this.contentDocument;
        document.title = JSON.stringify([page.documentElement.scrollWidth, page.querySelectorAll('b').length,
        [...page.images].map(each => each.naturalWidth), page.querySelector('tbody').innerText,
        [...page.querySelectorAll('.scroll')].map(each => each.scrollWidth - each.clientWidth)])"></iframe>"""
    (tmp_path / "probe.html").write_text(probe.replace("WIDTH", str(width)))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        "chromium",
        *flags.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "probe.html").as_uri(),
    ]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    page_width, bold, images, text, overflows = json.loads(unescape(re.search("<title>(.*)</title>", page)[1]))
    assert page_width <= width and bold == 0 and len(images) >= 5 and min(images) > 0
    assert all(name in text for name in SPECIAL_NAMES) and len(overflows) >= 3 and max(overflows) == 0


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run(path, tmp_path, monkeypatch, request):
    if "quine.csv" in path.read_text():
        request.getfixturevalue("reference")("quine.csv").to_csv(tmp_path / "quine.csv", index=False)
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(path, 4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
