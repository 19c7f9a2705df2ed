import itertools

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats
from scipy.special import logsumexp
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture

import mmlppl as mp

SMALL_SAMPLE = np.array([-2.1, -1.6, -1.9, 0.1, 0.4, 1.8, 2.5, 2.2])


def simulate_clusters(centres, sizes, seed=0, sd=1.0):
    rows = np.repeat(np.array(centres, float).reshape(len(sizes), -1), sizes, axis=0)
    return pd.DataFrame(np.random.default_rng(seed).normal(rows, sd)).add_prefix("c")


def simulate_factors(n_rows, n_columns, k, seed=0):
    rng = np.random.default_rng(seed)
    loadings = np.linalg.qr(rng.normal(size=(n_columns, k)))[0] * np.linspace(5, 2.5, k)
    return pd.DataFrame(rng.normal(size=(n_rows, k)) @ loadings.T + rng.normal(3, 0.7, (n_rows, n_columns))).add_prefix(
        "c"
    )


def estimate_prior_average(log_likelihoods):
    """Brute force: the evidence as the likelihood's mean over prior draws, with its standard error."""
    estimate = logsumexp(log_likelihoods) - np.log(len(log_likelihoods))
    return estimate, stats.sem(np.exp(log_likelihoods - estimate))


def assert_agrees(evidence, expected, se=0.0):
    assert evidence.reliable and abs(evidence.log - expected) < 4 * np.hypot(evidence.se, se) < 0.2, (
        evidence,
        expected,
        se,
    )


@pytest.mark.parametrize("k", [1, 2, 3])
def test_small_mixture_matches_enumeration(k):
    model = mp.Mixture("y", k, means=mp.Gaussian(0.5, sd=2), scales=0.6, weights=mp.Dirichlet(1.5))
    terms = []
    for labels in map(np.array, itertools.product(range(k), repeat=8)):
        counts = np.bincount(labels, minlength=k)
        log_assignment_probability = stats.dirichlet_multinomial.logpmf(
            counts, [1.5] * k, 8
        ) - stats.multinomial.logpmf(counts, 8, [1 / k] * k)
        cov = 4 * (labels[:, None] == labels) + 0.36 * np.eye(8)
        terms.append(
            log_assignment_probability - 8 * np.log(k) + stats.multivariate_normal.logpdf(SMALL_SAMPLE - 0.5, cov=cov)
        )
    assert_agrees(mp.fit(model, {"y": SMALL_SAMPLE}).evidence(), logsumexp(terms))
    result = mp.check(model, {"y": SMALL_SAMPLE})
    assert result.verdict == "pass", result
    assert result.table.set_index("statistic").loc["bridge", "exact"] == approx(logsumexp(terms), abs=1e-9)
    misspecified_fit = mp.fit(
        mp.Mixture("y", k, means=mp.Gaussian(0.5, sd=2), scales=0.8, weights=mp.Dirichlet(1.5)), {"y": SMALL_SAMPLE}
    )
    assert mp.check(model, {"y": SMALL_SAMPLE}, misspecified_fit.idata).verdict == "fail"


@pytest.mark.parametrize("covariance", ["full", "tied", "diagonal", "spherical"])
def test_mixture_evidence_is_the_average_likelihood(covariance):
    rng, n_draws = np.random.default_rng(0), 1_000_000
    rows = np.array([[-1.0, 0.2], [-0.4, 1.1], [0.3, -0.5], [1.2, 0.9], [1.6, 2.0]])
    sds = np.sqrt(stats.invgamma(4, scale=3).rvs((n_draws, 2, 2), random_state=rng))
    rho = (2 * rng.beta(2, 2, (n_draws, 2)) - 1) * (covariance in ("full", "tied"))
    if covariance == "tied":
        sds[:, 1], rho[:, 1] = sds[:, 0], rho[:, 0]
    if covariance == "spherical":
        sds[..., 1] = sds[..., 0]
    means, weights, log_likelihoods = rng.normal([0, 0.5], [1, 1.3], (n_draws, 2, 2)), rng.dirichlet([2, 2], n_draws), 0
    for row in rows:
        u, v = np.moveaxis((row - means) / sds, 2, 0)
        densities = np.exp(-(u**2 - 2 * rho * u * v + v**2) / (2 - 2 * rho**2)) / (
            2 * np.pi * sds.prod(axis=2) * np.sqrt(1 - rho**2)
        )
        log_likelihoods = log_likelihoods + np.log((weights * densities).sum(axis=1) + 1e-300)
    model = mp.Mixture(
        ["a", "b"], 2, covariance, mp.Gaussian([0, 0.5], [1, 1.3]), mp.InverseGamma(4, 3), mp.Dirichlet(2)
    )
    assert_agrees(
        mp.fit(model, {"a": rows[:, 0], "b": rows[:, 1]}).evidence(), *estimate_prior_average(log_likelihoods)
    )


@pytest.mark.parametrize("k", [1, 2])
def test_ppca_evidence_is_the_average_likelihood(k):
    rng, n_draws = np.random.default_rng(1), 500_000
    rows = np.array([[0.5, 1.0, -0.2], [-1.1, -0.9, 0.4], [1.4, 2.0, 0.1], [0.2, -0.3, -0.8]])
    loadings, sd = (
        rng.normal(0, 0.8, (n_draws, 3, k)),
        np.sqrt(stats.invgamma(4, scale=2).rvs(n_draws, random_state=rng)),
    )
    cov, residuals = (
        loadings @ loadings.mT + sd[:, None, None] ** 2 * np.eye(3),
        rows.T - rng.normal(0.2, 0.7, (n_draws, 3, 1)),
    )
    log_likelihoods = (
        -(residuals * np.linalg.solve(cov, residuals)).sum(axis=(1, 2)) / 2 - 2 * np.linalg.slogdet(2 * np.pi * cov)[1]
    )
    model = mp.PPCA(list("abc"), k, mp.Gaussian(sd=0.8), mp.Gaussian(0.2, sd=0.7), mp.InverseGamma(4, 2))
    assert_agrees(
        mp.fit(model, pd.DataFrame(rows, columns=list("abc"))).evidence(), *estimate_prior_average(log_likelihoods)
    )


@pytest.mark.parametrize(
    "model",
    [
        mp.Mixture(["c0", "c1", "c2"], 2),
        mp.Mixture(["c0", "c1"], 1),
        mp.Mixture("c0", 2, "tied"),
        mp.PPCA(["c0", "c1", "c2"], 2),
    ],
    ids=repr,
)
def test_pymc_model_has_same_likelihood(model):
    from mmlppl.backend.pymc_density import compile_python_function

    frame = simulate_clusters([[0, 0, 0], [5, 4, 3]], [20, 20]).round(1)
    textbook = model.to_pymc(frame)
    names = [variable.name for variable in model.create_problem(frame).variables]
    outputs = textbook.replace_rvs_by_values([textbook[name] for name in names])
    function = compile_python_function(textbook.value_vars, [*outputs, *textbook.logp(textbook["y"], sum=False)])
    rng = np.random.default_rng(0)
    *values, expected = function(
        *(start + rng.normal(0, 0.3, start.shape) for start in textbook.initial_point().values())
    )
    problem = model.create_problem(frame)
    actual = problem.compute_log_likelihood(
        problem.complete_draws({n: v[None] for n, v in zip(names, values, strict=True)}), slice(None)
    )
    assert actual[:, 0] == approx(expected, abs=1e-8)


def test_clusters_that_share_their_first_coordinate_are_relabelled():
    frame = simulate_clusters([[0, 0], [0, 8], [0, -8]], [210, 60, 30])
    fit = mp.fit(mp.Mixture(["c0", "c1"], 3), frame)
    summary, prediction = fit.summary(), fit.predict()
    assert summary["r_hat"].max() <= 1.01
    assert sorted(summary["mean"][:3]) == approx(np.array([34, 64, 214]) / 312, abs=0.01)
    assert pd.crosstab(prediction.membership.idxmax(axis=1), np.repeat(range(3), [210, 60, 30])).max().sum() == 300
    posterior = fit.idata["posterior"].dataset.stack(s=("chain", "draw")).transpose("s", ...)
    weights, means, covariances = (posterior[name].values for name in ("weights", "means", "covariances"))
    residuals = np.array([0.5, 4]) - means
    distances = np.einsum("ski,skij,skj->sk", residuals, np.linalg.inv(covariances), residuals)
    weighted_densities = weights * np.exp(-distances / 2) / np.sqrt(np.linalg.det(2 * np.pi * covariances))
    new_prediction = fit.predict({"c0": [0.5], "c1": [4]})
    assert (
        new_prediction.logpdf() == approx(np.log(weighted_densities.sum(axis=1).mean())) == prediction.logpdf([0.5, 4])
    )
    assert new_prediction.membership.to_numpy()[0] == approx(
        (weighted_densities / weighted_densities.sum(axis=1, keepdims=True)).mean(axis=0)
    )
    simulated = new_prediction.sample(100_000)
    assert simulated.std().to_numpy() == approx(new_prediction.sd[0], rel=0.02)
    assert (simulated < new_prediction.interval(0.5).upper[0]).mean().to_numpy() == approx(0.75, abs=0.006)


def test_iris_converges():
    frame = load_iris(as_frame=True).data
    fit = mp.fit(mp.Mixture(list(frame), 3), frame)
    assert fit.summary()["r_hat"].max() <= 1.01 and fit.evidence().reliable


def test_distinct_modes_are_reweighted():
    """Two components for three clusters: the middle one joins either neighbour."""
    y = np.add.outer([-6, 0, 6], np.linspace(-0.4, 0.4, 5)).ravel()
    model = mp.Mixture("y", 2, means=mp.Gaussian(sd=5), scales=0.9, weights=mp.Dirichlet(1))
    fit, result = mp.fit(model, {"y": y}), mp.check(model, {"y": y})
    assert "2 modes that are not relabellings" in " ".join(fit.notes) and result.verdict == "pass", (fit, result)
    assert_agrees(fit.evidence(), result.exact.log_evidence)


def test_many_components_need_no_sum_over_labellings():
    """With twelve distant clusters only one assignment matters, so the evidence is 12! times its term."""
    y = simulate_clusters(40 * np.arange(12), [6] * 12).c0.to_numpy()
    log_likelihood = stats.multivariate_normal(np.full(6, 200), 150**2 + np.eye(6)).logpdf(y.reshape(12, 6)).sum()
    log_assignment_probability = stats.dirichlet_multinomial.logpmf([6] * 12, [2] * 12, 72) - stats.multinomial.logpmf(
        [6] * 12, 72, [1 / 12] * 12
    )
    fit = mp.fit(mp.Mixture("y", 12, means=mp.Gaussian(200, 150), scales=1.0, weights=mp.Dirichlet(2)), {"y": y})
    assert_agrees(
        fit.evidence(), log_likelihood + log_assignment_probability - 72 * np.log(12) + np.log(np.arange(1, 13)).sum()
    )


def test_compare_finds_the_number_of_clusters_and_of_factors():
    frame = simulate_clusters([0, 7], [70, 50])
    result = mp.compare({k: mp.Mixture("c0", k) for k in (1, 2, 3)} | {"mean": mp.Regression("c0 ~ 1")}, frame)
    assert result.table["log_evidence"].idxmax() == 2
    sklearn_fit = GaussianMixture(2, tol=1e-12, reg_covar=0, random_state=0).fit(frame)
    assert result.table.loc[2, ["aic", "bic"]].to_numpy() == approx(
        [sklearn_fit.aic(frame), sklearn_fit.bic(frame)], abs=1e-4
    )
    frame = simulate_factors(150, 6, 2)
    result = mp.compare({k: mp.PPCA(list(frame), k) for k in (1, 2, 3)}, frame)
    assert result.table["log_evidence"].idxmax() == 2
    averaged = result.predict(frame[:3])
    log_densities = [result.fits[k].predict(frame[:3]).logpdf() for k in result.table.index]
    assert averaged.logpdf() == approx(logsumexp(log_densities, axis=0, b=result.table[["probability"]].to_numpy()))
    assert averaged.cdf(averaged.interval(0.8).upper) == approx(0.9, abs=1e-6)


def test_ppca_with_five_factors_in_twenty_columns():
    frame = simulate_factors(2000, 20, 5)
    fit, pca = mp.fit(mp.PPCA(list(frame), 5), frame), PCA(5).fit(frame)
    assert fit.summary()["r_hat"].max() <= 1.01
    ml_covariance = pca.get_covariance() * 1999 / 2000
    assert fit.maximize_likelihood().log_likelihood == approx(
        stats.multivariate_normal(pca.mean_, ml_covariance).logpdf(frame).sum()
    )
    prediction, variances = fit.predict(frame[:50]), pca.explained_variance_
    scores = pca.transform(frame[:50]) * np.sqrt(variances - pca.noise_variance_) / variances
    assert prediction.scores.to_numpy() == approx(scores, abs=0.02)
    assert prediction.scores_sd.mean().to_numpy() == approx(np.sqrt(pca.noise_variance_ / variances), rel=0.15)
    reconstruction = pca.inverse_transform(scores * np.sqrt(variances - pca.noise_variance_))
    assert prediction.reconstruction.to_numpy() == approx(reconstruction, abs=0.02)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (mp.Mixture("few", 4), "only 3 distinct rows"),
        (mp.Mixture(["c0", "same"], 2), "'same' is the same in every row"),
        (mp.Mixture(["c0", "twice"], 2), "collinear"),
        (mp.PPCA(["c0", "twice"], 1), "no noise is left"),
    ],
)
def test_degenerate_tables_are_rejected(model, message):
    frame = simulate_clusters([0, 5], [15, 15]).assign(few=[1, 2, 3] * 10, same=1.5, twice=lambda f: 2 * f.c0)
    with pytest.raises(mp.DataError, match=message):
        mp.fit(model, frame)


def test_repeated_rows():
    frame = pd.concat([simulate_clusters([[0, 0], [6, 6]], [15, 15]).round(1)] * 3)
    assert mp.fit(mp.Mixture(["c0", "c1"], 2), frame).evidence().reliable
    assert "infinite" in mp.fit(mp.Mixture("c0", 2, scales=mp.HalfNormal(2)), frame).evidence().reason


@pytest.mark.parametrize(
    ("covariance", "scales", "floor", "infinite"),
    [
        ("diagonal", mp.HalfNormal(2), [0, 0], True),
        ("diagonal", mp.HalfNormal(2), [0, 0.1], True),
        ("diagonal", mp.HalfNormal(2), [0.1, 0], False),
        ("diagonal", [mp.InverseGamma(1, 1), mp.HalfNormal(2)], [0, 0], False),
        ("spherical", mp.HalfNormal(2), [0, 0], False),
        ("spherical", mp.HalfNormal(2), [0, 0.1], True),
    ],
)
def test_floor_on_repeated_column_prevents_collapse(covariance, scales, floor, infinite):
    frame = simulate_clusters([[0, 0], [6, 6]], [15, 15]).round({"c0": 0})
    assert (
        bool(mp.Mixture(["c0", "c1"], 2, covariance, scales=scales, floor=floor).create_problem(frame).unbounded)
        == infinite
    )


def test_collapse_of_tied_covariance_or_correlation_is_detected():
    tied, rows = mp.Mixture("x", 2, "tied", scales=mp.HalfNormal(1)), {"x": [0.0, 0, 0, 1, 1, 1]}
    assert tied.create_problem(rows).unbounded and not tied.create_problem({"x": [0.0, 0, 0, 1, 1, 2]}).unbounded
    with pytest.warns(mp.SamplingWarning):  # its chains get stuck, and must not be treated as modes
        assert "The posterior is improper" in " ".join(mp.fit(tied, rows, draws=200).notes)
    frame, model = simulate_clusters([[0, 0, 0]], [30]), mp.Mixture(["c0", "c1", "c2"], 2, scales=mp.InverseGamma(1, 1))
    assert not model.create_problem(frame).unbounded
    frame.iloc[:20, :2] = [[0, 0], [1, 2]] * 10
    assert model.create_problem(frame).unbounded


CALIBRATION_MODELS = [
    mp.Regression("log(y) ~ x + g", noise=mp.HalfNormal(0.3)),
    mp.Regression("y ~ x + z", mp.Laplace(mp.HalfNormal(1), times_noise=True), mp.Gaussian(sd=3)),
    mp.Logistic("hit ~ x + g"),
    mp.Proportion("hit"),
    mp.Mixture(["x", "z"], 2, scales=mp.InverseGamma(3, 0.5)),
    mp.PPCA(["x", "z", "y"], 1),
]


@pytest.mark.parametrize("model", CALIBRATION_MODELS, ids=repr)
def test_every_family_is_calibrated(data, model):
    result = mp.calibrate(model, data, 50 if isinstance(model, mp.Mixture) else 100)
    assert result.verdict == "pass" and "log likelihood" in result.table.index, result


def test_calibration_detects_injected_bugs(data):
    model = mp.Regression("y ~ x", mp.Gaussian(sd=2), noise=0.5)

    def make_sampler(fitted_model, transform=lambda table: table):
        return lambda _, table, seed: mp.fit(fitted_model, transform(table), seed=seed, draws=100).idata

    assert mp.calibrate(model, data, 100, sampler=make_sampler(model)).verdict == "pass"
    variance_as_sd = make_sampler(mp.Regression("y ~ x", mp.Gaussian(sd=2), noise=0.25))
    assert mp.calibrate(model, data, 100, sampler=variance_as_sd).verdict == "fail"
    ignores_data = mp.calibrate(
        model, data, 100, sampler=make_sampler(mp.Regression("y ~ x", mp.Gaussian(sd=2), noise=1e6))
    )
    assert ignores_data.verdict == "fail" and "log likelihood" in ignores_data.reason
    for invalid_model in (mp.Regression("y ~ x", mp.Flat()), mp.Regression("y ~ x", noise="evidence")):
        with pytest.raises(mp.ModelError, match="draws from the prior"):
            mp.calibrate(invalid_model, data)


def test_rounded_values_are_not_clusters():
    y = np.round(np.random.default_rng(0).normal(3, 0.9, 200))
    assert mp.compare({k: mp.Mixture("y", k) for k in (1, 3)}, {"y": y}).bayes_factor(3, 1) < 10


def test_distant_cluster_does_not_inflate_other_variances():
    result = mp.compare({k: mp.Mixture("c0", k) for k in (2, 3)}, simulate_clusters([0, 10, 1000], [30, 30, 30]))
    assert result.bayes_factor(3, 2).log > 20
    assert result.fits[3].summary()["mean"][-3:].to_numpy() == approx(1, abs=0.5)
