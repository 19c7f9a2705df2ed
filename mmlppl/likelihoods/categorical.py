"""Categories with no order: the multinomial logit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mmlppl.arrays import Array, Draws, log_sum_exp
from mmlppl.likelihoods.base import Derivatives, Slopes, sum_logs
from mmlppl.likelihoods.reparameterised import Coords, Labelled

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


@dataclass(frozen=True, repr=False)
class Categorical(Labelled):
    """P(y = level j) ∝ exp(logit j). Each linear predictor is one contrast of the logits, and has the whole formula.

    ``coef`` is always against the level at the index ``reference``. If ``is_sequential``, the priors are not: a
    contrast is then of a level against all the more frequent ones, and these are uncorrelated in a fit with no terms.
    """

    reference: int = 0
    is_sequential: bool = True

    link: ClassVar[str] = "logit"

    @property
    def _others(self) -> list[int]:
        return [index for index in range(len(self.levels)) if index != self.reference]

    @cached_property
    def _contrasts(self) -> Array:
        """From the logits to the predictors."""
        identity, shares = np.eye(len(self.levels)), np.array(self.shares)
        if not self.is_sequential:
            return identity[self._others] - identity[self.reference]
        order = sorted(range(len(shares)), key=lambda index: (-shares[index], self.levels[index]))
        earlier = np.cumsum(identity[order] * shares, axis=0)[:-1]
        return identity[order[1:]] - earlier / earlier.sum(axis=1, keepdims=True)

    @cached_property
    def _logit_loadings(self) -> Array:
        """From the predictors to the logits, of which the reference's is zero."""
        return np.insert(np.linalg.inv(self._contrasts[:, self._others]), self.reference, 0, axis=0)

    @property
    def predictor_names(self) -> list[str]:
        """Those after the first."""
        return [f"contrast_{number}" for number in range(2, len(self.levels))]

    @property
    def offset_factors(self) -> Array:
        """An offset adds to each level's log odds against the reference."""
        return -self._contrasts[:, self.reference]

    @property
    def null_predictors(self) -> Array:
        return self._contrasts @ np.log(self.shares)

    def describe_contrasts(self) -> list[str]:
        labels = np.array([repr(level) for level in self.levels])
        return [f"{labels[row > 0][0]} against {' and '.join(labels[row < 0])}" for row in self._contrasts]

    def list_variables(self, terms: list[str]) -> dict[str, Coords]:
        return {"coef": {"category": [self.levels[index] for index in self._others], "term": terms}}

    def build_variables(self, coefs: Sequence[Any], ancillary: None) -> dict[str, Any]:
        pairs = zip(coefs, self._logit_loadings[self._others].T, strict=True)
        return {"coef": sum(coef[..., None, :] * loadings[:, None] for coef, loadings in pairs)}

    def invert_variables(self, draws: Draws) -> tuple[list[Array], None]:
        return list(np.einsum("kj,djt->kdt", self._contrasts[:, self._others], draws["coef"])), None

    def to_pymc(self, linear: TensorVariable, **contrasts: TensorVariable) -> TensorVariable:
        import pymc as pm
        import pytensor.tensor as pt

        predictors = pt.stack([linear, *(contrasts[name] for name in self.predictor_names)], axis=1)
        return pm.Categorical.dist(logit_p=predictors @ self._logit_loadings.T)

    def _compute_logits(self, linear: Array, contrasts: dict[str, Array]) -> Array:
        predictors = np.array(np.broadcast_arrays(linear, *(contrasts[name] for name in self.predictor_names)))
        return np.tensordot(self._logit_loadings.astype(linear.dtype), predictors, 1)

    def compute_probabilities(self, linear: Array, **contrasts: Array) -> Array:
        logits = self._compute_logits(linear, contrasts)
        weights = np.exp(logits - logits.max(axis=0))
        return weights / weights.sum(axis=0)

    def log_density(self, y: Array, linear: Array, **contrasts: Array) -> Array:
        logits = self._compute_logits(linear, contrasts)
        observed = logits[self.get_codes(y), np.arange(len(y))]
        if logits.max(initial=0) > 80:
            return observed - log_sum_exp(logits, axis=0)
        return observed - np.log(np.exp(logits, out=logits).sum(axis=0))

    def total_log_density(self, y: Array, linear: Array, **contrasts: Any) -> Array:
        predictors = np.array([linear, *(contrasts[name] for name in self.predictor_names)])
        odds = np.tensordot(self._logit_loadings[self._others], predictors, 1)
        observed = self._logit_loadings[self.get_codes(y)].T.ravel() @ predictors.reshape(-1, linear.shape[1])
        total = observed - sum_logs(np.exp(odds, out=odds).sum(axis=0, initial=1))
        return total if np.isfinite(total).all() else super().total_log_density(y, linear, **contrasts)

    def compute_derivatives(self, y: Array, linear: Array, names: Sequence[str], **contrasts: Array) -> Derivatives:
        """Measured from the observed level, so that a probability near 1 loses no digits."""
        probabilities, loadings = self.compute_probabilities(linear, **contrasts), self._logit_loadings
        differences = loadings[self.get_codes(y)].T[:, None] - loadings.T[..., None]
        scores = np.einsum("kjn,jn...->kn...", differences, probabilities)
        products = np.einsum("kjn,ljn,jn...->kln...", differences, differences, probabilities)
        return Derivatives(scores, products - scores[:, None] * scores)

    def slopes(self, y: Array, linear: Array, **contrasts: Array) -> Slopes:
        scores, information = self.compute_derivatives(y, linear, self.predictor_names, **contrasts)
        return Slopes(scores[0], information[0, 0])
