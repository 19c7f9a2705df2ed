"""Hypotheses that are linear in a regression's coefficients, which are Gaussian given the hyperparameters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import log_ndtr

from mmlppl.arrays import Array, iter_row_blocks, normal_logpdf
from mmlppl.core.left_out import MIN_ESS_FRACTION
from mmlppl.core.weighted import estimate_pareto_k
from mmlppl.inference.hypotheses.estimates import Distribution, Estimate
from mmlppl.inference.hypotheses.parsing import Hypothesis
from mmlppl.inference.hypotheses.tails import average_terms, integrate_adaptively
from mmlppl.integrators.sobol import REPLICATE_COUNT
from mmlppl.latent.bound import BoundRegression
from mmlppl.latent.gaussian_solution import GaussianSolution
from mmlppl.solvers.base import GaussianPrior
from mmlppl.solvers.loadings import Loadings
from mmlppl.solvers.mixtures import Components

type _LogTerm = Callable[[Array, Array], Array]
"""From the means and variances of Gaussians to a log probability or a log density under each."""

_MAX_PARETO_K = 0.7


def _compute_log_inside(lower: float, upper: float, mean: Array, variance: Array) -> Array:
    low, high = (lower - mean) / np.sqrt(variance), (upper - mean) / np.sqrt(variance)
    # Reflect into the left tail, where log_ndtr keeps its precision.
    log_high, log_low = log_ndtr(np.minimum(high, -low)), log_ndtr(np.minimum(low, -high))
    return log_high + np.log(-np.expm1(log_low - log_high))


def _compute_log_outside(lower: float, upper: float, mean: Array, variance: Array) -> Array:
    return np.logaddexp(log_ndtr((lower - mean) / np.sqrt(variance)), log_ndtr((mean - upper) / np.sqrt(variance)))


class LinearForms(NamedTuple):
    """Named linear functions of the working weights."""

    indices: Mapping[str, int]
    loadings: Array
    offsets: Array

    @classmethod
    def from_coefficients(cls, problem: BoundRegression) -> LinearForms:
        design = problem.model.design
        indices = {label: index for index, label in enumerate(problem.variables[0].labels)}
        return cls(indices, design.to_coef(np.eye(design.width)), np.zeros(design.width))


class _CoefficientMixture(ABC):
    """Any hypothesis that is not linear in ``forms`` is passed to the distribution from ``get_fallback``."""

    def __init__(self, problem: BoundRegression, forms: LinearForms, get_fallback: Callable[[], Distribution]) -> None:
        self.problem, self.forms, self.get_fallback = problem, forms, get_fallback

    @abstractmethod
    def _average(self, loadings: Array, compute_log_term: _LogTerm) -> Estimate:
        """Return the log of a term's mean over the hyperparameters. ``loadings`` are on the working weights."""

    def estimate_support(self, hypothesis: Hypothesis) -> Estimate:
        form = hypothesis.compute_linear_form()
        if form is None or not set(hypothesis.names) <= self.forms.indices.keys():
            return self.get_fallback().estimate_support(hypothesis)
        (multipliers, constant), rows = form, [self.forms.indices[name] for name in hypothesis.names]
        loadings, constant = multipliers @ self.forms.loadings[rows], constant + multipliers @ self.forms.offsets[rows]
        if not loadings.any():
            return self.get_fallback().estimate_support(hypothesis)
        lower, upper = hypothesis.lower - constant, hypothesis.upper - constant
        with np.errstate(all="ignore"):
            if hypothesis.is_point:
                return self._average(loadings, lambda mean, variance: normal_logpdf(lower - mean, variance))
            inside = self._average(loadings, partial(_compute_log_inside, lower, upper))
            outside = self._average(loadings, partial(_compute_log_outside, lower, upper))
        if inside.reason or outside.reason:
            return self.get_fallback().estimate_support(hypothesis)
        # The two probabilities sum to 1, so the smaller one gives the odds.
        rarer = min(inside, outside, key=lambda estimate: estimate.log)
        log_complement = np.log1p(-np.exp(rarer.log))
        sign = 1 if (rarer is inside) != hypothesis.is_complement else -1
        return Estimate(sign * (rarer.log - log_complement), rarer.se / np.exp(log_complement))


def split_prior_points(problem: BoundRegression, points: Array) -> list[Array]:
    """Return blocks of ``points`` whose effects and Gaussian processes' matrices fit in the cache."""
    layout = problem.latent.prior.layout
    return [points[rows] for rows in iter_row_blocks(len(points), layout.size + int(layout.is_process.sum()) ** 2)]


def _compute_prior_variance(gaussian: GaussianPrior, loadings: Array) -> Array:
    """Return the variance of ``loadings`` times the dense effects, at each node."""
    rows = np.tile(loadings, (len(gaussian.log_sds), 1))
    for span, whitener in gaussian.whiteners:
        rows[:, span] = np.linalg.solve(whitener.mT, rows[:, span, None])[..., 0]
    used = rows.any(axis=0)  # an unused effect's sd may be infinite
    return (rows[:, used] ** 2 * np.exp(2 * gaussian.log_sds[:, used])).sum(axis=1)


class PriorMixture(_CoefficientMixture):
    """``points`` are draws of the hyperparameters from their prior."""

    def __init__(
        self, problem: BoundRegression, forms: LinearForms, get_fallback: Callable[[], Distribution], points: Array
    ) -> None:
        super().__init__(problem, forms, get_fallback)
        self.points = points

    def _average(self, loadings: Array, compute_log_term: _LogTerm) -> Estimate:
        prior, effect_map = self.problem.latent.prior, self.problem.latent.effect_maps[0]
        effect_loadings = loadings @ effect_map.dense
        gaussians = (prior.build_gaussian(points) for points in split_prior_points(self.problem, self.points))
        variance = np.concatenate([_compute_prior_variance(gaussian, effect_loadings) for gaussian in gaussians])
        log_terms = np.fmax(compute_log_term(loadings @ effect_map.centre, variance), -np.inf)
        log_mean, error, ess_fraction = average_terms(log_terms, np.full(len(log_terms), 1 / len(log_terms)))
        is_uneven = ess_fraction < 0.5 and estimate_pareto_k(log_terms) > _MAX_PARETO_K
        if not np.isfinite(log_mean) or (is_uneven and ess_fraction * len(log_terms) < 1000):
            return Estimate(reason="the density at the value is infinite, or too small to estimate")
        return Estimate(log_mean, error * bool(np.ptp(log_terms)))


class PosteriorMixture(_CoefficientMixture):
    def __init__(
        self,
        solution: GaussianSolution,
        forms: LinearForms,
        get_fallback: Callable[[], Distribution],
        rng: np.random.Generator,
    ) -> None:
        super().__init__(solution.problem, forms, get_fallback)
        self.posterior, self.rng = solution.posterior, rng

    def _average(self, loadings: Array, compute_log_term: _LogTerm) -> Estimate:
        group_size = sum(grouping.size for grouping in self.problem.model.groupings)
        row = Loadings(loadings[None], sparse.csr_array((1, group_size)) if group_size else None)

        def average_nodes(mixture: Components, _: Array) -> Array:
            log_terms = compute_log_term(*np.broadcast_arrays(mixture.mean, mixture.variance))
            replicates = np.arange(len(mixture.weights)) % REPLICATE_COUNT
            averages = np.reshape([average_terms(terms, mixture.weights, replicates) for terms in log_terms], (-1, 3))
            averages[:, 1] *= bool(self.posterior.error)  # quadrature has no Monte Carlo error
            return averages

        log_mean, error, ess_fraction = self.posterior.map_rows(average_nodes, row, noisy=False)[0]
        return Estimate(log_mean, error) if ess_fraction > MIN_ESS_FRACTION else self._integrate(row, compute_log_term)

    def _integrate(self, row: Loadings, compute_log_term: _LogTerm) -> Estimate:
        """A value far in the tail implies hyperparameters, such as a larger noise sd, that the nodes do not reach."""
        integrand, space = self.posterior.integrand, self.posterior.integrand.space
        projected = integrand.solver.project(row)

        def compute_log_joint(free_values: Array, has_term: bool) -> Array:
            points, parts = space.complete(free_values), []
            for chunk in integrand.split_nodes(len(points)):
                conditional = integrand.condition(points[chunk])
                log_term = compute_log_term(*conditional.compute_moments(projected))[0] if has_term else 0.0
                parts.append(conditional.log_evidence + log_term)
            return np.fmax(np.concatenate(parts) + space.compute_log_prior(points), -np.inf)

        start = self.posterior.sample(1000, self.rng)[0][:, space.free]
        numerator, denominator = (
            integrate_adaptively(partial(compute_log_joint, has_term=has_term), start, self.rng)
            for has_term in (True, False)
        )
        if numerator is None or denominator is None:
            return Estimate(reason="the value is too far in the tail to integrate over the scales")
        return Estimate(numerator.log - denominator.log, float(np.hypot(numerator.se, denominator.se)))
