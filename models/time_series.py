"""A trend under autoregressive noise. Treating the rows as independent overstates what is known of it."""

import numpy as np
from scipy.signal import lfilter

import mmlppl as mp

times = np.arange(150)
data = {"t": times, "y": 0.02 * times + lfilter([1], [1, -0.8], np.random.default_rng(0).normal(0, 0.6, len(times)))}
models = {"independent": mp.Regression("y ~ t"), "AR(1)": mp.Regression("y ~ t", correlation="ar1(t)")}

if __name__ == "__main__":
    comparison = mp.compare(models, data)
    print(comparison, comparison.slope("t"), sep="\n")
