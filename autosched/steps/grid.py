"""A contraction's axes fused into batch, row, column and depth, and blocks over those."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from tvm import s_tir, tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis import Axis, Stage
from autosched.analysis.contraction import unfuse
from autosched.analysis.scales import scaled
from autosched.errors import ScheduleError
from autosched.steps import marks
from autosched.steps.editing import block_over
from autosched.tir import ir
from autosched.tir.symbolic import is_symbolic, sampled

BATCH, ROWS, COLUMNS, DEPTH = range(4)
RESULT = BATCH, ROWS, COLUMNS
_AXIS_NAMES = ("batch", "row", "column", "depth")


class Multiplied(NamedTuple):
    total: ir.Buffer
    operands: Sequence[ir.Buffer]
    scale: ir.Expr | None
    period: int
    """The steps of K that share a scale."""


class Grid:
    """The fused and padded axes of a stage."""

    def __init__(
        self, stage: Stage, axes: Sequence[Sequence[int]], padded: Sequence[int], parts: int = 1
    ) -> None:
        self.stage, self.parts = stage, parts
        self.groups = [[stage.axes[n] for n in group] for group in axes]
        self.sizes = [prod(axis.extent for axis in group) for group in self.groups]
        self.covered = [self.sizes[BATCH], *padded]
        self.extents = [self.sizes[BATCH] * parts, *padded[:2], padded[2] // parts]
        self.part_depth: ir.Expr = self.extents[DEPTH]
        self._loops, self._ragged = self.extents, set[int]()
        listed = sorted(n for group in axes for n in group)
        if (
            listed != [n for n, axis in enumerate(stage.axes) if axis.extent != 1]
            or any(
                axis.reduction != (role == DEPTH)
                for role, group in enumerate(self.groups)
                for axis in group
            )
            or any(sampled(x) > sampled(y) for x, y in zip(self.sizes, self.covered, strict=True))
            or padded[2] % parts
        ):
            raise ScheduleError(f"the given axes and sizes do not fit block {stage.name}")

    def over_a_sample(self) -> list[ir.Expr]:
        """Keep the loops of the sampled sizes, for TVM's primitives to tile, but let the blocks'
        bodies hold for any. The result is `marks.SIZES`, from which the lowering counts tiles."""
        self._loops = list(map(sampled, self.extents))
        self._ragged = {role for role in (ROWS, COLUMNS, DEPTH) if is_symbolic(self.sizes[role])}
        self.extents = [
            extent + self.sizes[role] if role in self._ragged else extent
            for role, extent in enumerate(self.extents)
        ]
        if DEPTH in self._ragged:
            self.part_depth = Var("part_depth", "int32")
        return [ir.cast("int32", each) for each in (*self.sizes, self.parts)]

    def reaches_past(self, role: int, limit: int) -> bool:
        covered = self.covered[role]
        return role in self._ragged or (limit != covered if is_symbolic(limit) else limit < covered)

    def loops(self, role: int) -> int:
        """The extent of a block's loop."""
        return self._loops[role]

    def buffer(self, name: str, roles: Sequence[int], dtype: str) -> ir.Buffer:
        return ir.new_buffer(name, (self._loops[role] for role in roles), dtype)

    def clamped(self, at: dict[int, Var]) -> dict[int, ir.Expr]:
        """Along the fused axes, with the padding in the place of the last true element."""
        return {
            role: tirx.min(x, ir.cast("int32", self.sizes[role] - 1))
            if self.reaches_past(role, self.sizes[role])
            else x
            for role, x in self.positions(at).items()
        }

    def positions(self, at: dict[int, Var]) -> dict[int, ir.Expr]:
        """Along the fused axes, as they were before the depth was cut into parts."""
        positions: dict[int, ir.Expr] = dict(at)
        if self.parts > 1:
            positions[BATCH] = at[BATCH] // self.parts
            if DEPTH in at:
                positions[DEPTH] = at[BATCH] % self.parts * self.part_depth + at[DEPTH]
        return positions

    def inside(self, at: dict[int, Var]) -> ir.Expr:
        return ir.every(
            position < self.sizes[role]
            for role, position in self.positions(at).items()
            if self.reaches_past(role, self.sizes[role])
        )

    def guarded(self, at: dict[int, Var], body: ir.Stmt, edges: Sequence[ir.Expr] = ()) -> ir.Stmt:
        return only_if(ir.every([*ir.conjuncts(self.inside(at)), *edges]), body)

    def place(
        self, root: Any, at: dict[int, Var], positions: dict[int, ir.Expr] | None = None
    ) -> Any:
        """Write the stage's own axes in terms of the fused ones, or of given positions on those."""
        values: dict[Var, ir.Expr] = {axis.var: 0 for axis in self.stage.axes if axis.extent == 1}
        for role, position in (positions or self.positions(at)).items():
            values |= unfuse(position, self.groups[role])
        placed = ir.substitute(root, values)
        if ir.variables(placed) & {axis.var for axis in self.stage.axes}:
            raise ScheduleError(f"the given axes do not fit the factors of {self.stage.name}")
        analyzer = ir.analyzer_over({var: self.extents[role] for role, var in at.items()})
        if isinstance(self.part_depth, Var):
            ir.bind_extent(analyzer, self.part_depth, self.extents[DEPTH] + 1)
        return ir.narrow_indices(placed, analyzer)

    def place_guard(self, guard: ir.Expr, at: dict[int, Var]) -> ir.Expr:
        """It may be evaluated in the padding too, so its loads stay at the last true element."""
        clamped = self.clamped(at)
        last = {at[role]: clamped[role] for role in (ROWS, COLUMNS)}
        return ir.rewrite(self.place(guard, at), TensorLoad, lambda x: ir.substitute(x, last))

    def fill(self, name: str, tile: ir.Buffer, roles: Sequence[int], factor: ir.Expr) -> ir.Stmt:
        def body(at: dict[int, Var]) -> ir.Stmt:
            value = ir.cast(ir.element_type(tile), self.place(factor, at))
            return tirx.BufferStore(tile, _zero_outside(self.inside(at), value), list(at.values()))

        return self.nest(name, roles, body)

    def refill(
        self, name: str, tile: ir.Buffer, roles: Sequence[int], source: ir.Buffer
    ) -> ir.Stmt:
        """From a packed copy of its factor."""

        def body(at: dict[int, Var]) -> ir.Stmt:
            positions = self.positions(at)
            limits = zip(positions.items(), ir.shape_of(source), strict=True)
            inside = ir.every(
                x < limit for (role, x), limit in limits if self.reaches_past(role, limit)
            )
            value = _zero_outside(inside, tirx.BufferLoad(source, list(positions.values())))
            return tirx.BufferStore(tile, value, list(at.values()))

        return self.nest(name, roles, body)

    def multiply(
        self, name: str, products: Sequence[Multiplied], orders: Sequence[Sequence[int]], dtype: str
    ) -> ir.Stmt:
        """`dtype` is that of the products before any scale."""

        def body(at: dict[int, Var]) -> ir.Stmt:
            element, updates = [at[role] for role in RESULT], []
            for total, operands, scale, period in products:
                left, right = (
                    ir.cast(dtype, tirx.BufferLoad(tile, [at[role] for role in order]))
                    for tile, order in zip(operands, orders, strict=True)
                )
                term = left * right
                if scale is not None:
                    run = self.positions(at)[DEPTH] // period
                    if self.reaches_past(DEPTH, self.sizes[DEPTH]):
                        run = tirx.min(run, ir.cast("int32", (self.sizes[DEPTH] - 1) // period))
                    factor = self.place(scale, at, self.clamped(at) | {DEPTH: run * period})
                    term = scaled(ir.cast(ir.element_type(total), term), factor)
                value = tirx.BufferLoad(total, element) + term
                updates.append(tirx.BufferStore(total, value, element))
            return ir.sequence(updates)

        return self.nest(name, range(4), body, reduces=True)

    def nest(
        self,
        name: str,
        roles: Sequence[int],
        make_body: Callable[[dict[int, Var]], ir.Stmt],
        reduces: bool = False,
    ) -> ir.Stmt:
        at = {role: Var(f"v_{_AXIS_NAMES[role]}", "int32") for role in roles}
        axes = [Axis(var, self._loops[x], reduces and x == DEPTH) for x, var in at.items()]
        return self.nest_over(name, axes, make_body(at))

    def nest_over(self, name: str, axes: Sequence[Axis], body: ir.Stmt) -> ir.Stmt:
        if isinstance(self.part_depth, Var):
            unknown = tirx.call_pure_extern("int32", marks.PART_DEPTH)
            body = ir.substitute(body, {self.part_depth: unknown})
        init = None
        if any(axis.reduction for axis in axes):
            init = ir.sequence(
                tirx.BufferStore(x.buffer, tirx.const(0, x.buffer.dtype), x.indices)
                for x in ir.find(body, tirx.BufferStore)
            )
        block = block_over(name, axes, body, init)
        loop_vars = [Var(axis.var.name.removeprefix("v_"), "int32") for axis in axes]
        nest = s_tir.SBlockRealize(loop_vars, True, block)
        for axis, var in reversed(list(zip(axes, loop_vars, strict=True))):
            nest = tirx.For(var, 0, axis.extent, tirx.ForKind.SERIAL, nest)
        return nest


def only_if(condition: ir.Expr, body: ir.Stmt) -> ir.Stmt:
    """A tile's store has a single condition."""
    if isinstance(body, tirx.IfThenElse):
        condition, body = ir.every([condition, body.condition]), body.then_case
    return body if ir.is_constant(condition, 1) else tirx.IfThenElse(condition, body, None)


def _zero_outside(inside: ir.Expr, value: ir.Expr) -> ir.Expr:
    if ir.is_constant(inside, 1):
        return value
    return tirx.if_then_else(inside, value, tirx.const(0, ir.dtype_of(value)))
