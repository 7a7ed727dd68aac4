"""Taking a reduction by rows first, where its terms come from a row's own reductions.

A mean loss over softmaxes would otherwise need its terms in memory, or read their inputs again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tvm import tirx
from tvm.ir import Var

from autosched.graph.nodes import Node
from autosched.tir import ir


def split_by_rows(nodes: Sequence[Node]) -> list[Node]:
    """With a further node before each such reduction, which is changed to read that."""
    rows: dict[Node, set[Var]] = {}
    result = []
    for node in nodes:
        found = _rows_of(node, rows)
        kept = {axis.var for axis in node.axes if not axis.reduction}
        if node.is_map:
            rows[node] = found
        elif node.is_reduction and kept < found < {axis.var for axis in node.axes}:
            result += _by_rows(node, found)
        result.append(node)
    return result


def _rows_of(node: Node, rows: Mapping[Node, set[Var]]) -> set[Var]:
    """The axes that pick a result of some reduction over as many elements, if there is one."""
    for load in ir.loads(node.value):
        source = node.sources[load.source]
        if not load.source.same_as(source.buffer):
            continue
        if source.iterations == node.iterations and not source.is_reduction:
            theirs = rows.get(source, set())
        else:
            theirs = {axis.var for axis in source.axes} if _is_total(source, node) else set()
        pairs = zip(load.indices, source.axes, strict=False)
        if found := ir.variables([index for index, axis in pairs if axis.var in theirs]):
            return found
    return set()


def _is_total(source: Node, reader: Node) -> bool:
    if source.is_map:
        return any(x.size == source.size and _is_total(x, reader) for x in source.sources.values())
    return source.is_reduction and source.iterations == reader.iterations


def _by_rows(node: Node, rows: set[Var]) -> list[Node]:
    if node.reduction is None or node.reduction.finds:
        return []
    outer = [axis for axis in node.axes if axis.var in rows]
    dtype = ir.element_type(node.buffer)
    buffer = ir.new_buffer(node.name, [axis.extent for axis in outer], dtype)
    axes = [axis._replace(reduction=False) for axis in outer]
    axes += [axis for axis in node.axes if axis.var not in rows]
    first = replace(node, buffer=buffer, dtype=dtype, axes=axes)
    node.axes, node.sources = outer, {buffer: first}
    node.value = tirx.BufferLoad(buffer, [axis.var for axis in outer])
    return [first]
