"""The log evidence by bridge sampling (Meng and Wong), or by Laplace's approximation."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from mmlppl.arrays import LOG_2PI, Array, log_sum_exp
from mmlppl.backend.density import Chains, Density
from mmlppl.backend.sampling import compute_effective_sizes
from mmlppl.bridging.proposal import Proposal, select_proposal
from mmlppl.display import Displayable, DisplayContent
from mmlppl.errors import ModelError

TARGET_SE = 0.001
MAX_SE = 0.1
_OPERATION_BUDGET = 3e8  # multiplications to spend on proposal draws
_EXTENDED_OPERATION_BUDGET = 10 * _OPERATION_BUDGET
_MAX_PROPOSAL_COUNT = 150_000


@dataclass(frozen=True, repr=False)
class Evidence(Displayable):
    """The log marginal likelihood.

    Attributes
    ----------
    log, se : float
        The estimate, and its standard error, which is 0 where it is exact.
    method : str
        The estimation method.
    reliable : bool
        Whether a Bayes factor may be built on it.
    reason : str or None
        Why it is not reliable.

    Examples
    --------
    >>> evidence = mp.fit(mp.Proportion("hit"), {"hit": [1, 1, 0]}).evidence()
    >>> round(evidence.log, 3), evidence.se, evidence.reliable
    (-2.485, 0.0, True)
    """

    log: float
    se: float
    method: str
    reason: str | None = None

    @property
    def reliable(self) -> bool:
        return self.reason is None

    def add_log_factor(self, by: float, se: float = 0.0) -> Evidence:
        return replace(self, log=float(self.log + by), se=float(np.hypot(self.se, se)))

    def multiply_by(self, other: Evidence) -> Evidence:
        return self.add_log_factor(other.log, other.se).mark_unreliable(other.reason)

    def mark_unreliable(self, reason: str | None) -> Evidence:
        return replace(self, reason=reason or self.reason)

    def build_display(self) -> DisplayContent:
        error = f" ± {self.se:.2g}" if self.se > 0 else ""
        notes = [] if self.reliable else [f"Not reliable: {self.reason}."]
        return DisplayContent(f"log evidence {self.log:.4f}{error} ({self.method})", None, notes)


def estimate_bridge_evidence(
    density: Density,
    chains: Chains,
    rng: np.random.Generator,
    target_se: float = TARGET_SE,
    inspect: Callable[[Proposal], str | None] | None = None,
) -> Evidence:
    """Fit a proposal to half of each chain, and bridge from the other half.

    Proposal draws are independent and cheap, so they are added until the error reaches ``target_se``.
    """
    n_chains, half = len(chains.points), chains.points.shape[1] // 2
    if n_chains * half < max(100, 2 * density.n_dim):
        raise ModelError(f"{len(chains.flat)} draws are too few for the evidence. Use at least 1,000 per chain.")
    # Once a few cheap draws would reach the target, a better proposal costs more than it saves.
    target_variance = max(0.02, target_se**2 * min(20_000, 0.1 * _OPERATION_BUDGET / density.cost))
    training = chains.points[:, :half].reshape(-1, density.n_dim)
    proposal = select_proposal(training, density, rng, target_variance)
    held_out = chains.points[:, half:].reshape(-1, density.n_dim)
    draw_log_ratios = density(held_out) - proposal.logpdf(held_out)
    if not np.isfinite(draw_log_ratios).all():
        raise ModelError("The model's density is not finite at some draws, so they are not from this model.")
    max_count = int(np.clip(_OPERATION_BUDGET / (density.cost + proposal.cost), len(chains.flat), _MAX_PROPOSAL_COUNT))
    proposal_log_ratios, target_count, invalid_count = np.empty(0), len(held_out), 0
    while target_count > len(proposal_log_ratios):
        points = proposal.sample(min(target_count - len(proposal_log_ratios), 5_000_000 // density.n_dim), rng)
        log_ratios = density(points) - proposal.logpdf(points)
        is_invalid = np.isnan(log_ratios) | (log_ratios == np.inf)  # overflow far out in the tails
        invalid_count += int(is_invalid.sum())
        proposal_log_ratios = np.append(proposal_log_ratios, np.where(is_invalid, -np.inf, log_ratios))
        if len(proposal_log_ratios) >= target_count:
            log_evidence, se = solve_bridge(draw_log_ratios.reshape(n_chains, -1), proposal_log_ratios)
            if se > MAX_SE / 2:  # extend the budget before reporting an unreliable evidence
                max_count = max(
                    max_count,
                    min(int(_EXTENDED_OPERATION_BUDGET / (density.cost + proposal.cost)), _MAX_PROPOSAL_COUNT),
                )
            if se > 1.2 * target_se:
                target_count = int(min(max_count, (target_count + len(held_out)) * (se / target_se) ** 2))
    reason = None
    if invalid_count > 0.01 * len(proposal_log_ratios):
        reason = (
            f"the density is NaN or infinite at {invalid_count / len(proposal_log_ratios):.0%} of the proposal points"
        )
    elif not se <= MAX_SE:
        reason = f"the proposal overlaps the posterior poorly (standard error {se:.2g}); more draws may help"
    return Evidence(log_evidence, se, "bridge sampling", reason or (inspect(proposal) if inspect else None))


def solve_bridge(draw_log_ratios: Array, proposal_log_ratios: Array) -> tuple[float, float]:
    """Return the optimal bridge estimate and its standard error, from log ratios of density to proposal."""
    from scipy.optimize import brentq

    centre = float(np.median(draw_log_ratios))
    draw_log_ratios, proposal_log_ratios = draw_log_ratios - centre, proposal_log_ratios - centre
    if not np.isfinite(proposal_log_ratios).any():
        return centre, np.inf
    n_effective = np.clip(
        compute_effective_sizes(np.tanh(draw_log_ratios / 4)[None])[0] or draw_log_ratios.size, 1, draw_log_ratios.size
    )
    log_odds = np.log(n_effective / len(proposal_log_ratios))

    def compute_residual(estimate: float) -> float:
        proposal_terms = log_sum_exp(-np.logaddexp(0, estimate - log_odds - proposal_log_ratios))
        draw_terms = log_sum_exp(-np.logaddexp(0, log_odds - estimate + draw_log_ratios.ravel()))
        return float(proposal_terms - draw_terms - np.log(n_effective / draw_log_ratios.size))

    bound = 1.0
    while compute_residual(-bound) < 0 or compute_residual(bound) > 0:
        bound *= 4
    estimate = brentq(compute_residual, -bound, bound, xtol=1e-7)
    proposal_terms, draw_terms = (
        expit(proposal_log_ratios + log_odds - estimate),
        expit(estimate - log_odds - draw_log_ratios),
    )
    if not (proposal_terms.any() and draw_terms.any()):
        return centre + estimate, np.inf
    # Frühwirth-Schnatter's relative error, with the draws' autocorrelation.
    variance = (proposal_terms / proposal_terms.mean()).var() / len(proposal_log_ratios)
    variance += (draw_terms / draw_terms.mean()).var() / max(compute_effective_sizes(draw_terms[None])[0], 1)
    return centre + estimate, float(np.sqrt(variance))


def estimate_laplace_evidence(density: Density, start: Array, scales: Array) -> Evidence:
    """Return the Laplace approximation at the mode. ``scales`` are approximate posterior sds."""
    from scipy.optimize import minimize

    def compute_loss(offsets: Array) -> tuple[float, Array]:
        log_evidence, gradient = density.evaluate_with_gradient((start + scales * offsets)[None])
        return (
            (-log_evidence[0], -gradient[0] * scales)
            if np.isfinite(log_evidence[0])
            else (1e300, np.zeros(len(offsets)))
        )

    optimum = minimize(compute_loss, np.zeros(len(start)), jac=True, method="BFGS", options={"gtol": 1e-7})
    mode, perturbations = start + scales * optimum.x, 1e-4 * np.diag(scales)
    curvature = (
        (
            density.evaluate_with_gradient(mode - perturbations)[1]
            - density.evaluate_with_gradient(mode + perturbations)[1]
        )
        * scales
        / 2e-4
    )
    eigenvalues = np.linalg.eigvalsh(np.nan_to_num(curvature + curvature.T) / 2)
    if eigenvalues.min() <= 0 or np.abs(optimum.jac).max() > 1e-2:
        raise ModelError('The posterior has no smooth mode, so it has no Laplace approximation. Use method="bridge".')
    log_evidence = -optimum.fun + 0.5 * (len(start) * LOG_2PI - np.log(eigenvalues).sum()) + np.log(scales).sum()
    return Evidence(float(log_evidence), np.nan, "Laplace approximation", "an approximation whose error is unknown")
