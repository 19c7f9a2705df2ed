"""Choose each Gaussian process's knots and reference length scales from a pilot fit, and measure what they omit."""

from dataclasses import replace
from typing import Any

import numpy as np

from mmlppl.arrays import Array, select_spaced_indices
from mmlppl.formulas.bases import State
from mmlppl.formulas.smooths.process import DEFAULT_MAX_KNOT_COUNT, ProcessBasis, place_knots
from mmlppl.latent.problem import RegressionProblem
from mmlppl.terms.hyperparameters import NOISE_INDEX, Values
from mmlppl.terms.processes import Processes

_MAX_EXACT_COUNT, _MAX_EXACT_NON_GAUSSIAN_COUNT = 200, 40
"""Up to this many distinct points are all knots."""
_TOLERANCE, _MARGIN = 0.01, 1.3
"""The variance that the knots may omit, relative to a row's noise, at length scales this many times shorter."""
_MAX_OMITTED_TOTAL = 20.0
"""Of that variance over all rows. The error of the log evidence grows with it."""
_RBF_REFERENCE_RATIO = 0.4
_MAX_GROWTH = 2.5
"""Of the knots in one round. A pilot with far fewer could not resolve the length scale."""

type States = dict[str, dict[str, State]]
"""By predictor, and then by the call to ``gp``."""


def _find_mode(problem: RegressionProblem) -> tuple[Array, dict[str, float]]:
    """Return the hyperparameters' mode, and a typical row's information about each predictor."""
    model, engine = problem.model, problem.engine
    if model.has_gaussian_noise:
        point = engine.proposal.reference
        return point, {"": model.design.learnt.typical_weight * float(np.exp(-2 * point[NOISE_INDEX]))}
    mode = engine.modes[0]
    information = engine.observations.split_derivatives(mode.integrand.expansion.derivatives).information.mean(axis=-1)
    names = (predictor.name for predictor in model.linear_predictors)
    return mode.proposal.reference, dict(zip(names, np.diag(information).tolist(), strict=False))


def refine_processes(problem: RegressionProblem) -> tuple[States, Values, bool]:
    """Return new states, the hyperparameters' mode, and whether the pilot had enough knots to be final."""
    model, (point, informations) = problem.model, _find_mode(problem)
    values, states, is_final = problem.engine.prior.space.split(point[None]), dict[str, Any](), True
    for term in (term for term in problem.latent.prior.dense_terms if isinstance(term, Processes)):
        # The predictors of a categorical response share one design, as the levels of by= share their knots.
        name = term.predictor_name if term.predictor_name in model.auxiliary_formulas else ""
        design = next(predictor.design for predictor in model.linear_predictors if predictor.name == name)
        sds, predictor_states = np.exp(values[term.sd_name][0]), states.setdefault(name, {})
        for process, sd, (scales,) in zip(term.processes, sds, term.split_length_scales(values), strict=True):
            training = design.create_evaluator(problem.rows).evaluate_variables(design.formula.factors[process.source])
            # With longer scales than the process has, the rbf kernel's interpolant diverges between distant knots.
            scales = scales * (_RBF_REFERENCE_RATIO if process.basis.kernel == "rbf" else 1)
            basis = process.basis if process.basis.is_known else replace(process.basis, length_scales=scales)
            state = _refine_basis(
                basis,
                training.reshape(len(training), -1),
                sd**2 * informations[term.predictor_name],
                model.has_gaussian_noise,
            )
            is_final &= len(state["knots"]) <= _MAX_GROWTH * len(basis.knots)
            if len(state["knots"]) >= len(predictor_states.get(process.source, state)["knots"]):
                predictor_states[process.source] = state
    return states, values, is_final


def _refine_basis(basis: ProcessBasis, training: Array, signal_to_noise: float, is_gaussian: bool) -> State:
    max_exact_count = DEFAULT_MAX_KNOT_COUNT if basis.is_known else _MAX_EXACT_COUNT
    is_exact = len(np.unique(training, axis=0)) <= (max_exact_count if is_gaussian else _MAX_EXACT_NON_GAUSSIAN_COUNT)
    tolerance = 0.0 if is_exact else min(_TOLERANCE, _MAX_OMITTED_TOTAL / len(training)) / max(signal_to_noise, 1.0)
    state = place_knots(basis, training, DEFAULT_MAX_KNOT_COUNT, tolerance, _MARGIN)
    omitted = ProcessBasis(**state).interpolate(training[select_spaced_indices(len(training), 5000)])[1].mean()
    return state | {"error": 0.0 if omitted < 10 * basis.jitter else float(signal_to_noise * omitted)}
