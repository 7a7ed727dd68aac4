"""Runs a lowered GPU function on the CPU, one warp at a time, lane by lane.

It is as unkind as the hardware may be: a warp runs alone from one barrier to the next, and an
asynchronous instruction takes effect only when it is waited for, though a copy spoils its
destination at once.
"""

import operator

import numpy as np
from scipy import special
from tvm import tirx
from tvm.ir import Call, StringImm, TensorLoad, Var

from autosched import dtypes, ir, symbolic
from autosched.hardware import describe
from autosched.intrinsics.catalog import SHIPPED
from autosched.lowering.entry import lower_entry
from autosched.lowering.plain import with_every_size
from autosched.lowering.variants import with_widest_domain
from tests.support import instructions
from tests.support.machine import LANES, Block, Pointer, Warp, run_together

BINARY = {
    tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul,
    tirx.Div: operator.truediv, tirx.FloorDiv: operator.floordiv, tirx.FloorMod: operator.mod,
    tirx.Min: np.minimum, tirx.Max: np.maximum, tirx.And: operator.and_, tirx.Or: operator.or_,
    tirx.EQ: operator.eq, tirx.NE: operator.ne, tirx.LT: operator.lt, tirx.LE: operator.le,
    tirx.GT: operator.gt, tirx.GE: operator.ge, tirx.BitwiseXor: operator.xor,
    tirx.BitwiseOr: operator.or_,
    tirx.BitwiseAnd: operator.and_, tirx.RShift: operator.rshift, tirx.LShift: operator.lshift,
}  # fmt: skip
FUNCTIONS = {
    "erf": special.erf, "exp": np.exp, "tanh": np.tanh, "sqrt": np.sqrt, "fabs": np.abs,
    "log": np.log, "rsqrt": lambda x: 1 / np.sqrt(x), "sigmoid": special.expit,
}  # fmt: skip


def emulate(schedule, arrays, target="nvidia/nvidia-h100"):
    entry, workspace_bytes = lower_entry(schedule.mod["main"], describe(target), SHIPPED)
    run_entry(entry, workspace_bytes, arrays)


def emulator_of(func, steps, at, target="nvidia/nvidia-h100"):
    """A variant's coverage and a function that runs it; with no steps, the plain kernel's."""
    hardware = describe(target)

    def lower(scheduled, signature):
        entry, size = lower_entry(scheduled, hardware, SHIPPED, None, signature)

        def run(sizes, arrays):
            known = {signature.sizes[name]: value for name, value in sizes.items()}
            run_entry(entry, symbolic.evaluate(size, sizes), arrays, known)

        return symbolic.active().coverage(), run

    if steps is None:
        return with_every_size(func, hardware, lower)
    return with_widest_domain(func, steps, at, hardware, lower)


def run_entry(entry, workspace_bytes, arrays, sizes=None):
    memories = [array.reshape(-1).view("uint8") for array in arrays]
    memories += [rubbish(workspace_bytes)] * bool(workspace_bytes)
    values = {p: Pointer(memory, 0) for p, memory in zip(entry.params, memories, strict=True)}
    values |= sizes or {}
    with np.errstate(all="ignore"):
        for _ in statement(entry.body)(Warp(values, LANES >= 0)):
            raise AssertionError("a barrier outside a kernel")


def rubbish(size):
    return np.full(size, 0x7F, "uint8") | np.arange(size).astype("uint8") % 2 * 0x80


def expression(node):
    kind, dtype = type(node), str(node.ty)
    if kind is StringImm:
        return lambda warp: node.value
    if kind is tirx.IntImm and dtype in ("int32", "int64"):
        value = int(node.value)
        return lambda warp: value
    if kind in (tirx.IntImm, tirx.FloatImm):
        value = np.asarray(node.value).astype(dtypes.as_numpy(dtype))
        return lambda warp: value
    if kind is Var:
        return lambda warp: warp.values[node]
    if kind in BINARY:
        apply, a, b = BINARY[kind], expression(node.a), expression(node.b)
        return lambda warp: apply(a(warp), b(warp))
    if kind is tirx.Not:
        a = expression(node.a)
        return lambda warp: np.logical_not(a(warp))
    if kind is tirx.Cast:
        value, to = expression(node.value), dtypes.as_numpy(dtype)
        return lambda warp: np.asarray(value(warp)).astype(to)
    if kind is tirx.Select:
        parts = [expression(x) for x in (node.condition, node.true_value, node.false_value)]
        return lambda warp: np.where(*(part(warp) for part in parts))
    if kind is TensorLoad:
        place, element, count = address(node.source, node.indices)
        pick = slice(None) if count > 1 else 0
        return lambda warp: place(warp).read(element, count, warp.active)[:, pick]
    assert kind is Call, kind
    return call(node, node.op.name.rpartition(".")[2])


def address(buffer, indices):
    (index,) = indices
    count = int(index.lanes) if isinstance(index, tirx.Ramp) else 1
    start = expression(index.base if count > 1 else index)
    size = dtypes.size(ir.element_type(buffer))

    def place(warp):
        memory, offset = warp.values[buffer]
        return Pointer(memory, offset + np.asarray(start(warp), "int64") * size)

    return place, ir.element_type(buffer), count


def call(node, name):
    if name == "address_of" and isinstance(node.args[0], Var):
        return expression(node.args[0])
    if name == "address_of":
        return address(node.args[0].source, node.args[0].indices)[0]
    arguments = [expression(each) for each in node.args]
    if name == "tvm_stack_alloca":
        return lambda warp: {}
    if name == "tvm_storage_sync":
        return lambda warp: warp.block.meet("block", warp.block.warps)
    if name == "tvm_call_packed":
        return lambda warp: instructions.encode_tensor_map(*(each(warp) for each in arguments))
    if name == "tvm_warp_shuffle_xor":
        return lambda warp: instructions.shuffle(warp, arguments[1](warp), arguments[2](warp))
    if name == "reinterpret":
        return lambda warp: np.asarray(arguments[0](warp)).view(str(node.ty))
    if name == "buffer_data":
        return arguments[0]
    if name == "handle_add_byte_offset":
        base, more = arguments
        return lambda warp: (at := base(warp))._replace(offset=at.offset + more(warp))
    if name == "func_call":
        run = instructions.lookup(node.args[0].value)
        return lambda warp: run(warp, *(argument(warp) for argument in arguments[1:-1]))
    if name != "if_then_else":
        kind = dtypes.as_numpy(str(node.ty))
        return lambda warp: FUNCTIONS[name](arguments[0](warp).astype("float64")).astype(kind)

    def choose(warp):
        condition, active, sides = np.asarray(arguments[0](warp), bool), warp.active, []
        for side, mask in zip(arguments[1:], (condition, ~condition), strict=True):
            warp.active = active & mask
            sides.append(side(warp))
        warp.active = active
        return np.where(condition, *sides)

    return choose


def statement(node):
    """A generator function that yields the condition for passing each barrier."""
    kind = type(node)
    if kind is tirx.SeqStmt:
        parts = [statement(each) for each in node.seq]

        def run(warp):
            for part in parts:
                yield from part(warp)

    elif kind is tirx.For:
        var, first, extent = node.loop_var, expression(node.min), expression(node.extent)
        body = statement(node.body)

        def run(warp):
            extents, active = np.broadcast_to(extent(warp), 32), warp.active
            for step in range(extents[active].max()):
                warp.values[var], warp.active = first(warp) + step, active & (step < extents)
                yield from body(warp)
            warp.active = active
    elif kind is tirx.While:
        condition, body = expression(node.condition), statement(node.body)

        def run(warp):
            active = warp.active
            while (going := warp.active & condition(warp)).any():
                warp.active = going
                yield from body(warp)
            warp.active = active

    elif kind is tirx.IfThenElse:
        condition = expression(node.condition)
        sides = [statement(each) for each in (node.then_case, node.else_case) if each is not None]

        def run(warp):
            holds, active = np.asarray(condition(warp), bool), warp.active
            for side, mask in zip(sides, (holds, ~holds), strict=False):
                warp.active = active & mask
                if warp.active.any():
                    yield from side(warp)
            warp.active = active

    elif kind is tirx.AttrStmt:
        return launch(node) if node.attr_key == "thread_extent" else statement(node.body)
    elif kind is tirx.Evaluate:
        value = expression(node.value)

        def run(warp):
            if callable(condition := value(warp)):
                yield condition

    else:
        act = action(node)

        def run(warp):
            act(warp)
            yield from ()

    return run


def action(node):
    if isinstance(node, tirx.AssertStmt):
        return lambda warp: None
    if isinstance(node, tirx.Bind | tirx.DeclBuffer):
        is_bind = isinstance(node, tirx.Bind)
        var, value = (node.var, node.value) if is_bind else (node.buffer, node.data)
        value = expression(value)
        return lambda warp: warp.values.__setitem__(var, value(warp))
    if isinstance(node, tirx.AllocBuffer):
        buffer = node.buffer
        size = ir.bytes_of(buffer)
        if buffer.scope().startswith("shared"):
            return lambda warp: warp.values.__setitem__(
                buffer, warp.block.memory.setdefault("shared", Pointer(rubbish(size), 0))
            )
        size += -size % 16
        return lambda warp: warp.values.__setitem__(
            buffer, Pointer(rubbish(32 * size), LANES * size)
        )
    place, element, count = address(node.buffer, node.indices)
    value, kind = expression(node.value), dtypes.as_numpy(element)

    def store(warp):
        values = np.asarray(value(warp)).astype(kind).reshape(-1, count)
        place(warp).write(np.broadcast_to(values, (32, count)), warp.active)

    return store


def launch(node):
    axes = {}
    while isinstance(node, tirx.AttrStmt) and node.attr_key == "thread_extent":
        axes[node.node.thread_tag] = node.node.var, expression(node.value)
        node = node.body
    body = statement(node)
    (block_id, grid), (thread_id, crew), (_, together) = (
        axes.get(tag, (None, lambda host: 1))
        for tag in ("blockIdx.x", "threadIdx.x", "clusterCtaIdx.x")
    )

    def run(host):
        blocks, threads, size = (int(extent(host)) for extent in (grid, crew, together))
        assert blocks > 0 and blocks % size == 0, "an invalid grid"
        for first in range(0, blocks, size):
            cluster, background, programs = [], [], []
            for number in range(first, first + size):
                cluster.append(block := Block(cluster, background, warps=-(-threads // 32)))
                for n in range(block.warps):
                    ids = {block_id: number, thread_id: 32 * n + LANES}
                    programs.append(
                        body(Warp(host.values | ids, ids[thread_id] < threads, block, n))
                    )
            run_together(programs, background)
        yield from ()

    return run
