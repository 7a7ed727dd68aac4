"""Turning statements into programs that run on a warp, and launching kernels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod

import numpy as np
from tvm import s_tir, tirx
from tvm.ir import Call, Var

from autosched.hardware import Hardware, TargetLike, describe
from autosched.inspection.emulator.expressions import Expressions, parsed
from autosched.inspection.emulator.machine import (
    Array,
    Block,
    Condition,
    Fault,
    Pointer,
    Warp,
    require,
    rubbish,
    run_together,
)
from autosched.inspection.emulator.models import Models, NoModel
from autosched.intrinsics import Intrinsic
from autosched.intrinsics.catalog import by_name
from autosched.lowering.amdgcn.respelling import respell
from autosched.lowering.host.entry import lower_entry
from autosched.tir import effects, ir

Program = Callable[[Warp], Iterator[Condition]]
"""Yields the condition for passing each barrier."""


def emulate(
    schedule: s_tir.Schedule,
    arrays: Sequence[Array],
    target: TargetLike = "nvidia/nvidia-h100",
    intrinsics: Sequence[Intrinsic] = (),
) -> None:
    """Do to the arrays what the compiled schedule would."""
    hardware = describe(target)
    entry, workspace_bytes = lower_entry(schedule.mod["main"], hardware, by_name(intrinsics))
    models = {name: model for each in intrinsics for name, model in each.models.items()}
    run_entry(entry, workspace_bytes, arrays, hardware, {}, models)


def run_entry(
    entry: tirx.PrimFunc,
    workspace_bytes: int,
    arrays: Sequence[Array],
    hardware: Hardware,
    sizes: Mapping[Var, int],
    models: Models | None = None,
) -> None:
    memories = [array.reshape(-1).view("uint8") for array in arrays]
    memories += [rubbish(workspace_bytes)] * bool(workspace_bytes)
    pointers = (Pointer(memory, 0, hardware.lanes) for memory in memories)
    values = dict(zip(entry.params, pointers, strict=True))
    host = Warp({**values, **sizes}, np.ones(hardware.lanes, bool))
    statements = _Statements(Expressions(hardware, models or {}), hardware.kind == "rocm")
    with np.errstate(all="ignore"):
        require(next(statements(entry.body)(host), None) is None, "a barrier outside a kernel")


class _Statements:
    def __init__(self, expressions: Expressions, is_amd: bool) -> None:
        self._expression, self._is_amd = expressions, is_amd

    def __call__(self, node: ir.Stmt) -> Program:
        if isinstance(node, tirx.SeqStmt):
            parts = [self(each) for each in node.seq]
            return lambda warp: (condition for part in parts for condition in part(warp))
        if isinstance(node, tirx.For):
            return self._for(node)
        if isinstance(node, tirx.While):
            return self._while(node)
        if isinstance(node, tirx.IfThenElse):
            return self._if(node)
        if isinstance(node, tirx.AttrStmt):
            return self._launch(node) if node.attr_key == "thread_extent" else self(node.body)
        act = self._action(node)

        def run(warp: Warp) -> Iterator[Condition]:
            if callable(condition := act(warp)):
                yield condition

        return run

    def _for(self, node: tirx.For) -> Program:
        var, body = node.loop_var, self(node.body)
        first, extent = self._expression(node.min), self._expression(node.extent)

        def run(warp: Warp) -> Iterator[Condition]:
            extents, active = np.full(warp.lanes, extent(warp)), warp.active
            for step in range(extents[active].max()):
                warp.values[var], warp.active = first(warp) + step, active & (step < extents)
                yield from body(warp)
            warp.active = active

        return run

    def _while(self, node: tirx.While) -> Program:
        condition, body = self._expression(node.condition), self(node.body)

        def run(warp: Warp) -> Iterator[Condition]:
            active = warp.active
            while (going := warp.active & condition(warp)).any():
                warp.active = going
                yield from body(warp)
            warp.active = active

        return run

    def _if(self, node: tirx.IfThenElse) -> Program:
        condition = self._expression(node.condition)
        sides = [self(each) for each in (node.then_case, node.else_case) if each is not None]

        def run(warp: Warp) -> Iterator[Condition]:
            holds, active = np.asarray(condition(warp), bool), warp.active
            for side, mask in zip(sides, (holds, ~holds), strict=False):
                warp.active = active & mask
                if warp.active.any():
                    yield from side(warp)
            warp.active = active

        return run

    def _action(self, node: ir.Stmt) -> Callable[[Warp], object]:
        if isinstance(node, tirx.Evaluate):
            return self._expression(node.value)
        if isinstance(node, tirx.AssertStmt):
            return self._assertion(node)
        if isinstance(node, tirx.Bind | tirx.DeclBuffer):
            is_bind = isinstance(node, tirx.Bind)
            var, expr = (node.var, node.value) if is_bind else (node.buffer, node.data)
            value = self._expression(expr)
            return lambda warp: warp.values.__setitem__(var, value(warp))
        if isinstance(node, tirx.AllocBuffer):
            return _allocation(node.buffer)
        if not isinstance(node, tirx.BufferStore):
            raise NoModel(type(node).__name__)
        places, count, alignment = self._expression.accesses(node.buffer, node.indices)
        table = self._expression.table(node.value)

        def store(warp: Warp) -> None:
            values = table(warp)
            for n, place in enumerate(places):
                place(warp).write(values[:, n * count : (n + 1) * count], warp.active, alignment)

        return store

    def _assertion(self, node: tirx.AssertStmt) -> Callable[[Warp], None]:
        """Those about the arguments are the host's affair. One that asks the system has effects."""
        calls = (x for x in ir.find(node.condition, Call) if effects.call_name(x) == "call_extern")
        if all(call.args[0].value.startswith("autosched_") for call in calls):
            return lambda warp: None
        holds = self._expression(node.condition)
        return lambda warp: require(np.all(holds(warp)), "an assertion of the kernel fails")

    def _launch(self, node: ir.Stmt) -> Program:
        axes = {}
        while isinstance(node, tirx.AttrStmt) and node.attr_key == "thread_extent":
            axes[node.node.thread_tag] = node.node.var, self._expression(node.value)
            node = node.body
        body = self(respell(node) if self._is_amd else node)
        (block_id, grid), (thread_id, block_size), (_, together) = (
            axes.get(tag, (None, lambda host: 1))
            for tag in ("blockIdx.x", "threadIdx.x", "clusterCtaIdx.x")
        )

        def run(host: Warp) -> Iterator[Condition]:
            blocks, threads, size = (int(extent(host)) for extent in (grid, block_size, together))
            require(blocks > 0 and blocks % size == 0, "an invalid grid")
            for first in range(0, blocks, size):
                shared, programs = Block(), []
                for number in range(first, first + size):
                    block = Block(shared.cluster, shared.background, -(-threads // host.lanes))
                    shared.cluster.append(block)
                    for n in range(block.warps):
                        thread = host.lanes * n + np.arange(host.lanes)
                        values = host.values | {block_id: number, thread_id: thread}
                        programs.append(body(Warp(values, thread < threads, block, n)))
                # Of the last block, so that the first still runs ahead. Each cluster has another.
                slowest = programs[-block.warps :][(1 + 3 * first // size) % block.warps]
                run_together(programs, shared.background, slowest)
                for kept in (name for block in shared.cluster for name in block.borrowed):
                    raise Fault(f"a block ends without freeing its {kept}")
            yield from ()

        return run


def _allocation(buffer: ir.Buffer) -> Callable[[Warp], None]:
    (kind, count), is_shared = parsed(ir.element_type(buffer)), buffer.scope().startswith("shared")
    size = prod(ir.shape_of(buffer)) * count * kind.itemsize
    stride = size + -size % 16

    def allocate(warp: Warp) -> None:
        if not is_shared:
            offsets = np.arange(warp.lanes) * stride
            warp.values[buffer] = Pointer(rubbish(warp.lanes * stride), offsets, warp.lanes)
            return
        fresh = Pointer(rubbish(size), 0, warp.lanes)
        warp.values[buffer] = warp.block.memory.setdefault("shared", fresh)

    return allocate
