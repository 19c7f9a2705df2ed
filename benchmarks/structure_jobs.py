"""Groups, counts and wide tables by the default route, and the first NUTS fit of each kind, beside PyMC."""

from functools import partial

import numpy as np
import pandas as pd
from harness import Job
from peers import compute_min_array_ess, job_beside_pymc, make_default_pymc_work, make_package_work
from sampling_jobs import build_pymc_model, simulate_correlated
from scipy.special import expit


def simulate_repeated_measures(n_rows, n_groups):
    rng = np.random.default_rng(n_rows)
    group, day = np.arange(n_rows) % n_groups, np.arange(n_rows) // n_groups
    intercepts, slopes = rng.normal([[250], [10]], [[24], [6]], (2, n_groups))
    return (pd.DataFrame({"g": group, "day": day, "y": rng.normal(intercepts[group] + slopes[group] * day, 26)}),)


def simulate_herds():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"herd": np.arange(56) // 4, "period": list("abcd") * 14, "size": rng.integers(3, 30, 56)})
    probabilities = expit(rng.normal(-1.4, 0.65, 14)[table.herd] - (table.period > "a"))
    return (table.assign(y=rng.binomial(table["size"], probabilities)),)


def simulate_wide(weights):
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(60, 200))
    return (pd.DataFrame(columns).add_prefix("x").assign(y=columns @ weights + rng.normal(size=60)),)


def simulate_generalised(family, n_rows, n_columns):
    (table,), rng = simulate_correlated(n_rows, n_columns), np.random.default_rng(0)
    linear = table.drop(columns="y").to_numpy() @ rng.normal(0, 0.2, n_columns)
    y = rng.poisson(np.exp(linear)) if family == "poisson" else 1 * (rng.logistic(size=n_rows) < linear)
    return (table.assign(y=y),)


def build_centred_groups(table):
    """The centred parameterisation, which suits levels that the data determine well."""
    import pymc as pm

    group, day = table.g.to_numpy(), table.day.to_numpy()
    with pm.Model() as model:
        root, _, sds = pm.LKJCholeskyCov("root", n=2, eta=2, sd_dist=pm.HalfCauchy.dist([30, 10]))
        pm.Deterministic("group_sd", sds)
        group_effects = pm.MvNormal(
            "own", pm.Normal("coef", [250, 0], [100, 30]), chol=root, shape=(group.max() + 1, 2)
        )
        pm.Normal(
            "y",
            group_effects[group, 0] + group_effects[group, 1] * day,
            pm.HalfStudentT("noise_sd", 4, 50),
            observed=table.y,
        )
    return model


def build_generalised_peer(family, table):
    import pymc as pm

    columns, y = np.asfortranarray(table.drop(columns="y")), table.y.to_numpy()
    with pm.Model() as model:
        coef = pm.StudentT("coef", 7, sigma=1 if family == "poisson" else 1.5, shape=columns.shape[1])
        linear = pm.Normal("intercept", 0, 2.5) + columns @ coef
        if family == "poisson":
            pm.Potential("y", (y * linear - pm.math.exp(linear)).sum())
        else:
            pm.Bernoulli("y", logit_p=linear, observed=y)
    return model


def compute_reported_ess(posterior):
    names = ("coef", "intercept", "noise_sd", "group_sd", "group_corr")
    return compute_min_array_ess(*(posterior[name].values for name in names if name in posterior))


def build_default_method_job(title, data, formula, build=None, **options):
    """Without ``build`` the peer is the textbook form, which is non-centred."""

    def declare(mp):
        return mp.Regression(formula, **options)

    def build_textbook_model(table):
        import mmlppl as mp

        return declare(mp).to_pymc(table)

    title = f"{title}, by the default route: least ESS per second"
    settings = {
        "judge": compute_reported_ess,
        "ours": {"judge": compute_reported_ess, "method": "auto"},
        "only_tuned": True,
    }
    return job_beside_pymc(
        title, data, declare, build or build_textbook_model, peer_chains=1 if build else 4, **settings
    )


def simulate_small_table():
    rng = np.random.default_rng(0)
    x, z, group = *rng.normal(size=(2, 100)), rng.integers(10, size=100)
    y = x + rng.normal(size=10)[group] + rng.normal(size=100)
    return (pd.DataFrame({"x": x, "z": z, "g": group, "y": y, "hit": 1 * (y > 0), "n": rng.poisson(np.exp(y / 2))}),)


def build_small_peer(kind, table):
    import pymc as pm

    if kind in ("gaussian", "bernoulli"):
        return build_pymc_model(
            table[["x", "z"]].to_numpy(), table.y if kind == "gaussian" else table.hit, binary=kind != "gaussian"
        )
    with pm.Model() as model:
        group_effects = pm.HalfCauchy("group_sd", 1) * pm.Normal("z", shape=10)
        linear = (
            pm.Normal("intercept", 0, 5)
            + pm.Normal("coef", 0, 2) * table.x.to_numpy()
            + group_effects[table.g.to_numpy()]
        )
        if kind == "groups":
            pm.Normal("y", linear, pm.HalfNormal("noise_sd", 2), observed=table.y)
        else:
            pm.NegativeBinomial("y", mu=pm.math.exp(linear), alpha=pm.HalfCauchy("shape", 2), observed=table.n)
    return model


def build_first_fit_job(title, kind, formula, **options):
    package_work = make_package_work(lambda mp: mp.Regression(formula, **options), judge=None)
    peers = {"PyMC": make_default_pymc_work(partial(build_small_peer, kind), judge=None)}
    return Job(f"{title}, 100 rows, by MCMC: the time", simulate_small_table, package_work, peers, repeats=1)


JOBS = {
    "first-default": build_first_fit_job("The default prior", "gaussian", "y ~ x + z"),
    "first-logistic": build_first_fit_job("Logistic", "bernoulli", "hit ~ x + z", family="bernoulli"),
    "first-groups": build_first_fit_job("Group effects", "groups", "y ~ x + (1 | g)"),
    "first-counts": build_first_fit_job(
        "Negative binomial with groups", "counts", "n ~ x + (1 | g)", family="negative_binomial"
    ),
    **{
        f"groups-{n_rows}": build_default_method_job(
            f"Correlated slopes, {n_rows:,} rows in {n_groups} groups",
            partial(simulate_repeated_measures, n_rows, n_groups),
            "y ~ day + (day | g)",
            build_centred_groups if n_groups > 100 else None,
        )
        for n_rows, n_groups in [(180, 18), (20_000, 500)]
    },
    "herds": build_default_method_job(
        "Binomial with herds, 56 rows", simulate_herds, "y ~ period + (1 | herd)", family="binomial", trials="size"
    ),
    **{
        f"{family}-{n_rows}": build_default_method_job(
            f"{name}, {n_rows:,} × {width}",
            partial(simulate_generalised, family, n_rows, width),
            "y ~ .",
            partial(build_generalised_peer, family),
            family=family,
        )
        for family, name in [("bernoulli", "Logistic"), ("poisson", "Poisson")]
        for n_rows, width in [(5000, 20), (100_000, 10)]
    },
    "wide-sparse": build_default_method_job(
        "One effect in 60 × 200", partial(simulate_wide, 3 * np.eye(200)[0]), "y ~ ."
    ),
    "wide-dense": build_default_method_job(
        "Small effects in 60 × 200", partial(simulate_wide, np.resize([0.1, -0.1], 200)), "y ~ ."
    ),
}
