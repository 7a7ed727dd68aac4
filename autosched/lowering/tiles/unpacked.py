"""A CPU's first operand, broadcast from where it lies instead of from a tile."""

from dataclasses import dataclass

from tvm import tirx
from tvm.ir import TensorLoad

from autosched.analysis.access import peel_zero_guards
from autosched.intrinsics import Fragment, Operand
from autosched.layout import TileMemory
from autosched.layout.panels import LONGEST_RUN, SHORTEST_RUN
from autosched.lowering.host.checks import address_in, pointer_to
from autosched.lowering.tile_ir import Dot, TileOp
from autosched.lowering.tiles.emitter import Emitter, registers
from autosched.lowering.tiles.runs import RunCode
from autosched.lowering.tiles.storage import Arena
from autosched.steps import marks
from autosched.tir import dtypes, ir


@dataclass(frozen=True)
class UnpackedPort:
    """For each run of the depth, every row of a group has an address. Padding has that of zeros."""

    operand: Operand
    period: int
    code: RunCode
    guard: ir.Expr
    first: TensorLoad
    """Of a run."""
    zeros: ir.Expr
    addresses: ir.Buffer
    reading: None = None

    def find(self, top: ir.Expr, run: ir.Expr) -> ir.Stmt:
        """What comes before the run's loads."""

        def one_row(n: ir.Expr) -> ir.Stmt:
            place = self.code.at(top + n, run)
            own, zeros = (address_in(tirx.address_of(x)) for x in (place(self.first), self.zeros))
            return tirx.BufferStore(self.addresses, tirx.Select(place(self.guard), own, zeros), [n])

        rows = self.code.emitter.unrolled("row", ir.shape_of(self.addresses)[0], one_row)
        return ir.sequence([tirx.AllocBuffer(self.addresses), rows])

    def load(self, into: Fragment, slot: ir.Expr, row: ir.Expr, depth: ir.Expr) -> ir.Stmt:
        simplify, (rows,) = self.code.emitter.simplify, ir.shape_of(self.addresses)
        run = ir.new_buffer("run", [self.period], self.operand.dtype, alignment=1)
        pointer = pointer_to(run, self.addresses[simplify(row % rows)])
        value = run[simplify(depth % self.period)]
        return ir.sequence([tirx.DeclBuffer(run, data=pointer), into.store(value)])


def connect_unpacked(
    emitter: Emitter, dot: Dot, arena: Arena
) -> tuple[UnpackedPort, ir.Stmt] | None:
    """None, unless it is marked so and each of its rows is made of runs in memory."""
    move, operand = dot.operands[0], dot.intrinsic.a
    is_asked = move.marks.get(marks.COPY) == marks.UNPACKED and not dot.transposed[0]
    for period in _periods(move) if is_asked and operand.fragment.values == 1 else ():
        if move.columns % period or period % max(dot.unroll, dot.intrinsic.b.interleave):
            continue
        code = RunCode(emitter, move, period, move.body.buffer, in_vectors=False)
        guard, load = peel_zero_guards(code.body.value)
        if not isinstance(load, TensorLoad) or ir.loads([guard, list(load.indices)]):
            return None
        stretch, guard = code.stretch(load.source, load), code.runs.uniform(guard)
        if stretch is None or stretch.length != period or guard is None:
            continue
        memory = TileMemory(1, period, dtypes.size(operand.dtype), period)
        tile = arena.reserve(operand.dtype, memory)
        zeros, addresses = tile.buffer[tile.start], registers("addresses", dot.strip(0), "uint64")
        # LLVM would take plain stores to be of another buffer than the loads.
        size = tirx.const(memory.bytes, "uint64")
        clear = tirx.call_extern("handle", "memset", tirx.address_of(zeros), 0, size)
        first = load.source[stretch.start]
        port = UnpackedPort(operand, period, code, guard, first, zeros, addresses)
        return port, tirx.Evaluate(clear)
    return None


def _periods(move: TileOp) -> list[int]:
    """The lengths that its runs may have: whole vectors, or else the innermost axis of a window."""
    inner = {ir.as_extent(digit.b) for digit in ir.find(move.body, tirx.FloorMod)}
    others = (n for n in inner if isinstance(n, int) and SHORTEST_RUN <= n <= LONGEST_RUN)
    return [*(LONGEST_RUN >> n for n in range(5)), *sorted(others, reverse=True)]
