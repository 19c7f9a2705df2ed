"""The terms in ``prior={"term": ...}``, each with its own prior on its columns as written."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mmlppl.arrays import Array
from mmlppl.priors import CoefficientPrior, Columns
from mmlppl.terms.base import Block, DenseTerm, UnitsBuilder
from mmlppl.terms.coverage import Coverage
from mmlppl.terms.predictor import LinearPredictor

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


@dataclass(frozen=True)
class NamedTerms(DenseTerm):
    @classmethod
    def from_predictor(cls, predictor: LinearPredictor) -> NamedTerms | None:
        if not predictor.term_priors:
            return None
        all_directions, blocks, centre = [], [], np.zeros(predictor.design.width)
        for scope, prior, columns, indices in iter_named_terms(predictor):
            declared, directions = prior.build_blocks(columns), _build_directions(predictor, indices)
            centre += directions @ np.broadcast_to(declared.mean, len(indices))
            all_directions.append(directions if declared.root is None else directions @ declared.root)
            blocks.append(Block(len(indices), declared.scale, columns.terms[0], f"{scope}::coef", declared.power == 1))
        return cls("named", predictor.name, np.hstack(all_directions), blocks, centre=centre)

    def add_to_pymc(self, predictor: LinearPredictor, build_units: UnitsBuilder) -> tuple[Coverage, TensorVariable]:
        import pymc as pm

        directions, values = {}, []
        for scope, prior, columns, indices in iter_named_terms(predictor):
            directions[scope] = _build_directions(predictor, indices)
            with pm.Model(scope) as model:
                dimension = model.name_for("term")
                model.add_coord(dimension, columns.labels)
                values.append(prior.coefficients_to_pymc(columns._replace(dim=dimension), build_units(columns.terms)))
        return Coverage.from_terms(predictor.design, directions), pm.math.concatenate(values)


def iter_named_terms(predictor: LinearPredictor) -> Iterator[tuple[str, CoefficientPrior, Columns, Array]]:
    """Yield each term's scope in the PyMC model, its prior, its columns and their indices in the design."""
    for position, (name, prior) in enumerate(predictor.term_priors.items()):
        indices = predictor.design.find_term_columns(name)
        labels = [predictor.design.labels[index] for index in indices]
        yield f"named_{position}", prior, Columns(labels, [name], np.zeros(len(labels), dtype=int), "coef"), indices


def _build_directions(predictor: LinearPredictor, indices: Array) -> Array:
    return predictor.design.to_weights(np.arange(predictor.design.width)[:, None] == indices)
