"""A compiled log density: evaluate it at many points, or sample it by NUTS."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from mmlppl.arrays import Array
from mmlppl.backend import nuts
from mmlppl.backend.compiling import Compiled
from mmlppl.backend.forms import FastForm
from mmlppl.backend.inputs import Inputs
from mmlppl.backend.nuts import Chains, Start
from mmlppl.parallel import limit_blas_threads, run_row_slices_in_threads
from mmlppl.progress import iter_with_progress

_THREAD_WORK = 500_000  # the multiplications that amortise starting a thread
_BATCH_WORK = 500_000_000  # multiplications between returns to Python, which shows progress and handles Ctrl-C


class Density:
    def __init__(
        self,
        compiled: Compiled,
        n_dim: int,
        start: Start,
        constants: Array | Sequence[float] = (),
        matrices: Sequence[Array] = (),
        cost: int = 0,
    ) -> None:
        self._compiled, self.n_dim, self.start = compiled, n_dim, start
        self._inputs = Inputs(constants, matrices)
        self._domain: Callable[[Array], Array] | None = None
        self.cost = cost or self._inputs.size + 500
        """Roughly the multiplications in one evaluation. Budgets use this, since a clock would break seeding."""
        # The one call whose errors reach the caller: later ones count as a density of zero.
        point = np.array(start(np.random.default_rng(0)), dtype=float)
        *_, values = compiled.code.evaluate(point, *self._inputs.get_arrays())
        self.n_values = len(values)

    @classmethod
    def from_form(cls, form: FastForm) -> Density:
        return cls(Compiled(form.graph), form.n_dim, form.start, form.constants, form.matrices, form.cost)

    def __call__(self, points: Array) -> Array:
        values = self.evaluate_terms(points).sum(axis=1)
        return values if self._domain is None else np.where(self._domain(points), values, -np.inf)

    def restrict_domain(self, domain: Callable[[Array], Array]) -> Density:
        """A copy that, when called, is zero wherever ``domain`` is false."""
        density = copy(self)
        density._domain = domain
        return density

    def drop_jacobian(self) -> Density:
        """A copy whose maximum is the mode in the constrained variables."""
        density = copy(self)
        density._inputs = self._inputs.drop_jacobian()
        return density

    def maximize_lbfgs(self, start: Array, steps: int, tolerance: float = 1e-9) -> tuple[Array, float]:
        """Maximise by L-BFGS. Return the point and its log density."""
        from scipy.optimize import minimize

        def compute_loss(point: Array) -> tuple[float, Array]:
            (value,), (gradient,) = self.evaluate_with_gradient(point[None])
            return (-value, -gradient) if np.isfinite(value + gradient.sum()) else (1e30, np.zeros(len(point)))

        optimum = minimize(
            compute_loss, start, jac=True, method="L-BFGS-B", options={"maxiter": steps, "ftol": tolerance}
        )
        return optimum.x, -float(optimum.fun)

    def evaluate_terms(self, points: Array) -> Array:
        """Two columns: the log density in the constrained variables, and the log Jacobian to them."""
        return self._evaluate(points, 0, 0)[0]

    def evaluate_with_gradient(self, points: Array) -> tuple[Array, Array]:
        terms, gradients, _ = self._evaluate(points, self.n_dim, 0)
        return terms.sum(axis=1), gradients

    def evaluate_values(self, points: Array) -> Array:
        return self._evaluate(points, 0, self.n_values)[2]

    def _evaluate(self, points: Array, gradient_width: int, value_width: int) -> list[Array]:
        code, points = self._compiled.code, np.array(points, dtype=float, order="C")
        outputs = [np.full((len(points), width), np.nan) for width in (2, gradient_width, value_width)]

        def evaluate_batch(batch: slice, rows: slice) -> None:
            code.evaluate_rows(points[batch][rows], self._inputs, *(output[batch][rows] for output in outputs))

        batch_size = int(_BATCH_WORK // self.cost) + 1
        batch_starts = range(0, len(points), batch_size)
        with limit_blas_threads():
            for batch_start in iter_with_progress(batch_starts, len(batch_starts), "Evaluating the density"):
                count = min(batch_size, len(points) - batch_start)
                max_threads = 1 if code.is_single_threaded else count * self.cost // _THREAD_WORK
                run_row_slices_in_threads(
                    partial(evaluate_batch, slice(batch_start, batch_start + count)), count, max_threads
                )
        return outputs

    def sample(
        self,
        draws: int,
        chains: int,
        rng: np.random.Generator,
        tune: int = 400,
        starts: Sequence[Start] = (),
        **settings: Any,
    ) -> Chains:
        """NUTS. With ``starts`` there is one chain for each."""
        code = self._compiled.code
        targets = [nuts.Target(code, self._inputs, self.n_dim, start) for start in starts or [self.start]]
        with limit_blas_threads():  # the chains already use every core
            return nuts.sample_chains(targets, draws, rng, tune=tune, chains=1 if starts else chains, **settings)
