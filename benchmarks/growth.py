"""How time and peak memory grow: a streamed Parquet file of up to 20,000,000 × 20, and up to 2²² subsets."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def write_rows(path, n_rows):
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng, names = np.random.default_rng(0), [*(f"x{j}" for j in range(20)), "y"]
    with pq.ParquetWriter(path, pa.schema([(name, pa.float64()) for name in names]), use_dictionary=False) as writer:
        for _ in range(n_rows // 1_000_000):
            columns = rng.standard_normal((21, 1_000_000))
            columns[-1] += columns[:5].sum(axis=0)
            writer.write_table(pa.table(list(columns), names))


def measure(kind, argument):
    import numpy as np
    import pandas as pd

    import mmlppl as mp

    start_time = time.perf_counter()
    if kind == "search":
        build_table_rows = pd.DataFrame(np.random.default_rng(0).normal(size=(200, int(argument) + 1))).add_prefix("v")
        values = mp.search("v0 ~ .", build_table_rows).inclusion[:1].tolist()
    else:
        fit = mp.fit(mp.Regression("y ~ ."), mp.stream(argument) if kind == "stream" else pd.read_parquet(argument))
        values = [fit.evidence().log, fit.loo().elpd, *fit.summary()["mean"][1:6]]
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"seconds": time.perf_counter() - start_time, "megabytes": megabytes, "values": values}


def run_subprocess(*arguments):
    process = subprocess.run(
        [sys.executable, __file__, *map(str, arguments)], capture_output=True, text=True, check=True
    )
    return json.loads(process.stdout)


def build_table_rows():
    lines = [
        "| Job | Time, against the smallest | Peak memory | Largest relative gap to in-memory |",
        "|---|--:|--:|--:|",
    ]
    base_seconds = None
    with tempfile.TemporaryDirectory() as directory:
        for n_rows in (2_000_000, 20_000_000):
            run_subprocess("write", path := Path(directory) / "rows.parquet", n_rows)
            run, in_memory = run_subprocess("stream", path), run_subprocess("memory", path)
            base_seconds = base_seconds or run["seconds"]
            relative_error = max(abs(a / b - 1) for a, b in zip(run["values"], in_memory["values"], strict=True))
            cells = f"{run['seconds'] / base_seconds:.1f}× | {run['megabytes']:.0f} MB | {relative_error:.0e}"
            lines.append(f"| Fit, evidence and LOO from Parquet, {n_rows:,} × 20 | {cells} |")
            print(run, file=sys.stderr)
    runs = {terms: run_subprocess("search", terms) for terms in (18, 20, 22)}
    for terms, run in runs.items():
        cells = f"{run['seconds'] / runs[18]['seconds']:.1f}× | {run['megabytes']:.0f} MB"
        lines.append(f"| `search`, {2**terms:,} subsets | {cells} | |")
    return lines


if __name__ == "__main__":
    print(json.dumps(write_rows(sys.argv[2], int(sys.argv[3])) if sys.argv[1] == "write" else measure(*sys.argv[1:])))
