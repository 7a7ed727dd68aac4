"""The operators whose definitions in TVM would not fuse well, or would not fold."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import TYPE_CHECKING, Any

from tvm import relax, tirx
from tvm.ir import Call, Var

from autosched.graph import Value, convolutions, products
from autosched.graph.addresses import is_huge
from autosched.graph.nodes import widened
from autosched.relax import extras, idioms, lookups, norms, ordering
from autosched.relax.operators import dtype_of, name_of, shape_of, tensors_in
from autosched.tir import dtypes, ir
from autosched.tir.symbolic import is_symbolic, read_outer

if TYPE_CHECKING:
    from autosched.relax.translating import Translation

RESHAPES = frozenset({"reshape", "flatten", "squeeze", "expand_dims", "nn.batch_flatten"})
CONVOLUTIONS = frozenset({"nn.conv1d", "nn.conv2d", "nn.conv3d"})
_TRANSPOSED = frozenset(f"{name}_transpose" for name in CONVOLUTIONS)
ATTENTIONS = frozenset({"nn.attention", "nn.attention_bias"})
_OF_ANY_SIZE = RESHAPES | {
    "matmul", "permute_dims", "astype", "nn.softplus", "variance", "take", "index_tensor",
}  # fmt: skip


def needs_numbers(call: Any) -> bool:
    """Whether a size is symbolic that tiles must cover whole, or that lays weights out."""
    if (name := name_of(call)) in ATTENTIONS:
        (*_, heads, depth), (*_, shared, columns) = (shape_of(call.args[n]) for n in (0, 2))
        return is_symbolic(depth, columns, heads // shared)
    if name in ("sort", "argsort"):
        return is_symbolic(*shape_of(call)[call.attrs.axis :][:1])
    return name in CONVOLUTIONS | _TRANSPOSED and is_symbolic(*shape_of(call.args[1]))


def needs_64_bits(call: Call) -> bool:
    """Whether its own translation would count more elements than 32 bits can."""
    if (name := name_of(call)) in ("argmax", "argmin"):
        return is_huge([shape_of(call.args[0])[n] for n in norms.reduced_axes(call)])
    tensors = (x for x in (call, *tensors_in(call)) if isinstance(x.ty, relax.TensorType))
    return name not in _OF_ANY_SIZE and any(is_huge(shape_of(x)) for x in tensors)


def own_translation(call: Call) -> Callable[[Translation, Call], Any] | None:
    name = name_of(call)
    if name in CONVOLUTIONS | _TRANSPOSED:
        layouts = call.attrs.data_layout + call.attrs.kernel_layout + call.attrs.out_layout
        return _convolution if layouts.isalpha() and layouts.isupper() else None
    if name in ATTENTIONS:
        return _attention if call.attrs.window_size is None else None
    if name == "nn.batch_norm":
        return None if call.attrs.training else _batch_norm
    if name == "arange":
        return None if None in map(_number, call.args) else _arange
    if name == "shape_to_tensor":
        extents = call.args[0].ty.values
        return None if extents is None or None in map(read_outer, extents) else _extents
    own = {
        "matmul": _matmul, "permute_dims": _permute, "astype": _astype,
        "nn.softplus": idioms.softplus, **dict.fromkeys(RESHAPES, _reshape),
    }  # fmt: skip
    others = (each.translation(call) for each in (lookups, norms, ordering, extras))
    return own.get(name) or next(filter(None, others), None)


def _reshape(known: Translation, call: Call) -> Value:
    return known.graph.reshape(known[call.args[0]], shape_of(call))


def _permute(known: Translation, call: Call) -> Value:
    value, axes = known[call.args[0]], call.attrs.axes
    order = range(len(value.shape))[::-1] if axes is None else [int(axis) for axis in axes]
    return known.graph.permute(value, order)


def _astype(known: Translation, call: Call) -> Value:
    value, dtype = known[call.args[0]], dtype_of(call)
    if dtype == value.dtype:
        return value
    return known.graph.compute("cast", value.shape, dtype, lambda *i: ir.cast(dtype, value(*i)))


def _number(expr: Any) -> Any:
    return expr.value if isinstance(expr, tirx.FloatImm) else read_outer(expr)


def _arange(known: Translation, call: Call) -> Value:
    """TVM would make a table of it, which hides what a mask lets through."""
    (start, _, step), dtype = map(_number, call.args), dtype_of(call)
    exact = "float64" if isinstance(start, float) or isinstance(step, float) else "int64"

    def element(index: ir.Expr) -> ir.Expr:
        return ir.cast(dtype, ir.cast(exact, index) * ir.cast(exact, step) + ir.cast(exact, start))

    return known.graph.compute("arange", shape_of(call), dtype, element)


def _extents(known: Translation, call: Call) -> Value:
    first, *others = (ir.cast("int64", read_outer(each)) for each in call.args[0].ty.values)

    def element(index: ir.Expr) -> ir.Expr:
        value = first
        for n, extent in enumerate(others, 1):
            value = tirx.Select(index < n, value, extent)
        return value

    return known.graph.compute("shape", shape_of(call), "int64", element)


def _matmul(known: Translation, call: Call) -> Value:
    a, b = (known[each] for each in call.args)
    return products.matmul(known.graph, a, b, shape_of(call), dtype_of(call))


def _attention(known: Translation, call: Call) -> Value:
    inputs, scale = [known[each] for each in call.args], call.attrs.scale
    extra_keys, diagonal = inputs[1].shape[1] - inputs[0].shape[1], None
    if call.attrs.causal_mask is not None:
        diagonal = {"TopLeft": 0}.get(call.attrs.causal_mask)
        diagonal = max(extra_keys, -extra_keys) if diagonal is None else diagonal
    return products.attention(known.graph, inputs, None if scale is None else scale.value, diagonal)


def _convolution(known: Translation, call: Call, gain: Value | None = None) -> Value:
    """`gain` multiplies each filter."""
    graph, attrs = known.graph, call.attrs
    sides = "DHW"[5 - len(attrs.data_layout) :]
    inner = f"N{sides}C"
    x = graph.permute(known[call.args[0]], [attrs.data_layout.index(c) for c in inner])
    w = graph.permute(known[call.args[1]], [attrs.kernel_layout.index(c) for c in f"O{sides}I"])
    if gain is not None:
        w = graph.compute("scale", w.shape, w.dtype, lambda o, *i, w=w: w(o, *i) * gain(o))
    shape = [shape_of(call)[attrs.out_layout.index(c)] for c in inner]
    steps = attrs.strides, attrs.padding, attrs.dilation
    lists = ([int(n) for n in each][: len(sides)] for each in steps)
    kind = int(attrs.groups), name_of(call) in _TRANSPOSED, known.is_gpu
    window = convolutions.ConvWindow(next(lists), next(lists), next(lists), *kind)
    is_short = convolutions.has_short_runs(x, window)
    define = convolutions.convolution_by_rows if is_short else convolutions.convolution
    result = define(graph, x, w, shape, dtype_of(call), window)
    if graph.maker in known.turned:
        result = graph.copy(graph.permute(result, [inner.index(c) for c in f"NC{sides}"]))
        inner = f"NC{sides}"
    return graph.permute(result, [inner.index(c) for c in attrs.out_layout])


def _batch_norm(known: Translation, call: Call) -> list[Value]:
    """As a gain and a shift for each channel. A convolution's weights take the gain."""
    graph, attrs, source = known.graph, call.attrs, call.args[0]
    x, gamma, beta, mean, variance = (known[each] for each in call.args)
    axis, wide = int(attrs.axis) % len(x.shape), widened(x.dtype)

    def gain_of(c: ir.Expr) -> ir.Expr:
        spread = tirx.sqrt(ir.cast(wide, variance(c)) + tirx.const(attrs.epsilon, wide))
        return ir.cast(wide, gamma(c) if attrs.scale else 1) / spread

    def shift_of(c: ir.Expr) -> ir.Expr:
        centre = ir.cast(wide, mean(c))
        if bias is not None:
            centre -= bias(*(c if n == axis else 0 for n in range(len(x.shape))))
        return ir.cast(wide, beta(c) if attrs.center else 0) - centre * gain(c)

    gain = graph.compute("batch_norm", mean.shape, wide, gain_of)
    conv, bias = _convolution_before(known, source, axis) if graph.is_fixed(gain) else (None, None)
    shift = graph.compute("batch_norm", mean.shape, wide, shift_of)
    x = x if conv is None else _convolution(known, conv, gain)

    def element(*at: ir.Expr) -> ir.Expr:
        return (x(*at) * gain(at[axis]) if conv is None else x(*at)) + shift(at[axis])

    return [graph.compute("batch_norm", x.shape, x.dtype, element), mean, variance]


def _convolution_before(known: Translation, var: Var, axis: int) -> tuple[Any, Value | None]:
    """The convolution with constant weights that a variable alone is made of, and its bias."""
    call: Any = known.exprs.get(var)
    bias = None
    if name_of(call) == "add" and len(known.users[var]) == 1 and known.is_weight(call.args[1]):
        var, bias = call.args[0], known[call.args[1]]
        lengths = (1,) * (len(shape_of(call)) - len(bias.shape)) + bias.shape
        is_bias = prod(lengths) == lengths[axis] and shape_of(var) == shape_of(call)
        call = known.exprs.get(var) if is_bias else None
    if name_of(call) not in CONVOLUTIONS or len(known.users[var]) != 1:
        return None, None
    fits = call.attrs.out_layout[axis] == "C" and dtypes.is_float(dtype_of(call.args[1]))
    return (call, bias) if fits and known.is_weight(call.args[1]) else (None, None)
