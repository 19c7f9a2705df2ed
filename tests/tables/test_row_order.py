"""Results do not depend on the order in which a pass over a Dask DataFrame yields its rows."""

from itertools import count

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

import mmlppl as mp

ROW_COUNT, PARTITION_COUNT = 240, 4


@pytest.fixture(autouse=True)
def use_synchronous_scheduler():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture
def frame():
    """Has duplicate rows, a missing value, and a row whose LOO needs a refit."""
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=ROW_COUNT), rng.uniform(0.5, 4, ROW_COUNT)
    table = pd.DataFrame({"x": x, "w": w, "y": np.exp(x + rng.normal(size=ROW_COUNT) / np.sqrt(w))})
    table.iloc[200:210] = table.iloc[[3] * 10].to_numpy()
    table.loc[17, "y"] = 1e15
    table.loc[5, "x"] = np.nan
    return table


def create_reordering_frame(table, transform=lambda partition, pass_index: partition):
    """Each pass assigns the rows to the partitions in a new random order."""
    pass_counters = [count() for _ in range(PARTITION_COUNT)]

    def load_partition(index):
        pass_index = next(pass_counters[index])
        order = np.random.default_rng(pass_index).permutation(len(table))
        return transform(table.iloc[np.array_split(order, PARTITION_COUNT)[index]], pass_index)

    return dd.from_delayed([dask.delayed(load_partition)(index) for index in range(PARTITION_COUNT)], meta=table[:0])


def compute_expected_loo(table, observed):
    """The weighted least squares predictive density of each value of ``observed``, without its own row."""
    table = table.dropna().reset_index(drop=True)
    design, sqrt_weights = np.column_stack([np.ones(len(table)), table.x]), np.sqrt(table.w.to_numpy())
    design, response = design * sqrt_weights[:, None], np.log(table.y.to_numpy()) * sqrt_weights
    densities = {}
    for row, value in enumerate(table.y):
        training_design = np.delete(design, row, axis=0)
        coef, (rss,), *_ = np.linalg.lstsq(training_design, np.delete(response, row))
        df = len(training_design) - 2
        variance = rss / df * (1 + design[row] @ np.linalg.solve(training_design.T @ training_design, design[row]))
        density = stats.t.logpdf(response[row], df, design[row] @ coef, np.sqrt(variance))
        densities[value] = density + np.log(sqrt_weights[row] / value)
    return np.array([densities[value] for value in observed])


@pytest.mark.parametrize(("method", "tolerance"), [("exact", 1e-5), ("mcmc", 0.2)])
def test_pointwise_scores_align_with_observed_values(frame, method, tolerance):
    model = mp.Regression("log(y) ~ x", mp.Flat(), noise=mp.Jeffreys(), weights="w")
    fit = mp.fit(model, create_reordering_frame(frame), method, missing="drop")
    assert fit.loo().elpd_i.values == approx(compute_expected_loo(frame, fit.observed.values), abs=tolerance)


def test_comparison_equals_the_in_memory_one(frame):
    models = [mp.Regression(formula) for formula in ("log(y) ~ x", "log(y) ~ w", "log(y) ~ poly(x, 2)")]
    actual = mp.compare(models, create_reordering_frame(frame), missing="drop")
    pd.testing.assert_frame_equal(actual.table, mp.compare(models, frame, missing="drop").table, atol=1e-3)


@pytest.mark.parametrize("changed_pass", [1, 2])
def test_values_that_change_between_passes_are_rejected(frame, changed_pass):
    source = create_reordering_frame(frame, lambda partition, index: partition + (index == changed_pass))
    with pytest.raises(mp.DataError, match="rows have changed.*persist"):
        mp.fit(mp.Regression("y ~ w"), source).loo()


def test_in_memory_fit_pairs_with_an_unshuffled_frame(frame):
    frame = frame.dropna()
    fit, model = mp.fit(mp.Regression("log(y) ~ x"), frame), mp.Regression("log(y) ~ w")
    actual, expected = (mp.compare([fit, model], source) for source in (dd.from_pandas(frame, npartitions=3), frame))
    assert actual.pointwise.to_numpy() == approx(expected.pointwise.to_numpy())
