"""Stacking: the mixture of models with the best leave-one-out log score (Yao, Vehtari, Simpson and Gelman)."""

import numpy as np
import pandas as pd

from mmlppl.arrays import Array
from mmlppl.errors import warn_user

_MAX_CANDIDATES = 20
_MIN_LOG_RATIO = -30
_MAX_ITERATIONS = 500
_TOLERANCE_NATS = 1e-4
_DAMPING = 1e-12


def compute_stacking_weights(loo: dict[str, Array]) -> pd.Series:
    """Return each model's weight from its pointwise ``loo``, or NaN if the optimiser does not converge.

    The objective is the mean log score, so its scale does not depend on the row count. ArviZ maximises the sum,
    and from about a million rows its optimiser returns the starting point.
    """
    # Subtract each row's maximum and clip, so that no density overflows or is zero.
    scores = np.array(list(loo.values()))
    scores = np.maximum(scores - scores.max(axis=0), _MIN_LOG_RATIO)
    densities, row_count = np.exp(scores), scores.shape[1]

    weights = np.zeros(len(loo))
    initial_models = np.argsort(-scores.sum(axis=1), kind="stable")[:_MAX_CANDIDATES]
    weights[initial_models] = 1 / len(initial_models)
    for _ in range(_MAX_ITERATIONS):
        # The derivative of the objective as weight moves from the mixture to each model.
        slopes = densities @ (1 / (weights @ densities)) / row_count - 1
        # The KKT conditions are that no slope is positive. By concavity the largest bounds the remaining gain.
        if row_count * slopes.max() <= _TOLERANCE_NATS:
            return pd.Series(weights, list(loo))
        # The solution is sparse, so a step uses only the models with positive weight or the largest gradients.
        is_active, candidates = weights > 0, np.argsort(-slopes, kind="stable")[:_MAX_CANDIDATES]
        is_active[candidates[slopes[candidates] > 0]] = True
        weights[is_active] = _take_newton_step(densities[is_active], weights[is_active], slopes[is_active])
    warn_user(f"The stacking weights did not converge in {_MAX_ITERATIONS} iterations, and are withheld.")
    return pd.Series(np.nan, list(loo))


def _take_newton_step(densities: Array, weights: Array, slopes: Array) -> Array:
    """Maximise the quadratic model of the objective over non-negative weights, then run a line search.

    Subtracting the weights' sum from the objective replaces the constraint that they sum to 1.
    """
    from scipy.linalg import cholesky, solve_triangular
    from scipy.optimize import brentq, nnls

    ratios = densities / (weights @ densities)
    hessian = ratios @ ratios.T / ratios.shape[1]
    scales = np.sqrt(np.diag(hessian))
    # Equilibrate, and damp because the Hessian is singular if two models predict alike.
    root = cholesky(hessian / np.outer(scales, scales) + _DAMPING * np.eye(len(scales)))
    scaled_target, _ = nnls(root, root @ (weights * scales) + solve_triangular(root, slopes / scales, trans="T"))
    target = scaled_target / scales / (scaled_target / scales).sum()
    target_ratios = target @ ratios

    def compute_derivative(step_size: float) -> float:
        return np.mean((target_ratios - 1) / (1 - step_size + step_size * target_ratios))

    has_interior_maximum = compute_derivative(1) < 0 < compute_derivative(0)
    step_size = brentq(compute_derivative, 0, 1) if has_interior_maximum else 1.0
    return (1 - step_size) * weights + step_size * target
