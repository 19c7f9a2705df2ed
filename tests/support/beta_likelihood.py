"""A user-defined likelihood that uses only the public API."""

from dataclasses import dataclass
from typing import ClassVar

import pymc as pm
from scipy import stats
from scipy.special import expit

import mmlppl as mp


@dataclass(frozen=True, repr=False)
class BetaLikelihood(mp.Likelihood):
    """y ~ Beta with mean logistic(linear)."""

    precision: object = mp.HalfStudentT(3, 20)

    link: ClassVar[str] = "logit"
    support: ClassVar[str] = "between 0 and 1"

    def distribution(self, linear, precision):
        return stats.beta(precision * expit(linear), precision * expit(-linear))

    def to_pymc(self, linear, precision):
        return pm.Beta.dist(mu=pm.math.sigmoid(linear), nu=precision)
