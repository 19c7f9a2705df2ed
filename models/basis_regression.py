"""Basis regression (PRML 3.1, 3.3): one prior, and five sets of basis functions."""

import numpy as np

import mmlppl as mp

bases = ["poly(x, 3)", "rbf(x, 9)", "sigmoid(x, 9)", "fourier(x, 2)", "bs(x, df=5)"]
models = {basis: mp.Regression(f"y ~ {basis}") for basis in bases}
rng = np.random.default_rng(0)
x = rng.uniform(0, 1, 30)
data = {"x": x, "y": np.sin(2 * np.pi * x) + rng.normal(0, 0.3, 30)}

if __name__ == "__main__":
    print(mp.compare(models, data))
