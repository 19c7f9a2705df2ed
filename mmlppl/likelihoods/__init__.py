"""How a regression's response depends on its linear predictor. There is a file for each family.

Examples
--------
>>> model = mp.Regression("y ~ x", family=mp.likelihoods.StudentT(df=4))
>>> model.family
StudentT(df=4)
"""

from mmlppl.likelihoods.base import Likelihood
from mmlppl.likelihoods.bernoulli import Bernoulli
from mmlppl.likelihoods.beta import BetaProportion
from mmlppl.likelihoods.binomial import Binomial
from mmlppl.likelihoods.categorical import Categorical
from mmlppl.likelihoods.cox import Cox
from mmlppl.likelihoods.gamma import Gamma
from mmlppl.likelihoods.negative_binomial import NegativeBinomial
from mmlppl.likelihoods.normal import Normal
from mmlppl.likelihoods.ordinal import Ordinal
from mmlppl.likelihoods.poisson import Poisson
from mmlppl.likelihoods.rounded import Rounded
from mmlppl.likelihoods.student_t import StudentT
from mmlppl.likelihoods.weibull import Weibull

FAMILIES: dict[str, Likelihood] = {
    "gaussian": Normal(),
    "student_t": StudentT(),
    "bernoulli": Bernoulli(),
    "binomial": Binomial(),
    "poisson": Poisson(),
    "negative_binomial": NegativeBinomial(),
    "gamma": Gamma(),
    "beta": BetaProportion(),
    "ordinal": Ordinal(),
    "categorical": Categorical(),
    "weibull": Weibull(),
    "cox": Cox(),
}

__all__ = [
    "FAMILIES",
    "Bernoulli",
    "BetaProportion",
    "Binomial",
    "Categorical",
    "Cox",
    "Gamma",
    "Likelihood",
    "NegativeBinomial",
    "Normal",
    "Ordinal",
    "Poisson",
    "Rounded",
    "StudentT",
    "Weibull",
]
