"""scikit-learn estimators over the same engine."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from mmlppl.arrays import Array
from mmlppl.families.regression import Logistic
from mmlppl.inference.fitting import fit
from mmlppl.latent.array_regression import ArrayRegression
from mmlppl.priors import validate_scale
from mmlppl.progress import shows_progress
from mmlppl.tables.table import Table


class BayesianRegressor(RegressorMixin, BaseEstimator):
    """coef ~ N(0, coef_sd²);  a flat intercept;  y ~ N(intercept + X coef, noise²), solved exactly.

    ``partial_fit`` on any split of the rows is equivalent to ``fit`` on all rows.

    Parameters
    ----------
    coef_sd, noise : float, scale prior or "evidence"
        The sds of the coefficients and of the noise.
    fit_intercept : bool
        If false, the intercept is 0.

    Examples
    --------
    >>> regressor = mp.BayesianRegressor(coef_sd=1, noise=1).fit([[-1], [0], [1]], [0, 3, 6])
    >>> regressor.coef_.round(2), regressor.predict([[2]]).round(2)
    (array([2.]), array([7.]))
    """

    def __init__(self, coef_sd: Any = "evidence", noise: Any = "evidence", fit_intercept: bool = True) -> None:
        self.coef_sd, self.noise, self.fit_intercept = coef_sd, noise, fit_intercept

    @shows_progress("Fitting")
    def fit(self, X: Any, y: Any) -> Self:
        return self._fit_ridge(X, y, None)

    @shows_progress("Fitting")
    def partial_fit(self, X: Any, y: Any) -> Self:
        return self._fit_ridge(X, y, getattr(self, "ridge_", None))

    def _fit_ridge(self, X: Any, y: Any, previous_ridge: ArrayRegression | None) -> Self:
        scales = validate_scale("coef_sd", self.coef_sd), validate_scale("noise", self.noise)
        X, y = validate_data(self, X, y, reset=previous_ridge is None, dtype=np.float64, y_numeric=True)
        self.ridge_ = ArrayRegression(X, y, bool(self.fit_intercept), *scales, previous_ridge)
        self.intercept_, self.coef_ = self.ridge_.intercept, self.ridge_.coef
        self.noise_sd_ = self.ridge_.noise_sd
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the predictive mean and, if ``return_std`` is true, the predictive sd including the noise."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, dtype=np.float64)
        mean = X @ self.coef_ + self.intercept_
        return (mean, self.ridge_.compute_predictive_sd(X)) if return_std else mean


class BayesianClassifier(ClassifierMixin, BaseEstimator):
    """coef ~ prior;  y ~ Bernoulli(logistic(intercept + X coef)), for two classes.

    Probabilities are averaged over the posterior.

    Parameters
    ----------
    prior, intercept : prior
        As for ``Logistic``.
    draws : int
        As for ``fit``.
    random_state : int, RandomState or None
        The seed.

    Examples
    --------
    >>> classifier = mp.BayesianClassifier().fit([[0], [1], [2], [3], [4], [5]], list("aababb"))
    >>> classifier.predict([[0], [5]]).tolist()
    ['a', 'b']
    """

    def __init__(self, prior: Any = None, intercept: Any = None, draws: Any = None, random_state: Any = 0) -> None:
        self.prior, self.intercept, self.draws, self.random_state = prior, intercept, draws, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) != 2:
            class_count_text = f"{len(self.classes_)} class" + "es" * (len(self.classes_) > 1)
            raise ValueError(f"Only binary classification is supported. y has {class_count_text}.")
        seed = self.random_state
        seed = int(seed.randint(2**31)) if isinstance(seed, np.random.RandomState) else seed
        model = Logistic("y ~ .", self.prior, self.intercept)
        self.fit_ = fit(model, _build_frame(X).assign(y=codes), draws=self.draws, seed=seed)
        mean = self.fit_.posterior.draws["coef"].mean(axis=0)
        self.intercept_, self.coef_ = mean[:1], mean[None, 1:]
        return self

    def predict_proba(self, X: Any) -> Array:
        check_is_fitted(self)
        probability = self.fit_.predict(Table(_build_frame(validate_data(self, X, reset=False, dtype=np.float64)))).mean
        return np.column_stack([1 - probability, probability])

    def predict(self, X: Any) -> Array:
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]


def _build_frame(X: Array) -> pd.DataFrame:
    return pd.DataFrame(X).add_prefix("x")
