"""A resolved regression with its prior made wider or narrower, for ``sensitivity``."""

from collections.abc import Container
from dataclasses import replace

import numpy as np

from mmlppl.core.base import Model
from mmlppl.errors import ModelError, require_not_none
from mmlppl.formulas.standardise import StandardTerm, build_standard_terms
from mmlppl.latent.specification import Specification
from mmlppl.priors import CoefficientPrior
from mmlppl.priors.scales import widen_scale
from mmlppl.terms.coverage import assign_roles


def widen_priors[Resolved: Specification](model: Resolved, factor: float, beyond: Model | None) -> Resolved:
    """Multiply the priors' scales by ``factor``. With ``beyond``, only for the terms and effects that it lacks."""
    if beyond is None:
        names = [name for name in ("prior", "group_sd", "smooth_sd", "gp_sd") if getattr(model, name) is not None]
        names = [name for name in names if not isinstance(getattr(model, name), float)]
        changes = {name: widen_scale(getattr(model, name), factor) for name in names}
        if model.term_priors:
            changes["term_priors"] = _widen_named_terms(model, factor, model.term_priors)
        return model.with_design(model.design, **changes) if changes else model
    if not isinstance(beyond, Specification):
        raise ModelError(f"{type(beyond).__name__} is not a regression, so it shares no terms with {model.title}.")
    return _widen_fixed_terms(_widen_random_terms(model, factor, beyond), factor, beyond)


def _list_random_terms(model: Specification) -> list[str]:
    return [*model.design.smooths, *(label for grouping in model.groupings for label in grouping.sd_labels)]


def _widen_random_terms[Resolved: Specification](model: Resolved, factor: float, beyond: Specification) -> Resolved:
    learnt, extra = model.design.learnt, set(_list_random_terms(model)) - set(_list_random_terms(beyond))
    if isinstance(model.group_sd, float):  # a known sd is not a prior
        extra &= set(model.design.smooths)
    if not extra:
        return model
    widths = learnt.widths | {name: factor * learnt.widths.get(name, 1.0) for name in sorted(extra)}
    return model.with_design(model.design.with_state(replace(learnt, widths=widths)))


def _widen_fixed_terms[Resolved: Specification](model: Resolved, factor: float, beyond: Specification) -> Resolved:
    design, prior, shared_labels = model.design, model.prior, {"Intercept", *beyond.design.labels}
    if model.term_priors:
        extra = [name for name in model.term_priors if not len(beyond.design.find_term_columns(name))]
        model = model.with_design(design, term_priors=_widen_named_terms(model, factor, extra)) if extra else model
    if prior is None:
        return model
    if prior.standardises:
        return _widen_standard_terms(model, factor, build_standard_terms(beyond.design, prior.splits_cells))
    labels = design.labels[model.intercept is not None : design.term_width]
    factors = np.array([1.0 if label in shared_labels else factor for label in labels])
    return model if (factors == 1).all() else model.with_design(design, prior=prior.scale_coefficients(factors))


def _widen_named_terms(model: Specification, factor: float, names: Container[str]) -> dict[str, CoefficientPrior]:
    return {
        name: prior.widened(factor) if name in names else prior for name, prior in (model.term_priors or {}).items()
    }


def _widen_standard_terms[Resolved: Specification](
    model: Resolved, factor: float, shared_terms: list[StandardTerm]
) -> Resolved:
    design, roles = model.design, assign_roles(model.linear_predictors[0])
    shared_names, sizes = {term.name for term in shared_terms}, [term.size for term, _ in roles]
    is_extra = np.repeat([term.name not in shared_names and role != "named" for term, role in roles], sizes)
    if factor == 1 or not is_extra.any():
        return model
    root = design.learnt.information_root if require_not_none(model.prior).uses_information else None
    if root is not None:
        # The terms are correlated, so widen the extra ones' distribution given the shared ones.
        is_covered = np.repeat([role == "fixed" for _, role in roles], sizes)
        shared_axes = np.linalg.qr(root[~is_extra[is_covered]].T)[0]
        root, is_extra = factor * root + (1 - factor) * (root @ shared_axes) @ shared_axes.T, is_extra & ~is_covered
    directions = design.directions * np.where(is_extra, factor, 1)
    return model.with_design(design.with_state(replace(design.learnt, directions=directions, information_root=root)))
