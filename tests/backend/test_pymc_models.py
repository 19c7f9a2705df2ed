"""A user's own PyMC model: its measure, its constants, its rows, and the ways in which it may be written."""

import subprocess
import sys

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
from pytest import approx
from scipy import integrate, stats
from scipy.special import betaln

import mmlppl as mp
from mmlppl.backend.pymc_density import PyMCDensity
from mmlppl.backend.pymc_graphs import compile_python_function
from mmlppl.bridging.prior_mass import estimate_log_prior_mass
from mmlppl.evaluation.verdict import describe_comparison, find_evidence_ties, find_predictive_ties

LOG = pm.distributions.transforms.log
AMOUNTS = np.array([0.0, 1.3, 0.0, 2.0, 0.4])
COUNTS = np.array([0.0, 1, 3, 2, 1])
NEVER, ALWAYS = np.zeros(5, bool), np.ones(5, bool)
RING = np.roll(np.eye(4), 1, 0) + np.roll(np.eye(4), -1, 0)
KITE = RING + np.array([[0, 0, 1, 0], [0, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0]])


def assert_close(evidence, expected):
    assert evidence.reliable and abs(evidence.log - expected) < 4 * evidence.se < 0.03, (evidence, expected)


def create_rate_model(likelihood):
    with pm.Model() as model:
        likelihood(pm.Gamma("rate", 2, 2))
    return model


def create_custom(logp, observed):
    return lambda rate: pm.CustomDist("y", rate, logp=logp, observed=observed)


def create_generated(dist, observed):
    return lambda rate: pm.CustomDist("y", rate, dist=dist, observed=observed)


def create_zero_mixture(other):
    return lambda rate: pm.Mixture("y", [0.3, 0.7], [pm.DiracDelta.dist(0.0), other.dist(rate)], observed=AMOUNTS)


def create_censored(rate, lower=0, upper=None, y=AMOUNTS):
    return pm.Censored("y", pm.Normal.dist(rate), lower, upper, observed=y)


def compute_tobit_logp(y, rate):
    return pt.switch(y <= 0, pm.logcdf(pm.Normal.dist(rate), 0), pm.logp(pm.Normal.dist(rate), y))


MEASURES = {
    "censored": (create_censored, AMOUNTS == 0),
    "censored by row": (lambda rate: create_censored(rate, None, [5, 1.3, 5, 3, 0.4]), [0, 1, 0, 0, 1]),
    "censored far away": (lambda rate: create_censored(rate, 5000, y=AMOUNTS + 5000), AMOUNTS == 0),
    "never censored": (lambda rate: create_censored(rate, -1), NEVER),
    "hurdle": (lambda rate: pm.HurdleGamma("y", 0.5, 1, rate, observed=AMOUNTS), AMOUNTS == 0),
    "lognormal hurdle": (lambda rate: pm.HurdleLogNormal("y", 0.5, rate, 1, observed=AMOUNTS), AMOUNTS == 0),
    "zero or lognormal": (create_zero_mixture(pm.LogNormal), AMOUNTS == 0),
    "written tobit": (create_custom(compute_tobit_logp, AMOUNTS), AMOUNTS == 0),
    "clipped": (
        create_generated(lambda m, size: pt.clip(pm.Normal.dist(m, size=size), 0, 2), AMOUNTS),
        [1, 0, 1, 1, 0],
    ),
    "rounded": (create_generated(lambda m, size: pt.round(pm.Normal.dist(m, size=size)), COUNTS), ALWAYS),
    "written Poisson": (
        create_custom(lambda y, m: y * pt.log(900 * m) - 900 * m - pt.gammaln(y + 1), COUNTS + 900),
        ALWAYS,
    ),
    "written geometric": (create_custom(lambda y, m: pt.log(m) - (y + 1) * pt.log1p(m), COUNTS), ALWAYS),
    "written Bernoulli": (create_custom(lambda y, m: y * pt.log(m) - pt.log1p(m), COUNTS % 2), ALWAYS),
    "written normal": (create_custom(lambda y, m: pm.logp(pm.Normal.dist(40 + m, 3), y), COUNTS + 40), NEVER),
    "written exponential": (create_custom(lambda y, m: pm.logp(pm.Exponential.dist(m), y), COUNTS), NEVER),
}


@pytest.mark.parametrize("name", MEASURES)
def test_each_value_has_a_mass_or_a_density(name):
    likelihood, masses = MEASURES[name]
    assert PyMCDensity(create_rate_model(likelihood), None).observed.discrete.tolist() == list(masses)


def test_a_mass_is_neither_compared_with_a_density_nor_added_to_one():
    with pytest.raises(mp.ModelError, match="densities"):
        mp.compare(
            [create_rate_model(create_censored), create_rate_model(lambda rate: pm.Normal("y", rate, observed=AMOUNTS))]
        )
    with pytest.raises(mp.ModelError, match="adds a probability to a density"):
        mp.compare([create_rate_model(create_zero_mixture(pm.Normal)), create_rate_model(create_censored)])


@pytest.mark.parametrize(
    ("latent", "message"),
    [
        (lambda: pm.ICAR("x", RING), "improper"),
        (lambda: pm.Mixture("x", [0.5, 0.5], [pm.CAR.dist(np.zeros(4), RING, a, 1.0) for a in (0.1, 0.5)]), "unnorm"),
        (lambda: pm.CustomDist("x", dist=lambda size: pm.Flat.dist(size=size)), "improper"),
        (lambda: pmd.Flat("x").values, "improper"),
        (lambda: pm.Censored("x", pm.Normal.dist(), 0, None), "point masses"),
    ],
)
def test_priors_whose_mass_is_unknown_get_no_evidence(latent, message):
    with pm.Model() as model:
        pm.Normal("y", latent().sum(), 1, observed=[1.0])
    with pytest.raises(mp.ModelError, match=message):
        mp.evidence(model)


def test_car_gets_its_constant_as_a_prior_and_as_a_likelihood():
    y = np.array([[0.3, -0.2, 1.1, 0.4], [1.0, 0.2, -0.5, 0.7]])
    with pm.Model() as model:
        pm.CAR("y", pm.CAR("field", np.zeros(4), KITE, alpha=0.5, tau=1.7), RING, alpha=0.3, tau=0.6, observed=y)
    field = np.linalg.inv(1.7 * (np.diag(KITE.sum(axis=0)) - 0.5 * KITE))
    noise = np.linalg.inv(0.6 * (2 * np.eye(4) - 0.3 * RING))
    marginal = stats.multivariate_normal(cov=np.kron(np.ones((2, 2)), field) + np.kron(np.eye(2), noise))
    assert mp.evidence(model, method="laplace").log == approx(marginal.logpdf(y.ravel()), abs=1e-5)


def test_a_positive_custom_prior_with_a_log_transform():
    with pm.Model() as model:
        rate = pm.CustomDist("rate", 0.7, logp=lambda x, b: pt.log(b) - b * x, transform=LOG)
        pm.Poisson("y", rate, observed=[3])
    assert_close(mp.evidence(model), stats.nbinom(1, 0.7 / 1.7).logpmf(3))


@pytest.mark.parametrize(
    ("options", "mass"),
    [
        ({"logp": lambda x, s: pm.logp(pm.Gamma.dist(0.3, s), x), "transform": LOG, "shape": 2}, 1),
        ({"logp": lambda x, s: pm.logp(pm.Normal.dist(0, s), x), "transform": LOG, "shape": 3}, 1 / 8),
        ({"logp": lambda x, s: pm.logp(pm.Normal.dist(1e5, s), x)}, 1),
        ({"logp": lambda x, s: pm.logp(pm.Uniform.dist(-s, 3), x)}, 1),
        ({"logp": lambda x, s: -1.5 * pt.log1p(x**2)}, 2),
        ({"dist": lambda s, size: pm.LogNormal.dist(0, s, size=size), "transform": LOG}, 1),
        ({"logp": lambda x, s: -pt.log(x), "transform": LOG}, "improper"),
        ({"logp": lambda x, s: -s * x, "transform": LOG}, "changes with its parameters"),
    ],
)
def test_the_mass_of_a_custom_prior(options, mass):
    model = create_rate_model(lambda rate: pm.CustomDist("x", rate, **options))
    if isinstance(mass, str):
        with pytest.raises(mp.ModelError, match=mass):
            estimate_log_prior_mass(model, [], np.random.default_rng(0))
    else:
        assert estimate_log_prior_mass(model, [], np.random.default_rng(0))[0] == approx(np.log(mass), abs=1e-6)


def test_a_series_has_an_evidence_but_no_loo():
    y = np.cumsum(np.random.default_rng(0).normal(size=12))
    series = create_rate_model(lambda sd: pm.AR("y", [1.0], sigma=sd, init_dist=pm.Normal.dist(0, 3), observed=y))
    comparison = mp.compare({"series": series, "rows": mp.Regression("y ~ 1")}, {"y": y})
    assert comparison.table.loc["series", ["elpd_loo", "elpd_waic", "stacking_weight"]].isna().all()
    assert "12 values as 1 joint observation" in " ".join(comparison.notes)
    joint = lambda sd: stats.gamma.pdf(sd, 2, scale=0.5) * stats.norm.pdf(np.diff(y), 0, sd).prod()
    truth = np.log(integrate.quad(joint, 0, 9, epsabs=0)[0]) + stats.norm.logpdf(y[0], 0, 3)
    assert abs(comparison.table.log_evidence["series"] - truth) < 4 * comparison.table.log_evidence_se["series"]


def test_a_gaussian_process_beside_ordinary_rows_is_still_joint():
    def likelihood(sd):
        process = pm.gp.Marginal(cov_func=pm.gp.cov.ExpQuad(1, 2.0))
        process.marginal_likelihood("y", np.arange(5.0)[:, None], AMOUNTS, sd)
        pm.Normal("z", 0, sd, observed=np.arange(9.0))

    assert "'y' holds 5 values as 1 joint" in PyMCDensity(create_rate_model(likelihood), None).missing_rows_reason


def test_a_gap_without_a_standard_error_is_no_lead():
    columns = {"elpd_diff": [0, -50], "log_bayes_factor": [0, -50], "probability": [1, 0]}
    table = pd.DataFrame(columns | {"elpd_diff_se": np.nan, "log_evidence_se": np.nan}, ["a", "b"])
    assert find_predictive_ties(table) == find_evidence_ties(table) == ["a", "b"]
    assert "no standard error" in describe_comparison(table)[0] and "agree" not in " ".join(describe_comparison(table))


@pytest.mark.filterwarnings("ignore:Data in")
@pytest.mark.parametrize("df", [None, 4])
def test_a_partly_imputed_row_is_scored_by_its_observed_entries(df):
    cov = np.array([[1.0, 0.6, 0.2], [0.6, 2.0, -0.3], [0.2, -0.3, 0.7]])
    x, y = np.linspace(-1, 1, 7)[:, None], np.random.default_rng(0).normal(size=(7, 3))
    y[[1, 3, 3, 4], [0, 1, 2, 0]] = y[6] = np.nan
    with pm.Model() as model:
        mean = pm.Normal("slope", shape=3) * x
        pm.MvStudentT("y", df, mu=mean, scale=cov, observed=y) if df else pm.MvNormal("y", mean, cov, observed=y)
    source, point = PyMCDensity(model, None), np.random.default_rng(1).normal(size=(1, 10))

    def margin(row, seen):
        centre, scale = (point[0, :3] * x[row])[seen], cov[np.ix_(seen, seen)]
        return stats.multivariate_t(centre, scale, df or np.inf).logpdf(y[row, seen])

    rows = [margin(row, ~np.isnan(y[row])) for row in range(6)]
    at, left_out = pt.dvector(), pt.dvector()
    total, _, values = source._build_terms(at, left_out)
    evaluate = compile_python_function(
        [at, left_out], [total, values, pt.grad(total, at)]
    )  # compiling takes many seconds
    (full, pointwise, gradient), (reduced, _, _) = evaluate(point[0], [-1]), evaluate(point[0], [3])
    assert source.missing_rows_reason is None and pointwise == approx(rows)
    assert full - reduced == approx(rows[3]) and np.isfinite(gradient).all()


def test_a_model_written_with_dims():
    counts, y = np.array([4, 0, 2]), np.array([1.2, 0.4, 2.9])
    with pm.Model(coords={"row": range(3)}) as model:
        rate = pmd.Gamma("rate", 2, 1.5, dims="row")
        pmd.Poisson("count", rate, observed=pmd.Data("counts", counts, dims="row"))
        mean = pmd.ZeroSumNormal("effect", core_dims="row") + pmd.Normal(
            "cut", 0, 1, transform=pmd.transforms.log_transform
        )
        pmd.Normal("y", mean, 0.8, observed=pmd.as_xtensor(y, dims=("row",)))
    cov = np.eye(3) * 1.64 - 1 / 3
    joint = lambda cut: stats.halfnorm.pdf(cut) * stats.multivariate_normal(np.full(3, cut), cov).pdf(y)
    truth = stats.nbinom(2, 0.6).logpmf(counts).sum() + np.log(integrate.quad(joint, 0, 9)[0])
    options = {"initvals": {"cut": 1.0}, "target_accept": 0.95, "progressbar": False}
    idata = pm.sample(model=model, chains=4, cores=1, random_seed=0, **options)
    assert_close(mp.evidence(model, idata), truth)
    assert PyMCDensity(model, None).observed.discrete.tolist() == [True] * 3 + [False] * 3


@pytest.mark.parametrize("floats", ["float32", "float64"])
def test_float32_draws(floats):
    with pytensor.config.change_flags(floatX=floats), pm.Model() as model:
        pm.Normal("y", pm.Normal("mean", 3000, 2), 0.01, observed=np.array([3001.5], floats))
        pm.Binomial("k", 30, pm.Beta("p", 2, 3), observed=12)
        idata = pm.sample(chains=4, cores=1, random_seed=0, progressbar=False, nuts_sampler="nutpie")
    if floats == "float64":
        idata["posterior"] = idata["posterior"].dataset.astype("float32")
    truth = stats.norm.logpdf(1.5, 0, np.hypot(2, 0.01)) + stats.betabinom.logpmf(12, 30, 2, 3)
    assert_close(mp.evidence(model, idata), truth)


def test_a_comparison_survives_cloudpickle_and_later_changes_to_the_data():
    with pm.Model() as model:
        pm.Bernoulli("y", pm.Beta("p", 2, 2), observed=pm.Data("hits", [1, 1, 0, 1]))
    declared = mp.fit(mp.Proportion("y"), {"y": [1, 1, 0, 1]}, method="mcmc")
    comparison = mp.compare({"own": model, "declared": declared})
    pm.set_data({"hits": [0, 0, 0, 0]}, model)
    code = "import pickle, sys; print(*(f.evidence().log for f in pickle.load(sys.stdin.buffer).fits.values()))"
    process = subprocess.run([sys.executable, "-c", code], input=cloudpickle.dumps(comparison), capture_output=True)
    assert process.returncode == 0, process.stderr
    logs = [float(word) for word in process.stdout.split()]
    assert logs == [fit.evidence().log for fit in comparison.fits.values()]
    assert logs == approx([betaln(5, 3) - betaln(2, 2), betaln(4, 2)], abs=0.005)
