"""A single-response regression with its posterior and its map from linear predictor to response."""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property, partial
from typing import cast

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.special import ndtri

from mmlppl.arrays import Array, Draws, select_draws
from mmlppl.core.solutions import Exact
from mmlppl.core.weighted import WeightedSolution
from mmlppl.errors import ModelError, require_not_none
from mmlppl.formulas.expression import format_node
from mmlppl.formulas.groups import Grouping
from mmlppl.inference.posterior import Posterior
from mmlppl.latent.gaussian_solution import GaussianSolution
from mmlppl.latent.inputs import build_parameters
from mmlppl.latent.multi_output import MultiOutputSolution, split_draws
from mmlppl.latent.specification import Specification
from mmlppl.likelihoods import Cox, Ordinal, Weibull
from mmlppl.likelihoods.links import LATENT_DISTRIBUTIONS, LINKS
from mmlppl.likelihoods.reparameterised import Labelled, Reparameterised
from mmlppl.likelihoods.zeros import ZeroModified
from mmlppl.terms import LinearPredictor
from mmlppl.terms.hyperparameters import has_uncertain_scales

PARTS = ("mean", "zero", "positive")
_LINK_NAMES = {
    "identity": "{}",
    "log": "log of the mean of {}",
    "logit": "log odds of {}",
    "probit": "probit of {}",
    "cloglog": "complementary log-log of {}",
}
_FAMILY_LINK_NAMES = {Ordinal: "latent score of {}", Weibull: "log scale of {}", Cox: "log relative hazard of {}"}


class Submodel:
    """``scale`` is ``"response"``, ``"link"``, ``"zero"`` or ``"positive"``. ``level`` selects a category, by index."""

    def __init__(
        self, posterior: Posterior, model: Specification, exact: Exact | None, scale: str, level: int | None = None
    ) -> None:
        self.posterior, self.model, self.exact, self.scale, self.level = posterior, model, exact, scale, level
        self.rows = posterior.problem.table
        self.gaussian = exact if isinstance(exact, GaussianSolution) else None

    @property
    def keys(self) -> dict[str, str]:
        """The columns that tell its rows of a result from those of the model's other submodels."""
        if self.level is not None:
            return {"category": cast(Labelled, self.model.likelihood).levels[self.level]}
        return {} if self.model.output is None else {"output": self.model.response.name}

    @property
    def predictors(self) -> list[LinearPredictor]:
        """Those that the quantity depends on."""
        return self.model.linear_predictors[: 1 if self.scale == "link" or self.mean_is_inverse_link else None]

    @property
    def groupings(self) -> list[Grouping]:
        return [grouping for predictor in self.predictors for grouping in predictor.groupings]

    @cached_property
    def draws(self) -> Draws:
        """The posterior draws, with their weights if they are weighted."""
        if isinstance(self.exact, WeightedSolution):
            return self.exact.nodes
        if self.model.output is None:
            return self.posterior.draws
        return split_draws(self.posterior.draws, self.model.output + 1)[-1]

    @property
    def is_transformed(self) -> bool:
        """Whether the quantity is a median because the response is transformed."""
        is_curved = any(step.growth != 1 for step in self.model.response.steps)
        return self.scale == "response" and is_curved and not self.model.hurdle

    @property
    def is_proportion(self) -> bool:
        return self.scale == "zero" or (self.scale != "link" and self.model.likelihood.link in LATENT_DISTRIBUTIONS)

    @property
    def is_probability(self) -> bool:
        return self.is_proportion and (self.model.likelihood.discrete or self.scale == "zero")

    @property
    def is_linear(self) -> bool:
        """Whether ``compute_expected`` is affine."""
        is_identity = self.model.likelihood.link == "identity" and self.mean_is_inverse_link and not self.is_transformed
        return self.scale == "link" or is_identity

    @cached_property
    def mean_is_inverse_link(self) -> bool:
        """False if the quantity also depends on the family's other parameters or predictors."""
        likelihood, linear = self.model.likelihood, np.array([[0.3], [1.1]])
        if isinstance(likelihood, ZeroModified | Reparameterised) or likelihood.statistic != "mean":
            return False
        if likelihood.has_noise:
            return True
        mean = self._compute_statistic([linear], select_draws(self.draws, np.arange(1)))
        return not np.isfinite(mean).all() or np.allclose(mean, LINKS[likelihood.link].inverse(linear))

    def _compute_statistic(self, linears: Sequence[Array], draws: Draws) -> Array:
        """``linears`` has the value of each linear predictor."""
        (linear, *others), model, likelihood = linears, self.model, self.model.likelihood
        parameters = build_parameters(model, draws, others) | ({"trials": np.ones(1)} if likelihood.has_trials else {})
        if isinstance(likelihood, Labelled):
            values = np.full((len(linear), 1), likelihood.values[require_not_none(self.level)])
            return np.exp(likelihood.log_density(values, linear, **parameters))
        if not isinstance(likelihood, ZeroModified):
            return likelihood.moments(linear, **parameters)[0]
        compute_positive_probability = partial(likelihood.compute_positive_probability, linear, **parameters)
        if self.scale == "zero":
            return 1 - compute_positive_probability()
        mean, variance = likelihood.moments(linear, **parameters)
        if likelihood.has_noise:  # the lognormal's mean
            rate = np.diff(np.log(model.response.to_observed(np.array([0.0, 1.0]))))
            mean = model.response.to_observed(mean + rate * variance / model.design.learnt.typical_weight / 2)
            return mean if self.scale == "positive" else mean * compute_positive_probability()
        return mean / compute_positive_probability() if self.scale == "positive" else mean

    def apply_inverse_link(self, linear: Array) -> Array:
        """Map the linear predictor to ``self.scale``."""
        if self.scale == "link":
            return linear
        with np.errstate(over="ignore"):
            return self.model.response.to_observed(LINKS[self.model.likelihood.link].inverse(linear))

    def compute_expected(self, linears: Sequence[Array], draws: Draws, variances: Mapping[int, Array] = {}) -> Array:
        """Map the values of ``predictors``, rows by draws, to ``self.scale``.

        ``variances`` has that of the group effects to integrate over, by the predictor's index. Symmetric effects do
        not change a median.
        """
        is_median = self.is_transformed or self.model.likelihood.statistic == "median"
        variances = {} if is_median else variances
        if self.scale == "link" or (self.mean_is_inverse_link and (not variances or self.model.response.steps)):
            return self.apply_inverse_link(linears[0])
        with np.errstate(over="ignore", divide="ignore"):
            if self.mean_is_inverse_link:
                return LINKS[self.model.likelihood.link].integrate_inverse(linears[0], variances[0])
            total = np.zeros(linears[0].shape)
            for node, weight in zip(*build_normal_rule(len(variances)), strict=True):
                shifts = {index: step * np.sqrt(variances[index]) for index, step in zip(variances, node, strict=True)}
                shifted = [linear + shifts.get(index, 0.0) for index, linear in enumerate(linears)]
                total += weight * self._compute_statistic(shifted, draws)
        return total

    @cached_property
    def tail_power(self) -> float | None:
        """The order below which the linear predictor's moments exist, or None if its tails are Gaussian."""
        if self.gaussian is not None:
            predictive = self.gaussian.predictive_tail_power
            return None if predictive is None else self.gaussian.coefficient_tail_power
        return np.inf if has_uncertain_scales(self.draws) or self.model.likelihood.heavy_tailed else None

    @property
    def moment_order(self) -> float:
        """The order below which the moments of ``compute_expected`` exist."""
        growth = self.model.response.growth if self.scale in ("response", "positive") else 1.0
        if np.isnan(growth):
            return 0.0
        if self.tail_power is None:
            return np.inf
        return 0.0 if np.isinf(growth) else self.tail_power / growth

    @property
    def quantity(self) -> str:
        """A label for the value of ``compute_expected``."""
        model, likelihood = self.model, self.model.likelihood
        name, outcomes = model.response.name, model.design.learnt.outcomes
        if outcomes and outcomes != ("0", "1"):
            name = f"{name} = {outcomes[1]}"
        if likelihood.has_trials:
            name = f"{name} per trial"
        if self.scale == "link":
            template = _FAMILY_LINK_NAMES.get(type(likelihood), _LINK_NAMES[likelihood.link])
            return template.format(format_node(model.response.modelled) if model.response.steps else name)
        if self.scale != "response":
            return f"probability that {name} is 0" if self.scale == "zero" else f"mean positive {name}"
        statistic = "median" if self.is_transformed else likelihood.statistic
        return f"{'probability of' if self.is_probability else statistic} {name}"


@cache
def build_normal_rule(dimension: int) -> tuple[Array, Array]:
    """Return nodes and weights for an average over independent standard normal values."""
    if dimension > 2:
        from scipy.stats import qmc

        nodes = ndtri(qmc.Sobol(dimension, rng=0).random(64))
        return np.vstack([nodes, -nodes]) / np.sqrt(np.mean(nodes**2, axis=0)), np.full(128, 1 / 128)
    nodes, weights = hermegauss(21 if dimension == 1 else 10)
    indices = np.array(list(np.ndindex(*[len(nodes)] * dimension)), dtype=int)
    return nodes[indices], (weights / weights.sum())[indices].prod(axis=1)


def build_submodels(posterior: Posterior, scale: str = "response") -> list[Submodel]:
    """Return one submodel per response, or per category."""
    model, exact = getattr(getattr(posterior, "problem", None), "model", None), getattr(posterior, "exact", None)
    if not isinstance(model, Specification):
        kind = "a PyMC model" if model is None else type(model).__name__
        raise ModelError(f"This needs a Regression, which has predictors and a response, not {kind}.")
    if scale in PARTS and not isinstance(model.likelihood, ZeroModified):
        raise ModelError(f"part={scale!r} needs a model with zero_inflation= or hurdle=.")
    if isinstance(model.likelihood, Labelled) and scale != "link":
        return [Submodel(posterior, model, exact, scale, level) for level in range(len(model.likelihood.levels))]
    if not model.outputs:
        return [Submodel(posterior, model, exact, scale)]
    parts = exact.parts if isinstance(exact, MultiOutputSolution) else [None] * len(model.outputs)
    return [Submodel(posterior, output, part, scale) for output, part in zip(model.outputs, parts, strict=True)]
