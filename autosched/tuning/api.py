"""`tune`: checking what the user asks for, and setting a search up."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from numbers import Integral, Real
from typing import Any

from autosched.analysis import FunctionLike, accept
from autosched.analysis.constants import ConstantsLike, with_constants
from autosched.building.shapes import ShapesLike, ShapesOfEach, read_shapes
from autosched.errors import ArgumentError, AutoschedError
from autosched.hardware import TargetLike, describe_local
from autosched.intrinsics.catalog import IntrinsicsLike, check_portable, permitted, select
from autosched.logs import DEFAULT_LOG, LogPath, Workload
from autosched.lowering.cuda.nvrtc import require_compiler
from autosched.measure import WorkersLost
from autosched.measure.distributed.cluster import pool_on
from autosched.search.setup import RulesLike, check_seed
from autosched.space.pins import Pins
from autosched.tir.relaxations import Relaxations
from autosched.tuning.dynamic import tune_for_sizes
from autosched.tuning.scheduler import Budget
from autosched.tuning.session import Options, Session, Task

LONGEST_BY_DEFAULT = 60.0
"""Seconds for each workload."""

Weighted = Sequence[FunctionLike | tuple[FunctionLike, float]]


class OfOneModel(list[tuple[FunctionLike, float]]):
    """Kernels that run one after another, each with its number of launches."""


def tune(
    func: FunctionLike | Weighted,
    target: TargetLike,
    *,
    time_limit: float | None = None,
    trials: int | None = None,
    shapes: ShapesLike = None,
    seed: int = 0,
    log: LogPath = DEFAULT_LOG,
    inputs: Sequence[Any] | None = None,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    tf32: bool = False,
    deterministic: bool = True,
    rules: RulesLike = None,
    intrinsics: IntrinsicsLike = None,
    constants: ConstantsLike = None,
    cluster: str | int | Sequence[int] | None = None,
    **pins: object,
) -> Any:
    """Search for the fastest correct schedule of `func` on `target`.

    The search ends after `time_limit` seconds or `trials` new trials, whichever is given and
    comes first; with neither, once it has converged; or at Ctrl-C. It resumes from what `log`
    holds, and returns a `TuningResult`. A list of functions, or of pairs of a function and its
    weight, shares the budget and gives a list of results.
    `shapes` gives each symbolic size a range, as in `{"m": (1, 4096)}`, or a list of likely values.
    Kernels are timed on `inputs`, in the order of the arguments; those left out are generated.
    `reference` maps the inputs to the written arguments, and `rtol` and `atol` apply to floats.
    `deterministic=False` lets a kernel add floats by atomics, so that runs may differ.
    `constants` names arguments that never change; packing those is not timed.
    All of this machine's GPUs of one model are used; or with `cluster`, which is "auto" or an
    address such as "ray://head:10001", the nodes of a Ray cluster.
    Any other keyword pins a decision to a value or a list of them, as in `tma=False`. So does
    `cluster` with numbers, which count the blocks in a GPU's cluster.
    """
    started = time.monotonic()
    check_budget(time_limit, trials)
    check_seed(seed)
    if isinstance(cluster, int | list | tuple | range) and not isinstance(cluster, bool):
        pins["cluster"], cluster = cluster, None
    is_list = isinstance(func, list | tuple)
    is_model = isinstance(shapes, ShapesOfEach)
    listed = _read_list(func, is_model) if is_list else [Task(accept(func, symbolic=True))]
    listed = [task._replace(func=with_constants(task.func, constants)) for task in listed]
    ranges = shapes.listed if isinstance(shapes, ShapesOfEach) else [] if is_list else [shapes]
    hints = [
        x for task, own in zip(listed, ranges, strict=False) if (x := read_shapes(task.func, own))
    ]
    allowed = Relaxations.of_options(tf32, deterministic)
    chosen = permitted(select(intrinsics), tf32)
    check_portable(chosen)
    pinned = Pins(pins, tune)
    if reference is not None and not callable(reference):
        raise ArgumentError(
            f"reference must be a function of the inputs, not a {type(reference).__name__}."
        )
    if is_list and not (inputs is None and reference is None and (shapes is None or is_model)):
        raise ArgumentError("inputs, reference and shapes belong to one function, not to a list.")
    if hints and inputs is not None:
        raise ArgumentError("inputs have one size, so they cannot be given with shapes.")
    is_open = time_limit is None and trials is None
    budget = Budget(started, LONGEST_BY_DEFAULT if is_open else time_limit, trials, is_open)
    with nullcontext() if cluster is None else pool_on(cluster, target) as pool:
        hardware = pool.hardware if pool else describe_local(target)
        if hardware.is_gpu and not pool:
            require_compiler()
        given = rtol, atol, inputs, reference
        options = Options(
            hardware, log, int(seed), allowed, rules, chosen, pinned, *given, pool,
            is_model=isinstance(func, OfOneModel),
        )  # fmt: skip
        if hints:
            deliver = partial(_delivered, listed=listed, is_list=is_list)
            return tune_for_sizes(listed, hints, options, budget, deliver)
        return _tune_listed(listed, is_list, options, budget)


def _tune_listed(listed: list[Task], is_list: bool, options: Options, budget: Budget) -> Any:
    keys = [Workload.of(task.func).key for task in listed]
    tasks: dict[str, Task] = {}
    for key, task in zip(keys, listed, strict=True):
        first = tasks.get(key, task._replace(weight=0))
        tasks[key] = first._replace(weight=(first.weight or 0) + (task.weight or 0))
    if budget.trials and budget.trials < len(tasks):
        raise ArgumentError(f"trials is {budget.trials}, but {len(tasks)} workloads need one each.")
    if budget.until_converged:
        budget = budget._replace(seconds=LONGEST_BY_DEFAULT * len(tasks))

    def blaming(task: Task) -> AbstractContextManager[None]:
        number = next(n for n, each in enumerate(listed) if each.func is task.func)
        return _naming(number, task.func) if is_list else nullcontext()

    session = Session(list(tasks.values()), options, budget, blaming)

    def results() -> Any:
        runs = dict(zip(tasks, session.runs, strict=True))
        found: list[Any] = []
        for key, task in zip(keys, listed, strict=True):
            try:
                error = session.errors.get(runs[key])
                if error and not (isinstance(error, WorkersLost) and runs[key].ranking()):
                    raise error
                found.append(runs[key].result(task.func))
            except AutoschedError as error:
                found.append(error)
        return _delivered(found, listed, is_list)

    with session.started(salvage=results):
        try:
            session.search()
        except KeyboardInterrupt:
            if not session.has_results:
                raise
    return results()


def _delivered(results: list[Any], listed: list[Task], is_list: bool) -> Any:
    """Given each function's result, or else its error."""
    failed = {n: each for n, each in enumerate(results) if isinstance(each, AutoschedError)}
    for number, failure in failed.items():
        if is_list:
            comfort = "The others were tuned, and are in the log."
            raise _of_a_list(failed, listed[number].func, comfort) from failure
        raise failure
    return results if is_list else results[0]


def _read_list(entries: Weighted, symbolic: bool) -> list[Task]:
    if not entries:
        raise ArgumentError("The list of functions is empty.")
    tasks = []
    for number, entry in enumerate(entries):
        is_pair = isinstance(entry, tuple | list) and len(entry) == 2
        func, weight = entry if is_pair else (entry, 1)
        with _naming(number):
            if not (isinstance(weight, Real) and 0 < float(weight) < math.inf):
                raise ArgumentError(f"A weight must be a positive number, not {weight!r}.")
            tasks.append(Task(accept(func, symbolic=symbolic), float(weight)))
    return tasks


@contextmanager
def _naming(number: int, func: object = None) -> Iterator[None]:
    try:
        yield
    except AutoschedError as error:
        raise _of_a_list({number: error}, func) from error


def _of_a_list(errors: dict[int, AutoschedError], func: Any, comfort: str = "") -> AutoschedError:
    """It tells of the first, whose function that is."""
    number, first = next(iter(errors.items()))
    name = (
        f" ({func.attrs.get('global_symbol', 'main')}: {Workload.of(func).signature})"
        if func
        else ""
    )
    error = type(first)(f"Workload {number} of the list{name}: {first} {comfort}".strip())
    error.by_workload = errors
    return error


def check_budget(time_limit: object, trials: object) -> None:
    if time_limit is not None and not (
        isinstance(time_limit, Real) and 0 < float(time_limit) < math.inf
    ):
        raise ArgumentError(f"time_limit must be a positive number of seconds, not {time_limit!r}.")
    if trials is not None and not (isinstance(trials, Integral) and int(trials) > 0):
        raise ArgumentError(f"trials must be a positive whole number, not {trials!r}.")
