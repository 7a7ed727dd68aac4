"""Working the parts of a concatenation, such as a rotation's halves, out where they are joined."""

from collections.abc import Collection, Sequence

from tvm.ir import Expr

from autosched.graph.nodes import Node, users_of
from autosched.graph.updates import absorb
from autosched.tir import ir

_MOST_SPELT = 400
"""Expression nodes."""


def absorb_parts(nodes: Sequence[Node], outputs: Collection[Node]) -> list[Node]:
    """Of each copy that chooses between maps by their positions."""
    users, absorbed = users_of(nodes), set[Node]()
    for node in (x for x in nodes if x.name == "copy" and _is_choice_of_parts(x)):
        while len(ir.find(node.value, Expr)) < _MOST_SPELT:
            own = (x for x in node.sources.values() if users[x] == {node} and x not in outputs)
            if (part := next((x for x in own if _is_alone(x, node)), None)) is None:
                break
            absorb(node, part)
            absorbed.add(part)
            for each in part.sources.values():
                users[each] = users[each] - {part} | {node}
    return [node for node in nodes if node not in absorbed]


def _is_choice_of_parts(node: Node) -> bool:
    parts = ir.choice_parts(node.value)
    return parts is not None and not ir.loads(parts[0]) and len(set(node.sources.values())) > 1


def _is_alone(part: Node, whole: Node) -> bool:
    """Whether it is a map that would have a kernel to itself, as it follows on from no other."""
    origins = [part]
    for each in origins:
        origins += [x for x in each.sources.values() if each.is_map and x.size == part.size]
    is_smaller = part.size < whole.size <= 4 * part.size
    is_own = all(x.is_map or x.origin is not None for x in origins)
    return part.is_map and not part.is_fixed and is_smaller and is_own
