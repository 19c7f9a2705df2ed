"""The response under a model with no terms. The default priors take their units from it."""

from functools import cached_property

import numpy as np
from scipy.special import logit

from mmlppl.arrays import Array
from mmlppl.errors import DataError
from mmlppl.formulas.design import Design
from mmlppl.latent.inputs import read_row_column
from mmlppl.latent.recording import read_sides
from mmlppl.latent.specification import Specification
from mmlppl.latent.summary import Summary
from mmlppl.likelihoods import Categorical
from mmlppl.likelihoods.links import LATENT_DISTRIBUTIONS, LINKS
from mmlppl.likelihoods.reparameterised import Labelled, Reparameterised
from mmlppl.likelihoods.zeros import ZeroModified
from mmlppl.tables.table import Table


class NullFit:
    def __init__(self, model: Specification, design: Design, table: Table, summary: Summary) -> None:
        self.model, self.design, self.table, self.likelihood = model, design, table, model.likelihood
        self.response, observed = model.build_response(design, table), summary.observed[model.output or 0]
        self.trials = read_row_column(model, table, "trials")
        self.sample_size = summary.factor.row_count if self.trials is None else max(float(self.trials.sum()), 1.0)
        self.row_count, self.is_uncensored = len(observed), read_sides(model, observed, table) == 0
        has_zero_model = isinstance(self.likelihood, ZeroModified)
        self.zero_count = np.count_nonzero(observed == 0) if has_zero_model else 0
        self._rows = observed != 0 if 0 < self.zero_count < len(observed) else slice(None)
        self.observed = observed[self._rows]
        """Under a model of the zeros, the positive values."""

    @cached_property
    def offset(self) -> Array:
        return (np.zeros(self.row_count) + self.design.compute_offset(self.table))[self._rows]

    @cached_property
    def _targets(self) -> Array:
        modelled = self.response.to_model(self.observed)[0]
        return modelled - self.offset if self.design.formula.offsets else modelled

    @cached_property
    def intercept(self) -> float:
        link, discrete = self.likelihood.link, self.likelihood.discrete
        if isinstance(self.likelihood, Reparameterised):
            return self._null_predictors[0]
        if link == "identity":
            return float(self._targets.mean())
        size = self.sample_size - self.zero_count if self.trials is None else max(self.trials[self._rows].sum(), 1)
        mean = (self.observed.sum() + discrete / 2) / (size + discrete)
        typical_offset = np.log(np.mean(np.exp(self.offset))) if link == "log" else np.mean(self.offset)
        return float(LINKS[link].forward(mean) - typical_offset)

    @property
    def _null_predictors(self) -> list[float]:
        factors = getattr(self.likelihood, "offset_factors", 1.0)
        return (self.likelihood.null_predictors - factors * self.offset.mean()).tolist()  # type: ignore[attr-defined]

    @cached_property
    def auxiliary_intercepts(self) -> dict[str, float]:
        """Of the predictors whose intercept is not a hyperparameter."""
        if isinstance(likelihood := self.likelihood, Categorical):
            return dict(zip(likelihood.predictor_names, self._null_predictors[1:], strict=True))
        if not isinstance(likelihood, ZeroModified):
            return {}
        design = Design(self.design.learnt.auxiliary[likelihood.predictor], self.design.functions)
        # As a first guess, half the zeros are structural.
        share = (self.zero_count + 0.5) / (self.row_count + 1) / (1 if self.model.hurdle else 2)
        return {likelihood.predictor: float(logit(share) - np.mean(design.compute_offset(self.table)))}

    @property
    def link_unit(self) -> float:
        """The size of an effect that is large but plausible."""
        return self.sd if self.likelihood.link == "identity" else 1.0

    @cached_property
    def sd(self) -> float:
        """Of the response on the link's scale. Under a log or logit link it is at most 1."""
        likelihood = self.likelihood
        if likelihood.link == "identity":
            if np.ptp(self._targets) == 0:
                raise DataError(
                    f"{self.response.name} is {self.observed[0]:g} in every row, so the default priors have no spread "
                    "to follow. Give more rows, or explicit priors such as prior=Gaussian(sd=1), noise=1."
                )
            # Censoring hides part of the spread.
            return float(
                self._targets.std(ddof=1) / (max(self.is_uncensored.mean(), 0.1) if self.model.is_censored else 1)
            )
        if isinstance(likelihood, Reparameterised) or (likelihood.discrete and likelihood.link in LATENT_DISTRIBUTIONS):
            return 1.0
        if self.model.is_censored:
            return 1.0
        with np.errstate(all="ignore"):
            variance = np.var(LINKS[likelihood.link].forward(self.observed + likelihood.discrete / 2) - self.offset)
            variance = max(variance, 1 / self.observed.mean()) if likelihood.discrete else variance
        return float(np.sqrt(np.fmin(variance or 1.0, 1.0)))

    @property
    def event_count(self) -> float:
        """The total count, that of the rarer outcomes, or that of the uncensored rows."""
        if isinstance(self.likelihood, Labelled):
            return self.row_count * (1 - max(self.likelihood.shares)) / len(self.likelihood.null_predictors)
        if not self.likelihood.discrete:
            return float(self.is_uncensored.sum())
        total = float(self.observed.sum())
        return min(total, self.sample_size - total) if self.likelihood.link in LATENT_DISTRIBUTIONS else total
