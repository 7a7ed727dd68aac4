"""A sort as plain loops, for any target and size: a thread orders a row's positions."""

from math import prod

from tvm import tirx
from tvm.ir import Var

from autosched.analysis import Axis
from autosched.analysis.contraction import unfuse
from autosched.hardware import Hardware
from autosched.lowering.indexed.writer import Cell, Statements
from autosched.steps.editing import loop
from autosched.tir import dtypes, ir, symbolic
from autosched.tir.sorts import Sort

_THREADS = 64


def sort_by_rows(sort: Sort, hardware: Hardware) -> tuple[ir.Stmt, ir.Buffer]:
    """The nest, and the workspace that it needs."""
    dtype = ir.index_type(2 * prod(ir.shape_of(sort.source)))
    is_whole = sort.kept == sort.length
    positions = ir.new_buffer("positions", [sort.rows, sort.kept * (1 + is_whole)], dtype)
    outer, thread, rows = Var("block", dtype), Var("thread", dtype), ir.cast(dtype, sort.rows)
    row = outer * _THREADS + thread if hardware.is_gpu else outer
    own = _Row(sort, positions, row)
    body = own.by_merging() if is_whole else own.by_heap()
    if hardware.is_gpu:
        body = loop(thread, _THREADS, tirx.IfThenElse(row < rows, body, None), "threadIdx.x")
        nest = loop(outer, -(-sort.rows // _THREADS), body, "blockIdx.x")
    else:
        nest = loop(outer, sort.rows, body, "parallel")
    if symbolic.is_symbolic(sort.rows) or not sort.rows:
        nest = tirx.IfThenElse(rows > 0, nest, None)
    return nest, positions


class _Row:
    def __init__(self, sort: Sort, positions: ir.Buffer, row: ir.Expr) -> None:
        self._sort, self._positions, self._row, self._code = sort, positions, row, Statements()
        self._zero = ir.constant_like(row, 0)
        others = [x for n, x in enumerate(ir.shape_of(sort.source)) if n != sort.axis]
        axes = [Axis(Var("axis", "int32"), extent, False) for extent in others]
        digits = unfuse(row, axes)
        self._corner = [digits[axis.var] for axis in axes]

    def by_merging(self) -> ir.Stmt:
        """Runs of doubling width go back and forth between the two halves of the positions."""
        code, zero = self._code, self._zero
        length = ir.cast(ir.dtype_of(zero), self._sort.length)
        with code.loop("turn", length) as turn:
            code.store(self._positions, [self._row, turn], turn)
        width, half = Cell(code, "width", zero + 1), Cell(code, "half", zero)
        with code.repeat(width.get() < length):
            with code.loop("pair", (length - 1) // width.get() // 2 + 1) as pair:
                self._merge(
                    code.let("first", pair * 2 * width.get()), width.get(), half.get(), length
                )
            width.set(width.get() + tirx.min(width.get(), length - width.get()))
            half.set(length - half.get())
        with code.loop("rank", length) as rank:
            self._give(rank, code.let("position", self._at(half.get() + rank)))
        return code.finish()

    def _merge(self, first: ir.Expr, width: ir.Expr, half: ir.Expr, length: ir.Expr) -> None:
        code = self._code
        middle = code.let("middle", first + tirx.min(width, length - first))
        end = code.let("end", middle + tirx.min(width, length - middle))
        left, right = Cell(code, "left", first), Cell(code, "right", middle)
        with code.loop("turn", end - first) as turn:
            a = code.let("a", self._at(half + left.get()))
            b = code.let("b", self._at(half + tirx.min(right.get(), end - 1)))
            is_earlier = tirx.And(left.get() < middle, self._precedes(a, b))
            takes_left = code.let("takes_left", tirx.Or(right.get() >= end, is_earlier))
            place = [self._row, length - half + first + turn]
            code.store(self._positions, place, tirx.Select(takes_left, a, b))
            step = ir.cast(ir.dtype_of(first), takes_left)
            left.set(left.get() + step)
            right.set(right.get() + 1 - step)

    def by_heap(self) -> ir.Stmt:
        """Of the best so far, with the one that comes last on top."""
        code, sort, zero = self._code, self._sort, self._zero
        length = ir.cast(ir.dtype_of(zero), sort.length)
        kept = tirx.min(ir.cast(ir.dtype_of(zero), sort.kept), length)
        with code.loop("turn", kept) as turn:
            self._sift(kept - 1 - turn, kept - 1 - turn, kept)
        with code.loop("turn", length - kept) as turn:
            enters = self._precedes(kept + turn, self._at(zero))
            with code.when(enters):
                self._sift(kept + turn, zero, kept)
        with code.loop("turn", kept) as turn:
            self._give(rank := kept - 1 - turn, code.let("last", self._at(zero)))
            self._sift(code.let("moved", self._at(rank)), zero, rank)
        return code.finish()

    def _sift(self, position: ir.Expr, start: ir.Expr, size: ir.Expr) -> None:
        """Put it at `start`, and let it sink."""
        code = self._code
        hole, end = Cell(code, "hole", start), Cell(code, "end", size // 2)
        with code.repeat(hole.get() < end.get()):
            left = code.let("left", hole.get() * 2 + 1)
            right = code.let("right", tirx.min(left + 1, size - 1))
            takes_right = self._precedes(self._at(left), self._at(right))
            child = code.let("child", tirx.Select(takes_right, right, left))
            later = code.let("later", self._at(child))
            sinks = code.let("sinks", self._precedes(position, later))
            code.store(self._positions, [self._row, hole.get()], later)
            hole.set(tirx.Select(sinks, child, hole.get()))
            end.set(tirx.Select(sinks, end.get(), self._zero))
        code.store(self._positions, [self._row, hole.get()], position)

    def _give(self, rank: ir.Expr, position: ir.Expr) -> None:
        code, sort = self._code, self._sort
        if sort.values is not None:
            code.store(sort.values, self._indices(rank), self._element(position))
        if sort.indices is not None:
            code.store(sort.indices, self._indices(rank), position)

    def _precedes(self, first: ir.Expr, second: ir.Expr) -> ir.Expr:
        code, dtype = self._code, ir.element_type(self._sort.source)
        is_float = dtypes.is_float(dtype)
        wide = max(dtype, "float32" if is_float else "int32", key=dtypes.size)
        first, second = code.let("first", first), code.let("second", second)
        values = [code.let("value", ir.cast(wide, self._element(x))) for x in (first, second)]
        a, b = values if self._sort.ascending else values[::-1]

        def is_below(x: ir.Expr, y: ir.Expr) -> ir.Expr:
            return tirx.And(tirx.EQ(x, x), tirx.Not(x >= y)) if is_float else x < y

        return tirx.Select(first < second, tirx.Not(is_below(b, a)), is_below(a, b))

    def _at(self, place: ir.Expr) -> ir.Expr:
        return self._positions[self._row, place]

    def _element(self, position: ir.Expr) -> ir.Expr:
        return tirx.BufferLoad(self._sort.source, self._indices(position))

    def _indices(self, position: ir.Expr) -> list[ir.Expr]:
        axis = self._sort.axis
        return [*self._corner[:axis], position, *self._corner[axis:]]
