"""Gaussian processes: each has an amplitude, and a length scale for each of its variables."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from mmlppl.arrays import Array, Draws
from mmlppl.formulas.expression import format_node, list_variable_arguments
from mmlppl.formulas.smooths.process import KERNELS, REMAINDER_COUNT, ProcessBasis
from mmlppl.priors import HalfStudentT, Scale, create_scale_variable
from mmlppl.priors.scales import widen_scale
from mmlppl.terms.base import Block, DenseTerm, UnitsBuilder
from mmlppl.terms.coverage import Coverage
from mmlppl.terms.hyperparameters import Hyperparameter, Values
from mmlppl.terms.predictor import LinearPredictor

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


class Process(NamedTuple):
    label: str
    source: str
    """The call to ``gp``, which a label extends by a level of ``by=``."""
    variables: list[str]
    basis: ProcessBasis
    sd_prior: Scale

    @property
    def length_priors(self) -> list[Scale]:
        if self.basis.is_known:
            return self.basis.length_scales.tolist()
        return [HalfStudentT(4, float(extent) / 2) for extent in self.basis.extents]


def iter_processes(predictor: LinearPredictor) -> Iterator[Process]:
    design = predictor.design
    for label, source in design.processes.items() if predictor.gp_sd else ():
        variables = list(map(format_node, list_variable_arguments(design.formula.factors[source])))
        sd_prior = widen_scale(predictor.gp_sd, design.learnt.widths.get(label, 1.0))
        yield Process(label, source, variables, ProcessBasis(**design.learnt.states[source]), sd_prior)


def list_process_coords(predictor: LinearPredictor) -> dict[str, dict[str, list[str]]]:
    """Return the coordinates of each of a predictor's process variables."""
    processes, prefix = list(iter_processes(predictor)), predictor.prefix
    length_labels = [
        f"{process.label}: {name}" if len(process.variables) > 1 else process.label
        for process in processes
        for name in process.variables
    ]
    labels = {
        ("gp_sd", "process"): [process.label for process in processes],
        ("length_scale", "process_variable"): length_labels,
        ("gp_coef", "process_column"): predictor.design.labels[predictor.design.coef_width :],
    }
    return {prefix + name: {prefix + dim: values} for (name, dim), values in labels.items() if processes}


@dataclass(frozen=True)
class Processes(DenseTerm):
    """Each process is one block. The effects of its knots are correlated, unless its length scales are known."""

    processes: tuple[Process, ...] = ()

    @classmethod
    def from_predictor(cls, predictor: LinearPredictor) -> Processes | None:
        if not (processes := tuple(iter_processes(predictor))):
            return None
        design = predictor.design
        blocks = [Block(len(process.basis.knots) + REMAINDER_COUNT, label=process.label) for process in processes]
        directions = np.eye(design.width, design.width - design.coef_width, -design.coef_width)
        return cls("process", predictor.name, directions, blocks, processes=processes)

    @property
    def sd_name(self) -> str:
        return f"{self.predictor_name}_gp_sd".removeprefix("_")

    @property
    def length_name(self) -> str:
        return f"{self.predictor_name}_length_scale".removeprefix("_")

    @property
    def hyperparameters(self) -> list[Hyperparameter]:
        return [
            Hyperparameter(self.sd_name, tuple(process.sd_prior for process in self.processes)),
            Hyperparameter(
                self.length_name, tuple(prior for process in self.processes for prior in process.length_priors)
            ),
            *super().hyperparameters,
        ]

    def compute_multipliers(self, values: Values) -> tuple[Array, float]:
        return values[self.sd_name], 1.0

    def split_length_scales(self, values: Values) -> list[Array]:
        bounds = np.cumsum([len(process.variables) for process in self.processes])[:-1]
        return np.hsplit(np.exp(np.nan_to_num(values[self.length_name]).clip(-200, 200)), bounds)

    def build_whiteners(self, values: Values) -> Iterator[tuple[int, Array]]:
        for index, (process, all_scales) in enumerate(
            zip(self.processes, self.split_length_scales(values), strict=True)
        ):
            if not (basis := process.basis).is_known:
                distinct, inverse = np.unique(all_scales, axis=0, return_inverse=True)
                whiteners = [
                    solve_triangular(basis.factorise(scales), basis.reference_root, lower=True, check_finite=False)
                    for scales in distinct
                ]
                yield index, np.array([whiteners[position] for position in inverse.ravel()])

    def build_draws(self, values: Values) -> Draws:
        return {name: np.exp(values[name]) for name in (self.sd_name, self.length_name)}

    def read_pymc_values(self, variables: Draws) -> Values:
        return {name: np.log(variables[name]) for name in (self.sd_name, self.length_name)}

    def add_to_pymc(self, predictor: LinearPredictor, build_units: UnitsBuilder) -> tuple[Coverage, TensorVariable]:
        import pymc as pm
        import pytensor.tensor as pt

        effects, sds, all_scales = [], [], []
        for index, process in enumerate(self.processes):
            basis, knot_count = process.basis, len(process.basis.knots)
            with pm.Model(f"gp_{index}"):
                sds.append(sd := create_scale_variable("sd", process.sd_prior))
                scales = pt.stack(
                    [create_scale_variable(f"length_{axis}", prior) for axis, prior in enumerate(process.length_priors)]
                )
                standard = pm.Normal("z", shape=knot_count + REMAINDER_COUNT)
            if not basis.is_known:
                kernel = getattr(pm.gp.cov, KERNELS[basis.kernel].pymc_name)(len(process.variables), ls=scales)
                covariance = kernel(basis.knots - basis.knots.mean(axis=0)) + basis.jitter * np.eye(knot_count)
                at_knots = pt.linalg.cholesky(covariance) @ standard[:knot_count]
                standard = standard[:knot_count].set(np.linalg.inv(basis.reference_root) @ at_knots)
            effects.append(sd * standard)
            all_scales.append(scales)
        textbook = pm.modelcontext(None)
        while textbook.name:  # the names hold the predictor's prefix already
            textbook = textbook.parent
        variables = zip(
            list_process_coords(predictor).items(), (pt.stack(sds), pt.concatenate(all_scales)), strict=False
        )
        for (name, coords), values in variables:
            textbook.add_coords(coords)
            pm.Deterministic(name, values, model=textbook, dims=tuple(coords))
        return Coverage.from_terms(predictor.design, {"process": self.directions}), pt.concatenate(effects)
