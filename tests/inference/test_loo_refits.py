"""The limit on LOO refits, and the messages for a withheld LOO."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import mmlppl as mp
from mmlppl.errors import format_list
from mmlppl.inference import scores
from mmlppl.inference.persistence.codec import decode, encode


def create_unreliable_scores(count):
    pareto_k = np.where(np.arange(50) < count, 0.9, 0.1)
    return scores.Pointwise(np.full(50, -1.0), np.full(50, 0.1), np.full(50, 0.1), pareto_k, n_draws=4000)


def test_every_row_is_refitted_within_the_limit():
    pointwise = create_unreliable_scores(scores.MAX_REFIT_COUNT).refit_unreliable_rows(lambda row: -2.0)
    assert pointwise.loo.sum() == -50 - scores.MAX_REFIT_COUNT and pointwise.describe_withheld_loo(format_list) is None


def test_exceeding_the_limit_skips_refits_and_serialises_the_reason():
    pointwise = create_unreliable_scores(scores.MAX_REFIT_COUNT + 1).refit_unreliable_rows(
        lambda row: pytest.fail("A refit started.")
    )
    assert np.isnan(pointwise.loo.sum()) and pointwise.waic == pytest.approx(create_unreliable_scores(0).waic)
    for candidate in (pointwise, decode(*encode(pointwise), {})):
        assert "21 rows have a Pareto k above 0.7, and the cap on refits is 20" in candidate.describe_withheld_loo(
            format_list
        )


def test_failed_refit_reports_its_row():
    pointwise = create_unreliable_scores(3).refit_unreliable_rows(lambda row: np.nan if row == 1 else -2.0)
    exact = replace(pointwise, pareto_k=None, repaired=np.empty(0, dtype=int))
    assert (
        pointwise.describe_withheld_loo(format_list)
        == exact.describe_withheld_loo(format_list)
        == "without 1 the other rows give no posterior"
    )


def test_refit_limit_is_reported_and_does_not_apply_to_exact_refits(monkeypatch):
    monkeypatch.setattr(scores.Pointwise, "good_k", -np.inf)
    y = np.random.default_rng(0).normal(size=30)
    sampled = mp.fit(mp.Mixture("y", 1), {"y": y})
    with pytest.raises(mp.ModelError, match="cap on refits"):
        sampled.loo()
    comparison = mp.compare({"one": sampled})
    assert "cap on refits" in " ".join(comparison.notes) and np.isnan(comparison.table.elpd_loo["one"])

    hits = y > 0
    probabilities = (hits.sum() - hits + 1) / (len(hits) + 1)  # Laplace's rule of succession
    coin = mp.fit(mp.Proportion("hit"), {"hit": hits}, method="mcmc")
    assert coin.loo().elpd == pytest.approx(stats.bernoulli.logpmf(hits, probabilities).sum())
