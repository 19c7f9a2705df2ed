"""``prob=`` reaches every interval and every label."""

import base64
import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text
from scipy import stats

import mmlppl as mp
from mmlppl.presentation.cli import main
from mmlppl.presentation.plots.canvas import build_panels


def test_plotted_bounds_have_the_requested_probability(data):
    fit = mp.fit(mp.Regression("y ~ 0 + g", mp.Flat(), noise=0.5), data)
    groups = data.groupby("g")["y"]
    expected = np.column_stack(stats.norm(groups.mean(), 0.5 / np.sqrt(groups.size())).interval(0.5))
    for figure in (fit.plot("g", prob=0.5), fit.effect("g").plot(prob=0.5), fit.effect("g", prob=0.5).plot()):
        assert np.array(figure.axes[0].collections[0].get_segments())[..., 1] == pytest.approx(expected, abs=1e-5)
        plt.close(figure)
    with pytest.raises(mp.ModelError, match="prob does not apply"):
        mp.Graph.of(fit.model, data).plot(prob=0.5)


def test_no_panel_keeps_the_default_probability(data):
    model = mp.Regression("k ~ x + (1 | g)", mp.Gaussian(sd=2), family="poisson", group_sd=0.3)
    panels = build_panels(mp.fit(model, data.assign(k=data.y.round()), draws=50), 0.975)
    for name in ("x", "Intercept | g", "posterior", "rootogram"):
        figure, ax = plt.subplots()
        panels[name].draw(ax)
        text = " ".join([panels[name].caption, *(label.get_text() for label in figure.findobj(Text))])
        assert set(re.findall(r"[\d.]+%", text)) == {"97.5%"}, name
        plt.close(figure)


def test_the_command_passes_prob_to_every_output(data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data.to_csv("data.csv", index=False)
    command = ["fit", "data.csv", "hit ~ x", "--logistic", "--draws", "50", "--export", "fit.csv", "--prob"]
    assert main([*command, "0.5"]) == 0
    assert main([*command, "0.95", "--report", "fit.html"]) == 0  # it replaces the first export
    html = (tmp_path / "fit.html").read_text()
    figures = (base64.b64decode(image).decode() for image in re.findall(r'base64,([^"]+)', html))
    for text in (capsys.readouterr().out, html, "".join(figures)):
        assert "95% interval" in text and not re.search("89%|eti89", text)
    assert "eti95_lb" in pd.read_csv("fit.csv")
    assert main([*command, "95"]) == 2 and "--prob must lie between" in capsys.readouterr().err
