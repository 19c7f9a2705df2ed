"""A resolved mixture together with its rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import combinations
from math import lgamma
from typing import TYPE_CHECKING

import numpy as np

from mmlppl.arrays import Array, Draws, iter_row_blocks, log_sum_exp, select_draws, select_spaced_indices
from mmlppl.backend.forms import FastForm, pack_record
from mmlppl.core.solutions import PointEstimate, Reference, Variable
from mmlppl.errors import ModelError
from mmlppl.families.joint import JointProblem, create_location_variable, get_mean_and_cholesky
from mmlppl.families.mixture import fast
from mmlppl.families.mixture.em import generate_start_points, maximize_likelihood
from mmlppl.families.mixture.enumeration import MAX_ASSIGNMENT_COUNT, Enumeration
from mmlppl.families.mixture.layout import Layout, add_inverse_cholesky
from mmlppl.families.mixture.moves import merge_and_split, redraw_smallest_component
from mmlppl.families.mixture.structure import LKJ_ETA
from mmlppl.priors import InverseGamma, Scale, create_scale_variable, sample_scale
from mmlppl.tables.table import Table

if TYPE_CHECKING:
    import pymc as pm

    from mmlppl.families.mixture.model import Mixture

_MIN_DOMINANT_FRACTION, _DOMINANCE_DRAW_COUNT = 0.4, 100  # each row of a two-row component has a fraction of 0.5


class MixtureProblem(JointProblem):
    model: Mixture

    def __init__(self, model: Mixture, table: Table, values: Array) -> None:
        super().__init__(model, table, values)
        self.layout = Layout(model, values)
        components, columns = {"component": list(range(model.k))}, list(model.columns)
        self.variables = [
            Variable("weights", components),
            Variable("means", components | {"column": columns}),
            Variable("covariances", components | {"column": columns, "other_column": columns}),
        ]
        self.concentration = np.full(model.k, np.max(model.weights.concentration))

    @cached_property
    def unbounded(self) -> str | None:  # type: ignore[override]
        model = self.model
        if model.k == 1 or not self._can_collapse():
            return None
        return (
            "a component can collapse onto repeated values under this prior, so the true evidence is "
            "infinite. Use the default scales, or a floor= above 0 for each column"
        )

    def _can_collapse(self) -> bool:
        """Return whether a covariance can become singular. Only columns without a floor can reach zero variance."""
        model, structure, n_columns = self.model, self.model.structure, self.layout.width
        unfloored_columns = np.flatnonzero(self.layout.floor == 0).tolist()

        def count_duplicates(columns: Sequence[int], point_count: int) -> int:
            """Count the duplicate rows on a singular component that passes through ``point_count`` distinct rows."""
            duplicate_counts = np.sort(np.unique(self.values[:, columns], axis=0, return_counts=True)[1] - 1)
            if structure.per_component:
                return int(duplicate_counts[-point_count:].sum())
            return int(duplicate_counts.sum()) * (
                len(duplicate_counts) < model.k + point_count
            )  # a shared covariance must fit all rows

        def can_vanish(prior: Scale) -> bool:
            return not isinstance(prior, float | InverseGamma)

        if not structure.per_column:
            return bool(unfloored_columns and can_vanish(model.scales) and count_duplicates(unfloored_columns, 1))
        repeating_columns = [j for j in unfloored_columns if len(np.unique(self.values[:, j])) < len(self.values)]
        if any(can_vanish(model.column_scales[j]) and count_duplicates([j], 1) for j in repeating_columns):
            return True
        # The correlations of a column subset are also LKJ, with eta increased by 0.5 per omitted column.
        column_sets = (
            [*combinations(repeating_columns, 2), repeating_columns]
            if structure.correlated and len(repeating_columns) > 1
            else []
        )
        return any(
            count_duplicates(column_set, len(column_set)) >= 2 * LKJ_ETA + n_columns - len(column_set)
            for column_set in column_sets
        )

    def build_textbook_model(self) -> pm.Model:
        import pymc as pm
        import pytensor.tensor as pt

        model, k, n_columns, n_sets = self.model, self.model.k, self.layout.width, self.layout.n_sets
        with pm.Model(coords=self.variables[2].coords) as textbook:
            textbook.add_coord("row", length=len(self.table))
            y = pm.Data("y_data", self.observed.values, dims=("row", "column")[: self.observed.values.ndim])
            if k > 1:
                weights = pm.Dirichlet("weights", self.concentration, dims="component")
            else:
                weights = pm.Deterministic("weights", pt.ones(1), dims="component")
            means = create_location_variable("means", model.means, n_columns, ("component", "column"))
            scales = [
                create_scale_variable(f"sd_{j}", prior, shape=n_sets) for j, prior in enumerate(model.column_scales)
            ]
            sds = pt.stack([scale * pt.ones(n_sets) for scale in scales], axis=1)
            factors = pt.eye(n_columns)
            if model.structure.correlated:
                factors = pt.stack(
                    [pm.LKJCorr(f"correlation_root_{j}", n=n_columns, eta=LKJ_ETA) for j in range(n_sets)]
                )
            factors = sds[:, :, None] * factors * pt.ones((k, 1, 1))
            covariances = pm.Deterministic(
                "covariances",
                factors @ factors.mT + np.diag(self.layout.floor**2),
                dims=tuple(self.variables[2].coords),
            )
            if n_columns > 1:
                components = [pm.MvNormal.dist(means[j], covariances[j]) for j in range(k)]
            else:
                components = [pm.Normal.dist(means[j, 0], pt.sqrt(covariances[j, 0, 0])) for j in range(k)]
            shape, dims = (y.shape[0], n_columns)[: y.ndim], ("row", "column")[: y.ndim]
            if k > 1:
                pm.Mixture("y", weights, components, observed=y, shape=shape, dims=dims)
            elif n_columns > 1:
                pm.MvNormal("y", means[0], covariances[0], observed=y, shape=shape, dims=dims)
            else:
                pm.Normal("y", means[0, 0], pt.sqrt(covariances[0, 0, 0]), observed=y, shape=shape, dims=dims)
        return textbook

    def build_fast_form(self) -> FastForm:
        layout, k = self.layout, self.model.k
        statistics = fast.build_statistics(layout, self.values)
        return FastForm(
            graph=fast.LOOPS,
            constants=pack_record(fast.build_constants(layout, len(self.values))),
            matrices=[statistics],
            n_dim=layout.n_dim,
            start=lambda rng: rng.uniform(-0.5, 0.5, layout.n_dim),
            draws=layout.unpack_draws,
            cost=2500 + k * (statistics.size // 8 + len(self.values)),  # vector instructions take 8 rows at once
            candidates=partial(generate_start_points, layout, self.values) if k > 1 else None,
            labelling=layout.fit_relabelling,
            log_labellings=lgamma(k + 1),
            moves=[
                partial(move, layout)
                for move, min_k in ((redraw_smallest_component, 2), (merge_and_split, 3))
                if k >= min_k
            ],
        )

    def build_tempered_form(self, row: int, power: float) -> FastForm:
        form, constants = self.build_fast_form(), fast.build_constants(self.layout, len(self.values), 1 - power)
        matrices = [*form.matrices, fast.build_statistics(self.layout, self.values[[row]])]
        candidates = partial(generate_start_points, self.layout, np.delete(self.values, row, axis=0))
        return replace(form, constants=pack_record(constants), matrices=matrices, candidates=candidates)

    def find_singleton_rows(self, draws: Draws) -> Array:
        """Return the rows that dominate a component. Omitting one moves the component outside the sampled region."""
        draw_indices, dominance = (
            select_spaced_indices(len(draws["weights"]), _DOMINANCE_DRAW_COUNT),
            np.zeros(len(self.values)),
        )
        for block in iter_row_blocks(len(draw_indices), self.model.k * len(dominance)):
            log_terms = self.model.compute_component_log_densities(
                select_draws(draws, draw_indices[block]), self.values
            )
            memberships = np.exp(log_terms - log_sum_exp(log_terms, axis=0))
            sizes = np.maximum(memberships.sum(axis=1, keepdims=True), 1)
            dominance += (memberships**2 / sizes).sum(axis=(0, 2))
        return np.flatnonzero(dominance > _MIN_DOMINANT_FRACTION * len(draw_indices))

    def find_reference(self, seed: int) -> Reference | None:
        model = self.model
        is_conjugate = model.known_scales and not model.structure.correlated and model.means.cov is None
        is_enumerable = len(self.values) * np.log(model.k) <= np.log(MAX_ASSIGNMENT_COUNT)
        return Enumeration(self) if is_conjugate and is_enumerable else None

    def complete_draws(self, draws: Draws) -> Draws:
        return add_inverse_cholesky(draws)

    def sample_prior(self, rng: np.random.Generator) -> Draws:
        from scipy.stats import wishart

        model, n_columns, n_sets = self.model, self.layout.width, self.layout.n_sets
        mean, cholesky = get_mean_and_cholesky(model.means, n_columns)
        sds = np.array([[sample_scale(prior, rng) for prior in model.column_scales] for _ in range(n_sets)])
        shapes = np.tile(np.eye(n_columns), (n_sets, 1, 1))
        if model.structure.correlated:  # a Wishart matrix's correlations are LKJ
            shapes = wishart.rvs(2 * LKJ_ETA + n_columns - 1, np.eye(n_columns), n_sets, rng).reshape(shapes.shape)
        sds = sds / np.sqrt(np.einsum("kii->ki", shapes))
        covariances = sds[:, :, None] * shapes * sds[:, None] + np.diag(self.layout.floor**2)
        draw = {
            "weights": rng.dirichlet(self.concentration),
            "means": mean + rng.standard_normal((model.k, n_columns)) @ cholesky.T,
            "covariances": np.broadcast_to(covariances, (model.k, n_columns, n_columns)),
        }
        return add_inverse_cholesky({name: values[None] for name, values in draw.items()})

    def compute_invariants(self, draws: Draws) -> dict[str, Array]:
        quantities = {"largest weight": draws["weights"].max(axis=1)}
        for j, name in enumerate(self.model.columns):
            means, variances = draws["means"][:, :, j], draws["covariances"][:, :, j, j]
            quantities |= {f"lowest mean of {name}": means.min(axis=1), f"highest mean of {name}": means.max(axis=1)}
            quantities[f"largest variance of {name}"] = variances.max(axis=1)
        if self.model.structure.correlated:
            quantities["largest covariance"] = draws["covariances"][:, :, 0, 1].max(axis=1)
        return quantities

    def maximize_likelihood(self) -> PointEstimate:
        if self.model.known_scales:
            raise ModelError("EM cannot hold the sds fixed. Omit scales= for the maximum likelihood.")
        draw = maximize_likelihood(self.layout, self.values, np.random.default_rng(0))
        return PointEstimate(draw, float(self.compute_log_likelihood(draw, slice(None)).sum()), self.model.n_parameters)
