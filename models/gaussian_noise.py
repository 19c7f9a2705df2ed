"""Gaussian-noise regression (MML 8.3.1, PRML 3.1.1): under a flat prior, the posterior mean is least squares."""

import numpy as np

import mmlppl as mp

model = mp.Regression("y ~ x", prior=mp.Flat(), noise=0.5)
x = np.linspace(-2, 2, 25)
data = {"x": x, "y": np.random.default_rng(0).normal(1 + 0.7 * x, 0.5)}

if __name__ == "__main__":
    print(mp.mle(model, data), mp.fit(model, data), mp.check(model, data), sep="\n\n")
