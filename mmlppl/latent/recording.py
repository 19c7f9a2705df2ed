"""How each row's response was recorded: exactly, in steps, or as lying beyond a limit."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from mmlppl.arrays import Array, Draws, Rows
from mmlppl.errors import DataError
from mmlppl.latent.inputs import Inputs
from mmlppl.latent.specification import Specification
from mmlppl.likelihoods.rounded import FAR
from mmlppl.tables.table import Table


class Recording(NamedTuple):
    """Each array has an entry for each row, on the model's scale."""

    modelled: Array
    log_slopes: Array
    """The log Jacobian of the response's transform. It is 0 where a row has a probability and not a density."""
    arguments: dict[str, Array]
    """What ``model.recorded`` takes beside the arguments of ``model.likelihood``."""

    @classmethod
    def from_observed(cls, model: Specification, observed: Array, table: Table) -> Recording:
        (modelled, log_slopes), arguments = model.response.to_model(observed), {}
        if model.rounded is not None:
            ends = np.array([model.response.to_model(observed + sign * model.rounded / 2)[0] for sign in (-1, 1)])
            lower, upper = np.sort(np.clip(ends, -FAR if model.likelihood.has_noise else 0, FAR), axis=0)
            arguments, log_slopes = {"lower": lower, "upper": upper}, np.broadcast_to(0.0, len(observed))
        if model.is_censored:
            arguments |= _compute_limits(model, observed, table)
        if model.is_censored or model.hurdle:
            log_slopes = np.where(read_sides(model, observed, table), 0.0, log_slopes)
        return cls(modelled, log_slopes, arguments)

    def take(self, rows: Rows) -> Recording:
        arguments = {name: values[rows] for name, values in self.arguments.items()}
        return Recording(self.modelled[rows], self.log_slopes[rows], arguments)

    @property
    def columns(self) -> dict[str, Array]:
        """The ``arguments``, to broadcast against draws."""
        return {name: values[:, None] for name, values in self.arguments.items()}

    def compute_log_likelihood(self, model: Specification, inputs: Inputs, draws: Draws) -> Array:
        parameters = inputs.compute_parameters(model, draws) | self.columns
        log_density = model.recorded.log_density(self.modelled[:, None], inputs.compute_linear(draws), **parameters)
        return log_density + self.log_slopes[:, None]

    def get_intervals(self, model: Specification) -> Intervals:
        y, side = self.modelled, self.arguments.get("side", np.zeros(len(self.modelled)))
        lower, upper = self.arguments.get("lower", y - model.likelihood.discrete), self.arguments.get("upper", y)
        lower, upper = (np.where(side, self.arguments.get("limit", y), end) for end in (lower, upper))
        return Intervals(lower, upper, (side < 0) | (y == getattr(model.likelihood, "zero", np.nan)), side > 0)


class Intervals(NamedTuple):
    """Each value is above ``lower`` and at most ``upper``, unless that end is open."""

    lower: Array
    upper: Array
    is_open_below: Array
    is_open_above: Array


def compute_entered_cdf(
    model: Specification, y: Array, linear: Array, parameters: dict[str, Array], entry: Array | None
) -> Array:
    """Return the CDF given that each row exceeds its ``entry``."""
    if entry is None or (entry < -FAR / 2).all():
        return model.likelihood.cdf(y, linear, **parameters)
    log_at_y, log_at_entry = (model.likelihood.log_sf(values, linear, **parameters) for values in (y, entry))
    return -np.expm1(np.minimum(log_at_y - log_at_entry, 0))


def _compute_limits(model: Specification, observed: Array, table: Table) -> dict[str, Array]:
    sides, entries = read_sides(model, observed, table), read_entries(model, observed, table)
    # A value at an upper bound exceeds the step below it. A censored time exceeds its own step.
    directions = np.where(observed == (model.censor_at or (None, None))[1], -1, 1)
    limits = observed + directions * (model.rounded or model.likelihood.discrete) / 2
    limits = np.floor(limits) if model.likelihood.discrete else model.response.to_model(limits)[0]
    entries = np.where(entries > 0, model.response.to_model(entries + (model.rounded or 0) / 2)[0], -FAR)
    return {"side": sides, "limit": limits, "entry": entries}


def read_sides(model: Specification, observed: Array, table: Table) -> Array:
    """Return 1 for a right-censored row, -1 for a left-censored one or a zero below a hurdle, and otherwise 0."""
    lower, upper = model.censor_at or (0.0 if model.hurdle and not model.likelihood.discrete else None, None)
    sides = np.zeros(len(observed))
    for side, bound in ((-1, lower), (1, upper)):
        if bound is not None:
            sides[np.isclose(observed, bound, rtol=1e-12, atol=0)] = side
    if model.event is not None and model.event in table.names:
        sides[~_read_events(model.event, table)] = 1
    return sides


def _read_events(name: str, table: Table) -> Array:
    labels = table.get_labels(name)
    is_event, is_censored = (labels.categories.isin(pair)[labels.codes] for pair in (("1", "True"), ("0", "False")))
    if len(invalid := np.flatnonzero(~(is_event | is_censored))):
        value = labels[invalid[0]]
        literal = value if table.is_numeric(name) else repr(value)
        raise DataError(
            f"The event column {name!r} must be 1 for an observed time and 0 for a censored one, but it is {literal} "
            f"at {table.describe_rows(invalid)}. If {literal} is the event, use data.assign(**{{{name!r}: "
            f"data[{name!r}] == {literal}}})."
        )
    return is_event


def read_entries(model: Specification, observed: Array, table: Table) -> Array:
    if model.entry is None or model.entry not in table.names:
        return np.zeros(len(observed))
    entries = table.get_numbers(model.entry)
    if len(invalid := np.flatnonzero((entries < 0) | (entries >= observed))):
        raise DataError(
            f"The entry time in {model.entry!r} must be at least 0 and before the row's exit time, but it is "
            f"{entries[invalid[0]]:g}, with an exit at {observed[invalid[0]]:g}, at {table.describe_rows(invalid)}. "
            "Correct or remove those rows."
        )
    return entries


def hash_censoring(model: Specification, observed: Array, table: Table) -> str:
    """Of the rows that have a tail's probability or a late entry. It is empty if there are none."""
    if not (model.is_censored or model.hurdle):
        return ""
    sides, entries = read_sides(model, observed, table), read_entries(model, observed, table)
    if model.recorded.discrete:
        sides[(sides < 0) & (observed == 0)] = 0  # for a count, zero and at most zero are the same event
    rows = pd.DataFrame({"value": observed + 0.0, "side": sides, "entry": entries})[(sides != 0) | (entries > 0)]
    return f"{pd.util.hash_pandas_object(rows, index=False).to_numpy().sum():016x}" if len(rows) else ""
