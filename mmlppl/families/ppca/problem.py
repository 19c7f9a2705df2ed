"""A resolved PPCA together with its rows."""

from typing import TYPE_CHECKING

import numpy as np

from mmlppl.arrays import LOG_2PI, Array, Draws
from mmlppl.backend.forms import FastForm, pack_record
from mmlppl.core.solutions import PointEstimate, Variable
from mmlppl.errors import DataError
from mmlppl.families.joint import JointProblem, create_location_variable, get_mean_and_cholesky
from mmlppl.families.ppca import fast
from mmlppl.priors import create_scale_variable, sample_scale
from mmlppl.solvers.factor import Factor
from mmlppl.tables.table import Table

if TYPE_CHECKING:
    import pymc as pm

    from mmlppl.families.ppca.model import PPCA


class PPCAProblem(JointProblem):
    model: PPCA

    def __init__(self, model: PPCA, table: Table, values: Array) -> None:
        super().__init__(model, table, values)
        self.centre, (n_rows, n_columns), k = values.mean(axis=0), values.shape, model.k
        factor = Factor.from_blocks(lambda rows, out: np.copyto(out, values[rows] - self.centre), n_rows, n_columns)
        _, singular, axes = np.linalg.svd(factor.triangle)
        self.eigenvalues = np.append(singular**2 / n_rows, np.zeros(n_columns - len(singular)))
        self.axes = axes.T * np.sign(axes[np.arange(n_columns), np.abs(axes).argmax(axis=1)])
        self.known_noise = isinstance(model.noise, float)
        self.noise_var = model.noise**2 if self.known_noise else self.eigenvalues[k:].mean()
        if self.noise_var < 1e-12 * self.eigenvalues[0]:
            raise DataError(
                f"These rows lie in {k} dimensions or fewer, to within a millionth, so no noise is left to learn. "
                "Lower k, remove columns that are computed from others, or standardise the columns."
            )
        # Along each principal axis, at the maximum likelihood.
        self.variances = np.where(
            np.arange(n_columns) < k, np.maximum(self.eigenvalues, self.noise_var), self.noise_var
        )
        columns = {"column": list(model.columns)}
        self.variables = [Variable("loadings", columns | {"factor": list(range(k))}), Variable("mean", columns)]
        self.variables += [] if self.known_noise else [Variable("noise_sd")]
        if (sds := values.std(axis=0)).max() > 20 * sds.min():
            self.notes = (
                "The columns' spreads differ over twentyfold, but PPCA gives all one noise. Standardise them.",
            )

    def build_textbook_model(self) -> pm.Model:
        import pymc as pm

        model, n_columns = self.model, len(self.centre)
        with pm.Model(coords=self.variables[0].coords) as textbook:
            textbook.add_coord("row", length=len(self.table))
            y = pm.Data("y_data", self.values, dims=("row", "column"))
            loadings = pm.Normal("loadings", 0, model.loadings.sd, dims=("column", "factor"))
            mean = create_location_variable("mean", model.mean, n_columns, ("column",))
            covariance = loadings @ loadings.T + create_scale_variable("noise_sd", model.noise) ** 2 * np.eye(n_columns)
            pm.MvNormal("y", mean, covariance, observed=y, shape=(y.shape[0], n_columns), dims=("row", "column"))
        return textbook

    def build_fast_form(self) -> FastForm:
        (n_rows, n_columns), k = self.values.shape, self.model.k
        constants = fast.build_constants(self)
        origin = fast.compute_initial_point(self, constants.n_dim)
        return FastForm(
            graph=fast.LOOPS,
            constants=pack_record(constants),
            n_dim=constants.n_dim,
            start=lambda rng: origin + rng.uniform(-1, 1, len(origin)) / np.sqrt(n_rows),
            draws=self._unpack_draws,
            cost=2000 + n_columns * (2 * n_columns + 5 * k * k),
        )

    def _unpack_draws(self, values: Array) -> Draws:
        parameters, k = fast.Parameters.from_values(values, len(self.centre)), self.model.k
        # Procrustes: the rotation that brings each draw nearest to the principal axes.
        left, _, right = np.linalg.svd(parameters.loadings[:, :k].mT * np.sqrt(self.eigenvalues[:k]))
        loadings = self.axes @ parameters.loadings @ (left @ right)
        mean = self.centre + parameters.shift @ self.axes.T
        return self.complete_draws({"loadings": loadings, "mean": mean, "noise_sd": np.exp(parameters.log_noise_sd)})

    def complete_draws(self, draws: Draws) -> Draws:
        if self.known_noise:
            draws = draws | {"noise_sd": np.full(len(draws["mean"]), self.model.noise)}
        axes, singular, _ = np.linalg.svd(draws["loadings"], full_matrices=False)
        return draws | {"_axes": axes, "_variances": singular**2 + draws["noise_sd"][:, None] ** 2}

    def sample_prior(self, rng: np.random.Generator) -> Draws:
        model, n_columns = self.model, len(self.centre)
        mean, cholesky = get_mean_and_cholesky(model.mean, n_columns)
        return self.complete_draws(
            {
                "loadings": rng.normal(0, model.loadings.sd, (1, n_columns, model.k)),
                "mean": mean + rng.standard_normal((1, n_columns)) @ cholesky.T,
                "noise_sd": np.array([sample_scale(model.noise, rng)]),
            }
        )

    def compute_invariants(self, draws: Draws) -> dict[str, Array]:
        loadings, quantities = draws["loadings"], {"noise_sd": draws["noise_sd"]}
        quantities |= {f"variance along axis {j}": draws["_variances"][:, j] for j in range(self.model.k)}
        quantities |= {f"mean[{name}]": draws["mean"][:, j] for j, name in enumerate(self.model.columns)}
        return quantities | {"first covariance": (loadings[:, 0] * loadings[:, 1]).sum(axis=1)}

    def maximize_likelihood(self) -> PointEstimate:
        """Tipping and Bishop's closed form."""
        (n_rows, n_columns), k = self.values.shape, self.model.k
        loadings = self.axes[:, :k] * np.sqrt(self.variances[:k] - self.noise_var)
        params = {"loadings": loadings[None], "mean": self.centre[None], "noise_sd": np.sqrt([self.noise_var])}
        log_likelihood = -n_rows * (LOG_2PI + np.log(self.variances) + self.eigenvalues / self.variances).sum() / 2
        return PointEstimate(
            self.complete_draws(params), log_likelihood, n_columns * (k + 1) - k * (k - 1) // 2 + (not self.known_noise)
        )
