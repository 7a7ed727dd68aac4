"""One launch for small kernels that need nothing of each other. Each gets a range of its blocks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Call, Var

from autosched.hardware import Hardware
from autosched.lowering.tiles.launch import launch
from autosched.tir import effects, ir

_GRID = "blockIdx.x", "threadIdx.x"


class Nest(NamedTuple):
    lowered: ir.Stmt
    touched: set[object]
    written: set[object]


class _Small(NamedTuple):
    declarations: list[ir.Stmt]
    axes: list[tuple[Var, int]]
    """Its blocks, and its threads."""
    body: ir.Stmt


def find_runs(nests: Sequence[Nest], hardware: Hardware) -> Iterator[range]:
    """The positions of those that can share a launch, in order."""
    smalls, start = [_as_small(nest.lowered) for nest in nests], 0
    for n, nest in enumerate(nests):
        run = [each for each in smalls[start : n + 1] if each]
        is_free = all(
            nest.written.isdisjoint(x.touched) and nest.touched.isdisjoint(x.written)
            for x in nests[start:n]
        )
        joins = is_free and len(run) == n + 1 - start and _fits(run, hardware)
        if n > start and not joins:
            yield range(start, n)
            start = n
    yield range(start, len(nests))


def launched_together(lowered: Sequence[ir.Stmt]) -> ir.Stmt:
    """Of a run of several."""
    smalls = [small for each in lowered if (small := _as_small(each))]
    block, thread, first, parts = Var("block", "int32"), Var("thread", "int32"), 0, []
    for _, ((own_block, blocks), (own_thread, threads)), body in smalls:
        own = ir.substitute(body, {own_block: block - first, own_thread: thread})
        is_own = tirx.all(block >= first, block < first + blocks, thread < threads)
        parts.append(tirx.IfThenElse(is_own, own, None))
        first += blocks
    threads = launch(_GRID[1], thread, max(x.axes[1][1] for x in smalls), ir.sequence(parts))
    declarations = (each for small in smalls for each in small.declarations)
    return ir.sequence([*declarations, launch(_GRID[0], block, first, threads)])


def _fits(run: Sequence[_Small], hardware: Hardware) -> bool:
    blocks, threads = ([small.axes[n][1] for small in run] for n in range(2))
    return sum(blocks) * max(threads) <= hardware.cores * hardware.threads_per_core


def _as_small(lowered: ir.Stmt) -> _Small | None:
    """If it is one kernel of a fixed size, whose threads never meet."""
    *declarations, body = tirx.stmt_list(lowered) or [lowered]
    axes = {tag: (Var("unused", "int32"), 1) for tag in _GRID}
    while isinstance(body, tirx.AttrStmt) and body.attr_key == "thread_extent":
        if body.node.thread_tag not in axes or not isinstance(body.value, tirx.IntImm):
            return None
        axes[body.node.thread_tag], body = (body.node.var, int(body.value)), body.body
    calls = map(effects.call_name, ir.find(body, Call))
    is_plain = (
        len(ir.find(lowered, tirx.AttrStmt)) > 0 == len(ir.find(body, tirx.AttrStmt))
        and all(isinstance(each, tirx.DeclBuffer) for each in declarations)
        and all(each.buffer.scope() == "local" for each in ir.find(body, tirx.AllocBuffer))
        and not any(word in name for name in calls for word in ("sync", "warp", "func_call"))
    )
    return _Small(declarations, list(axes.values()), body) if is_plain else None
