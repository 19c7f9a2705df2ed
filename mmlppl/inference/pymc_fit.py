"""The evidence and leave-one-out scores of a user's own PyMC model."""

from __future__ import annotations  # inspect.signature must not evaluate names that are imported lazily

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from mmlppl.arrays import Array, Rows
from mmlppl.backend.density import Chains
from mmlppl.backend.pymc_density import Potentials, PyMCDensity, is_pymc_model
from mmlppl.backend.pymc_draws import read_verified_chains
from mmlppl.backend.sampling import Settings, diagnose_chains, sample_until_converged
from mmlppl.bridging.bridge import TARGET_SE, Evidence, estimate_bridge_evidence
from mmlppl.bridging.prior_mass import estimate_log_prior_mass
from mmlppl.bridging.proposal import Proposal
from mmlppl.core.solutions import PointEstimate
from mmlppl.errors import ModelError, format_list, require_choice
from mmlppl.inference.sample import BRIDGING, REFITTING, SAMPLING, SIMULATING, Sample
from mmlppl.inference.scores import Pointwise
from mmlppl.progress import shows_progress
from mmlppl.tables.observed import Observed

if TYPE_CHECKING:
    import pymc as pm
    from xarray import DataTree

_PROBE_CHAIN_COUNT = 12


@shows_progress("Evidence")
def evidence(
    pm_model: pm.Model,
    idata: DataTree | None = None,
    method: str = "bridge",
    *,
    potentials: Potentials = None,
    seed: int | None = 0,
) -> Evidence:
    """The log evidence of any continuous PyMC model, with its standard error.

    Parameters
    ----------
    pm_model : pm.Model
        Its priors must be proper.
    idata : DataTree
        Draws from this model and these data. Without it the model is sampled.
    method : str
        ``"bridge"`` or ``"laplace"``.
    potentials : str or dict
        Whether each ``Potential`` is ``"prior"`` or ``"likelihood"``: one word for all, or a dict by name.
    seed : int or None
        The same seed gives the same result.

    Returns
    -------
    Evidence
        ``.log`` and ``.se``. If it is not ``.reliable``, ``.reason`` says why.

    Examples
    --------
    >>> import pymc as pm
    >>> with pm.Model() as coin:
    ...     heads = pm.Binomial("heads", 9, pm.Beta("p", 1, 1), observed=6)
    >>> print(f"{np.exp(mp.evidence(coin).log):.2f}")
    0.10
    """
    require_choice("method", method, ("auto", "bridge", "laplace"))
    if not is_pymc_model(pm_model):
        raise ModelError("evidence() takes a pm.Model. For a declared model, use fit(model, data).evidence().")
    source = PyMCDensity(pm_model, potentials)
    require_proper(source)
    density = source.create_density()
    draws = int(np.clip(5e7 / density.cost, 1000, 2500 if density.n_dim < 20 else 4000))
    return PyMCFit(source, idata, Settings(seed=seed), draws=draws).evidence(method)


def require_proper(source: PyMCDensity) -> None:
    if source.improper:
        raise ModelError(
            f"{format_list(source.improper)} has an improper distribution, or one that PyMC leaves unnormalised, so "
            "there is no evidence. Make it proper: for CAR or ICAR, write it as an MvNormal."
        )


class PyMCFit(Sample):
    """What ``compare`` needs of a user's model. ``without`` is a row to leave out, or -1."""

    def __init__(
        self, source: PyMCDensity, idata: DataTree | None, settings: Settings, without: int = -1, draws: int = 1000
    ) -> None:
        self.source, self.settings, self.n_rows = source, settings, source.n_rows
        self.density = source.create_density(without)
        self._angles = np.concatenate([np.empty(0, dtype=int), *source.get_transform_indices("CircularTransform")])
        self._cuts: Array | None = None
        supplied_chains = None if idata is None else read_verified_chains(source, idata)
        if supplied_chains is None or source.cholesky_entries.size:
            settings.require_memory_limit(self.density.n_dim)
            rng = settings.create_rng(SAMPLING, without + 1)
            self.chains, self.diagnostics = sample_until_converged(
                self._sample_chains, settings, rng, first_draws=draws
            )
        else:
            self.chains = self._wrap_angles(supplied_chains)
            self.diagnostics = diagnose_chains(self.chains)

    def _sample_chains(self, draws: int, chains: int, rng: np.random.Generator, **settings: Any) -> Chains:
        return self._wrap_angles(self.density.sample(draws, chains, rng, **settings))

    def _wrap_angles(self, chains: Chains) -> Chains:
        """An angle's density is periodic. Restrict it to the period that is centred on the draws."""
        points, angles = chains.points.copy(), self._angles
        if self._cuts is None:
            self._cuts = cuts = np.angle(np.exp(1j * chains.flat[:, angles]).mean(axis=0)) - np.pi
            self.density = self.density.restrict_domain(
                lambda batch: ((batch[:, angles] - cuts) // (2 * np.pi) == 0).all(axis=1)
            )
        points[..., angles] = self._cuts + (points[..., angles] - self._cuts) % (2 * np.pi)
        return chains._replace(points=points)

    @property
    def observed(self) -> Observed:
        return self.source.observed

    @cached_property
    def pointwise(self) -> Pointwise:
        if self.source.missing_rows_reason:
            raise ModelError(self.source.missing_rows_reason)
        return self.compute_psis_scores().refit_unreliable_rows(self.score_held_out_row)

    def maximize_likelihood(self) -> PointEstimate:
        raise ModelError("A PyMC model does not say which of its variables count as parameters.")

    def describe_rows(self, rows: Sequence[int] | Array) -> str:
        return f"observation{'s' * (len(rows) > 1)} {format_list(rows)}"

    @cached_property
    def log_prior_mass(self) -> tuple[float, float]:
        """The log integral of the prior as PyMC scores it, and its standard error."""
        in_prior = [potential for potential, role in self.source.roles.items() if role == "prior"]
        return estimate_log_prior_mass(self.source.model, in_prior, self.settings.create_rng(SIMULATING))

    def evidence(self, method: str = "auto", *, target_se: float = TARGET_SE) -> Evidence:
        require_proper(self.source)
        mass, se = self.log_prior_mass
        if method == "laplace":
            return self.approximate_evidence().add_log_factor(-mass, se)
        estimate = estimate_bridge_evidence(
            self.density,
            self.chains,
            self.settings.create_rng(BRIDGING),
            target_se,
            inspect=self._describe_unvisited_mode,
        )
        return estimate.add_log_factor(-mass, se).mark_unreliable(self.diagnostics.trouble)

    def estimate_log_integral(self, rng: np.random.Generator, target_se: float) -> Evidence:
        return estimate_bridge_evidence(self.density, self.chains, rng, target_se)

    @cached_property
    def _log_likelihood(self) -> Array:
        return self.density.evaluate_values(self.chains.flat).T

    def compute_log_likelihood(self, rows: Rows) -> Array:
        return np.ascontiguousarray(self._log_likelihood[rows])

    def refit_without_row(self, row: int) -> PyMCFit:
        return PyMCFit(
            self.source, None, Settings(seed=self.settings.create_rng(REFITTING).integers(2**31)), without=row
        )

    def _describe_unvisited_mode(self, proposal: Proposal) -> str | None:
        """Short chains from dispersed starts search for mass that the draws missed, such as other labellings."""
        dispersed = self.source.create_density(jitter=2.0)
        rng = self.settings.create_rng(SAMPLING, 0, 1)
        try:
            probes = self._wrap_angles(dispersed.sample(20, _PROBE_CHAIN_COUNT, rng, tune=120, maxdepth=7))
        except ModelError:
            return None
        points = self.chains.flat[:: len(self.chains.flat) // 2000 + 1]
        log_densities, probe_log_densities = self.density(points), self.density(probes.flat)
        log_ratios = (probe_log_densities - proposal.logpdf(probes.flat)).reshape(_PROBE_CHAIN_COUNT, -1)
        is_unvisited = np.median(log_ratios, axis=1) > (log_densities - proposal.logpdf(points)).max() + 5
        has_mass = (
            np.median(probe_log_densities.reshape(_PROBE_CHAIN_COUNT, -1), axis=1)
            > np.median(log_densities) - 6 - log_densities.std()
        )
        if not (is_unvisited & has_mass).any():
            return None
        return (
            "the posterior has a mode that these draws never visited, such as another labelling of a mixture. "
            "Order the components (transform=ordered), or declare the model with mmlppl.Mixture"
        )
