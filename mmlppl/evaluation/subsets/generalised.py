"""A search for a binary or count response.

A weighted regression at the full model's mode scores every subset. Laplace's method then rescores the best, and
importance sampling estimates the remaining error.
"""

from functools import cached_property

import numpy as np
import pandas as pd

from mmlppl.arrays import Array, Draws, iter_row_blocks
from mmlppl.core.prediction import Prediction
from mmlppl.evaluation.subsets.result import Search
from mmlppl.integrators.sobol import resample_indices
from mmlppl.latent.problem import RegressionProblem
from mmlppl.priors import Beta
from mmlppl.solvers.laplace_subsets import LaplaceSubsets, Modes
from mmlppl.solvers.subsets import Subsets
from mmlppl.tables.reading import Data, coerce_table

_ELEMENT_BUDGET, _MAX_RESCORE_COUNT, _DRAW_COUNT = 4e6, 4096, 4000
_KNOWN_NOISE_ROW_COUNT = 10**7
"""This many rows of unit residuals fix the screening regression's noise sd at 1."""


class GeneralisedSearch(Search):
    def __init__(
        self, problem: RegressionProblem, g: float | None, model_prior: Beta | None, top: int, rng: np.random.Generator
    ) -> None:
        super().__init__(problem, g, model_prior)
        self._rng, self._laplace = rng, self._build_laplace_subsets()
        subsets = self._screen_subsets()
        rescore_count = int(np.clip(_ELEMENT_BUDGET / self.n_rows, max(top, 64), max(top, _MAX_RESCORE_COUNT)))
        screening_error = self._rescore_subsets(subsets, subsets.find_best(rescore_count))
        self._build_tables(subsets, top)

        best_masks = subsets.masks[subsets.find_best(5)]
        laplace_errors = self._laplace.estimate_errors(
            self._build_column_masks(best_masks), self._find_modes(best_masks), rng
        )
        self.error = float(np.ptp(laplace_errors) + screening_error)

    def _rescore_subsets(self, subsets: Subsets, top_indices: Array) -> float:
        """Rescore ``top_indices`` by Laplace's method and shift the others by the mean correction. Return the error."""
        null_log_evidence, *log_evidences = self._find_modes(np.append(0, subsets.masks[top_indices])).log_evidence
        corrections = np.array(log_evidences) - null_log_evidence - subsets.log_bayes_factors[top_indices]
        weights = np.exp(log_evidences - np.max(log_evidences))
        shift = np.average(corrections, weights=weights)  # the screening bias, weighted by evidence
        log_bayes_factors = subsets.log_bayes_factors + shift
        log_bayes_factors[top_indices] += corrections - shift
        subsets.rescore(log_bayes_factors)

        unscored_probability = max(1 - subsets.probabilities[top_indices].sum(), 0)
        return unscored_probability * np.sqrt(np.average((corrections - shift) ** 2, weights=weights))

    def _build_laplace_subsets(self) -> LaplaceSubsets:
        problem, inputs = self.problem, self.problem.get_inputs(slice(None))
        centred = self._centre_rows(self.design.build_matrix(problem.rows))
        self._column_scales = np.append(1, np.where(np.ptp(centred, axis=0) > 0, centred.std(axis=0), 1))
        columns, y = np.column_stack([np.ones(self.n_rows), centred]) / self._column_scales, problem.modelled
        likelihood = problem.model.likelihood
        self._start = np.eye(columns.shape[1])[0] * problem.latent.centres[""][0]
        information = y.mean() * (1 - y.mean()) if likelihood.binary else y.mean()
        precision = np.pad(information / self.g * columns[:, 1:].T @ columns[:, 1:], (1, 0))
        return LaplaceSubsets(likelihood, columns, y, inputs.offset, precision + np.diag(np.diag(precision)) * 1e-10)

    def _screen_subsets(self) -> Subsets:
        laplace = self._laplace
        usable = np.append(True, np.ptp(laplace.columns[:, 1:], axis=0) > 0)
        linear = laplace.columns @ laplace.find_modes(usable[None], self._start).weights[0]
        score, information = laplace.likelihood.slopes(laplace.y[:, 0], linear + laplace.offset[:, 0])
        roots = np.sqrt(np.maximum(information, 1e-12))
        weighted = np.column_stack([laplace.columns * roots[:, None], linear * roots + score / roots])
        triangle = np.zeros((weighted.shape[1],) * 2)
        triangle[: len(weighted)] = np.linalg.qr(weighted, mode="r")
        triangle[-1, -1] = np.sqrt(_KNOWN_NOISE_ROW_COUNT)
        return self._score_subsets(triangle[1:, 1:], _KNOWN_NOISE_ROW_COUNT)

    def _build_column_masks(self, masks: Array) -> Array:
        return np.column_stack([np.ones(len(masks), dtype=bool), masks[:, None] >> self._term_indices & 1 > 0])

    def _find_modes(self, masks: Array) -> Modes:
        blocks = iter_row_blocks(len(masks), len(self._start) ** 2 + 1000)
        block_modes = [
            self._laplace.find_modes(self._build_column_masks(masks[block]), self._start) for block in blocks
        ]
        return Modes(*map(np.concatenate, zip(*block_modes, strict=True)))

    @cached_property
    def _draws(self) -> Draws:
        """Draws from a systematic sample of the subsets, by probability."""
        masks, mask_indices = np.unique(
            self._subsets.masks[resample_indices(self._subsets.probabilities, _DRAW_COUNT // 2)], return_inverse=True
        )
        modes = Modes(*(field[mask_indices] for field in self._find_modes(masks)))
        antithetic_normals = self._rng.standard_normal((len(mask_indices), 1, len(self._start))) * [[1], [-1]]
        search_weights = (
            self._laplace.sample(self._build_column_masks(masks[mask_indices]), modes, antithetic_normals).reshape(
                _DRAW_COUNT, -1
            )
            / self._column_scales
        )
        weights = np.zeros((_DRAW_COUNT, self.design.width))
        weights[:, self._retained_columns] = search_weights[:, 1:]
        weights[:, 0] = search_weights[:, 0] - search_weights[:, 1:] @ self._column_means
        return {"coef": self.design.to_coef(weights.T).T, "_weights": weights}

    @property
    def coef(self) -> pd.DataFrame:
        draws = self._draws["coef"]
        return pd.DataFrame({"mean": draws.mean(axis=0), "sd": draws.std(axis=0)}, self.design.labels)

    def predict(self, new: Data) -> Prediction:
        return self.problem.model.with_design(self.design).predict(self._draws, coerce_table(new))

    @property
    def notes(self) -> list[str]:
        family = type(self.problem.model.likelihood).__name__
        return [f"{family} models, by Laplace's method: its error is about {self.error:.1g} nats.", *super().notes]
