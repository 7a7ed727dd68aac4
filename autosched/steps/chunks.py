"""The rewrite that turns a recurrence on a matrix into products within chunks of its steps.

Logs name this rewrite, so what it does for given arguments must never change.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tvm import tirx
from tvm.ir import Var

from autosched.analysis import Axis
from autosched.analysis.followers import with_followers
from autosched.analysis.matrices import MatrixRecurrence, find_matrices
from autosched.errors import ScheduleError
from autosched.steps import marks
from autosched.steps.chunk_tiles import ChunkTiles, Tiles
from autosched.steps.chunked_form import ChunkedForm
from autosched.steps.editing import Edit, loop, scope
from autosched.steps.plans import plan_notes, replace_stages
from autosched.steps.tile_program import Operation, in_phases
from autosched.tir import ir

_LONGEST_SIDE = 512


@dataclass(frozen=True)
class Warps:
    """How a block runs its operations."""

    intrinsic: str
    warps: int
    stages: int
    """Chunks whose copies are held or on their way."""
    resident: int = 1
    """Blocks that must fit on a core, which caps their registers."""


class Run(NamedTuple):
    """Operations, in a loop if there is one."""

    operations: list[Operation]
    counter: Var = None
    count: Any = 1


class BlockProgram(NamedTuple):
    grid: list[Axis]
    tiles: list[ir.Buffer]
    runs: list[Run]


def chunk_recurrence(
    edit: Edit, name: str, followers: Sequence[str], *, tiles: Any, warps: Any, parts: int
) -> dict[str, str]:
    """`tiles` and `warps` hold the fields of a `Tiles` and a `Warps`."""
    stages = [edit.program.stage(x) for x in (name, *followers)]
    recurrence = with_followers(edit.program, stages[0], stages[1:])
    found = find_matrices(recurrence) if recurrence else "it is no recurrence with these followers"
    if isinstance(found, str):
        raise ScheduleError(f"block {name} has no chunked form, since {found}")
    sizes, plan = Tiles(**tiles), Warps(**warps)
    sides = sizes.chunk, sizes.channels, sizes.columns
    if not (min(*sides, parts, plan.warps, plan.stages - 1) > 0 and max(sides) <= _LONGEST_SIDE):
        raise ScheduleError("a chunk's tiles are empty, or far too large")
    if sizes.chunk.bit_count() != 1 or sizes.channels < found.channel.extent:
        raise ScheduleError("a chunk must be a power of two, and its tiles must cover the channels")
    if parts > 1 and found.is_in_place:
        raise ScheduleError(f"the steps of block {name} cannot be cut, since it updates in place")
    programs, between = block_programs(found, sizes, parts)
    names = [*(edit.new_name(f"{name}_parts") for _ in programs[1:]), name]
    nests = [_nest(edit, *each, plan) for each in zip(names, programs, strict=True)]
    edit.allocated += between
    replace_stages(edit, stages, nests)
    return {"parts": names[0]} if parts > 1 else {}


def block_programs(
    found: MatrixRecurrence, tiles: Tiles, parts: int
) -> tuple[list[BlockProgram], list[ir.Buffer]]:
    """The kernels, and the buffers between them. A block carries some columns of a state through
    its part of the steps. With several parts, a first kernel finds what each does to the state."""
    slices = -(-found.column.extent // tiles.columns)
    shape = [
        *(axis.extent for axis in found.batch),
        slices,
        parts - 1,
        tiles.channels,
        tiles.columns,
    ]
    effects = [
        [
            ir.new_buffer(f"part_{x}", shape, tiles.sum_type)
            for x in ("sums", "decays")[: 1 + decays]
        ]
        for decays in (matrix.decay is not None for matrix in found.matrices if parts > 1)
    ]
    first = [_Block(found, tiles, parts, parts - 1).summary(effects)] if parts > 1 else []
    last = _Block(found, tiles, parts, parts).whole(effects)
    return [*first, last], [buffer for each in effects for buffer in each]


class _Block:
    def __init__(self, found: MatrixRecurrence, tiles: Tiles, parts: int, running: int) -> None:
        self._found, self._parts, self._chunk = found, parts, Var("chunk", "int32")
        self._chunks = -(-found.step.extent // (tiles.chunk * parts))
        slices = Axis(Var("slice", "int32"), -(-found.column.extent // tiles.columns), False)
        self._part = Var("part", "int32")
        self._grid = [*found.batch, Axis(self._part, running, False), slices]
        self._owner = [*(axis.var for axis in found.batch), slices.var]
        chunk = self._part * self._chunks + self._chunk if parts > 1 else self._chunk
        corner = {found.step.var: chunk * tiles.chunk, found.column.var: slices.var * tiles.columns}
        self._make = ChunkTiles(found, tiles, corner, parts * self._chunks * tiles.chunk)
        self._form = ChunkedForm(found, tiles, self._make)
        self._matrices = list(zip(found.matrices, self._form.states, strict=True))

    def summary(self, effects: list[list[ir.Buffer]]) -> BlockProgram:
        form, make, held = self._form, self._make, []
        for (_, state), buffers in zip(self._matrices, effects, strict=True):
            held.append(
                [
                    make.filled(state, 0),
                    *(make.filled(make.like_state("decay"), 1) for _ in buffers[1:]),
                ]
            )
        runs = [Run(make.taken())]
        for (matrix, state), tiles in zip(self._matrices, held, strict=True):
            form.advance(matrix, state)
            for tile in tiles[1:]:
                form.decay(matrix, tile)
        runs.append(Run(make.taken(), self._chunk, self._chunks))
        for tiles, buffers in zip(held, effects, strict=True):
            for tile, buffer in zip(tiles, buffers, strict=True):
                self._save(tile, buffer)
        return BlockProgram(self._grid, make.buffers, [*runs, Run(make.taken())])

    def whole(self, effects: list[list[ir.Buffer]]) -> BlockProgram:
        form, make = self._form, self._make
        for matrix, state in self._matrices:
            make.assign(state, partial(form.start_of, matrix))
        runs, earlier = [Run(make.taken())], Var("earlier", "int32")
        for (_, state), buffers in zip(self._matrices, effects, strict=False):
            self._pass_over(state, buffers, earlier)
        runs += [Run(make.taken(), earlier, self._part)] * bool(effects)
        form.store_sums()
        for matrix, state in self._matrices:
            form.advance(matrix, state)
        runs.append(Run(make.taken(), self._chunk, self._chunks))
        form.store_states(ir.every([self._part >= self._parts - 1] * (self._parts > 1)))
        return BlockProgram(self._grid, make.buffers, [*runs, Run(make.taken())])

    def _save(self, tile: ir.Buffer, buffer: ir.Buffer) -> None:
        at = [*self._owner, self._part]
        self._make.each(
            ir.shape_of(tile), lambda r, c: tirx.BufferStore(buffer, tile[r, c], [*at, r, c])
        )

    def _pass_over(self, state: ir.Buffer, effect: list[ir.Buffer], part: Var) -> None:
        def after(r: Var, c: Var) -> ir.Expr:
            sums, *decays = (buffer[(*self._owner, part, r, c)] for buffer in effect)
            return (state[r, c] * decays[0] if decays else state[r, c]) + sums

        self._make.assign(state, after)


def _nest(edit: Edit, name: str, program: BlockProgram, plan: Warps) -> ir.Stmt:
    body = []
    for operations, counter, count in program.runs:
        ordered = (each for phase in in_phases(operations) for each in phase)
        nests = [each.nest(edit.new_name(f"{name}_{each.kind}")) for each in ordered]
        body += nests if counter is None else [loop(counter, count, ir.sequence(nests))]
    nest = scope(edit.new_name(f"{name}_tile"), ir.sequence(body), program.tiles, {})
    fresh = {axis.var: Var(axis.var.name, axis.var.ty) for axis in program.grid}
    nest = ir.substitute(nest, fresh)
    for axis in reversed(program.grid):
        nest = loop(fresh[axis.var], axis.extent, nest)
    return scope(name, nest, [], plan_notes(marks.CHUNKS, plan))
