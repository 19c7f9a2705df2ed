"""Resolve a regression on rows that are already summarised."""

from dataclasses import replace

from mmlppl.core.base import Problem
from mmlppl.families.regression.defaults import resolve_defaults
from mmlppl.formulas.design import Design
from mmlppl.latent.correlated.problem import CorrelatedProblem
from mmlppl.latent.multi_output import MultiOutputProblem
from mmlppl.latent.problem import RegressionProblem
from mmlppl.latent.specification import Specification
from mmlppl.latent.summary import Summary
from mmlppl.tables.table import Table


def bind_summary(model: Specification, design: Design, table: Table, summary: Summary) -> Problem:
    if len(summary.observed) == 1 or model.output is not None:
        problem_type = RegressionProblem if model.correlation is None else CorrelatedProblem
        return problem_type(resolve_defaults(model, design, table, summary), table, summary)
    parts: list[RegressionProblem] = []
    for index in range(len(summary.observed)):
        output = model.outputs[index] if model.outputs else replace(model, output=index)
        state = replace(output.design.learnt, ranges=design.learnt.ranges) if model.outputs else design.learnt
        resolved = resolve_defaults(output, design.with_state(state), table, summary)
        parts.append(RegressionProblem(resolved, table, summary))
        # The outputs share their standardisation, but each has its own estimate.
        design = design.with_state(replace(resolved.design.learnt, information_root=None))
    return MultiOutputProblem(model.with_design(design, outputs=tuple(part.model for part in parts)), parts)
