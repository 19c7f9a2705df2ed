"""Follow a critique's first suggestion until it passes, and score the final model on held-out rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

import mmlppl as mp

MAX_STEP_COUNT = 6
TRAINING_ROW_COUNT, TEST_ROW_COUNT = 400, 1200
SUBJECT_COUNT, ITEM_COUNT = 20, 10


class Scenario(NamedTuple):
    initial_formula: str
    reference_formula: str
    """The model of an analyst who knows the kind of fault, but not the exact location of a peak or a step."""
    simulate_response: Callable[[pd.DataFrame, np.random.Generator], np.ndarray]
    family: str = "gaussian"
    reference_options: dict | None = None


class Outcome(NamedTuple):
    """The scores are mean log predictive densities of the held-out rows."""

    steps: list[str]
    verdict: str
    initial_score: float
    final_score: float
    reference_score: float


def simulate_effects(labels, rng, sd=1.0):
    codes, levels = pd.factorize(labels)
    return rng.normal(0, sd, len(levels))[codes]


def simulate_slopes(data, rng, predictor):
    """Return a linear predictor whose intercept and slope on ``predictor`` vary by subject."""
    return simulate_effects(data.subject, rng, 0.7) + (0.3 + simulate_effects(data.subject, rng, 0.7)) * predictor


def compute_peak(x, width=0.012):
    return np.exp(-(((x - 0.5) / width) ** 2))


SCENARIOS = {
    "numeric slope": Scenario(
        "y ~ z + (1 | subject)",
        "y ~ z + (z | subject)",
        lambda data, rng: rng.normal(simulate_slopes(data, rng, data.z)),
    ),
    "factor slope": Scenario(
        "y ~ arm + (1 | subject)",
        "y ~ arm + (arm | subject)",
        lambda data, rng: rng.normal(simulate_slopes(data, rng, data.arm == "b"), 0.4),
    ),
    "crossed slope": Scenario(
        "y ~ z + (1 | item) + (1 | subject)",
        "y ~ z + (1 | item) + (z | subject)",
        lambda data, rng: rng.normal(simulate_slopes(data, rng, data.z) + simulate_effects(data["item"], rng)),
    ),
    "poisson slope": Scenario(
        "y ~ x + (1 | subject)",
        "y ~ x + (x | subject)",
        lambda data, rng: rng.poisson(np.exp(1.5 + simulate_slopes(data, rng, 2 * data.x - 1))),
        "poisson",
    ),
    "bernoulli slope": Scenario(
        "y ~ z + (1 | subject)",
        "y ~ z + (z | subject)",
        lambda data, rng: 1 * (rng.random(len(data)) < expit(simulate_slopes(data, rng, 3 * data.z))),
        "bernoulli",
    ),
    "peak": Scenario("y ~ s(x)", "y ~ s(x, k=150)", lambda data, rng: rng.normal(5 * compute_peak(data.x), 0.3)),
    "peak on a curve": Scenario(
        "y ~ x",
        "y ~ s(x, k=150)",
        lambda data, rng: rng.normal(3 + np.sin(6 * data.x) + 4 * compute_peak(data.x, 0.02), 0.3),
    ),
    "triangular peak": Scenario(
        "y ~ s(x)",
        "y ~ s(x, k=150)",
        lambda data, rng: rng.normal(5 * np.maximum(1 - np.abs(data.x - 0.5) / 0.03, 0), 0.3),
    ),
    "poisson peak": Scenario(
        "y ~ x", "y ~ s(x, k=60)", lambda data, rng: rng.poisson(4 + 30 * compute_peak(data.x, 0.02)), "poisson"
    ),
    "step": Scenario("y ~ s(x)", "y ~ s(x, k=150)", lambda data, rng: rng.normal(3 * (data.x > 0.6), 0.3)),
    "oscillation": Scenario("y ~ s(x)", "y ~ s(x, k=100)", lambda data, rng: rng.normal(np.sin(120 * data.x), 0.4)),
    "numeric interaction": Scenario(
        "y ~ x + z", "y ~ x * z", lambda data, rng: rng.normal(4 * (data.x - 0.5) * data.z, 0.4)
    ),
    "factor interaction": Scenario(
        "y ~ z + arm", "y ~ z * arm", lambda data, rng: rng.normal(2 * (data.arm == "b") * data.z, 0.5)
    ),
    "poisson interaction": Scenario(
        "y ~ z + arm",
        "y ~ z * arm",
        lambda data, rng: rng.poisson(np.exp(1.5 + np.where(data.arm == "b", 0.5, -0.5) * data.z)),
        "poisson",
    ),
    "curve by level": Scenario(
        "y ~ s(x) + arm",
        "y ~ s(x, by=arm)",
        lambda data, rng: rng.normal(2 * (data.arm == "b") * np.cos(6 * data.x), 0.4),
    ),
    "rounding": Scenario(
        "y ~ x",
        "y ~ x",
        lambda data, rng: np.round(rng.normal(10 + 0.3 * data.x, 0.35)),
        reference_options={"rounded": 1},
    ),
    "uneven noise": Scenario(
        "y ~ x", "y ~ x", lambda data, rng: rng.normal(data.x, np.exp(2 * data.x)), reference_options={"noise": "~ x"}
    ),
    "heavy tails": Scenario(
        "y ~ x",
        "y ~ x",
        lambda data, rng: data.x + rng.standard_t(2.5, len(data)),
        reference_options={"family": "student_t"},
    ),
}


def simulate_tables(scenario, seed):
    """Return the training and test rows, which share their groups."""
    rng, row_count = np.random.default_rng(seed), TRAINING_ROW_COUNT + TEST_ROW_COUNT
    data = pd.DataFrame({"x": rng.uniform(size=row_count), "z": rng.normal(size=row_count)})
    data["arm"] = rng.choice(["a", "b"], row_count)
    data["subject"] = [f"s{index}" for index in rng.integers(SUBJECT_COUNT, size=row_count)]
    data["item"] = [f"i{index}" for index in rng.integers(ITEM_COUNT, size=row_count)]
    data["y"] = scenario.simulate_response(data, rng)
    return data[:TRAINING_ROW_COUNT], data[TRAINING_ROW_COUNT:]


def run_suggestion(code, data):
    return eval(code, {"mp": mp, "data": data})


def follow_advice(fit):
    """Return the final fit and the code of each step. A suggestion's ``data`` is the table of the fit before it."""
    steps = []
    while fit.critique().verdict == "fail" and len(steps) < MAX_STEP_COUNT:
        steps.append(fit.critique().next_models[0])
        fit = run_suggestion(steps[-1], fit.source.frame)
    return fit, steps


def compute_log_score(fit, test_data):
    """Score an integer response by its probability, so that continuous and discrete models are comparable."""
    prediction, y = fit.predict(test_data), test_data.y.to_numpy()
    if fit.model.recorded.discrete or (y % 1).any():
        return float(prediction.logpdf(y).mean())
    return float(np.log(prediction.cdf(y + 0.5) - prediction.cdf(y - 0.5)).mean())


def evaluate_advice(scenario, seed):
    training_data, test_data = simulate_tables(scenario, seed)
    initial_fit = mp.fit(mp.Regression(scenario.initial_formula, family=scenario.family), training_data)
    final_fit, steps = follow_advice(initial_fit)
    reference_options = {"family": scenario.family} | (scenario.reference_options or {})
    reference_fit = mp.fit(mp.Regression(scenario.reference_formula, **reference_options), training_data)
    scores = (compute_log_score(fit, test_data) for fit in (initial_fit, final_fit, reference_fit))
    return Outcome(steps, final_fit.critique().verdict, *scores)
