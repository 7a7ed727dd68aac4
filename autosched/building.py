"""Everything that works without measuring: `build`, `replay`, `sample` and `compile`."""

import os
import warnings
from contextlib import suppress
from numbers import Integral
from random import Random

from tvm import s_tir, tirx

from autosched.analysis import FunctionLike, accept
from autosched.errors import ArgumentError, AutoschedWarning, ScheduleError
from autosched.hardware import Hardware, TargetLike, describe
from autosched.intrinsics import Intrinsic
from autosched.intrinsics.catalog import IntrinsicsLike, by_name, permitted, select
from autosched.logs import DEFAULT_LOG, Device, LogPath, Workload, best_record
from autosched.lowering import compile_function
from autosched.lowering.cache import cached, intrinsics_in
from autosched.runtime.binary import Binary
from autosched.runtime.kernel import Kernel
from autosched.searching import RulesLike, check_seed, make_search, make_space
from autosched.space import Trace
from autosched.steps import Step, apply_steps
from autosched.transfer import Library

_GUESSES = 4
"""The assembler refuses a few schedules that pass every static check."""


def build(
    func: FunctionLike,
    target: TargetLike,
    *,
    log: LogPath = DEFAULT_LOG,
    tf32: bool = False,
    intrinsics: IntrinsicsLike = None,
) -> Kernel:
    """The best kernel in the log; or, with a warning, the one that is expected to be fastest."""
    func, hardware, chosen = accept(func), describe(target), permitted(select(intrinsics), tf32)
    if (steps := _best_steps(func, hardware, log, tf32)) is not None:
        return Kernel(_compiled(func, steps, hardware, chosen), tuned=True)
    missing = "" if os.path.exists(os.path.expanduser(log)) else " (it does not exist)"
    warnings.warn(
        f"The log {os.fspath(log)}{missing} has no record of {Workload.of(func).signature} on "
        f"{hardware.name}, so the kernel is not tuned. Run autosched.tune first.",
        AutoschedWarning,
        stacklevel=2,
    )
    space = make_space(func, hardware, None, chosen)
    experience = Library(log, Device.of(hardware), tf32).experience(space)
    *guesses, last = make_search(space, 0, experience).propose(_GUESSES)
    for guess in guesses:
        with suppress(ScheduleError):
            return Kernel(_compiled(func, guess.steps, hardware, chosen))
    return Kernel(_compiled(func, last.steps, hardware, chosen))


def replay(
    func: FunctionLike, target: TargetLike, *, log: LogPath = DEFAULT_LOG, tf32: bool = False
) -> s_tir.Schedule | None:
    """The best schedule in the log for this function and target, if there is one."""
    func = accept(func)
    steps = _best_steps(func, describe(target), log, tf32)
    return None if steps is None else apply_steps(func, steps)


def sample(
    func: FunctionLike,
    target: TargetLike,
    count: int,
    seed: int = 0,
    *,
    tf32: bool = False,
    rules: RulesLike = None,
    intrinsics: IntrinsicsLike = None,
    **pins: object,
) -> list[s_tir.Schedule]:
    """Random valid schedules. They repeat only if the space has too few."""
    if not isinstance(count, Integral) or count < 0:
        raise ArgumentError(f"count must be a whole number from 0 up, not {count!r}.")
    check_seed(seed)
    func = accept(func)
    chosen = permitted(select(intrinsics), tf32)
    space, rng = make_space(func, describe(target), rules, chosen, pins), Random(int(seed))
    traces: dict[str, Trace] = {}
    for _ in range(50 * count):
        if len(traces) < count:
            trace = space.sample(rng)
            traces.setdefault(trace.key, trace)
    found = list(traces.values())
    return [apply_steps(func, found[n % len(found)].steps) for n in range(count)]


def compile(
    schedule: s_tir.Schedule, target: TargetLike, *, intrinsics: IntrinsicsLike = None
) -> Kernel:
    """Compile a schedule to machine code. The device is not needed until the kernel is called."""
    if not isinstance(schedule, s_tir.Schedule):
        raise ArgumentError(
            f"compile takes a tvm.s_tir.Schedule, not a {type(schedule).__name__}. "
            "To compile a function, use autosched.build."
        )
    known = by_name(select(intrinsics))
    return Kernel(compile_function(accept(schedule.mod, scheduled=True), describe(target), known))


def _best_steps(
    func: tirx.PrimFunc, hardware: Hardware, log: LogPath, tf32: bool
) -> list[Step] | None:
    record = best_record(log, Workload.of(func).key, Device.of(hardware), tf32)
    return None if record is None else record.trial.steps


def _compiled(
    func: tirx.PrimFunc, steps: list[Step], hardware: Hardware, intrinsics: tuple[Intrinsic, ...]
) -> Binary:
    known = by_name(intrinsics)
    return cached(
        [func, steps, hardware, intrinsics_in(steps, known)],
        lambda: compile_function(apply_steps(func, steps).mod["main"], hardware, known),
    )
