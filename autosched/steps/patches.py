"""Rows cut into a patch for each team of threads, and blocks over those."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

import tvm
from tvm import s_tir, tirx
from tvm.ir import Var

from autosched.analysis import Axis
from autosched.analysis.contraction import unfuse
from autosched.errors import ScheduleError
from autosched.steps import marks
from autosched.steps.editing import block_of_stores, loop, scope
from autosched.tir import ir, shields

HEADROOM = 1 << 24
"""Threads may reach this far past the last row or column."""
_MANY_WARPS = 8


@dataclass(frozen=True)
class Sharing:
    patch: Sequence[int]
    """The rows that one team takes, along each group of axes."""
    teams: Sequence[int]
    """In a block: so many neighbours in row-major order, or so many along each group."""
    across: int = 1
    """Threads of one block in a team. They take turns along the columns."""
    cluster: int = 1
    """Blocks that a team spans."""
    width: int = 1
    """Neighbouring columns that a thread takes in one turn."""
    passes: int = 1
    """Turns whose inputs a thread holds at once."""
    columns_first: bool = True
    """Whether neighbouring threads take neighbouring columns, rather than neighbouring rows."""
    staged: bool = False
    """Whether inputs that lie across the output's order are turned in fast memory."""

    @property
    def lanes(self) -> int:
        return self.across * self.cluster

    def in_warp(self, lanes: int) -> int:
        """The threads of a team that lie in one warp of so many lanes."""
        return max(1, min(self.across, lanes // (1 if self.columns_first else prod(self.teams))))

    def readers(self, lanes: int) -> int:
        """Of those, how many share the reading of its warps' totals, and then shuffle."""
        warps = self.across // self.in_warp(lanes)
        return min(warps, self.in_warp(lanes)) if warps >= _MANY_WARPS else 1


@dataclass(frozen=True)
class Formula:
    """What one block computes, at a row and perhaps a column."""

    name: str
    stores: tuple[ir.Stmt, ...]
    inits: tuple[ir.Expr, ...]
    wide: bool
    reduces: bool
    valid: ir.Expr
    segment: int = 1
    """The columns that share a result, if there are several in a row."""
    crosses: bool = False
    """Whether it updates one partial result for each column, in all the rows of a team."""

    @property
    def reduces_rows(self) -> bool:
        return self.reduces and self.segment == 1

    def rewritten(self, change: Callable[[ir.Expr], ir.Expr]) -> "Formula":
        stores = (tirx.BufferStore(x.buffer, change(x.value), x.indices) for x in self.stores)
        return replace(self, stores=tuple(stores))

    def substituted(self, values: dict[Var, ir.Expr]) -> "Formula":
        stores, inits, valid = ir.substitute(
            [list(self.stores), list(self.inits), self.valid], values
        )
        return replace(self, stores=tuple(stores), inits=tuple(inits), valid=valid)


class Patches:
    def __init__(
        self, at: list[Var], extents: list[int], columns: int, sharing: Sharing, rounds: int = 1
    ) -> None:
        """Formulas are written in `at`: a variable for each group of rows, and one for columns.
        A team takes so many `rounds` of patches, one after another along the last group."""
        self._at, self._extents, self._columns, self._sharing = at, extents, columns, sharing
        counts = [-(-extent // size) for extent, size in zip(extents, sharing.patch, strict=True)]
        counts[-1:] = (-(-count // rounds) for count in counts[-1:])
        teams, is_flat = list(sharing.teams), len(sharing.teams) == 1
        tiles = (
            counts if is_flat else [-(-n // size) for n, size in zip(counts, teams, strict=True)]
        )
        self._blocks = -(-prod(tiles) // (teams[0] if is_flat else 1))
        if self._blocks * sharing.cluster >= ir.INT32_LIMIT or columns + HEADROOM >= ir.INT32_LIMIT:
            raise ScheduleError("there are too many blocks or columns to count in 32 bits")
        if not extents and teams != [1]:
            raise ScheduleError("a single row has work for one team only")
        self._dtype = ir.dtype_of(at[-1])
        self._block, self._teams = Var("block", "int32"), [Var("team", "int32") for _ in teams]
        block, *team = (ir.cast(self._dtype, var) for var in (self._block, *self._teams))
        axes = [Axis(var, count, False) for var, count in zip(at, tiles, strict=False)]
        digits = unfuse(block * teams[0] + team[0] if is_flat else block, axes)
        self._patches = [
            digits[axis.var] if is_flat else digits[axis.var] * teams[n] + team[n]
            for n, axis in enumerate(axes)
        ]
        self._rounds = {Var("round", "int32"): rounds} if rounds > 1 else {}
        for var in self._rounds:
            self._patches[-1] = self._patches[-1] * rounds + ir.cast(self._dtype, var)

    def nest(self, name: str, formulas: Sequence[Formula], internal: list[ir.Buffer]) -> ir.Stmt:
        sharing, body = self._sharing, ir.sequence(map(self._one_stage, formulas))
        for var, extent in reversed(self._outer.items()):
            body = loop(var, extent, body)
        notes = {
            marks.TILES: marks.SWEEP,
            marks.ACROSS: sharing.across,
            marks.CLUSTER: sharing.cluster,
            marks.VECTOR: sharing.width,
            marks.UNROLL: sharing.passes,
            marks.COLUMNS_FIRST: int(sharing.columns_first),
            marks.STAGED: int(sharing.staged),
        }
        used = ir.variables(body)
        private = [buffer for buffer in internal if buffer in used]
        return scope(name, loop(self._block, self._blocks, body), private, notes)

    @property
    def _outer(self) -> dict[Var, int]:
        return dict(zip(self._teams, self._sharing.teams, strict=True)) | self._rounds

    def _one_stage(self, formula: Formula) -> ir.Stmt:
        dtype, rows = self._dtype, len(self._extents)
        loops = {Var("row", "int32"): size for size in self._sharing.patch}
        values = [
            patch * size + ir.cast(dtype, var)
            for patch, (var, size) in zip(self._patches, loops.items(), strict=True)
        ]
        inside = [x < extent for x, extent in zip(values, self._extents, strict=True)]
        extents, lengths = list(self._extents), [self._columns] * formula.wide
        if formula.segment > 1:
            lengths = [self._columns // formula.segment, *[formula.segment] * formula.reduces]
        for name, length in zip(("column", "within"), lengths, strict=False):
            loops[column := Var(name, "int32")] = length
            values.append(ir.cast(dtype, column))
            extents.append(length)
        axes = [Var(f"v_{var.name}", dtype) for var in loops]
        ranges = {self._block: self._blocks} | self._outer
        analyzer = ir.analyzer_over(ranges | loops | dict(zip(axes, extents, strict=True)))
        valid = ir.substitute(formula.valid, dict(zip(self._at, values, strict=False)))
        predicate = ir.every(
            analyzer.simplify(ir.narrow_indices(x, analyzer)) for x in (*inside, valid)
        )
        placed = formula.substituted(dict(zip(self._at, axes, strict=False)))
        if formula.segment > 1:
            placed = _in_segments(placed, axes[rows:], analyzer)
        stores, inits = ir.narrow_indices([list(placed.stores), list(placed.inits)], analyzer)
        kinds = [tirx.IterVar.DataPar] * (len(axes) - formula.reduces)
        kinds += [tirx.IterVar.CommReduce] * formula.reduces
        iter_vars = [
            tirx.IterVar(tvm.ir.Range(ir.cast(dtype, 0), ir.cast(dtype, extent)), var, kind)
            for var, extent, kind in zip(axes, extents, kinds, strict=True)
        ]
        block = block_of_stores(formula.name, iter_vars, stores, inits)
        if formula.segment > 1:
            block = ir.with_fields(block, annotations={marks.SEGMENT: formula.segment})
        if formula.crosses:
            block = ir.with_fields(block, annotations={marks.CROSSES: 1})
        nest = s_tir.SBlockRealize(values, predicate, block)
        for var, extent in reversed(loops.items()):
            nest = loop(var, extent, nest)
        return nest


def _in_segments(formula: Formula, axes: list[Var], analyzer: shields.Analyzer) -> Formula:
    """With the first axis, which stood for the column, as the number of its segment."""
    segment, *within = axes
    placed = formula.substituted({segment: sum(within, segment * formula.segment)})

    def simplified(division: ir.Expr) -> ir.Expr:
        is_ours = segment in ir.variables(division) and not ir.loads(division)
        return analyzer.simplify(division) if is_ours else division

    both = [list(placed.stores), list(placed.inits)]
    stores, inits = ir.rewrite(both, (tirx.FloorDiv, tirx.FloorMod), simplified)
    return replace(placed, stores=tuple(stores), inits=tuple(inits))
