"""The solution under Gaussian noise and a Gaussian prior: summaries, predictions and leave-one-out without refits."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from mmlppl.arrays import Array, Draws, iter_row_blocks
from mmlppl.core.left_out import MAX_EXACT_REFIT_COUNT, describe_refit_limit
from mmlppl.core.prediction import Prediction
from mmlppl.core.solutions import Exact, Moments, Request, Scores, Variable
from mmlppl.errors import DataError, ModelError
from mmlppl.latent.bound import BoundRegression
from mmlppl.latent.gaussian_posterior import GaussianPosterior
from mmlppl.latent.inputs import Inputs
from mmlppl.latent.prediction import build_prediction
from mmlppl.latent.predictive import NodeMixture
from mmlppl.latent.specification import Specification
from mmlppl.latent.summary import compute_targets, read_responses
from mmlppl.progress import iter_with_progress
from mmlppl.solvers.loadings import Loadings
from mmlppl.tables.table import Table

type InfluentialRows = dict[int, Array]
"""The rows whose LOO needs a refit: each as the factor holds it, followed by the log root of its weight."""


class GaussianSolution(Exact):
    predictive_tail_power: float | None
    coefficient_tail_power: float
    """The orders below which the moments of a new observation, and of the coefficients, exist."""

    def __init__(self, problem: BoundRegression, posterior: GaussianPosterior, request: Request) -> None:
        self.problem, self.posterior, self.request, self.error = problem, posterior, request, posterior.error

    @abstractmethod
    def _summarise_hyperparameter(self, variable: Variable, probabilities: Array) -> Moments: ...

    @property
    def log_evidence(self) -> float:
        return self.posterior.log_evidence + self.problem.latent.log_flat_volume + self.problem.log_scaling

    @property
    def effective_parameters(self) -> float:
        return self.posterior.effective_parameters

    def build_mixture(self, inputs: Inputs) -> NodeMixture:
        return NodeMixture(self.posterior, inputs)

    def build_coefficient_mixture(self) -> NodeMixture:
        design, group_size = self.problem.model.design, sum(grouping.size for grouping in self.problem.model.groupings)
        count = design.coef_width
        groups = sparse.csr_array((count, group_size)) if group_size else None
        return self.build_mixture(
            Inputs(Loadings(design.to_coef(np.eye(design.width))[:count], groups), np.zeros(count))
        )

    def compute_moments(self, variables: Sequence[Variable], probabilities: Array) -> Moments:
        return Moments.concatenate([self._summarise(variable, probabilities) for variable in variables])

    def _summarise(self, variable: Variable, probabilities: Array) -> Moments:
        if variable.name == "coef":
            mixture = self.build_coefficient_mixture()
        elif variable.name == "group_effect":
            size, width = variable.shape[0], self.problem.model.design.width
            loadings = Loadings(np.zeros((size, width)), sparse.eye_array(size, format="csr"))
            mixture = self.build_mixture(Inputs(loadings, np.zeros(size)))
        else:
            return self._summarise_hyperparameter(variable, probabilities)
        mean, variance = mixture.fitted_moments
        sd = np.sqrt(variance) if self.coefficient_tail_power > 2 or self.error else np.full(len(mean), np.inf)
        return Moments(mean, sd, mixture.compute_quantiles(probabilities, noisy=False))

    def sample(self, count: int, rng: np.random.Generator) -> Draws:
        return self.problem.latent.build_draws(*self.posterior.sample(count, rng), rng)

    def predict(self, table: Table) -> Prediction:
        prediction = build_prediction(self.problem.model, table, self.build_mixture, self.predictive_tail_power)
        prediction.attach_posterior(self.sample)
        return self.problem.attach_history(prediction)

    def compute_scores(self) -> Scores:
        problem = self.problem
        if problem.streamed:
            scores, influential = problem.streamed.compute_scores(self)
        else:
            scores, influential = score_table(problem.model, self.posterior, problem.rows)
        indices = list(influential)
        if self.error and len(indices) > MAX_EXACT_REFIT_COUNT:
            return scores._replace(reason=describe_refit_limit(len(indices), MAX_EXACT_REFIT_COUNT))
        for index in iter_with_progress(indices, len(indices), "Refitting without influential rows"):
            scores.loo[index] = self._refit(index, influential.pop(index))
            scores.excess[index] -= np.nan_to_num(scores.loo[index])
        # Each refit's evidence has its own error, and they all share this one's.
        return scores._replace(
            error=float(np.hypot(scores.error, self.error * np.sqrt(len(indices) * (1 + len(indices)))))
        )

    def _refit(self, index: int, row: Array) -> float:
        """Return a row's log density under the posterior of the others, or NaN if that is improper."""
        problem, model = self.problem, self.problem.model
        values, log_root_weight = row[:-1], row[-1]
        log_jacobian = log_root_weight + problem.log_slopes[index]
        if len(problem.modelled) == 1:
            return np.nan
        try:
            others = problem.remove_row(index, values).find_solution(self.request._replace(method="exact"))
            if not isinstance(others, GaussianSolution):
                return np.nan
            if self.error or model.groupings:  # nodes cover a far outlier poorly, so take the ratio of two evidences
                with_row, without_row = (
                    solution.log_evidence - solution.problem.log_scaling for solution in (self, others)
                )
                return float(with_row - without_row + log_jacobian)
            loadings, targets = np.split(values, [model.design.width])
            target = targets[[model.output or 0]]
            return float(others.posterior.compute_log_predictive(Loadings(loadings[None]), target)[0] + log_jacobian)
        except DataError, ModelError:
            return np.nan


def score_table(model: Specification, posterior: GaussianPosterior, table: Table) -> tuple[Scores, InfluentialRows]:
    """``table`` holds some of the training rows."""
    observed, output = read_responses(model, model.design, table), model.output or 0
    all_targets = compute_targets(model, model.design, table, observed)
    log_slopes = model.response.to_model(observed[output])[1]
    blocks = (
        [slice(0, len(table))] if model.groupings else iter_row_blocks(len(table), model.design.width // 4, least=1000)
    )
    parts, influential, error = [], {}, 0.0
    for rows in blocks:
        inputs = Inputs.from_table(model, table, rows)
        roots = None if inputs.weights is None else np.sqrt(inputs.weights)
        loadings, targets = inputs.loadings.scale_rows(roots), np.column_stack([values[rows] for values in all_targets])
        log_roots = np.zeros(len(targets)) if roots is None else np.log(roots)
        targets *= np.exp(log_roots)[:, None]
        scores, block_error = posterior.compute_scores(loadings, targets[:, output])
        parts.append(scores)
        error += block_error
        scores[:, :2] += (log_roots + log_slopes[rows])[:, None]
        for index in np.flatnonzero(np.isnan(scores[:, 0])).tolist():
            influential[rows.start + index] = np.concatenate(
                [loadings.dense[index], targets[index], log_roots[[index]]]
            )
    loo, lppd, variance = np.concatenate(parts).T.copy()
    return Scores.from_lppd(loo, lppd, variance, error), influential
