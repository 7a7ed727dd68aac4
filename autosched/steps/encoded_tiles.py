"""The blocks of a product whose tiles hold its arrays as they are stored."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tvm
from tvm import s_tir, tirx
from tvm.ir import Var

from autosched.analysis.encodings import Encoded, Stored
from autosched.errors import ScheduleError
from autosched.steps import marks
from autosched.steps.grid import BATCH, COLUMNS, DEPTH, RESULT, ROWS, Grid
from autosched.tir import dtypes, ir
from autosched.tir.symbolic import is_symbolic


class _Tile(NamedTuple):
    buffer: ir.Buffer
    order: Sequence[int]
    stored: Stored
    element: Var

    def place(self, at: dict[int, Var]) -> list[ir.Expr]:
        """Of the first element that a term may need."""
        span, depth = self.stored.span, at[DEPTH]
        first = depth // 2 * 4 if span < 1 else depth // int(span)
        return [first if role == DEPTH else at[role] for role in self.order]

    def region(self, at: dict[int, Var]) -> Any:
        extents = (4 if role == DEPTH and self.stored.span < 1 else 1 for role in self.order)
        ranges = map(tvm.ir.Range.from_min_extent, self.place(at), extents)
        return tirx.BufferRegion(self.buffer, list(ranges))


class EncodedTiles:
    """The block that multiplies them decodes each term as the loop nest did."""

    def __init__(
        self, grid: Grid, roles: Sequence[Sequence[int]], encoded: Encoded, swapped: bool
    ) -> None:
        self._grid, self._roles, self._encoded = grid, roles, encoded
        self._written = (1, 0) if swapped else (0, 1)
        self._tiles: list[_Tile] = []

    @property
    def buffers(self) -> list[ir.Buffer]:
        return [tile.buffer for tile in self._tiles]

    def loads(
        self, transposed: Sequence[bool], types: Sequence[str], new_name: Callable[[str], str]
    ) -> list[ir.Stmt]:
        encoded, nests = self._encoded, []
        arrays = [
            ("ab"[n], n, encoded.sides[x].values, encoded.elements[x])
            for n, x in enumerate(self._written)
        ]
        for n, x in enumerate(self._written):
            if further := encoded.sides[x].further:
                role = "positions" if encoded.recoding else f"scale_{'ab'[n]}"
                arrays.append((role, n, further, encoded.elements[2 + x]))
        for (role, side, stored, element), turned in zip(arrays, transposed, strict=True):
            dtype, own = ir.dtype_of(stored.value), (ROWS, COLUMNS)[side]
            if role in ("a", "b") and not dtypes.holds(types[side], stored.format):
                raise ScheduleError(f"{types[side]} cannot hold the {stored.format} of {role}")
            grid, name = self._grid_of(stored), new_name(role)
            order = (BATCH, DEPTH, own) if turned else (BATCH, own, DEPTH)
            is_word = role not in ("a", "b") or stored.span > 1
            buffer = grid.buffer(name, order, dtype if is_word else types[side])
            self._tiles.append(_Tile(buffer, order, stored, element))
            nest = grid.fill(name, buffer, order, stored.value)
            nests.append(_changed(nest, annotations={marks.INPUT: role}))
        return nests

    def product(self, name: str, total: ir.Buffer) -> ir.Stmt:
        encoded, regions = self._encoded, list[Any]()

        def body(at: dict[int, Var]) -> ir.Stmt:
            known = {encoded.depth.var: at[DEPTH]}
            for tile in reversed(self._tiles):
                place = tile.place(at)
                if tile.stored.span < 1:
                    place[tile.order.index(DEPTH)] += ir.substitute(encoded.position, known)
                known[tile.element] = tirx.BufferLoad(tile.buffer, place)
            regions.extend(tile.region(at) for tile in self._tiles)
            a, b = (
                ir.cast(ir.element_type(total), ir.substitute(encoded.sides[x].decoded, known))
                for x in self._written
            )
            element = [at[role] for role in RESULT]
            return tirx.BufferStore(total, tirx.BufferLoad(total, element) + a * b, element)

        nest = self._grid.nest(name, range(4), body, reduces=True)
        codes = "".join(f"{code:x}" for code in encoded.recoding)
        return _changed(nest, reads=regions, annotations={marks.RECODING: codes} if codes else {})

    def _grid_of(self, stored: Stored) -> Grid:
        """In which K counts the array's elements."""
        whole, stage = self._grid, self._encoded.stage_of(stored)
        *padded, depth = whole.covered[1:]
        if (depth // whole.parts) % max(2, int(stored.span)):
            raise ScheduleError(f"the tiles of block {stage.name} cut its packed values apart")
        along = [n for n, axis in enumerate(stage.axes) if axis.reduction and axis.extent != 1]
        grid = Grid(stage, [*self._roles[:3], along], [*padded, depth // stored.span], whole.parts)
        if is_symbolic(*grid.sizes):
            grid.over_a_sample()
        return grid


def _changed(nest: ir.Stmt, **fields: Any) -> ir.Stmt:
    return ir.rewrite(nest, s_tir.SBlock, lambda block: ir.with_fields(block, **fields))
