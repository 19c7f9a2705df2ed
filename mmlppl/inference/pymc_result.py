"""The ``Fit`` of a user's PyMC model."""

from functools import cached_property
from typing import TYPE_CHECKING

from mmlppl.bridging.bridge import TARGET_SE, Evidence
from mmlppl.errors import require_choice
from mmlppl.inference.datasets import build_datasets
from mmlppl.inference.fitting import Fit
from mmlppl.inference.pymc_posterior import PyMCPosterior, refuse_call

if TYPE_CHECKING:
    import xarray as xr


class PyMCResult(Fit):
    posterior: PyMCPosterior

    @property
    def effective_parameters(self) -> float:
        return self.pointwise.p_loo

    @cached_property
    def idata(self) -> xr.DataTree:
        import xarray as xr

        self.warn_if_unconverged()
        groups, sample = build_datasets(self.posterior, log_likelihood=False), self.posterior.sample
        groups["observed_data"] = xr.Dataset({
            name: ([f"{name}_dim_{axis}" for axis in range(values.ndim)], values.copy())
            for name, values in sample.source.data.items()
        })  # fmt: skip
        if not sample.source.missing_rows_reason:
            by_chain = sample.compute_log_likelihood(slice(None)).T.reshape(*sample.chains.points.shape[:2], -1)
            name = "_".join(sample.source.data)
            groups["log_likelihood"] = xr.Dataset({name: (("chain", "draw", "row"), by_chain.copy())})
        return xr.DataTree.from_dict(groups)

    def evidence(self, method: str = "auto", *, target_se: float = TARGET_SE) -> Evidence:
        require_choice("method", method, ("auto", "bridge", "laplace"))
        if method == "laplace" or self.problem.improper:  # the sample's error names the improper variable
            return self.posterior.sample.evidence(method)
        return super().evidence(target_se=target_se)

    def describe_rows(self, rows: object) -> str:
        return self.posterior.sample.describe_rows(rows)  # type: ignore[arg-type]

    def list_critique_notes(self) -> list[str]:
        return []

    groups = effect = contrast = slope = r2 = compute_icc = pool_studies = critique = refuse_call
    predict = simulate = update = loo_pit = save = find_groups = refuse_call
