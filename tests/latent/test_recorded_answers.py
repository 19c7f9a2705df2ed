"""A guard against unintended change, not an oracle: answers stay within their Monte Carlo error of the record."""

import json

import numpy as np
import pytest
from pytest import approx
from recorded_models import MODELS, RECORD_PATH, compute_answers

RECORD = json.loads(RECORD_PATH.read_text())
TAIL_ERROR = 2.0
"""The standard error of a 5.5% quantile of one Gaussian draw, in sds."""


@pytest.mark.parametrize("name", MODELS)
def test_answers_match_the_record(name):
    actual, expected = compute_answers(name), RECORD[name]
    assert (actual["method"], actual["labels"]) == (expected["method"], expected["labels"])
    is_deterministic = expected["method"] == "exact" and not (expected["evidence"] or [0, 0])[1]
    effective_size = np.array(expected["effective_size"] or 600)
    tolerance = 1e-6 if is_deterministic else 4 * np.sqrt(2 / effective_size)  # of a difference, in sds

    sds = np.subtract(expected["upper"], expected["lower"]) / 3.2
    for end in ("lower", "upper"):
        assert (np.abs(np.subtract(actual[end], expected[end])) <= TAIL_ERROR * tolerance * sds + 1e-9).all()
    if expected["evidence"]:
        (log, error), (expected_log, expected_error) = actual["evidence"], expected["evidence"]
        assert log == approx(expected_log, abs=1e-6 + 4 * np.hypot(error, expected_error))
    parameter_count = len(expected["labels"])  # the total log likelihood's posterior variance is about half of it
    assert actual["loo"] == approx(expected["loo"], abs=np.max(tolerance) * np.sqrt(max(1, parameter_count / 2)))
    gaps = np.subtract(actual["prediction"], expected["prediction"]) / expected["prediction"][1]
    assert np.abs(gaps).max() < np.max(tolerance) / 2
    assert actual["max_log_likelihood"] == approx(expected["max_log_likelihood"], abs=1e-3)
