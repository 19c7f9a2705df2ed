"""The solver protocol: response = design · effects + Gaussian noise, under a Gaussian prior, at many nodes at once."""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mmlppl.arrays import LOG_2PI, Array, Rows
from mmlppl.solvers.loadings import EffectMap, Loadings
from mmlppl.solvers.mixtures import Residuals


@dataclass(frozen=True)
class Layout:
    """The dense effects come first, starting with the intercept's. Each grouping's follow, level by level."""

    block_of: Array
    """Each dense effect's block. A block's effects are independent, with one sd."""
    group_shapes: tuple[tuple[int, int], ...] = ()
    """For each grouping: its number of levels, and of effects in one level."""
    process_blocks: tuple[int, ...] = ()
    """The blocks of Gaussian processes. Their effects may be correlated, and only the prior limits their size."""

    @cached_property
    def is_process(self) -> Array:
        """For each dense effect."""
        return np.isin(self.block_of, self.process_blocks)

    @cached_property
    def group_spans(self) -> list[slice]:
        bounds = np.cumsum([len(self.block_of), *(count * width for count, width in self.group_shapes)]).tolist()
        return list(map(slice, bounds[:-1], bounds[1:], strict=True))

    @property
    def size(self) -> int:
        return self.group_spans[-1].stop if self.group_shapes else len(self.block_of)

    @cached_property
    def largest_group(self) -> int:
        return int(np.argmax(np.prod(self.group_shapes, axis=1)))

    @cached_property
    def inner(self) -> Array:
        """The indices of the largest grouping's effects, whose levels are independent given the ``outer`` ones."""
        return np.arange(self.size)[self.group_spans[self.largest_group] if self.group_shapes else slice(0)]

    @cached_property
    def outer(self) -> Array:
        return np.delete(np.arange(self.size), self.inner)


@dataclass(frozen=True)
class GaussianPrior:
    """It has mean zero. Each array starts with an axis of nodes."""

    layout: Layout
    log_block_sds: Array
    level_roots: list[Array]
    """For each grouping, the lower Cholesky factor of one level's covariance."""
    whiteners: Sequence[tuple[slice, Array]] = ()
    """Spans of dense effects that are correlated, each with the lower triangles that leave them only their sd."""

    @cached_property
    def log_sds(self) -> Array:
        return self.log_block_sds[:, self.layout.block_of]

    @cached_property
    def level_precisions(self) -> list[Array]:
        return [inverse.mT @ inverse for inverse in map(invert_lower_triangles, self.level_roots)]

    def drop_groupings(self, indices: Container[int]) -> GaussianPrior:
        retained = [index for index in range(len(self.level_roots)) if index not in indices]
        layout = Layout(
            self.layout.block_of,
            tuple(self.layout.group_shapes[index] for index in retained),
            self.layout.process_blocks,
        )
        return GaussianPrior(
            layout, self.log_block_sds, [self.level_roots[index] for index in retained], self.whiteners
        )

    def compute_log_volume(self) -> Array:
        """Half the log determinant of the covariance."""
        total = self.log_sds.sum(axis=1)
        for _, whitener in self.whiteners:
            total -= np.log(np.einsum("nii->ni", whitener)).sum(axis=1)
        for (level_count, _), root in zip(self.layout.group_shapes, self.level_roots, strict=True):
            total += level_count * np.log(np.einsum("nii->ni", root)).sum(axis=1)
        return total

    def multiply_precision(self, effects: Array) -> Array:
        """``effects`` is one vector, or one for each node."""
        effects = np.broadcast_to(effects, (len(self.log_sds), effects.shape[-1]))
        parts = [effects[:, : self.log_sds.shape[1]] * np.exp(-2 * self.log_sds)]
        for span, whitener in self.whiteners:
            parts[0][:, span] = np.vecmat(np.matvec(whitener, parts[0][:, span]), whitener)
        for span, precision in zip(self.layout.group_spans, self.level_precisions, strict=True):
            by_level = effects[:, span].reshape(len(effects), -1, precision.shape[-1])
            parts.append((by_level @ precision).reshape(len(effects), -1))
        return np.hstack(parts)

    def whiten(self, effects: Array) -> Array:
        """Map a row of ``effects`` for each node to independent standard values."""
        parts = [effects[:, : self.log_sds.shape[1]] * np.exp(-self.log_sds)]
        for span, whitener in self.whiteners:
            parts[0][:, span] = np.matvec(whitener, parts[0][:, span])
        for span, root in zip(self.layout.group_spans, self.level_roots, strict=True):
            by_level = effects[:, span].reshape(len(effects), -1, root.shape[-1])
            parts.append((by_level @ invert_lower_triangles(root).mT).reshape(len(effects), -1))
        return np.hstack(parts)

    def unwhiten(self, standard: Array) -> Array:
        parts = [standard[:, : self.log_sds.shape[1]] * np.exp(self.log_sds)]
        for span, whitener in self.whiteners:
            parts[0][:, span] = np.linalg.solve(whitener, parts[0][:, span, None])[..., 0]
        for span, root in zip(self.layout.group_spans, self.level_roots, strict=True):
            by_level = standard[:, span].reshape(len(standard), -1, root.shape[-1])
            parts.append((by_level @ root.mT).reshape(len(standard), -1))
        return np.hstack(parts)

    def compute_log_density(self, effects: Array) -> Array:
        return -((self.whiten(effects) ** 2).sum(axis=1) + self.layout.size * LOG_2PI) / 2 - self.compute_log_volume()


class ProjectedRows(NamedTuple):
    """Linear functions in a solver's own coordinates."""

    loadings: Loadings
    offset: Array
    targets: Array | None = None

    def take(self, rows: Rows) -> ProjectedRows:
        targets = None if self.targets is None else self.targets[rows]
        return ProjectedRows(self.loadings.take(rows), self.offset[rows], targets)


class RowModel(ABC):
    """Gaussian fitted values and noise at some nodes. Results are rows by nodes."""

    noise_variance: Array

    @abstractmethod
    def compute_moments(self, rows: Any) -> tuple[Array, Array]:
        """Return the mean and variance of the fitted values at rows from ``GaussianSolver.project``."""

    def compute_residuals(self, rows: Any) -> Residuals:
        """At rows from ``GaussianSolver.project_training``."""
        mean, variance = self.compute_moments(rows)
        return Residuals(rows.targets[:, None] - mean, 1 - variance / self.noise_variance, self.noise_variance)


class ConditionalGaussian(RowModel):
    """The posterior of the effects at each node, in the solver's coordinates."""

    mean: Array
    log_evidence: Array
    effective_parameters: Array
    """The trace of the hat matrix."""

    @abstractmethod
    def sample(self, count: int, rng: np.random.Generator) -> Array:
        """Return node by draw by effect."""


class GaussianSolver[Conditional: ConditionalGaussian](ABC):
    effect_map: EffectMap
    """From the solver's coordinates, which may be a rotation of the effects."""
    node_size: int
    """Roughly the numbers that a ``ConditionalGaussian`` holds for one node."""
    row_count: int

    @abstractmethod
    def condition(self, prior: GaussianPrior, noise_sd: Array) -> Conditional: ...

    def project(self, loadings: Loadings, targets: Array | None = None) -> ProjectedRows:
        """``loadings`` are on the working weights, and on the group effects as written."""
        return ProjectedRows(*self.effect_map.convert_loadings(loadings), targets)

    def project_training(self, loadings: Loadings, targets: Array) -> Any:
        return self.project(loadings, targets)

    def restore_effects(self, coordinates: Array) -> Array:
        return coordinates


def invert_lower_triangles(roots: Array) -> Array:
    """Of many small matrices, along the last two axes."""
    inverse = np.zeros_like(roots)
    for row in range(roots.shape[-1]):
        inverse[..., row, row] = 1 / roots[..., row, row]
        for column in range(row):
            total = sum(roots[..., row, k] * inverse[..., k, column] for k in range(column, row))
            inverse[..., row, column] = -total * inverse[..., row, row]
    return inverse


def invert_cholesky_factors(matrices: Array) -> Array:
    """Of many small matrices along the first two axes, so that every step is on whole arrays. Those axes go last."""
    lower = np.zeros_like(matrices)
    for row in range(len(lower)):
        for column in range(row + 1):
            pivot = matrices[row, column] - sum(lower[row, k] * lower[column, k] for k in range(column))
            lower[row, column] = np.sqrt(pivot) if row == column else pivot / lower[column, column]
    return invert_lower_triangles(lower.transpose(2, 3, 0, 1))
