"""The declaration of probabilistic PCA, and its predictions."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mmlppl.arrays import LOG_2PI, Array, Draws
from mmlppl.errors import ModelError, require_count
from mmlppl.families.joint import JointModel, JointPrediction
from mmlppl.families.ppca.problem import PPCAProblem
from mmlppl.priors import Gaussian, HalfStudentT, validate_scale
from mmlppl.tables.table import Table

MAX_LOADINGS = 10_000


@dataclass(frozen=True, repr=False)
class PPCA(JointModel):
    """loadings, mean, noise_sd ~ their priors;  z ~ N(0, I) in k dimensions;
    row ~ N(mean + loadings · z, noise_sd² I).

    The latent z is integrated out. The noise is the same in every column, so the columns should share a unit or
    be standardised first. The draws are rotated to match the principal axes.

    Parameters
    ----------
    columns : list of str
        The columns that make a row.
    k : int
        The number of latent dimensions, which is below the number of columns.
    loadings : Gaussian
        With mean 0 and one known sd, which favours no rotation.
    mean : Gaussian
        The prior on the columns' means.
    noise : float or scale prior
        The noise sd, or its prior.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> rows = rng.normal(size=(200, 1)) * [3, 2, 1] + rng.normal(0, 0.5, (200, 3))
    >>> estimate = mp.mle(mp.PPCA(["a", "b", "c"], 1), pd.DataFrame(rows, columns=["a", "b", "c"]))
    >>> print(f"{estimate.params['noise_sd']:.1f}")
    0.5
    """

    loadings: Any = None
    mean: Any = None
    noise: Any = None

    _MAIN_PRIOR = "loadings"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "k", require_count("k", self.k))
        if self.k >= len(self.columns):
            raise ModelError(f"k is {self.k}, but it must be below the number of columns, {len(self.columns)}.")
        if self.k * len(self.columns) > MAX_LOADINGS:
            raise ModelError(f"This model has more than {MAX_LOADINGS:,} loadings. Use fewer columns or a smaller k.")
        prior = self.loadings
        if not (prior is None or (isinstance(prior, Gaussian) and prior.mean == 0 and isinstance(prior.sd, float))):
            raise ModelError(f"loadings must be a Gaussian with mean 0 and one known sd, not {prior!r}.")
        self.require_location_prior("mean")
        if self.noise is not None:
            object.__setattr__(self, "noise", validate_scale("noise", self.noise, tunable=False))

    @property
    def title(self) -> str:
        return f"PPCA with k = {self.k}"

    def bind(self, table: Table) -> PPCAProblem:
        values = self.extract_training_matrix(table)
        sds = values.std(axis=0, ddof=1)
        rms_sd = float(np.sqrt(np.mean(sds**2)))
        model = replace(
            self,
            loadings=self.loadings
            or Gaussian(sd=rms_sd / np.sqrt(self.k)),  # allows the factors to explain all variance
            mean=self.mean or Gaussian(values.mean(axis=0), 2.5 * rms_sd),
            noise=self.noise or HalfStudentT(4, rms_sd),
        )
        return PPCAProblem(model, table, values)

    def predict(self, draws: Draws, table: Table) -> PPCAPrediction:
        return PPCAPrediction(self, draws, table)

    def compute_log_densities(self, draws: Draws, values: Array) -> Array:
        axes, variances, noise_var = draws["_axes"], draws["_variances"], draws["noise_sd"] ** 2
        centre = draws["mean"].mean(axis=0)
        values, means = values - centre, draws["mean"] - centre
        squares = ((values**2).sum(axis=1)[:, None] - 2 * values @ means.T + (means**2).sum(axis=1)) / noise_var
        for j in range(self.k):
            projections = values @ axes[:, :, j].T - (means * axes[:, :, j]).sum(axis=1)
            squares -= projections**2 * (1 / noise_var - 1 / variances[:, j])
        log_det = np.log(variances).sum(axis=1) + (len(self.columns) - self.k) * np.log(noise_var)
        return -(squares + log_det + len(self.columns) * LOG_2PI) / 2

    def get_marginals(self, draws: Draws) -> tuple[Array, Array, Array]:
        variances = (draws["loadings"] ** 2).sum(axis=2) + draws["noise_sd"][:, None] ** 2
        return np.ones((len(variances), 1, 1)), draws["mean"][:, None], variances[:, None]

    def sample_rows(self, draws: Draws, draw_indices: Array, rng: np.random.Generator) -> Array:
        rows = rng.normal(draws["mean"][draw_indices], draws["noise_sd"][draw_indices, None])
        for j in range(self.k):
            rows += draws["loadings"][draw_indices, :, j] * rng.standard_normal((len(draw_indices), 1))
        return rows


class PPCAPrediction(JointPrediction):
    """Also each row's latent ``scores``, their ``scores_sd``, and its ``reconstruction`` without the noise."""

    @cached_property
    def _latent(self) -> tuple[Array, Array, Array]:
        """Given each draw, the scores are Gaussian and linear in (row, 1)."""
        loadings, noise_var = self.draws["loadings"], self.draws["noise_sd"][:, None, None] ** 2
        centre = self.draws["mean"].mean(axis=0)
        inverse = np.linalg.inv(loadings.mT @ loadings + noise_var * np.eye(self.model.k))
        gain = inverse @ loadings.mT
        maps = np.concatenate([gain, -gain @ (self.draws["mean"] - centre)[..., None]], axis=2)
        rows = np.column_stack([self.values - centre, np.ones(len(self))])
        return maps, rows, np.einsum("sjj->j", noise_var * inverse) / len(maps)

    @property
    def scores(self) -> pd.DataFrame:
        maps, rows, _ = self._latent
        return pd.DataFrame(rows @ maps.mean(axis=0).T, self.index).rename_axis(columns="factor")

    @property
    def scores_sd(self) -> pd.DataFrame:
        maps, rows, within = self._latent
        roots = np.linalg.qr((maps - maps.mean(axis=0)).swapaxes(0, 1), mode="r") / np.sqrt(len(maps))
        between = np.column_stack([((rows @ root.T) ** 2).sum(axis=1) for root in roots])
        return pd.DataFrame(np.sqrt(within + between), self.index).rename_axis(columns="factor")

    @property
    def reconstruction(self) -> pd.DataFrame:
        maps, rows, _ = self._latent
        reconstruction_map = np.tensordot(self.draws["loadings"], maps, ([0, 2], [0, 1])) / len(maps)
        return pd.DataFrame(
            self.draws["mean"].mean(axis=0) + rows @ reconstruction_map.T, self.index, list(self.model.columns)
        )

    def to_frame(self, prob: float = 0.89) -> pd.DataFrame:
        frames = (("score", self.scores), ("score_sd", self.scores_sd))
        return (
            super()
            .to_frame()
            .assign(**{f"{name} {j}": column.to_numpy() for name, frame in frames for j, column in frame.items()})
        )
