"""The log Bayes factor for the true model averages to its KL divergence from the alternative (PRML 3.4)."""

import numpy as np

import mmlppl as mp

x = np.linspace(-1, 1, 12)
line = mp.Regression("y ~ x", prior=mp.Gaussian(sd=1), noise=0.5)
flat = mp.Regression("y ~ 1", prior=mp.Gaussian(sd=1), noise=0.5)
flat_covariance = 1 + 0.25 * np.eye(12)  # with the coefficients integrated out, y is Gaussian under each model
line_covariance = flat_covariance + np.outer(x, x)


def divergence():
    ratio = np.linalg.solve(flat_covariance, line_covariance)
    return (np.trace(ratio) - 12 - np.linalg.slogdet(ratio)[1]) / 2


def log_bayes_factors(count=400):
    tables = ({"x": x, "y": y} for y in np.random.default_rng(0).multivariate_normal(0 * x, line_covariance, count))
    return np.array([mp.fit(line, table).evidence().log - mp.fit(flat, table).evidence().log for table in tables])


if __name__ == "__main__":
    log_factors = log_bayes_factors()
    se = log_factors.std() / len(log_factors) ** 0.5
    print(f"Mean log Bayes factor {log_factors.mean():.2f} ± {se:.2f}; KL {divergence():.2f}")
    print(f"The wrong model still wins in {np.mean(log_factors < 0):.0%} of the tables.")
