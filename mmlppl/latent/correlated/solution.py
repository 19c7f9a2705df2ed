"""The posterior under correlated noise: closed forms at weighted nodes, with exact draws of the effects at each."""

import numpy as np

from mmlppl.arrays import Array
from mmlppl.core.left_out import Reweighted
from mmlppl.core.solutions import Request
from mmlppl.core.weighted import WeightedSolution, estimate_pareto_k
from mmlppl.integrators.sobol import REPLICATE_COUNT, StoppingCriteria
from mmlppl.latent.bound import BoundRegression
from mmlppl.latent.correlated_integrand import CorrelatedIntegrand
from mmlppl.latent.sobol_posterior import integrate_hyperparameters
from mmlppl.solvers.mixtures import Residuals

_FLOP_BUDGET, _TARGET_ERROR = 1e10, 0.01
_MAX_SCORE_CELL_COUNT, _MIN_SCORE_NODE_COUNT, _MAX_SCORE_NODE_COUNT = 8_000_000, 16, 512


def solve_correlated(problem: BoundRegression, request: Request) -> CorrelatedSolution | None:
    """Return None if the weights are too uneven."""
    proposal, rng = problem.engine.proposal, request.create_rng()
    integrand = proposal.integrand
    assert isinstance(integrand, CorrelatedIntegrand)
    count = 2 ** int(np.clip(np.log2(_FLOP_BUDGET / integrand.estimate_flop_count()), 6, 10))
    count *= (4 if proposal.dimension > 6 else 1) * (4 if request.method == "check" else 1)
    criteria = StoppingCriteria(count, 8 * count, count / 4, _TARGET_ERROR * max(1, 1024 / count) ** (1 / 3))
    nodes = integrate_hyperparameters(proposal, criteria, rng)
    if proposal.dimension and not criteria.are_met(nodes, slack=3):
        return None
    indices = np.flatnonzero(nodes.weights > 1e-14)
    points, repeats, parts = nodes.points[indices], 2 * max(1, round(request.n_draws / len(indices) / 2)), []
    for chunk in integrand.split_nodes(len(points)):
        # Antithetic pairs make the means exact.
        standard = rng.standard_normal((len(points[chunk]), repeats // 2, integrand.prior.layout.size))
        parts.append(integrand.condition(points[chunk]).unwhiten(np.concatenate([standard, -standard], axis=1)))
    draws = problem.latent.build_draws(
        np.repeat(points, repeats, axis=0), np.concatenate(parts).reshape(len(points) * repeats, -1), rng
    )
    replicates = np.repeat(indices, repeats) if proposal.dimension else np.arange(repeats)
    solution = CorrelatedSolution(
        problem,
        draws | {"_replicate": replicates % REPLICATE_COUNT},
        np.repeat(nodes.log_ratios[indices], repeats),
        nodes.log_integral + problem.latent.log_flat_volume + problem.log_jacobian,
        nodes.error if proposal.dimension else 0.0,
        estimate_pareto_k(nodes.log_ratios),
        "exact" if request.method == "exact" else "importance",
        request,
    )
    solution.points, solution.node_weights, solution.node_indices = points, nodes.weights[indices], indices
    solution.effective_size = nodes.effective_size if proposal.dimension else repeats / 2
    return solution


class CorrelatedSolution(WeightedSolution):
    problem: BoundRegression
    points: Array
    node_weights: Array
    node_indices: Array

    def reweight_rows(self) -> Reweighted:
        """On the first nodes, which are as evenly spread as all of them."""
        problem, integrand = self.problem, self.problem.engine.proposal.integrand
        assert isinstance(integrand, CorrelatedIntegrand)
        affordable_count = 2 ** int(np.log2(max(_MAX_SCORE_CELL_COUNT / len(problem.modelled), 1)))
        count = int(np.clip(affordable_count, _MIN_SCORE_NODE_COUNT, _MAX_SCORE_NODE_COUNT))
        residuals = Residuals(*map(np.hstack, zip(*map(integrand.compute_residuals, self.points[:count]), strict=True)))
        weights = self.node_weights[:count] / self.node_weights[:count].sum()
        replicates = self.node_indices[:count] % REPLICATE_COUNT
        scores = Reweighted.from_log_likelihood(residuals.compute_left_out_log_densities(), weights, replicates)
        lppd, variance = residuals.compute_waic_terms(np.log(weights))
        return scores._replace(loo=scores.loo + problem.log_slopes, lppd=lppd + problem.log_slopes, variance=variance)
