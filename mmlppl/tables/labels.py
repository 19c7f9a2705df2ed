"""Normalize, order, match and concatenate factor levels, independently of their source."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from unicodedata import normalize

import numpy as np
import pandas as pd

from mmlppl.arrays import Array
from mmlppl.errors import DataError
from mmlppl.tables.dates import convert_labels_to_days

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_INTEGER_WITH_POINT = re.compile(r"(-?\d+)\.0+")
_BOOLEAN_DIGITS = {"False": "0", "True": "1"}


def normalize_label(level: object) -> str:
    """Return the canonical text of ``level``. It unifies 1 and 1.0, whitespace and Unicode forms."""
    if isinstance(level, float | np.floating) and float(level).is_integer():
        level = int(level)
    if isinstance(level, datetime):
        level = re.sub(" 00:00:00$", "", str(level))
    return " ".join(normalize("NFKC", str(level)).replace("\0", "").split())


def to_labels(values: pd.Series | Array, keep_unused: bool = False) -> pd.Categorical:
    """Convert ``values`` to text levels, in a categorical's declared order or else sorted. Empty text is missing."""
    try:
        categorical = pd.Categorical(values)
    except TypeError:
        name = getattr(values, "name", None)
        raise DataError(f"Column {name!r} holds lists or other objects, not numbers or text.") from None
    is_declared = isinstance(getattr(values, "dtype", None), pd.CategoricalDtype)
    if is_declared and not keep_unused:
        categorical = categorical.remove_unused_categories()
    texts = [normalize_label(level) for level in categorical.categories]
    keeps_order = is_declared or categorical.categories.dtype.kind != "O"
    return _recode_levels(
        categorical, texts, list(dict.fromkeys(texts)) if keeps_order else sort_levels(texts), categorical.ordered
    )


def normalize_number_labels(raw_labels: pd.Categorical) -> pd.Categorical:
    """Return levels for cells that were parsed as numbers. 01 and 1.10 may be codes, so they are preserved."""
    texts = [_normalize_number_label(raw_label) for raw_label in raw_labels.categories]
    if not _BOOLEAN_DIGITS.keys() >= set(texts):  # among numbers, True and 1 are one level
        texts = [_BOOLEAN_DIGITS.get(text, text) for text in texts]
    return _recode_levels(raw_labels, texts, sort_levels(texts))


def _normalize_number_label(raw_label: str) -> str:
    # Exporters write 2 as 2.0 when another row is missing, and vary the case of booleans.
    if integer_match := _INTEGER_WITH_POINT.fullmatch(raw_label):
        return "0" if integer_match[1] == "-0" else integer_match[1]
    return raw_label.title() if raw_label.lower() in ("true", "false") else raw_label


def _recode_levels(
    categorical: pd.Categorical, texts: list[str], order: list[str], ordered: bool = False
) -> pd.Categorical:
    levels = pd.Index([level for level in order if level], dtype=object)
    code_map = np.append(levels.get_indexer(pd.Index(texts, dtype=object)), -1)
    return pd.Categorical.from_codes(code_map[categorical.codes], levels, ordered)


def sort_levels(levels: Iterable[str]) -> list[str]:
    """Sort ``levels`` numerically if all are numbers, so that 2 precedes 10, and otherwise as text."""
    as_text = sorted(set(levels) - {""})
    return sorted(as_text, key=Decimal) if all(map(_NUMBER.fullmatch, as_text)) else as_text


def find_level_indices(raw_labels: Sequence[str], levels: Sequence[str], numeric: bool) -> Array:
    """Return the index of each of ``raw_labels`` in ``levels``, or -1.

    A number also matches the unique level of equal value: 1 matches "01", and 0.5 matches "0.50". ``numeric``
    means that the labels come from a numeric column, whatever their format. A date matches the level of
    equal value, whatever its format.
    """
    level_indices = {level: index for index, level in enumerate(levels)}
    indices_by_value = defaultdict(list)
    for level in filter(_NUMBER.fullmatch, levels):
        indices_by_value[Decimal(level)].append(level_indices[level])

    def find_index(raw_label: str) -> int:
        if raw_label in level_indices:
            return level_indices[raw_label]
        if numeric and _normalize_number_label(raw_label) in level_indices:
            return level_indices[_normalize_number_label(raw_label)]
        if numeric:
            raw_label = _BOOLEAN_DIGITS.get(_normalize_number_label(raw_label), raw_label)
        is_number = _NUMBER.fullmatch(raw_label) and (numeric or raw_label == normalize_label(float(raw_label)))
        matches = indices_by_value[Decimal(raw_label)] if is_number else []
        return matches[0] if len(matches) == 1 else -1

    indices = np.array([find_index(raw_label) for raw_label in raw_labels], dtype=int)
    return np.where(indices < 0, _find_date_indices(raw_labels, levels), indices) if (indices < 0).any() else indices


def _find_date_indices(raw_labels: Sequence[str], levels: Sequence[str]) -> Array:
    days, level_days = convert_labels_to_days(raw_labels), convert_labels_to_days(levels)
    if days is None or level_days is None:
        return np.full(len(raw_labels), -1)
    indices_by_day = {day: index for index, day in enumerate(level_days)}
    return np.array([indices_by_day.get(day, -1) for day in days])


def concat_labels(parts: Sequence[pd.Categorical], declared: Sequence[bool]) -> pd.Categorical:
    """Concatenate ``parts``, preserving the level order of those for which ``declared`` is true."""
    declared_parts = [part for part, has_order in zip(parts, declared, strict=True) if has_order]
    orders = list(dict.fromkeys(tuple(part.categories) for part in declared_parts))
    levels = _merge_orders(orders, sort_levels(level for part in parts for level in part.categories))
    # The result is ordered only if every adjacent pair of levels is ordered by some part, and no part conflicts.
    adjacent_pairs = {pair for order in orders for pair in pairwise(order)}
    is_ordered = adjacent_pairs.issuperset(pairwise(levels)) and _is_consistent_order(levels, orders)
    dtype = pd.CategoricalDtype(
        pd.Index(levels, dtype=object),
        bool(declared_parts) and is_ordered and all(part.ordered for part in declared_parts),
    )
    codes = [part.set_categories(dtype.categories).codes for part in parts]
    return pd.Categorical.from_codes(np.concatenate(codes), dtype=dtype)


def _is_consistent_order(levels: list[str], orders: list[tuple[str, ...]]) -> bool:
    level_indices = {level: index for index, level in enumerate(levels)}
    return all(level_indices[earlier] < level_indices[later] for order in orders for earlier, later in pairwise(order))


def _merge_orders(orders: list[tuple[str, ...]], default: list[str]) -> list[str]:
    if _is_consistent_order(default, orders):
        return default
    sorter: TopologicalSorter[str] = TopologicalSorter()
    for order in orders:
        for earlier, later in pairwise(order):
            sorter.add(later, earlier)
    try:
        merged = list(sorter.static_order())
    except CycleError:
        merged = list(orders[0])
    return list(dict.fromkeys([*merged, *default]))
