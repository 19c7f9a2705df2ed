"""Combine the posterior's and the prior's support for each hypothesis."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from scipy.special import expit

from mmlppl.display import Displayable, DisplayContent
from mmlppl.errors import DataError, ModelError, format_list
from mmlppl.inference.hypotheses.estimates import Distribution, Estimate
from mmlppl.inference.hypotheses.parsing import Hypothesis, parse_hypothesis

type Hypotheses = str | Sequence[str]

_COLUMNS = ["probability", "probability_se", "log_bayes_factor", "log_bayes_factor_se"]


@dataclass(frozen=True, repr=False)
class HypothesisTest(Displayable):
    """The support for some hypotheses.

    Attributes
    ----------
    table : DataFrame
        For each hypothesis, its ``probability`` and the ``log_bayes_factor`` for it, with their Monte Carlo errors.
    notes : list of str
        They give the reason for each number that is withheld.
    """

    table: pd.DataFrame
    notes: list[str]

    def build_display(self) -> DisplayContent:
        return DisplayContent("Hypotheses, each against its negation", self.table, self.notes)


def parse_hypotheses(hypotheses: Hypotheses, labels: Collection[str]) -> list[Hypothesis]:
    texts = hypotheses if isinstance(hypotheses, list | tuple) and hypotheses else [hypotheses]
    return [parse_hypothesis(text, labels) for text in texts]  # type: ignore[arg-type]


def evaluate_hypotheses(
    hypotheses: Hypotheses,
    labels: Collection[str],
    get_posterior: Callable[[list[str]], Distribution],
    get_prior: Callable[[list[str]], Distribution],
) -> HypothesisTest:
    """Test ``hypotheses`` about the quantities named by ``labels``.

    Each callable takes the labels in use, and returns their distribution, such as a ``NamedDraws``. To withhold the
    Bayes factors, ``get_prior`` raises ``ModelError`` with the reason.
    """
    parsed = parse_hypotheses(hypotheses, labels)
    names = list(dict.fromkeys(name for hypothesis in parsed for name in hypothesis.names))
    posterior, load_prior = get_posterior(names), cache(lambda: get_prior(names))
    rows, texts_by_reason = [], defaultdict(list)
    for hypothesis in parsed:
        support = posterior.estimate_support(hypothesis)
        factor = _estimate_bayes_factor(hypothesis, support, load_prior)
        rows.append([*_compute_probability(factor if hypothesis.is_point else support), factor.log, factor.se])
        if factor.reason:
            texts_by_reason[factor.reason].append(hypothesis.text)
    notes = [f"{format_list(texts)}: no Bayes factor. {reason}" for reason, texts in texts_by_reason.items()]
    if any(hypothesis.is_point for hypothesis in parsed):
        notes.append("The probability of an equality assumes that it had a prior probability of 0.5.")
    index = pd.Index([hypothesis.text for hypothesis in parsed], name="hypothesis")
    return HypothesisTest(pd.DataFrame(rows, index, _COLUMNS), notes)


def _compute_probability(odds: Estimate) -> tuple[float, float]:
    return odds.probability or (expit(odds.log), expit(odds.log) * expit(-odds.log) * odds.se)


def _estimate_bayes_factor(
    hypothesis: Hypothesis, posterior: Estimate, load_prior: Callable[[], Distribution]
) -> Estimate:
    try:
        prior = load_prior().estimate_support(hypothesis)
    except (DataError, ModelError) as error:
        return Estimate(reason=str(error))
    if prior.reason:
        return Estimate(reason=f"Under the prior, {prior.reason}.")
    if not posterior.reason:
        return Estimate(posterior.log - prior.log, float(np.hypot(posterior.se, prior.se)))
    reason = f"Under the posterior, {posterior.reason}."
    if abs(posterior.bound) > 0:
        reason += f" Its log is {'above' if posterior.bound > 0 else 'below'} {posterior.bound - prior.log:z.1f}."
    return Estimate(reason=f"{reason} Fit with more draws, or compare two models.")
