"""Correct samplers, and samplers with one planted bug each. The tests and the long study share them."""

import numpy as np
import pandas as pd

import mmlppl as mp

MODEL = mp.Regression("y ~ a + b", prior=mp.Gaussian(sd=0.5), noise=mp.HalfNormal(2))
BUGS = ("variance as sd", "prior left out", "noise 15% off", "missing Jacobian", "mean field")


def small_data(seed):
    """Twenty rows with correlated predictors, so that the prior, the Jacobian and the correlation all matter."""
    rng = np.random.default_rng(seed)
    a = rng.normal(size=20)
    b = 0.85 * a + 0.5 * rng.normal(size=20)
    return pd.DataFrame({"a": a, "b": b, "y": 0.5 + 0.7 * a - 0.2 * b + rng.normal(0, 0.8, 20)})


def gibbs(data, seed, bug=None, draws=1000, chains=4):
    """Metropolis within Gibbs for MODEL. It is independent of the package."""
    rng = np.random.default_rng(seed)
    design, y = np.column_stack([np.ones(len(data)), data.a, data.b]), data.y.to_numpy()
    prior_sd = {"variance as sd": 0.25, "prior left out": 1e6}.get(bug, 0.5)
    noise_factor, jacobian = 1.15 if bug == "noise 15% off" else 1.0, bug != "missing Jacobian"
    eigenvalues, eigenvectors = np.linalg.eigh(design.T @ design)
    log_sd, trace = np.zeros(chains), []
    for _ in range(draws + 100):
        variance = np.exp(2 * log_sd)[:, None] * noise_factor**2
        coef_variance = 1 / (eigenvalues / variance + prior_sd**-2)
        coef = (
            coef_variance * (y @ design @ eigenvectors) / variance
            + np.sqrt(coef_variance) * rng.normal(size=(chains, 3))
        ) @ eigenvectors.T
        rss = ((y - coef @ design.T) ** 2).sum(axis=1) / noise_factor**2
        for _ in range(6):
            candidates = np.array([log_sd, log_sd + 0.35 * rng.normal(size=chains)])
            log_density = (
                (jacobian - len(y)) * candidates - rss / 2 * np.exp(-2 * candidates) - np.exp(2 * candidates) / 8
            )
            log_sd = np.where(
                np.log(rng.random(chains)) < log_density[1] - log_density[0], candidates[1], candidates[0]
            )
        trace.append(np.column_stack([coef, np.exp(log_sd)]))
    samples = np.array(trace[100:]).transpose(1, 0, 2)
    if bug == "mean field":  # the mildest case: exact marginals, without the correlations
        samples = rng.permuted(samples, axis=1)
    return {"coef": samples[..., :3], "noise_sd": samples[..., 3]}


def correct_case(seed):
    """A model and data for the package's own sampler. One case in four is pure noise under a learnt scale."""
    rng = np.random.default_rng(seed)
    n_rows = int(rng.choice([12, 30, 200]))
    data = pd.DataFrame(rng.normal(size=(n_rows, 3)), columns=list("aby")).assign(g=np.resize(list("pqr"), n_rows))
    if seed % 4 == 0:
        return mp.Regression(rng.choice(["y ~ a", "y ~ a + b", "y ~ rbf(a, 6)"])), data
    models = [mp.Regression("y ~ poly(a, 4) + g"), MODEL, mp.Regression("y ~ a * b", mp.NormalGamma(0, 0.1, 2, 1))]
    return models[seed % 4 - 1], data.assign(y=data.y + np.sin(2 * data.a) + data.b)
