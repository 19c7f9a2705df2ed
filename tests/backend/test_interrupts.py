import numpy as np
import pytest

import mmlppl as mp
from mmlppl.backend import nuts
from mmlppl.backend.density import Density


def test_ctrl_c_stops_every_sampler(monkeypatch):
    form = mp.Mixture("y", 2).create_problem({"y": np.random.default_rng(0).normal(size=2000)}).build_fast_form()
    density, started, start = Density.from_form(form), [], nuts._start_sampler

    def record_sampler(*arguments, **settings):
        started.append(start(*arguments, **settings))
        return started[-1]

    def raise_interrupt(run):
        raise KeyboardInterrupt

    monkeypatch.setattr(nuts, "_start_sampler", record_sampler)
    monkeypatch.setattr(nuts._Run, "has_ended", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        density.sample(100_000, 3, np.random.default_rng(0), starts=[form.start] * 3)
    assert len(started) == 3 and all(sampler.is_finished for sampler in started)
