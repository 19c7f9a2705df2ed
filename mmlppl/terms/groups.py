"""One grouping's effects: independent between levels, with a covariance of sds and LKJ correlations."""

from typing import TYPE_CHECKING

import numpy as np

from mmlppl.arrays import Array, Draws
from mmlppl.errors import require_not_none
from mmlppl.formulas.groups import LKJ_ETA
from mmlppl.priors import Beta, HeavyTailed, create_scale_variable
from mmlppl.priors.scales import widen_scale
from mmlppl.terms.hyperparameters import Hyperparameter, Values
from mmlppl.terms.predictor import LinearPredictor

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


class GroupEffects:
    """Under ``HeavyTailed`` the prior is on standardised columns and, in the mean's predictor, in noise sds."""

    def __init__(self, predictor: LinearPredictor, index: int) -> None:
        self.predictor_name, self.index, self.grouping = predictor.name, index, predictor.groupings[index]
        self.sd_name, self.correlation_name = (
            f"{self.predictor_name}::group_{index}_{kind}" for kind in ("sd", "corr")
        )
        self.pymc_name = f"{predictor.prefix}group_{index}"
        prior = require_not_none(predictor.group_sd)
        self.is_standardised = isinstance(prior, HeavyTailed)
        self._sd_prior = prior.sd_prior if isinstance(prior, HeavyTailed) else prior
        self._factors = [predictor.design.learnt.widths.get(label, 1.0) for label in self.grouping.sd_labels]
        self.standardiser = self.grouping.learnt.standardiser if self.is_standardised else np.eye(self.grouping.width)
        """From one level's effects to those on the columns as written."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.grouping.levels), self.grouping.width

    @property
    def hyperparameters(self) -> list[Hyperparameter]:
        """Under LKJ the partial correlations are independent Betas (Lewandowski, Kurowicka and Joe, 2009)."""
        pairs, spans = self.grouping.pairs, self.grouping.correlated
        shapes = [LKJ_ETA + (span.stop - column - 2) / 2 for row, column in pairs for span in spans if row in span]
        return [
            Hyperparameter(self.sd_name, tuple(widen_scale(self._sd_prior, factor) for factor in self._factors)),
            Hyperparameter(self.correlation_name, tuple(Beta(shape, shape) for shape in shapes)),
        ]

    def _compute_sds(self, values: Values, log_typical_sd: Array) -> Array:
        is_relative = self.is_standardised and not self.predictor_name
        return np.exp(values[self.sd_name] + log_typical_sd if is_relative else values[self.sd_name])

    def compute_row_variance(self, values: Values, log_typical_sd: Array) -> Array:
        """Return the variance that the effects give a typical row. ``log_typical_sd`` is a column, of its noise."""
        mean_squares = np.ones(self.grouping.width) if self.is_standardised else self.grouping.learnt.mean_squares
        return self._compute_sds(values, log_typical_sd) ** 2 @ mean_squares

    def build_covariance_roots(self, values: Values, log_typical_sd: Array) -> Array:
        """Return the lower Cholesky factor of one level's covariance at each node."""
        roots = self._compute_sds(values, log_typical_sd)[:, :, None] * np.eye(self.grouping.width)
        return apply_partial_correlations(roots, self.grouping.pairs, values[self.correlation_name])

    def add_to_pymc(self, typical_sd: TensorVariable) -> tuple[TensorVariable, TensorVariable, TensorVariable]:
        """Return the effects and their covariance root, on the columns as written, and a typical row's variance."""
        import pymc as pm
        import pytensor.tensor as pt

        grouping, (level_dim, column_dim) = self.grouping, self.pymc_dims
        pm.modelcontext(None).add_coords({level_dim: grouping.levels, column_dim: grouping.columns})
        sd = pt.as_tensor(self._factors, dtype=float) * create_scale_variable("sd", self._sd_prior, dims=column_dim)
        root = pt.eye(grouping.width)
        for span in grouping.correlated:
            correlation_root = pm.LKJCorr(f"correlation_root_{span.start}", n=len(span), eta=LKJ_ETA)
            root = root[span.start : span.stop, span.start : span.stop].set(correlation_root)
        if self.is_standardised:
            root = grouping.learnt.standardiser @ (typical_sd * sd[:, None] * root)
            variance = typical_sd**2 * (sd**2).sum()
        else:
            root, variance = sd[:, None] * root, sd**2 @ grouping.learnt.mean_squares
        return pm.Normal("z", dims=self.pymc_dims) @ root.T, root, variance

    def read_pymc_values(self, variables: Draws) -> Values:
        """Return the hyperparameters that are not known, from flattened draws of ``add_to_pymc``'s variables."""
        values, partials = {}, []
        if not isinstance(self._sd_prior, float):
            values[self.sd_name] = np.log(variables[f"{self.pymc_name}::sd"] * self._factors)
        for span in self.grouping.correlated:
            roots = variables[f"{self.pymc_name}::correlation_root_{span.start}"].reshape(-1, len(span), len(span))
            partials.append(read_partial_correlations(roots))
        return values | ({self.correlation_name: np.column_stack(partials)} if partials else {})

    @property
    def pymc_dims(self) -> tuple[str, str]:
        prefix = f"{self.predictor_name}_" if self.predictor_name else ""
        return f"{prefix}level_{self.index}", f"{prefix}varying_{self.index}"


def apply_partial_correlations(roots: Array, pairs: list[tuple[int, int]], half_log_odds: Array) -> Array:
    """Turn diagonal ``roots`` into lower Cholesky factors with the same sds, in place."""
    for (row, column), values in zip(pairs, half_log_odds.T, strict=True):
        roots[:, row, column] = roots[:, row, row] * np.tanh(values)
        roots[:, row, row] /= np.cosh(values)
    return roots


def read_partial_correlations(roots: Array) -> Array:
    """Invert ``apply_partial_correlations``, for all the pairs."""
    pairs = zip(*np.tril_indices(roots.shape[-1], -1), strict=True)
    return np.column_stack(
        [
            np.arcsinh(roots[:, row, column] / np.linalg.norm(roots[:, row, column + 1 :], axis=1))
            for row, column in pairs
        ]
    )


def list_group_coords(predictor: LinearPredictor) -> dict[str, dict[str, list[str]]]:
    """Return the coordinates of each of a predictor's group variables."""
    groupings = predictor.groupings
    labels = {
        ("group_sd", "group_term"): [label for grouping in groupings for label in grouping.sd_labels],
        ("group_corr", "group_pair"): [label for grouping in groupings for label in grouping.correlation_labels],
        ("group_effect", "group_level"): [label for grouping in groupings for label in grouping.effect_labels],
    }
    prefix = predictor.prefix
    return {prefix + name: {prefix + dim: values} for (name, dim), values in labels.items() if values}


def compute_group_covariances(predictor: LinearPredictor, draws: Draws) -> list[Array]:
    """Return, for each grouping, the covariance of one level's effects as written, at each draw."""
    sd_columns, correlations = (
        iter(draws.get(predictor.prefix + name, np.empty(0)).T) for name in ("group_sd", "group_corr")
    )
    covariances = []
    for grouping in predictor.groupings:
        sds = np.column_stack([next(sd_columns) for _ in range(grouping.width)])
        matrices = np.tile(np.eye(grouping.width), (len(sds), 1, 1))
        for row, column in grouping.pairs:
            matrices[:, row, column] = matrices[:, column, row] = next(correlations)
        covariances.append(matrices * sds[:, :, None] * sds[:, None, :])
    return covariances


def sample_level_effects(level_count: int, covariances: Array, rng: np.random.Generator) -> Array:
    """Return one row for each covariance matrix, with the effects in level-major order."""
    draw_count, width, _ = covariances.shape
    sds = np.sqrt(np.einsum("dii->di", covariances))[:, :, None]
    eigenvalues, eigenvectors = np.linalg.eigh(covariances / sds / sds.mT)  # Cholesky fails at a correlation of 1
    roots = sds * eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))[:, None, :]
    return (rng.standard_normal((draw_count, level_count, width)) @ roots.mT).reshape(draw_count, -1)
