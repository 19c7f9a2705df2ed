"""One model's scores in a comparison."""

import numpy as np

from mmlppl.errors import DataError, ModelError
from mmlppl.evaluation.candidates import AnyFit
from mmlppl.evaluation.differences import find_unpredictable_rows
from mmlppl.inference.fitting import Fit
from mmlppl.inference.group_scores import Groups
from mmlppl.inference.persistence.loaded import LoadedFit
from mmlppl.inference.scores import Pointwise, compute_standard_error

_EVIDENCE_SE = 0.004


class ModelScores:
    """An unreliable score is omitted from ``cells``, and ``notes`` gives the reason."""

    def __init__(self, fit: AnyFit, groups: Groups | None = None) -> None:
        self.fit = fit
        self.cells: dict[str, float] = {}
        self.notes = _collect_fit_notes(fit) if isinstance(fit, Fit) else []
        self.pointwise: Pointwise | None = None
        self.unpredictable_rows = np.empty(0, dtype=int)

        self._add_criteria()
        if fit.diagnostics and fit.diagnostics.trouble:
            self.notes.append(f"no LOO, WAIC or evidence, because {fit.diagnostics.trouble}.")
            return
        self._add_evidence()
        try:
            if groups and isinstance(fit, Fit):
                self._add_pointwise(*fit.compute_scores(groups))
            elif isinstance(fit, LoadedFit) and fit.lacks_scores:
                self._add_stored_totals(fit)
            else:
                self._add_predictive_scores()
        except (DataError, ModelError) as error:
            self.notes.append(f"no LOO{'' if 'elpd_waic' in self.cells else ' or WAIC'}. {error}")

    def _add_criteria(self) -> None:
        try:
            self.cells["aic"], self.cells["bic"] = self.fit.maximize_likelihood().compute_information_criteria(
                self.fit.n_rows
            )
        except ModelError as error:
            self.notes.append(f"no AIC or BIC. {error}")

    def _add_evidence(self) -> None:
        try:
            evidence = self.fit.evidence(target_se=_EVIDENCE_SE)
        except ModelError as error:
            self.notes.append(f"no evidence or Bayes factor. {error}")
            return
        if evidence.reliable:
            self.cells |= {"log_evidence": evidence.log, "log_evidence_se": evidence.se}
            return
        self.notes.append(f"no evidence or Bayes factor, because {evidence.reason}.")
        if isinstance(self.fit, Fit) and self.fit.tuned:
            self.cells["max_log_evidence"] = evidence.log

    def _add_stored_totals(self, fit: LoadedFit) -> None:
        self.notes.append("saved without its rows. For standard errors of differences and for stacking, pass data.")
        waic = fit.waic()
        self.cells |= {"elpd_waic": waic.elpd, "elpd_waic_se": waic.se}
        loo = fit.loo()
        self.cells |= {"elpd_loo": loo.elpd, "elpd_loo_se": loo.se, "elpd_loo_mcse": loo.mcse, "p_loo": loo.p}

    def _add_pointwise(self, scores: Pointwise, withheld_reason: str | None) -> None:
        self.pointwise = scores
        for column, values in (("elpd_loo", scores.loo), ("elpd_waic", scores.waic)):
            self.cells |= {column: values.sum(), f"{column}_se": compute_standard_error(values)}
        if withheld_reason:
            self.notes.append(f"no LOO, because {withheld_reason}.")
        else:
            self.cells |= {"p_loo": scores.p_loo, "elpd_loo_mcse": scores.error}

    def _add_predictive_scores(self) -> None:
        scores = self.fit.pointwise
        self._add_pointwise(scores, reason := scores.describe_withheld_loo(self.fit.describe_rows))
        if reason:
            return
        if isinstance(self.fit, Fit) and len(rows := find_unpredictable_rows(self.fit)):
            self.unpredictable_rows = rows
            self.notes.append(f"once left out, only the prior can predict {self.fit.describe_rows(rows)}.")
        if len(scores.repaired):
            location = self.fit.describe_rows(scores.repaired)
            component_clause = " or a component rests on the row" * (len(scores.repaired) > len(scores.unreliable_rows))
            self.notes.append(
                f"refitted without {location}, where Pareto k was above {scores.good_k:.2g}{component_clause}."
            )


def _collect_fit_notes(fit: Fit) -> list[str]:
    notes = [*fit.problem.notes, *fit.posterior.notes]
    if step := getattr(fit.model, "rounded", None):
        notes.append(f"scored by the probability of each value's interval, in steps of {step:g}.")
    return notes
