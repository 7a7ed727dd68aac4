"""Spelling out what flows into a second contraction from earlier ones, stage by stage."""

from collections.abc import Container
from functools import cache
from math import prod
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Expr, TensorLoad, Var

from autosched.analysis.contraction import find_factors
from autosched.analysis.folds import Commutative, find_fold
from autosched.analysis.online import WIDE, NotOnline, Statistic
from autosched.analysis.program import Program
from autosched.analysis.stage import Axis, Stage, with_tidy_loads
from autosched.tir import ir

_MOST_STAGES, _MOST_NODES, _FURTHEST = 24, 4000, 8


class Scores(NamedTuple):
    stage: Stage
    var: Var
    indices: list[ir.Expr]
    factors: list[ir.Expr]
    """In the second contraction's axes, and the first one's own reduction axes."""


def _has_rows_or_columns(stage: Stage) -> bool:
    """Whether it is a contraction, and not one of dot products alone."""
    used = [ir.variables(factor) for factor in find_factors(stage) or ()]
    return any(axis.var not in each for each in used for axis in stage.spatial if axis.extent != 1)


def _elements(stage: Stage) -> int:
    return prod(axis.extent for axis in stage.spatial)


class Inflow:
    """Expressions come out in terms of the scores, the statistics of rows, and other buffers."""

    def __init__(
        self, program: Program, keys: list[Axis], among: Container[Stage], most: int
    ) -> None:
        """It takes in at most so many products, and reads any others from memory."""
        self._program, self._keys, self._among, self._most = program, keys, among, most
        self.scores: list[Scores] = []
        self.statistics: dict[Stage, tuple[list[ir.Expr], Statistic]] = {}
        self.stages: set[Stage] = set()
        self._follows_a_product = cache(self._follows)

    def expanded(self, expr: ir.Expr) -> ir.Expr:
        result = ir.rewrite(ir.with_plain_indices(expr), TensorLoad, self._expanded_load)
        if len(self.stages) > _MOST_STAGES or len(ir.find(result, Expr)) > _MOST_NODES:
            raise NotOnline("the work between its products is too long")
        return result

    def take_no_more(self) -> None:
        self._most = len(self.scores)

    def row_results(self, after: set[Stage]) -> dict[Stage, ir.Stmt]:
        """The store of each stage that has one value for each row of the scores, and comes from
        them other than through the stages `after`."""
        first, _, indices, _ = self.scores[0]
        keys, shape = {key.var for key in self._keys}, ir.shape_of(first.store.buffer)
        row = [
            x
            for x in zip(indices, shape, strict=True)
            if x[1] != 1 and not ir.variables(x[0]) & keys
        ]
        reached, beyond, stores = set(first.writes), set[ir.Buffer](), {}
        wide = set(reached)
        for stage in self._program.following(first):
            is_apart = stage.reduces and not stage.reads & wide
            wide |= stage.writes if stage.reads & wide and not stage.reduces else set()
            if stage in after or stage.reads & beyond or (is_apart and stage.reads & reached):
                beyond |= stage.writes
            elif stage.reads & reached:
                reached |= stage.writes
                if (place := self._place_in_row(stage, row)) is not None:
                    stores[stage] = tirx.BufferStore(
                        place.source, self.expanded(place), place.indices
                    )
        return stores

    def _place_in_row(self, stage: Stage, row: list[tuple[ir.Expr, int]]) -> TensorLoad | None:
        if not stage.stores or self._producer(buffer := stage.store.buffer) is not stage:
            return None
        shape, indices = ir.shape_of(buffer), (index for index, _ in row)
        if [n for n in shape if n != 1] != [n for _, n in row]:
            return None
        if _elements(stage) != prod(shape):
            return None
        return tirx.BufferLoad(buffer, [next(indices) if n != 1 else 0 for n in shape])

    def _producer(self, buffer: ir.Buffer) -> Stage | None:
        writers = self._program.writers[buffer]
        if len(writers) != 1 or writers[0] not in self._among:
            return None
        if self._program.is_argument(buffer) and not self.scores:
            return None
        return None if writers[0].irregular or writers[0].in_place else writers[0]

    def _follows(self, buffer: ir.Buffer, taken: tuple[Stage, ...], most: int, steps: int) -> bool:
        """Whether it comes from a product that is taken, or from one that yet might be."""
        stage = self._producer(buffer)
        if stage is None or not steps:
            return False
        extents = [axis.extent for axis in stage.spatial]
        if stage in taken:
            return True
        if len(taken) < most and _has_rows_or_columns(stage):
            has_keys = not self._keys or self._keys[-1].extent in extents
            if not taken or (has_keys and prod(extents) == _elements(taken[0])):
                return has_keys
        reads = stage.reads - stage.writes
        return any(self._follows_a_product(each, taken, most, steps - 1) for each in reads)

    def _expanded_load(self, load: TensorLoad) -> ir.Expr:
        stage, taken = self._producer(load.source), tuple(each.stage for each in self.scores)
        if stage is None or not self._follows_a_product(load.source, taken, self._most, _FURTHEST):
            return load
        pairs = zip(stage.store.indices, load.indices, strict=True)
        values = {axis.var: 0 for axis in stage.axes if axis.extent == 1}
        values |= {mine: theirs for mine, theirs in pairs if isinstance(mine, Var)}
        if not stage.reduces:
            self.stages.add(stage)
            return self.expanded(ir.substitute(stage.store.value, values))
        if ir.variables(load.indices) & {key.var for key in self._keys}:
            return self._score(stage, load, values)
        return ir.cast(ir.dtype_of(load), self._statistic(stage, load, values))

    def _score(self, stage: Stage, load: TensorLoad, values: dict[Var, ir.Expr]) -> ir.Expr:
        if (own := next((each for each in self.scores if each.stage is stage), None)) is None:
            if (factors := find_factors(stage)) is None or len(self.scores) == self._most:
                return load
            placed = ir.with_plain_indices(ir.substitute(list(factors), values))
            # Summed heads of one group all read the same keys.
            placed = with_tidy_loads(placed, self._keys) if len(self._keys) > 1 else placed
            self.scores.append(
                own := Scores(stage, Var("score", WIDE), list(load.indices), list(placed))
            )
            self.stages.add(stage)
        if not ir.same(own.indices, list(load.indices)):
            raise NotOnline("it reads its scores at several places")
        start = ir.cast(WIDE, ir.substitute(stage.init, values))
        return ir.cast(
            ir.dtype_of(load), own.var if ir.is_constant(stage.init, 0) else own.var + start
        )

    def _statistic(self, stage: Stage, load: TensorLoad, values: dict[Var, ir.Expr]) -> Var:
        if stage not in self.statistics:
            fold = find_fold(stage.stores)
            reduced = [axis for axis in stage.axes if axis.reduction and axis.extent != 1]
            if not isinstance(fold, Commutative) or [x.extent for x in reduced] != [
                x.extent for x in self._keys
            ]:
                raise NotOnline(f"block {stage.name} is not a plain reduction along the same row")
            values = values | {
                mine.var: key.var for mine, key in zip(reduced, self._keys, strict=True)
            }
            term, start = (
                self.expanded(ir.substitute(x, values)) for x in (fold.terms[0], stage.init)
            )
            kind = fold.kinds[0]
            known = (each for _, each in self.statistics.values() if each.kind is kind)
            found = next(
                (each for each in known if ir.same([each.term, each.start], [term, start])),
                Statistic(Var("top" if kind is tirx.Max else "sum", WIDE), kind, term, start),
            )
            self.statistics[stage] = list(load.indices), found
            self.stages.add(stage)
        indices, statistic = self.statistics[stage]
        if not ir.same(indices, list(load.indices)):
            raise NotOnline(f"it reads the result of {stage.name} for other rows")
        return statistic.var
