"""One group's register tile: its fragments, its sums and the instructions between them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from tvm import tirx

from autosched.intrinsics import Asynchrony, Described, Fragment, Operand
from autosched.lowering.tile_ir import Dot
from autosched.lowering.tiles.accumulator import Accumulator
from autosched.lowering.tiles.decoding import DecodingPort
from autosched.lowering.tiles.emitter import Emitter, registers
from autosched.lowering.tiles.fragments import FragmentPort
from autosched.lowering.tiles.operands import InRegisters, Port
from autosched.lowering.tiles.panels import PanelPort
from autosched.lowering.tiles.unpacked import UnpackedPort
from autosched.tir import ir


class Turn(NamedTuple):
    """Which tiles to read: where they lie, and the iteration of the reduction that they are for."""

    slot: ir.Expr
    iteration: ir.Expr


class _Held(NamedTuple):
    port: Port | PanelPort | UnpackedPort | InRegisters
    buffer: ir.Buffer
    """The registers for its fragments."""


def operands_of(dots: Sequence[Dot]) -> list[tuple[Dot, int]]:
    """Each distinct operand, a's first, as a dot that has it and its number there."""
    numbers = range(len(dots[0].operands))
    sides = ({dot.operands[n].name: (dot, n) for dot in dots} for n in numbers)
    return [each for side in sides for each in side.values()]


class Product:
    """Dots of one shape, which read the fragments of a shared operand once. With two `banks` of
    fragments, one can be read while the other is multiplied."""

    def __init__(
        self,
        emitter: Emitter,
        dots: Sequence[Dot],
        ports: Sequence[Port | PanelPort | UnpackedPort | InRegisters],
        group: tuple[ir.Expr, ir.Expr],
        lane: ir.Expr = 0,
        banks: int = 1,
        reads_ahead: bool = False,
    ) -> None:
        """`ports` are in the order of `operands_of`. If it `reads_ahead`, positions and scales wait
        in a second set of banks."""
        self._ahead, banks = banks * reads_ahead, banks << reads_ahead
        self.emitter, self.dot = emitter, dots[0]
        self.corner = [group[axis] * self.dot.strip(axis) for axis in range(2)]
        self.accumulators = [Accumulator(emitter, dot, self.corner, lane) for dot in dots]
        self._partial = [each for each in self.accumulators if each.is_partial]
        self._runs = max(1, len(self.dot.scales))
        self._inputs = self.dot.intrinsic.inputs
        self._sides: list[dict[str, _Held]] = [{} for _ in self._inputs]
        for (dot, n), port in zip(operands_of(dots), ports, strict=True):
            count = banks * dot.repeats[self._inputs[n].axis] * port.operand.fragment.values
            held = registers(self._inputs[n].role, count, _held_type(port.operand))
            self._sides[n][dot.operands[n].name] = _Held(port, held)

    def allocate(self) -> ir.Stmt:
        fragments = (tirx.AllocBuffer(x.buffer) for side in self._sides for x in side.values())
        return ir.sequence([*(each.allocate() for each in self.accumulators), *fragments])

    def clear(self) -> ir.Stmt:
        return ir.sequence(each.clear() for each in self.accumulators)

    def sums(self, row: ir.Expr, column: ir.Expr) -> Fragment:
        """Of the first dot."""
        return self.accumulators[0].total(row, column)

    def at(self, row: ir.Expr, column: ir.Expr, value: int) -> dict[ir.Buffer, ir.Expr]:
        """One value of a fragment, in every accumulator."""
        return {each.dot.sums: each.total(row, column)[value] for each in self.accumulators}

    def fetch(self, row: ir.Expr, column: ir.Expr) -> list[ir.Stmt]:
        """What must come before the registers of such a fragment are read, in all lanes."""
        return []

    def fetch_all(self) -> ir.Stmt:
        return self.each_sum(lambda i, j: ir.sequence(self.fetch(i, j)))

    def rewritten(self, change: Callable[[ir.Expr, ir.Expr], ir.Stmt]) -> ir.Stmt:
        """`change` gives one fragment of sums new values."""
        return self.each_sum(change)

    def each_sum(self, body: Callable[[ir.Expr, ir.Expr], ir.Stmt]) -> ir.Stmt:
        unrolled, (rows, columns) = self.emitter.unrolled, self.dot.repeats
        return unrolled("i", rows, lambda i: unrolled("j", columns, lambda j: body(i, j)))

    def read(self, turn: Turn, step: ir.Expr, bank: int = 0) -> ir.Stmt:
        """The fragments of both operands for one step along a tile's depth."""
        return ir.sequence(self._read_all(axis, turn, step, bank) for axis in range(2))

    def read_ahead(self, turn: Turn) -> ir.Stmt:
        """A whole tile's positions or scales, while the instructions before still use their own."""

        def one_fragment(which: int, number: int, bank: int) -> ir.Stmt:
            read = self._read_input(which, number, turn, bank - self._ahead, bank)
            return ir.sequence([read, self._move_marked(which, number, (bank, bank), turn)])

        return ir.sequence(
            one_fragment(which, number, self._ahead + step)
            for which, given in enumerate(self._inputs)
            for step, number in product(range(self.dot.steps), range(self.dot.repeats[given.axis]))
            if given.is_picked
        )

    def _move_marked(
        self, which: int, number: ir.Expr, banks: tuple[int, int], turn: Turn
    ) -> ir.Stmt:
        """To a bank from another, with the iteration XORed in or out again. Of a plain move, ptxas
        would make one register, and then serialise the instructions that use it."""
        to, source = (self.operand(which, number, bank) for bank in banks)
        words, mark = -(-self._inputs[which].operand.bytes // 4), ir.cast("uint32", turn.iteration)
        return ir.sequence(to.store(source[n] ^ mark, n) for n in range(words))

    def issue(self, bank: int = 0) -> ir.Stmt:
        if self.dot.intrinsic.widths:
            return self.emitter.unrolled(
                "i", self.dot.repeats[0], lambda i: self._issue(i, 0, bank)
            )
        return self.each_sum(lambda i, j: self._issue(i, j, bank))

    def read_and_issue(self, turn: Turn, step: ir.Expr) -> ir.Stmt:
        """One step, with each fragment of a read as late as it can be, to spare registers."""
        unrolled, (rows, columns), together = (
            self.emitter.unrolled,
            self.dot.repeats,
            self._together(0),
        )

        def some_rows(n: ir.Expr) -> ir.Stmt:
            first = n * together
            issue = unrolled(
                "i",
                together,
                lambda i: unrolled("j", columns, lambda j: self._issue(first + i, j, 0)),
            )
            return ir.sequence([self._read(0, first, turn, step, 0), issue])

        return ir.sequence(
            [self._read_all(1, turn, step, 0), unrolled("n", rows // together, some_rows)]
        )

    def read_each_and_issue(self, turn: Turn, step: ir.Expr) -> ir.Stmt:
        """One step, with every fragment read just before its first use. A dedicated register is
        not renamed, so its next load must wait for its last use."""
        rows, columns = self.dot.repeats
        body = []
        for i, j in product(range(rows), range(columns)):
            body += [self._read(0, i, turn, step, 0)] if j == 0 else []
            body += [self._read(1, j, turn, step, 0)] if i == 0 else []
            body.append(self._issue(i, j, 0))
        return ir.sequence(body)

    @property
    def runs_ahead(self) -> bool:
        """Whether a tile may start before the last is done, which it may not if it needs that
        one's registers."""
        ports = (each.port for side in self._sides for each in side.values())
        return all(isinstance(x.operand.fragment, Described) for x in ports) and not self._partial

    def carry(self, iteration: ir.Expr, iterations: int, run: int | None = None) -> ir.Stmt:
        """Add the partial sums of a finished run, by default an iteration's last, to the totals."""
        run = self._runs - 1 if run is None else run
        carried = [each.carry(run, iteration, iterations) for each in self._partial]
        if not (carried and self.dot.intrinsic.asynchrony):
            return ir.sequence(carried)
        return ir.sequence([self.hold([run]), *carried, self.hold([run])])

    def start_tile(self, turn: Turn, count: int, iterations: int = 0) -> ir.Stmt:
        """The first steps of a tile, each run as one asynchronous batch. It takes a bank for each
        step. All runs but the last are carried."""
        asynchrony, length = self._asynchrony, count // self._runs
        body = [self.read(turn, step, bank=step) for step in range(count)]
        for run in range(self._runs):
            steps = range(run * length, (run + 1) * length)
            body += [asynchrony.begin(), *map(self.issue, steps), asynchrony.commit()]
            body += [self.wait(1), self.carry(turn.iteration, iterations, run - 1)] if run else []
        return ir.sequence(body)

    def wait(self, running: int) -> ir.Stmt:
        return self._asynchrony.wait(running)

    def hold(self, runs: Sequence[int] = ()) -> ir.Stmt:
        """The sums of these runs, or of all."""
        hold, runs = self._asynchrony.hold, runs or range(min(self._runs, 2))
        return self.each_sum(
            lambda i, j: ir.sequence(
                hold(x.partial(i, j, n)) for x in self.accumulators for n in runs
            )
        )

    @property
    def _asynchrony(self) -> Asynchrony:
        assert self.dot.intrinsic.asynchrony is not None
        return self.dot.intrinsic.asynchrony

    def _issue(self, row: ir.Expr, column: ir.Expr, bank: int) -> ir.Stmt:
        intrinsic, body = self.dot.intrinsic, []
        count = self.dot.repeats[1] if intrinsic.widths else 1
        run, step = divmod(bank, self.dot.steps // self._runs) if self._runs > 1 else (0, bank)
        for each in self.accumulators:
            fresh = (
                step == 0 and bool(intrinsic.asynchrony) and (each.dot.afresh or each.is_partial)
            )
            c = replace(each.partial(row, column, run), count=count, fresh=fresh)
            body.append(intrinsic.emit(c, *self._factors(each.dot, row, column, bank)))
        return ir.sequence(body)

    def _factors(self, dot: Dot, row: ir.Expr, column: ir.Expr, bank: int) -> list[Fragment]:
        places = enumerate((row, column)[each.axis] for each in self._inputs)
        return [self.operand(n, place, bank, dot) for n, place in places]

    def operand(self, which: int, number: ir.Expr, bank: int, dot: Dot | None = None) -> Fragment:
        held = self._sides[which][(dot or self.dot).operands[which].name]
        return self._fragment(held, which, number, bank)

    def _fragment(self, held: _Held, which: int, number: ir.Expr, bank: int) -> Fragment:
        repeats = self.dot.repeats[self._inputs[which].axis]
        offset = (bank * repeats + number) * held.port.operand.fragment.values
        return Fragment(held.buffer, offset, self.dot.transposed[which])

    def _together(self, axis: int) -> int:
        if axis == 1 and self.dot.intrinsic.widths:
            return self.dot.repeats[1]
        (count,) = {
            x.port.reading.fragments if x.port.reading else 1 for x in self._sides[axis].values()
        }
        return count

    def _read_all(self, axis: int, turn: Turn, step: ir.Expr, bank: int) -> ir.Stmt:
        together = self._together(axis)
        reads = self.dot.repeats[axis] // together
        return self.emitter.unrolled(
            "n", reads, lambda n: self._read(axis, n * together, turn, step, bank)
        )

    def _read(self, axis: int, number: ir.Expr, turn: Turn, step: ir.Expr, bank: int) -> ir.Stmt:
        """The fragments that are read together from this one on, and those that go with them."""
        body = [self._read_input(axis, number, turn, step, bank)]
        for which, given in enumerate(self._inputs):
            if not given.is_further or given.axis != axis:
                continue
            for n in range(self._together(axis) if given.is_picked else 1):
                if self._ahead and given.is_picked:
                    body.append(
                        self._move_marked(which, number + n, (bank, self._ahead + bank), turn)
                    )
                else:
                    body.append(self._read_input(which, number + n, turn, step, bank))
        return ir.sequence(body)

    def _read_input(
        self, which: int, number: ir.Expr, turn: Turn, step: ir.Expr, bank: int
    ) -> ir.Stmt:
        given, dot = self._inputs[which], self.dot
        own = self.corner[given.axis] + number * dot.intrinsic.shape[given.axis]
        depth = step * (given.depth if given.is_picked else dot.tile_depth(which) // dot.steps)
        place = (depth, own) if dot.transposed[which] else (own, depth)
        body = []
        for held in self._sides[which].values():
            port, into = held.port, self._fragment(held, which, number, bank)
            if isinstance(port, DecodingPort):
                body.append(
                    port.load(into, turn.slot, *place, {self.dot.iteration: turn.iteration})
                )
            elif isinstance(port, FragmentPort) and port.is_whole:
                body.append(port.load(into, turn.iteration, *place))
            elif not isinstance(port, InRegisters):
                body.append(port.load(into, turn.slot, *place))
        return ir.sequence(body)


def _held_type(operand: Operand) -> str:
    if operand.interleave and operand.dtype == "bfloat16":
        return "uint16"  # On a CPU, TVM would widen it.
    return "int32" if isinstance(operand.fragment, Described) else operand.dtype
