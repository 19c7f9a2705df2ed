import numpy as np
import pytest
from oracles import compute_gaussian_posterior, ones_and
from pytest import approx
from sklearn.datasets import load_diabetes
from sklearn.linear_model import BayesianRidge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import mmlppl as mp


@pytest.mark.filterwarnings("ignore::mmlppl.SamplingWarning")
@pytest.mark.parametrize("estimator", [mp.BayesianRegressor(), mp.BayesianClassifier(draws=100)], ids=repr)
def test_scikit_learn_estimator_checks(estimator):
    assert {check["status"] for check in check_estimator(estimator, on_skip=None)} <= {"passed", "skipped"}


def test_regressor_matches_closed_form_and_bayesian_ridge(data):
    columns = data[["x", "z"]].to_numpy()
    mean, cov = compute_gaussian_posterior(ones_and(*columns.T), data.y, np.zeros(3), np.diag([1e14, 4, 4]), 0.5)
    prediction = mp.BayesianRegressor(2, 0.5).fit(columns, data.y).predict([[5, 1]], return_std=True)
    assert np.ravel(prediction) == approx([mean @ [1, 5, 1], np.sqrt([1, 5, 1] @ cov @ [1, 5, 1] + 0.25)])
    x, y = load_diabetes(return_X_y=True)
    flat_hyperpriors = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
    bayesian_ridge = BayesianRidge(fit_intercept=False, tol=1e-10, **flat_hyperpriors).fit(x, y)
    regressor = mp.BayesianRegressor(fit_intercept=False).fit(x, y)
    assert np.ravel(regressor.predict(x, return_std=True)) == approx(
        np.ravel(bayesian_ridge.predict(x, return_std=True)), rel=1e-6
    )


@pytest.mark.parametrize("scales", [("evidence", "evidence"), (mp.HalfNormal(3), mp.HalfNormal(1))])
def test_partial_fit_matches_batch_fit(data, scales):
    columns, incremental = data[["x", "z"]], mp.BayesianRegressor(*scales)
    for row in range(23):
        incremental.partial_fit(columns[row : row + 1], data.y[row : row + 1])
    expected = mp.fit(mp.Regression("y ~ x + z", mp.Gaussian(sd=scales[0]), mp.Flat(), scales[1]), data).predict(data)
    assert np.array(incremental.predict(columns, return_std=True)) == approx(
        np.array([expected.mean, expected.sd]), rel=1e-6
    )


def test_pipelines_and_searches(data):
    columns, labels = data[["x", "z"]], np.where(data.hit, "yes", "no")
    pipeline = make_pipeline(StandardScaler(), mp.BayesianRegressor())
    search = GridSearchCV(pipeline, {"bayesianregressor__coef_sd": [1e-3, 1.0]}, cv=3).fit(columns, data.y)
    assert search.best_params_ == {"bayesianregressor__coef_sd": 1.0}
    priors = [mp.Gaussian(-5, sd=0.1), mp.Gaussian(sd=3)]
    search = GridSearchCV(mp.BayesianClassifier(), {"prior": priors}, cv=2, scoring="neg_log_loss").fit(columns, labels)
    expected = mp.fit(mp.Logistic("hit ~ x + z", priors[1]), data).predict(data).mean
    assert search.best_params_ == {"prior": priors[1]} and search.predict_proba(columns)[:, 1] == approx(expected)
