"""Mixtures with more components than the rows have clusters."""

import numpy as np
import pandas as pd
import pytest
from partition_sampler import estimate_log_evidences
from scipy import stats

import mmlppl as mp
from mmlppl.bridging import modes
from mmlppl.families.mixture.moves import merge_and_split, redraw_smallest_component


def simulate_clusters(k, n_rows, seed):
    rng = np.random.default_rng(seed)
    return rng.normal(7 * rng.integers(k, size=n_rows), rng.uniform(0.7, 1.2))


def measure_drift(move, layout, corrected):
    """Apply ``move`` to an exact standard Gaussian sample, and return the largest z-score of its moments."""
    rng = np.random.default_rng(0)
    points = start = rng.standard_normal((20_000, layout.ends[-1]))
    for _ in range(30):
        candidates, log_factors = move(layout, points, rng)
        log_ratios = (points**2 - candidates**2).sum(axis=1) / 2 + (log_factors if corrected else 0)
        points = np.where(np.log(rng.random((len(points), 1))) < log_ratios[:, None], candidates, points)
    assert (points != start).any(axis=1).mean() > 0.3
    blocks = [part.reshape(len(points), -1) for part in layout.split(points)[1:] if part.size]
    blocks.append(points[:, : layout.k - 1])
    moments = [(block.mean(axis=1), 0) for block in blocks] + [((block**2).mean(axis=1), 1) for block in blocks]
    return max(abs(values.mean() - exact) / stats.sem(values) for values, exact in moments)


@pytest.mark.parametrize("move", [merge_and_split, redraw_smallest_component])
@pytest.mark.parametrize(
    "options",
    [{}, {"covariance": "spherical"}, {"covariance": "tied"}, {"scales": 0.5}],
    ids=["full", "spherical", "tied", "known"],
)
def test_move_preserves_target_distribution(move, options):
    frame = pd.DataFrame(np.random.default_rng(1).normal([1, -2], [1, 2], (20, 2)), columns=["a", "b"])
    means = mp.Gaussian([1.5, -1], cov=[[2, 1], [1, 5]])
    layout = mp.Mixture(["a", "b"], 4, means=means, **options).create_problem(frame).layout
    assert measure_drift(move, layout, corrected=True) < 4 < measure_drift(move, layout, corrected=False)


def compare_with_partition_sampler(y, k, seed=0):
    """Return the z-score of the log Bayes factor of ``k + 1`` against ``k`` components, and the larger fit."""
    fits = [mp.fit(mp.Mixture("y", count), {"y": y}, seed=seed) for count in (k, k + 1)]
    smaller, larger = (fit.evidence(target_se=0.01) for fit in fits)
    (_, expected), (_, expected_se) = estimate_log_evidences(y, fits[0].model, [k, k + 1], sweeps=200_000)
    difference, se = larger.log - smaller.log - expected, np.linalg.norm([smaller.se, larger.se, expected_se])
    assert smaller.reliable and larger.reliable and se < 0.1
    return difference / se, fits[1]


@pytest.mark.parametrize(("k", "n_rows", "seed"), [(1, 60, 0), (4, 40, 1), (4, 150, 0)])
def test_evidence_includes_every_mode_of_redundant_component(k, n_rows, seed):
    """At 40 rows some seeds give an evidence that is withheld as unreliable, which cannot be compared."""
    z_score, fit = compare_with_partition_sampler(simulate_clusters(k, n_rows, seed=2), k, seed)
    assert abs(z_score) < 3.5 and "Fewer components may do" in " ".join(fit.notes)


def test_jumps_reach_unvisited_modes(monkeypatch):
    y = np.random.default_rng(3).normal(30 * (np.arange(300) % 3))
    monkeypatch.setattr(modes, "_MAX_MODE_COUNT", 1)
    assert abs(compare_with_partition_sampler(y, 3)[0]) < 3.5
    monkeypatch.setattr(modes, "estimate_acceptance_rate", lambda *_: 0.0)
    # Chains that have not mixed trigger the jumps at any acceptance rate.
    monkeypatch.setattr(modes.MultimodalSampler, "_jump_until_mixed", lambda self, chains, rng: chains)
    assert compare_with_partition_sampler(y, 3)[0] < -5


@pytest.mark.parametrize(
    "y",
    [
        simulate_clusters(4, 150, 1),
        simulate_clusters(4, 150, 6),
        simulate_clusters(4, 40, 0),
        simulate_clusters(4, 150, 0).round(),
    ],
)
def test_default_prior_penalises_redundant_component(y):
    four, five = (mp.fit(mp.Mixture("y", k), {"y": y}) for k in (4, 5))
    assert four.evidence(target_se=0.05).log > five.evidence(target_se=0.05).log + 0.5
    assert not four.posterior.notes


def test_default_prior_detects_overlapping_clusters():
    y = np.add.outer([0, 3], stats.norm.ppf((np.arange(75) + 0.5) / 75)).ravel()
    assert mp.compare({k: mp.Mixture("y", k) for k in (1, 2)}, {"y": y}).bayes_factor(2, 1).log > 1
