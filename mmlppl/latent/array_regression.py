"""One-scale regression on bare arrays, with a flat intercept or none, for the scikit-learn estimator."""

import numpy as np

from mmlppl.arrays import Array
from mmlppl.latent.prior import LatentPrior
from mmlppl.latent.quadrature_posterior import QuadraturePosterior
from mmlppl.priors import Blocks, Scale
from mmlppl.priors.coefficients import FLAT_SD
from mmlppl.solvers.factor import Factor, Projection
from mmlppl.solvers.loadings import EffectMap, Loadings
from mmlppl.solvers.spectral import SpectralSolver
from mmlppl.terms import FixedTerms, Intercept
from mmlppl.terms.base import Block
from mmlppl.terms.hyperparameters import Hyperparameter


class ArrayRegression:
    """``previous`` is the fit to the earlier rows, if there are any."""

    def __init__(
        self, x: Array, y: Array, has_intercept: bool, coef_sd: Scale, noise: Scale, previous: ArrayRegression | None
    ) -> None:
        self._first, width = int(has_intercept), x.shape[1] + has_intercept
        self._origin: Array = x[0] * has_intercept if previous is None else previous._origin

        def fill(rows: slice, out: Array) -> None:
            out[:, 0], out[:, -1] = 1, y[rows]
            np.subtract(x[rows].T, self._origin[:, None], out=out.T[self._first : -1])

        factor = Factor.from_blocks(fill, len(x), width + 1)
        self._factor: Factor = factor if previous is None else previous._factor.merge(factor)
        directions, top_row = np.eye(width, x.shape[1] + 1, 1 - self._first), self._factor.triangle[0]
        if has_intercept:  # the flat intercept absorbs this shift, which makes the slopes orthogonal to it
            directions[0, 1:] = -top_row[1:width] / top_row[0]
        slopes = FixedTerms("fixed", "", directions[:, 1:], [Block(x.shape[1])], declared=Blocks(coef_sd))
        prior = LatentPrior(
            [Hyperparameter("noise_sd", (noise,))], [Intercept.from_direction(directions[:, 0], FLAT_SD), slopes]
        )
        solver = SpectralSolver(Projection.from_factor(self._factor, width), EffectMap(np.zeros(width), directions))
        self._posterior = QuadraturePosterior(prior, solver).tune()

        weights = directions @ solver.restore_effects(self._posterior.mean[None])[0]
        self.coef, self.noise_sd = weights[self._first :], float(np.sqrt(self._posterior.noise_variance))
        self.intercept = float(weights[0] - self._origin @ self.coef) if has_intercept else 0.0

    def compute_predictive_sd(self, x: Array) -> Array:
        matrix = np.hstack([np.ones((len(x), self._first)), x - self._origin])
        return np.sqrt(self._posterior.compute_moments(Loadings(matrix), noisy=True)[1] + self.noise_sd**2)
