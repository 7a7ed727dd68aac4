"""The tiled loops of a chain.

Logs name the rewrite, so what it does for given arguments must never change.
"""

from collections.abc import Sequence
from math import gcd
from typing import Any

from tvm import s_tir, tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis import Axis
from autosched.analysis.chain import Chain, Input, Partner
from autosched.analysis.online import WIDE, Shift, row_values, shifted_exponential
from autosched.analysis.sharing import keys_holding_values
from autosched.errors import ScheduleError
from autosched.steps import marks
from autosched.steps.chain_parts import Parts, SharedSums
from autosched.steps.chain_plan import ChainPlan, crossing_groups, share_of, tile_places
from autosched.steps.editing import Edit, block_over, loop, scope
from autosched.tir import ir
from autosched.tir.symbolic import divisor, is_symbolic

_ZERO = tirx.const(0, WIDE)


class ChainTiles:
    """A block for each operation on a tile. Axes keep their true extents, and a predicate cuts off
    what a tile has beyond them."""

    def __init__(self, edit: Edit, chain: Chain, plan: ChainPlan) -> None:
        self._edit, self._chain, self._plan = edit, chain, plan
        counts = chain.batch.extent, plan.parts, -(-chain.row.extent // plan.rows)
        names = "batch", "part", "row_tile"
        self._places = [Axis(Var(x, "int32"), n, False) for x, n in zip(names, counts, strict=True)]
        self._iteration, self._single = Var("trip", "int32"), Axis(Var("single", "int32"), 1, False)
        self._spans = {
            chain.batch.var: (self._places[0].var, 1),
            chain.row.var: (self._places[2].var * plan.rows, plan.rows),
            chain.key.var: (self._iteration * plan.keys, plan.keys),
            **{x.depth.var: (0, n) for x, n in zip(chain.firsts, plan.depths, strict=True)},
            chain.column.var: (0, plan.columns),
            **{
                x.column.var: (0, n)
                for x, n in zip(chain.partners, plan.further_columns, strict=True)
            },
            self._single.var: (0, 1),
        }
        self._tiles: dict[ir.Buffer, tuple[Axis, Axis]] = {}
        *sums, _ = chain.online.sums
        self._sums = [self._tile("row_sum", chain.row, self._single) for _ in sums]
        self._totals = self._tile("totals", chain.row, chain.column)
        self._top = self._tile("top", chain.row, self._single) if chain.online.shift else None
        self._further = [
            (x, self._tile("totals", chain.key if x.crosses else chain.row, x.column))
            for x in chain.partners
        ]
        self.shared_sums = chain.crossing and SharedSums(chain, chain.crossing)

    def nest(self, parts: Parts | None) -> ir.Stmt:
        chain, plan, shift = self._chain, self._plan, self._chain.online.shift
        lefts = [self._load("a", x.a, (chain.row, x.depth)) for x in chain.firsts]
        rights = [self._load("b", x.b, (chain.key, x.depth)) for x in chain.firsts]
        c, load_c = self._values([keys for keys, _ in rights])
        scores, firsts = {}, list[ir.Stmt]()
        for first, (a, _), (b, _) in zip(chain.firsts, lefts, rights, strict=True):
            scores[first.score] = sums = self._tile("scores", chain.row, chain.key)
            name = self._name("scores") if firsts else chain.stages[0].name
            firsts.append(self._dot(name, plan.first, sums, a, b, first.depth))
        weights, between = self._weigh(scores)
        second = self._dot(chain.second.name, plan.second, self._totals, weights, c, chain.key)
        seconds, made = [second], [(chain.weights[0], weights)]
        for partner, totals in self._further:
            own = next((x for term, x in made if ir.same(term, partner.weight)), None)
            if own is None:
                own = self._tile("weights", chain.row, chain.key, chain.weight_type)
                between.append(self._map("weigh", own, ir.substitute(partner.weight, scores)))
                made.append((partner.weight, own))
            tiles = [tile for tile, _ in (lefts if partner.crosses else rights)]
            values, load = self._partners_values(partner, tiles)
            load_c += load
            seconds += self._partners_product(partner, totals, own, values)
        along = [(partner, totals) for partner, totals in self._further if not partner.crosses]
        notes = {
            marks.STAGES: plan.stages,
            marks.QUICK: int(plan.quick),
            marks.OVERLAP: int(plan.overlap),
            marks.PING_PONG: int(plan.ping_pong),
        }
        stream = tirx.For(
            self._iteration,
            *share_of(self._places[1], -(-chain.key.extent // plan.keys)),
            tirx.ForKind.SERIAL,
            ir.sequence([*(load for _, load in rights), *load_c, *firsts, *between, *seconds]),
            annotations=notes,
        )
        starts = [self._map("start", each, _ZERO) for each in (self._totals, *self._sums)]
        starts += [self._map("start", self._top, shift.start)] if shift else []
        starts += (self._map("start", totals, _ZERO) for _, totals in along)
        ends = self._store_parts(parts) if parts else self._store_results()
        ends += (self._store(ir.substitute(x.store, {x.total: y}), x) for x, y in along)
        return self._over_tiles(ir.sequence([*(load for _, load in lefts), *starts, stream, *ends]))

    def _over_tiles(self, body: ir.Stmt) -> ir.Stmt:
        plan, tile = self._plan, Var("tile", "int32")
        batches, parts, row_tiles = (axis.extent for axis in self._places)
        band = gcd(plan.band, divisor(batches * parts)) if is_symbolic(batches) else plan.band
        values = tile_places(tile, parts, row_tiles, band, plan.ascending)
        places = zip(self._places, values, strict=True)
        inside = scope(self._name("tile"), body, list(self._tiles), {}, list(places))
        notes = {
            marks.BAND: band,
            marks.GRID: plan.grid,
            marks.RESIDENT: plan.resident,
            marks.PRODUCER_REGISTERS: plan.producer_registers,
        }
        return loop(
            tile,
            batches * parts * row_tiles,
            inside,
            "parallel" if plan.on_cpu else "blockIdx.x",
            notes,
        )

    def _values(self, keys: Sequence[TensorLoad]) -> tuple[TensorLoad, list[ir.Stmt]]:
        chain, plan = self._chain, self._plan
        if not plan.values_in_keys:
            tile, load = self._load("c", chain.c, (chain.column, chain.key))
            return tile, [load]
        if (n := keys_holding_values(chain)) is None or plan.columns > plan.depths[n]:
            raise ScheduleError("a chain's values are not the first columns of its keys")
        return ir.substitute(keys[n], {chain.firsts[n].depth.var: chain.column.var}), []

    def _partners_values(
        self, partner: Partner, tiles: Sequence[TensorLoad]
    ) -> tuple[TensorLoad, list[ir.Stmt]]:
        n, column = partner.holder, partner.column
        if n is not None and self._spans[column.var][1] <= self._plan.depths[n]:
            return ir.substitute(tiles[n], {self._chain.firsts[n].depth.var: column.var}), []
        if partner.crosses:
            raise ScheduleError("a product that crosses is wider than the tile that it reads")
        tile, load = self._load("c", partner.c, (column, self._chain.key))
        return tile, [load]

    def _partners_product(
        self, partner: Partner, totals: TensorLoad, weights: TensorLoad, values: TensorLoad
    ) -> list[ir.Stmt]:
        """One that crosses reads both operands from shared memory, as the first products do."""
        chain, plan, name = self._chain, self._plan, partner.alone.second.name
        if not (partner.crosses and self.shared_sums):
            return [self._dot(name, plan.second, totals, weights, values, chain.key)]
        if (shares := crossing_groups(plan.keys, plan.height, plan.groups)) is None:
            raise ScheduleError("a product that crosses needs whole tiles of keys")
        repeats = plan.keys // plan.height // shares[0]
        notes = {marks.GROUPS: shares[0], marks.REPEATS: repeats, marks.COLUMN_GROUPS: shares[1]}
        dot = self._dot(name, plan.first, totals, weights, values, chain.row, notes)
        way = {marks.ADDS: 1, marks.SLOTS: plan.slots}
        axes = self._tiles[totals.source]
        added = self._block(self._name("add"), axes, self.shared_sums.add(totals), way)
        # A block's own init would run only in the first tile of rows.
        return [self._map("start", totals, _ZERO), dot, added]

    def _load(self, name: str, given: Input, axes: tuple[Axis, Axis]) -> tuple[TensorLoad, ir.Stmt]:
        value, transposed = given
        rows, columns = axes[::-1] if transposed else axes
        memory = "local" if self._plan.on_cpu else "shared.dyn"
        tile = self._tile(name, rows, columns, ir.dtype_of(value), memory)
        notes = {marks.BULK: int(self._plan.bulk)} | ({marks.PAGED: 1} if self._plan.paged else {})
        return tile, self._block(
            self._name(tile.source.name), [rows, columns], _put(tile, value), notes
        )

    def _dot(
        self,
        name: str,
        intrinsic: str,
        sums: TensorLoad,
        a: TensorLoad,
        b: TensorLoad,
        along: Axis,
        shares: dict[str, int] | None = None,
    ) -> ir.Stmt:
        plan, axes = self._plan, [*self._tiles[sums.source], along._replace(reduction=True)]
        notes = {marks.INTRINSIC: intrinsic, marks.GROUPS: plan.groups, marks.REPEATS: plan.repeats}
        is_first = along is not self._chain.key and along is not self._chain.row
        init = _put(sums, _ZERO) if is_first else None
        notes |= shares or {}
        notes |= {marks.COLUMN_GROUPS: 2} if plan.halves and init is None else {}
        update = _put(sums, sums + ir.cast(WIDE, a) * ir.cast(WIDE, b))
        return self._block(name, axes, update, notes, init)

    def _weigh(self, scores: dict[Var, ir.Expr]) -> tuple[TensorLoad, list[ir.Stmt]]:
        """The second product's operand, and the blocks between the products."""
        chain, online = self._chain, self._chain.online
        known, before, after = scores, list[ir.Stmt](), list[ir.Stmt]()
        if online.shift:
            known, before, after = self._advance(online.shift, scores)
        *terms, weight = ir.substitute([each.term for each in online.sums], known)
        weights = self._tile("weights", chain.row, chain.key, chain.weight_type)
        sums = (
            self._reduce(x, x + ir.cast(WIDE, y)) for x, y in zip(self._sums, terms, strict=True)
        )
        return weights, [*before, *sums, self._map("weigh", weights, weight), *after]

    def _advance(
        self, shift: Shift, scores: dict[Var, ir.Expr]
    ) -> tuple[dict[Var, ir.Expr], list[ir.Stmt], list[ir.Stmt]]:
        """What the terms read; the blocks that raise the maximum and correct the rows' sums; and
        the one that corrects the totals."""
        chain, top, sums = self._chain, self._top, self._chain.online.sums
        old, scale = (self._tile(name, chain.row, self._single) for name in ("old", "scale"))
        held = self._tile("held", chain.row, chain.key)
        rate = {marks.RATE: shift.rate} if chain.online.all_rescaled else {}
        *rescaled, totals = (
            [self._map("rescale", tile, tile * scale)] if each.rescaled else []
            for tile, each in zip([*self._sums, self._totals], sums, strict=True)
        )
        blocks = [
            self._map("remember", old, top),
            self._map("hold", held, ir.substitute(shift.value, scores)),
            self._reduce(top, tirx.Max(top, held), rate),
            self._map("correction", scale, shifted_exponential(shift, old, top)),
            *(block for each in rescaled for block in each),
        ]
        known = {shift.exponential: shifted_exponential(shift, held, top), shift.held: held}
        return known | {shift.top: top}, blocks, totals

    def _store_results(self) -> list[ir.Stmt]:
        chain, total = self._chain, self._chain.online.sums[-1]
        known = row_values(chain.online, [self._top, *self._sums])
        blocks = [self._row_store(ir.substitute(each, known)) for each in chain.row_stores]
        if not ir.is_constant(total.factor, 1):
            factor = self._tile("factor", chain.row, self._single)
            blocks.insert(0, self._map("factor", factor, ir.substitute(total.factor, known)))
            blocks.append(self._map("scale", self._totals, self._totals * factor))
        return [*blocks, self._store(ir.substitute(chain.store, {total.var: self._totals}))]

    def _store_parts(self, parts: Parts) -> list[ir.Stmt]:
        *by_row, totals = parts.stores(self._places[1].var, self._top, [*self._sums, self._totals])
        return [*map(self._row_store, by_row), self._store(totals)]

    def _store(self, store: ir.Stmt, partner: Partner | None = None) -> ir.Stmt:
        own, way, slots = partner or self._chain, self._plan.store, self._plan.slots
        notes = {"direct": {}, "staged": {marks.STAGED: 1}}.get(way, {marks.COPY: way})
        held = {marks.SLOTS: slots} if slots else {}
        body = store if ir.is_constant(own.guard, 1) else tirx.IfThenElse(own.guard, store, None)
        return self._block(
            self._name("out"), [self._chain.row, own.column], body, {**notes, **held}
        )

    def _row_store(self, store: ir.Stmt) -> ir.Stmt:
        axes, notes = [self._chain.row, self._single], {marks.SEGMENT: self._plan.columns}
        return self._block(self._name("row_out"), axes, store, notes)

    def _map(self, role: str, tile: TensorLoad, value: ir.Expr) -> ir.Stmt:
        axes, notes = self._tiles[tile.source], {marks.MAP: 1}
        return self._block(self._name(role), axes, _put(tile, value), notes)

    def _reduce(self, tile: TensorLoad, step: ir.Expr, notes: Any = None) -> ir.Stmt:
        axes = [*self._tiles[tile.source], self._chain.key._replace(reduction=True)]
        notes = {marks.SEGMENT: self._plan.keys} | (notes or {})
        return self._block(self._name(tile.source.name), axes, _put(tile, step), notes)

    def _tile(
        self, name: str, rows: Axis, columns: Axis, dtype: str = WIDE, scope: str = "local"
    ) -> TensorLoad:
        """An element of a new one."""
        axes = self._chain.batch, rows, columns
        buffer = ir.new_buffer(name, [axis.extent for axis in axes], dtype, scope)
        self._tiles[buffer] = rows, columns
        return tirx.BufferLoad(buffer, [0 if x is self._single else x.var for x in axes])

    def _block(
        self, name: str, axes: Sequence[Axis], body: ir.Stmt, notes: Any, init: ir.Stmt = None
    ) -> ir.Stmt:
        axes = [self._chain.batch, *axes]
        own = [axis._replace(var=Var(f"v_{axis.var.name}", "int32")) for axis in axes]
        renamed = {axis.var: each.var for axis, each in zip(axes, own, strict=True)}
        block = block_over(
            name, own, ir.substitute(body, renamed), init and ir.substitute(init, renamed), notes
        )
        counters = [Var(axis.var.name, "int32") for axis in axes]
        starts, lengths = zip(*(self._spans[axis.var] for axis in axes), strict=True)
        values = [start + counter for start, counter in zip(starts, counters, strict=True)]
        inside = ir.every(
            value < axis.extent
            for value, axis, length in zip(values, axes, lengths, strict=True)
            if axis.extent % length != 0
        )
        nest = s_tir.SBlockRealize(values, inside, block)
        for counter, length in reversed(list(zip(counters, lengths, strict=True))):
            nest = loop(counter, length, nest)
        return nest

    def _name(self, role: str) -> str:
        return self._edit.new_name(f"{self._chain.second.name}_{role}")


def _put(tile: TensorLoad, value: ir.Expr) -> ir.Stmt:
    return tirx.BufferStore(tile.source, ir.cast(ir.dtype_of(tile), value), tile.indices)
