"""Regressions on a stream, in three passes that all the models share: learn, factorise, score.

The first pass numbers the rows. Where a stream's row order can change, later passes match their rows to it by hash.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from mmlppl.arrays import Array, Rows
from mmlppl.core.base import NO_ROWS
from mmlppl.core.solutions import Scores
from mmlppl.errors import DataError
from mmlppl.formulas.design import Design
from mmlppl.formulas.sketch import select_complete_rows
from mmlppl.latent.bound import BoundRegression
from mmlppl.latent.gaussian_posterior import GaussianPosterior
from mmlppl.latent.gaussian_solution import GaussianSolution, InfluentialRows, score_table
from mmlppl.latent.inputs import Inputs
from mmlppl.latent.specification import Specification
from mmlppl.latent.summary import summarise_rows
from mmlppl.solvers.factor import Factor
from mmlppl.solvers.loadings import Loadings
from mmlppl.tables.row_order import ROWS_CHANGED, RangeReader, RowIndexer, hash_rows
from mmlppl.tables.stream import Stream
from mmlppl.tables.table import Table

_SINGLE_PRECISION_ROWS = 2_000_000
"""With more, the scores' two corrections are so small that single precision is enough."""


class _BlockReader(NamedTuple):
    """What every pass does to a block first. It is sent to Dask's workers, so it holds no rows."""

    columns: list[str]
    missing: str
    needs_hashes: bool

    def read_block(self, block: Table) -> tuple[Table, Array | None]:
        """Return the complete rows and, if ``needs_hashes``, their hashes."""
        block = select_complete_rows(block, self.columns, self.missing)
        return block, hash_rows(block) if self.needs_hashes else None


class _Factors(NamedTuple):
    by_model: list[Factor]
    checksum: int
    """The sum of the row hashes, which is independent of row order."""


def _compute_checksum(hashes: Array | None) -> int:
    return 0 if hashes is None else int(hashes.sum())


def _factorise_block(
    jobs: Sequence[tuple[Specification, Design]], reader: _BlockReader, block: Table
) -> _Factors | None:
    block, hashes = reader.read_block(block)
    if not len(block):
        return None
    return _Factors([summarise_rows(model, design, block).factor for model, design in jobs], _compute_checksum(hashes))


def _merge(first: _Factors | None, second: _Factors | None) -> _Factors | None:
    if first is None or second is None:
        return first or second
    by_model = [a.merge(b) for a, b in zip(first.by_model, second.by_model, strict=True)]
    return _Factors(by_model, (first.checksum + second.checksum) % 2**64)


def _score_block(
    jobs: list[tuple[Specification, GaussianPosterior]], reader: _BlockReader, block: Table
) -> tuple[list[tuple[Scores, InfluentialRows]], Array | None] | None:
    block, hashes = reader.read_block(block)
    if not len(block):
        return None
    return [score_table(model, posterior, block) for model, posterior in jobs], hashes


class StreamedRows:
    """Reads the rows again for the problems that were bound together."""

    def __init__(
        self, source: Stream, columns: list[str], missing: str, row_count: int, row_hashes: Array | None
    ) -> None:
        self.source, self.columns, self.row_count, self.row_hashes = source, columns, row_count, row_hashes
        self.reader = _BlockReader(columns, missing, needs_hashes=row_hashes is not None)
        self.problems: list[BoundRegression] = []
        self._scores: dict[GaussianSolution, tuple[Scores, InfluentialRows]] = {}
        self._cursor: RangeReader | None = None

    def compute_factors(self, jobs: Sequence[tuple[Specification, Design]]) -> list[Factor]:
        factors = self.source.reduce(partial(_factorise_block, jobs, self.reader), _merge, self.columns)
        if factors is None or factors.checksum != _compute_checksum(self.row_hashes):
            raise DataError(ROWS_CHANGED)
        return factors.by_model

    def compute_scores(self, solution: GaussianSolution) -> tuple[Scores, InfluentialRows]:
        """As ``score_table``, for all the rows. The first call scores every problem in one pass."""
        if solution not in self._scores:
            others = [] if self._scores else [problem.find_solution(solution.request) for problem in self.problems]
            solutions = [other for other in dict.fromkeys([solution, *others]) if isinstance(other, GaussianSolution)]
            self._scores |= zip(solutions, self._score_all(solutions), strict=True)
        return self._scores[solution]

    def _score_all(self, solutions: list[GaussianSolution]) -> list[tuple[Scores, InfluentialRows]]:
        dtype = np.float32 if self.row_count > _SINGLE_PRECISION_ROWS else float
        all_scores: list[tuple[Scores, InfluentialRows]]
        all_scores = [(Scores(np.empty(self.row_count), *np.empty((2, self.row_count), dtype)), {}) for _ in solutions]
        errors = np.zeros(len(solutions))
        jobs = [(solution.problem.model, solution.posterior) for solution in solutions]
        score, indexer = partial(_score_block, jobs, self.reader), RowIndexer(self.row_count, self.row_hashes)
        for results, hashes in filter(None, self.source.map(score, self.columns, "Leave-one-out")):
            indices = indexer.assign_indices(len(results[0][0].loo), hashes)
            errors += [part.error for part, _ in results]
            for (scores, influential), (part, block_influential) in zip(all_scores, results, strict=True):
                for target, values in zip(scores[:3], part[:3], strict=True):
                    target[indices] = values
                influential.update({int(indices[row]): values for row, values in block_influential.items()})
        indexer.require_all_rows()
        return [(scores._replace(error=error), rows) for (scores, rows), error in zip(all_scores, errors, strict=True)]

    def _read_indexed_blocks(self) -> Iterator[tuple[Table, Array]]:
        """Yield each block with its rows' first-pass indices, sorted by those."""
        indexer = RowIndexer(self.row_count, self.row_hashes)
        for block, hashes in map(self.reader.read_block, self.source.iter_blocks(self.columns)):
            indices = indexer.assign_indices(len(block), hashes)
            if hashes is None:
                yield block, indices
            else:
                order = np.argsort(indices)
                yield block.take(order), indices[order]
        indexer.require_all_rows()

    def read_inputs(self, model: Specification, rows: Rows) -> Inputs:
        """Of a run of rows. Runs that come in order cost one pass in all."""
        if not isinstance(rows, slice):
            raise DataError(NO_ROWS)
        start, stop, _ = rows.indices(self.row_count)
        cursor, self._cursor = self._cursor, None  # an interrupted read must not be resumed
        if cursor is None or start < cursor.next_row:
            cursor = RangeReader(self._read_indexed_blocks())
        segments = cursor.read_range(start, stop)
        self._cursor = None if stop == self.row_count else cursor
        parts = [Inputs.from_table(model, segment.block, segment.rows) for segment in segments]
        order = np.argsort(np.concatenate([segment.indices for segment in segments]))
        weights = None if model.weight_column is None else np.concatenate([part.weights for part in parts])
        dense = np.vstack([part.loadings.dense for part in parts])
        return Inputs(Loadings(dense), np.concatenate([part.offset for part in parts]), weights).take(order)
