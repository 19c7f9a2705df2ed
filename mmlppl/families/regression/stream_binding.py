"""Resolve several regressions on one stream, in passes that they all share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mmlppl.core.base import Problem
from mmlppl.families.regression.binding import bind_summary
from mmlppl.families.regression.design_learning import add_typical_weight
from mmlppl.families.regression.validation import require_named_terms
from mmlppl.formulas.design import Design
from mmlppl.formulas.sketch import Sketch, sketch_stream
from mmlppl.latent.inputs import read_row_column
from mmlppl.latent.specification import Specification
from mmlppl.latent.streaming import StreamedRows
from mmlppl.latent.summary import Summary, read_responses
from mmlppl.tables.stream import Stream
from mmlppl.tables.table import Table, align_column_names


def bind_stream(models: Sequence[Specification], source: Stream, missing: str) -> list[Problem]:
    columns = list(dict.fromkeys(name for model in models for name in model.list_required_columns(source.head)))
    formulas = [model.design.formula if model.learnt else model.parse_formula(source.head) for model in models]
    first_pass = sketch_stream(
        source, formulas, columns, missing, also=[name for model in models for name in model.row_columns]
    )
    designs = [
        model.design if model.learnt else _learn_design(model, source.head, columns, first_pass) for model in models
    ]
    jobs, table = list(zip(models, designs, strict=True)), first_pass.table
    observed = [read_responses(model, design, table) for model, design in jobs]
    rows, problems = StreamedRows(source, columns, missing, len(table), first_pass.row_hashes), []
    factors = rows.compute_factors(jobs)
    for (model, design), values, factor in zip(jobs, observed, factors, strict=True):
        weights = read_row_column(model, table, "weights")
        summary = Summary(values, factor, 0.0 if weights is None else float(np.log(weights).sum()))
        problems.append(problem := bind_summary(model, design, table, summary))
        # The sketch served only to set the defaults.
        problem.table = Table(pd.DataFrame(), dropped=table.dropped, positions=table.positions)
        parts: Sequence[Any] = problem.parts or [problem]
        for part in parts:
            part.table, part.streamed = problem.table, rows
            rows.problems.append(part)
    return problems


def _learn_design(model: Specification, head: Table, columns: list[str], first_pass: Sketch) -> Design:
    formula = model.parse_formula(head)
    require_named_terms(model, formula)
    design = Design.from_table(model.formula, formula, model.functions or {}, first_pass.table, first_pass.sample)
    ranges = {name: list(first_pass.extents[name]) for name in formula.predictors if name in first_pass.extents}
    available = [name for name in align_column_names(head.names, columns) if name not in model.row_columns]
    return design.with_state(
        add_typical_weight(model, replace(design.learnt, available=available, ranges=ranges), first_pass.table)
    )
