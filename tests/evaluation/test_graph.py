from itertools import combinations, pairwise

import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mmlppl as mp


@given(st.integers(0, 9999))
def test_d_separation_is_vanishing_partial_correlation(seed):
    rng = np.random.default_rng(seed)
    weights = np.triu(rng.uniform(0.5, 1.5, (7, 7)) * (rng.random((7, 7)) < 0.35), 1)
    mixing = np.linalg.inv(np.eye(7) - weights)
    graph, cov = mp.Graph(np.argwhere(weights).tolist(), nodes=range(7)), mixing.T @ mixing
    for a, b in combinations(range(7), 2):
        conditioned = [node for node in range(7) if node not in (a, b) and rng.random() < 0.35]
        indices = [a, b, *conditioned]
        independent = abs(np.linalg.inv(cov[np.ix_(indices, indices)])[0, 1]) < 1e-9
        path = graph.open_path(a, b, conditioned)
        assert graph.d_separated(a, b, conditioned) is bool(independent) is (path is None)
        if path:
            assert (path[0], path[-1], len(set(path))) == (a, b, len(path))
            assert all((weights + weights.T)[step] for step in pairwise(path))


def test_factorisation_node_sets_and_explanations():
    graph = mp.Graph([("rain", "wet"), ("sprinkler", "wet"), ("wet", "x_1")])
    assert graph.factorization() == "p(rain) p(sprinkler) p(wet | rain, sprinkler) p(x_1 | wet)"
    assert graph.latex().endswith(r"\, p(x_1 \mid \mathrm{wet})")
    assert graph.d_separated({"rain", "sprinkler"}, "x_1", "wet") and graph.d_separated("rain", "sprinkler")
    assert "rain -> wet <- sprinkler" in graph.explain("rain", "sprinkler", ["x_1"])
    with pytest.raises(mp.ModelError, match="Did you mean 'rain'"):
        graph.d_separated("rian", "wet")
    with pytest.raises(mp.ModelError, match="cycle: a -> b -> a"):
        mp.Graph([("a", "b"), ("b", "a")])


def test_d_separation_with_potentials_and_deterministics():
    with pm.Model() as model:
        a, left, right = pm.Normal("a"), pm.Normal("left"), pm.Normal("right")
        twice = pm.Deterministic("twice", 2 * a)
        pm.Normal("v", twice), pm.Normal("w", twice)
        pm.Potential("tie", -((left - right) ** 2))
    graph = mp.Graph(model)
    assert graph.d_separated("v", "w", "a") and not graph.d_separated("v", "w")
    assert not graph.d_separated("left", "right") and graph.d_separated("left", "a")
    assert sorted(graph.factorization().replace(") ", ");").split(";"))[-3:-1] == ["p(v | a)", "p(w | a)"]


def test_the_graph_of_a_declared_model(data):
    graph = mp.Graph.of(mp.Regression("y ~ x", mp.Gaussian(sd=mp.HalfNormal(1))), data)
    assert set(graph.edges) == {("coef_sd", "coef"), ("coef", "y"), ("noise_sd", "y"), ("X", "y")}
    assert graph.d_separated("coef_sd", "y", "coef") and not graph.d_separated("coef", "noise_sd", "y")
    assert (graph.kind("y"), graph.get_plate("y")) == ("observed", ("row",)) and 'label="row"' in graph.to_dot()
