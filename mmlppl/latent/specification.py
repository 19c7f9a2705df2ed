"""A regression's fields, and the structure that they imply once the model is resolved."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from mmlppl.core.base import Model
from mmlppl.errors import ModelError
from mmlppl.formulas.correlation import Correlation
from mmlppl.formulas.design import Design, Learnt, unwrap_factor
from mmlppl.formulas.formula import Formula, parse_formula
from mmlppl.formulas.groups import Grouping, iter_groupings
from mmlppl.formulas.response import Response
from mmlppl.likelihoods import FAMILIES, Categorical, Likelihood, Ordinal, Rounded
from mmlppl.likelihoods.censored import Censored
from mmlppl.likelihoods.linked import Linked
from mmlppl.likelihoods.reparameterised import Labelled, Reparameterised
from mmlppl.likelihoods.zeros import Hurdle, ZeroInflated
from mmlppl.priors import AtMeans, CoefficientPrior, HeavyTailed, InterceptPrior, Scale
from mmlppl.tables.reading import Data, coerce_table
from mmlppl.tables.table import Table, align_column_names
from mmlppl.terms import LinearPredictor
from mmlppl.terms.correlations import Autoregressive, NoiseStructure, Unstructured

ZERO_ARGUMENTS = ("zero_inflation", "hurdle")
_ZERO_SD_PRIOR = HeavyTailed(1.5, 7)
"""For the smooths and groups in the log odds of a zero, as in a logistic regression."""
_TITLE_OPTIONS = ("link", "weights", "se", "event", "entry", "censor_at", "correlation")


@dataclass(frozen=True, repr=False)
class Specification(Model):
    formula: str
    prior: CoefficientPrior | None = None
    intercept: InterceptPrior | None = None
    noise: Any = None
    _: KW_ONLY
    family: str | Likelihood = "gaussian"
    link: str | None = None
    dispersion: str | None = None
    zero_inflation: str | None = None
    hurdle: str | None = None
    event: str | None = None
    entry: str | None = None
    censor_at: tuple[float | None, float | None] | None = None
    trials: str | None = None
    weights: str | None = None
    se: str | None = None
    correlation: str | None = None
    noise_corr: float | None = None
    rounded: float | None = None
    term_priors: Mapping[str, CoefficientPrior] | None = field(default=None, hash=False)
    group_sd: Scale | HeavyTailed | None = None
    smooth_sd: HeavyTailed | None = None
    gp_sd: Scale | None = None
    noise_prior: HeavyTailed | None = None
    dispersion_prior: HeavyTailed | None = None
    zero_prior: CoefficientPrior | None = None
    typical_noise: Scale | None = None
    functions: Mapping[str, Callable[..., Any]] | None = field(default=None, hash=False, repr=False)
    learnt: Learnt | None = field(default=None, compare=False, repr=False)
    """The bases, levels and standardisation that a resolved model took from its training rows."""
    outputs: tuple[Self, ...] | None = None
    """Once resolved, a model with several outputs holds each one's own model here."""
    output: int | None = None

    @property
    def title(self) -> str:
        names = (name for name, family in FAMILIES.items() if type(family) is type(self.base_likelihood))
        family = next(names) if isinstance(self.family, str | Reparameterised) else type(self.family).__name__
        extras = [family] * (self.family != type(self).family)
        extras += [f"{name} {formula}" for name, formula in self.auxiliary_formulas.items()]
        extras += [f"{name} {value}" for name in _TITLE_OPTIONS if (value := getattr(self, name)) is not None]
        return ", ".join([self.formula, *extras])

    @property
    def base_likelihood(self) -> Likelihood:
        """The family alone, without any other link or a model of the zeros."""
        return FAMILIES[self.family] if isinstance(self.family, str) else self.family

    @cached_property
    def likelihood(self) -> Likelihood:
        likelihood = self.base_likelihood
        if self.link is not None and self.link != likelihood.link:
            likelihood = (
                likelihood.with_link(self.link)
                if isinstance(likelihood, Ordinal)
                else Linked(likelihood, link=self.link)
            )
        if self.hurdle is not None:
            return Hurdle(likelihood, -np.inf if likelihood.has_noise else 0.0)
        return likelihood if self.zero_inflation is None else ZeroInflated(likelihood)

    @cached_property
    def recorded(self) -> Likelihood:
        """The likelihood of the values as they were recorded."""
        likelihood = self.likelihood if self.rounded is None else Rounded(self.likelihood)
        return Censored(likelihood) if self.is_censored else likelihood

    @property
    def is_censored(self) -> bool:
        return any(value is not None for value in (self.event, self.entry, self.censor_at))

    @property
    def can_separate(self) -> bool:
        """Whether some rows may raise the likelihood without bound as a coefficient of the mean grows."""
        return self.is_censored or (self.likelihood.discrete and self.likelihood.link != "identity")

    @property
    def noise_formula(self) -> str | None:
        return self.noise if isinstance(self.noise, str) and "~" in self.noise else None

    @property
    def auxiliary_formulas(self) -> dict[str, str]:
        """By argument."""
        formulas = {"noise": self.noise_formula} | {
            name: getattr(self, name) for name in ("dispersion", *ZERO_ARGUMENTS)
        }
        return {name: formula for name, formula in formulas.items() if formula is not None}

    @property
    def noise_scale(self) -> Scale | None:
        """A typical row's noise sd, or its prior. It is 1 in a family that has no noise."""
        if not self.likelihood.has_noise or self.se is not None:
            return 1.0
        return self.typical_noise if self.noise_formula else (self.prior and self.prior.noise) or self.noise

    @property
    def is_conjugate(self) -> bool:
        """Whether the noise is Gaussian, independent and even, so that the rows reduce to a small factor."""
        return self.recorded.conjugate and not self.auxiliary_formulas and self.correlation is None

    @property
    def has_gaussian_noise(self) -> bool:
        """Whether it is Gaussian given the hyperparameters."""
        return self.is_conjugate or self.correlation is not None

    @property
    def noise_structure(self) -> NoiseStructure | None:
        if (state := self.design.learnt.states.get("correlation")) is None:
            return None
        return (
            Unstructured(tuple(state["levels"]))
            if "levels" in state
            else Autoregressive(state["is_regular"], self.noise_corr)
        )

    @cached_property
    def design(self) -> Design:
        if self.learnt is None:
            raise ModelError("This model has not seen any rows yet. Use fit(model, data).model.")
        return Design(self.learnt, self.functions or {})

    @cached_property
    def groupings(self) -> list[Grouping]:
        """Those of the mean."""
        return list(iter_groupings(self.design))

    @cached_property
    def linear_predictors(self) -> list[LinearPredictor]:
        """The mean's, and then the auxiliary ones."""
        family, priors = self.base_likelihood, (self.prior, self.smooth_sd, self.group_sd, self.intercept)
        mean = LinearPredictor(self.design, self.groupings, *priors, self.term_priors or {}, gp_sd=self.gp_sd)
        predictors = [mean._replace(is_reported=not isinstance(family, Reparameterised))]
        for name, state in self.design.learnt.auxiliary.items():
            design = Design(state, self.functions or {})
            groupings, intercept = list(iter_groupings(design)), state.intercept and AtMeans(*state.intercept)
            if name in ZERO_ARGUMENTS:
                predictor = LinearPredictor(
                    design,
                    groupings,
                    self.zero_prior,
                    _ZERO_SD_PRIOR,
                    _ZERO_SD_PRIOR,
                    intercept,
                    gp_sd=_ZERO_SD_PRIOR.sd_prior,
                )
            elif name in self.auxiliary_formulas:
                prior, parameter = (
                    getattr(self, f"{name}_prior"),
                    "noise_sd" if name == "noise" else family.dispersion_parameter,
                )
                predictor = LinearPredictor(
                    design, groupings, prior, prior, prior, parameter=parameter, gp_sd=prior and prior.sd_prior
                )
                if self.correlation and prior:
                    predictor = predictor._replace(prior=None, hyperparameter_sd=prior.scale)
            else:
                predictor = predictors[0]._replace(design=design, groupings=groupings, intercept=intercept)
            predictors.append(predictor._replace(name=name))
        if isinstance(family, Categorical):
            factors = zip(predictors, family.offset_factors, strict=False)  # the others are added with the defaults
            return [predictor._replace(offset_factor=float(factor)) for predictor, factor in factors]
        return predictors

    @property
    def designs(self) -> list[Design]:
        """Of each linear predictor and each grouping's columns."""
        predictors = self.linear_predictors
        by_group = [
            design for predictor in predictors for grouping in predictor.groupings for design in grouping.designs
        ]
        return [predictor.design for predictor in predictors] + by_group

    @cached_property
    def response(self) -> Response:
        return self.build_response(self.design, Table(pd.DataFrame()))

    def build_response(self, design: Design, table: Table, index: int | None = None) -> Response:
        """Only a family with noise has a response to transform. Any other explains the expression as it stands."""
        node = design.formula.responses[(self.output or 0) if index is None else index]
        if isinstance(self.base_likelihood, Labelled):
            node = unwrap_factor(node)
        return (
            Response.from_expression(node, design.create_evaluator(table))
            if self.likelihood.has_noise
            else Response(node, node, ())
        )

    @property
    def predictors(self) -> list[str]:
        """The columns that a resolved model's formulas read."""
        formulas = (predictor.design.formula for predictor in self.linear_predictors)
        return list(dict.fromkeys(name for formula in formulas for name in formula.predictors))

    @property
    def row_columns(self) -> list[str]:
        names = [self.weights, self.se, self.trials, self.event, self.entry]
        if self.correlation is not None:
            correlation = Correlation.from_text(self.correlation)
            names += [correlation.time, *correlation.by]
        return [name for name in names if name is not None]

    @property
    def weight_column(self) -> str | None:
        """The column that each row's noise variance follows."""
        return self.weights or self.se

    def list_dot_columns(self, table: Table) -> list[str]:
        return [name for name in align_column_names(table.names, self.row_columns) if name not in self.row_columns]

    def parse_formula(self, table: Table) -> Formula:
        return parse_formula(self.formula, self.functions or {}, self.list_dot_columns(table))

    def list_required_columns(self, table: Table) -> list[str]:
        if self.learnt is not None:
            return list(dict.fromkeys([*self.design.formula.columns, *self.predictors, *self.row_columns]))
        auxiliary = (parse_formula(formula, self.functions or {}) for formula in self.auxiliary_formulas.values())
        formulas = [self.parse_formula(table), *auxiliary]
        table.require_columns([name for formula in formulas for name in formula.mentioned] + self.row_columns)
        return list(dict.fromkeys([*(name for formula in formulas for name in formula.columns), *self.row_columns]))

    def design_matrix(self, data: Data) -> pd.DataFrame:
        """The design as a DataFrame, for a resolved model. It is what ``to_pymc`` holds as ``X``."""
        table = self.design.validate_table(coerce_table(data))
        return pd.DataFrame(self.design.build_matrix(table, moved=False), table.frame.index, self.design.labels)

    def with_design(self, design: Design, **changes: Any) -> Self:
        model = replace(self, learnt=design.learnt, **changes)
        vars(model)["design"] = design  # avoids a second parse
        return model

    def with_states(self, states: Mapping[str, Mapping[str, Any]], **changes: Any) -> Self:
        """``states`` has changes to what each predictor has learnt, by the predictor's name."""
        learnt = self.design.learnt
        auxiliary = {name: replace(state, **states.get(name, {})) for name, state in learnt.auxiliary.items()}
        return self.with_design(
            self.design.with_state(replace(learnt, auxiliary=auxiliary, **states.get("", {}))), **changes
        )

    def __getstate__(self) -> dict[str, Any]:
        cached = ("design", "linear_predictors", "groupings", "response", "likelihood", "recorded")
        return {name: value for name, value in vars(self).items() if name not in cached}
