"""What the log's records of similar workloads teach a search, or a build that has no record."""

from collections.abc import Iterator, Sequence
from heapq import nsmallest
from math import inf, log
from typing import NamedTuple

from tvm import tirx

from autosched.analysis import accept
from autosched.cost_model import Prior
from autosched.cost_model.features import unlikeness
from autosched.cost_model.prior import Measured
from autosched.errors import AutoschedError
from autosched.logs import (
    Device,
    LogPath,
    Record,
    Workload,
    best_first,
    read_log,
    records_for,
    tuned_workloads,
)
from autosched.logs.files import files_of
from autosched.logs.records import WRONG
from autosched.search import Hint
from autosched.search.setup import Experience
from autosched.space import Decisions, Space
from autosched.steps import fingerprint
from autosched.tir.relaxations import STRICT, Relaxations

_SHORTLIST = 24
_NEIGHBOURS = 6
_RECORDS_EACH = 160
_HINTS_EACH = 3
_ALIKE, _TOO_UNLIKE = 4.0, 12.0
_CREDIT, _CREDIT_THAT_LEADS = 0.1, 10.0


class _Lesson(NamedTuple):
    """One part of a logged workload, with its fastest candidates first."""

    space: Space
    measured: Measured


class Library:
    def __init__(self, log: LogPath, device: Device, allowed: Relaxations = STRICT) -> None:
        self._log, self._device, self.allowed = log, device, allowed
        self._workloads = [
            workload
            for workload, devices in tuned_workloads(log).items()
            if any(each[:2] == device[:2] and not each.is_imported for each in devices)
            and not workload.size_names
        ]
        self._lessons: dict[str, list[_Lesson]] = {}

    def experience(self, space: Space, prior: Prior | None = None) -> Experience:
        prior = Prior.of(space.hardware) if prior is None else prior
        if not self._workloads:
            return Experience(prior, {})
        own = Workload.of(space.func)
        others = (each for each in self._workloads if each.key != own.key)
        shortlist = nsmallest(_SHORTLIST, others, key=lambda each: (_gap(own, each), each.key))
        nearest = sorted(shortlist, key=lambda each: each.family != own.family)[:_NEIGHBOURS]
        lessons = [lesson for each in nearest for lesson in self._lessons_of(each, space)]
        hints: dict[str, list[Hint]] = {}
        useful: dict[int, _Lesson] = {}
        for handle, part in space.parts().items():
            apart = sorted((unlikeness(part, each.space), n) for n, each in enumerate(lessons))
            similar = {n: lessons[n] for distance, n in apart if distance < _TOO_UNLIKE}
            fastest = (x for each in similar.values() for x in _fastest(each, part))
            hints[handle] = [Hint(decisions, _CREDIT) for decisions in fastest]
            if hints[handle] and not prior.layers and apart[0][0] < _ALIKE:
                # With only a roofline to go by, the nearest record is the better first guess.
                hints[handle][0] = hints[handle][0]._replace(credit=_CREDIT_THAT_LEADS)
            useful |= similar
        return Experience(prior.taught(useful.values()), hints)

    def refuted(self, func: tirx.PrimFunc) -> set[str]:
        """The fingerprints of its schedules that gave wrong results on this device."""
        keys = [Workload.of(func).key] if files_of(self._log) else []
        records = read_log(self._log, keys).records
        wrong = (x for x in records if x.device == self._device and x.trial.status == WRONG)
        return {fingerprint(each.trial.steps) for each in wrong}

    def _lessons_of(self, workload: Workload, like: Space) -> list[_Lesson]:
        if workload.key not in self._lessons:
            logged = read_log(self._log, [workload.key]).records
            records = records_for(logged, workload.key, self._device, self.allowed)
            try:
                space = like.of_another(accept(workload.function()))
                self._lessons[workload.key] = list(_lessons(space, records))
            except AutoschedError:  # What cannot be rebuilt teaches nothing, and stops nothing.
                self._lessons[workload.key] = []
        return self._lessons[workload.key]


def _lessons(space: Space, records: Sequence[Record]) -> Iterator[_Lesson]:
    trials = [record.trial for record in best_first(records)]
    half = _RECORDS_EACH // 2
    trials = trials[:half] + trials[half :: 1 + len(trials) // _RECORDS_EACH][:half]
    parts = space.parts()
    for handle, part in parts.items():
        timed = [
            (trial, trial.latency if len(parts) == 1 else (trial.parts or {}).get(handle))
            for trial in trials
        ]
        if len(parts) > 1:
            timed.sort(key=lambda pair: pair[1] or inf)
        traces = ((part.recall(trial.decisions), seconds) for trial, seconds in timed if seconds)
        yield _Lesson(part, [(trace, seconds) for trace, seconds in traces if trace])


def _fastest(lesson: _Lesson, part: Space) -> Iterator[Decisions]:
    """As decisions of the other part, stage for stage."""
    renamed = dict(zip(lesson.space.stage_parts(), part.stage_parts(), strict=False))
    for trace, _ in lesson.measured[:_HINTS_EACH]:
        split = ((*name.partition(".")[::2], value) for name, value in trace.decisions.items())
        yield {f"{renamed[stage]}.{name}": x for stage, name, x in split if stage in renamed}


def _gap(one: Workload, other: Workload) -> float:
    """Between their loops' extents. It is a first guess, which needs neither to be rebuilt."""
    mine, theirs = ({log(max(n or 1, 1)) for n in each.extents} for each in (one, other))
    if not (mine and theirs):
        return inf
    gaps = [min(abs(a - b) for b in y) for x, y in ((mine, theirs), (theirs, mine)) for a in x]
    return sum(gaps) / len(gaps)
