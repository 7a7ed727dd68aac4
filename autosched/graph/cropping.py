"""Computing only the part of a convolution that is read, so that what follows can join its kernel.

A causal one is written so: padded at both ends, and then cut at one.
"""

from collections.abc import Collection, Sequence

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.graph import addresses
from autosched.graph.nodes import Node, users_of
from autosched.tir import ir, symbolic

_Box = dict[Var, range]
"""For each of a node's axes, the reader's axis that runs along it, and how far."""


def crop_to_reads(nodes: Sequence[Node], outputs: Collection[Node]) -> None:
    """A node shrinks to a box that is all that its readers, which are maps, take of it."""
    if symbolic.active():
        return
    users = users_of(nodes)
    for node in (x for x in reversed(nodes) if x not in outputs):
        is_cut = all(each.is_map and each.size < node.size for each in users[node])
        if is_cut and node.beginning.name == "conv":
            boxes = {each: _box(node, each) for each in users[node]}
            if all(boxes.values()) and len({tuple(x.values()) for x in boxes.values()}) == 1:
                _crop(node, boxes)


def _box(node: Node, reader: Node) -> _Box:
    """Empty unless the reader takes each element of one box once."""
    first, *others = (x for x in ir.loads(reader.value) if reader.sources[x.source] is node)
    form = addresses.linear_form(first, reader.axes)
    if form is None or not all(ir.same(first, each) for each in others):
        return {}
    along = dict(zip(form, reader.axes, strict=False))
    box, start, stride = {}, form[-1], node.size
    for extent in ir.shape_of(node.buffer):
        low, start = divmod(start, stride := stride // extent)
        if (axis := along.get(stride)) is None or not 0 <= low <= extent - axis.extent:
            return {}
        box[axis.var] = range(low, low + axis.extent)
    return box if len(box) == len(reader.axes) else {}


def _crop(node: Node, boxes: dict[Node, _Box]) -> None:
    spans = list(next(iter(boxes.values())).values())
    pairs = list(zip(node.axes, spans, strict=False))
    node.axes = [*(x._replace(extent=len(span)) for x, span in pairs), *node.axes[len(spans) :]]
    moved = ir.substitute(node.value, {x.var: x.var + span.start for x, span in pairs})
    node.value = addresses.tidied(moved, node.axes)
    node.buffer = ir.new_buffer(node.name, list(map(len, spans)), ir.element_type(node.buffer))
    for reader, box in boxes.items():
        _redirect(reader, node, tirx.BufferLoad(node.buffer, list(box)))


def _redirect(reader: Node, node: Node, load: TensorLoad) -> None:
    others = {buffer: source for buffer, source in reader.sources.items() if source is not node}
    reader.value = ir.rewrite(reader.value, TensorLoad, lambda x: x if x.source in others else load)
    reader.sources = {x.source: others.get(x.source, node) for x in ir.loads(reader.value)}
