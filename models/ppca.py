"""Probabilistic PCA (MML 8.4.3): the evidence selects the number of latent dimensions."""

import numpy as np

import mmlppl as mp

rng = np.random.default_rng(0)
rows = rng.normal(rng.normal(size=(100, 2)) @ rng.normal(size=(2, 6)), 0.4)
data = dict(zip("abcdef", rows.T, strict=True))
models = [mp.PPCA(list(data), k) for k in (1, 2, 3)]

if __name__ == "__main__":
    print(mp.compare(models, data))
