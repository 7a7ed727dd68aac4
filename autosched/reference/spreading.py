"""Inner loops that threads can share, though a loop around them carries a value."""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from tvm import s_tir, tirx
from tvm.ir import Var

from autosched.tir import effects, ir

Access = tuple[ir.Buffer, list[ir.Expr]]


class Spread(NamedTuple):
    """A thread takes the same iteration of each of these loops, and all that is outside them."""

    loops: frozenset[Var]
    extent: int
    repeated: frozenset[ir.Buffer]
    """What it stores but they do not index, of which each thread therefore needs a copy."""


def find_spreads(
    nest: ir.Stmt, accesses: Sequence[Access], inner: Mapping[Var, ir.Stmt], private: Set[ir.Buffer]
) -> list[Spread]:
    """`inner` has the counted loops that are not shared yet. `private` buffers may be copied."""
    written = effects.stored(nest)
    columns: dict[tuple[ir.Buffer, int], list[ir.Expr]] = {}
    for buffer, indices in (each for each in accesses if each[0] in written):
        for dimension, index in enumerate(indices):
            columns.setdefault((buffer, dimension), []).append(index)
    owned = {place: set(each) for place, each in columns.items() if set(each) <= inner.keys()}
    groups: list[set[Var]] = []
    for loops in owned.values():
        joined = loops.union(*(each for each in groups if each & loops))
        groups = [*(each for each in groups if not each & loops), joined]
    spreads = []
    for loops in groups:
        bodies = [inner[var].body for var in loops]
        own = {buffer for (buffer, _), each in owned.items() if each <= loops}
        fresh = {x for block in ir.find(bodies, s_tir.SBlock) for x in block.alloc_buffers}
        fresh |= {x for x in written & private if _is_scratch(x, bodies, accesses)}
        extents = {int(inner[var].extent) for var in loops}
        is_nested = any(each.loop_var in loops for each in ir.find(bodies, tirx.For))
        is_apart = effects.stored(bodies) <= own | fresh and written - own <= private
        if is_apart and len(extents) == 1 and not is_nested:
            spreads.append(Spread(frozenset(loops), extents.pop(), frozenset(written - own)))
    return spreads


def _is_scratch(buffer: ir.Buffer, bodies: list[ir.Stmt], accesses: Sequence[Access]) -> bool:
    """Whether it is one element that only these loops use, each iteration setting it first."""
    places = [indices for each, indices in accesses if each.same_as(buffer)]
    stores = [x for x in ir.find(bodies, tirx.BufferStore) if x.buffer.same_as(buffer)]
    loads = [x for x in ir.loads(bodies) if x.source.same_as(buffer)]
    firsts = [
        next(x for x in tirx.stmt_list(body) if buffer in ir.variables(x))
        for body in bodies
        if buffer in ir.variables(body)
    ]
    is_set = all(
        isinstance(x, tirx.BufferStore) and buffer not in ir.variables(x.value) for x in firsts
    )
    return (
        is_set and len(stores + loads) == len(places) and all(ir.same(x, places[0]) for x in places)
    )
