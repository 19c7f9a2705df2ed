"""The model to try next, as code that runs with ``import mmlppl as mp`` and a DataFrame named ``data``."""

import json
from dataclasses import dataclass, replace
from typing import Self

from mmlppl.formulas.expression import format_node
from mmlppl.latent.specification import Specification
from mmlppl.likelihoods import FAMILIES, Likelihood

_STRING_OPTIONS = ("link", "trials", "weights", "se", "event", "entry", "correlation")


def format_literal(value: str) -> str:
    return repr(value) if '"' in value else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class NextModel:
    """A model's structure with default priors, since one model's priors seldom suit another. Methods return copies."""

    response: str
    terms: str
    options: dict[str, str]
    """The source code of each keyword argument."""
    data: str = "data"
    drops_missing: bool = False
    link: str = "identity"
    offsets: tuple[str, ...] = ()

    @classmethod
    def from_declaration(cls, model: Specification) -> Self:
        options = {"family": _format_family(model.base_likelihood)}
        string_options = model.auxiliary_formulas | {name: getattr(model, name) for name in _STRING_OPTIONS}
        options |= {name: format_literal(value) for name, value in string_options.items() if value is not None}
        numeric_options = {"noise": model.noise, "rounded": model.rounded}
        options |= {name: f"{value:.12g}" for name, value in numeric_options.items() if isinstance(value, float)}
        if model.censor_at:
            options["censor_at"] = repr(model.censor_at)
        if model.functions:
            entries = (f"{format_literal(name)}: {name}" for name in model.functions)
            options["functions"] = "{" + ", ".join(entries) + "}"
        responses, terms = _split_formula(model.formula)
        if model.output is not None:
            responses = format_node(model.response.modelled)
            if "." in terms.split():  # otherwise the dot would expand to the other responses
                terms = " + ".join(":".join(term) or "1" for term in model.design.formula.terms)
        offsets = tuple(map(format_node, model.design.formula.offsets))
        return cls(responses, terms, options, link=model.likelihood.link, offsets=offsets)

    def add_term(self, term: str) -> Self:
        return self.replace_terms(term if self.terms == "1" else f"{self.terms} + {term}")

    def replace_terms(self, terms: str) -> Self:
        return replace(self, terms=terms)

    def replace_data(self, data: str) -> Self:
        return replace(self, data=data)

    def replace_options(self, **options: str | None) -> Self:
        """``None`` removes an option."""
        return replace(self, options={name: code for name, code in (self.options | options).items() if code})

    def replace_family(self, family: str, response: str | None = None) -> Self:
        """Also remove the options that ``family`` rejects, and the offsets if the predictor's scale changes."""
        model = replace(self, response=response or self.response, link=FAMILIES[family].link)
        if model.predictor_scale != self.predictor_scale:
            subtracted_offsets = "".join(f" - offset({offset})" for offset in self.offsets)
            model = replace(model, terms=self.terms + subtracted_offsets, offsets=())
        model = model.replace_options(family=format_literal(family), trials=None, dispersion=None, link=None)
        if FAMILIES[family].has_noise and not model.response.startswith("log("):
            model = model.replace_options(hurdle=None)
        if not FAMILIES[family].conjugate:
            model = model.replace_options(correlation=None)
        if not FAMILIES[family].discrete:
            model = model.replace_options(zero_inflation=None)
        return (
            model
            if FAMILIES[family].has_noise
            else model.replace_options(noise=None, weights=None, se=None, rounded=None)
        )

    @property
    def predictor_scale(self) -> str:
        """The scale on which the terms are additive."""
        return "log" if self.response.startswith(("log(", "log1p(")) else self.link

    def __str__(self) -> str:
        keywords = [f"{name}={code}" for name, code in self.options.items() if (name, code) != ("family", '"gaussian"')]
        arguments = ", ".join([format_literal(f"{self.response} ~ {self.terms}"), *keywords])
        missing = ', missing="drop"' * self.drops_missing
        return f"mp.fit(mp.Regression({arguments}), {self.data}{missing})"


def make_unique_name(name: str, existing_names: list[str]) -> str:
    return make_unique_name(f"{name}_", existing_names) if name in existing_names else name


def _split_formula(formula: str) -> tuple[str, str]:
    """Split at the ~. One between backticks is part of a column name."""
    index = next(i for i, character in enumerate(formula) if character == "~" and formula.count("`", 0, i) % 2 == 0)
    return formula[:index].strip(), " ".join(formula[index + 1 :].strip().splitlines())


def _format_family(likelihood: Likelihood) -> str:
    for name, default in FAMILIES.items():
        if type(likelihood) is type(default):
            if all(not isinstance(value, float) for value in likelihood.parameters.values()):
                return format_literal(name)
            return f"mp.likelihoods.{likelihood!r}"
    return f"{type(likelihood).__name__}()"
