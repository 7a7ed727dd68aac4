"""Any nest of loops, blocks and conditions as a flat list of stores, with tidy indices."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from tvm import s_tir, tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis.stage import Axis, has_hidden_effects
from autosched.tir import effects, ir
from autosched.tir.symbolic import Size, is_symbolic

Path = tuple[tuple[ir.Expr, bool], ...]
"""The conditions around a statement, outermost first, and whether each holds."""
_MOST_ASSIGNMENTS = 64
_INDICES = {"int32", "int64"}


class Unreadable(Exception):
    """Says what stands in the way."""


class Assignment(NamedTuple):
    loops: tuple[Var, ...]
    """Outermost first. Each counts from 0."""
    path: Path
    store: ir.Stmt

    def substituted(self, values: Mapping[Var, ir.Expr]) -> "Assignment":
        path = tuple((ir.substitute(test, values), holds) for test, holds in self.path)
        return Assignment(self.loops, path, ir.substitute(self.store, values))

    @property
    def accesses(self) -> list[tuple[ir.Buffer, list[ir.Expr]]]:
        loads = ir.loads([self.store, [test for test, _ in self.path]])
        stored = self.store.buffer, list(self.store.indices)
        return [stored, *((load.source, list(load.indices)) for load in loads)]


class Assignments:
    """A variable that is bound to a result of the nest becomes a buffer of one element."""

    def __init__(self, nest: ir.Stmt) -> None:
        if has_hidden_effects(nest):
            raise Unreadable("it reaches memory through calls that cannot be analysed")
        self.all: list[Assignment] = []
        self.extents: dict[Var, int] = {}
        self.written = effects.stored(nest)
        self.own: set[ir.Buffer] = set()
        """The buffers that exist only inside the nest."""
        self._visit(nest, (), (), {})
        self._tidy()
        while split := self._wanted_split():
            self._split(*split)
            self._tidy()

    def _visit(
        self, node: ir.Stmt, loops: tuple[Var, ...], path: Path, values: dict[Var, ir.Expr]
    ) -> None:
        if len(self.all) > _MOST_ASSIGNMENTS:
            raise Unreadable("it has too many statements")
        if isinstance(node, tirx.SeqStmt):
            for each in node.seq:
                self._visit(each, loops, path, values)
        elif isinstance(node, tirx.BufferStore):
            if "x" in ir.dtype_of(node.value):
                raise Unreadable("it stores vectors")
            self.all.append(Assignment(loops, path, ir.substitute(node, values)))
        elif isinstance(node, tirx.Bind):
            values[node.var] = self._held(ir.substitute(node.value, values), loops, path)
        elif isinstance(node, tirx.IfThenElse):
            test = self._held(ir.substitute(node.condition, values), loops, path)
            for side, holds in ((node.then_case, True), (node.else_case, False)):
                if side is not None:
                    self._visit(side, loops, (*path, (test, holds)), values)
        elif isinstance(node, tirx.For):
            self._visit(node.body, (*loops, *self._counters(node, values)), path, values)
        elif isinstance(node, s_tir.SBlockRealize):
            self._block(node, loops, path, values)
        elif isinstance(node, tirx.AllocBuffer):
            self.own.add(node.buffer)
        elif not isinstance(node, tirx.Evaluate):
            raise Unreadable(f"it has a {type(node).__name__}")

    def _held(self, value: ir.Expr, loops: tuple[Var, ...], path: Path) -> ir.Expr:
        """As it is now, whatever is stored later."""
        if not ir.variables(value) & self.written:
            return value
        cell = ir.new_buffer("held", [1], ir.dtype_of(value), "local")
        self.own.add(cell)
        self.written.add(cell)
        self.all.append(Assignment(loops, path, tirx.BufferStore(cell, value, [0])))
        return cell[0]

    def _counters(self, loop: ir.Stmt, values: dict[Var, ir.Expr]) -> list[Var]:
        extent, first = ir.as_extent(loop.extent), ir.substitute(loop.min, values)
        if loop.kind == tirx.ForKind.THREAD_BINDING:
            raise Unreadable("its loops are scheduled already")
        if extent is None or ir.as_extent(first) is None or loop.step is not None or not extent > 0:
            raise Unreadable(f"loop {loop.loop_var.name} has no constant range")
        counters = [self._counter(loop.loop_var.name, extent)] if extent != 1 else []
        values[loop.loop_var] = sum((ir.cast(ir.dtype_of(first), x) for x in counters), first)
        return counters

    def _counter(self, name: str, extent: int) -> Var:
        self.extents[var := Var(name, ir.index_type(2 * extent))] = extent
        return var

    def _block(
        self, realize: ir.Stmt, loops: tuple[Var, ...], path: Path, values: dict[Var, ir.Expr]
    ) -> None:
        block = realize.block
        if block.match_buffers:
            raise Unreadable("it reaches memory through views")
        if not ir.is_constant(realize.predicate, 1):
            test = self._held(ir.substitute(realize.predicate, values), loops, path)
            path = (*path, (test, True))
        for axis, value in zip(block.iter_vars, realize.iter_values, strict=True):
            values[axis.var] = self._held(ir.substitute(value, values), loops, path)
        self.own.update(block.alloc_buffers)
        if block.init is not None:
            self._init(block, loops, path, values)
        self._visit(block.body, loops, path, values)

    def _init(
        self, block: Any, loops: tuple[Var, ...], path: Path, values: dict[Var, ir.Expr]
    ) -> None:
        """It moves in front of the loops that are reduced."""
        axes = [x for x in block.iter_vars if x.iter_type == x.CommReduce]
        reduced, count = ir.variables([values[x.var] for x in axes]), len(self.all)
        self._visit(block.init, tuple(x for x in loops if x not in reduced), path, values)
        self.all, inits = self.all[:count], self.all[count:]
        first = next((n for n, x in enumerate(self.all) if reduced & set(x.loops)), count)
        passed = {buffer for each in self.all[first:] for buffer, _ in each.accesses}
        analyzer = ir.analyzer_over(self.extents)
        starts = (ir.substitute(values[x.var], dict.fromkeys(reduced, 0)) - x.dom.min for x in axes)
        is_plain = all(ir.is_constant(analyzer.simplify(x), 0) for x in starts) and not any(
            ir.variables([x.store.value, x.store.indices, [y for y, _ in x.path]])
            & (reduced | self.written)
            or x.store.buffer in passed
            for x in inits
        )
        if not is_plain or len(reduced) > len(axes):
            raise Unreadable("its init is not a plain starting value")
        self.all[first:first] = inits

    def _tidy(self) -> None:
        axes = [Axis(var, extent, False) for var, extent in self.extents.items()]
        for n, (loops, path, store) in enumerate(self.all):
            tidy = tuple((with_tidy_indices(test, axes), holds) for test, holds in path)
            self.all[n] = Assignment(loops, tidy, with_tidy_indices(store, axes))

    def _wanted_split(self) -> tuple[Var, int] | None:
        """TOPI fuses the axes around the one that it scans."""
        for digit in ir.find([x.store.indices for x in self.all], (tirx.FloorDiv, tirx.FloorMod)):
            extent = self.extents.get(digit.a) if isinstance(digit.a, Var) else None
            inner = ir.as_extent(digit.b)
            if None not in (extent, inner) and inner != 1 and _quotient(extent, inner) is not None:
                return digit.a, inner
        return None

    def _split(self, var: Var, inner: int) -> None:
        parts = [
            self._counter(var.name, n) for n in (_quotient(self.extents.pop(var), inner), inner)
        ]
        outer, rest = (ir.cast(ir.dtype_of(var), each) for each in parts)
        for n, each in enumerate(self.all):
            loops = tuple(y for x in each.loops for y in (parts if x.same_as(var) else [x]))
            self.all[n] = each.substituted(
                {var: outer * ir.cast(ir.dtype_of(var), inner) + rest}
            )._replace(loops=loops)


def _quotient(size: Any, divisor: Any) -> Any:
    """If it is exact at all sizes."""
    if not is_symbolic(divisor):
        return size // divisor if size % divisor == 0 else None
    if not is_symbolic(size) or len(divisor.terms) > 1:
        return 0 if size == 0 else None
    ((theirs, unit),), quotient = divisor.terms, 0
    for factors, scale in size.terms:
        if scale % unit or Counter(theirs) - Counter(factors):
            return None
        left = (Counter(factors) - Counter(theirs)).elements()
        quotient += prod(map(Size.named, left), start=scale // unit)
    return quotient


def linear_form(expr: ir.Expr) -> dict[Any, Any] | None:
    """The weight of each variable, and under None the constant. They may be symbolic sizes."""
    if (constant := ir.as_extent(expr)) is not None:
        return {None: constant}
    if isinstance(expr, Var):
        return {expr: 1}
    if isinstance(expr, tirx.Cast) and {ir.dtype_of(x) for x in (expr, expr.value)} <= _INDICES:
        return linear_form(expr.value)
    if not isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul):
        return None
    if (a := linear_form(expr.a)) is None or (b := linear_form(expr.b)) is None:
        return None
    if isinstance(expr, tirx.Mul):
        a, b = (b, a) if a.keys() == {None} else (a, b)
        return {var: x * b[None] for var, x in a.items()} if b.keys() == {None} else None
    sign = 1 if isinstance(expr, tirx.Add) else -1
    return {var: a.get(var, 0) + sign * b.get(var, 0) for var in a | b}


def with_tidy_indices(root: Any, axes: Sequence[Axis]) -> Any:
    """Simplified, and in 32 bits where they fit."""
    analyzer = ir.analyzer_over(extents := {axis.var: axis.extent for axis in axes})

    def divided(digit: ir.Expr) -> ir.Expr:
        """TVM cannot take a position apart by symbolic sizes."""
        base, dtype = ir.as_extent(digit.b), ir.dtype_of(digit)
        if not is_symbolic(base) or (line := linear_form(digit.a)) is None:
            return digit
        whole = {var: y for var, x in line.items() if (y := _quotient(x, base)) is not None}
        rest = {var: weight for var, weight in line.items() if var not in whole}
        if not rest.keys() <= {None, *extents} or not all(x >= 0 for x in rest.values()):
            return digit
        if not sum(x * (1 if var is None else extents[var] - 1) for var, x in rest.items()) < base:
            return digit
        terms = (rest if isinstance(digit, tirx.FloorMod) else whole).items()
        products = (
            ir.cast(dtype, x) * ir.cast(dtype, 1 if var is None else var) for var, x in terms
        )
        return sum(products, tirx.const(0, dtype))

    def tidy(access: Any) -> Any:
        indices = ir.rewrite(list(access.indices), (tirx.FloorDiv, tirx.FloorMod), divided)
        indices = [x if ir.loads(x) else analyzer.simplify(x) for x in indices]
        if isinstance(access, TensorLoad):
            return tirx.BufferLoad(access.source, indices)
        return tirx.BufferStore(access.buffer, access.value, indices)

    root = ir.rewrite(ir.narrow_indices(root, analyzer), (TensorLoad, tirx.BufferStore), tidy)
    return ir.with_plain_indices(ir.narrow_indices(root, analyzer))
