"""What the report knows of one workload's trials on one device."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random

import tvm
from tvm import s_tir, tirx

from autosched.analysis import Program, accept
from autosched.analysis.work import Work, count_work
from autosched.building.from_record import static_binary
from autosched.cost_model.roofline import roofline, seconds_of
from autosched.errors import AutoschedError
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.intrinsics.catalog import by_name, select
from autosched.logs import Device, LogPath, Trial, Workload
from autosched.logs.reading import by_workload
from autosched.logs.rebuilding import function_at, hardware_for
from autosched.logs.searches import LoggedSearch, searches_on
from autosched.lowering.cache import intrinsics_in
from autosched.search.setup import make_space
from autosched.steps import apply_steps
from autosched.workloads import NAMED

_MOST_ESTIMATES = 300


@dataclass
class Search:
    workload: Workload
    name: str
    device: Device
    logged: LoggedSearch
    number: int = 0
    """Of its section, which all of a workload's sizes share."""
    guesses: list[tuple[float, float]] = field(default_factory=list)
    """Predicted and measured seconds."""
    guessed_by: str = "the cost model, before each trial"
    work: Work = field(default_factory=lambda: Work(0, 0))
    peaks: dict[str, float] = field(default_factory=dict)
    """The device's operations a second, for each dtype that the winner multiplies in."""
    schedule: str = ""
    source: str = ""
    problem: str = ""
    """Why some of the above could not be had."""

    @property
    def seconds(self) -> float:
        """The winner's, or 0."""
        return (self.logged.winner and self.logged.winner.latency) or 0

    @property
    def plotted(self) -> list[Trial]:
        return self.logged.trials or self.logged.finalists

    @property
    def failures(self) -> Counter[tuple[str, str]]:
        """By status and message."""
        every = (*self.logged.trials, *self.logged.finalists)
        return Counter((x.status, str(x.error or "")) for x in every if x.latency is None)

    @property
    def at(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.logged.sizes.items())


def searches_in(log: LogPath, with_source: bool) -> dict[Device, list[Search]]:
    """Numbered from 1, device by device."""
    known = {Workload.of(accept(make())).key: name for name, make in NAMED.items()}
    found: dict[Device, list[Search]] = {}
    for key, contents in by_workload(log):
        workload = contents.workloads.get(key) or Workload(key, key, None)
        # As a model's listing names it. Functions of equal signatures differ in their keys.
        name = known.get(key) or f"{workload.signature.partition('(')[0]}_{key[:8]}"
        for device in contents.devices:
            for logged in searches_on(device, contents):
                found.setdefault(device, []).append(each := Search(workload, name, device, logged))
                _complete(each, with_source)
    numbers: dict[tuple[str, Device], int] = {}
    for searches in found.values():
        searches.sort(key=lambda each: bool(each.at))  # Those of many rows come last.
        for each in searches:
            each.number = numbers.setdefault((each.workload.key, each.device), len(numbers) + 1)
    return found


def _complete(search: Search, with_source: bool) -> None:
    search.guesses = [(x.predicted, x.latency) for x in search.plotted if x.predicted and x.latency]
    try:
        func = function_at(search.workload, search.logged.sizes)
        search.work = Work(*logged) if (logged := search.workload.work) else _work_of(func)
        _add_the_winner(search, func, hardware_for(search.device), with_source)
    except AutoschedError as error:
        search.problem = str(error)


def _work_of(func: tirx.PrimFunc) -> Work:
    """Without a product, every arithmetic operation counts."""
    work = count_work(Program(func))
    with suppress(RuntimeError):
        module = tvm.IRModule({"main": func})
        work = work._replace(flops=work.flops or int(s_tir.analysis.estimate_tir_flops(module)))
    return work


def _add_the_winner(
    search: Search, func: tirx.PrimFunc, hardware: Hardware, with_source: bool
) -> None:
    if (winner := search.logged.winner) is None:
        return
    if not search.guesses:
        search.guesses = list(_estimates(func, hardware, search.plotted))
        search.guessed_by = "the roofline estimate, since the log holds no predictions"
    hertz = 1e9 / (seconds_of(1e9, hardware) - seconds_of(0, hardware))
    known = by_name(())
    for used in intrinsics_in(winner.steps, known):
        alike = (x for x in known.values() if _factor_type(x) == _factor_type(used))
        rate = max([used.rate, *(x.rate for x in alike if x.requires <= hardware.features)])
        search.peaks[_factor_type(used)] = 2 * rate * max(1, search.device.cores) * hertz
    search.schedule = apply_steps(func, winner.steps).mod["main"].script()
    if with_source:
        search.source = static_binary(func, winner.steps, hardware, ()).source


def _factor_type(intrinsic: Intrinsic) -> str:
    return "tf32" if intrinsic.approximate else intrinsic.a.dtype


def _estimates(
    func: tirx.PrimFunc, hardware: Hardware, trials: list[Trial]
) -> Iterator[tuple[float, float]]:
    """For the trials whose decisions today's rules can still take."""
    timed = [trial for trial in trials if trial.latency and trial.decisions]
    space = make_space(func, hardware, None, select(None))
    for trial in timed[:: len(timed) // _MOST_ESTIMATES + 1]:
        trace = space.generate(trial.decisions, Random(0))
        if trace and trial.latency and trial.decisions.items() <= trace.decisions.items():
            cycles = sum(roofline(usage, hardware).cycles for usage in trace.usages.values())
            yield seconds_of(cycles, hardware), trial.latency
