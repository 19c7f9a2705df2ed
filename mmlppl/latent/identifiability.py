"""Parameters that the rows do not identify: an error where the posterior is improper, and otherwise a note."""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import null_space

from mmlppl.arrays import Array, compute_column_norms
from mmlppl.errors import DataError, ModelError, format_list
from mmlppl.integrators.quadrature import NotIntegrable
from mmlppl.latent.bound import BoundRegression
from mmlppl.latent.maximum_likelihood import find_separating_columns
from mmlppl.likelihoods.links import LATENT_DISTRIBUTIONS
from mmlppl.priors import ScalePrior
from mmlppl.terms.hyperparameters import NOISE_INDEX


def require_proper_posterior(problem: BoundRegression) -> None:
    if problem.model.likelihood.has_noise:
        _require_noise(problem)
    elif problem.latent.flat_count and (separating := find_separating_columns(problem, only_flat=True)):
        raise ModelError(
            f"{_describe_separation(problem, separating)}, so a flat prior gives no posterior. Use a proper prior."
        )


def _require_noise(problem: BoundRegression) -> None:
    noise, rows, flat_count = problem.model.noise_scale, problem.projection, problem.latent.flat_count
    if isinstance(noise, float):
        return
    lower_power, upper_power = noise.powers if isinstance(noise, ScalePrior) else (0.5, 0.5)
    if upper_power + rows.row_count - flat_count <= 0 or (isinstance(noise, str) and rows.row_count <= flat_count):
        raise ModelError(
            f"{rows.row_count} rows are too few for {flat_count} flat coefficients and noise={noise!r}: "
            "the posterior is improper. Use proper priors, or give the noise sd."
        )
    if not rows.fits_exactly or lower_power > rows.row_count - rows.rank:
        return
    varies = np.ptp(problem.modelled) > 0
    declared = problem.latent.prior.fixed_terms.declared
    if varies and (declared.unit == "noise_sd" or (declared.local and rows.row_count == rows.rank)):
        return
    if rows.row_count == rows.rank:
        raise NotIntegrable
    name = problem.observed.name
    raise DataError(
        f"{name} {'is an exact function of the terms' if varies else 'is the same in every row'}, so its noise cannot "
        f"be learnt. Remove any predictor that is computed from {name}, or give the noise sd, as in noise=0.1."
    )


def require_noise_beside_groups(problem: BoundRegression, mode: Array) -> None:
    """Only the hyperparameters' mode shows that the group effects leave no residual."""
    model, name = problem.model, problem.observed.name
    typical_noise = np.exp(mode[NOISE_INDEX]) / np.sqrt(model.design.learnt.typical_weight)
    if (
        model.groupings
        and NOISE_INDEX in problem.engine.prior.space.free
        and typical_noise < 1e-6 * problem.modelled.std()
    ):
        raise DataError(
            f"{name} is an exact function of the terms and the groups, so its noise cannot be learnt. If it is the "
            "same throughout each group, keep one row for each. Otherwise give the noise sd, as in noise=0.1."
        )


def describe_unidentified(problem: BoundRegression) -> Iterator[str]:
    design, rows = problem.model.design, problem.projection
    if design.learnt.uninformed:
        terms = format_list(design.learnt.uninformed)
        yield f"{terms}: constant or redundant in these rows, so only the prior speaks for it."
    elif rows.rank < design.width and design.term_width < rows.row_count:
        columns = rows.design[:, : design.term_width]
        norms = compute_column_norms(columns)
        is_collinear = (
            np.abs(null_space(columns / norms, 1e-11)).max(axis=1, initial=0) > 1e-6 if len(columns) else norms > 0
        )
        if labels := [design.labels[index] for index in np.flatnonzero(is_collinear)]:
            yield (
                f"{format_list(labels)}: constant, identical or collinear in these rows, so only the prior tells their "
                "coefficients apart."
            )
    if problem.model.likelihood.discrete and len(problem.table) and (separating := find_separating_columns(problem)):
        yield f"{_describe_separation(problem, separating)}, so only the prior limits the size of those coefficients."


def _describe_separation(problem: BoundRegression, labels: list[str]) -> str:
    if problem.model.likelihood.link in LATENT_DISTRIBUTIONS:
        return f"The classes are separated by {format_list(labels)}"
    return f"Some zero counts are separated from the other rows by {format_list(labels)}"
