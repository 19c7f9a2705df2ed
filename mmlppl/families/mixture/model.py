"""The declaration of a Gaussian mixture, and its predictions."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mmlppl.arrays import LOG_2PI, Array, Draws, iter_row_blocks, log_sum_exp
from mmlppl.errors import DataError, ModelError, require_choice, require_count, require_positive
from mmlppl.families.joint import JointModel, JointPrediction
from mmlppl.families.mixture.layout import estimate_component_sd
from mmlppl.families.mixture.problem import MixtureProblem
from mmlppl.families.mixture.structure import STRUCTURES, Structure
from mmlppl.priors import Dirichlet, Gaussian, InverseGamma, Scale, validate_scale
from mmlppl.tables.table import Table

MAX_COMPONENTS, MAX_PARAMETERS = 30, 2000
# The default priors, in units of each column's sd. The inverse gamma vanishes at zero, which keeps the
# evidence finite, and a concentration of 4 prevents redundant components from emptying.
MEAN_SD, SCALE_SHAPE, CONCENTRATION = 2.0, 0.75, 4.0
# The evidence penalises a redundant component per entry of its mean, so few columns need a wider prior.
NARROW_TABLE_MEAN_SDS = {1: 10.0, 2: 5.0}


@dataclass(frozen=True, repr=False)
class Mixture(JointModel):
    """weights ~ Dirichlet;  each component's mean ~ means, and its sds ~ scales;
    z ~ Categorical(weights);  row ~ N(mean[z], covariance[z]).

    Correlations are LKJ(2), and the assignments z are summed out.

    Parameters
    ----------
    columns : str or list of str
        The columns that make a row.
    k : int
        The number of components.
    covariance : str
        ``"full"``, ``"tied"``, ``"diagonal"`` or ``"spherical"``. By default full, or diagonal if the sd is known.
    means : Gaussian
        The prior on each component's mean.
    scales : float, scale prior or list
        A known sd or its prior. A list has one for each column.
    weights : Dirichlet
        The prior on the components' shares.
    floor : float or sequence of float
        An sd for each column, whose square is added to every covariance. With default scales it is 0.6 of the smallest
        gap in a column that has repeated values.

    Examples
    --------
    >>> data = {"x": [-3.2, -2.9, -2.4, 2.6, 3.1, 3.3]}
    >>> mp.mle(mp.Mixture("x", 2), data).params["means"].round(1).tolist()
    [[-2.8], [3.0]]
    """

    covariance: Any = None
    means: Any = None
    scales: Any = None
    weights: Any = None
    floor: Any = field(default=None, kw_only=True)

    _MAIN_PRIOR = "means"

    def __post_init__(self) -> None:
        super().__post_init__()
        column_count, scales = len(self.columns), self.scales
        object.__setattr__(self, "k", require_count("k", self.k, most=MAX_COMPONENTS))
        if scales is not None:
            is_sequence = isinstance(scales, list | tuple | np.ndarray)
            parsed_scales = tuple(
                validate_scale("scales", entry, tunable=False) for entry in (scales if is_sequence else [scales])
            )
            if is_sequence and (
                len(parsed_scales) != column_count or len({isinstance(entry, float) for entry in parsed_scales}) > 1
            ):
                raise ModelError(
                    f"scales needs one entry for each of the {column_count} columns: all known, or all priors."
                )
            object.__setattr__(self, "scales", parsed_scales if len(parsed_scales) > 1 else parsed_scales[0])
        covariance = self.covariance or ("diagonal" if self.known_scales else "full")
        object.__setattr__(self, "covariance", "diagonal" if covariance == "diag" else covariance)
        require_choice("covariance", self.covariance, list(STRUCTURES))
        if isinstance(self.scales, tuple) and not self.structure.per_column:
            raise ModelError("A spherical covariance has one scale for all the columns.")
        self.require_location_prior("means")
        if self.weights is not None and not isinstance(self.weights, Dirichlet):
            raise ModelError(f"weights must be a Dirichlet, such as Dirichlet(1), not {self.weights!r}.")
        if self.floor is not None:
            if not isinstance(self.floor, list | tuple | np.ndarray) or len(self.floor) != column_count:
                raise ModelError(f"floor needs an sd of at least 0 for each of the {column_count} columns.")
            object.__setattr__(
                self, "floor", tuple(0.0 if entry == 0 else require_positive("floor", entry) for entry in self.floor)
            )
        if self.n_parameters > MAX_PARAMETERS:
            raise ModelError(
                f"This mixture has {self.n_parameters:,} parameters; the limit is {MAX_PARAMETERS:,}. "
                'Use fewer columns or covariance="diagonal".'
            )

    @property
    def title(self) -> str:
        return f"mixture of {self.k}" + f", {self.covariance}" * (self.covariance != "full")

    @property
    def structure(self) -> Structure:
        structure = STRUCTURES[self.covariance]
        return structure._replace(correlated=structure.correlated and len(self.columns) > 1)

    @property
    def column_scales(self) -> tuple[Scale, ...]:
        """One for each column, or just one if spherical."""
        count = self.structure.get_scale_shape(self.k, len(self.columns))[1]
        return self.scales if isinstance(self.scales, tuple) else (self.scales,) * count

    @property
    def known_scales(self) -> bool:
        return isinstance(self.scales[0] if isinstance(self.scales, tuple) else self.scales, float)

    @property
    def n_parameters(self) -> int:
        column_count = len(self.columns)
        covariance_count, sd_count = self.structure.get_scale_shape(self.k, column_count)
        correlation_count = column_count * (column_count - 1) // 2 * self.structure.correlated
        return (
            self.k
            - 1
            + self.k * column_count
            + covariance_count * (sd_count * (not self.known_scales) + correlation_count)
        )

    def bind(self, table: Table) -> MixtureProblem:
        values = self.extract_training_matrix(table)
        if (
            len(np.unique(values[:2000], axis=0)) < self.k
            and (distinct_count := len(np.unique(values, axis=0))) < self.k
        ):
            raise DataError(f"k is {self.k}, but there are only {distinct_count} distinct rows. Use fewer components.")
        sds, scales, floor = values.std(axis=0, ddof=1), self.scales, self.floor
        if self.structure.correlated and np.linalg.matrix_rank((values - values.mean(axis=0)) / sds, 1e-7) < len(sds):
            raise DataError(
                "The columns are collinear, or outnumber the rows, so they have no joint density. "
                'Remove a column, or use covariance="diagonal".'
            )
        if scales is None:
            component_sds = list(map(estimate_component_sd, values.T))
            component_sds = component_sds if self.structure.per_column else [np.sqrt(np.mean(np.square(component_sds)))]
            priors = tuple(InverseGamma(SCALE_SHAPE, SCALE_SHAPE * sd**2) for sd in component_sds)
            scales = priors if len(priors) > 1 else priors[0]
            if floor is None and any(rounding_sds := list(map(_estimate_rounding_sd, values.T))):
                floor = rounding_sds if self.structure.per_column else [max(rounding_sds)] * len(sds)
        means = self.means or Gaussian(values.mean(axis=0), NARROW_TABLE_MEAN_SDS.get(len(sds), MEAN_SD) * sds)
        model = replace(self, means=means, scales=scales, weights=self.weights or Dirichlet(CONCENTRATION), floor=floor)
        return MixtureProblem(model, table, values)

    def predict(self, draws: Draws, table: Table) -> MixturePrediction:
        return MixturePrediction(self, draws, table)

    def compute_component_log_densities(self, draws: Draws, values: Array) -> Array:
        """log(weight × density): component by row by draw."""
        inverse_factors = draws["_inverse_roots"]
        log_dets = np.log(np.einsum("skii->ski", inverse_factors)).sum(axis=2)
        log_normalisers = np.log(np.maximum(draws["weights"], 1e-300)) + log_dets
        centre = values.mean(axis=0) if len(values) else 0.0
        centred, offsets = values - centre, np.einsum("skij,skj->kis", inverse_factors, draws["means"] - centre)
        log_terms = np.zeros((self.k, len(values), len(log_normalisers)))
        for component, column in np.ndindex(offsets.shape[:2]):
            whitened = centred @ inverse_factors[:, component, column].T
            whitened -= offsets[component, column]
            log_terms[component] -= np.square(whitened, out=whitened)
        log_terms /= 2
        log_terms += (log_normalisers.T - len(self.columns) * LOG_2PI / 2)[:, None]
        return log_terms

    def compute_log_densities(self, draws: Draws, values: Array) -> Array:
        return log_sum_exp(self.compute_component_log_densities(draws, values), axis=0)

    def get_marginals(self, draws: Draws) -> tuple[Array, Array, Array]:
        return draws["weights"][..., None], draws["means"], np.einsum("skii->ski", draws["covariances"])

    def sample_rows(self, draws: Draws, draw_indices: Array, rng: np.random.Generator) -> Array:
        component = (draws["weights"][draw_indices].cumsum(axis=1)[:, :-1] < rng.random((len(draw_indices), 1))).sum(
            axis=1
        )
        factors = np.linalg.cholesky(draws["covariances"])[draw_indices, component]
        return draws["means"][draw_indices, component] + np.einsum(
            "nij,nj->ni", factors, rng.standard_normal(factors.shape[:2])
        )


def _estimate_rounding_sd(column: Array) -> float:
    """Return 0.6 grid steps if values repeat, else 0. At that sd, centring on a grid point gains no likelihood."""
    distinct = np.unique(column)
    return float(0.6 * np.diff(distinct).min()) if len(distinct) < len(column) else 0.0


class MixturePrediction(JointPrediction):
    model: Mixture

    @cached_property
    def membership(self) -> pd.DataFrame:
        """The probability that each row belongs to each component."""
        probabilities = np.empty((len(self), self.model.k))
        for block in iter_row_blocks(len(self), len(self.weights), least=200):
            log_terms = self.model.compute_component_log_densities(self.draws, self.values[block])
            probabilities[block] = np.exp(log_terms - log_sum_exp(log_terms, axis=0)).mean(axis=2).T
        return pd.DataFrame(probabilities, self.index).rename_axis(columns="component")

    def to_frame(self, prob: float = 0.89) -> pd.DataFrame:
        membership_columns = {f"component {j}": column.to_numpy() for j, column in self.membership.items()}
        return super().to_frame().assign(component=self.membership.to_numpy().argmax(axis=1), **membership_columns)
