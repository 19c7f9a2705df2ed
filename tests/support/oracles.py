"""Direct reference implementations, independent of mmlppl."""

import numpy as np
from scipy import stats
from scipy.special import logsumexp


def ones_and(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


def half_t(df, scale):
    return lambda s: np.log(2) + stats.t(df, scale=scale).logpdf(s)


def half_normal(scale):
    return stats.halfnorm(scale=scale).logpdf


def inverse_gamma(shape, scale):
    return lambda s: stats.invgamma(shape, scale=scale).logpdf(s**2) + np.log(2 * s)


def build_scale_grid(prior, low=-14, high=7, step=0.1):
    """Return the nodes and log weights: one node for a known scale, otherwise a fixed fine grid."""
    if not callable(prior):
        return np.array([prior]), np.zeros(1)
    log_scales = np.arange(low, high, step)
    return np.exp(log_scales), prior(np.exp(log_scales)) + log_scales + np.log(step)


def log_marginal(y, mean, fixed, scaled, scale, noise):
    """y ~ N(mean, fixed + scale² · scaled + noise² · I), integrated over both scales on a dense grid."""
    noises, noise_weights = build_scale_grid(noise, low=-7, step=0.04)
    terms = []
    for s, weight in zip(*build_scale_grid(scale), strict=True):
        eigenvalues, eigenvectors = np.linalg.eigh(fixed + s**2 * scaled)
        variances = np.maximum(eigenvalues, 0) + noises[:, None] ** 2
        densities = stats.norm.logpdf(eigenvectors.T @ (y - mean), scale=np.sqrt(variances)).sum(axis=1)
        terms.append(logsumexp(densities + noise_weights) + weight)
    return logsumexp(terms)


def compute_loo_by_deletion(y, mean, fixed, scaled, scale, noise, rows):
    full_log_marginal, loo = log_marginal(y, mean, fixed, scaled, scale, noise), []
    for row in rows:
        keep = np.arange(len(y)) != row
        submatrix = np.ix_(keep, keep)
        loo.append(
            full_log_marginal - log_marginal(y[keep], mean[keep], fixed[submatrix], scaled[submatrix], scale, noise)
        )
    return np.array(loo)


def compute_gaussian_posterior(design, y, mean, cov, noise_sd):
    precision = np.linalg.inv(cov) + design.T @ design / noise_sd**2
    covariance = np.linalg.inv(precision)
    return covariance @ (np.linalg.solve(cov, mean) + design.T @ y / noise_sd**2), covariance


def z_scores(sampled, exact):
    """Return the differences in means and sds, in Monte Carlo standard errors of ``sampled``."""
    return np.concatenate([((sampled[c] - exact[c]) / sampled[f"mcse_{c}"]).dropna() for c in ("mean", "sd")])
