"""The observation model: the rows' log density as a function of the effects, through one or more linear predictors."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mmlppl.arrays import Array, Rows, iter_row_blocks
from mmlppl.integrators.differences import differentiate_elementwise
from mmlppl.latent.inputs import Inputs
from mmlppl.latent.model import LatentModel
from mmlppl.latent.recording import Recording
from mmlppl.latent.specification import Specification
from mmlppl.likelihoods import Likelihood
from mmlppl.likelihoods.base import Derivatives
from mmlppl.likelihoods.links import LATENT_DISTRIBUTIONS, LINKS
from mmlppl.likelihoods.reparameterised import Reparameterised
from mmlppl.parallel import map_in_threads
from mmlppl.solvers.loadings import Loadings, stack_loadings

_TILE_SIZE = 100_000


class AffinePredictor(NamedTuple):
    loadings: Loadings
    """On the effects."""
    offset: Array

    def evaluate(self, effects: Array, rows: Rows) -> Array:
        is_all = isinstance(rows, slice) and rows.indices(len(self.offset)) == (
            0,
            len(self.offset),
            1,
        )  # slicing would copy a sparse matrix
        linear = (self.loadings if is_all else self.loadings.take(rows)).multiply(effects)
        linear += self.offset[rows, None]
        return linear


@dataclass(frozen=True)
class Observations:
    likelihood: Likelihood
    unrounded: Likelihood
    y: Array
    mean: AffinePredictor
    auxiliary: dict[str, AffinePredictor]
    """By the likelihood's argument: its value or, for a parameter, what each row adds to its logarithm."""
    ancillary: AffinePredictor | None
    """It has a row for each entry of the family's vector parameter."""
    parameter_indices: dict[str, int]
    """Each parameter's index in a point."""
    known: dict[str, Array]
    """The likelihood's arguments that the table gives, as columns."""
    weights: Array | None

    @classmethod
    def from_inputs(
        cls, model: Specification, latent: LatentModel, inputs: Inputs, recording: Recording
    ) -> Observations:
        predictors = []
        for effect_map, predictor_inputs in zip(latent.effect_maps, (inputs, *inputs.auxiliary), strict=True):
            loadings, constant = effect_map.convert_loadings(predictor_inputs.loadings)
            predictors.append(AffinePredictor(loadings, constant + predictor_inputs.offset))
        auxiliary = zip(model.linear_predictors[1:], predictors[1:], strict=True)
        names = [*model.likelihood.parameters, *["noise_sd"] * model.likelihood.has_noise]
        ancillary = latent.ancillary_map
        trials = {} if inputs.trials is None else {"trials": inputs.trials[:, None]}
        return cls(
            likelihood=model.recorded,
            unrounded=model.likelihood,
            y=recording.modelled,
            mean=predictors[0],
            auxiliary={predictor.argument: affine for predictor, affine in auxiliary},
            ancillary=ancillary and AffinePredictor(Loadings(ancillary.dense), ancillary.centre),
            parameter_indices={name: latent.prior.space.get_index(name) for name in names},
            known=recording.columns | trials,
            weights=inputs.weights,
        )

    @property
    def predictors(self) -> list[AffinePredictor]:
        return [self.mean, *self.auxiliary.values()]

    def take(self, rows: Rows, group_columns: Array) -> Observations:
        """Return some rows, as a function of the dense effects and some of the groups' effects."""

        def reduce(predictor: AffinePredictor) -> AffinePredictor:
            dense, groups, _ = predictor.loadings
            groups = groups[rows][:, group_columns] if groups is not None and len(group_columns) else None
            return AffinePredictor(Loadings(dense[rows], groups), predictor.offset[rows])

        return replace(
            self,
            y=self.y[rows],
            mean=reduce(self.mean),
            auxiliary={name: reduce(predictor) for name, predictor in self.auxiliary.items()},
            known={name: values[rows] for name, values in self.known.items()},
            weights=None if self.weights is None else self.weights[rows],
        )

    def build_gaussian_regression(self) -> tuple[Loadings, Array]:
        """For Gaussian noise: the rows and their responses, scaled to have one noise sd."""
        roots = np.ones(len(self.y)) if self.weights is None else np.sqrt(self.weights)
        return self.mean.loadings.scale_rows(roots), (self.y - self.mean.offset) * roots

    def compute_arguments(
        self, points: Array, effects: Array, rows: Rows = slice(None)
    ) -> tuple[Array, Array, dict[str, Array]]:
        """Return the likelihood's ``y``, ``linear`` and other arguments, which broadcast to rows by draws."""
        log_values = {name: points[:, index] for name, index in self.parameter_indices.items()}
        arguments = {name: predictor.evaluate(effects, rows) for name, predictor in self.auxiliary.items()}
        arguments |= {name: np.exp(values + arguments.get(name, 0.0)) for name, values in log_values.items()}
        if self.ancillary:
            arguments["ancillary"] = self.ancillary.evaluate(effects, slice(None))
        if self.weights is not None:
            arguments["noise_sd"] = arguments["noise_sd"] / np.sqrt(self.weights[rows, None])
        arguments |= {name: values[rows] for name, values in self.known.items()}
        return self.y[rows, None], self.mean.evaluate(effects, rows), arguments

    def compute_log_likelihood(self, points: Array, effects: Array) -> Array:
        """Of all the rows, for each draw. It works in tiles that fit a processor's cache."""

        def sum_rows(draws: slice) -> Array:
            total, step = np.zeros(len(points[draws])), _TILE_SIZE // len(points[draws])
            tile_effects = np.asfortranarray(effects[draws])
            with np.errstate(all="ignore"):
                for start in range(0, len(self.y), step):
                    y, linear, arguments = self.compute_arguments(
                        points[draws], tile_effects, slice(start, start + step)
                    )
                    total += self.likelihood.total_log_density(y, linear, **arguments)
            return np.fmax(total, -np.inf)

        width = max(128, _TILE_SIZE // len(self.y))
        tiles = [slice(start, start + width) for start in range(0, len(points), width)]
        return np.concatenate(map_in_threads(sum_rows, tiles, worth_it=len(points) * len(self.y) > 1_000_000))

    @property
    def derivative_count(self) -> int:
        """The linear predictors, and then the ancillary entries."""
        return len(self.predictors) + (len(self.ancillary.offset) if self.ancillary else 0)

    def compute_derivatives(self, y: Array, linear: Array, **arguments: Array) -> Array:
        """Return each row's scores, and then its flattened information matrix, along the first axis."""
        scores, information = self.likelihood.compute_derivatives(y, linear, list(self.auxiliary), **arguments)
        if self.derivative_count > len(scores):
            mean_derivatives = scores[0], information[0, 0]
            scores, information = self._differentiate_ancillary(y, linear, **arguments)
            scores[0], information[0, 0] = mean_derivatives
        return np.concatenate([scores, information.reshape(-1, *scores.shape[1:])])

    def _differentiate_ancillary(self, y: Array, linear: Array, ancillary: Array, **known: Array) -> Derivatives:
        """Such a family has one predictor and no other parameters. All the shifts are evaluated as further draws."""

        def evaluate(shifts: Array) -> Array:
            shifted_linear = (linear[:, None] + shifts[:, 0, None]).reshape(len(y), -1)
            shifted = (ancillary[:, None] + shifts.T[1:, :, None]).reshape(len(ancillary), -1)
            log_densities = self.likelihood.log_density(y, shifted_linear, ancillary=shifted, **known)
            return log_densities.reshape(len(y), len(shifts), -1).swapaxes(0, 1)

        return Derivatives(*differentiate_elementwise(evaluate, self.derivative_count, 1e-3))

    def split_derivatives(self, derivatives: Array) -> Derivatives:
        count = self.derivative_count
        return Derivatives(derivatives[:count], derivatives[count:].reshape(count, count, *derivatives.shape[1:]))

    def average_derivatives(self, points: Array, effects: Array) -> Array:
        """Return each of ``compute_derivatives`` for each row, on average over the draws."""
        derivatives = np.zeros((self.derivative_count * (1 + self.derivative_count), len(self.y)))
        for rows in iter_row_blocks(len(self.y), len(points) * self.derivative_count**2):
            with np.errstate(all="ignore"):
                y, linear, arguments = self.compute_arguments(points, effects, rows)
                derivatives[:, rows] = self.compute_derivatives(y, linear, **arguments).mean(axis=-1)
        return np.nan_to_num(derivatives, copy=False)

    def compute_gradient(self, derivatives: Array) -> Array:
        """Return the log likelihood's gradient in the effects, from the rows' ``derivatives``."""
        scores, count = self.split_derivatives(derivatives).scores, len(self.predictors)
        pairs = zip(self.predictors, scores[:count], strict=True)
        gradient = np.sum([predictor.loadings.multiply_transposed(values) for predictor, values in pairs], axis=0)
        if self.ancillary:
            dense = self.ancillary.loadings.dense
            gradient[: dense.shape[1]] += scores[count:].sum(axis=1) @ dense
        return gradient

    def build_working_regression(self, derivatives: Array, effects: Array) -> tuple[Loadings, Array]:
        """Return rows of unit noise whose log likelihood has these ``derivatives`` at ``effects``.

        Each observation gives one row for each predictor: the Cholesky factor of its information, times its loadings.
        What remains of the ancillary entries' information is summed over the observations first.
        """
        (scores, information), count = self.split_derivatives(derivatives.copy()), len(self.predictors)
        floors, blocks, residuals = np.maximum(1e-6 * np.einsum("kkn->kn", information), 1e-100), [], []
        for index, predictor in enumerate(self.predictors):
            root, later = np.sqrt(np.clip(information[index, index], floors[index], 1e200)), slice(index + 1, None)
            factors, block = information[index, later] / root, predictor.loadings.scale_rows(root)
            for other, values in zip(self.predictors[later], factors, strict=False):
                block = block.add(other.loadings.scale_rows(values))
            if self.ancillary:
                block.dense[:] += factors[count - index - 1 :].T @ self.ancillary.loadings.dense
            blocks.append(block)
            residuals.append(scores[index] / root)
            information[later, later] -= factors[:, None] * factors
            scores[later] -= factors * residuals[-1]
        if self.ancillary:
            eigenvalues, axes = np.linalg.eigh(np.nan_to_num(information[count:, count:].sum(axis=-1)))
            roots, groups = np.sqrt(np.abs(eigenvalues) + 1e-6), self.mean.loadings.groups
            groups = None if groups is None else sparse.csr_array((len(roots), groups.shape[1]))
            blocks.append(Loadings((axes * roots).T @ self.ancillary.loadings.dense, groups))
            residuals.append(scores[count:].sum(axis=1) @ axes / roots)
        stacked = stack_loadings(blocks)
        return stacked, np.concatenate(residuals) + stacked.multiply(effects[None])[:, 0]

    def compute_initial_targets(self) -> Array:
        """Return the response on the link's scale, less the offset, moved away from any bound of its range."""
        family, level = self.unrounded, self.y
        if isinstance(family, Reparameterised):
            return family.null_predictors[0] - self.mean.offset
        if (is_zero := level == getattr(family, "zero", np.nan)).any() and not is_zero.all():
            level = np.where(is_zero, np.median(level[~is_zero]), level)
        if family.discrete and family.link != "identity":
            trials = self.known["trials"][:, 0] if family.has_trials else 1.0
            level = np.minimum(level, trials) if family.has_trials else level
            level = (level + 0.5) / (trials + (family.link in LATENT_DISTRIBUTIONS))
        return np.nan_to_num(LINKS[family.link].forward(level), posinf=10, neginf=-10) - self.mean.offset
