"""``tabulate_fits``: a regression table with a column for each model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from mmlppl.arrays import Array
from mmlppl.core.solutions import Variable
from mmlppl.display import Displayable, DisplayContent
from mmlppl.errors import DataError, ModelError, format_list, require_probability
from mmlppl.evaluation.candidates import Models, assign_model_names, require_same_observations
from mmlppl.formulas.expression import get_function_name
from mmlppl.inference.effects.ratios import get_ratio_name
from mmlppl.inference.fitting import Fit
from mmlppl.inference.pymc_result import PyMCResult
from mmlppl.latent.specification import Specification
from mmlppl.progress import shows_progress

_COEFFICIENTS, _PARAMETERS, _COUNTS, _SCORES = range(4)
_PARAMETER_TITLES = {"noise_sd": "Residual SD", "group_sd": "SD", "group_corr": "Correlation"}
_STATISTICS = ("estimate", "lower", "upper", "se")


class _Cell(NamedTuple):
    section: int
    label: str
    text: str
    numbers: dict[str, float]
    """By the names in ``_STATISTICS``."""


@dataclass(frozen=True, repr=False)
class FitTable(Displayable):
    """Models side by side.

    Attributes
    ----------
    table : DataFrame
        Formatted text, with a column for each model.
    numbers : DataFrame
        The same rows unrounded, with the columns ``estimate``, ``lower``, ``upper`` and ``se`` for each model.
    section_starts : list of int
        The indices of the rows that start a section: coefficients, other parameters, counts and scores.
    """

    table: pd.DataFrame
    numbers: pd.DataFrame
    section_starts: list[int]
    title: str
    notes: list[str]

    def build_display(self) -> DisplayContent:
        return DisplayContent(self.title, self.table, self.notes)


@shows_progress("Tabulating")
def tabulate_fits(
    fits: Models, prob: float = 0.89, exponentiate: bool = False, *, omit: str | Sequence[str] = ()
) -> FitTable:
    """A regression table: each model's estimates and intervals, group sds, row and group counts, and scores.

    Parameters
    ----------
    fits : dict or list
        Each ``Fit`` by the name of its column. They may be loaded fits, or fits of PyMC models.
    prob : float
        The probability of the equal-tailed intervals.
    exponentiate : bool
        Whether to give the coefficients of a log or logit scale as ratios. Other parameters are never transformed.
    omit : str or list of str
        Terms, as the formula writes them, whose coefficients are replaced by one row that says which models have them.

    Returns
    -------
    FitTable
        With ``.table`` as text, ``.numbers`` unrounded, and ``.export(path)``.

    Examples
    --------
    >>> rows = {"dose": [1, 2, 3, 4, 5, 6], "growth": [2.1, 3.9, 6.2, 7.8, 10.1, 11.9]}
    >>> mp.tabulate_fits({"line": mp.fit(mp.Regression("growth ~ dose"), rows)}).table.loc["Observations", "line"]
    '6'
    """
    prob, named_fits = require_probability("prob", prob), _require_fits(fits)
    if not isinstance(exponentiate, bool):
        raise ModelError(f"exponentiate must be True or False, not {exponentiate!r}.")
    ratios = {name: ratio for name, fit in named_fits.items() if exponentiate and (ratio := _get_ratio_name(fit))}
    if exponentiate and not ratios:
        raise ModelError("exponentiate=True needs a model with a log or logit link, or a log(y) response. Omit it.")

    notes = _describe_scales(list(named_fits), ratios)
    columns, omitted = {}, _find_omitted_labels(named_fits, omit)
    for name, fit in named_fits.items():
        scores, reasons = _build_score_cells(fit)
        hidden = _list_basis_labels(fit).union(*(labels[name] for labels in omitted.values()))
        included = [
            _Cell(_COUNTS, f"Includes {term}", "Yes" if labels[name] else "No", {"estimate": bool(labels[name])})
            for term, labels in omitted.items()
        ]
        columns[name] = [
            *_iter_estimate_cells(fit, prob, name in ratios, hidden),
            *included,
            *_iter_count_cells(fit),
            *scores,
        ]
        notes += [f"{name}: {note}" for note in [*_iter_model_notes(fit), *reasons]]
    notes += [
        "ELPD is the expected log predictive density by leave-one-out cross-validation, with its standard error. "
        "The log evidence has its Monte Carlo error where that reaches 0.05. Larger is better for both.",
        *_describe_incomparable_scores(named_fits),
    ]
    return _assemble_table(columns, f"Posterior medians with {100 * prob:g}% equal-tailed credible intervals", notes)


def _require_fits(fits: Models) -> dict[str, Fit]:
    if not isinstance(fits, dict | list | tuple) and not isinstance(fits, Fit):
        raise ModelError('fits must be a dict such as {"line": fit}, or a list. For a comparison, pass its .fits.')
    named_fits = {str(name): fit for name, fit in assign_model_names([fits] if isinstance(fits, Fit) else fits).items()}
    for name, fit in named_fits.items():
        if not isinstance(fit, Fit):
            raise ModelError(f"fits[{name!r}] must be a Fit, not {type(fit).__name__}. Pass the result of mp.fit.")
    return named_fits


def _get_ratio_name(fit: Fit) -> str | None:
    """Return what an exponentiated coefficient is called, or None if it has no meaning."""
    if not isinstance(model := fit.model, Specification):
        return None
    name = get_ratio_name(model)
    if name is None and all(get_function_name(node) == "log" for node in model.design.formula.responses):
        name = "ratios of medians"
    return name and name + " (odds ratios for the zeros)" * bool(model.hurdle or model.zero_inflation)


def _describe_scales(names: list[str], ratios: dict[str, str]) -> list[str]:
    if not ratios:
        return []
    descriptions = [
        f"{ratio or 'not exponentiated'} in {', '.join(name for name in names if ratios.get(name) == ratio)}"
        for ratio in dict.fromkeys(map(ratios.get, names))
    ]
    return [
        f"Coefficients are {'; '.join(descriptions)}. An exponentiated intercept is the baseline value. "
        "SDs and other parameters are not transformed."
    ]


def _list_variables(fit: Fit) -> list[Variable]:
    """A deterministic vector, such as a fitted curve, is not a parameter."""
    derived = fit.posterior.variables.deterministics if isinstance(fit, PyMCResult) else []
    variables = (variable for variable in fit.problem.variables if variable.summarised)
    return [variable for variable in variables if not (variable.name in derived and variable.coords)]


def _list_basis_labels(fit: Fit) -> set[str]:
    """Return the labels of the smooths' basis coefficients, which have no interpretation one by one."""
    return {
        f"{predictor.prefix}coef[{label}]"
        for predictor in getattr(fit.model, "linear_predictors", [])
        for label in predictor.design.labels[predictor.design.term_width :]
    }


def _find_omitted_labels(fits: dict[str, Fit], omit: str | Sequence[str]) -> dict[str, dict[str, set[str]]]:
    """Return the summary's labels for each term in ``omit``, by term and then by fit."""
    terms = list(omit) if isinstance(omit, list | tuple) else [omit]
    if not all(isinstance(term, str) for term in terms):
        raise ModelError(f'omit must be a term or a list of terms, such as ["state", "C(year)"], not {omit!r}.')
    labels = {str(term): {name: _list_term_labels(fit, str(term)) for name, fit in fits.items()} for term in terms}
    if unknown := [term for term in labels if not any(labels[term].values())]:
        raise ModelError(f"omit has {unknown[0]!r}, which is not a term of any model. Write it as the formula does.")
    return labels


def _list_term_labels(fit: Fit, term: str) -> set[str]:
    if not isinstance(model := fit.model, Specification):
        return set()
    design = (model.outputs[0] if model.outputs else model).design
    try:
        columns = {design.labels[index] for index in design.find_term_columns(term)}
    except ModelError:
        return set()
    variable = next(variable for variable in fit.problem.variables if variable.name == "coef")
    entries = product(*variable.coords.values())
    return {label for label, entry in zip(variable.labels, entries, strict=True) if not columns.isdisjoint(entry)}


def _iter_estimate_cells(fit: Fit, prob: float, is_exponentiated: bool, hidden_labels: set[str]) -> Iterator[_Cell]:
    variables, summary = _list_variables(fit), fit.summary(prob)
    bounds = summary.filter(regex=r"^eti").to_numpy()
    medians = iter(fit.posterior.compute_summary_columns(variables, np.array([0.5, 0.5]))["lower"])
    is_regression = isinstance(fit.model, Specification)
    for variable in variables:
        is_coefficient = is_regression and variable.name.endswith("coef")
        for label in variable.labels:
            values = np.array([next(medians), *bounds[summary.index.get_loc(label)]])
            if is_coefficient and is_exponentiated:
                with np.errstate(over="ignore"):
                    values = np.exp(values)
            if label not in hidden_labels:
                yield _Cell(
                    _COEFFICIENTS if is_coefficient else _PARAMETERS,
                    _format_label(variable.name, label) if is_regression else label,
                    _format_interval(values, is_ratio=is_coefficient and is_exponentiated),
                    dict(zip(_STATISTICS, values, strict=False)),
                )


def _format_label(name: str, label: str) -> str:
    entry = label.removeprefix(name)[1:-1]
    title = _PARAMETER_TITLES.get(name, name.removesuffix("coef").replace("_", " ").strip().capitalize())
    return ": ".join(filter(None, [title, entry]))


def _format_interval(values: Array, is_ratio: bool) -> str:
    """Keep two significant digits of the distance from the median to the nearer bound, and of a ratio's lower bound."""
    median, lower, upper = values
    distance = min(median - lower, upper - median, lower if is_ratio else np.inf)
    decimals = int(max(1 - np.floor(np.log10(distance)), 0)) if 0 < distance < np.inf else 2
    specification = f"z.{decimals}f" if decimals < 7 and max(-lower, upper) < 1e9 else ".3g"
    return f"{median:{specification}} [{lower:{specification}}, {upper:{specification}}]"


def _iter_count_cells(fit: Fit) -> Iterator[_Cell]:
    counts = {"Observations": fit.n_rows}
    for predictor in getattr(fit.model, "linear_predictors", []):
        counts |= {f"Groups: {grouping.name}": len(grouping.levels) for grouping in predictor.groupings}
    return (_Cell(_COUNTS, label, f"{count:,}", {"estimate": count}) for label, count in counts.items())


def _compute_loo(fit: Fit) -> tuple[float, float]:
    loo = fit.loo()
    return loo.elpd, loo.se


def _compute_evidence(fit: Fit) -> tuple[float, float]:
    if not (evidence := fit.evidence()).reliable:
        raise ModelError(f"It is unreliable, because {evidence.reason}.")
    return evidence.log, evidence.se


def _build_score_cells(fit: Fit) -> tuple[list[_Cell], list[str]]:
    """Return the cells, and the reason for each score that is withheld."""
    cells, reasons = [], []
    for label, compute_score in (("ELPD (LOO)", _compute_loo), ("Log evidence", _compute_evidence)):
        try:
            if fit.diagnostics and fit.diagnostics.trouble:
                raise ModelError("The chains have not converged.")
            score, error = compute_score(fit)
        except (DataError, ModelError) as reason:
            cells.append(_Cell(_SCORES, label, "withheld", {}))
            reasons.append(f"{label} is withheld. {str(reason).removeprefix('LOO is withheld: ')}")
        else:
            text = f"{score:z.1f}" + (f" ({error:.1f})" if error >= 0.05 else "")
            cells.append(_Cell(_SCORES, label, text, {"estimate": score, "se": error}))
    return cells, reasons


def _iter_model_notes(fit: Fit) -> Iterator[str]:
    yield from (*fit.problem.notes, *fit.problem.table.notes)
    if fit.diagnostics and fit.diagnostics.trouble:
        yield f"The estimates are unreliable: {fit.diagnostics.trouble}."
    if _list_basis_labels(fit):
        yield "The coefficients of the smooth terms' bases are not shown."


def _describe_incomparable_scores(fits: dict[str, Fit]) -> list[str]:
    try:
        require_same_observations({name: fit.observed for name, fit in fits.items()})
    except DataError:
        return ["The models are not all of the same observations, so their scores cannot all be compared."]
    except ModelError:
        discrete_names = format_list(name for name, fit in fits.items() if np.any(fit.observed.discrete))
        return [f"The scores of {discrete_names} are probabilities, and cannot be compared with the others' densities."]
    return []


def _assemble_table(columns: dict[str, list[_Cell]], title: str, notes: list[str]) -> FitTable:
    cells = {name: {(cell.section, cell.label): cell for cell in column} for name, column in columns.items()}
    keys = sorted(dict.fromkeys(key for column in cells.values() for key in column), key=lambda key: key[0])
    index = pd.Index([label for _, label in keys], name="Quantity")
    rows = {name: [column.get(key, _Cell(*key, "", {})) for key in keys] for name, column in cells.items()}
    table = pd.DataFrame({name: [cell.text for cell in column] for name, column in rows.items()}, index)
    numbers = {
        name: pd.DataFrame([cell.numbers for cell in column], index, list(_STATISTICS), dtype=float)
        for name, column in rows.items()
    }
    section_starts = [row for row in range(1, len(keys)) if keys[row][0] != keys[row - 1][0]]
    return FitTable(table, pd.concat(numbers, axis=1), section_starts, title, notes)
