from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from planted import BUGS, MODEL, correct_case, gibbs, small_data

import mmlppl as mp
from mmlppl.backend.forms import pack_record
from mmlppl.latent import model as latent_model
from mmlppl.latent.fast import whitened


@pytest.mark.parametrize("seed", range(12))
def test_correct_runs_pass(seed):
    assert mp.check(*correct_case(seed), seed=seed).verdict == "pass"


@pytest.mark.parametrize("bug", [None, *BUGS])
@pytest.mark.parametrize("seed", range(3))
def test_another_samplers_bugs_are_caught(bug, seed):
    data = small_data(seed)
    assert mp.check(MODEL, data, gibbs(data, seed, bug)).verdict == ("fail" if bug else "pass")


def test_too_few_effective_draws_never_pass():
    data = small_data(0)
    draws = gibbs(data, 0, draws=40)
    repeated = {name: np.repeat(values, 25, axis=1) for name, values in draws.items()}
    stuck = {name: np.repeat(values[:, :1], 1000, axis=1) for name, values in draws.items()}
    assert [mp.check(MODEL, data, case).verdict for case in (draws, repeated, stuck)] == ["inconclusive"] * 3


def test_a_fast_form_that_differs_from_the_textbook_fails(monkeypatch):
    def pack_wrong_row_count(inputs):
        return pack_record(inputs._replace(row_count=inputs.row_count + 0.01))

    monkeypatch.setattr(whitened, "pack_record", pack_wrong_row_count)
    result = mp.check(MODEL, small_data(0))
    assert result.verdict == "fail" and "log density of fast form" in result.reason


@pytest.mark.parametrize("model", [MODEL, mp.Regression("y ~ a + b")], ids=repr)
def test_a_bug_that_the_exact_route_and_the_sampler_share_fails(monkeypatch, model):
    """Both take their prior from the solvers' form, so only the textbook form can tell."""
    original = latent_model.build_dense_terms

    def build_wider_terms(predictor):
        intercept, fixed = original(predictor)
        return [intercept, replace(fixed, directions=1.2 * fixed.directions)]

    monkeypatch.setattr(latent_model, "build_dense_terms", build_wider_terms)
    result = mp.check(model, small_data(0))
    assert result.verdict == "fail" and "log density of fast form" in result.reason


def test_labelled_draws_are_matched_by_name():
    data, draws = small_data(0), gibbs(small_data(0), 0)
    coef = xr.DataArray(draws["coef"][..., ::-1], {"k": ["b", "a", "Intercept"]}, ("chain", "draw", "k"))
    posterior = xr.Dataset({"coef": coef.transpose("k", ...), "noise_sd": (("chain", "draw"), draws["noise_sd"])})
    assert mp.check(MODEL, data, xr.DataTree.from_dict({"posterior": posterior})).verdict == "pass"


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        ({"beta": np.zeros((4, 100, 3))}, "lack coef, noise_sd"),
        ({"coef": np.zeros((4, 100, 2)), "noise_sd": np.ones((4, 100))}, "chain by draw by 3"),
        ({"coef": np.zeros((4, 100, 3)), "noise_sd": -np.ones((4, 100))}, "cannot take"),
        (1000, "DataTree"),
    ],
)
def test_unusable_draws_are_refused(draws, message):
    with pytest.raises(mp.DataError, match=message):
        mp.check(MODEL, small_data(0), draws)


def test_a_model_with_no_exact_answer_is_refused(data):
    with pytest.raises(mp.ModelError, match="calibrate"):
        mp.check(mp.PPCA(["x", "y", "z"], 1), data)
