"""Kernels that change some elements of an array, and kernels that write over an input."""

from collections.abc import Collection, Mapping, Sequence

from tvm import s_tir, tirx
from tvm.ir import TensorLoad

from autosched.analysis import Program
from autosched.analysis.function import unused_name
from autosched.analysis.stage import Axis
from autosched.graph import addresses
from autosched.graph.emitting import Launch, View, launch_of, nest_of, stage_of
from autosched.graph.nodes import Node, users_of
from autosched.rules import Inline
from autosched.steps.inlining import inline_stages
from autosched.tir import ir, symbolic

_MOST_ABSORBED = 400
"""Expression nodes."""


def absorb_maps(nodes: Sequence[Node], outputs: Collection[Node]) -> list[Node]:
    """An update works out the maps that nothing else needs, such as a key's rotation. It leaves
    those that read what it starts from, so that it can still be done in place."""
    users, absorbed = users_of(nodes), set[Node]()
    for node in nodes:
        while node.update and (source := _absorbable(node, users, outputs)):
            absorb(node, source)
            absorbed.add(source)
            for each in source.sources.values():
                users[each] = users[each] - {source} | {node}
    return [node for node in nodes if node not in absorbed]


def _absorbable(
    node: Node, users: Mapping[Node, set[Node]], outputs: Collection[Node]
) -> Node | None:
    assert node.update is not None
    starts = {node.sources[load.source] for load in ir.loads(node.update.start.expr)}
    is_short = len(ir.find([node.value, list(node.update.places)], tirx.Expr)) < _MOST_ABSORBED
    fitting = (
        x
        for x in node.sources.values()
        if x.is_map and not x.is_fixed and users[x] == {node} and x not in outputs
        if x.name != "copy" and starts.isdisjoint([x, *x.sources.values()])
        if not (node.update.kind and _ends_a_sweep(x))
    )
    return next(fitting, None) if is_short else None


def _ends_a_sweep(node: Node) -> bool:
    """As a norm's gradient does. Its terms would otherwise go through memory."""
    maps = [node]
    for each in maps:
        maps += [x for x in each.sources.values() if x.is_map and x not in maps]
    sources = (x for each in maps for x in each.sources.values())
    return any(x.is_reduction and x.iterations == node.size > x.size > 1 for x in sources)


def absorb(node: Node, source: Node) -> None:
    def spelt(load: TensorLoad) -> ir.Expr:
        if node.sources.get(load.source) is not source:
            return load
        indices, shape = list(load.indices), ir.shape_of(source.buffer)
        if ir.shape_of(load.source) != shape:
            indices = addresses.digits(addresses.position(indices, ir.shape_of(load.source)), shape)
        values = dict(zip((axis.var for axis in source.axes), indices, strict=True))
        return ir.substitute(source.value, values)

    parts = ir.rewrite(
        [node.value, *(node.update.places if node.update else ())], TensorLoad, spelt
    )
    node.value, *places = (addresses.tidied(each, node.axes) for each in parts)
    node.update = node.update and node.update._replace(places=places)
    node.sources = {x: y for x, y in node.sources.items() if y is not source} | source.sources
    node.makers = [*source.makers, *node.makers]


def start_of(node: Node) -> Node | None:
    """The node that an update starts from, if that is all that it does with it."""
    if node.update is None or not isinstance(load := node.update.start.expr, TensorLoad):
        return None
    source, axes = node.sources[load.source], [x for x in node.update.start.axes if x.extent != 1]
    others = ir.loads([node.value, list(node.update.places)])
    is_apart = all(node.sources[each.source] is not source for each in others)
    is_whole = addresses.covering(load, axes) == axes and source.dtype == node.dtype
    return source if is_apart and is_whole else None


def emit_update(node: Node, in_place: bool = False) -> Launch:
    """Unless it is `in_place`, a first stage fills the result with what it starts from."""
    assert node.update is not None
    (start, places, kind), inputs = node.update, dict[View, ir.Buffer]()
    names, shape = {"root"}, start.shape
    result = ir.new_buffer(unused_name(node.name, names), shape, node.dtype)

    def placed(load: TensorLoad) -> ir.Expr:
        view = View(node.sources[load.source], ir.shape_of(load.source) or (1,))
        if view not in inputs:
            inputs[view] = ir.new_buffer(unused_name("x", names), view.shape, view.node.dtype)
        return ir.cast(ir.dtype_of(load), tirx.BufferLoad(inputs[view], list(load.indices) or [0]))

    def stored(value: ir.Expr) -> ir.Expr:
        return ir.without_round_trips(ir.cast(node.dtype, ir.rewrite(value, TensorLoad, placed)))

    body = [] if in_place else [stage_of(result, start.axes, stored(start.expr), None)]
    value, places = stored(node.value), list(ir.rewrite(list(places), TensorLoad, placed))
    value = kind(tirx.BufferLoad(result, places), value) if kind else value
    body.append(_changes(node.axes, tirx.BufferStore(result, value, places)))
    return launch_of([node], body, inputs, {View(node, shape): result})


def _changes(axes: Sequence[Axis], store: ir.Stmt) -> ir.Stmt:
    """Axes whose steps may meet at one element are serial loops inside the block."""
    apart = ir.variables([index for index in store.indices if not ir.loads(index)])
    body = store
    for axis in (each for each in reversed(axes) if each.var not in apart):
        body = tirx.For(axis.var, 0, axis.extent, tirx.ForKind.SERIAL, body)
    return nest_of([x for x in axes if x.var in apart] or [addresses.new_axis(1)], [body])


def writing_over(launch: Launch, result: Node, given: Node) -> Launch | None:
    """The launch with one argument for both, if it needs no element after it has replaced it."""
    olds = [n for n, view in enumerate(launch.inputs) if view.node is given]
    if not olds:
        return launch
    (n,) = (n for n, view in enumerate(launch.outputs) if view.node is result)
    if len(olds) > 1 or launch.inputs[olds[0]].shape != launch.outputs[n].shape:
        return None
    func = launch.func
    func = inline_stages(func, [stage.name for stage in Inline().inlined(Program(func))])
    program, params = Program(func), list(func.params)
    old, new = params.pop(olds[0]), params[len(launch.inputs) + len(launch.sizes) - 1 + n]
    (writer, *others), readers = program.writers[new], program.readers[old]
    if others or writer.irregular or writer.reduces:
        return None
    own = (x for x in ir.loads(writer.store.value) if x.source.same_as(old))
    is_last = all(program.position[each] <= program.position[writer] for each in readers)
    if not (is_last and all(ir.same(x.indices, writer.store.indices) for x in own)):
        return None
    func = tirx.PrimFunc(params, ir.substitute(func.body, {old: new}), attrs=func.attrs)
    inputs = [view for view in launch.inputs if view.node is not given]
    return launch._replace(
        func=func if symbolic.active() else s_tir.renew_defs(func), inputs=inputs
    )
