"""`tune`: checking what the user asks for, and setting a search up."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from numbers import Integral, Real
from typing import Any

from autosched.analysis import FunctionLike, accept
from autosched.building import RulesLike, check_seed, make_space
from autosched.errors import ArgumentError
from autosched.hardware import TargetLike, describe_local
from autosched.hardware.cpu import usable_processors
from autosched.intrinsics.catalog import IntrinsicsLike, by_name, permitted, select
from autosched.logs import DEFAULT_LOG, LogPath
from autosched.lowering.entry import parameters_of
from autosched.lowering.nests import check_host_calls
from autosched.lowering.nvrtc import require_compiler
from autosched.measure import Measurer
from autosched.measure.given import ask_reference, read_given
from autosched.measure.room import check_room
from autosched.measure.services import Job
from autosched.progress import Progress
from autosched.run import Run, TuningResult

DEFAULT_TIME_LIMIT = 60.0


def tune(
    func: FunctionLike,
    target: TargetLike,
    *,
    time_limit: float | None = None,
    trials: int | None = None,
    seed: int = 0,
    log: LogPath = DEFAULT_LOG,
    inputs: Sequence[Any] | None = None,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    tf32: bool = False,
    rules: RulesLike = None,
    intrinsics: IntrinsicsLike = None,
    **pins: object,
) -> TuningResult:
    """Search for the fastest correct schedule of `func` on this machine's `target`.

    The search ends after `time_limit` seconds or `trials` new trials, whichever is given and
    comes first, after 60 s if neither is, or at Ctrl-C. It resumes from what `log` holds.
    Kernels are timed on `inputs`, in the order of the arguments; those left out are generated.
    `reference` maps the inputs to the written arguments, and `rtol` and `atol` apply to floats.
    Any other keyword pins a decision to a value or a list of them, as in `tma=False`.
    """
    started = time.monotonic()
    _check_budget(time_limit, trials)
    check_seed(seed)
    if time_limit is None and trials is None:
        time_limit = DEFAULT_TIME_LIMIT
    func, hardware = accept(func), describe_local(target)
    chosen = permitted(select(intrinsics), tf32)
    if hardware.is_gpu:
        require_compiler()
    check_host_calls(func.body, hardware)
    parameters = parameters_of(func)
    check_room(func, parameters, hardware)
    given = read_given(parameters, inputs, rtol, atol)
    if reference is not None and not callable(reference):
        raise ArgumentError(
            f"reference must be a function of the inputs, not a {type(reference).__name__}."
        )
    builders = max(1, usable_processors() - hardware.is_gpu)
    job = Job(func, hardware, by_name(chosen), int(seed), tf32)
    # The log is closed after the workers, which may still be adding to it.
    with ExitStack() as last, closing(Measurer(job, builders, given)) as measurer:
        space = make_space(func, hardware, rules, chosen, pins)
        if reference is not None:
            measurer.wait_for_cases()
            read, written = measurer.holder.question()
            measurer.holder.adopt(ask_reference(reference, parameters, read, written, inputs or ()))
        run = last.enter_context(closing(Run(space, measurer, log, int(seed), started)))
        with closing(Progress(space.program, time_limit, trials)) as progress:
            try:
                run.search(time_limit, trials, batch_size=max(8, builders), progress=progress)
                run.time_finalists(time_limit)
            except KeyboardInterrupt:
                if not run.ranking():
                    raise
    return run.result()


def _check_budget(time_limit: object, trials: object) -> None:
    if time_limit is not None and not (
        isinstance(time_limit, Real) and 0 < float(time_limit) < math.inf
    ):
        raise ArgumentError(f"time_limit must be a positive number of seconds, not {time_limit!r}.")
    if trials is not None and not (isinstance(trials, Integral) and int(trials) > 0):
        raise ArgumentError(f"trials must be a positive whole number, not {trials!r}.")
