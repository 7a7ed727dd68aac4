"""Passing the state from block to block in one pass, with the same bits on every run.

Each block posts its tile's total. The last of every `across` tiles also posts theirs, and so on up.
What comes before a tile is then a fixed expression of a few totals from each level, whichever block
is early, and no block waits in a chain. Like every look-back, it needs blocks to start in order.
"""

from collections.abc import Callable
from functools import reduce

from tvm import tirx
from tvm.ir import Call, Var

from autosched.errors import ScheduleError
from autosched.lowering.cuda.posting import poll_word, post_word
from autosched.lowering.scans.totals import Team, Total, Totals, assign
from autosched.lowering.tiles.emitter import Emitter, registers, zero
from autosched.lowering.tiles.launch import launch_grid
from autosched.steps.scan import ScanPlan
from autosched.tir import dtypes, ir

_POSTED = tirx.const(1 << 32, "uint64")
"""Each word carries 32 bits and its own flag, so that no fence is needed."""
_CLEARING_THREADS = 256

ByRow = Callable[[ir.Expr], Total]


class Board:
    def __init__(
        self, emitter: Emitter, plan: ScanPlan, team: Team, totals: Totals, words: ir.Buffer
    ) -> None:
        if emitter.hardware.kind != "cuda":
            raise ScheduleError(f"Blocks cannot wait for each other on {emitter.hardware.name}.")
        self._emitter, self._plan, self._team, self._totals = emitter, plan, team, totals
        self._words = emitter.view(words)
        self._in_row = len(_as_words(totals.identity))

    def cleared(self) -> ir.Stmt:
        """A kernel of its own."""
        (size,), block, thread = ir.shape_of(self._words), Var("block", "int32"), Var("at", "int32")
        at = block * _CLEARING_THREADS + thread
        body = tirx.IfThenElse(at < size, zero(self._words, at), None)
        return launch_grid(
            (block, -(-size // _CLEARING_THREADS)), (thread, _CLEARING_THREADS), body, 1
        )

    def look_back(self, team: ir.Expr, tile: Var, steps: int, own: ByRow, before: ByRow) -> ir.Stmt:
        """Post a tile's `own` total, which is spent, and gather that of all tiles `before` it."""
        emitter, totals, radix = self._emitter, self._totals, self._plan.across
        counts, lane, each_row = self._plan.levels(steps), self._team.lane, self._team.each_row
        first = [team * sum(counts) + sum(counts[:level]) for level in range(len(counts))]
        body = [self._post(first[0] + tile, own, lane < 1)]
        rest = [each_row(lambda row: assign(before(row), totals.identity))]
        for level in range(len(counts)):
            number, span = tile // radix**level, radix ** (level + 1)
            entry = first[level] + number // radix * radix + lane
            asked, wait, got = self._ask(entry, emitter.simplify(lane < number % radix))
            body.append(asked)
            rest += [wait, *self._gathered(got), self._put_before(got, before)]
            if level + 1 < len(counts):
                is_last = tirx.And(tile % span >= span - 1, lane < 1)
                rest.append(self._put_before(got, own))
                rest.append(self._post(first[level + 1] + tile // span, own, is_last))
        return ir.sequence([*body, *rest])

    def _gathered(self, got: ByRow) -> list[ir.Stmt]:
        team = self._team
        return [
            team.each_row(lambda row: team.scan_warp(got(row), None)),
            team.scan_warps(got, None),
        ]

    def _put_before(self, first: ByRow, second: ByRow) -> ir.Stmt:
        composed = self._totals.composed
        return self._team.each_row(
            lambda row: assign(second(row), composed(first(row), second(row)))
        )

    def _place(self, entry: ir.Expr, word: ir.Expr) -> ir.Expr:
        return self._words[self._emitter.simplify(entry * self._plan.patch * self._in_row + word)]

    def _post(self, entry: ir.Expr, total: ByRow, condition: ir.Expr) -> ir.Stmt:
        def one_row(row: ir.Expr) -> ir.Stmt:
            return ir.sequence(
                post_word(self._place(entry, row * self._in_row + n), tirx.BitwiseOr(x, _POSTED))
                for n, x in enumerate(_as_words(total(row)))
            )

        return tirx.IfThenElse(condition, self._team.each_row(one_row), None)

    def _ask(self, entry: ir.Expr, is_needed: ir.Expr) -> tuple[ir.Stmt, ir.Stmt, ByRow]:
        """A first try, which is issued early; the wait; and where the totals then are."""
        totals, count = self._totals, self._plan.patch * self._in_row
        got, words = totals.held("posted", self._plan.patch), registers("words", count, "uint64")
        totals.allocated.append(words)

        def poll() -> ir.Stmt:
            return self._emitter.unrolled(
                "word",
                count,
                lambda n: tirx.BufferStore(words, poll_word(self._place(entry, n)), [n]),
            )

        def unpack(row: ir.Expr) -> ir.Stmt:
            own = [words[row * self._in_row + n] for n in range(self._in_row)]
            return assign(got(row), _from_words(own, totals.dtypes))

        is_missing = reduce(tirx.BitwiseAnd, (words[n] for n in range(count))) < _POSTED
        wait = ir.sequence([tirx.While(is_missing, poll()), self._team.each_row(unpack)])
        nothing = self._team.each_row(lambda row: assign(got(row), totals.identity))
        return (
            self._emitter.when(is_needed, poll()),
            self._emitter.when(is_needed, wait, nothing),
            got,
        )


def _as_words(total: Total) -> list[ir.Expr]:
    words = []
    for part in total:
        size = dtypes.size(ir.dtype_of(part))
        bits = _bits(ir.cast("int32", part) if size < 4 else part, f"uint{8 * max(size, 4)}")
        halves = [bits, bits >> 32] if size == 8 else [bits]
        words += [ir.cast("uint64", ir.cast("uint32", half)) for half in halves]
    return words


def _from_words(words: list[ir.Expr], kinds: list[str]) -> Total:
    halves, total = iter(ir.cast("uint32", word) for word in words), []
    for dtype in kinds:
        bits, size = next(halves), dtypes.size(dtype)
        if size == 8:
            bits = tirx.BitwiseOr(ir.cast("uint64", bits), ir.cast("uint64", next(halves)) << 32)
        total.append(ir.cast(dtype, _bits(bits, "int32" if size < 4 else dtype)))
    return total


def _bits(value: ir.Expr, dtype: str) -> ir.Expr:
    if ir.dtype_of(value) == dtype:
        return value
    named = Var("bits", ir.dtype_of(value))
    return tirx.Let(named, value, Call("tirx.reinterpret", [named], ret_ty=dtype))
