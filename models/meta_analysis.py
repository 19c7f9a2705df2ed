"""A random-effects meta-analysis: the eight schools of Rubin (1981). Do the schools' effects differ?"""

import numpy as np

import mmlppl as mp

standard_errors = np.array([15, 10, 16, 11, 9, 11, 10, 18])
data = {"school": list("ABCDEFGH"), "effect": [28, 8, -3, 7, -1, 1, 18, 12], "precision": standard_errors**-2.0}
models = {
    "one effect": mp.Regression("effect ~ 1", weights="precision", noise=1),
    "an effect for each": mp.Regression("effect ~ (1 | school)", weights="precision", noise=1),
}

if __name__ == "__main__":
    comparison = mp.compare(models, data)
    print(comparison, comparison.fits["an effect for each"].groups(), sep="\n")
