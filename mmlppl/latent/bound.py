"""A resolved regression bound to its rows: all that the inference methods read."""

from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from mmlppl.arrays import Array, Draws, Rows
from mmlppl.core.base import Problem
from mmlppl.core.solutions import Variable
from mmlppl.errors import require_not_none
from mmlppl.formulas.expression import require_column_name
from mmlppl.latent.correlated_integrand import CorrelatedRows
from mmlppl.latent.engine import Engine
from mmlppl.latent.inputs import Inputs
from mmlppl.latent.labelled_response import decode_levels
from mmlppl.latent.model import LatentModel
from mmlppl.latent.neighbours import Locations, NeighbourRegression
from mmlppl.latent.observations import Observations
from mmlppl.latent.recording import Recording, compute_entered_cdf, hash_censoring
from mmlppl.latent.simulation import simulate_response
from mmlppl.latent.specification import Specification
from mmlppl.latent.summary import Summary
from mmlppl.likelihoods.reparameterised import Labelled, Reparameterised
from mmlppl.solvers.factor import Projection
from mmlppl.tables.binary import decode_outcomes
from mmlppl.tables.observed import Observed
from mmlppl.tables.table import Table
from mmlppl.terms.groups import list_group_coords
from mmlppl.terms.processes import list_process_coords

_MAX_CACHED_SIZE = 1_000_000


class RowSource(Protocol):
    """Reads a stream's rows again."""

    problems: list[Any]

    def read_inputs(self, model: Specification, rows: Rows) -> Inputs: ...

    def compute_scores(self, solution: Any) -> Any: ...


class BoundRegression(Problem):
    model: Specification
    streamed: RowSource | None = None

    def __init__(self, model: Specification, table: Table, summary: Summary) -> None:
        self.model, self.table, self.summary = model, table, summary
        values = summary.observed[model.output or 0]
        self.recording, censoring = Recording.from_observed(model, values, table), hash_censoring(model, values, table)
        self.observed = Observed(model.response.name, values, model.recorded.discrete, summary.omitted, censoring)
        self.modelled, self.log_slopes, _ = self.recording
        self.projection = Projection.from_factor(summary.factor, model.design.width, model.output or 0)
        self.latent = LatentModel.from_specification(model, self.projection.design)
        self.engine = Engine(self.latent, self.projection, self.build_observations, self.build_correlated_rows)
        self.improper = self.latent.flat_count > 0 or getattr(model.noise_scale, "improper", False)
        self.variables = self._list_variables()

    def _list_variables(self) -> list[Variable]:
        predictors, space = self.model.linear_predictors, self.latent.prior.space
        variables = [
            Variable(
                f"{predictor.prefix}coef",
                {f"{predictor.prefix}term": predictor.design.labels[: predictor.design.coef_width]},
            )
            for predictor in predictors
            if predictor.is_reported
        ]
        if isinstance(family := self.model.likelihood, Reparameterised):
            reported = family.list_variables(self.model.design.labels[: self.model.design.coef_width]).items()
            variables[:0] = [Variable(name, coords, name != "baseline") for name, coords in reported]
        modelled = [predictor.parameter for predictor in predictors]
        scalars = (name for name in [*self.latent.parameters, "coef_sd", "tail_weight"] if name not in modelled)
        variables += [Variable(name) for name in scalars if not isinstance(space.get_prior(name), float)]
        if (structure := self.model.noise_structure) and self.model.noise_corr is None:
            variables.append(Variable("noise_corr", structure.coords))
        for predictor in predictors:
            all_coords = (list_process_coords(predictor) | list_group_coords(predictor)).items()
            variables += [Variable(name, coords, not name.endswith(("effect", "coef"))) for name, coords in all_coords]
        return variables

    @property
    def is_gaussian(self) -> bool:
        """Whether the effects are Gaussian given the hyperparameters."""
        return self.model.is_conjugate and not self.latent.prior.is_laplace.any()

    @property
    def tuned(self) -> dict[str, float]:  # type: ignore[override]
        names = (name for name in ("noise_sd", "coef_sd") if self.latent.prior.space.get_prior(name) == "evidence")
        return {name: self.engine.prior.space.get_prior(name) for name in names}

    @property
    def log_jacobian(self) -> float:
        omitted = self.summary.omitted_log_jacobians
        return float(self.log_slopes.sum()) + (omitted[self.model.output or 0] if omitted else 0.0)

    @property
    def log_scaling(self) -> float:
        """The Gaussian solvers also see each row multiplied by the root of its weight."""
        return self.log_jacobian + self.summary.log_weight / 2

    @cached_property
    def _all_inputs(self) -> Inputs:
        return Inputs.from_table(self.model, self.rows)

    def get_inputs(self, rows: Rows = slice(None)) -> Inputs:
        """A large Gaussian model's are built on demand, so that its memory does not grow with rows times columns."""
        if self.streamed:
            return self.streamed.read_inputs(self.model, rows)
        is_large = len(self.table) * self.model.design.width > _MAX_CACHED_SIZE
        if is_large and self.model.is_conjugate and not self.model.groupings:
            return Inputs.from_table(self.model, self.rows, rows)
        return self._all_inputs.take(rows)

    def build_observations(self, latent: LatentModel | None = None) -> Observations:
        return Observations.from_inputs(self.model, latent or self.latent, self.get_inputs(), self.recording)

    @cached_property
    def locations(self) -> Locations:
        return Locations.from_table(self.model, self.rows)

    @cached_property
    def neighbour_regression(self) -> NeighbourRegression:
        """Under ``correlation=``: of each row's noise on that of the earlier rows."""
        return NeighbourRegression.from_earlier_rows(require_not_none(self.model.noise_structure), self.locations)

    def build_correlated_rows(self, observations: Observations) -> CorrelatedRows:
        noise_matrix = next((inputs.loadings.dense for inputs in self.get_inputs().auxiliary), None)
        return CorrelatedRows(observations, self.neighbour_regression, noise_matrix)

    def compute_log_likelihood(self, draws: Draws, rows: Rows) -> Array:
        return self.recording.take(rows).compute_log_likelihood(self.model, self.get_inputs(rows), draws)

    def compute_conditional_cdf(self, draws: Draws, rows: Rows, rng: np.random.Generator) -> Array:
        """For a discrete or censored value it is uniform within the CDF's range there."""
        model, inputs, recording = self.model, self.get_inputs(rows), self.recording.take(rows)
        linear, parameters = inputs.compute_linear(draws), inputs.compute_parameters(model, draws)
        intervals, entry = recording.get_intervals(model), recording.columns.get("entry")
        cdf = compute_entered_cdf(model, intervals.upper[:, None], linear, parameters, entry)
        if model.recorded.discrete or model.is_censored or model.hurdle:
            below = compute_entered_cdf(model, intervals.lower[:, None], linear, parameters, entry)
            below[intervals.is_open_below], cdf[intervals.is_open_above] = 0, 1
            cdf = cdf - rng.random((len(cdf), 1)) * (cdf - below)
        return cdf if model.response.is_increasing else 1 - cdf

    def sample_prior(self, rng: np.random.Generator) -> Draws:
        points = self.latent.prior.space.sample_point(rng)[None]
        return self.latent.build_draws(points, self.latent.prior.sample_effects(points, rng), rng)

    def simulate_values(self, draw: Draws, rng: np.random.Generator) -> dict[str, Array]:
        return {self.observed.name: self._simulate_response(draw, rng)[0]}

    def _simulate_response(self, draw: Draws, rng: np.random.Generator) -> tuple[Array, Array | None]:
        return simulate_response(self.model, self.get_inputs(), self.observed.values, self.rows, draw, rng)

    def simulate(self, draw: Draws, rng: np.random.Generator) -> dict[str, Array]:
        (values, is_event), model = self._simulate_response(draw, rng), self.model
        if outcomes := model.design.learnt.outcomes:
            values = decode_outcomes(values > 0, outcomes)
        if isinstance(family := model.likelihood, Labelled):
            values = decode_levels(family, values)
        events = {} if is_event is None else {str(model.event): is_event.astype(int)}
        return {require_column_name(model.response.observed): values, **events}

    def remove_row(self, index: int, values: Array) -> Self:
        """Return the other rows, with any tuned scales held fixed. ``values`` is the row as the factor holds it."""
        factor = None if self.model.groupings else self.summary.factor.remove_row(values)
        problem: Any
        if factor is None:
            problem = self.drop_rows(np.array([index]))
        else:
            problem = type(self)(self.model, self.table, self.summary._replace(factor=factor))
        problem.engine.prior = problem.latent.prior.with_space(self.engine.prior.space)
        return problem
