"""The prior and the posterior of a fit's parameters, as the distributions that a hypothesis is tested under."""

from functools import cache, partial

import numpy as np

from mmlppl.arrays import Array, Draws, iter_row_blocks
from mmlppl.core.base import Problem
from mmlppl.core.solutions import flatten_draws
from mmlppl.core.weighted import WeightedSolution
from mmlppl.errors import ModelError, format_list
from mmlppl.inference.hypotheses.draws import NamedDraws
from mmlppl.inference.hypotheses.estimates import Distribution
from mmlppl.inference.hypotheses.gaussian import LinearForms, PosteriorMixture, PriorMixture, split_prior_points
from mmlppl.inference.hypotheses.result import Hypotheses, HypothesisTest, evaluate_hypotheses
from mmlppl.inference.posterior import Posterior
from mmlppl.inference.sample import SIMULATING
from mmlppl.latent.bound import BoundRegression
from mmlppl.latent.gaussian_solution import GaussianSolution

MIN_PRIOR_DRAW_COUNT, PRIOR_DRAW_COUNT = 1000, 10_000


def list_labels(problem: Problem) -> dict[str, None]:
    """Return the labels in order, as keys."""
    return dict.fromkeys(label for variable in problem.variables for label in variable.labels)


def evaluate_parameter_hypotheses(posterior: Posterior, hypotheses: Hypotheses) -> HypothesisTest:
    labels = list_labels(posterior.problem)
    return evaluate_hypotheses(hypotheses, labels, partial(_get_posterior, posterior), partial(_get_prior, posterior))


def require_bayes_factor(posterior: Posterior) -> None:
    """Raise ``ModelError`` with the reason if no hypothesis about this posterior has a Bayes factor."""
    problem = posterior.problem
    if problem.improper:
        raise ModelError("The prior is improper. Use proper priors.")
    if problem.tuned:
        raise ModelError(f"{format_list(problem.tuned)} was set by maximising the evidence. Give it a prior.")
    if posterior.diagnostics and posterior.diagnostics.trouble:
        raise ModelError(f"The draws are unreliable: {posterior.diagnostics.trouble}.")


def _select_columns(problem: Problem, draws: Draws, names: list[str]) -> dict[str, Array]:
    columns: dict[str, Array] = {}
    for variable in problem.variables:
        if indices := {label: index for index, label in enumerate(variable.labels) if label in names}:
            columns |= dict(zip(indices, flatten_draws([variable], draws)[:, [*indices.values()]].T, strict=True))
    return columns


def _get_posterior(posterior: Posterior, names: list[str]) -> Distribution:
    solution = getattr(posterior, "exact", None)

    def get_draws() -> NamedDraws:
        draws = solution.nodes if isinstance(solution, WeightedSolution) else posterior.draws
        return NamedDraws(
            _select_columns(posterior.problem, draws, names), draws.get("_share"), draws.get("_replicate")
        )

    if isinstance(solution, GaussianSolution):
        forms = LinearForms.from_coefficients(solution.problem)
        return PosteriorMixture(solution, forms, get_draws, posterior.settings.create_rng(SIMULATING, 1))
    return get_draws()


def _get_prior(posterior: Posterior, names: list[str]) -> Distribution:
    require_bayes_factor(posterior)
    problem, rng = posterior.problem, posterior.settings.create_rng(SIMULATING, 2)
    if not isinstance(problem, BoundRegression):
        if arbitrary := set(names) - set(problem.compute_invariants(posterior.draws)):
            raise ModelError(f"The prior does not identify {format_list(sorted(arbitrary))}, whose label is arbitrary.")
        used = [variable.name for variable in problem.variables if not set(names).isdisjoint(variable.labels)]
        return NamedDraws(_select_columns(problem, posterior.sample_prior(used, PRIOR_DRAW_COUNT, rng), names))

    latent = problem.latent
    points = sample_hyperparameters(problem, PRIOR_DRAW_COUNT, rng)

    @cache
    def get_draws() -> NamedDraws:
        blocks = iter_row_blocks(len(points), latent.prior.layout.size)
        parts = [
            _select_columns(problem, sample_regression_prior(problem, points[rows], rng), names) for rows in blocks
        ]
        return NamedDraws({name: np.concatenate([part[name] for part in parts]) for name in names})

    if latent.prior.is_laplace.any() or not problem.model.linear_predictors[0].is_reported:
        return get_draws()
    return PriorMixture(problem, LinearForms.from_coefficients(problem), get_draws, points)


def sample_hyperparameters(problem: BoundRegression, count: int, rng: np.random.Generator) -> Array:
    """Return draws from their prior. A Gaussian process needs a factorisation for each, so it gets fewer."""
    count = MIN_PRIOR_DRAW_COUNT if problem.latent.prior.layout.process_blocks else count
    return np.array([problem.latent.prior.space.sample_point(rng) for _ in range(count)])


def sample_regression_prior(problem: BoundRegression, points: Array, rng: np.random.Generator) -> Draws:
    """Return a draw of every variable at each of the hyperparameters' ``points``."""
    latent, blocks = problem.latent, split_prior_points(problem, points)
    with np.errstate(all="ignore"):  # a heavy-tailed scale may overflow
        parts = [latent.build_draws(block, latent.prior.sample_effects(block, rng), rng) for block in blocks]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
