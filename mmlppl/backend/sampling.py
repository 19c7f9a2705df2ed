"""Run NUTS until it converges, or report that it has not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mmlppl.arrays import Array
from mmlppl.backend.density import Chains
from mmlppl.errors import ModelError, format_count, require_count, resolve_seed

DEFAULT_DRAWS = 1000
MAX_DRAW_VALUES = 100_000_000
_STATISTICS_PER_DRAW = 10
MAX_R_HAT = 1.01
MIN_ESS = 400
_MAX_DIVERGENCE_RATE = 0.001
_MAX_SHORTFALL = 9  # above this, chains three times as long will not converge either


@dataclass(frozen=True)
class Settings:
    draws: int | None = None
    """For each chain. ``None`` starts with 1,000 and allows more."""
    chains: int = 4
    seed: Any = 0

    def __post_init__(self) -> None:
        if self.draws is not None:
            require_count("draws", self.draws, least=10, most=1_000_000)
        require_count("chains", self.chains, most=64)
        object.__setattr__(self, "seed", resolve_seed(self.seed))

    def require_memory_limit(self, parameter_count: int) -> None:
        """Refuse ``draws`` and ``chains`` that exceed ``MAX_DRAW_VALUES``. The default total is always allowed."""
        draws = self.draws or DEFAULT_DRAWS
        max_total = max(MAX_DRAW_VALUES // (parameter_count + _STATISTICS_PER_DRAW), DEFAULT_DRAWS * Settings.chains)
        if draws * self.chains > max_total:
            raise ModelError(
                f"draws={draws} and chains={self.chains} need too much memory: for "
                f"{format_count(parameter_count, 'parameter')} the limit on draws times chains is {max_total:,}. "
                f"Pass draws={max_total // self.chains} or less, or fewer chains."
            )

    def create_rng(self, *purpose: int) -> np.random.Generator:
        """A separate stream for each ``purpose``, so that results do not depend on the order of calls."""
        return np.random.default_rng([self.seed, *purpose])


class Diagnostics(NamedTuple):
    """The worst over all variables."""

    r_hat: float
    ess: float
    divergences: int
    n_draws: int

    @property
    def mixed(self) -> bool:
        return self.r_hat <= MAX_R_HAT and self.ess >= MIN_ESS

    @property
    def shortfall(self) -> float:
        """Roughly how many times as long the chains should be."""
        return max(MIN_ESS / max(self.ess, 1), (self.r_hat - 1) / (MAX_R_HAT - 1))

    @property
    def trouble(self) -> str | None:
        if self.mixed and self.divergences <= _MAX_DIVERGENCE_RATE * 2 * self.n_draws:
            return None
        return f"the chains have not converged ({self})"

    def __str__(self) -> str:
        return f"R-hat {self.r_hat:.3f}, least ESS {self.ess:,.0f}, {format_count(self.divergences, 'divergence')}"


def import_array_stats() -> Any:
    """ArviZ's statistics on plain arrays. It is imported late, because that takes over a second."""

    from arviz_stats.base import array_stats

    return array_stats


def split_by_chain(values: Array, n_chains: int) -> Array:
    """From draws by quantities to ArviZ's quantities by chains by draws."""
    return np.ascontiguousarray(values.T).reshape(values.shape[1], n_chains, -1)


def compute_effective_sizes(series: Array) -> Array:
    """The effective sample size of each quantity's mean. That of a constant is 0."""
    sds = series.std(axis=(1, 2))
    is_varying = sds > 0
    sizes = np.zeros(len(series))
    if is_varying.any():
        centred = series[is_varying] - series[is_varying].mean(axis=(1, 2), keepdims=True)
        sizes[is_varying] = import_array_stats().ess(centred / sds[is_varying, None, None], method="mean")
    return np.nan_to_num(sizes)


def compute_r_hats(series: Array, method: str = "rank") -> Array:
    if series.shape[1] == 1:  # a single chain's two halves can still disagree
        series = series[..., : series.shape[2] // 2 * 2].reshape(len(series), 2, -1)
    with np.errstate(all="ignore"):
        return import_array_stats().rhat(series, method=method)


def diagnose_chains(chains: Chains) -> Diagnostics:
    series = split_by_chain(chains.flat, len(chains.points))
    r_hat = np.nan_to_num(compute_r_hats(series, "split"), nan=np.inf).max()
    divergences = int(np.sum(chains.statistics.get("diverging", 0)))
    return Diagnostics(float(r_hat), float(compute_effective_sizes(series).min()), divergences, len(chains.flat))


def sample_until_converged(
    sample: Callable[..., Chains],
    settings: Settings,
    rng: np.random.Generator,
    first_draws: int = DEFAULT_DRAWS,
    has_jumped: Callable[[], bool] = lambda: False,
    is_gentle: bool = False,
) -> tuple[Chains, Diagnostics]:
    """Sample. After divergences, rerun with a higher ``target_accept``; after poor mixing, with more draws.

    Metropolis jumps reach the regions where NUTS diverges, so after them a few divergences are allowed at once.
    """
    # At nutpie's usual 0.8, small models took steps so long that they stuck at the Laplace prior's kink.
    draws, target_accept = settings.draws or first_draws, 0.75 if is_gentle else 0.9
    for attempt in range(4):
        tune = 200 if is_gentle and not attempt else 400 * (attempt + 1)
        chains = sample(draws, settings.chains, rng, tune=tune, target_accept=target_accept)
        diagnostics = diagnose_chains(chains)
        is_futile = attempt and (diagnostics.r_hat > 1.2 or (has_jumped() and diagnostics.shortfall > _MAX_SHORTFALL))
        has_few_divergences = (
            diagnostics.divergences <= max(attempt, has_jumped()) * _MAX_DIVERGENCE_RATE * diagnostics.n_draws
        )
        # A fourth run is only for mixed chains that still diverge, as a horseshoe's do under an exponential link.
        is_last = attempt >= 2 and not (diagnostics.mixed and diagnostics.trouble and not has_jumped())
        if is_futile or is_last or (has_few_divergences and (diagnostics.mixed or settings.draws)):
            break
        target_accept = 1 - (1 - target_accept) / (1 if has_few_divergences else 4)
        draws *= 1 if diagnostics.mixed or settings.draws else 3
    return chains, diagnostics
