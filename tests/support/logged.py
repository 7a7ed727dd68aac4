"""The logs that the benchmarks left, today and for the first release."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
SHIPPED_LOGS, RELEASED_LOGS = ROOT / "tuning_logs", ROOT / "tests/logs/release"
H100_LOGS = [x for each in (SHIPPED_LOGS, RELEASED_LOGS) for x in sorted(each.glob("h100*.jsonl"))]


def name_of(log):
    return f"{log.parent.name}-{log.stem}"


def workload_of(log):
    return log.stem.partition("-")[2].removesuffix("_no_tma")


def case_of(log):
    """Its row of the benchmarks, which need PyTorch."""
    from benchmarks.suites import SUITES

    cases = {**SUITES["gpu"].cases, **SUITES["attention"].cases}
    return cases[workload_of(log)]
