"""Several outputs (PRML 3.1.5): independent regressions that share one design and one factorisation."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mmlppl.arrays import Array, Draws, Rows
from mmlppl.core.base import Problem, TextbookValue
from mmlppl.core.prediction import Prediction, Spread
from mmlppl.core.solutions import Exact, Moments, PointEstimate, ReferenceStatistics, Request, Scores, State, Variable
from mmlppl.errors import DataError, format_list
from mmlppl.latent.problem import RegressionProblem
from mmlppl.latent.specification import Specification
from mmlppl.latent.textbook import add_design, add_mean_priors
from mmlppl.tables.observed import Observed
from mmlppl.tables.table import Table

if TYPE_CHECKING:
    import pymc as pm


def split_draws(draws: Draws, count: int) -> list[Draws]:
    """Each output's own draws."""
    prefixes = (f"_output_{i}::" for i in range(count))
    return [
        {name.removeprefix(prefix): values for name, values in draws.items() if name.startswith(prefix)}
        for prefix in prefixes
    ]


class MultiOutputProblem(Problem):
    model: Specification
    parts: Sequence[RegressionProblem]

    def __init__(self, model: Specification, parts: Sequence[RegressionProblem]) -> None:
        self.model, self.parts, self.table, self.notes = model, parts, parts[0].table, parts[0].notes
        self.names = [part.observed.name for part in parts]
        values = np.column_stack([part.observed.values for part in parts])
        self.observed = Observed(format_list(self.names), values, omitted=parts[0].observed.omitted)
        self.variables = [
            Variable(variable.name, variable.coords | {"output": self.names}) for variable in parts[0].variables
        ]
        self.improper = parts[0].improper

    @property
    def tuned(self) -> dict[str, Any]:  # type: ignore[override]
        return {name: [part.tuned[name] for part in self.parts] for name in self.parts[0].tuned}

    @property
    def null_space(self) -> Array:  # type: ignore[override]
        return self.parts[0].null_space

    def find_unpredictable_rows(self, candidates: Array) -> Array:
        return self.parts[0].find_unpredictable_rows(candidates)

    def join_draws(self, draws: Sequence[Draws]) -> Draws:
        names = [name for name in draws[0] if not name.startswith("_")]
        private = {f"_output_{i}::{name}": values for i, part in enumerate(draws) for name, values in part.items()}
        if "_log_adjustment" in draws[0]:
            private["_log_adjustment"] = np.sum([part["_log_adjustment"] for part in draws], axis=0)
        return {name: np.stack([part[name] for part in draws], axis=-1) for name in names} | private

    def _pair_draws(self, draws: Draws) -> Iterator[tuple[RegressionProblem, Draws]]:
        return zip(self.parts, split_draws(draws, len(self.parts)), strict=True)

    def build_textbook_model(self) -> pm.Model:
        import pymc as pm

        with pm.Model(coords=self.variables[0].coords) as model:
            x = add_design(self.model.design, self.table)
            y = pm.Data("y_data", np.column_stack([part.modelled for part in self.parts]), dims=("row", "output"))
            outputs = []
            for i, part in enumerate(self.parts):
                with pm.Model(f"output_{i}") as submodel:
                    coef, noise_sd, _ = add_mean_priors(part.model, self.table, part.tuned)
                named = {name.removeprefix(f"output_{i}::"): value for name, value in submodel.named_vars.items()}
                outputs.append(named | {"coef": coef, "noise_sd": noise_sd})
            stacked = {
                name: pm.math.stack([variables[name] for variables in outputs], axis=-1)
                for name in ("coef", "noise_sd")
            }
            for name, coords, _ in self.variables:
                if name not in self.tuned:
                    pm.Deterministic(
                        name, pm.math.stack([variables[name] for variables in outputs], axis=-1), dims=tuple(coords)
                    )
            shape = (x.shape[0], len(self.parts))
            inputs, linear, noise_sd = self.parts[0].get_inputs(), x @ stacked["coef"], stacked["noise_sd"]
            if self.model.design.formula.offsets:
                linear = linear + pm.Data("offset", inputs.offset, dims="row")[:, None]
            if inputs.weights is not None:
                noise_sd = noise_sd / pm.math.sqrt(pm.Data("weights", inputs.weights, dims="row"))[:, None]
            pm.Normal("y", linear, noise_sd, observed=y, shape=shape, dims=("row", "output"))
        return model

    def compute_textbook_values(self, draws: Draws) -> dict[str, TextbookValue]:
        by_output = (part.compute_textbook_values(part_draws) for part, part_draws in self._pair_draws(draws))
        return {f"output_{i}::{name}": value for i, values in enumerate(by_output) for name, value in values.items()}

    def find_solution(self, request: Request) -> Exact | None:
        return self._join_solutions([part.find_solution(request) for part in self.parts])

    def restore_solution(self, state: State) -> Exact | None:
        states = state.get("parts", [{}] * len(self.parts))
        return self._join_solutions(
            [part.restore_solution(part_state) for part, part_state in zip(self.parts, states, strict=True)]
        )

    def _join_solutions(self, solutions: list[Exact | None]) -> Exact | None:
        return None if None in solutions else MultiOutputSolution(self, list(filter(None, solutions)))

    def complete_draws(self, draws: Draws) -> Draws:
        return self.join_draws(
            [
                p.complete_draws({name: values[..., i] for name, values in draws.items()})
                for i, p in enumerate(self.parts)
            ]
        )

    def estimate_rounding_error(self, draws: Draws) -> float:
        return sum(part.estimate_rounding_error(part_draws) for part, part_draws in self._pair_draws(draws))

    def compute_log_likelihood(self, draws: Draws, rows: Rows) -> Array:
        return np.sum(
            [part.compute_log_likelihood(part_draws, rows) for part, part_draws in self._pair_draws(draws)], axis=0
        )

    def sample_prior(self, rng: np.random.Generator) -> Draws:
        return self.join_draws([part.sample_prior(rng) for part in self.parts])

    def simulate(self, draw: Draws, rng: np.random.Generator) -> dict[str, Array]:
        return {
            name: values
            for part, part_draws in self._pair_draws(draw)
            for name, values in part.simulate(part_draws, rng).items()
        }

    def maximize_likelihood(self) -> PointEstimate:
        return self._join_estimates([part.maximize_likelihood() for part in self.parts])

    def find_posterior_mode(self, sample: Callable[[], Draws]) -> PointEstimate:
        def build_sampler(i: int) -> Callable[[], Draws]:
            return lambda: split_draws(sample(), len(self.parts))[i]

        return self._join_estimates([part.find_posterior_mode(build_sampler(i)) for i, part in enumerate(self.parts)])

    def _join_estimates(self, estimates: list[PointEstimate]) -> PointEstimate:
        def stack_extra(name: str) -> Callable[[], Array]:
            return lambda: np.stack([estimate.extras[name]() for estimate in estimates], axis=-1)

        return PointEstimate(
            self.join_draws([estimate.params for estimate in estimates]),
            sum(estimate.log_likelihood for estimate in estimates),
            sum(estimate.n_parameters for estimate in estimates),
            tuple(
                f"{name}: {note}"
                for name, estimate in zip(self.names, estimates, strict=True)
                for note in estimate.notes
            ),
            {name: stack_extra(name) for name in estimates[0].extras},
        )

    def get_state(self) -> State:
        return self.parts[0].get_state() | {"log_jacobians": tuple(part.log_jacobian for part in self.parts)}

    def state_discloses_rows(self) -> bool:
        return self.parts[0].state_discloses_rows()

    def has_same_state(self, other: Problem) -> bool:
        return self.parts[0].has_same_state(other)


class MultiOutputSolution(Exact):
    def __init__(self, problem: MultiOutputProblem, parts: list[Exact]) -> None:
        self.problem, self.parts, self.method = problem, parts, parts[0].method
        self.error = sum(part.error for part in parts)  # they share their nodes, so their errors may add up
        self.effective_size = min(part.effective_size for part in parts)

    def get_state(self) -> State:
        return {"parts": [part.get_state() for part in self.parts]}

    @property
    def log_evidence(self) -> float:
        return sum(part.log_evidence for part in self.parts)

    def compute_moments(self, variables: Sequence[Variable], probabilities: Array) -> Moments:
        by_output = (part.compute_moments(self.problem.parts[0].variables, probabilities) for part in self.parts)
        stacked = (np.stack(values, -1) for values in zip(*by_output, strict=True))
        return Moments(*(values.reshape(*values.shape[:-2], -1) for values in stacked))

    def sample(self, count: int, rng: np.random.Generator) -> Draws:
        return self.problem.join_draws([part.sample(count, rng) for part in self.parts])

    def predict(self, table: Table) -> Prediction:
        return MultiOutputPrediction(self.problem.names, [part.predict(table) for part in self.parts])

    def compute_scores(self) -> Scores:
        by_output = [part.compute_scores() for part in self.parts]
        loo, lppd, variance = np.sum([(scores.loo, scores.lppd, scores.variance) for scores in by_output], axis=0)
        total = Scores.from_lppd(loo, lppd, variance, float(np.linalg.norm([scores.error for scores in by_output])))
        return total._replace(reason=next((scores.reason for scores in by_output if scores.reason), None))

    def compute_reference_statistics(self, draws: Draws) -> ReferenceStatistics:
        references = [
            part.compute_reference_statistics(part_draws)
            for part, part_draws in zip(self.parts, split_draws(draws, len(self.parts)), strict=True)
        ]
        named = list(zip(self.problem.names, references, strict=True))
        correlation = np.zeros((sum(len(reference.labels) for reference in references),) * 2)
        for i, reference in enumerate(
            references
        ):  # the outputs are independent, and scales' correlations are not known
            start, size, known = i * len(reference.labels), len(reference.labels), len(reference.correlation)
            correlation[start : start + size, start : start + size] = np.nan
            correlation[start : start + known, start : start + known] = reference.correlation
        return ReferenceStatistics(
            [f"{name}: {label}" for name, reference in named for label in reference.labels],
            np.hstack([reference.values for reference in references]),
            Moments.concatenate([reference.moments for reference in references]),
            correlation,
            [
                test._replace(quantity=f"{name}: {test.quantity}")
                for name, reference in named
                for test in reference.predictive
            ],
            lambda index, values: references[index // len(references[0].labels)].cdf(
                index % len(references[0].labels), values
            ),
            min(reference.effective_size for reference in references),
        )


class MultiOutputPrediction(Prediction):
    """Arrays have one column for each output, and ``outputs`` holds each one's own prediction."""

    def __init__(self, names: list[str], parts: Sequence[Prediction]) -> None:
        super().__init__(parts[0].index, parts[0].outside)
        self.outputs, self.parts, self.columns = dict(zip(names, parts, strict=True)), parts, tuple(names)
        self.centre = "median" if any(part.centre == "median" for part in parts) else "mean"

    def _compute_spread(self) -> Spread:
        return Spread(*np.stack([part.spread for part in self.parts], axis=-1))

    def quantile(self, prob: float) -> Array:
        return np.column_stack([part.quantile(prob) for part in self.parts])

    def encode_observations(self, y: Any) -> Array:
        values = np.asarray(y[list(self.columns)] if isinstance(y, pd.DataFrame) else y, dtype=float)
        if values.shape != (len(self), len(self.parts)) or not np.isfinite(values).all():
            raise DataError(
                f"y must be finite, with {len(self)} rows and a column for each of {format_list(self.columns)}."
            )
        return values

    def logpdf_at(self, values: Array, rows: Array) -> Array:
        return np.sum([part.logpdf_at(values[:, j], rows) for j, part in enumerate(self.parts)], axis=0)

    def cdf_at(self, values: Array, rows: Array) -> Array:
        cdf, (rows, outputs) = np.empty(len(values)), np.divmod(rows, len(self.parts))
        for j, part in enumerate(self.parts):
            cdf[outputs == j] = part.cdf_at(values[outputs == j], rows[outputs == j])
        return cdf
