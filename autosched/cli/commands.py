"""What each command does and prints."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from tvm import tirx

import autosched
from autosched.analysis import Program
from autosched.cli.loading import load_workload
from autosched.errors import LogError
from autosched.hardware import describe, describe_local
from autosched.hardware.nvidia import has_gpu
from autosched.logs import Device, Log, Record, Trial, Workload, best_first, read_log, records_for
from autosched.measure import Measurer
from autosched.measure.services import Job
from autosched.progress import format_rate, format_time
from autosched.rules import Inline, Parallel, ThreadBinding
from autosched.searching import default_trace, make_space
from autosched.steps import apply_steps


def tune(options: Namespace) -> None:
    func, target = load_workload(options.workload), _target(options)
    budget = {"time_limit": options.time_limit, "trials": options.trials}
    result = autosched.tune(func, target, seed=options.seed, log=options.log, **budget)
    print(f"{Workload.of(func).signature} on {describe_local(target).name}")
    print(f"trials:   {_tally(result.trials)}")
    print(f"best:     {format_time(result.latency)}, {format_rate(Program(func), result.latency)}")
    for block, reason in result.serial.items():
        print(f"serial:   block {block}, since {reason}")
    if (plain := _time_plain_loops(func, target)) is None:
        print("speed-up: unknown, since the plain loops take too long to time")
    else:
        times = f"{plain / result.latency:.1f}×"
        print(f"speed-up: {times} over the plain loops on all cores ({format_time(plain)})")


def build(options: Namespace) -> None:
    kernel = autosched.build(load_workload(options.workload), _target(options), log=options.log)
    if options.output == "-":
        print(kernel.source)
        return
    if options.output:
        Path(options.output).write_text(kernel.source)
    print(f"Built {kernel!r} from {'the log' if kernel.tuned else 'a default schedule'}.")


def show(options: Namespace) -> None:
    if not Path(options.log).expanduser().exists():
        raise LogError(f"There is no log at {options.log}.")
    log = read_log(options.log)
    if options.workload is None:
        groups: dict[tuple[str, Device], list[Record]] = {}
        for record in log.records:
            groups.setdefault((record.workload, record.device), []).append(record)
        print(
            "\n".join(_summary(log, each) for each in groups.values()) or "The log has no trials."
        )
        return
    func, hardware = load_workload(options.workload), describe(_target(options))
    records = records_for(log.records, Workload.of(func).key, Device.of(hardware))
    if not (ranking := best_first(records)):
        raise LogError(f"{options.log} has no record of {options.workload} on {hardware.name}.")
    best = ranking[0].trial
    print(_summary(log, records))
    print("  " + ", ".join(f"{name}={value}" for name, value in best.decisions.items()))
    print(apply_steps(func, best.steps).mod["main"].script())


def _target(options: Namespace) -> str:
    return str(options.target or ("cuda" if has_gpu() else "cpu"))


def _tally(trials: Iterable[Trial]) -> str:
    counts = Counter(trial.status for trial in trials)
    return ", ".join(f"{count} {status}" for status, count in counts.most_common()) or "none"


def _summary(log: Log, records: list[Record]) -> str:
    key, device, ranking = records[0].workload, records[0].device, best_first(records)
    name = log.workloads[key].signature if key in log.workloads else key
    best = format_time(ranking[0].trial.latency or 0) if ranking else "none"
    trials = _tally(record.trial for record in records if not record.supersedes)
    lines = name, f"  {device.name}, {device.cores} cores: best {best}; trials: {trials}"
    # Names come from a file, which must not be able to steer the terminal.
    return "\n".join("".join(filter(str.isprintable, line)) for line in lines)


def _time_plain_loops(func: tirx.PrimFunc, target: str) -> float | None:
    hardware = describe_local(target)
    space = make_space(func, hardware, [Inline(), Parallel(), ThreadBinding()], ())
    with closing(Measurer(Job(func, hardware, {}, seed=0), builders=1)) as measurer:
        outcomes = measurer.compare([default_trace(space).steps], seconds=0.2)
    return outcomes[0].latency if outcomes else None
