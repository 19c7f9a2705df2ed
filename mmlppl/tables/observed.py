"""The observed response values of a model."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from mmlppl.arrays import Array


class Omitted(NamedTuple):
    """The row count and checksum of the observed values that a saved fit omits."""

    row_count: int = 0
    checksum: int = 0


class Observed(NamedTuple):
    """The untransformed response. Models are comparable only if these are equal."""

    name: str
    values: Array
    discrete: bool | Array = False
    """Whether the model gives a probability rather than a density: for all the values, or a flag for each."""
    omitted: Omitted = Omitted()
    censoring: str = ""
    """A hash of the rows that have a tail's probability or a late entry."""

    @property
    def row_count(self) -> int:
        return len(self.values) + self.omitted.row_count

    def compute_checksum(self) -> int:
        """A sum of hashes, so it is independent of row order and can be updated without the earlier values."""
        hashes = pd.util.hash_array(np.ravel(self.values) + 0.0, categorize=False)
        return (int(hashes.sum()) + self.omitted.checksum) % 2**64

    def fingerprint(self) -> str:
        return f"{self.compute_checksum():016x}"
