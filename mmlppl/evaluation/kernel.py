"""The equivalent kernel (PRML 3.3.3): a regression's prediction as a weighted sum of the training responses."""

import numpy as np
import pandas as pd
from scipy.linalg import solve_triangular

from mmlppl.arrays import Array
from mmlppl.core.solutions import Request
from mmlppl.display import DisplayContent, Plottable
from mmlppl.errors import ModelError, require_not_none
from mmlppl.inference.fitting import Fit
from mmlppl.latent.gaussian_solution import GaussianSolution
from mmlppl.latent.problem import RegressionProblem
from mmlppl.progress import shows_progress
from mmlppl.tables.reading import Data, coerce_table


class EquivalentKernel(Plottable):
    """k(x, x′) = φ(x)ᵀ S φ(x′) / noise_sd², where S is the coefficients' posterior covariance.

    ``kernel(new)`` has a row for each new row and a column for each training row; ``kernel(a, b)`` is between
    any two tables.
    """

    def __init__(self, problem: RegressionProblem, point: Array) -> None:
        self.problem, prior = problem, problem.latent.prior
        self.noise_sd, self.coef_sd = (
            float(np.exp(point[prior.space.get_index(name)])) for name in ("noise_sd", "coef_sd")
        )
        gaussian = prior.build_gaussian(point[None])
        prior_root = np.diag(np.exp(gaussian.log_sds[0]))
        for span, (whitener,) in gaussian.whiteners:
            prior_root[span, span] = solve_triangular(whitener, prior_root[span, span], lower=True)
        stacked = np.vstack([problem.engine.reduced_rows[0] @ prior_root / self.noise_sd, np.eye(len(prior_root))])
        precision_root = np.linalg.qr(stacked, mode="r")
        self._root = solve_triangular(precision_root, (problem.latent.effect_maps[0].dense @ prior_root).T, trans="T").T

    def features(self, new: Data = None) -> Array:
        """Return the feature map ψ, such that k(x, x′) = ψ(x) · ψ(x′)."""
        design = self.problem.model.design
        matrix = design.build_matrix(self.problem.rows if new is None else design.validate_table(coerce_table(new)))
        return matrix @ self._root / self.noise_sd

    def __call__(self, new: Data = None, other: Data = None) -> Array:
        return self.features(new) @ self.features(other).T

    def build_display(self) -> DisplayContent:
        scales = pd.DataFrame({"value": [self.noise_sd, self.coef_sd]}, ["noise_sd", "coef_sd"])
        notes = ["The learnt scales are held at their posterior medians."] * bool(
            len(self.problem.engine.prior.space.free)
        )
        return DisplayContent(f"Equivalent kernel of {self.problem.model.title}", scales, notes)


def _is_linear_smoother(problem: RegressionProblem) -> bool:
    return problem.is_gaussian and not problem.model.groupings and not problem.model.weight_column


@shows_progress("Fitting")
def equivalent_kernel(fit: Fit) -> EquivalentKernel:
    """The weights on the training responses that make a regression's predicted mean (PRML 3.3.3).

    Parameters
    ----------
    fit : Fit
        A fitted regression with one output, a Gaussian or flat prior, constant Gaussian noise and no group effects.

    Returns
    -------
    EquivalentKernel
        Call it on a table for the weights, new rows by training rows. ``.features(new)`` is its feature map.

    Examples
    --------
    >>> fit = mp.fit(mp.Regression("y ~ x", prior=mp.Flat(), noise=1), {"x": [0, 1, 2], "y": [1, 3, 4]})
    >>> mp.equivalent_kernel(fit)({"x": [2]}).round(2)
    array([[-0.17,  0.33,  0.83]])
    """
    problem = getattr(fit, "problem", None)
    if not isinstance(problem, RegressionProblem) or not _is_linear_smoother(problem):
        raise ModelError(
            "The equivalent kernel needs a fitted Regression with one output, a Gaussian prior and constant Gaussian "
            "noise, and no group effects."
        )
    solution = getattr(fit.posterior, "exact", None) or problem.find_solution(Request())
    if isinstance(solution, GaussianSolution):
        return EquivalentKernel(problem, solution.posterior.compute_median_point())
    return EquivalentKernel(
        problem, np.median(require_not_none(problem.latent.prior.space.extract_points(fit.posterior.draws)), axis=0)
    )
