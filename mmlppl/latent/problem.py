"""A regression's ``Problem``: each of its questions, routed to the module that answers it."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from mmlppl.arrays import Array, Draws, compute_column_norms, iter_row_blocks
from mmlppl.backend.forms import FastForm
from mmlppl.core.base import Problem, TextbookValue
from mmlppl.core.solutions import Exact, PointEstimate, Request, State, flatten_draws
from mmlppl.core.weighted import WeightedSolution
from mmlppl.errors import ModelError
from mmlppl.formulas.correlation import Correlation
from mmlppl.latent import identifiability
from mmlppl.latent.bound import BoundRegression
from mmlppl.latent.completion import complete_draws
from mmlppl.latent.disclosure import discloses_rows
from mmlppl.latent.estimability import LEVERAGE_TOLERANCE, Estimability
from mmlppl.latent.fast import collapsed, whitened
from mmlppl.latent.levels.scores import LevelScorer
from mmlppl.latent.maximum_likelihood import maximize_likelihood
from mmlppl.latent.methods import solve_without_mcmc
from mmlppl.latent.posterior_mode import find_posterior_mode
from mmlppl.latent.rounding import find_coarse_step
from mmlppl.latent.sobol_solution import SobolSolution
from mmlppl.latent.specification import Specification
from mmlppl.latent.summary import Summary
from mmlppl.latent.textbook import build_textbook_model
from mmlppl.latent.textbook_values import convert_to_textbook
from mmlppl.likelihoods import Categorical
from mmlppl.tables.table import Table
from mmlppl.terms.processes import iter_processes

if TYPE_CHECKING:
    import pymc as pm


class RegressionProblem(BoundRegression):
    def __init__(self, model: Specification, table: Table, summary: Summary) -> None:
        super().__init__(model, table, summary)
        self._solutions: dict[Request, Exact | None] = {}
        if not summary.omitted.row_count:  # otherwise the omitted rows have passed already
            identifiability.require_proper_posterior(self)

    @cached_property
    def notes(self) -> tuple[str, ...]:  # type: ignore[override]
        model, outcomes = self.model, self.model.design.learnt.outcomes
        notes = [*identifiability.describe_unidentified(self), model.prior.fit_note if model.prior else None]
        if outcomes not in (None, ("0", "1")):
            scale = "log odds" if model.likelihood.link == "logit" else "probability"
            notes.append(f"The coefficients are for the {scale} of {outcomes[1]!r}.")
        if isinstance(family := model.likelihood, Categorical):
            notes.append(f"The coefficients are for the log odds against {family.levels[family.reference]!r}.")
            if model.groupings:
                pairs = zip(model.linear_predictors, family.describe_contrasts(), strict=True)
                notes += [f"{predictor.prefix}group_sd is for {contrast}." for predictor, contrast in pairs]
        if step := model.design.learnt.states.get("correlation", {}).get("step"):
            time = Correlation.from_text(model.correlation).time
            unit = " days" * (time in model.design.learnt.dates)
            notes += [f"noise_corr is between rows {step:.3g}{unit} apart in {time}."] * (round(step, 2) != 1)
        bases = {
            process.source: process.basis
            for predictor in model.linear_predictors
            for process in iter_processes(predictor)
        }
        notes += [
            f"{source} is approximated on {len(basis.knots)} knots, which omit {basis.error:.1%} of the noise variance."
            + " For more, raise k=." * (basis.error > 0.05)
            for source, basis in bases.items()
            if basis.error
        ]
        return tuple(filter(None, notes))

    def find_solution(self, request: Request) -> Exact | None:
        if request not in self._solutions:
            self._solutions[request] = self._solve(request)
        return self._solutions[request]

    def _solve(self, request: Request) -> Exact | None:
        return solve_without_mcmc(self, request)

    def restore_solution(self, state: State) -> Exact | None:
        if "nodes" in state:
            return WeightedSolution(self, **state)
        return SobolSolution.from_state(self, **state) if state else self.find_solution(Request())

    def build_fast_form(self) -> FastForm | None:
        if self.model.is_conjugate and self.latent.prior.single_scale_index is not None:
            return whitened.build_fast_form(self)
        return collapsed.build_fast_form(self) if collapsed.is_applicable(self) else None

    def build_textbook_model(self) -> pm.Model:
        return build_textbook_model(self.model, self.rows, self.recording, self.tuned)

    def compute_textbook_values(self, draws: Draws) -> dict[str, TextbookValue]:
        return convert_to_textbook(self.latent, draws)

    def maximize_likelihood(self) -> PointEstimate:
        return maximize_likelihood(self)

    def find_posterior_mode(self, sample: Callable[[], Draws]) -> PointEstimate:
        return find_posterior_mode(self, sample)

    def compute_integrated_log_likelihood(self, draws: Draws) -> Array | None:
        return collapsed.compute_left_out_log_densities(self, draws)

    def compute_group_log_likelihood(self, draws: Draws, codes: Array, rng: np.random.Generator) -> Array:
        totals = LevelScorer(self, draws, rng).score_groups(codes) if self.latent.prior.group_terms else None
        return super().compute_group_log_likelihood(draws, codes, rng) if totals is None else totals

    def get_state(self) -> State:
        if not self.model.is_conjugate:
            return {}
        triangle, log_weight = self.summary.factor.triangle, self.summary.log_weight
        return {"triangle": triangle, "log_weight": log_weight, "log_jacobians": (self.log_jacobian,)}

    def require_saveable_without_rows(self) -> None:
        if any(predictor.design.processes for predictor in self.model.linear_predictors):
            raise ModelError("A Gaussian process's knots are training rows, so save this fit with include_data=True.")

    def state_discloses_rows(self) -> bool:
        if any(state.information_root is not None for state in self.model.design.learnt.auxiliary.values()):
            return True  # only the mean's design is examined
        has_sums = self.model.is_conjugate or self.model.design.learnt.information_root is not None
        return has_sums and discloses_rows(self)

    def has_same_state(self, other: Problem) -> bool:
        factors = [problem.get_state()["triangle"] for problem in (self, other)]
        first, second = (factor / compute_column_norms(factors[0]) for factor in factors)
        return np.allclose(first.T @ first, second.T @ second, rtol=0, atol=1e-9)

    def with_model(self, model: Specification) -> RegressionProblem:  # type: ignore[override]
        problem = type(self)(model, self.table, self.summary)
        problem.streamed = self.streamed
        return problem

    @property
    def coarse_step(self) -> float | None:  # type: ignore[override]
        return find_coarse_step(self)

    @cached_property
    def _estimability(self) -> Estimability:
        return Estimability(self.model.design, self.projection)

    @cached_property
    def null_space(self) -> Array:  # type: ignore[override]
        return self._estimability.compute_null_space()

    def find_unpredictable_rows(self, candidates: Array) -> Array:
        if not (len(candidates) and len(self.table)):
            return candidates[:0]
        blocks = (candidates[block] for block in iter_row_blocks(len(candidates), self.model.design.width, 256))
        leverages = [self._estimability.compute_leverages(self.get_inputs(rows)) for rows in blocks]
        return candidates[np.concatenate(leverages) > 1 - LEVERAGE_TOLERANCE]

    def complete_draws(self, draws: Draws) -> Draws:
        return complete_draws(self.latent, self.engine.prior.space, draws)

    def compute_checked_quantities(self, draws: Draws) -> dict[str, Array]:
        """Scales have heavy tails, so their logarithms are used. Local scales are included if the draws have them."""
        quantities: dict[str, Array] = {}
        for variable in self.variables:
            columns = zip(variable.labels, flatten_draws([variable], draws).T, strict=True)
            is_scale = (
                variable.name.endswith(("_sd", "length_scale")) or variable.name in self.model.likelihood.parameters
            )
            quantities |= {f"log {label}": np.log(values) for label, values in columns} if is_scale else dict(columns)
        prior = self.latent.prior
        if (points := prior.space.extract_points(draws)) is not None:
            for block, name, index in zip(prior.blocks, prior.pymc_names, prior.local_indices, strict=True):
                if index in prior.space.free:
                    quantities[f"log {name}_sd[{block.label}]"] = points[:, index]
        return quantities

    def estimate_rounding_error(self, draws: Draws) -> float:
        """The error in a log likelihood that is computed on the user's columns."""
        largest = np.abs(self.model.design.build_matrix(self.table, moved=False)).max(axis=0)
        error = 1e-15 * (np.abs(draws["coef"]) @ largest / draws["noise_sd"]).max()
        return float(10 * error * np.sqrt(len(self.table)) + len(self.table) * error**2)
