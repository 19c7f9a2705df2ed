"""Tables that do not fit in memory: files read in blocks, and Dask partitions."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from mmlppl.errors import DataError, require_count
from mmlppl.progress import iter_with_progress
from mmlppl.tables.folders import list_table_files
from mmlppl.tables.options import ReadOptions
from mmlppl.tables.reading import Data, coerce_table, open_source, to_frame
from mmlppl.tables.sources import Source, can_be_streamed
from mmlppl.tables.table import Table, align_column_names
from mmlppl.tables.text import COMPRESSIONS

if TYPE_CHECKING:
    import dask.dataframe as dd
    from dask.delayed import Delayed

STREAM_THRESHOLD_BYTES = 200_000_000
_TYPICAL_COMPRESSION_RATIO = 4


class Stream(ABC):
    has_stable_order = True
    """Whether every pass gives the rows in the same order."""

    @property
    @abstractmethod
    def head(self) -> Table:
        """A possibly empty sample of rows that has all the columns."""

    @abstractmethod
    def iter_blocks(self, columns: Sequence[str] | None) -> Iterator[Table]: ...

    def map[T](self, function: Callable[[Table], T], columns: Sequence[str], description: str) -> Iterator[T]:
        """Apply ``function`` to each block in one pass over the rows."""
        return iter_with_progress(map(function, self.iter_blocks(columns)), None, description)

    def reduce[T](self, function: Callable[[Table], T], merge: Callable[[T, T], T], columns: Sequence[str]) -> Any:
        return reduce(merge, self.map(function, columns, "Factorising the rows"))

    def to_table(self) -> Table:
        """Load all rows into memory, for computations that cannot be streamed."""
        return Table.concat(list(self.iter_blocks(None)))

    def to_pandas(self) -> pd.DataFrame:
        return to_frame(self.to_table())


class FileStream(Stream):
    def __init__(self, path: Path, block_rows: int | None, options: ReadOptions) -> None:
        self.path, self.block_rows, self.options = path, block_rows, options
        self.file_signatures = self._read_file_signatures()

    def _read_file_signatures(self) -> list[tuple[Path, int, int]]:
        if not self.path.exists():
            raise DataError(f"There is no file {str(self.path)!r}.")
        files = list_table_files(self.path) if self.path.is_dir() else [self.path]
        return [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files]

    def _require_unchanged(self) -> None:
        if self._read_file_signatures() != self.file_signatures:
            raise DataError(f"{self.path.name} has changed since it was first read. Fit the model again.")

    @cached_property
    def _source(self) -> Source:
        return open_source(self.path, self.options)

    @cached_property
    def head(self) -> Table:
        return next(self._source.iter_blocks(None, 100))

    def iter_blocks(self, columns: Sequence[str] | None) -> Iterator[Table]:
        self._require_unchanged()
        return self._source.iter_blocks(columns, self.block_rows or max(2_000_000 // len(self._source.names), 1000))

    def to_table(self) -> Table:
        self._require_unchanged()
        return Table.concat(list(self._source.iter_blocks(None, None)))


class DaskStream(Stream):
    """Each partition is reduced on its worker, and only the result is transferred."""

    has_stable_order = False  # shuffle, set_index, merge and sort_values order tied rows by task completion

    def __init__(self, frame: dd.DataFrame) -> None:
        self.frame = frame

    @cached_property
    def head(self) -> Table:
        return coerce_table(self.frame._meta)  # an empty frame with the same columns and index

    def _select_partitions(self, columns: Sequence[str] | None) -> list[Delayed]:
        name_pairs = zip(self.frame.columns, align_column_names(self.head.names, columns or ()), strict=True)
        return self.frame[
            [source_name for source_name, name in name_pairs if columns is None or name in columns]
        ].to_delayed()

    def iter_blocks(self, columns: Sequence[str] | None) -> Iterator[Table]:
        return (coerce_table(partition.compute()) for partition in self._select_partitions(columns))

    def _build_tasks(self, function: Callable[[Table], object], columns: Sequence[str]) -> list[Delayed]:
        from dask import delayed

        delayed_function = delayed(function, traverse=False)  # serialized once for all partitions
        return [
            delayed(_apply_to_partition)(delayed_function, partition, index)
            for index, partition in enumerate(self._select_partitions(columns))
        ]

    def map[T](self, function: Callable[[Table], T], columns: Sequence[str], description: str) -> Iterator[T]:
        from dask import compute

        return iter(compute(*self._build_tasks(function, columns)))

    def reduce[T](self, function: Callable[[Table], T], merge: Callable[[T, T], T], columns: Sequence[str]) -> Any:
        from dask import delayed

        tasks = self._build_tasks(function, columns)
        while len(tasks) > 1:
            tasks = [delayed(reduce)(merge, tasks[start : start + 8]) for start in range(0, len(tasks), 8)]
        return tasks[0].compute()


def _apply_to_partition[T](function: Callable[[Table], T], frame: pd.DataFrame, partition_index: int) -> T:
    table = coerce_table(frame)
    table.origin = f" of partition {partition_index}"
    return function(table)


def stream(path: str | os.PathLike[str], *, block_rows: int | None = None, **options: Any) -> Stream:
    """A table that is read in blocks, whatever its size.

    Parameters
    ----------
    path : path
        A CSV or Parquet file, or a directory of them.
    block_rows : int
        The number of rows in memory at once.
    **options
        As for ``read``.

    Returns
    -------
    Stream
        Accepted wherever a table is.

    Examples
    --------
    >>> pd.DataFrame({"y": np.sin(np.arange(1000))}).to_csv("long.csv", index=False)
    >>> mp.fit(mp.Regression("y ~ 1"), mp.stream("long.csv", block_rows=300)).n_rows
    1000
    """
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"stream takes the path of a file or a directory, not {type(path).__name__}.")
    block_rows = None if block_rows is None else require_count("block_rows", block_rows)
    return FileStream(Path(os.path.expanduser(path)), block_rows, ReadOptions.from_keywords(**options))


def coerce_stream(data: Data, options: ReadOptions | None = None) -> Stream | None:
    """Return a stream for a Dask DataFrame, a directory or a large file, else None."""
    if isinstance(data, Stream):
        return data
    if hasattr(data, "to_delayed") and hasattr(data, "columns"):
        return DaskStream(data)
    if not isinstance(data, str | os.PathLike):
        return None
    path = Path(os.path.expanduser(data))
    return FileStream(path, None, options or ReadOptions()) if path.is_dir() or _is_large(path) else None


def _is_large(path: Path) -> bool:
    if not path.is_file() or not can_be_streamed(path):
        return False
    expansion = _TYPICAL_COMPRESSION_RATIO if path.suffix.lower() in COMPRESSIONS else 1
    return path.stat().st_size * expansion > STREAM_THRESHOLD_BYTES
