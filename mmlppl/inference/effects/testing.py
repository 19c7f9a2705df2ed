"""Hypotheses about the rows of an effect, a contrast or a slope."""

import re
from functools import partial

import numpy as np

from mmlppl.arrays import Array
from mmlppl.errors import ModelError
from mmlppl.inference.effects.estimands import Estimands, JointDraws
from mmlppl.inference.effects.evaluation import build_linear_functions
from mmlppl.inference.hypotheses import HypothesisTest, NamedDraws, evaluate_hypotheses
from mmlppl.inference.hypotheses.estimates import Distribution
from mmlppl.inference.hypotheses.gaussian import LinearForms, PosteriorMixture, PriorMixture
from mmlppl.inference.hypotheses.parameters import PRIOR_DRAW_COUNT, require_bayes_factor, sample_hyperparameters
from mmlppl.inference.hypotheses.result import Hypotheses, parse_hypotheses
from mmlppl.inference.sample import SIMULATING
from mmlppl.latent.bound import BoundRegression

_MAX_UNDEFINED_FRACTION = 0.001
"""Of the prior's draws. A heavy-tailed prior overflows in a few, which are dropped."""


def evaluate_row_hypotheses(estimands: Estimands, row_labels: list[str], hypotheses: Hypotheses) -> HypothesisTest:
    """``value[label]`` is one row. A hypothesis with a bare ``value`` is tested for every estimable row."""
    indices = {f"value[{label}]": index for index, label in enumerate(row_labels)}
    indices = {name: index for name, index in indices.items() if not estimands.is_inestimable[index]}
    if not indices:
        raise ModelError("No row of this result is estimable, so there is nothing to test. See its notes.")
    texts = []
    for hypothesis in parse_hypotheses(hypotheses, ["value", *indices]):
        is_repeated = "value" in hypothesis.names and len(row_labels) > 1
        texts += [_substitute_row(hypothesis.text, hypothesis.names, name) for name in indices if is_repeated]
        texts += [] if is_repeated else [hypothesis.text]
    indices |= {"value": 0} if len(row_labels) == 1 else {}
    forms = _build_linear_forms(estimands, indices)
    get_posterior, get_prior = (partial(get, estimands, indices, forms) for get in (_get_posterior, _get_prior))
    test = evaluate_hypotheses(texts, indices, get_posterior, get_prior)
    test.notes.extend(["Rows that are not estimable are left out."] * bool(estimands.is_inestimable.any()))
    return test


def _substitute_row(text: str, names: list[str], row_name: str) -> str:
    """Replace each bare ``value``. The word may also occur inside one of ``names``."""
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(pattern, lambda match: row_name if match[0] == "value" else match[0], text)


def _build_linear_forms(estimands: Estimands, indices: dict[str, int]) -> LinearForms | None:
    """Return the rows as linear functions of the coefficients alone, if they are."""
    (cells, *other_models), *other_outputs = estimands.by_output
    is_ratio = estimands.pairs is not None and estimands.pairs.kind != "difference"
    if other_models or other_outputs or is_ratio or not cells.submodel.is_linear:
        return None
    (dense, groups, new), offset, *_ = build_linear_functions(cells, estimands.pairs)
    if (groups is not None and groups.count_nonzero()) or (new is not None and new.any()):
        return None
    return LinearForms(indices, dense, offset)


def _select_rows(draws: JointDraws, indices: dict[str, int], names: list[str]) -> NamedDraws:
    values: dict[str, Array] = {name: draws.values[indices[name]] for name in names}
    return NamedDraws(values, draws.weights, draws.replicates)


def _get_posterior(
    estimands: Estimands, indices: dict[str, int], forms: LinearForms | None, names: list[str]
) -> Distribution:
    def get_draws() -> NamedDraws:
        return _select_rows(estimands.posterior_draws, indices, names)

    solution = estimands.by_output[0][0].submodel.gaussian
    if forms is None or solution is None:
        return get_draws()
    return PosteriorMixture(solution, forms, get_draws, estimands.posterior.settings.create_rng(SIMULATING, 1))


def _get_prior(
    estimands: Estimands, indices: dict[str, int], forms: LinearForms | None, names: list[str]
) -> Distribution:
    require_bayes_factor(estimands.posterior)

    def get_draws() -> NamedDraws:
        values, weights, replicates = estimands.prior_draws
        is_defined = ~np.isnan(values[[indices[name] for name in names]]).any(axis=0)
        if is_defined.mean() < 1 - _MAX_UNDEFINED_FRACTION:
            raise ModelError("The prior is so wide that the value overflows. Use a narrower prior.")
        weights = weights[is_defined] / weights[is_defined].sum()
        return _select_rows(JointDraws(values[:, is_defined], weights, replicates[is_defined]), indices, names)

    problem = estimands.posterior.problem
    if forms is None or not isinstance(problem, BoundRegression) or problem.latent.prior.is_laplace.any():
        return get_draws()
    points = sample_hyperparameters(problem, PRIOR_DRAW_COUNT, estimands.posterior.settings.create_rng(SIMULATING, 2))
    return PriorMixture(problem, forms, get_draws, points)
