"""Several outputs (PRML 3.1.5): one design and one factorisation, and each output has its own scales."""

import numpy as np

import mmlppl as mp

model = mp.Regression("across + up ~ poly(t, 3)")
rng = np.random.default_rng(0)
t = rng.uniform(0, 3, 50)
data = {"t": t, "across": rng.normal(np.cos(t), 0.1), "up": rng.normal(100 * np.sin(t), 20)}

if __name__ == "__main__":
    print(mp.fit(model, data), mp.check(model, data), sep="\n\n")
