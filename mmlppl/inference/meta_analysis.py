"""The summary of a meta-analysis: the observed effects, the pooled effect, and a new study's true effect."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtri

from mmlppl.display import DisplayContent, Plottable
from mmlppl.errors import ModelError, format_count, format_list
from mmlppl.formulas.groups import build_group_labels
from mmlppl.inference.effects.evaluation import build_linear_distributions
from mmlppl.inference.effects.submodels import Submodel, build_submodels
from mmlppl.inference.intervals import compute_tails, format_percent
from mmlppl.inference.posterior import Posterior
from mmlppl.latent.inputs import Inputs
from mmlppl.latent.specification import Specification
from mmlppl.solvers.loadings import Loadings
from mmlppl.tables.table import Table

POOLED, NEW_STUDY = "pooled effect", "new study"


@dataclass(frozen=True, repr=False, eq=False)
class PooledStudies(Plottable):
    """The result of ``pool_studies``.

    Attributes
    ----------
    table : DataFrame
        The ``mean``, ``median``, ``sd``, ``lower`` and ``upper`` of the ``pooled effect`` and, in a model with groups,
        of the true effect of a ``new study``.
    studies : DataFrame
        Each row's ``observed`` effect, its ``se``, the bounds of its confidence interval, and the posterior median of
        its true effect, ``fitted``.
    """

    table: pd.DataFrame
    studies: pd.DataFrame
    quantity: str
    prob: float
    notes: list[str]
    posterior: Posterior

    def build_display(self) -> DisplayContent:
        title = f"Meta-analysis of {self.quantity}, from {format_count(len(self.studies), 'estimate')}"
        return DisplayContent(title, self.table, self.notes)


def pool_studies(posterior: Posterior, prob: float) -> PooledStudies:
    tails, model = compute_tails(prob), posterior.problem.model
    if not isinstance(model, Specification) or model.se is None or model.outputs:
        raise ModelError('pool_studies needs a meta-analysis, such as Regression("effect ~ (1 | study)", se="se").')
    (submodel,), rows = build_submodels(posterior, "link"), posterior.problem.rows
    functions = _build_pooled_functions(submodel, rows)
    index = pd.Index([POOLED, NEW_STUDY][: len(functions.offset)], name="quantity")
    table = pd.DataFrame(build_linear_distributions(submodel, functions).summarise(tails), index)

    observed, errors = (
        submodel.model.response.to_model(posterior.problem.observed.values)[0],
        rows.get_numbers(model.se),
    )
    fitted = build_linear_distributions(submodel, Inputs.from_predictor(submodel.model.linear_predictors[0], rows))
    lower, upper = observed + ndtri(tails)[:, None] * errors
    columns = {"observed": observed, "se": errors, "lower": lower, "upper": upper}
    studies = pd.DataFrame(columns, _label_studies(submodel, rows))
    studies["fitted"] = fitted.compute_quantiles(np.array([0.5]))[0]

    notes = [f"lower and upper bound the central {format_percent(prob)}."]
    notes += ["For a new study that is the prediction interval of its true effect."] * (len(table) > 1)
    groupings = {name for grouping in submodel.groupings for name in grouping.by}
    if moderators := [name for name in submodel.model.predictors if name not in groupings]:
        notes.append(f"Averaged over {format_list(moderators)} in the rows, which count equally.")
    return PooledStudies(table, studies, submodel.quantity, float(prob), notes, posterior)


def _build_pooled_functions(submodel: Submodel, rows: Table) -> Inputs:
    """Return the average row's linear predictor without group effects and, if it has any, with those of new levels."""
    model = submodel.model
    names = [grouping.name for grouping in model.groupings]
    (dense, groups, new), offset, *_ = Inputs.from_predictor(model.linear_predictors[0], rows, unobserved=names)
    averages = np.full((1 + bool(names), len(rows)), 1 / len(rows))
    if groups is None or new is None:
        return Inputs(Loadings(averages @ dense), averages @ offset)
    return Inputs(Loadings(averages @ dense, groups[[0, 0]], averages @ new * [[0], [1]]), averages @ offset)


def _label_studies(submodel: Submodel, rows: Table) -> pd.Index:
    """Use the levels of the finest grouping, or else the rows' positions."""
    if not submodel.groupings:
        return pd.Index(rows.get_positions(), name="row")
    grouping = max(submodel.groupings, key=lambda grouping: len(grouping.levels))
    return pd.Index(np.asarray(build_group_labels(grouping.by, rows)), name=grouping.name)
