"""Importance sampling on published mixed models, against NUTS on the textbook model and against refits.

python benchmarks/mixed_accuracy.py [case ...]
"""

import sys

import numpy as np
from published_mixed import HELD_OUT, TUNED

import mmlppl as mp

MAX_BRIDGED_SIZE = 200
"""With more effects, bridge sampling takes too long."""


def compare_with_nuts(fit, table):
    sampled = mp.fit(fit.model, table, "mcmc", draws=3000)
    actual, expected = fit.summary(), sampled.summary()
    shift, ratio = (actual["mean"] - expected["mean"]) / expected["sd"], actual["sd"] / expected["sd"]
    text = f"means within {shift.abs().max():.2f} sd, sds within {(ratio - 1).abs().max():.0%}"
    text += f" (least NUTS ESS {expected['ess_bulk'].min():.0f})"
    if len(fit.groups()) <= MAX_BRIDGED_SIZE:
        ours, bridged = fit.evidence(), sampled.evidence()
        text += f"; evidence gap {ours.log - bridged.log:.3f} ± {np.hypot(ours.se, bridged.se):.3f}"
    return text


def compare_with_refits(fit, table):
    """On the three worst predicted rows, and three others."""
    scores = fit.loo().elpd_i.values
    rows = np.append(np.argsort(scores)[:3], np.linspace(0, len(table) - 1, 3).astype(int))
    full, *reduced = (
        mp.fit(fit.model, subset, seed=1).evidence().log for subset in (table, *(table.drop(row) for row in rows))
    )
    return f"LOO within {np.abs(scores[rows] - (full - np.array(reduced))).max():.2f} of refits"


if __name__ == "__main__":
    for name in sys.argv[1:] or ["bacteria", "epilepsy", "cbpp", "ohio", "chickweight"]:
        case = (TUNED | HELD_OUT)[name]
        fit = mp.fit(case.build_model(), table := case.load_table())
        print(f"{name}: {compare_with_nuts(fit, table)}; {compare_with_refits(fit, table)}", flush=True)
