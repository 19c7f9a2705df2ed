"""Time and peak memory of a fit with its evidence and LOO, on binary rows in groups of ten.

Each size runs in its own process, so that its peak memory is its own.
"""

import json
import resource
import subprocess
import sys
import time

import numpy as np

import mmlppl as mp


def measure_fit(row_count):
    rng = np.random.default_rng(0)
    group, x = np.arange(row_count) // 10, rng.normal(size=row_count)
    table = {"g": group, "x": x, "y": rng.logistic(0.5 * x - 1 + rng.normal(size=row_count // 10)[group]) > 0}
    start_time = time.process_time()
    fit = mp.fit(mp.Logistic("y ~ x + (1 | g)"), table)
    errors = {"evidence error": fit.evidence().se, "LOO error": fit.loo().mcse}
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return {"seconds": time.process_time() - start_time, "GB": gigabytes, "method": fit.method, **errors}


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure_fit(int(sys.argv[1]))))
    else:
        commands = ([sys.executable, __file__, str(row_count)] for row_count in (100_000, 1_000_000))
        small, large = (json.loads(subprocess.check_output(command)) for command in commands)
        print(small, large, {name: round(large[name] / small[name], 1) for name in ("seconds", "GB")}, sep="\n")
