"""Every solver meets the same cases. The oracle is the joint Gaussian of the rows, written out with SciPy."""

import numpy as np
import pytest
from pytest import approx
from scipy import sparse, stats
from scipy.linalg import block_diag

from mmlppl.solvers.base import GaussianPrior, Layout
from mmlppl.solvers.dense import DenseSolver
from mmlppl.solvers.dual import DualSolver
from mmlppl.solvers.factor import Factor, Projection
from mmlppl.solvers.loadings import EffectMap, Loadings
from mmlppl.solvers.normal_equations import NormalEquations
from mmlppl.solvers.sparse import SparseSolver
from mmlppl.solvers.spectral import SpectralSolver
from mmlppl.solvers.wide_block import WideBlock, WideBlockSolver

NOISE_SDS = np.array([0.3, 1.7])
LOG_BLOCK_SDS = np.log([[2.0, 0.5], [0.7, 3.0]])


def build_solver(name, layout, design, response):
    width = design.shape[1]
    identity, origin = EffectMap(np.zeros(width), np.eye(width)), np.zeros(width)
    if name == "dense":
        return DenseSolver(NormalEquations.from_rows(layout, Loadings(design), response, origin), identity)
    if name == "wide block":
        block = WideBlock.from_design(design, layout.block_of == 1)
        return WideBlockSolver(
            block.build_equations(design, response, origin, len(design), 0.0), identity, layout, block
        )
    projection = Projection.from_factor(Factor.from_matrix(np.column_stack([design, response])), width)
    return {"spectral": SpectralSolver, "dual": DualSolver}[name](projection, identity)


def assert_matches_oracle(solver, prior, loadings, design, response, covariances):
    """``design`` is ``loadings`` as one matrix, and ``covariances`` holds the effects' prior at each node."""
    conditional = solver.condition(prior, NOISE_SDS)
    mean, variance = conditional.compute_moments(solver.project(loadings))
    left_out = conditional.compute_residuals(
        solver.project_training(loadings, response)
    ).compute_left_out_log_densities()
    draws = conditional.sample(20_000, np.random.default_rng(1))
    for node, (noise_sd, covariance) in enumerate(zip(NOISE_SDS, covariances, strict=True)):
        signal = design @ covariance @ design.T
        marginal = signal + noise_sd**2 * np.eye(len(design))
        hat, log_evidence = signal @ np.linalg.inv(marginal), stats.multivariate_normal(cov=marginal).logpdf(response)
        assert conditional.log_evidence[node] == approx(log_evidence)
        assert conditional.effective_parameters[node] == approx(hat.trace())
        assert mean[:, node] == approx(hat @ response) and variance[:, node] == approx(np.diag(signal - hat @ signal))
        others = stats.multivariate_normal(cov=marginal[1:, 1:]).logpdf(response[1:])
        assert left_out[0, node] == approx(log_evidence - others)
        standard = (solver.restore_effects(draws[node]) @ design.T - mean[:, node]) / np.sqrt(variance[:, node])
        assert np.abs([standard.mean(axis=0), standard.std(axis=0) - 1]).max() < 4.5 / np.sqrt(len(standard))


@pytest.mark.parametrize("name", ["spectral", "dense", "dual", "wide block"])
@pytest.mark.parametrize(("row_count", "width"), [(25, 4), (8, 40)])
def test_solver_matches_the_joint_gaussian(name, row_count, width):
    rng = np.random.default_rng(0)
    design, response = (
        np.column_stack([np.ones(row_count), rng.normal(size=(row_count, width - 1))]),
        rng.normal(size=row_count),
    )
    prior = GaussianPrior(Layout(np.minimum(np.arange(width), 1)), LOG_BLOCK_SDS, [])
    covariances = [np.diag(np.exp(2 * log_sds)) for log_sds in prior.log_sds]
    solver = build_solver(name, prior.layout, design, response)
    assert_matches_oracle(solver, prior, Loadings(design), design, response, covariances)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_solver_matches_the_joint_gaussian_with_crossed_groups(is_sparse):
    rng = np.random.default_rng(0)
    dense, response = np.column_stack([np.ones(30), rng.normal(size=30)]), rng.normal(size=30)
    slopes = (np.eye(5)[rng.integers(5, size=30)][:, :, None] * dense[:, None]).reshape(30, 10)
    groups = np.hstack([np.eye(3)[rng.integers(3, size=30)], slopes])
    roots = [np.array([[[0.4]], [[1.5]]]), np.array([[[1.0, 0], [0.6, 0.3]], [[0.2, 0], [-0.5, 2.0]]])]
    prior = GaussianPrior(Layout(np.arange(2), ((3, 1), (5, 2))), LOG_BLOCK_SDS, roots)
    covariances = [
        block_diag(np.diag(np.exp(2 * log_sds)), *[first @ first.T] * 3, *[second @ second.T] * 5)
        for log_sds, first, second in zip(LOG_BLOCK_SDS, *roots, strict=True)
    ]
    loadings = Loadings(dense, sparse.csr_array(groups))
    equations = NormalEquations.from_rows(prior.layout, loadings, response, np.zeros(15))
    identity = EffectMap(np.zeros(2), np.eye(2), sparse.eye_array(13, format="csr"))
    solver = SparseSolver(equations, prior.layout, identity) if is_sparse else DenseSolver(equations, identity)
    assert_matches_oracle(solver, prior, loadings, np.hstack([dense, groups]), response, covariances)
