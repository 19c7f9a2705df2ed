"""The covariance of the ``UnitInformation`` prior, from a pilot estimate of the terms."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import block_diag, solve_triangular

from mmlppl.arrays import Array
from mmlppl.families.regression.null_fit import NullFit
from mmlppl.formulas.design import Design
from mmlppl.formulas.standardise import StandardTerm
from mmlppl.latent.pilot import PilotEstimate, compute_link_width, estimate_at_mode, estimate_least_squares
from mmlppl.latent.specification import ZERO_ARGUMENTS, Specification
from mmlppl.latent.summary import Summary
from mmlppl.priors import AtMeans, UnitInformation
from mmlppl.solvers.factor import RANK_TOLERANCE
from mmlppl.tables.table import Table
from mmlppl.terms import LinearPredictor
from mmlppl.terms.coverage import assign_roles, select_directions

MIN_SAMPLE_SIZE = 25
"""The prior has the information of one row, or of 1/25 of the rows if that is less."""
MAX_LEVEL_DIFFERENCE_SD = 3.0
"""On a link's scale. Under a wider prior, a rare level with no events would look protective."""


class Information(NamedTuple):
    root: Array
    pilot: PilotEstimate


class _Basis(NamedTuple):
    """A predictor's fixed terms. ``values`` has their inner products, and ``values @ basis`` is ``orthonormal``."""

    predictor: LinearPredictor
    terms: list[StandardTerm]
    directions: Array
    values: Array
    orthonormal: Array
    basis: Array
    null_basis: Array


def learn_information(model: Specification, null_fit: NullFit, summary: Summary) -> dict[str, Information]:
    """By predictor. It is empty if the model has its roots already, or has no term for one to cover."""
    covered = {
        predictor.name: (predictor, terms)
        for predictor in model.linear_predictors
        if predictor.prior and predictor.prior.uses_information
        if (terms := [term for term, role in assign_roles(predictor) if role == "fixed"])
    }
    if all(_has_root(predictor, terms) for predictor, terms in covered.values()):
        return {}
    design, unit = model.design, np.sqrt(null_fit.sample_size * model.design.learnt.typical_weight)
    bases = {}
    for name, (predictor, terms) in covered.items():
        directions = np.hstack(list(select_directions(predictor, "fixed").values()))
        if name:
            values = predictor.design.build_matrix(null_fit.table) @ directions / np.sqrt(len(null_fit.table))
        else:
            values = summary.factor.triangle[:, : design.width] @ directions / unit
        bases[name] = _Basis(predictor, terms, directions, values, *_orthonormalise(values))
    if model.is_conjugate and not (model.groupings or model.smooth_sd or model.term_priors):
        pilots = {"": estimate_least_squares(model, summary, bases[""].orthonormal, unit)}
    else:
        pilot_model = _build_pilot_model(model, bases, null_fit)
        pilots = estimate_at_mode(pilot_model, list(bases), null_fit.table, summary, null_fit.link_unit)
    return {name: Information(_build_root(bases[name], pilots[name], null_fit), pilots[name]) for name in bases}


def _has_root(predictor: LinearPredictor, terms: list[StandardTerm]) -> bool:
    root = predictor.design.learnt.information_root
    return root is not None and len(root) == sum(term.size for term in terms)


def _build_pilot_model(model: Specification, bases: dict[str, _Basis], null_fit: NullFit) -> Specification:
    changes: dict[str, Any] = {"zero_prior": UnitInformation()} if set(bases) & set(ZERO_ARGUMENTS) else {}
    if "" in bases:
        changes |= {"prior": UnitInformation(), "intercept": model.intercept and AtMeans(null_fit.intercept, 1.0)}
    states = {name: {"information_root": basis.basis, "pilot_mode": {}} for name, basis in bases.items()}
    for name in set(states) - {""}:
        states[name]["intercept"] = (null_fit.auxiliary_intercepts[name], 1.0)
    return model.with_states(states, **changes)


def _build_root(terms: _Basis, pilot: PilotEstimate, null_fit: NullFit) -> Array:
    predictor, null_basis, sample_size = terms.predictor, terms.null_basis, max(null_fit.sample_size, MIN_SAMPLE_SIZE)
    estimate, root = pilot.estimate, np.sqrt(sample_size) * pilot.root
    if null_basis.size:  # the design has no information in these directions, so use the others' sd
        null_sd = np.sqrt(np.sum(root**2) / len(root) + estimate @ estimate)
        estimate = np.pad(estimate, (0, null_basis.shape[1]))
        root = block_diag(root, null_sd * np.eye(null_basis.shape[1]))
    basis = np.hstack([terms.basis, null_basis])
    if predictor.name or null_fit.model.can_separate:
        unit, whitener = 1.0 if predictor.name else null_fit.link_unit, solve_triangular(root, np.eye(len(root)))
        information_root = solve_triangular(pilot.root, terms.orthonormal.T @ terms.values) / np.sqrt(sample_size)
        level_caps = _build_level_caps(
            predictor.design, null_fit.table, terms.terms, terms.directions, information_root * unit
        )
        caps = [level_caps @ basis / unit, _build_cap(whitener, compute_link_width(estimate, unit))]
        estimate, root = _apply_caps(estimate, whitener, np.vstack(caps), sample_size)
    return basis @ _stretch_root(root, estimate)


def _orthonormalise(values: Array) -> tuple[Array, Array, Array]:
    """Return orthonormal columns, the combinations of ``values`` that give them, and those that give zero."""
    size = values.shape[1]
    orthonormal, triangle = np.linalg.qr(values)
    if len(triangle) == size and np.abs(np.diag(triangle)).min() > 1e-6:  # several times faster than the SVD
        return orthonormal, solve_triangular(triangle, np.eye(size)), np.empty((size, 0))
    left, singular, right = np.linalg.svd(triangle)
    rank = np.count_nonzero(singular > RANK_TOLERANCE * singular[0])
    return orthonormal @ left[:, :rank], right[:rank].T / singular[:rank], right[rank:].T


def _build_cap(whitener: Array, max_sd: float) -> Array:
    """Return rows whose squares raise the precision ``whitenerᵀ whitener``, in the directions where it is too low."""
    precisions, axes = np.linalg.eigh(whitener.T @ whitener)
    return np.sqrt(np.maximum(max_sd**-2 - precisions, 0))[:, None] * axes.T


def _build_level_caps(
    design: Design, table: Table, terms: list[StandardTerm], directions: Array, information_root: Array
) -> Array:
    """Return ``_build_cap`` for each categorical term. The others are held fixed, so collinearity is not capped."""
    blocks, start, matrix = [], 0, design.build_matrix(table)
    for term in terms:
        span = slice(start, start := start + term.size)
        if len(cell_rows := _find_cell_rows(design, table, term)) < 2:
            blocks.append(np.empty((0, term.size)))
            continue
        mean_squared_difference = 2 * (matrix[cell_rows] @ directions[:, span]).var(axis=0, ddof=1).sum()
        blocks.append(_build_cap(information_root[:, span], MAX_LEVEL_DIFFERENCE_SD / np.sqrt(mean_squared_difference)))
    return block_diag(*blocks)


def _find_cell_rows(design: Design, table: Table, term: StandardTerm) -> Array:
    """Return one row from each cell, or none unless all the term's variables are factors or have two values."""
    evaluator, sources = design.create_evaluator(table), [slab.source for slab in term.block.slabs]
    numeric = [evaluator.evaluate_finite(design.atoms[key]) for key, _ in term.block.powers]
    if any("levels" not in design.learnt.kinds[source] for source in sources) or any(
        ((values > values.min()) & (values < values.max())).any() for values in numeric
    ):
        return np.empty(0, dtype=int)
    codes = np.column_stack([*numeric, *(design.get_level_codes(source, table) for source in sources)])
    return np.flatnonzero(~pd.DataFrame(codes).duplicated())


def _apply_caps(estimate: Array, whitener: Array, caps: Array, sample_size: float) -> tuple[Array, Array]:
    """Add the precision ``capsᵀ caps`` to the prior's, and to the estimate's, which is ``sample_size`` times that."""
    data_rows = np.sqrt(sample_size) * whitener
    capped = np.linalg.lstsq(np.vstack([data_rows, caps]), np.pad(data_rows @ estimate, (0, len(caps))), rcond=0)[0]
    return capped, solve_triangular(np.linalg.qr(np.vstack([whitener, caps]), mode="r"), np.eye(len(whitener)))


def _stretch_root(root: Array, estimate: Array) -> Array:
    """Return a root of ``root rootᵀ + estimate estimateᵀ``. The large scale is in one column, for conditioning."""
    whitened = solve_triangular(root, estimate)
    if not (length := np.linalg.norm(whitened)):
        return root
    reflector = whitened / length + np.copysign(1, whitened[0]) * np.eye(1, len(root))[0]
    stretched = root - np.outer(root @ reflector, reflector) * (2 / (reflector @ reflector))
    stretched[:, 0] = estimate * np.hypot(1, 1 / length)
    return stretched
