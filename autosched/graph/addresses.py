"""How the loads of one loop nest walk through memory, and splitting its axes to suit them."""

from collections.abc import Sequence
from functools import reduce
from math import inf, prod
from typing import Any

import numpy as np
import tvm
from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad, Var

from autosched.analysis.stage import Axis
from autosched.graph.sizes import sizes_in
from autosched.tir import dtypes, ir, symbolic
from autosched.tir.effects import call_name
from autosched.tir.shields import Analyzer
from autosched.tir.symbolic import Indices

_COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)
_DIVISIONS = tirx.FloorDiv, tirx.FloorMod
_LOGICAL = {
    tirx.And: tirx.And, tirx.BitwiseAnd: tirx.And, tirx.Or: tirx.Or, tirx.BitwiseOr: tirx.Or,
}  # fmt: skip


def new_axis(extent: int, reduction: bool = False) -> Axis:
    return Axis(Var("k" if reduction else "i", "int32"), extent, reduction)


def analyzer_of(axes: Sequence[Axis]) -> Analyzer:
    return ir.analyzer_over({axis.var: axis.extent for axis in axes})


def is_huge(shape: Sequence[int]) -> bool:
    """Whether 32 bits cannot count its elements. Symbolic sizes are kept below that."""
    return not symbolic.is_symbolic(*shape) and prod(shape) >= ir.INT32_LIMIT


def position(indices: Sequence[ir.Expr], shape: Sequence[int]) -> ir.Expr:
    """In row-major order."""
    indices = [ir.cast("int64", each) for each in indices] if is_huge(shape) else indices
    flat = tirx.const(0, "int32")
    for index, extent in zip(indices, shape, strict=True):
        flat = flat * extent + index
    return flat


def digits(flat: ir.Expr, shape: Sequence[int]) -> list[ir.Expr]:
    """The inverse of `position`."""
    found = [flat // prod(shape[n + 1 :]) for n in range(len(shape))]
    found = [each % shape[n] if n else each for n, each in enumerate(found)]
    return [ir.cast("int32", each) for each in found] if is_huge(shape) else found


def offset_of(load: TensorLoad, analyzer: Analyzer) -> ir.Expr:
    return analyzer.simplify(ir.merged_offset(load.source, load.indices, analyzer))


def _polynomial(load: TensorLoad, axes: Sequence[Axis]) -> tuple[Indices, Any] | None:
    """Its offset, if there are symbolic sizes."""
    flat = (known := Indices(axes)).offset(load.source, load.indices) if symbolic.active() else None
    return None if flat is None else (known, flat)


def _offset(load: TensorLoad, axes: Sequence[Axis]) -> ir.Expr:
    if polynomial := _polynomial(load, axes):
        return Indices.spell(*polynomial)
    return offset_of(load, analyzer_of(axes))


def linear_form(load: TensorLoad, axes: Sequence[Axis]) -> list[int] | None:
    """The stride of each axis and then the start, if the address is linear."""
    if polynomial := _polynomial(load, axes):
        return Indices.linear_form(*polynomial)
    indices, strides = list(load.indices), {axis.var: 0 for axis in axes}
    if not symbolic.active() and all(type(x) is Var and x in strides for x in indices):
        shape = ir.shape_of(load.source)  # Most are so, and need no simplifier.
        for n, index in enumerate(indices):
            strides[index] += prod(shape[n + 1 :])
        return [*(strides[axis.var] * (axis.extent != 1) for axis in axes), 0]
    offset = _offset(load, axes)
    if not axes:
        return [int(offset)] if isinstance(offset, tirx.IntImm) else None
    found = tvm.sym.detect_linear_equation(offset, [axis.var for axis in axes])
    is_known = len(found) and all(isinstance(each, tirx.IntImm) for each in found)
    return [int(each) for each in found] if is_known else None


def strides_in(value: ir.Expr, axes: Sequence[Axis]) -> list[float]:
    """How far the first step along each axis goes in the largest array that a value loads."""
    loads = [load for load in ir.loads(value) if not ir.loads(load.indices)]
    if not loads:
        return [inf] * len(axes)
    load = max(loads, key=lambda each: symbolic.sampled(ir.bytes_of(each.source)))
    offset, analyzer = ir.flat_offset(load.source, load.indices), analyzer_of([])
    origin = {axis.var: 0 for axis in axes}

    def stride(axis: Axis) -> float:
        moved = ir.substitute(offset, origin | {axis.var: int(axis.extent != 1)})
        gap = ir.as_extent(analyzer.simplify(moved - ir.substitute(offset, origin)))
        return inf if gap is None else abs(symbolic.sampled(gap)) or inf

    return list(map(stride, axes))


def covering(load: TensorLoad, axes: Sequence[Axis]) -> list[Axis] | None:
    """The axes that the load uses, outermost in memory first, if they visit each element once."""
    form = linear_form(load, axes)
    if form is None or form[-1] != 0:
        return None
    order, size = [], 1
    for _, n in sorted((symbolic.sampled(x), n) for n, x in enumerate(form[:-1]) if x != 0):
        if form[n] != size:
            return None
        order.append(axes[n])
        size *= axes[n].extent
    return order[::-1] if size == prod(ir.shape_of(load.source)) else None


def divides(inner: int, extent: int) -> bool:
    """Into two axes, of which neither is always 1."""
    return inner not in (1, extent) and symbolic.sampled(inner) > 0 and extent % inner == 0


def split(axes: Sequence[Axis], value: ir.Expr, var: Var, inner: int) -> tuple[list[Axis], ir.Expr]:
    (n,) = (n for n, axis in enumerate(axes) if axis.var.same_as(var))
    high, low = (new_axis(size, axes[n].reduction) for size in (axes[n].extent // inner, inner))
    finer = [*axes[:n], high, low, *axes[n + 1 :]]
    return finer, tidied(ir.substitute(value, {var: high.var * inner + low.var}), finer)


def find_division(value: ir.Expr, axes: Sequence[Axis]) -> tuple[Var, int] | None:
    """An axis that some address divides, and by what, if splitting it would end that."""
    extents = {axis.var: axis.extent for axis in axes}
    for load in (each for each in ir.loads(value) if ir.find(each, _DIVISIONS)):
        for each in ir.find(_offset(load, axes), _DIVISIONS):
            inner = ir.as_extent(each.b) if isinstance(each.a, Var) and each.a in extents else None
            if inner is not None and divides(inner, extents[each.a]):
                return each.a, inner
    return None


def tidied(value: ir.Expr, axes: Sequence[Axis]) -> ir.Expr:
    """With simple indices, and no choice that is already made. Arithmetic on data is kept."""
    analyzer, polynomials = analyzer_of(axes), symbolic.active() and Indices(axes)

    def index(given: ir.Expr) -> ir.Expr:
        if not (polynomials and sizes_in(given)) or (found := polynomials.read(given)) is None:
            return analyzer.simplify(given)
        # An index fits 32 bits, but what is divided on the way to it need not.
        is_wide = any(ir.dtype_of(x) == "int64" for x in ir.find(given, _DIVISIONS))
        if is_wide and polynomials.divisions(found):
            return analyzer.simplify(given)
        return polynomials.spell(found)

    def simplified(load: TensorLoad) -> ir.Expr:
        indices = [x if isinstance(x, Var) else index(x) for x in load.indices]
        return tirx.BufferLoad(load.source, indices)

    def tidy(node: Any) -> ir.Expr:
        if isinstance(node, TensorLoad):
            if not ir.find([x for x in node.indices if not ir.loads(x)], tirx.Cast):
                return simplified(node)
            # PyTorch counts in 64 bits, and only in 32 do the rules see that a walk is linear.
            for _ in range(2):
                node = simplified(ir.without_round_trips(ir.narrow_indices(node, analyzer)))
            return node
        if isinstance(node, _COMPARISONS):
            # Relax's `where` asks whether its condition, as a number, is above zero.
            is_test = isinstance(node, tirx.LT) and ir.is_constant(node.a, 0)
            if is_test and isinstance(node.b, tirx.Cast) and ir.dtype_of(node.b.value) == "bool":
                return node.b.value
            if (condition := _behind(node)) is not None:
                return condition
            if any(map(_is_data, ir.find(node, Expr))):
                return node
            if polynomials and (holds := polynomials.decide(node)) is not None:
                return tirx.const(holds, "bool")
            if ir.dtype_of(node.a) == "int64":
                # Positions, as a mask compares them. Only in 32 bits does it skip tiles.
                return analyzer.simplify(ir.narrow_indices(node, analyzer))
            return known if isinstance(known := analyzer.simplify(node), tirx.IntImm) else node
        if isinstance(node, Call) and call_name(node) == "pow":
            base, power = node.args
            if ir.is_constant(base, 2):
                return tirx.exp2(power)
            is_small = ir.is_constant(power, 2) or ir.is_constant(power, 3)
            return reduce(tirx.Mul, [base] * int(power.value)) if is_small else node
        if isinstance(node, tirx.Cast):
            return tirx.const(node.value.value, ir.dtype_of(node)) if _is_exact_cast(node) else node
        if isinstance(node, tirx.BitwiseNot | tirx.Not) and ir.dtype_of(node) == "bool":
            is_known = isinstance(node.a, tirx.IntImm)
            return tirx.const(not node.a.value, "bool") if is_known else tirx.Not(node.a)
        if type(node) in _LOGICAL and ir.dtype_of(node) == "bool":
            node = _LOGICAL[type(node)](node.a, node.b)
            for one, other in ((node.a, node.b), (node.b, node.a)):
                if isinstance(one, tirx.IntImm):
                    return other if bool(one.value) == isinstance(node, tirx.And) else one
        elif (parts := ir.choice_parts(node)) and isinstance(parts[0], tirx.IntImm):
            return parts[1] if parts[0].value else parts[2]
        return node

    kinds = (
        TensorLoad,
        *_COMPARISONS,
        *_LOGICAL,
        tirx.Not,
        tirx.BitwiseNot,
        tirx.Cast,
        tirx.Select,
        Call,
    )
    return ir.rewrite(value, kinds, tidy)


def _behind(test: ir.Expr) -> ir.Expr | None:
    """The condition of a choice of two numbers that is compared with one, as in `tril() == 0`."""
    condition, *sides = ir.choice_parts(test.a) or [None]
    are_numbers = all(isinstance(x, tirx.IntImm | tirx.FloatImm) for x in (*sides, test.b))
    if not (sides and are_numbers and isinstance(test, tirx.EQ | tirx.NE)):
        return None
    first, second = ((x.value == test.b.value) == isinstance(test, tirx.EQ) for x in sides)
    return None if first == second else condition if first else tirx.Not(condition)


def _is_exact_cast(cast: ir.Expr) -> bool:
    """Whether it is of a constant that it does not change."""
    if not isinstance(cast.value, tirx.IntImm | tirx.FloatImm):
        return False
    number, dtype = cast.value.value, ir.dtype_of(cast)
    with np.errstate(all="ignore"):
        return bool(np.array(number).astype(dtypes.as_numpy(dtype)).item() == number)


def _is_data(expr: ir.Expr) -> bool:
    return isinstance(expr, TensorLoad) or dtypes.is_float(ir.dtype_of(expr))
