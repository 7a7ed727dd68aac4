"""Measure more of the corpus on this machine's GPU, with short searches that the prior guides.

python -m benchmarks.prior_training.collect FIRST LAST OUTPUT.jsonl.xz [--time-limit 600]
"""

import argparse
import json
import multiprocessing
import os
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import autosched
from autosched.analysis import Program
from autosched.tir import ir
from benchmarks.prior_training import corpus, data

_FLOPS_A_BYTE = 200


def _weight(func) -> float:
    """About the inverse of its time, so that short kernels get as many trials as long ones."""
    return 1e9 / max(Program(func).flops / _FLOPS_A_BYTE, sum(map(ir.bytes_of, func.params)))


def _search(numbers: range, log: Path, options: dict, cores: list[int]) -> None:
    os.sched_setaffinity(0, cores)
    weighted = [(func, _weight(func)) for func in map(corpus.workload, numbers)]
    results = autosched.tune(weighted, "cuda", log=log, **options)
    for number, result in zip(numbers, results, strict=True):
        failures = Counter(trial.error for trial in result.trials if trial.status != "ok")
        print(number, f"{result.latency * 1e6:.1f} µs, {len(result.trials)} trials", *failures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("output", type=Path)
    parser.add_argument("--together", type=int, default=8, help="searches, each of a list")
    parser.add_argument("--time-limit", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tf32", action="store_true")
    parser.add_argument("--pins", type=json.loads, default={}, help='such as {"split_k": 1}')
    options = parser.parse_args()
    given = {"time_limit": options.time_limit, "seed": options.seed, "tf32": options.tf32}
    cores, count = sorted(os.sched_getaffinity(0)), options.together
    share, numbers = max(1, len(cores) // count), range(options.first, options.last + 1)
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
            futures = [
                # Shares overlap, so that one search compiles while another proposes.
                pool.submit(
                    _search,
                    numbers[n::count],
                    Path(folder, f"{n}.jsonl"),
                    given | options.pins,
                    (cores * 2)[n * share % len(cores) :][: share + 1],
                )
                for n in range(min(count, len(numbers)))
            ]
        data.append(options.output, sorted(Path(folder).glob("*.jsonl")))
    for future in futures:
        future.result()


if __name__ == "__main__":
    main()
