"""The fits behind tests/saved/, which every release must still open. Add files for a new format; change none."""

import numpy as np
import pandas as pd

import mmlppl as mp

_rng = np.random.default_rng(7)
TABLE = pd.DataFrame({"x": _rng.uniform(1, 4, 24), "g": list("abc") * 8, "z": _rng.normal([0, 5] * 12)})
TABLE["y"] = np.exp(np.sin(TABLE.x) + _rng.normal(0, 0.2, 24))
TABLE["hit"] = np.where(_rng.logistic(size=24) < TABLE.x - 2.5, "yes", "no")
MODELS = {
    "regression": mp.Regression("log(y) ~ bs(x, df=4) + g + poly(z, 2, raw=True)"),
    "outputs": mp.Regression("y + z ~ rbf(x, 3)"),
    "lasso": mp.Regression("y ~ scale(x) + z", mp.Laplace(mp.HalfNormal(1)), mp.Gaussian(sd=5)),
    "logistic": mp.Logistic("hit ~ x + g"),
    "proportion": mp.Proportion("hit"),
    "mixture": mp.Mixture("z", 2),
    "ppca": mp.PPCA(["x", "y", "z"], 1),
}
SINCE_FORMAT_2 = {
    "groups": mp.Regression("y ~ s(x, k=5) + (z | g)", weights="x"),
    "counts": mp.Regression("floor(2 * y) ~ z + (1 | g) + offset(log(x))", family="negative_binomial"),
    "uneven": mp.Regression("y ~ x", noise="~ z"),
}
FORMAT_3 = {
    "outputs": (MODELS["outputs"], False),
    "slopes": (mp.Regression("y ~ x + (z | g)"), False),
    "draws": (mp.Regression("y ~ poly(x, 3) * g + poly(z, 2) * g"), False),
    "rows": (mp.Regression("y ~ s(x, period=2, k=4) + (1 | g)", weights="x"), True),
    "dispersion": (mp.Regression("y ~ x", family="gamma", dispersion="~ z"), False),
    "ordinal": (mp.Regression("floor(x) ~ z", family="ordinal", link="probit"), False),
    "cox": (mp.Regression("y ~ x", family="cox"), False),
    "hurdle": (mp.Regression("floor(y) ~ z", family="poisson", hurdle="~ x"), False),
    "correlated": (mp.Regression("y ~ z", correlation="ar1(x | g)"), False),
    "process": (mp.Regression("y ~ gp(x, k=6)"), True),
}
"""Each model, with its ``include_data``."""


def answers(fit):
    return {"predicted": fit.predict(TABLE[:3]).to_frame().to_numpy(float).ravel().tolist(), "loo": fit.loo().elpd}
