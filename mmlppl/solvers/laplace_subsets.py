"""Subsets of a generalised linear model's columns under a g-prior, by Laplace's method, many at a time."""

from typing import NamedTuple

import numpy as np

from mmlppl.arrays import Array, iter_row_blocks, log_sum_exp
from mmlppl.likelihoods import Likelihood
from mmlppl.solvers.newton import maximize_newton

_MAX_STEP_COUNT, _TOLERANCE = 100, 1e-9


class Modes(NamedTuple):
    """Each subset's Gaussian approximation. A column that is left out has weight 0 and a precision of 1."""

    weights: Array
    precisions: Array
    log_evidence: Array


class LaplaceSubsets:
    """The first column is the intercept, which is flat. The others are centred, and have ``precision`` as their prior.

    A subset is a row of booleans, one for each column.
    """

    def __init__(self, likelihood: Likelihood, columns: Array, y: Array, offset: Array, precision: Array) -> None:
        self.likelihood, self.columns, self.precision = likelihood, columns, precision
        self.y, self.offset = y[:, None], offset[:, None]

    def _build_priors(self, subsets: Array) -> tuple[Array, Array]:
        """The precisions, and the logs of their normalising constants, but for powers of 2π that cancel."""
        precisions = self.precision * subsets[:, None] * subsets[:, :, None]
        has_prior = subsets & (np.diag(self.precision) > 0)
        return precisions, np.linalg.slogdet(precisions + np.eye(len(self.precision)) * ~has_prior[:, None])[1] / 2

    def _compute_log_joint(self, weights: Array) -> Array:
        totals = np.zeros(len(weights))
        with np.errstate(all="ignore"):
            for rows in iter_row_blocks(len(self.y), len(weights)):
                linear = self.columns[rows] @ weights.T + self.offset[rows]
                totals += self.likelihood.total_log_density(self.y[rows], linear)
        return np.fmax(totals - ((weights @ self.precision) * weights).sum(axis=1) / 2, -np.inf)

    def _compute_derivatives(self, weights: Array) -> tuple[Array, Array]:
        width = weights.shape[1]
        scores, informations = -weights @ self.precision, np.zeros((len(weights), width**2))
        for rows in iter_row_blocks(len(self.y), len(weights) + width**2):
            columns = self.columns[rows]
            score, information = self.likelihood.slopes(self.y[rows], columns @ weights.T + self.offset[rows])
            scores += score.T @ columns
            informations += information.T @ (columns[:, :, None] * columns[:, None]).reshape(len(columns), -1)
        return scores, informations.reshape(-1, width, width)

    def find_modes(self, subsets: Array, start: Array) -> Modes:
        priors, log_constants = self._build_priors(subsets)
        excluded, latest = np.eye(subsets.shape[1]) * ~subsets[:, None], {}

        def compute_next_point(weights: Array) -> Array:
            latest["scores"], informations = self._compute_derivatives(weights)
            latest["precisions"] = informations * subsets[:, None] * subsets[:, :, None] + priors + excluded
            return weights + np.linalg.solve(latest["precisions"], (latest["scores"] * subsets)[..., None])[..., 0]

        def compute_decrement(before: Array, after: Array) -> float:
            return ((after - before) * latest["scores"]).sum(axis=1).max()

        weights = maximize_newton(
            self._compute_log_joint, compute_next_point, start * subsets, compute_decrement, _TOLERANCE, _MAX_STEP_COUNT
        ).point
        log_evidence = self._compute_log_joint(weights) + log_constants - np.linalg.slogdet(latest["precisions"])[1] / 2
        return Modes(weights, latest["precisions"], log_evidence)

    def sample(self, subsets: Array, modes: Modes, standard: Array) -> Array:
        """Turn standard normal draws, subsets by draws by columns, into weights."""
        roots = np.linalg.cholesky(modes.precisions).mT
        return modes.weights[:, None] + np.linalg.solve(roots, standard.mT).mT * subsets[:, None]

    def estimate_errors(self, subsets: Array, modes: Modes, rng: np.random.Generator, count: int = 2000) -> Array:
        """The true log evidences less Laplace's, by importance sampling on mirrored pairs."""
        half = rng.standard_normal((len(subsets), count // 2, subsets.shape[1])) * subsets[:, None]
        standard = np.concatenate([half, -half], axis=1)
        log_joints = np.array([self._compute_log_joint(weights) for weights in self.sample(subsets, modes, standard)])
        log_ratios = log_joints - self._compute_log_joint(modes.weights)[:, None] + (standard**2).sum(axis=2) / 2
        return log_sum_exp(log_ratios) - np.log(count)
