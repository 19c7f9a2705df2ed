"""What the rows determine without the prior, among a design's factors and linear terms.

Bases and powers are left out: interpolating between the rows under the prior is their purpose. So are all numeric
columns where the terms outnumber the rows, since the prior is then the stated means of estimation.
"""

import numpy as np
from scipy.linalg import null_space

from mmlppl.arrays import Array, compute_column_norms
from mmlppl.formulas.design import Design
from mmlppl.latent.inputs import Inputs
from mmlppl.solvers.factor import Factor, Projection

LEVERAGE_TOLERANCE = 1e-8


class Estimability:
    def __init__(self, design: Design, projection: Projection) -> None:
        self.is_included = _select_columns(design, max_power=1)
        if self.is_included.sum() >= projection.row_count:
            self.is_included = _select_columns(design, max_power=0)
        self.projection = projection
        if not self.is_included.all():
            columns = np.column_stack([projection.design[:, self.is_included], projection.response])
            factor = Factor(np.linalg.qr(columns, mode="r"), projection.row_count)
            self.projection = Projection.from_factor(factor, int(self.is_included.sum()))

    def compute_null_space(self) -> Array:
        """Working weights, one vector in each column, that change no training row's linear predictor."""
        rows = self.projection.design
        if self.projection.rank == rows.shape[1]:
            return np.empty((len(self.is_included), 0))
        norms = compute_column_norms(rows)
        equilibrated = null_space(rows / norms)
        vectors = np.zeros((len(self.is_included), equilibrated.shape[1]))
        vectors[self.is_included] = np.where(np.abs(equilibrated) > 1e-10, equilibrated, 0) / norms[:, None]
        return vectors

    def compute_leverages(self, inputs: Inputs) -> Array:
        """Of training rows. At 1, the other rows say nothing about the row's linear predictor."""
        return compute_leverages(inputs, inputs.loadings.dense[:, self.is_included] @ self.projection.basis)


def compute_leverages(inputs: Inputs, coordinates: Array) -> Array:
    """``coordinates`` are those of the unweighted rows, in an orthonormal basis of the weighted design."""
    weights = inputs.weights if inputs.trials is None else inputs.trials
    return (coordinates**2).sum(axis=1) * (1 if weights is None else weights)


def _select_columns(design: Design, max_power: int) -> Array:
    is_included = np.zeros(design.width, dtype=bool)
    for block, span in zip(design.blocks[: len(design.block_terms)], design.spans, strict=False):
        has_no_basis = all("levels" in design.learnt.kinds[slab.source] for slab in block.slabs)
        is_included[span] = has_no_basis and all(power <= max_power for _, power in block.powers)
    return is_included
