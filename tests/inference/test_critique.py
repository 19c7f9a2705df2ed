import sys

import numpy as np
import pandas as pd
import pytest
from advice import run_suggestion
from misfits import (
    CORRECT_MODELS,
    LINEAR_MODEL,
    MISFITS,
    simulate_autocorrelation,
    simulate_correct_model,
    simulate_curvature,
    simulate_ignored_groups,
    simulate_outlier,
    simulate_overdispersion,
    simulate_predictors,
    simulate_uneven_noise,
)
from oracles import ones_and
from pytest import approx
from scipy import sparse, stats

import mmlppl as mp
from mmlppl.inference.critique import critique
from mmlppl.inference.critique import residuals as residuals_module
from mmlppl.inference.critique.residuals import Residuals
from mmlppl.tables.reading import coerce_table


def fit_and_critique(model, data):
    return mp.fit(model, data).critique()


def compute_residuals(model, data):
    fit = mp.fit(model, data)
    return Residuals(fit.problem, fit.posterior)


def get_failed_checks(report):
    return report.table.index[report.table["found"]].tolist()


def test_gaussian_residuals_are_those_of_the_marginal_distribution(data):
    """Oracle: y ~ N(0, Σ) gives a row's standardised LOO residual as (Σ⁻¹y)ᵢ / √(Σ⁻¹)ᵢᵢ."""
    data = data.assign(w=np.linspace(0.5, 3, 23), h=list("pqrs") * 5 + list("pqr"))
    model = mp.Regression("y ~ x + (1 | g) + (1 | h)", mp.Gaussian(sd=3), noise=0.6, group_sd=0.8, weights="w")
    design, levels = ones_and(data.x), pd.get_dummies(data[["g", "h"]]).to_numpy(float)
    precision = np.linalg.inv(9 * design @ design.T + 0.64 * levels @ levels.T + np.diag(0.36 / data.w))
    residuals = compute_residuals(model, data)
    assert residuals.scores == approx(precision @ data.y / np.sqrt(np.diag(precision)))
    sds = 0.6 / np.sqrt(data.w.to_numpy())
    assert residuals.hat.residualize(np.eye(23)) == approx(precision * np.outer(sds, sds), abs=1e-9)


def test_gaussian_residuals_are_exact_with_more_columns_than_rows():
    rng = np.random.default_rng(0)
    design, y = rng.normal(size=(30, 45)), rng.normal(0, 2, 30)
    data = pd.DataFrame(design).add_prefix("x").assign(y=y)
    residuals = compute_residuals(mp.Regression("y ~ .", mp.Gaussian(sd=0.2), mp.Gaussian(sd=50), noise=1.3), data)
    precision = np.linalg.inv(2500 + 0.04 * design @ design.T + 1.69 * np.eye(30))
    assert residuals.scores == approx(precision @ y / np.sqrt(np.diag(precision)))
    assert residuals.hat.residualize(np.eye(30)) == approx(1.69 * precision, abs=1e-9)
    pairs = np.eye(29, 30) + np.eye(29, 30, 1)
    quadratic_forms = residuals.hat.compute_quadratic_forms(sparse.csr_array(pairs))
    assert quadratic_forms == approx(2 - 1.69 * np.diag(pairs @ precision @ pairs.T))


def test_printing_a_fit_skips_a_slow_critique(monkeypatch):
    data = {"x": range(40), "y": [(x - 20) ** 2 + 30 * (x * x % 7) - 200 for x in range(40)]}
    assert "s(x)" in repr(mp.fit(mp.Regression("y ~ x"), data))
    monkeypatch.setattr(sys.modules["mmlppl.inference.critique.result"], "_MAX_QUICK_MULTIPLICATION_COUNT", 100)
    fit = mp.fit(mp.Regression("y ~ x"), data)
    assert "s(x)" not in repr(fit) and "call .critique()" in repr(fit)
    assert fit.critique().verdict == "fail"


def test_non_gaussian_residuals_are_close_to_those_of_refits():
    _, data = simulate_correct_model("gamma", 30, 0)
    fit = mp.fit(mp.Regression("y ~ x + z", family=mp.likelihoods.Gamma(3.0)), data)
    residuals = Residuals(fit.problem, fit.posterior)
    rows = np.argsort(residuals.row_df)[:4]
    refits = [mp.fit(fit.model, data.drop(row)).predict(data.loc[[row]]).cdf(data.y[row])[0] for row in rows]
    assert residuals.scores[rows] == approx(stats.norm.ppf(refits), abs=0.12)
    assert stats.norm.ppf(fit.predict().cdf(data.y))[rows] != approx(stats.norm.ppf(refits), abs=0.12)


def test_an_outliers_size_and_p_value_are_the_studentised_residuals():
    _, data = simulate_outlier(40, 1)
    row = fit_and_critique(mp.Regression("y ~ x + z", mp.Flat(), noise=mp.Jeffreys()), data).table.loc["outliers"]
    design = ones_and(data.x, data.z, data.index == 17)
    coef, (rss,), *_ = np.linalg.lstsq(design, data.y)
    t = coef[-1] / np.sqrt(rss / 36 * np.linalg.inv(design.T @ design)[-1, -1])
    assert row["about"] == coerce_table(data).describe_rows([17])
    assert (row["size"], row["p_value"]) == approx((t, 40 * 2 * stats.t.sf(t, 36)))


def test_the_test_of_groups_is_the_analysis_of_variance():
    _, data = simulate_ignored_groups(60, 0, sd=0.7)
    row = fit_and_critique(mp.Regression("y ~ 1", mp.Flat(), noise=mp.Jeffreys()), data[["y", "site"]]).table.loc[
        "groups"
    ]
    assert row["p_value"] == approx(stats.f_oneway(*(values for _, values in data.y.groupby(data.site))).pvalue)


@pytest.mark.parametrize("name", CORRECT_MODELS)
def test_correct_models_pass(name):
    """At a rate of 5%, three failures in six have a probability of 0.2%."""
    verdicts = [
        fit_and_critique(*simulate_correct_model(name, row_count, seed)).verdict
        for row_count in (30, 120)
        for seed in range(3)
    ]
    assert verdicts.count("pass") >= 4 and "inconclusive" not in verdicts


@pytest.mark.parametrize(
    ("fault", "size"),
    [
        ("uneven noise", 2.3),
        ("outlier", 6),
        ("quadratic", 0.5),
        ("autocorrelation", 0.4),
        ("overdispersion", 2),
        ("groups", 1),
        ("group slopes", 0.7),
        ("interaction", 0.5),
    ],
)
def test_a_planted_fault_is_named_first_with_its_size_and_a_better_model(fault, size):
    """The noise triples from end to end, which is 2.3 times between the outer fifths."""
    check, simulate_fault = MISFITS[fault]
    cases = [simulate_fault(200, seed) for seed in range(5)]
    reports = [fit_and_critique(*case) for case in cases]
    detected_indices = [index for index, report in enumerate(reports) if get_failed_checks(report)[:1] == [check]]
    assert len(detected_indices) >= 4
    assert np.mean([report.table.at[check, "size"] for report in reports]) == approx(size, rel=0.2)
    strongest_index = min(detected_indices, key=lambda index: reports[index].table.at[check, "p_value"])
    (model, data), report = cases[strongest_index], reports[strongest_index]
    fit = mp.fit(model, data)
    assert report.findings[0].endswith(report.next_models[0])
    assert run_suggestion(report.next_models[0], data).loo().elpd > fit.loo().elpd + 4


def build_other_faults():
    data, mean, rng = simulate_predictors(200, 5)
    noise, counts = rng.normal(size=200), rng.poisson(np.exp(mean))
    poisson, binomial = CORRECT_MODELS["poisson"][0], CORRECT_MODELS["binomial"][0]
    high_leverage = data.assign(y=mean + 0.3 * noise, x=data.x.where(data.index != 3, 12))
    arms = data.assign(arm=np.resize(["p", "q"], 200), dose=np.resize([1, 1, 2, 2, 3, 3], 200))
    cases = [
        (
            "heavy tails",
            LINEAR_MODEL,
            data.assign(y=mean + rng.laplace(size=200).clip(-4, 4) * rng.choice([0.4, 1], 200)),
            "student_t",
        ),
        ("skew", LINEAR_MODEL, data.assign(y=20 + mean + rng.gamma(2, size=200)), "log(y)"),
        ("excess zeros", poisson, data.assign(y=rng.poisson(3 * np.exp(mean)) * (noise > -0.8)), "hurdle="),
        ("dispersion", poisson, data.assign(y=rng.binomial(8, np.exp(mean / 4) / 2.2)), "rounded=1"),
        ("dispersion", binomial, data.assign(y=np.round(data.n / 2)), 'weights="n"'),
        ("dispersion", mp.Regression("y ~ x + z", noise=0.6), data.assign(y=mean + noise), '"y ~ x + z")'),
        ("range", LINEAR_MODEL, data.assign(y=counts), "negative_binomial"),
        ("range", LINEAR_MODEL, data.assign(y=1 * (mean + noise > 1)), "bernoulli"),
        ("censoring", LINEAR_MODEL, data.assign(y=np.minimum(100, 85 + 10 * mean + 5 * noise)), "censor_at="),
        ("influential rows", LINEAR_MODEL, high_leverage, "data.drop(index=[3])"),
        (
            "missing-value codes",
            LINEAR_MODEL,
            data.assign(y=np.where(data.index % 7, mean + noise, -999)),
            '["y"] != -999',
        ),
        (
            "missing-value codes",
            LINEAR_MODEL,
            high_leverage.assign(x=data.x.where(data.index != 3, 9999)),
            '["x"] != 9999',
        ),
        (
            "uneven noise",
            mp.Regression("y ~ x + z + arm"),
            arms.assign(y=mean + noise * np.resize([1, 3], 200)),
            '"~ arm"',
        ),
        (
            "curvature",
            mp.Regression("y ~ x + z + dose"),
            arms.assign(y=mean + noise + 2 * (arms.dose == 2)),
            "z + C(dose)",
        ),
        (
            "curvature",
            mp.Regression("y ~ s(x, k=4) + z"),
            data.assign(y=mean + np.sin(6 * data.x) + 0.3 * noise),
            "s(x, k=8)",
        ),
        (
            "groups",
            LINEAR_MODEL,
            arms.assign(y=mean + noise + 1.5 * (arms.arm == "p")).sample(frac=1, random_state=0),
            "+ arm",
        ),
        ("row order", *simulate_autocorrelation(200, 0, -0.5), "ar1(time)"),
    ]
    return [pytest.param(*case, id=f"{case[0]}: {case[3]}") for case in cases]


@pytest.mark.parametrize(("check", "model", "data", "advice"), build_other_faults())
def test_every_other_fault_is_found_and_its_advice_runs(check, model, data, advice):
    report = fit_and_critique(model, data)
    assert get_failed_checks(report)[0] == check and advice in report.next_models[0]
    assert isinstance(run_suggestion(report.next_models[0], data), mp.Fit)


def test_advice_keeps_the_models_structure_and_quoted_names():
    _, data = simulate_curvature(200, 0, size=1)
    data = data.rename(columns={"z": "z ~ 2", "y": "the y"}).assign(w=1.5, e=0.1)
    report = fit_and_critique(mp.Regression("`the y` ~ x + `z ~ 2` + offset(e)", weights="w", noise="~ x"), data)
    suggested_model = run_suggestion(report.next_models[0], data).declared
    assert suggested_model == mp.Regression("`the y` ~ x + `z ~ 2` + offset(e) + s(`z ~ 2`)", weights="w", noise="~ x")


def test_trivial_faults_in_a_large_table_are_measured_but_not_reported():
    for check, case in {
        "curvature": simulate_curvature(60_000, 0, size=0.04),
        "row order": simulate_autocorrelation(60_000, 0, correlation=0.04),
        "uneven noise": simulate_uneven_noise(60_000, 0, ratio=1.1),
    }.items():
        report = fit_and_critique(*case)
        assert report.verdict == "pass" and report.table.at[check, "p_value"] < 1e-4


def test_a_table_sorted_by_its_response_has_no_order_to_test():
    model, data = simulate_correct_model("gaussian", 120, 0)
    assert "row order" not in fit_and_critique(model, data.sort_values("y")).table.index
    assert "row order" not in fit_and_critique(mp.Regression("y ~ site"), data.sort_values(["site", "y"])).table.index
    totals = pd.DataFrame({"day": range(120), "y": np.exp(data.y).cumsum()})
    assert "row order" in get_failed_checks(fit_and_critique(mp.Regression("y ~ day"), totals))


def test_rows_are_named_and_groups_found_when_some_were_dropped(tmp_path):
    model, data = simulate_ignored_groups(200, 0)
    data.loc[[2, 5], "z"], data.loc[17, "y"] = np.nan, 15
    data.to_csv(path := tmp_path / "data.csv", index=False)
    report = critique(mp.fit(model, path, missing="drop").posterior, path)
    assert report.table["about"][get_failed_checks(report)][["groups", "outliers"]].tolist() == ["site", "line 19"]


def test_a_huge_table_is_sampled_and_says_so(monkeypatch):
    monkeypatch.setattr(residuals_module, "_MAX_CELL_COUNT", 0)
    monkeypatch.setattr(residuals_module, "_MIN_SAMPLE_ROW_COUNT", 2000)
    report = fit_and_critique(mp.Regression("y ~ x + z + (1 | site)"), simulate_autocorrelation(5000, 0)[1])
    assert get_failed_checks(report) == ["row order"] and "2,000 of the 5,000 rows" in report.notes[0]


def test_each_of_several_responses_is_examined():
    _, data = simulate_curvature(200, 0, size=1)
    data["v"] = simulate_correct_model("gaussian", 200, 1)[1].y
    report = fit_and_critique(mp.Regression("v + y ~ x + z"), data)
    assert report.findings[0].startswith("For y:") and '"y ~ x + z + s(z)"' in report.next_models[0]


def test_what_cannot_be_examined_is_inconclusive(data, tmp_path):
    mp.fit(mp.Regression("y ~ x"), data).save(tmp_path / "fit.nc")
    for fit, expected_reason in (
        (mp.load(tmp_path / "fit.nc"), "holds no rows"),
        (mp.fit(mp.Proportion("hit"), data), "Only a regression"),
        (mp.fit(mp.Regression("y ~ x"), data[:5]), "too few"),
        (mp.fit(mp.Regression("y ~ x", mp.Flat(), noise=1), data.assign(y=2 * data.x)), "within rounding"),
    ):
        report = critique(fit.posterior)
        assert (report.verdict, report.findings) == ("inconclusive", []) and expected_reason in repr(report)


def test_a_different_table_is_rejected(data):
    with pytest.raises(mp.DataError, match="Give the table that was fitted"):
        critique(mp.fit(mp.Regression("y ~ x"), data).posterior, data[::-1])


def test_neither_a_second_run_nor_a_change_of_units_changes_the_table():
    model, data = simulate_overdispersion(100, 0)
    first, second = (fit_and_critique(model, data).table for _ in range(2))
    pd.testing.assert_frame_equal(first, second)
    model, data = simulate_curvature(100, 0)
    rescaled = data.assign(y=1e-6 * data.y, z=1e3 * data.z + 1e7)
    pd.testing.assert_frame_equal(
        fit_and_critique(model, data).table, fit_and_critique(model, rescaled).table, rtol=1e-3
    )


@pytest.mark.parametrize(("terms", "values", "advice"), [("x", 5, "C(x)"), ("s(x, k=4)", 200, "s(x, k=32)")])
def test_advice_that_rewrites_a_term_still_drops_missing_rows(terms, values, advice):
    rng = np.random.default_rng(0)
    x = rng.choice(np.linspace(0, 6, values), 200)
    y = np.sin(2.5 * x) + rng.normal(0, 0.2, 200)
    data = pd.DataFrame({"x": x, "y": np.append(y[:-1], np.nan)})
    code = mp.fit(mp.Regression(f"y ~ {terms}"), data, missing="drop").critique().next_models[0]
    assert advice in code and run_suggestion(code, data).n_rows == 199
