"""Named hyperparameters, and the unconstrained vector that holds them all.

A *point* is one such vector, the known entries included. A scale's entry is its logarithm. A probability or a partial
correlation has a Beta prior, and its entry is half the log odds.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mmlppl.arrays import Array, Draws
from mmlppl.priors import Beta, Scale, ScalePrior

DRAW_PREFIX = "_hyperparameter::"
NOISE_INDEX = 0
"""Every model's first hyperparameter is ``noise_sd``, which is 1 in a family that has no noise."""

type Values = dict[str, Array]
"""Each hyperparameter's entries, as nodes by entries."""


class Hyperparameter(NamedTuple):
    name: str
    priors: tuple[Any, ...]
    """For each entry: a prior, a known value or ``"evidence"``."""


@dataclass(frozen=True)
class HyperparameterSpace:
    hyperparameters: tuple[Hyperparameter, ...]

    @cached_property
    def priors(self) -> tuple[Any, ...]:
        return tuple(prior for _, priors in self.hyperparameters for prior in priors)

    @cached_property
    def spans(self) -> dict[str, slice]:
        stops = np.cumsum([len(priors) for _, priors in self.hyperparameters]).tolist()
        pairs = zip(self.hyperparameters, stops, strict=True)
        return {name: slice(stop - len(priors), stop) for (name, priors), stop in pairs}

    @cached_property
    def free(self) -> Array:
        """The indices of the entries that are not known."""
        return np.flatnonzero([not isinstance(prior, float) for prior in self.priors])

    @cached_property
    def known_point(self) -> Array:
        """Its free entries are 0."""
        return np.log([prior if isinstance(prior, float) else 1.0 for prior in self.priors])

    @cached_property
    def indices_by_prior(self) -> dict[ScalePrior | Beta, list[int]]:
        indices: dict[ScalePrior | Beta, list[int]] = {}
        for index, prior in enumerate(self.priors):
            if not isinstance(prior, float | str):
                indices.setdefault(prior, []).append(index)
        return indices

    def get_index(self, name: str) -> int:
        return self.spans[name].start

    def get_prior(self, name: str) -> Any:
        """Of a scalar hyperparameter. One that the model lacks counts as 1."""
        return self.priors[self.get_index(name)] if name in self.spans else 1.0

    def replace_priors(self, priors: dict[int, Scale]) -> HyperparameterSpace:
        flat = tuple(priors.get(index, prior) for index, prior in enumerate(self.priors))
        return HyperparameterSpace(tuple(Hyperparameter(name, flat[span]) for name, span in self.spans.items()))

    @property
    def tuned_indices(self) -> list[int]:
        return [index for index, prior in enumerate(self.priors) if prior == "evidence"]

    def fix_tuned(self, point: Array) -> HyperparameterSpace:
        """Replace each ``"evidence"`` by its value at ``point``."""
        return self.replace_priors({index: float(np.exp(point[index])) for index in self.tuned_indices})

    def complete(self, free_values: Array) -> Array:
        """Return points, from rows that hold the free entries alone."""
        points = np.empty((len(free_values), len(self.priors)))
        points[:], points[:, self.free] = self.known_point, free_values
        return points

    def split(self, points: Array) -> Values:
        return {name: points[:, span] for name, span in self.spans.items()}

    def join(self, values: Values) -> Array:
        return np.hstack([values[name] for name in self.spans])

    def extract_points(self, draws: Draws) -> Array | None:
        """Return None if the draws came from a sampler that does not record every hyperparameter."""
        if not all(DRAW_PREFIX + name in draws for name in self.spans):
            return None
        return self.join({name: draws[DRAW_PREFIX + name] for name in self.spans})

    def compute_log_prior(self, points: Array) -> Array:
        total = np.zeros(len(points))
        for prior, indices in self.indices_by_prior.items():
            total += prior.kernel.log_density(points[:, indices]).sum(axis=1)
        return total

    def sample_point(self, rng: np.random.Generator) -> Array:
        point = self.known_point.copy()
        for prior, indices in self.indices_by_prior.items():
            point[indices] = np.log(prior.sample(rng, len(indices)))
        return point


def has_uncertain_scales(draws: Draws) -> bool:
    """If so, the posterior's tails are polynomial, and the exponential of a linear predictor has no mean."""
    names = (name for name in draws if name.endswith("_sd") or name.startswith(DRAW_PREFIX))
    return any(np.ptp(draws[name], axis=0).any() for name in names)
