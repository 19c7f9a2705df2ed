import numpy as np
import pytest

import mmlppl as mp

_rng = np.random.default_rng(0)
X = _rng.normal(size=60)


@pytest.mark.parametrize("sd", [1e9, 1e40])
def test_vague_prior_is_reported_at_any_width(sd):
    shared = {"intercept": mp.Gaussian(sd=5), "noise": mp.HalfNormal(2)}
    models = {"slope": mp.Regression("y ~ x", mp.Gaussian(sd=sd), **shared), "none": mp.Regression("y ~ 1", **shared)}
    comparison = mp.compare(models, {"x": X, "y": 0.5 * X + np.random.default_rng(1).normal(size=60)})
    assert comparison.bayes_factor("none", "slope") > 1e6 and "times as wide" in " ".join(comparison.verdict)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_true_effect_is_robust_to_prior_width(family):
    models = [mp.Regression(formula, family=family) for formula in ("y ~ x", "y ~ 1")]
    assert mp.sensitivity(models, {"x": X, "y": np.random.default_rng(1).poisson(np.exp(1 + X / 2))}).survives
