"""A NUTS sample of one density, and what can be computed from it: leave-one-out and the evidence."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial, reduce

import numpy as np

from mmlppl.arrays import Array, Draws, Rows, log_sum_exp
from mmlppl.backend.density import Chains, Density
from mmlppl.backend.forms import FastForm
from mmlppl.backend.preconditioning import AffineMap, find_conditional_modes, fit_affine_map, sample_start
from mmlppl.backend.sampling import (
    DEFAULT_DRAWS,
    Diagnostics,
    Settings,
    compute_effective_sizes,
    diagnose_chains,
    sample_until_converged,
)
from mmlppl.backend.textbook import TextbookDensity, isolate_pymc
from mmlppl.bridging.bridge import Evidence, estimate_bridge_evidence, estimate_laplace_evidence
from mmlppl.bridging.modes import MultimodalSampler
from mmlppl.bridging.tempering import estimate_loo_by_tempering
from mmlppl.core.base import TEXTBOOK_PREFIX, Problem
from mmlppl.errors import DataError, ModelError
from mmlppl.inference.scores import Pointwise, compute_pointwise_from_draws
from mmlppl.parallel import limit_blas_threads

SAMPLING, BRIDGING, REFITTING, SIMULATING = range(4)
_REFIT_SE = 0.02
_MIN_DIMENSION_FOR_LONG_STEPS = 10
"""In fewer dimensions long steps stick, which makes a bridge's standard error too small."""


class Sample(ABC):
    density: Density
    chains: Chains
    diagnostics: Diagnostics
    settings: Settings
    n_rows: int

    @abstractmethod
    def compute_log_likelihood(self, rows: Rows) -> Array:
        """Rows by draws."""

    @abstractmethod
    def refit_without_row(self, row: int) -> Sample:
        """A sample without one row, whose ``compute_log_likelihood`` still covers every row."""

    @abstractmethod
    def estimate_log_integral(self, rng: np.random.Generator, target_se: float) -> Evidence:
        """Of prior times likelihood, on the observed scale, even where the prior is improper."""

    def approximate_evidence(self) -> Evidence:
        points = self.chains.flat
        return estimate_laplace_evidence(self.density, np.median(points, axis=0), points.std(axis=0))

    def compute_psis_scores(self) -> Pointwise:
        return _score_rows(self.compute_log_likelihood, self.n_rows, len(self.chains.flat), self.diagnostics)

    def score_held_out_row(self, row: int) -> float:
        """A row's log density given the others. NaN if the refit fails."""
        try:
            refitted = self.refit_without_row(row)
        except DataError, ModelError:
            return np.nan
        if refitted.diagnostics.r_hat > 1.05:
            return np.nan
        values = refitted.compute_log_likelihood(np.array([row]))[0]
        estimate = float(log_sum_exp(values) - np.log(len(values)))
        ratios = np.exp(values - estimate).reshape(1, len(refitted.chains.points), -1)
        if ratios.var() <= _REFIT_SE**2 * compute_effective_sizes(ratios)[0]:
            return estimate
        # Few draws reach a gross outlier. Its density is also a ratio of two evidences.
        reduced_evidence = refitted.estimate_log_integral(self.settings.create_rng(REFITTING, row, 1), _REFIT_SE / 2)
        return (
            self._full_evidence.log - reduced_evidence.log
            if max(self._full_evidence.se, reduced_evidence.se) < 0.2
            else np.nan
        )

    @cached_property
    def _full_evidence(self) -> Evidence:
        return self.estimate_log_integral(self.settings.create_rng(BRIDGING), _REFIT_SE / 2)


class ProblemSample(Sample):
    """Of a declared model. ``scored`` has the rows that the log likelihood covers."""

    problem: Problem
    scored: Problem
    draws: Draws
    notes: tuple[str, ...] = ()
    has_fast_form = True
    explorer: MultimodalSampler | None = None
    log_offset: float
    """Added to the log integral of ``density`` to give the log evidence on the observed scale."""

    def compute_log_density(self, draw_indices: Array) -> Array:
        """Return the fast form's log density at some draws, in the textbook's variables."""
        return self.density.evaluate_terms(self.chains.flat[draw_indices])[:, 0]

    def compute_log_likelihood(self, rows: Rows) -> Array:
        return self.scored.compute_log_likelihood(self.draws, rows)

    def compute_psis_scores(self) -> Pointwise:
        return score_draws(self.problem, self.draws, self.diagnostics)

    def refit_without_row(self, row: int) -> ProblemSample:
        refitted = sample_problem(self.problem.drop_rows(np.array([row])), self.settings, REFITTING, row)
        refitted.scored = self.problem
        return refitted

    def estimate_log_integral(self, rng: np.random.Generator, target_se: float) -> Evidence:
        evidence = estimate_bridge_evidence(self.density, self.chains, rng, target_se)
        share_error = self.explorer.share_error if self.explorer else 0.0
        return evidence.add_log_factor(self.log_offset, share_error).mark_unreliable(self.diagnostics.trouble)

    def approximate_evidence(self) -> Evidence:
        return super().approximate_evidence().add_log_factor(self.log_offset)

    def _explore_modes(self, form: FastForm, rng: np.random.Generator) -> None:
        """Sample from each mode that ``form.candidates`` leads to, and weigh the modes."""
        with limit_blas_threads():  # BLAS threads only contend on such narrow matrices
            explorer = self.explorer = MultimodalSampler(self.density, form, rng)
            self.chains, self.diagnostics = sample_until_converged(
                explorer.sample, self.settings, rng, has_jumped=lambda: explorer.has_jumped
            )
        self.density, self.notes = explorer.labelled, explorer.notes


def _score_rows(
    log_likelihood: Callable[[Rows], Array], row_count: int, draw_count: int, diagnostics: Diagnostics
) -> Pointwise:
    return compute_pointwise_from_draws(
        log_likelihood, row_count, draw_count, np.clip(diagnostics.ess / draw_count, 0.1, 1)
    )


def score_draws(problem: Problem, draws: Draws, diagnostics: Diagnostics) -> Pointwise:
    """PSIS and WAIC from MCMC draws, before any refit."""
    row_count, draw_count = problem.observed.row_count, len(draws[problem.variables[0].name])
    scores = _score_rows(partial(problem.compute_log_likelihood, draws), row_count, draw_count, diagnostics)
    if (integrated := problem.compute_integrated_log_likelihood(draws)) is None:
        return scores
    integrated_scores = compute_pointwise_from_draws(integrated.__getitem__, row_count, integrated.shape[1], 1.0)
    return replace(integrated_scores, excess=scores.lppd - integrated_scores.loo, variance=scores.variance)


def sample_problem(problem: Problem, settings: Settings, *stream: int) -> ProblemSample:
    if problem.parts:
        return ProductSample(problem, settings, *stream)
    form = problem.build_fast_form()
    return FastFormSample(problem, form, settings, *stream) if form else TextbookSample(problem, settings, *stream)


class ProductSample(ProblemSample):
    def __init__(self, problem: Problem, settings: Settings, *stream: int) -> None:
        self.problem, self.scored, self.n_rows = problem, problem, problem.observed.row_count
        self.settings = replace(settings, draws=settings.draws or DEFAULT_DRAWS)  # the parts must be equally long
        self.parts = [sample_problem(part, self.settings, *stream, i + 1) for i, part in enumerate(problem.parts)]
        self.has_fast_form = all(part.has_fast_form for part in self.parts)
        diverging = np.any([part.chains.statistics["diverging"] for part in self.parts], axis=0)
        self.chains = Chains(
            np.concatenate([part.chains.points for part in self.parts], axis=2), {"diverging": diverging}
        )
        self.diagnostics, self.draws = (
            diagnose_chains(self.chains),
            problem.join_draws([part.draws for part in self.parts]),
        )

    def compute_log_density(self, draw_indices: Array) -> Array:
        return np.sum([part.compute_log_density(draw_indices) for part in self.parts], axis=0)

    def estimate_log_integral(self, rng: np.random.Generator, target_se: float) -> Evidence:
        return reduce(Evidence.multiply_by, (part.estimate_log_integral(rng, target_se) for part in self.parts))

    def approximate_evidence(self) -> Evidence:
        return reduce(Evidence.multiply_by, (part.approximate_evidence() for part in self.parts))


class FastFormSample(ProblemSample):
    def __init__(self, problem: Problem, form: FastForm, settings: Settings, *stream: int) -> None:
        self.problem, self.scored, self.settings = problem, problem, settings
        self.n_rows, self.form = problem.observed.row_count, form
        self.density, self.log_offset = Density.from_form(form), problem.log_jacobian + form.log_labellings
        rng = settings.create_rng(SAMPLING, *stream)
        if form.candidates is None:
            is_gentle = form.is_gentle and form.n_dim >= _MIN_DIMENSION_FOR_LONG_STEPS
            self.chains, self.diagnostics = sample_until_converged(
                self.density.sample, settings, rng, is_gentle=is_gentle
            )
        else:
            self._explore_modes(form, rng)
        self.draws = form.draws(self.density.evaluate_values(self.chains.flat))

    def score_held_out_row(self, row: int) -> float:
        """A refit would have to find and weigh the modes again, so first try to temper the row out of the draws."""
        log_density, explorer = None, self.explorer
        if explorer and explorer.has_several_modes and self.diagnostics.mixed:
            rng = self.settings.create_rng(REFITTING, row, 2)
            log_density = estimate_loo_by_tempering(
                partial(self.problem.build_tempered_form, row), explorer, self.chains.flat, rng
            )
        return super().score_held_out_row(row) if log_density is None else log_density


class TextbookSample(ProblemSample):
    """NUTS on ``problem.textbook()``: the general method."""

    has_fast_form = False

    def __init__(self, problem: Problem, settings: Settings, *stream: int) -> None:
        self.problem, self.scored, self.settings = problem, problem, settings
        self.n_rows, rng = problem.observed.row_count, settings.create_rng(SAMPLING, *stream)
        with isolate_pymc():
            textbook = TextbookDensity(
                problem.build_textbook_model(), [variable.name for variable in problem.variables]
            )
            identity = AffineMap(np.zeros_like(textbook.initial_point), np.eye(textbook.location_count))
            unconstrained = Density.from_form(textbook.create_form(identity))
        coordinates = fit_affine_map(unconstrained, textbook.initial_point, textbook.location_count)
        self.log_offset = problem.log_jacobian + np.linalg.slogdet(coordinates.root).logabsdet

        form = textbook.create_form(coordinates)
        self.density = Density.from_form(form)
        self.density.start = partial(sample_start, self.density)
        self.chains, self.diagnostics = sample_until_converged(
            partial(self.density.sample, adaptation="low_rank"), settings, rng
        )
        modes = find_conditional_modes(self.density, self.chains.flat, textbook.location_count, rng)
        if len(modes) > 1:
            self._explore_modes(replace(form, candidates=lambda rng: modes), rng)
        self.draws = self._complete_draws(form.draws(self.density.evaluate_values(self.chains.flat)))

    def _complete_draws(self, recorded: Draws) -> Draws:
        draws = {TEXTBOOK_PREFIX + name: values for name, values in recorded.items()}
        for variable in self.problem.variables:
            if variable.name in recorded:
                draws[variable.name] = recorded[variable.name].reshape(len(self.chains.flat), *variable.shape)
        completed = self.problem.complete_draws(draws)
        return {name: values for name, values in completed.items() if not name.startswith(TEXTBOOK_PREFIX)}
