"""A proposal for all the hyperparameters, which maps the unit cube to points.

The few *global* hyperparameters, such as the noise and the groups' sds, are drawn first, and each block's local scale
then follows its cavity. With exact cavities the weight would not depend on the local scales. So the weight at their
medians stands for the global ones' marginal density, and Newton's method finds its mode.
"""

from functools import cached_property

import numpy as np

from mmlppl.arrays import Array
from mmlppl.integrators.differences import differentiate
from mmlppl.integrators.standard import PROFILE_GRID, estimate_profiles
from mmlppl.integrators.tabulated import add_tails, invert_cdf
from mmlppl.latent.cavities import LocalProposal
from mmlppl.latent.integrand import Integrand
from mmlppl.latent.local_modes import LocalMixture
from mmlppl.solvers.dense import DenseConditional

_PROFILE_TEMPERING = 0.75
"""Profiles miss how the hyperparameters depend on each other, so they are widened."""
_PRIOR_WEIGHT = 0.5
"""Beside a profile's own area, which is about 3."""
_MIN_CURVATURE, _MAX_STEP, _MIN_SKEWED_SD = 0.2, 2.0, 0.15


class HyperparameterProposal:
    """``reference`` is the point at its centre, and ``axes`` a root of the global hyperparameters' covariance."""

    def __init__(self, integrand: Integrand[DenseConditional], start: Array, axes: Array | None = None) -> None:
        self.integrand, self.reference, self.dimension = integrand, start.copy(), len(integrand.space.free)
        if axes is None and len(starts := integrand.prior.list_starts(start)) > 1:
            self.reference = starts[integrand.compute_log_joint(starts).argmax()]
        self.local = self._build_local()
        self.global_indices = np.setdiff1d(integrand.space.free, self.local.indices)[::-1]  # the noise comes last
        self.axes = 0.2 * np.eye(len(self.global_indices)) if axes is None else axes
        for _ in range(60):
            if self._step_towards_mode() < 0.2:
                break
            self.local = self._build_local()
        self._profiles: Array | None = None

    @cached_property
    def _ridge_offsets(self) -> Array:
        return self._find_ridges()

    @property
    def conditional_sds(self) -> Array:
        """Of each global hyperparameter, given the others."""
        return 1 / np.linalg.norm(np.linalg.inv(self.axes), axis=0)

    def _build_local(self) -> LocalProposal:
        return LocalProposal(self.integrand.prior, self.reference, self.integrand.condition(self.reference[None]))

    @cached_property
    def _local_mixture(self) -> LocalMixture:
        return LocalMixture(self.integrand, self.local, self.reference)

    def _build_points(self, global_values: Array) -> tuple[Array, Array]:
        """Return points whose local scales are still the reference's, and their noise variances."""
        points = np.tile(self.reference, (len(global_values), 1))
        points[:, self.global_indices] = global_values
        return points, self.integrand.compute_noise_sd(points) ** 2

    def _estimate_marginal(self, global_values: Array) -> tuple[Array, Array]:
        """Return points with the local scales at their medians, and the global values' log marginal density."""
        with np.errstate(all="ignore"):
            points, noise_variance = self._build_points(global_values)
            medians = np.full((len(points), len(self.local.indices)), 0.5)
            log_density = self.local.fill_points(points, noise_variance, medians)
        return points, self.integrand.compute_log_joint(points) - log_density

    def _step_towards_mode(self) -> float:
        """Return the step's length, roughly in posterior sds."""
        centre, step, length = self.reference[self.global_indices], np.zeros(len(self.global_indices)), 0.0
        if len(centre):
            step_sizes = np.minimum(0.7 * self.conditional_sds, 0.5)
            gradient, curvature = differentiate(lambda values: self._estimate_marginal(values)[1], centre, step_sizes)
            eigenvalues, eigenvectors = np.linalg.eigh(curvature)
            covariance = eigenvectors / np.maximum(np.abs(eigenvalues), _MIN_CURVATURE) @ eigenvectors.T
            previous_axes, self.axes, step = self.axes, np.linalg.cholesky(covariance), covariance @ gradient
            step /= max(1, np.abs(step).max() / _MAX_STEP)
            length = 0.3 * np.abs(np.log(np.diag(self.axes) / np.diag(previous_axes))).max()
        points, objectives = self._estimate_marginal(centre + np.outer([1, 0.4, 0.1, 2.5] if len(step) else [1], step))
        best = points[np.argmax(objectives - 0.01 * np.arange(len(objectives)))]
        global_step = np.linalg.solve(self.axes, best[self.global_indices] - centre) if len(step) else step
        local_step = np.abs(best - self.reference)[self.local.indices].max(initial=0)
        if np.isfinite(objectives).any():
            self.reference = best
        return max(length, float(np.linalg.norm(global_step)), local_step / 2)

    def transform(self, uniforms: Array) -> tuple[Array, Array]:
        """Return the points, and the proposal's log density there."""
        size, centre = len(self.global_indices), self.reference[self.global_indices]
        steps, log_density = np.empty((len(uniforms), 0)), np.zeros(len(uniforms))
        if size:
            steps, log_densities = invert_cdf(*add_tails(PROFILE_GRID, self._get_profiles()), uniforms[:, :size])
            log_density = log_densities.sum(axis=1) - np.log(np.diag(self.axes)).sum()
            steps = steps + sum(self._interpolate_ridge(axis, values) for axis, values in enumerate(steps.T))
        # Blocks take the cube's axes in the order of their scales, so that the order of terms changes nothing.
        order = np.argsort(-self.reference[self.local.indices].round(6), kind="stable")
        with np.errstate(all="ignore"):
            points, noise_variance = self._build_points(centre + steps @ self.axes.T)
            local_uniforms, selector_axis = uniforms[:, size + np.argsort(order)], order[0] if len(order) else 0
            log_density += self._local_mixture.fill_points(points, noise_variance, local_uniforms, selector_axis)
        return points, log_density

    def _find_ridges(self) -> Array:
        """Return how far the last two axes' mode departs from each earlier axis: axis by profile point by axis.

        A group sd trades against the noise until it is negligible, and then no more, so their ridge is curved.
        """
        size, centre = len(self.global_indices), self.reference[self.global_indices]
        straight, offsets = np.eye(size)[:, None] * PROFILE_GRID[:, None], np.zeros((size, len(PROFILE_GRID), size))
        for later in 2 * list(range(size))[:-3:-1]:
            earlier = np.flatnonzero(np.diag(self.axes)[:later] > _MIN_SKEWED_SD)
            if not len(earlier):
                continue
            trials = (straight + offsets)[earlier] + np.multiply.outer([-1, 0, 1], np.eye(size)[later])[:, None, None]
            objectives = self._estimate_marginal(centre + trials.reshape(-1, size) @ self.axes.T)[1]
            below, middle, above = objectives.reshape(3, len(earlier), -1)
            with np.errstate(invalid="ignore"):
                steps = (above - below) / 2 / np.maximum(2 * middle - above - below, 0.5)
            offsets[earlier, :, later] += np.clip(np.nan_to_num(steps), -6, 6)
        return offsets

    def _interpolate_ridge(self, axis: int, steps: Array) -> Array:
        """Return what ``steps`` along one axis add to the later axes. This shear preserves volume."""
        segment = np.clip(np.searchsorted(PROFILE_GRID, steps) - 1, 0, len(PROFILE_GRID) - 2)
        fraction = ((steps - PROFILE_GRID[segment]) / np.diff(PROFILE_GRID)[segment])[:, None]
        return (1 - fraction) * self._ridge_offsets[axis, segment] + fraction * self._ridge_offsets[axis, segment + 1]

    def _get_profiles(self) -> Array:
        """Return the log marginal density along each axis, bounded below."""
        if self._profiles is None:
            size = len(self.axes)
            steps = (np.eye(size)[:, None] * PROFILE_GRID[:, None] + self._ridge_offsets).reshape(-1, size)
            _, objectives = self._estimate_marginal(self.reference[self.global_indices] + steps @ self.axes.T)
            objectives = objectives.reshape(size, -1)
            tempered = _PROFILE_TEMPERING * (objectives - objectives.max(axis=1, keepdims=True))
            self._profiles = np.logaddexp(np.fmax(tempered, -200), self._compute_lower_bounds())
        return self._profiles

    def _compute_lower_bounds(self) -> Array:
        """Student-t tails. A vague correlation also keeps part of its prior, to which it returns if an sd is 0."""
        space = self.integrand.space
        correlation_spans = [space.spans[term.correlation_name] for term in self.integrand.prior.group_terms]
        bounds = np.tile(-2.5 - 2.5 * np.log1p(PROFILE_GRID**2 / 4), (len(self.axes), 1))
        for axis, (index, sd) in enumerate(zip(self.global_indices, np.diag(self.axes), strict=True)):
            if sd > _MIN_SKEWED_SD and any(span.start <= index < span.stop for span in correlation_spans):
                log_prior = space.priors[index].kernel.log_density(self.reference[index] + sd * PROFILE_GRID)
                bounds[axis] = np.logaddexp(bounds[axis], log_prior + np.log(_PRIOR_WEIGHT * sd))
        return bounds

    def adapt(self, points: Array, weights: Array) -> None:
        """Refit the global hyperparameters' proposal to weighted points, which show dependence that profiles miss."""
        if not len(self.global_indices):
            return
        values = points[:, self.global_indices]
        self.reference[self.global_indices] = centre = weights @ values
        covariance = (values - centre).T * weights @ (values - centre)
        self.axes = np.linalg.cholesky(0.9 * covariance + 0.1 * self.axes @ self.axes.T)
        steps = np.linalg.solve(self.axes, (values - centre).T)
        self._ridge_offsets = self._find_ridges()
        for axis in range(len(steps)):
            steps -= self._interpolate_ridge(axis, steps[axis]).T
        self._profiles = estimate_profiles(steps, weights)
