"""Independent oracles for the features whose other oracle needs the reference data. No test here skips."""

from itertools import product

import mpmath
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import optimize, stats
from scipy.special import expit, log_expit, logsumexp, softmax

import mmlppl as mp

WIDE_NOISE = mp.InverseGamma(1e-3, 1e-3)
"""With ``WIDE_INTERCEPT``, a proper approximation of the improper priors of Rouder et al."""
WIDE_INTERCEPT = mp.AtMeans(0, 1e4)


def build_grid(*axes):
    return [grid.ravel() for grid in np.meshgrid(*axes)]


def compute_mean_and_sd(values, probabilities):
    mean = probabilities @ values
    return mean, np.sqrt(probabilities @ (values - mean) ** 2)


def assert_moments_match(row, expected):
    """Within 4 Monte Carlo standard errors, or a relative 1e-5 if the summary ``row`` is exact."""
    for column, value in zip(("mean", "sd"), expected, strict=True):
        assert row[column] == approx(value, rel=1e-5, abs=4 * row.get(f"mcse_{column}", 0)), (row.name, column)


@pytest.mark.parametrize("certified", [[1] * 6, [1, 0.1, 0.01, 0.001, 0.0001, 0.00001]], ids=["Wampler1", "Wampler2"])
def test_nist_wampler_coefficients(certified):
    """NIST StRD defines these data sets as exact quintics at x = 0, ..., 20."""
    x = np.arange(21.0)
    model = mp.Regression("y ~ poly(x, 5, raw=True)", mp.Flat(), noise=1)
    summary = mp.fit(model, {"x": x, "y": np.polynomial.polynomial.polyval(x, certified)}).summary()
    assert summary["mean"].to_numpy() == approx(certified, rel=1e-7, abs=0)


def test_ill_conditioned_least_squares_matches_high_precision():
    """Oracle: the normal equations at 80 digits, with the degree and range of NIST's Filip."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-9, -3, 82)
    y = 0.85 + 0.05 * np.tanh(2 * (x + 6)) + rng.normal(0, 0.003, 82)
    with mpmath.workdps(80):
        design = mpmath.matrix([[mpmath.mpf(value) ** power for power in range(11)] for value in x])
        inverse = (design.T * design) ** -1
        means = [float(value) for value in inverse * design.T * mpmath.matrix(y)]
        sds = [0.003 * float(mpmath.sqrt(inverse[index, index])) for index in range(11)]
    summary = mp.fit(mp.Regression("y ~ poly(x, 10, raw=True)", mp.Flat(), noise=0.003), {"x": x, "y": y}).summary()
    assert summary["mean"].to_numpy() == approx(means, rel=1e-6, abs=0)
    assert summary["sd"].to_numpy() == approx(sds, rel=1e-6, abs=0)


def test_normal_gamma_posterior_matches_conjugate_update(data):
    prior_mean, prior_precision, shape, rate = np.array([9.0, 1.0]), np.array([0.06, 6]), 3, 0.8
    design, y = np.column_stack([np.ones(len(data)), data.x - data.x.mean()]), data.y.to_numpy()
    precision = np.diag(prior_precision) + design.T @ design
    mean = np.linalg.solve(precision, prior_precision * prior_mean + design.T @ y)
    posterior_rate = rate + (y @ y + prior_precision @ prior_mean**2 - mean @ precision @ mean) / 2
    sds = np.sqrt(np.diag(np.linalg.inv(precision)) * posterior_rate / (shape + len(y) / 2 - 1))
    model = mp.Regression("y ~ center(x)", mp.NormalGamma(prior_mean, prior_precision, shape, rate))
    summary = mp.fit(model, data).summary()
    assert summary[["mean", "sd"]][:2].to_numpy() == approx(np.column_stack([mean, sds]), rel=1e-8)


def test_bayes_factor_under_independent_priors_matches_quadrature(data):
    """Oracle: given the noise variance, y is multivariate normal."""
    prior_mean, prior_sd, variances = np.array([9.0, 1.0]), np.array([3.0, 0.5]), np.geomspace(0.02, 50, 200)

    def compute_log_evidence(column):
        design = np.column_stack([np.ones(len(data)), column - column.mean()])
        covariances = design * prior_sd**2 @ design.T + variances[:, None, None] * np.eye(len(data))
        log_likelihoods = [stats.multivariate_normal.logpdf(data.y, design @ prior_mean, cov) for cov in covariances]
        return logsumexp(log_likelihoods + stats.invgamma.logpdf(variances, 3, scale=2) + np.log(variances))

    prior, noise = mp.Gaussian(prior_mean, sd=prior_sd), mp.InverseGamma(3, 2)
    comparison = mp.compare({name: mp.Regression(f"y ~ center({name})", prior, noise=noise) for name in "xz"}, data)
    expected = compute_log_evidence(data.x) - compute_log_evidence(data.z)
    assert comparison.bayes_factor("x", "z").log == approx(expected, abs=1e-6)


@pytest.mark.parametrize("method", ["exact", "mcmc"])
@pytest.mark.parametrize(
    ("prior", "coef_sd", "noise", "log_noise_prior"),
    [
        (mp.Flat(), np.inf, mp.HalfStudentT(1, 2.5), stats.halfcauchy(scale=2.5).logpdf),
        (mp.Gaussian(sd=2), 2, mp.HalfNormal(1), stats.halfnorm.logpdf),
        (mp.Gaussian(sd=2), 2, mp.Flat(), np.zeros_like),
    ],
    ids=["half-cauchy", "half-normal", "flat"],
)
def test_posterior_moments_with_unknown_noise_match_grid(data, method, prior, coef_sd, noise, log_noise_prior):
    slope, noise_sd = build_grid(np.arange(0, 8, 0.02), np.geomspace(0.5, 20, 200))
    log_joint = stats.norm.logpdf(data.y, np.outer(slope, data.x), noise_sd[:, None]).sum(axis=1)
    probabilities = softmax(log_joint - (slope / coef_sd) ** 2 / 2 + log_noise_prior(noise_sd) + np.log(noise_sd))
    summary = mp.fit(mp.Regression("y ~ 0 + x", prior, noise=noise), data, method).summary()
    assert_moments_match(summary.loc["coef[x]"], compute_mean_and_sd(slope, probabilities))
    assert_moments_match(summary.loc["noise_sd"], compute_mean_and_sd(noise_sd, probabilities))


@pytest.mark.parametrize("scale", [0.1, mp.InverseGamma(3, 0.05)], ids=["known", "hyperprior"])
def test_bayesian_lasso_matches_grid(data, scale):
    """Park and Casella (2008): coef ~ Laplace(scale × noise_sd). The flat intercept is integrated out."""
    x, y = (data.z - data.z.mean()).to_numpy(), (data.y - data.y.mean()).to_numpy()
    is_known = isinstance(scale, float)
    scales = [scale] if is_known else np.geomspace(0.03, 3, 60)
    slope, noise_sd, coef_scale = build_grid(np.linspace(-3, 2, 501), np.geomspace(0.5, 4, 60), scales)
    rss = y @ y - 2 * slope * (x @ y) + slope**2 * (x @ x)
    log_joint = -(len(y) - 1) * np.log(noise_sd) - rss / (2 * noise_sd**2)
    log_joint += stats.laplace.logpdf(slope, scale=coef_scale * noise_sd)
    if not is_known:
        log_joint += stats.invgamma.logpdf(coef_scale**2, 3, scale=0.05) + 2 * np.log(coef_scale)
    model = mp.Regression("y ~ z", mp.Laplace(scale, times_noise=True), mp.Flat(), mp.Jeffreys())
    summary = mp.fit(model, data, "mcmc", draws=4000).summary()
    parameters = {"coef[z]": slope, "noise_sd": noise_sd} | ({} if is_known else {"coef_sd": coef_scale})
    for name, values in parameters.items():
        assert_moments_match(summary.loc[name], compute_mean_and_sd(values, softmax(log_joint)))


def test_logistic_laplace_evidence_matches_analytic_hessian(data):
    design = np.column_stack([np.ones(len(data)), stats.zscore(data[["x", "z"]], ddof=1)])
    signs = 2 * data.hit.to_numpy() - 1

    def compute_loss(coef):
        return -log_expit(signs * (design @ coef)).sum() - stats.norm.logpdf(coef, 0, 3).sum()

    optimum = optimize.minimize(compute_loss, np.zeros(3))
    probabilities = expit(design @ optimum.x)
    hessian = design.T * probabilities * (1 - probabilities) @ design + np.eye(3) / 9
    expected = -optimum.fun - np.linalg.slogdet(hessian / (2 * np.pi))[1] / 2
    fit = mp.fit(mp.Logistic("hit ~ scale(x) + scale(z)", mp.Gaussian(sd=3)), data)
    assert fit.evidence("laplace").log == approx(expected, abs=1e-3)


def test_waic_of_matrix_matches_definition():
    """Vehtari, Gelman and Gabry (2017), equations 11 to 13 and 23, with sample variances as in R's loo."""
    rng = np.random.default_rng(0)
    log_likelihood = stats.norm.logpdf(rng.normal(size=30), rng.normal(0, 0.2, (400, 1)), 1.3)
    penalties = log_likelihood.var(axis=0, ddof=1)
    pointwise = np.log(np.exp(log_likelihood).mean(axis=0)) - penalties
    waic = mp.waic(pd.DataFrame(log_likelihood))
    assert waic.elpd_i.values == approx(pointwise, abs=1e-10)
    assert (waic.elpd, waic.se, waic.p) == approx((pointwise.sum(), 30 * stats.sem(pointwise), penalties.sum()))


def test_search_null_bayes_factor_matches_closed_form(data):
    """Liang et al. (2008), equation 6, with g equal to the number of rows."""
    n_rows, table = len(data), mp.search("y ~ x + z", data).table
    for terms in (["x"], ["z"], ["x", "z"]):
        rss = np.linalg.lstsq(np.column_stack([np.ones(n_rows), data[terms]]), data.y)[1][0]
        expected = (n_rows - 1 - len(terms)) * np.log1p(n_rows) - (n_rows - 1) * np.log1p(rss / data.y.var(ddof=0))
        assert table.at[" + ".join(terms), "log_bayes_factor_null"] == approx(expected / 2, abs=1e-9)


def test_jzs_t_test_matches_published_bayes_factor():
    """For Student's sleep data, with t = 4.0621 and n = 10, BayesFactor's ttestBF gives 17.259.

    The Bayes factor depends on the data only through t and n.
    """
    y = stats.zscore(np.arange(10.0), ddof=1) + 4.0621 / np.sqrt(10)
    terms = mp.drop_terms(mp.Regression("y ~ 0 + one", mp.JZS(1), noise=WIDE_NOISE), {"y": y, "one": np.ones(10)})
    assert terms.table.at["one", "log_bayes_factor"] == approx(np.log(17.259), abs=0.05)


@pytest.fixture
def factorial():
    """A balanced 2 × 3 design with 8 rows per cell."""
    table = pd.DataFrame(list(product("pq", [0.5, 1.0, 2.0])) * 8, columns=["a", "dose"])
    mean = 5 + 0.8 * table.dose + (table.a == "q") * (1.6 - table.dose)
    return table.assign(y=np.random.default_rng(0).normal(mean))


def test_jzs_two_way_anova_matches_quadrature(factorial):
    """Rouder et al. (2012). In a balanced design each term's g shrinks only that term's sum of squares."""
    centred = factorial.y - factorial.y.mean()
    a, dose, cell = (
        centred.groupby([factorial[key] for key in keys]).transform("mean") for keys in (["a"], ["dose"], ["a", "dose"])
    )
    # Each term's fitted values, degrees of freedom and rows per level.
    terms = [(a, 1, 24), (dose, 2, 16), (cell - a - dose, 2, 8)]

    def compute_log_bayes_factor(term_count):
        log_step, log_joint, unexplained = 0.4, 0.0, 1.0
        grids = build_grid(*[np.exp(np.arange(-6, 14, log_step))] * term_count)
        for g, (fitted, df, level_size) in zip(grids, terms[:term_count], strict=True):
            log_joint += stats.invgamma.logpdf(g, 0.5, scale=0.5**2 / 2) + np.log(g * log_step)
            log_joint -= df / 2 * np.log1p(level_size * g)
            unexplained -= (fitted @ fitted) / (centred @ centred) * level_size * g / (1 + level_size * g)
        return logsumexp(log_joint - (len(centred) - 1) / 2 * np.log(unexplained))

    formulas = ["1", "a", "a + C(dose)", "a * C(dose)"]
    models = {name: mp.Regression(f"y ~ {name}", mp.JZS(), WIDE_INTERCEPT, WIDE_NOISE) for name in formulas}
    comparison = mp.compare(models, factorial)
    actual = [comparison.bayes_factor(formula, "1").log for formula in formulas[1:]]
    assert actual == approx([compute_log_bayes_factor(term_count) for term_count in (1, 2, 3)], abs=0.05)


def test_effects_by_factor_match_cell_means(factorial):
    cells, df = factorial.groupby(["dose", "a"]).y, len(factorial) - 6
    means, sd = cells.mean(), stats.t(df, scale=np.sqrt(cells.var().mean() / 8)).std()
    fit = mp.fit(mp.Regression("y ~ a * C(dose)", mp.Flat(), noise=mp.Jeffreys()), factorial)
    effects, contrasts = fit.effect("a", by="dose").table, fit.contrast("a", by="dose").table
    assert effects.set_index(["dose", "a"])["mean"].to_dict() == approx(means.to_dict())
    assert contrasts.set_index("dose")["mean"].to_dict() == approx((means[:, "q"] - means[:, "p"]).to_dict())
    assert effects["sd"].to_numpy() == approx(sd) and contrasts["sd"].to_numpy() == approx(np.sqrt(2) * sd)


@pytest.mark.parametrize("groups", ["(x | g)", "(x || g)", "(1 | g) + (1 | h)"])
def test_mixed_model_maximum_likelihood_matches_dense_gaussian(groups):
    rng = np.random.default_rng(1)
    g, h, x = np.arange(60) // 6, np.arange(60) % 6, rng.uniform(0, 4, 60)
    y = rng.normal(rng.normal(3, 2, 10)[g] + rng.normal(1, 0.8, 10)[g] * x + rng.normal(0, 1, 6)[h], 0.5)
    same_g, same_h, is_correlated = np.equal.outer(g, g), np.equal.outer(h, h), groups == "(x | g)"
    second_kernel = same_h if "h" in groups else same_g * np.outer(x, x)

    def compute_loss(point):
        first_sd, second_sd, noise_sd = np.exp(point[2:5])
        covariance = first_sd**2 * same_g + second_sd**2 * second_kernel + noise_sd**2 * np.eye(60)
        if is_correlated:
            covariance += np.tanh(point[5]) * first_sd * second_sd * same_g * np.add.outer(x, x)
        return -stats.multivariate_normal.logpdf(y, point[0] + point[1] * x, covariance)

    optimum = optimize.minimize(compute_loss, [3, 1, 0, 0, 0] + [0] * is_correlated)
    estimate = mp.mle(mp.Regression(f"y ~ x + {groups}"), {"x": x, "g": g, "h": h, "y": y})
    assert (estimate.log_likelihood, estimate.aic) == approx((-optimum.fun, 2 * (optimum.fun + len(optimum.x))))
    assert estimate.params["group_sd"] == approx(np.exp(optimum.x[2:4]), rel=1e-3)


@pytest.mark.parametrize("family", ["binomial", "poisson", "negative_binomial"])
def test_glm_maximum_likelihood_matches_scipy(family):
    rng = np.random.default_rng(2)
    x, n = rng.normal(size=80), rng.integers(5, 30, 80)

    def build_distribution(point):
        linear = point[0] + point[1] * x
        if family == "binomial":
            return stats.binom(n, expit(linear))
        mean, shape = n * np.exp(linear), np.exp(point[-1])
        return stats.poisson(mean) if family == "poisson" else stats.nbinom(shape, shape / (shape + mean))

    true_point = [-0.5, 0.4] + [1.0] * (family == "negative_binomial")
    y = build_distribution(true_point).rvs(random_state=rng)
    optimum = optimize.minimize(lambda point: -build_distribution(point).logpmf(y).sum(), true_point)
    formula, trials = ("y ~ x", "n") if family == "binomial" else ("y ~ x + offset(log(n))", None)
    estimate = mp.mle(mp.Regression(formula, family=family, trials=trials), {"x": x, "n": n, "y": y})
    assert estimate.log_likelihood == approx(-optimum.fun, abs=1e-5)
    assert estimate.params["coef"] == approx(optimum.x[:2], abs=1e-4)


def test_binomial_mixed_model_maximum_likelihood_matches_laplace_approximation():
    """Oracle: lme4's default objective, a Laplace approximation of each group's integral."""
    rng = np.random.default_rng(3)
    x = rng.normal(size=(15, 4))
    y = rng.binomial(12, expit(-0.7 + 0.5 * x + rng.normal(0, 0.8, (15, 1))))

    def compute_loss(point):
        effects, variance = np.zeros(15), np.exp(2 * point[2])
        for _ in range(30):
            probabilities = expit(point[0] + point[1] * x + effects[:, None])
            curvatures = (12 * probabilities * (1 - probabilities)).sum(axis=1) + 1 / variance
            effects += ((y - 12 * probabilities).sum(axis=1) - effects / variance) / curvatures
        penalty = (effects**2 / variance + np.log(variance * curvatures)).sum() / 2
        return penalty - stats.binom.logpmf(y, 12, probabilities).sum()

    table = pd.DataFrame({"x": x.ravel(), "y": y.ravel(), "g": np.arange(60) // 4, "n": 12})
    estimate = mp.mle(mp.Regression("y ~ x + (1 | g)", family="binomial", trials="n"), table)
    assert estimate.log_likelihood == approx(-optimize.minimize(compute_loss, [-0.7, 0.5, -0.2]).fun, abs=0.01)


def test_mixture_posterior_of_separated_clusters_matches_grid():
    """Oracle: with certain assignments, the weights are Dirichlet and the components are independent."""
    rng = np.random.default_rng(4)
    clusters = [rng.normal(-6, 0.7, 45), rng.normal(6, 1.1, 25)]
    model = mp.Mixture("y", 2, means=mp.Gaussian(sd=4), scales=mp.HalfNormal(2), weights=mp.Dirichlet(5))
    summary = mp.fit(model, {"y": np.concatenate(clusters)}).summary()
    for index, cluster in enumerate(clusters):
        mean, sd = build_grid(cluster.mean() + np.linspace(-2, 2, 161), np.geomspace(0.3, 4, 120))
        log_joint = stats.norm.logpdf(cluster[:, None], mean, sd).sum(axis=0) + stats.norm.logpdf(mean, 0, 4)
        probabilities = softmax(log_joint + stats.halfnorm.logpdf(sd, scale=2) + np.log(sd))
        weight = stats.beta(5 + len(cluster), 5 + 70 - len(cluster))
        assert_moments_match(summary.loc[f"weights[{index}]"], (weight.mean(), weight.std()))
        assert_moments_match(summary.loc[f"means[{index}, y]"], compute_mean_and_sd(mean, probabilities))
        assert_moments_match(summary.loc[f"covariances[{index}, y, y]"], compute_mean_and_sd(sd**2, probabilities))


def test_mixture_maximum_likelihood_of_separated_clusters_matches_closed_form():
    """Oracle: each cluster's sample moments. scikit-learn is not independent, since the package calls its EM."""
    rng = np.random.default_rng(5)
    clusters = [
        rng.multivariate_normal([2, 55], [[0.07, 0.4], [0.4, 30]], 40),
        rng.multivariate_normal([7, 80], [[0.17, 0.9], [0.9, 36]], 70),
    ]
    expected = sum(
        (
            np.log(len(rows) / 110) + stats.multivariate_normal.logpdf(rows, rows.mean(axis=0), np.cov(rows.T, ddof=0))
        ).sum()
        for rows in clusters
    )
    estimate = mp.mle(mp.Mixture(["a", "b"], 2), pd.DataFrame(np.vstack(clusters), columns=["a", "b"]))
    assert estimate.log_likelihood == approx(expected, abs=1e-6)
