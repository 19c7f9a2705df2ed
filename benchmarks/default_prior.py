"""What the default priors do to ordinary questions: how often 89% intervals cover, and how often the evidence errs.

Run it with the names of some studies, or with none for all of them. The wide ones take minutes each.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from scipy.special import expit

import mmlppl as mp

R = mp.Regression
STUDIES = {}


def register_study(n_tables):
    def register(function):
        STUDIES[function.__name__] = function, n_tables
        return function

    return register


def build_table(columns, **extra_columns):
    return pd.DataFrame(columns).add_prefix("x").assign(**extra_columns)


def measure_recovery(model, simulate, n_rows, truth, **settings):
    """``truth`` maps columns to coefficients. The held-out error is in noise sds where the noise sd is 1."""
    table, held_out = simulate(n_rows), simulate(300)
    fit = mp.fit(model, table, **settings)
    rows, values = fit.summary().loc[[f"coef[{name}]" for name in truth]], np.array(list(truth.values()))
    metrics = {"estimate": rows["mean"].iloc[0], "covers": np.mean((rows.eti89_lb < values) & (values < rows.eti89_ub))}
    if not model.is_binary:
        lower, upper = (prediction := fit.predict(held_out)).interval()
        metrics["rmse"] = np.sqrt(np.mean((prediction.mean - held_out.y) ** 2))
        metrics["predictions cover"] = np.mean((lower <= held_out.y) & (held_out.y <= upper))
    return metrics


def compute_log_bayes_factor(first, second, table):
    return mp.fit(first, table).evidence().log - mp.fit(second, table).evidence().log


@register_study(200)
def trial(rng):
    def simulate(n):
        treated = np.arange(n) % 2
        sites = rng.permutation(np.arange(n) % 30).astype(str)
        y = 0.6 * treated + rng.normal(size=n)
        return build_table(rng.normal(size=(n, 15)), treated=treated, site=np.char.add("s", sites), y=y)

    return measure_recovery(R("y ~ ."), simulate, 120, {"treated": 0.6})


@register_study(200)
def confounded(rng):
    def simulate(n):
        columns = rng.normal(size=(n, 20))
        cause = columns.sum(axis=1) / np.sqrt(20)
        return build_table(columns, treated=cause + rng.normal(0, 0.5, n), y=cause + rng.normal(size=n))

    return measure_recovery(R("y ~ ."), simulate, 200, {"treated": 0.0})


def register_weights_study(name, weights, n_rows, n_tables, noise_sd=1.0):
    def run(rng):
        def simulate(n):
            columns = rng.normal(size=(n, len(weights)))
            return build_table(columns, y=columns @ weights + rng.normal(0, noise_sd, n))

        truth = {f"x{j}": weights[j] for j in np.flatnonzero(weights)}
        return measure_recovery(R("y ~ ."), simulate, n_rows, truth, draws=300, chains=2)

    STUDIES[name] = run, n_tables


register_weights_study("tiny_noise", np.array([1000, 1, 1e-3, 1e-6]), 40, 200, noise_sd=1e-6)
register_weights_study("one_in_20", 3 * np.eye(20)[0], 50, 100)
register_weights_study("one_in_50", 3 * np.eye(50)[0], 60, 50)
register_weights_study("small_50", np.resize([0.2, -0.2], 50), 60, 30)
register_weights_study("one_in_200", 3 * np.eye(200)[0], 60, 30)
register_weights_study("small_200", np.resize([0.1, -0.1], 200), 60, 20)


@register_study(100)
def bystander(rng):
    """The log Bayes factor for a real slope, as an unrelated slope grows."""
    columns, noise = rng.normal(size=(100, 2)), rng.normal(size=100)
    tables = {size: build_table(columns, y=columns @ [size, 0.35] + noise) for size in (0, 10, 1000)}
    return {
        f"beside {size}": compute_log_bayes_factor(R("y ~ x0 + x1"), R("y ~ x0"), table)
        for size, table in tables.items()
    }


@register_study(200)
def pure_noise(rng):
    """How often the evidence prefers a term with no effect."""
    table = pd.DataFrame({"x": rng.normal(size=50), "g": np.arange(50) % 8, "y": rng.normal(size=50)})
    formulas = ("y ~ x", "y ~ C(g)", "y ~ poly(x, 5)", "y ~ rbf(x, 9)", "y ~ s(x)", "y ~ (1 | g)")
    return {formula: compute_log_bayes_factor(R(formula), R("y ~ 1"), table) > 0 for formula in formulas}


@register_study(100)
def bases(rng):
    x, grid = rng.uniform(0, 1, 60), np.linspace(0.05, 0.95, 50)
    table, truth, metrics = {"x": x, "y": np.sin(2 * np.pi * x) + rng.normal(0, 0.3, 60)}, np.sin(2 * np.pi * grid), {}
    for term in ("poly(x, 9)", "rbf(x, 9)", "bs(x, df=12)", "s(x)"):
        lower, upper = mp.fit(R(f"y ~ {term}"), table).predict({"x": grid}).curve_interval()
        metrics[term] = np.mean((lower < truth) & (truth < upper))
    return metrics


@register_study(150)
def logistic(rng):
    def simulate(n):
        columns = np.column_stack([rng.random(n) < 0.4, rng.normal(size=(n, 5))])
        return build_table(columns, y=rng.random(n) < expit(np.log(2.6) * columns[:, 0] + columns[:, 1] / 2 - 1.2))

    return measure_recovery(mp.Logistic("y ~ ."), simulate, 189, {"x0": np.log(2.6)})


@register_study(200)
def between_groups(rng):
    """Whether the interval covers a treatment that is assigned by group."""
    metrics = {}
    for n_groups in (8, 40):
        group = np.repeat(np.arange(n_groups), 10)
        y = 1.0 * (group % 2) + rng.normal(size=n_groups)[group] + rng.normal(size=len(group))
        row = mp.fit(R("y ~ treated + (1 | g)"), {"g": group, "treated": group % 2, "y": y}).summary().iloc[1]
        metrics[f"{n_groups} groups"] = row.eti89_lb < 1 < row.eti89_ub
    return metrics


def compare_families(rng, simple, flexible, simulate):
    """Whether ``flexible`` is preferred when true, and has a Bayes factor above 3 when false."""
    x, metrics = rng.normal(size=200), {}
    for is_true in (True, False):
        fits = [
            mp.fit(R("y ~ x", family=family), {"x": x, "y": y})
            for y in [simulate(x, is_true)]
            for family in (flexible, simple)
        ]
        log_factor, slope = fits[0].evidence().log - fits[1].evidence().log, fits[0].summary().loc["coef[x]"]
        metrics["wins if true" if is_true else "clearly wins if false"] = log_factor > (0 if is_true else np.log(3))
        metrics[f"covers if {is_true}".lower()] = slope.eti89_lb < 0.3 < slope.eti89_ub
    return metrics


@register_study(100)
def negative_binomial(rng):
    def simulate(x, is_true):
        return rng.poisson(5 * np.exp(0.3 * x) * (rng.gamma(2, 0.5, len(x)) if is_true else 1))

    return compare_families(rng, "poisson", "negative_binomial", simulate)


@register_study(100)
def student_t(rng):
    return compare_families(
        rng, "gaussian", "student_t", lambda x, is_true: 0.3 * x + rng.standard_t(3 if is_true else 1e9, 200)
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", mp.SamplingWarning)  # the wide studies keep their chains short
    for name in sys.argv[1:] or STUDIES:
        function, n_tables = STUDIES[name]
        results = pd.DataFrame([function(np.random.default_rng(seed)) for seed in range(n_tables)]).astype(float)
        figures = (results.median() if name == "bystander" else results.mean()).round(3).to_dict()
        print(f"{name} ({n_tables} tables): {figures}", flush=True)
