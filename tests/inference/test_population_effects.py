"""Effects average over the population of groups and over trials, and are reported only for estimable cells."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import integrate, stats
from scipy.special import expit

import mmlppl as mp
from mmlppl.likelihoods.links import LINKS

STATISTICS = ["mean", "sd", "lower", "upper"]


@pytest.fixture(scope="module")
def clustered():
    rng = np.random.default_rng(1)
    group, x = np.repeat(np.arange(14), 12), rng.choice([-1.0, 0.0, 2.0], 168)
    linear = rng.normal(0.3, 1.0, 14)[group] + rng.normal(0.4, 0.3, 14)[group] * x
    responses = {"hit": rng.binomial(1, expit(linear)), "count": rng.poisson(np.exp(linear / 2))}
    return pd.DataFrame({"g": group, "x": x, "size": np.exp(rng.normal(linear, 0.3)), **responses})


@given(st.floats(-14, 14), st.floats(0.01, 12))
def test_logistic_normal_integral_matches_adaptive_quadrature(mean, sd):
    def compute_integrand(deviate):
        return expit(-abs(mean) + sd * deviate) * stats.norm.pdf(deviate)

    smaller_tail = integrate.quad(compute_integrand, -12, 12, epsabs=0, points=[min(abs(mean) / sd, 11)])[0]
    actual = LINKS["logit"].integrate_inverse(np.array([[mean]]), np.array([[sd**2]])).item()
    assert (actual if mean < 0 else 1 - actual) == approx(smaller_tail, rel=2e-3)


@pytest.mark.parametrize(("response", "family", "inverse"), [("hit", "bernoulli", expit), ("count", "poisson", np.exp)])
def test_effect_under_a_link_integrates_correlated_group_effects(clustered, response, family, inverse):
    """Oracle: a product Gauss-Hermite rule over each draw's intercept and slope."""
    fit = mp.fit(mp.Regression(f"{response} ~ x + (x | g)", family=family), clustered)
    draws = {name: array.values.reshape(4000, -1).T for name, array in fit.idata["posterior"].data_vars.items()}
    (intercept, slope), (intercept_sd, slope_sd), (correlation,) = (
        draws[key] for key in ("coef", "group_sd", "group_corr")
    )
    nodes, weights = np.polynomial.hermite_e.hermegauss(20)
    first, second = nodes[:, None, None], nodes[:, None]
    slope_effect = slope_sd * (correlation * first + np.sqrt(1 - correlation**2) * second)

    def compute_mean(x):
        values = inverse(intercept + intercept_sd * first + (slope + slope_effect) * x)
        return np.einsum("i,j,ijd->d", weights, weights, values) / weights.sum() ** 2

    expected_slope = np.mean([(compute_mean(x + 1e-4) - compute_mean(x - 1e-4)) / 2e-4 for x in (-1, 2)], axis=0)
    cases = [(fit.effect("x", at={"x": 2}), compute_mean(2)), (fit.slope("x", over={"x": [-1, 2]}), expected_slope)]
    for result, expected in cases:
        quantiles = np.quantile(expected, [0.055, 0.5, 0.945])
        assert result.table.loc[0, ["lower", "median", "upper"]].tolist() == approx(
            quantiles, abs=0.03 * np.ptp(quantiles)
        )
    at_zero_effects = fit.effect("x", at={"x": 2}, over="balanced").table.loc[0, "median"]
    assert abs(at_zero_effects - np.median(compute_mean(2))) > 0.1 * stats.iqr(compute_mean(2))


def test_transformed_response_has_the_median_of_a_new_group(clustered):
    fit = mp.fit(mp.Regression("log(size) ~ x + (1 | g)"), clustered)
    expected = fit.predict({"x": [2.0], "g": ["new"]}).quantile(0.5)
    assert fit.effect("x", at={"x": 2}).table["median"].to_numpy() == approx(expected, rel=0.01)


def test_queried_grouping_keeps_its_effects_while_another_is_integrated(clustered):
    table = clustered.assign(rater=np.arange(168) % 4)
    fit = mp.fit(mp.Regression("count ~ (1 | g) + (1 | rater)", family="poisson", group_sd=0.6), table)
    at_zero_effects = fit.effect("g", over="balanced").table["mean"]
    assert fit.effect("g").table["mean"].to_numpy() == approx(at_zero_effects * np.exp(0.6**2 / 2))


def test_plot_of_many_rows_shows_the_population_interval():
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(8), 250)
    table = pd.DataFrame({"g": group, "arm": np.resize(["a", "b"], 2000), "z": rng.normal(size=2000)})
    table["y"] = np.exp(rng.normal(rng.normal(size=8)[group]))
    fit = mp.fit(mp.Regression("log(y) ~ arm + z + (1 | g)"), table)
    bars = fit.plot("arm").axes[0].collections[0].get_segments()
    assert np.array(bars)[:, :, 1] == approx(fit.effect("arm").table[["lower", "upper"]].to_numpy(), rel=0.01)


@pytest.mark.parametrize("formula", ["y ~ arm + dose", "y ~ arm * dose"])
def test_aggregated_and_expanded_trials_agree(formula):
    cells = pd.DataFrame({"arm": list("ababab"), "dose": [0, 0, 1, 1, 3, 3], "n": [300, 260, 30, 40, 12, 0]})
    cells["y"] = [15, 30, 9, 18, 9, 0]
    trials = cells.loc[cells.index.repeat(cells.n)]
    trials["y"] = (trials.groupby(level=0).cumcount() < trials.y).astype(int)
    fits = mp.fit(mp.Regression(formula, family="binomial", trials="n"), cells), mp.fit(mp.Logistic(formula), trials)
    for query in (
        lambda fit: fit.contrast("arm"),
        lambda fit: fit.effect("arm", over="balanced"),
        lambda fit: fit.slope("dose", by="arm"),
    ):
        aggregated, expanded = (query(fit).table for fit in fits)
        assert (aggregated[STATISTICS] - expanded[STATISTICS]).abs().div(expanded["sd"], axis=0).max(axis=None) < 0.1
    assert fits[0].r2().mean == approx(fits[1].r2().mean, abs=0.002)


def test_weights_count_as_repeated_rows():
    rng = np.random.default_rng(2)
    table = pd.DataFrame({"x": rng.normal(size=30), "z": np.sort(rng.normal(size=30)), "w": np.arange(30) // 4 + 1})
    table["y"] = rng.normal(table.x * table.z)
    options = {"prior": mp.Flat(), "noise": 0.7}
    weighted = mp.fit(mp.Regression("y ~ x * z", weights="w", **options), table)
    repeated = mp.fit(mp.Regression("y ~ x * z", **options), table.loc[table.index.repeat(table.w)])
    for arguments in ({}, {"by": "z"}, {"over": "balanced"}):
        pd.testing.assert_frame_equal(weighted.slope("x", **arguments).table, repeated.slope("x", **arguments).table)
    pd.testing.assert_frame_equal(weighted.slope("x", over=table).table, repeated.slope("x").table)


def test_r2_matches_weighted_least_squares():
    rng = np.random.default_rng(3)
    x, weights = rng.normal(size=300), np.resize([50, 0.02], 300)
    y = rng.normal(x, weights**-0.5)
    matrix = np.column_stack([np.ones(300), x]) * np.sqrt(weights)[:, None]
    hat = matrix @ np.linalg.pinv(matrix)
    residuals, total = (np.eye(300) - hat) @ (y * np.sqrt(weights)), weights @ (y - np.average(y, weights=weights)) ** 2
    r2 = mp.fit(mp.Regression("y ~ x", mp.Flat(), weights="w"), {"x": x, "y": y, "w": weights}).r2()
    assert r2.mean == approx(1 - residuals @ residuals / total, abs=0.002)
    assert r2.loo == approx(1 - ((residuals / (1 - np.diag(hat))) ** 2).sum() / total, abs=1e-4)


@pytest.fixture(scope="module")
def incomplete():
    """No row has a = q with b = v."""
    rng = np.random.default_rng(4)
    table = pd.DataFrame({"a": list("ppq") * 20, "b": list("uvu") * 20, "x": rng.normal(size=60)})
    return table.assign(y=rng.poisson(4, 60), double=2 * table.x + 1)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_empty_cell_is_withheld_with_the_reason(incomplete, family, tmp_path):
    fit = mp.fit(mp.Regression("y ~ a * b + x", family=family), incomplete)
    fit.save(tmp_path / "fit.nc")
    for source, over in ((fit, None), (mp.load(tmp_path / "fit.nc"), incomplete)):
        result = source.contrast("a", by="b", over=over)
        assert result.table[[*STATISTICS, "p_positive"]].isna().all(axis=1).tolist() == [False, True]
        assert "not estimable" in repr(result) and "infinite" not in repr(result)
    assert fit.effect("a", by="b").table["median"].isna().tolist() == [False, False, False, True]
    assert fit.contrast("a").table["median"].isna().all()
    assert fit.slope("x").table["median"].notna().all()
    assert fit.slope("x", by=["a", "b"]).table["median"].isna().sum() == (family == "poisson")
    fit.report(tmp_path / "fit.html")
    assert "combination of levels that has no rows" in (tmp_path / "fit.html").read_text()


def test_additive_model_extrapolates_to_an_empty_cell(incomplete):
    result = mp.fit(mp.Regression("y ~ a + b"), incomplete).contrast("a", by="b")
    assert result.table["median"].notna().all() and "extrapolation" in repr(result)


def test_cell_without_trials_is_empty():
    cells = {"a": list("pqpq"), "b": list("uuvv"), "y": [5, 9, 7, 0], "n": [40, 40, 40, 0]}
    fit = mp.fit(mp.Regression("y ~ a * b", family="binomial", trials="n"), cells)
    assert fit.contrast("a", by="b").table["median"].isna().tolist() == [False, True]


def test_collinear_slope_is_withheld_but_bases_and_wide_designs_are_not(incomplete):
    collinear = mp.fit(mp.Regression("y ~ x + double + a"), incomplete)
    assert collinear.slope("x").table["median"].isna().all() and collinear.contrast("a").table["median"].notna().all()
    curve = mp.fit(mp.Regression("y ~ rbf(x, 9)", mp.Gaussian(sd=1), noise=1), incomplete[:4])
    assert curve.effect("x").table["median"].notna().all()
    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(6, 10))).add_prefix("x")
    assert mp.fit(mp.Regression("x0 ~ .", mp.Gaussian(sd=1), noise=1), wide).slope("x1").table["median"].notna().all()


@pytest.mark.parametrize(("response", "family"), [("y", "poisson"), ("log(y + 1)", "gaussian"), ("y", "gaussian")])
def test_inestimable_rows_cancel_only_in_a_linear_average(response, family):
    """``u`` is 1 wherever a = p, and averages 1 overall."""
    table = pd.DataFrame({"a": list("pq") * 30, "u": np.tile([1.0, 0, 1, 1, 1, 2], 10)})
    table["y"] = np.random.default_rng(0).poisson(4, 60)
    fit = mp.fit(mp.Regression(f"{response} ~ a * u", family=family), table)
    is_linear = (response, family) == ("y", "gaussian")
    assert fit.contrast("a").is_inestimable.tolist() == [not is_linear]
    assert fit.effect("a").is_inestimable.tolist() == [not is_linear, False]
    assert not fit.contrast("a", at={"u": 1}).is_inestimable.any()


@pytest.mark.parametrize(("response", "family"), [("y", "poisson"), ("log(y)", "gaussian")])
def test_ratio_that_is_constant_over_empty_cells_is_estimable(incomplete, response, family):
    """Oracle: the ratio is exp(coefficient) in every cell."""
    table = incomplete.assign(c=list("mn") * 30, y=incomplete.y + 1)
    fit = mp.fit(mp.Regression(f"{response} ~ a * b + c", family=family), table)
    expected = np.exp(fit.summary().loc["coef[c[T.n]]", "mean"])
    for over in (None, "balanced"):
        assert fit.contrast("c", kind="ratio", over=over).table["median"].item() == approx(expected, rel=0.01)
        assert fit.contrast("a", kind="ratio", over=over).is_inestimable.all()
    assert fit.contrast("c", over="balanced").is_inestimable.all()
    assert fit.contrast("a", by="b", kind="ratio").is_inestimable.tolist() == [False, True]


def simulate_counts(group_count, group_sd):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(group_count), 8)
    means = np.exp(rng.normal(2, group_sd, group_count))[group]
    return pd.DataFrame({"g": group, "arm": np.resize(["a", "b"], len(group)), "y": rng.poisson(means)})


@pytest.mark.parametrize("seed", range(3))
def test_population_mean_is_withheld_if_the_tail_of_group_sd_dominates(seed):
    model = mp.Regression("y ~ arm + (1 | g)", family="poisson")
    few, many = (mp.fit(model, simulate_counts(*arguments), seed=seed) for arguments in ((4, 0.1), (60, 1.0)))
    for result in (few.effect("arm"), few.contrast("arm")):
        assert result.table[["mean", "sd"]].isna().all(axis=None) and "too heavy" in repr(result)
    for result in (few.contrast("arm", kind="ratio"), few.effect("g"), few.effect("arm", scale="link")):
        assert result.table.notna().all(axis=None)
    posterior = many.idata["posterior"]
    expected = np.exp(posterior["coef"].values[..., 0] + posterior["group_sd"].values[..., 0] ** 2 / 2)
    assert many.effect("arm").table.loc[0, ["mean", "sd"]].tolist() == approx(
        [expected.mean(), expected.std()], rel=0.1
    )


def test_population_mean_exists_under_a_light_tailed_prior():
    fit = mp.fit(
        mp.Regression("y ~ arm + (1 | g)", family="poisson", group_sd=mp.HalfNormal(0.3)), simulate_counts(4, 0.1)
    )
    assert fit.effect("arm").table.notna().all(axis=None)


def test_nested_level_needs_its_parent(clustered):
    fit = mp.fit(mp.Regression("x ~ (1 | g / hit)"), clustered)
    for query in (fit.effect, fit.contrast):
        with pytest.raises(mp.ModelError, match="by='g'"):
            query("hit")
    assert fit.effect("hit", by="g").table["mean"].nunique() > 14 == fit.effect("g").table["mean"].nunique()


def test_constant_slope_of_a_loaded_fit_needs_no_rows(clustered, tmp_path):
    fit = mp.fit(mp.Regression("size ~ x + C(hit) + count + I(count**2) + (1 | g)"), clustered)
    fit.save(tmp_path / "fit.nc")
    loaded = mp.load(tmp_path / "fit.nc")
    expected = fit.summary().loc["coef[x]", ["mean", "sd"]].tolist()
    assert loaded.slope("x").table.loc[0, ["mean", "sd"]].tolist() == approx(expected, rel=1e-3)
    assert "row" not in loaded.slope("x").averaging
    with pytest.raises(mp.DataError, match="over= is required"):
        loaded.slope("count")
