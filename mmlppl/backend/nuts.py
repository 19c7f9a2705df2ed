"""Sample a compiled density with nutpie."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mmlppl.arrays import Array
from mmlppl.backend.compiling import Code, import_native
from mmlppl.backend.inputs import Inputs
from mmlppl.errors import ModelError
from mmlppl.progress import is_interactive, iter_with_progress

if TYPE_CHECKING:
    from nutpie.sample import CompiledModel
    from pyarrow import RecordBatch

Start = Callable[[np.random.Generator], Array]
_STATISTICS = ("diverging", "depth", "n_steps", "step_size", "energy", "logp")
_POLL_SECONDS = 0.1


class Chains(NamedTuple):
    points: Array
    """Chain by draw by dimension."""
    statistics: dict[str, Array]

    @property
    def flat(self) -> Array:
        return self.points.reshape(-1, self.points.shape[-1])


class Target(NamedTuple):
    """What one run of nutpie samples, and where its chains start."""

    code: Code
    inputs: Inputs
    n_dim: int
    start: Start

    def sample_initial_point(self, seed: int) -> Array:
        return self.start(np.random.default_rng(seed))


def sample_chains(targets: Sequence[Target], draws: int, rng: np.random.Generator, **settings: Any) -> Chains:
    """All the targets run concurrently, unless their code allows one thread only."""
    runs = [_Run(target, settings | {"draws": draws, "seed": int(rng.integers(2**63))}) for target in targets]
    total_draw_count = len(runs) * settings["chains"] * (settings["tune"] + draws)
    try:
        for _ in iter_with_progress(_iterate_draws(runs), total_draw_count, "Sampling"):
            pass
    except RuntimeError as error:
        raise ModelError(f"NUTS could not run on this model: {str(error).splitlines()[0]}") from error
    finally:
        _stop_runs(runs)

    points = [batch for run in runs for batch in run.points]
    statistics = [batch for run in runs for batch in run.statistics]
    draws_by_chain = _read_column(points, "point", draws).reshape(-1, draws, targets[0].n_dim)
    return Chains(draws_by_chain, {name: _read_column(statistics, name, draws) for name in _STATISTICS})


class _Run:
    """One call of nutpie, on background threads."""

    def __init__(self, target: Target, settings: dict[str, Any]) -> None:
        self.target, self.settings, self.finished_count = target, settings, 0
        self.sampler: Any = None
        self.points: Sequence[RecordBatch] = ()
        self.statistics: Sequence[RecordBatch] = ()

    def start(self) -> None:
        callback = self._count_draws if is_interactive() else None
        self.sampler = _start_sampler(self.target, progress_bar=False, progress_callback=callback, **self.settings)

    def _count_draws(self, chains: Sequence[Any]) -> None:
        self.finished_count = sum(chain.finished_draws for chain in chains)

    def has_ended(self) -> bool:
        """Waits for up to ``_POLL_SECONDS``."""
        try:
            self.points, self.statistics = self.sampler.wait(timeout=_POLL_SECONDS).get_arrow_trace()
        except TimeoutError:
            return False
        self.sampler = None
        return True


def _iterate_draws(runs: Sequence[_Run]) -> Iterator[int]:
    """Run to completion, and yield once for each reported draw."""
    reported_count = 0
    for batch in [[run] for run in runs] if runs[0].target.code.is_single_threaded else [runs]:
        for run in batch:
            run.start()
        for run in batch:
            while not run.has_ended():
                finished_count = sum(other.finished_count for other in runs)
                yield from range(reported_count, finished_count)
                reported_count = finished_count


def _stop_runs(runs: Sequence[_Run]) -> None:
    """A traceback keeps its samplers alive, so after Ctrl-C they would run on. Pausing first stops them together."""
    samplers = [run.sampler for run in runs if run.sampler]
    for action in ("pause", "cancel"):
        for sampler in samplers:
            with suppress(RuntimeError, ValueError):  # it has failed, or has just ended
                getattr(sampler, action)()


def _start_sampler(target: Target, **settings: Any) -> Any:
    import nutpie

    # A blocking call would swallow Ctrl-C and return half a sample.
    settings |= {"blocking": False, "return_raw_trace": True, "cores": 1 if target.code.is_single_threaded else None}
    if target.code.address:
        with suppress(AttributeError, ImportError, TypeError):  # nutpie's private names have changed
            return nutpie.sample(_define_native_model()(dims=None, target=target), **settings)
    return nutpie.sample(_create_public_model(target), **settings)


def _read_column(batches: Sequence[RecordBatch], name: str, draws: int) -> Array:
    """One row for each chain, without its warm-up."""
    import pyarrow

    arrays = (pyarrow.array(batch.column(name))[-draws:] for batch in batches)
    return np.array([(array.flatten() if name == "point" else array).to_numpy(False) for array in arrays])


def _create_public_model(target: Target) -> CompiledModel:
    """This model calls Python at every leapfrog step."""
    from nutpie.compiled_pyfunc import from_pyfunc

    def compute_log_density(point: Array) -> tuple[float, Array]:
        terms, gradient = np.full((1, 2), np.nan), np.zeros((1, target.n_dim))
        target.code.evaluate_rows(np.array([point]), target.inputs, terms, gradient, np.empty((1, 0)))
        return float(terms.sum()), gradient[0]

    return from_pyfunc(
        target.n_dim,
        make_logp_fn=lambda: compute_log_density,
        make_expand_fn=lambda *seeds: lambda point: {"point": np.array(point)},
        expanded_dtypes=[np.dtype(float)],
        expanded_shapes=[(target.n_dim,)],
        expanded_names=["point"],
        make_initial_point_fn=target.sample_initial_point,
    )


@cache
def _define_native_model() -> type:
    """This model uses C callbacks, which never take the GIL."""
    from nutpie import _lib
    from nutpie.sample import CompiledModel

    @dataclass(frozen=True)
    class NativeModel(CompiledModel):
        target: Target

        @property
        def n_dim(self) -> int:
            return self.target.n_dim

        def _make_sampler(self, settings: object, initial_mean: object, cores: int, *arguments: object) -> object:
            native, target, n_dim = import_native(), self.target, self.n_dim
            assert native and target.code.address
            driver, data = native.load_driver(), target.inputs.get_buffer(target.code.address).ctypes.data
            sizes = {"entry": n_dim}
            model = _lib.PyMcModel(
                _lib.LogpFunc(driver.density_callback, data, target),
                _lib.ExpandFunc(n_dim, n_dim, driver.copy_callback, data, target),
                _lib.PyVariable.new_variables(["point"], ["float64"], [(n_dim,)], sizes, {"point": ("entry",)}),
                n_dim,
                sizes,
                {},
                target.sample_initial_point,
                None,
            )
            return _lib.PySampler.from_pymc(settings, cores, model, *arguments)

    return NativeModel
