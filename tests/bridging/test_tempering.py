"""A mixture's LOO by likelihood tempering, against enumeration of assignments and against refits."""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats
from scipy.special import gammaln, logsumexp

import mmlppl as mp
from mmlppl.bridging.tempering import estimate_loo_by_tempering
from mmlppl.inference.sample import FastFormSample
from mmlppl.inference.scores import Pointwise

CLUSTERS = [-3.2, -2.9, -2.4, -2.0, 2.2, 2.6, 3.1, 3.3]
MEAN_SD, NOISE_SD, CONCENTRATION = 9.0, 0.8, 2.0


def enumerate_log_evidence(y, k):
    """The log evidence. Given the assignments, the rows are jointly Gaussian."""
    terms = []
    for labels in map(np.array, product(range(k), repeat=len(y))):
        covariance = MEAN_SD**2 * (labels[:, None] == labels) + NOISE_SD**2 * np.eye(len(y))
        counts = np.bincount(labels, minlength=k)
        terms.append(gammaln(counts + CONCENTRATION).sum() + stats.multivariate_normal(cov=covariance).logpdf(y))
    total = k * CONCENTRATION
    return logsumexp(terms) + gammaln(total) - gammaln(total + len(y)) - k * gammaln(CONCENTRATION)


def build_mixture(k):
    return mp.Mixture("y", k, means=mp.Gaussian(0, MEAN_SD), scales=NOISE_SD, weights=mp.Dirichlet(CONCENTRATION))


def fit_with_exact_loo(y, k):
    """Return the posterior sample and the exact LOO log density of the last row."""
    exact = enumerate_log_evidence(y, k) - enumerate_log_evidence(y[:-1], k)
    return mp.fit(build_mixture(k), {"y": y}).posterior.sample, exact


def estimate_tempered_loo(sample, row):
    build_form = partial(sample.problem.build_tempered_form, row)
    return estimate_loo_by_tempering(build_form, sample.explorer, sample.chains.flat, np.random.default_rng(0))


@pytest.mark.parametrize(("y", "k"), [([*CLUSTERS, 7.5], 2), ([*CLUSTERS[1:-1], 0.3], 3)])
def test_tempered_loo_matches_enumeration(y, k):
    sample, exact = fit_with_exact_loo(y, k)
    assert estimate_tempered_loo(sample, len(y) - 1) == approx(exact, abs=0.1)


@pytest.mark.parametrize("outliers", [[25.0], [10.2, 10.4]])
def test_unsampled_mode_falls_back_to_refit(outliers):
    """The outliers occupy one of the two components, so that the clusters must share the other."""
    sample, exact = fit_with_exact_loo([*CLUSTERS, *outliers], 2)
    row = sample.n_rows - 1
    assert estimate_tempered_loo(sample, row) is None
    assert sample.score_held_out_row(row) == approx(exact, abs=0.1)


@pytest.mark.parametrize("outliers", [[25.0], [10.2, 10.4]])
def test_dominant_row_is_recomputed_regardless_of_pareto_k(outliers, monkeypatch):
    """Pareto k falls below 0.7 by chance for about one such row in five."""
    monkeypatch.setattr(Pointwise, "good_k", np.inf)
    y = [*CLUSTERS, *outliers]
    fit = mp.fit(build_mixture(2), {"y": y})
    exact = enumerate_log_evidence(y, 2) - enumerate_log_evidence(y[:-1], 2)
    assert fit.loo().elpd_i.values[-1] == approx(exact, abs=0.1)
    assert fit.pointwise.repaired.tolist() == list(range(len(CLUSTERS), len(y)))


def test_tempering_with_redundant_component_matches_refit(monkeypatch):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame([*rng.normal(size=(79, 2)), [3.6, -3.0]], columns=["a", "b"])
    fit = mp.fit(mp.Mixture(["a", "b"], 2, "tied", means=mp.Gaussian(0, 0.7)), rows)
    reduced_fit = mp.fit(fit.model, rows[:79], draws=10_000)
    sample, expected = fit.posterior.sample, reduced_fit.predict(rows[79:]).logpdf()[0]

    monkeypatch.setattr(FastFormSample, "refit_without_row", lambda *_: pytest.fail("A refit started."))
    assert sample.score_held_out_row(79) == approx(expected, abs=0.1)
    assert sample.score_held_out_row(79) == sample.score_held_out_row(79)
