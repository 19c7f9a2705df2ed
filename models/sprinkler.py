"""Rain, sprinkler and wet grass (MML 8.5): seeing the sprinkler on explains the wet grass away."""

from itertools import product

import numpy as np
import pymc as pm

import mmlppl as mp

RAIN, SPRINKLER = 0.2, 0.3
WET = np.array([[0.01, 0.85], [0.9, 0.99]])  # by rain, then sprinkler


def model(sprinkler=None):
    with pm.Model() as network:
        rain, on = pm.Bernoulli("rain", RAIN), pm.Bernoulli("sprinkler", SPRINKLER, observed=sprinkler)
        pm.Bernoulli("wet", pm.math.constant(WET)[rain, on], observed=1)
    return network


def rain_by_enumeration(sprinkler=None):
    joint = np.zeros(2)
    for rain, on in product((0, 1), (0, 1) if sprinkler is None else (sprinkler,)):
        joint[rain] += (RAIN if rain else 1 - RAIN) * (SPRINKLER if on else 1 - SPRINKLER) * WET[rain, on]
    return joint[1] / joint.sum()


def rain_by_pymc(sprinkler=None):
    options = {"chains": 2, "cores": 1, "random_seed": 0, "progressbar": False, "compute_convergence_checks": False}
    return pm.sample(3000, model=model(sprinkler), **options)["posterior"]["rain"]


if __name__ == "__main__":
    graph = mp.Graph.of(model())
    print(
        graph.factorization(), graph.explain("rain", "sprinkler"), graph.explain("rain", "sprinkler", "wet"), sep="\n"
    )
    for condition, sprinkler in (("wet", None), ("wet, sprinkler on", 1)):
        sampled = float(rain_by_pymc(sprinkler).mean())
        print(f"P(rain | {condition}): {rain_by_enumeration(sprinkler):.3f} by enumeration, {sampled:.3f} by PyMC")
