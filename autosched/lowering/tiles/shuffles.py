"""Putting the elements of some vectors into another order, in registers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Var

from autosched.tir import ir


class Bound(NamedTuple):
    """A vector, and the offset in memory that each of its elements is bound for."""

    value: ir.Expr
    offsets: Sequence[int]


def regroup(vectors: Sequence[Bound], bindings: list[ir.Stmt]) -> Iterator[Bound]:
    """The same elements, as vectors of neighbours. `bindings` gains what computes them.

    Each round deals the elements of two vectors out into an earlier and a later one, which is one
    shuffle each, so that n vectors are transposed in n log n instructions.
    """
    if len(vectors) == 1:
        yield from _unbroken(vectors[0])
        return
    halves: tuple[list[Bound], list[Bound]] = [], []
    for pair in zip(vectors[::2], vectors[1::2], strict=True):
        order, width = sorted([*pair[0].offsets, *pair[1].offsets]), len(pair[0].offsets)
        for half, offsets in zip(halves, (order[:width], order[width:]), strict=True):
            half.append(Bound(named(_pick(pair, offsets), bindings), offsets))
    for half in halves:
        yield from regroup(half, bindings)


def reordered(
    source: ir.Buffer, runs: Sequence[tuple[ir.Expr, Sequence[int]]], target: ir.Buffer, at: ir.Expr
) -> list[ir.Stmt]:
    """Each run has its start in `source`, and for each element an offset from `at` in `target`."""
    body: list[ir.Stmt] = []
    vectors = [
        Bound(named(tirx.BufferLoad(source, [tirx.Ramp(start, 1, len(offsets))]), body), offsets)
        for start, offsets in runs
    ]
    for value, offsets in regroup(vectors, body):
        body.append(tirx.BufferStore(target, value, [tirx.Ramp(at + offsets[0], 1, len(offsets))]))
    return body


def named(value: ir.Expr, bindings: list[ir.Stmt]) -> Var:
    bindings.append(tirx.Bind(var := Var("vector", ir.dtype_of(value)), value))
    return var


def _unbroken(vector: Bound) -> Iterator[Bound]:
    """In pieces that one store each can write."""
    left = sorted(vector.offsets)
    while left:
        length = 1
        while 2 * length <= len(left) and left[2 * length - 1] == left[0] + 2 * length - 1:
            length *= 2
        yield Bound(_pick([vector], left[:length]), left[:length])
        left = left[length:]


def _pick(vectors: Sequence[Bound], offsets: Sequence[int]) -> ir.Expr:
    for vector in vectors:
        if list(vector.offsets) == list(offsets):
            return vector.value
    lanes = {x: n for n, x in enumerate(x for vector in vectors for x in vector.offsets)}
    return tirx.Shuffle([vector.value for vector in vectors], [lanes[x] for x in offsets])
