"""Time each contender in separate processes, in CPU seconds: on a new machine, in a fresh process, and later."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

PACKAGE_NAME = "mmlppl"
MIN_ESS = 50
HEADING = [
    "| Job | Peer | New machine | Fresh process | Later calls, peer out of the box | Later calls, peer tuned |",
    "|---|---|--:|--:|--:|--:|",
]

Work = Callable[..., Callable[[], float] | float | None]
"""Runs the job. It may return its measured seconds, or a function, not timed, that returns the minimum ESS.

If it has an attribute ``prepare``, that is called first, and is not timed."""


class Costs(NamedTuple):
    """Seconds, or seconds per effective draw. None where it was not measured."""

    new_machine: float | None
    fresh: float | None
    later: float


@dataclass
class Job:
    title: str
    data: Callable[[], tuple]
    ours: Work
    peers: dict[str, Work | None]
    """Each peer as its documentation recommends, or None if that is too slow to run."""
    repeats: int = 2
    fresh: bool = True
    """Whether the first call is worth reporting."""
    tuned: dict[str, dict[str, Work]] = field(default_factory=dict)
    """Tuned variants by peer. The fastest is reported."""

    @property
    def contenders(self) -> dict[str, Work]:
        tuned_variants = {
            f"{peer}, {name}": work for peer, variants in self.tuned.items() for name, work in variants.items()
        }
        return {
            contender: work
            for contender, work in {PACKAGE_NAME: self.ours, **self.peers, **tuned_variants}.items()
            if work
        }

    def time_calls(self, contender: str, count: int) -> list[float]:
        """Return the cost of each of ``count`` calls in this process."""
        work, data, costs = self.contenders[contender], self.data(), []
        if hasattr(work, "prepare"):
            work.prepare()
        for _ in range(count):
            start_time = get_cpu_seconds()
            result = work(*data)
            seconds = result if isinstance(result, float) else get_cpu_seconds() - start_time
            if not callable(result):
                costs.append(seconds)
            elif (ess := result()) >= MIN_ESS:
                costs.append(seconds / ess)
            elif contender != PACKAGE_NAME and contender not in self.peers:  # another way of tuning it may do better
                costs.append(inf)
            else:
                sys.exit(f"{contender} has not converged (minimum ESS {ess:.0f} < {MIN_ESS}), so no ratio is reported.")
        return costs

    def measure(self, contender: str, command: list[str]) -> Costs:
        """``command``, followed by a count, prints ``time_calls`` from a new process."""
        if contender != PACKAGE_NAME and contender not in self.peers:  # a tuned peer
            return Costs(None, None, min(_run_in_subprocess(command, max(self.repeats, 1))))
        if not self.fresh:
            costs = _run_in_subprocess(command, 1 + self.repeats)
            return Costs(None, None, min(costs[1:] or costs))
        with tempfile.TemporaryDirectory() as cache_directory:
            caches = {
                "MMLPPL_CACHE_DIR": cache_directory,
                "NUMBA_CACHE_DIR": cache_directory,
                "PYTENSOR_FLAGS": f"base_compiledir={cache_directory}",
            }
            (new_machine,) = _run_in_subprocess(command, 1, caches)
            costs = _run_in_subprocess(command, 1 + self.repeats, caches)
        return Costs(new_machine, costs[0], min(costs[1:] or costs))

    def format_rows(self, results: dict[str, Costs]) -> list[str]:
        package_costs, lines = results[PACKAGE_NAME], []
        for peer in self.peers:
            tuned = min((results[f"{peer}, {name}"].later for name in self.tuned.get(peer, ())), default=None)
            peer_costs = (*results.get(peer, [None] * 3), tuned)
            cells = map(_format_ratio, peer_costs, (*package_costs, package_costs.later), strict=False)
            lines.append(f"| {self.title} | {peer} | {' | '.join(cells)} |")
        return lines


def get_cpu_seconds() -> float:
    """Return the CPU time of this process's threads and terminated children."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _run_in_subprocess(command: list[str], count: int, environment: dict[str, str] | None = None) -> list[float]:
    process = subprocess.run(
        [*command, str(count)], capture_output=True, text=True, env=os.environ | (environment or {})
    )
    if process.returncode:
        sys.exit(process.stderr)
    return json.loads(process.stdout.splitlines()[-1])


def _format_ratio(peer_cost: float | None, package_cost: float | None) -> str:
    if peer_cost is None or package_cost is None:
        return ""
    if peer_cost == inf:
        return "Peer did not converge"
    return f"{peer_cost / package_cost:,.0f}×" if peer_cost >= 10 * package_cost else f"{peer_cost / package_cost:.1f}×"
