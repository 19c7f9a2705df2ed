"""Ratings, categories, zeros and times, beside the same models in hand-written PyMC with nutpie."""

from functools import partial

import numpy as np
import pandas as pd
from peers import job_beside_pymc
from scipy.interpolate import BSpline

TERMS = ["x1", "x2", "x3", "x4"]
SLOPES = np.array([0.5, -0.3, 0.2, 0.0])


def simulate_responses(row_count, seed=0):
    """Every response has the coefficients ``SLOPES``, in the way that its family defines them."""
    rng = np.random.default_rng([row_count, seed])
    table = pd.DataFrame(rng.normal(size=(row_count, len(TERMS))), columns=TERMS)
    linear, is_positive = table.to_numpy() @ SLOPES, rng.logistic(size=row_count) > 0.5 * table.x1 - 0.8
    mean, limits = np.exp(1 + linear), rng.exponential(3, row_count)
    times, cox_times = (np.exp(factor * linear) * rng.weibull(1.5, row_count) for factor in (1, -1 / 1.5))
    counts = rng.negative_binomial(2, 2 / (2 + mean))
    while (is_zero := counts == 0).any():
        counts[is_zero] = rng.negative_binomial(2, 2 / (2 + mean[is_zero]))
    return table.assign(
        rating=np.digitize(linear + rng.logistic(size=row_count), [-2, -0.7, 0.4, 1.7]),
        choice=np.argmax(np.outer(linear, [0, 1, -1]) + rng.gumbel(size=(row_count, 3)), axis=1),
        inflated=rng.poisson(mean) * is_positive,
        visits=counts * is_positive,
        cost=rng.gamma(2, mean / 2) * is_positive,
        hours=np.maximum(0.5 + linear + rng.normal(size=row_count), 0),
        time=np.minimum(times, limits),
        event=times < limits,
        cox_time=np.minimum(cox_times, limits),
        cox_event=cox_times < limits,
    )


def _add_linear(table, has_intercept=True):
    import pymc as pm

    linear = table[TERMS].to_numpy() @ pm.Normal("coef", 0, 2.5, shape=len(TERMS))
    return linear + pm.Normal("intercept", 0, 2.5) if has_intercept else linear


def _add_positive_probability(table):
    import pymc as pm

    coef = pm.Normal("zero_coef", 0, 2.5, shape=2)
    return pm.math.sigmoid(-coef[0] - coef[1] * table.x1.to_numpy())


def add_ordinal(pm, table):
    gaps = pm.LogNormal("gaps", 0, 1, shape=3)
    thresholds = pm.Normal("first", -2, 2.5) + pm.math.concatenate([[0], gaps.cumsum()])
    pm.OrderedLogistic("y", _add_linear(table, False), thresholds, compute_p=False, observed=table.rating)


def add_categorical(pm, table):
    logits = table[TERMS].assign(one=1).to_numpy() @ pm.Normal("coef", 0, 2.5, shape=(len(TERMS) + 1, 2))
    pm.Categorical("y", logit_p=pm.math.concatenate([np.zeros((len(table), 1)), logits], 1), observed=table.choice)


def add_zero_inflated(pm, table):
    pm.ZeroInflatedPoisson("y", _add_positive_probability(table), _add_linear(table).exp(), observed=table.inflated)


def add_hurdle(pm, table):
    """As two likelihoods, which is faster than ``pm.HurdleNegativeBinomial``."""
    pm.Bernoulli("positive", _add_positive_probability(table), observed=table.visits > 0)
    positive, shape = table[table.visits > 0], pm.HalfStudentT("shape", 1, 2)
    mean = _add_linear(positive).exp()
    pm.NegativeBinomial("y", mu=mean, alpha=shape, observed=positive.visits)
    pm.Potential("truncation", -pm.math.log1mexp(-shape * pm.math.log(1 + mean / shape)).sum())


def add_gamma_hurdle(pm, table):
    pm.Bernoulli("positive", _add_positive_probability(table), observed=table.cost > 0)
    positive, shape = table[table.cost > 0], pm.HalfStudentT("shape", 1, 2)
    pm.Gamma("y", shape, shape / _add_linear(positive).exp(), observed=positive.cost)


def add_tobit(pm, table):
    latent = pm.Normal.dist(_add_linear(table), pm.HalfStudentT("noise_sd", 4, 1))
    pm.Censored("y", latent, 0, None, observed=table.hours)


def add_weibull(pm, table):
    shape = pm.HalfStudentT("shape", 1, 2)
    standardised = shape * (np.log(table.time.to_numpy()) - _add_linear(table))
    pm.Potential("y", (table.event.to_numpy() * (shape.log() + standardised) - standardised.exp()).sum())


def add_cox(pm, table):
    """A quadratic spline for the baseline, with as many knots as mmlppl uses."""
    times, is_event = table.cox_time.to_numpy() ** 1.5, table.cox_event.to_numpy()
    knot_count = min(round(np.cbrt(is_event.sum())), 8)
    knots = [0, *np.quantile(times[is_event], np.arange(1, knot_count) / knot_count), times.max()]
    spline = BSpline(np.pad(knots, 2, mode="edge"), np.eye(knot_count + 2), 2)
    log_weights = pm.math.concatenate([[0], pm.Normal("steps", 0, 0.6, shape=knot_count + 1).cumsum()])
    weights, linear = (log_weights - log_weights.mean()).exp(), _add_linear(table)
    log_hazards = (spline(times[is_event]) @ weights).log().sum() + linear @ is_event.astype(float)
    pm.Potential("y", log_hazards - (spline.antiderivative()(times) @ weights) @ linear.exp())


MODELS = {
    "ordinal": ("rating", {"family": "ordinal"}, add_ordinal),
    "categorical": ("choice", {"family": "categorical"}, add_categorical),
    "zero-inflated": ("inflated", {"family": "poisson", "zero_inflation": "~ x1"}, add_zero_inflated),
    "hurdle": ("visits", {"family": "negative_binomial", "hurdle": "~ x1"}, add_hurdle),
    "gamma-hurdle": ("cost", {"family": "gamma", "hurdle": "~ x1"}, add_gamma_hurdle),
    "tobit": ("hours", {"censor_at": (0, None)}, add_tobit),
    "weibull": ("time", {"family": "weibull", "event": "event"}, add_weibull),
    "cox": ("cox_time", {"family": "cox", "event": "cox_event"}, add_cox),
}


def declare_model(name, mp):
    response, options, _ = MODELS[name]
    return mp.Regression(f"{response} ~ {' + '.join(TERMS)}", **options)


def build_pymc_model(name, table):
    import pymc as pm

    with pm.Model() as model:
        MODELS[name][2](pm, table)
    return model


JOBS = {
    f"{name}-{row_count}": job_beside_pymc(
        f"{name.capitalize()} regression, {row_count:,} rows: least ESS per second",
        lambda row_count=row_count: (simulate_responses(row_count),),
        partial(declare_model, name),
        partial(build_pymc_model, name),
        ours={"method": "auto"},
        only_tuned=True,
        peer_chains=4 if row_count == 500 else 1,
    )
    for name in MODELS
    for row_count in (500, 20_000)
}
