"""Sorts and top-k, as the call by which TOPI writes them."""

from collections.abc import Sequence

from tvm import te, topi

from autosched.graph.emitting import Launch, View
from autosched.graph.nodes import Graph, Node, Sort, Value, widened
from autosched.graph.sizes import with_size_arguments
from autosched.tir import ir
from autosched.tir.symbolic import is_symbolic


def sorted_along(graph: Graph, x: Value, axis: int, kept: int, ascending: bool) -> list[Value]:
    """The first so many of each row, and where they were. Equal ones keep their order."""
    order = graph.order_of(x)
    x, axis = graph.dense(graph.permute(x, order)), order.index(axis)
    shape = [kept if n == axis else each for n, each in enumerate(x.shape)]
    sort, results = Sort(x.shape, axis, ascending), []
    for name, dtype in (("sort", x.dtype), ("argsort", "int64")):
        node = Node(name, ir.new_buffer(name, shape, widened(dtype)), dtype, False, value=x.expr)
        node.sort, node.sources = sort, graph.sources_of(x.expr)
        results.append(graph.permute(graph.whole(node), list(map(order.index, range(len(order))))))
    return results


def emit_sort(nodes: Sequence[Node]) -> Launch:
    """Of its values, its positions, or both."""
    first = nodes[0]
    assert first.sort is not None
    (source,), shape, axis = first.sources.values(), ir.shape_of(first.buffer), first.sort.axis
    given = te.placeholder(
        [ir.cast("int32", n) if is_symbolic(n) else n for n in first.sort.shape], source.dtype, "x"
    )
    wanted = "both" if len(nodes) > 1 else "values" if first.name == "sort" else "indices"
    results = topi.topk(given, shape[axis], axis, wanted, first.sort.ascending, "int64")
    func = te.create_prim_func([given, *(results if len(nodes) > 1 else [results])])
    outputs = [View(node, shape) for node in nodes]
    func, sizes = with_size_arguments(func.with_attr("global_symbol", first.name), 1)
    return Launch(func, [View(source, first.sort.shape)], outputs, nodes, sizes)
