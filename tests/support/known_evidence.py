"""Hand-written PyMC models whose evidence is known. Each function returns a model and its true log evidence."""

import numpy as np
import pymc as pm
from scipy import integrate, stats
from scipy.special import betaln, gammaln

ordered = pm.distributions.transforms.ordered


def build_normal_mean():
    y = np.array([1.2, 0.4, 2.9, 1.7, 2.2, 0.9])
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mean", 0.5, 2), 0.8, observed=y)
    return model, stats.multivariate_normal(np.full(6, 0.5), 4 + 0.64 * np.eye(6)).logpdf(y)


def build_skewed():
    """Three Poisson rates with almost no events."""
    counts, exposure = np.array([0, 1, 0]), np.array([20.0, 9.0, 4.0])
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 0.6, 0.5, shape=3) * exposure, observed=counts)
    return model, stats.nbinom(0.6, 0.5 / (0.5 + exposure)).logpmf(counts).sum()


def build_bounded():
    with pm.Model() as model:
        pm.Binomial("y", 30, pm.Uniform("p", 0.1, 0.9), observed=[29])
    return model, np.log(integrate.quad(lambda p: stats.binom.pmf(29, 30, p) / 0.8, 0.1, 0.9)[0])


def build_proportion():
    with pm.Model() as model:
        pm.Bernoulli("y", pm.Beta("p", 0.5, 0.5), observed=[1] * 14)
    return model, betaln(14.5, 0.5) - betaln(0.5, 0.5)


def build_simplex():
    counts, concentration = np.array([14, 0, 3, 31]), np.array([1.0, 0.8, 2.0, 1.5])
    with pm.Model() as model:
        pm.Multinomial("y", counts.sum(), pm.Dirichlet("p", concentration), observed=counts)
    return model, stats.dirichlet_multinomial.logpmf(counts, concentration, counts.sum())


def build_ordered_means():
    """The evidence is that of unordered means, times the posterior probability of the order, times 3!."""
    y = np.array([-0.6, 0.1, 1.4])
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("means", 0, 2, shape=3, transform=ordered), 0.5, observed=y)
    first, middle, last = (stats.norm(value * 4 / 4.25, np.sqrt(1 / 4.25)) for value in y)
    order_probability = integrate.quad(lambda m: first.cdf(m) * middle.pdf(m) * last.sf(m), -9, 9)[0]
    return model, stats.norm(0, np.sqrt(4.25)).logpdf(y).sum() + np.log(order_probability) + gammaln(4)


def build_hierarchical():
    """Rubin's eight schools."""
    y, sd = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    with pm.Model() as model:
        effects = pm.Normal("mean", 0, 5) + pm.HalfCauchy("spread", 5) * pm.Normal("z", shape=8)
        pm.Normal("y", effects, sd, observed=y)

    def compute_joint_density(group_sd):
        marginal = stats.multivariate_normal(cov=25 + np.diag(group_sd**2 + sd**2))
        return marginal.pdf(y) * stats.halfcauchy(scale=5).pdf(group_sd)

    return model, np.log(integrate.quad(compute_joint_density, 0, 500, epsabs=0, points=[5, 20])[0])


def build_fifty_dimensions():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(120, 50))
    y = design @ rng.normal(0, 0.5, 50) + rng.normal(0, 1.5, 120)
    with pm.Model() as model:
        pm.Normal("y", design @ pm.Normal("coef", 0, 0.5, shape=50), 1.5, observed=y)
    return model, stats.multivariate_normal(cov=0.25 * design @ design.T + 2.25 * np.eye(120)).logpdf(y)


def build_unknown_variance():
    y = np.array([9.1, 11.4, 10.2, 13.0])
    with pm.Model() as model:
        sd = pm.math.sqrt(pm.InverseGamma("variance", 1.5, 2))
        pm.Normal("y", pm.Normal("mean", 8, 3 * sd), sd, observed=y)
    return model, stats.multivariate_t(np.full(4, 8), 2 / 1.5 * (9 + np.eye(4)), df=3).logpdf(y)


MODELS = [
    build_normal_mean,
    build_skewed,
    build_bounded,
    build_proportion,
    build_simplex,
    build_ordered_means,
    build_hierarchical,
    build_fifty_dimensions,
    build_unknown_variance,
]
