"""The named variables of a user's PyMC model: their labels, their values at some points, and their prior draws."""

import numpy as np

from mmlppl.arrays import Array, Draws, iter_row_blocks
from mmlppl.backend.pymc_density import PyMCDensity
from mmlppl.backend.pymc_graphs import compile_python_function, freeze_data, lower_xtensors

_MAX_DETERMINISTIC_SIZE = 2500


class PyMCVariables:
    """The free variables and then the deterministics, smallest first. Like ``source``, it is a snapshot."""

    def __init__(self, source: PyMCDensity) -> None:
        import pytensor.tensor as pt
        from pytensor.graph import clone_replace
        from pytensor.graph.replace import vectorize_graph

        model, point, points = source.model, pt.vector(), pt.matrix()
        variables = {variable.name: variable for variable in model.free_RVs + model.deterministics}
        by_value = freeze_data(model.replace_rvs_by_values(list(variables.values())))
        graphs = lower_xtensors(clone_replace(by_value, source.bind_point(point)[0], rebuild_strict=False))
        with np.errstate(all="ignore"):
            examples = compile_python_function([point], graphs)(np.zeros(source.create_density().n_dim))
        shapes = {name: np.shape(example) for name, example in zip(variables, examples, strict=True)}

        sizes = {variable.name: np.prod(shapes[variable.name]) for variable in model.deterministics}
        self.omitted = [name for name, size in sizes.items() if size > _MAX_DETERMINISTIC_SIZE]
        self.deterministics = sorted((name for name in sizes if name not in self.omitted), key=sizes.__getitem__)
        names = [variable.name for variable in model.free_RVs] + self.deterministics
        self.coords = {name: _get_coords(source, name, shapes[name]) for name in names}
        self._size = int(sum(np.prod(shapes[name]) for name in names))
        self._shapes = {name: shapes[name] for name in names}
        retained = dict(zip(variables, graphs, strict=True))
        batched = vectorize_graph([retained[name] for name in names], {point: points})
        self._evaluate = compile_python_function([points], batched)
        # A deterministic of an observed variable reads the data, in the prior too.
        observed = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        forward = clone_replace([variables[name] for name in names], observed, rebuild_strict=False)
        self._prior_graphs = dict(zip(names, lower_xtensors(freeze_data(forward)), strict=True))

    def compute_draws(self, points: Array) -> Draws:
        """``points`` are in the coordinates of the source's density."""
        draws = {name: np.empty((len(points), *shape)) for name, shape in self._shapes.items()}
        for block in iter_row_blocks(len(points), self._size):
            with np.errstate(all="ignore"):
                for destination, values in zip(draws.values(), self._evaluate(points[block]), strict=True):
                    destination[block] = values
        return draws

    def sample_prior(self, names: list[str], count: int, rng: np.random.Generator) -> Draws:
        """Forward draws, which ignore any Potential and any transform that restricts a support."""
        sample = compile_python_function(
            [], [self._prior_graphs[name] for name in names], random_seed=int(rng.integers(2**31))
        )
        with np.errstate(all="ignore"):
            draws = [[np.array(value, dtype=float) for value in sample()] for _ in range(count)]
        return dict(zip(names, map(np.array, zip(*draws, strict=True)), strict=True))


def _get_coords(source: PyMCDensity, name: str, shape: tuple[int, ...]) -> dict[str, list[object]]:
    """Return each dimension's labels. An unnamed or repeated dimension is named as ArviZ would name it."""
    dims = source.model.named_vars_to_dims.get(name) or [None] * len(shape)
    coords: dict[str, list[object]] = {}
    for axis, (dim, length) in enumerate(zip(dims, shape, strict=True)):
        labels = source.model.coords.get(dim) or range(length)
        key = dim if dim and dim not in coords else f"{name}_dim_{axis}"
        coords[key] = [label.item() if isinstance(label, np.number | np.str_) else label for label in labels]
    return coords
