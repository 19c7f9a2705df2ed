"""Effects, contrasts and slopes, against least squares and direct sums over rows and draws."""

import json
import re
import tracemalloc
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from conftest import REFERENCE
from pytest import approx
from scipy import stats
from scipy.optimize import brentq
from scipy.special import expit

import mmlppl as mp
from mmlppl.inference import effects
from mmlppl.inference.effects.averages import CellAverages
from mmlppl.inference.effects.expansion import PolynomialExpansion
from mmlppl.likelihoods import Likelihood

FLAT = {"prior": mp.Flat(), "noise": mp.Jeffreys()}
TAIL_PROBABILITIES = [0.055, 0.945]


def build_least_squares_oracle(matrix, y, loadings):
    """Under flat priors, a linear function of the coefficients is Student-t about its estimate."""
    coef, (rss,), *_ = np.linalg.lstsq(matrix, y)
    dof, loadings = len(y) - matrix.shape[1], np.atleast_2d(loadings)
    variances = np.einsum("ij,jk,ik->i", loadings, np.linalg.inv(matrix.T @ matrix), loadings) * rss / dof
    return stats.t(dof, loadings @ coef, np.sqrt(variances))


def assert_matches_distribution(table, oracle):
    expected = {"mean": oracle.mean(), "median": oracle.median(), "sd": oracle.std(), "p_positive": oracle.sf(0)}
    expected |= {"lower": oracle.ppf(TAIL_PROBABILITIES[0]), "upper": oracle.ppf(TAIL_PROBABILITIES[1])}
    for name in expected.keys() & set(table):
        assert table[name].to_numpy() == approx(expected[name], rel=1e-6, abs=1e-7), name


def get_weighted_nodes(fit):
    nodes = fit.posterior.exact.nodes
    return nodes, nodes["_share"]


def assert_matches_draws(row, values, shares, tolerance_sds=1e-6):
    mean = shares @ values
    sd = np.sqrt(shares @ (values - mean) ** 2)
    assert [row["mean"], row["sd"]] == approx([mean, sd], abs=tolerance_sds * sd)
    assert [shares @ (values <= row[bound]) for bound in ("lower", "upper")] == approx(TAIL_PROBABILITIES, abs=0.004)


def build_interaction_matrix(rows):
    is_b, is_c = rows.g == "b", rows.g == "c"
    return np.column_stack([np.ones(len(rows)), rows.x, rows.x**2, is_b, is_c, rows.z * is_b, rows.z * is_c, rows.z])


@pytest.fixture
def quadratic_fit(data):
    return mp.fit(mp.Regression("y ~ poly(x, 2) + g * z", **FLAT), data)


@pytest.fixture(scope="module")
def counts():
    rng = np.random.default_rng(3)
    rows = pd.DataFrame({"x": rng.uniform(1, 3, 90), "g": rng.choice(["a", "b"], 90), "n": rng.integers(2, 9, 90)})
    linear = 0.8 * rows.x - 1.6 + 0.7 * (rows.g == "b")
    return rows.assign(c=rng.poisson(rows.n * np.exp(linear)), k=rng.binomial(rows.n, expit(linear)))


def test_toothgrowth_matches_emmeans(reference):
    reference_results = json.loads((REFERENCE / "r_answers.json").read_text())["toothgrowth"]
    fit = mp.fit(mp.Regression("len ~ supp * C(dose)", **FLAT), reference("toothgrowth.csv"))
    means, contrasts = (pd.DataFrame(reference_results[name]) for name in ("means", "contrasts"))
    for actual, expected, estimates in (
        (fit.effect("supp", by="dose").table, means, means["emmean"]),
        (fit.contrast("supp", by="dose").table, contrasts, -contrasts["estimate"]),
    ):
        assert actual["dose"].tolist() == expected["dose"].astype(float).tolist()
        assert actual["mean"].to_numpy() == approx(estimates, abs=1e-6)
        assert actual["sd"].to_numpy() == approx(expected["SE"] * np.sqrt(54 / 52), abs=1e-6)


def test_linear_effects_match_least_squares(quadratic_fit, data):
    def build_oracle(loadings):
        return build_least_squares_oracle(build_interaction_matrix(data), data.y, loadings)

    a, b, c = (build_interaction_matrix(data.assign(g=level)).mean(axis=0) for level in "abc")
    assert_matches_distribution(quadratic_fit.effect("g").table, build_oracle([a, b, c]))
    contrasts = quadratic_fit.contrast("g").table
    assert list(contrasts) == ["g", "mean", "median", "sd", "lower", "upper", "p_positive"]
    assert contrasts["g"].tolist() == ["b - a", "c - a", "c - b"]
    assert_matches_distribution(contrasts, build_oracle([b - a, c - a, c - b]))
    assert_matches_distribution(quadratic_fit.slope("x").table, build_oracle([0, 1, 2 * data.x.mean(), 0, 0, 0, 0, 0]))
    assert_matches_distribution(
        quadratic_fit.slope("x", at={"x": [0, 3]}).table, build_oracle([[0, 1, 2 * x, 0, 0, 0, 0, 0] for x in (0, 3)])
    )
    assert_matches_distribution(
        quadratic_fit.slope("z", by="g").table,
        build_oracle([[0] * 5 + slope_loadings for slope_loadings in ([0, 0, 1], [1, 0, 1], [0, 1, 1])]),
    )


def test_over_selects_the_reference_rows(quadratic_fit, data):
    balanced = pd.DataFrame({"g": list("abc"), "x": data.x.mean()})
    for over, rows in ((None, data), ("balanced", balanced), (data[:5], data[:5])):
        oracle = build_least_squares_oracle(
            build_interaction_matrix(data), data.y, build_interaction_matrix(rows.assign(z=-1.5)).mean(axis=0)
        )
        assert_matches_distribution(quadratic_fit.effect("z", at={"z": -1.5}, over=over).table, oracle)


def test_levels_keep_the_models_order(data):
    fit = mp.fit(mp.Regression("y ~ C(g, reference='c') + hit + x"), data)
    assert fit.effect("g", by="hit").table[["g", "hit"]].to_numpy().tolist() == [
        [level, hit] for hit in (False, True) for level in "cab"
    ]
    assert fit.contrast("hit").table["mean"][0] == approx(fit.summary()["mean"]["coef[hit]"])
    assert fit.effect("x").table["x"].iloc[[0, -1]].tolist() == [data.x.min(), data.x.max()]


def test_codes_keep_leading_zeros(data, tmp_path):
    data.assign(g=data.g.map({"a": "01", "b": "02", "c": "10"})).to_csv(tmp_path / "rows.csv")
    table = mp.fit(mp.Regression("y ~ C(g)", **FLAT), tmp_path / "rows.csv").effect("g").table
    assert table["g"].tolist() == ["01", "02", "10"]
    assert table["mean"].to_numpy() == approx(data.groupby("g").y.mean())


@pytest.mark.parametrize(("unit", "origin"), [(1e-9, 0), (1e9, 0), (1, 1e9)])
def test_slope_scales_with_predictor_units(quadratic_fit, data, unit, origin):
    rescaled_fit = mp.fit(quadratic_fit.declared, data.assign(x=data.x * unit + origin))
    assert rescaled_fit.slope("x").table["mean"][0] * unit == approx(
        quadratic_fit.slope("x").table["mean"][0], rel=1e-5
    )


def test_the_slope_of_a_logarithm_across_decades(data):
    rows = data.assign(x=10.0 ** np.linspace(-6, 6, len(data)))
    fit = mp.fit(mp.Regression("y ~ log(x)"), rows)
    assert fit.slope("x").table["mean"][0] == approx(fit.summary()["mean"]["coef[log(x)]"] * (1 / rows.x).mean())


def test_rescaled_response_is_reported_in_original_units(data):
    unscaled, scaled = (mp.fit(mp.Regression(f"{y} ~ g + x", **FLAT), data) for y in ("y", "I(3 - y / 7)"))
    for query in (lambda fit: fit.effect("g"), lambda fit: fit.contrast("g"), lambda fit: fit.slope("x")):
        pd.testing.assert_frame_equal(query(scaled).table, query(unscaled).table, rtol=1e-6)


def test_a_logged_response_gives_medians_and_no_moments(data):
    fit = mp.fit(mp.Regression("log(y) ~ g + x", **FLAT), data)
    matrix = np.column_stack([np.ones(23), data.g == "b", data.g == "c", data.x])
    for effect, loadings in (
        (fit.contrast("g", kind="ratio"), [0, 1, 0, 0]),
        (fit.effect("g", at={"x": 2}), [1, 0, 0, 2]),
    ):
        oracle, row = build_least_squares_oracle(matrix, np.log(data.y), loadings), effect.table.iloc[0]
        assert row[["median", "lower", "upper"]].tolist() == approx(
            np.exp(oracle.ppf([0.5, *TAIL_PROBABILITIES])), rel=1e-7
        )
        assert effect.table[["mean", "sd"]].isna().all(axis=None) and "median y" in repr(effect).lower()
    oracle = build_least_squares_oracle(matrix, np.log(data.y), [0, 1, 0, 0])
    assert fit.contrast("g", kind="ratio").table["p_positive"][0] == approx(oracle.sf(0)[0], abs=1e-8)
    assert_matches_distribution(
        fit.effect("g", at={"g": "a", "x": 2}, scale="link").table,
        build_least_squares_oracle(matrix, np.log(data.y), loadings),
    )


def test_a_ratio_that_varies_by_row_is_a_ratio_of_averages(data):
    fit = mp.fit(mp.Regression("log(y) ~ g * x", prior=mp.Gaussian(sd=2), noise=0.3), data)
    coef = fit.posterior.draws["coef"]
    a, b = (np.exp(fit.model.design_matrix(data.assign(g=g)).to_numpy() @ coef.T).mean(axis=0) for g in "ab")
    assert_matches_draws(fit.contrast("g", kind="ratio").table.iloc[0], b / a, np.full(len(a), 1 / len(a)))


def test_known_scales_give_lognormal_moments(data):
    fit = mp.fit(mp.Regression("log(y) ~ 0 + g", prior=mp.Flat(), noise=0.8), data)
    log_responses = np.log(data.y).groupby(data.g)
    assert_matches_distribution(
        fit.effect("g").table, stats.lognorm(0.8 / np.sqrt(log_responses.size()), scale=np.exp(log_responses.mean()))
    )


def test_undefined_moments_are_nan(data):
    assert mp.fit(mp.Regression("y ~ g"), data).contrast("g", kind="ratio").table["mean"].isna().all()
    two_dof_slope = mp.fit(mp.Regression("y ~ x", **FLAT), data[:4]).slope("x").table.iloc[0]
    assert np.isnan(two_dof_slope["sd"]) and np.isfinite(two_dof_slope["mean"])
    slopes_across_pole = mp.fit(mp.Regression("I(1 / y) ~ x"), data).slope("x", at={"x": [2, 99]}).table
    assert slopes_across_pole[["median", "p_positive"]].isna().to_numpy().tolist() == [[False, False], [True, True]]
    separated = mp.Logistic("y ~ g", prior=mp.Gaussian(sd=5))
    fit = mp.fit(separated, {"g": list("aaabbb"), "y": [0, 0, 0, 1, 1, 1]})
    assert np.isnan(fit.contrast("g", kind="odds_ratio").table["sd"][0]) and fit.contrast("g").table["sd"][0] > 0


def test_counts_with_an_exposure(counts):
    fit = mp.fit(mp.Regression("c ~ x + g + offset(log(n))", family="poisson"), counts)
    nodes, shares = get_weighted_nodes(fit)
    intercept, slope, is_b = nodes["coef"].T
    at_a = counts.n.to_numpy()[:, None] * np.exp(intercept + np.outer(counts.x, slope))
    assert_matches_draws(fit.effect("g").table.iloc[0], at_a.mean(axis=0), shares)
    assert_matches_draws(fit.contrast("g", kind="ratio").table.iloc[0], np.exp(is_b), shares)
    assert_matches_draws(fit.slope("x", by="g").table.iloc[1], slope * np.exp(is_b) * at_a.mean(axis=0), shares)
    assert_matches_draws(fit.effect("g", at={"n": 1, "x": 0}, scale="link").table.iloc[0], intercept, shares)
    printed = re.search(r"rate ratios, with 89% intervals: x (\S+) \((\S+) to (\S+)\)", repr(fit)).groups()
    assert [shares @ (np.exp(slope) < float(ratio)) for ratio in printed] == approx(
        [0.5, *TAIL_PROBABILITIES], abs=0.02
    )
    assert fit.summary()["p_positive"].to_numpy() == approx(shares @ (nodes["coef"] > 0))


def test_binomial_probabilities_and_odds(counts):
    fit = mp.fit(mp.Regression("k ~ x + g", family="binomial", trials="n"), counts)
    nodes, shares = get_weighted_nodes(fit)
    intercept, slope, is_b = nodes["coef"].T
    a, b = (np.average(expit(intercept + np.outer(counts.x, slope) + shift), 0, counts.n) for shift in (0, is_b))
    assert_matches_draws(fit.contrast("g").table.iloc[0], b - a, shares)
    odds_ratio = fit.contrast("g", kind="odds_ratio").table.iloc[0]
    assert_matches_draws(odds_ratio, b / (1 - b) / (a / (1 - a)), shares)
    assert odds_ratio["p_positive"] == approx(shares @ (is_b > 0)) and "odds ratios" in repr(fit)


@dataclass(frozen=True, repr=False)
class DoubledPoisson(Likelihood):
    """Its mean is not the inverse of its link."""

    link, discrete = "log", True

    def distribution(self, linear):
        return stats.poisson(2 * np.exp(linear))

    def to_pymc(self, linear):
        raise NotImplementedError


def test_custom_likelihood_defines_the_mean(counts):
    means = mp.fit(mp.Regression("c ~ g", family=DoubledPoisson()), counts).effect("g").table["mean"]
    assert means.to_numpy() == approx(counts.groupby("g").c.mean(), rel=0.02)


def test_many_rows_are_expanded_accurately_and_in_little_memory(monkeypatch):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.normal(size=3000), "g": rng.choice(["a", "b"], 3000)})
    fit = mp.fit(mp.Logistic("y ~ x + g"), rows.assign(y=rng.logistic(size=3000) < 1 + 2 * rows.x), draws=256)
    nodes, shares = get_weighted_nodes(fit)
    probabilities = expit(fit.model.design_matrix(rows).to_numpy() @ nodes["coef"].T)
    expected, draw_counts, average_directly = (
        nodes["coef"][:, 1] * (probabilities * (1 - probabilities)).mean(axis=0),
        [],
        CellAverages.average_directly,
    )
    monkeypatch.setattr(
        CellAverages,
        "average_directly",
        lambda self, draws: draw_counts.append(len(draws["coef"])) or average_directly(self, draws),
    )
    assert_matches_draws(fit.slope("x").table.iloc[0], expected, shares, tolerance_sds=0.005)
    assert max(draw_counts) < 50

    monkeypatch.setattr(
        PolynomialExpansion, "evaluate_at_draws", lambda self, constant, _: constant + self.weight_deviations[0]
    )  # an inaccurate expansion must be rejected
    tracemalloc.start()
    slope, peak_bytes = fit.slope("x"), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_matches_draws(slope.table.iloc[0], expected, shares)
    assert peak_bytes < probabilities.nbytes


def test_groups_against_a_joint_gaussian(data):
    model = mp.Regression("y ~ x + (x || g)", prior=mp.Gaussian(sd=4), noise=0.5, group_sd=0.7)
    fit, levels = mp.fit(model, data), pd.get_dummies(data.g).to_numpy(float)
    matrix = np.column_stack([np.ones(23), data.x, levels, levels * data.x.to_numpy()[:, None]])
    covariance = np.linalg.inv(matrix.T @ matrix / 0.25 + np.diag([1 / 16] * 2 + [1 / 0.49] * 6))
    mean = covariance @ matrix.T @ data.y / 0.25

    def build_oracle(group_loadings, extra_variance=0.0):
        loadings = np.array([0, 1, 0, 0, 0, *group_loadings])
        return stats.norm([loadings @ mean], np.sqrt(loadings @ covariance @ loadings + extra_variance))

    assert_matches_distribution(fit.slope("x").table, build_oracle([0, 0, 0]))
    assert_matches_distribution(fit.slope("x", over="observed").table, build_oracle(levels.mean(axis=0)))
    assert_matches_distribution(fit.slope("x", over=data).table, build_oracle(levels.mean(axis=0)))
    assert_matches_distribution(fit.slope("x", by="g").table[1:2], build_oracle([0, 1, 0]))
    assert_matches_distribution(fit.slope("x", over="balanced").table, build_oracle([0, 0, 0]))
    assert_matches_distribution(fit.slope("x", over={"x": [2.0]}).table, build_oracle([0, 0, 0]))
    assert_matches_distribution(fit.slope("x", over={"x": [2.0], "g": ["new"]}).table, build_oracle([0, 0, 0], 0.49))
    assert "population of g" in repr(fit.slope("x")) and "these levels of g" in repr(fit.slope("x", over="observed"))


def test_split_plot_contrast_uses_the_plot_level_error(data):
    rows = data.assign(block=np.arange(23) % 3)
    fit = mp.fit(mp.Regression("y ~ g + (1 | block/g)"), rows)
    expected = fit.summary().loc["coef[g[T.b]]", ["mean", "sd"]].tolist()
    for over in (None, "balanced"):
        assert fit.contrast("g", over=over).table.loc[0, ["mean", "sd"]].tolist() == approx(expected)


def test_a_smooth_has_the_predictions_curve_and_its_derivative(data):
    fit, at = mp.fit(mp.Regression("y ~ s(x, by=g) + z"), data), pd.DataFrame({"x": [1.5, 3], "g": "b", "z": -2})
    options = {"at": {"x": [1.5, 3], "g": "b", "z": -2}}
    assert fit.effect("x", **options).table["lower"].to_numpy() == approx(fit.predict(at).curve_interval().lower)
    upper_mean, lower_mean = (fit.predict(at.assign(x=at.x + step)).mean for step in (1e-3, -1e-3))
    assert fit.slope("x", **options).table["mean"].to_numpy() == approx((upper_mean - lower_mean) / 2e-3, rel=1e-4)


def test_models_are_mixed_and_one_without_the_predictor_has_no_effect(data):
    models = [mp.fit(mp.Regression(formula, **FLAT), data).posterior for formula in ("y ~ x", "y ~ x + z", "y ~ g")]
    x_oracle = build_least_squares_oracle(np.column_stack([np.ones(23), data.x]), data.y, [0, 1])
    xz_oracle = build_least_squares_oracle(np.column_stack([np.ones(23), data.x, data.z]), data.y, [0, 1, 0])
    row = effects.compute_slope(list(zip(models, [5, 3, 2], strict=True)), "x").table.iloc[0]
    mean = 0.5 * x_oracle.mean() + 0.3 * xz_oracle.mean()
    second_moment = 0.5 * (x_oracle.var() + x_oracle.mean() ** 2) + 0.3 * (xz_oracle.var() + xz_oracle.mean() ** 2)
    median = brentq(lambda value: (0.5 * x_oracle.cdf(value) + 0.3 * xz_oracle.cdf(value) + 0.2 - 0.5)[0], 0, 5)
    assert row[["mean", "sd", "median"]].tolist() == approx(
        [*mean, *np.sqrt(second_moment - mean**2), median], rel=1e-6
    )
    assert row["lower"] == 0 and row["p_positive"] == approx(0.8, abs=1e-4)


def test_multi_output_contrast_matches_single_output(data):
    joint_table = mp.fit(mp.Regression("y + z ~ g + x"), data).contrast("g").table
    single_table = mp.fit(mp.Regression("z ~ g + x"), data).contrast("g").table
    assert joint_table.loc[joint_table["output"] == "z", "upper"].to_numpy() == approx(single_table["upper"], rel=1e-6)


@pytest.mark.parametrize("model", [mp.Regression("c ~ x + g"), mp.Regression("c ~ x + g", family="poisson")])
def test_a_loaded_fit_needs_over(model, counts, tmp_path):
    fit = mp.fit(model, counts)
    fit.save(tmp_path / "fit.nc")
    loaded = mp.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.effect("x", over=counts).table, fit.effect("x").table)
    pd.testing.assert_frame_equal(loaded.effect("x", over="balanced").table, fit.effect("x", over="balanced").table)
    for over in (None, "balanced"):
        with pytest.raises(mp.DataError, match="over="):
            loaded.contrast("g", over=over)
    assert loaded.critique().verdict == "inconclusive" and "try mp.fit" not in repr(loaded)


@pytest.mark.parametrize(
    ("method_name", "arguments", "message"),
    [
        ("effect", {"name": "X"}, "Did you mean 'x'"),
        ("effect", {"name": "x", "by": "y"}, "by must name a predictor"),
        ("effect", {"name": "x", "by": "x"}, "write at="),
        ("effect", {"name": "x", "at": [1]}, "at must map"),
        ("effect", {"name": "x", "at": {"g": "d"}}, "not a level"),
        ("effect", {"name": "x", "at": {"z": np.nan}}, "finite numbers"),
        ("effect", {"name": "x", "at": {"z": []}}, "a value or a list"),
        ("effect", {"name": "x", "at": {"z": range(999)}}, "the limit is"),
        ("effect", {"name": "x", "over": "equal"}, 'over must be "balanced"'),
        ("effect", {"name": "x", "over": {"g": ["a"]}}, "over has no column 'z'"),
        ("effect", {"name": "x", "over": {"g": ["d"], "z": [1]}}, "level 'd'"),
        ("effect", {"name": "x", "over": {"g": [], "z": []}}, "no rows"),
        ("effect", {"name": "x", "scale": "log"}, "scale must be"),
        ("contrast", {"name": "x"}, "slope"),
        ("contrast", {"name": "g", "at": {"g": "a"}}, "two values"),
        ("contrast", {"name": "g", "kind": "odds_ratio"}, "binary or binomial"),
        ("slope", {"name": "g"}, "contrast"),
    ],
)
def test_invalid_query_raises(quadratic_fit, method_name, arguments, message):
    with pytest.raises((mp.ModelError, mp.DataError), match=message):
        getattr(quadratic_fit, method_name)(**arguments)


def test_slope_rejects_a_discontinuity_and_accepts_a_hinge(data):
    with pytest.raises(mp.ModelError, match="jumps"):
        mp.fit(mp.Regression("y ~ x + I(x > 2)"), data).slope("x", at={"x": 2})
    hinged = mp.fit(mp.Regression("y ~ I((x > 2) * (x - 2))"), data)
    assert hinged.slope("x").table["mean"][0] == approx(hinged.summary()["mean"].iloc[1] * (data.x > 2).mean())
    with pytest.raises(mp.ModelError, match="needs a Regression"):
        mp.fit(mp.Proportion("hit"), data).effect("x")


def test_p_positive_matches_student_t_survival(data):
    fit = mp.fit(mp.Regression("y ~ z + hit", **FLAT), data)
    oracle = build_least_squares_oracle(np.column_stack([np.ones(23), data.z, data.hit]), data.y, np.eye(3))
    assert fit.summary().columns[-1] == "p_positive"
    assert fit.summary()["p_positive"][:3].to_numpy() == approx(oracle.sf(0), abs=1e-8)


def test_r2_against_refits_and_draws(data, counts):
    poisson = mp.Regression("c ~ x + offset(log(n))", family="poisson")
    for model, rows, tolerance in (
        (mp.Regression("y ~ x + g", mp.Gaussian(sd=3)), data, 1e-5),
        (poisson, counts[:20], 0.01),
    ):
        fit = mp.fit(model, rows)
        y, r2 = fit.observed.values, fit.r2()
        loo_predictions = [mp.fit(fit.model, rows.drop(i)).predict(rows.loc[[i]]).mean[0] for i in rows.index]
        assert r2.loo == approx(1 - np.var(y - loo_predictions) / y.var(), abs=tolerance)
        fitted = fit.model.design_matrix(rows).to_numpy() @ fit.posterior.draws["coef"].T
        fitted = np.exp(fitted) * rows.n.to_numpy()[:, None] if model is poisson else fitted
        r2_draws = fitted.var(axis=0) / (fitted.var(axis=0) + (y[:, None] - fitted).var(axis=0))
        assert [r2.mean, r2.sd] == approx([r2_draws.mean(), r2_draws.std()], abs=tolerance)
    assert np.isnan(mp.fit(mp.Regression("y ~ g", **FLAT), data[:20]).r2().loo)  # only one row has the level c


def test_several_new_groups_against_a_joint_gaussian(data):
    """Oracle: each new level adds its own independent slope, weighted by its share of the rows."""
    fit = mp.fit(mp.Regression("y ~ x + (x || g)", prior=mp.Gaussian(sd=4), noise=0.5, group_sd=0.7), data)
    levels = pd.get_dummies(data.g).to_numpy(float)
    matrix = np.column_stack([np.ones(23), data.x, levels, levels * data.x.to_numpy()[:, None]])
    covariance = np.linalg.inv(matrix.T @ matrix / 0.25 + np.diag([1 / 16] * 2 + [1 / 0.49] * 6))
    mean, loadings = covariance @ matrix.T @ data.y / 0.25, np.array([0, 1, 0, 0, 0, 0.25, 0, 0])
    sd = np.sqrt(loadings @ covariance @ loadings + 0.49 * (0.5**2 + 0.25**2))

    over = {"x": [1.0, 2.0, 3.0, 4.0], "g": ["a", "p", "p", "q"]}
    slope = fit.slope("x", over=over).table.iloc[0]
    assert slope["mean"] == approx(loadings @ mean, abs=4 * sd / np.sqrt(4000))
    assert slope["sd"] == approx(sd, rel=4 / np.sqrt(2 * 4000))
    assert fit.slope("x", over=over).table.iloc[0].equals(slope) and len(fit.groups()) == 6


def test_several_new_groups_under_a_link_against_simulation():
    """Oracle: at each draw, new levels from SciPy's bivariate normal. Intercepts and slopes are strongly correlated."""
    rng = np.random.default_rng(2)
    g, x, group_effects = np.arange(300) % 15, rng.uniform(0, 2, 300), rng.normal(size=15)
    rows = {"g": g, "x": x, "y": rng.poisson(np.exp(2 + group_effects[g] * (0.5 - 0.3 * x)))}
    fit = mp.fit(mp.Regression("y ~ x + (x | g)", family="poisson"), rows, draws=4000)
    draws, simulated = fit.idata.posterior.to_dataset().stack(sample=("chain", "draw")), []
    for coef, sds, (r,) in zip(*(draws[name].values.T for name in ("coef", "group_sd", "group_corr")), strict=True):
        lines = rng.multivariate_normal(coef, np.outer(sds, sds) * [[1, r], [r, 1]], 3)
        simulated.append(np.exp(lines @ [1, 1.5]).mean())
    effect = fit.effect("x", at={"x": 1.5}, over={"g": [100, 101, 102]}).table.iloc[0]
    cdf = [np.mean(np.array(simulated) < effect[name]) for name in ("lower", "median", "upper")]
    assert cdf == approx([0.055, 0.5, 0.945], abs=0.035)


def test_too_many_new_groups_raise(data):
    fit = mp.fit(mp.Regression("y ~ x + (1 | g)", noise=0.5, group_sd=0.7), data)
    with pytest.raises(mp.DataError, match='20,000 levels.*over="balanced"'):
        fit.effect("x", at={"x": 2}, over={"g": np.arange(20_000)})


def test_numerically_equal_codes_remain_distinct_levels(data, tmp_path):
    data.assign(g=data.g.map({"a": "1.1", "b": "1.10", "c": "1.2"})).to_csv(tmp_path / "rows.csv", index=False)
    by_codes, by_letters = (
        mp.fit(mp.Regression("y ~ x + C(g)", **FLAT), source) for source in (tmp_path / "rows.csv", data)
    )
    pd.testing.assert_frame_equal(by_codes.effect("x").table, by_letters.effect("x").table)
