"""Everything that works without measuring: `build`, `replay`, `sample` and `compile`."""

import os
import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral
from random import Random

from tvm import s_tir, tirx

from autosched.analysis import FunctionLike, accept
from autosched.cost_model import BoostedRanker
from autosched.errors import ArgumentError, AutoschedWarning
from autosched.hardware import Hardware, TargetLike, describe
from autosched.intrinsics import Intrinsic
from autosched.intrinsics.catalog import IntrinsicsLike, by_name, permitted, select
from autosched.logs import DEFAULT_LOG, Device, LogPath, Workload, best_first, read_log, records_for
from autosched.lowering import compile_function
from autosched.rules import GraphRule, Rule, default_rules
from autosched.runtime.kernel import Kernel
from autosched.search import PartSearch
from autosched.space import Space, Trace
from autosched.space.pins import Pins
from autosched.steps import apply_steps

RulesLike = Sequence[Rule | GraphRule] | None


def build(
    func: FunctionLike,
    target: TargetLike,
    *,
    log: LogPath = DEFAULT_LOG,
    tf32: bool = False,
    intrinsics: IntrinsicsLike = None,
) -> Kernel:
    """The best kernel in the log; or, with a warning, one from a default schedule."""
    func, hardware, chosen = accept(func), describe(target), permitted(select(intrinsics), tf32)
    schedule = _replay(func, hardware, log, tf32)
    tuned = schedule is not None
    if schedule is None:
        missing = "" if os.path.exists(os.path.expanduser(log)) else " (it does not exist)"
        warnings.warn(
            f"The log {os.fspath(log)}{missing} has no record of {Workload.of(func).signature} on "
            f"{hardware.name}, so the kernel is not tuned. Run autosched.tune first.",
            AutoschedWarning,
            stacklevel=2,
        )
        schedule = apply_steps(func, default_trace(make_space(func, hardware, None, chosen)).steps)
    return Kernel(compile_function(schedule.mod["main"], hardware, by_name(chosen)), tuned)


def replay(
    func: FunctionLike, target: TargetLike, *, log: LogPath = DEFAULT_LOG, tf32: bool = False
) -> s_tir.Schedule | None:
    """The best schedule in the log for this function and target, if there is one."""
    return _replay(accept(func), describe(target), log, tf32)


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


def make_space(
    func: tirx.PrimFunc,
    hardware: Hardware,
    rules: RulesLike,
    intrinsics: tuple[Intrinsic, ...],
    pins: Mapping[str, object] | None = None,
) -> Space:
    if rules is not None and not isinstance(rules, Sequence):
        raise ArgumentError(f"rules must be a list of rules, not a {type(rules).__name__}.")
    return Space(
        func, hardware, default_rules() if rules is None else rules, intrinsics, Pins(pins or {})
    )


def default_trace(space: Space) -> Trace:
    """The cost model's first pick before any measurement."""
    return make_search(space, seed=0).propose(1)[0]


def make_search(space: Space, seed: int) -> PartSearch:
    return PartSearch(space, lambda: BoostedRanker(space.hardware, seed), seed)


def check_seed(seed: object) -> None:
    if not isinstance(seed, Integral) or int(seed) < 0:
        raise ArgumentError(f"seed must be a whole number from 0 up, not {seed!r}.")


def _replay(
    func: tirx.PrimFunc, hardware: Hardware, log: LogPath, tf32: bool
) -> s_tir.Schedule | None:
    records = records_for(read_log(log).records, Workload.of(func).key, Device.of(hardware), tf32)
    ranking = best_first(records)
    return apply_steps(func, ranking[0].trial.steps) if ranking else None
