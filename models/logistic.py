"""Logistic regression (MML 8.4): no conjugate prior, so NUTS is checked against quadrature."""

import numpy as np

import mmlppl as mp

model = mp.Logistic("passed ~ hours", prior=mp.Gaussian(sd=3))
rng = np.random.default_rng(0)
hours = rng.uniform(0, 6, 60)
data = {"hours": hours, "passed": rng.logistic(size=60) < hours - 3}

if __name__ == "__main__":
    print(mp.check(model, data), mp.compare([model, mp.Proportion("passed")], data), sep="\n\n")
