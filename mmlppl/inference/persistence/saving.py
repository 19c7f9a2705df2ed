"""What goes into a saved fit. By default that is nothing with one value per row."""

from collections.abc import Callable
from typing import Any

from mmlppl.arrays import Draws
from mmlppl.bridging.bridge import TARGET_SE
from mmlppl.core.base import NO_ROWS
from mmlppl.core.solutions import State
from mmlppl.errors import DataError, ModelError
from mmlppl.files import SAVED_FIT, PathLike, require_writable_path, write_file
from mmlppl.inference.datasets import build_datasets
from mmlppl.inference.fitting import Fit
from mmlppl.inference.persistence.codec import encode
from mmlppl.inference.persistence.container import build_file
from mmlppl.inference.persistence.loaded import LoadedFit
from mmlppl.inference.persistence.rows import encode_table
from mmlppl.inference.posterior import ExactPosterior, ImportancePosterior

_TOTALS = ("elpd", "se", "p", "n_samples", "n_data_points", "scale", "warning", "good_k", "mcse")


def save(fit: Fit, path: PathLike, include_data: bool) -> None:
    if not isinstance(include_data, bool):
        raise ModelError(f"include_data must be True or False, not {include_data!r}.")
    if include_data and fit.observed.omitted.row_count:
        raise DataError(NO_ROWS)
    if not include_data:
        fit.problem.require_saveable_without_rows()
    require_writable_path(path, SAVED_FIT)
    groups = build_datasets(fit.posterior, log_likelihood=False)
    is_checked = isinstance(fit, LoadedFit) and fit.lacks_scores  # its sums passed the check when it was first saved
    is_withheld = not (include_data or is_checked) and fit.problem.state_discloses_rows()
    record = _build_record(fit) | _build_state(fit, is_withheld)
    if is_withheld:
        record |= {name: record[name].drop_row_sums() for name in ("model", "declared")}
        record["private_draws"] = _drop_prior_coordinates(record["private_draws"])
    if include_data:
        record["table"] = encode_table(fit.problem.table) if len(fit.problem.table) else None
        record["pointwise"] = _compute_or_explain(lambda: fit.pointwise)
    else:
        groups.pop("observed_data", None)
    write_file(path, build_file(groups, *encode(record)), SAVED_FIT)


def _build_record(fit: Fit) -> State:
    problem, posterior, observed = fit.problem, fit.posterior, fit.observed
    public_names = {variable.name for variable in problem.variables}
    return {
        "model": fit.model,
        "declared": fit.declared,
        "method": fit.method,
        "settings": posterior.settings,
        "observed": (observed.name, observed.discrete),
        "censoring": observed.censoring,
        "omitted": (observed.row_count, observed.compute_checksum()),
        "variables": [tuple(variable) for variable in problem.variables],
        "facts": {name: getattr(problem, name) for name in ("notes", "improper", "unbounded", "tuned", "null_space")},
        "dropped": fit.n_dropped,
        "fingerprint": fit.fingerprint,
        "private_draws": {name: values for name, values in posterior.draws.items() if name not in public_names},
        "diagnostics": fit.diagnostics and tuple(fit.diagnostics),
        "sampling_notes": posterior.notes,
        "loo": _compute_or_explain(lambda: _get_totals(fit.loo())),
        "waic": _compute_or_explain(lambda: _get_totals(fit.waic())),
        "evidence": _compute_or_explain(lambda: posterior.evidence(TARGET_SE)),
        "peak": _compute_or_explain(lambda: ((peak := fit.maximize_likelihood()).log_likelihood, peak.n_parameters)),
    }


def _build_state(fit: Fit, is_withheld: bool) -> State:
    """The sums that give the posterior exactly. Where they would give a row back too, the draws must serve alone."""
    posterior = fit.posterior
    state: State = {"state": {} if is_withheld else fit.problem.get_state()}
    if isinstance(posterior, ExactPosterior) and not is_withheld:
        return state | {"solution": posterior.exact.get_state()}
    if isinstance(posterior, ImportancePosterior):
        solution = posterior.exact.get_state()
        return state | {"solution": solution | {"nodes": _drop_prior_coordinates(solution["nodes"])}}
    if fit.method == "exact":
        state["summary"] = {name: column.to_numpy() for name, column in fit.summary().items()}
        state["effective_parameters"] = _compute_or_explain(lambda: fit.effective_parameters)
    return state


def _drop_prior_coordinates(draws: Draws) -> Draws:
    """Beside the coefficients, they would give back the prior's covariance, which holds sums over the rows."""
    return {name: values for name, values in draws.items() if name.split("::")[-1] not in ("_effects", "effects")}


def _get_totals(scores: Any) -> State:
    return {name: getattr(scores, name) for name in _TOTALS if hasattr(scores, name)}


def _compute_or_explain[Result](compute: Callable[[], Result]) -> Result | str:
    """The result, or the message of the error that prevents it."""
    try:
        return compute()
    except (DataError, ModelError) as error:
        return str(error)
