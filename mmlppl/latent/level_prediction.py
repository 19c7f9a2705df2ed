"""The predicted probability of each level of an ordinal or categorical response."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mmlppl.arrays import Array, compute_weighted_row_quantiles, get_draw_weights
from mmlppl.core.prediction import Prediction, Spread, get_tail_probabilities
from mmlppl.display import DisplayContent
from mmlppl.errors import DataError, ModelError, format_count, format_list, require_probability
from mmlppl.latent.predictive import DrawMixture
from mmlppl.likelihoods import Categorical
from mmlppl.likelihoods.reparameterised import Labelled
from mmlppl.tables.labels import find_level_indices, normalize_label


class LevelPrediction(Prediction):
    """``probabilities`` has a column for each level.

    The moments and quantiles of an ordinal response are of its labels if those are whole numbers, and otherwise of
    their indices.
    """

    step = 1.0

    def __init__(self, mixture: DrawMixture, family: Labelled, index: pd.Index, outside: Array) -> None:
        super().__init__(index, outside)
        self.mixture, self.family, self._values = mixture, family, np.array(family.values)

    @cached_property
    def probabilities(self) -> pd.DataFrame:
        weights = get_draw_weights(self.mixture.draws)
        values = self.mixture.map_blocks(
            lambda linear, _, **parameters: (self.family.compute_probabilities(linear, **parameters) @ weights).T
        )
        return pd.DataFrame(values, self.index, list(self.family.levels))

    def _require_order(self) -> None:
        if isinstance(self.family, Categorical):
            raise ModelError("Categories with no order have no mean, quantile or CDF. Use .probabilities.")

    def _compute_spread(self) -> Spread:
        self._require_order()
        return self.mixture.spread

    def quantile(self, prob: float) -> Array:
        self._require_order()
        is_below = self.probabilities.to_numpy().cumsum(axis=1)[:, :-1] < require_probability("prob", prob)
        return self._values[is_below.sum(axis=1)]

    def cdf_at(self, values: Array, rows: Array) -> Array:
        self._require_order()
        return (self.probabilities.to_numpy()[rows] * (self._values <= values[:, None])).sum(axis=1)

    def logpdf_at(self, values: Array, rows: Array) -> Array:
        return self.mixture.compute_log_density(values, rows)

    def encode_observations(self, y: Any) -> Array:
        """The labels, or the numbers that stand for them."""
        if (values := np.asarray(y)).dtype.kind in "iuf":
            return values
        codes = find_level_indices(list(map(normalize_label, values.ravel())), self.family.levels, numeric=True)
        if (codes < 0).any():
            unknown = values.ravel()[codes.argmin()]
            raise DataError(f"y must be one of {format_list(map(repr, self.family.levels), 12)}, not {str(unknown)!r}.")
        return self._values[codes].reshape(values.shape)

    def compute_losses(self, values: Array) -> dict[str, Array]:
        losses = {"zero_one": 1.0 * (self._values[self.probabilities.to_numpy().argmax(axis=1)] != values)}
        return losses if isinstance(self.family, Categorical) else super().compute_losses(values) | losses

    def to_frame(self, prob: float = 0.89) -> pd.DataFrame:
        """Each level's probability and its interval, and the most likely level."""
        tails, weights = np.array(get_tail_probabilities(prob)), get_draw_weights(draws := self.mixture.cdf_draws)

        def compute_bounds(linear: Array, _: slice, **parameters: Array) -> Array:
            by_level = self.family.compute_probabilities(linear, **parameters)
            return np.stack([compute_weighted_row_quantiles(values, weights, tails) for values in by_level], axis=1)

        bounds, columns = self.mixture.map_blocks(compute_bounds, draws=draws), {}
        for level, probabilities in self.probabilities.items():
            columns[f"P({level})"] = probabilities.to_numpy()
        for level, (lower, upper) in zip(self.family.levels, bounds.transpose(1, 2, 0), strict=True):
            columns |= {f"P({level}) lower": lower, f"P({level}) upper": upper}
        most_likely = np.array(self.family.levels, dtype=object)[self.probabilities.to_numpy().argmax(axis=1)]
        return pd.DataFrame(columns | {"most_likely": most_likely, "outside": self.outside}, self.index)

    def build_display(self) -> DisplayContent:
        title = f"Each level's probability, for {format_count(len(self), 'row')}"
        return DisplayContent(title, self.probabilities, ["to_frame() has their intervals.", *self.notes])
