"""Matrix products and attention, spelled so that the rules recognise them."""

from collections.abc import Sequence
from math import inf

from tvm import tirx
from tvm.ir import TensorLoad

from autosched.analysis.stage import Axis
from autosched.graph.addresses import linear_form, strides_in
from autosched.graph.nodes import Graph, Reduction, Value, widened
from autosched.tir import dtypes, ir


def matmul(graph: Graph, a: Value, b: Value, shape: Sequence[int], dtype: str) -> Value:
    """With NumPy's rules for vectors and batches."""
    (a, left), (b, right) = _operand(graph, a), _operand(graph, b)
    has_rows, has_columns = len(a.shape) > 1, len(b.shape) > 1
    batches = len(shape) - has_rows - has_columns

    def term(*indices: ir.Expr) -> ir.Expr:
        batch, (*own, k) = indices[:batches], indices[batches:]
        x, y = a(*batch, *own[:has_rows], k), b(*batch, k, *own[has_rows:])
        return factor(x, a.dtype, dtype) * factor(y, b.dtype, dtype)

    total = graph.compute("matmul", shape, dtype, term, summed(a.shape[-1]))
    if left * right == 1:
        return total
    scale = tirx.const(left * right, widened(dtype))
    return graph.compute("scale", shape, dtype, lambda *i: total(*i) * scale, in_order=True)


def attention(
    graph: Graph, inputs: Sequence[Value], scale: float | None, diagonal: int | None
) -> Value:
    """Of Q, K and V as [batch, token, head, feature], and perhaps a bias. A query sees keys up to
    `diagonal` past its own position, if that is given. One that sees none gives zeros."""
    by_head = (graph.permute(each, (0, 2, 1, 3)) for each in inputs[:3])
    (q, left), (k, right), (v, gain) = (_operand(graph, each) for each in by_head)
    (batch, heads, queries, depth), (_, kv_heads, keys, columns) = q.shape, v.shape
    dtype, wide, sharing = inputs[0].dtype, widened(q.dtype), heads // kv_heads
    rate = tirx.const(left * right * (depth**-0.5 if scale is None else scale), wide)
    square = batch, heads, queries, keys

    def product(b: ir.Expr, h: ir.Expr, i: ir.Expr, j: ir.Expr, d: ir.Expr) -> ir.Expr:
        key = factor(k(b, h // sharing, j, d), k.dtype, wide)
        return factor(q(b, h, i, d), q.dtype, wide) * key

    def score(b: ir.Expr, h: ir.Expr, i: ir.Expr, j: ir.Expr) -> ir.Expr:
        value = products(b, h, i, j) * rate
        value = value + ir.cast(wide, bias[0](b, h, i, j)) if bias else value
        hidden = tirx.const(-inf, wide) if may_see_none else tirx.min_value(wide)
        return value if diagonal is None else tirx.if_then_else(j <= i + diagonal, value, hidden)

    def weight(*at: ir.Expr) -> ir.Expr:
        # A row that sees any key has a sum of at least 1.
        least = tirx.const(1e-30, wide)
        return exp(*at) / (tirx.max(total(*at[:3]), least) if may_see_none else total(*at[:3]))

    def mix(b: ir.Expr, h: ir.Expr, i: ir.Expr, e: ir.Expr, j: ir.Expr) -> ir.Expr:
        element = factor(v(b, h // sharing, j, e), v.dtype, wide)
        return factor(weights(b, h, i, j), v.dtype, wide) * element

    bias = [_keys_innermost(graph, each) for each in inputs[3:] if not ir.is_constant(each.expr, 0)]
    may_see_none = bool(bias) or (diagonal or 0) < 0
    products = graph.compute("attention", square, wide, product, summed(depth))
    scores = graph.compute("scores", square, wide, score)
    highest = Reduction([keys], tirx.Max, tirx.min_value(wide))
    top = graph.compute("max", square[:3], wide, scores, highest)
    exp = graph.compute("exp", square, wide, lambda *at: tirx.exp(scores(*at) - top(*at[:3])))
    total = graph.compute("sum", square[:3], wide, exp, Reduction([keys]))
    weights = graph.compute("weights", square, v.dtype, weight)
    shape = *square[:3], columns
    mixed = graph.compute("mix", shape, dtype, mix, summed(keys))
    result = graph.compute("scale", shape, dtype, lambda *at: mixed(*at) * tirx.const(gain, wide))
    return graph.permute(mixed if gain == 1 else result, (0, 2, 1, 3))


def _operand(graph: Graph, value: Value) -> tuple[Value, float]:
    """As a constant times a window on a buffer, which is what a copy engine can move."""
    core, scale = ir.unscaled(value.expr)
    if isinstance(core, TensorLoad) and dtypes.holds(value.dtype, graph.owner(core).dtype):
        batch = {axis.var: 0 for axis in value.axes[:-2]}
        if linear_form(ir.substitute(core, batch), [x for x in value.axes[-2:] if x.extent != 1]):
            return Value(value.axes, graph.owner(core).dtype, core), scale
    *_, across, along = 0, 0, *strides_in(value.expr, value.axes)
    order = list(range(len(value.axes)))
    if across == 1 < along < inf:  # As it lies, so that a gradient's two products share one copy.
        order[-2:] = order[:-3:-1]
    return graph.permute(graph.dense(graph.permute(value, order)), order), 1.0


def _keys_innermost(graph: Graph, bias: Value) -> Value:
    """A table of relative positions comes with its heads innermost. Weights turn at no cost."""
    if not (isinstance(bias.expr, TensorLoad) and graph.is_fixed(bias)):
        return bias
    used = ir.variables(bias.expr)
    axes = [axis if axis.var in used else Axis(axis.var, 1, False) for axis in bias.axes]
    return graph.dense(Value(axes, bias.dtype, bias.expr))


def factor(element: ir.Expr, dtype: str, result: str) -> ir.Expr:
    """Rounded to its own dtype even within a kernel, since that decides the instruction."""
    return ir.cast(widened(result), ir.cast(dtype, element))


def summed(*extents: int) -> Reduction:
    return Reduction(extents, is_product=True)
