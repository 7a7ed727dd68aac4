"""Making one function of a cache's updates and the small maps beside them, for one launch."""

from collections.abc import Mapping, Sequence

from tvm import s_tir

from autosched.analysis.function import unused_name
from autosched.graph.emitting import Launch, View, launch_of
from autosched.graph.nodes import Node
from autosched.tir import ir, symbolic

_MOST_ELEMENTS, _MOST_LAUNCHES = 1 << 17, 4


def join_updates(launches: Sequence[Launch], in_place: Mapping[Node, Node]) -> list[Launch]:
    """A key's and a value's, say, and the rotation of the query. Neighbours are joined if none
    touches memory that another writes."""

    def memory(views: Sequence[View]) -> set[Node]:
        return {in_place.get(view.node, view.node) for view in views}

    def is_free(one: Launch, other: Launch) -> bool:
        pairs = (one, other), (other, one)
        return all(memory(a.outputs).isdisjoint(memory([*b.inputs, *b.outputs])) for a, b in pairs)

    def is_small(launch: Launch) -> bool:
        sizes = [node.iterations for node in launch.nodes]
        is_simple = all(x.is_map or (x.update and x in in_place) for x in launch.nodes)
        is_fixed = len(launch.func.params) == len(launch.inputs) + len(launch.outputs)
        is_fixed &= not symbolic.is_symbolic(*sizes, *(x.node.size for x in launch.inputs))
        return is_simple and is_fixed and max(sizes) <= _MOST_ELEMENTS

    runs: list[list[Launch]] = []
    for launch in launches:
        run = runs[-1] if runs else []
        is_open = 0 < len(run) < _MOST_LAUNCHES and is_small(run[0]) and is_small(launch)
        if is_open and all(is_free(launch, each) for each in run):
            run.append(launch)
        else:
            runs.append([launch])
    return [
        launch
        for run in runs
        for launch in ([_joined(run)] if len(run) > 1 and _updates(run) else run)
    ]


def _updates(run: Sequence[Launch]) -> bool:
    return any(node.update for launch in run for node in launch.nodes)


def _joined(run: Sequence[Launch]) -> Launch:
    buffer_names, block_names = {"root"}, {"root"}
    inputs, outputs = dict[View, ir.Buffer](), dict[View, ir.Buffer]()
    inner, body = list[ir.Buffer](), list[ir.Stmt]()

    def anew(buffer: ir.Buffer) -> ir.Buffer:
        name = unused_name(buffer.name, buffer_names)
        return ir.new_buffer(name, ir.shape_of(buffer), ir.element_type(buffer))

    def renamed(block: s_tir.SBlock) -> s_tir.SBlock:
        return ir.with_fields(block, name_hint=unused_name(block.name_hint, block_names))

    for launch in run:
        root, params = launch.func.body.block, iter(launch.func.params)
        buffers = {each: anew(each) for each in root.alloc_buffers}
        inner += buffers.values()
        for known, views in ((inputs, launch.inputs), (outputs, launch.outputs)):
            for view, param in zip(views, params, strict=False):
                buffers[param] = known[view] = known[view] if view in known else anew(param)
        body.append(ir.rewrite(ir.substitute(root.body, buffers), s_tir.SBlock, renamed))
    nodes = [node for launch in run for node in launch.nodes]
    return launch_of(nodes, body, inputs, outputs, inner)
