"""Time the package beside its peers, and rewrite the tables in docs/performance.md.

python benchmarks/speed.py [JOB ...]     (with no job named: all of them)
"""

import json
import os
import platform
import re
import sys
from importlib.metadata import distributions, version
from itertools import chain
from pathlib import Path

import array_jobs
import growth
import latent_jobs
import response_jobs
import sampling_jobs
import structure_jobs
from harness import HEADING

JOBS = sampling_jobs.JOBS | response_jobs.JOBS | structure_jobs.JOBS | latent_jobs.JOBS | array_jobs.JOBS
PERFORMANCE_PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
LIBRARIES = ("pymc", "nutpie", "bambi", "scikit-learn")


def describe_hardware():
    cpuinfo = Path("/proc/cpuinfo")
    cpu_match = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    versions = ", ".join(f"{name} {version(name)}" for name in LIBRARIES if list(distributions(name=name)))
    return (
        f"Measured on {os.cpu_count()} cores of {cpu_match[1] if cpu_match else platform.processor()}, with {versions}."
    )


def replace_section(name, transform):
    before, old_section, after = PERFORMANCE_PAGE.read_text().split(marker := f"<!-- {name} -->")
    PERFORMANCE_PAGE.write_text(
        f"{before}{marker}\n{chr(10).join(transform(old_section.strip().splitlines()))}\n{marker}{after}"
    )


def run_job(key, measured):
    """Time one job, and replace its rows. A peer that two jobs share runs once."""
    job, results = JOBS[key], {}
    for contender, work in job.contenders.items():
        if (work, job.data) not in measured:
            measured[work, job.data] = job.measure(contender, [sys.executable, __file__, "--child", key, contender])
        results[contender] = measured[work, job.data]
        print(contender, results[contender], flush=True)
    print(*job.format_rows(results), sep="\n", flush=True)

    def merge_rows(old_section):
        rows_by_job = (
            job.format_rows(results)
            if listed_job is job
            else [r for r in old_section if r.startswith(f"| {listed_job.title} |")]
            for listed_job in JOBS.values()
        )
        return [*HEADING, *chain(*rows_by_job), "", describe_hardware()]

    replace_section("ratios", merge_rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print("\n" + json.dumps(JOBS[sys.argv[2]].time_calls(sys.argv[3], int(sys.argv[4]))))
    else:
        measured = {}
        for key in sys.argv[1:] or [*JOBS, "growth"]:
            replace_section("growth", lambda _: growth.build_table_rows()) if key == "growth" else run_job(
                key, measured
            )
