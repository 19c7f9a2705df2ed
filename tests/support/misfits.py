"""Tables that a model fits, and tables with one planted fault each. The tests and the benchmark share them."""

import numpy as np
import pandas as pd
from scipy.special import expit

import mmlppl as mp

LINEAR_MODEL = mp.Regression("y ~ x + z")


def simulate_predictors(row_count, seed):
    """``site`` has ten rows to a level, or five under 100 rows, in random order. Most models do not read it."""
    rng = np.random.default_rng([seed, row_count])
    site = rng.permutation(np.arange(row_count) // (5 if row_count < 100 else 10))
    columns = {"x": rng.uniform(-1, 1, row_count), "z": rng.normal(size=row_count), "n": rng.integers(2, 12, row_count)}
    data = pd.DataFrame(columns).assign(site=[f"s{index}" for index in site])
    return data, 1 + 0.8 * data.x + 0.3 * data.z, rng


def simulate_site_effects(data, rng):
    codes = pd.factorize(data.site)[0]
    return rng.normal(size=codes.max() + 1)[codes]


CORRECT_MODELS = {
    "gaussian": (LINEAR_MODEL, lambda data, mean, rng: rng.normal(mean, 0.7)),
    "student_t": (
        mp.Regression("y ~ x + z", family="student_t"),
        lambda data, mean, rng: mean + 0.7 * rng.standard_t(4, len(mean)),
    ),
    "bernoulli": (mp.Logistic("y ~ x + z"), lambda data, mean, rng: rng.random(len(mean)) < expit(mean - 0.7)),
    "binomial": (
        mp.Regression("y ~ x + z", family="binomial", trials="n"),
        lambda data, mean, rng: rng.binomial(data.n, expit(mean - 1.5)),
    ),
    "poisson": (mp.Regression("y ~ x + z", family="poisson"), lambda data, mean, rng: rng.poisson(np.exp(mean))),
    "negative_binomial": (
        mp.Regression("y ~ x + z", family="negative_binomial"),
        lambda data, mean, rng: rng.poisson(rng.gamma(2, np.exp(mean) / 2)),
    ),
    "gamma": (mp.Regression("y ~ x + z", family="gamma"), lambda data, mean, rng: rng.gamma(3, np.exp(mean) / 3)),
    "groups": (
        mp.Regression("y ~ x + z + (1 | site)"),
        lambda data, mean, rng: rng.normal(mean + simulate_site_effects(data, rng), 0.7),
    ),
    "smooth": (mp.Regression("y ~ s(x) + z"), lambda data, mean, rng: rng.normal(mean + np.sin(3 * data.x), 0.7)),
    "group slopes": (
        mp.Regression("y ~ x + z + (x | site)"),
        lambda data, mean, rng: rng.normal(
            mean + simulate_site_effects(data, rng) + simulate_site_effects(data, rng) * data.x, 0.7
        ),
    ),
    "poisson groups": (
        mp.Regression("y ~ x + z + (1 | site)", family="poisson"),
        lambda data, mean, rng: rng.poisson(np.exp(mean + 0.5 * simulate_site_effects(data, rng))),
    ),
    "factor": (
        mp.Regression("y ~ s(x) + z + arm + (1 | site)"),
        lambda data, mean, rng: rng.normal(mean + (data.arm == "b") + simulate_site_effects(data, rng), 0.7),
    ),
    "rounded": (mp.Regression("y ~ x + z", rounded=1), lambda data, mean, rng: np.round(rng.normal(20 + mean, 0.4))),
    "noise formula": (
        mp.Regression("y ~ x + z", noise="~ x"),
        lambda data, mean, rng: rng.normal(mean, np.exp(0.5 * data.x)),
    ),
}


def simulate_correct_model(name, row_count, seed):
    (model, simulate_response), (data, mean, rng) = CORRECT_MODELS[name], simulate_predictors(row_count, seed)
    data = data.assign(arm=np.resize(["a", "b", "c"], row_count))
    return model, data.assign(y=simulate_response(data, mean, rng))


def simulate_uneven_noise(row_count, seed, ratio=3):
    data, mean, rng = simulate_predictors(row_count, seed)
    return LINEAR_MODEL, data.assign(y=rng.normal(mean, 1 + (ratio - 1) * (data.x + 1) / 2))


def simulate_outlier(row_count, seed, sds=6):
    """Row 17 is shifted by ``sds``, in addition to its noise."""
    data, mean, rng = simulate_predictors(row_count, seed)
    return LINEAR_MODEL, data.assign(y=rng.normal(mean + sds * (data.index == 17)))


def simulate_curvature(row_count, seed, size=0.5):
    data, mean, rng = simulate_predictors(row_count, seed)
    return LINEAR_MODEL, data.assign(y=rng.normal(mean + size * (data.z**2 - 1) / np.std(data.z**2)))


def simulate_autocorrelation(row_count, seed, correlation=0.4):
    data, mean, rng = simulate_predictors(row_count, seed)
    noise = rng.normal(size=row_count)
    for row in range(1, row_count):
        noise[row] = correlation * noise[row - 1] + np.sqrt(1 - correlation**2) * noise[row]
    return LINEAR_MODEL, data.assign(y=mean + noise)


def simulate_overdispersion(row_count, seed, ratio=2):
    data, mean, rng = simulate_predictors(row_count, seed)
    return CORRECT_MODELS["poisson"][0], data.assign(y=rng.poisson(rng.gamma(np.exp(mean) / (ratio - 1), ratio - 1)))


def simulate_ignored_groups(row_count, seed, sd=1):
    data, mean, rng = simulate_predictors(row_count, seed)
    return LINEAR_MODEL, data.assign(y=rng.normal(mean + sd * simulate_site_effects(data, rng)))


def simulate_group_slopes(row_count, seed, sd=0.5):
    data, mean, rng = simulate_predictors(row_count, seed)
    intercepts, slopes = simulate_site_effects(data, rng), sd * simulate_site_effects(data, rng)
    return CORRECT_MODELS["groups"][0], data.assign(y=rng.normal(mean + intercepts + slopes * data.z, 0.7))


def simulate_interaction(row_count, seed, size=0.5):
    data, mean, rng = simulate_predictors(row_count, seed)
    return LINEAR_MODEL, data.assign(y=rng.normal(mean + size * np.sqrt(3) * data.x * data.z))


def simulate_peak(row_count, seed, height=6):
    """About 5% of the rows are above half of ``height``."""
    data, mean, rng = simulate_predictors(row_count, seed)
    peak = height * np.exp(-0.5 * ((data.x - 0.3) / 0.04) ** 2)
    return LINEAR_MODEL, data.assign(y=rng.normal(mean + peak))


def simulate_peak_under_smooth(row_count, seed):
    """The smooth absorbs most of the peak, so the residuals show little of it."""
    return CORRECT_MODELS["smooth"][0], simulate_peak(row_count, seed)[1]


def simulate_step(row_count, seed, height=4):
    data, mean, rng = simulate_predictors(row_count, seed)
    return LINEAR_MODEL, data.assign(y=rng.normal(mean + height * (data.x > 0.3)))


def simulate_oscillation(row_count, seed, amplitude=1.5):
    """Thirteen periods, which the default smooth's 20 knots cannot follow."""
    data, mean, rng = simulate_predictors(row_count, seed)
    return CORRECT_MODELS["smooth"][0], data.assign(y=rng.normal(mean + amplitude * np.sin(40 * data.x)))


def simulate_rounding(row_count, seed, sd=0.3):
    data, mean, rng = simulate_predictors(row_count, seed)
    return LINEAR_MODEL, data.assign(y=np.round(rng.normal(20 + (mean - 1) / 4, sd)))


MISFITS = {
    "uneven noise": ("uneven noise", simulate_uneven_noise),
    "outlier": ("outliers", simulate_outlier),
    "quadratic": ("curvature", simulate_curvature),
    "autocorrelation": ("row order", simulate_autocorrelation),
    "overdispersion": ("dispersion", simulate_overdispersion),
    "groups": ("groups", simulate_ignored_groups),
    "group slopes": ("group slopes", simulate_group_slopes),
    "interaction": ("interactions", simulate_interaction),
    "peak": ("curvature", simulate_peak),
    "peak under a smooth": ("curvature", simulate_peak_under_smooth),
    "step": ("curvature", simulate_step),
    "oscillation": ("curvature", simulate_oscillation),
    "rounding": ("rounding", simulate_rounding),
}
"""For each fault: the check that should report it first, and the function that returns a model and its table."""
