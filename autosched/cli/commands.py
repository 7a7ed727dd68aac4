"""What each command does and prints."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import autosched
from autosched.analysis import Program
from autosched.analysis.work import count_work
from autosched.cli.loading import chosen_target, load_workload
from autosched.cli.peers import time_numpy, time_plain_loops
from autosched.cli.terminal import printable
from autosched.errors import ArgumentError, LogError
from autosched.hardware import describe, describe_local
from autosched.logs import Device, Log, Trial, Workload, best_first, read_log, records_for
from autosched.logs.files import existing_files
from autosched.logs.ranking import dispatch_for
from autosched.logs.reading import by_workload
from autosched.logs.rebuilding import function_at
from autosched.logs.searches import searches_on
from autosched.steps import apply_steps
from autosched.tir.relaxations import RELAXED, STRICT
from autosched.tuning.progress import format_rate, format_time


def tune(options: Namespace) -> None:
    if options.cluster is not None and not options.target:
        raise ArgumentError("--cluster needs --target, since this machine's devices are not used.")
    func, target = load_workload(options.workload), chosen_target(options.target)
    budget = {"time_limit": options.time_limit, "trials": options.trials}
    shapes = dict(options.shape) or None
    result = autosched.tune(
        func,
        target,
        shapes=shapes,
        seed=options.seed,
        log=options.log,
        cluster=options.cluster,
        **budget,
    )
    print(f"{Workload.of(func).signature} on {result.device}")
    print(f"trials:   {_tally(result.trials)}")
    if shapes:
        print(f"best:     {format_time(result.latency)}, as a geometric mean over the sizes")
        return
    rate = format_rate(count_work(Program(func)), result.latency)
    print(f"best:     {format_time(result.latency)}, {rate}")
    for block, reason in result.serial.items():
        print(f"serial:   block {block}, since {reason}")
    for block, text in result.cliffs.items():
        print(f"cliff:    block {block}. {text}")
    if options.cluster:
        return
    hardware = describe_local(target)
    if not hardware.is_gpu and (numpy := time_numpy(Program(func))):
        print(f"speed-up: {numpy / result.latency:.2f}× over NumPy ({format_time(numpy)})")
    elif (plain := time_plain_loops(func, hardware)) is None:
        print("speed-up: unknown, since the plain loops take too long to time")
    else:
        times = f"{plain / result.latency:.1f}×"
        print(f"speed-up: {times} over the plain loops on all cores ({format_time(plain)})")


def build(options: Namespace) -> None:
    func, target = load_workload(options.workload), chosen_target(options.target)
    kernel = autosched.build(func, target, log=options.log, require_tuned=options.require_tuned)
    if options.output == "-":
        print(kernel.source)
        return
    if options.output and options.output.endswith(".so"):
        kernel.export(options.output)
    elif options.output:
        Path(options.output).write_text(kernel.source)
    origin = f"the log, as tuned on {kernel.tuned_on}" if kernel.tuned else "a default schedule"
    print(printable(f"Built {kernel!r} from {origin}."))


def show(options: Namespace) -> None:
    existing_files(options.log)
    if options.workload is None:
        summaries = (
            _summary(key, log, device)
            for key, log in by_workload(options.log)
            for device in log.devices
        )
        print("\n".join(summaries) or "The log has no trials.")
        return
    func, hardware = load_workload(options.workload), describe(chosen_target(options.target))
    key, device = Workload.of(func).key, Device.of(hardware)
    log = read_log(options.log, [key])
    if dispatch := dispatch_for(log.dispatches, log.records, device, STRICT):
        print(_summary(key, log, dispatch.device))
        for number, variant in enumerate(dispatch.variants):
            print(printable(f"schedule {number}, made at {_listed(variant['at'])}:"))
            instance = function_at(Workload.of(func), variant["at"])
            print(apply_steps(instance, variant["steps"]).mod["main"].script())
        return
    if not (ranking := best_first(records_for(log.records, key, device))):
        raise LogError(f"{options.log} has no record of {options.workload} on {hardware.name}.")
    best = ranking[0].trial
    print(_summary(key, log, ranking[0].device))
    print(printable(f"  {_listed(best.decisions)}"))
    print(apply_steps(func, best.steps).mod["main"].script())


def _tally(trials: Iterable[Trial]) -> str:
    counts = Counter(trial.status for trial in trials)
    return ", ".join(f"{count} {status}" for status, count in counts.most_common()) or "none"


def _listed(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def _summary(key: str, log: Log, device: Device) -> str:
    records = [each for each in log.records if each.device == device]
    lines = [log.workloads[key].signature if key in log.workloads else key]
    for sizes, trials, finalists, winner in searches_on(device, log):
        best = format_time(winner.latency or 0) if winner else "none"
        place = f"{device.name}, {device.cores} cores" + f", {_listed(sizes)}" * bool(sizes)
        counts = f"trials: {_tally(trials)}" + f"; finalists: {_tally(finalists)}" * bool(finalists)
        lines.append(f"  {place}: best {best}; {counts}")
    dispatches = [each for each in log.dispatches if each.device == device]
    if dispatch := dispatch_for(dispatches, records, device, RELAXED):
        lines.append(f"  {device.name} dispatches among {len(dispatch.variants)} schedules:")
        for ranges, variant in dispatch.table:
            served = ", ".join(f"{name} in {low}..{high}" for name, (low, high) in ranges.items())
            lines.append(f"    {served or 'any size'}: schedule {variant}")
    return "\n".join(map(printable, lines))
