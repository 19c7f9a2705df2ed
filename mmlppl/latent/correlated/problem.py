"""The questions about rows whose answers change when their noise is correlated."""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtr

from mmlppl.arrays import Array, Draws, Rows, iter_row_blocks, normal_logpdf
from mmlppl.core.prediction import Prediction
from mmlppl.core.solutions import Exact, PointEstimate, Request
from mmlppl.errors import ModelError
from mmlppl.latent.correlated.forecast import predict_series, standardise_residuals
from mmlppl.latent.correlated.solution import solve_correlated
from mmlppl.latent.levels.nesting import build_sums, is_nested
from mmlppl.latent.problem import RegressionProblem
from mmlppl.tables.table import Table


class CorrelatedProblem(RegressionProblem):
    def _solve(self, request: Request) -> Exact | None:
        return solve_correlated(self, request)

    def _compute_innovations(self, draws: Draws, rows: Array) -> tuple[Array, Array, Array]:
        """Return some rows' standard innovations given their earlier rows, with their coefficients and sds."""
        regression = self.neighbour_regression
        coefficients, sds = regression.solve(draws["noise_corr"], rows)
        columns = np.column_stack([rows, np.maximum(regression.neighbours[rows], 0)])
        standardised = standardise_residuals(self, draws, columns)[0]
        return (standardised[..., 0] - np.vecdot(coefficients, standardised[..., 1:])) / sds, coefficients, sds

    def _condition_on_other_rows(self, draws: Draws, selection: Rows) -> tuple[Array, Array]:
        """Return each row's z-score and sd given all the other rows (Bürkner, Gabry and Vehtari, 2021)."""
        rows, neighbours = np.arange(len(self.modelled))[selection], self.neighbour_regression.neighbours
        innovations, _, sds = self._compute_innovations(draws, rows)
        gradients, precisions = innovations / sds, sds**-2
        dependents, slots = np.nonzero(np.isin(neighbours, rows))
        if len(dependents):
            innovations, coefficients, sds = self._compute_innovations(draws, dependents)
            loadings = coefficients[:, np.arange(len(slots)), slots] / sds
            owners = (neighbours[dependents, slots][:, None] == rows).astype(float)
            gradients, precisions = gradients - innovations * loadings @ owners, precisions + loadings**2 @ owners
        return (gradients / np.sqrt(precisions)).T, (
            standardise_residuals(self, draws, rows)[1] / np.sqrt(precisions)
        ).T

    def compute_log_likelihood(self, draws: Draws, rows: Rows) -> Array:
        indices, parts = np.arange(len(self.modelled))[rows], []
        for block in iter_row_blocks(len(indices), max(4 * len(draws["coef"]), 1000)):
            z_scores, sds = self._condition_on_other_rows(draws, indices[block])
            parts.append(normal_logpdf(z_scores * sds, sds**2))
        return np.vstack(parts) + self.log_slopes[rows, None]

    def compute_conditional_cdf(self, draws: Draws, rows: Rows, rng: np.random.Generator) -> Array:
        return ndtr(self._condition_on_other_rows(draws, rows)[0] * (1 if self.model.response.is_increasing else -1))

    def compute_group_log_likelihood(self, draws: Draws, codes: Array, rng: np.random.Generator) -> Array:
        if not is_nested(self.locations.series, codes):
            raise ModelError(
                f"Under {self.model.correlation}, groups= must leave out whole series. To leave out the latest times, "
                "use cross_validate(time=, horizon=)."
            )
        sums, totals = build_sums(codes).tocsc(), 0.0
        for block in iter_row_blocks(len(codes), 4 * len(draws["coef"])):
            innovations, _, sds = self._compute_innovations(draws, rows := np.arange(block.start, block.stop))
            sds = sds * standardise_residuals(self, draws, rows)[1]
            totals += sums[:, block] @ (normal_logpdf(innovations * sds, sds**2) + self.log_slopes[rows]).T
        return np.asarray(totals)

    def find_posterior_mode(self, sample: Callable[[], Draws]) -> PointEstimate:
        proposal = self.engine.proposal
        params = self.latent.build_draws(points := proposal.reference[None], proposal.integrand.condition(points).mean)
        totals = self.compute_group_log_likelihood(
            params, np.zeros(len(self.modelled), dtype=int), np.random.default_rng(0)
        )
        note = "The scales and correlations are at their marginal mode, and the coefficients at their mode given those."
        return PointEstimate(params, float(totals.sum()), 0, (note,))

    def _simulate_response(self, draw: Draws, rng: np.random.Generator) -> tuple[Array, None]:
        from scipy.sparse.linalg import spsolve

        inputs = self.get_inputs()
        sds = np.broadcast_to(inputs.compute_parameters(self.model, draw)["noise_sd"], (len(inputs.offset), 1))
        whitener = self.neighbour_regression.build_whitener(draw["noise_corr"], sds.T)[0].tocsc()
        whitener.sum_duplicates()
        noise = spsolve(whitener, rng.standard_normal(len(sds)))
        return self.model.response.to_observed(inputs.compute_linear(draw)[:, 0] + noise), None

    def predict(self, draws: Draws, table: Table) -> Prediction:
        return self.attach_history(predict_series(self.model, draws, table, self if len(self.table) else None))
