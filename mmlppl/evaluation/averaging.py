"""The predictions of several models, averaged (PRML 3.4)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmlppl.arrays import Array, log_sum_exp
from mmlppl.core.prediction import Prediction, Spread, compute_median_spread, invert_discrete_cdf
from mmlppl.errors import require_probability


class AveragedPrediction(Prediction):
    """A mixture of the models' predictive distributions. Variance between models counts as epistemic."""

    def __init__(self, components: Sequence[Prediction], weights: Array) -> None:
        super().__init__(components[0].index, np.any([component.outside for component in components], axis=0))
        self.components, self.weights = components, weights / weights.sum()
        self.centre = "median" if any(component.centre == "median" for component in components) else "mean"
        self.band, self.columns, self.has_values = components[0].band, components[0].columns, components[0].has_values
        self.step, self.remarks = (
            components[0].step,
            tuple(dict.fromkeys(remark for component in components for remark in component.remarks)),
        )

    def encode_observations(self, y: Any) -> Any:
        return self.components[0].encode_observations(y)

    def _average_components(self, values: list[Array]) -> Array:
        return np.tensordot(self.weights, np.array(values), 1)

    def _compute_spread(self) -> Spread:
        mean = self._average_components([component.mean for component in self.components])
        aleatoric_var = self._average_components([component.spread.aleatoric_var for component in self.components])
        epistemic_var = self._average_components(
            [component.spread.epistemic_var + (component.mean - mean) ** 2 for component in self.components]
        )
        if self.centre == "median":
            return compute_median_spread(self.quantile, aleatoric_var / (aleatoric_var + epistemic_var))
        return Spread(mean, aleatoric_var, epistemic_var)

    def logpdf_at(self, values: Array, rows: Array) -> Array:
        return log_sum_exp(
            np.array([component.logpdf_at(values, rows) for component in self.components]).T + np.log(self.weights)
        )

    def cdf_at(self, values: Array, rows: Array) -> Array:
        return self._average_components([component.cdf_at(values, rows) for component in self.components])

    def quantile(self, prob: float) -> Array:
        quantiles = np.array([component.quantile(require_probability("prob", prob)) for component in self.components])
        if self.step:
            return self._find_discrete_quantile(prob, quantiles.min(axis=0), self.step)
        return self._find_continuous_quantile(prob, quantiles)

    def _find_discrete_quantile(self, prob: float, lower_bound: Array, step: float) -> Array:
        def compute_cdf(step_counts: Array, rows: Array) -> Array:
            return self.cdf_at(lower_bound[rows] + step_counts * step, rows)

        return lower_bound + step * invert_discrete_cdf(
            compute_cdf, prob, centre=np.zeros(len(lower_bound)), spread=np.zeros(len(lower_bound))
        )

    def _find_continuous_quantile(self, prob: float, quantiles: Array) -> Array:
        """A mixture's quantile lies between the minimum and maximum of its components' ``quantiles``."""
        from scipy.optimize.elementwise import find_root

        low, width = quantiles.min(axis=0).ravel(), np.ptp(quantiles, axis=0).ravel()

        def compute_cdf_error(fraction: Array, rows: Array) -> Array:
            rows = rows.astype(int)
            return self.cdf_at(low[rows] + fraction * width[rows], rows) - prob

        root = find_root(compute_cdf_error, (0.0, 1.0), args=(np.arange(len(low)),), tolerances={"xatol": 1e-10})
        # No bracket means that the models agree, or that rounding puts the quantile at one end.
        fraction = np.where(root.success, root.x, np.abs(root.f_bracket[1]) < np.abs(root.f_bracket[0]))
        return (low + width * fraction).reshape(quantiles.shape[1:])
