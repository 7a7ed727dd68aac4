"""One stage while the rules work on it: its loops as plain data, and the steps so far."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from math import prod
from typing import Any, Protocol, TypeVar

from autosched.analysis import Contraction, Program, Stage
from autosched.analysis.chain import Chain
from autosched.analysis.costs import count_calls
from autosched.analysis.crossing import Crossing
from autosched.analysis.followers import with_followers
from autosched.analysis.fusion import Fusion
from autosched.analysis.independence import Independence, find_independence
from autosched.analysis.indexed import IndexedGroup
from autosched.analysis.prologues import Prologue
from autosched.analysis.recurrence import Recurrence
from autosched.analysis.results import ResultLayout, find_result_layout
from autosched.analysis.streams import Walk
from autosched.analysis.sweep import Sweep
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.rules.estimate import ResourceEstimate
from autosched.rules.tiles import Tiling
from autosched.steps import Step
from autosched.tir import ir
from autosched.tir.relaxations import STRICT, Relaxations

Kept = TypeVar("Kept")
Option = TypeVar("Option", bound=int | str | bool)


class Infeasible(Exception):
    """The decisions so far lead nowhere; the space tries others."""


class Chooser(Protocol):
    decisions: dict[str, Any]

    def __call__(
        self, name: str, options: Sequence[Option], likely: Sequence[Option]
    ) -> Option: ...

    def unless_pinned(self, name: str) -> bool: ...

    def is_pinned(self, name: str) -> bool: ...


@dataclass(eq=False)
class Loop:
    number: int
    extent: int
    reduction: bool
    kind: str = "serial"
    """Or "parallel", "vectorized", "unrolled", or the thread axis that it is bound to."""


@dataclass(frozen=True)
class StageContext:
    """What is known about a stage before any decision."""

    program: Program
    stage: Stage
    handles: dict[str, str]
    """Of every block, by its name."""
    fusion: Fusion | None
    """What its kernel computes if it is tiled."""
    sweeps: tuple[Sweep, ...]
    """Those that start with it, each one stage longer than the last."""
    hardware: Hardware
    intrinsics: tuple[Intrinsic, ...]
    indexed: IndexedGroup | None = None
    """The scatter or the sort whose first stage it is, if the target has kernels for those."""
    chain: Chain | None = None
    """The one that starts with it, if the intrinsics can run it."""
    followers: tuple[Stage, ...] = ()
    """If it is a recurrence: the elementwise stages that its kernel can compute too."""
    crossings: tuple[Crossing, ...] = ()
    """The reductions down the rows of its longest sweep."""
    prologue: Prologue | None = None
    """The sweep before it that each block of its kernel is to run."""
    is_repeated: bool = False
    """Whether its sweep goes on into products, and runs again for each row of their weights."""

    @property
    def handle(self) -> str:
        return self.handles[self.stage.name]

    @cached_property
    def epilogue(self) -> dict[str, Stage]:
        """The other stages of that kernel, by handle."""
        stages = list(self.fusion.group.members)[1:] if self.fusion else []
        return {self.handles[stage.name]: stage for stage in stages}

    @property
    def contraction(self) -> Contraction | None:
        return self.fusion.contraction if self.fusion else self.program.contraction(self.stage)

    def remembered(self, key: Hashable, make: Callable[[], Kept]) -> Kept:
        """For what many of its drafts would work out alike."""
        if key not in self._memory:
            self._memory[key] = make()
        kept: Kept = self._memory[key]
        return kept

    @cached_property
    def _memory(self) -> dict[Hashable, Any]:
        return {}

    @cached_property
    def walks(self) -> dict[int, Walk]:
        """The sweeps worth trying, by their length: the longest, and those that end before a
        stage which would tie a row to one team."""
        cuts = [
            sweep
            for sweep, longer in pairwise(self.sweeps)
            if longer.is_wide(longer.members[-1])
            and (longer.members[-1].stage.reduces or not longer.may_be_split)
        ]
        return {
            len(x.members): Walk(x, x.private(self.program)) for x in (*cuts, *self.sweeps[-1:])
        }

    @cached_property
    def recurrence(self) -> Recurrence | None:
        return with_followers(self.program, self.stage, self.followers)

    @cached_property
    def independence(self) -> Independence:
        return find_independence(self.program.nests[self.program.position[self.stage]])

    @cached_property
    def traffic(self) -> tuple[int, int]:
        """The bytes that the stage must load, and store."""
        reads, writes = self.stage.reads, self.stage.writes
        touched = partial(self.program.bytes_touched, self.stage)
        return sum(map(touched, reads - writes)), sum(map(touched, writes))

    def epilogue_operations(self, quick: bool = False) -> int:
        """Roughly, for each element."""

        def count() -> int:
            products = self.fusion.contractions if self.fusion else {}
            values = [x.store.value for x in self.epilogue.values() if x not in products]
            return 1 + len(ir.loads(values)) + count_calls(values, quick)

        return self.remembered(("epilogue", quick), count)

    @cached_property
    def result_layout(self) -> ResultLayout | None:
        return find_result_layout(self.fusion.group) if self.fusion else None

    def is_stored_turned(self, flipped: bool) -> bool:
        """Whether the result's memory runs down the rows of its tiles."""
        layout = self.result_layout
        return layout is not None and layout.along_rows != flipped and layout.interleave == 1

    @cached_property
    def result_box_dimensions(self) -> int:
        if self.fusion and self.fusion.group.guarded and self.fusion.sparsity:
            return self.fusion.sparsity.boxes[2]
        return self.fusion.group.box_dimensions if self.fusion else 0


class Draft:
    """Transformations are named after TVM's schedule primitives, and only recorded here."""

    def __init__(
        self, context: StageContext, chooser: Chooser, allowed: Relaxations = STRICT
    ) -> None:
        self.context = context
        self.allowed = allowed
        """A rule that makes use of one says so in `usage`."""
        self.stage, self.hardware, self.block = context.stage, context.hardware, context.handle
        self.loops: list[Loop] = []
        """Around the stage's block, outermost first."""
        self.steps: list[Step] = []
        self.tiling: Tiling | None = None
        self.absorbed: list[str] = []
        """The handles of the later stages that its kernel computes too."""
        self.usage = _serial_usage(context)
        self.predicated = False
        """Whether a split left a remainder."""
        self._chooser = chooser
        self._numbered = 0
        self._unlisted = True
        self.loops = [self._new_loop(axis.extent, axis.reduction) for axis in self.stage.axes]

    @property
    def contraction(self) -> Contraction | None:
        return self.context.contraction

    def choose(self, name: str, options: Sequence[Option], likely: Sequence[Option] = ()) -> Option:
        """One decision of the search. List numbers in order, so that mutations can step.

        Random sampling favours the `likely` options.
        """
        if not options:
            raise Infeasible(f"no value of {name} fits")
        return self._chooser(f"{self.block}.{name}", options, likely)

    def choose_once(self, name: str) -> bool:
        """True or False. If an earlier rule decided it before declining, that value stands."""
        decided = self._chooser.decisions.get(f"{self.block}.{name}")
        return self.choose(name, [False, True]) if decided is None else bool(decided)

    def unless_pinned(self, name: str) -> bool:
        """A switch that the search leaves on."""
        return self._chooser.unless_pinned(f"{self.block}.{name}")

    def is_pinned(self, name: str) -> bool:
        """Then a rule also offers the values that it would spare the search."""
        return self._chooser.is_pinned(f"{self.block}.{name}")

    def split(self, loop: Loop, *inner: int) -> list[Loop]:
        """Into an outer loop and loops of the given extents; a remainder is predicated."""
        extents = (-(-loop.extent // prod(inner)), *inner)
        self.predicated |= prod(extents) != loop.extent
        parts = [self._new_loop(extent, loop.reduction) for extent in extents]
        self.record("split", loop.number, [None, *inner])
        at = self.loops.index(loop)
        self.loops[at : at + 1] = parts
        return parts

    def fuse(self, *loops: Loop) -> Loop:
        if len(loops) == 1:
            return loops[0]
        fused = self._new_loop(prod(loop.extent for loop in loops), loops[0].reduction)
        self.record("fuse", [loop.number for loop in loops])
        at = self.loops.index(loops[0])
        self.loops[at : at + len(loops)] = [fused]
        return fused

    def reorder(self, *loops: Loop) -> None:
        ordered = iter(loops)
        result = [next(ordered) if loop in loops else loop for loop in self.loops]
        if result != self.loops:
            self.record("reorder", [loop.number for loop in loops])
            self.loops = result

    def bind(self, loop: Loop, thread_axis: str) -> None:
        self.record("bind", loop.number, thread_axis)
        loop.kind = thread_axis

    def parallel(self, loop: Loop) -> None:
        self.record("parallel", loop.number)
        loop.kind = "parallel"

    def vectorize(self, loop: Loop) -> None:
        self.record("vectorize", loop.number)
        loop.kind = "vectorized"

    def unroll(self, loop: Loop) -> None:
        self.record("unroll", loop.number)
        loop.kind = "unrolled"

    def annotate(self, place: Loop | str, notes: Mapping[str, int | str]) -> None:
        """A loop, or a block by its handle."""
        self.record("annotate", place.number if isinstance(place, Loop) else place, dict(notes))

    def record(self, verb: str, *arguments: Any) -> None:
        """Add any step that logs know."""
        if self._unlisted:
            self.steps.append(["loops", self.block])
            self._unlisted = False
        self.steps.append([verb, *arguments])

    def rewrite(self, step: Step, loops: Sequence[tuple[int, bool]]) -> list[Loop]:
        """Add a step that gives the block new loops, each an extent and whether it reduces."""
        self.steps.append(step)
        self._numbered, self._unlisted = 0, True
        self.loops = [self._new_loop(*loop) for loop in loops]
        return list(self.loops)

    def turn_to(self, block: str, extents: Sequence[int]) -> list[Loop]:
        """Go on with another block of this stage, whose loops are spatial."""
        self.record("loops", block)
        self._numbered = 0
        self.loops = [self._new_loop(extent, False) for extent in extents]
        return list(self.loops)

    def distribute(self, blocks: int, threads: int = 1) -> None:
        """Tally an untiled stage's work as shared among blocks."""
        usage = self.usage
        share = usage.blocks / blocks
        usage.math_cycles *= share / min(threads, self.hardware.lanes)
        usage.move_cycles *= share / min(threads, self.hardware.lanes)
        usage.loaded_bytes *= share
        usage.stored_bytes *= share
        usage.blocks, usage.threads = blocks, threads

    def _new_loop(self, extent: int, reduction: bool) -> Loop:
        self._numbered += 1
        return Loop(self._numbered - 1, extent, reduction)


def powers_up_to(most: int) -> list[int]:
    """Of two, as the options of a decision. 1 is always among them."""
    return [1 << n for n in range(max(1, most).bit_length())]


def _serial_usage(context: StageContext) -> ResourceEstimate:
    stage = context.stage
    loaded, stored = context.traffic
    return ResourceEstimate(
        math_cycles=stage.iterations,
        move_cycles=stage.iterations * len(stage.reads),
        loaded_bytes=loaded,
        stored_bytes=stored,
    )
