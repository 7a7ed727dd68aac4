"""Programmatic dependent launch: a kernel's blocks start while the kernel before it still runs.

Every thread waits for that kernel's end before it first touches global memory, so a kernel's own
end implies that of all before it. Until then it sets up, and prefetches into L2. That is safe
whatever is still being written, since all writes go through L2.
"""

import json
from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

import tvm
from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call
from tvm.ir import Call, PointerType, StringImm, Var

from autosched.errors import ScheduleError
from autosched.hardware import Hardware
from autosched.tir import ir, symbolic

_RELEASE = """__forceinline__ __device__ void release_dependents() {
  asm volatile("griddepcontrol.launch_dependents;");
}
"""
# A compiler may move a load through a const __restrict__ pointer above any barrier, but not above a
# branch. So the wait answers true, in a way that it cannot see through.
_WAIT = """__forceinline__ __device__ bool await_predecessor() {
  unsigned cores;
  asm volatile("griddepcontrol.wait; mov.u32 %0, %%nsmid;" : "=r"(cores) :: "memory");
  return cores != 0;
}
"""
_PREFETCH = """__forceinline__ __device__ void prefetch_bytes(const void* at, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
    :: "l"((unsigned long long)at & ~15ull), "r"(bytes));
}
"""
_PARAMETERS, _TAG = "tirx.kernel_launch_params", "tirx.use_programtic_dependent_launch"
_CHUNK_BYTES = 4096


class Heads(NamedTuple):
    """So many bytes at the start of each of a buffer's equal pieces."""

    pieces: int
    bytes: int


def heads_by_buffer(marked: str, params: Sequence[Var]) -> dict[ir.Buffer, Heads]:
    """Of the arguments whose size is fixed."""
    found = {}
    for position, pieces, size in json.loads(marked):
        if pieces < 1 or size < 0 or size % 16:
            raise ScheduleError(f"{pieces} pieces of {size} bytes cannot be prefetched.")
        buffer = params[position] if 0 <= position < len(params) else None
        if buffer is None or not tirx.is_buffer_var(buffer):
            continue
        whole = ir.bytes_of(buffer)
        if not symbolic.is_symbolic(whole) and 0 < pieces * size <= whole:
            found[buffer] = Heads(pieces, size)
    return found


def launched_early(nest: ir.Stmt, heads: Mapping[ir.Buffer, Heads], hardware: Hardware) -> ir.Stmt:
    """Each kernel of a lowered nest, with its wait."""
    views = {x: ir.new_buffer(f"{x.name}_ahead", [ir.bytes_of(x)], "uint8") for x in heads}

    def around(node: ir.Stmt, axes: dict[str, tuple[Var, ir.Expr]]) -> ir.Stmt:
        if isinstance(node, tirx.AttrStmt):
            if node.attr_key == "thread_extent":
                axes = axes | {node.node.thread_tag: (node.node.var, node.value)}
            return tirx.AttrStmt(node.node, node.attr_key, node.value, around(node.body, axes))
        if axes:
            ahead = [_prefetch(views[x], each, axes, hardware) for x, each in heads.items()]
            return _waiting(node, ahead)
        if isinstance(node, tirx.SeqStmt):
            return ir.sequence(around(each, axes) for each in node.seq)
        return node

    declared = (tirx.DeclBuffer(view, data=buffer.data) for buffer, view in views.items())
    return ir.sequence([*declared, around(nest, {})])


def with_launches_tagged(kernels: tvm.IRModule) -> tvm.IRModule:
    """Exactly the kernels that wait are launched early."""

    def tagged(func: tirx.PrimFunc) -> tirx.PrimFunc:
        if not any(_is_call_of(x, "await_predecessor") for x in ir.find(func.body, Call)):
            return func
        return func.with_attr(_PARAMETERS, [_TAG, *func.attrs.get(_PARAMETERS, [])])

    functions = {name: tagged(func) for name, func in kernels.functions.items()}
    return tvm.IRModule(functions, attrs=kernels.attrs)


def _waiting(body: ir.Stmt, ahead: Sequence[ir.Stmt]) -> ir.Stmt:
    statements = tirx.stmt_list(body)
    first = next((n for n, x in enumerate(statements) if _touches_memory(x)), 0)
    release = tirx.Evaluate(cuda_func_call("release_dependents", source_code=_RELEASE))
    is_over = cuda_func_call("await_predecessor", source_code=_WAIT, return_type="bool")
    rest = tirx.IfThenElse(is_over, ir.sequence(statements[first:]), None)
    return ir.sequence([release, *statements[:first], *ahead, rest])


def _touches_memory(statement: ir.Stmt) -> bool:
    """Whether it names a global buffer, a pointer or a tensor map, other than to warm the map."""
    if isinstance(statement, tirx.DeclBuffer) and statement.buffer.scope() != "global":
        return False
    statement = ir.rewrite(
        statement,
        tirx.Evaluate,
        lambda x: ir.sequence([] if _is_call_of(x.value, "tma_warm") else [x]),
    )
    return any(
        x.scope() == "global" if tirx.is_buffer_var(x) else isinstance(x.ty, PointerType)
        for x in ir.variables(statement)
    )


def _is_call_of(expr: ir.Expr, name: str) -> bool:
    first = expr.args[0] if isinstance(expr, Call) and len(expr.args) else None
    return isinstance(first, StringImm) and first.value == name


def _prefetch(
    view: ir.Buffer, heads: Heads, axes: Mapping[str, tuple[Var, ir.Expr]], hardware: Hardware
) -> ir.Stmt:
    """The warps of the first blocks take a chunk each in turn."""
    if axes.keys() - {"clusterCtaIdx.x"} != {"blockIdx.x", "threadIdx.x"}:
        return ir.sequence([])
    (block, grid), (thread, threads) = (
        [ir.cast("int32", x) for x in axes[tag]] for tag in ("blockIdx.x", "threadIdx.x")
    )
    blocks, warps = tirx.min(grid, hardware.cores), (threads + hardware.lanes - 1) // hardware.lanes
    in_head, size = -(-heads.bytes // _CHUNK_BYTES), prod(ir.shape_of(view))
    count, turn = heads.pieces * in_head, Var("turn", "int32")
    chunk = (turn * warps + thread // hardware.lanes) * blocks + block
    within, wide = chunk % in_head * _CHUNK_BYTES, ir.index_type(size)
    start = ir.cast(wide, chunk // in_head) * (size // heads.pieces) + ir.cast(wide, within)
    arguments = tirx.address_of(view[start]), tirx.min(heads.bytes - within, _CHUNK_BYTES)
    one = tirx.Evaluate(cuda_func_call("prefetch_bytes", *arguments, source_code=_PREFETCH))
    turns = (count + blocks * warps - 1) // (blocks * warps)
    loop = tirx.For(
        turn, 0, turns, tirx.ForKind.SERIAL, tirx.IfThenElse(chunk < count, one, None),
        annotations={"disable_unroll": True},
    )  # fmt: skip
    return tirx.IfThenElse(tirx.all(block < blocks, thread % hardware.lanes < 1), loop, None)
