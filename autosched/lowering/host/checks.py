"""What TVM's own argument checks leave out: alignment and overlap."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import tvm
from tvm import tirx
from tvm.ir import Call, StringImm, Var

from autosched.runtime.binary import ALIGNMENT, Parameter
from autosched.tir import ir
from autosched.tir.symbolic import evaluate

_ADDRESS, _POINTER = "autosched_address", "autosched_pointer"
"""They stand for conversions while passes run that cannot reinterpret a pointer."""
_DEVICE = "autosched_device"
_MOST_PAIRS_SPELLED_OUT = 128


class _Span(NamedTuple):
    name: str
    start: ir.Expr
    end: ir.Expr


def argument_checks(
    params: Sequence[Var], described: Sequence[Parameter], sizes: Mapping[str, Var]
) -> Iterator[ir.Stmt]:
    written: list[_Span] = []
    read: list[_Span] = []
    for param, about in zip(params, described, strict=True):
        if not (about.is_scalar or about.is_empty):
            start = address_in(param.data)
            span = _Span(about.name, start, start + ir.cast("uint64", evaluate(about.bytes, sizes)))
            (written if about.written else read).append(span)
            low_bits = start & tirx.const(ALIGNMENT - 1, "uint64")
            yield check(
                tirx.EQ(low_bits, tirx.const(0, "uint64")),
                f"argument {about.name} is not aligned to {ALIGNMENT} bytes",
            )
    spans = written + read
    if len(written) * len(spans) > _MOST_PAIRS_SPELLED_OUT:
        yield from _apart_in_a_loop(spans, len(written))
        return
    for number, one in enumerate(written):
        yield from (_apart(one, other) for other in spans[number + 1 :])


def address_in(pointer: ir.Expr) -> ir.Expr:
    return tirx.call_extern("uint64", _ADDRESS, pointer)


def pointer_to(buffer: ir.Buffer, address: ir.Expr) -> ir.Expr:
    arguments = [StringImm(_POINTER), address]
    return Call("tirx.call_extern", arguments, ret_ty=tirx.buffer_data_pointer_type(buffer))


def device_number() -> ir.Expr:
    """Of the arguments' device. It has a variable only once they have been unpacked."""
    return tirx.call_extern("int32", _DEVICE)


def resolve_addresses(func: tirx.PrimFunc) -> tirx.PrimFunc:
    notes = ir.find(func.body, tirx.AttrStmt)
    device = next((x.value for x in notes if x.attr_key == "device_id"), tirx.const(0, "int32"))

    def resolve(call: Call) -> ir.Expr:
        name = call.args[0].value if call.args and isinstance(call.args[0], StringImm) else None
        if name == _ADDRESS:
            return tirx.reinterpret("uint64", call.args[1])
        if name == _POINTER:
            return Call("tirx.reinterpret", [call.args[1]], ret_ty=call.ty)
        return device if name == _DEVICE else call

    return func.with_body(ir.rewrite(func.body, Call, resolve))


def _apart_in_a_loop(spans: list[_Span], written: int) -> Iterator[ir.Stmt]:
    """So that the code grows with the arguments, and not with their pairs."""
    starts, ends = (ir.new_buffer(name, [len(spans)], "uint64", "local") for name in ("at", "end"))
    for table in (starts, ends):
        yield tirx.AllocBuffer(table, {"disable_lower_builtin": tirx.const(1, "int32")})
    for number, span in enumerate(spans):
        yield tirx.BufferStore(starts, span.start, [number])
        yield tirx.BufferStore(ends, span.end, [number])
    one, later = Var("one", "int32"), Var("later", "int32")
    first, second = (
        _Span(name, tirx.BufferLoad(starts, [at]), tirx.BufferLoad(ends, [at]))
        for name, at in (("written", one), ("other", one + 1 + later))
    )
    inner = tirx.For(later, 0, len(spans) - 1 - one, tirx.ForKind.SERIAL, _apart(first, second))
    yield tirx.For(one, 0, written, tirx.ForKind.SERIAL, inner)


def _apart(one: _Span, other: _Span) -> ir.Stmt:
    apart = tirx.Or(one.end <= other.start, other.end <= one.start)
    return check(apart, f"arguments {one.name} and {other.name} overlap")


def check(condition: ir.Expr, message: str, kind: str = "ValueError") -> ir.Stmt:
    # The Python class passes its arguments on in the wrong order.
    make = tvm.get_global_func("tirx.AssertStmt")
    return make(condition, StringImm(kind), [StringImm(message)], None)
