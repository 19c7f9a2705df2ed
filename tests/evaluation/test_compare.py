import numpy as np
import pandas as pd
import pymc as pm
import pytest
from misfits import simulate_ignored_groups
from oracles import ones_and
from pytest import approx
from scipy import optimize, stats
from sklearn.model_selection import LeaveOneOut

import mmlppl as mp

R = mp.Regression
CANDIDATES = {"line": R("y ~ x"), "both": R("y ~ x + z"), "log": R("log(y) ~ x + z"), "mean": R("y ~ 1")}


def test_every_column_follows_its_definition(data):
    odds = {"line": 1, "both": 2, "log": 5, "mean": 1}
    comparison = mp.compare(CANDIDATES, data, prior_odds=odds)
    table, fits = comparison.table.loc[list(CANDIDATES)], [mp.fit(model, data) for model in CANDIDATES.values()]
    loo, log_evidences = (
        np.array([fit.loo().elpd_i.values for fit in fits]),
        np.array([fit.evidence().log for fit in fits]),
    )
    differences = loo - loo[loo.sum(axis=1).argmax()]
    assert table["elpd_diff"].to_numpy() == approx(differences.sum(axis=1))
    assert table["elpd_diff_se"].to_numpy() == approx(23 * stats.sem(differences, axis=1))
    assert table["elpd_waic"].to_numpy() == approx([fit.waic().elpd for fit in fits])
    assert table["log_bayes_factor"].to_numpy() == approx(log_evidences - log_evidences.max())
    weighted = np.exp(log_evidences) * list(odds.values())
    assert table["probability"].to_numpy() == approx(weighted / weighted.sum())
    score = lambda w: -np.log(w @ np.exp(loo) / w.sum()).sum()
    optimum = optimize.minimize(score, np.ones(4), bounds=[(1e-12, 1)] * 4)
    assert score(table["stacking_weight"].to_numpy()) == approx(optimum.fun, abs=1e-4)
    for name, y, jacobian in (("both", data.y, 0), ("log", np.log(data.y), -np.log(data.y).sum())):
        rss = np.linalg.lstsq(ones_and(data.x, data.z), y)[1][0]
        deviance = 23 * (np.log(2 * np.pi * rss / 23) + 1) - 2 * jacobian
        assert table.loc[name, ["aic", "bic"]].to_numpy() == approx([deviance + 8, deviance + 4 * np.log(23)])
    factor = comparison.bayes_factor("line", "mean")
    assert (factor, factor.log, factor.strength) == (
        approx(np.exp(log_evidences[0] - log_evidences[3])),
        approx(log_evidences[0] - log_evidences[3]),
        "decisive",
    )
    assert abs(table.loc["log", "elpd_loo"] - table.loc["both", "elpd_loo"]) < 4


def test_mcmc_agrees_with_the_exact_table(data):
    exact, sampled = (mp.compare(CANDIDATES, data, method=method).table.sort_index() for method in ("exact", "mcmc"))
    assert (np.abs(sampled["log_evidence"] - exact["log_evidence"]) < 4 * sampled["log_evidence_se"]).all()
    assert sampled["elpd_loo"].to_numpy() == approx(exact["elpd_loo"].to_numpy(), abs=0.3)


def test_verdict_reports_differences_and_ties(data):
    clear = " ".join(mp.compare({"line": R("y ~ x"), "mean": R("y ~ 1")}, data).verdict)
    assert (
        "line leads mean" in clear and "beyond the error" in clear and "decisive" in clear and "agree on line" in clear
    )
    tied = mp.compare({"a": R("y ~ x"), "b": R("y ~ scale(x)")}, data).verdict
    assert "a tie between" in tied[0] and "a tie between" in tied[1]
    assert tied[2].startswith("Neither prediction nor evidence separates") and "agree" not in " ".join(tied)
    opposed = {"vague": R("y ~ x", prior=mp.Gaussian(sd=1e9)), "mean": R("y ~ 1")}
    assert "disagree: vague predicts best" in " ".join(mp.compare(opposed, data).verdict)


def test_the_verdict_quotes_formulas_and_shortens_long_ones(data):
    assert '"y ~ x" leads "y ~ 1" by' in mp.compare([R("y ~ x"), R("y ~ 1")], data).verdict[0]
    shared = "I(z + 1) + g + sin(z) + cos(z)"
    models = [R(f"y ~ {shared}{extra_terms}", mp.Gaussian(sd=3)) for extra_terms in (" + poly(x, 2)", "")]
    verdict = mp.compare(models, data).verdict
    assert '"y ~ ... + poly(x, 2)" leads "y ~ ..." by' in verdict[0] and f"... stands for {shared}." in verdict[-1]


def test_verdict_reports_misfit_of_the_best_model():
    line, data = simulate_ignored_groups(200, 0)
    models = {"line": line, "mean": R("y ~ 1")}
    verdict = " ".join(mp.compare(models, data).verdict)
    assert "line is the best of these models, but it does not fit" in verdict and "(1 | site)" in verdict
    assert "sites passes every check" in mp.compare(models | {"sites": R("y ~ x + z + (1 | site)")}, data).verdict[-1]


@pytest.mark.parametrize(("weights", "column"), [("probability", "probability"), ("stacking", "stacking_weight")])
def test_averaged_effects_are_the_mixture(data, weights, column):
    comparison = mp.compare({"with": R("y ~ x + z + hit"), "without": R("y ~ x + z")}, data)
    model_weights, fits = comparison.table[column], comparison.fits
    for method_name, name, at in (("slope", "x", None), ("effect", "x", {"x": [2, 3]})):
        weighted_means = [
            model_weights[k] * getattr(fits[k], method_name)(name, at=at).table["mean"].to_numpy() for k in fits
        ]
        assert getattr(comparison, method_name)(name, at=at, weights=weights).table["mean"].to_numpy() == approx(
            sum(weighted_means)
        )
    single_model_contrast = fits["with"].contrast("hit").table["mean"].item()
    assert comparison.contrast("hit", weights=weights).table["mean"].item() == approx(
        model_weights["with"] * single_model_contrast, abs=1e-9
    )


def test_missing_rows_are_dropped_from_every_model(data):
    data.loc[[2, 5], "z"] = np.nan
    with pytest.raises(mp.DataError, match="'z' at rows 2, 5"):
        mp.compare(CANDIDATES, data)
    dropped = mp.compare(CANDIDATES, data, missing="drop")
    pd.testing.assert_frame_equal(dropped.table, mp.compare(CANDIDATES, data.dropna()).table)
    assert "Dropped 2 rows" in repr(dropped)


def test_different_observations_raise(data):
    fit = mp.fit(R("y ~ x"), data)
    for other, message in (
        (mp.fit(R("z ~ x"), data), "different responses"),
        (mp.fit(R("y ~ x"), data[1:]), "different numbers"),
        (mp.fit(R("y ~ x"), data[::-1]), "different order"),
    ):
        with pytest.raises(mp.DataError, match=message):
            mp.compare({"a": fit, "b": other})
    with pytest.raises(mp.ModelError, match="densities"):
        mp.compare([R("hit ~ x"), mp.Logistic("hit ~ x")], data)


def test_unreliable_scores_are_nan_with_a_note(data):
    models = {
        "flat": R("y ~ x", mp.Flat()),
        "tuned": R("y ~ x", mp.Gaussian(sd="evidence"), noise="evidence"),
        "lone": R("y ~ I(x > 3.8)", mp.Flat(), noise=1.0),
        "line": R("y ~ x"),
        "mean": R("y ~ 1"),
    }
    data.loc[data.x > 3.8, "x"], data.loc[0, "x"] = 3.7, 3.9
    comparison = mp.compare(models, data)
    table, text = comparison.table, " ".join(comparison.notes)
    assert table.loc[["flat", "tuned"], ["log_evidence", "log_bayes_factor", "probability"]].isna().all(axis=None)
    assert table["max_log_evidence"].dropna().index.tolist() == ["tuned"] and table["probability"].sum() == approx(1)
    assert table["elpd_loo"].isna().to_dict() == {name: name == "lone" for name in models}
    assert "improper" in text and "maximised" in text and "without row 0" in text


def test_strong_effect_does_not_overflow():
    rng = np.random.default_rng(0)
    x = rng.normal(size=5000)
    frame = {"x": x, "y": 1e6 * (30 * x + rng.normal(size=5000)), "hit": rng.random(5000) < stats.logistic.cdf(5 * x)}
    for family, response in ((R, "y"), (mp.Logistic, "hit")):
        comparison = mp.compare({"line": family(f"{response} ~ x"), "mean": family(f"{response} ~ 1")}, frame)
        assert np.isfinite(comparison.table.drop(columns="strength")).all(axis=None) and "10^" in repr(comparison)
        assert comparison.bayes_factor("line", "mean").log > 1000 and comparison.table["stacking_weight"]["line"] > 0.99


def test_declared_sampled_and_pymc_models_agree(data):
    data.loc[0, ["x", "y"]] = 15, 2  # a high-leverage outlier, which PSIS cannot handle
    declared = R("y ~ x", mp.Gaussian(sd=5), noise=mp.HalfNormal(2))
    with pm.Model() as pymc_model:
        mean = pm.Normal("a", 0, 5) + pm.Normal("b", 0, 5) * data.x.to_numpy()
        pm.Normal("y", mean, pm.HalfNormal("sd", 2), observed=data.y.to_numpy())
    comparison = mp.compare(
        {"exact": declared, "sampled": mp.fit(declared, data, method="mcmc"), "own": pymc_model}, data
    )
    for name in ("sampled", "own"):
        assert abs(comparison.bayes_factor(name, "exact").log) < 4 * comparison.bayes_factor(name, "exact").se
        assert comparison.pointwise[name].to_numpy() == approx(comparison.pointwise["exact"].to_numpy(), abs=0.08)
    assert "own: refitted without observation 0" in " ".join(comparison.notes)


@pytest.mark.parametrize(("weights", "column"), [("probability", "probability"), ("stacking", "stacking_weight")])
def test_averaged_predictions_are_the_mixture(data, weights, column):
    models = {name: R(f"y ~ {name}", mp.Gaussian(sd=5), noise=1.1) for name in ("x", "I(x**2)", "log(x) + g")}
    comparison, new = mp.compare(models, data), {"x": [7.0], "g": ["a"]}
    components = [comparison.fits[name].predict(new) for name in comparison.table.index]
    expected = stats.Mixture(
        [stats.Normal(mu=component.mean[0], sigma=component.sd[0]) for component in components],
        weights=comparison.table[column],
    )
    prediction = comparison.predict(new, weights)
    assert (prediction.mean[0], prediction.sd[0], prediction.aleatoric_sd[0]) == approx(
        (expected.mean(), expected.standard_deviation(), 1.1)
    )
    assert np.ravel(prediction.interval(0.9)) == approx(expected.icdf([0.05, 0.95]), abs=1e-6)
    assert prediction.logpdf(15.0) == approx(expected.logpdf(15.0))


def test_averaged_probabilities(data):
    comparison = mp.compare([mp.Logistic("hit ~ x"), mp.Proportion("hit")], data)
    prediction, component_means = (
        comparison.predict(data[:3]),
        [comparison.fits[name].predict(data[:3]).mean for name in comparison.table.index],
    )
    assert prediction.mean == approx(comparison.table["probability"].to_numpy() @ component_means)
    assert prediction.cdf(prediction.interval(0.8).upper) == approx(0.9, abs=1e-3)


def test_sensitivity_shows_the_jeffreys_lindley_effect(data):
    models = {name: R(f"y ~ {name}", mp.Gaussian(sd=3), noise=1.0) for name in ("z", "1")}
    table = mp.sensitivity(models, data, factors=[0.1, 100, 1000]).table
    for factor in (0.1, 100):
        wide, narrow = (9 * factor**2 * d @ d.T + np.eye(23) for d in (ones_and(data.z), np.ones((23, 1))))
        expected = stats.multivariate_normal(cov=wide).logpdf(data.y) - stats.multivariate_normal(cov=narrow).logpdf(
            data.y
        )
        assert table.loc[factor, "log_bayes_factor"] == approx(expected, abs=1e-6)
    assert table.loc[1000].iloc[[0, 2]].to_numpy() == approx(table.loc[100].iloc[[0, 2]] - np.log(10), abs=0.01)


def test_large_effect_masks_a_small_one_only_under_a_shared_scale_and_is_reported():
    rng = np.random.default_rng(3)
    a, b, noise = rng.normal(size=(3, 100))

    def compare_models(effect_size, prior=None):
        models = {"both": R("y ~ a + b", prior), "one": R("y ~ a", prior)}
        return mp.compare(models, {"a": a, "b": b, "y": effect_size * a + 0.3 * b + noise})

    for comparison in (compare_models(0.5), compare_models(5e4)):
        assert comparison.bayes_factor("both", "one") > 3 and "prior" not in " ".join(comparison.verdict)
    shared_scale_comparison = compare_models(5e4, mp.PerTerm(mp.HalfNormal(5e4)))
    assert shared_scale_comparison.bayes_factor("both", "one") < 1 / 3 and "does not survive" in " ".join(
        shared_scale_comparison.verdict
    )


def test_cross_validation_learns_inside_each_fold(data):
    model = R("y ~ rbf(x, 4)")
    validation = mp.cross_validate(model, data, folds=LeaveOneOut())
    predictions = [mp.fit(model, data.drop(i)).predict(data.loc[[i]]) for i in range(23)]
    scores = [prediction.logpdf(y)[0] for prediction, y in zip(predictions, data.y, strict=True)]
    errors = [(prediction.mean[0] - y) ** 2 for prediction, y in zip(predictions, data.y, strict=True)]
    row = validation.table.iloc[0]
    assert row[["log_score", "log_score_se", "squared_error"]].to_numpy() == approx(
        [np.mean(scores), stats.sem(scores), np.mean(errors)]
    )
    frozen = mp.cross_validate(mp.fit(model, data).model, data, folds=LeaveOneOut()).table.iloc[0]
    assert 23 * frozen["log_score"] == approx(mp.fit(model, data).loo().elpd) != approx(sum(scores), abs=1e-3)


def test_grouped_and_stratified_folds(data):
    grouped = mp.cross_validate(R("y ~ x"), data, folds=3, groups="g").pointwise["y ~ x"]
    held_out_prediction = mp.fit(R("y ~ x"), data[data.g != "b"]).predict(data[data.g == "b"])
    assert grouped["log_score"][data.g == "b"].to_numpy() == approx(held_out_prediction.logpdf(data.y[data.g == "b"]))
    assert np.isfinite(mp.cross_validate(R("y ~ x + g"), data, folds=3, groups="g").table).all(axis=None)
    stratified = mp.cross_validate(mp.Proportion("hit"), {"hit": [0] * 15 + [1] * 5}, folds=5).table.iloc[0]
    assert stratified["zero_one"] == 0.25 and stratified["log_score"] == approx(
        0.25 * np.log(5 / 18) + 0.75 * np.log(13 / 18)
    )


def test_nested_cv_has_no_selection_bias():
    """Under pure noise with unit variance, no unbiased estimate of the squared error is below 1."""
    models, biases = [R(f"y ~ x{j}", mp.Gaussian(sd=3), noise=1.0) for j in range(20)], []
    for seed in range(6):
        frame = (
            pd.DataFrame(np.random.default_rng(seed).normal(size=(40, 21))).add_prefix("x").rename(columns={"x20": "y"})
        )
        validation = mp.nested_cv(models, frame, outer=4, inner=3, metric="squared_error", seed=seed)
        biases.append(np.array([validation.inner_score, validation.score]) - (frame.y**2).mean())
    inner, outer = np.mean(biases, axis=0)
    assert inner < -0.03 and outer > 0


def test_html_output_escapes_user_text(data):
    comparison = mp.compare({"<b>x</b>": R("y ~ `<i>`"), "mean": R("y ~ 1")}, data.rename(columns={"x": "<i>"}))
    for displayable in (
        comparison,
        comparison.fits["<b>x</b>"],
        comparison.predict({"<i>": [1]}),
        comparison.fits["mean"].evidence(),
    ):
        assert "<b>x" not in displayable._repr_html_() and "<i>" not in displayable._repr_html_()


def test_a_fold_may_lack_an_outcome():
    assert (
        mp.cross_validate(mp.Proportion("b"), {"b": ["no"] * 8 + ["yes"]}, 3, stratify=False).table["zero_one"].item()
        == 1 / 9
    )


def test_deciding_rows_have_the_largest_loo_differences(data):
    def compute_loo(design):
        precision = np.linalg.inv(9 * design @ design.T + 0.25 * np.eye(len(data)))
        return stats.norm.logpdf(precision @ data.y / np.diag(precision), 0, np.diag(precision) ** -0.5)

    differences = compute_loo(np.c_[np.ones(23), data.x, data.z]) - compute_loo(np.c_[np.ones(23), data.x])
    largest_indices = np.argsort(-np.abs(differences))[:4]
    table = mp.compare(
        [R(formula, mp.Gaussian(sd=3), noise=0.5) for formula in ("y ~ x", "y ~ x + z")], data
    ).find_largest_differences(4)
    assert list(table.index) == [f"row {row} (counting from 0)" for row in largest_indices]
    assert table["elpd_diff"].to_numpy() == approx(differences[largest_indices] * np.sign(differences.sum()))
    assert table["observed"].to_numpy() == approx(data.y[largest_indices].to_numpy())
