"""An ordinal or categorical response: its levels, and the numbers that stand for them."""

import ast
import re
from dataclasses import replace

import numpy as np
import pandas as pd

from mmlppl.arrays import Array
from mmlppl.errors import DataError, ModelError, format_list
from mmlppl.formulas.design import Design, evaluate_labels, infer_levels, unwrap_factor
from mmlppl.formulas.expression import Evaluator, format_node, get_column_name
from mmlppl.likelihoods import Categorical
from mmlppl.likelihoods.reparameterised import Labelled
from mmlppl.tables.labels import find_level_indices
from mmlppl.tables.table import Table

MAX_LEVEL_COUNT = 30
_WHOLE_NUMBER = re.compile(r"0|-?[1-9]\d{0,14}")


def learn_levels(family: Labelled, node: ast.expr, evaluator: Evaluator) -> Labelled:
    """``C(y, levels=[...])`` gives an order, and ``C(y, reference=...)`` a categorical response's reference."""
    name, labels = format_node(unwrap_factor(node)).strip("`"), evaluate_labels(node, evaluator)
    listed = infer_levels(node, evaluator)
    is_listed = any(keyword.arg == "levels" for keyword in getattr(node, "keywords", ()))
    levels = listed if is_listed else list(labels.categories)
    if not 2 <= len(levels) <= MAX_LEVEL_COUNT:
        raise DataError(
            f"{name} has {len(levels):,} distinct values, and this family takes 2 to {MAX_LEVEL_COUNT}. "
            "Merge its levels, or choose another family."
        )
    if not isinstance(family, Categorical):
        if listed != levels:
            raise ModelError(f"An ordinal response has no reference. Give its order: C({name}, levels=[...]).")
        _require_order(name, unwrap_factor(node), levels, is_listed, labels, evaluator.table)
    codes = _encode_labels(name, levels, labels, evaluator.table)
    shares = np.bincount(codes, minlength=len(levels)) + 0.5
    numbers = [float(level) for level in levels if _WHOLE_NUMBER.fullmatch(level)]
    values = numbers if len(numbers) == len(levels) and numbers == sorted(numbers) else map(float, range(len(levels)))
    family = replace(family, levels=tuple(levels), shares=tuple((shares / shares.sum()).tolist()), values=tuple(values))
    return replace(family, reference=levels.index(listed[0])) if isinstance(family, Categorical) else family


def _require_order(
    name: str, node: ast.expr, levels: list[str], is_listed: bool, labels: pd.Categorical, table: Table
) -> None:
    declared, is_ordered = levels, True
    if isinstance(node, ast.Name) and not is_listed and not table.is_numeric(get_column_name(node)):
        declared, is_ordered = table.get_declared_levels(get_column_name(node))
    if not is_ordered and not all(map(_WHOLE_NUMBER.fullmatch, levels)):
        raise DataError(
            f"{name} is text with no order. List its levels from the lowest to the highest, as in "
            f"C({format_node(node)}, levels=[{format_list(map(repr, levels), 12)}]) ~ ..., or make it an ordered "
            'Categorical. If they have no order, use family="categorical".'
        )
    # A fold's labels keep the levels of the whole table.
    if unused := [level for level in declared if level not in labels.categories]:
        raise DataError(
            f"{name} has no rows at the level {format_list(map(repr, unused))}, so the thresholds beside it cannot be "
            "estimated. Remove that level, as with .cat.remove_unused_categories(), or merge it with a neighbour."
        )


def _encode_labels(name: str, levels: list[str], labels: pd.Categorical, table: Table) -> Array:
    codes = find_level_indices(labels.categories, levels, numeric=True)[labels.codes]
    if len(rows := np.flatnonzero(codes < 0)):
        raise DataError(
            f"{name} is {labels[rows[0]]!r} at {table.describe_rows(rows)}, but its levels are "
            f"{format_list(map(repr, levels), 12)}. Correct or remove those rows."
        )
    return codes


def read_labelled_response(family: Labelled, design: Design, table: Table) -> Array:
    (node,) = design.formula.responses
    labels, name = evaluate_labels(node, design.create_evaluator(table)), format_node(unwrap_factor(node)).strip("`")
    return np.array(family.values)[_encode_labels(name, list(family.levels), labels, table)]


def decode_levels(family: Labelled, values: Array) -> Array:
    if family.levels == tuple(f"{value:.0f}" for value in family.values):
        return values.astype(int)
    is_ordered = not isinstance(family, Categorical)
    return pd.Categorical.from_codes(family.get_codes(values), family.levels, is_ordered)
