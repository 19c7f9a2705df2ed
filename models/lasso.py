"""The lasso (PRML 3.1.4): the mode under a Laplace prior has exact zeros, and the evidence favours sparsity."""

import numpy as np

import mmlppl as mp

model = mp.Regression("y ~ .", prior=mp.Laplace(0.3), intercept=mp.Gaussian(sd=5), noise=1.0)
ridge = mp.Regression("y ~ .", prior=mp.Gaussian(sd=0.3 * 2**0.5), intercept=mp.Gaussian(sd=5), noise=1.0)
rng = np.random.default_rng(0)
data = {f"x{j}": rng.normal(size=40) for j in range(10)}
data["y"] = rng.normal(2.5 * data["x0"], 1)

if __name__ == "__main__":
    print(mp.map_estimate(model, data), mp.compare({"lasso": model, "ridge": ridge}, data), sep="\n\n")
