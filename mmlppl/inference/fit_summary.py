"""What a fit prints and exports: its summary table and its notes, at one interval probability."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd

from mmlppl.bridging.bridge import TARGET_SE
from mmlppl.display import Displayable, DisplayContent
from mmlppl.errors import format_count
from mmlppl.inference.effects.ratios import describe_ratios
from mmlppl.inference.intervals import DEFAULT_PROB
from mmlppl.inference.posterior import is_signed

if TYPE_CHECKING:
    from mmlppl.inference.fitting import Fit

_METHOD_LABELS = {"exact": "Exact fit", "importance": "Importance-sampled fit", "mcmc": "MCMC fit"}


@dataclass(frozen=True, repr=False)
class FitSummary(Displayable):
    fit: Fit
    prob: float = DEFAULT_PROB

    @cached_property
    def table(self) -> pd.DataFrame:
        return self.fit.summary(self.prob)

    @property
    def title(self) -> str:
        return f"{self.fit.model.title}, fitted to {format_count(self.fit.n_rows, 'row')}"

    @property
    def model_notes(self) -> list[str]:
        """The notes on the model and its rows."""
        fit, problem = self.fit, self.fit.problem
        notes = [*problem.notes, *describe_ratios(fit.posterior, self.prob), *fit.posterior.notes, *problem.table.notes]
        if problem.unbounded:
            notes.append(f"The posterior is improper: {problem.unbounded}.")
        if fit.tuned:
            notes.append(
                f"{' and '.join(fit.tuned)}: set by maximising the evidence. "
                f"Effective number of parameters: {fit.effective_parameters:.2f}."
            )
        return notes

    @property
    def notes(self) -> list[str]:
        notes = self.model_notes
        if diagnostics := self.fit.diagnostics:
            sampler = "NUTS" if self.fit.method == "mcmc" else "Importance sampling"
            notes.append(
                f"Do not trust these numbers: {diagnostics.trouble}."
                if diagnostics.trouble
                else f"{sampler}: {diagnostics}."
            )
        elif (integral := self.fit.posterior.evidence(TARGET_SE)).se:
            notes.append(f"Integrated by {integral.method}, to within {integral.se:.1g} nats.")
        return notes

    def build_display_table(self) -> pd.DataFrame:
        """A scale's ``p_positive`` is always 1, so it is replaced by NaN."""
        if "p_positive" not in self.table:
            return self.table
        mask = [is_signed(label.split("[")[0]) for label in self.table.index]
        return self.table.assign(p_positive=self.table["p_positive"].where(mask))

    def build_display(self) -> DisplayContent:
        fit = self.fit
        title = f"{_METHOD_LABELS[fit.method]} to {format_count(fit.n_rows, 'row')}\n{fit.model!r}"
        return DisplayContent(title, self.build_display_table(), self.notes + fit.list_critique_notes())
