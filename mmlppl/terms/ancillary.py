"""A family's vector parameter, such as the gaps between an ordinal response's thresholds."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from mmlppl.likelihoods.base import AncillaryPrior
from mmlppl.terms.base import Block, DenseTerm, UnitsBuilder
from mmlppl.terms.predictor import LinearPredictor

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


@dataclass(frozen=True)
class AncillaryEffects(DenseTerm):
    """Its directions lead to the parameter, and to no linear predictor."""

    @classmethod
    def from_prior(cls, prior: AncillaryPrior, sd: float = 1.0) -> AncillaryEffects:
        blocks = [Block(size, sd, pymc_name="standard")] if (size := len(prior.mean)) else []
        return cls("family", "ancillary", prior.root, blocks, centre=prior.mean)

    @classmethod
    def from_predictor(cls, predictor: LinearPredictor) -> None:
        """It belongs to no formula."""

    def add_to_pymc(self, predictor: LinearPredictor, build_units: UnitsBuilder) -> None:
        """See ``add_ancillary_to_pymc``."""


def add_ancillary_to_pymc(prior: AncillaryPrior) -> TensorVariable:
    import pymc as pm
    import pytensor.tensor as pt

    if not len(prior.mean):
        return pt.zeros(0)
    with pm.Model("ancillary"):
        return prior.mean + pt.constant(prior.root) @ pm.Normal("standard", shape=len(prior.mean))
