"""A proposal for values that are nearly standard normal, which can adapt to where they are not."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import gammaincinv, gammaln, ndtri

from mmlppl.arrays import Array
from mmlppl.integrators.tabulated import add_tails, invert_cdf

PROFILE_GRID = np.array([-11, -7, -4.5, -3, -2, -1.2, -0.4, 0.4, 1.2, 2, 3, 4.5, 7, 11])
_MAX_AXIS_COUNT = 4


def estimate_profiles(steps: Array, weights: Array) -> Array:
    """Return a log density on ``PROFILE_GRID`` for each row of standardised ``steps``, with heavier tails."""
    bandwidths = 0.3 + 0.15 * np.abs(PROFILE_GRID)
    kernels = np.exp(-0.5 * ((steps[..., None] - PROFILE_GRID) / bandwidths) ** 2) / bandwidths
    return np.log(np.einsum("n,ang->ag", weights, kernels) + 0.1 * (1 + PROFILE_GRID**2 / 4) ** -2.5)


def transform_to_student(uniforms: Array, df: int | None = None) -> tuple[Array, Array]:
    """Return values and their log density. By default the tails are as heavy as the dimension allows cheaply."""
    size = uniforms.shape[-1] - 1
    df = df or max(5, 4 * size)
    values = ndtri(uniforms[..., :-1]) * np.sqrt(df / 2 / gammaincinv(df / 2, uniforms[..., -1:]))
    constant = gammaln((df + size) / 2) - gammaln(df / 2) - size / 2 * np.log(df * np.pi)
    return values, constant - (df + size) / 2 * np.log1p((values**2).sum(axis=-1) / df)


@dataclass(frozen=True)
class StandardProposal:
    """A Student-t. Once adapted, it has ``centre``, and the first of its orthogonal ``axes`` follow ``profiles``."""

    df: int | None = None
    centre: Array | None = None
    axes: Array | None = None
    profiles: Array | None = None

    def transform(self, uniforms: Array) -> tuple[Array, Array]:
        """The last axis of ``uniforms`` has one entry more than that of the values. Also return their log density."""
        if self.profiles is None or self.axes is None:
            return transform_to_student(uniforms, self.df)
        count = len(self.profiles)
        others, log_density = transform_to_student(uniforms[..., count:], self.df)
        steps, log_densities = invert_cdf(*add_tails(PROFILE_GRID, self.profiles), uniforms[..., :count])
        log_volume = np.log(np.linalg.norm(self.axes, axis=1)).sum()
        values = self.centre + np.concatenate([steps, others], axis=-1) @ self.axes
        return values, log_density + log_densities.sum(axis=-1) - log_volume

    def adapt(self, values: Array, weights: Array) -> StandardProposal:
        """Follow weighted draws along their widest axes, as far as sampling noise could not explain them."""
        noise, mean = values.shape[1] * (weights @ weights), weights @ values
        variances, axes = np.linalg.eigh((values - mean).T * weights @ (values - mean))
        variances, axes = variances[::-1], axes.T[::-1]
        count = int(np.clip(np.count_nonzero(variances > 1.05 * (1 + np.sqrt(noise)) ** 2), 1, _MAX_AXIS_COUNT))
        sds = np.sqrt(np.where(np.arange(len(axes)) < count, np.maximum(variances, 0.5), 1.0))
        centre = mean * max(0.0, 1 - noise / (mean @ mean))
        profiles = estimate_profiles(axes[:count] @ (values - centre).T / sds[:count, None], weights)
        return replace(self, centre=centre, axes=axes * sds[:, None], profiles=profiles)
