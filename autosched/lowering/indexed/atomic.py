"""Scatters by atomics. Their order matters only to a sum of floats that is not in fixed point."""

from dataclasses import replace

from tvm import tirx

from autosched.intrinsics.records import block_barrier
from autosched.lowering.cuda import atomics
from autosched.lowering.indexed.updates import Start, Updates
from autosched.lowering.indexed.writer import Array, Cell, Lanes, Writer, count
from autosched.steps.indexed import Scattering
from autosched.steps.passes import atomic_threads
from autosched.tir import dtypes, ir, symbolic

_MOST_CREDIT = 3
_INFINITY, _FRACTION = 0x7F800000, 23


def by_atomics(code: Writer, updates: Updates, start: Start | None, how: Scattering) -> None:
    """A narrow type is combined in a wider copy, and rounded once."""
    if dtypes.size(updates.dtype) >= 4:
        if start:
            code.fill(updates.buffer, *start)
        _Kernel(code, updates, how).write()
        return
    term = ir.cast(updates.total_type, updates.term)
    totals = _in_scratch(code, "totals", replace(updates, term=term), how)
    offset, before = start or Start.as_it_is(code, updates.buffer)
    code.fill(updates.buffer, offset, updates.combined(before, totals[offset]))


def in_fixed_point(code: Writer, updates: Updates, start: Start | None, how: Scattering) -> None:
    """A sum of floats as one of 64-bit integers, which is the same in any order. A first pass
    finds each element's largest term, and so its scale."""
    term = ir.cast("float32", updates.term)
    size = tirx.reinterpret("uint32", term) & tirx.const(2**31 - 1, "uint32")
    largest = _in_scratch(code, "largest", replace(updates, kind=tirx.Max, term=size), how)
    headroom = symbolic.most(updates.count).bit_length()

    def scale(top: ir.Expr, sign: int) -> ir.Expr:
        exponent = ir.cast("int64", top >> tirx.const(_FRACTION, "uint32"))
        power = (62 - headroom + 126 - exponent) * sign + 1023
        return tirx.reinterpret("float64", power << tirx.const(52, "int64"))

    def word(value: ir.Expr) -> ir.Expr:
        return ir.cast("uint64", value)

    # Where a term is not finite, the halves count those that are +inf or NaN, and -inf or NaN.
    infinity, half = tirx.const(float("inf"), "float32"), tirx.const(32, "uint64")
    rising = tirx.Not(term < infinity)
    falling = tirx.Not(term > tirx.const(-float("inf"), "float32"))
    top = largest[updates.place(updates.target, updates.column)]
    fixed = word(ir.cast("int64", ir.cast("float64", term) * scale(top, 1)))
    fixed = tirx.Select(_is_finite(top), fixed, word(rising) | word(falling) << half)
    sums = _in_scratch(code, "sums", replace(updates, term=fixed), how)

    offset, before = start or Start.as_it_is(code, updates.buffer)
    top, total, zero = largest[offset], sums[offset], tirx.const(0, "float32")
    wide = ir.cast("float32", before)
    added = ir.cast("float64", ir.cast("int64", total)) * scale(top, -1)
    rises = tirx.Select(total << half > word(0), infinity, zero)
    falls = tirx.Select(total >> half > word(0), infinity, zero)
    finite = ir.cast("float32", ir.cast("float64", wide) + added)
    code.fill(updates.buffer, offset, tirx.Select(_is_finite(top), finite, wide + (rises - falls)))


def _is_finite(size: ir.Expr) -> ir.Expr:
    return size < tirx.const(_INFINITY, "uint32")


def _in_scratch(code: Writer, name: str, updates: Updates, how: Scattering) -> ir.Buffer:
    """Each element's terms combined, in a new buffer of their dtype."""
    size = updates.rows * updates.columns
    own = replace(updates, buffer=code.scratch(name, size, ir.dtype_of(updates.term)))
    by_atomics(code, own, Start(code.variable("offset", size), own.identity), how)
    return code.view(own.buffer)


class _Kernel:
    """A thread takes a run of the columns of many updates. It holds back the row that it sees
    most, as in a majority vote, so that a popular one costs few atomics."""

    def __init__(self, code: Writer, updates: Updates, how: Scattering) -> None:
        self._code, self._updates, self._how = code, updates, how
        self._width = how.run if updates.columns % how.run == 0 else 1
        self._runs = updates.columns // self._width
        lanes = code.hardware.lanes
        is_narrow = not symbolic.is_symbolic(self._runs) and self._runs < lanes
        self._together = lanes // self._runs if is_narrow else 1
        """Neighbouring updates that neighbouring threads take."""

    def write(self) -> None:
        code, updates, how = self._code, self._updates, self._how
        each, size = how.turns * how.batch, updates.rows * updates.columns
        slots = -(-updates.count // (each * self._together)) * self._together
        threads, view = atomic_threads(how), code.view(updates.buffer)
        with code.kernel(-(-slots * self._runs // threads), threads) as (block, thread):
            self._totals = code.shared(size, updates.total_type) if how.private else Array(view)
            if how.private:
                with code.loop("turn", -(-size // threads)) as turn:
                    at = code.let("at", turn * threads + thread)
                    with code.when(at < count(size)):
                        code.store(self._totals.buffer, at + self._totals.start, updates.identity)
                code.emit(block_barrier())
            self._accumulate(code.let("number", block * threads + thread))
            if how.private:
                code.emit(block_barrier())
                with code.loop("turn", -(-size // threads)) as turn:
                    at = code.let("at", turn * threads + thread)
                    with code.when(at < count(size)):
                        total = code.let("total", self._totals.at(at))
                        with code.when(tirx.NE(total, updates.identity)):
                            code.emit(atomics.combine(updates.kind, view[at], [total]))

    def _accumulate(self, number: ir.Expr) -> None:
        code, updates, how, width = self._code, self._updates, self._how, self._width
        slot, together = number // count(self._runs), self._together
        self._run = code.let("run", number % count(self._runs))
        first = slot // together * (how.turns * how.batch * together) + slot % together
        first = code.let("first", first)
        self._held_row = Cell(code, "held_row", count(-1))
        self._credit = Cell(code, "credit", count(0))
        self._held = code.local("held", width, updates.total_type)
        with code.unrolled("step", width) as step:
            code.store(self._held, step, updates.identity)
        with code.loop("turn", how.turns) as turn:
            rows, terms = self._load(first + turn * (how.batch * together))
            with code.unrolled("each", how.batch) as each:
                row = code.let("row", rows[each])
                with code.when(row >= 0):
                    self._offer(row, lambda step: terms[each * width + step])
        if together.bit_count() == 1 and together * self._runs == code.hardware.lanes:
            self._pool(slot)
        self._send(self._held_row.get(), self._held)

    def _offer(self, row: ir.Expr, terms: Lanes) -> None:
        """The terms join the held row's. Or else they are sent, unless that row has no credit
        left: then it is sent, and they take its place."""
        code, held, credit = self._code, self._held, self._credit
        old = code.let("old", self._held_row.get())
        is_same = code.let("is_same", tirx.EQ(row, old))
        stays = code.let("stays", tirx.Or(is_same, credit.get() > 0))
        sent = code.local("sent", self._width, self._updates.total_type)
        with code.unrolled("step", self._width) as step:
            term = code.let("term", terms(step))
            code.store(sent, step, tirx.Select(stays, term, held[step]))
            both = self._updates.combined(held[step], term)
            code.store(held, step, tirx.Select(is_same, both, tirx.Select(stays, held[step], term)))
        self._send(tirx.Select(is_same, -1, tirx.Select(stays, row, old)), sent)
        credit.set(tirx.max(tirx.min(credit.get() + tirx.Select(is_same, 1, -1), _MOST_CREDIT), 0))
        self._held_row.set(tirx.Select(stays, old, row))

    def _load(self, first: ir.Expr) -> tuple[ir.Buffer, ir.Buffer]:
        """A batch's rows, with -1 for no update, and its terms."""
        code, updates, batch, width = self._code, self._updates, self._how.batch, self._width
        rows = code.local("rows", batch, "int32")
        terms = code.local("terms", batch * width, updates.total_type)
        with code.unrolled("each", batch) as each:
            wanted = code.let("wanted", first + each * self._together)
            update = code.let("update", tirx.min(wanted, count(updates.count - 1)))
            code.store(rows, each, -1)
            with code.when(updates.at(updates.guard, update)):
                row = code.let("row", updates.at(updates.target, update))
                code.store(rows, each, tirx.Select(tirx.EQ(wanted, update), row, -1))
                term = updates.at(updates.term, update)
                values = code.load_run(term, updates.column, updates.columns, self._run, width)
                with code.unrolled("step", width) as step:
                    code.store(terms, each * width + step, values(step))
        return rows, terms

    def _pool(self, slot: ir.Expr) -> None:
        """Lanes that hold the same row and columns leave it to one of them."""
        code, held_row, held = self._code, self._held_row, self._held
        for bit in (1 << n for n in range(self._together.bit_length() - 1)):
            row, distance = code.let("row", held_row.get()), count(bit * self._runs)
            is_same = code.let("is_same", tirx.EQ(row, code.across(row, distance)))
            with code.unrolled("step", self._width) as step:
                both = self._updates.combined(held[step], code.across(held[step], distance))
                code.store(held, step, tirx.Select(is_same, both, held[step]))
            held_row.set(tirx.Select(tirx.And(is_same, (slot & bit) > 0), -1, row))

    def _send(self, row: ir.Expr, values: ir.Buffer) -> None:
        code, updates, row = self._code, self._updates, self._code.let("row", row)
        with code.when(row >= 0):
            place = self._totals.at(updates.place(row, self._run * self._width))
            code.emit(atomics.combine(updates.kind, place, [values[n] for n in range(self._width)]))
