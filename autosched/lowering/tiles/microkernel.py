"""One product on a CPU: its groups take turns, and their sums rest in memory between."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import lcm

from tvm import tirx

from autosched.errors import ScheduleError
from autosched.intrinsics import Fragment, Opaque
from autosched.intrinsics.reading import plan_reading
from autosched.layout import TileMemory
from autosched.lowering.host.checks import check
from autosched.lowering.tile_ir import Dot, Kernel
from autosched.lowering.tiles.emitter import Emitter, registers
from autosched.lowering.tiles.fragments import FragmentPort
from autosched.lowering.tiles.operands import InRegisters, Port
from autosched.lowering.tiles.panels import PanelPort
from autosched.lowering.tiles.prefetch import prefetch_panel, prefetch_results
from autosched.lowering.tiles.product import Product, Turn
from autosched.lowering.tiles.storage import Arena
from autosched.lowering.tiles.unpacked import UnpackedPort
from autosched.steps import marks
from autosched.tir import dtypes, ir
from autosched.tir.symbolic import sampled

_LONGEST_RUNNING_SUM = 4096


class Microkernel:
    def __init__(
        self,
        emitter: Emitter,
        kernel: Kernel,
        dot: Dot,
        ports: Sequence[Port | PanelPort | UnpackedPort],
        arena: Arena,
    ) -> None:
        assert kernel.store is not None
        loop, c = kernel.loop, dot.intrinsic.c
        self._emitter, self._dot, self._store, self._ports = emitter, dot, kernel.store, ports
        if dot.steps % dot.unroll:
            raise ScheduleError(f"{dot.steps} steps cannot be unrolled by {dot.unroll}.")
        if isinstance(c.fragment, Opaque) and not (c.fragment.resume and c.fragment.clear):
            raise ScheduleError(f"On a CPU, {dot.intrinsic.name} needs resume and clear.")
        self._is_first = emitter.simplify(loop.var < 1)
        self.is_last = emitter.simplify(loop.var + 1 >= loop.extent)
        terms = sampled(loop.extent) * dot.steps * dot.intrinsic.shape[2]
        is_long = dtypes.is_float(c.dtype) and terms > _LONGEST_RUNNING_SUM
        self._adds_each_iteration = is_long and not isinstance(c.fragment, Opaque)
        """Whether each iteration's sums start from zero, so that their errors do not add up."""
        self._prefetches = loop.prefetch

        periods = [p.panels.period for p in self._ports if isinstance(p, PanelPort)]
        periods += (p.period for p in self._ports if isinstance(p, UnpackedPort))
        self._period = lcm(dot.unroll, *(n // dot.intrinsic.shape[2] for n in periods))
        """Steps within which every address moves evenly."""
        self._shape = height, width = dot.strip(0), dot.strip(1)
        size, (rows, columns) = dtypes.size(c.dtype), dot.groups
        slots = rows * columns if loop.extent != 1 else rows if is_turned(kernel) else 1
        self.tile = arena.reserve(c.dtype, TileMemory(height, width, size, width), slots)
        reading = plan_reading(c, False, 1, emitter.hardware.vector_bytes)
        self._resting = FragmentPort(emitter, c, reading, self.tile, 0)
        if dot.intrinsic.biased:
            memory = TileMemory(dot.repeats[0], c.fragment.values, size, c.fragment.values)
            self._biases = arena.reserve(c.dtype, memory, rows)

    def find_biases(self) -> ir.Stmt:
        count = self._dot.groups[0] * self._dot.intrinsic.biased
        return self._emitter.loop("row", count, self._find_bias)

    def multiply(self, row: ir.Expr, column: ir.Expr, slot: ir.Expr) -> ir.Stmt:
        """One group's share of an iteration. Its sums rest in this slot of `tile`."""
        emitter, dot, resting = self._emitter, self._dot, self._resting
        product, shape = Product(emitter, [dot], self._ports, (row, column)), self._shape
        atom = dot.intrinsic.shape

        def each_place(move: Callable[..., ir.Stmt]) -> ir.Stmt:
            return product.each_sum(
                lambda i, j: move(product.sums(i, j), slot, i * atom[0], j * atom[1])
            )

        def ahead(part: ir.Expr, parts: int) -> ir.Stmt:
            if not self._prefetches:
                return ir.sequence([])
            results = prefetch_results(emitter, self._store, product.corner, shape, part, parts)
            body, b = [emitter.when(self.is_last, results)], self._ports[1]
            if isinstance(b, PanelPort) and b.in_place:
                share = row * parts + part, dot.groups[0] * parts
                following = product.corner[1] + shape[1]
                body.append(prefetch_panel(b, following, dot.steps * atom[2], *share))
            return ir.sequence(body)

        def add_earlier(sums: Fragment, *place: ir.Expr) -> ir.Stmt:
            c = dot.intrinsic.c
            earlier, length = (
                Fragment(registers("earlier", c.fragment.values, c.dtype), 0),
                c.fragment.values,
            )
            total = (
                sums.vector(length) + earlier.vector(length) if length > 1 else sums[0] + earlier[0]
            )
            return ir.sequence(
                [
                    tirx.AllocBuffer(earlier.buffer),
                    resting.resume(earlier, *place),
                    sums.store(total),
                ]
            )

        if self._adds_each_iteration:
            steps = [self._clear(product), self._steps(product, ahead)]
            steps.append(emitter.when(self._is_first, ir.sequence([]), each_place(add_earlier)))
        else:
            start = emitter.when(self._is_first, self._clear(product), each_place(resting.resume))
            steps = [start, self._steps(product, ahead)]
        body = [
            product.allocate(),
            *steps,
            self._without_bias(product, row),
            each_place(resting.store),
        ]
        return ir.sequence(body)

    def _steps(
        self, product: Product, ahead: Callable[[ir.Expr, int], ir.Stmt] | None = None
    ) -> ir.Stmt:
        emitter, unroll = self._emitter, self._dot.unroll
        turn, parts = Turn(0, self._dot.iteration), self._dot.steps // self._period
        dedicated = self._dot.intrinsic.b.dedicated
        one_step = product.read_each_and_issue if dedicated else product.read_and_issue

        def one_period(part: ir.Expr) -> ir.Stmt:
            def some_steps(n: ir.Expr) -> ir.Stmt:
                first = part * self._period + n * unroll
                return emitter.unrolled("step", unroll, lambda step: one_step(turn, first + step))

            steps = emitter.rolled("steps", self._period // unroll, some_steps)
            if isinstance(a := self._ports[0], UnpackedPort):
                steps = ir.sequence([a.find(product.corner[0], part), steps])
            return ir.sequence([ahead(part, parts), steps]) if ahead else steps

        return emitter.rolled("period", parts, one_period)

    def _clear(self, product: Product) -> ir.Stmt:
        c = self._dot.intrinsic.c
        if isinstance(c.fragment, Opaque) and (clear := c.fragment.clear):
            return product.each_sum(lambda i, j: clear(product.sums(i, j)))
        return product.each_sum(lambda i, j: _zeroed(product.sums(i, j), c.fragment.values))

    def _find_bias(self, row: ir.Expr) -> ir.Stmt:
        """What the instruction adds for a group's rows when b is all zeros."""
        emitter, b, biases = self._emitter, self._dot.intrinsic.b, self._biases
        dot = replace(self._dot, repeats=(self._dot.repeats[0], 1))
        product = Product(emitter, [dot], [self._ports[0], InRegisters(b)], (row, 0))

        def keep(i: ir.Expr, j: ir.Expr) -> ir.Stmt:
            sums, at = product.sums(i, j), biases.offset(row, i, 0)
            return emitter.move(biases.buffer, at, sums.buffer, sums.offset, biases.memory.columns)

        start = self._clear(product), _zeroed(product.operand(1, 0, 0), b.fragment.values)
        return ir.sequence(
            [product.allocate(), *start, self._steps(product), product.each_sum(keep)]
        )

    def _without_bias(self, product: Product, row: ir.Expr) -> ir.Stmt:
        if not self._dot.intrinsic.biased:
            return ir.sequence([])
        biases, length = self._biases, self._biases.memory.columns

        def subtract(i: ir.Expr, j: ir.Expr) -> ir.Stmt:
            sums, span = product.sums(i, j), self._emitter.span
            total = tirx.BufferLoad(sums.buffer, span(sums.offset, length))
            bias = tirx.BufferLoad(biases.buffer, span(biases.offset(row, i, 0), length))
            return sums.store(total - bias)

        return product.each_sum(subtract)


def is_turned(kernel: Kernel) -> bool:
    """Whether its results are stored a column of groups at a time."""
    return kernel.store is not None and kernel.store.marks.get(marks.ALONG) == marks.ROWS


def set_up(kernel: Kernel, block: ir.Stmt) -> ir.Stmt:
    """One block's work, between what its intrinsic needs on each thread."""
    setup = kernel.intrinsic.setup
    return ir.sequence([setup.enter(), block, setup.leave()]) if setup else block


def permitted(kernel: Kernel, blocks: ir.Stmt) -> ir.Stmt:
    intrinsic = kernel.intrinsic
    if intrinsic.setup is None or intrinsic.setup.permit is None:
        return blocks
    refusal = f"the operating system does not let this process use {intrinsic.name}"
    return ir.sequence([check(intrinsic.setup.permit(), refusal, "RuntimeError"), blocks])


def _zeroed(fragment: Fragment, values: int) -> ir.Stmt:
    zero = tirx.const(0, ir.element_type(fragment.buffer))
    return fragment.store(zero if values == 1 else tirx.Broadcast(zero, values))
