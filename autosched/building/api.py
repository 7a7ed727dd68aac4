"""Everything that works without measuring: `build`, `replay`, `sample` and `compile`."""

import os
import warnings
from math import prod
from numbers import Integral
from random import Random

from tvm import s_tir, tirx

from autosched.analysis import FunctionLike, accept
from autosched.analysis.constants import ConstantsLike, with_constants
from autosched.analysis.sizes import sizes_of, specialise
from autosched.building.from_record import dispatching_kernel, tuned_kernel, variants_of
from autosched.building.packages import naming_packages
from autosched.building.shapes import ShapesLike, read_shapes
from autosched.building.siblings import fitted_dispatch, fitted_steps
from autosched.building.untuned import Guesser
from autosched.errors import ArgumentError, AutoschedWarning, LogError
from autosched.hardware import Hardware, TargetLike, describe
from autosched.intrinsics.catalog import IntrinsicsLike, by_name, permitted, select
from autosched.logs import DEFAULT_LOG, Device, LogPath, Workload, best_dispatch, best_record
from autosched.lowering.constants import compile_with_constants
from autosched.runtime.kernel import Kernel
from autosched.runtime.prepared import kernel_of
from autosched.search.setup import RulesLike, check_seed, make_space
from autosched.search.transfer import Library
from autosched.space import Trace
from autosched.space.pins import Pins
from autosched.steps import apply_steps
from autosched.tir.relaxations import Relaxations


def build(
    func: FunctionLike,
    target: TargetLike,
    *,
    log: LogPath = DEFAULT_LOG,
    tf32: bool = False,
    deterministic: bool = True,
    intrinsics: IntrinsicsLike = None,
    shapes: ShapesLike = None,
    constants: ConstantsLike = None,
    require_tuned: bool = False,
) -> Kernel:
    """The best kernel in the log; or, with a warning, the one that is expected to be fastest.

    `shapes` is needed only for symbolic sizes that the log has no record of. With
    `require_tuned`, a missing record is a LogError.
    """
    func = with_constants(accept(func, symbolic=True), constants)
    hardware = target if isinstance(target, Hardware) else describe(target)
    allowed = Relaxations.of_options(tf32, deterministic)
    return best_kernel(func, hardware, log, allowed, intrinsics, shapes, require_tuned)


def best_kernel(
    func: tirx.PrimFunc,
    hardware: Hardware,
    log: LogPath,
    allowed: Relaxations,
    intrinsics: IntrinsicsLike,
    shapes: ShapesLike,
    require_tuned: bool = False,
    effort: float = 1,
) -> Kernel:
    """Of an accepted function. `effort` scales the search for an untuned schedule."""
    chosen, key, device = (
        permitted(select(intrinsics), allowed.approximate),
        Workload.of(func).key,
        Device.of(hardware),
    )
    dispatch = best_dispatch(log, key, device, allowed) if sizes_of(func) else None
    hints = read_shapes(func, shapes) if shapes is not None or dispatch is None else {}
    if dispatch is not None:
        with naming_packages(log, key):
            fitted = fitted_dispatch(func, dispatch, hardware)
            return dispatching_kernel(func, fitted, hardware, chosen)._from(dispatch.device)
    if (record := best_record(log, key, device, allowed)) is not None:
        with naming_packages(log, key):
            steps = fitted_steps(func, record.trial.steps, record.device, hardware)
            return tuned_kernel(func, steps, hardware, chosen)._from(record.device)
    missing = "" if os.path.exists(os.path.expanduser(log)) else " (it does not exist)"
    message = (
        f"The log {os.fspath(log)}{missing} has no record of {Workload.of(func).signature} on "
        f"{hardware.name}, so the kernel is not tuned. Run autosched.tune first."
    )
    if require_tuned:
        raise LogError(message)
    warnings.warn(message, AutoschedWarning, stacklevel=3)
    guesser = Guesser(hardware, chosen, Library(log, device, allowed), effort)
    return kernel_of(guesser.for_sizes(func, hints) if hints else guesser.static(func))


def replay(
    func: FunctionLike,
    target: TargetLike,
    *,
    log: LogPath = DEFAULT_LOG,
    tf32: bool = False,
    deterministic: bool = True,
    constants: ConstantsLike = None,
) -> s_tir.Schedule | None:
    """The best schedule in the log for this function and target, if there is one.

    Symbolic sizes have several; this is the one that was tuned at the largest, for those.
    """
    func = with_constants(accept(func, symbolic=True), constants)
    device = Device.of(hardware := describe(target))
    allowed = Relaxations.of_options(tf32, deterministic)
    if not sizes_of(func):
        record = best_record(log, Workload.of(func).key, device, allowed)
        return record and apply_steps(
            func, fitted_steps(func, record.trial.steps, record.device, hardware)
        )
    if (dispatch := best_dispatch(log, Workload.of(func).key, device, allowed)) is None:
        return None
    variants = variants_of(func, fitted_dispatch(func, dispatch, hardware))
    at, steps = max(variants, key=lambda variant: prod(variant[0].values()))
    return apply_steps(specialise(func, at), steps)


def sample(
    func: FunctionLike,
    target: TargetLike,
    count: int,
    seed: int = 0,
    *,
    tf32: bool = False,
    deterministic: bool = True,
    rules: RulesLike = None,
    intrinsics: IntrinsicsLike = None,
    constants: ConstantsLike = None,
    **pins: object,
) -> list[s_tir.Schedule]:
    """Random valid schedules. They repeat only if the space has too few."""
    if not isinstance(count, Integral) or count < 0:
        raise ArgumentError(f"count must be a whole number from 0 up, not {count!r}.")
    check_seed(seed)
    func = with_constants(accept(func), constants)
    chosen = permitted(select(intrinsics), tf32)
    allowed = Relaxations.of_options(tf32, deterministic)
    space = make_space(func, describe(target), rules, chosen, Pins(pins, sample), allowed)
    rng = Random(int(seed))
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
    return kernel_of(
        compile_with_constants(accept(schedule.mod, scheduled=True), describe(target), known)
    )
