"""The maps from a response's mean to the linear predictor."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, log_ndtr, logit, ndtr, ndtri

from mmlppl.arrays import LOG_2PI, Array, softplus

_MAX_LOG_FACTOR = 300
"""Caps variance / 2 under the log link, so that one extreme draw cannot overflow an average."""
_LOGIT_ATTENUATION = 0.346
_LOGIT_STEP, _LOGIT_NODE_COUNT = 0.125, 257
_SD_STEP, _SD_NODE_COUNT = 0.01, 98


class Link(NamedTuple):
    forward: Callable[[Array], Array]
    inverse: Callable[[Array], Array]
    integrate_inverse: Callable[[Array, Array], Array]
    """Given ``mean`` and ``variance``: the expectation of ``inverse(x)`` for x ~ N(mean, variance)."""
    term_scale: float
    """How large a standardised term is expected to be, in a family that has no noise sd to measure it by."""
    ratio: str | None = None
    """What the exponential of a coefficient is called."""


def _integrate_exp(mean: Array, variance: Array) -> Array:
    return np.exp(mean + np.minimum(variance / 2, _MAX_LOG_FACTOR))


def _integrate_expit(mean: Array, variance: Array) -> Array:
    """Zeger's attenuation times an interpolated correction. This costs as much as three quadrature nodes would."""
    from scipy.ndimage import map_coordinates

    attenuated, sd = mean / np.sqrt(1 + _LOGIT_ATTENUATION * variance), np.sqrt(variance)
    coordinates = np.broadcast_arrays(np.abs(attenuated) / _LOGIT_STEP, sd / (1 + sd) / _SD_STEP)
    return expit(attenuated * map_coordinates(_tabulate_logit_correction(), coordinates, order=1, mode="nearest"))


@cache
def _tabulate_logit_correction() -> Array:
    """The exact log odds over the attenuated ones, on a grid of the latter by sd / (1 + sd), by the trapezoid rule."""
    attenuated = np.maximum(np.arange(_LOGIT_NODE_COUNT) * _LOGIT_STEP, 1e-4)[:, None]
    fractions = np.arange(_SD_NODE_COUNT) * _SD_STEP
    nodes = np.linspace(-10, 10, 401)
    weights = np.exp(-(nodes**2) / 2)
    lower_tails = [
        expit(sd * nodes - attenuated * np.sqrt(1 + _LOGIT_ATTENUATION * sd**2)) @ weights / weights.sum()
        for sd in fractions / (1 - fractions)
    ]
    return -logit(np.column_stack(lower_tails)) / attenuated


def _invert_cloglog(linear: Array) -> Array:
    return -np.expm1(-np.exp(np.minimum(linear, 100)))


def _integrate_cloglog(mean: Array, variance: Array) -> Array:
    nodes, weights = np.polynomial.hermite_e.hermegauss(41)
    values = (
        weight * _invert_cloglog(mean + node * np.sqrt(variance)) for node, weight in zip(nodes, weights, strict=True)
    )
    return np.asarray(sum(values) / weights.sum())


LINKS = {
    "identity": Link(np.positive, np.positive, lambda mean, variance: mean, 1.0),
    "logit": Link(logit, expit, _integrate_expit, 1.5, "odds ratio"),
    "log": Link(np.log, np.exp, _integrate_exp, 1.0, "rate ratio"),
    "probit": Link(ndtri, ndtr, lambda mean, variance: ndtr(mean / np.sqrt(1 + variance)), 0.9),
    "cloglog": Link(lambda mean: np.log(-np.log1p(-mean)), _invert_cloglog, _integrate_cloglog, 1.0),
}


class LatentDistribution(NamedTuple):
    """The distribution whose CDF is the inverse of a link to the unit interval."""

    compute_log_cdf: Callable[[Array], Array]
    compute_log_odds: Callable[[Array], Array]
    compute_log_pdf: Callable[[Array], tuple[Array, Array]]
    """With its derivative."""
    build_log_tails: Callable[[Any], tuple[Any, Any]]
    """The log CDF and the log of its complement, in PyTensor."""


def _compute_probit_log_odds(linear: Array) -> Array:
    log_tail = log_ndtr(-np.abs(linear))
    return np.sign(linear) * (np.log1p(-np.exp(log_tail)) - log_tail)


def _compute_cloglog_log_cdf(linear: Array) -> Array:
    hazard = np.exp(np.clip(linear, -30, 50))
    log_cdf = np.where(hazard > 1, np.log1p(-np.exp(-np.maximum(hazard, 1))), np.log(-np.expm1(-hazard)))
    return log_cdf + np.minimum(linear + 30, 0)


def _build_logistic_tails(linear: Any) -> tuple[Any, Any]:
    import pytensor.tensor as pt

    return -pt.softplus(-linear), -pt.softplus(linear)


def _build_normal_tails(linear: Any) -> tuple[Any, Any]:
    import pymc as pm

    return pm.logcdf(pm.Normal.dist(), linear), pm.logcdf(pm.Normal.dist(), -linear)


def _build_gumbel_tails(linear: Any) -> tuple[Any, Any]:
    import pytensor.tensor as pt

    return pt.log1mexp(-pt.exp(linear)), -pt.exp(linear)


LATENT_DISTRIBUTIONS = {
    "logit": LatentDistribution(
        lambda linear: -softplus(-linear),
        np.positive,
        lambda linear: (linear - 2 * softplus(linear), -np.tanh(linear / 2)),
        _build_logistic_tails,
    ),
    "probit": LatentDistribution(
        log_ndtr, _compute_probit_log_odds, lambda linear: (-(linear**2 + LOG_2PI) / 2, -linear), _build_normal_tails
    ),
    "cloglog": LatentDistribution(
        _compute_cloglog_log_cdf,
        lambda linear: _compute_cloglog_log_cdf(linear) + np.exp(np.minimum(linear, 50)),
        lambda linear: (linear - np.exp(linear), -np.expm1(linear)),
        _build_gumbel_tails,
    ),
}
