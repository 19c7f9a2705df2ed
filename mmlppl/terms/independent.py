"""Terms whose blocks each have an independent scale, in unexplained sds."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from mmlppl.arrays import Array
from mmlppl.errors import require_not_none
from mmlppl.priors import Scale, create_scale_variable
from mmlppl.priors.coefficients import add_term_coords
from mmlppl.terms.base import Block, DenseTerm, UnitsBuilder
from mmlppl.terms.coverage import Coverage, select_directions
from mmlppl.terms.predictor import LinearPredictor

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


@dataclass(frozen=True)
class IndependentBlocks(DenseTerm):
    pymc_name: ClassVar[str]

    @classmethod
    @abstractmethod
    def select_directions(cls, predictor: LinearPredictor) -> dict[str, Array]:
        """Return each block's working weights, by label."""

    @classmethod
    @abstractmethod
    def get_scale(cls, predictor: LinearPredictor) -> Scale: ...

    @classmethod
    def from_predictor(cls, predictor: LinearPredictor) -> Self | None:
        if not (directions := cls.select_directions(predictor)):
            return None
        scale = cls.get_scale(predictor)
        blocks = [Block(matrix.shape[1], scale, label, cls.pymc_name) for label, matrix in directions.items()]
        return cls(cls.pymc_name, predictor.name, np.hstack(list(directions.values())), blocks, "unexplained_sd")

    def add_to_pymc(self, predictor: LinearPredictor, build_units: UnitsBuilder) -> tuple[Coverage, TensorVariable]:
        import pymc as pm

        coverage = Coverage.from_terms(predictor.design, self.select_directions(predictor))
        columns = coverage.columns
        _, term_dim, column_dim = add_term_coords(self.name, columns, np.arange(len(columns.terms)))
        scale = create_scale_variable(f"{self.name}_sd", self.get_scale(predictor), dims=term_dim)
        sd = build_units(columns.terms).unexplained_sd * scale
        return coverage, sd[columns.term_of] * pm.Normal(f"{self.name}_z", dims=column_dim)


class UninformedTerms(IndependentBlocks):
    """Constant or redundant terms, which could not learn a scale."""

    pymc_name = "unseen"

    @classmethod
    def select_directions(cls, predictor: LinearPredictor) -> dict[str, Array]:
        return select_directions(predictor, "uninformed") if predictor.design.learnt.uninformed else {}

    @classmethod
    def get_scale(cls, predictor: LinearPredictor) -> Scale:
        return 1.0


class Smooths(IndependentBlocks):
    """The penalised part of each smooth. Its basis is standardised already."""

    pymc_name = "smooth"

    @classmethod
    def select_directions(cls, predictor: LinearPredictor) -> dict[str, Array]:
        design = predictor.design
        spans = design.smooths if predictor.smooth_sd else {}
        return {
            name: np.eye(design.width, span.stop - span.start, -span.start) * design.learnt.widths.get(name, 1.0)
            for name, span in spans.items()
            if name not in design.processes
        }

    @classmethod
    def get_scale(cls, predictor: LinearPredictor) -> Scale:
        return require_not_none(predictor.smooth_sd).sd_prior


class Bases(Smooths):
    """Terms such as ``rbf(x, 9)``, beside the ``UnitInformation`` prior. Their columns are too collinear for that."""

    pymc_name = "basis"

    @classmethod
    def select_directions(cls, predictor: LinearPredictor) -> dict[str, Array]:
        return select_directions(predictor, "basis") if predictor.smooth_sd else {}
