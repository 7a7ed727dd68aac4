"""How large a function may be."""

from typing import Any

import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import Expr

from autosched.errors import WorkloadError

MAX_BLOCKS = 256
MAX_NODES = 100_000
MAX_DEPTH = 200
"""Deeper expressions would exhaust Python's stack."""

_NODES = (Expr, tirx.Stmt)
_SMALLER = "Store part of the expression in a block of its own, or write it as a loop."


def check_size(func: tirx.PrimFunc) -> None:
    entered = _walk(func.body, "pre")
    blocks = sum(isinstance(node, s_tir.SBlock) for node in entered) - 1
    if blocks > MAX_BLOCKS:
        raise WorkloadError(
            f"The function has {blocks} blocks, and the limit is {MAX_BLOCKS}. "
            "Split it into several functions."
        )
    if (depth := _depth(entered, _walk(func.body, "post"))) > MAX_DEPTH:
        raise WorkloadError(
            f"The function is nested {depth} deep, and the limit is {MAX_DEPTH}. {_SMALLER}"
        )


def _walk(body: Any, order: str) -> list[Any]:
    """It stops at the limit, since shared subexpressions can spell out an enormous tree."""
    nodes: list[Any] = []

    def visit(node: Any) -> Any:
        nodes.append(node)
        return tvm_ffi.VisitInterrupt() if len(nodes) > MAX_NODES else None

    tvm_ffi.structural_walk(body, (_NODES, visit), order=order)
    if len(nodes) > MAX_NODES:
        raise WorkloadError(
            f"The function has over {MAX_NODES:,} expression nodes, which is the limit. {_SMALLER}"
        )
    return nodes


def _depth(entered: list[Any], left: list[Any]) -> int:
    """Of a tree, from the order in which a walk enters its nodes and in which it leaves them."""
    path: list[Any] = []
    deepest = done = 0
    for node in entered:
        path.append(node)
        deepest = max(deepest, len(path))
        while path and path[-1].same_as(left[done]):
            path.pop()
            done += 1
    return deepest
