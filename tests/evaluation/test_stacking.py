import numpy as np
import pytest
from pytest import approx
from scipy import stats

from mmlppl.evaluation.stacking import compute_stacking_weights


@pytest.mark.parametrize("model_count", [1, 3, 400])
def test_weights_maximise_the_log_score(model_count):
    """Oracle: a concave score lies below its tangent, so the largest gradient bounds any other mixture's gain."""
    rng = np.random.default_rng(0)
    y = rng.standard_t(3, 80)
    scores = stats.norm.logpdf(y, rng.normal(size=(model_count, 1)), rng.uniform(0.5, 3, (model_count, 1)))
    weights = compute_stacking_weights(
        {f"model {index}": model_scores - 900 for index, model_scores in enumerate(scores)}
    )
    assert list(weights.index) == [f"model {index}" for index in range(model_count)]
    assert weights.sum() == approx(1) and weights.min() >= 0
    densities = np.exp(scores)
    assert (densities / (weights.to_numpy() @ densities)).sum(axis=1).max() - len(y) < 0.02


def test_weights_of_a_million_rows():
    """Oracle: if each row has density under one model only, the weights are the models' fractions of the rows."""
    model_indices = np.repeat([0, 1, 2], [700_000, 299_990, 10])
    weights = compute_stacking_weights(
        {str(model): np.where(model_indices == model, -1.0, -100.0) for model in range(4)}
    )
    assert weights.tolist() == approx([0.7, 0.29999, 0.00001, 0], rel=1e-3)


def test_nearly_tied_and_duplicate_models():
    """Oracle: for small shifts the optimal mixture has the sample mean."""
    y = np.random.default_rng(0).normal(size=10**6)
    shifts = {"low": -0.001, "high": 0.003, "duplicate": 0.003}
    standardised = (y - y.mean()) / y.std()
    weights = compute_stacking_weights({name: stats.norm.logpdf(standardised, shift) for name, shift in shifts.items()})
    assert weights.tolist() == approx([0.75, 0.125, 0.125], abs=0.002)


def test_weights_that_fail_the_optimality_conditions_are_withheld(monkeypatch):
    monkeypatch.setattr("mmlppl.evaluation.stacking._take_newton_step", lambda densities, weights, slopes: weights)
    with pytest.warns(UserWarning, match="did not converge"):
        assert compute_stacking_weights({"a": np.zeros(5), "b": np.ones(5)}).isna().all()
