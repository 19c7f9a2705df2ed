"""Leave-one-group-out: the density of a whole group's rows under the posterior of the other groups."""

from typing import NamedTuple

import numpy as np

from mmlppl.arrays import Array, get_draw_weights
from mmlppl.core.left_out import MAX_EXACT_REFIT_COUNT, Reweighted, get_replicates
from mmlppl.core.solutions import Exact, Request
from mmlppl.core.weighted import MAX_REFIT_COUNT
from mmlppl.errors import DataError, ModelError
from mmlppl.formulas.groups import build_group_labels
from mmlppl.inference.posterior import ExactPosterior, ImportancePosterior, Posterior
from mmlppl.inference.sample import SIMULATING
from mmlppl.inference.scores import Pointwise
from mmlppl.tables.table import Table


class Groups(NamedTuple):
    name: str
    codes: Array
    """For each fitted row."""

    @classmethod
    def from_table(cls, name: str, fitted: Table, source: Table | None) -> Groups:
        """A column that the model does not read is taken from ``source``, the table before any row was dropped."""
        if not isinstance(name, str):
            raise ModelError(f'groups must be the name of a column, as in groups="patient", not {name!r}.')
        columns = [name] if name in (source or fitted).names else name.split(":")
        if not set(columns) <= set(fitted.names):
            if source is None:
                raise DataError(
                    f"groups={name!r} is not among the model's columns, and an updated or loaded fit has no others. "
                    "Pass the table to compare, beside the model."
                )
            fitted = source.take_matching(fitted)
        labels = build_group_labels(columns, fitted.select_complete(columns, can_drop=False))
        codes = np.unique(labels.codes, return_inverse=True)[1]
        if not codes.any():
            raise DataError(f"groups={name!r} has one level, so leaving it out leaves no rows. Choose another column.")
        return cls(name, codes)

    def describe(self, table: Table, indices: Array) -> str:
        """By their first rows, since a label may identify a person."""
        first_rows = np.unique(self.codes, return_index=True)[1]
        return f"the {self.name} of {table.describe_rows(first_rows[indices])}"


def score_groups(posterior: Posterior, groups: Groups) -> Pointwise:
    """Return scores with one entry for each group."""
    problem, settings = posterior.problem, posterior.settings
    draws = posterior.exact.nodes if isinstance(posterior, ImportancePosterior) else posterior.draws
    values = problem.compute_group_log_likelihood(draws, groups.codes, settings.create_rng(SIMULATING, 2))
    reweighted = Reweighted.from_log_likelihood(values, get_draw_weights(draws), get_replicates(draws))

    def refit(index: int) -> Exact | None:
        reduced = problem.drop_rows(np.flatnonzero(groups.codes == index))
        return reduced.find_solution(Request(seed=settings.seed + 1 + index))

    solution = posterior.exact if isinstance(posterior, ExactPosterior) else None
    if solution is None and reweighted.needs_refit:
        solution = problem.find_solution(Request(seed=settings.seed))
    evidence = (solution.log_evidence, solution.error) if solution else (np.nan, 0.0)
    max_count = 0 if solution is None else MAX_EXACT_REFIT_COUNT if solution.route == "exact" else MAX_REFIT_COUNT
    return Pointwise.from_scores(reweighted.refit_unreliable(refit, evidence, max_count), values.shape[1])
