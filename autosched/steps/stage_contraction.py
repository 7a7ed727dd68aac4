"""The rewrite that turns any contraction into a padded, batched matrix product.

Logs name this rewrite, so what it does for given arguments must never change.
"""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from tvm import s_tir, tirx
from tvm.ir import Var

from autosched.analysis import Program, Stage
from autosched.analysis.encodings import Encoded, find_encoded
from autosched.analysis.factors import (
    Regrouped,
    Sides,
    distinct,
    is_steady,
    product_type,
    split_term,
)
from autosched.analysis.function import unused_name
from autosched.analysis.group import Group
from autosched.errors import ScheduleError
from autosched.steps import marks
from autosched.steps.editing import scope
from autosched.steps.encoded_tiles import EncodedTiles
from autosched.steps.epilogue import Epilogue
from autosched.steps.grid import BATCH, COLUMNS, DEPTH, RESULT, ROWS, Grid, Multiplied, only_if
from autosched.steps.limits import check_padding
from autosched.tir import dtypes, ir
from autosched.tir.symbolic import is_symbolic, sampled


class Staged(NamedTuple):
    func: tirx.PrimFunc
    blocks: dict[str, str]
    """The name of each new block, by its role; the product keeps the name of its stage."""


def stage_contraction(
    func: tirx.PrimFunc,
    name: str,
    epilogue: Sequence[str],
    *,
    axes: Sequence[Sequence[int]],
    padded: Sequence[int],
    swapped: bool,
    transposed: Sequence[bool],
    types: Sequence[str],
    parts: int = 1,
    packed: Sequence[bool] = (False, False),
    sides: Sides = (),
    period: int = 0,
    products: Sequence[Mapping[str, Any]] = (),
    encoded: Mapping[str, int] | None = None,
) -> Staged:
    """Replace a stage and its epilogue by these blocks. docs/logs.md gives the arguments.

    a[batch, row, depth]    = the first factor, or zero past its edge
    b[batch, column, depth] = the second factor, or zero past its edge
    sum[batch, row, column] += a * b
    reduce0, ..., totals0, ...: the epilogue's reductions, and the stores of their results
    out: the stage's own store and the epilogue's, from `sum`
    """
    program = Program(func)
    own = {"axes": axes, "swapped": swapped, "sides": sides}
    hows = {name: own} | {epilogue[each["at"]]: each for each in products}
    found = None if encoded is None else find_encoded(program.stage(name), **encoded)
    if isinstance(found, str) or (found and (products or any(packed))):
        raise ScheduleError(f"block {name} is no encoded product on its own: {found}")
    group, terms = _read_group(program, [name, *epilogue], hows, found)
    grid, notes = Grid(group.first, group.roles, padded, parts), dict[str, Any]({marks.TILES: 1})
    for size, extent in zip(grid.sizes[1:], padded, strict=True):
        check_padding(sampled(size), extent)
    if is_symbolic(*grid.sizes):
        notes[marks.SIZES] = grid.over_a_sample()
    staging = _Staging(func, group, grid, terms)
    if found:
        tiles = EncodedTiles(grid, group.roles, found, swapped)
        before, loads, product = staging.encoded_product(tiles, transposed, types)
    else:
        for stage, term in terms.items():
            _check_types(group.first, stage, term, types)
        before, loads, product = staging.products(transposed, types, packed, period)
    stores, after = staging.stores() if parts == 1 else staging.partial_stores()
    nests = ir.sequence([*loads, product, *stores])
    staged = [*before, scope(staging.new_name("tiles"), nests, staging.tiles, notes), *after]
    body = [
        ir.sequence(staged) if each is group.first else nest
        for each, nest in zip(program.stages, program.nests, strict=True)
        if each is group.first or each not in group.members
    ]
    func = ir.with_root(func, body=ir.sequence(body), alloc_buffers=staging.kept)
    return Staged(func, staging.names)


def packed_row(elements: int) -> int:
    return -(-elements // 16) * 16


def operand_role(side: str, number: int) -> str:
    """Of the blocks that load one side's operands: a, a2, a3."""
    return f"{side}{number + 1}" if number else side


class _Staging:
    def __init__(
        self, func: tirx.PrimFunc, group: Group, grid: Grid, terms: dict[Stage, Regrouped]
    ) -> None:
        self._group, self._grid, self._terms, self._name = group, grid, terms, group.first.name
        self._taken = {block.name_hint for block in ir.find(func.body, s_tir.SBlock)}
        internal = {x for each in group.members if each not in group.stored for x in each.writes}
        self.kept = [each for each in func.body.block.alloc_buffers if each not in internal]
        self.names: dict[str, str] = {}
        self.tiles: list[ir.Buffer] = []
        self._totals: dict[Stage, ir.Buffer] = {}
        self._last_scales = {
            stage: term.scale
            for stage, term in terms.items()
            if term.scale is not None and not term.scales_along(group.first)
        }

    def new_name(self, role: str) -> str:
        self.names[role] = unused_name(f"{self._name}_{role}", self._taken)
        return self.names[role]

    def products(
        self, transposed: Sequence[bool], types: Sequence[str], packed: Sequence[bool], period: int
    ) -> tuple[list[ir.Stmt], list[ir.Stmt], ir.Stmt]:
        """The nests that pack operands, those that load them, and the one that multiplies."""
        grid, before, loads, operands = self._grid, [], [], []
        orders = [
            (BATCH, DEPTH, own) if flip else (BATCH, own, DEPTH)
            for own, flip in zip((ROWS, COLUMNS), transposed, strict=True)
        ]
        for side, (order, packs) in enumerate(zip(orders, packed, strict=True)):
            factors, numbers = distinct([term[side] for term in self._terms.values()])
            operands.append([len(self.tiles) + number for number in numbers])
            for number, factor in enumerate(factors):
                role = operand_role("ab"[side], number)
                self.tiles.append(tile := grid.buffer(self.new_name(role), order, types[side]))
                if packs:
                    before.append(self._pack(role, order, factor, types[side]))
                load, source = (grid.refill, self.kept[0]) if packs else (grid.fill, factor)
                loads.append(load(self.names[role], tile, order, source))
        multiplied = []
        for (stage, term), *tiles in zip(self._terms.items(), *operands, strict=True):
            scale = None if stage in self._last_scales else term.scale
            if scale is not None and not (
                period > 0 and is_steady(scale, grid.groups[DEPTH], period)
            ):
                raise ScheduleError(
                    f"the scale of block {stage.name} changes within {period} steps"
                )
            dtype = types[2] if scale is None else "float32"
            self._totals[stage] = total = grid.buffer(f"{stage.name}_sum", RESULT, dtype)
            multiplied.append(Multiplied(total, [self.tiles[n] for n in tiles], scale, period))
        self.tiles += self._totals.values()
        return before, loads, grid.multiply(self._name, multiplied, orders, types[2])

    def encoded_product(
        self, tiles: EncodedTiles, transposed: Sequence[bool], types: Sequence[str]
    ) -> tuple[list[ir.Stmt], list[ir.Stmt], ir.Stmt]:
        """As `products`."""
        first = self._group.first
        if not dtypes.holds(types[2], written := ir.element_type(first.store.buffer)):
            raise ScheduleError(f"{types[2]} cannot hold the {written} of block {first.name}")
        loads = tiles.loads(transposed, types, self.new_name)
        self._totals[first] = total = self._grid.buffer(f"{first.name}_sum", RESULT, types[2])
        self.tiles += (*tiles.buffers, total)
        return [], loads, tiles.product(self._name, total)

    def stores(self) -> tuple[list[ir.Stmt], list[ir.Stmt]]:
        """The nests after the product in its kernel, and those after the kernel."""
        epilogue = Epilogue(self._group, self._grid, self._last_scales)
        self.tiles += epilogue.results.values()
        nests = epilogue.segment_nests(self._totals, self.new_name)

        def out(at: dict[int, Var]) -> ir.Stmt:
            sums = {x: tirx.BufferLoad(each, list(at.values())) for x, each in self._totals.items()}
            return epilogue.whole_stores(at, sums)

        if self._group.stored_whole or not nests:
            nests.append(self._grid.nest(self.new_name("out"), RESULT, out))
        return nests, []

    def partial_stores(self) -> tuple[list[ir.Stmt], list[ir.Stmt]]:
        grid, parts = self._grid, self._grid.parts
        if self._group.segments:
            raise ScheduleError(f"the reductions after block {self._name} need its whole sums")
        shape = grid.sizes[BATCH] * parts, grid.sizes[ROWS], -(-grid.sizes[COLUMNS] // 4) * 4
        partials = {
            stage: ir.new_buffer(f"{stage.name}_parts", shape, ir.element_type(total))
            for stage, total in self._totals.items()
        }
        self.kept += partials.values()
        whole = Grid(self._group.first, self._group.roles, grid.sizes[1:])

        def out(at: dict[int, Var]) -> ir.Stmt:
            place = list(at.values())
            stores = ir.sequence(
                tirx.BufferStore(partials[x], tirx.BufferLoad(total, place), place)
                for x, total in self._totals.items()
            )
            stores = only_if(grid.place_guard(self._group.guard, at), stores)
            if not is_symbolic(grid.sizes[COLUMNS]):
                return grid.guarded(at, stores)
            # The padding is stored too, so that vectors are guarded as a whole.
            edges = zip((ROWS, COLUMNS), shape[1:], strict=True)
            inside = (at[role] < edge for role, edge in edges if grid.reaches_past(role, edge))
            return only_if(ir.every(inside), stores)

        def added(buffer: ir.Buffer, batch: Var, *element: Var) -> ir.Expr:
            each = (tirx.BufferLoad(buffer, [batch * parts + n, *element]) for n in range(parts))
            return reduce(tirx.Add, each)

        def finish(at: dict[int, Var]) -> ir.Stmt:
            sums = {stage: added(each, *at.values()) for stage, each in partials.items()}
            return Epilogue(self._group, whole, self._last_scales).whole_stores(at, sums)

        stores = grid.nest(self.new_name("out"), RESULT, out)
        return [stores], [whole.nest(self.new_name("finish"), RESULT, finish)]

    def _pack(self, role: str, order: Sequence[int], factor: ir.Expr, dtype: str) -> ir.Stmt:
        """Its buffer becomes the first that is kept."""
        name, true = self.new_name(f"pack_{role}"), self._grid.sizes
        sizes = [packed_row(size) if n == order[-1] else size for n, size in enumerate(true)]
        aligned = Grid(self._group.first, self._group.roles, sizes[1:])
        self.kept.insert(0, aligned.buffer(name, order, dtype))
        return aligned.fill(name, self.kept[0], order, factor)


def _read_group(
    program: Program,
    names: Sequence[str],
    hows: Mapping[str, Mapping[str, Any]],
    encoded: Encoded | None,
) -> tuple[Group, dict[Stage, Regrouped]]:
    """Also each product's term, in the first one's axes. `hows` are those of the products."""
    group: Group | None = None
    terms = {}
    for stage in map(program.stage, names):
        if (how := hows.get(stage.name)) is None:
            group = group and group.with_consumer(stage)
        else:
            if encoded:
                a, b = (x.values.value for x in encoded.sides[:: -1 if how["swapped"] else 1])
                term: Regrouped | None = Regrouped(a, b, encoded.scale)
            else:
                term = split_term(stage, how["sides"], how["swapped"])
            if term is None:
                raise ScheduleError(f"block {stage.name} is not a contraction")
            roles = _with_symbolic_axes(stage, how["axes"], term[:2])
            join = group.with_product if group else partial(Group.of, program)
            if group := join(stage, roles):
                terms[stage] = term.renamed(group.members[stage].axes)
        if group is None:
            raise ScheduleError(f"block {stage.name} cannot be fused with {names[0]}")
    assert group is not None
    return group, terms


def _with_symbolic_axes(
    stage: Stage, axes: Sequence[Sequence[int]], factors: Sequence[ir.Expr]
) -> list[list[int]]:
    """A schedule that was made where a size is 1 leaves that axis out."""
    groups, used = [list(group) for group in axes], [ir.variables(each) for each in factors]
    for n, axis in enumerate(stage.axes):
        if is_symbolic(axis.extent) and not any(n in group for group in groups):
            in_a, in_b = (axis.var in each for each in used)
            role = (
                DEPTH if axis.reduction else BATCH if in_a and in_b else COLUMNS if in_b else ROWS
            )
            groups[role].insert(sum(other < n for other in groups[role]), n)
    return groups


def _check_types(first: Stage, stage: Stage, term: Regrouped, types: Sequence[str]) -> None:
    total = ir.element_type(stage.store.buffer) if term.scale is None else product_type(first, term)
    written = [ir.dtype_of(term.a), ir.dtype_of(term.b), total]
    if not all(dtypes.holds(*pair) for pair in zip(types, written, strict=True)):
        raise ScheduleError(f"{list(types)} cannot hold the {written} of block {stage.name}")
