"""The quantities in the rows of a query's result, as joint draws from the posterior or from the prior."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mmlppl.arrays import Array, Draws, get_draw_weights
from mmlppl.backend.sampling import DEFAULT_DRAWS
from mmlppl.core.base import NO_ROWS
from mmlppl.core.left_out import get_replicates
from mmlppl.errors import DataError, ModelError
from mmlppl.inference.effects.averages import CellAverages
from mmlppl.inference.effects.contrasts import CellPairs
from mmlppl.inference.effects.distributions import Distributions, MixtureDistributions
from mmlppl.inference.effects.evaluation import compute_distributions, evaluate_at_draws, find_inestimable
from mmlppl.inference.effects.submodels import Submodel
from mmlppl.inference.hypotheses.parameters import (
    MIN_PRIOR_DRAW_COUNT,
    PRIOR_DRAW_COUNT,
    sample_hyperparameters,
    sample_regression_prior,
)
from mmlppl.inference.sample import SIMULATING
from mmlppl.integrators.sobol import resample_indices
from mmlppl.latent.bound import BoundRegression

_PRIOR_BUDGET = 20_000_000
"""The budget is of draws times effects, or of draws times a tenth of the evaluated rows."""


class JointDraws(NamedTuple):
    values: Array
    """Quantities by draws."""
    weights: Array
    replicates: Array

    @classmethod
    def from_outputs(cls, outputs: Sequence[tuple[Array, Draws]]) -> JointDraws:
        """``outputs`` has the values of each response or category, with the draws at which they were evaluated."""
        draws = outputs[0][1]
        return cls(np.vstack([values for values, _ in outputs]), get_draw_weights(draws), get_replicates(draws))


class Estimands:
    """``by_output`` has, for each response or category, its cells in each of the models that ``weights`` averages."""

    def __init__(self, by_output: list[list[CellAverages]], weights: Array, pairs: CellPairs | None) -> None:
        self.by_output, self.weights, self.pairs = by_output, weights, pairs
        self.posterior = by_output[0][0].submodel.posterior

    @cached_property
    def distributions(self) -> list[Distributions]:
        """The marginal posteriors, for each output."""
        by_output = ([compute_distributions(cells, self.pairs) for cells in models] for models in self.by_output)
        return [parts[0] if len(parts) == 1 else MixtureDistributions(parts, self.weights) for parts in by_output]

    @cached_property
    def is_inestimable(self) -> Array:
        masks = ([find_inestimable(cells, self.pairs) for cells in models] for models in self.by_output)
        return np.concatenate([np.any(mask, axis=0) for mask in masks])

    def compute_quantiles(self, probabilities: Array) -> Array:
        quantiles = np.hstack([distribution.compute_quantiles(probabilities) for distribution in self.distributions])
        return np.where(self.is_inestimable, np.nan, quantiles)

    @cached_property
    def posterior_draws(self) -> JointDraws:
        parts = [
            JointDraws.from_outputs([evaluate_at_draws(cells, self.pairs) for cells in outputs])
            for outputs in zip(*self.by_output, strict=True)
        ]
        return JointDraws(
            np.where(self.is_inestimable[:, None], np.nan, np.hstack([part.values for part in parts])),
            np.concatenate([weight * part.weights for weight, part in zip(self.weights, parts, strict=True)]),
            np.concatenate([part.replicates for part in parts]),
        )

    def resample_posterior(self) -> Array:
        """Return equally weighted draws, as quantities by draws."""
        (values, weights, _), settings = self.posterior_draws, self.posterior.settings
        if len(self.weights) == 1 and not np.ptp(weights):
            return values
        rng = settings.create_rng(SIMULATING, 5)
        indices = resample_indices(weights, (settings.draws or DEFAULT_DRAWS) * settings.chains, rng.random())
        return values[:, rng.permutation(indices)]

    @cached_property
    def prior_draws(self) -> JointDraws:
        if len(self.weights) > 1:
            raise ModelError("This is an average of models. Test it on one fit, or use the comparison's bayes_factor.")
        outputs, draws_by_output = [], {}
        for (cells,) in self.by_output:
            submodel = cells.submodel
            if (output := submodel.model.output) not in draws_by_output:  # a response's categories share their draws
                draws_by_output[output] = self._sample_prior(cells)
            prior = Submodel(self.posterior, self._get_problem(submodel).model, None, submodel.scale, submodel.level)
            prior.draws = draws_by_output[output]
            with np.errstate(all="ignore"):  # a heavy-tailed scale may overflow
                prior_cells = CellAverages(prior, cells.cells, cells.reference, cells.derivative)
                outputs.append(evaluate_at_draws(prior_cells, self.pairs))
        return JointDraws.from_outputs(outputs)

    def _get_problem(self, submodel: Submodel) -> BoundRegression:
        problem = self.posterior.problem
        problem = problem.parts[submodel.model.output or 0] if problem.parts else problem
        if not isinstance(problem, BoundRegression):
            raise DataError(NO_ROWS)
        return problem

    def _sample_prior(self, cells: CellAverages) -> Draws:
        problems = [self._get_problem(models[0].submodel) for models in self.by_output]
        cost = max(problem.latent.prior.layout.size for problem in problems)
        cost += 0 if cells.submodel.is_linear else cells.cell_count * cells.n_rows // 10
        count = int(np.clip(_PRIOR_BUDGET // cost, MIN_PRIOR_DRAW_COUNT, PRIOR_DRAW_COUNT))
        problem = self._get_problem(cells.submodel)
        rng = self.posterior.settings.create_rng(SIMULATING, 6, cells.submodel.model.output or 0)
        return sample_regression_prior(problem, sample_hyperparameters(problem, count, rng), rng)
