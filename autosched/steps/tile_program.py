"""A block's work as operations on whole tiles, each of which is a plain loop nest."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tvm import s_tir, tirx
from tvm.ir import Var

from autosched.steps import marks
from autosched.steps.editing import loop
from autosched.tir import dtypes, ir

SHARED, REGISTERS = "shared.dyn", "local"
COPY, MAP, DOT = "copy", "map", "dot"
"""A copy fills a tile from memory, and may run iterations ahead. A dot adds a product of two tiles
in shared memory to one in registers. A map runs any statement for each element."""


class Operation(NamedTuple):
    kind: str
    loops: dict[Var, int]
    """The row, the column, and for a dot the depth."""
    body: ir.Stmt

    @property
    def reads(self) -> set[ir.Buffer]:
        return {load.source for load in ir.loads(self.body)}

    @property
    def writes(self) -> set[ir.Buffer]:
        return {store.buffer for store in ir.find(self.body, tirx.BufferStore)}

    def nest(self, name: str) -> ir.Stmt:
        block = s_tir.SBlock([], [], [], name, self.body, annotations={marks.OPERATION: self.kind})
        nest = s_tir.SBlockRealize([], True, block)
        for var, extent in reversed(self.loops.items()):
            nest = loop(var, extent, nest)
        return nest


def operation(kind: str, extents: Iterable[int], body: Callable[..., ir.Stmt]) -> Operation:
    loops = {Var(name, "int32"): n for name, n in zip(("i", "j", "k"), extents, strict=False)}
    return Operation(kind, loops, body(*loops))


def read_operation(nest: ir.Stmt) -> Operation | None:
    loops = {}
    while isinstance(nest, tirx.For):
        loops[nest.loop_var], nest = ir.as_extent(nest.extent), nest.body
    kind = (
        nest.block.annotations.get(marks.OPERATION)
        if isinstance(nest, s_tir.SBlockRealize)
        else None
    )
    return None if kind is None else Operation(str(kind), loops, nest.block.body)


def in_phases(operations: Iterable[Operation]) -> list[list[Operation]]:
    """Each as early as it can run. A barrier parts two phases, and only shared memory needs one."""
    phases: list[list[Operation]] = []
    placed: list[tuple[int, set[ir.Buffer], set[ir.Buffer]]] = []
    for each in operations:
        reads, writes, phase = each.reads, each.writes, 0
        for number, their_reads, their_writes in placed:
            for buffer in (their_writes & (reads | writes)) | (their_reads & writes):
                phase = max(phase, number + (buffer.scope() == SHARED))
        placed += [(phase, reads, writes)] * (each.kind != COPY)
        phases += [[]] * (phase == len(phases))
        phases[phase] = [*phases[phase], each]
    return phases


def pitch_of(tile: ir.Buffer, is_factor: bool) -> int:
    """Elements from row to row: an odd number of the pieces that are read from each at once, so
    that neighbouring rows lie in different banks."""
    size = dtypes.size(ir.element_type(tile))
    piece = max(1, (16 if is_factor or size < 4 else 32) // size)
    return (-(-ir.shape_of(tile)[1] // piece) | 1) * piece


def warp_grid(tile: tuple[int, ...], atom: tuple[int, ...], warps: int) -> tuple[int, int]:
    """Warps down and across an accumulator: the most that can share it, with the fewest loads."""
    down, across = tile[0] // atom[0], tile[1] // atom[1]
    grids = [
        (m, n)
        for m in range(1, warps + 1)
        for n in range(1, warps // m + 1)
        if down % m == 0 and across % n == 0
    ]
    return min(grids, key=lambda x: (-x[0] * x[1], tile[0] // x[0] + tile[1] // x[1], -x[0]))
