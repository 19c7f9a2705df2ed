"""The file format's own names, so that renaming a class or a field does not change the format.

Models, priors and likelihoods are saved under their public class and argument names.
"""

from dataclasses import fields
from typing import Any

from mmlppl.backend.sampling import Settings
from mmlppl.bridging.bridge import Evidence
from mmlppl.core.base import Model
from mmlppl.formulas.design import Learnt, LearntGrouping
from mmlppl.inference.scores import Pointwise
from mmlppl.latent.sobol_posterior import NodeSummary
from mmlppl.likelihoods import Likelihood
from mmlppl.priors import Prior
from mmlppl.solvers.normal_equations import NormalEquations
from mmlppl.solvers.wide_block import WideBlock

_RECORDS: dict[type, tuple[str, str]] = {
    Learnt: (
        "Learnt",
        "formula available states kinds origins ranges means directions splits_cells uninformed widths outcomes "
        "typical_weight auxiliary groups information_root pilot_mode intercept dates",
    ),
    LearntGrouping: ("LearntGrouping", "levels terms standardiser mean_squares confounded"),
    Evidence: ("Evidence", "log se method reason"),
    Settings: ("Settings", "draws chains seed"),
    Pointwise: ("Pointwise", "loo excess variance pareto_k n_draws repaired error reason"),
    NodeSummary: ("NodeSummary", "logs weights log_evidence error mean between"),
    NormalEquations: ("NormalEquations", "gram level_grams cross pull squares origin n_rows triangle"),
    WideBlock: ("WideBlock", "is_inside rotation squares"),
}
"""Each private record's saved name, and its fields' saved names in the order of their definition."""


def get_saved_name(cls: type) -> str:
    return _RECORDS[cls][0] if cls in _RECORDS else cls.__name__


def get_saved_fields(cls: Any) -> dict[str, str]:
    """Map each saved name to the field's name."""
    names = [field.name for field in fields(cls)]
    return dict(zip(_RECORDS[cls][1].split() if cls in _RECORDS else names, names, strict=True))


def list_saved_types() -> dict[str, type]:
    types = [subclass for base in (Model, Prior, Likelihood) for subclass in _list_subclasses(base)]
    return {get_saved_name(cls): cls for cls in (*types, *_RECORDS)}


def _list_subclasses(base: Any) -> list[type]:
    return [cls for child in base.__subclasses__() for cls in (child, *_list_subclasses(child))]
