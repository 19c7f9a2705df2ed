"""The tests that ``check`` makes. Each compares an estimate from the draws with its exact value."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mmlppl.arrays import Array, Draws, log_sum_exp
from mmlppl.backend.pymc_graphs import compile_python_function
from mmlppl.backend.sampling import compute_effective_sizes, split_by_chain
from mmlppl.core.base import Problem
from mmlppl.core.solutions import TAIL_PROBABILITIES, Reference, ReferenceStatistics
from mmlppl.errors import format_count
from mmlppl.inference.sample import ProblemSample
from mmlppl.inference.scores import compute_psis_loo

_MAX_CORRELATION_COUNT = 60
_MAX_LOO_ROW_COUNT = 200
_BRIDGE_SE = 0.005


class Gap(NamedTuple):
    quantity: str
    statistic: str
    exact: float
    estimate: float
    mcse: float
    ess: float = np.nan


class _Mean(NamedTuple):
    """Of some function of the draws."""

    value: float
    mcse: float
    ess: float


def compute_moment_gaps(truth: ReferenceStatistics, chain_count: int) -> Iterator[Gap]:
    """Each statistic is the mean of some function of the draws, so each has a valid standard error."""
    mean, sd, quantiles = truth.moments
    typical_ess = np.median(compute_effective_sizes(split_by_chain(truth.values, chain_count)))

    def compute_column_means(values: Array, min_sd: float) -> list[_Mean]:
        """``min_sd`` stops nearly constant draws from having a tiny standard error."""
        sizes = compute_effective_sizes(split_by_chain(values, chain_count))
        sizes = np.where(sizes > 0, sizes, typical_ess)  # an indicator that is always 0
        variance_factor = 1 / np.maximum(sizes, 1) + 1 / truth.effective_size
        errors = np.maximum(values.std(axis=0), min_sd) * np.sqrt(variance_factor)
        return list(map(_Mean, values.mean(axis=0), errors, sizes, strict=True))

    standard = np.nan_to_num((truth.values - mean) / sd)
    first_moments, second_moments = compute_column_means(standard, 1.0), compute_column_means(standard**2, 1.2)
    tail_means = {
        tail: compute_column_means(1.0 * (truth.values < quantile), np.sqrt(tail * (1 - tail)))
        for tail, quantile in zip(TAIL_PROBABILITIES, quantiles, strict=True)
    }
    for j, (label, first, second) in enumerate(zip(truth.labels, first_moments, second_moments, strict=True)):
        if np.isfinite(sd[j]):
            yield Gap(label, "mean", mean[j], mean[j] + sd[j] * first.value, sd[j] * first.mcse, first.ess)
            ratio = np.sqrt(second.value)
            yield Gap(label, "sd", sd[j], sd[j] * ratio, sd[j] * second.mcse / (1 + ratio), second.ess)
        for tail in TAIL_PROBABILITIES:
            yield Gap(label, f"share below q{tail:.0%}", tail, *tail_means[tail][j])

    for i, j in _select_strongest_pairs(truth):
        exact, (estimate, influence) = truth.correlation[i, j], _compute_correlation(standard[:, i], standard[:, j])
        (error,) = compute_column_means(influence[:, None], 0.8 * (1 - exact**2) + 1e-6)
        yield Gap(f"{truth.labels[i]}, {truth.labels[j]}", "correlation", exact, estimate, error.mcse, error.ess)

    for expectation in truth.predictive:
        (average,) = compute_column_means(expectation.values[:, None], 1e-9 * abs(expectation.exact))
        yield Gap(expectation.quantity, expectation.statistic, expectation.exact, *average)


def _compute_correlation(first: Array, second: Array) -> tuple[float, Array]:
    """Pearson's, and each draw's influence on it, whose mean has the same standard error."""
    u, v = ((values - values.mean()) / (values.std() or 1) for values in (first, second))
    correlation = np.mean(u * v)
    return correlation, u * v - correlation * (u**2 + v**2) / 2


def _select_strongest_pairs(truth: ReferenceStatistics) -> list[tuple[int, int]]:
    first, second = np.triu_indices(len(truth.correlation), 1)
    usable = np.isfinite(truth.moments.sd[first] + truth.moments.sd[second] + truth.correlation[first, second])
    first, second = first[usable], second[usable]
    strongest = np.sort(np.argsort(-np.abs(truth.correlation[first, second]))[:_MAX_CORRELATION_COUNT])
    return list(zip(first[strongest].tolist(), second[strongest].tolist(), strict=True))


def compute_loo_gap(
    problem: Problem, exact: Reference, draws: Draws, chain_count: int, exact_size: float
) -> Iterator[Gap]:
    """PSIS against exact LOO, on the rows whose importance weights are stable enough to have a standard error."""
    scores = exact.compute_scores()
    stable_rows = np.flatnonzero(np.isfinite(scores.loo) & (scores.excess < 0.15))
    rows = stable_rows[:: len(stable_rows) // _MAX_LOO_ROW_COUNT + 1]
    if len(rows):
        values = problem.compute_log_likelihood(draws, rows)
        influence = np.exp(-values - log_sum_exp(-values)[:, None]).sum(axis=0) * values.shape[1]
        size = max(compute_effective_sizes(influence.reshape(1, chain_count, -1))[0], 1)
        estimate = compute_psis_loo(values, 1.0)[0].sum()
        error = influence.std() * np.sqrt(1 / size + 1 / exact_size) + 1e-6 * len(rows)
        yield Gap(
            f"elpd_loo of {format_count(len(rows), 'row')}", "PSIS", scores.loo[rows].sum(), estimate, error, size
        )


def compute_density_gap(problem: Problem, sample: ProblemSample) -> Gap:
    """The fast form's log density against the textbook form's. Here the standard error is that of rounding."""
    from pymc.model.transform.conditioning import remove_value_transforms

    draw_indices = np.linspace(0, len(sample.chains.flat) - 1, 8).astype(int)
    draws = {name: values[draw_indices] for name, values in sample.draws.items()}
    textbook = remove_value_transforms(problem.build_textbook_model())
    function = compile_python_function(textbook.value_vars, textbook.logp())
    textbook_values = problem.compute_textbook_values(draws)
    values, log_jacobians = zip(*(textbook_values[variable.name] for variable in textbook.value_vars), strict=True)
    expected = np.array([function(*point) for point in zip(*values, strict=True)], dtype=float)
    actual = sample.compute_log_density(draw_indices) + draws.get("_log_adjustment", 0.0) + sum(log_jacobians)
    worst = int(np.argmax(np.nan_to_num(np.abs(actual - expected), nan=np.inf)))
    tolerance = 1e-6 + 1e-9 * abs(actual[worst]) + problem.estimate_rounding_error(draws)
    return Gap("fast form", "log density", np.nan_to_num(expected[worst], nan=-np.inf), actual[worst], tolerance)


def compute_evidence_gap(exact: Reference, sample: ProblemSample, rng: np.random.Generator) -> Gap:
    bridged = sample.estimate_log_integral(rng, _BRIDGE_SE)
    error = max(np.hypot(bridged.se, exact.error), 1e-5)
    return Gap("log evidence", "bridge", exact.log_evidence, bridged.log, error)
