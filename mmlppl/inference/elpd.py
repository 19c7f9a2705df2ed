"""ArviZ's result types, with headers for exact values and WAIC. This module imports ArviZ eagerly."""

from dataclasses import dataclass
from math import nan

from arviz_stats.utils import ELPDData, ELPDDataLOO


def _format_exact_header(result: ELPDData, is_exact: bool = True) -> str:
    return f"Computed {'exactly' if is_exact else 'at weighted nodes'} for {result.n_data_points} observations."


@dataclass(kw_only=True, repr=False)
class LOO(ELPDDataLOO):
    mcse: float = nan
    """The Monte Carlo standard error of ``elpd``."""

    def _header(self) -> str:
        return super()._header() if self.n_samples else _format_exact_header(self, is_exact=not self.mcse > 0)

    def _footer(self) -> str:
        return super()._footer() + f"\n\nThe Monte Carlo error of elpd_loo is {self.mcse:.2g}." * (self.mcse > 0)


class WAIC(ELPDData):
    _display_kind = "waic"

    def _header(self) -> str:
        return super()._header() if self.n_samples else _format_exact_header(self)

    def _footer(self) -> str:
        return "\n\nSome row's penalty is above 0.4, so prefer LOO." if self.warning else ""
