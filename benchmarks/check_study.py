"""The false positive rate of `check`, and its detection rate for each injected bug."""

from collections import Counter

import support  # noqa: F401

# isort: split
from planted import BUGS, MODEL, correct_case, gibbs, small_data

import mmlppl as mp

if __name__ == "__main__":
    print("correct, NUTS", Counter(mp.check(*correct_case(seed), seed=seed).verdict for seed in range(200)))
    for bug in (None, *BUGS):
        runs = (mp.check(MODEL, small_data(seed), gibbs(small_data(seed), seed, bug)) for seed in range(100))
        print(bug or "correct, Gibbs", Counter(run.verdict for run in runs), flush=True)
