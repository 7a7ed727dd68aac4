"""A group of nodes as a PrimFunc whose stages read each other at plain indices."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import tvm
from tvm import s_tir, tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis.function import unused_name
from autosched.analysis.stage import Axis
from autosched.graph import addresses
from autosched.graph.nodes import Node, Reduction, Scan
from autosched.graph.sizes import with_size_arguments
from autosched.tir import ir
from autosched.tir.symbolic import sampled


class View(NamedTuple):
    """A node's memory, as a kernel or a caller sees it."""

    node: Node
    shape: tuple[int, ...]


class Launch(NamedTuple):
    func: tirx.PrimFunc
    inputs: list[View]
    outputs: list[View]
    nodes: Sequence[Node]
    sizes: tuple[int, ...] = ()
    """The symbolic ones that it takes as numbers, between its inputs and its outputs."""


_Walk = tuple[Node, Node, list[Axis]]
"""A stage, one whose result it visits once, and by which of its axes."""


class _Nest(NamedTuple):
    axes: list[Axis]
    value: ir.Expr

    @property
    def spatial(self) -> list[Axis]:
        return [axis for axis in self.axes if not axis.reduction]


def emit(
    nodes: Sequence[Node],
    stored: Collection[Node],
    as_one_block: bool = False,
    rounded: Collection[Node] = (),
) -> Launch:
    """Maps of one shape can be one block, which makes them one kernel though they share nothing.
    The `rounded` maps have their own dtype within the function too."""
    nests = {node: _Nest(list(node.axes), node.value) for node in nodes}
    read: dict[Node, list[_Walk]] = {}
    while _split_once(nests, read):
        pass
    names, inputs, outputs = {"root"}, dict[View, ir.Buffer](), dict[View, ir.Buffer]()
    buffers: dict[Node, ir.Buffer] = {}

    def declare(name: str, shape: Sequence[int], dtype: str) -> ir.Buffer:
        return ir.new_buffer(unused_name(name, names), shape, dtype)

    def placed(node: Node, load: TensorLoad) -> ir.Expr:
        source, axes = node.sources[load.source], nests[node].axes
        shape, indices = ir.shape_of(load.source), list(load.indices)
        if (order := addresses.covering(load, axes)) is not None:
            shape, indices = _shape(order), _indices(order)
        if source not in buffers:
            if (view := View(source, shape)) not in inputs:
                inputs[view] = declare("x", shape, source.dtype)
            return ir.cast(ir.dtype_of(load), tirx.BufferLoad(inputs[view], indices))
        if shape != (actual := ir.shape_of(buffers[source])):
            indices = addresses.digits(addresses.position(indices, shape), actual)
        own = tirx.BufferLoad(buffers[source], indices)
        return ir.cast(ir.dtype_of(load), own) if source in rounded else own

    def own_first(total: ir.Expr) -> ir.Expr:
        """So that a residual makes the same kernel on either side."""
        a, b = (
            isinstance(x, TensorLoad) and x.source in set(buffers.values())
            for x in (total.a, total.b)
        )
        return tirx.Add(total.b, total.a) if b and not a else total

    body, extremes = [], []
    for node, nest in nests.items():
        value = ir.rewrite(nest.value, TensorLoad, partial(placed, node))
        value = ir.rewrite(value, tirx.Add, own_first)
        dtype = node.dtype if node in rounded else ir.element_type(node.buffer)
        value = ir.cast(dtype, value) if node in rounded else value
        value = addresses.tidied(ir.without_round_trips(value), nest.axes)
        shape = _shape(nest.spatial)
        buffers[node] = buffer = declare(node.name, shape, dtype)
        if node.reduction and node.reduction.finds:
            extremes.append(declare("best", shape, ir.dtype_of(value)))
            body.append(_search(buffer, extremes[-1], nest.axes, value, node.reduction))
        elif node.scan:
            body.append(_scan(buffer, nest.axes, value, node.scan))
        else:
            body.append(stage_of(buffer, nest.axes, value, node.reduction))
        if node in stored and node.dtype != ir.element_type(buffer):
            result = ir.cast(node.dtype, tirx.BufferLoad(buffer, _indices(nest.spatial)))
            buffer = declare("out", shape, node.dtype)
            body.append(stage_of(buffer, nest.spatial, result, None))
        if node in stored:
            outputs[View(node, shape)] = buffer
    body = [_merged(body)] if as_one_block else body
    results = set(outputs.values())
    inner = [buffer for buffer in (*buffers.values(), *extremes) if buffer not in results]
    return launch_of(nodes, body, inputs, outputs, inner)


def launch_of(
    nodes: Sequence[Node],
    body: Sequence[ir.Stmt],
    inputs: Mapping[View, ir.Buffer],
    outputs: Mapping[View, ir.Buffer],
    inner: Sequence[ir.Buffer] = (),
) -> Launch:
    root = s_tir.SBlock([], [], [], "root", ir.sequence(body), alloc_buffers=list(inner))
    params = [*inputs.values(), *outputs.values()]
    attrs = {"global_symbol": _name(nodes), "tirx.noalias": True, "s_tir": True}
    func = tirx.PrimFunc(params, s_tir.SBlockRealize([], True, root)).with_attr(attrs)
    func, sizes = with_size_arguments(func, len(inputs))
    return Launch(func, list(inputs), list(outputs), nodes, sizes)


def _name(nodes: Sequence[Node]) -> str:
    return "_".join(list(dict.fromkeys(node.name for node in nodes))[:6])


def _shape(axes: Sequence[Axis]) -> tuple[int, ...]:
    return tuple(axis.extent for axis in axes) or (1,)


def _indices(axes: Sequence[Axis]) -> list[ir.Expr]:
    return [axis.var for axis in axes] or [tirx.const(0, "int32")]


def _walks_of(node: Node, nests: dict[Node, _Nest]) -> Iterator[_Walk]:
    for load in ir.loads(nests[node].value):
        source = node.sources[load.source]
        if source in nests and (order := addresses.covering(load, nests[node].axes)):
            yield node, source, order


def _split_once(nests: dict[Node, _Nest], read: dict[Node, list[_Walk]]) -> bool:
    """Where one stage sees a buffer in finer dimensions than another, split the other's axis.
    `read` keeps the walks of each stage's loads until it is split."""
    walks = [(node, node, nest.spatial) for node, nest in nests.items()]
    for node in nests:
        if node not in read:
            read[node] = list(_walks_of(node, nests))
        walks += read[node]
    cuts: dict[Node, set[int]] = {node: set() for node in nests}
    for _, source, order in walks:
        cuts[source].update(prod(_shape(order[n:])) for n in range(len(order)))
    for node, source, order in (walk for walk in walks if not walk[0].scan):
        for n, axis in enumerate(order):
            stride = prod(_shape(order[n + 1 :]))
            inners = (cut // stride for cut in cuts[source] if cut % stride == 0)
            for inner in sorted(inners, key=lambda each: (sampled(each), str(each))):
                if addresses.divides(inner, axis.extent):
                    nests[node] = _Nest(*addresses.split(*nests[node], axis.var, inner))
                    del read[node]
                    return True
    return False


def stage_of(
    buffer: ir.Buffer, axes: Sequence[Axis], value: ir.Expr, reduction: Reduction | None
) -> ir.Stmt:
    axes, indices = _with_a_spatial_axis(axes)
    starts = []
    if reduction:
        start, is_looped = ir.cast(ir.dtype_of(value), reduction.start), len(axes) > len(indices)
        starts = [tirx.BufferStore(buffer, start, indices)] * is_looped
        value = reduction.kind(tirx.BufferLoad(buffer, indices) if is_looped else start, value)
    return nest_of(axes, [tirx.BufferStore(buffer, value, indices)], starts)


def _search(
    found: ir.Buffer, best: ir.Buffer, axes: Sequence[Axis], value: ir.Expr, reduction: Reduction
) -> ir.Stmt:
    axes, at = _with_a_spatial_axis(axes)
    columns = axes[len(at) :]
    position = addresses.position(_indices(columns), _shape(columns))
    old = [tirx.BufferLoad(each, at) for each in (found, best)]
    wins = value > old[1] if reduction.kind is tirx.Max else value < old[1]
    stores = [
        tirx.BufferStore(each.source, tirx.Select(wins, new, each), at)
        for each, new in zip(old, (position, value), strict=True)
    ]
    starts = [tirx.BufferStore(x, y, at) for x, y in ((found, 0), (best, reduction.start))]
    return nest_of(axes, stores, starts)


def _scan(buffer: ir.Buffer, axes: Sequence[Axis], value: ir.Expr, scan: Scan) -> ir.Stmt:
    step, own = axes[scan.axis], tirx.BufferLoad(buffer, _indices(axes))
    first = ir.substitute(tirx.BufferStore(buffer, value, own.indices), {step.var: 0})
    total = scan.kind(ir.substitute(own, {step.var: step.var - 1}), value)
    store = tirx.BufferStore(buffer, total, own.indices)
    others = tirx.For(step.var, 1, step.extent - 1, tirx.ForKind.SERIAL, store)
    return nest_of([x for x in axes if x is not step] or [addresses.new_axis(1)], [first, others])


def _with_a_spatial_axis(axes: Sequence[Axis]) -> tuple[list[Axis], list[ir.Expr]]:
    """Also the indices of the result."""
    spatial = [axis for axis in axes if not axis.reduction] or [addresses.new_axis(1)]
    return [*spatial, *(axis for axis in axes if axis.reduction)], _indices(spatial)


def nest_of(
    axes: Sequence[Axis], stores: Sequence[ir.Stmt], starts: Sequence[ir.Stmt] = ()
) -> ir.Stmt:
    """Loops around a block that is named after the first buffer that it stores."""
    own = {axis.var: Var(f"v{axis.var.name}{n}", "int32") for n, axis in enumerate(axes)}
    body, init = (ir.substitute(ir.sequence(each), own) for each in (stores, starts))
    written = [tirx.BufferLoad(x.buffer, x.indices) for x in ir.find(body, tirx.BufferStore)]
    started, inner = {x.buffer for x in starts}, {x.loop_var for x in ir.find(body, tirx.For)}
    kinds = tirx.IterVar.DataPar, tirx.IterVar.CommReduce
    block = s_tir.SBlock(
        [
            tirx.IterVar((0, ir.cast("int32", x.extent)), own[x.var], kinds[x.reduction])
            for x in axes
        ],
        _regions([load for load in ir.loads(body) if load.source not in started], inner),
        _regions(written, inner),
        written[0].source.name,
        body,
        init if starts else None,
    )
    loops = [Var(f"{axis.var.name}{n}", "int32") for n, axis in enumerate(axes)]
    nest = s_tir.SBlockRealize(loops, True, block)
    for var, axis in reversed(list(zip(loops, axes, strict=True))):
        nest = tirx.For(var, 0, axis.extent, tirx.ForKind.SERIAL, nest)
    return nest


def _merged(stages: Sequence[ir.Stmt]) -> ir.Stmt:
    first, *_ = blocks = [block for stage in stages for block in ir.find(stage, s_tir.SBlock)]
    axes = [axis.var for axis in first.iter_vars]
    stores = [
        ir.substitute(each.body, dict(zip((x.var for x in each.iter_vars), axes, strict=True)))
        for each in blocks
    ]
    writes = _regions([tirx.BufferLoad(store.buffer, store.indices) for store in stores])
    block = ir.with_fields(
        first, body=ir.sequence(stores), reads=_regions(ir.loads(stores)), writes=writes
    )
    return ir.rewrite(stages[0], s_tir.SBlock, lambda _: block)


def _regions(loads: Sequence[TensorLoad], inner: Collection[Var] = ()) -> list[tirx.BufferRegion]:
    """TVM's primitives want one for each buffer. `inner` are the loops within the block."""
    regions = []
    for buffer in dict.fromkeys(load.source for load in loads):
        accesses = [load.indices for load in loads if load.source.same_as(buffer)]
        spans = [
            (first, 1)
            if all(ir.same(first, x) for x in others) and ir.variables(first).isdisjoint(inner)
            else (0, extent)
            for extent, first, *others in zip(buffer.shape, *accesses, strict=True)
        ]
        ranges = [tvm.ir.Range.from_min_extent(ir.cast("int32", x), n) for x, n in spans]
        regions.append(tirx.BufferRegion(buffer, ranges))
    return regions
