"""The Gaussian solution with many hyperparameters: closed forms at weighted nodes, with the error of their integral."""

from dataclasses import replace

import numpy as np

from mmlppl.arrays import Array, Draws
from mmlppl.core.solutions import Moments, ReferenceStatistics, Request, State, Variable, flatten_draws
from mmlppl.core.weighted import compute_weighted_moments, compute_weighted_reference
from mmlppl.latent.bound import BoundRegression
from mmlppl.latent.gaussian_solution import GaussianSolution
from mmlppl.latent.identifiability import require_noise_beside_groups
from mmlppl.latent.integrand import Integrand
from mmlppl.latent.sobol_posterior import NodeSummary, SobolPosterior, choose_criteria, integrate_hyperparameters
from mmlppl.solvers.normal_equations import NormalEquations
from mmlppl.solvers.wide_block import WideBlock

_MIN_EFFICIENCY = 0.05
"""Below this the nodes can miss a tail, and their error no longer shows it."""


def solve_on_sobol_points(problem: BoundRegression, request: Request) -> SobolSolution | None:
    """Return None if the weights are too uneven."""
    try:
        proposal = problem.engine.proposal
    except np.linalg.LinAlgError:  # no proposal fits an extreme prior
        return None
    criteria = choose_criteria(proposal.integrand)
    if request.method == "check":
        criteria = criteria._replace(
            initial_count=8 * criteria.initial_count, effective_size=8 * criteria.effective_size
        )
    require_noise_beside_groups(problem, proposal.reference)
    nodes = integrate_hyperparameters(proposal, criteria, request.create_rng())
    slack = 12 if problem.engine.layout.process_blocks else 3  # NUTS takes minutes on a process
    if proposal.dimension and not (criteria.are_met(nodes, slack) and nodes.efficiency > _MIN_EFFICIENCY):
        return None
    return SobolSolution(problem, SobolPosterior(proposal.integrand, NodeSummary.from_nodes(nodes)), request)


class SobolSolution(GaussianSolution):
    posterior: SobolPosterior

    def __init__(self, problem: BoundRegression, posterior: SobolPosterior, request: Request) -> None:
        super().__init__(problem, posterior, request)
        weights, noise_power = posterior.nodes.weights, getattr(problem.model.noise_scale, "powers", (0, np.inf))[1]
        self.method = f"{len(weights):,} weighted nodes" if self.error else "closed form"
        self.effective_size = float(1 / (weights**2).sum()) if self.error else np.inf
        self.coefficient_tail_power = noise_power + problem.observed.row_count - problem.latent.flat_count
        self.predictive_tail_power = self.coefficient_tail_power if self.error else None

    def _summarise_hyperparameter(self, variable: Variable, probabilities: Array) -> Moments:
        points, weights = self.posterior.nodes.points, self.posterior.nodes.weights
        values = flatten_draws([variable], self.problem.latent.build_hyperparameter_draws(points))
        return compute_weighted_moments(values, weights, probabilities)

    def compute_reference_statistics(self, draws: Draws) -> ReferenceStatistics:
        """From many draws at the nodes, whose own error is counted."""
        count = int(np.clip(2e7 / self.problem.latent.prior.layout.size, 4000, 50_000))
        effective_size = 1 / (1 / count + 1 / self.effective_size)
        return compute_weighted_reference(
            self.problem, self.sample(count, self.request.create_rng()), draws, effective_size
        )

    def get_state(self) -> State:
        """The hyperparameters are stored by name, so that their order in a point may change."""
        solver, nodes = self.posterior.integrand.solver, self.posterior.nodes
        return {
            "summary": replace(nodes, points=np.empty(0)),
            "hyperparameters": self.posterior.integrand.space.split(nodes.points),
            "equations": solver.equations,  # type: ignore[attr-defined]
            "wide_block": getattr(solver, "block", None),
        }

    @classmethod
    def from_state(
        cls,
        problem: BoundRegression,
        summary: NodeSummary,
        hyperparameters: Draws,
        equations: NormalEquations,
        wide_block: WideBlock | None,
    ) -> SobolSolution:
        engine, prior = problem.engine, problem.latent.prior
        points = prior.space.join(hyperparameters)
        engine.prior = prior.with_space(prior.space.fix_tuned(points[0]))
        integrand = Integrand(engine.prior, engine.build_dense_solver(equations, wide_block))
        return cls(problem, SobolPosterior(integrand, replace(summary, points=points)), Request())
