"""Respelling the operations that TVM cannot compile for a CPU as they are written."""

from functools import partial

from tvm import s_tir, tirx
from tvm.ir import Call, Expr, TensorLoad, Var

from autosched.hardware import Hardware
from autosched.lowering.arithmetic.cpu_functions import functions
from autosched.lowering.arithmetic.cpu_wide_functions import WHOLE_POWERS, WIDE_FUNCTIONS
from autosched.lowering.arithmetic.naming import Keep, spelled_out
from autosched.tir import dtypes, effects, ir, shields

_FROM_LIBRARY = ("tan", "tanh", "sinh", "cosh", "asinh", "acosh", "atanh", "fmod")
"""TVM lacks these, or spells them out in ways that cancel and overflow."""
_EXACT_POWERS = (-1, 0.5, 1, 2)
"""LLVM turns each into at most one correctly rounded operation."""
_SUFFIXES = {"float32": "f", "float64": ""}
_FLOAT8 = {"float8_e4m3fn": (3, 7, 0x7F), "float8_e5m2": (2, 15, 0x7C)}
"""The bits of the fraction, the exponent's bias, and the first code that is not finite."""
_OURS = {name: shields.register(name) for name in functions() | WIDE_FUNCTIONS}
_TO_BFLOAT16 = shields.register("round_to_bfloat16")
_CODES = {dtype: shields.register(f"code_of_{dtype}") for dtype in _FLOAT8}
_VALUES = {dtype: shields.register(f"value_of_{dtype}") for dtype in _FLOAT8}


def respell(body: ir.Stmt) -> ir.Stmt:
    """Its arithmetic on bfloat16 and float8 must be in float32 already."""
    body = _with_exact_float8(_with_stored_bindings(ir.rewrite(body, tirx.Cast, _rounding)))
    return ir.rewrite(body, Call, _from_library)


def spell_out(body: ir.Stmt, hardware: Hardware) -> ir.Stmt:
    """What `respell` left as calls."""
    ours = functions("avx512f" in hardware.features) | WIDE_FUNCTIONS
    formulas = {_OURS[name]: formula for name, formula in ours.items()}
    formulas[_TO_BFLOAT16] = _rounded_to_bfloat16
    formulas |= {op: partial(_code_of, dtype=dtype) for dtype, op in _CODES.items()}
    formulas |= {op: partial(_value_of, dtype=dtype) for dtype, op in _VALUES.items()}
    body = spelled_out(body, lambda x: formulas.get(x.op) if isinstance(x, Call) else None)
    return ir.rewrite(body, tirx.Broadcast, _broadcast_bits)


def _broadcast_bits(vector: ir.Expr) -> ir.Expr:
    """TVM turns a narrow float into its bits only where that is stored."""
    if not _is_narrow(vector):
        return vector
    bits = tirx.reinterpret(f"uint{8 * dtypes.size(ir.element_of(vector))}", vector.value)
    return tirx.reinterpret(ir.dtype_of(vector), tirx.Broadcast(bits, vector.lanes))


def _rounding(cast: ir.Expr) -> ir.Expr:
    """TVM drops a cast to bfloat16 or float8 unless the result is stored."""
    dtype, wide = ir.element_of(cast), cast.value
    if ir.element_of(wide) != "float32" or dtype not in ("bfloat16", *_FLOAT8):
        return cast
    if dtype == "bfloat16":
        return tirx.Cast(ir.dtype_of(cast), Call(_TO_BFLOAT16, [wide], ret_ty=wide.ty))
    return _from_code(Call(_CODES[dtype], [wide], ret_ty=ir.with_element(wide, "int32")), dtype)


def _from_code(code: ir.Expr, dtype: str) -> ir.Expr:
    value = Call(_VALUES[dtype], [code], ret_ty=ir.with_element(code, "float32"))
    return tirx.Cast(ir.with_element(code, dtype), value)


def _rounded_to_bfloat16(x: ir.Expr, _: Keep) -> ir.Expr:
    bits = tirx.reinterpret(ir.with_element(x, "int32"), x)
    is_nan = bits & 0x7FFFFFFF > 0xFF << 23
    rounded = tirx.Select(is_nan, bits | 1 << 22, bits + (0x7FFF + (bits >> 16 & 1)))
    return tirx.reinterpret(ir.dtype_of(x), rounded >> 16 << 16)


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
        is_copy = isinstance(store.value, TensorLoad) and is_packed(store.value.source)
        if reads_bits or (is_packed(store.buffer) and is_copy):
            return store
        value = ir.rewrite(store.value, TensorLoad, decode)
        value = _encoded(value) if is_packed(store.buffer) else value
        return tirx.BufferStore(store.buffer, value, store.indices)

    touched = [load.source for load in ir.loads(body)] + list(effects.stored(body))
    return ir.rewrite(body, tirx.BufferStore, respelt) if any(map(is_packed, touched)) else body


def _encoded(value: ir.Expr) -> ir.Expr:
    dtype, words = ir.element_of(value), ir.with_element(value, "int32")
    if isinstance(value, tirx.Cast) and getattr(value.value, "op", None) == _VALUES[dtype]:
        (code,) = value.value.args
    else:
        code = Call(
            _CODES[dtype], [ir.cast(ir.with_element(value, "float32"), value)], ret_ty=words
        )
    return tirx.reinterpret(ir.dtype_of(value), ir.cast(ir.with_element(value, "uint8"), code))


def _decoded(load: TensorLoad) -> ir.Expr:
    bits = tirx.reinterpret(ir.with_element(load, "uint8"), load)
    return _from_code(ir.cast(ir.with_element(load, "int32"), bits), ir.element_of(load))


def _code_of(x: ir.Expr, _: Keep, dtype: str) -> ir.Expr:
    """A float32 as float8's bits: rounded to the nearest, and saturating as a GPU does."""
    fraction, bias, not_finite = _FLOAT8[dtype]
    words, dropped = ir.with_element(x, "int32"), 23 - fraction
    bits = tirx.reinterpret(words, x)
    magnitude = bits & 0x7FFFFFFF
    rounded = magnitude - (127 - bias << 23) + (2 ** (dropped - 1) - 1 + (magnitude >> dropped & 1))
    # Adding a large power of two leaves a denormal's code, rounded, in the lowest bits.
    shifted = tirx.reinterpret(ir.dtype_of(x), magnitude) + 2.0 ** (dropped + 1 - bias)
    small = tirx.reinterpret(words, shifted) & 0xFF
    finite = tirx.Select(
        magnitude < 128 - bias << 23, small, tirx.min(rounded >> dropped, not_finite - 1)
    )
    return tirx.Select(magnitude > 0xFF << 23, finite | 0x7F, finite) | bits >> 24 & 0x80


def _value_of(code: ir.Expr, _: Keep, dtype: str) -> ir.Expr:
    fraction, bias, not_finite = _FLOAT8[dtype]
    words, wide, magnitude = ir.dtype_of(code), ir.with_element(code, "float32"), code & 0x7F
    fields, top = magnitude << 23 - fraction, 0xFF << 23
    normal = tirx.Select(magnitude < not_finite, fields + (127 - bias << 23), fields | top)
    small = ir.cast(wide, magnitude) * 2.0 ** (1 - bias - fraction)
    bits = tirx.Select(magnitude < 2**fraction, tirx.reinterpret(words, small), normal)
    return tirx.reinterpret(wide, bits | code >> 7 << 31)


def _is_narrow(expr: ir.Expr) -> bool:
    return not tirx.is_buffer_var(expr) and ir.dtype_of(expr).startswith(("bfloat16", "float8"))


def _cell_type(var: Var) -> str:
    return "float32" if _is_narrow(var) else ir.dtype_of(var)


def _from_library(call: Call) -> ir.Expr:
    name, dtype = effects.call_name(call), ir.dtype_of(call)
    if name == "exp10":
        return _from_library(
            Call("tirx.pow", [ir.constant_like(call, 10), *call.args], ret_ty=call.ty)
        )
    if name in _OURS and ir.element_of(call) == "float32":
        if name == "pow" and isinstance(exponent := call.args[1], tirx.FloatImm):
            if exponent.value in _EXACT_POWERS:
                return call
            if exponent.value in WHOLE_POWERS:
                whole = tirx.const(int(exponent.value), "int32")
                return Call(_OURS["whole_pow"], [call.args[0], whole], ret_ty=call.ty)
        return Call(_OURS[name], call.args, ret_ty=call.ty)
    if name not in _FROM_LIBRARY or dtype not in _SUFFIXES:
        return call
    return tirx.call_pure_extern(dtype, name + _SUFFIXES[dtype], *call.args)
