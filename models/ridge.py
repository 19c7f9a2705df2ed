"""Ridge (MML 8.3.2, PRML 3.1.4): the mode under a Gaussian prior regularises a ninth-degree polynomial."""

import numpy as np

import mmlppl as mp

model = mp.Regression("y ~ poly(x, 9, raw=True)", prior=mp.Gaussian(sd=10), noise=0.3)
rng = np.random.default_rng(0)
x = rng.uniform(0, 1, 30)
data = {"x": x, "y": np.sin(2 * np.pi * x) + rng.normal(0, 0.3, 30)}

if __name__ == "__main__":
    print(mp.mle(model, data), mp.map_estimate(model, data), mp.check(model, data), sep="\n\n")
