import numpy as np
from scipy import stats

from mmlppl.backend.density import Chains
from mmlppl.bridging.jumps import apply_hmc_step


class LogGamma:
    """The logarithms of Gamma(2) variables, on different scales."""

    units = np.array([0.01, 1, 30])

    def evaluate_with_gradient(self, points):
        log_values = points / self.units
        return (2 * log_values - np.exp(log_values)).sum(axis=1), (2 - np.exp(log_values)) / self.units


def test_hmc_step_decorrelates_draws_and_preserves_target():
    rng, target = np.random.default_rng(0), LogGamma()
    chains = start = Chains(np.log(rng.gamma(2, size=(4, 5000, 3))) * target.units, {})
    for _ in range(10):
        chains = apply_hmc_step(target, chains, rng)
    for before, after, unit in zip(start.flat.T, chains.flat.T, target.units, strict=True):
        assert abs(np.corrcoef(before, after)[0, 1]) < 0.1
        assert stats.kstest(np.exp(after / unit), stats.gamma(2).cdf).pvalue > 0.001
    assert (chains.statistics["logp"].ravel() == target.evaluate_with_gradient(chains.flat)[0]).all()
