"""New values of a regression's response, rounded and censored as the training rows were."""

import numpy as np

from mmlppl.arrays import Array, Draws
from mmlppl.errors import DataError
from mmlppl.latent.inputs import Inputs
from mmlppl.latent.recording import Recording, read_entries, read_sides
from mmlppl.latent.specification import Specification
from mmlppl.tables.table import Table


def simulate_response(
    model: Specification, inputs: Inputs, observed: Array, table: Table, draw: Draws, rng: np.random.Generator
) -> tuple[Array, Array | None]:
    """Return the values and, under ``event=``, whether each is an event."""
    likelihood = model.likelihood
    try:
        with np.errstate(all="ignore"):
            linear, parameters = inputs.compute_linear(draw), inputs.compute_parameters(model, draw)
            if model.entry is None:
                modelled = likelihood.sample(linear, rng, **parameters)
            else:
                entries = Recording.from_observed(model, observed, table).columns["entry"]
                tails = np.exp(likelihood.log_sf(entries, linear, **parameters)) * (1 - rng.random(linear.shape))
                modelled = likelihood.distribution(linear, **parameters).isf(np.maximum(tails, 1e-300))
                modelled = np.maximum(modelled, entries + 1e-9 * np.abs(entries))
    except ValueError:
        raise DataError("These parameters are too extreme to simulate from. Use a narrower prior.") from None
    values = model.response.to_observed(modelled[:, 0])
    if model.rounded is not None:
        values = np.round(values / model.rounded) * model.rounded
    if model.censor_at is not None:
        values = np.clip(values, *model.censor_at)
    if model.event is None:
        return values, None
    is_event, entries = read_sides(model, observed, table) <= 0, read_entries(model, observed, table)
    limits = _simulate_censoring_times(observed, is_event, entries, rng)
    return np.minimum(values, limits), values <= limits


def _simulate_censoring_times(observed: Array, is_event: Array, entries: Array, rng: np.random.Generator) -> Array:
    """A row with an event would have been censored later: draw when, from the reverse Kaplan-Meier estimate."""
    times, counts = np.unique(observed[~is_event], return_counts=True)
    at_risk = np.searchsorted(np.sort(entries), times) - np.searchsorted(np.sort(observed), times)
    cumulative = np.cumsum(-np.log1p(-np.minimum(counts / at_risk, 1 - 1e-12)))
    targets = np.append(0, cumulative)[np.searchsorted(times, observed)] + rng.exponential(size=len(observed))
    return np.where(is_event, np.append(times, np.inf)[np.searchsorted(cumulative, targets)], observed)
