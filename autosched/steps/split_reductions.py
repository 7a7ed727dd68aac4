"""The rewrite that cuts long reductions into segments, which a product's tiles can hold.

Logs name this rewrite, so what it does for given arguments must never change.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce
from math import inf, prod
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Call, TensorLoad, Var

from autosched.analysis import Axis, Program, Stage
from autosched.analysis.contraction import unfuse
from autosched.analysis.folds import Commutative, Selection, find_fold
from autosched.analysis.online import WIDE, NotOnline, Statistic, make_online, shifted_exponential
from autosched.analysis.summands import Expansion
from autosched.errors import ScheduleError
from autosched.steps.editing import Edit, fresh_nest, plain_nest
from autosched.tir import dtypes, ir

_MOST_SUMS = 4


class _Piece(NamedTuple):
    """A segment adds the sum of its terms, times the factor."""

    term: ir.Expr | None
    """None for a term of 1."""
    factor: ir.Expr


class _Result(NamedTuple):
    """Of an earlier reduction."""

    load: TensorLoad
    statistic: Statistic
    own: ir.Expr
    """The segment's part of it."""
    estimate: ir.Expr | None


def split_reductions(
    edit: Edit, names: Sequence[str], *, axes: Sequence[int | Sequence[int]], length: int
) -> list[str]:
    """Each stage first reduces segments of its given axis or axes, in a new block whose name is
    returned, and then those results. One that needs another's result gets a correction instead."""
    splits: dict[Stage, _Split] = {}
    for stage, axis in zip(map(edit.program.stage, names), axes, strict=True):
        spelled = _through_maps(edit.program, stage, splits)
        splits[stage] = _Split(spelled, [axis] if isinstance(axis, int) else axis, length, splits)
    made = [edit.new_name(f"{stage.name}_parts") for stage in splits]
    segments, totals = zip(*map(_Split.nests, splits.values(), made), strict=True)
    stages, ready = list(splits), _first_ready(edit.program, splits)
    for stage in stages[:ready]:
        edit.replace(stage, [])
    # The segments all come first, so that the totals can share a kernel.
    edit.replace(stages[ready], [*segments, *totals[: ready + 1]])
    for stage, total in zip(stages[ready + 1 :], totals[ready + 1 :], strict=True):
        edit.replace(stage, [total])
    edit.allocated += (buffer for split in splits.values() for buffer in split.buffers)
    return made


def _first_ready(program: Program, splits: dict[Stage, "_Split"]) -> int:
    """The number of the first at which the inputs of all are there. Those before it move there."""
    stages, position = list(splits), program.position
    if stages != sorted(stages, key=position.__getitem__):
        raise ScheduleError("the reductions must be given in their order")

    def can_wait(early: Stage, until: Stage) -> bool:
        passed = program.stages[position[early] : position[until]]
        return all(early.commutes_with(each) for each in passed if each not in splits)

    inputs = [buffer for split in splits.values() for buffer in split.inputs]
    for n, stage in enumerate(stages):
        is_ready = all(program.settled_before(buffer, stage) for buffer in inputs)
        if is_ready and all(can_wait(early, stage) for early in stages[:n]):
            return n
    raise ScheduleError(f"an input of these reductions is not ready at block {stages[0].name}")


def _through_maps(program: Program, stage: Stage, earlier: Collection[Stage]) -> Stage:
    """With the maps of earlier results, such as a mean, spelled out."""
    reached, maps = {x for each in earlier for x in each.writes}, dict[ir.Buffer, ir.Stmt]()

    def spelled(load: TensorLoad) -> ir.Expr:
        if (store := maps.get(load.source)) is None:
            return load
        return ir.substitute(store.value, dict(zip(store.indices, load.indices, strict=True)))

    for each in program.stages[: program.position[stage]]:
        if each.reads & reached and program.is_definition(each):
            maps[each.store.buffer] = ir.rewrite(each.store, TensorLoad, spelled)
            reached |= each.writes
    stores = ir.rewrite(list(stage.stores), TensorLoad, spelled)
    reads = frozenset(load.source for load in ir.loads([stores, list(stage.inits)]))
    return replace(stage, stores=tuple(stores), reads=reads)


class _Split:
    def __init__(
        self, stage: Stage, axes: Sequence[int], length: int, earlier: dict[Stage, "_Split"]
    ) -> None:
        self.stage, self.axes, fold = stage, [stage.axes[n] for n in axes], find_fold(stage.stores)
        self._extent = prod(axis.extent for axis in self.axes)
        self._is_ragged, self._along = self._extent % length != 0, {x.var for x in self.axes}
        are_reduced = len(self._along) == len(axes) and all(x.reduction for x in self.axes)
        if fold is None or not (axes and are_reduced and self._may_regroup(fold)):
            raise ScheduleError(f"the steps of block {stage.name} must be taken in order")
        self.inputs = stage.reads.difference(stage.writes, *(each.writes for each in earlier))
        self.fold, self._earlier, dtype = fold, dict(earlier), ir.dtype_of(self.axes[0].var)
        self._part = Axis(Var("part", dtype), -(-self._extent // length), False)
        self._within = Axis(Var("within", dtype), length, True)
        self._others = [each for each in stage.axes if each.var not in self._along]
        self._pieces: list[_Piece] = []
        self._counts: dict[Var, ir.Expr] = {}
        """The terms of the segment's counts, which the pieces' factors test."""
        if any(stage.reads & each.writes for each in earlier):
            self._pieces = self._corrected()
        self._terms: list[ir.Expr] = []
        for term in (*(x.term for x in self._pieces), *self._counts.values()):
            is_new = term is not None and not any(ir.same(term, x) for x in self._terms)
            self._terms += [term] * is_new
        stores = [stage.store] * len(self._terms) or stage.stores
        shape = [each.extent for each in (self._part, *self._others)]
        self.buffers = [
            ir.new_buffer(f"{x.buffer.name}_parts", shape, self._held_type(x)) for x in stores
        ]

    def _may_regroup(self, fold: Commutative | Selection) -> bool:
        last = [axis.var for axis in self.stage.axes if axis.reduction][-len(self.axes) :]
        return isinstance(fold, Commutative) or (
            ir.same(last, [axis.var for axis in self.axes])
            and bool(self.stage.inits)
            and (fold.ignores_repeats or not self._is_ragged)
        )

    def _held_type(self, store: ir.Stmt) -> str:
        dtype = ir.element_type(store.buffer)
        is_narrow = dtypes.is_float(dtype) and dtypes.size(dtype) < 4
        return WIDE if is_narrow and isinstance(store.value, tirx.Add) else dtype

    def parts(self, part: Var, renamed: dict[Var, ir.Expr]) -> list[ir.Expr]:
        place = [part, *(renamed.get(axis.var, axis.var) for axis in self._others)]
        return [tirx.BufferLoad(buffer, place) for buffer in self.buffers]

    def nests(self, name: str) -> list[ir.Stmt]:
        stage, part, fold = self.stage, self._part, self.fold
        parts, terms = self.parts(part.var, {}), list(fold.terms)
        totals, worth = [tirx.BufferLoad(x.buffer, x.indices) for x in stage.stores], parts
        starts = [
            self._start(0 if self._pieces else n, ir.dtype_of(x)) for n, x in enumerate(parts)
        ]
        if self._pieces:
            terms, worth = self._terms, [self._worth(parts)]
            fold = Commutative(tuple(terms), (tirx.Add,) * len(terms))
        position = part.var * self._within.extent + self._within.var
        terms = [
            ir.cast(ir.dtype_of(each), ir.substitute(term, unfuse(position, self.axes)))
            for each, term in zip(parts, terms, strict=True)
        ]
        if self._is_ragged:
            inside = position < self._extent
            terms = [tirx.if_then_else(inside, *pair) for pair in zip(terms, starts, strict=True)]
        spatial = [part, *(axis._replace(reduction=False) for axis in self._others)]
        first = fresh_nest(name, [*spatial, self._within], _folded(fold, parts, terms), starts)
        over_parts = [
            part._replace(reduction=True) if x is self.axes[-1] else x
            for x in stage.axes
            if x is self.axes[-1] or x.var not in self._along
        ]
        steps = _folded(self.fold, totals, worth)
        return [first, plain_nest(stage.name, over_parts, steps, list(stage.inits))]

    def _worth(self, parts: Sequence[ir.Expr]) -> ir.Expr:
        """What a segment adds to the result, given the sum of each of its terms."""

        def sum_of(term: ir.Expr | None) -> ir.Expr:
            if term is None:
                return self._length(self._part.var)
            return next(x for x, own in zip(parts, self._terms, strict=True) if ir.same(own, term))

        total = reduce(tirx.Add, (tirx.Mul(sum_of(x.term), x.factor) for x in self._pieces))
        return ir.substitute(total, {var: sum_of(term) for var, term in self._counts.items()})

    def _length(self, part: Var) -> ir.Expr:
        """Of a segment."""
        length = self._within.extent
        left = ir.cast(ir.dtype_of(part), self._extent) - part * length
        return ir.cast(WIDE, tirx.min(left, length) if self._is_ragged else length)

    def estimate(self, part: Var, renamed: dict[Var, ir.Expr]) -> ir.Expr | None:
        """Of its result, from one segment alone."""
        kind, own = self.single()[0], self.parts(part, renamed)[0]
        if kind is tirx.Max:
            return tirx.Max(own, tirx.min_value(WIDE)) if ir.is_constant(self.start, -inf) else own
        is_plain = kind is tirx.Add and not self._pieces
        return own * (ir.cast(WIDE, self._extent) / self._length(part)) if is_plain else None

    def _start(self, number: int, dtype: str) -> ir.Expr:
        fold, inits = self.fold, self.stage.inits
        if isinstance(fold, Selection) or (inits and fold.kinds[number] in (tirx.Max, tirx.Min)):
            return inits[number]
        return fold.identity(number, dtype)

    def _corrected(self) -> list[_Piece]:
        """Sums that a segment can take by itself, and what each is worth given the results."""
        results: dict[Var, _Result] = {}

        def known(load: TensorLoad) -> ir.Expr:
            split = next((x for y, x in self._earlier.items() if load.source in y.writes), None)
            if split is None:
                return load
            var = next((var for var, each in results.items() if ir.same(each.load, load)), None)
            if var is None:
                var = Var("result", WIDE)
                results[var] = split.result(var, load, self)
            return var

        kind, term = self.single()
        term = ir.rewrite(term, TensorLoad, known)
        stand_ins = {
            var: None if each.estimate is None else Var("estimate", WIDE)
            for var, each in results.items()
        }
        values = {var: each.load for var, each in results.items()}
        values |= {x: results[var].estimate for var, x in stand_ins.items() if x is not None}
        pieces: list[_Piece] = []
        try:
            if kind is not tirx.Add:
                raise NotOnline("only a sum can be corrected")
            for summand in Expansion(stand_ins, self._along).summands(term):
                _add(pieces, self._piece(summand, results))
            if not 0 < sum(each.term is not None for each in pieces) <= _MOST_SUMS:
                raise NotOnline("its correction needs too many sums")
        except NotOnline as obstacle:
            raise ScheduleError(f"block {self.stage.name} cannot be split: {obstacle}") from None
        self._counts = {var: ir.substitute(term, values) for var, term in self._counts.items()}
        return [
            _Piece(*(x if x is None else ir.substitute(x, values) for x in each)) for each in pieces
        ]

    def _piece(self, summand: ir.Expr, results: dict[Var, _Result]) -> _Piece:
        """An exponential is shifted by its own segment's maximum."""
        if ir.variables(summand).isdisjoint(self._along):
            return _Piece(None, summand)
        zero, one = (tirx.const(n, WIDE) for n in (0, 1))
        calls = [x for x in ir.find(summand, Call) if ir.variables(x) & self._along]
        shifting = ir.variables([x for x in calls if not ir.is_choice(x)])
        statistics = [
            each.statistic
            if var in shifting and each.statistic.kind is tirx.Max
            else Statistic(var, tirx.Add, zero, zero)
            for var, each in results.items()
        ]
        summed = Statistic(Var("total", WIDE), tirx.Add, summand, zero)
        online = make_online(statistics, summed, one, self._along)
        last, shift = online.sums[-1], online.shift
        counts = {each.var: each.term for each in online.sums if each.is_count}
        if shift is None:
            self._counts |= counts
            return _Piece(last.term, last.factor)
        own = results[shift.top].own
        exponential = shifted_exponential(shift, shift.value, own)
        spelt = {shift.exponential: exponential, shift.held: shift.value}
        self._counts |= {var: ir.substitute(term, spelt) for var, term in counts.items()}
        gap = own - shift.top if shift.rate == 1 else (own - shift.top) * shift.rate
        # A row of minus infinity gives NaN, unless its terms are switched off.
        scale = shifted_exponential(shift, own, shift.top) if counts else tirx.exp(gap)
        term = ir.substitute(last.term, spelt)
        return _Piece(term, scale * last.factor if last.rescaled else last.factor)

    @property
    def start(self) -> ir.Expr:
        return self._start(0, WIDE)

    def single(self) -> tuple[type, ir.Expr]:
        """The operator and the term of one that takes part in a correction."""
        fold = self.fold
        is_plain = isinstance(fold, Commutative) and len(fold.terms) == 1
        has_more = any(axis.reduction and axis.extent != 1 for axis in self._others)
        if not is_plain or has_more or ir.element_type(self.stage.store.buffer) != WIDE:
            raise ScheduleError(f"block {self.stage.name} is no float32 reduction of these axes")
        assert isinstance(fold, Commutative)
        return fold.kinds[0], ir.with_plain_indices(fold.terms[0])

    def result(self, var: Var, load: TensorLoad, reader: "_Split") -> _Result:
        """As a later stage sees it, which loads it."""
        alike = [x.extent for x in reader.axes] == [x.extent for x in self.axes]
        if not alike or ir.variables(load) & reader._along:
            raise ScheduleError(
                f"block {reader.stage.name} reads {self.stage.name} across its rows"
            )
        pairs = zip(self.stage.store.indices, load.indices, strict=True)
        renamed = {axis.var: ir.cast(ir.dtype_of(axis.var), 0) for axis in self._others}
        renamed |= {x: y for x, y in pairs if isinstance(x, Var)}
        renamed |= {x.var: y.var for x, y in zip(self.axes, reader.axes, strict=True)}
        (kind, term), part = self.single(), reader._part.var
        term, start = ir.with_plain_indices(ir.substitute([term, self.start], renamed))
        statistic = Statistic(var, kind, term, start)
        return _Result(load, statistic, self.parts(part, renamed)[0], self.estimate(part, renamed))


def _add(pieces: list[_Piece], new: _Piece) -> None:
    """Those with the same term share one sum."""
    for n, (term, factor) in enumerate(pieces):
        if ir.same(term, new.term):
            pieces[n] = _Piece(term, factor + new.factor)
            return
    pieces.append(new)


def _folded(
    fold: Commutative | Selection, totals: list[ir.Expr], terms: list[ir.Expr]
) -> list[ir.Stmt]:
    terms = [ir.cast(ir.dtype_of(x), term) for x, term in zip(totals, terms, strict=True)]
    pairs = list(zip(totals, terms, strict=True))
    if isinstance(fold, Commutative):
        values = [fold.combine(n, *pair) for n, pair in enumerate(pairs)]
    else:
        values = [tirx.Select(fold.keeps(totals, terms), *pair) for pair in pairs]
    return [
        tirx.BufferStore(x.source, new, x.indices) for x, new in zip(totals, values, strict=True)
    ]
