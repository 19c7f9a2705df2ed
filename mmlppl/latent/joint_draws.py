"""Joint posterior predictive draws of some rows."""

from collections.abc import Callable

import numpy as np

from mmlppl.arrays import Array, Draws
from mmlppl.errors import DataError
from mmlppl.formulas.groups import build_group_labels
from mmlppl.latent.inputs import Inputs
from mmlppl.latent.specification import Specification
from mmlppl.tables.table import Table
from mmlppl.terms import LinearPredictor
from mmlppl.terms.groups import compute_group_covariances, sample_level_effects

type RowSampler = Callable[[Array, dict[str, Array], Draws, np.random.Generator], Array]
"""From the linear predictor, the likelihood's other arguments and the draws behind them to values for each row."""


def sample_predictive(
    model: Specification, table: Table, draws: Draws, sample_rows: RowSampler, rng: np.random.Generator
) -> Array:
    """Return row by draw, on the observed scale."""
    inputs = Inputs.from_table(model, table)
    inputs, *auxiliary = (
        _add_new_levels(predictor, values, table, draws, rng)
        for predictor, values in zip(model.linear_predictors, (inputs, *inputs.auxiliary), strict=True)
    )
    inputs = inputs._replace(auxiliary=tuple(auxiliary))
    try:
        modelled = sample_rows(inputs.compute_linear(draws), inputs.compute_parameters(model, draws), draws, rng)
    except ValueError:
        raise DataError("Some of these rows are too extreme to simulate. Check their predictors.") from None
    values = model.response.to_observed(modelled)
    return values if model.rounded is None else np.round(values / model.rounded) * model.rounded


def _add_new_levels(
    predictor: LinearPredictor, inputs: Inputs, table: Table, draws: Draws, rng: np.random.Generator
) -> Inputs:
    """Give each new level its own effects, through an offset for each draw. A fit stores those of only one."""
    if inputs.loadings.new is None:
        return inputs
    offset = np.tile(inputs.offset[:, None], len(draws["coef"]))
    for grouping, covariances in zip(predictor.groupings, compute_group_covariances(predictor, draws), strict=True):
        if len(rows := np.flatnonzero(grouping.get_level_codes(table) < 0)):
            codes = np.unique(build_group_labels(grouping.by, table).codes[rows], return_inverse=True)[1]
            effects = sample_level_effects(int(codes.max()) + 1, covariances, rng).reshape(
                len(covariances), -1, grouping.width
            )
            offset[rows] += np.vecdot(effects[:, codes], grouping.build_matrix(table, rows)).T
    return inputs._replace(loadings=inputs.loadings._replace(new=None), offset=offset)
