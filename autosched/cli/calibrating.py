"""The command `calibrate`: check every intrinsic on a device, tune a suite, and train a prior."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from tvm import tirx

import autosched
from autosched.analysis import Program, accept
from autosched.analysis.work import count_work
from autosched.cli.loading import load_workload
from autosched.cost_model import Prior
from autosched.cost_model.prior import Measured
from autosched.hardware import Hardware, calibration, describe_local
from autosched.intrinsics import Intrinsic
from autosched.intrinsics.catalog import permitted, select
from autosched.logs import DEFAULT_LOG
from autosched.search.setup import make_space
from autosched.space import Space
from autosched.tuning.progress import format_rate, format_time
from autosched.workloads import NAMED


def add_command(subparsers: Any) -> None:
    summary = "Check every intrinsic on this device, tune a suite, and train a prior on that."
    command = subparsers.add_parser("calibrate", help=summary, description=summary)
    command.set_defaults(command=calibrate)
    command.add_argument("workloads", nargs="*", help="default: all the built-in ones")
    command.add_argument("--target", default="cuda", help="a device here (%(default)s)")
    command.add_argument(
        "--time-limit", type=float, default=30, metavar="SECONDS", help="of each search (30)"
    )
    command.add_argument("--log", default=DEFAULT_LOG, help="file or folder (%(default)s)")


def calibrate(options: Namespace) -> int:
    hardware = describe_local(options.target)
    funcs = {name: accept(load_workload(name)) for name in options.workloads or NAMED}
    present = [each for each in select(None) if each.requires <= hardware.features]
    print(f"Checking {len(present)} intrinsics on {hardware.name}", flush=True)
    passed = [each for each in present if _runs_right(each, options.target)]
    calibration.save_confirmed(hardware, (each.name for each in passed))
    print(f"{len(passed)} are confirmed, in {calibration.confirmed_path(hardware)}", flush=True)
    lessons = [_tuned(name, func, hardware, passed, options) for name, func in funcs.items()]
    shipped = Prior.shipped(hardware)
    if own := shipped.taught(filter(None, lessons)).layers[len(shipped.layers) :]:
        own[0].save(calibration.prior_path(hardware))
        print(f"The prior is in {calibration.prior_path(hardware)}")
    else:
        print("Too few trials succeeded to train a prior. Try a longer --time-limit.")
    return 0 if own and all(lessons) and len(passed) == len(present) else 1


def _runs_right(intrinsic: Intrinsic, target: str) -> bool:
    try:
        (check,) = autosched.check_intrinsic(intrinsic, target).named("hardware")
        status, detail = check.status, check.detail
    except autosched.IntrinsicError as error:
        status, detail = "failed", str(error)
    print(f"  {intrinsic.name:50} {status:8} {detail}", flush=True)
    return status == "passed"


def _tuned(
    name: str,
    func: tirx.PrimFunc,
    hardware: Hardware,
    intrinsics: Sequence[Intrinsic],
    options: Namespace,
) -> tuple[Space, Measured] | None:
    """One workload that fails does not end the run."""
    try:
        result = autosched.tune(
            func,
            options.target,
            time_limit=options.time_limit,
            log=options.log,
            intrinsics=intrinsics,
        )
    except (autosched.TuningError, autosched.WorkloadError, autosched.ScheduleError) as error:
        print(f"  {name:14} failed: {error}", flush=True)
        return None
    timed = [trial for trial in result.trials if trial.latency]
    best = min(timed, key=lambda trial: trial.latency or 0).decisions if timed else {}
    used = {str(value) for key, value in best.items() if key.endswith(".intrinsic")}
    wrong = sum(trial.status == "wrong_result" for trial in result.trials)
    figures = format_time(result.latency), format_rate(count_work(Program(func)), result.latency)
    print(
        f"  {name:14} {', '.join([*figures, *sorted(used)])}; "
        f"{len(result.trials)} trials, {wrong} wrong",
        flush=True,
    )
    space = make_space(func, hardware, None, permitted(intrinsics, tf32=False))
    recalled = ((space.recall(trial.decisions), trial.latency) for trial in result.trials)
    return space, [(trace, seconds) for trace, seconds in recalled if trace]
