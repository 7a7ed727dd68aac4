"""The blocks that follow a group's products: its reductions, and its stores."""

from collections.abc import Callable, Mapping, Sequence

from tvm import s_tir, tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis import Axis, Stage
from autosched.analysis.group import MAP, PRODUCT, REDUCTION, Group
from autosched.analysis.scales import scaled
from autosched.errors import ScheduleError
from autosched.steps import marks
from autosched.steps.editing import plain_nest
from autosched.steps.grid import BATCH, COLUMNS, RESULT, ROWS, Grid
from autosched.tir import ir, shields

Sums = Mapping[Stage, ir.Expr]
"""Each product's sum at one element."""
Values = dict[ir.Buffer, ir.Expr]


class Epilogue:
    """Maps are spelled out where they are used. A reduction has a tile of results."""

    def __init__(self, group: Group, grid: Grid, scales: Mapping[Stage, ir.Expr]) -> None:
        """`scales` multiply whole sums."""
        self._group, self._grid, self._scales = group, grid, scales
        self.results: dict[ir.Buffer, ir.Buffer] = {}
        self._segments: dict[ir.Buffer, int] = {}
        for stage in group.having(REDUCTION):
            segment = self._segment(stage)
            shape = grid.loops(BATCH), grid.loops(ROWS), grid.loops(COLUMNS) // segment
            for buffer in (store.buffer for store in stage.stores):
                tile = ir.new_buffer(f"{buffer.name}_tile", shape, ir.element_type(buffer))
                self.results[buffer], self._segments[buffer] = tile, segment

    def whole_stores(self, at: dict[int, Var], sums: Sums) -> ir.Stmt:
        stores = self._stores(self._group.stored_whole, self._values(sums, list(at.values())))
        edges = [
            *self._grid.place(self._group.edges, at),
            self._grid.place_guard(self._group.guard, at),
        ]
        return self._grid.guarded(at, self._grid.place(stores, at), edges)

    def segment_nests(
        self, totals: Mapping[Stage, ir.Buffer], new_name: Callable[[str], str]
    ) -> list[ir.Stmt]:
        """A block for each reduction, and then one for the stores of each length of segment."""
        group, nests = self._group, []
        for n, stage in enumerate(group.having(REDUCTION)):
            nests.append(self._reduction(new_name(f"reduce{n}"), stage, totals))
        for n, stages in enumerate(group.stored_by_segment):
            nests.append(self._segment_stores(new_name(f"totals{n}"), stages))
        return nests

    def _segment(self, stage: Stage) -> int:
        """A whole row is as long as the padded one."""
        segment, grid = self._group.members[stage].segment, self._grid
        is_whole = segment == self._group.columns
        if not is_whole and grid.loops(COLUMNS) % segment:
            raise ScheduleError(f"the tiles do not hold whole segments of block {stage.name}")
        return grid.loops(COLUMNS) if is_whole else segment

    def _values(self, sums: Sums, place: list[ir.Expr]) -> Values:
        """What each member stores at an element of the tile, in the first product's axes."""
        values: Values = {}
        for stage, (role, axes, *_) in self._group.members.items():
            store = ir.substitute(stage.store, axes)
            if role == PRODUCT and stage in sums:
                values[store.buffer] = self._finished(stage, store, sums[stage])
            elif role == MAP:
                values[store.buffer] = _reading(store.value, values)
            elif role == REDUCTION:
                for buffer in stage.writes:
                    column = ir.cast("int32", place[2]) // self._segments[buffer]
                    values[buffer] = tirx.BufferLoad(self.results[buffer], [*place[:2], column])
        return values

    def _finished(self, stage: Stage, store: ir.Stmt, value: ir.Expr) -> ir.Expr:
        axes = self._group.members[stage].axes
        if stage in self._scales:
            value = scaled(ir.cast("float32", value), self._scales[stage])
        old = tirx.BufferLoad(store.buffer, store.indices)
        start = old if stage.in_place else ir.substitute(stage.init, axes)
        if not ir.is_constant(start, 0):
            value = value + ir.cast(ir.dtype_of(value), start)
        return ir.cast(ir.element_type(store.buffer), value)

    def _stores(self, stages: Sequence[Stage], values: Values) -> ir.Stmt:
        """Last stage first: a later value may spell out an earlier one that reads its own old
        element."""
        return ir.sequence(
            ir.substitute(tirx.BufferStore(x.buffer, values[x.buffer], x.indices), axes)
            for stage in reversed(stages)
            for x in stage.stores or [stage.store]
            for axes in [self._group.members[stage].axes]
        )

    def _axes(self, segment: int) -> tuple[dict[int, Var], list[Axis]]:
        at = {
            role: Var(f"v_{name}", "int32") for role, name in enumerate(("batch", "row", "segment"))
        }
        extents = [self._grid.loops(role) // (segment if role == COLUMNS else 1) for role in RESULT]
        return at, [Axis(at[role], extents[role], False) for role in RESULT]

    def _reduction(self, name: str, stage: Stage, totals: Mapping[Stage, ir.Buffer]) -> ir.Stmt:
        """Padding repeats the last row and segment, so that loads stay in bounds."""
        grid, (_, axes, length, *_) = self._grid, self._group.members[stage]
        segment, within = self._segment(stage), Var("v_within", "int32")
        at, spatial = self._axes(segment)
        is_whole = spatial[COLUMNS].extent == 1
        place = [at[BATCH], at[ROWS], within if is_whole else at[COLUMNS] * segment + within]
        values = self._values(
            {x: tirx.BufferLoad(each, place) for x, each in totals.items()}, place
        )
        analyzer = self._analyzer(spatial[COLUMNS], Axis(within, length, True))
        values |= {x: tirx.BufferLoad(self.results[x], list(at.values())) for x in stage.writes}
        count = -(-self._group.columns // length)
        number = (
            at[COLUMNS] if count == spatial[COLUMNS].extent else tirx.min(at[COLUMNS], count - 1)
        )
        positions = grid.clamped(at) | {COLUMNS: within if is_whole else number * segment + within}

        def placed(value: ir.Expr) -> ir.Expr:
            value = _reading(ir.substitute(value, axes), values)
            return ir.rewrite(grid.place(value, at, positions), TensorLoad, self._plainly(analyzer))

        stores = [
            tirx.BufferStore(self.results[x.buffer], placed(x.value), list(at.values()))
            for x in stage.stores
        ]
        nest = plain_nest(
            name, [*spatial, Axis(within, length, True)], stores, list(map(placed, stage.inits))
        )
        return _with_segment(nest, segment)

    def _segment_stores(self, name: str, stages: Sequence[Stage]) -> ir.Stmt:
        grid, segment = self._grid, self._segment(stages[0])
        at, axes = self._axes(segment)
        positions = {BATCH: at[BATCH], ROWS: at[ROWS], COLUMNS: at[COLUMNS] * segment}
        stores = self._stores(stages, self._values({}, list(positions.values())))
        analyzer = self._analyzer(axes[COLUMNS])
        stores = ir.rewrite(grid.place(stores, at, positions), TensorLoad, self._plainly(analyzer))
        return _with_segment(grid.nest_over(name, axes, grid.guarded(positions, stores)), segment)

    def _analyzer(self, *axes: Axis) -> shields.Analyzer:
        """It would replace an axis of extent 1 by zero."""
        return ir.analyzer_over({axis.var: axis.extent for axis in axes if axis.extent != 1})

    def _plainly(self, analyzer: shields.Analyzer) -> Callable[[TensorLoad], ir.Expr]:
        """TVM places a block by the indices at which it reads the tiles."""
        tiles = set(self.results.values())

        def simplified(load: TensorLoad) -> ir.Expr:
            indices = map(analyzer.simplify, load.indices) if load.source in tiles else load.indices
            return tirx.BufferLoad(load.source, list(indices))

        return simplified


def _reading(value: ir.Expr, values: Values) -> ir.Expr:
    return ir.rewrite(value, TensorLoad, lambda load: values.get(load.source, load))


def _with_segment(nest: ir.Stmt, segment: int) -> ir.Stmt:
    notes = {marks.SEGMENT: segment}
    return ir.rewrite(nest, s_tir.SBlock, lambda block: ir.with_fields(block, annotations=notes))
