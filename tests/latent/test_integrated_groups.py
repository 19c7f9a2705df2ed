"""Integrated group effects, against Gauss-Hermite quadrature on a grid of the other parameters."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import optimize, stats
from scipy.special import expit, gammaln, logsumexp, roots_hermitenorm

import mmlppl as mp
from mmlppl.integrators.lattice import LatticeRule, sample_shifts

R = mp.Regression
NODES, WEIGHTS = roots_hermitenorm(150)
LOG_WEIGHTS = np.log(WEIGHTS / WEIGHTS.sum())
INTERCEPTS, SDS = (axis.ravel() for axis in np.meshgrid(np.linspace(-3, 3.5, 53), np.linspace(0.04, 8, 100)))
LOG_PRIOR = stats.norm(0, 2).logpdf(INTERCEPTS) + stats.halfnorm(0, 2).logpdf(SDS) + np.log(6.5 / 52 * 7.96 / 99)
PRIORS = {"prior": mp.Gaussian(sd=2), "group_sd": mp.HalfNormal(2)}


def integrate_level(values, distribution):
    """Return one level's log likelihood on the grid."""
    frozen = distribution(INTERCEPTS[:, None] + SDS[:, None] * NODES)
    return logsumexp(sum((frozen.logpmf(value) for value in values), LOG_WEIGHTS + 0 * SDS[:, None]), axis=1)


def assert_close(actual, expected, error):
    assert actual == approx(expected, abs=4 * error)


@pytest.fixture(scope="module")
def pairs():
    """Binary pairs with a large sd, where Laplace's approximation is worst. Also each pattern's log likelihood."""
    rng = np.random.default_rng(0)
    y = rng.binomial(1, expit(rng.normal(0.5, 3, (150, 1))), (150, 2))
    patterns = ((0, 0), (0, 1), (1, 1), (0,), (1,))
    levels = {pattern: integrate_level(pattern, lambda linear: stats.bernoulli(expit(linear))) for pattern in patterns}
    by_group = np.array([levels[tuple(sorted(pair))] for pair in y.tolist()])
    table = pd.DataFrame({"y": y.ravel(), "g": np.repeat(np.arange(150), 2)})
    return table, levels, by_group, mp.fit(mp.Logistic("y ~ (1 | g)", **PRIORS), table)


def test_binary_pairs_have_the_posterior_and_evidence_of_quadrature(pairs):
    _, _, by_group, fit = pairs
    log_joint = LOG_PRIOR + by_group.sum(axis=0)
    assert fit.method == "importance"
    assert_close(fit.evidence().log, logsumexp(log_joint), fit.evidence().se)
    weights = np.exp(log_joint - logsumexp(log_joint))
    for values, (mean, sd) in zip((INTERCEPTS, SDS), fit.summary()[["mean", "sd"]].to_numpy(), strict=True):
        expected_sd = np.sqrt(weights @ values**2 - (weights @ values) ** 2)
        assert mean == approx(weights @ values, abs=0.1 * expected_sd) and sd == approx(expected_sd, rel=0.1)


def test_drawn_effects_have_their_posterior_mean(pairs):
    table, _, by_group, fit = pairs
    weights = np.exp((log_joint := LOG_PRIOR + by_group.sum(axis=0)) - logsumexp(log_joint))
    effects = SDS[:, None] * NODES
    node_weights = WEIGHTS * expit(INTERCEPTS[:, None] + effects) ** 2
    expected = weights @ ((node_weights * effects).sum(axis=1) / node_weights.sum(axis=1))
    rows = fit.groups()[table.groupby("g").y.sum().to_numpy() == 2]
    assert rows["mean"].mean() == approx(expected, abs=0.1) and rows["mean"].std() < 0.06 * rows["sd"].mean()


def test_loo_by_row_and_by_group_match_quadrature(pairs):
    table, levels, by_group, fit = pairs
    log_joint = LOG_PRIOR + by_group.sum(axis=0)
    partners = np.array([levels[(value,)] for value in table.y.to_numpy().reshape(-1, 2)[:, ::-1].ravel()])
    by_row = logsumexp(log_joint) - logsumexp(log_joint - by_group[table.g] + partners, axis=1)
    whole_groups = logsumexp(log_joint) - logsumexp(log_joint - by_group, axis=1)
    for scores, expected in ((fit.loo(), by_row), (fit.loo(groups="g"), whole_groups)):
        assert scores.elpd_i.values == approx(expected, abs=0.1) and scores.mcse < 0.3
        assert_close(scores.elpd, expected.sum(), scores.mcse)
    assert by_row.sum() - whole_groups.sum() > 10


def test_loo_with_an_effect_for_each_row_matches_quadrature():
    rng = np.random.default_rng(0)
    y = rng.poisson(np.exp(rng.normal(1.5, 0.8, 40)))
    levels = {value: integrate_level([value], lambda linear: stats.poisson(np.exp(linear))) for value in set(y)}
    by_row = np.array([levels[value] for value in y])
    log_joint = LOG_PRIOR + by_row.sum(axis=0)
    fit = mp.fit(R("y ~ (1 | row)", family="poisson", **PRIORS), {"y": y, "row": range(40)})
    assert_close(fit.loo().elpd, (logsumexp(log_joint) - logsumexp(log_joint - by_row, axis=1)).sum(), fit.loo().mcse)


@pytest.mark.parametrize(
    "terms", ["(1 | g) + (1 | g:h)", "(1 | g) + (1 | h)", "(x || g)", "(1 | g) + (x || g:h) + (1 | row)"]
)
def test_evidence_matches_prior_sampling_for_nested_crossed_and_sloped_effects(terms):
    rng = np.random.default_rng(1)
    g, h, x = np.arange(12) // 4, np.arange(12) % 2, rng.normal(size=12)
    table = pd.DataFrame({"g": g, "h": h, "x": x, "row": range(12), "y": rng.poisson(1.5, 12)})
    indicators = {"g": np.eye(3)[g], "h": np.eye(2)[h], "g:h": np.eye(6)[2 * g + h], "row": np.eye(12)}
    columns = [np.ones((12, 1))]
    for term in terms.split(" + "):
        columns += [block := indicators[term.split()[-1][:-1]], *[block * x[:, None]] * ("x" in term)]
    design = np.hstack(columns)
    log_likelihoods = stats.poisson(np.exp(rng.normal(0, 0.5, (200_000, design.shape[1])) @ design.T)).logpmf(table.y)
    log_total = logsumexp(totals := log_likelihoods.sum(axis=1))
    error = np.linalg.norm(np.exp(totals - log_total))

    fit = mp.fit(R(f"y ~ {terms}", mp.Gaussian(sd=0.5), family="poisson", group_sd=0.5), table)
    assert_close(fit.evidence().log, log_total - np.log(200_000), np.hypot(error, fit.evidence().se))
    by_row = log_total - logsumexp(totals[:, None] - log_likelihoods, axis=0)
    by_group = log_total - logsumexp(totals[:, None] - log_likelihoods @ indicators["g"], axis=0)
    assert fit.loo().elpd_i.values == approx(by_row, abs=0.1 + 4 * error)
    assert fit.loo(groups="g").elpd_i.values == approx(by_group, abs=0.1 + 4 * error)


def test_groups_in_both_predictors_need_no_nuts():
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(30), 12)
    table = {"g": group, "y": rng.normal(rng.normal(size=30)[group], np.exp(rng.normal(0, 0.5, 30))[group])}
    fit = mp.fit(R("y ~ (1 | g)", noise="~ (1 | g)"), table)
    row = fit.summary().loc["noise_group_sd[Intercept | g]"]
    assert fit.method == "importance" and row["mean"] == approx(0.5, abs=3 * row["sd"])


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x + (x || g)", "y ~ x + (1 | g) + (1 | h)"])
def test_gaussian_group_scores_are_conditional_densities(formula):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=48), "g": rng.permutation(np.arange(48) % 12), "h": np.arange(48) % 3})
    table["y"] = np.exp(rng.normal(table.x + rng.normal(size=12)[table.g]))
    same_g, same_h = (np.equal.outer(*[table[name].to_numpy()] * 2) for name in "gh")
    slopes, log_y = np.outer(table.x, table.x), np.log(table.y.to_numpy())
    covariance = (
        4
        + 4 * slopes
        + np.eye(48)
        + same_g * (("g" in formula) + slopes * ("||" in formula))
        + same_h * ("h" in formula)
    )

    def compute_log_evidence(mask):
        return stats.multivariate_normal(cov=covariance[np.ix_(mask, mask)]).logpdf(log_y[mask]) - log_y[mask].sum()

    expected = [compute_log_evidence(table.g >= 0) - compute_log_evidence(table.g != level) for level in range(12)]
    model = R(formula.replace("y", "log(y)"), mp.Gaussian(sd=2), noise=1, group_sd=1 if "|" in formula else None)
    scores = mp.fit(model, table).loo(groups="g")
    assert scores.elpd_i.values == approx(expected, abs=0.15)
    assert_close(scores.elpd, np.sum(expected), scores.mcse)


def test_comparison_by_group_scores_models_that_omit_the_grouping():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"site": np.repeat(np.arange(12), 8), "x": np.repeat(rng.normal(size=12), 8)})
    table["y"] = rng.normal(table.x + rng.normal(size=12)[table.site], 0.3)
    table.loc[5, "y"] = np.nan
    models = {"pooled": R("y ~ x"), "mixed": R("y ~ x + (1 | site)")}
    result = mp.compare(models, table, groups="site", missing="drop")
    assert result.pointwise.shape == (12, 2) and "whole site" in repr(result)
    alone = mp.fit(models["pooled"], table, missing="drop").loo(groups="site")
    assert_close(result.table.at["pooled", "elpd_loo"], alone.elpd, 1e-9 + alone.mcse)
    assert result.table.at["pooled", "elpd_diff"] < -30


def test_invalid_groups_are_refused(data):
    fit = mp.fit(R("y ~ x"), data.assign(one=1, gaps=data.g.where(data.index != 3)))
    for name, message in (("G2", "G2"), ("one", "one level"), ("gaps", "row 3"), (["g"], "name of a column")):
        with pytest.raises((mp.DataError, mp.ModelError), match=message):
            fit.loo(groups=name)


def test_withheld_score_names_the_refit_limit(monkeypatch):
    monkeypatch.setattr("mmlppl.core.weighted.MAX_REFIT_COUNT", 0)
    fit = mp.fit(R("y ~ 1", family="poisson"), {"y": [1, 2, 0, 1, 2, 60]})
    with pytest.raises(mp.ModelError, match=r"needs \d refits? \(rows? .*limit is 0"):
        fit.loo()


@given(st.integers(1, 3), st.integers(1, 5), st.floats(-0.5, 0.5))
def test_every_lattice_rule_is_unbiased(dimension, refinement_count, mean):
    rules = [LatticeRule()]
    for _ in range(refinement_count):
        rules = rules[0].list_refinements(dimension)
    for rule in rules:
        nodes = rule.iter_nodes(sample_shifts(np.random.default_rng(0), (dimension, 4000, 1)))
        estimates = sum(np.exp(log_weights - ((values - mean) ** 2).sum(axis=0) / 2) for values, log_weights in nodes)
        assert estimates.mean() == approx(1, abs=1e-4 + 4.5 * stats.sem(estimates, axis=None))


def test_maximum_likelihood_may_lie_far_from_the_joint_mode():
    """With a large sd and rare events, Laplace's maximum has a far lower intercept than the joint mode has."""
    counts = {(0, 0, 0, 0): 355, (1, 0, 0, 0): 97, (1, 1, 0, 0): 44, (1, 1, 1, 0): 23, (1, 1, 1, 1): 18}
    y = np.repeat(list(counts), list(counts.values()), axis=0)

    def compute_laplace_deviance(arguments):
        intercept, variance, total = arguments[0], np.exp(2 * arguments[1]), 0.0
        for pattern, count in counts.items():
            effect = optimize.brentq(lambda b, k: k - 4 * expit(intercept + b) - b / variance, -99, 99, sum(pattern))
            p = expit(intercept + effect)
            log_joint = stats.bernoulli(p).logpmf(pattern).sum() - effect**2 / variance / 2
            total += count * (log_joint - np.log1p(4 * p * (1 - p) * variance) / 2)
        return -total

    expected = -optimize.minimize(compute_laplace_deviance, [-3, 0.7], method="Nelder-Mead").fun
    actual = mp.mle(mp.Logistic("y ~ (1 | g)"), {"y": y.ravel(), "g": np.arange(y.size) // 4}).log_likelihood
    assert actual == approx(expected, abs=0.01)


def test_too_many_levels_are_refused():
    with pytest.raises(mp.ModelError, match=r"300,001 effects.*random sample"):
        mp.fit(mp.Logistic("y ~ (1 | g)"), {"g": np.arange(300_001), "y": np.arange(300_001) % 2})


def test_loo_is_unbiased_where_levels_are_nearly_gaussian():
    rng = np.random.default_rng(3)
    y = rng.poisson(np.exp(rng.normal(1, 0.7, (20, 1))), (20, 6))
    linear = INTERCEPTS[SDS < 2, None] + SDS[SDS < 2, None] * np.linspace(-6, 6, 241)
    log_prior, totals, rates = stats.norm.logpdf(np.linspace(-6, 6, 241)), y.sum(axis=1), np.exp(linear)
    levels = np.array([logsumexp(log_prior + total * linear - 6 * rates, axis=1) for total in totals])
    log_joint, expected = LOG_PRIOR[SDS < 2] + levels.sum(axis=0), -gammaln(y + 1).sum()
    for (group, _), value in np.ndenumerate(y):
        others = logsumexp(log_prior + (totals[group] - value) * linear - 5 * rates, axis=1)
        expected += logsumexp(log_joint) - logsumexp(log_joint - levels[group] + others)
    model, table = R("y ~ (1 | g)", family="poisson", **PRIORS), {"y": y.ravel(), "g": np.arange(120) // 6}
    scores = [mp.fit(model, table, seed=seed).loo() for seed in range(9)]
    assert_close(np.mean([score.elpd for score in scores]), expected, np.mean([score.mcse for score in scores]) / 3)


@pytest.mark.parametrize(("formula", "groups"), [("y ~ (1 | g)", None), ("y ~ 1", "g")])
def test_score_of_an_extreme_count_is_the_ratio_of_evidences(formula, groups):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"g": np.arange(18) // 6, "y": rng.poisson(150, 18) + 20_000 * (np.arange(18) == 0)})
    fit = mp.fit(R(formula, family="poisson"), table)
    expected = fit.evidence().log - mp.fit(fit.model, table[6 if groups else 1 :]).evidence().log
    assert fit.loo(groups=groups).elpd_i.values[0] == approx(expected, abs=0.2)


def test_binary_pairs_with_a_large_sd_are_calibrated():
    model = mp.Logistic("y ~ (1 | g)", mp.Gaussian(sd=1), group_sd=mp.InverseGamma(10, 90))
    table = {"g": np.arange(80) // 2, "y": np.arange(80) % 2}
    assert mp.calibrate(model, table, 100, method="auto", n_jobs=1).verdict == "pass"


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_evidence_follows_units_beyond_single_precision(unit):
    rng = np.random.default_rng(0)
    group = np.arange(120) // 6
    y = rng.normal(size=20)[group] + rng.standard_t(4, 120)
    model = R("y ~ (1 | g)", family="student_t")
    before, after = (mp.fit(model, {"g": group, "y": y * factor}) for factor in (1, unit))
    assert after.method == "importance"
    assert_close(after.evidence().log + 120 * np.log(unit), before.evidence().log, 1.5 * before.evidence().se)
