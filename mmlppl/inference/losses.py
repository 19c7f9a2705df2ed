"""Losses, and solvers for a mean loss plus strength · Σ|w|^power on centred columns (MML 8.2)."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

from mmlppl.arrays import Array, compute_column_norms
from mmlppl.errors import DataError, require_choice

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

LOSSES: dict[str, Callable[[Array, Array], Array]] = {
    "squared": lambda y, f: (y - f) ** 2,
    "half_squared": lambda y, f: (y - f) ** 2 / 2,
    "absolute": lambda y, f: np.abs(y - f),
    "hinge": lambda y, f: np.maximum(1 - y * f, 0),
    "cross_entropy": lambda y, f: np.logaddexp(0, -y * f),
    "zero_one": lambda y, f: 1.0 * ((f > 0) != (y > 0)),
}
CLASS_LOSSES = ("hinge", "cross_entropy", "zero_one")


def empirical_risk(y: ArrayLike, outputs: ArrayLike, loss: str = "squared") -> float:
    """The mean loss of some predictions.

    Parameters
    ----------
    y : array
        The targets. For hinge, cross-entropy and 0-1 they are ±1, or 0 and 1.
    outputs : array
        The predictor's real values, in the same shape.
    loss : str
        ``"squared"``, ``"half_squared"``, ``"absolute"``, ``"hinge"``, ``"cross_entropy"`` or ``"zero_one"``.

    Returns
    -------
    float

    Examples
    --------
    >>> mp.empirical_risk([1, 1, -1, -1], [0.8, -0.2, -0.5, 0.1], "zero_one")
    0.5
    """
    require_choice("loss", loss, list(LOSSES))
    try:
        y, outputs = np.asarray(y, dtype=float), np.asarray(outputs, dtype=float)
    except TypeError, ValueError:
        raise DataError("y and outputs must hold numbers.") from None
    if y.shape != outputs.shape or not y.size or not np.isfinite([y, outputs]).all():
        raise DataError(f"y and outputs must be finite and of one shape, not {y.shape} and {outputs.shape}.")
    if loss in CLASS_LOSSES:
        if not (np.isin(y, (-1, 1)).all() or np.isin(y, (0, 1)).all()):
            raise DataError(f"For the {loss} loss, y must be -1 and 1, or 0 and 1.")
        y = np.where(y > 0, 1.0, -1.0)
    return float(LOSSES[loss](y, outputs).mean())


def _compute_loss_gradient(loss: str, y: Array, outputs: Array) -> Array:
    if loss == "squared":
        return 2 * (outputs - y)
    return -y * (y * outputs < 1 if loss == "hinge" else expit(-y * outputs))


def _fit_estimator(estimator: BaseEstimator, columns: Array, y: Array) -> tuple[float, Array]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Maximum number of iteration")  # SGD runs a fixed number of epochs
        estimator.fit(columns, y)
    return float(np.ravel(estimator.intercept_)[0]), np.ravel(estimator.coef_)


def _has_similar_scales(norms: Array) -> bool:
    return bool(norms.max() < 5 * norms.min())


def solve_svm(columns: Array, y: Array, has_intercept: bool, strength: float, seed: int) -> tuple[float, Array]:
    """Use scikit-learn, or the smoothed hinge if large or unequal column scales make it converge slowly."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.svm import SVC, LinearSVC

    cost = 1 / (2 * strength * len(y))
    if has_intercept and len(y) <= 2000:
        estimator = SVC(kernel="linear", C=cost, tol=1e-6, max_iter=200_000)
    else:  # liblinear penalises the intercept too. Centring and this scaling make that penalty small.
        scaling = {"intercept_scaling": 10 * np.sqrt(min(strength, 1))}
        estimator = LinearSVC(
            loss="hinge", C=cost, fit_intercept=has_intercept, max_iter=10_000, random_state=seed, **scaling
        )
    if _has_similar_scales(compute_column_norms(columns)) and cost * np.linalg.norm(columns[:100]) ** 2 < 1e5:
        with warnings.catch_warnings(), suppress(ConvergenceWarning):
            warnings.simplefilter("error", ConvergenceWarning)
            return _fit_estimator(estimator, columns, y)
    return solve_smoothed_hinge(columns, y, has_intercept, strength, 2)


def solve_logistic(columns: Array, y: Array, has_intercept: bool, strength: float) -> tuple[float, Array]:
    from sklearn.linear_model import LogisticRegression

    options = {"alpha": 2 * strength * len(y), "solver": "newton-cholesky", "tol": 1e-10}
    return _fit_estimator(LogisticRegression(fit_intercept=has_intercept, **options), columns, y)


def solve_smoothed_hinge(
    columns: Array, y: Array, has_intercept: bool, strength: float, power: float
) -> tuple[float, Array]:
    """Minimise a Huber-smoothed hinge of decreasing width. Splitting w by sign keeps the lasso's zeros exact."""
    from scipy.optimize import minimize

    column_scales, width = np.sqrt(len(y)) / compute_column_norms(columns), columns.shape[1]

    def compute_objective(point: Array, smoothing_width: float) -> tuple[float, Array]:
        positive_part, negative_part = point[1:].reshape(2, width) * column_scales
        margin_violation = 1 - y * (point[0] + columns @ (positive_part - negative_part))
        active = np.clip(margin_violation / smoothing_width, 0, 1)
        output_gradient, magnitudes = -(y * active) / len(y), positive_part + negative_part
        loss_gradient, penalty_gradient = output_gradient @ columns, strength * power * magnitudes ** (power - 1)
        value = (
            np.mean(active * (margin_violation - active * smoothing_width / 2)) + strength * (magnitudes**power).sum()
        )
        return value, np.concatenate(
            [
                [output_gradient.sum()],
                (penalty_gradient + loss_gradient) * column_scales,
                (penalty_gradient - loss_gradient) * column_scales,
            ]
        )

    point, bounds = np.zeros(2 * width + 1), [(None, None) if has_intercept else (0, 0)] + [(0, None)] * (2 * width)
    for smoothing_width in 10.0 ** -np.arange(7):
        options = {"ftol": 1e-14, "gtol": 1e-10, "maxiter": 1000}
        point = minimize(
            compute_objective, point, (smoothing_width,), "L-BFGS-B", jac=True, bounds=bounds, options=options
        ).x
    return float(point[0]), (point[1 : width + 1] - point[width + 1 :]) * column_scales


def solve_sgd(
    columns: Array, y: Array, has_intercept: bool, strength: float, power: float, loss: str, seed: int
) -> tuple[float, Array]:
    """Rescale all columns by one factor, so that the step size is scale-free and the minimiser is unchanged."""
    from sklearn.linear_model import SGDClassifier, SGDRegressor

    norms = np.sqrt(np.einsum("ij,ij->j", columns, columns))
    column_scale, target_scale = (
        np.linalg.norm(norms) / np.sqrt(len(y)) or 1.0,
        (np.std(y) or 1.0) if loss == "squared" else 1.0,
    )
    origin = y.mean() if has_intercept and loss == "squared" else 0.0
    y, strength = (y - origin) / target_scale, strength * (target_scale / column_scale) ** power / target_scale**2
    columns = np.multiply(columns, 1 / column_scale, order="C")  # C order avoids a second copy in scikit-learn
    epochs = int(np.clip(1e6 / len(y), 10, 5000))
    if power in (1, 2) and _has_similar_scales(np.where(norms > 0, norms, column_scale)):
        estimator_type, loss_name, penalty_factor = (
            (SGDRegressor, "squared_error", 0.5) if loss == "squared" else (SGDClassifier, loss, 1.0)
        )
        estimator = estimator_type(
            loss_name.replace("cross_entropy", "log_loss"),
            penalty=f"l{power:g}",
            alpha=penalty_factor * power * strength,
            fit_intercept=has_intercept,
            learning_rate="invscaling",
            eta0=0.3 / (1 + power * strength * (power == 2)),
            power_t=0.4,
            max_iter=epochs,
            tol=None,
            random_state=seed,
        )
        bias, weights = _fit_estimator(estimator, columns, y)
    else:
        bias, weights = _run_minibatch_descent(columns, y, has_intercept, strength, power, loss, seed)
    return origin + target_scale * bias, weights * target_scale / column_scale


def _run_minibatch_descent(
    columns: Array, y: Array, has_intercept: bool, strength: float, power: float, loss: str, seed: int
) -> tuple[float, Array]:
    """scikit-learn's SGD has no general power or step size per column. The last half of the steps is averaged."""
    rng, point, iterate_sum, step_count = np.random.default_rng(seed), np.zeros(columns.shape[1] + 1), 0.0, 20_000
    preconditioner = len(y) / columns.shape[1] / compute_column_norms(columns) ** 2
    for step in range(step_count):
        rows, learning_rate = rng.integers(len(y), size=64), 0.4 / (1 + step / 200) ** 0.5
        slopes = _compute_loss_gradient(loss, y[rows], point[0] + columns[rows] @ point[1:])
        point -= learning_rate * np.append(
            slopes.mean() * has_intercept, preconditioner * (slopes @ columns[rows]) / len(rows)
        )
        magnitudes = np.abs(point[1:]) + 1e-12  # an implicit step on the penalty, which cannot overshoot zero
        point[1:] /= 1 + learning_rate * preconditioner * strength * power * magnitudes ** (power - 2)
        iterate_sum = iterate_sum + point * (step >= step_count // 2)
    point = np.asarray(iterate_sum) / (step_count // 2)
    return float(point[0]), point[1:]
