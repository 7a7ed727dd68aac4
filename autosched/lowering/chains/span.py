"""The tiles of keys that a block's rows can see, found by each warp from the masks."""

from collections.abc import Callable

from tvm import tirx

from autosched.analysis.masks import may_hold, turning_points
from autosched.lowering.chains.frame import Frame
from autosched.lowering.tiles.emitter import registers
from autosched.lowering.tiles.lanes import from_lane_across
from autosched.tir import ir


class Span:
    def __init__(self, frame: Frame, thread: ir.Expr) -> None:
        self._frame, self._emitter = frame, frame.emitter
        self._lanes = frame.emitter.hardware.lanes
        self._lane, self._rows = thread % self._lanes, frame.row_box(0, frame.rows)
        self.first = frame.emitter.variable("first", frame.iterations + 1)
        self.count = frame.emitter.variable("count", frame.iterations + 1)
        self.skips = tirx.const(False, "bool")
        """After `find`, whether the block may leave out what the masks hide."""

    def find(self) -> list[ir.Stmt]:
        frame, iterations = self._frame, self._frame.iterations
        body: list[ir.Stmt] = []
        first, end = ir.cast("int32", 0), ir.cast("int32", iterations)
        if frame.masks and iterations != 1:

            def at_iteration(iteration: ir.Expr) -> list[ir.Expr]:
                may = self._emitter.condition(
                    may_hold(frame.live, self._rows | frame.key_box(iteration))
                )
                return [
                    tirx.Select(may, iteration, end),
                    tirx.Select(may, -1 - iteration, ir.cast("int32", 0)),
                ]

            least, negated = self._least(iterations, at_iteration, [iterations, 0], body)
            self.skips = skips = (
                self._all_rows_see_a_key(body)
                if frame.has_maximum
                else ir.every(self._holds(x, body) for x in frame.provisos)
            )
            first, end = tirx.Select(skips, least, first), tirx.Select(skips, -negated, end)
        if frame.part.extent > 1:
            share = -(-tirx.max(end - first, 0) // frame.part.extent)
            first, end = (
                first + frame.part.var * share,
                tirx.min(first + (frame.part.var + 1) * share, end),
            )
        ends = tirx.min(first, iterations), tirx.max(end - first, 0)
        roles = frame.dots[0].intrinsic.roles
        for var, value in zip(
            (self.first, self.count), map(self._emitter.simplify, ends), strict=True
        ):
            body.append(
                tirx.Bind(var, roles.uniform(value) if roles and body and frame.masks else value)
            )
        return body

    def _all_rows_see_a_key(self, body: list[ir.Stmt]) -> ir.Expr:
        """A row that sees none spreads its weight over all keys, so nothing may be skipped."""
        frame = self._frame
        row, key = frame.row, frame.key
        candidates = [0, key.extent - 1, *turning_points(frame.live, key.var)]
        clamped = (tirx.max(tirx.min(ir.cast("int32", x), key.extent - 1), 0) for x in candidates)
        sees = tirx.any(*(ir.substitute(frame.live, {key.var: x}) for x in clamped))
        if ir.analyzer_over({row.var: row.extent}).can_prove(sees):
            return ir.every([])
        return self._holds(sees, body)

    def _holds(self, condition: ir.Expr, body: list[ir.Stmt]) -> ir.Expr:
        """For all of the block's rows, or for all keys. One on both is taken to fail."""
        frame, used = self._frame, ir.variables(condition)
        row, key, (low, high) = frame.row.var, frame.key.var, self._rows[frame.row.var]
        if used >= {row, key}:
            return tirx.const(False, "bool")

        def at(n: ir.Expr) -> list[ir.Expr]:
            placed = ir.substitute(condition, {row: tirx.min(low + n, high), key: n})
            return [ir.cast("int32", self._emitter.flattened(placed))]

        return self._least(frame.key.extent if key in used else frame.rows, at, [1], body)[0] > 0

    def _least(
        self,
        count: int,
        values: Callable[[ir.Expr], list[ir.Expr]],
        starts: list[int],
        body: list[ir.Stmt],
    ) -> list[ir.Expr]:
        """The minimum of each value over so many steps, which the lanes share."""
        held = registers("least", len(starts), "int32")

        def take(news: list[ir.Expr]) -> ir.Stmt:
            return ir.sequence(
                tirx.BufferStore(held, tirx.min(held[n], x), [n]) for n, x in enumerate(news)
            )

        def one_turn(turn: ir.Expr) -> ir.Stmt:
            return take(values(tirx.min(turn * self._lanes + self._lane, count - 1)))

        body.append(tirx.AllocBuffer(held))
        body += (tirx.BufferStore(held, ir.cast("int32", x), [n]) for n, x in enumerate(starts))
        body.append(self._emitter.loop("turn", -(-count // self._lanes), one_turn))
        results = [held[n] for n in range(len(starts))]
        for bit in range(self._lanes.bit_length() - 1):
            body.append(take([from_lane_across(x, 1 << bit, self._lanes) for x in results]))
        return results
