"""A user's PyMC model as the model, problem and posterior of a ``Fit``."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NoReturn

import numpy as np
import pandas as pd

from mmlppl.arrays import Array, Draws, Rows
from mmlppl.backend.pymc_density import Potentials, PyMCDensity
from mmlppl.backend.pymc_variables import PyMCVariables
from mmlppl.backend.sampling import Diagnostics, Settings
from mmlppl.bridging.bridge import Evidence
from mmlppl.core.base import Model, Problem
from mmlppl.core.solutions import PointEstimate, Variable
from mmlppl.errors import ModelError, format_list
from mmlppl.inference.posterior import EmpiricalPosterior
from mmlppl.inference.pymc_fit import PyMCFit
from mmlppl.inference.scores import Pointwise
from mmlppl.tables.table import Table

if TYPE_CHECKING:
    import pymc as pm
    from xarray import DataTree


def refuse_call(*arguments: object, **options: object) -> NoReturn:
    raise ModelError(
        "This call needs a declared model such as Regression, and this fit is of a PyMC model. Add the quantity to "
        "the model as a pm.Deterministic, or pass fit.idata to PyMC or ArviZ."
    )


@dataclass(frozen=True, repr=False)
class PyMCModel(Model):
    pm_model: pm.Model

    def __repr__(self) -> str:
        return self.pm_model.str_repr()

    @property
    def title(self) -> str:
        observed_names = format_list(variable.name for variable in self.pm_model.observed_RVs)
        return self.pm_model.name or f"PyMC model of {observed_names}".removesuffix(" of ")

    list_required_columns = bind = predict = refuse_call


class PyMCProblem(Problem):
    def __init__(self, sample: PyMCFit, variables: PyMCVariables) -> None:
        source = sample.source
        self.sample, self.model, self.table = sample, PyMCModel(source.model), Table(pd.DataFrame())
        self.observed, self.improper = source.observed, bool(source.improper)
        self.variables = [Variable(name, coords) for name, coords in variables.coords.items()]
        if variables.omitted:
            self.notes = (f"Too large to store for every draw, and so omitted: {format_list(variables.omitted)}.",)

    def compute_log_likelihood(self, draws: Draws, rows: Rows) -> Array:
        """Of the sample's own draws, which are the only ones that this problem has."""
        return self.sample.compute_log_likelihood(rows)

    def maximize_likelihood(self) -> PointEstimate:
        return self.sample.maximize_likelihood()

    build_textbook_model = sample_prior = simulate = refuse_call


class PyMCPosterior(EmpiricalPosterior):
    diagnostics: Diagnostics
    has_p_positive = False

    def __init__(self, model: pm.Model, idata: DataTree | None, settings: Settings, potentials: Potentials) -> None:
        source = PyMCDensity(model, potentials)
        self.variables, self.sample = PyMCVariables(source), PyMCFit(source, idata, settings)
        chains = self.sample.chains
        self.problem = PyMCProblem(self.sample, self.variables)
        self.settings = replace(settings, chains=len(chains.points))
        self.diagnostics, self.statistics = self.sample.diagnostics, chains.statistics
        self.draws = self.variables.compute_draws(chains.flat)

    @property
    def pointwise(self) -> Pointwise:  # type: ignore[override]
        return self.sample.pointwise

    def evidence(self, target_se: float) -> Evidence:
        return self.sample.evidence(target_se=target_se)

    def sample_prior(self, names: list[str], count: int, rng: np.random.Generator) -> Draws:
        if "prior" in self.sample.source.roles.values() or abs(self.sample.log_prior_mass[0]) > 1e-6:
            raise ModelError(
                "A Potential or a transform such as ordered changes the prior, and PyMC's prior draws ignore it. "
                "Compare two models instead."
            )
        try:
            return self.variables.sample_prior(names, count, rng)
        except NotImplementedError:
            raise ModelError("PyMC cannot draw from this prior. Give each CustomDist a random= function.") from None
