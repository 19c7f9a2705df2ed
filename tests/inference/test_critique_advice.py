"""The critique's suggestions: which term each names, and where following them ends."""

import numpy as np
import pandas as pd
import pytest
from advice import SCENARIOS, compute_peak, evaluate_advice, run_suggestion, simulate_effects, simulate_tables
from pytest import approx
from scipy import stats

import mmlppl as mp
from mmlppl.inference.critique import critique

SCORE_TOLERANCE = 0.03
"""In nats per row: the cost of a noise sd that is 20% too large."""
LOOP_SCENARIOS = [name for name in SCENARIOS if name != "bernoulli slope"]  # its final model takes 10 s to fit


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture
def table():
    """The columns x, z, arm, subject and item, in 400 rows."""
    return simulate_tables(SCENARIOS["peak"], 0)[0].drop(columns="y")


def fit_and_critique(formula, data, **options):
    return mp.fit(mp.Regression(formula, **options), data).critique()


@pytest.mark.parametrize("name", LOOP_SCENARIOS)
def test_following_the_advice_predicts_as_well_as_the_reference_model(name):
    outcome = evaluate_advice(SCENARIOS[name], seed=0)
    assert outcome.verdict == "pass"
    assert outcome.final_score > outcome.initial_score
    assert outcome.final_score > outcome.reference_score - SCORE_TOLERANCE


def test_a_missing_slope_is_found_in_a_binary_response():
    scenario = SCENARIOS["bernoulli slope"]
    report = fit_and_critique(scenario.initial_formula, simulate_tables(scenario, 0)[0], family="bernoulli")
    assert scenario.reference_formula in report.next_models[0]


def test_the_slope_test_is_the_f_test_of_separate_slopes():
    """With two values of x and equal leverages, the sandwich variance equals the pooled variance."""
    rng, subject, x = np.random.default_rng(0), np.repeat(np.arange(10), 8), np.resize([-1.0, 1.0], 80)
    data = pd.DataFrame({"x": x, "subject": subject, "y": rng.normal(rng.normal(0, 0.5, 10)[subject] * x)})
    report = fit_and_critique("y ~ x + (1 | subject)", data, prior=mp.Gaussian(sd=1e3), noise=1, group_sd=1e3)
    intercepts = np.eye(10)[subject]
    common_rss, separate_rss = (
        np.linalg.lstsq(np.column_stack([intercepts, slopes]), data.y)[1][0] for slopes in (x, intercepts * x[:, None])
    )
    expected = stats.f.sf((common_rss - separate_rss) / 9 / (separate_rss / 60), 9, 60)
    assert report.table.at["group slopes", "p_value"] == approx(expected, rel=1e-3)


def test_the_interaction_test_is_the_two_way_analysis_of_variance(rng):
    data = pd.DataFrame({"a": np.repeat(list("pqr"), 20), "b": np.resize(list("uv"), 60)})
    data["y"] = rng.normal(1.5 * ((data.a == "p") & (data.b == "u")))
    report = fit_and_critique("y ~ a + b", data, prior=mp.Flat(), noise=mp.Jeffreys())
    additive_rss = np.linalg.lstsq(pd.get_dummies(data[["a", "b"]], dtype=float).iloc[:, :-1], data.y)[1][0]
    cell_rss = ((data.y - data.groupby(["a", "b"]).y.transform("mean")) ** 2).sum()
    expected = stats.f.sf((additive_rss - cell_rss) / 2 / (cell_rss / 54), 2, 54)
    assert report.table.at["interactions", "p_value"] == approx(expected)


@pytest.mark.parametrize(
    ("terms", "predictor", "expected_terms"),
    [
        ("x + z + (1+x|subject)", "z", "x + z + (1+x + z |subject)"),
        ("x + z + (x || subject)", "z", "x + z + (x + z || subject)"),
        ("log(w) + (1 | subject)", "z", "log(w) + (log(w) | subject)"),
        ("z + (1 | subject/arm)", "z", "z + (1 | subject/arm) + (0 + z | subject)"),
        ("C(dose) + (1 | subject)", "dose", "C(dose) + (1 | subject) + (1 | subject:dose)"),
    ],
)
def test_a_slope_is_added_to_any_form_of_group_term(table, rng, terms, predictor, expected_terms):
    data = table.assign(w=np.exp(table.z / 2), dose=rng.integers(5, size=len(table)))
    slopes = simulate_effects(data.subject, rng) * data[predictor]
    data = data.assign(y=rng.normal(simulate_effects(data.subject, rng) + slopes))
    code = fit_and_critique(f"y ~ {terms}", data).next_models[0]
    assert code == f'mp.fit(mp.Regression("y ~ {expected_terms}"), data)'


def test_missing_slopes_rank_before_the_autocorrelation_that_they_cause(rng):
    data = pd.DataFrame({"subject": np.repeat(np.arange(18), 10), "day": np.resize(np.arange(10), 180)})
    data["y"] = rng.normal(simulate_effects(data.subject, rng) + simulate_effects(data.subject, rng, 0.4) * data.day)
    report = fit_and_critique("y ~ day + (1 | subject)", data)
    assert report.table.at["row order", "found"] and "(day | subject)" in report.next_models[0]


@pytest.mark.parametrize("options", [{"family": "student_t"}, {"noise": "~ s(x)"}])
def test_a_peak_is_found_after_a_noise_model_has_absorbed_it(table, rng, options):
    data = table.assign(y=rng.normal(5 * compute_peak(table.x, 0.02), 0.3))
    report = fit_and_critique("y ~ x", data, **options)
    assert report.table.index[0] == "curvature" and report.verdict == "fail"


def test_a_peak_in_sorted_rows_is_not_reported_as_autocorrelation(table, rng):
    data = table.assign(y=rng.normal(5 * compute_peak(table.x), 0.3)).sort_values("x")
    assert "rbf(x" in fit_and_critique("y ~ x", data).next_models[0]


def test_a_suggested_peak_keeps_its_precision_far_from_the_origin(table, rng):
    data = pd.DataFrame({"the time": table.x - 1e7, "y": rng.normal(5 * compute_peak(table.x), 0.3)})
    fit = run_suggestion(fit_and_critique("y ~ `the time`", data).next_models[0], data)
    assert fit.predict({"the time": [0.5 - 1e7]}).mean == approx([5], abs=0.5)


def test_more_knots_keep_a_smooths_argument_and_factor(table, rng):
    data = table.assign(y=rng.normal(np.sin(20 * table.x), 0.3))
    code = fit_and_critique("y ~ s(log(x+1),by=arm,k=4)", data).next_models[0]
    assert '"y ~ s(log(x + 1), k=32, by=arm)"' in code


@pytest.mark.parametrize(
    "simulate_noise",
    [
        lambda data, rng: rng.standard_t(2.5, len(data)),
        lambda data, rng: rng.normal(0, np.exp(0.7 * data.z)),
        lambda data, rng: rng.normal(15.0 * (data.z == data.z.max())),
    ],
    ids=["heavy tails", "uneven noise", "outlier of high leverage"],
)
def test_a_fault_of_the_noise_is_not_reported_as_a_missing_term(table, rng, simulate_noise):
    data = table.drop(columns="item")
    mean_checks, alarm_count = ["curvature", "interactions", "group slopes"], 0
    for _ in range(8):
        y = data.x + simulate_effects(data.subject, rng) + simulate_noise(data, rng)
        report = fit_and_critique("y ~ x + z + (1 | subject)", data.assign(y=y))
        assert report.verdict == "fail"
        alarm_count += report.table["found"][mean_checks].any()
    assert alarm_count <= 1


@pytest.mark.parametrize(("step", "sd"), [(1, 0.3), (1, 0.6), (1, 1.0), (5, 2.0), (0.1, 0.04)])
def test_rounded_gaussian_data_have_no_heavy_tails(rng, step, sd):
    report = fit_and_critique("y ~ 1", {"y": np.round(rng.normal(200, sd, 2000) / step) * step})
    expected = [f'mp.fit(mp.Regression("y ~ 1", rounded={step}), data)'] if step > 2 * sd else []
    assert report.next_models == expected


def test_rounded_values_that_reach_zero_are_not_reported_as_counts(rng):
    report = fit_and_critique("y ~ 1", {"y": np.round(rng.normal(0.9, 0.35, 1000))})
    assert report.next_models == ['mp.fit(mp.Regression("y ~ 1", rounded=1), data)']


def test_small_counts_are_not_reported_as_rounding(rng):
    report = fit_and_critique("y ~ 1", {"y": rng.poisson(0.15, 1000)})
    assert report.table.at["rounding", "size"] > 2 and not report.table.at["rounding", "found"]
    assert "negative_binomial" in report.next_models[0]


def test_rounding_does_not_hide_heavy_tails(rng):
    assert "student_t" in fit_and_critique("y ~ 1", {"y": np.round(200 + rng.standard_t(3, 500))}).next_models[0]


@pytest.mark.parametrize("has_source", [True, False])
@pytest.mark.parametrize(
    "index",
    [range(60), range(770_000, 770_060), [f"patient {number}" for number in range(60)], [770_000] * 60],
    ids=["default", "integers", "strings", "duplicates"],
)
def test_suggested_code_drops_the_right_row_without_its_index_label(rng, index, has_source):
    x = rng.uniform(size=60)
    y = rng.normal(x, 0.1)
    x[30], y[4] = 12, np.nan
    data = pd.DataFrame({"x": x, "y": y}, index)
    posterior = mp.fit(mp.Regression("y ~ x"), data, missing="drop").posterior
    report = critique(posterior, data if has_source else None)
    code = next(
        code for code, finding in zip(report.next_models, report.findings, strict=True) if "leans on" in finding
    )
    assert "patient" not in code and "770" not in code
    refit = run_suggestion(code, data)
    assert refit.n_rows == 58 and refit.problem.table.get_numbers("x").max() < 1
