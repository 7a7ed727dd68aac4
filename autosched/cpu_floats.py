"""Respelling the operations that TVM cannot compile for a CPU as they are written."""

from tvm import s_tir, tirx
from tvm.ir import Call, Expr, TensorLoad, Var

from autosched import booleans, effects, ir

_SPELLED_OUT = ("tanh", "sinh", "cosh", "tan")
_SUFFIXES = {"float32": "f", "float64": ""}
_FLOAT8 = {"float8_e4m3fn": (3, 7, 0x7F), "float8_e5m2": (2, 15, 0x7C)}
"""The bits of the fraction, the exponent's bias, and the first code that is not finite."""


def respell(body: ir.Stmt) -> ir.Stmt:
    body = ir.rewrite(_with_exact_float8(_with_stored_bindings(body)), Call, _in_float32)
    return ir.rewrite(booleans.on_integers(body), Call, _from_library)


def _with_stored_bindings(body: ir.Stmt) -> ir.Stmt:
    """TVM widens bfloat16 and float8 in what is stored, but not in what is bound."""
    cells = {
        bind.var: ir.new_buffer(bind.var.name, [1], _cell_type(bind.var), "local")
        for bind in ir.find(body, tirx.Bind)
        if any(map(_is_narrow, ir.find(bind.value, Expr)))
    }

    def store(node: ir.Stmt) -> ir.Stmt:
        if isinstance(node, tirx.SeqStmt):
            return ir.sequence(node.seq)
        if node.var not in cells:
            return node
        cell, value = cells[node.var], ir.cast(_cell_type(node.var), node.value)
        return ir.sequence([tirx.AllocBuffer(cell), tirx.BufferStore(cell, value, [0])])

    if not cells:
        return body
    stored = ir.rewrite(body, (tirx.Bind, tirx.SeqStmt), store)
    return ir.substitute(stored, {var: tirx.BufferLoad(cell, [0]) for var, cell in cells.items()})


def _with_exact_float8(body: ir.Stmt) -> ir.Stmt:
    """TVM takes every float8 for a normal number, even zero. It widens the body's own buffers."""
    own = {each.buffer for each in ir.find(body, tirx.AllocBuffer)}
    own.update(each for block in ir.find(body, s_tir.SBlock) for each in block.alloc_buffers)

    def is_packed(buffer: ir.Buffer) -> bool:
        return ir.element_type(buffer) in _FLOAT8 and buffer not in own

    def decode(load: TensorLoad) -> ir.Expr:
        return _decoded(load) if is_packed(load.source) else load

    def respelt(store: ir.Stmt) -> ir.Stmt:
        reads_bits = any(
            effects.call_name(call) == "reinterpret" and any(map(_is_narrow, (call, call.args[0])))
            for call in ir.find(store.value, Call)
        )
        if reads_bits or (is_packed(store.buffer) and isinstance(store.value, TensorLoad)):
            return store
        value = ir.rewrite(store.value, TensorLoad, decode)
        value = _encoded(value, store.buffer) if is_packed(store.buffer) else value
        return tirx.BufferStore(store.buffer, value, store.indices)

    touched = [load.source for load in ir.loads(body)] + list(effects.stored(body))
    return ir.rewrite(body, tirx.BufferStore, respelt) if any(map(is_packed, touched)) else body


def _encoded(value: ir.Expr, buffer: ir.Buffer) -> ir.Expr:
    """Rounded to the nearest, and saturating as a GPU does."""
    fraction, bias, not_finite = _FLOAT8[ir.element_type(buffer)]
    lanes, dropped = ir.dtype_of(value).removeprefix(ir.element_type(buffer)), 23 - fraction
    wide = ir.cast(f"float32{lanes}", value.value if isinstance(value, tirx.Cast) else value)
    bits = tirx.reinterpret(f"int32{lanes}", wide)
    magnitude = bits & 0x7FFFFFFF
    rounded = magnitude - (127 - bias << 23) + (2 ** (dropped - 1) - 1 + (magnitude >> dropped & 1))
    # Adding a large power of two leaves a denormal's code, rounded, in the lowest bits.
    shifted = tirx.reinterpret(f"float32{lanes}", magnitude) + 2.0 ** (dropped + 1 - bias)
    small = tirx.reinterpret(f"int32{lanes}", shifted) & 0xFF
    finite = tirx.Select(
        magnitude < 128 - bias << 23, small, tirx.min(rounded >> dropped, not_finite - 1)
    )
    code = tirx.Select(magnitude > 0xFF << 23, finite | 0x7F, finite) | bits >> 24 & 0x80
    return tirx.reinterpret(ir.dtype_of(value), ir.cast(f"uint8{lanes}", code))


def _decoded(load: TensorLoad) -> ir.Expr:
    fraction, bias, not_finite = _FLOAT8[ir.element_type(load.source)]
    lanes = ir.dtype_of(load).removeprefix(ir.element_type(load.source))
    code = ir.cast(f"int32{lanes}", tirx.reinterpret(f"uint8{lanes}", load))
    magnitude = code & 0x7F
    fields, top = magnitude << 23 - fraction, 0xFF << 23
    normal = tirx.Select(magnitude < not_finite, fields + (127 - bias << 23), fields | top)
    small = ir.cast(f"float32{lanes}", magnitude) * 2.0 ** (1 - bias - fraction)
    bits = tirx.Select(magnitude < 2**fraction, tirx.reinterpret(f"int32{lanes}", small), normal)
    return ir.cast(ir.dtype_of(load), tirx.reinterpret(f"float32{lanes}", bits | code >> 7 << 31))


def _is_narrow(expr: ir.Expr) -> bool:
    return not tirx.is_buffer_var(expr) and ir.dtype_of(expr).startswith(("bfloat16", "float8"))


def _cell_type(var: Var) -> str:
    return "float32" if _is_narrow(var) else ir.dtype_of(var)


def _in_float32(call: Call) -> ir.Expr:
    """A CPU's maths library has no float16 functions."""
    if {ir.dtype_of(each) for each in (call, *call.args)} != {"float16"}:
        return call
    widened = (ir.cast("float32", argument) for argument in call.args)
    return ir.cast("float16", Call(call.op, list(widened), ret_ty="float32"))


def _from_library(call: Call) -> ir.Expr:
    """TVM spells these out with copies of the argument, which multiply when they are nested."""
    name, dtype = effects.call_name(call), ir.dtype_of(call)
    if name not in _SPELLED_OUT or dtype not in _SUFFIXES:
        return call
    inner = sum(effects.call_name(each) in _SPELLED_OUT for each in ir.find(call.args, Call))
    return tirx.call_pure_extern(dtype, name + _SUFFIXES[dtype], *call.args) if inner > 1 else call
