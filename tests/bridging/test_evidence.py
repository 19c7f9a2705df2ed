import numpy as np
import pymc as pm
import pytest
import xarray as xr
from known_evidence import MODELS, build_normal_mean, build_unknown_variance, ordered
from pytest import approx
from scipy import integrate, stats

import mmlppl as mp
from mmlppl.bridging.prior_mass import estimate_log_prior_mass


def assert_close(evidence, expected, max_se=0.005):
    assert evidence.reliable, evidence
    assert abs(evidence.log - expected) < 4 * evidence.se < 4 * max_se, (evidence, expected)


@pytest.mark.parametrize("build", MODELS)
def test_known_evidences(build):
    model, expected = build()
    assert_close(mp.evidence(model, seed=1), expected)


@pytest.fixture(scope="module")
def sampled():
    model, expected = build_unknown_variance()
    options = {"chains": 4, "random_seed": 2, "progressbar": False, "model": model, "target_accept": 0.95}
    return (model, expected, {name: pm.sample(nuts_sampler=name, cores=1, **options) for name in ("nutpie", "pymc")})


def test_draws_from_either_sampler_or_without_statistics(sampled):
    model, expected, idatas = sampled
    for idata in (*idatas.values(), xr.DataTree.from_dict({"posterior": idatas["pymc"]["posterior"]})):
        assert_close(mp.evidence(model, idata), expected)
    assert mp.evidence(model, idatas["pymc"], seed=3) == mp.evidence(model, idatas["pymc"], seed=3)


def test_draws_of_another_model_or_dataset_are_rejected(sampled):
    model, _, idatas = sampled
    idata = idatas["nutpie"]

    def build_variant(centre=8, y=(9.1, 11.4, 10.2, 13.0)):
        with pm.Model() as other_model:
            sd = pm.math.sqrt(pm.InverseGamma("variance", 1.5, 2))
            pm.Normal("y", pm.Normal("mean", centre, 3 * sd), sd, observed=np.array(y))
        return other_model

    posterior_only = xr.DataTree.from_dict({"posterior": idata["posterior"]})
    for other_model, draws, message in (
        (build_variant(y=(9.1, 11.4, 10.2, 12.0)), idata, "other data"),
        (build_variant(centre=7.5), idata, "another model"),
        (build_variant(y=(9.1, 11.4, 10.2, 16.0)), posterior_only, "another model"),
        (model, xr.DataTree.from_dict({"posterior": idata["posterior"].dataset[["mean"]]}), "lack variance"),
    ):
        with pytest.raises(mp.ModelError, match=message):
            mp.evidence(other_model, draws)


def test_unconverged_draws_are_excluded_from_comparison(sampled):
    model, _, idatas = sampled
    unconverged = idatas["nutpie"].isel(draw=np.repeat(np.arange(20), 50))
    assert "not converged" in mp.evidence(model, unconverged).reason
    comparison = mp.compare({"short": (model, unconverged), "whole": (model, idatas["nutpie"])})
    assert comparison.table.loc["short", ["log_evidence", "probability", "elpd_loo"]].isna().all()
    with pytest.raises(mp.ModelError, match="not converged"):
        comparison.bayes_factor("short", "whole")


def test_laplace_is_exact_for_a_gaussian_and_labelled():
    model, expected = build_normal_mean()
    evidence = mp.evidence(model, method="laplace")
    assert evidence.log == approx(expected, abs=1e-6) and "Laplace" in evidence.method and not evidence.reliable


def test_truncating_transform_is_normalised():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", 0.3, 1, transform=pm.distributions.transforms.log), 0.5, observed=[0.4])
    joint = integrate.quad(lambda x: stats.norm.pdf(x, 0.3) * stats.norm.pdf(0.4, x, 0.5), 0, 9)[0]
    assert_close(mp.evidence(model), np.log(joint / stats.norm.cdf(0.3)))


def test_prior_mass_of_unequal_ordered_priors_and_truncated_lkj():
    with pm.Model() as model:
        pm.Normal("unequal", [-0.5, 0.5], 1, transform=ordered)
        pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Normal.dist(1, 1), compute_corr=False)
    mass, se = estimate_log_prior_mass(model, [], np.random.default_rng(0))
    assert abs(mass - stats.norm.logcdf([1, 1, 0.5**0.5]).sum()) < 4 * se < 0.004


def test_potential_role_must_be_declared():
    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Potential("pull", -(x**2) / 2)
        pm.Normal("y", x, 0.7, observed=[1.1])
    with pytest.raises(mp.ModelError, match='pull .* potentials="prior"'):
        mp.evidence(model)
    expected = stats.norm(0, np.sqrt(0.5 + 0.49)).logpdf(1.1)
    assert_close(mp.evidence(model, potentials="prior"), expected)
    assert_close(mp.evidence(model, potentials={"pull": "likelihood"}), expected - np.log(2) / 2)


@pytest.mark.parametrize(
    ("latent", "message"),
    [
        (lambda: pm.Flat("x"), "improper"),
        (lambda: pm.HalfFlat("x"), "improper"),
        (lambda: pm.GaussianRandomWalk("x", init_dist=pm.Flat.dist(), steps=2)[0], "improper"),
        (lambda: pm.Poisson("x", 2), "discrete"),
    ],
)
def test_improper_and_discrete_models_are_rejected(latent, message):
    with pm.Model() as model:
        pm.Normal("y", latent(), 1, observed=[1.0])
    with pytest.raises(mp.ModelError, match=message):
        mp.evidence(model)


def test_nan_at_a_few_proposal_points_is_masked():
    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Potential("broken", pm.math.switch(x > 5.5, np.nan, pm.math.switch(x < -5.5, np.inf, 0.0)))
    evidence = mp.evidence(model, potentials="likelihood")
    assert evidence.reliable and evidence.log == approx(0, abs=0.005)


def test_unvisited_labelling_is_detected():
    y = np.random.default_rng(0).normal(np.repeat([-3, 3], 20), 1)

    def build_mixture(**transform):
        with pm.Model() as model:
            pm.NormalMixture("y", [0.5, 0.5], pm.Normal("means", 0, 5, shape=2, **transform), 1, observed=y)
        return model

    start = {"initvals": {"means": [-3.0, 3.0]}, "init": "adapt_diag"}
    idata = pm.sample(model=(model := build_mixture()), chains=2, cores=1, random_seed=0, progressbar=False, **start)
    assert "never visited" in mp.evidence(model, idata).reason
    grid = np.linspace(-6, 6, 601)
    densities = stats.norm.pdf(y[:, None], grid)
    log_joint = np.log((densities[:, :, None] + densities[:, None]) / 2).sum(axis=0)
    prior = stats.norm.pdf(grid, 0, 5) * 0.02
    assert_close(mp.evidence(build_mixture(transform=ordered)), np.log(prior @ np.exp(log_joint) @ prior))


def test_circular_variable_is_integrated_over_one_period():
    y = np.array([3.0, -3.1, 2.9, -2.8, 3.1, -3.0])
    with pm.Model() as model:
        pm.VonMises("y", pm.VonMises("angle", 3, 1), 4, observed=y)
    joint = lambda t: stats.vonmises.pdf(t, 1, loc=3) * stats.vonmises.pdf(y, 4, loc=t).prod()
    assert_close(mp.evidence(model), np.log(integrate.quad(joint, -np.pi, np.pi, epsabs=0)[0]))


def test_unused_lkj_prior_leaves_evidence_unchanged():
    model, expected = build_normal_mean()
    with model:
        pm.LKJCholeskyCov("chol", n=3, eta=2, sd_dist=pm.Exponential.dist(1), compute_corr=False)
    assert_close(mp.evidence(model), expected)


def test_discrete_and_continuous_likelihoods_are_not_compared():
    def build(family):
        with pm.Model() as model:
            pm.Normal("y", mean := pm.HalfNormal("mean", 5), observed=[1.5, 2.5])
            family("k", mean, observed=[3, 4])
        return model

    with pytest.raises(mp.ModelError, match="densities"):
        mp.compare([build(pm.Poisson), build(pm.Normal)])
