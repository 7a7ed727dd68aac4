"""Each operation on tiles as the code of one thread."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.ir import Call, TensorLoad, Var

from autosched.analysis.access import Runs, peel_zero_guards
from autosched.errors import ScheduleError
from autosched.intrinsics import Fragment, Intrinsic, Operand
from autosched.intrinsics.reading import plan_reading
from autosched.layout import Layout, TileMemory
from autosched.layout.banks import LINE_BYTES
from autosched.lowering.sweeps.held import position, unrolled
from autosched.lowering.sweeps.stores import guarded_store
from autosched.lowering.sweeps.traffic import Traffic
from autosched.lowering.sweeps.views import Views
from autosched.lowering.tiles.emitter import Emitter, registers
from autosched.lowering.tiles.fragments import FragmentPort
from autosched.lowering.tiles.storage import Arena, Tile
from autosched.steps.chunks import Warps
from autosched.steps.tile_program import COPY, DOT, SHARED, Operation, pitch_of, warp_grid
from autosched.tir import dtypes, ir

_LONGEST_RUN = 8


class Operations:
    """Accumulators of one shape have one layout, so a map may combine them element by element."""

    def __init__(
        self,
        emitter: Emitter,
        intrinsic: Intrinsic,
        plan: Warps,
        tiles: Sequence[ir.Buffer],
        operations: Sequence[Operation],
    ) -> None:
        self._emitter, self._intrinsic, self._warps = emitter, intrinsic, plan.warps
        self.threads, self._views = plan.warps * intrinsic.lanes, Views(emitter)
        if self.threads > emitter.hardware.max_threads:
            raise ScheduleError(f"{emitter.hardware.name} has no such blocks.")
        self.thread = emitter.variable("thread", self.threads)
        self._warp, self._lane = self.thread // intrinsic.lanes, self.thread % intrinsic.lanes
        self._engine = next(
            (x for x in intrinsic.copies if x.requires <= emitter.hardware.features), None
        )
        self._arena = Arena(SHARED, LINE_BYTES)
        staged = {tile for each in operations if each.kind == COPY for tile in each.writes}
        factors = {tile for each in operations if each.kind == DOT for tile in each.reads}
        self._shared: dict[ir.Buffer, Tile] = {}
        self._slots = {tile: plan.stages if tile in staged else 1 for tile in tiles}
        self._sums: dict[ir.Buffer, ir.Buffer] = {}
        self._scalars = [tile for tile in tiles if len(tile.shape) == 1]
        for tile in (each for each in tiles if len(each.shape) == 2):
            (rows, columns), dtype = ir.shape_of(tile), ir.element_type(tile)
            if tile.scope() == SHARED:
                padding = pitch_of(tile, tile in factors) - columns
                memory = TileMemory(rows, columns, dtypes.size(dtype), columns, padding)
                self._shared[tile] = self._arena.reserve(dtype, memory, self._slots[tile])
            else:
                count = prod(self._repeats((rows, columns))) * intrinsic.c.fragment.values
                self._sums[tile] = registers(tile.name, count, dtype)
        self._arena.check(emitter.hardware)

    def allocations(self) -> list[ir.Stmt]:
        return [
            self._arena.allocate(),
            *map(tirx.AllocBuffer, (*self._scalars, *self._sums.values())),
        ]

    def commit(self) -> list[ir.Stmt]:
        return [self._engine.commit()] if self._engine else []

    def wait(self, groups: int) -> list[ir.Stmt]:
        return [self._engine.wait(groups)] if self._engine else []

    def __call__(self, operation: Operation, slot: ir.Expr = 0) -> ir.Stmt:
        if operation.kind == DOT:
            return self._dot(operation, slot)
        if (operation.reads | operation.writes).isdisjoint(self._sums):
            return self._spread_map(operation, slot)
        return self._map_sums(operation, slot)

    def copy(self, operation: Operation, slot: ir.Expr) -> ir.Stmt:
        """Asynchronous wherever a run of elements is an aligned piece of memory."""
        emitter, (row, column), store = self._emitter, operation.loops, operation.body
        guard, load = peel_zero_guards(store.value)
        size, columns = dtypes.size(ir.dtype_of(load)), operation.loops[column]
        sizes = sorted(self._engine.sizes, reverse=True) if self._engine else []
        emitter.know(own := Var("row", "int32"), operation.loops[row])
        for width in (x // size for x in sizes if x >= size and not ir.loads(load.indices)):
            runs = Runs(emitter.analyzer, columns, width)
            at = {row: own, column: runs.position}
            start = runs.start(ir.substitute(ir.flat_offset(load.source, load.indices), at))
            reads = runs.uniform(ir.substitute(guard, at))
            if start is None or reads is None or columns % width or runs.alignment(start) != width:
                continue

            def one_run(i: ir.Expr, j: ir.Expr, found: Any = (start, reads, runs)) -> ir.Stmt:
                assert self._engine is not None
                start, reads, runs = found
                start, reads = map(
                    emitter.simplify, ir.substitute([start, reads], {own: i, runs.run: j})
                )
                tile = self._shared[store.buffer]
                to = emitter.pointer(
                    tile.buffer, emitter.simplify(tile.offset(slot, i, j * runs.width))
                )
                source = emitter.pointer(emitter.view(load.source), start)
                return self._engine.emit(to, source, runs.width * size, reads)

            return self._spread(operation.loops[row], columns // width, one_run)
        return self._spread_map(operation, slot)

    def _spread(self, rows: int, runs: int, body: Callable[[Any, Any], ir.Stmt]) -> ir.Stmt:
        """Threads take turns at the runs of a tile."""
        emitter = self._emitter

        def one_turn(turn: ir.Expr) -> ir.Stmt:
            item = turn * self.threads + self.thread
            i, j = emitter.simplify(item // runs % rows), emitter.simplify(item % runs)
            if rows > 1:
                return emitter.when(emitter.simplify(item < rows * runs), body(i, j))
            # The compiler cannot tell that the remainder of a lone row is the item itself.
            j = emitter.variable("run", runs)
            own = ir.sequence([tirx.Bind(j, emitter.simplify(item)), body(i, j)])
            return emitter.when(emitter.simplify(item < runs), own)

        return emitter.unrolled("turn", -(-rows * runs // self.threads), one_turn)

    def _spread_map(self, operation: Operation, slot: ir.Expr) -> ir.Stmt:
        (row, rows), (column, columns) = operation.loops.items()
        width = 2 if ir.find(operation.body, tirx.For) else _LONGEST_RUN
        while width > 1 and (columns % width or rows * columns < width * self.threads):
            width //= 2
        step = self._emitter.variable("step", width)
        return self._spread(
            rows,
            columns // width,
            lambda i, j: self._at_points(
                operation.body, {row: i, column: j * width + step}, {step: width}, slot
            ),
        )

    def _map_sums(self, operation: Operation, slot: ir.Expr) -> ir.Stmt:
        emitter, layout = self._emitter, self._intrinsic.c.fragment
        assert isinstance(layout, Layout)
        shape = tuple(operation.loops.values())
        repeats, corner = self._repeats(shape), self._corner(shape)
        points = {emitter.variable("repeat", n): n for n in repeats}
        index = position(points)
        places = [
            start + own + repeat * size
            for start, own, repeat, size in zip(
                corner, layout(self._lane), points, self._intrinsic.shape, strict=False
            )
        ]
        for moves in reversed(layout.value_bits):
            points[bit := emitter.variable("bit", 2)] = 2
            index = index * 2 + bit
            places = [place + bit * move for place, move in zip(places, moves, strict=True)]

        def in_registers(access: Any) -> Any:
            buffer = access.source if isinstance(access, TensorLoad) else access.buffer
            if (held := self._sums.get(buffer)) is None:
                return access
            if ir.shape_of(buffer) != shape or not ir.same(
                list(access.indices), list(operation.loops)
            ):
                raise ScheduleError(f"A map takes other elements of {buffer.name} than its own.")
            return (
                held[index]
                if isinstance(access, TensorLoad)
                else tirx.BufferStore(held, access.value, [index])
            )

        body = ir.rewrite(operation.body, (TensorLoad, tirx.BufferStore), in_registers)
        at = dict(zip(operation.loops, places, strict=True))
        return self._in_warps(shape, self._at_points(body, at, points, slot))

    def _at_points(
        self, body: ir.Stmt, places: Mapping[Var, ir.Expr], points: dict[Var, int], slot: ir.Expr
    ) -> ir.Stmt:
        """All loads come first, and in vectors. No compiler would move one over a store."""
        emitter, views = self._emitter, self._views
        inner = {x.loop_var: Var("turn", "int32") for x in ir.find(body, tirx.For)}
        loops = points | {inner[x.loop_var]: int(x.extent) for x in ir.find(body, tirx.For)}
        for var in inner.values():
            emitter.know(var, loops[var])

        def element(buffer: ir.Buffer, indices: Sequence[ir.Expr]) -> TensorLoad:
            indices = [emitter.simplify(ir.substitute(index, places)) for index in indices]
            if (tile := self._shared.get(buffer)) is None:
                return views.element(buffer, indices)
            rows, slots = tile.memory.rows, self._slots[buffer]
            view = views.over(tile.buffer, tile.start, (slots * rows, tile.memory.stride))
            return view[emitter.simplify(indices[0] + slot * rows * (slots > 1)), indices[1]]

        def load(node: TensorLoad) -> ir.Expr:
            return node if node.source.scope() == "local" else element(node.source, node.indices)

        def store(node: ir.Stmt, guard: ir.Expr) -> ir.Stmt:
            if node.buffer.scope() == "local":
                return node
            if node.buffer not in self._shared:
                return guarded_store(emitter, views, node, guard, places)
            at = element(node.buffer, node.indices)
            return tirx.BufferStore(at.source, node.value, at.indices)

        def visit(node: ir.Stmt, _: Any) -> ir.Stmt:
            is_guarded = isinstance(node, tirx.IfThenElse)
            return (
                store(node.then_case, node.condition) if is_guarded else store(node, ir.every([]))
            )

        body = ir.rewrite(ir.substitute(body, inner), TensorLoad, load)
        body = tvm_ffi.structural_mutate(body, ((tirx.IfThenElse, tirx.BufferStore), visit))
        body = ir.rewrite(body, tirx.For, lambda x: unrolled({x.loop_var: int(x.extent)}, x.body))
        body = unrolled(points, ir.rewrite(ir.substitute(body, places), Call, _without_branch))
        return Traffic(emitter, views, {x: n for x, n in loops.items() if n > 1}, set()).planned(
            [body]
        )

    def _dot(self, operation: Operation, slot: ir.Expr) -> ir.Stmt:
        emitter, intrinsic, store = self._emitter, self._intrinsic, operation.body
        *shape, depth = operation.loops.values()
        repeats, corner, along = (
            self._repeats(shape),
            self._corner(shape),
            list(operation.loops)[-1],
        )
        operands = intrinsic.a, intrinsic.b
        held = [
            registers("factor", n * x.fragment.values, x.dtype)
            for n, x in zip(repeats, operands, strict=True)
        ]
        loads = ir.loads(store.value.b)
        turned = [along.same_as(load.indices[0]) for load in loads]
        if depth % intrinsic.shape[2] or [ir.dtype_of(x) for x in loads] != [
            x.dtype for x in operands
        ]:
            raise ScheduleError(f"The factors of {store.buffer.name} do not suit {intrinsic.name}.")

        def fragment(side: int, number: ir.Expr) -> Fragment:
            return Fragment(held[side], number * operands[side].fragment.values, turned[side])

        def read(side: int, operand: Operand, step: ir.Expr) -> ir.Stmt:
            reading = plan_reading(
                operand, turned[side], repeats[side], emitter.hardware.vector_bytes
            )
            assert reading is not None
            port = FragmentPort(
                emitter, operand, reading, self._shared[loads[side].source], self._lane
            )

            def one(n: ir.Expr) -> ir.Stmt:
                first = n * reading.fragments
                at = corner[side] + first * intrinsic.shape[side], step * intrinsic.shape[2]
                return port.load(fragment(side, first), slot, *at[:: -1 if turned[side] else 1])

            return emitter.unrolled("fragment", repeats[side] // reading.fragments, one)

        def multiply(m: ir.Expr, n: ir.Expr) -> ir.Stmt:
            sums = Fragment(
                self._sums[store.buffer], (m * repeats[1] + n) * intrinsic.c.fragment.values
            )
            return intrinsic.emit(sums, fragment(0, m), fragment(1, n))

        def one_step(step: ir.Expr) -> ir.Stmt:
            products = emitter.unrolled(
                "m",
                repeats[0],
                lambda m: emitter.unrolled("n", repeats[1], lambda n: multiply(m, n)),
            )
            reads = (read(side, operand, step) for side, operand in enumerate(operands))
            return ir.sequence([*map(tirx.AllocBuffer, held), *reads, products])

        # Unrolled, a dot of ordinary multiply-adds would overflow the code cache.
        over = emitter.unrolled if intrinsic.pools_inputs else emitter.rolled
        return self._in_warps(shape, over("step", depth // intrinsic.shape[2], one_step))

    def _grid(self, shape: Sequence[int]) -> tuple[int, int]:
        if any(n % atom for n, atom in zip(shape, self._intrinsic.shape, strict=False)):
            raise ScheduleError(f"{self._intrinsic.name} does not divide a tile of {tuple(shape)}.")
        return warp_grid(tuple(shape), self._intrinsic.shape, self._warps)

    def _repeats(self, shape: Sequence[int]) -> list[int]:
        """Instructions down and across a warp's piece."""
        sides = zip(shape, self._grid(shape), self._intrinsic.shape, strict=False)
        return [n // warps // atom for n, warps, atom in sides]

    def _corner(self, shape: Sequence[int]) -> list[ir.Expr]:
        down, across = self._grid(shape)
        numbers = self._warp // across % down, self._warp % across
        sides = zip(numbers, shape, (down, across), strict=True)
        return [self._emitter.simplify(number * (n // warps)) for number, n, warps in sides]

    def _in_warps(self, shape: Sequence[int], body: ir.Stmt) -> ir.Stmt:
        return self._emitter.when(
            self._emitter.simplify(self._warp < prod(self._grid(shape))), body
        )


def _without_branch(call: Call) -> ir.Expr:
    """Loads through views are safe anywhere. Only an integer division could still trap."""
    divisions = ir.find(call, (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod))
    may_trap = any(ir.loads(x.b) and not dtypes.is_float(ir.dtype_of(x)) for x in divisions)
    return tirx.Select(*call.args) if ir.is_choice(call) and not may_trap else call
