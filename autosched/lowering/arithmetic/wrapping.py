"""Integers that wrap around. To C, LLVM and TVM's simplifier, a signed one never overflows."""

import operator
from itertools import product
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import Call, Expr, Range, TensorLoad, Var

from autosched.hardware import Hardware
from autosched.steps import marks
from autosched.tir import dtypes, ir, shields, symbolic

_EXACTLY: dict[type, Any] = {
    tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul,
    tirx.LShift: lambda a, b: a << max(0, min(b, 64)), tirx.BitwiseNot: operator.invert,
    tirx.Cast: int,
}  # fmt: skip
_MARKS = {kind: shields.register(f"wrapping_{kind.__name__}") for kind in _EXACTLY}
_KINDS = {op: kind for kind, op in _MARKS.items()}
_RING = (tirx.Add, tirx.Sub, tirx.Mul)
_LARGE = 1 << 16
"""No stride or edge is taken to be a hash's multiplier below this."""


def mark_wrapping(nest: ir.Stmt) -> ir.Stmt:
    """Shield each operation that may overflow. Indices, and conditions on the loops, are taken not
    to unless they hash, so that they can still be analysed."""
    marker = _Marker(nest)

    def in_statement(node: ir.Stmt) -> ir.Stmt:
        if isinstance(node, tirx.BufferStore):
            value = node.value if node in marker.products else marker.stored(node)
            return tirx.BufferStore(node.buffer, value, list(map(marker.position, node.indices)))
        if isinstance(node, tirx.Bind):
            return tirx.Bind(node.var, marker.value(node.value))
        if isinstance(node, tirx.While):
            return tirx.While(marker.value(node.condition), node.body)
        return tirx.IfThenElse(marker.value(node.condition), node.then_case, node.else_case)

    return ir.rewrite(
        nest, (tirx.BufferStore, tirx.Bind, tirx.While, tirx.IfThenElse), in_statement
    )


class _Marker:
    def __init__(self, nest: ir.Stmt) -> None:
        ranges = {loop.loop_var: (loop.min, loop.extent) for loop in ir.find(nest, tirx.For)}
        ranges |= {x.var: (x.dom.min, x.dom.extent) for x in ir.find(nest, tirx.IterVar) if x.dom}
        self._counters = set(ranges)
        extents = {
            var: ir.as_extent(n) for var, (low, n) in ranges.items() if ir.is_constant(low, 0)
        }
        self._analyzer, domain = ir.analyzer_over({}), symbolic.active()
        for var, extent in extents.items():
            # Unlike `ir.bind_extent`, this must not narrow the sizes that the kernel serves.
            end = domain.bounds(extent)[1] if domain else extent
            if end is not None and end <= dtypes.limits(dtype := ir.dtype_of(var))[1]:
                self._analyzer.bind(var, Range(tirx.const(0, dtype), tirx.const(end, dtype)))
        blocks = ir.find(nest, s_tir.SBlock)
        self.products = {block.body for block in blocks if marks.INTRINSIC in block.annotations}
        self._totals = {region.source for x in blocks if x.init is not None for region in x.writes}

    def stored(self, store: ir.Stmt) -> ir.Expr:
        """A reduction's own operator stays, for the lowering to recognise."""

        def kept(expr: ir.Expr) -> ir.Expr:
            if type(expr) in _RING and store.buffer in ir.variables(expr):
                return type(expr)(kept(expr.a), kept(expr.b))
            return self.value(expr)

        return (kept if store.buffer in self._totals else self.value)(store.value)

    def value(self, expr: ir.Expr) -> ir.Expr:
        def visit(node: ir.Expr, mutator: Any) -> ir.Expr:
            if isinstance(node, TensorLoad):
                return self.position(node)
            if isinstance(node, ir.COMPARISONS) and self._counts(node):
                return self.position(node)
            node = mutator.default_mutate(node)
            return _marked(node) if self._may_overflow(node) else node

        return tvm_ffi.structural_mutate(expr, ((TensorLoad, *ir.COMPARISONS, *_EXACTLY), visit))

    def position(self, expr: ir.Expr, is_seen: bool = False) -> ir.Expr:
        """Wrapping `is_seen` only by an operation outside the ring."""
        if isinstance(expr, TensorLoad):
            return tirx.BufferLoad(expr.source, list(map(self.position, expr.indices)))
        if not ir.find(expr, (tirx.Mul, tirx.LShift, tirx.Cast)):
            return expr

        def inside(node: ir.Expr, mutator: Any) -> ir.Expr:
            if node.same_as(expr):
                return mutator.default_mutate(node)
            return self.position(node, is_seen or not isinstance(expr, _RING))

        node = tvm_ffi.structural_mutate(expr, (Expr, inside))
        return _marked(node) if _hashes(node, is_seen) and self._may_overflow(node) else node

    def _counts(self, test: ir.Expr) -> bool:
        """Whether it is a condition on the loops. An argmax's test of its totals is not."""
        if "int" not in ir.dtype_of(test.a) or self._counters.isdisjoint(_summands(test)):
            return False
        return self._totals.isdisjoint(ir.variables(test))

    def _may_overflow(self, node: ir.Expr) -> bool:
        if type(node) not in _EXACTLY:
            return False
        operands = shields.operands_of(node)
        if not all("int" in ir.dtype_of(each) for each in (node, *operands)):
            return False
        results = [_EXACTLY[type(node)](*ends) for ends in product(*map(self._ends, operands))]
        low, high = dtypes.limits(ir.element_of(node))
        return bool(min(results) < low or max(results) > high)

    def _ends(self, expr: ir.Expr) -> tuple[int, int]:
        """TVM's bounds are int64, whose extremes stand for no bound."""
        bound = self._analyzer.const_int_bound(expr)
        low, high = dtypes.limits(ir.element_of(expr))
        low = low if bound.min_value < 2 - 2**63 else bound.min_value
        high = high if bound.max_value > 2**63 - 2 else bound.max_value
        return int(low), int(high)


def _summands(expr: ir.Expr) -> set[Var]:
    """Its variables, but for those that only say which element is loaded."""

    def chosen(node: ir.Expr) -> ir.Expr:
        parts = ir.choice_parts(node)
        return tirx.Max(*parts[1:]) if parts and ir.loads(node) else node

    return ir.unloaded_variables(ir.rewrite(expr, (Call, tirx.Select), chosen))


def _hashes(node: ir.Expr, is_seen: bool) -> bool:
    if type(node) not in _EXACTLY:
        return False
    operands = shields.operands_of(node)
    if isinstance(node, tirx.Cast):
        return dtypes.size(ir.element_of(node)) < 4 or ir.dtype_of(node).startswith("uint")
    if dtypes.is_float(ir.dtype_of(node)) or not is_seen:
        return False
    if ir.dtype_of(node) not in ("int32", "int64") or any(map(_is_marked, operands)):
        return True
    largest = max((abs(x.value) for x in operands if isinstance(x, tirx.IntImm)), default=0)
    if isinstance(node, tirx.LShift):
        return 2**largest >= _LARGE
    return isinstance(node, tirx.Mul) and (largest >= _LARGE or all(map(ir.loads, operands)))


def _marked(node: ir.Expr) -> ir.Expr:
    return Call(_MARKS[type(node)], shields.operands_of(node), ret_ty=node.ty)


def _is_marked(expr: ir.Expr) -> bool:
    return isinstance(expr, Call) and expr.op in _KINDS


def spell_wrapping(body: ir.Stmt, hardware: Hardware) -> ir.Stmt:
    """The result's bits are reinterpreted, since TVM would bound a cast to its dtype wrongly."""

    def spelled(call: Call) -> ir.Expr:
        if (kind := _KINDS.get(call.op)) is None:
            return call
        dtype, bits = ir.dtype_of(call), 8 * dtypes.size(ir.element_of(call))
        own = ir.with_element(call, f"uint{bits}")
        wide = ir.with_element(call, _computed_in(kind, ir.element_of(call), hardware))
        wide = own if hardware.kind == "cuda" and "x" in dtype else wide
        operands = [x if ir.dtype_of(x) == wide else tirx.Cast(wide, x) for x in call.args]
        exact = call.args[0] if kind is tirx.Cast else kind(*operands)
        result = tirx.Cast(own, _opaque(exact) if kind is tirx.Cast or "x" in dtype else exact)
        return result if own == dtype else Call("tirx.reinterpret", [result], ret_ty=dtype)

    return ir.rewrite(body, Call, spelled)


def _opaque(value: ir.Expr) -> ir.Expr:
    """TVM casts a constant, or a ramp's base and stride, at once, and fails if one does not fit."""
    dtype = ir.dtype_of(value)
    if not dtype.startswith("int") or isinstance(value, TensorLoad):
        return value
    is_folded = isinstance(shields.Analyzer().simplify(value), tirx.IntImm | tirx.Ramp)
    return Call("tirx.reinterpret", [value], ret_ty=f"u{dtype}") if is_folded else value


def _computed_in(kind: type, dtype: str, hardware: Hardware) -> str:
    """C computes narrow types as signed. TVM tells LLVM that no integer of 32 bits or more
    overflows, unsigned ones included; LLVM narrows the operation again."""
    bits = 8 * dtypes.size(dtype)
    if hardware.kind == "cuda":
        return f"uint{max(bits, 32)}"
    if kind not in _RING or bits < 32:
        return dtype
    return f"{'uint' if dtype.startswith('u') and kind is not tirx.Sub else 'int'}{2 * bits}"
