import json
import os
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the test workers already use every core
os.environ.setdefault("MPLBACKEND", "agg")

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]
REFERENCE = Path(os.environ.get("MMLPPL_REFERENCE", ROOT.parent / "shared" / "reference"))


def pytest_collection_modifyitems(items):
    """Mark the tests whose ids start with a line of slow_tests.txt. Most spend their time compiling a sampler."""
    prefixes = tuple((ROOT / "tests" / "slow_tests.txt").read_text().splitlines())
    for item in items:
        if f"{item.path.name}::{item.name}".startswith(prefixes):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def reference():
    """Load real data sets with independently computed results. They are not part of the repository."""
    if not REFERENCE.is_dir():
        pytest.skip("the reference data are not present")
    return lambda name: pd.read_csv(REFERENCE / name)


@pytest.fixture(scope="session")
def expected(reference):
    return json.loads((REFERENCE / "expected.json").read_text())


@pytest.fixture
def data():
    """No scale is 1, nothing is centred, and the groups are unbalanced."""
    rng = np.random.default_rng(11)
    x, z = rng.uniform(1, 4, 23), rng.normal(-2, 0.7, 23)
    g = np.array(list("aaaaaaaaaaaabbbbbbbcccc"))
    y = 6 + 1.3 * x - 0.8 * z + (g == "b") + rng.normal(0, 0.45, 23)
    return pd.DataFrame({"x": x, "z": z, "g": g, "y": y, "hit": rng.random(23) < 1 / (1 + np.exp(5 - 2 * x))})
