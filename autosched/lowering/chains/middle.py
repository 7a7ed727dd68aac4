"""The work between the two products, on the sums of the first where its lanes hold them."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any

from tvm import tirx
from tvm.ir import Call, TensorLoad, Var

from autosched import ir
from autosched.analysis.masks import assuming, must_hold
from autosched.analysis.online import WIDE, Online, Shift, bare
from autosched.layout import Layout
from autosched.lowering.chains.frame import Frame
from autosched.lowering.chains.quick import Pair, with_quick_functions
from autosched.lowering.tiles.builder import registers
from autosched.lowering.tiles.lanes import from_lane_across, without_branches
from autosched.lowering.tiles.product import Product


def shifted_exponential(shift: Shift, value: ir.Expr, top: ir.Expr) -> ir.Expr:
    """While a row has seen nothing but minus infinity, all its terms are zero."""
    if not (isinstance(shift.start, tirx.FloatImm) and shift.start.value > -inf):
        top = tirx.Select(top > -inf, top, tirx.const(0, WIDE))
    return tirx.exp(value - top if shift.rate == 1 else (value - top) * shift.rate)


class Middle:
    """A lane has a slot for each row that it holds elements of. Its sums cover only those."""

    def __init__(self, frame: Frame, first: Product, second: Product, lane: ir.Expr) -> None:
        self._frame, self._builder, self._first, self._second = frame, frame.builder, first, second
        layout = frame.intrinsics[0].c.fragment
        assert isinstance(layout, Layout)
        self._layout, self._lane, self._shift = layout, lane, frame.online.shift
        self._downs = sorted({layout(0, value)[0] for value in range(layout.values)})
        self._slots = frame.plan.repeats * len(self._downs)
        self._top, self._old, self._scale = (
            registers(n, self._slots, WIDE) for n in ("top", "old", "scale")
        )
        self._sums = [registers("row_sum", self._slots, WIDE) for _ in frame.online.sums[:-1]]
        self._is_ragged = frame.chain.key.extent % frame.plan.keys != 0

    def allocate(self) -> ir.Stmt:
        return ir.sequence(map(tirx.AllocBuffer, (self._top, self._old, self._scale, *self._sums)))

    def start(self) -> ir.Stmt:
        def in_row(slot: ir.Expr, row: ir.Expr) -> list[ir.Stmt]:
            body = [_put(each[slot], tirx.const(0, WIDE)) for each in self._sums]
            return body + (
                [_put(self._top[slot], self._at(self._shift.start, row))] if self._shift else []
            )

        return self._each_row(in_row)

    def weigh(self) -> ir.Stmt:
        """Turn the trip's scores into weights, in place."""
        frame, shift, sums = self._frame, self._shift, self._frame.online.sums
        terms = [each.term for each in sums]
        if (
            isinstance(terms[-1], tirx.Cast)
            and ir.dtype_of(terms[-1]) == frame.intrinsics[1].a.dtype
        ):
            terms[-1] = terms[-1].value

        def add_up(score: ir.Expr, slot: ir.Expr, values: list[ir.Expr]) -> list[ir.Stmt]:
            added = (
                _put(x[slot], x[slot] + value) for x, value in zip(self._sums, values, strict=False)
            )
            return [*added, _put(score, values[-1])]

        if shift is None:
            return self._each_score(terms, add_up, 0)

        def advance(slot: ir.Expr, _: ir.Expr) -> list[ir.Stmt]:
            top, scale = self._top[slot], self._scale[slot]
            rescaled = (x[slot] for x, each in zip(self._sums, sums, strict=False) if each.rescaled)
            return [
                *self._along_row(top, tirx.Max),
                _put(scale, self._quickly(shifted_exponential(shift, self._old[slot], top))),
                *(_put(each, each * scale) for each in rescaled),
            ]

        def take(score: ir.Expr, slot: ir.Expr, values: list[ir.Expr]) -> list[ir.Stmt]:
            return [_put(score, values[0]), _put(self._top[slot], tirx.Max(self._top[slot], score))]

        is_plain = all(bare(term).same_as(shift.exponential) for term in terms)
        exponential = shifted_exponential(shift, frame.chain.score, shift.top)
        terms = ir.substitute(
            terms, {shift.exponential: exponential, shift.held: frame.chain.score}
        )
        return ir.sequence(
            [
                self._each_row(lambda slot, _: [_put(self._old[slot], self._top[slot])]),
                self._each_score([shift.value], take, -inf),
                self._each_row(advance),
                self._each_score(terms, add_up, None if is_plain else 0),
            ]
        )

    def rescale(self) -> ir.Stmt:
        """The totals, after the maximum has grown."""
        rescales = self._frame.online.sums[-1].rescaled
        return self._builder.when(rescales, self._scaled_totals())

    def hand_over(self) -> ir.Stmt:
        """The weights become the second product's operand: each lane holds the same elements."""
        first, second = self._frame.intrinsics
        wanted = second.a.fragment
        assert isinstance(wanted, Layout)

        def one_fragment(i: ir.Expr, step: ir.Expr) -> ir.Stmt:
            into, body = self._second.operand(0, i, step), []
            for value in range(wanted.values):
                row, depth = wanted(0, value)
                number, column = divmod(depth, first.shape[1])
                held = self._first.sums(i, step * (second.shape[2] // first.shape[1]) + number)
                body.append(
                    into.store(
                        ir.cast(second.a.dtype, held[self._layout.holder((row, column))[1]]), value
                    )
                )
            return ir.sequence(body)

        unrolled, steps = self._builder.unrolled, self._second.multiply.steps
        return unrolled(
            "i",
            self._frame.plan.repeats,
            lambda i: unrolled("step", steps, lambda n: one_fragment(i, n)),
        )

    def finish(self) -> ir.Stmt:
        """Apply the factors to the totals; or, with several parts, store the rows' results."""
        frame = self._frame

        def in_row(slot: ir.Expr, row: ir.Expr) -> list[ir.Stmt]:
            body = [step for each in self._sums for step in self._along_row(each[slot], tirx.Add)]
            results = [each[slot] for each in (self._top, *self._sums)]
            if frame.partial is None:
                factor = final_factor(frame.online, results)
                return [*body, _put(self._scale[slot], self._at(factor, row))]
            stores = [
                tirx.BufferStore(frame.partial, x, [frame.piece, row, frame.plan.columns + n])
                for n, x in enumerate(results)
                if n or self._shift
            ]
            stored = self._builder.flattened(ir.sequence(stores))
            return [*body, self._builder.when(row < frame.chain.row.extent, stored)]

        scales = frame.partial is None and not ir.is_constant(frame.online.sums[-1].factor, 1)
        return ir.sequence(
            [self._each_row(in_row), self._builder.when(scales, self._scaled_totals())]
        )

    def _scaled_totals(self) -> ir.Stmt:
        def one_fragment(i: ir.Expr, j: ir.Expr) -> ir.Stmt:
            totals, values = self._second.sums(i, j), range(self._layout.values)
            return ir.sequence(
                _put(totals[n], totals[n] * self._scale[self._slot(i, n)]) for n in values
            )

        return self._second.each_sum(one_fragment)

    def _each_score(
        self, exprs: Sequence[ir.Expr], use: Callable[..., list[ir.Stmt]], padding: float | None
    ) -> ir.Stmt:
        """A tile that no mask and no edge touches has code of its own. `padding` is the value past
        the last key; None if it needs no care."""
        frame, key = self._frame, self._frame.chain.key
        unmasked = assuming(list(exprs), frame.masks)
        box = frame.row_box(self._first.corner[0], self._first.multiply.strip(0)) | frame.key_box(
            frame.trip
        )
        whole = [] if ir.same(unmasked, list(exprs)) else [must_hold(frame.live, box)]
        exprs = [ir.cast(WIDE, each) for each in exprs]
        if self._is_ragged and padding is not None:
            whole.append(frame.trip < frame.trips - 1)
            exprs = [
                tirx.if_then_else(key.var < key.extent, x, tirx.const(padding, WIDE)) for x in exprs
            ]

        # A masked neighbour may be a NaN, which must not spread.
        plain = self._everywhere([ir.cast(WIDE, x) for x in unmasked], use, in_pairs=True)
        condition = self._builder.condition(ir.every(whole))
        return self._builder.when(condition, plain, self._everywhere(exprs, use, in_pairs=False))

    def _everywhere(
        self, exprs: Sequence[ir.Expr], use: Callable[..., list[ir.Stmt]], in_pairs: bool
    ) -> ir.Stmt:
        frame, score, key = self._frame, self._frame.chain.score, self._frame.chain.key.var

        def one_run(i: ir.Expr, j: ir.Expr, numbers: Sequence[int]) -> ir.Stmt:
            row, first = (
                self._row(i, self._layout(self._lane, numbers[0])[0]),
                frame.trip * frame.plan.keys,
            )
            slot, first = self._slot(i, numbers[0]), first + j * frame.intrinsics[0].shape[1]
            scores = [self._first.sums(i, j)[n] for n in numbers]
            places = [
                {score: x, key: first + self._layout(self._lane, n)[1]}
                for x, n in zip(scores, numbers, strict=True)
            ]
            top = {self._shift.top: self._top[slot]} if self._shift else {}

            def pair(mine: int, expr: ir.Expr) -> tuple[list[ir.Expr], int] | None:
                shares = in_pairs and len(places) == 2 and not ir.find(expr, Call)
                return ([ir.substitute(expr, place) for place in places], mine) if shares else None

            binds, values = _evaluated(
                [
                    self._at(self._quickly(expr, partial(pair, n)), row, place | top)
                    for n, place in enumerate(places)
                    for expr in exprs
                ]
            )
            used = (
                use(x, slot, values[n * len(exprs) :][: len(exprs)]) for n, x in enumerate(scores)
            )
            return ir.sequence([*binds, *map(ir.sequence, used)])

        runs = self._layout.runs(self._layout.run_length(2))
        return self._first.each_sum(
            lambda i, j: ir.sequence(one_run(i, j, run.values) for run in runs)
        )

    def _each_row(self, body: Callable[[ir.Expr, ir.Expr], list[ir.Stmt]]) -> ir.Stmt:
        def one_fragment(i: ir.Expr) -> ir.Stmt:
            rows = (self._row(i, self._layout(self._lane)[0] + down) for down in self._downs)
            return ir.sequence(
                ir.sequence(body(i * len(self._downs) + n, row)) for n, row in enumerate(rows)
            )

        return self._builder.unrolled("i", self._frame.plan.repeats, one_fragment)

    def _along_row(self, held: ir.Expr, kind: type) -> list[ir.Stmt]:
        distances = (1 << n for n, (_, across) in enumerate(self._layout.lane_bits) if across)
        lanes = self._builder.hardware.lanes
        return [_put(held, kind(held, from_lane_across(held, n, lanes))) for n in distances]

    def _slot(self, i: ir.Expr, value: int) -> ir.Expr:
        return i * len(self._downs) + self._downs.index(self._layout(0, value)[0])

    def _row(self, i: ir.Expr, down: ir.Expr) -> ir.Expr:
        frame = self._frame
        return (
            frame.row_tile * frame.rows
            + self._first.corner[0]
            + i * frame.intrinsics[0].shape[0]
            + down
        )

    def _at(self, root: Any, row: ir.Expr, known: dict[Var, ir.Expr] | None = None) -> Any:
        """Rows past the edge repeat the last one, so that their loads stay in bounds."""
        frame = self._frame
        row = (
            tirx.min(row, frame.chain.row.extent - 1)
            if frame.chain.row.extent % frame.rows != 0
            else row
        )
        flat = self._builder.flattened(root)
        return ir.substitute(flat, {frame.chain.row.var: row} | (known or {}))

    def _quickly(self, root: Any, pair: Pair = lambda _: None) -> Any:
        quick = self._frame.intrinsics[0].quick
        return with_quick_functions(root, quick, pair) if quick and self._frame.plan.quick else root


def final_factor(online: Online, results: Sequence[ir.Expr]) -> ir.Expr:
    """What a row's totals are multiplied by, given its maximum and the sums of its terms."""
    known = {online.shift.top: results[0]} if online.shift else {}
    for each, total in zip(online.sums[:-1], results[1:], strict=True):
        value = total * ir.substitute(each.factor, known)
        known[each.var] = (
            value
            if ir.is_constant(each.start, 0)
            else value + ir.substitute(ir.cast(WIDE, each.start), known)
        )
    return ir.substitute(online.sums[-1].factor, known)


def _put(place: TensorLoad, value: ir.Expr) -> ir.Stmt:
    return tirx.BufferStore(place.source, ir.cast(WIDE, value), place.indices)


def _evaluated(exprs: Sequence[ir.Expr]) -> tuple[list[ir.Stmt], list[ir.Expr]]:
    """Each call once, and before any choice, which then needs no branch. Loads stay guarded."""
    binds: list[ir.Stmt] = []

    def named(value: ir.Expr) -> Var:
        if (bind := next((x for x in binds if ir.same(x.value, value)), None)) is None:
            binds.append(bind := tirx.Bind(Var("value", ir.dtype_of(value)), value))
        return bind.var

    def early(call: Call) -> ir.Expr:
        if any(load.source.scope() != "local" for load in ir.loads(call)):
            return call
        return tirx.Select(*call.args) if ir.is_choice(call) else named(call)

    return binds, [named(without_branches(ir.rewrite(each, Call, early))) for each in exprs]
