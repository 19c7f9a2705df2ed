"""The records of older saved fits, rewritten in the current format."""

import json
import re
from functools import partial
from typing import Any

import numpy as np

from mmlppl.core.base import Problem
from mmlppl.core.solutions import State
from mmlppl.formulas.expression import Functions
from mmlppl.inference.persistence.legacy_formulas import migrate_formula
from mmlppl.latent.bound import BoundRegression
from mmlppl.terms.hyperparameters import DRAW_PREFIX

type JsonObject = dict[str, Any]


def migrate(text: str, version: int, functions: Functions) -> str:
    """The part that needs no model, on the JSON text."""
    if version == 1:
        text = _migrate_format_1(text)
    if version <= 2:
        text = json.dumps(json.loads(text, object_hook=partial(_migrate_format_2_object, functions)))
    return text


def migrate_solution(problem: Problem, state: State) -> State:
    """Format 2 stores the nodes' hyperparameters as one matrix. The model tells which column is which."""
    if "parts" in state:
        return {"parts": list(map(migrate_solution, problem.parts, state["parts"], strict=True))}
    if "mixed" not in state:
        return state
    assert isinstance(problem, BoundRegression)
    prior = problem.latent.prior
    names = ["noise_sd", "coef_sd", "tail_weight", *problem.model.likelihood.parameters]
    names += [term.sd_name for term in prior.group_terms] + [term.correlation_name for term in prior.group_terms]
    names += [term.local_name for term in prior.dense_terms]
    sizes = {name: len(priors) for name, priors in prior.space.hyperparameters} | {"tail_weight": 1}
    columns = np.hsplit(state["mixed"].points, np.cumsum([sizes[name] for name in names])[:-1])
    return {
        "summary": state["mixed"],
        "hyperparameters": dict(zip(names, columns, strict=True)),
        "equations": state["products"],
        "wide_block": state.get("wide_block"),
    }


def _migrate_format_2_object(functions: Functions, node: JsonObject) -> JsonObject:
    fields = node.get("fields", {}) if "type" in node else {}
    for name in ("formula", "noise"):
        if isinstance(fields.get(name), str):
            fields[name] = migrate_formula(fields[name], functions)
    if node.get("type") == "Learnt":
        noise = fields.pop("noise", None)
        fields["auxiliary"] = {"dict": {"noise": noise} if noise else {}}
    if "mixed" in node and "products" in node:
        types = {"mixed": "NodeSummary", "products": "NormalEquations", "wide_block": "WideBlock"}
        return {key: {"type": types[key], "fields": value["dict"]} for key, value in node.items()}
    return {re.sub(r"^(_output_\d+::)?_logs$", rf"\1{DRAW_PREFIX}all", key): value for key, value in node.items()}


def _migrate_format_1(text: str) -> str:
    record = json.loads(text, object_hook=_migrate_format_1_object)
    entries = record["dict"]
    entries["solution"] = {"dict": {}}
    if "nodes" in entries:
        names = ("nodes", "log_shares", "log_evidence")
        entries["solution"] = {"dict": dict(zip(names, entries.pop("nodes")["tuple"], strict=True))}
    return json.dumps(record)


def _migrate_format_1_object(node: JsonObject) -> JsonObject:
    """A binary response's outcomes have a field of their own, and each output's private draws keep their underscore."""
    if node.get("type") == "Learnt" and (state := node["fields"]["states"]["dict"].pop("~", None)):
        outcomes = state["dict"]["outcomes"]
        node["fields"]["outcomes"] = outcomes if "tuple" in outcomes else {"tuple": outcomes}
    return {re.sub(r"^(_output_\d+::)(weights|effects)$", r"\1_\2", key): value for key, value in node.items()}
