"""Kernels for functions that have no record, from the prior and from similar records."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from tvm import s_tir, tirx

from autosched.analysis.sizes import specialise
from autosched.building.from_record import linked_binary, static_binary, variant_binary
from autosched.building.shapes import Hint, Sizes, anchors_of, cells_of, distance, table_of
from autosched.errors import ScheduleError
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.intrinsics.catalog import trusted
from autosched.rules.forms import UNTUNED
from autosched.runtime.binary import Binary
from autosched.search import PartSearch
from autosched.search.setup import make_search, make_space
from autosched.search.transfer import Library
from autosched.space import Trace
from autosched.steps import Step
from autosched.tir import ir

GUESSES = 4
"""The assembler refuses a few schedules that pass every static check."""
_ROUNDS = 3
"""The best guesses are often alike, and may all be refused."""
_MOST_SPILLING = 5
_ANCHORS, _FEW_ANCHORS = 4, 2
_ANCHOR_EFFORT = 0.4
"""A schedule that serves many sizes gains little from a close fit to one."""


class Guesser(NamedTuple):
    hardware: Hardware
    intrinsics: tuple[Intrinsic, ...]
    library: Library
    effort: float = 1

    def guesses(self, func: tirx.PrimFunc) -> list[Trace]:
        """The first that compiles without spilling is the untuned kernel. None was found wrong."""
        return list(self._proposals(func, rounds=1))

    def _proposals(self, func: tirx.PrimFunc, rounds: int, effort: float = 1) -> Iterator[Trace]:
        """A later round is asked for only if all before it were refused."""
        intrinsics = trusted(self.intrinsics, self.hardware)
        search = self._search(func, intrinsics, effort)
        if not (found := search.propose(GUESSES)):
            raise ScheduleError("The log says that every schedule of the function is wrong.")
        yield from found
        for _ in range(rounds - 1):
            for refused in found:
                search.observe(refused, None, None)
            yield from (found := search.propose(GUESSES))
        # The assembler refuses an asynchronous kernel that spills, but no other.
        plain = tuple(each for each in intrinsics if not each.roles)
        if rounds > 1 and plain != intrinsics:
            yield from self._search(func, plain, effort).propose(GUESSES)

    def _search(
        self, func: tirx.PrimFunc, intrinsics: tuple[Intrinsic, ...], effort: float
    ) -> PartSearch:
        space = make_space(func, self.hardware, None, intrinsics, UNTUNED, self.library.allowed)
        search = make_search(space, 0, self.library.experience(space), effort * self.effort)
        search.exclude(self.library.refuted(func))
        return search

    def static(self, func: tirx.PrimFunc) -> Binary:
        return self._first_that_compiles(
            func, lambda steps: static_binary(func, steps, self.hardware, self.intrinsics)
        )

    def for_sizes(self, func: tirx.PrimFunc, hints: Mapping[str, Hint]) -> Binary:
        cells = cells_of(func, hints)
        anchors = anchors_of(cells, _ANCHORS if _depends_on_sizes(func) else _FEW_ANCHORS)
        binaries = [self._variant(func, at) for at in anchors]

        def nearest(at: Sizes) -> int | None:
            serving = (n for n, binary in enumerate(binaries) if binary.serves(at))
            return min(serving, key=lambda n: distance(anchors[n], at), default=None)

        table = table_of(cells, [nearest(cell.at) for cell in cells])
        return linked_binary(func, binaries, table, self.hardware, self.intrinsics, binaries)

    def _variant(self, func: tirx.PrimFunc, at: Sizes) -> Binary:
        """The first guess that serves other sizes too, if one of the best few does."""
        narrow: list[Binary] = []

        def compiled(steps: list[Step]) -> Binary:
            binary = variant_binary(func, (at, steps), self.hardware, self.intrinsics)
            if not binary.coverage or all(len(x) > 1 for x in binary.coverage.ranges.values()):
                return binary
            narrow.append(binary)
            if len(narrow) < GUESSES:
                raise ScheduleError("It serves one value of a size alone.")
            return narrow[0]

        try:
            return self._first_that_compiles(specialise(func, at), compiled, _ANCHOR_EFFORT)
        except ScheduleError:
            if not narrow:
                raise
            return narrow[0]

    def _first_that_compiles(
        self, func: tirx.PrimFunc, compiled: Callable[[list[Step]], Binary], effort: float = 1
    ) -> Binary:
        """Without spilling, unless a few in a row do: then the one that spills least."""
        refusals, spilling = [], []
        for guess in self._proposals(func, _ROUNDS, effort):
            try:
                binary = compiled(guess.steps)
            except ScheduleError as refusal:
                refusals.append(refusal)
                continue
            if not binary.spills:
                return binary
            spilling.append(binary)
            if len(spilling) == _MOST_SPILLING:
                break
        if not spilling:
            raise refusals[0]
        return min(spilling, key=lambda each: each.spilled)


def _depends_on_sizes(func: tirx.PrimFunc) -> bool:
    """Whether its best schedule does much: that of maps, and of rows of one length, does not."""
    for block in ir.find(func.body, s_tir.SBlock):
        reduced = [x.dom.extent for x in block.iter_vars if x.iter_type == tirx.IterVar.CommReduce]
        spatial = {x.var for x in block.iter_vars if x.iter_type == tirx.IterVar.DataPar}
        is_product = any(not ir.variables(x) >= spatial for x in ir.loads(block.body))
        if reduced and (ir.variables(reduced) or is_product):
            return True
    return False
