"""Text summaries of a comparison table."""

import re
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from mmlppl.errors import format_list
from mmlppl.evaluation.bayes_factors import SUBSTANTIAL_LOG_BAYES_FACTOR, format_odds, get_strength_label
from mmlppl.inference.critique import Critique

MIN_ELPD_DIFFERENCE = 4.0
"""Below this a difference is too small to act on, and its standard error is itself unreliable."""
_MAX_NAME_LENGTH = 36
_TERM_SEPARATOR = re.compile(r"\s*\+\s*(?![^()]*\))")
"""Matches a ``+`` between terms, outside parentheses."""
_FORMULA_END = re.compile(r"(?=, (?![^()]*\))|$)")
"""Matches the end of a title's formula, before any family or noise suffix."""


class DisplayNames(NamedTuple):
    """Model names for use in sentences. Formulas are quoted, and long ones omit the terms common to all."""

    names: dict[Hashable, str]
    shared: list[str]

    @classmethod
    def from_keys(cls, models: Iterable[Hashable]) -> DisplayNames:
        keys = list(models)
        texts, shared = _abbreviate_titles([str(key) for key in keys])
        quoted = (f'"{text}"' if re.search("[~,(]", text) else text for text in texts)
        return cls(dict(zip(keys, quoted, strict=True)), shared)

    @property
    def legend(self) -> str:
        return f"In these names, ... stands for {' + '.join(self.shared)}." if self.shared else ""


def _abbreviate_titles(titles: list[str]) -> tuple[list[str], list[str]]:
    """Return ``titles`` with the common terms replaced by ..., and the list of those terms."""
    if len(titles) < 2 or max(map(len, titles)) <= _MAX_NAME_LENGTH or not all("~" in title for title in titles):
        return titles, []
    responses, sides = zip(*(title.split("~", 1) for title in titles), strict=True)
    sides, endings = zip(*(_FORMULA_END.split(side.strip(), maxsplit=1) for side in sides), strict=True)
    terms = [_TERM_SEPARATOR.split(side) for side in sides]
    shared = [term for term in terms[0] if all(term in model_terms for model_terms in terms)]
    distinct_sides = (
        " + ".join(["...", *(term for term in model_terms if term not in shared)]) for model_terms in terms
    )
    abbreviated = [
        f"{response}~ {side}{ending}" for response, side, ending in zip(responses, distinct_sides, endings, strict=True)
    ]
    return (abbreviated, shared) if len(shared) > 1 and len(set(abbreviated)) == len(titles) else (titles, [])


def find_predictive_ties(table: pd.DataFrame) -> list[str]:
    """Return the best model by LOO, then the models that are not significantly worse."""
    deficits = -table["elpd_diff"].dropna().sort_values(ascending=False, kind="stable")
    is_worse = (deficits >= MIN_ELPD_DIFFERENCE) & (
        deficits >= 2 * table["elpd_diff_se"][deficits.index]
    )  # False if the se is NaN
    return deficits.index[~is_worse].tolist()


def find_evidence_ties(table: pd.DataFrame) -> list[str]:
    deficits = -table["log_bayes_factor"].dropna().sort_values(ascending=False, kind="stable")
    errors = table["log_evidence_se"][deficits.index].to_numpy()
    is_worse = (deficits >= SUBSTANTIAL_LOG_BAYES_FACTOR) & (deficits >= 2 * np.hypot(errors, errors[:1]))
    return deficits.index[~is_worse].tolist()


def describe_comparison(table: pd.DataFrame) -> list[str]:
    if len(table) < 2:
        return []
    table = table.rename(index=DisplayNames.from_keys(table.index).names)
    best_by_loo, best_by_evidence = find_predictive_ties(table), find_evidence_ties(table)
    summaries = [_describe_prediction(table, best_by_loo), _describe_evidence(table, best_by_evidence)]
    if table[["elpd_diff", "elpd_diff_se"]].count().min() < 2 or not best_by_evidence:
        return summaries
    common_best = [name for name in best_by_evidence if name in best_by_loo]
    if len(common_best) > 1:
        return [
            *summaries,
            f"Neither prediction nor evidence separates {format_list(common_best[:-1])} and {common_best[-1]}.",
        ]
    if best_by_loo == best_by_evidence:
        return [*summaries, f"Prediction and evidence agree on {common_best[0]}."]
    if best_by_loo[0] == best_by_evidence[0]:
        return [*summaries, f"Only {common_best[0]} is among the best on both prediction and evidence."]
    if common_best:
        return [
            *summaries,
            f"Prediction and evidence put different models first, but {common_best[0]} is among the best on both.",
        ]
    if np.isnan(table["log_bayes_factor"][best_by_loo]).all():
        return summaries
    return [
        *summaries,
        f"Prediction and evidence disagree: {best_by_loo[0]} predicts best "
        f"and {best_by_evidence[0]} has the most evidence. "
        "The evidence also judges the priors, so look at those, and go by LOO if the aim is to predict.",
    ]


def describe_critique(name: str, critique: Critique, has_alternatives: bool) -> list[str]:
    """Return sentences on the best model's critique, or none if it was inconclusive."""
    if critique.verdict == "pass":
        return [f"Critique: {name} passes every check of its residuals."]
    if critique.verdict != "fail":
        return []
    prefix = "is the best of these models, but it" if has_alternatives else ""
    return [" ".join(filter(None, ["Critique:", name, prefix, "does not fit the data."])), *critique.findings]


def _describe_prediction(table: pd.DataFrame, tied: list[str]) -> str:
    differences = table["elpd_diff"].dropna().sort_values(ascending=False, kind="stable")
    if len(differences) < 2:
        return "Prediction (LOO): fewer than two models have a score, so there is no ranking."
    best, second = differences.index[:2]
    if np.isnan(table["elpd_diff_se"][second]):
        return f"Prediction (LOO): no verdict between {best} and {second}, since their gap has no standard error."
    margin = f"{-differences[second]:z.1f} ± {table['elpd_diff_se'][second]:.1f} nats"
    if len(tied) == 1:
        return f"Prediction (LOO): {best} leads {second} by {margin}, which is beyond the error."
    return (
        f"Prediction (LOO): a tie between {format_list(tied)}. {best} leads {second} by {margin}; a clear lead over "
        f"a rival needs {MIN_ELPD_DIFFERENCE:g} nats and two standard errors."
    )


def _describe_evidence(table: pd.DataFrame, tied: list[str]) -> str:
    factors = table["log_bayes_factor"].dropna().sort_values(ascending=False, kind="stable")
    if len(factors) < 2:
        return "Evidence: fewer than two models have one that can be trusted, so there are no Bayes factors."
    best, second = factors.index[:2]
    margin = f"{best} leads {second} by a Bayes factor of {format_odds(-factors[second])}"
    if len(tied) > 1:
        return f"Evidence: a tie between {format_list(tied)}. {margin}, which is {get_strength_label(factors[second])}."
    probability = table["probability"][best]
    return f"Evidence: {margin}, which is {get_strength_label(factors[second])}. Its probability is {probability:.3f}."
