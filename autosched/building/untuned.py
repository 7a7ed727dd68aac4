"""Kernels for functions that have no record, from the prior and from similar records."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from tvm import tirx

from autosched.analysis.sizes import specialise
from autosched.building.from_record import linked_binary, static_binary, variant_binary
from autosched.building.shapes import Hint, Sizes, anchors_of, cells_of, distance, table_of
from autosched.errors import ScheduleError
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.runtime.binary import Binary
from autosched.search.setup import make_search, make_space
from autosched.search.transfer import Library
from autosched.space import Trace
from autosched.steps import Step

GUESSES = 4
"""The assembler refuses a few schedules that pass every static check."""
_ROUNDS = 3
"""The best guesses are often alike, and may all be refused."""
_ANCHORS = 4


class Guesser(NamedTuple):
    hardware: Hardware
    intrinsics: tuple[Intrinsic, ...]
    library: Library

    def guesses(self, func: tirx.PrimFunc) -> list[Trace]:
        """The first that compiles is the untuned kernel. None has been found wrong."""
        return list(self._proposals(func, rounds=1))

    def _proposals(self, func: tirx.PrimFunc, rounds: int) -> Iterator[Trace]:
        """A later round is asked for only if all before it were refused."""
        space = make_space(func, self.hardware, None, self.intrinsics, None, self.library.allowed)
        search = make_search(space, 0, self.library.experience(space))
        search.exclude(self.library.refuted(func))
        if not (found := search.propose(GUESSES)):
            raise ScheduleError("The log says that every schedule of the function is wrong.")
        yield from found
        for _ in range(rounds - 1):
            for refused in found:
                search.observe(refused, None, None)
            yield from (found := search.propose(GUESSES))

    def static(self, func: tirx.PrimFunc) -> Binary:
        return self._first_that_compiles(
            func, lambda steps: static_binary(func, steps, self.hardware, self.intrinsics)
        )

    def for_sizes(self, func: tirx.PrimFunc, hints: Mapping[str, Hint]) -> Binary:
        cells = cells_of(func, hints)
        anchors = anchors_of(cells, _ANCHORS)
        binaries = [self._variant(func, at) for at in anchors]

        def nearest(at: Sizes) -> int | None:
            serving = (n for n, binary in enumerate(binaries) if binary.serves(at))
            return min(serving, key=lambda n: distance(anchors[n], at), default=None)

        table = table_of(cells, [nearest(cell.at) for cell in cells])
        return linked_binary(func, binaries, table, self.hardware, self.intrinsics)

    def _variant(self, func: tirx.PrimFunc, at: Sizes) -> Binary:
        return self._first_that_compiles(
            specialise(func, at),
            lambda steps: variant_binary(func, (at, steps), self.hardware, self.intrinsics),
        )

    def _first_that_compiles(
        self, func: tirx.PrimFunc, compiled: Callable[[list[Step]], Binary]
    ) -> Binary:
        refusals = []
        for guess in self._proposals(func, _ROUNDS):
            try:
                return compiled(guess.steps)
            except ScheduleError as refusal:
                refusals.append(refusal)
        raise refusals[0]
