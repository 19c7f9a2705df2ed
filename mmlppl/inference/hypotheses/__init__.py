"""Probabilities and Bayes factors of hypotheses about named quantities."""

from mmlppl.inference.hypotheses.draws import NamedDraws
from mmlppl.inference.hypotheses.result import HypothesisTest, evaluate_hypotheses

__all__ = ["HypothesisTest", "NamedDraws", "evaluate_hypotheses"]
