"""LOO gives no verdict from too few rows, or from rows that only the prior can predict."""

import numpy as np
import pandas as pd
from pytest import approx

import mmlppl as mp

WIDE_PRIOR = {"prior": mp.Gaussian(sd=100), "noise": 1}
MODELS = {"factor": mp.Regression("y ~ g", **WIDE_PRIOR), "null": mp.Regression("y ~ 1", **WIDE_PRIOR)}


def create_table(singleton_count, difference):
    """Two levels of 30 rows, and then levels of one row."""
    levels = [*["a", "b"] * 30, *(f"s{index}" for index in range(singleton_count))]
    means = difference * (np.array(levels) == "b")
    return pd.DataFrame({"g": levels, "y": np.random.default_rng(0).normal(means)})


def test_two_aggregated_rows_give_no_verdict():
    table = {"arm": ["a", "b"], "y": [200, 240], "n": [10_000, 10_000]}
    models = [mp.Regression(formula, family="binomial", trials="n") for formula in ("y ~ arm", "y ~ 1")]
    comparison = mp.compare(models, table)
    errors = comparison.table[["elpd_diff_se", "elpd_waic_diff_se"]]
    assert errors.isna().sum().tolist() == [1, 1] and comparison.table["stacking_weight"].isna().all()
    assert "no verdict" in comparison.verdict[0] and any("there are 2" in note for note in comparison.notes)
    terms = mp.drop_terms(models[0], table)
    assert np.isnan(terms.table.at["arm", "elpd_diff_se"]) and np.isfinite(terms.table.at["arm", "log_bayes_factor"])


def test_prior_dependent_difference_gives_no_verdict():
    comparison = mp.compare(MODELS, create_table(12, difference=0))
    assert comparison.table.at["factor", "elpd_diff"] < -30 and np.isnan(comparison.table.at["factor", "elpd_diff_se"])
    assert any("12 rows that only the prior can predict" in note for note in comparison.notes)
    assert "beyond the error" not in repr(comparison)


def test_difference_significant_without_unpredictable_rows_keeps_its_verdict():
    comparison = mp.compare(MODELS, create_table(1, difference=3))
    gains = comparison.pointwise["factor"] - comparison.pointwise["null"]
    assert comparison.table.at["null", "elpd_diff_se"] == approx(np.sqrt(61) * gains.std())
    assert "beyond the error" in comparison.verdict[0] and any("only the prior" in note for note in comparison.notes)


def test_shrinkage_over_more_columns_than_rows_keeps_its_verdict():
    table = pd.DataFrame(np.random.default_rng(1).normal(size=(30, 40))).add_prefix("x")
    models = [mp.Regression(formula, mp.Gaussian(sd=1), noise=1) for formula in ("x0 ~ .", "x0 ~ 1")]
    assert mp.compare(models, table).table["elpd_diff_se"].notna().all()
