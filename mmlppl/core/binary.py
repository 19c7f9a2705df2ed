"""The predictive distribution of an outcome with two values."""

from abc import abstractmethod

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mmlppl.arrays import Array
from mmlppl.core.prediction import Prediction, Spread
from mmlppl.tables.binary import encode_outcomes, to_binary_labels


class BinaryPrediction(Prediction):
    """``mean`` is the probability of the second of ``outcomes``, and the intervals are for that probability."""

    band = "the probability"

    def __init__(self, outcomes: tuple[str, str], index: pd.Index, outside: Array | None = None) -> None:
        super().__init__(index, outside)
        self.outcomes = outcomes

    @abstractmethod
    def _compute_probability_moments(self) -> tuple[Array, Array]:
        """The posterior mean and variance of each row's probability."""

    def _compute_spread(self) -> Spread:
        mean, variance = self._compute_probability_moments()
        return Spread(mean, np.maximum(mean * (1 - mean) - variance, 0), variance)

    def compute_losses(self, values: Array) -> dict[str, Array]:
        return {"squared_error": (values - self.mean) ** 2, "zero_one": 1.0 * ((self.mean > 0.5) != values)}

    def encode_observations(self, y: ArrayLike) -> Array:
        """The training labels, or 0 and 1."""
        values = np.asarray(y)
        return encode_outcomes("y", to_binary_labels(values.ravel()), self.outcomes).reshape(values.shape)
