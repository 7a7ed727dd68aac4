"""Searching the parts of a function side by side, so that their spaces add and do not multiply."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from math import exp
from random import Random

from autosched.cost_model import CostModel
from autosched.search.evolution import Evolution, Hint
from autosched.space import Decisions, Space, Trace
from autosched.space.trace import Recalled

_FULL_EFFORT_PARTS = 2
_LEAST_EFFORT = 0.05


class _Part:
    def __init__(self, space: Space, evolution: Evolution) -> None:
        self.space, self.evolution = space, evolution
        self.is_used_up = False
        self.standby: Trace | None = None
        """Runs when it has nothing new to try: its fastest, or else its first that did not fail."""
        self.best = float("inf")
        self.proven: set[str] = set()

    def propose(self, count: int) -> list[Trace]:
        if self.is_used_up or not count:
            return []
        traces = self.evolution.propose(count)
        self.is_used_up = not traces
        self.standby = self.standby or next(iter(traces), None)
        return traces

    def observe(self, trace: Trace, latency: float | None) -> None:
        if trace.key not in self.proven:
            self.evolution.observe([trace], [latency])
        if latency is not None:
            self.proven.add(trace.key)
            if latency < self.best:
                self.standby, self.best = trace, latency


class PartSearch:
    """Each part has an evolution of its own. A trial carries a proposal from every one."""

    def __init__(
        self, space: Space, new_model: Callable[[Space], CostModel], seed: int, effort: float = 1
    ) -> None:
        self._space, spaces = space, space.parts()
        effort = max(_LEAST_EFFORT, effort * min(1, _FULL_EFFORT_PARTS / max(len(spaces), 1)))
        self._parts = {
            name: _Part(each, Evolution(each, new_model(each), seed + number, effort))
            for number, (name, each) in enumerate(spaces.items())
        }
        self._pieces: dict[str, dict[str, Trace]] = {}
        self._taken: set[str] = set()
        self._suspects: deque[tuple[str, Trace]] = deque()
        """Pieces of failed trials, which get a second trial in other company."""
        self._suspected: set[tuple[str, str]] = set()

    def exclude(self, keys: Iterable[str]) -> None:
        """Never propose these."""
        self._taken.update(keys)

    def hint(self, part: str, hints: Iterable[Hint]) -> None:
        self._parts[part].evolution.hint(hints)

    def expected_seconds(self, trace: Trace) -> float:
        """Of a trace that was proposed or recalled."""
        pieces = self._pieces[trace.key].items()
        return sum(exp(-self._parts[name].evolution.expected(piece)) for name, piece in pieces)

    def recall(self, key: str, decisions: Decisions) -> Trace | None:
        """An earlier run's trace. Under changed rules its decisions may mean another: then None."""
        wishes = Recalled(decisions)
        made = {n: part.space.generate(wishes, Random(0)) for n, part in self._parts.items()}
        pieces = {name: piece for name, piece in made.items() if piece is not None}
        if (trace := self._space.combine(pieces.values())).key != key:
            return None
        self._pieces[key] = pieces
        for name, piece in pieces.items():
            self._parts[name].evolution.exclude([piece.key])
            self._parts[name].standby = self._parts[name].standby or piece
        return trace

    def propose(self, count: int) -> list[Trace]:
        """The most promising first. An empty list means that the space is used up."""
        while True:
            retried = [self._suspects.popleft() for _ in range(min(count, len(self._suspects)))]
            rows: list[dict[str, Trace]] = [{} for _ in range(count - len(retried))]
            rows += [{name: piece} for name, piece in retried]
            for name, part in self._parts.items():
                vacant = [row for row in rows if name not in row]
                for row, piece in zip(vacant, part.propose(len(vacant)), strict=False):
                    row[name] = piece
            filled = [row for row in rows if row]
            traces = [trace for row in filled or [{}] if (trace := self._complete(row))]
            if traces or not filled:
                return traces

    def best_combination(self) -> Trace | None:
        """Of each part's fastest, unless that has been proposed."""
        timed = all(part.proven for part in self._parts.values())
        return self._complete({}) if timed else None

    def observe(
        self, trace: Trace, latency: float | None, by_part: Mapping[str, float] | None
    ) -> None:
        pieces = self._pieces[trace.key]
        if len(pieces) == 1:
            ((name, piece),) = pieces.items()
            self._parts[name].observe(piece, latency)
        elif latency is None:
            self._blame(pieces)
        else:
            for name, seconds in (by_part or {}).items():
                if name in pieces:
                    self._parts[name].observe(pieces[name], seconds)

    def _blame(self, pieces: Mapping[str, Trace]) -> None:
        """A failure does not say whose it is. A piece is blamed if it is the only one that has
        never worked, or if it fails twice."""
        doubted = [(n, p) for n, p in pieces.items() if p.key not in self._parts[n].proven]
        for name, piece in doubted:
            if len(doubted) == 1 or (name, piece.key) in self._suspected:
                self._parts[name].observe(piece, None)
            else:
                self._suspected.add((name, piece.key))
                self._suspects.append((name, piece))

    def _complete(self, row: Mapping[str, Trace]) -> Trace | None:
        chosen = {name: row.get(name, part.standby) for name, part in self._parts.items()}
        pieces = {name: piece for name, piece in chosen.items() if piece is not None}
        trace = self._space.combine(pieces.values())
        if trace.key in self._taken or len(pieces) < len(chosen):
            return None
        self._taken.add(trace.key)
        self._pieces[trace.key] = pieces
        return trace
