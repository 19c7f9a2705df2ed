"""Measure ``critique``: its false-alarm rate, its power, the value of its advice, and its run time.

python benchmarks/critique.py [alarms | power | advice | cost] [replicates]
"""

import sys
from collections import Counter
from pathlib import Path
from time import process_time

import numpy as np

import mmlppl as mp

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from advice import SCENARIOS, evaluate_advice
from misfits import CORRECT_MODELS, MISFITS, simulate_correct_model

LARGE_ROW_COUNT = 30_000


def select_row_counts(name, small_row_counts):
    """A Poisson model with 3,000 groups takes minutes to fit, so it has no large table."""
    return small_row_counts if name == "poisson groups" else (*small_row_counts, LARGE_ROW_COUNT)


def fit_model(model, data, seed):
    """The critique needs only the posterior's medians, so a large table gets few draws."""
    return mp.fit(model, data, seed=seed, **({"draws": 128} if len(data) >= LARGE_ROW_COUNT else {}))


def measure_false_alarms(replicates, names=tuple(CORRECT_MODELS)):
    print("False alarms (target: at most 5%)")
    for name in names:
        for row_count in select_row_counts(name, (30, 300)):
            table_count = replicates // 10 if row_count >= LARGE_ROW_COUNT else replicates
            verdicts, failed_checks = Counter(), Counter()
            for seed in range(table_count):
                report = fit_model(*simulate_correct_model(name, row_count, seed), seed).critique()
                verdicts[report.verdict] += 1
                failed_checks.update(report.table.index[report.table["found"].astype(bool)])
            rate = f"{verdicts['fail']}/{table_count} = {verdicts['fail'] / table_count:.1%}"
            inconclusive = f"{verdicts['inconclusive']} inconclusive"
            print(f"{name:<18}{row_count:>7,} rows  {rate:<16}{inconclusive}", dict(failed_checks))


def measure_power(replicates):
    print("Planted faults that are reported first, at 200 rows (target: at least 90%)")
    for fault, (check, simulate_fault) in MISFITS.items():
        first_findings = Counter()
        for seed in range(replicates):
            report = mp.fit(*simulate_fault(200, seed), seed=seed).critique()
            first_findings[report.table.index[0] if report.findings else "nothing"] += 1
        print(f"{fault:<22}{first_findings.pop(check, 0) / replicates:.1%}", dict(first_findings))


def measure_advice(replicates, names=tuple(SCENARIOS)):
    print("Held-out log score per row of the advice's final model, less the initial and the reference model's")
    for name in names:
        outcomes = [evaluate_advice(SCENARIOS[name], seed) for seed in range(replicates)]
        pass_count = sum(outcome.verdict == "pass" for outcome in outcomes)
        gains = [outcome.final_score - outcome.initial_score for outcome in outcomes]
        gaps = [outcome.final_score - outcome.reference_score for outcome in outcomes]
        print(
            f"{name:<24}{pass_count}/{replicates} pass, in at most {max(len(outcome.steps) for outcome in outcomes)}"
            f" steps  initial: mean {np.mean(gains):+.3f}, min {min(gains):+.3f}"
            f"  reference: mean {np.mean(gaps):+.3f}, min {min(gaps):+.3f}"
        )


def measure_cost(replicates):
    print("CPU seconds of the fit with its LOO, and of the critique (target: a ratio of at most 2)")
    for name in CORRECT_MODELS:
        for row_count in select_row_counts(name, (300,)):
            durations = []
            for seed in range(replicates):
                model, data = simulate_correct_model(name, row_count, seed)
                fit_start = process_time()
                fit = mp.fit(model, data)
                fit.pointwise  # noqa: B018
                critique_start = process_time()
                fit.critique()
                durations.append([critique_start - fit_start, process_time() - critique_start])
            fit_seconds, critique_seconds = np.min(durations, axis=0)
            ratio = critique_seconds / fit_seconds
            print(f"{name:<18}{row_count:>7,} rows  {fit_seconds:.3f}  {critique_seconds:.3f}  {ratio:.2f}")


if __name__ == "__main__":
    studies = {
        "alarms": (measure_false_alarms, 200),
        "power": (measure_power, 200),
        "advice": (measure_advice, 10),
        "cost": (measure_cost, 2),
    }
    for name in sys.argv[1:2] or studies:
        run_study, replicates = studies[name]
        run_study(int(sys.argv[2]) if len(sys.argv) > 2 else replicates)
