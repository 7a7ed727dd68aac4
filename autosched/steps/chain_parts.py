"""The results of a chain to which several blocks contribute, and the kernels that finish them."""

from collections.abc import Sequence
from functools import reduce
from math import prod

from tvm import s_tir, tirx
from tvm.ir import Call, TensorLoad, Var

from autosched.analysis import Axis
from autosched.analysis.chain import Chain, Partner
from autosched.analysis.contraction import unfuse
from autosched.analysis.online import WIDE, row_values, shifted_exponential
from autosched.steps.editing import block_over, loop
from autosched.tir import ir

_THREADS, _VECTOR = 128, 4


class Parts:
    """Each row's totals, padded to so many `columns`, are followed by its maximum and its sums."""

    def __init__(self, chain: Chain, count: int, columns: int) -> None:
        self._chain, self._count, self._top = chain, count, columns
        self._sums = [*(columns + n for n in range(1, len(chain.online.sums))), chain.column.var]
        length = -(-(columns + len(self._sums)) // 4) * 4
        shape = chain.batch.extent * count, chain.row.extent, length
        self.buffer = ir.new_buffer(f"{chain.second.name}_parts", shape, WIDE)

    def stores(self, part: Var, top: ir.Expr | None, sums: Sequence[ir.Expr]) -> list[ir.Stmt]:
        """The last of the sums, and of the stores, is the total."""
        pairs = zip([self._top, *self._sums], [top, *sums], strict=True)
        return [
            tirx.BufferStore(self.buffer, value, self._at(part, place).indices)
            for place, value in pairs
            if value is not None
        ]

    def finish(self, name: str) -> ir.Stmt:
        axes = self._chain.batch, self._chain.row, self._chain.column
        return _each_element(name, axes, self._combined())

    def _combined(self) -> ir.Stmt:
        """The parts are added in order, each corrected for its own maximum."""
        chain, online, body = self._chain, self._chain.online, []

        def named(name: str, value: ir.Expr) -> Var:
            body.append(tirx.Bind(var := Var(name, WIDE), value))
            return var

        top, scales = None, []
        if online.shift:
            tops = [self._at(n, self._top) for n in range(self._count)]
            top = named("top", reduce(tirx.Max, tops))
            scales = [named("scale", shifted_exponential(online.shift, x, top)) for x in tops]

        def added(place: ir.Expr, is_rescaled: bool) -> Var:
            terms = [self._at(n, place) for n in range(self._count)]
            return named(
                "sum", reduce(tirx.Add, map(tirx.Mul, terms, scales) if is_rescaled else terms)
            )

        *sums, total = map(added, self._sums, (each.rescaled for each in online.sums))
        known, last = row_values(online, [top, *sums]), online.sums[-1]
        body.append(
            ir.substitute(chain.store, {last.var: total * ir.substitute(last.factor, known)})
        )
        body += (
            tirx.IfThenElse(chain.column.var < 1, ir.substitute(each, known), None)
            for each in chain.row_stores
        )
        work = ir.sequence(body)
        return work if ir.is_constant(chain.guard, 1) else tirx.IfThenElse(chain.guard, work, None)

    def _at(self, part: ir.Expr, place: ir.Expr) -> TensorLoad:
        chain = self._chain
        return tirx.BufferLoad(
            self.buffer, [chain.batch.var * self._count + part, chain.row.var, place]
        )


class SharedSums:
    """The totals of a partner that crosses the blocks. Each block adds its own part."""

    def __init__(self, chain: Chain, partner: Partner) -> None:
        self._partner, self._axes = partner, (chain.batch, chain.key, partner.column)
        shape = chain.batch.extent, chain.key.extent, -(-partner.column.extent // _VECTOR) * _VECTOR
        self.buffer = ir.new_buffer(f"{partner.alone.second.name}_sums", shape, WIDE)
        self._total = tirx.BufferLoad(self.buffer, [axis.var for axis in self._axes])

    def add(self, part: ir.Expr) -> ir.Stmt:
        return tirx.BufferStore(self.buffer, self._total + part, self._total.indices)

    def clear(self, name: str) -> ir.Stmt:
        """Those that are never stored may hold anything."""
        zero = tirx.BufferStore(self.buffer, tirx.const(0, WIDE), self._total.indices)
        return self._where_stored(name, zero)

    def finish(self, name: str) -> ir.Stmt:
        store = ir.substitute(self._partner.store, {self._partner.total: self._total})
        return self._where_stored(name, store)

    def _where_stored(self, name: str, store: ir.Stmt) -> ir.Stmt:
        guard, column = self._partner.guard, self._partner.column
        is_plain = column.var not in ir.variables(guard) and not ir.find(store, Call)
        is_plain &= all(x.source.same_as(self.buffer) for x in ir.loads(store.value))
        is_along = is_plain and store.indices[-1].same_as(column.var)
        width = _VECTOR if is_along and column.extent % _VECTOR == 0 else 1
        body = store if ir.is_constant(guard, 1) else tirx.IfThenElse(guard, store, None)
        own = [axis._replace(var=Var(f"v_{axis.var.name}", "int32")) for axis in self._axes]
        renamed = {axis.var: each.var for axis, each in zip(self._axes, own, strict=True)}
        return _each_element(name, own, ir.substitute(body, renamed), width)


def _each_element(name: str, axes: Sequence[Axis], body: ir.Stmt, width: int = 1) -> ir.Stmt:
    """A thread for each vector of that `width` along the last axis."""
    block, thread, step = (Var(each, "int32") for each in ("block", "thread", "step"))
    runs = [*axes[:-1], axes[-1]._replace(extent=axes[-1].extent // width)]
    position, count = block * _THREADS + thread, prod(axis.extent for axis in runs)
    places = unfuse(position, runs)
    values = [ir.cast("int32", places[axis.var]) for axis in axes]
    if width > 1:
        values[-1] = values[-1] * width + step
    nest = s_tir.SBlockRealize(values, position < count, block_over(name, axes, body))
    if width > 1:
        nest = tirx.For(step, 0, width, tirx.ForKind.VECTORIZED, nest)
    threads = loop(thread, _THREADS, nest, "threadIdx.x")
    return loop(block, -(-count // _THREADS), threads, "blockIdx.x")
