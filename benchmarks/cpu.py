"""Tune a float32 1024³ matmul on the CPU, and time it beside NumPy on the same threads.

python -m benchmarks.cpu
"""

import statistics
import time
import timeit
from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits

import autosched
from autosched.hardware import describe
from autosched.workloads import NAMED
from benchmarks.tables import ROOT, write_table

HEADER = ("workload", "ours, ms", "NumPy, ms", "ratio", "processor", "tuning, s", "trials")


def one_round(call: Callable[[], object]) -> float:
    time.sleep(0.3)  # Until the other library's threads have stopped spinning.
    return statistics.median(timeit.repeat(call, number=1, repeat=15)) * 1000


def main() -> None:
    func, hardware = NAMED["matmul"](), describe("cpu")
    log = ROOT / "tuning_logs" / f"{hardware.name}-matmul.jsonl"
    log.unlink(missing_ok=True)
    started = time.monotonic()
    trials = autosched.tune(func, "cpu", time_limit=60, log=log).trials
    seconds = time.monotonic() - started

    kernel = autosched.build(func, "cpu", log=log)
    a, b = np.random.default_rng(0).standard_normal((2, 1024, 1024), "float32")
    out = np.full_like(a, np.nan)
    kernel(a, b, out)
    np.testing.assert_allclose(out, a.astype("float64") @ b, rtol=1e-5, atol=1e-3)
    calls = (lambda: kernel(a, b, out), lambda: np.matmul(a, b, out=out))
    with threadpool_limits(hardware.cores):
        rounds = [[one_round(call) for call in calls] for _ in range(7)]
    ours, peer = map(statistics.median, zip(*rounds, strict=True))
    times = [f"{ours:.2f}", f"{peer:.2f}", f"**{peer / ours:.2f}×**"]
    search = [f"{hardware.name}, {hardware.cores} threads", f"{seconds:.1f}", str(len(trials))]
    write_table("cpu", HEADER, {"matmul": times + search})


if __name__ == "__main__":
    main()
