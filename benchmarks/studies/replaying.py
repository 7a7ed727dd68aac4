"""Searches over recorded measurements, which need no GPU."""

import lzma
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from random import Random

import numpy as np

from autosched.analysis import accept
from autosched.cost_model import BoostedModel, Prior
from autosched.hardware import describe
from autosched.intrinsics.catalog import select
from autosched.logs import Device
from autosched.search import Evolution
from autosched.search.setup import Experience, make_space
from autosched.search.transfer import Library
from autosched.space import Decisions, Trace, mutate
from benchmarks.prior_training import data
from benchmarks.studies.recording import FOLDER

HARDWARE = describe("nvidia/nvidia-h100")
BATCH = 4
_PARENTS = 8


class Recording:
    """Stands in for a space: it has only the candidates that were drawn at random and measured.
    A mutation gives the one whose decisions differ least from those wished for."""

    def __init__(self, name: str) -> None:
        self.path = FOLDER / f"{name}.jsonl.xz"
        log = data.read([self.path])
        (workload,) = log.workloads.values()
        self.space = make_space(accept(workload.function()), HARDWARE, None, select(None))
        recalled = ((self.space.recall(r.trial.decisions), r.trial.latency) for r in log.records)
        pairs = [(trace, latency) for trace, latency in recalled if trace]
        self.traces = [trace for trace, _ in pairs]
        self.latencies = {trace.key: latency for trace, latency in pairs}
        self.best = min(filter(None, self.latencies.values()))
        self._columns: dict[tuple, int] = {}
        rows = [self._places(trace.decisions) for trace in self.traces]
        self._has = np.zeros((len(self._columns), len(rows)), "float32")
        for number, places in enumerate(rows):
            self._has[places, number] = 1

    def sample(self, rng: Random) -> Trace:
        return rng.choice(self.traces)

    def generate(self, wishes: Decisions, rng: Random, avoid=()) -> Trace:
        known = [self._columns[pair] for pair in wishes.items() if pair in self._columns]
        shared = self._has[known].sum(axis=0)
        shared[list(avoid)] = -1
        return self.traces[rng.choice(np.flatnonzero(shared == shared.max()))]

    def _places(self, decisions: Decisions) -> list[int]:
        return [self._columns.setdefault(pair, len(self._columns)) for pair in decisions.items()]


@cache
def recording(name: str) -> Recording:
    return Recording(name)


def random_search(recorded: Recording, seed: int, trials: int) -> list[Trace]:
    return Random(seed).sample(recorded.traces, min(trials, len(recorded.traces)))


def evolution_alone(recorded: Recording, seed: int, trials: int) -> list[Trace]:
    """Mutations of the fastest so far, each of which is measured."""
    rng, tried = Random(seed), random_search(recorded, seed, 2 * _PARENTS)
    numbers = {trace.key: number for number, trace in enumerate(recorded.traces)}
    while len(tried) < min(trials, len(numbers)):
        parents = sorted(tried, key=lambda x: recorded.latencies[x.key] or np.inf)[:_PARENTS]
        for _ in range(min(BATCH, len(numbers) - len(tried))):
            wishes = mutate(rng.choice(parents), rng)
            tried.append(recorded.generate(wishes, rng, [numbers[x.key] for x in tried]))
    return tried


def guided(recorded: Recording, seed: int, trials: int, experience: Experience) -> list[Trace]:
    """The product's own search. It stops early once nothing faster is left."""
    model = BoostedModel(recorded.space, experience.prior, seed)
    evolution, tried = Evolution(recorded, model, seed, effort=0.25), []
    evolution.hint(each for hints in experience.hints.values() for each in hints)
    while len(tried) < trials and (batch := evolution.propose(BATCH)):
        latencies = [recorded.latencies[trace.key] for trace in batch]
        evolution.observe(batch, latencies)
        tried += batch
        if recorded.best in latencies:
            break
    return tried


@cache
def _from_the_suites_log(recorded: Recording) -> Experience:
    """As on a device that has no prior."""
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder, "log.jsonl")).write_bytes(lzma.decompress(data.SUITE.read_bytes()))
        return Library(log, Device.of(HARDWARE)).experience(recorded.space, Prior())


def speeds(recorded: Recording, tried: list[Trace], trials: int) -> np.ndarray:
    """Of the best so far after each trial, as a share of the recording's best."""
    shares = [recorded.best / (recorded.latencies[trace.key] or np.inf) for trace in tried]
    return np.maximum.accumulate((shares + [0] * trials)[:trials])


STRATEGIES: dict[str, Callable[[Recording, int, int], list[Trace]]] = {
    "random": random_search,
    "evolution alone": evolution_alone,
    "with the model": lambda *how: guided(*how, Experience(Prior(), {})),
    "with a log": lambda *how: guided(*how, _from_the_suites_log(how[0])),
    "with the prior": lambda *how: guided(*how, Experience(Prior.shipped(HARDWARE), {})),
}
