"""The mean of a Gaussian (MML 8.3): mean ~ N(0, 1), and each y ~ N(mean, 2)."""

import mmlppl as mp

model = mp.Regression("y ~ 1", prior=mp.Gaussian(sd=1), noise=2**0.5)
data = {"y": [3, 5]}

if __name__ == "__main__":
    print(mp.fit(model, data), mp.check(model, data), sep="\n\n")
