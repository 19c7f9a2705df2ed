"""A Gaussian mixture (MML 8.4.3): the evidence selects the number of components."""

import numpy as np

import mmlppl as mp

models = [mp.Mixture("y", k) for k in (1, 2, 3)]
data = {"y": np.random.default_rng(0).normal(np.repeat([-2, 3], [60, 40]), 0.8)}

if __name__ == "__main__":
    print(mp.compare(models, data))
