"""A family of probabilities or proportions under a link other than the logit."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from mmlppl.arrays import Array, softplus
from mmlppl.likelihoods.base import Distribution, Slopes
from mmlppl.likelihoods.links import LATENT_DISTRIBUTIONS
from mmlppl.likelihoods.wrapper import Wrapper

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


@dataclass(frozen=True, repr=False)
class Linked(Wrapper):
    link: str = field(default="probit", kw_only=True)  # type: ignore[misc]

    def _compute_log_odds(self, linear: Array) -> Array:
        return LATENT_DISTRIBUTIONS[self.link].compute_log_odds(linear)

    def distribution(self, linear: Array, **parameters: Any) -> Distribution:
        return self.base.distribution(self._compute_log_odds(linear), **parameters)

    def to_pymc(self, linear: TensorVariable, **parameters: Any) -> TensorVariable:
        log_cdf, log_sf = LATENT_DISTRIBUTIONS[self.link].build_log_tails(linear)
        return self.base.to_pymc(log_cdf - log_sf, **parameters)

    def log_density(self, y: Array, linear: Array, **parameters: Any) -> Array:
        return self.base.log_density(y, self._compute_log_odds(linear), **parameters)

    def moments(self, linear: Array, **parameters: Any) -> tuple[Array, Array]:
        return self.base.moments(self._compute_log_odds(linear), **parameters)

    def allows(self, y: Array, linear: Array, **parameters: Any) -> Array:
        return self.base.allows(y, linear, **parameters)

    def slopes(self, y: Array, linear: Array, **parameters: Any) -> Slopes:
        """By the chain rule. The second derivative of the link is left out of a row that it would make convex."""
        latent, log_odds = LATENT_DISTRIBUTIONS[self.link], self._compute_log_odds(linear)
        score, information = self.base.slopes(y, log_odds, **parameters)
        log_pdf, log_pdf_slope = latent.compute_log_pdf(linear)
        lower_hazard, upper_hazard = np.exp(log_pdf + softplus(-log_odds)), np.exp(log_pdf + softplus(log_odds))
        derivative = lower_hazard + upper_hazard
        expected = information * derivative**2
        observed = expected - score * derivative * (log_pdf_slope - lower_hazard + upper_hazard)
        return Slopes(score * derivative, np.where(observed > 0, observed, expected))
