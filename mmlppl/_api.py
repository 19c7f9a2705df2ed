"""The public names."""

from mmlppl import likelihoods
from mmlppl.bridging.bridge import Evidence
from mmlppl.core.prediction import Prediction
from mmlppl.errors import DataError, ModelError, SamplingWarning
from mmlppl.evaluation.bias import bias_variance
from mmlppl.evaluation.calibration import calibrate
from mmlppl.evaluation.checking import Check, check
from mmlppl.evaluation.comparing import compare
from mmlppl.evaluation.comparison import Comparison
from mmlppl.evaluation.cross_validation import cross_validate, nested_cv
from mmlppl.evaluation.fit_table import tabulate_fits
from mmlppl.evaluation.graph import Graph
from mmlppl.evaluation.kernel import equivalent_kernel
from mmlppl.evaluation.occam import occam
from mmlppl.evaluation.prior_predictive import simulate_prior
from mmlppl.evaluation.prior_sensitivity import sensitivity
from mmlppl.evaluation.subsets import search
from mmlppl.evaluation.terms import drop_terms
from mmlppl.evaluation.tuning import minimize_risk
from mmlppl.families.mixture import Mixture
from mmlppl.families.ppca import PPCA
from mmlppl.families.proportion import Proportion
from mmlppl.families.regression import Logistic, Regression
from mmlppl.inference.estimates import map_estimate, mle
from mmlppl.inference.fitting import Fit, fit
from mmlppl.inference.losses import empirical_risk
from mmlppl.inference.persistence.loading import load
from mmlppl.inference.pymc_fit import evidence
from mmlppl.inference.risk import Risk
from mmlppl.inference.scores import waic
from mmlppl.likelihoods import Likelihood
from mmlppl.priors import (
    AtMeans,
    Beta,
    Dirichlet,
    Flat,
    Gaussian,
    HalfNormal,
    HalfStudentT,
    HeavyTailed,
    Horseshoe,
    InverseGamma,
    Jeffreys,
    Laplace,
    NormalGamma,
    PerTerm,
    Shrinkage,
    UnitInformation,
)
from mmlppl.priors.jzs import JZS
from mmlppl.tables.reading import read
from mmlppl.tables.stream import stream

__all__ = [
    "JZS",
    "PPCA",
    "AtMeans",
    "Beta",
    "Check",
    "Comparison",
    "DataError",
    "Dirichlet",
    "Evidence",
    "Fit",
    "Flat",
    "Gaussian",
    "Graph",
    "HalfNormal",
    "HalfStudentT",
    "HeavyTailed",
    "Horseshoe",
    "InverseGamma",
    "Jeffreys",
    "Laplace",
    "Likelihood",
    "Logistic",
    "Mixture",
    "ModelError",
    "NormalGamma",
    "PerTerm",
    "Prediction",
    "Proportion",
    "Regression",
    "Risk",
    "SamplingWarning",
    "Shrinkage",
    "UnitInformation",
    "bias_variance",
    "calibrate",
    "check",
    "compare",
    "cross_validate",
    "drop_terms",
    "empirical_risk",
    "equivalent_kernel",
    "evidence",
    "fit",
    "likelihoods",
    "load",
    "map_estimate",
    "minimize_risk",
    "mle",
    "nested_cv",
    "occam",
    "read",
    "search",
    "sensitivity",
    "simulate_prior",
    "stream",
    "tabulate_fits",
    "waic",
]
