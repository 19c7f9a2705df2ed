"""Split the likelihood of a user's PyMC model into the rows that leave-one-out and WAIC score."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mmlppl.arrays import Array
from mmlppl.backend.forms import Tensor
from mmlppl.backend.pymc_graphs import compile_python_function
from mmlppl.errors import format_count

if TYPE_CHECKING:
    import pymc as pm

_MIN_JOINT_ROW_COUNT = 5


class Part(NamedTuple):
    """One observed variable's value and row counts."""

    name: str
    n_values: int
    n_rows: int
    includes_imputed: bool


def explain_missing_rows(parts: Sequence[Part]) -> str | None:
    """Many short vectors are rows. A few long ones, such as a series or a Gaussian process, are not."""
    joint = [part for part in parts if part.n_values > part.n_rows]
    joint_row_count = sum(part.n_rows for part in joint)
    for part in joint:
        if joint_row_count < min(part.n_values / max(part.n_rows, 1), _MIN_JOINT_ROW_COUNT):
            return (
                f"{part.name!r} holds {part.n_values:,} values as {format_count(part.n_rows, 'joint observation')}, so "
                "it has no rows to leave out. Compare by the evidence, or give each value a conditional distribution."
            )
    for part in parts:
        if part.includes_imputed:
            return f"The density of {part.name!r} includes its imputed values, which cannot be integrated out."
    return None


def includes_imputed(rv: Tensor) -> bool:
    """PyMC gives a partly observed vector the density of all its entries, the imputed ones too."""
    return type(rv.owner.op).__name__ == "PartialObservedRV" and rv.owner.op.ndim_supp > 0


def build_marginal_rows(model: pm.Model, rv: Tensor, observed: Array) -> Tensor | None:
    """The log density of each row's observed entries alone, or None if that is not known.

    Any margin of a multivariate normal or t is of the same kind. A row with nothing observed is left out.
    """
    import pymc as pm
    import pytensor.tensor as pt

    joint, missing = rv.owner.inputs
    kind = type(joint.owner.op).__name__
    if kind not in ("MvNormalRV", "MvStudentTRV"):
        return None
    is_observed = ~compile_python_function([], missing)()
    batch, width = is_observed.shape[:-1], is_observed.shape[-1]
    values = np.zeros(is_observed.shape)
    values[is_observed] = observed
    values, is_observed = values.reshape(-1, width), is_observed.reshape(-1, width)
    *df, mean, scale = model.replace_rvs_by_values(joint.owner.op.dist_params(joint.owner))

    terms, row_indices = [], []
    for pattern in np.unique(is_observed[is_observed.any(axis=1)], axis=0):
        rows, columns = np.flatnonzero((is_observed == pattern).all(axis=1)), np.flatnonzero(pattern)
        marginal_mean = _select_rows(mean, 1, batch, rows)[..., columns]
        marginal_scale = _select_rows(scale, 2, batch, rows)[..., columns, :][..., columns]
        if df:
            margin = pm.MvStudentT.dist(_select_rows(df[0], 0, batch, rows), mu=marginal_mean, scale=marginal_scale)
        else:
            margin = pm.MvNormal.dist(marginal_mean, marginal_scale)
        terms.append(pm.logp(margin, values[np.ix_(rows, columns)]))
        row_indices.append(rows)
    return pt.concatenate(terms)[np.argsort(np.concatenate(row_indices))]


def _select_rows(parameter: Tensor, core_ndim: int, batch: tuple[int, ...], rows: Array) -> Tensor:
    """A parameter that all rows share stays single, so that one factorisation serves them."""
    import pytensor.tensor as pt

    batch_ndim = parameter.ndim - core_ndim
    if all(parameter.type.broadcastable[:batch_ndim]):
        return parameter[(0,) * batch_ndim]
    core_shape = tuple(parameter.shape)[batch_ndim:]
    return pt.broadcast_to(parameter, (*batch, *core_shape)).reshape((-1, *core_shape))[rows]
