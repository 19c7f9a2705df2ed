"""Notes that report coefficients under a log or logit link as ratios."""

from collections import Counter
from collections.abc import Iterator
from itertools import product

import numpy as np

from mmlppl.arrays import compute_weighted_row_quantiles, get_draw_weights
from mmlppl.core.solutions import flatten_draws
from mmlppl.formulas.design import Design
from mmlppl.formulas.expression import get_function_name
from mmlppl.formulas.formula import list_column_names
from mmlppl.inference.effects.submodels import build_submodels
from mmlppl.inference.intervals import compute_tails, format_percent
from mmlppl.inference.posterior import Posterior
from mmlppl.latent.specification import ZERO_ARGUMENTS, Specification
from mmlppl.likelihoods.links import LINKS
from mmlppl.terms import LinearPredictor

_MAX_RATIO_COUNT = 12


def get_ratio_name(model: Specification) -> str | None:
    """What the exponentials of the mean's coefficients are called."""
    likelihood = model.likelihood
    if model.event and get_function_name(model.response.modelled) == "log":
        return "time ratios"
    if (name := LINKS[likelihood.link].ratio) is None:
        return None
    if model.base_likelihood.ratio_name is None and likelihood.link == "log" and not likelihood.discrete:
        return "ratios of means"
    return f"{model.base_likelihood.ratio_name or name}s"


def describe_ratios(posterior: Posterior, prob: float) -> list[str]:
    model = posterior.problem.model
    if not isinstance(model, Specification):
        return []
    names = {"": get_ratio_name(model)} | dict.fromkeys(ZERO_ARGUMENTS, "odds ratios")
    notes = []
    for predictor in model.linear_predictors:
        if (name := names.get(predictor.name)) and (ratios := _format_ratios(posterior, predictor, prob)):
            subject = {"": "", "hurdle": " for a zero", "zero_inflation": " for a structural zero"}[predictor.name]
            notes.append(f"As {name}{subject}, with {format_percent(prob)} intervals: {ratios}.")
    return notes


def _format_ratios(posterior: Posterior, predictor: LinearPredictor, prob: float) -> str:
    variable = next(entry for entry in posterior.problem.variables if entry.name == f"{predictor.prefix}coef")
    terms = {predictor.design.labels[index] for index in _find_ratio_indices(predictor.design)}
    labels = {index: entry for index, entry in enumerate(product(*variable.coords.values())) if entry[-1] in terms}
    if not (indices := list(labels)[:_MAX_RATIO_COUNT]):
        return ""
    draws = build_submodels(posterior)[0].draws
    log_quantiles = compute_weighted_row_quantiles(
        flatten_draws([variable], draws)[:, indices].T, get_draw_weights(draws), np.append(0.5, compute_tails(prob))
    )
    with np.errstate(over="ignore"):
        rows = zip(indices, np.exp(log_quantiles), strict=True)
    descriptions = [
        f"{', '.join(labels[index])} {median:.3g} ({low:.3g} to {high:.3g})" for index, (median, low, high) in rows
    ]
    return "; ".join(descriptions + [f"and {len(labels) - len(indices)} more"] * (len(labels) > len(indices)))


def _find_ratio_indices(design: Design) -> Iterator[int]:
    """Yield coefficient indices, except for intercepts, bases, and columns that occur in more than one term."""
    formula = design.formula
    keys = [*formula.terms, *((smooth.basis,) for smooth in formula.smooths)]
    columns_by_term = {term: list_column_names([formula.factors[key] for key in term]) for term in keys}
    use_counts = Counter(name for names in columns_by_term.values() for name in names)
    for term, block, span in zip(design.block_terms, design.blocks, design.spans, strict=False):  # smooths come last
        if len(term) > 1 or any(use_counts[name] > 1 for name in columns_by_term[term]):
            continue
        is_categorical = all("levels" in design.learnt.kinds[slab.source] for slab in block.slabs)
        if is_categorical and not block.spans_constant:
            yield from range(span.start, span.stop)
