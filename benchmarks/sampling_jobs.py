"""Sampling and comparison, beside hand-written PyMC with nutpie and beside Bambi."""

from functools import partial
from importlib.util import find_spec

import numpy as np
import pandas as pd
from harness import Job
from peers import ADAPTATIONS, SAMPLING, compute_min_ess, job_beside_pymc

HAS_BAMBI = find_spec("bambi") is not None


def simulate_correlated(n_rows, n_columns, binary=False):
    rng = np.random.default_rng(n_rows)
    correlation = 0.9 ** np.abs(np.subtract.outer(np.arange(n_columns), np.arange(n_columns)))
    columns = rng.multivariate_normal(np.zeros(n_columns), correlation, n_rows)
    signal = columns @ rng.normal(0, 0.3 if binary else 1, n_columns)
    y = 1 * (rng.logistic(size=n_rows) < signal) if binary else signal + rng.normal(size=n_rows)
    return (pd.DataFrame(columns).add_prefix("x").assign(y=y),)


def simulate_sparse_effects():
    rng = np.random.default_rng(300)
    columns = rng.normal(size=(1000, 300))
    return (pd.DataFrame(columns).add_prefix("x").assign(y=rng.normal(columns[:, :10] @ rng.normal(size=10))),)


def simulate_sine():
    rng = np.random.default_rng(25)
    x = rng.random(25)
    return (pd.DataFrame({"x": x, "y": np.sin(2 * np.pi * x) + rng.normal(0, 0.3, 25)}),)


def build_pymc_model(design, y, prior="Normal", binary=False, learnt=False):
    import pymc as pm

    with pm.Model() as model:
        mean = pm.Normal("intercept", 0, 5)
        if design.shape[1]:
            scale = pm.HalfNormal("coef_sd", 2) if learnt else 2
            mean = mean + design @ getattr(pm, prior)("coef", 0, scale, shape=design.shape[1])
        if binary:
            pm.Bernoulli("y", logit_p=mean, observed=y)
        else:
            pm.Normal("y", mean, pm.HalfNormal("noise_sd", 2), observed=y)
    return model


def build_pymc_regression(data, **options):
    return build_pymc_model(data.drop(columns="y").to_numpy(), data.y.to_numpy(), **options)


def make_bambi_peer(family="gaussian", judge=compute_min_ess):
    def work(data):
        import bambi

        formula = "y ~ " + " + ".join(data.columns.drop("y"))
        idata = bambi.Model(formula, data, family=family).fit(inference_method="nutpie", **SAMPLING)
        return judge and (lambda: judge(idata["posterior"]))

    return {"Bambi": work} if HAS_BAMBI else {}


FORMULAS = ["y ~ 1", *(f"y ~ poly(x, {degree})" for degree in range(1, 10))]


def make_package_comparison(method):
    def work(data):
        import mmlppl as mp

        repr(mp.compare([mp.Regression(formula) for formula in FORMULAS], data, method=method))

    return work


def compare_with_pymc(data):
    import arviz as az
    import pymc as pm

    basis, idatas = np.linalg.qr(np.vander(data.x - 0.5, 10, increasing=True))[0], {}
    for degree in range(10):
        model = build_pymc_model(basis[:, 1 : degree + 1], data.y.to_numpy())
        idata = pm.sample(model=model, nuts_sampler="nutpie", **SAMPLING)
        idatas[str(degree)] = pm.compute_log_likelihood(idata, model=model, progressbar=False)
    az.compare(idatas)


def make_tuned_comparison(adaptation):
    """Each degree is compiled beforehand, and its log likelihood is plain SciPy."""
    compiled = {}

    def build_basis(data):
        return np.linalg.qr(np.vander(data.x - 0.5, 10, increasing=True))[0][:, 1:]

    def prepare():
        import nutpie

        (data,) = simulate_sine()
        for degree in range(10):
            compiled[degree] = nutpie.compile_pymc_model(
                build_pymc_model(build_basis(data)[:, :degree], data.y.to_numpy())
            )

    def work(data):
        import arviz as az
        import nutpie
        from scipy.stats import norm

        idatas = {}
        for degree, model in compiled.items():
            idata = nutpie.sample(model, draws=1000, chains=4, seed=1, adaptation=adaptation, progress_bar=False)
            draws = {name: variable.values for name, variable in idata["posterior"].items()}
            mean = draws["intercept"][..., None] + (draws["coef"] @ build_basis(data)[:, :degree].T if degree else 0)
            pointwise = norm.logpdf(data.y, mean, draws["noise_sd"][..., None])
            idata["log_likelihood"] = az.from_dict({"log_likelihood": {"y": pointwise}})["log_likelihood"]
            idatas[str(degree)] = idata
        az.compare(idatas)

    work.prepare = prepare
    return work


def compare_with_bambi(data):
    import arviz as az
    import bambi

    # Bambi's own poly() fails under nutpie, so the columns are precomputed.
    basis, idatas = np.linalg.qr(np.vander(data.x - 0.5, 10, increasing=True))[0], {}
    columns = pd.DataFrame(basis).add_prefix("p").assign(y=data.y)
    for degree in range(10):
        formula = " + ".join(["y ~ 1", *columns.columns[1 : degree + 1]])
        model = bambi.Model(formula, columns)
        idatas[formula] = model.fit(inference_method="nutpie", **SAMPLING)
        model.compute_log_likelihood(idatas[formula])
    az.compare(idatas)


def _declare_gaussian(mp):
    return mp.Regression("y ~ .", mp.Gaussian(sd=2), mp.Gaussian(sd=5), mp.HalfNormal(2))


_comparison_peers = {"PyMC and ArviZ": compare_with_pymc} | (
    {"Bambi and ArviZ": compare_with_bambi} if HAS_BAMBI else {}
)
_tuned = {"PyMC and ArviZ": {adaptation: make_tuned_comparison(adaptation) for adaptation in ADAPTATIONS}}
JOBS = {
    "regression": job_beside_pymc(
        "Regression, 10,000 × 30: least ESS per second",
        lambda: simulate_correlated(10_000, 30),
        _declare_gaussian,
        build_pymc_regression,
        others=make_bambi_peer(),
    ),
    "small": job_beside_pymc(
        "One small fit by MCMC",
        simulate_sine,
        _declare_gaussian,
        build_pymc_regression,
        judge=None,
        others=make_bambi_peer(judge=None),
    ),
    "degrees-mcmc": Job(
        "Ten polynomial degrees on 25 points, by MCMC",
        simulate_sine,
        make_package_comparison("mcmc"),
        _comparison_peers,
        1,
        tuned=_tuned,
    ),
    "degrees-exact": Job(
        "The same by the default route",
        simulate_sine,
        make_package_comparison("auto"),
        _comparison_peers,
        1,
        tuned=_tuned,
    ),
    "laplace": job_beside_pymc(
        "Laplace-prior regression, 10,000 × 30: least ESS per second",
        lambda: simulate_correlated(10_000, 30),
        lambda mp: mp.Regression("y ~ .", mp.Laplace(2), mp.Gaussian(sd=5), mp.HalfNormal(2)),
        partial(build_pymc_regression, prior="Laplace"),
    ),
    "laplace-wide": job_beside_pymc(
        "Laplace prior with a known scale, 1,000 × 300: least ESS per second",
        simulate_sparse_effects,
        lambda mp: mp.Regression("y ~ .", mp.Laplace(2), mp.Gaussian(sd=5), mp.HalfNormal(2)),
        partial(build_pymc_regression, prior="Laplace"),
        only_tuned=True,
        peer_chains=1,
    ),
    "laplace-learnt": job_beside_pymc(
        "The same with a learnt scale",
        simulate_sparse_effects,
        lambda mp: mp.Regression("y ~ .", mp.Laplace(mp.HalfNormal(2)), mp.Gaussian(sd=5), mp.HalfNormal(2)),
        partial(build_pymc_regression, prior="Laplace", learnt=True),
        only_tuned=True,
        peer_chains=1,
    ),
    "logistic": job_beside_pymc(
        "Logistic regression by NUTS, 5,000 × 20: least ESS per second",
        lambda: simulate_correlated(5_000, 20, binary=True),
        lambda mp: mp.Logistic("y ~ .", mp.Gaussian(sd=2), mp.Gaussian(sd=5)),
        partial(build_pymc_regression, binary=True),
        others=make_bambi_peer("bernoulli"),
    ),
}
