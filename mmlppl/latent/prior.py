"""The terms' priors, assembled into one prior on all the effects given the hyperparameters."""

from collections.abc import Container, Iterator, Sequence
from copy import copy

import numpy as np

from mmlppl.arrays import LOG_2PI, Array, iter_row_blocks
from mmlppl.solvers.base import GaussianPrior, Layout
from mmlppl.terms import DenseTerm, FixedTerms, GroupEffects, NamedTerms, Processes
from mmlppl.terms.hyperparameters import NOISE_INDEX, Hyperparameter, HyperparameterSpace, Values

_LAPLACE_LOG_SD = np.log(2) / 2
"""Of a Laplace distribution with scale 1."""


class LatentPrior:
    """``observation_hyperparameters`` start with ``noise_sd``. The dense terms start with the mean's fixed ones."""

    def __init__(
        self,
        observation_hyperparameters: Sequence[Hyperparameter],
        dense_terms: Sequence[DenseTerm],
        group_terms: Sequence[GroupEffects] = (),
        typical_weight: float = 1.0,
        start: Values | None = None,
    ) -> None:
        self.start = start or {}
        self.dense_terms, self.group_terms, self.typical_weight = dense_terms, group_terms, typical_weight
        terms: list[DenseTerm | GroupEffects] = [*dense_terms, *group_terms]
        hyperparameters = [*observation_hyperparameters, *(entry for term in terms for entry in term.hyperparameters)]
        self.space = HyperparameterSpace(tuple(hyperparameters))
        self.blocks = [block for term in dense_terms for block in term.blocks]
        block_of = np.repeat(np.arange(len(self.blocks)), [block.size for block in self.blocks])

        self.term_of = np.repeat(np.arange(len(dense_terms)), [len(term.blocks) for term in dense_terms])
        """Each block's term."""
        process_blocks = [
            block for block, term in enumerate(self.term_of.tolist()) if isinstance(dense_terms[term], Processes)
        ]
        self.layout = Layout(block_of, tuple(term.shape for term in group_terms), tuple(process_blocks))
        all_indices = np.arange(len(self.space.priors))
        self.local_indices = np.concatenate([all_indices[self.space.spans[term.local_name]] for term in dense_terms])
        """Each block's local scale in a point."""
        units = np.array(["one" if term.predictor_name else term.unit for term in dense_terms])[self.term_of]
        self.is_in_noise_sds, self.is_in_unexplained_sds = units == "noise_sd", units == "unexplained_sd"
        self.is_fixed = np.array([term is self.fixed_terms for term in dense_terms])[self.term_of]
        self.is_laplace = np.array([block.is_laplace for block in self.blocks])
        self._confounded = [
            (term, np.array([block.label in term.grouping.learnt.confounded for block in self.blocks]))
            for term in group_terms
            if not term.predictor_name
        ]

    @property
    def fixed_terms(self) -> FixedTerms:
        return next(term for term in self.dense_terms if isinstance(term, FixedTerms))

    @property
    def pymc_names(self) -> Array:
        """For each block, the stem of its variables' names in the textbook form."""
        scopes = [f"{term.predictor_name}::" * bool(term.predictor_name) for term in self.dense_terms]
        return np.array([scopes[term] + block.pymc_name for term, block in zip(self.term_of, self.blocks, strict=True)])

    def with_space(self, space: HyperparameterSpace) -> LatentPrior:
        prior = copy(self)
        prior.space = space
        return prior

    @property
    def single_scale_index(self) -> int | None:
        """The scale's index in a point, if all the effects but the intercept's are one block with one scale."""
        if len(self.blocks) > 2 or self.group_terms or self.dense_terms[-1].predictor_name:
            return None
        if any(isinstance(term, NamedTerms | Processes) for term in self.dense_terms):
            return None
        if len(self.blocks) == 1 or self.blocks[1].local_scale == 1.0:
            return self.space.get_index("coef_sd")
        return int(self.local_indices[1]) if self.fixed_terms.declared.scale == 1.0 else None

    def _get_log_typical_sd(self, values: Values) -> Array:
        return values["noise_sd"] - np.log(self.typical_weight) / 2

    def compute_unexplained_variance(self, points: Array, noise_variance: Array) -> Array:
        """For each block: a typical row's noise, with the group effects that the block is confounded with."""
        values = self.space.split(points)
        variance = np.outer(noise_variance / self.typical_weight, np.ones(len(self.blocks)))
        for term, mask in self._confounded:
            if mask.any():
                variance[:, mask] += term.compute_row_variance(values, self._get_log_typical_sd(values))[:, None]
        return variance

    def compute_log_units(self, points: Array) -> tuple[Array, Array]:
        """Each block's log sd is the first result, plus the second times its log local scale."""
        values, log_noise_sd = self.space.split(points), points[:, NOISE_INDEX]
        log_units = np.outer(log_noise_sd, self.is_in_noise_sds) + self.is_laplace * _LAPLACE_LOG_SD
        if self.is_in_unexplained_sds.any():
            variance = self.compute_unexplained_variance(points, np.exp(2 * log_noise_sd))
            log_units += np.log(variance) / 2 * self.is_in_unexplained_sds
        exponents, start = np.ones_like(log_units), 0
        for term in self.dense_terms:
            span = slice(start, start := start + len(term.blocks))
            if multipliers := term.compute_multipliers(values):
                log_units[:, span] += multipliers[0]
                exponents[:, span] = multipliers[1]
        return log_units, exponents

    def build_gaussian(self, points: Array) -> GaussianPrior:
        """A Laplace prior is replaced by the Gaussian of the same variance."""
        with np.errstate(all="ignore"):  # a search may pass through scales at which the arithmetic fails
            (log_units, exponents), values = self.compute_log_units(points), self.space.split(points)
            roots = self.build_level_roots(points)
            log_sds = log_units + exponents * points[:, self.local_indices]
            return GaussianPrior(self.layout, log_sds, roots, list(self._iter_whiteners(values)))

    def _iter_whiteners(self, values: Values) -> Iterator[tuple[slice, Array]]:
        for index, term in enumerate(self.dense_terms):
            for block, whiteners in term.build_whiteners(values):
                start = int(np.searchsorted(self.layout.block_of, np.searchsorted(self.term_of, index) + block))
                yield slice(start, start + whiteners.shape[-1]), whiteners

    def estimate_flop_count(self) -> float:
        """Of one node. Each entry of a kernel's matrix costs as much as many operations in a factorisation."""
        sizes = np.array([self.blocks[block].size for block in self.layout.process_blocks])
        return float((3e6 + 1000 * sizes**2 + 3 * sizes**3).sum())

    def build_level_roots(self, points: Array) -> list[Array]:
        values = self.space.split(points)
        return [term.build_covariance_roots(values, self._get_log_typical_sd(values)) for term in self.group_terms]

    def list_starts(self, point: Array) -> Array:
        """Return ``point`` and, since a process may explain much of the noise, points with shorter length scales."""
        terms = [
            term for term in self.dense_terms if isinstance(term, Processes) and term.length_name not in self.start
        ]
        starts = np.tile(point, (12 if terms else 1, 1))
        for term in terms:
            starts[:, self.space.spans[term.length_name]] -= np.repeat([0, 1.3, 2.6, 3.9], 3)[:, None]
        starts[:, NOISE_INDEX] -= np.resize([0, 0.8, 1.6], len(starts))
        return self.space.complete(starts[:, self.space.free])

    def compute_log_density(self, points: Array, effects: Array, integrated: Container[int] = ()) -> Array:
        """Of a row of effects given each point. The effects omit those of the groupings in ``integrated``."""
        chunks = list(iter_row_blocks(len(points), max(self.layout.is_process.sum() ** 2, 1)))
        if self.layout.process_blocks and len(chunks) > 1:
            order, log_density = np.lexsort(points.T), np.empty(len(points))  # equal points share a factorisation
            for rows in (order[chunk] for chunk in chunks):
                log_density[rows] = self.compute_log_density(points[rows], effects[rows], integrated)
            return log_density
        gaussian = self.build_gaussian(points).drop_groupings(integrated)
        standard = gaussian.whiten(effects)
        penalties = (standard**2 + LOG_2PI) / 2
        if len(indices := self._laplace_indices):
            penalties[:, indices] = np.sqrt(2) * np.abs(standard[:, indices]) + _LAPLACE_LOG_SD
        return -penalties.sum(axis=1) - gaussian.compute_log_volume()

    @property
    def _laplace_indices(self) -> Array:
        return np.flatnonzero(self.is_laplace[self.layout.block_of])

    def sample_effects(self, points: Array, rng: np.random.Generator) -> Array:
        standard, indices = rng.standard_normal((len(points), self.layout.size)), self._laplace_indices
        standard[:, indices] = rng.laplace(0, np.sqrt(0.5), (len(points), len(indices)))
        return self.build_gaussian(points).unwhiten(standard)

    def find_initial_point(self, effects: Array, noise_sd: float) -> Array:
        """Return the values in ``start``, or else typical scales, widened to cover a rough estimate of ``effects``."""
        space, block_of = self.space, self.layout.block_of
        typical = np.log([getattr(prior, "typical", None) or 1.0 for prior in space.priors])
        typical[NOISE_INDEX] = np.log(noise_sd)
        points = space.complete(typical[None, space.free])
        standard = effects * np.exp(-self.build_gaussian(points).log_sds[0])
        mean_squares = np.bincount(block_of, standard**2) / np.bincount(block_of)
        has_free_scale, shared_index = np.isin(self.local_indices, space.free), space.get_index("coef_sd")
        if (is_pooled := self.is_fixed & ~has_free_scale).any() and shared_index in space.free:
            points[0, shared_index] += np.log(0.01 + mean_squares[is_pooled].mean()) / 2
        points[0, self.local_indices] += (
            has_free_scale * np.log1p(mean_squares) / 2 / self.compute_log_units(points)[1][0]
        )
        for name, values in space.split(points).items():
            if name in self.start and self.start[name].shape == values.shape:
                values[:] = self.start[name]
        return space.complete(points[:, space.free])[0]
