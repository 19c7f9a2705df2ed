"""Unknown noise (PRML 3.3, exercises 3.12 and 3.13): under the Normal-Gamma prior, predictions are Student-t."""

import numpy as np

import mmlppl as mp

model = mp.Regression("y ~ rbf(x, 6)", prior=mp.NormalGamma(mean=0, precision=0.1, shape=2, rate=0.2))
rng = np.random.default_rng(0)
x = rng.uniform(0, 1, 30)
data = {"x": x, "y": np.sin(2 * np.pi * x) + rng.normal(0, 0.3, 30)}

if __name__ == "__main__":
    print(mp.fit(model, data).predict({"x": [0.25, 0.75]}), mp.check(model, data), sep="\n\n")
