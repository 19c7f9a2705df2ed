"""A Gaussian mixture on transformed coordinates that approximates a posterior and can be sampled."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular

from mmlppl.arrays import LOG_2PI, Array, log_sum_exp
from mmlppl.errors import ModelError

_WIDE_WEIGHT, _WIDE_FACTOR = 0.03, 1.8


@dataclass(frozen=True)
class SinhArcsinhTransform:
    """A sinh-arcsinh map for each coordinate, which removes its skew and heavy tails."""

    centre: Array
    spread: Array
    skew: Array
    tail: Array

    @classmethod
    def from_points(cls, points: Array, is_nonlinear: bool) -> SinhArcsinhTransform:
        from scipy.special import ndtri

        probabilities = (np.arange(60) + 0.5) / 60
        column_quantiles = np.quantile(points, probabilities if is_nonlinear else probabilities[[0, -1]], axis=0)
        centre, spread = points.mean(axis=0), points.std(axis=0)
        if not (column_quantiles[-1] - column_quantiles[0] > 1e-8 * spread).all():
            raise ModelError("Some variable never moves in these draws, so they are not a sample of the posterior.")
        if not is_nonlinear:
            return cls(centre, spread, np.zeros(len(centre)), np.ones(len(centre)))
        # Select the (skew, tail) pair that maximises the correlation with Gaussian quantiles.
        arcsinh_quantiles = np.arcsinh((column_quantiles - centre) / spread).T
        skews, tails = (grid.ravel() for grid in np.meshgrid(np.linspace(-1.2, 1.2, 25), np.linspace(0.4, 1.6, 13)))
        best_indices = []
        for quantiles in arcsinh_quantiles:
            mapped = np.sinh(tails[:, None] * quantiles - skews[:, None])
            best_indices.append(np.argmax(mapped @ ndtri(probabilities) / mapped.std(axis=1)))
        return cls(centre, spread, skews[best_indices], tails[best_indices])

    def forward(self, points: Array) -> tuple[Array, Array]:
        """Warped points, and the log Jacobian."""
        standardised = (points - self.centre) / self.spread
        if not self.skew.any():
            return standardised, np.full(len(points), -np.log(self.spread).sum())
        warped = np.sinh(self.tail * np.arcsinh(standardised) - self.skew)
        log_jacobian = 0.5 * np.log((1 + warped**2) / (1 + standardised**2)).sum(axis=1)
        return warped, log_jacobian + np.log(self.tail / self.spread).sum()

    def backward(self, warped: Array) -> Array:
        standardised = np.sinh((np.arcsinh(warped) + self.skew) / self.tail) if self.skew.any() else warped
        return self.centre + self.spread * standardised


@dataclass(frozen=True)
class Proposal:
    """Each component is paired with a wider one of weight ``_WIDE_WEIGHT``, for heavier tails."""

    warp: SinhArcsinhTransform
    weights: Array
    means: Array
    roots: Array

    @property
    def cost(self) -> int:
        return self.roots.size // 8 + 20 * self.means.size

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        components = rng.choice(len(self.weights), count, p=self.weights)
        points = rng.standard_normal((count, self.means.shape[1]))
        points[rng.random(count) < _WIDE_WEIGHT] *= self._wide_factor
        for j, (mean, cholesky) in enumerate(zip(self.means, self.roots, strict=True)):
            points[components == j] = mean + points[components == j] @ cholesky.T
        return self.warp.backward(points)

    @property
    def _wide_factor(self) -> float:
        return 1 + (_WIDE_FACTOR - 1) / self.means.shape[1] ** 0.25

    def logpdf(self, points: Array) -> Array:
        warped, log_jacobian = self.warp.forward(points)
        n_dim, wide_factor, terms = warped.shape[1], self._wide_factor, []
        for weight, mean, cholesky in zip(self.weights, self.means, self.roots, strict=True):
            whitened = (warped - mean) @ solve_triangular(cholesky, np.eye(n_dim), lower=True).T
            squared_distance = np.einsum("ij,ij->i", whitened, whitened)
            log_normaliser = np.log(weight) - np.log(np.diag(cholesky)).sum()
            terms.append(log_normaliser + np.log1p(-_WIDE_WEIGHT) - squared_distance / 2)
            terms.append(
                log_normaliser
                + np.log(_WIDE_WEIGHT)
                - n_dim * np.log(wide_factor)
                - squared_distance / (2 * wide_factor**2)
            )
        return log_sum_exp(np.array(terms), axis=0) - n_dim * LOG_2PI / 2 + log_jacobian


def select_proposal(
    points: Array, log_density: Callable[[Array], Array], rng: np.random.Generator, target_variance: float
) -> Proposal:
    """Fit increasingly flexible proposals, and select the one whose log ratio has the lowest validation variance."""
    split = len(points) * 3 // 4
    training, validation, seed = points[:split], points[split:], int(rng.integers(2**31))
    validation_log_densities = log_density(validation)

    def compute_ratio_variance(form: tuple[bool, int]) -> float:
        return float(np.var(validation_log_densities - fit_proposal(training, *form, seed).logpdf(validation)))

    variances = {form: compute_ratio_variance(form) for form in ((False, 0), (False, 1))}
    for form in ((True, 0), (True, 1), (True, 2), (True, 4), (True, 8)):
        min_variance = min(variances.values())
        if min_variance < target_variance or form[1] > get_max_component_count(training):
            break
        variances[form] = compute_ratio_variance(form)
        if form[1] > 1 and variances[form] > 0.95 * min_variance:
            break
    return fit_proposal(points, *min(variances, key=lambda form: variances[form]), seed)


def get_max_component_count(points: Array) -> int:
    """Return the largest number of Gaussian components that ``points`` can estimate."""
    return len(points) // (10 + 4 * points.shape[1])


def fit_proposal(points: Array, is_nonlinear: bool, n_components: int, seed: int, tolerance: float = 2e-3) -> Proposal:
    """``n_components=0`` fits one diagonal Gaussian. EM stops at a gain of ``tolerance`` nats per point."""
    warp = SinhArcsinhTransform.from_points(points, is_nonlinear)
    warped = warp.forward(points)[0]
    if n_components > 1:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.mixture import GaussianMixture

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # any proposal is valid
            mixture = GaussianMixture(
                n_components, init_params="k-means++", tol=tolerance, max_iter=60, random_state=seed
            )
            mixture.fit(warped)
        weights, means, covariances = mixture.weights_, mixture.means_, mixture.covariances_
    else:
        covariance = np.atleast_2d(np.cov(warped.T)) if n_components else np.diag(warped.var(axis=0))
        weights, means = np.ones(1), warped.mean(axis=0)[None]
        covariances = (covariance + 1e-12 * np.eye(len(covariance)))[None]
    return Proposal(warp, weights / weights.sum(), means, np.linalg.cholesky(covariances))
