"""One formula with its priors."""

from collections.abc import Mapping
from typing import NamedTuple

from mmlppl.formulas.design import Design
from mmlppl.formulas.groups import Grouping
from mmlppl.priors import CoefficientPrior, HeavyTailed, InterceptPrior, Scale


class LinearPredictor(NamedTuple):
    """One formula with its priors: the mean's, or an *auxiliary* one, which has a ``name``.

    That of a ``parameter`` is for its logarithm. Its terms are centred, and its intercept is that hyperparameter.
    """

    design: Design
    groupings: list[Grouping]
    prior: CoefficientPrior | None
    smooth_sd: HeavyTailed | None
    group_sd: Scale | HeavyTailed | None
    intercept: InterceptPrior | None = None
    term_priors: Mapping[str, CoefficientPrior] = {}
    name: str = ""
    parameter: str | None = None
    gp_sd: Scale | None = None
    hyperparameter_sd: float | None = None
    """If set, the coefficients of its standardised terms are hyperparameters with this sd."""
    offset_factor: float = 1.0
    is_reported: bool = True
    """Whether its coefficients are a posterior variable as they are."""

    @property
    def argument(self) -> str:
        """The likelihood's argument that an auxiliary predictor gives."""
        return self.parameter or self.name

    @property
    def pymc_coef(self) -> tuple[str, str]:
        """The name of its coefficients in the PyMC model, and of their dimension."""
        prefix = self.prefix if self.is_reported and not self.design.processes else f"{self.prefix}linear_"
        return f"{prefix}coef", f"{prefix}term"

    @property
    def prefix(self) -> str:
        """Of its posterior variables, as in ``noise_coef``."""
        return f"{self.name}_" if self.name else ""
