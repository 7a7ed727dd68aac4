"""The maps and reductions around the dots, on their accumulators where the lanes hold them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from math import inf

from tvm import tirx
from tvm.ir import Call, TensorLoad

from autosched.analysis.online import WIDE, bare
from autosched.intrinsics import Fragment
from autosched.layout import Layout
from autosched.lowering.chains.frame import Frame, Step
from autosched.lowering.chains.key_inputs import KeyInputs
from autosched.lowering.chains.scores import Scores
from autosched.lowering.tile_ir import Dot
from autosched.lowering.tiles.emitter import registers
from autosched.lowering.tiles.product import Product
from autosched.tir import ir
from autosched.tir.effects import call_name


class Middle:
    """A lane's sums of a row cover only the elements that it holds, until the loop has ended."""

    def __init__(
        self,
        frame: Frame,
        firsts: Sequence[Product],
        seconds: Sequence[Product],
        lane: ir.Expr,
        by_key: KeyInputs | None = None,
    ) -> None:
        self._frame, self._emitter = frame, frame.emitter
        self._first, self._second, self._seconds = firsts[0], seconds[0], seconds
        self._scores = Scores(frame, firsts, lane, by_key)
        self._layout, self._by_row = self._scores.layout, self._scores.by_row
        (count,), apart = ir.shape_of(firsts[0].sums(0, 0).buffer), frame.weights.values()
        self._weights = {x: registers(x.name, count, WIDE) for x in apart if frame.is_merged}

    def allocate(self) -> ir.Stmt:
        return ir.sequence(map(tirx.AllocBuffer, [*self._by_row.values(), *self._weights.values()]))

    def start(self) -> ir.Stmt:
        return self._on_rows(self._frame.before)

    def weigh(self, awaited: Sequence[ir.Stmt]) -> ir.Stmt:
        """Turn the iteration's scores, which are there after `awaited`, into weights in place."""
        steps = (x for x in self._frame.between if not self._is_on_totals(x))
        body: list[ir.Stmt] = []
        pending, maxima = list(awaited), list[Step]()
        for on_rows, group in groupby(steps, self._is_on_rows):
            if on_rows:
                (body or pending).append(self._on_rows(list(group), maxima, quick=True))
            else:
                body.append(self._on_scores(together := list(group), pending))
                pending, maxima = [], [x for x in together if x.fold is tirx.Max]
        return ir.sequence(body)

    def rescale(self) -> ir.Stmt:
        """The totals, after the maximum has grown."""
        return self._on_totals(self._frame.between)

    def weights(self, dot: Dot, row: ir.Expr, column: ir.Expr) -> Fragment:
        """A later product's, before they are rounded, as a fragment of the scores has them."""
        scores, var = (
            self._first.sums(row, column),
            self._frame.weights[dot.operands[0].body.buffer],
        )
        return replace(scores, buffer=self._weights.get(var, scores.buffer))

    def hand_over(self) -> ir.Stmt:
        """The weights become the second products' operands: each lane holds the same elements."""
        return ir.sequence(map(self._hand_to, self._seconds))

    def _hand_to(self, product: Product) -> ir.Stmt:
        first, second = self._first.dot.intrinsic, product.dot.intrinsic
        wanted = second.a.fragment
        assert isinstance(wanted, Layout)

        def one_fragment(i: ir.Expr, step: ir.Expr) -> ir.Stmt:
            into, body = product.operand(0, i, step), []
            for value in range(wanted.values):
                row, depth = wanted(0, value)
                number, column = divmod(depth, first.shape[1])
                held = self.weights(
                    product.dot, i, step * (second.shape[2] // first.shape[1]) + number
                )
                body.append(
                    into.store(
                        ir.cast(second.a.dtype, held[self._layout.holder((row, column))[1]]), value
                    )
                )
            return ir.sequence(body)

        unrolled, steps = self._emitter.unrolled, product.dot.steps
        return unrolled(
            "i",
            self._first.dot.repeats[0],
            lambda i: unrolled("step", steps, lambda n: one_fragment(i, n)),
        )

    def finish(self) -> ir.Stmt:
        """What comes between the loop and the store of the totals."""
        frame = self._frame
        sums = [step for step in frame.between if step.fold is tirx.Add]
        on_rows = self._on_rows([x for x in frame.after if not self._is_on_totals(x)], sums)
        return ir.sequence([on_rows, self._on_totals(frame.after)])

    def for_totals(self) -> list[ir.Buffer]:
        """The registers that an iteration's second product needs of the work before it."""
        read = ir.variables([x.value for x in self._frame.between if self._is_on_totals(x)])
        by_row = (held for var, held in self._by_row.items() if var in read)
        return [self._second.operand(0, 0, 0).buffer, *by_row]

    def carried(self) -> list[ir.Buffer]:
        """The registers of the rows' reductions."""
        return [self._by_row[step.target] for step in self._frame.between if step.fold]

    def _is_on_rows(self, step: Step) -> bool:
        return step.fold is None and step.target in self._by_row

    def _is_on_totals(self, step: Step) -> bool:
        return self._frame.total.same_as(step.target)

    def _on_rows(
        self, steps: Sequence[Step], reduced: Sequence[Step] = (), quick: bool = False
    ) -> ir.Stmt:
        """The lanes of a row first combine their shares of what has been `reduced`."""
        scores, rows = self._scores, self._scores.rows

        def in_row(slot: ir.Expr, row: ir.Expr) -> list[ir.Stmt]:
            known = scores.in_row(slot)
            body = [x for var, _, fold in reduced if fold for x in rows.fold(known[var], fold)]
            for target, value, _ in steps:
                value = scores.at(scores.quickly(value) if quick else value, row, known)
                if target is None:
                    is_own = tirx.And(rows.leads, row < self._frame.row.extent)
                    body.append(self._emitter.when(is_own, value))
                else:
                    body.append(_put(known[target], value))
            return body

        return scores.each_row(in_row)

    def _on_scores(self, steps: Sequence[Step], awaited: Sequence[ir.Stmt]) -> ir.Stmt:
        """One pass over the scores. What follows a map in it takes that map's value as it is."""
        frame, narrow = self._frame, self._second.dot.intrinsic.a.dtype
        count = next((n + 1 for n, step in enumerate(steps) if step.fold is None), len(steps))
        count = len(steps) if frame.is_merged else count
        # The weights are rounded as they are handed over.
        values = [
            x.value if isinstance(x, tirx.Cast) and ir.dtype_of(x) == narrow else x
            for x in (step.value for step in steps[:count])
        ]

        def use(score: ir.Expr, slot: ir.Expr, got: list[ir.Expr]) -> list[ir.Stmt]:
            known, got = self._scores.in_row(slot), got[:count] + [score] * (len(steps) - count)
            known |= {var: held[score.indices[0]] for var, held in self._weights.items()}
            return [
                _put(known.get(target, score), x)
                if fold is None
                else _put(known[target], fold(known[target], x))
                for (target, _, fold), x in zip(steps, got, strict=True)
            ]

        padding: float | None = -inf if any(step.fold is tirx.Max for step in steps) else 0
        if not padding and frame.rate and all(map(_is_exponential, values)):
            padding = None  # The scores that it is taken of are minus infinity there.
        return self._scores.each(values, use, padding, awaited)

    def _on_totals(self, steps: Sequence[Step]) -> ir.Stmt:
        def mapped(value: ir.Expr) -> ir.Stmt:
            def one(total: TensorLoad, slot: ir.Expr) -> ir.Stmt:
                known = self._scores.in_row(slot) | {self._frame.total: total}
                return _put(total, ir.substitute(value, known))

            return self._second.rewritten(
                lambda i, j: ir.sequence(
                    one(self._second.sums(i, j)[n], self._scores.rows.slot(i, n))
                    for n in range(self._layout.values)
                )
            )

        return ir.sequence(mapped(step.value) for step in steps if self._is_on_totals(step))


def _is_exponential(value: ir.Expr) -> bool:
    return isinstance(bare(value), Call) and call_name(bare(value)) == "exp"


def _put(place: TensorLoad, value: ir.Expr) -> ir.Stmt:
    return tirx.BufferStore(place.source, ir.cast(WIDE, value), place.indices)
