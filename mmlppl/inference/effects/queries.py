"""Effect, contrast and slope queries on weighted posteriors."""

from collections.abc import Iterator, Sequence
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
import pandas as pd

from mmlppl.arrays import Array
from mmlppl.errors import ModelError, format_list, require_choice
from mmlppl.inference.effects.averages import CellAverages, Derivative
from mmlppl.inference.effects.contrasts import CellPairs
from mmlppl.inference.effects.distributions import Distributions
from mmlppl.inference.effects.estimands import Estimands
from mmlppl.inference.effects.predictors import has_constant_slope, may_be_discontinuous, may_have_pole
from mmlppl.inference.effects.query_arguments import At, By, Columns, Query
from mmlppl.inference.effects.result import INESTIMABLE_REASON, STATISTICS, Effects, format_value
from mmlppl.inference.effects.submodels import PARTS, Submodel, build_submodels
from mmlppl.inference.intervals import DEFAULT_PROB, compute_tails, format_percent
from mmlppl.inference.posterior import Posterior
from mmlppl.likelihoods import Categorical
from mmlppl.tables.reading import Data
from mmlppl.tables.table import Table

type WeightedPosteriors = Sequence[tuple[Posterior, float]]

CONTRAST_KINDS = ("difference", "ratio", "odds_ratio")
_MIN_RELATIVE_WEIGHT = 1e-3
"""Models below this fraction of the largest weight are dropped, or their tails alone could make a moment NaN."""


class _WeightedModels(NamedTuple):
    by_output: list[tuple[Submodel, ...]]
    """For each response, its submodel in each model."""
    weights: Array

    @classmethod
    def from_posteriors(
        cls, posteriors: WeightedPosteriors, scale: str = "response", part: str = "mean"
    ) -> _WeightedModels:
        require_choice("scale", scale, ("response", "link"))
        require_choice("part", part, PARTS)
        if scale == "link" and part != "mean":
            raise ModelError('scale="link" is the mean\'s linear predictor, so leave part= out.')
        weights = np.array([weight for _, weight in posteriors], dtype=float)
        if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.sum() > 0):
            raise ModelError(
                f"The model weights must be non-negative and not all 0, but they are {format_list(weights)}."
            )
        by_model = [build_submodels(posterior, scale if part == "mean" else part) for posterior, _ in posteriors]
        if len(set(map(len, by_model))) > 1:
            raise ModelError("Each category's probability cannot be averaged with a mean. Query each fit separately.")
        by_output = list(zip(*by_model, strict=True))
        if scale == "link" and any(isinstance(submodel.model.likelihood, Categorical) for submodel in by_output[0]):
            raise ModelError(
                'A categorical response has several linear predictors: see its coef, or use scale="response".'
            )
        if scale == "link" and len(scales := dict.fromkeys(submodel.quantity for submodel in by_output[0])) > 1:
            raise ModelError(f'The models have different link scales: {format_list(scales)}. Use scale="response".')
        if len({submodel.model.trials for submodel in by_output[0]}) > 1:
            raise ModelError("A probability per trial cannot be averaged with a count. Query each fit separately.")
        return cls(by_output, weights / weights.sum())

    def drop_negligible(self) -> _WeightedModels:
        is_retained = self.weights >= _MIN_RELATIVE_WEIGHT * self.weights.max()
        by_output = [tuple(compress(submodels, is_retained)) for submodels in self.by_output]
        return _WeightedModels(by_output, self.weights[is_retained] / self.weights[is_retained].sum())


def compute_effect(
    posteriors: WeightedPosteriors,
    name: str,
    by: By = None,
    at: At = None,
    over: Data = None,
    scale: str = "response",
    part: str = "mean",
    prob: float = DEFAULT_PROB,
) -> Effects:
    """Return the expected response at each level, or over the range, of the predictor ``name``."""
    models = _WeightedModels.from_posteriors(posteriors, scale, part)
    query = Query(models.by_output[0], [name], by, at, over)
    values = query.get_requested_values(name)
    cells = query.build_cells({name: query.build_predictor(name).build_grid() if values is None else values})
    return _evaluate_query(models, query, "effect", cells, cells, prob)


def compute_contrast(
    posteriors: WeightedPosteriors,
    name: str | Sequence[str],
    by: By = None,
    at: At = None,
    over: Data = None,
    kind: str = "difference",
    part: str = "mean",
    scale: str = "response",
    prob: float = DEFAULT_PROB,
) -> Effects:
    """Compare each pair of levels, the later against the earlier. Each further ``name`` compares those contrasts."""
    require_choice("kind", kind, CONTRAST_KINDS)
    models = _WeightedModels.from_posteriors(posteriors, scale, part)
    if scale == "link" and kind != "difference":
        raise ModelError(f'scale="link" gives differences. For kind="{kind}", use scale="response".')
    query = Query(models.by_output[0], list(name) if isinstance(name, list | tuple) and name else [name], by, at, over)
    if kind == "odds_ratio" and not all(submodel.is_proportion for submodel in query.submodels):
        raise ModelError('kind="odds_ratio" needs a binary or binomial response. Use "difference" or "ratio".')
    levels = {column: query.get_contrast_values(column) for column in query.names}
    cells = query.build_cells(levels)
    pairs = CellPairs.from_level_counts([*map(len, levels.values())], len(cells[query.name]), kind)
    keys = {column: values[pairs.later[0]] for column, values in cells.items()}
    operator = " - " if kind == "difference" else " / "
    for column in query.names:
        # The last term has the earlier level of each further predictor. The first term has that of the first.
        earlier = cells[column][pairs.earlier[0 if column == query.name else -1]]
        labels = (operator.join(map(format_value, pair)) for pair in zip(keys[column], earlier, strict=True))
        keys[column] = np.array(list(labels), dtype=object)
    return _evaluate_query(models, query, kind, cells, keys, prob, pairs=pairs)


def compute_slope(
    posteriors: WeightedPosteriors,
    name: str,
    by: By = None,
    at: At = None,
    over: Data = None,
    part: str = "mean",
    prob: float = DEFAULT_PROB,
) -> Effects:
    """Return the average derivative of the expected response with respect to ``name``."""
    models = _WeightedModels.from_posteriors(posteriors, part=part)
    query = Query(models.by_output[0], [name], by, at, over)
    predictor = query.build_predictor(name)
    if (predictor.levels is not None and not predictor.has_trend) or predictor.extent is None:
        raise ModelError(f"{name!r} is a factor, so it has no slope. Use contrast({name!r}).")
    if predictor.has_trend and (name in query.at or query.keeps_groups):
        raise ModelError(
            f"{name!r} is also a grouping, whose levels' effects have no slope. For the population's slope, "
            f"leave out over= and at={{{name!r}: ...}}."
        )
    query.is_constant = all(
        submodel.is_linear and has_constant_slope(name, submodel.model) for submodel in query.submodels
    )
    low, high = predictor.extent
    values = query.get_requested_values(name)
    span, cells = high - low or abs(high) or 1, query.build_cells({} if values is None else {name: values})
    is_singular = low > 0 and any(may_have_pole(name, submodel.model) for submodel in query.submodels)
    derivative = Derivative(name, span, min(low if is_singular else span, span / 1000))
    return _evaluate_query(models, query, "slope", cells, cells, prob, derivative=derivative)


def _evaluate_query(
    models: _WeightedModels,
    query: Query,
    kind: str,
    cells: Columns,
    keys: Columns,
    prob: float,
    pairs: CellPairs | None = None,
    derivative: Derivative | None = None,
) -> Effects:
    """``cells`` has the predictor values to evaluate, and ``keys`` the labels of the result's rows."""
    tails, models = compute_tails(prob), models.drop_negligible()
    references = [query.build_reference_rows(submodel, cells) for submodel in models.by_output[0]]
    keys = {
        f"`{name}`" if name in (*STATISTICS, "output", *models.by_output[0][0].keys) else name: values
        for name, values in keys.items()
    }
    by_output = [
        [CellAverages(submodel, cells, rows, derivative) for submodel, rows in zip(submodels, references, strict=True)]
        for submodels in models.by_output
    ]
    estimands, tables, quantities = Estimands(by_output, models.weights, pairs), [], {}
    for submodels, distributions in zip(models.by_output, estimands.distributions, strict=True):
        tables.append(pd.DataFrame(keys | submodels[0].keys | _compute_statistics(distributions, kind, tails)))
        response = submodels[0].model.response.name
        quantities[response] = " or ".join(dict.fromkeys(submodel.quantity for submodel in submodels))

    table, averaging = pd.concat(tables, ignore_index=True), query.describe_averaging(references)
    notes = [f"{averaging[:1].upper()}{averaging[1:]}."] * bool(averaging)
    notes += [f"Averaged over {len(models.weights)} models."] * (len(models.weights) > 1)
    is_inestimable, predictor = estimands.is_inestimable, query.build_predictor(query.name)
    notes += _generate_caveats(query, list(chain(*models.by_output)), kind, cells, bool(is_inestimable.any()))
    notes += _generate_column_notes(table[~is_inestimable], kind, prob)
    table.loc[is_inestimable, table.columns.intersection(STATISTICS)] = np.nan
    return Effects(
        table,
        tuple(query.names),
        kind,
        quantities,
        averaging,
        tuple(notes),
        float(prob),
        estimands,
        is_continuous=pairs is None and query.name in cells and predictor.is_continuous,
        has_categories=models.by_output[0][0].level is not None,
        unit=predictor.unit,
    )


def _compute_statistics(distributions: Distributions, kind: str, tails: Array) -> dict[str, Array]:
    columns = distributions.summarise(tails)
    if kind == "effect":
        return columns
    null_values = np.full(len(columns["mean"]), float(kind.endswith("ratio")))
    return columns | {"p_positive": distributions.compute_survival(null_values)}


def _generate_caveats(
    query: Query, submodels: Sequence[Submodel], kind: str, cells: Columns, has_inestimable: bool
) -> Iterator[str]:
    name = query.name
    if any(submodel.is_transformed for submodel in submodels):
        yield "The response is transformed, so this is about each row's median, not its mean."
    elif any(submodel.scale != "link" and submodel.model.likelihood.statistic == "median" for submodel in submodels):
        yield "This is the average of each row's median time. For the median of an average curve, use predict_survival."
    if any(submodel.scale != "link" and submodel.model.censor_at for submodel in submodels):
        yield "This is about the response before it is censored."
    if query.keeps_groups and (grouped := _list_averaged_groupings(query, submodels, cells)):
        remedy = "over= out" if query.over is None else "that column out of over="
        yield f"This is for these levels of {format_list(grouped)}. For their less certain population, leave {remedy}."
    if kind == "slope" and any(may_be_discontinuous(name, submodel.model) for submodel in submodels):
        yield f"A slope leaves out any jump that the model makes along {name}."
    for column, values in cells.items():
        predictor = query.build_predictor(column)
        if column in query.at and values.dtype != object and predictor.extent:
            low, high = predictor.to_column(np.array(predictor.extent))
            if values.min() < low or values.max() > high:
                bounds = " to ".join(
                    format_value(bound) if predictor.is_date else f"{bound:g}" for bound in (low, high)
                )
                yield f"{column} is set outside its training range, {bounds}: an extrapolation."
    factors = [column for column in cells if query.build_predictor(column).levels is not None]
    if has_inestimable:
        yield (
            f"An empty row is not estimable: {INESTIMABLE_REASON}. Choose values that the rows have with at= or by=, "
            "or remove the interaction or the redundant term."
        )
    elif len(factors) > 1 and (count := _count_empty_cells(submodels[0].rows, factors, cells)):
        yield f"The training rows lack {count} of these combinations of {format_list(factors)}: an extrapolation."


def _list_averaged_groupings(query: Query, submodels: Sequence[Submodel], cells: Columns) -> list[str]:
    columns = {*cells, *query.get_rows(submodels[0]).names}
    groupings = (grouping for submodel in submodels for grouping in submodel.groupings)
    return list(
        dict.fromkeys(
            grouping.name for grouping in groupings if set(grouping.by) <= columns and set(grouping.by) - set(cells)
        )
    )


def _count_empty_cells(rows: Table, factors: list[str], cells: Columns) -> int:
    if not set(factors) <= set(rows.names):
        return 0
    requested_cells = set(zip(*(map(format_value, cells[name]) for name in factors), strict=True))
    return len(requested_cells - set(zip(*(rows.get_labels(name) for name in factors), strict=True)))


def _generate_column_notes(table: pd.DataFrame, kind: str, prob: float) -> Iterator[str]:
    yield f"lower and upper bound the central {format_percent(prob)}."
    if kind.endswith("ratio"):
        yield "p_positive is the probability of a ratio above 1."
    if table["median"].isna().any():
        yield "Where a row is empty, the model allows an infinite response, so there is no answer."
    elif table["sd"].isna().any():
        yield "Where a cell is empty, the tails are too heavy for that moment. Read the median and the interval."
