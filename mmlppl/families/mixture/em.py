"""Local maxima of a mixture's likelihood, by scikit-learn's EM with several initialisation methods."""

import warnings
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from mmlppl.arrays import Array, Draws
from mmlppl.core.base import select_draw
from mmlppl.errors import ModelError
from mmlppl.families.mixture.layout import Layout, add_inverse_cholesky, estimate_component_sd

_INIT_METHODS = ("k-means++", "random_from_data", "kmeans", "random")
_MAX_SEARCH_ROW_COUNT = 1500
_TOLERANCE, _MAX_ITERATIONS, _REGULARISATION = 1e-9, 2000, 1e-12


def generate_start_points(layout: Layout, values: Array, rng: np.random.Generator) -> Array:
    """Points near the posterior's modes."""
    regularisation = 0.1 * min(np.array(list(map(estimate_component_sd, values.T))) / layout.units) ** 2
    solutions = _run_em(
        layout, _subsample_rows(values, rng), 4 + 2 * layout.k, rng, regularisation, tolerance=1e-3, max_iterations=15
    )
    weights = solutions["weights"] + 1 / len(values)
    em_points = [
        layout.pack_point(*parameters)
        for parameters in zip(weights, solutions["means"], solutions["covariances"], strict=True)
    ]
    # EM seldom finds a narrow component inside a wide one, so add starts with unequal spreads.
    return np.vstack([em_points, rng.normal(0, 0.7, (4, layout.n_dim))])


def maximize_likelihood(layout: Layout, values: Array, rng: np.random.Generator) -> Draws:
    """Return the highest non-singular maximum as one draw. The starts are ranked on a row subsample."""
    rows = _subsample_rows(values, rng)
    solutions = _run_em(
        layout, rows, 1 + 5 * (layout.k - 1), rng, regularisation=1e-9, tolerance=1e-4, max_iterations=100
    )
    for index in np.argsort(-layout.model.compute_log_densities(solutions, rows).sum(axis=0)):
        if _has_collapsed(layout, start := select_draw(solutions, index), len(values)):
            continue
        draw = _run_em(layout, values, 1, rng, _REGULARISATION, _TOLERANCE, _MAX_ITERATIONS, start)
        if not _has_collapsed(layout, draw, len(values)):
            order = np.argsort(draw["means"][0, :, 0])
            return {name: parameter[:, order] for name, parameter in draw.items()}
    raise ModelError("Every run of EM collapses a component onto a few rows, where the likelihood has no maximum.")


def _subsample_rows(values: Array, rng: np.random.Generator) -> Array:
    return values if len(values) <= _MAX_SEARCH_ROW_COUNT else rng.choice(values, _MAX_SEARCH_ROW_COUNT, replace=False)


def _has_collapsed(layout: Layout, draw: Draws, n_rows: int) -> bool:
    """Return whether a component has too few rows or near-zero variance, which indicates a singularity."""
    structure = layout.model.structure
    min_row_count = (layout.width if structure.correlated else 1) + 0.5 if structure.per_component else 0
    min_eigenvalue = np.linalg.eigvalsh(draw["covariances"] / np.outer(layout.scale_units, layout.scale_units)).min()
    return bool(min_eigenvalue < 1e-8 or draw["weights"].min() * n_rows < min_row_count)


def _run_em(
    layout: Layout,
    values: Array,
    run_count: int,
    rng: np.random.Generator,
    regularisation: float,
    tolerance: float,
    max_iterations: int,
    start: Draws | None = None,
) -> Draws:
    """Return one draw per EM run. Columns are standardised, and ``regularisation`` is added to their variances."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    k, width, structure = layout.k, layout.width, layout.model.structure
    units = np.broadcast_to(layout.scale_units, width)
    standardised, solutions = (values - layout.centre) / units, []
    for run in range(run_count):
        mixture = GaussianMixture(
            k,
            covariance_type=structure.sklearn_name,
            tol=tolerance,
            reg_covar=regularisation,
            max_iter=max_iterations,
            init_params=_INIT_METHODS[run % len(_INIT_METHODS)],
            random_state=int(rng.integers(2**31)),
            **({} if start is None else _build_init_arguments(layout, start, units)),
        )
        with warnings.catch_warnings(), _get_openmp_controller().limit(limits=1):
            warnings.simplefilter("ignore", ConvergenceWarning)
            mixture.fit(standardised)
        if structure.correlated:
            covariances = np.broadcast_to(mixture.covariances_, (k, width, width))
        else:
            covariances = mixture.covariances_.reshape(layout.n_sets, -1, 1) * np.ones((k, 1, 1)) * np.eye(width)
        solutions.append(
            (mixture.weights_, layout.centre + units * mixture.means_, covariances * np.outer(units, units))
        )
    names = ("weights", "means", "covariances")
    return add_inverse_cholesky(dict(zip(names, map(np.array, zip(*solutions, strict=True)), strict=True)))


@cache
def _get_openmp_controller() -> ThreadpoolController:
    """Return the OpenMP controller; threads slow k-means on few rows. scikit-learn must already be imported."""
    return ThreadpoolController().select(user_api="openmp")


def _build_init_arguments(layout: Layout, start: Draws, units: Array) -> dict[str, Array]:
    precisions = np.linalg.inv(start["covariances"][0] / np.outer(units, units))
    diagonals = np.einsum("kii->ki", precisions)
    precisions_by_type = {"full": precisions, "tied": precisions[0], "diag": diagonals, "spherical": diagonals[:, 0]}
    return {
        "weights_init": start["weights"][0],
        "means_init": (start["means"][0] - layout.centre) / units,
        "precisions_init": precisions_by_type[layout.model.structure.sklearn_name],
    }
