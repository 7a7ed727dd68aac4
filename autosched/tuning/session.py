"""What the searches of one call share, from starting its workers to closing its log."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from tvm import tirx

from autosched.analysis import Program
from autosched.analysis.work import count_work
from autosched.building.untuned import Guesser
from autosched.errors import AutoschedError, LogError
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.intrinsics.catalog import by_name
from autosched.logs import Device, LogPath, LogWriter, Workload, read_log
from autosched.logs.journal import Journal
from autosched.logs.ranking import imported_seeds
from autosched.lowering.host.entry import parameters_of
from autosched.lowering.nests import check_host_calls
from autosched.measure import DevicePool, DistributedMeasurer, LocalMeasurer, Measurer, local_pool
from autosched.measure.apart import is_worth_workers, workers_for_calls
from autosched.measure.given import ask_reference, read_given
from autosched.measure.room import check_room
from autosched.measure.services import Job
from autosched.search.setup import RulesLike, make_search, make_space
from autosched.search.transfer import Library
from autosched.space import Space
from autosched.space.pins import Pins
from autosched.tir.relaxations import Relaxations
from autosched.tuning.progress import Progress
from autosched.tuning.scheduler import Budget, TaskScheduler, weighted_bytes
from autosched.tuning.task import Ledger, Subject, TaskSearch

_SECONDS_FOR_FULL_EFFORT = 8
_LEAST_EFFORT = 0.25


@dataclass(frozen=True)
class Options:
    hardware: Hardware
    log: LogPath
    seed: int
    allowed: Relaxations
    rules: RulesLike
    intrinsics: tuple[Intrinsic, ...]
    pins: Pins
    rtol: float | None = None
    atol: float | None = None
    inputs: Sequence[Any] | None = None
    reference: Callable[..., Any] | None = None
    cluster: DevicePool | None = None
    is_model: bool = False


class Task(NamedTuple):
    func: tirx.PrimFunc
    weight: float | None = 1
    symbolic: tirx.PrimFunc | None = None
    sizes: Mapping[str, int] | None = None
    """At which `symbolic` is `func`. Its candidates are then built for any size."""


class Session:
    """Leaving it ends every worker, and raises a LogError if records could not be written."""

    def __init__(
        self,
        tasks: Sequence[Task],
        options: Options,
        budget: Budget,
        blaming: Callable[[Task], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        """`blaming` surrounds the work on one task, to name it in an error."""
        self._blaming = blaming
        self._tasks, self.options, self._budget = tasks, options, budget
        self._givens = []
        room = options.cluster.room() if options.cluster else None
        for task in tasks:
            with blaming(task):
                check_host_calls(task.func.body, options.hardware)
                parameters = parameters_of(task.func)
                check_room(task.func, parameters, options.hardware, room)
            self._givens.append(read_given(parameters, options.inputs, options.rtol, options.atol))
        self.runs: list[TaskSearch] = []
        self.errors: dict[TaskSearch, AutoschedError] = {}
        self._measurers: list[Measurer] = []

    @contextmanager
    def started(self, salvage: Callable[[], object]) -> Iterator[None]:
        """`salvage` gives the result that a LogError carries."""
        # The log is closed after the workers, which may still be adding to it.
        with ExitStack() as last, ExitStack() as workers:
            self.pool = self.options.cluster or local_pool(self.options.hardware)
            workers.callback(self._end_workers)
            self._prepare(last, workers, salvage)
            yield

    def search(self, with_finalists: bool = True) -> None:
        weights = {run: task.weight for run, task in zip(self.runs, self._tasks, strict=True)}
        scheduler = TaskScheduler(weights, self._budget, self.pool.builders)
        self.errors = scheduler.errors
        scheduler.run(with_finalists)

    def measurer_for(self, task: Task, given: Any = None) -> Measurer:
        options = self.options
        known = by_name(options.intrinsics)
        job = Job(
            task.func,
            options.hardware,
            known,
            options.seed,
            options.allowed,
            task.symbolic,
            task.sizes,
            in_a_row=options.is_model and options.hardware.is_gpu and task.symbolic is None,
        )
        if isinstance(self.pool, DevicePool):
            self._measurers.append(DistributedMeasurer(job, self.pool, given))
        else:
            self._measurers.append(LocalMeasurer(job, self.pool, given))
        return self._measurers[-1]

    def _prepare(self, last: ExitStack, workers: ExitStack, salvage: Callable[[], object]) -> None:
        options, budget = self.options, self._budget
        measurers = list(map(self.measurer_for, self._tasks, self._givens))
        if options.reference is None:
            measurers[0].wake()
        spaces = list(map(self._space_of, self._tasks))
        for task, measurer in zip(self._tasks, measurers, strict=True):
            if options.reference is not None:
                self._adopt_reference(options.reference, task.func, measurer)
        device = Device.of(options.hardware)
        workloads = [Workload.of(task.symbolic or task.func) for task in self._tasks]
        inputs = self._givens[0].inputs
        if inputs and count_work(program := Program(self._tasks[0].func)).is_bound:
            work = count_work(program, inputs)
            workloads[0] = replace(workloads[0], work=None if work.is_bound else work[:2])
        log = read_log(options.log, [each.key for each in workloads])
        library = Library(options.log, device, options.allowed)
        writer = LogWriter(options.log, device)
        writer.append(*{each.key: each for each in workloads}.values())
        self.journal = Journal(writer)
        last.callback(self._close_journal, salvage)
        alone = spaces[0].program if len(spaces) == 1 else None
        progress = Progress(alone, budget.seconds, budget.trials, inputs)
        last.enter_context(closing(progress))
        ledger = Ledger(self.journal, device, budget.started, progress.add, threading.Lock())
        guessings = self._guessings(Guesser(options.hardware, options.intrinsics, library), workers)
        for task, space, workload, measurer, guessing in zip(
            self._tasks, spaces, workloads, measurers, guessings, strict=True
        ):
            mine = workload.key, device, task.sizes
            known = [r for r in log.records if (r.workload, r.device, r.trial.sizes) == mine]
            search = make_search(space, options.seed, library.experience(space), self._effort())
            seeds = [] if options.pins.names else imported_seeds(log.records, workload.key, device)
            subject = Subject(workload.key, known, task.sizes, seeds)
            self.runs.append(TaskSearch(space, search, measurer, subject, ledger, guessing))

    def _space_of(self, task: Task) -> Space:
        options = self.options
        with self._blaming(task):
            return make_space(
                task.func,
                options.hardware,
                options.rules,
                options.intrinsics,
                options.pins,
                options.allowed,
            )

    def _guessings(self, guesser: Guesser, workers: ExitStack) -> list[Any]:
        """For each task, how to find what `build` gives, unless its search starts with that."""
        options, tasks = self.options, self._tasks
        is_own = options.rules is not None or options.pins.names or tasks[0].symbolic is not None
        if is_own:
            return [None] * len(tasks)
        # Workers would disturb the times of a CPU's kernels.
        if not (options.hardware.is_gpu and is_worth_workers(len(tasks))):
            is_same = options.seed == 0 and self._effort() == 1
            return [None if is_same else partial(guesser.guesses, task.func) for task in tasks]
        tree = None if isinstance(self.pool, DevicePool) else self.pool.tree
        submit = workers.enter_context(workers_for_calls(tree))
        sizes = [
            weighted_bytes(task.weight, x) for task, x in zip(tasks, self._measurers, strict=True)
        ]
        order = sorted(range(len(tasks)), key=lambda n: -sizes[n])
        futures = {n: submit(guesser.guesses, tasks[n].func) for n in order}
        return [futures[n] for n in range(len(tasks))]

    def _effort(self) -> float:
        """One thread proposes for a whole list, and must leave time to measure."""
        count, seconds = len(self._tasks), self._budget.seconds
        if count == 1 or seconds is None:
            return 1
        return max(_LEAST_EFFORT, min(1, seconds / count / _SECONDS_FOR_FULL_EFFORT))

    def _adopt_reference(
        self, reference: Callable[..., Any], func: tirx.PrimFunc, measurer: Measurer
    ) -> None:
        read, written = measurer.question()
        given = self.options.inputs or ()
        measurer.adopt(ask_reference(reference, parameters_of(func), read, written, given))

    def _end_workers(self) -> None:
        self.pool.close()
        for measurer in self._measurers:
            measurer.close()

    def _close_journal(self, salvage: Callable[[], object]) -> None:
        try:
            self.journal.close()
        except LogError as error:
            error.result = salvage() if self.has_results else None
            raise

    @property
    def has_results(self) -> bool:
        return len(self.runs) == len(self._tasks) and all(run.ranking() for run in self.runs)
