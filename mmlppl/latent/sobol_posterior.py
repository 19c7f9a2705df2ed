"""With many hyperparameters, importance-weighted Sobol points integrate them, and replicates measure the error."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mmlppl.arrays import Array, Rows, compute_weighted_row_quantiles, iter_row_blocks, log_sum_exp
from mmlppl.integrators.quadrature import Rule, compute_gauss_rule
from mmlppl.integrators.sobol import (
    SobolSampler,
    StoppingCriteria,
    WeightedNodes,
    resample_indices,
    sample_until_converged,
)
from mmlppl.latent.gaussian_posterior import GaussianPosterior, RuleFunction, compute_log_densities
from mmlppl.latent.integrand import Integrand
from mmlppl.latent.proposal import HyperparameterProposal
from mmlppl.solvers.base import ProjectedRows, RowModel
from mmlppl.solvers.dense import DenseConditional
from mmlppl.solvers.mixtures import Residuals
from mmlppl.terms.hyperparameters import NOISE_INDEX

_TARGET_ERROR = 0.004
"""In nats. Where a node is costly, up to 2.5 times this is allowed."""
_INITIAL_FLOP_COUNT = 4e9
_MAX_CACHED_SIZE, _MIN_PREFIX_COUNT, _CANDIDATE_COUNT = 32_000_000, 128, 200
_LOO_ERROR = 0.007
_SOBOL_GAIN = 3
"""Independent nodes have about this many times the error of Sobol points."""
_MAX_NOISE_NODE_COUNT = 7
# A row within these bounds, in noise variances, is served by the mixture's first two moments.
_MAX_BETWEEN_VARIANCE, _MAX_WITHIN_VARIANCE, _MAX_SQUARED_RESIDUAL = 0.002, 0.15, 12.0


def choose_criteria(integrand: Integrand[DenseConditional]) -> StoppingCriteria:
    count = 2 ** int(np.clip(np.log2(_INITIAL_FLOP_COUNT / integrand.estimate_flop_count()), 6, 10))
    return StoppingCriteria(count, 16 * count, 0.6 * count, _TARGET_ERROR * (1024 / count) ** (1 / 3))


def integrate_hyperparameters(
    proposal: HyperparameterProposal, criteria: StoppingCriteria, rng: np.random.Generator
) -> WeightedNodes:
    integrand = proposal.integrand

    def compute_weights(points: Array, log_density: Array) -> WeightedNodes:
        means, log_evidence = np.empty((len(points), integrand.prior.layout.size)), np.empty(len(points))
        for chunk in integrand.split_nodes(len(points)):
            conditional = integrand.condition(points[chunk])
            means[chunk], log_evidence[chunk] = np.nan_to_num(conditional.mean), conditional.log_evidence
        with np.errstate(all="ignore"):
            log_ratios = log_evidence + integrand.space.compute_log_prior(points) - log_density
            return WeightedNodes(points, means, np.fmax(log_ratios, -np.inf))

    def sample_nodes(count: int) -> WeightedNodes:
        return compute_weights(*proposal.transform(sampler.sample(count)))

    if not proposal.dimension:
        return compute_weights(proposal.reference[None], np.zeros(1))
    for attempt in range(3):
        sampler = SobolSampler(proposal.dimension, rng)
        nodes = sample_nodes(criteria.initial_count)
        if attempt == 2 or nodes.efficiency > 0.5 or nodes.effective_size < 5 or len(proposal.global_indices) < 2:
            break
        proposal.adapt(nodes.points, nodes.weights)
    return sample_until_converged(nodes, sample_nodes, criteria)


@dataclass(frozen=True)
class NodeSummary:
    points: Array
    weights: Array
    log_evidence: float
    error: float
    mean: Array
    between_root: Array
    """Its rows' outer products sum to the covariance of the nodes' means."""

    @classmethod
    def from_nodes(cls, nodes: WeightedNodes) -> NodeSummary:
        is_retained = nodes.weights > 1e-9 / len(nodes.points)
        weights, means = nodes.weights[is_retained] / nodes.weights[is_retained].sum(), nodes.effects[is_retained]
        mean = weights @ means
        if means.shape[1] <= 128:
            root = np.linalg.qr((means - mean) * np.sqrt(weights)[:, None], mode="r")
        else:
            root = (means[resample_indices(weights, 64)] - mean) / 8
        error = nodes.error if len(nodes.points) > 1 else 0.0
        return cls(nodes.points[is_retained], weights, nodes.log_integral, error, mean, root)


def _select_balanced_nodes(points: Array, weights: Array, count: int) -> Array:
    """Return the indices of the resample, among many, whose mean and spread are nearest to those of all the nodes."""
    deviations = (points - weights @ points)[:, np.ptp(points, axis=0) > 0]
    standard = np.linalg.svd(deviations * np.sqrt(weights)[:, None], full_matrices=False)[0] / np.sqrt(weights)[:, None]
    features = np.column_stack(
        [standard, ((standard**2).sum(axis=1) - standard.shape[1]) / np.sqrt(2 * standard.shape[1] or 1)]
    )
    rng = np.random.default_rng(0)  # the nodes are random already
    orders = (rng.permutation(len(weights)) for _ in range(_CANDIDATE_COUNT))
    candidates = [order[resample_indices(weights[order], count)] for order in orders]
    return min(candidates, key=lambda indices: float(np.linalg.norm(features[indices].mean(axis=0))))


class _RowMoments(NamedTuple):
    """The fitted values' mean, variance at a node relative to the noise's, and variance between nodes."""

    mean: Array
    within: Array
    between: Array
    targets: Array | None

    def take(self, rows: Rows) -> _RowMoments:
        return _RowMoments(*(None if values is None else values[rows] for values in self))  # type: ignore[arg-type]


class _NoiseOnlyModel(RowModel):
    """The nodes differ only in their noise."""

    def __init__(self, noise_variance: Array) -> None:
        self.noise_variance = noise_variance

    def compute_moments(self, rows: _RowMoments) -> tuple[Array, Array]:
        variance = np.outer(rows.within, self.noise_variance) + rows.between[:, None]
        return np.broadcast_to(rows.mean[:, None], variance.shape), variance


class _RecentredModel(RowModel):
    """Some of the nodes, moved so that their mean is that of all."""

    def __init__(self, conditional: DenseConditional, shift: Array) -> None:
        self.conditional, self.shift, self.noise_variance = conditional, shift, conditional.noise_variance

    def compute_moments(self, rows: ProjectedRows) -> tuple[Array, Array]:
        mean, variance = self.conditional.compute_moments(rows)
        return mean + rows.loadings.multiply(self.shift[None]), variance

    def compute_residuals(self, rows: ProjectedRows) -> Residuals:
        """These are not moved. Leaving a row out divides its residual by 1 − leverage, which magnifies a shift."""
        return self.conditional.compute_residuals(rows)


class SobolPosterior(GaussianPosterior):
    integrand: Integrand[DenseConditional]

    def __init__(self, integrand: Integrand[DenseConditional], nodes: NodeSummary) -> None:
        self.integrand, self.nodes, self.log_evidence, self.error = integrand, nodes, nodes.log_evidence, nodes.error
        self.noise_variance = float(nodes.weights @ np.exp(2 * nodes.points[:, NOISE_INDEX]))

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    @cached_property
    def _central(self) -> DenseConditional:
        return self.integrand.condition((self.nodes.weights @ self.nodes.points)[None])

    @cached_property
    def _full_rule(self) -> tuple[Rule, _RecentredModel]:
        """Every node, or as many as memory allows."""
        points, weights = self.nodes.points, self.nodes.weights
        layout = self.integrand.prior.layout
        node_size = 2 * self.integrand.solver.node_size + 4 * layout.size * len(layout.outer) * bool(
            layout.group_shapes
        )
        max_count = 2 ** int(np.log2(np.clip(_MAX_CACHED_SIZE / node_size, 8, 4096)))
        if max_count >= _MIN_PREFIX_COUNT:  # the first Sobol points are as evenly spread as all of them
            points, weights = points[:max_count], weights[:max_count] / weights[:max_count].sum()
        elif len(points) > max_count:
            indices, counts = np.unique(_select_balanced_nodes(points, weights, max_count), return_counts=True)
            points, weights = points[indices], counts / max_count
        conditional = self.integrand.condition(points)
        return Rule.from_weights(points, weights), _RecentredModel(
            conditional, self.nodes.mean - weights @ conditional.mean
        )

    @cached_property
    def _noise_rule(self) -> tuple[Rule, _NoiseOnlyModel]:
        log_sds, weights = self.nodes.points[:1, NOISE_INDEX], np.ones(1)
        if np.ptp(all_log_sds := self.nodes.points[:, NOISE_INDEX]):
            size = 3 if all_log_sds.std() < 0.02 else _MAX_NOISE_NODE_COUNT
            log_sds, weights = compute_gauss_rule(all_log_sds, np.log(self.nodes.weights), size)
        return Rule.from_weights(log_sds, weights), _NoiseOnlyModel(np.exp(2 * log_sds))

    @property
    def effective_parameters(self) -> float:  # type: ignore[override]
        rule, model = self._full_rule
        return float(rule.weights @ model.conditional.effective_parameters)

    def compute_median_point(self) -> Array:
        return compute_weighted_row_quantiles(self.nodes.points.T, self.nodes.weights, np.array([0.5]))[:, 0]

    def _compute_row_moments(self, rows: ProjectedRows) -> _RowMoments:
        loadings, root = rows.loadings, self.nodes.between_root
        between = np.empty(len(rows.offset))
        for block in iter_row_blocks(len(between), len(root)):
            between[block] = (loadings.take(block).multiply(root) ** 2).sum(axis=1)
        within = self._central.compute_variance(loadings)[:, 0] / self._central.noise_variance
        return _RowMoments(loadings.multiply(self.nodes.mean[None])[:, 0] + rows.offset, within, between, rows.targets)

    def _apply_rules(self, function: RuleFunction, rows: Any, noisy: bool, cost: int) -> Array:
        """Where the noise dominates a row's variation between nodes, a few noise sds stand in for all the nodes."""
        is_simple, parts = np.zeros(len(rows.offset), dtype=bool), []

        def apply(rule: Rule, model: RowModel, source: Any, mask: Array) -> None:
            indices = np.flatnonzero(mask)
            for block in list(iter_row_blocks(len(indices), 8 * cost * len(rule.weights), least=64)) or [slice(0)]:
                parts.append((indices[block], function(rule, model, source.take(indices[block]), indices[block])))

        if noisy:
            moments = self._compute_row_moments(rows)
            is_simple = moments.between < _MAX_BETWEEN_VARIANCE * self.noise_variance
            is_simple &= moments.within < _MAX_WITHIN_VARIANCE
            if rows.targets is not None and self.integrand.solver.row_count < 2000:
                is_simple &= (rows.targets - moments.mean) ** 2 < _MAX_SQUARED_RESIDUAL * self.noise_variance
            apply(*self._noise_rule, moments, is_simple)
        if not (noisy and is_simple.all()):
            apply(*self._full_rule, rows, ~is_simple)
        indices, results = map(np.concatenate, zip(*parts, strict=True))
        return results[np.argsort(indices)]

    def _flag_unreliable(self, rule: Rule, weights: Array) -> Array:
        if len(rule.weights) <= _MAX_NOISE_NODE_COUNT:
            return np.abs(weights - rule.weights).sum(axis=1) > 1
        # The nodes are few only where a refit is costly, and then a larger error is accepted.
        tolerance = _SOBOL_GAIN * _LOO_ERROR * max(1, 512 / len(rule.weights)) ** (2 / 3)
        return np.linalg.norm(weights - rule.weights, axis=1) > tolerance

    def _estimate_loo_error(self, weight_shifts: Array) -> float:
        if not self.error or len(weight_shifts) <= _MAX_NOISE_NODE_COUNT:  # only the nodes' weights are uncertain
            return self.error * float(np.abs(weight_shifts).sum())
        is_resampled = len(weight_shifts) < min(len(self.nodes.weights), _MIN_PREFIX_COUNT)
        return float(np.linalg.norm(weight_shifts)) / (1 if is_resampled else _SOBOL_GAIN)

    def _rescore_outliers(self, rows: ProjectedRows, log_densities: Array, is_unreliable: Array) -> None:
        """A distant target is explained by a larger noise than any node has, so shift the nodes there."""
        integrand = self.integrand
        if NOISE_INDEX not in integrand.space.free:
            return
        moments = self._compute_row_moments(rows)
        squares = (rows.targets - moments.mean) ** 2 / ((1 + moments.within) * self.noise_variance + moments.between)
        step = 2 * np.sqrt(np.cov(self.nodes.points[:, NOISE_INDEX], aweights=self.nodes.weights))
        shifts = np.round(np.log1p(squares / integrand.solver.row_count) / (2 * step)) * step
        for shift in np.unique(shifts[shifts > 0]):
            rule, indices = self._full_rule[0], np.flatnonzero(shifts == shift)
            shifted = rule.nodes + shift * np.eye(1, rule.nodes.shape[1], NOISE_INDEX)
            log_weights = (
                rule.log_weights + integrand.compute_log_joint(shifted) - integrand.compute_log_joint(rule.nodes)
            )
            conditional = integrand.condition(shifted)
            for block in iter_row_blocks(len(indices), 2 * len(log_weights), least=64):
                log_values = compute_log_densities(conditional, rows.take(indices[block]))
                log_densities[indices[block]] = log_sum_exp(log_values + log_weights)

    def _sample_points(self, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        indices, repeats = np.unique(resample_indices(self.nodes.weights, count, rng.random()), return_counts=True)
        order = np.argsort(repeats, kind="stable")
        return self.nodes.points[indices[order]], repeats[order]
