"""The solver for an intercept and one block of effects. After one SVD, a node costs as much as a vector."""

from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from mmlppl.arrays import LOG_2PI, Array, compute_column_norms, multiply_matrices
from mmlppl.solvers.base import ConditionalGaussian, GaussianPrior, GaussianSolver, ProjectedRows
from mmlppl.solvers.factor import Projection, RowCoordinates
from mmlppl.solvers.loadings import EffectMap, Loadings
from mmlppl.solvers.mixtures import Residuals

_ORTHOGONALITY_TOLERANCE = 1e-11


class SpectralSolver(GaussianSolver["SpectralConditional"]):
    """response[j] = intercept_column[j] · a + singular[j] · c[j] + noise, where the block's effects are rotation · c.

    The coordinates are (a, c). The three vectors are padded with zeros to one length.
    """

    def __init__(self, projection: Projection, effect_map: EffectMap) -> None:
        self.projection, self.rank, self.row_count = projection, projection.rank, projection.row_count
        self._centre, self._directions = effect_map.centre, effect_map.dense
        self._left_vectors, singular, self.rotation = _compute_svd(projection.design @ self._directions[:, 1:])
        length = max(self.rank, len(self.rotation), 1)
        self.singular = _pad(singular, length)
        self.response = _pad((projection.response - projection.design @ self._centre) @ self._left_vectors, length)
        self.intercept_column = _pad(projection.design @ self._directions[:, 0] @ self._left_vectors, length)
        self.node_size = 16 * self.rank

    @cached_property
    def effect_map(self) -> EffectMap:  # type: ignore[override]
        rotated = _pad(multiply_matrices(self._directions[:, 1:], self.rotation), len(self.singular))
        return EffectMap(self._centre, np.column_stack([self._directions[:, 0], rotated]))

    @property
    def is_informed(self) -> Array:
        """A mask of the coordinates c on which the rows have information."""
        return self.singular > 1e-12 * self.singular.max()

    def condition(self, prior: GaussianPrior, noise_sd: Array) -> SpectralConditional:
        sds = np.exp(prior.log_block_sds)
        return SpectralConditional(self, sds[:, 0], sds[:, -1], noise_sd)

    def project_training(self, loadings: Loadings, targets: Array) -> RowCoordinates:
        rows = self.projection.locate_rows(loadings.dense, targets)
        rotated = rows.coordinates @ self._left_vectors if self.rank else np.zeros((len(targets), 1))
        return rows._replace(coordinates=rotated)

    def restore_effects(self, coordinates: Array) -> Array:
        return np.column_stack([coordinates[:, 0], coordinates[:, 1 : len(self.rotation) + 1] @ self.rotation.T])


class SpectralConditional(ConditionalGaussian):
    """Given a, the rotated responses are independent with the given ``precision``, and a adds a rank-one correction.

    The last informed coordinate is often a's alone. The correction would cancel there when the noise is small, so that
    coordinate is solved for separately.
    """

    def __init__(self, solver: SpectralSolver, intercept_sd: Array, block_sd: Array, noise_sd: Array) -> None:
        self.solver, self.intercept_sd = solver, intercept_sd
        self.noise_variance, self.block_variance = noise_sd**2, block_sd**2
        self.size = size = max(solver.rank, 1)
        response, column = solver.response[:size], solver.intercept_column[:size]
        self.precision = 1 / (self.noise_variance[:, None] + self.block_variance[:, None] * solver.singular[:size] ** 2)
        # The precision of a, and its product with the mean, from the prior and all coordinates but the last.
        self._partial_precision = intercept_sd**-2.0 + self.precision[:, :-1] @ column[:-1] ** 2
        partial_sum = self.precision[:, :-1] @ (column * response)[:-1]
        self.intercept_precision = self._partial_precision + self.precision[:, -1] * column[-1] ** 2
        total = partial_sum + self.precision[:, -1] * column[-1] * response[-1]
        self.intercept_mean = total / self.intercept_precision
        self.gap = response - self.intercept_mean[:, None] * column
        self.gap[:, -1] = (response[-1] * self._partial_precision - column[-1] * partial_sum) / self.intercept_precision

    @property
    def log_evidence(self) -> Array:  # type: ignore[override]
        return self.log_evidence_without_rss - self.solver.projection.rss / (2 * self.noise_variance)

    @property
    def log_evidence_without_rss(self) -> Array:
        """Under a known noise the omitted term is constant, and it can be large enough to absorb the others' digits."""
        row_count = self.solver.row_count
        log_determinant = (
            (row_count - self.size) * np.log(self.noise_variance)
            - np.log(self.precision).sum(axis=1)
            + np.log(self.intercept_precision * self.intercept_sd**2)
        )
        distance = np.einsum("kj,kj,kj->k", self.precision, self.gap, self.gap)
        distance += (self.intercept_mean / self.intercept_sd) ** 2
        return -0.5 * (row_count * LOG_2PI + log_determinant + distance)

    @cached_property
    def _gain(self) -> Array:
        return self.block_variance[:, None] * self.solver.singular[: self.size] * self.precision

    @cached_property
    def informed_mean(self) -> Array:
        """Of a and the first ``size`` coordinates c. The others keep their prior."""
        return np.column_stack([self.intercept_mean, self._gain * self.gap])

    @property
    def mean(self) -> Array:  # type: ignore[override]
        return _pad(self.informed_mean, len(self.solver.singular) + 1)

    @cached_property
    def variance(self) -> Array:
        """Of the first ``size`` coordinates c, given a."""
        return self.block_variance[:, None] * (self.noise_variance[:, None] * self.precision)

    @cached_property
    def intercept_direction(self) -> Array:
        """The change in ``informed_mean`` when a rises by one posterior sd."""
        slopes = np.column_stack([np.ones(len(self.gap)), -self._gain * self.solver.intercept_column[: self.size]])
        return slopes / np.sqrt(self.intercept_precision)[:, None]

    @property
    def effective_parameters(self) -> Array:  # type: ignore[override]
        correction = self.precision**2 @ self.solver.intercept_column[: self.size] ** 2 / self.intercept_precision
        return self.size - self.noise_variance * (self.precision.sum(axis=1) - correction)

    def compute_moments(self, rows: ProjectedRows) -> tuple[Array, Array]:
        informed, others = rows.loadings.dense[:, : self.size + 1], rows.loadings.dense[:, self.size + 1 :]
        variance = _multiply(informed[:, 1:] ** 2, self.variance) + _multiply(informed, self.intercept_direction) ** 2
        if others.size:
            variance += np.outer((others**2).sum(axis=1), self.block_variance)
        return _multiply(informed, self.informed_mean) + rows.offset[:, None], variance

    def compute_residuals(self, rows: RowCoordinates) -> Residuals:
        """Both are sums of small terms, not differences of large ones, so they stay accurate near interpolation."""
        column = self.solver.intercept_column[: self.size]
        shrinkage = self.noise_variance[:, None] * self.precision
        residuals = rows.coordinates @ (shrinkage * self.gap).T + rows.residuals[:, None]
        last, others = rows.coordinates[:, -1:], rows.coordinates[:, :-1]
        coupling = others @ (self.precision[:, :-1] * column[:-1]).T
        correction = shrinkage[:, -1] * last * (last * self._partial_precision - 2 * column[-1] * coupling)
        correction -= self.noise_variance * coupling**2
        freedom = others**2 @ shrinkage[:, :-1].T + correction / self.intercept_precision + rows.freedom[:, None]
        return Residuals(residuals, freedom, self.noise_variance)

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        standard = rng.standard_normal((count, len(self.gap), len(self.solver.singular) + 1))
        informed = self.informed_mean + standard[..., :1] * self.intercept_direction
        informed[..., 1:] += standard[..., 1 : self.size + 1] * np.sqrt(self.variance)
        others = standard[..., self.size + 1 :] * np.sqrt(self.block_variance)[:, None]
        return np.concatenate([informed, others], axis=-1).swapaxes(0, 1)


def _multiply(by_row: Array, by_node: Array) -> Array:
    """Return rows by nodes, stored along the longer axis, since NumPy is slow over many short runs."""
    return (by_node @ by_row.T).T if len(by_row) > len(by_node) else by_row @ by_node.T


def _pad(values: Array, length: int) -> Array:
    if values.shape[-1] == length:
        return values
    return np.concatenate([values, np.zeros((*values.shape[:-1], length - values.shape[-1]))], axis=-1)


def _compute_svd(matrix: Array) -> tuple[Array, Array, Array]:
    """Return U, the singular values and V, with U and V square."""
    if not matrix.size:
        return np.eye(len(matrix)), np.empty(0), np.eye(matrix.shape[1])
    if len(matrix) < matrix.shape[1]:
        right, singular, left = _compute_svd(matrix.T)
        return left, singular, right
    norms = compute_column_norms(matrix)
    if np.abs((matrix[:, 1:] / norms[1:]).T @ (matrix[:, 0] / norms[0])).max(initial=0) < _ORTHOGONALITY_TOLERANCE:
        # The default prior's directions are orthogonal already, and a QR takes a fifth of the time.
        left, triangle = np.linalg.qr(matrix[:, order := np.argsort(-norms, kind="stable")], mode="complete")
        diagonal = np.diag(triangle)
        if (np.abs(np.triu(triangle, 1)) < _ORTHOGONALITY_TOLERANCE * np.abs(diagonal)).all():
            return left, np.abs(diagonal), np.eye(len(order))[:, order] * np.sign(diagonal)
    left, singular, right = np.linalg.svd(matrix)
    if singular[-1] < 1e-6 * singular[0] and len(singular) <= 1000:
        # With columns in very different units, only Jacobi's method keeps the small values accurate.
        values, *vectors, scaling, _, failed = lapack.dgejsv(matrix, joba=2, jobu=1, jobv=0, jobr=0, jobp=0)
        if not failed:
            return vectors[0], values * scaling[0] / scaling[1], vectors[1]
    return left, singular, right.T
