"""Binary outcomes: booleans, 0 and 1, or any two labels."""

import numpy as np
import pandas as pd

from mmlppl.arrays import Array
from mmlppl.errors import DataError, format_list
from mmlppl.tables.labels import to_labels

_BOOLEAN_DIGITS = {"False": "0", "True": "1"}


def to_binary_labels(values: pd.Categorical | pd.Series | Array) -> pd.Categorical:
    labels = values if isinstance(values, pd.Categorical) else to_labels(values)  # a fold keeps unused levels
    return labels.rename_categories(_BOOLEAN_DIGITS) if set(labels.categories) <= set(_BOOLEAN_DIGITS) else labels


def infer_outcomes(name: str, labels: pd.Categorical) -> tuple[str, str]:
    """Return the (failure, success) labels, in a Categorical's declared order or else sorted."""
    levels = list(labels.categories)
    if set(levels) <= {"0", "1"}:
        return "0", "1"
    if len(levels) != 2:
        raise DataError(
            f"{name} must take two values, but takes {len(levels)}: {format_list(map(repr, levels))}. "
            "Recode it as 0 and 1, or as True and False."
        )
    return levels[0], levels[1]


def encode_outcomes(name: str, labels: pd.Categorical, outcomes: tuple[str, str]) -> Array:
    """Return 1 for the second outcome and 0 for the first. The labels 0 and 1 are also accepted."""
    observed_levels = set(labels.remove_unused_categories().categories)
    matched_outcomes = next((pair for pair in (outcomes, ("0", "1")) if observed_levels <= set(pair)), None)
    if matched_outcomes is None or (labels.codes < 0).any():
        unexpected = format_list(map(repr, sorted(observed_levels - set(outcomes)))) or "missing"
        raise DataError(f"{name} must be {outcomes[0]!r} or {outcomes[1]!r}, not {unexpected}.")
    return (labels.categories == matched_outcomes[1])[labels.codes].astype(np.float64)


def decode_outcomes(is_success: Array, outcomes: tuple[str, str]) -> Array:
    return is_success.astype(int) if outcomes == ("0", "1") else np.where(is_success, outcomes[1], outcomes[0])
