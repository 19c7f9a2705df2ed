"""The likelihoods of ratings, categories, zeros and times, against SciPy and against their own invariants."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import integrate, stats
from scipy.special import expit, softmax

from mmlppl.likelihoods import Categorical, Cox, Gamma, NegativeBinomial, Normal, Ordinal, Poisson, Weibull
from mmlppl.likelihoods.censored import Censored
from mmlppl.likelihoods.rounded import FAR
from mmlppl.likelihoods.zeros import Hurdle, ZeroInflated

ROW_COUNT, DRAW_COUNT = 53, 3
_rng = np.random.default_rng(24)
LINEAR, OTHER = _rng.normal(0.3, 0.9, (2, ROW_COUNT, DRAW_COUNT))
SHAPE = np.array([0.7, 1.6, 3.1])
COUNTS, CODES = _rng.poisson(1.2, (ROW_COUNT, 1)).astype(float), _rng.integers(0, 4, (ROW_COUNT, 1)).astype(float)
TIMES, SIDES = _rng.gamma(2, 0.8, (ROW_COUNT, 1)), _rng.integers(-1, 2, (ROW_COUNT, 1))
LEVELS = {"levels": tuple("abcd"), "shares": (0.1, 0.4, 0.3, 0.2), "values": (0.0, 1.0, 2.0, 3.0)}
COX = Cox(knots=(0.4, 1.1, 2.0), power=1.4, unit=1.7)
LOG_GAPS, BASELINE = _rng.normal(0, 0.5, (2, DRAW_COUNT)), _rng.normal(0, 0.5, (4, DRAW_COUNT))
POISSON, NEGATIVE_BINOMIAL = stats.poisson(np.exp(LINEAR)), stats.nbinom(SHAPE, SHAPE / (SHAPE + np.exp(LINEAR)))
WEIBULL = stats.weibull_min(SHAPE, scale=np.exp(LINEAR))


def create_ordinal_case(link, latent):
    thresholds = np.vstack([np.zeros(DRAW_COUNT), np.exp(LOG_GAPS).cumsum(axis=0)])
    cuts = np.pad(thresholds - thresholds.mean(axis=0), [(1, 1), (0, 0)], constant_values=(-np.inf, np.inf))
    lower, upper = (cuts[CODES[:, 0].astype(int) + step] - LINEAR for step in (0, 1))
    return Ordinal(**LEVELS, link=link), CODES, {"ancillary": LOG_GAPS}, latent.sf(lower) - latent.sf(upper)


def create_categorical_case():
    probabilities = softmax([LINEAR, np.zeros_like(LINEAR), OTHER, -OTHER], axis=0)
    family, contrasts = (
        Categorical(**LEVELS, reference=1, is_sequential=False),
        {"contrast_2": OTHER, "contrast_3": -OTHER},
    )
    return family, CODES, contrasts, np.choose(CODES.astype(int), probabilities)


def create_inflated_case(base, oracle, **parameters):
    expected = expit(OTHER) * (COUNTS == 0) + expit(-OTHER) * oracle.pmf(COUNTS)
    return ZeroInflated(base), COUNTS, parameters | {"zero_inflation": OTHER}, expected


def create_hurdle_case(base, truncated_density, **parameters):
    expected = np.where(COUNTS == 0, expit(OTHER), expit(-OTHER) * truncated_density)
    return Hurdle(base), COUNTS, parameters | {"hurdle": OTHER}, expected


def create_censored_case(base, oracle, **parameters):
    entries = np.where((SIDES >= 0) & (COUNTS > 1), TIMES / 3, -FAR)
    expected = np.choose(SIDES + 1, [oracle.cdf(TIMES), oracle.pdf(TIMES), oracle.sf(TIMES)]) / oracle.sf(entries)
    return Censored(base), TIMES, parameters | {"side": SIDES, "limit": TIMES, "entry": entries}, expected


CASES = {
    "logit": create_ordinal_case("logit", stats.logistic),
    "probit": create_ordinal_case("probit", stats.norm),
    "cloglog": create_ordinal_case("cloglog", stats.gumbel_l),
    "categorical": create_categorical_case(),
    "negative binomial": (NegativeBinomial(), COUNTS, {"shape": SHAPE}, NEGATIVE_BINOMIAL.pmf(COUNTS)),
    "inflated Poisson": create_inflated_case(Poisson(), POISSON),
    "inflated negative binomial": create_inflated_case(NegativeBinomial(), NEGATIVE_BINOMIAL, shape=SHAPE),
    "hurdle Poisson": create_hurdle_case(Poisson(), POISSON.pmf(COUNTS) / POISSON.sf(0)),
    "hurdle negative binomial": create_hurdle_case(
        NegativeBinomial(), NEGATIVE_BINOMIAL.pmf(COUNTS) / NEGATIVE_BINOMIAL.sf(0), shape=SHAPE
    ),
    "hurdle gamma": create_hurdle_case(Gamma(), stats.gamma.pdf(COUNTS, SHAPE, 0, np.exp(LINEAR) / SHAPE), shape=SHAPE),
    "censored Weibull": create_censored_case(Weibull(), WEIBULL, shape=SHAPE),
    "censored Gaussian": create_censored_case(Normal(), stats.norm(LINEAR, SHAPE), noise_sd=SHAPE),
    "flat Cox": create_censored_case(
        COX, stats.weibull_min(1.4, scale=1.7 * np.exp(-LINEAR / 1.4)), ancillary=np.zeros_like(BASELINE)
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_log_density_matches_scipy(name):
    family, y, parameters, expected = CASES[name]
    is_representable = expected > 1e-12
    assert np.exp(family.log_density(y, LINEAR, **parameters)[is_representable]) == approx(
        expected[is_representable], rel=1e-6
    )


@pytest.mark.parametrize("name", CASES)
@given(scale=st.sampled_from([1, 3, 12, 60, 300]), shift=st.floats(-40, 40), row_count=st.integers(1, ROW_COUNT))
def test_total_is_the_sum_of_the_rows_even_far_in_the_tails(name, scale, shift, row_count):
    family, y, parameters, _ = CASES[name]
    parameters = {key: values[:row_count] if len(values) == ROW_COUNT else values for key, values in parameters.items()}
    y, linear = y[:row_count], (scale * LINEAR + shift)[:row_count].clip(-600, 600)
    with np.errstate(all="ignore"):
        expected = family.log_density(y, linear, **parameters).sum(axis=0)
        total = family.total_log_density(y, linear, **parameters)
    assert np.fmax(total, -1e100) == approx(np.fmax(expected, -1e100), rel=1e-9, abs=1e-8)


@pytest.mark.parametrize("name", ["logit", "probit", "cloglog", "categorical", "inflated Poisson", "hurdle Poisson"])
def test_score_is_the_derivative_of_the_log_density(name):
    family, y, parameters, _ = CASES[name]
    below, above = (family.log_density(y, LINEAR + step, **parameters) for step in (-1e-5, 1e-5))
    assert family.slopes(y, LINEAR, **parameters).score == approx((above - below) / 2e-5, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("wrapper", [ZeroInflated, Hurdle])
@given(linear=st.floats(-6, 2), log_odds=st.floats(-5, 5), shape=st.floats(0.5, 20))
def test_zero_model_has_the_cdf_and_moments_of_its_probabilities(wrapper, linear, log_odds, shape):
    family, counts = wrapper(NegativeBinomial()), np.arange(600.0)[:, None]
    linear = np.full(counts.shape, linear)
    parameters = {family.predictor: np.full(counts.shape, log_odds), "shape": np.array([shape])}
    probabilities = np.exp(family.log_density(counts, linear, **parameters))
    assert probabilities.sum() == approx(1)
    assert family.cdf(counts, linear, **parameters) == approx(probabilities.cumsum(axis=0), abs=1e-9)
    mean = np.sum(counts * probabilities)
    variance = np.sum((counts - mean) ** 2 * probabilities)
    assert [moment[0, 0] for moment in family.moments(linear, **parameters)] == approx([mean, variance])


@pytest.mark.parametrize("name", ["logit", "categorical", "inflated Poisson", "hurdle negative binomial"])
def test_samples_have_the_distribution_of_the_cdf(name):
    family, _, parameters, _ = CASES[name]
    repeat_count, rng = 100, np.random.default_rng(0)
    samples = np.array([family.sample(LINEAR, rng, **parameters) for _ in range(repeat_count)])
    for value in range(3):
        expected = family.cdf(np.full((ROW_COUNT, 1), value), LINEAR, **parameters).mean()
        assert (samples <= value).mean() == approx(expected, abs=4 * np.sqrt(expected * (1 - expected) / samples.size))


@given(time=st.floats(0.05, 5), linear=st.floats(-2, 1))
def test_cox_density_integrates_to_its_cdf_and_its_quantile_inverts_that(time, linear):
    grid, linear = time * np.linspace(1e-4, 1, 801)[:, None] ** 2, np.full((1, DRAW_COUNT), linear)
    integral = integrate.simpson(np.exp(COX.log_density(grid, linear, BASELINE)), grid[:, 0], axis=0)
    cdf = COX.cdf(np.array([[time]]), linear, BASELINE)
    assert integral == approx(cdf[0], rel=1e-4)
    assert COX.distribution(linear, BASELINE).isf(1 - cdf) == approx(np.full_like(cdf, time), rel=0.01)
