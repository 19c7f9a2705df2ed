"""``search``: every subset of a formula's terms, under a g-prior."""

from typing import Any

import numpy as np

from mmlppl.errors import ModelError, require_choice, require_count, require_positive, resolve_seed
from mmlppl.evaluation.subsets.gaussian import GaussianSearch
from mmlppl.evaluation.subsets.generalised import GeneralisedSearch
from mmlppl.evaluation.subsets.result import MAX_TERM_COUNT, Search
from mmlppl.families.regression import Regression
from mmlppl.formulas.expression import Functions
from mmlppl.priors import Beta
from mmlppl.progress import shows_progress
from mmlppl.tables.reading import Data, coerce_table
from mmlppl.tables.stream import coerce_stream

__all__ = ["Search", "search"]


@shows_progress("Searching")
def search(
    formula: str,
    data: Data,
    g: float | None = None,
    *,
    family: str | None = None,
    model_prior: Beta | str = "uniform",
    top: int = 100,
    functions: Functions | None = None,
    missing: str = "raise",
    seed: int | None = 0,
) -> Search:
    """Score every subset of the terms: a flat intercept, p(σ) ∝ 1/σ, and coef ~ N(0, g σ² (XᵀX)⁻¹).

    A factor's columns enter together, and an interaction only with those of its main effects that the formula has.

    Parameters
    ----------
    formula : str
        Its terms are the candidates. It has an intercept, and no groups or smooths.
    data : table or stream
        The rows on which every subset is scored.
    g : float, optional
        The number of rows, by default.
    family : "gaussian", "bernoulli" or "poisson", optional
        By default it is Bernoulli for a response of 0 and 1, and otherwise Gaussian, which is exact. The other two
        use Laplace's method, and their σ² is one over an average row's information.
    model_prior : "uniform", "beta-binomial" or Beta
        The prior on a term's inclusion probability.
    top : int
        The number of subsets in ``table``.
    functions : mapping
        Custom functions that the formula calls.
    missing, seed
        As for ``fit``.

    Returns
    -------
    Search
        With ``inclusion``, ``table``, ``coef``, ``predict`` and, in nats, the approximation's ``error``.

    Examples
    --------
    >>> mp.search("y ~ a + b", {"a": [1, 2, 3, 4, 5], "b": [1, 0, 0, 1, 1], "y": [2, 4, 5, 8, 11]}).table.index[0]
    'a'
    """
    prior = {"uniform": None, "beta-binomial": Beta(1, 1)}.get(str(model_prior), model_prior)
    if not isinstance(prior, Beta | None):
        raise ModelError(f'model_prior must be "uniform", "beta-binomial" or a Beta, not {model_prior!r}.')
    require_choice("family", family or "gaussian", ("gaussian", "bernoulli", "poisson"))
    g, top = None if g is None else require_positive("g", g), require_count("top", top)
    model, source = Regression(formula, functions=functions), coerce_stream(data)
    data = source or coerce_table(data)
    _require_searchable(model, source.head if source else data)
    if family in (None, "gaussian"):
        problem: Any = model.drop_priors().create_problem(data, missing)
        if family or not np.isin(problem.observed.values, (0, 1)).all():
            return GaussianSearch(problem, g, prior, top)
    problem = Regression(formula, family=family or "bernoulli", functions=functions).create_problem(data, missing)
    return GeneralisedSearch(problem, g, prior, top, np.random.default_rng(resolve_seed(seed)))


def _require_searchable(model: Regression, table: Data) -> None:
    parsed = model.parse_formula(table)
    if () not in parsed.terms or len(parsed.terms) < 2 or len(parsed.responses) > 1:
        raise ModelError("search needs one response, an intercept and at least one term.")
    if parsed.groups or parsed.smooths:
        raise ModelError("search takes no group effects or smooths. Use drop_terms, or compare.")
    if len(parsed.terms) - 1 > MAX_TERM_COUNT:
        raise ModelError(
            f"The formula has {len(parsed.terms) - 1} terms; search takes at most {MAX_TERM_COUNT}. "
            "Leave some out, or fit them all under Horseshoe()."
        )
