"""The Jeffreys-Zellner-Siow prior for an analysis of variance, which R's BayesFactor and JASP use by default."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from mmlppl.arrays import Array
from mmlppl.priors.coefficients import Blocks, CoefficientPrior, Columns, LocalScales, Units, add_term_coords
from mmlppl.priors.scales import InverseGamma

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


@dataclass(frozen=True, repr=False)
class JZS(CoefficientPrior):
    """Each term's effects ~ N(0, g × noise_sd²), summing to zero over each factor;  g ~ InverseGamma(1/2, scale²/2).

    Each term has its own g. On a balanced design this is the prior of BayesFactor's ``anovaBF``. On any other, terms
    are standardised over the rows, as under ``PerTerm``, and a numeric column counts as a factor of two levels.

    Parameters
    ----------
    scale : float
        BayesFactor's ``rscaleFixed``, in noise sds.

    Examples
    --------
    >>> JZS()
    JZS(scale=0.5)
    """

    scale: float = 0.5

    standardises: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._set_positive("scale")

    @property
    def _sd_prior(self) -> InverseGamma:
        return InverseGamma(0.5, self.scale**2 / 2)

    def build_blocks(self, columns: Columns) -> Blocks:
        if not columns.terms:
            return Blocks(unit="unexplained_sd")
        local = LocalScales("term", np.arange(len(columns.terms)), self._sd_prior)
        return Blocks(unit="unexplained_sd", local=(local,), root=np.diag(_compute_shrinkage(columns)[columns.term_of]))

    def coefficients_to_pymc(self, columns: Columns, units: Units) -> TensorVariable:
        import pymc as pm

        _, term_dim, column_dim = add_term_coords("term", columns, np.arange(len(columns.terms)))
        sd = units.unexplained_sd * self._sd_prior.to_pymc("term_sd", dims=term_dim)
        effects = pm.Normal("term_effects", 0, sd[columns.term_of], dims=column_dim)
        return _compute_shrinkage(columns)[columns.term_of] * effects

    def widened(self, factor: float) -> Self:
        return replace(self, scale=self.scale * factor)


def _compute_shrinkage(columns: Columns) -> Array:
    """Return each term's RMS at g = 1. A sum-to-zero constraint on k levels retains (k − 1) / k of the variance."""
    sizes = dict(zip(columns.terms, np.bincount(columns.term_of), strict=True))
    variance_fractions = {name: size / (size + 1) for name, size in sizes.items()}
    factors = (name.split(":") if set(name.split(":")) <= set(variance_fractions) else [name] for name in columns.terms)
    return np.sqrt([np.prod([variance_fractions[factor] for factor in term_factors]) for term_factors in factors])
