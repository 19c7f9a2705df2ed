"""Bayes factors between numbers of components in one column, by a sampler independent of the package.

It is Gibbs sampling over partitions of the rows (Neal's algorithm 8), so it visits every number of clusters in one run.
"""

import numba
import numpy as np
from scipy.special import gammaln, logsumexp


def estimate_log_evidences(y, model, counts, sweeps=300_000, seed=0):
    """Return log evidences relative to ``counts[0]``, and standard errors, under a resolved default ``model``.

    An error near 1 means that some count was hardly visited, so there is no estimate.
    """
    if model.floor:
        raise ValueError("This sampler has no floor, so the values must not repeat.")
    n, alpha = len(y), float(np.max(model.weights.concentration))
    mean, sd = np.ravel(model.means.mean)[0], np.ravel(model.means.sd)[0]
    prior = (mean, sd**2, model.scales.shape, model.scales.scale)
    # The sampler's prior favours small clusters, for mixing. log_weights correct for it.
    birth_weight = 20.0
    sizes = _sample_cluster_sizes(
        np.array(y, float), *prior, birth_weight, max(counts), sweeps, np.random.default_rng(seed)
    )[sweeps // 20 :]
    cluster_counts = (sizes > 0).sum(axis=1)
    log_weights = (gammaln(sizes + alpha) - gammaln(alpha) - gammaln(sizes + 1)).sum(axis=1) - cluster_counts * np.log(
        birth_weight
    )
    batches = []
    for k in counts:
        log_labelling_counts = gammaln(k + 1) - gammaln(np.maximum(k - cluster_counts + 1, 0))
        terms = log_weights + log_labelling_counts + gammaln(k * alpha) - gammaln(k * alpha + n)
        batches.append([logsumexp(batch) for batch in np.array_split(terms, 30)])
    totals = logsumexp(batches, axis=1)
    batch_fractions = np.exp(np.array(batches) - totals[:, None])
    return totals - totals[0], np.sqrt(30) * (batch_fractions - batch_fractions[0]).std(axis=1, ddof=1)


@numba.njit
def _sample_cluster_sizes(y, prior_mean, prior_var, shape, scale, birth_weight, max_count, sweeps, rng):
    """Each sweep's cluster sizes. A partition's prior is the product of birth × size! over its clusters."""
    labels = np.argsort(np.argsort(y)) * max_count // len(y)
    sizes, size_trace = np.bincount(labels, minlength=max_count), np.zeros((sweeps, max_count), np.int32)
    means, variances, probabilities = (
        np.zeros(max_count),
        np.full(max_count, y.var() / max_count**2),
        np.zeros(max_count),
    )

    def draw_mean(j, total):
        variance = 1 / (1 / prior_var + sizes[j] / variances[j])
        means[j] = rng.normal(variance * (prior_mean / prior_var + total / variances[j]), np.sqrt(variance))

    for sweep in range(sweeps):
        for j in np.flatnonzero(sizes):
            members = y[labels == j]
            draw_mean(j, members.sum())
            variances[j] = (scale + ((members - means[j]) ** 2).sum() / 2) / rng.gamma(shape + sizes[j] / 2)
        for i, value in enumerate(y):
            sizes[labels[i]] -= 1
            empty_label = labels[i] if sizes[labels[i]] == 0 else sizes.argmin()
            if sizes[empty_label] == 0 and empty_label != labels[i]:
                variances[empty_label] = scale / rng.gamma(shape)
            for j in range(max_count):
                if sizes[j]:
                    weight, centre, variance = sizes[j] + 1.0, means[j], variances[j]
                else:
                    weight, centre, variance = birth_weight * (j == empty_label), prior_mean, prior_var + variances[j]
                probabilities[j] = weight * np.exp(-((value - centre) ** 2) / (2 * variance)) / np.sqrt(variance)
            threshold, j = rng.random() * probabilities.sum(), 0
            while j < max_count - 1 and (threshold := threshold - probabilities[j]) > 0:
                j += 1
            labels[i] = j
            sizes[j] += 1
            if sizes[j] == 1:
                draw_mean(j, value)
        size_trace[sweep] = sizes
    return size_trace
