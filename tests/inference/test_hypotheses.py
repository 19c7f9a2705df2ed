"""Hypotheses' probabilities and Bayes factors against closed forms, and the calibration of their errors."""

import numpy as np
import pytest
from pytest import approx
from scipy import signal, special, stats

import mmlppl as mp
from mmlppl.inference.hypotheses import NamedDraws, evaluate_hypotheses
from mmlppl.inference.hypotheses.parsing import parse_hypothesis

LABELS = ["a", "b", "coef[age[(0, 5]]]", "coef[g[T.b]:x]", "group_sd[Intercept | my group]"]


def simulate_line(slope, row_count=30):
    rng = np.random.default_rng(3)
    x, z = rng.uniform(1, 4, row_count), rng.normal(-2, 0.7, row_count)
    y = 2 + slope * x + 0.2 * z + rng.normal(0, 0.45, row_count)
    return {"x": x, "z": z, "y": y}, np.column_stack([np.ones(row_count), x, z])


def compute_log_odds(distribution, lower, upper):
    outside = np.logaddexp(distribution.logcdf(lower), distribution.logsf(upper))
    return np.log(distribution.sf(lower) - distribution.sf(upper)) - outside


def compute_z_scores(table, expected):
    return ((table["log_bayes_factor"] - expected) / table["log_bayes_factor_se"]).to_numpy()


@pytest.mark.parametrize(
    ("text", "is_true"),
    [
        ("a < b", True),
        ("b <= 2*a - 1e-1", False),
        ("coef[age[(0, 5]]] > coef[g[T.b]:x] / 2", True),
        ("abs(group_sd[Intercept | my group] - 5.5) < 0.6", True),
        ("abs(-a) > 0.5", True),
        ("a < b < coef[g[T.b]:x]", True),
        ("3 > b^2 > 1", False),
        ("exp(log(b)) > sqrt(3.9)", True),
    ],
)
def test_hypothesis_is_parsed(text, is_true):
    hypothesis = parse_hypothesis(text, LABELS)
    value = hypothesis.quantity.evaluate({label: index + 1.0 for index, label in enumerate(LABELS)})
    assert ((hypothesis.lower < value < hypothesis.upper) != hypothesis.is_complement) == is_true


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a", "write a comparison"),
        ("a = 0", "cannot be parsed"),
        ("a != 0", "write a comparison"),
        ("1 < 2", "must name a quantity"),
        ("coef[g[T.c]:x] > 0", r"Did you mean 'coef\[g\[T.b\]:x\]'"),
        ("print(a) > 0", "the functions abs"),
        ("a.real > 0", "there is no"),
        ("abs(a) < 0", "is empty"),
        ("a > 1 / 0", "not a finite number"),
        ("a > 0 and b > 0", "list of hypotheses"),
        (None, "must be text"),
    ],
)
def test_invalid_hypothesis_is_rejected(text, message):
    with pytest.raises(mp.ModelError, match=message):
        parse_hypothesis(text, LABELS)


def test_known_scales_give_the_closed_form():
    data, design = simulate_line(0.6)
    covariance = np.linalg.inv(design.T @ design / 0.45**2 + np.eye(3) / 1.7**2)
    mean, contrast = covariance @ (design.T @ data["y"] / 0.45**2 + 0.3 / 1.7**2), np.array([0, 1, -2])
    posterior = stats.norm(contrast @ mean, np.sqrt(contrast @ covariance @ contrast))
    prior = stats.norm(-0.3, 1.7 * np.sqrt(5))
    fit = mp.fit(mp.Regression("y ~ x + z", mp.Gaussian(0.3, 1.7), noise=0.45), data)
    texts = ["coef[x] > 2 * coef[z]", "abs(coef[x] - 2*coef[z]) < 0.1", "coef[x] - 2*coef[z] == 9"]
    table = fit.test_hypothesis(texts).table
    expected = [
        compute_log_odds(posterior, *bounds) - compute_log_odds(prior, *bounds) for bounds in [(0, np.inf), (-0.1, 0.1)]
    ]
    assert table["log_bayes_factor"].tolist() == approx([*expected, posterior.logpdf(9) - prior.logpdf(9)])
    assert table["probability"].iloc[0] == approx(posterior.sf(0))
    assert table["log_bayes_factor_se"].max() == 0


@pytest.mark.parametrize("slope", [0.1, 0.5, 8])
def test_unknown_noise_gives_the_student_t_ratio_far_into_the_tail(slope):
    data, design = simulate_line(slope, 60)
    precision = design.T @ design + 0.02 * np.eye(3)
    mean = np.linalg.solve(precision, design.T @ data["y"])
    shape, rate = 3 + 30, 2 + (data["y"] @ data["y"] - mean @ precision @ mean) / 2
    posterior = stats.t(2 * shape, mean[1], np.sqrt(rate / shape * np.linalg.inv(precision)[1, 1]))
    prior = stats.t(6, 0, np.sqrt(2 / 3 / 0.02))
    fit = mp.fit(mp.Regression("y ~ x + z", mp.NormalGamma(0, 0.02, 3, 2)), data)
    table = fit.test_hypothesis(["coef[x] == 0", "coef[x] > 0"]).table
    expected = [posterior.logpdf(0) - prior.logpdf(0), posterior.logsf(0) - posterior.logcdf(0)]
    assert (abs(table["log_bayes_factor"] - expected) < 4 * table["log_bayes_factor_se"] + 1e-4).all()
    assert table["log_bayes_factor_se"].max() < 0.02


@pytest.mark.parametrize("slope", [0.1, 3])
def test_mixed_model_gives_the_ratio_of_two_evidences(slope):
    data, design = simulate_line(slope, 24)
    codes = np.arange(24) % 6
    data |= {"g": codes.astype(str), "y": data["y"] + np.sin(codes)}
    scales = np.geomspace(1e-3, 12, 300)
    log_weights = stats.halfnorm(scale=2).logpdf(scales) + np.log(scales)

    def compute_log_evidence(columns):
        covariances = 9 * columns @ columns.T + scales[:, None, None] ** 2 * (codes[:, None] == codes)
        eigenvalues, vectors = np.linalg.eigh(covariances)
        sds = np.sqrt(np.abs(eigenvalues) + scales[:, None, None] ** 2)
        return special.logsumexp(
            stats.norm.logpdf(data["y"] @ vectors, 0, sds).sum(axis=2) + log_weights + log_weights[:, None]
        )

    model = mp.Regression("y ~ x + (1 | g)", mp.Gaussian(sd=3), noise=mp.HalfNormal(2), group_sd=mp.HalfNormal(2))
    table = mp.fit(model, data).test_hypothesis("coef[x] == 0").table
    assert abs(compute_z_scores(table, compute_log_evidence(design[:, :1]) - compute_log_evidence(design[:, :2]))) < 4
    assert table["log_bayes_factor_se"].item() < 0.03


def build_logistic_case():
    """Return a model, its data, two hypotheses and their log Bayes factors by a sum over a grid."""
    x = np.linspace(-1, 2, 25)
    y, grid = np.arange(25) % 5 < 2 + (x > 0.5), np.linspace(-6, 6, 12001)
    density = np.exp(stats.bernoulli.logpmf(y, special.expit(np.outer(grid, x))).sum(axis=1)) * stats.norm.pdf(
        grid, 0, 1.5
    )
    density /= np.trapezoid(density, grid)
    log_odds = special.logit(np.trapezoid(density[6000:], grid[6000:]))
    expected = [log_odds, np.log(density[6000] / stats.norm.pdf(0, 0, 1.5))]
    return mp.Logistic("y ~ 0 + x", mp.Gaussian(sd=1.5)), {"x": x, "y": y}, ["coef[x] > 0", "coef[x] == 0"], expected


def test_importance_weights_are_used():
    model, data, texts, expected = build_logistic_case()
    assert abs(compute_z_scores(mp.fit(model, data).test_hypothesis(texts).table, expected)).max() < 4


@pytest.mark.parametrize("method", ["auto", "mcmc"])
def test_errors_of_fits_are_calibrated(method):
    model, data, texts, expected = build_logistic_case()
    tables = (mp.fit(model, data, method, seed=seed).test_hypothesis(texts).table for seed in range(60))
    z_scores = np.array([compute_z_scores(table, expected) for table in tables])
    assert np.sqrt((z_scores**2).mean(axis=0)) == approx(1, abs=0.4)


@pytest.mark.parametrize("autocorrelation", [0, 0.7])
def test_errors_of_draws_are_calibrated(autocorrelation):
    rng, posterior, prior = np.random.default_rng(0), stats.gamma(6, scale=0.5), stats.t(3, 1, 2)
    texts = ["a > 4", "abs(a - 2) < 0.3", "a == 1.5"]
    expected = [
        compute_log_odds(posterior, *bounds) - compute_log_odds(prior, *bounds) for bounds in [(4, np.inf), (1.7, 2.3)]
    ]
    expected.append(posterior.logpdf(1.5) - prior.logpdf(1.5))

    def sample_posterior(names):
        chains = signal.lfilter([np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], rng.normal(size=(12, 4100)))
        return NamedDraws({"a": (chains[:, 100:] ** 2).sum(axis=0) / 4})

    def sample_prior(names):
        return NamedDraws({"a": prior.rvs(10_000, rng)})

    tables = (evaluate_hypotheses(texts, ["a"], sample_posterior, sample_prior).table for _ in range(100))
    z_scores = np.array([compute_z_scores(table, expected) for table in tables])
    assert np.sqrt((z_scores**2).mean(axis=0)) == approx(0.95, abs=0.25)


def test_proportion_is_bounded_or_withheld_beyond_its_draws():
    fit = mp.fit(mp.Proportion("hit", mp.Beta(2, 3)), {"hit": [1] * 30 + [0] * 10})
    posterior, prior = stats.beta(32, 13), stats.beta(2, 3)
    result = fit.test_hypothesis(["p == 0.7", "p > 0.2", "p == 0.2", "p > 0"])
    assert abs(compute_z_scores(result.table[:1], posterior.logpdf(0.7) - prior.logpdf(0.7))) < 4
    assert result.table["log_bayes_factor"].isna().tolist() == [False, True, True, True]
    bound = float(result.notes[0].split("is above ")[1].split(". ")[0])
    assert 4 < bound < compute_log_odds(posterior, 0.2, 1) - compute_log_odds(prior, 0.2, 1)
    assert "beyond the value" in result.notes[1] and "Under the prior" in result.notes[2]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"prior": mp.Flat()}, "improper"),
        ({"prior": mp.Gaussian(sd="evidence")}, "maximising the evidence"),
        ({"prior": mp.Horseshoe()}, "infinite"),
    ],
)
def test_prior_without_a_density_gets_no_bayes_factor(options, reason):
    result = mp.fit(mp.Regression("y ~ x + z", **options), simulate_line(0.2)[0]).test_hypothesis("coef[x] == 0")
    assert result.table.isna().all(axis=None) and reason in result.notes[0]


def test_loaded_fit_gives_the_same_result(tmp_path):
    fit = mp.fit(mp.Regression("y ~ x + z"), simulate_line(0.2)[0])
    fit.save(tmp_path / "fit.nc")
    expected, actual = (source.test_hypothesis("coef[x] > 0").table for source in (fit, mp.load(tmp_path / "fit.nc")))
    assert actual.to_numpy() == approx(expected.to_numpy())
    assert expected["probability"].item() == approx(fit.summary().loc["coef[x]", "p_positive"], abs=1e-5)
