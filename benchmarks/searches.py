"""Running several searches at once, each on its own share of the CPU cores."""

import multiprocessing
import os
import re
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tvm import tirx

import autosched


class Search(NamedTuple):
    intrinsic: str
    seconds: float
    cores: int
    trials: int
    correct: float
    first_trial: float
    peak_gigabytes: float


def add_options(parser, time_limit: float | None) -> None:
    parser.add_argument("--time-limit", type=float, default=time_limit)
    parser.add_argument("--together", type=int, default=1, help="searches that run at once")


def tune_all(
    jobs: dict[Path, tirx.PrimFunc], options, own: dict[Path, dict] | None = None, **arguments
) -> dict[Path, Search]:
    """Each function into its log, which is emptied first. `own` has more arguments for some."""
    own, arguments = own or {}, {"time_limit": options.time_limit} | arguments
    with sharing_cores(options.together) as pool:
        futures = {
            log: pool.submit(tune, func, log, arguments | own.get(log, {}))
            for log, func in jobs.items()
        }
        return {log: future.result() for log, future in futures.items()}


def sharing_cores(count: int) -> ProcessPoolExecutor:
    context, cores = multiprocessing.get_context("spawn"), sorted(os.sched_getaffinity(0))
    shares, each = context.Queue(), max(1, len(cores) // count)
    for number in range(count):
        shares.put(cores[number * each % len(cores) :][:each])
    return ProcessPoolExecutor(count, context, _take_share, (shares,))


def processes() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn"))


def _take_share(shares) -> None:
    os.sched_setaffinity(0, shares.get())


def tune(func: tirx.PrimFunc, log: Path, arguments: dict) -> Search:
    log.unlink(missing_ok=True)
    started = time.monotonic()
    result = autosched.tune(func, "cuda", log=log, **arguments)
    seconds, trials = time.monotonic() - started, result.trials
    script = result.schedule.mod.script()
    search = Search(
        next(iter(re.findall(r'"autosched.intrinsic": "(.*?)"', script)), ""),
        seconds,
        len(os.sched_getaffinity(0)),
        len(trials),
        sum(trial.status == "ok" for trial in trials) / len(trials),
        min(trial.elapsed for trial in trials),
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
    )
    print(log.stem, f"{result.latency * 1e6:.1f} µs", search, flush=True)
    return search
