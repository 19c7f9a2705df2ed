"""The intercept, and the terms that a ``CoefficientPrior`` covers."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import expit

from mmlppl.arrays import Array, Draws
from mmlppl.errors import require_not_none
from mmlppl.priors import Blocks
from mmlppl.terms.base import Block, DenseTerm, UnitsBuilder
from mmlppl.terms.coverage import Coverage, cover_fixed_terms
from mmlppl.terms.hyperparameters import Hyperparameter, Values
from mmlppl.terms.predictor import LinearPredictor

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


@dataclass(frozen=True)
class Intercept(DenseTerm):
    """The first effect of every model. Without an intercept prior it is standard normal, with a direction of zero."""

    @classmethod
    def from_predictor(cls, predictor: LinearPredictor) -> Intercept | None:
        design = predictor.design
        if predictor.name and predictor.intercept is None:
            return None
        if predictor.intercept is None or design.constant is None:
            return cls.from_direction(np.zeros(design.width), 1.0)
        return cls.from_direction(design.constant, require_not_none(predictor.intercept.mean_and_sd)[1], predictor.name)

    @classmethod
    def from_direction(cls, direction: Array, sd: float, predictor_name: str = "") -> Intercept:
        return cls("intercept", predictor_name, direction[:, None], [Block(1, sd, pymc_name="intercept")])

    def add_to_pymc(self, predictor: LinearPredictor, build_units: UnitsBuilder) -> None:
        """The other terms are stated relative to the intercept, so it is added when they are combined."""


@dataclass(frozen=True)
class FixedTerms(DenseTerm):
    declared: Blocks = field(default_factory=Blocks)

    @classmethod
    def from_predictor(cls, predictor: LinearPredictor) -> FixedTerms:
        if predictor.prior is None or not (coverage := cover_fixed_terms(predictor)).columns.labels:
            return cls("fixed", predictor.name, np.empty((predictor.design.width, 0)), [])
        columns, directions = coverage
        declared = predictor.prior.build_blocks(columns)
        centre = directions @ np.broadcast_to(declared.mean, len(columns.labels))
        directions = directions if declared.root is None else directions @ declared.root
        scale = declared.scale if predictor.name else 1.0
        blocks = [Block(len(columns.labels), scale, pymc_name=columns.name, is_laplace=declared.power == 1)]
        if declared.local:
            scales, sizes = (
                {term: local for local in declared.local for term in local.terms},
                np.bincount(columns.term_of),
            )
            labels = enumerate(columns.terms)
            blocks = [Block(sizes[term], scales[term].prior, label, scales[term].name) for term, label in labels]
        return cls("fixed", predictor.name, directions, blocks, declared.unit, centre, declared)

    @property
    def hyperparameters(self) -> list[Hyperparameter]:
        """An auxiliary predictor's prior has no shared scale."""
        shared = [Hyperparameter("coef_sd", (self.declared.scale,))] * (not self.predictor_name)
        if self.declared.tail_weight:
            shared.append(Hyperparameter("tail_weight", (self.declared.tail_weight,)))
        return [*shared, *super().hyperparameters]

    def compute_multipliers(self, values: Values) -> tuple[Array, Array | float] | None:
        if self.predictor_name:
            return None
        return values["coef_sd"], expit(2 * values["tail_weight"]) if self.declared.tail_weight else 1.0

    def build_draws(self, values: Values) -> Draws:
        if self.predictor_name:
            return {}
        tail_weight = {"tail_weight": expit(2 * values["tail_weight"][:, 0])} if self.declared.tail_weight else {}
        return {"coef_sd": np.exp(values["coef_sd"][:, 0]), **tail_weight}

    def add_to_pymc(
        self, predictor: LinearPredictor, build_units: UnitsBuilder
    ) -> tuple[Coverage, TensorVariable] | None:
        import pymc as pm

        if not self.blocks:
            return None
        columns = (coverage := cover_fixed_terms(predictor)).columns
        if columns.name == "slopes" or predictor.name:
            columns = columns._replace(dim=pm.modelcontext(None).name_for(columns.dim))
        if columns.name == "slopes":
            pm.modelcontext(None).add_coord(columns.dim, columns.labels)
        return coverage, require_not_none(predictor.prior).coefficients_to_pymc(columns, build_units(columns.terms))
