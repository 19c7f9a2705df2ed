"""The evidence approximation (PRML 3.5): both scales are set by maximising the evidence."""

import numpy as np

import mmlppl as mp

model = mp.Regression("y ~ rbf(x, 9)", prior=mp.Gaussian(sd="evidence"), noise="evidence")
rng = np.random.default_rng(0)
x = rng.uniform(0, 1, 30)
data = {"x": x, "y": np.sin(2 * np.pi * x) + rng.normal(0, 0.3, 30)}

if __name__ == "__main__":
    print(mp.fit(model, data), mp.check(model, data), sep="\n\n")
