"""The records of the tile IR. Their leaves are TVM expressions.

A tile is a window on a buffer of [batch, row, column] that never exists whole. The buffer's scope
says where the tile lives; accumulators and the results of maps and reductions live in registers.
What a tile has beyond an axis's extent is padding, on which no operation runs.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tvm import tirx
from tvm.ir import Var

from autosched.analysis import Axis
from autosched.errors import ScheduleError
from autosched.intrinsics import Intrinsic
from autosched.steps import marks
from autosched.tir import ir


@dataclass(frozen=True)
class TileOp:
    """A statement that runs once for each element of a tile."""

    name: str
    axes: tuple[Axis, ...]
    """The batch, row and column of the whole buffer, in terms of which `body` is written."""
    origin: tuple[ir.Expr, ...]
    """The tile's corner."""
    rows: int
    columns: int
    body: ir.Stmt
    marks: Mapping[str, Any]

    @property
    def width(self) -> int:
        """Consecutive elements that a thread takes at once."""
        return int(self.marks.get(marks.VECTOR, 1))

    @property
    def segment(self) -> int:
        """How many columns of the accumulators each of its own stands for."""
        return int(self.marks.get(marks.SEGMENT, 1))

    def at(self, row: ir.Expr, column: ir.Expr) -> dict[Var, ir.Expr]:
        """The axes at a place in the tile."""
        places = zip(self.axes, self.origin, (0, row, column), strict=True)
        return {axis.var: corner + offset for axis, corner, offset in places}

    def box(self, first: ir.Expr, rows: int) -> dict[Var, tuple[ir.Expr, ir.Expr]]:
        """The first and the last row and column, in so many rows of the tile."""
        low, high = self.at(first, 0), self.at(first + (rows - 1), self.columns - 1)
        return {axis.var: (low[axis.var], high[axis.var]) for axis in self.axes[1:]}


class Load(TileOp):
    """Fills an operand's tile from global memory: `tile[axes] = expression`."""


class Map(TileOp):
    """Gives each element of a tile in registers a value: `tile[axes] = expression`. A tile of one
    column has a value for each row."""


class Scale(TileOp):
    """A factor for each element of an accumulator. Its `body` is that expression."""


class Store(TileOp):
    """Writes expressions of the tiles to global memory, perhaps under one condition."""


@dataclass(frozen=True)
class Reduce(TileOp):
    """Folds each segment of a row. Its `body` is one step, which updates all results at once."""

    within: Axis
    """The step's place in its segment. What lies past its extent is padding."""
    inits: tuple[ir.Expr, ...]
    """None, if the loop around it carries the results."""
    first: ir.Expr = 0
    """Then, the place at which an iteration's steps start."""

    @property
    def results(self) -> list[ir.Buffer]:
        return [store.buffer for store in tirx.stmt_list(self.body)]


@dataclass(frozen=True)
class Dot:
    """sums += a × b, on a grid of warps or warpgroups, each with a grid of intrinsic tiles."""

    intrinsic: Intrinsic
    sums: ir.Buffer
    origin: tuple[ir.Expr, ...]
    """The corner of the accumulator's tile."""
    operands: tuple[Load | Map, ...]
    """What defines a, b and any further inputs of the intrinsic."""
    transposed: tuple[bool, ...]
    groups: tuple[int, int]
    repeats: tuple[int, int]
    steps: int
    """Intrinsic tiles along K."""
    last_steps: int
    """Those of the last iteration that hold more than padding."""
    unroll: int
    iteration: Var
    """The variable of the loop around it."""
    scales: tuple[Scale, ...] = ()
    """The steps make so many equal runs, and each run's product is multiplied by its own."""
    afresh: bool = False
    """Whether each iteration starts from zero."""
    recoding: tuple[int, ...] = ()
    """For each code of a pair of positions in its tile, the one that the intrinsic takes."""

    def tile_depth(self, number: int) -> int:
        """Of an operand's tile, in that one's own elements."""
        given, dtype = (
            self.intrinsic.inputs[number],
            ir.element_type(self.operands[number].body.buffer),
        )
        return self.steps * given.depth // given.in_word(dtype)

    def strip(self, axis: int) -> int:
        """Rows or columns of one group's accumulator."""
        return self.repeats[axis] * self.intrinsic.shape[axis]

    def extent(self, axis: int) -> int:
        """Rows or columns of the block's."""
        return self.groups[axis] * self.strip(axis)

    @property
    def depth(self) -> int:
        return self.steps * self.intrinsic.shape[2]


@dataclass(frozen=True)
class Loop:
    """Streams tiles along one axis. It carries the accumulators of its dots, which start from zero,
    and the results of its reductions."""

    var: Var
    extent: int
    body: tuple[Load | Dot | Map | Reduce | Store, ...]
    stages: int = 1
    """How many tiles of each load are held at once."""
    prefetch: bool = False
    interleave: bool = False
    overlap: bool = False
    ping_pong: bool = False
    quick: bool = False
    part: Axis | None = None
    """Blocks that differ only in this share the iterations out."""
    skips: bool = False
    """Whether a tile runs only the iterations whose terms may count."""
    count: Var | None = None
    """Their number, once the lowering has worked it out."""

    @property
    def iterations(self) -> Any:
        return self.extent if self.count is None else self.count

    @property
    def dots(self) -> list[Dot]:
        return [op for op in self.body if isinstance(op, Dot)]

    @property
    def firsts(self) -> list[Dot]:
        """Of a chain: the dots that give its scores."""
        return [x for x in self.dots if x.afresh and isinstance(x.operands[0], Load)]

    @property
    def seconds(self) -> list[Dot]:
        """Those that sum its weights along their rows, over all iterations."""
        return [x for x in self.dots if not x.afresh]

    @property
    def crossings(self) -> list[Dot]:
        """Those that sum an iteration's weights down their rows, for a store to add up."""
        return [x for x in self.dots if x.afresh and isinstance(x.operands[0], Map)]

    @property
    def between(self) -> list[Map | Reduce]:
        """The work on registers between its dots."""
        return [op for op in self.body if isinstance(op, Map | Reduce)]


class GridLoop(NamedTuple):
    var: Var
    extent: int
    kind: int
    """A `tirx.ForKind`."""


@dataclass(frozen=True)
class Work:
    """The tiles of the output, and how thread blocks share them out."""

    loops: tuple[GridLoop, ...]
    resident: int = 1
    """Blocks that must fit on an SM."""
    blocks: int = 0
    """Persistent blocks; 0 for one a tile."""
    cluster: int = 1
    consumer_sets: int = 1
    """Sets of multiplying groups that take a block's tiles in turns."""
    producers: int = 1
    producer_registers: int = 0
    entering: tuple[tuple[Axis, ir.Expr], ...] = ()
    """The tile's place along each axis, from its number, unless the origins spell that out."""
    apart: Var | None = None
    """Which of those differs within a cluster."""
    counter: ir.Buffer | None = None
    """If persistent blocks draw their tiles from a work queue."""
    hoists: bool = False
    """Whether the integers that a batch reads are loaded once a tile."""
    skips: bool = False
    """Whether only the tiles that the store's guard lets through are run."""
    band: int = 1
    """The tiles of rows that run together, if the places are `entering`."""
    known: tuple[tuple[Var, ir.Expr], ...] = ()
    """What the lowering works out from those places."""
    parts: int = 1
    """The blocks of a cluster that share each tile's K loop."""

    def enter(self) -> list[ir.Stmt]:
        """What comes first in a tile."""
        places = ((axis.var, value) for axis, value in self.entering)
        return [tirx.Bind(var, value) for var, value in (*places, *self.known)]

    def bound_loop(self) -> GridLoop:
        if len(self.loops) != 1 or self.loops[0].kind != tirx.ForKind.THREAD_BINDING:
            raise ScheduleError("On a GPU, the loops over tiles must be fused and bound to blocks.")
        return self.loops[0]


@dataclass(frozen=True)
class Kernel:
    name: str
    work: Work
    loop: Loop
    epilogue: tuple[Map | Reduce | Store, ...]
    """In the order in which they run."""
    prologue: tuple[Load | Map, ...] = ()

    @property
    def intrinsic(self) -> Intrinsic:
        return self.loop.dots[0].intrinsic

    @property
    def stores(self) -> list[Store]:
        """Those with an element for each of an accumulator's. Only a chain has several."""
        return [x for x in self.epilogue if isinstance(x, Store) and x.segment == 1]

    @property
    def store(self) -> Store | None:
        return next(iter(self.stores), None)

    def with_ops(
        self, change: Callable[[Any], Any], change_dot: Callable[[Dot], Dot] = lambda dot: dot
    ) -> "Kernel":
        """With every operation changed, in order. Dots follow their operands."""
        made: dict[str, Any] = {}

        def changed(op: Any) -> Any:
            if isinstance(op, Dot):
                return change_dot(replace(op, operands=tuple(made[x.name] for x in op.operands)))
            made[op.name] = change(op)
            return made[op.name]

        before, body, after = (
            tuple(map(changed, each)) for each in (self.prologue, self.loop.body, self.epilogue)
        )
        return replace(self, prologue=before, loop=replace(self.loop, body=body), epilogue=after)
