"""The base class of subset searches: the mapping from terms to columns, and the result tables."""

from abc import abstractmethod
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import betaln

from mmlppl.arrays import Array, compute_column_norms
from mmlppl.core.prediction import Prediction
from mmlppl.display import DisplayContent, Reportable
from mmlppl.errors import DataError, format_count, format_list
from mmlppl.latent.problem import RegressionProblem
from mmlppl.priors import Beta
from mmlppl.solvers.subsets import Subsets
from mmlppl.tables.reading import Data

MAX_TERM_COUNT = 24


class Search(Reportable):
    """``inclusion`` has each term's posterior probability, ``table`` the best subsets, and ``coef`` the
    coefficients averaged over all the subsets."""

    error = 0.0
    """The error of the best subsets' log Bayes factors, in nats."""

    def __init__(self, problem: RegressionProblem, g: float | None, model_prior: Beta | None) -> None:
        self.problem, self.model_prior, self.n_rows = problem, model_prior, problem.summary.factor.row_count
        self.g, design = g or float(self.n_rows), problem.model.design
        if self.n_rows < 4 or not np.ptp(problem.observed.values):
            raise DataError(f"search needs at least 4 rows, in which {problem.observed.name} varies.")

        # A subset is a bit mask over the non-intercept terms. Each column belongs to one term.
        terms = design.formula.terms[1:]
        self.terms = [":".join(term).replace("`", "") for term in terms]
        blocks = zip(design.block_terms[1:], design.blocks[1:], strict=True)
        term_indices = np.array([terms.index(term) for term, block in blocks for _ in block.labels])
        is_marginal = np.array([[set(first) <= set(second) for second in terms] for first in terms])
        self._parents = [
            sum(1 << i for i in np.flatnonzero(column).tolist() if i != t) for t, column in enumerate(is_marginal.T)
        ]

        # The factor of [1 X y] has the means in its first row, and below that the factor of the centred columns.
        triangle, coef_to_weights = problem.summary.factor.triangle, design.to_weights(np.eye(design.width))
        if coef_to_weights[1:, 1:][
            ~is_marginal[np.ix_(term_indices, term_indices)]
        ].any():  # moving the origin would change some subset
            triangle = np.linalg.qr(np.column_stack([triangle[:, :-1] @ coef_to_weights, triangle[:, -1]]), mode="r")
            design = design.with_state(replace(design.learnt, origins=dict.fromkeys(design.learnt.origins, 0.0)))
        centred = triangle[1:, 1:] * (
            np.linalg.norm(triangle[1:, 1:], axis=0) > 1e-13 * compute_column_norms(triangle[:, 1:])
        )
        retained_columns = _find_independent_columns(centred[:, :-1], term_indices, is_marginal)
        self.design, self._term_indices, self._retained_columns = (
            design,
            term_indices[retained_columns],
            1 + retained_columns,
        )
        means = triangle[0, 1:] / triangle[0, 0]
        self._column_means, self._response_mean = means[retained_columns], means[-1]
        self._centred = np.linalg.qr(centred[:, [*retained_columns, -1]], mode="r")

    def _score_subsets(self, centred: Array, n_rows: int) -> Subsets:
        sizes, prior = np.arange(len(self.terms) + 1), self.model_prior
        log_prior = betaln(prior.a + sizes, prior.b + sizes[::-1]) if prior else 0.0 * sizes
        widths = np.bincount(self._term_indices, minlength=len(self.terms)).tolist()
        return Subsets(centred, n_rows, widths, self._parents, self.g, log_prior)

    def _build_tables(self, subsets: Subsets, top: int) -> None:
        self._subsets, self.n_subsets = subsets, len(subsets.masks)
        self.inclusion = pd.Series(subsets.inclusion, pd.Index(self.terms, name="term"), name="inclusion")
        best_indices = subsets.find_best(top)
        names = [
            " + ".join(t for i, t in enumerate(self.terms) if mask >> i & 1) or "1"
            for mask in subsets.masks[best_indices]
        ]
        columns = {
            "n_terms": np.bitwise_count(subsets.masks[best_indices]).astype(int),
            "log_bayes_factor": subsets.log_bayes_factors[best_indices] - subsets.log_bayes_factors.max(),
            "log_bayes_factor_null": subsets.log_bayes_factors[best_indices],
            "probability": subsets.probabilities[best_indices],
        }
        self.table = pd.DataFrame(columns, pd.Index(names, name="terms"))

    def _centre_rows(self, rows: Array) -> Array:
        """Map ``rows`` of the working matrix to the centred search columns."""
        return rows[:, self._retained_columns] - np.outer(rows[:, 0], self._column_means)

    @property
    @abstractmethod
    def coef(self) -> pd.DataFrame:
        """The posterior mean and sd of each coefficient, which counts as 0 in the subsets that lack it."""

    @abstractmethod
    def predict(self, new: Data) -> Prediction:
        """The predictive distribution, averaged over the subsets."""

    @property
    def verdict(self) -> list[str]:
        likely_terms = (
            format_list(self.inclusion.index[self.inclusion > 0.5], MAX_TERM_COUNT)
            if self.inclusion.max() > 0.5
            else ""
        )
        return [
            f"More likely in than out: {likely_terms}." if likely_terms else "No term is more likely in than out.",
            f"The best subset is {self.table.index[0]}, with probability {self.table['probability'].iloc[0]:.3f}.",
        ]

    @property
    def notes(self) -> list[str]:
        notes = [f"g = {self.g:g}, and the prior over subsets is {self.model_prior or 'uniform'}."]
        notes += ["Subsets with a constant or redundant column are left out."] * bool(self._subsets.n_dependent)
        if len(self._retained_columns) < self.design.width - 1:
            notes.append("Some cells have no rows, so their terms enter with fewer columns.")
        return notes + self.problem.table.notes

    def build_display(self) -> DisplayContent:
        title = f"Search of {format_count(self.n_subsets, 'subset')} on {format_count(self.n_rows, 'row')}"
        return DisplayContent(title, self.inclusion.sort_values(ascending=False).to_frame(), self.verdict + self.notes)


def _find_independent_columns(centred: Array, term_indices: Array, is_marginal: Array) -> Array:
    """Return the columns independent of their term's and main effects' earlier ones, or all of a term with none."""
    normalised, is_retained = centred / compute_column_norms(centred), np.zeros(len(term_indices), dtype=bool)
    for column, term in enumerate(term_indices):
        earlier_columns = normalised[:, is_retained & is_marginal[term_indices, term]]
        residual = normalised[:, column] - earlier_columns @ np.linalg.lstsq(earlier_columns, normalised[:, column])[0]
        is_retained[column] = np.linalg.norm(residual) > 1e-9
    return np.flatnonzero(is_retained | ~np.isin(term_indices, term_indices[is_retained]))
