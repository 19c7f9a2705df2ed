"""Priors. Each implements its density, PyMC variables and sampling, so callers need no type checks."""

from mmlppl.priors.base import Prior, format_parameter
from mmlppl.priors.coefficients import Blocks, CoefficientPrior, Columns, InterceptPrior, LocalScales
from mmlppl.priors.flat import Flat
from mmlppl.priors.gaussian import AtMeans, Gaussian
from mmlppl.priors.heavy_tailed import HeavyTailed
from mmlppl.priors.horseshoe import Horseshoe
from mmlppl.priors.jzs import JZS
from mmlppl.priors.laplace import Laplace
from mmlppl.priors.normal_gamma import NormalGamma
from mmlppl.priors.per_term import PerTerm
from mmlppl.priors.scales import (
    HalfNormal,
    HalfStudentT,
    InverseGamma,
    Jeffreys,
    Kernel,
    Scale,
    ScalePrior,
    create_scale_variable,
    sample_scale,
    validate_scale,
)
from mmlppl.priors.shares import Beta, Dirichlet
from mmlppl.priors.shrinkage import Shrinkage
from mmlppl.priors.unit_information import UnitInformation

__all__ = [
    "JZS",
    "AtMeans",
    "Beta",
    "Blocks",
    "CoefficientPrior",
    "Columns",
    "Dirichlet",
    "Flat",
    "Gaussian",
    "HalfNormal",
    "HalfStudentT",
    "HeavyTailed",
    "Horseshoe",
    "InterceptPrior",
    "InverseGamma",
    "Jeffreys",
    "Kernel",
    "Laplace",
    "LocalScales",
    "NormalGamma",
    "PerTerm",
    "Prior",
    "Scale",
    "ScalePrior",
    "Shrinkage",
    "UnitInformation",
    "create_scale_variable",
    "format_parameter",
    "sample_scale",
    "validate_scale",
]
