"""Mixtures, PPCA and calibration, beside hand-written PyMC with nutpie."""

from functools import partial

import numpy as np
import pandas as pd
from harness import Job, get_cpu_seconds
from peers import compute_min_array_ess, job_beside_pymc
from sampling_jobs import simulate_sine


def simulate_two_clusters(n_rows):
    rng = np.random.default_rng(2000)
    first = rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], n_rows * 13 // 20)
    second = rng.multivariate_normal([4, 2], [[0.6, -0.3], [-0.3, 1.5]], n_rows * 7 // 20)
    return (pd.DataFrame(np.vstack([first, second]), columns=["a", "b"]),)


def simulate_five_factors():
    rng = np.random.default_rng(10_000)
    return (pd.DataFrame(rng.normal(rng.normal(size=(10_000, 5)) @ rng.normal(size=(5, 20)), 0.7)).add_prefix("x"),)


def simulate_one_factor():
    rng = np.random.default_rng(100)
    return (pd.DataFrame(rng.normal(rng.normal(size=(100, 1)) * [2, 1, -1], 0.7)).add_prefix("x"),)


def build_pymc_mixture(data):
    import pymc as pm

    with pm.Model() as model:
        weights, means = pm.Dirichlet("weights", [4, 4]), pm.Normal("means", data.mean().to_numpy(), 4, shape=(2, 2))
        roots = [pm.LKJCholeskyCov(f"root{j}", n=2, eta=2, sd_dist=pm.HalfNormal.dist(2))[0] for j in range(2)]
        pm.Mixture("y", weights, [pm.MvNormal.dist(means[j], chol=roots[j]) for j in range(2)], observed=data)
    return model


def compute_relabelled_ess(posterior):
    roots = np.stack([posterior["root0"], posterior["root1"]], axis=2)
    parameters = np.concatenate([posterior["means"], posterior["weights"].values[..., None], roots], axis=3)
    return compute_min_array_ess(np.take_along_axis(parameters, np.argsort(parameters[..., :1], axis=2), axis=2))


def build_pymc_ppca(data, k=5):
    """The latent variables are integrated out, the rows reduced to their scatter, and the rotation is fixed.

    The columns are rotated to their principal axes, since triangular loadings on others have modes that trap chains.
    """
    import pymc as pm
    import pytensor.tensor as pt

    n_rows, n_columns = data.shape
    axes, variances, _ = np.linalg.svd(data.cov(ddof=0))
    centre, scatter_root = data.mean().to_numpy() @ axes, np.diag(np.sqrt(variances))
    rows, columns = np.tril_indices(n_columns, -1, k)
    with pm.Model() as model:
        diagonal, below = pm.HalfNormal("diagonal", 1, shape=k), pm.Normal("below", 0, 1, shape=len(rows))
        loadings = pm.Deterministic("loadings", (np.eye(n_columns, k) * diagonal)[rows, columns].set(below))
        mean, noise_sd = pm.Normal("mean", 0, 5, shape=n_columns), pm.HalfNormal("noise_sd", 2)
        root = pt.linalg.cholesky(loadings @ loadings.T + noise_sd**2 * np.eye(n_columns))
        deviations = pt.concatenate([scatter_root, (centre - mean)[:, None]], axis=1)
        quadratic_form = (pt.linalg.solve_triangular(root, deviations, lower=True) ** 2).sum() / 2
        pm.Potential("y", -n_rows * (pt.log(pt.diagonal(root)).sum() + quadratic_form))
    return model


def compute_rotation_invariant_ess(posterior):
    loadings = posterior["loadings"].values
    return compute_min_array_ess(loadings @ loadings.mT, posterior["mean"].values, posterior["noise_sd"].values)


def calibrate_with_mmlppl(data):
    import mmlppl as mp

    mp.calibrate(mp.Regression("y ~ x", mp.Gaussian(sd=2), noise=mp.HalfNormal(2)), data, 200)


def calibrate_with_pymc(data):
    """Five replications, of which the last four are timed, are extrapolated to 200."""
    import pymc as pm

    with pm.Model():
        y, coef = pm.Data("y_data", data.y), pm.Normal("coef", 0, 2, shape=2)
        pm.Normal("y", coef[0] + coef[1] * data.x.to_numpy(), pm.HalfNormal("noise_sd", 2), observed=y)
        starts = []
        for seed in range(5):
            starts.append(get_cpu_seconds())
            pm.set_data({"y_data": np.random.default_rng(seed).normal(size=len(data))})
            pm.sample(300, chains=2, nuts_sampler="nutpie", progressbar=False, compute_convergence_checks=False)
    return 50 * (get_cpu_seconds() - starts[1])


JOBS = {
    "mixture": job_beside_pymc(
        "Mixture, 2,000 × 2, full covariances: least ESS per second",
        lambda: simulate_two_clusters(2000),
        lambda mp: mp.Mixture(["a", "b"], 2),
        build_pymc_mixture,
        judge=compute_relabelled_ess,
    ),
    "mixture-large": job_beside_pymc(
        "Mixture, 50,000 × 2, full covariances: least ESS per second",
        lambda: simulate_two_clusters(50_000),
        lambda mp: mp.Mixture(["a", "b"], 2),
        build_pymc_mixture,
        judge=compute_relabelled_ess,
        only_tuned=True,
        peer_chains=1,
    ),
    "ppca": job_beside_pymc(
        "PPCA, 10,000 × 20, five factors: least ESS per second",
        simulate_five_factors,
        lambda mp: mp.PPCA([f"x{j}" for j in range(20)], 5),
        build_pymc_ppca,
        judge=compute_rotation_invariant_ess,
    ),
    "mixture-small": job_beside_pymc(
        "One small mixture, 100 × 2",
        lambda: simulate_two_clusters(100),
        lambda mp: mp.Mixture(["a", "b"], 2),
        build_pymc_mixture,
        judge=None,
    ),
    "ppca-small": job_beside_pymc(
        "One small PPCA, 100 × 3",
        simulate_one_factor,
        lambda mp: mp.PPCA(["x0", "x1", "x2"], 1),
        partial(build_pymc_ppca, k=1),
        judge=None,
    ),
    "calibrate": Job(
        "Calibration, 200 replications",
        simulate_sine,
        calibrate_with_mmlppl,
        {"A loop over `pm.sample`": calibrate_with_pymc},
        0,
        False,
    ),
}
