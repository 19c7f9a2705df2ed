"""Varied regressions whose answers are recorded in tests/latent/recorded_answers.json.

python tests/support/recorded_models.py     records them again, after a deliberate change of a default
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import mmlppl as mp

RECORD_PATH = Path(__file__).parents[1] / "latent" / "recorded_answers.json"


def create_table(row_count):
    rng = np.random.default_rng(21)
    x, z, weights = rng.uniform(1, 4, row_count), rng.normal(-2, 0.7, row_count), rng.uniform(0.5, 3, row_count)
    group, rater, arm = np.arange(row_count) % 8, rng.integers(0, 5, row_count), rng.integers(0, 3, row_count)
    linear = 0.6 * np.sin(2 * x) + 0.4 * x - 0.3 * z + 0.4 * (arm == 1) + rng.normal(0, 0.4, 8)[group] - 1.8
    trials = rng.integers(3, 12, row_count)
    table = pd.DataFrame({"x": x, "z": z, "w": weights, "n": trials, "g": group, "h": rater})
    table["arm"], table["cell"] = np.array(list("abc"))[arm], [f"c{index % 110}" for index in range(row_count)]
    table["y"] = rng.normal(6 + 2 * linear, 0.2 + 0.15 * x)
    table["cost"], table["steps"] = rng.gamma(4, np.exp(linear) / 4), np.round(table.y)
    table["hit"], table["k"] = rng.binomial(1, expit(linear)), rng.binomial(trials, expit(linear))
    table["count"] = rng.poisson(weights * np.exp(linear) * rng.gamma(3, 1 / 3, row_count))
    return table


SMALL, LARGE = create_table(96), create_table(2400)
WIDE = pd.DataFrame(np.random.default_rng(22).normal(size=(24, 30))).add_prefix("v")
WIDE["y"] = np.random.default_rng(23).normal(2 * WIDE.v0)
_NORMAL, _HALF_NORMAL = mp.Gaussian(sd=3), mp.HalfNormal(2)
MODELS = {
    "known scales": (mp.Regression("y ~ x + z", _NORMAL, noise=0.7), SMALL),
    "flat": (mp.Regression("y ~ poly(x, 4, raw=True) + arm", mp.Flat(), noise=mp.Jeffreys()), SMALL),
    "two scales": (mp.Regression("y ~ rbf(x, 7)", mp.Gaussian(sd=_HALF_NORMAL), mp.Flat()), SMALL),
    "tuned": (mp.Regression("y ~ rbf(x, 7)", mp.Gaussian(sd="evidence"), noise="evidence"), SMALL),
    "normal gamma": (mp.Regression("y ~ x + z", mp.NormalGamma(0, 4, 2, 1)), SMALL),
    "per term": (mp.Regression("y ~ x * arm", mp.PerTerm(_HALF_NORMAL)), SMALL),
    "intercept": (mp.Regression("y ~ 1"), SMALL),
    "no terms": (mp.Regression("y ~ 0"), SMALL),
    "one term": (mp.Regression("log(y) ~ x"), SMALL),
    "default": (mp.Regression("y ~ x * arm + z"), SMALL),
    "default, many rows": (mp.Regression("y ~ poly(x, 3) + arm + z"), LARGE),
    "weights and offset": (mp.Regression("y ~ x + arm + offset(z)", weights="w"), SMALL),
    "jzs": (mp.Regression("y ~ arm * C(h)", mp.JZS()), SMALL),
    "horseshoe": (mp.Regression("y ~ x + z + w + arm", mp.Horseshoe(0.5)), SMALL),
    "shrinkage": (mp.Regression("y ~ x + z + w + arm", mp.Shrinkage(0.5)), SMALL),
    "wide, one scale": (mp.Regression("y ~ .", mp.Gaussian(sd=_HALF_NORMAL), noise=_HALF_NORMAL), WIDE),
    "wide": (mp.Regression("y ~ ."), WIDE),
    "many levels": (mp.Regression("y ~ x + cell"), LARGE),
    "lasso": (mp.Regression("y ~ x + z", mp.Laplace(_HALF_NORMAL), mp.Gaussian(sd=10)), SMALL),
    "outputs": (mp.Regression("y + z ~ x + arm"), SMALL),
    "smooth": (mp.Regression("y ~ s(x) + z"), SMALL),
    "smooth by level": (mp.Regression("y ~ s(x, by=arm, k=6)"), SMALL),
    "groups": (mp.Regression("y ~ x + (1 | g)"), SMALL),
    "slopes": (mp.Regression("y ~ x + (x | g)"), SMALL),
    "crossed": (mp.Regression("y ~ x + (x || g) + (1 | h)", group_sd=_HALF_NORMAL), SMALL),
    "nested": (mp.Regression("y ~ arm + s(x) + (1 | g/arm)"), LARGE),
    "meta-analysis": (
        mp.Regression("y ~ (1 | cell)", weights="w", noise=1),
        SMALL[:30].assign(w=5 * SMALL.w, y=SMALL.y / 3),
    ),
    "noise formula": (mp.Regression("y ~ x + z", noise="~ x"), SMALL),
    "smooth noise": (mp.Regression("y ~ x + (1 | g)", noise="~ s(x, k=5)"), LARGE[:400]),
    "student": (mp.Regression("y ~ x + arm", family="student_t"), SMALL),
    "rounded": (mp.Regression("steps ~ x + z", rounded=1), SMALL),
    "logistic": (mp.Logistic("hit ~ x + arm"), SMALL),
    "logistic, many rows": (mp.Logistic("hit ~ s(x) + z + arm"), LARGE),
    "logistic lasso": (mp.Logistic("hit ~ x + z", mp.Laplace(1), _NORMAL), SMALL),
    "logistic, flat": (mp.Logistic("hit ~ x", mp.Flat()), SMALL),
    "binomial groups": (mp.Regression("k ~ x + (1 | g)", family="binomial", trials="n"), SMALL),
    "poisson": (mp.Regression("count ~ x + offset(log(w))", family="poisson"), SMALL),
    "poisson crossed": (mp.Regression("count ~ x + (1 | g) + (1 | h)", family="poisson"), SMALL),
    "negative binomial": (mp.Regression("count ~ x + z + (1 | g)", family="negative_binomial"), SMALL),
    "gamma": (mp.Regression("cost ~ x + arm", family="gamma"), SMALL),
}


def compute_answers(name):
    model, table = MODELS[name]
    fit = mp.fit(model, table)
    summary, prediction = fit.summary(), fit.predict(table[:4])
    evidence = None if fit.problem.improper else fit.evidence()
    return {
        "method": fit.method,
        "labels": summary.index.tolist(),
        "lower": summary["eti89_lb"].tolist(),
        "upper": summary["eti89_ub"].tolist(),
        "effective_size": summary["ess_tail"].fillna(1e9).tolist() if "ess_tail" in summary else None,
        "evidence": evidence and [evidence.log, evidence.se],
        "loo": [float(np.nansum(fit.pointwise.loo)), fit.waic().elpd],
        "prediction": [
            np.ravel(values).tolist() for values in (prediction.mean, prediction.sd, *prediction.interval())
        ],
        "max_log_likelihood": None if table is WIDE else fit.maximize_likelihood().log_likelihood,
    }


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(compute_answers(name))}" for name in MODELS]
    RECORD_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
