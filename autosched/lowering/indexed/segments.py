"""Scatters in a fixed order: each row folds its own updates, which a sort has brought together."""

from collections.abc import Callable
from math import prod

from tvm import tirx

from autosched.analysis.scatters import Scatter
from autosched.lowering.indexed.items import Items, Packing
from autosched.lowering.indexed.runs import Rows
from autosched.lowering.indexed.sorting import sort_rows
from autosched.lowering.indexed.updates import Start, Updates
from autosched.lowering.indexed.writer import Cell, Lanes, Writer, count
from autosched.steps.indexed import Scattering, Sorting
from autosched.steps.passes import CHUNK, chunk_levels, has_few_updates
from autosched.tir import ir, symbolic


def in_order(code: Writer, scatter: Scatter, start: Start | None, how: Scattering) -> None:
    """A thread for each run of what cannot collide, which applies the updates as they come."""
    if start:
        code.fill(scatter.buffer, *start)
    colliding = {axis.var for axis in scatter.colliding}
    order = sorted(scatter.axes, key=lambda axis: axis.var in colliding)
    updates = Updates.of(code, scatter, list(scatter.columns), order)
    folder, hits = _Folder(code, updates, scatter, how), scatter.most_hits
    apart = [axis.extent for axis in scatter.update_axes if axis.var not in colliding]
    with code.each((groups := prod(apart)) * folder.runs) as number:
        group, run = folder.place(number, groups)
        with code.loop("hit", hits) as hit:
            update = code.let("update", group * count(hits) + hit)
            with code.when(updates.at(updates.guard, update)):
                row = code.let("row", updates.at(updates.target, update))
                totals = folder.started(Start.as_it_is(code, updates.buffer), row, run)
                folder.apply(totals, folder.terms(update, run), ir.every([]))
                folder.finish(totals, row, run)


def by_segments(
    code: Writer, scatter: Scatter, start: Start | None, how: Scattering, sorting: Sorting
) -> None:
    updates = Updates.of(code, scatter, list(scatter.columns), scatter.axes)
    is_sparse = has_few_updates(updates.count, updates.rows, is_filled=start is not None)
    if start and is_sparse:
        code.fill(updates.buffer, *start)
        start = None
    segments = _Segments(_Folder(code, updates, scatter, how), sorting, is_sparse)
    for _ in range(chunk_levels(updates.count) if updates.kind else 0):
        segments.fold_chunks()
    segments.fold_rows(start, only_last=scatter.overwrites)


class _Folder:
    """A thread's totals for a run of a row's columns."""

    def __init__(self, code: Writer, updates: Updates, scatter: Scatter, how: Scattering) -> None:
        self.code, self.updates, self._held = code, updates, scatter.held
        self._is_trailing = len(scatter.shape) - 1 in scatter.columns
        fits = self._is_trailing and scatter.shape[-1] % how.run == 0
        self.width, self.batch = how.run if fits else 1, how.batch
        self.runs = updates.columns // self.width

    def place(self, number: ir.Expr, groups: int) -> tuple[ir.Expr, ir.Expr]:
        """A thread's row or the like, and its run, so that neighbours store side by side."""
        if self._is_trailing:
            group, run = number // count(self.runs), number % count(self.runs)
        else:
            group, run = number % count(groups), number // count(groups)
        return self.code.let("group", group), self.code.let("run", run)

    def along(self, value: ir.Expr, run: ir.Expr) -> Lanes:
        updates = self.updates
        return self.code.load_run(value, updates.column, updates.columns, run, self.width)

    def terms(self, update: ir.Expr, run: ir.Expr) -> Lanes:
        return self.along(self.updates.at(self.updates.term, update), run)

    def holding(self, values: Lanes) -> ir.Buffer:
        totals = self.code.local("totals", self.width, self.updates.total_type)
        with self.code.unrolled("step", self.width) as step:
            self.code.store(totals, step, values(step))
        return totals

    def started(self, start: Start, row: ir.Expr, run: ir.Expr) -> ir.Buffer:
        offset = self.updates.place(row, self.updates.column)
        return self.holding(self.along(ir.substitute(start.value, {start.offset: offset}), run))

    def apply(self, totals: ir.Buffer, terms: Lanes, counts: ir.Expr) -> None:
        code, updates = self.code, self.updates
        with code.unrolled("step", self.width) as step:
            total, term = code.let("total", totals[step]), terms(step)
            if updates.kind:
                new = updates.combined(total, term)
            else:
                new = ir.substitute(term, {self._held: total})
            code.store(totals, step, tirx.Select(counts, code.let("next", new), total))

    def fold(self, totals: ir.Buffer, length: ir.Expr, terms: Callable[[ir.Expr], Lanes]) -> None:
        """So many terms, a batch at a time. A short batch repeats its last, to need no branch."""
        code, batch = self.code, self.batch
        with code.loop("turn", (length + (batch - 1)) // batch) as turn:
            wanted = [code.let("wanted", turn * batch + n) for n in range(batch)]
            loaded = [terms(code.let("own", tirx.min(each, length - 1))) for each in wanted]
            for each, values in zip(wanted, loaded, strict=True):
                self.apply(totals, values, each < length)

    def finish(self, totals: ir.Buffer, row: ir.Expr, run: ir.Expr) -> None:
        view, start = self.code.view(self.updates.buffer), self.updates.place(row, run * self.width)
        self.code.store_run(view, start, self.width, lambda step: totals[step])


class _Segments:
    """Aligned chunks that lie within one row are folded first, and chunks of those likewise. So no
    thread has much to do, even if all updates go to one row."""

    def __init__(self, folder: _Folder, sorting: Sorting, is_sparse: bool) -> None:
        code, updates = self._code, self._updates = folder.code, folder.updates
        self._folder, self._is_sparse = folder, is_sparse
        self._packing = Packing(symbolic.most(updates.rows).bit_length(), updates.count)
        self._sorted = Items.scratch(code, self._packing, updates.count)
        self._partials: list[ir.Buffer] = []

        def key(_: ir.Expr, update: ir.Expr) -> ir.Expr:
            guard, row = (updates.at(x, update) for x in (updates.guard, updates.target))
            return ir.cast("uint32", tirx.if_then_else(guard, row, count(updates.rows)))

        rows = Rows(1, updates.count, self._packing, key)
        sort_rows(code, rows, updates.count, sorting, lambda _, at, x: self._sorted.set(at, x))
        self._owners = updates.count if is_sparse else updates.rows
        self._bounds = code.view(code.scratch("bounds", self._owners + 1, "int32"))
        # Where each row begins; or if they are sparse, where the row of each update ends.
        with code.each(self._owners + 1) as number:
            row = number
            if is_sparse:
                row = self._row_at(tirx.min(number, count(updates.count - 1))) + 1
            code.store(self._bounds, number, self._first_of(code.let("row", row)))

    def fold_chunks(self) -> None:
        code, folder, updates = self._code, self._folder, self._updates
        level = len(self._partials)
        span = CHUNK ** (level + 1)
        chunks = -(-updates.count // span)
        partials = code.view(code.scratch("partials", chunks * updates.columns, updates.total_type))
        with code.each(chunks * folder.runs) as number:
            chunk, run = folder.place(number, chunks)
            last = code.let("last", chunk * span + (span - 1))
            with code.when(last < count(updates.count)):
                row, other = self._row_at(chunk * span), self._row_at(last)
                with code.when(tirx.And(tirx.EQ(row, other), row < count(updates.rows))):
                    totals = folder.holding(lambda _: updates.identity)
                    terms = self._terms(level, run)
                    folder.fold(totals, count(CHUNK), lambda n: terms(chunk * CHUNK + n))
                    start = (chunk * count(folder.runs) + run) * folder.width
                    code.store_run(partials, start, folder.width, lambda step: totals[step])
        self._partials.append(partials)

    def fold_rows(self, start: Start | None, only_last: bool) -> None:
        code, folder, updates = self._code, self._folder, self._updates
        with code.each(self._owners * folder.runs) as number:
            owner, run = folder.place(number, self._owners)
            if self._is_sparse:
                row, first, end = self._row_at(owner), owner, code.let("end", self._bounds[owner])
                is_first = tirx.Or(owner < 1, self._row_at(tirx.max(owner - 1, 0)) < row)
                has_work = tirx.And(is_first, row < count(updates.rows))
            else:
                first, end = (code.let("bound", self._bounds[owner + n]) for n in (0, 1))
                row = owner
                has_work = bool(start) or first < end
            with code.when(has_work):
                totals = folder.started(start or Start.as_it_is(code, updates.buffer), row, run)
                first = tirx.max(first, end - 1) if only_last else first
                for level in range(len(self._partials) + 1):
                    first, end = self._fold_ends(totals, level, first, end, run)
                folder.finish(totals, row, run)

    def _fold_ends(
        self, totals: ir.Buffer, level: int, first: ir.Expr, end: ir.Expr, run: ir.Expr
    ) -> tuple[ir.Expr, ir.Expr]:
        """What lies outside the next level's chunks. Gives the range of those."""
        code, terms = self._code, self._terms(level, run)
        low = code.let("low", (first + (CHUNK - 1)) // CHUNK)
        high = code.let("high", tirx.max(end // CHUNK, low)) if level < len(self._partials) else low
        skipped = code.let("skipped", code.simplify((high - low) * CHUNK))
        self._folder.fold(
            totals,
            code.let("length", end - first - skipped),
            lambda n: terms(first + n + tirx.Select(first + n < low * CHUNK, 0, skipped)),
        )
        return low, high

    def _terms(self, level: int, run: ir.Expr) -> Callable[[ir.Expr], Lanes]:
        code, folder, updates = self._code, self._folder, self._updates

        def terms(at: ir.Expr) -> Lanes:
            if level:
                offset = code.let("chunk", at) * count(updates.columns) + updates.column
                return folder.along(self._partials[level - 1][offset], run)
            update = code.let("update", self._packing.position(self._sorted.get(at)))
            return folder.terms(update, run)

        return terms

    def _row_at(self, at: ir.Expr) -> ir.Expr:
        return self._code.let("row", ir.cast("int32", self._packing.key(self._sorted.get(at))))

    def _first_of(self, row: ir.Expr) -> ir.Expr:
        """The updates that go to earlier rows."""
        code = self._code
        low, high = Cell(code, "low", count(0)), Cell(code, "high", count(self._updates.count))
        with code.repeat(low.get() < high.get()):
            middle = code.let("middle", (low.get() + high.get()) >> 1)
            is_earlier = code.let("is_earlier", self._row_at(middle) < row)
            low.set(tirx.Select(is_earlier, middle + 1, low.get()))
            high.set(tirx.Select(is_earlier, high.get(), middle))
        return low.get()
