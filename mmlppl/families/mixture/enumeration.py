"""A small mixture with known sds, solved by summing over every assignment of rows to components."""

from typing import TYPE_CHECKING

import numpy as np
from scipy.special import gammaln, ndtr

from mmlppl.arrays import Array, Draws, log_sum_exp, normal_logpdf, select_spaced_indices
from mmlppl.core.base import compute_density_expectations
from mmlppl.core.prediction import invert_cdf
from mmlppl.core.solutions import TAIL_PROBABILITIES, Expectation, Moments, Reference, ReferenceStatistics, Scores
from mmlppl.families.joint import get_mean_and_cholesky

if TYPE_CHECKING:
    from mmlppl.families.mixture.problem import MixtureProblem

MAX_ASSIGNMENT_COUNT = 300_000


class Enumeration(Reference):
    """Arrays have shape (assignment, component, column). Given an assignment, weights and means are conjugate."""

    def __init__(self, problem: MixtureProblem, omitted_row: int | None = None) -> None:
        model, k = problem.model, problem.model.k
        prior_mean, cholesky = get_mean_and_cholesky(model.means, problem.layout.width)
        self.problem, self.prior_mean, prior_var = problem, prior_mean, np.diag(cholesky) ** 2
        self.noise_var = np.array(model.column_scales) ** 2 + problem.layout.floor**2
        self.values = np.delete(problem.values, [] if omitted_row is None else omitted_row, axis=0) - prior_mean
        n_rows, concentration = len(self.values), problem.concentration
        self.labels = np.arange(k**n_rows)[:, None] // k ** np.arange(n_rows) % k
        counts = np.stack([(self.labels == j).sum(axis=1) for j in range(k)], axis=1)
        sums = np.stack([(self.labels == j) @ self.values for j in range(k)], axis=1)
        self.variances = 1 / (1 / prior_var + counts[..., None] / self.noise_var)
        self.means = self.variances * sums / self.noise_var
        self.concentrations = concentration + counts
        log_joint = gammaln(self.concentrations).sum(axis=1) - gammaln(concentration.sum() + n_rows)
        log_joint += gammaln(concentration.sum()) - gammaln(concentration).sum()
        log_joint += (np.log(self.variances / prior_var) + self.means**2 / self.variances).sum(axis=(1, 2)) / 2
        log_joint += normal_logpdf(self.values, self.noise_var).sum()
        self._log_evidence = float(log_sum_exp(log_joint))
        self.log_probabilities = log_joint - self._log_evidence

    @property
    def log_evidence(self) -> float:
        return self._log_evidence

    @property
    def _weights(self) -> Array:
        return self.concentrations / self.concentrations.sum(axis=1, keepdims=True)

    def _compute_log_predictive(self, row: Array) -> float:
        log_joint = normal_logpdf(row - self.means, self.variances + self.noise_var).sum(axis=2) + np.log(self._weights)
        return float(log_sum_exp((log_joint + self.log_probabilities[:, None]).ravel()))

    def compute_scores(self) -> Scores:
        loo = [self.log_evidence - Enumeration(self.problem, row).log_evidence for row in range(len(self.values))]
        return Scores.from_lppd(
            np.array(loo),
            np.array([self._compute_log_predictive(row) for row in self.values]),
            np.full(len(loo), np.nan),
        )

    def compute_reference_statistics(self, draws: Draws) -> ReferenceStatistics:
        """Return statistics of label-invariant quantities only."""
        probabilities, model = np.exp(self.log_probabilities), self.problem.model
        centres, sds = (self.means.mean(axis=1) + self.prior_mean, np.sqrt(self.variances.sum(axis=1)) / model.k)
        mean = probabilities @ centres
        sd = np.sqrt(probabilities @ (sds**2 + (centres - mean) ** 2))

        def cdf(column: int | Array, values: Array) -> Array:
            columns = np.broadcast_to(column, values.shape)
            return np.array(
                [probabilities @ ndtr((x - centres[:, j]) / sds[:, j]) for x, j in zip(values, columns, strict=True)]
            )

        quantiles = [
            invert_cdf(lambda values, columns: cdf(columns, values), tail, mean, sd) for tail in TAIL_PROBABILITIES
        ]
        labels = [f"average of the means of {name}" for name in model.columns]
        moments = Moments(mean, sd, np.array(quantiles))
        return ReferenceStatistics(
            labels,
            draws["means"].mean(axis=1),
            moments,
            np.ones((1, 1)),
            self._compute_expectations(draws, probabilities),
            cdf,
        )

    def _compute_expectations(self, draws: Draws, probabilities: Array) -> list[Expectation]:
        problem, total = self.problem, self.concentrations[0].sum()
        rows = np.unique(np.argsort(self.values[:, 0])[select_spaced_indices(len(self.values), 4)])
        expectations = compute_density_expectations(
            problem, draws, rows, np.exp([self._compute_log_predictive(self.values[row]) for row in rows])
        )
        for j, name in enumerate(problem.model.columns):
            means = draws["means"][:, :, j] - self.prior_mean[j]
            exact = probabilities @ (self._weights * self.means[..., j]).sum(axis=1) + self.prior_mean[j]
            expectations.append(
                Expectation(
                    f"mixture mean of {name}", "mean", (draws["weights"] * draws["means"][..., j]).sum(axis=1), exact
                )
            )
            exact = probabilities @ (self.means[..., j] ** 2 + self.variances[..., j]).sum(axis=1)
            expectations.append(Expectation(f"squared means of {name}", "mean", (means**2).sum(axis=1), exact))
        if problem.model.k == 1:
            return expectations
        exact = probabilities @ (self._weights * (self.concentrations + 1)).sum(axis=1) / (total + 1)
        expectations.append(Expectation("squared weights", "mean", (draws["weights"] ** 2).sum(axis=1), exact))
        log_joint = problem.model.compute_component_log_densities(draws, problem.values[rows])
        membership = np.exp(log_joint - log_sum_exp(log_joint, axis=0))
        for i in range(len(rows) - 1):
            co_assignment_probability = float(probabilities @ (self.labels[:, rows[i]] == self.labels[:, rows[i + 1]]))
            if 0.02 < co_assignment_probability < 0.98:  # otherwise rare draws dominate the mean
                quantity, joint_membership = (
                    problem.table.describe_rows(rows[i : i + 2]),
                    membership[:, i] * membership[:, i + 1],
                )
                expectations.append(
                    Expectation(quantity, "share a component", joint_membership.sum(axis=0), co_assignment_probability)
                )
        return expectations
