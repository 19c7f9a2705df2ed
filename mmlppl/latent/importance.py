"""The method for any likelihood: draws from an approximation, corrected by importance weights."""

from collections.abc import Sequence

import numpy as np

from mmlppl.core.solutions import Request
from mmlppl.core.weighted import WeightedSolution, estimate_pareto_k
from mmlppl.integrators.sobol import REPLICATE_COUNT, StoppingCriteria, WeightedNodes, sample_until_converged
from mmlppl.latent.bound import BoundRegression
from mmlppl.latent.importance_proposals import PILOT_SIZE, ImportanceSampler, adapt_sampler
from mmlppl.latent.levels.nesting import Nesting, list_group_columns, select_nested_groupings
from mmlppl.latent.levels.proposal import adapt_marginal_sampler
from mmlppl.latent.levels.scores import GroupedSolution

_MAX_PARETO_K, _MAX_ADAPTATION_COUNT = 0.7, 2
_TARGET_ERROR, _MARGINAL_TARGET_ERROR = 0.006, 0.03
_CHEAP_EVALUATION_COUNT = 600_000
_FLOPS_PER_EVALUATION = 30_000
_MAX_EXACT_DIMENSION = 3
_EXACT_CRITERIA = StoppingCriteria(initial_count=2**17, max_count=2**18, effective_size=2**14, error=1e-4)


def _relax_criteria(criteria: StoppingCriteria, evaluation_count: int) -> StoppingCriteria:
    """A draw is costly if it integrates group effects or factorises a kernel. Only a small model gets them all."""
    count, affordable_count = (
        criteria.initial_count,
        2 ** int(np.log2(max(_CHEAP_EVALUATION_COUNT / evaluation_count, 1))),
    )
    initial_count = int(np.clip(affordable_count, max(count // 8, PILOT_SIZE), count))
    return StoppingCriteria(initial_count, criteria.max_count, count / 16, _MARGINAL_TARGET_ERROR)


def _needs_adaptation(nodes: WeightedNodes, criteria: StoppingCriteria) -> bool:
    """It costs as much as doubling the draws, which gains less than this."""
    return bool(nodes.effective_size) and (
        not criteria.are_met(nodes, slack=1.5) or estimate_pareto_k(nodes.log_ratios) > _MAX_PARETO_K
    )


def solve_by_importance(problem: BoundRegression, request: Request) -> WeightedSolution | None:
    """Return None if the weights are too uneven. In few dimensions, enough points make it as good as quadrature."""
    latent, size = problem.latent, problem.latent.prior.layout.size
    is_small = len(latent.prior.space.free) + size - (not latent.has_intercept) <= _MAX_EXACT_DIMENSION
    is_exact = is_small and request.method != "auto"
    if request.method == "exact" and not is_exact:
        return None
    count = 2 ** int(np.ceil(np.log2(max(request.n_draws, PILOT_SIZE) * (4 if request.method == "check" else 1))))
    criteria = StoppingCriteria(count, max(count, min(16 * count, 40_000_000 // size)), count / 4, _TARGET_ERROR)
    rng, modes = request.create_rng(), problem.engine.modes
    samplers: Sequence[ImportanceSampler]
    if is_marginal := bool(latent.prior.group_terms) and not is_exact:
        groupings = select_nested_groupings(list_group_columns(problem))
        nesting = Nesting(problem.engine.observations, latent.prior.layout, groupings)
        samplers = marginal_samplers = [adapt_marginal_sampler(mode, nesting, rng) for mode in modes]
        if request.method != "check":
            criteria = _relax_criteria(criteria, marginal_samplers[0].evaluation_count)
    else:
        samplers = [adapt_sampler(mode, rng) for mode in modes]
        if latent.prior.layout.process_blocks and request.method != "check":
            criteria = _relax_criteria(criteria, int(latent.prior.estimate_flop_count() / _FLOPS_PER_EVALUATION))
    if samplers[0].pilot.efficiency * criteria.max_count < criteria.effective_size / 2:
        return None

    def sample_modes(count: int) -> WeightedNodes:
        """Each mode's proposal serves the draws that are nearest to it."""
        parts = [sampler.sample(count) for sampler in samplers]
        for index, part in enumerate(parts if len(modes) > 1 else ()):
            nearest = np.argmin([mode.compute_distances(part.effects) for mode in modes], axis=0)
            part.log_ratios[:] += np.where(nearest == index, np.log(len(modes)), -np.inf)
        return parts[0].concatenate(*parts[1:])

    target = _EXACT_CRITERIA if is_exact else criteria
    # Heavy tails are the second attempt. An exact fit starts with them, to cover the posteriors without each row too.
    for has_heavy_tails in (True,) if is_exact else (False, True):
        for sampler in samplers if has_heavy_tails else ():
            sampler.use_heavy_tails()
        nodes = sample_modes(target.initial_count)
        for _ in range(_MAX_ADAPTATION_COUNT if len(modes) == 1 and not is_exact else 0):
            if not _needs_adaptation(nodes, target):
                break
            samplers[0].adapt(nodes)
            nodes = sample_modes(target.initial_count)
        nodes = sample_until_converged(nodes, sample_modes, target)
        if not criteria.are_met(nodes, slack=2.5):
            return None
        if (tail_shape := estimate_pareto_k(nodes.log_ratios)) <= _MAX_PARETO_K:
            break
    else:
        return None
    log_evidence = nodes.log_integral + latent.log_flat_volume + problem.log_jacobian
    indices = np.flatnonzero(nodes.weights > 1e-14)
    draws = latent.build_draws(nodes.points[indices], nodes.effects[indices], rng)
    draws["_replicate"] = indices % REPLICATE_COUNT
    method = "exact" if is_exact else "importance"
    return (GroupedSolution if is_marginal else WeightedSolution)(
        problem, draws, nodes.log_ratios[indices], log_evidence, nodes.error, tail_shape, method, request
    )
