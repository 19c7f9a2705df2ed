"""Read a user's PyMC model as a density on unconstrained coordinates."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mmlppl.arrays import Array
from mmlppl.backend.compiling import Compiled
from mmlppl.backend.density import Density
from mmlppl.backend.forms import Graph, Tensor, Terms
from mmlppl.backend.pymc_graphs import (
    Point,
    cast_like,
    compile_python_function,
    compute_initial_point,
    drop_dims,
    freeze_data,
    list_distribution_names,
    lower_xtensors,
    transform_forward,
)
from mmlppl.backend.pymc_measure import WITH_ATOMS, has_mass
from mmlppl.backend.pymc_normalising import compute_missing_constant, is_improper
from mmlppl.backend.pymc_rows import Part, build_marginal_rows, explain_missing_rows, includes_imputed
from mmlppl.errors import ModelError, format_list, require_choice
from mmlppl.tables.observed import Observed

if TYPE_CHECKING:
    import pymc as pm
    from xarray import DataTree

Potentials = str | Mapping[str, str] | None


def is_pymc_model(value: object) -> bool:
    return any(base.__module__.startswith("pymc.") and base.__name__.endswith("Model") for base in type(value).__mro__)


class _LogJoint(NamedTuple):
    """Graphs of the model's value variables, whose sum is its log density."""

    log_prior: Tensor
    """The priors, the Potentials, and imputed values given the observed ones."""
    rows: list[Tensor]
    """A vector for each observed variable."""
    includes_imputed: list[bool]


class PyMCDensity:
    """A snapshot of the model: later changes to its data do not reach this."""

    def __init__(self, model: pm.Model, potentials: Potentials) -> None:
        _require_smooth(model)
        self.model = model
        self.improper = [rv.name for rv in model.basic_RVs if is_improper(model, rv)]
        self.roles = _resolve_roles(model, potentials)
        self.data = {rv.name: _get_observed_values(model, rv) for rv in model.observed_RVs}
        self.initial_point = compute_initial_point(model)
        self._variables = [model.rvs_to_values[rv] for rv in model.free_RVs]
        self._centre = np.concatenate([np.ravel(value) for value in self.initial_point.values()]).astype(float)
        self._log_joint = self._split_log_joint()
        self._compiled = Compiled(Graph(self._build_terms))

    @cached_property
    def observed(self) -> Observed:
        arrays = list(self.data.values())
        flags = [
            has_mass(self.model, rv, self.data[rv.name], self._sample_typical_points) for rv in self.model.observed_RVs
        ]
        values = arrays[0] if len(arrays) == 1 else np.concatenate([np.empty(0), *map(np.ravel, arrays)])
        return Observed(format_list(self.data), values, np.concatenate([np.empty(0, bool), *map(np.ravel, flags)]))

    @cached_property
    def n_rows(self) -> int:
        return self.create_density().n_values

    @cached_property
    def _row_counts(self) -> list[int]:
        count_rows = compile_python_function(
            self._variables, [rows.size for rows in self._log_joint.rows], allow_input_downcast=True
        )
        with np.errstate(all="ignore"):
            return [int(count) for count in count_rows(*self.initial_point.values())]

    @cached_property
    def missing_rows_reason(self) -> str | None:
        """Why the model cannot have LOO or WAIC, if it cannot."""
        if not sum(self._row_counts) or "likelihood" in self.roles.values():
            return "Its likelihood is in a Potential, which has no rows to leave out."
        if improper := [name for name in self.improper if name in self.data]:
            return f"PyMC does not normalise the density of {format_list(improper)}."
        variable_rows = zip(self.data.items(), self._row_counts, self._log_joint.includes_imputed, strict=True)
        return explain_missing_rows(
            [Part(name, values.size, size, imputed) for (name, values), size, imputed in variable_rows]
        )

    def create_density(self, without: int = -1, jitter: float = 1.0) -> Density:
        """Its values are the pointwise log likelihoods. One compilation also serves every refit."""
        centre = self._centre

        def start(rng: np.random.Generator) -> Array:
            return centre + rng.uniform(-jitter, jitter, len(centre))

        return Density(self._compiled, len(centre), start, [without], cost=self._cost)

    @cached_property
    def _cost(self) -> int:
        from pytensor.graph.traversal import graph_inputs

        inputs = graph_inputs(self.model.observed_RVs + self.model.potentials)
        constants = (leaf.get_value() if hasattr(leaf, "get_value") else getattr(leaf, "data", 0) for leaf in inputs)
        return 2000 + 50 * sum(array.size for array in self.data.values()) + sum(map(np.size, constants))

    def _split_log_joint(self) -> _LogJoint:
        import pytensor.tensor as pt

        model = self.model
        variables = model.free_RVs + model.potentials + model.observed_RVs
        terms = dict(zip(variables, map(drop_dims, model.logp(variables, sum=False)), strict=True))
        for rv in model.basic_RVs:
            if (constant := compute_missing_constant(model, rv)) is not None:
                terms[rv] += constant

        prior_terms = [terms[variable].sum() for variable in model.free_RVs + model.potentials]
        rows, imputed = [], []
        for rv in model.observed_RVs:
            marginal = build_marginal_rows(model, rv, self.data[rv.name]) if includes_imputed(rv) else None
            if marginal is not None:
                prior_terms.append(terms[rv].sum() - marginal.sum())
            rows.append(terms[rv].ravel() if marginal is None else marginal)
            imputed.append(includes_imputed(rv) and marginal is None)
        total, *rows = freeze_data([pt.add(*prior_terms), *rows])
        return _LogJoint(total, rows, imputed)

    def _build_terms(self, point: Tensor, constants: Tensor, *unused: Tensor) -> Terms:
        import pytensor.tensor as pt
        from pytensor.graph import clone_replace, rewrite_graph

        left_out = constants[0]
        rows = pt.concatenate([pt.zeros(0), *self._log_joint.rows])
        total = self._log_joint.log_prior + pt.switch(pt.eq(pt.arange(rows.shape[0]), left_out), 0.0, rows).sum()

        replacements, jacobian = self.bind_point(point)
        outputs = lower_xtensors(clone_replace([total, rows], replacements, rebuild_strict=False))
        # Stabilise before differentiating, so that the gradient inherits the safe forms.
        total, rows = rewrite_graph(outputs, include=["canonicalize", "stabilize"])
        return total, jacobian, rows

    def bind_point(self, point: Tensor) -> tuple[dict[Tensor, Tensor], Tensor]:
        """Return each value variable as a graph of ``point``, and the log Jacobian of that map."""
        point, jacobian = self._map_to_pymc_coordinates(point)
        pairs = zip(self._variables, self._split_point(point).values(), strict=True)
        return {variable: cast_like(variable, tensor) for variable, tensor in pairs}, jacobian

    def _map_to_pymc_coordinates(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """The point in PyMC's coordinates, and the log Jacobian to them. See ``cholesky_entries``."""
        import pytensor.tensor as pt

        if not self.cholesky_entries.size:
            return point, pt.zeros(())
        below, diagonal = self.cholesky_entries
        jacobian = (pt.log(pt.cosh(point[below])) + point[diagonal]).sum()
        return point[below].set(pt.sinh(point[below]) * pt.exp(point[diagonal])), jacobian

    def _split_point(self, point: Array | Tensor) -> Point:
        values, start = {}, 0
        for name, initial in self.initial_point.items():
            values[name] = point[start : start + initial.size].reshape(initial.shape)
            start += initial.size
        return values

    def _sample_typical_points(self) -> list[Point]:
        """Two points at which the data are plausible. They avoid round numbers, where a density may equal a mass."""
        rng, centre = np.random.default_rng(0), self._centre
        log_likelihood = compile_python_function(self._variables, self._log_joint.rows, allow_input_downcast=True)
        with np.errstate(all="ignore"):
            is_plausible = all((rows > -100).all() for rows in log_likelihood(*self.initial_point.values()))
        if not is_plausible:
            centre, _ = self.create_density().maximize_lbfgs(centre, steps=50)
        return [self._split_point(centre + rng.normal(0, spread, len(centre))) for spread in (0.01, 0.3)]

    def unconstrain_draws(self, posterior: DataTree) -> Array:
        """Chain by draw by coordinate, from the draws of the model's constrained variables."""
        free = self.model.free_RVs
        if missing_names := [rv.name for rv in free if rv.name not in posterior]:
            raise ModelError(f"The draws lack {format_list(missing_names)}, so they belong to another model.")
        arrays = [posterior[rv.name].transpose("chain", "draw", ...).values for rv in free]
        n_chains, n_draws = arrays[0].shape[:2]
        try:
            transformed = _transform_draws(self.model, [array.reshape(-1, *array.shape[2:]) for array in arrays])
            matches = [array.shape[1:] for array in transformed] == [
                value.shape for value in self.initial_point.values()
            ]
        except TypeError, ValueError, AssertionError, IndexError:
            matches = False
        if not matches:
            raise ModelError("The draws do not have the shapes of the model's variables: they belong to another model.")

        points = np.concatenate([array.reshape(n_chains, n_draws, -1) for array in transformed], axis=2).astype(float)
        below, diagonal = self.cholesky_entries
        points[..., below] = np.arcsinh(points[..., below] * np.exp(-points[..., diagonal]))
        return points

    def get_transform_indices(self, transform_name: str) -> list[Array]:
        """Return the indices, in a point, of each variable whose transform is ``transform_name``."""
        index_arrays = self._split_point(np.arange(len(self._centre))).values()
        kinds = (type(self.model.rvs_to_transforms[rv]).__name__ for rv in self.model.free_RVs)
        return [indices.ravel() for indices, kind in zip(index_arrays, kinds, strict=True) if kind == transform_name]

    @cached_property
    def cholesky_entries(self) -> Array:
        """The indices of ``LKJCholeskyCov``'s off-diagonal entries, and of their rows' log diagonals.

        PyMC's coordinates form a funnel whose neck NUTS misses, so here each row is divided by its diagonal.
        """
        entries = [np.empty((2, 0), dtype=int)]
        for indices in self.get_transform_indices("CholeskyCovPacked"):
            rows, columns = np.tril_indices(int(np.sqrt(2 * len(indices))))
            entries.append(np.array([indices, indices[rows * (rows + 3) // 2]])[:, rows > columns])
        return np.hstack(entries)


def _require_smooth(model: pm.Model) -> None:
    """NUTS and the bridge need one fixed density over continuous variables."""
    if not model.free_RVs:
        raise ModelError("The PyMC model has no free variables.")
    if discrete := [rv.name for rv in model.free_RVs if not rv.dtype.startswith("float")]:
        raise ModelError(f"{format_list(discrete)} is a discrete latent variable. Sum it out, as pm.Mixture does.")
    kinds = {rv: list_distribution_names(model, rv) for rv in model.basic_RVs}
    if atomic := [rv.name for rv in model.free_RVs if WITH_ATOMS.intersection(kinds[rv])]:
        raise ModelError(
            f"{format_list(atomic)} is a partly discrete latent variable, whose point masses NUTS cannot visit. "
            "Sum them out, or leave out the rows with missing values."
        )
    if batched := [rv.name for rv in kinds if any("Minibatch" in kind for kind in kinds[rv])]:
        raise ModelError(f"{format_list(batched)} uses minibatches. Give the model all its rows.")
    if simulated := [rv.name for rv in kinds if any("Simulator" in kind for kind in kinds[rv])]:
        raise ModelError(f"{format_list(simulated)} is a Simulator, which has no density.")


def _get_observed_values(model: pm.Model, rv: Tensor) -> Array:
    from pymc.pytensorf import extract_obs_data

    return np.array(extract_obs_data(model.rvs_to_values[rv]), dtype=float)


def _transform_draws(model: pm.Model, draws: list[Array]) -> list[Array]:
    """Each free variable's draws on its unconstrained scale."""
    import pytensor.tensor as pt
    from pytensor.graph import clone_replace
    from pytensor.graph.replace import vectorize_graph

    singles = {rv: pt.tensor(dtype=rv.dtype, shape=rv.type.shape) for rv in model.free_RVs}
    outputs = [drop_dims(transform_forward(model, rv)) for rv in model.free_RVs]
    outputs = lower_xtensors(clone_replace(outputs, {rv: cast_like(rv, single) for rv, single in singles.items()}))
    batches = {single: pt.tensor(dtype=single.dtype, shape=(None,) * (single.ndim + 1)) for single in singles.values()}
    function = compile_python_function(
        list(batches.values()), vectorize_graph(outputs, batches), allow_input_downcast=True
    )
    with np.errstate(all="ignore"):
        return function(*draws)


def _resolve_roles(model: pm.Model, potentials: Potentials) -> dict[Tensor, str]:
    names = [potential.name for potential in model.potentials]
    roles = (
        dict(potentials) if isinstance(potentials, Mapping) else dict.fromkeys(names if potentials else (), potentials)
    )
    if unassigned := [name for name in names if name not in roles]:
        raise ModelError(
            f"The evidence depends on whether the Potential {format_list(unassigned)} is part of the prior, which is "
            "then "
            'normalised, or of the likelihood. Pass potentials="prior", "likelihood", or a dict of those by name.'
        )
    for role in roles.values():
        require_choice("potentials", role, ("prior", "likelihood"))
    return {potential: str(roles[potential.name]) for potential in model.potentials}
