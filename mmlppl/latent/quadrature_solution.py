"""The Gaussian solution with up to two scales, which is accurate enough to test a sampler against directly."""

import numpy as np
from scipy.special import ndtr

from mmlppl.arrays import Array, Draws
from mmlppl.core.solutions import TAIL_PROBABILITIES, Expectation, Moments, ReferenceStatistics, Request, Variable
from mmlppl.latent.bound import BoundRegression
from mmlppl.latent.gaussian_solution import GaussianSolution
from mmlppl.latent.quadrature_posterior import QuadraturePosterior


class QuadratureSolution(GaussianSolution):
    posterior: QuadraturePosterior

    def __init__(self, problem: BoundRegression, request: Request) -> None:
        super().__init__(problem, posterior := problem.engine.quadrature, request)
        self._free = posterior.space.free.tolist()
        self.method = "quadrature" if self._free else "closed form"
        noise_power, scale_power = posterior.tail_powers.values()
        has_uninformed = posterior.solver.is_informed.sum() < len(posterior.solver.rotation)
        follows_noise = posterior.flat_count or posterior.is_in_noise_sds
        self.coefficient_tail_power = min(
            noise_power if follows_noise else np.inf, scale_power if has_uninformed else np.inf
        )
        self.predictive_tail_power = min(noise_power, self.coefficient_tail_power) if self._free else None

    def _summarise_hyperparameter(self, variable: Variable, probabilities: Array) -> Moments:
        index = self.posterior.space.get_index(variable.name)
        if index in self._free:
            return self._summarise_scale(index, probabilities, is_log=False)
        value = np.array([self.posterior.space.priors[index]])
        return Moments(value, np.zeros(1), np.tile(value, (len(probabilities), 1)))

    def _summarise_scale(self, index: int, probabilities: Array, is_log: bool) -> Moments:
        grid, axis = self.posterior.grid, self._free.index(index)
        transform, power = (np.positive, np.inf) if is_log else (np.exp, self.posterior.tail_powers[index])
        weights, values = np.exp(grid.compute_log_marginal(axis)), transform(grid.axes[axis])
        mean = weights @ values
        moments = np.where(power > np.array([1, 2]), [mean, np.sqrt(weights @ (values - mean) ** 2)], np.inf)
        return Moments(moments[:1], moments[1:], transform(grid.compute_quantile(axis, probabilities))[:, None])

    def compute_reference_statistics(self, draws: Draws) -> ReferenceStatistics:
        """Scales are tested through their logarithms, which have light tails."""
        posterior, tails, coefficients = self.posterior, np.array(TAIL_PROBABILITIES), self.problem.variables[0]
        names = {posterior.space.get_index(name): name for name in ("noise_sd", "coef_sd")}
        points = posterior.space.extract_points(draws)
        indices = [index for index in self._free if index in names or points is not None]
        labels = [f"log {names[index]}" if index in names else "log of the term's sd" for index in indices]
        scale_values = [np.log(draws[names[index]]) if points is None else points[:, index] for index in indices]

        moments, has_light_tails = self._summarise(coefficients, tails), self.coefficient_tail_power > 6
        parts = [moments if has_light_tails else moments._replace(sd=moments.sd * np.nan)]
        parts += [self._summarise_scale(index, tails, is_log=True) for index in indices]
        root = posterior.multiply_covariance_root(self.problem.model.design.to_coef(posterior.solver.effect_map.dense))
        root /= np.maximum(np.linalg.norm(root, axis=1, keepdims=True), 1e-300)

        def compute_cdf(quantity: int, values: Array) -> Array:
            if quantity < len(root):
                return self.build_coefficient_mixture().compute_cdf(values, np.full(len(values), quantity), noisy=False)
            return np.interp(values, *posterior.grid.compute_cdf(self._free.index(indices[quantity - len(root)])))

        values, predictive = (
            np.column_stack([draws["coef"], *scale_values]),
            self._list_expectations(draws, has_light_tails),
        )
        return ReferenceStatistics(
            coefficients.labels + labels, values, Moments.concatenate(parts), root @ root.T, predictive, compute_cdf
        )

    def _list_expectations(self, draws: Draws, has_light_tails: bool) -> list[Expectation]:
        problem, order = self.problem, np.argsort(self.problem.modelled, kind="stable")
        rows = np.unique(order[[0, len(order) // 2, -1]])
        inputs, expectations = problem.get_inputs(rows), []
        mixture, fitted = self.build_mixture(inputs), inputs.compute_linear(draws)
        noise_sd = np.broadcast_to(inputs.compute_parameters(problem.model, draws)["noise_sd"], fitted.shape)
        for index, quantiles in enumerate(mixture.compute_quantiles(np.array(TAIL_PROBABILITIES)).T):
            quantity = f"prediction at {problem.table.describe_rows(rows[[index]])}"
            if has_light_tails and np.ptp(fitted[index]):
                expectations.append(Expectation(quantity, "mean", fitted[index], mixture.spread.mean[index]))
            for tail, quantile in zip(TAIL_PROBABILITIES, quantiles, strict=True):
                probabilities = ndtr((quantile - fitted[index]) / noise_sd[index])
                expectations.append(Expectation(quantity, f"share below q{tail:.0%}", probabilities, tail))
        return expectations
