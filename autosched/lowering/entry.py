"""The function that a caller enters: its argument checks, its workspace and its nests."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import combinations

import tvm
from tvm import tirx
from tvm.ir import Call, StringImm, Var

from autosched import ir
from autosched.analysis.stage import read_stage
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.lowering.nests import full_target, lower_nest
from autosched.lowering.tiles import is_tile_program
from autosched.runtime.binary import ALIGNMENT, Parameter

_WORKSPACE_ALIGNMENT = 256
_ADDRESS = "autosched_address"
"""Stands for a pointer's integer value while passes run that cannot reinterpret a pointer."""


def parameters_of(func: tirx.PrimFunc) -> tuple[Parameter, ...]:
    written = read_stage(func.body).writes
    return tuple(
        Parameter(param.name, ir.shape_of(param), ir.element_type(param), param in written)
        for param in func.params
    )


def lower_entry(
    func: tirx.PrimFunc, hardware: Hardware, intrinsics: Mapping[str, Intrinsic]
) -> tuple[tirx.PrimFunc, int]:
    """The whole function lowered, and the bytes of workspace that it takes as a last argument."""
    # Declared as aligned, an argument would have its alignment check optimised away.
    params = [
        ir.new_buffer(param.name, param.shape, ir.element_type(param), alignment=1)
        for param in func.params
    ]
    root = ir.substitute(func.body, dict(zip(func.params, params, strict=True))).block
    nests = ir.top_level_nests(root.body)
    mentioned = [ir.variables(nest) for nest in nests]
    uses = Counter(var for variables in mentioned for var in variables)
    in_tiles = {
        var
        for nest, seen in zip(nests, mentioned, strict=True)
        if is_tile_program(nest)
        for var in seen
    }

    def is_private(buffer: ir.Buffer) -> bool:
        return uses[buffer] == 1 and buffer.scope() != "global" and buffer not in in_tiles

    shared = [buffer for buffer in root.alloc_buffers if uses[buffer] and not is_private(buffer)]
    body = [
        lower_nest(
            nest,
            [buffer for buffer in (*params, *shared) if buffer in seen],
            [buffer for buffer in root.alloc_buffers if buffer in seen and is_private(buffer)],
            hardware,
            intrinsics,
        )
        for nest, seen in zip(nests, mentioned, strict=True)
    ]

    starts = [0]
    for buffer in shared:
        starts.append(
            starts[-1] + -(-ir.bytes_of(buffer) // _WORKSPACE_ALIGNMENT) * _WORKSPACE_ALIGNMENT
        )
    workspace_bytes = max(starts[-1], _WORKSPACE_ALIGNMENT) if shared else 0
    workspace = Var("workspace", "handle")
    carved = [
        tirx.DeclBuffer(buffer, data=_pointer_into(workspace, start, buffer))
        for buffer, start in zip(shared, starts, strict=False)
    ]
    checks = _checks(params, parameters_of(func))
    entry = tirx.PrimFunc(
        [*params, workspace] if shared else params, ir.sequence([*checks, *carved, *body])
    )
    attrs = {"global_symbol": "main", "tirx.noalias": True, "target": full_target(hardware)}
    return entry.with_attr(attrs), workspace_bytes


def resolve_addresses(func: tirx.PrimFunc) -> tirx.PrimFunc:
    def resolve(call: Call) -> ir.Expr:
        named = len(call.args) == 2 and isinstance(call.args[0], StringImm)
        stands_in = named and call.args[0].value == _ADDRESS
        return tirx.reinterpret("uint64", call.args[1]) if stands_in else call

    return func.with_body(ir.rewrite(func.body, Call, resolve))


def _pointer_into(workspace: Var, start: int, buffer: ir.Buffer) -> ir.Expr:
    arguments = [workspace, tirx.const(start, "int64")]
    pointer_type = tirx.buffer_data_pointer_type(buffer)
    return Call("tirx.handle_add_byte_offset", arguments, ret_ty=pointer_type)


def _checks(params: list[ir.Buffer], described: tuple[Parameter, ...]) -> Iterator[ir.Stmt]:
    """What TVM's own argument checks leave out."""

    def check(condition: ir.Expr, message: str) -> ir.Stmt:
        # The Python class passes its arguments on in the wrong order.
        make = tvm.get_global_func("tirx.AssertStmt")
        return make(condition, StringImm("ValueError"), [StringImm(message)], None)

    spans = []
    for param, about in zip(params, described, strict=True):
        if size := ir.bytes_of(param):
            start = tirx.call_extern("uint64", _ADDRESS, param.data)
            spans.append((about, start, start + tirx.const(size, "uint64")))
            low_bits = start & tirx.const(ALIGNMENT - 1, "uint64")
            yield check(
                tirx.EQ(low_bits, tirx.const(0, "uint64")),
                f"argument {about.name} is not aligned to {ALIGNMENT} bytes",
            )
    for (one, start, end), (other, other_start, other_end) in combinations(spans, 2):
        if one.written or other.written:
            apart = tirx.Or(end <= other_start, other_end <= start)
            yield check(apart, f"arguments {one.name} and {other.name} overlap")
