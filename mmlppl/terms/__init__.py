"""The terms of a linear predictor. Each contributes effects, and their Gaussian prior given its hyperparameters."""

from mmlppl.terms.base import DenseTerm
from mmlppl.terms.fixed import FixedTerms, Intercept
from mmlppl.terms.groups import GroupEffects
from mmlppl.terms.independent import Bases, Smooths, UninformedTerms
from mmlppl.terms.named import NamedTerms
from mmlppl.terms.noise_terms import NoiseTerms
from mmlppl.terms.predictor import LinearPredictor
from mmlppl.terms.processes import Processes

DENSE_TERM_KINDS: tuple[type[DenseTerm], ...] = (
    Intercept,
    FixedTerms,
    NamedTerms,
    UninformedTerms,
    Bases,
    Smooths,
    Processes,
    NoiseTerms,
)


def build_dense_terms(predictor: LinearPredictor) -> list[DenseTerm]:
    return [term for kind in DENSE_TERM_KINDS if (term := kind.from_predictor(predictor))]


def build_group_terms(predictor: LinearPredictor) -> list[GroupEffects]:
    return [GroupEffects(predictor, index) for index in range(len(predictor.groupings))]
